"""Checkpoints: bare state dicts, for the paper's network under the authors' keys."""

import hashlib
from collections import OrderedDict
from pathlib import Path

import torch

from runtime.errors import InputError
from runtime.files import StrPath

from . import authors_keys
from .base import Network
from .lite.network import Lite
from .network import MMN
from .tensor_files import read_tensors, write_tensors
from .unwrapping import LITE_KEY, State, notes_on, unwrap

_NOTES = "mam_vsod"


def _stored_key(network: Network, key: str) -> str:
    return authors_keys.authors_key(key) if isinstance(network, MMN) else key


def state_of(network: Network, motion: bool = True) -> State:
    """The network's tensors under the keys that are stored, with or without the motion head."""
    state = OrderedDict(
        (_stored_key(network, key), value.cpu().contiguous())
        for key, value in network.state_dict().items()
        if motion or not key.startswith("motion_head.")
    )
    # Our notes go into this private attribute, which PyTorch saves. An extra key would fail the authors' strict load.
    state._metadata = {_NOTES: {"network": network.name, "non_commercial": network.non_commercial}}  # type: ignore[attr-defined]
    return state


def digest(state: State) -> str:
    """Identifies the weights, whatever file they came in."""
    result = hashlib.sha256()
    for key in sorted(key for key in state if state[key].is_floating_point()):
        result.update(state[key].float().numpy().tobytes())
    return result.hexdigest()


def save(network: Network, path: StrPath, motion: bool = True) -> None:
    """Write a bare state dict. The authors' test script reads that of the paper's network too."""
    write_tensors(state_of(network, motion), Path(path))


def load(path: StrPath) -> Network:
    """Load a .pth, .pt or .safetensors file strictly, running no pickled code. The network is in eval mode."""
    return from_state(read_state(Path(path)), str(path))


def read_state(path: Path) -> State:
    """A file's tensors, out of whatever a training script wrapped them in."""
    return unwrap(read_tensors(path), path)


def _empty_network(state: State, source: str) -> Network:
    if LITE_KEY in state:
        if state[LITE_KEY].max() > Lite.FORMAT:
            raise InputError(f"{source} is a lite checkpoint from a later release. Upgrade mam-vsod.")
        return Lite(motion=any(key.startswith("motion_head.") for key in state))
    if authors_keys.FIRST_KEY in state:
        return MMN(authors_keys.backbone_of(state), authors_keys.has_motion_head(state))
    raise InputError(
        f"{source} is not an MMN-VSOD checkpoint: its keys start with {next(iter(state))!r}. "
        "Give a file from the authors or from mam-train."
    )


def from_state(state: State, source: str) -> Network:
    """The network that `state` describes. `source` names it in errors."""
    with torch.device("meta"):
        network = _empty_network(state, source)
    notes = notes_on(state).get(_NOTES, {})
    wanted = {_stored_key(network, key): (key, value) for key, value in network.state_dict().items()}
    # BatchNorm's step counter affects no output, and some converters drop it.
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
    # Scripts may save single numbers beside the weights, such as the best score so far. Those are dropped.
    state = {key: value for key, value in state.items() if key in wanted or value.ndim or "." in key}
    faults = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of the wrong shape": [key for key in wanted if key in state and state[key].shape != wanted[key][1].shape],
    }
    if found := [f"{len(keys)} {fault} (first {keys[0]})" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"{source} does not fit the {network.name} network with {network.backbone}. Tensors: {', '.join(found)}. "
            "Give a whole checkpoint from the authors or from mam-train."
        )
    for key, value in state.items():
        if not value.isfinite().all() or (key.endswith("running_var") and (value < 0).any()):
            raise InputError(
                f"{source} has NaN, infinite or impossible values in {key}. Use a checkpoint from before it diverged."
            )
    tensors = {ours: state[theirs].to(like.dtype, copy=True) for theirs, (ours, like) in wanted.items()}
    network.load_state_dict(tensors, assign=True)
    network.non_commercial |= bool(notes.get("non_commercial"))
    return network.eval()
