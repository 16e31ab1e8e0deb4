"""Saves and loads networks.

A checkpoint is a state dict with nothing around it. For the MMN-VSOD paper's network, its keys are the ones that the
paper's authors use, so their checkpoints and ours are interchangeable.
"""

import hashlib
from collections import OrderedDict
from pathlib import Path

import torch

from runtime.errors import InputError
from runtime.files import StrPath

from .base import Network
from .lite.network import Lite
from .network import MMN
from .tensor_files import LITE_KEY, PAPER_KEY, State, find_state_dict, metadata_of, read_tensors, write_tensors

_METADATA_KEY = "mam_vsod"


def load(path: StrPath) -> Network:
    """Return a checkpoint's network in eval mode. Every tensor must fit, and no pickled code is run.

    Args:
        path: A .pth, .pt or .safetensors file from the authors or from `mam-train`.
    """
    return from_state(read_state(Path(path)), str(path))


def save(network: Network, path: StrPath, motion: bool = True) -> None:
    """Write a checkpoint. If the network is the paper's, the authors' test script can load the file too.

    Args:
        network: The network to save.
        path: The file to write. It is replaced atomically.
        motion: Whether to include the motion head, if the network has one.
    """
    write_tensors(state_of(network, motion), Path(path))


def read_state(path: Path) -> State:
    """Return the state dict in a file, whatever a training script wrapped it in."""
    return find_state_dict(read_tensors(path), path)


def state_of(network: Network, motion: bool = True) -> State:
    """Return the network's tensors under the keys that a checkpoint uses, with or without the motion head."""
    state = OrderedDict(
        (_stored_key(network, key), value.cpu().contiguous())
        for key, value in network.state_dict().items()
        if motion or not key.startswith("motion_head.")
    )
    # The network's name and licence flag cannot be extra keys, which would break the authors' strict loading. So they
    # go into this private attribute, which PyTorch saves with the state dict.
    state._metadata = {_METADATA_KEY: {"network": network.name, "non_commercial": network.non_commercial}}  # type: ignore[attr-defined]
    return state


def digest(state: State) -> str:
    """Return a SHA-256 checksum of the weights that does not depend on the format of their file."""
    result = hashlib.sha256()
    for key in sorted(key for key in state if state[key].is_floating_point()):
        result.update(state[key].float().numpy().tobytes())
    return result.hexdigest()


def untrained(name: str, backbone: str, motion: bool = False) -> Network:
    """Build an untrained network from the names in an engine's metadata. The lite network ignores `backbone`."""
    return Lite(motion) if name == Lite.name else MMN(backbone, motion)


def from_state(state: State, source: str) -> Network:
    """Build the network that `state` belongs to, and load it. Error messages call the state dict `source`."""
    with torch.device("meta"):
        network = _architecture_of(state, source)
    non_commercial = bool(metadata_of(state).get(_METADATA_KEY, {}).get("non_commercial"))
    empty_state = network.state_dict()
    expected = {_stored_key(network, key): value for key, value in empty_state.items()}
    # Some converters drop BatchNorm's step counter. It affects no output, so a missing counter is set to zero.
    state = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | state
    # Training scripts may save scalars beside the weights, such as the best score so far. Drop these scalars.
    state = {key: value for key, value in state.items() if key in expected or value.ndim or "." in key}
    mismatches = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "of the wrong shape": [key for key in expected if key in state and state[key].shape != expected[key].shape],
    }
    if any(mismatches.values()):
        counts = ", ".join(f"{len(keys)} {kind} (first {keys[0]})" for kind, keys in mismatches.items() if keys)
        raise InputError(
            f"{source} does not fit the {network.name} network with {network.backbone}. Tensors: {counts}. "
            "Give a whole checkpoint from the authors or from mam-train."
        )
    for key, value in state.items():
        if not value.isfinite().all() or (key.endswith("running_var") and (value < 0).any()):
            raise InputError(
                f"{source} has NaN, infinite or impossible values in {key}. Use a checkpoint from before it diverged."
            )
    tensors = {key: state[_stored_key(network, key)].to(value.dtype, copy=True) for key, value in empty_state.items()}
    network.load_state_dict(tensors, assign=True)
    network.non_commercial |= non_commercial
    return network.eval()


def _architecture_of(state: State, source: str) -> Network:
    """Build an untrained network, whose kind, backbone and motion head are inferred from the keys of `state`."""
    if LITE_KEY in state:
        if state[LITE_KEY].max() > Lite.FORMAT:
            raise InputError(f"{source} is a lite checkpoint from a later release. Upgrade mam-vsod.")
        return Lite(motion=any(key.startswith("motion_head.") for key in state))
    if PAPER_KEY not in state:
        raise InputError(
            f"{source} is not an MMN-VSOD checkpoint: its keys start with {next(iter(state))!r}. "
            "Give a file from the authors or from mam-train."
        )
    # The third stage has 2 blocks in ResNet-18, 6 in ResNet-34 and ResNet-50, and 23 in ResNet-101.
    blocks = len({key.split(".")[2] for key in state if key.startswith("encoder.layer3.")})
    if "encoder.layer1.0.conv3.weight" in state:  # Only bottleneck blocks have a third convolution.
        backbone = "resnet101" if blocks > 6 else "resnet50"
    else:
        backbone = "resnet34" if blocks > 2 else "resnet18"
    return MMN(backbone, motion=any(key.startswith("motion.") for key in state))


def _stored_key(network: Network, key: str) -> str:
    """Return the key under which a checkpoint stores this entry of the network's state dict."""
    return authors_key(key) if isinstance(network, MMN) else key


def authors_key(key: str) -> str:
    """Translate a state dict key of our `MMN` to the key in the authors' checkpoints."""
    module = next(name for name in _AUTHORS_MODULE_NAMES if key.startswith(f"{name}."))
    return _AUTHORS_MODULE_NAMES[module] + key.removeprefix(module)


def _authors_module_names() -> dict[str, str]:
    """Map the names of our modules to the names of the authors' modules."""
    names = {"encoder.resnet": "encoder", "saliency_head.out": "decoder.final_conv.3", "motion_head.out": "motion.6"}

    def add_conv_and_bn(ours: str, theirs: str, conv: str = "con1x1") -> None:
        names.update({f"{ours}.conv": f"{theirs}.{conv}", f"{ours}.bn": f"{theirs}.bn"})

    for index in range(4):
        add_conv_and_bn(f"encoder.reduce.{index}", f"encoder.reduce_conv{index + 2}")
    for role in ("query", "memory"):
        names.update({f"astm.{role}.{part}": f"kv_{role}_r5.{part}_conv" for part in ("key", "value")})
    add_conv_and_bn("astm.reduce", "memory.memory_reduce")
    for stage, level in enumerate((4, 3, 2)):
        add_conv_and_bn(f"decoder.{stage}.spatial", f"decoder.upsample_D{stage}", "conv")
        add_conv_and_bn(f"decoder.{stage}.temporal", f"decoder.memory{level}", "conv")
        add_conv_and_bn(f"decoder.{stage}.merge", f"decoder.D{stage + 1}")
        names[f"decoder.{stage}.fuse_query"] = f"decoder.fuse_Q{level}"
        names[f"decoder.{stage}.fuse_memory"] = f"decoder.fuse_M{level}"
    for ours, theirs, units in (("saliency_head", "decoder.final_conv", 1), ("motion_head", "motion", 2)):
        for index in range(units):
            names[f"{ours}.units.{index}.conv"] = f"{theirs}.{3 * index}"
            names[f"{ours}.units.{index}.bn"] = f"{theirs}.{3 * index + 1}"
    return names


_AUTHORS_MODULE_NAMES = _authors_module_names()
