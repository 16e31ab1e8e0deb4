"""Checkpoints: bare state dicts, for the paper's network under the authors' keys."""

import hashlib
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from runtime.errors import InputError, first_line, require
from runtime.files import StrPath, atomic

from . import authors_keys
from .base import Network
from .lite.network import Lite
from .network import MMN

State = dict[str, Tensor]

_NOTES = "mam_vsod"
_WRAPPERS = ("model_state_dict", "state_dict", "model")
_PREFIXES = re.compile(r"(?<![^.])(module|_orig_mod)\.")


def _stored_key(network: Network, key: str) -> str:
    return authors_keys.authors_key(key) if isinstance(network, MMN) else key


def state_of(network: Network, motion: bool = True) -> State:
    """The network's tensors under the keys that are stored, with or without the motion head."""
    state = OrderedDict(
        (_stored_key(network, key), value.cpu().contiguous())
        for key, value in network.state_dict().items()
        if motion or not key.startswith("motion_head.")
    )
    # PyTorch stores this attribute of a state dict, and the authors' strict loading passes over it.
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
    with atomic(Path(path)) as draft:
        torch.save(state_of(network, motion), draft)


def load(path: StrPath) -> Network:
    """Load a .pth, .pt or .safetensors file strictly, running no pickled code. The network is in eval mode."""
    return from_state(read_state(Path(path)), str(path))


def read_state(path: Path) -> State:
    """A file's tensors, out of any wrapper and without the prefixes of DataParallel and torch.compile."""
    content = read_tensors(path)
    while isinstance(content, Mapping) and (wrapper := next((key for key in _WRAPPERS if key in content), None)):
        content = content[wrapper]
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    state = OrderedDict((_PREFIXES.sub("", str(key)), value) for key, value in content.items())
    state._metadata = getattr(content, "_metadata", {})  # type: ignore[attr-defined]
    return state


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


def _empty_network(state: State, source: str) -> Network:
    if "lite_format" in state:
        if state["lite_format"].max() > Lite.FORMAT:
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
    network.non_commercial = bool(getattr(state, "_metadata", {}).get(_NOTES, {}).get("non_commercial"))
    wanted = {_stored_key(network, key): (key, value) for key, value in network.state_dict().items()}
    # BatchNorm's step counter affects no output, and some converters drop it.
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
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
    return network.eval()
