"""Checkpoints in the authors' layout. Their key names appear only here."""

import hashlib
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from runtime.errors import InputError, first_line, require
from runtime.files import StrPath, atomic

from .network import MMN

State = dict[str, Tensor]

_WRAPPERS = ("model_state_dict", "state_dict", "model")
_PREFIXES = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def _names() -> dict[str, str]:
    """Our module names, and the authors'."""
    names = {"encoder.resnet": "encoder", "saliency_head.out": "decoder.final_conv.3", "motion_head.out": "motion.6"}

    def unit(ours: str, theirs: str, conv: str = "con1x1") -> None:
        names.update({f"{ours}.conv": f"{theirs}.{conv}", f"{ours}.bn": f"{theirs}.bn"})

    for index in range(4):
        unit(f"encoder.reduce.{index}", f"encoder.reduce_conv{index + 2}")
    for role in ("query", "memory"):
        names.update({f"astm.{role}.{part}": f"kv_{role}_r5.{part}_conv" for part in ("key", "value")})
    unit("astm.reduce", "memory.memory_reduce")
    for stage, level in enumerate((4, 3, 2)):
        unit(f"decoder.{stage}.spatial", f"decoder.upsample_D{stage}", "conv")
        unit(f"decoder.{stage}.temporal", f"decoder.memory{level}", "conv")
        unit(f"decoder.{stage}.merge", f"decoder.D{stage + 1}")
        names[f"decoder.{stage}.fuse_query"] = f"decoder.fuse_Q{level}"
        names[f"decoder.{stage}.fuse_memory"] = f"decoder.fuse_M{level}"
    for ours, theirs, units in (("saliency_head", "decoder.final_conv", 1), ("motion_head", "motion", 2)):
        for index in range(units):
            names[f"{ours}.units.{index}.conv"] = f"{theirs}.{3 * index}"
            names[f"{ours}.units.{index}.bn"] = f"{theirs}.{3 * index + 1}"
    return names


_NAMES = _names()


def _authors_key(key: str) -> str:
    ours = next(name for name in _NAMES if key.startswith(f"{name}."))
    return _NAMES[ours] + key[len(ours) :]


def state_of(network: MMN) -> State:
    """The network's tensors under the authors' keys."""
    return {_authors_key(key): value.cpu().contiguous() for key, value in network.state_dict().items()}


def digest(state: State) -> str:
    """Identifies the weights, whatever file they came in."""
    result = hashlib.sha256()
    for key in sorted(key for key in state if state[key].is_floating_point()):
        result.update(state[key].float().numpy().tobytes())
    return result.hexdigest()


def save(network: MMN, path: StrPath, motion: bool = True) -> None:
    """Write a bare state dict, which the authors' test script reads too, with or without the motion head."""
    with atomic(Path(path)) as draft:
        torch.save(
            {key: value for key, value in state_of(network).items() if motion or not key.startswith("motion.")}, draft
        )


def load(path: StrPath) -> MMN:
    """Load a .pth, .pt or .safetensors file strictly, running no pickled code. The network is in eval mode."""
    return from_state(read_state(Path(path)), str(path))


def read_state(path: Path) -> State:
    """A file's tensors, out of any wrapper and without the prefixes of DataParallel and torch.compile."""
    content = read_tensors(path)
    while isinstance(content, Mapping) and (wrapper := next((key for key in _WRAPPERS if key in content), None)):
        content = content[wrapper]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return {_PREFIXES.sub("", str(key)): value for key, value in content.items()}


def read_tensors(path: Path) -> object:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}. Check the path.")
    with path.open("rb") as file:
        head = file.read(256)
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself, with a browser.")
        if head.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")
        file.seek(0)
        safetensors = require("safetensors.torch") if head[8:10] == b'{"' else None
        try:
            if safetensors:
                return safetensors.load_file(path)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
                raise InputError(
                    f"{path} holds pickled code ({found[1]}), which is never run. "
                    "Save the weights alone with torch.save(model.state_dict(), path)."
                ) from error
            detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).partition('. ')[0]})"
            raise InputError(f"{path} is truncated or not a checkpoint{detail}. Copy or download it again.") from error


def from_state(state: State, source: str) -> MMN:
    """The network that `state` describes. `source` names it in errors."""
    if "encoder.conv1.weight" not in state:
        raise InputError(
            f"{source} is not an MMN-VSOD checkpoint: its keys start with {next(iter(state))!r}. "
            "Give a file from the authors or from mam-train."
        )
    with torch.device("meta"):
        network = MMN(_backbone(state), motion=any(key.startswith("motion.") for key in state))
    wanted = {_authors_key(key): (key, value) for key, value in network.state_dict().items()}
    # BatchNorm's step counter affects no output, and some converters drop it.
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of the wrong shape": [key for key in wanted if key in state and state[key].shape != wanted[key][1].shape],
    }
    if found := [f"{len(keys)} {fault} (first {keys[0]})" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"{source} does not fit MMN-VSOD with {network.backbone}. Tensors: {', '.join(found)}. "
            "Give a whole checkpoint from the authors or from mam-train."
        )
    for key, value in state.items():
        if not value.isfinite().all() or (key.endswith("running_var") and (value < 0).any()):
            raise InputError(
                f"{source} has NaN, infinite or impossible values in {key}. Use a checkpoint from before it diverged."
            )
    tensors = {ours: state[theirs].to(like.dtype, copy=True) for theirs, (ours, like) in wanted.items()}
    network.load_state_dict(tensors, assign=True)
    return network.eval()


def _backbone(state: State) -> str:
    blocks = len({key.split(".")[2] for key in state if key.startswith("encoder.layer3.")})
    if "encoder.layer1.0.conv3.weight" in state:
        return "resnet101" if blocks > 6 else "resnet50"
    return "resnet34" if blocks > 2 else "resnet18"
