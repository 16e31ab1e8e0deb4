"""Reads and writes .pth, .pt and .safetensors files, and finds the weights among whatever else a script saved in one.

Reading a file never runs code that is pickled in it.
"""

import io
import logging
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.errors import InputError, first_line, require
from runtime.files import atomic

State = dict[str, Tensor]

# A state dict with the first key belongs to the paper's network, and one with the second to the lite network.
PAPER_KEY, LITE_KEY = "encoder.conv1.weight", "lite_format"

MAX_UNKNOWN_CLASSES = 64  # The file is read again for each unknown class in it, so their number is limited.
MAX_NESTING = 4  # Weights are searched for in this many levels of nested dictionaries and lists.

# If a file holds several networks, one under these keys is preferred, and a moving average of the weights comes last.
_USUAL_KEYS = ("model_state_dict", "state_dict", "model")
_AVERAGED_MODEL = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_WRAPPER_PREFIX = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel and torch.compile add these to keys.


def write_tensors(content: object, path: Path) -> None:
    """Save `content` with `torch.save`, and replace the file atomically."""
    # PyTorch's own file writer raises no OSError on a full disk, so serialise to memory first.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())


def read_tensors(path: Path) -> object:
    """Return the file's content. Any object that could be rebuilt only by running code becomes a placeholder."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}. Check the path.")
    with path.open("rb") as file:
        head = file.read(256)
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself, with a browser.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")
    # A safetensors file starts with an 8-byte length and then a JSON header.
    load = require("safetensors.torch").load_file if head[8:10] == b'{"' else _unpickle
    try:
        return load(path)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly any exception.
        detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).partition('. ')[0]})"
        raise InputError(f"{path} is truncated or not a checkpoint{detail}. Copy or download it again.") from error


class _Placeholder:
    """Replaces a pickled object that is neither a tensor nor a plain value, such as a script's parsed arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Replaces a custom dictionary class, so that its items are still read."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _PlainList:
    """Replaces a custom list class, so that its items are still read."""

    def __new__(cls, *arguments: object) -> Any:
        return []


def _substitute_for(class_name: str) -> type:
    """Return the harmless class that is unpickled in place of the class with this name."""
    if re.search(r"(dict|node|munch)$", class_name, re.IGNORECASE):
        return _PlainDict
    return _PlainList if class_name.endswith((".deque", ".list")) else _Placeholder


def _unpickle(path: Path) -> object:
    """Load the file with PyTorch's safe loader, and retry with a substitute for each class or function it refuses."""
    unknown: list[str] = []
    while True:
        substitutes: list[Any] = [(_substitute_for(name), name) for name in unknown]
        try:
            with path.open("rb") as file, warnings.catch_warnings(), torch.serialization.safe_globals(substitutes):
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # PyTorch names what it refused only in the text of the error, so that text has to be parsed.
            if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
                raise InputError(
                    f"{path} has pickle protocol 4 or 5, which PyTorch cannot load safely. "
                    "Save it with torch.save's default protocol."
                ) from error
            if match := re.search(r"GLOBAL (\S+)", str(error)):
                name = match[1] if "." in match[1] else f"builtins.{match[1]}"
            elif unknown:
                name = unknown[-1]  # The error names no class, so the latest substitute was not a usable replacement.
            else:
                raise
            if name in unknown or len(unknown) == MAX_UNKNOWN_CLASSES:
                raise _pickled_code_error(path, name) from error
            unknown.append(name)


def _pickled_code_error(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} holds pickled code ({what}), which is never run. "
        "Save the weights alone with torch.save(model.state_dict(), path)."
    )


class _Candidate(NamedTuple):
    """A state dict found in a file. `location` lists the dictionary keys, and any key prefix, that lead to it."""

    location: tuple[str, ...]
    state: State


def find_state_dict(content: object, path: Path) -> State:
    """Return the state dict of one of our networks, however it is nested or prefixed in the `content` of `path`.

    If there is none, return any other state dict, which may hold a pretrained encoder alone.
    """
    dictionaries = list(_dictionaries_with_tensors(content, ()))
    if not dictionaries:
        values = content.values() if isinstance(content, Mapping) else [content]
        if any(isinstance(value, _Placeholder) for value in values):
            raise _pickled_code_error(path, "whole objects, and no state dict")
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    networks = sorted((network for candidate in dictionaries for network in _networks_in(candidate)), key=_preference)
    if not networks:
        state = min(dictionaries, key=_preference).state
        return _with_metadata({_WRAPPER_PREFIX.sub("", key): value for key, value in state.items()}, state)
    if len(networks) > 1:
        locations = [candidate.location for candidate in networks]
        taken, *others = (repr("/".join(location)) if location else "the top level" for location in locations)
        logging.getLogger(__name__).warning(
            f"{path} holds several networks. Taking the one under {taken}, and not {' or '.join(others)}. "
            "To use another, save it by itself."
        )
    return networks[0].state


def _dictionaries_with_tensors(content: object, location: tuple[str, ...]) -> Iterator[_Candidate]:
    """Yield the tensors of each dictionary that is nested in `content`, which itself lies at `location`."""
    if len(location) > MAX_NESTING or not isinstance(content, Mapping | list | tuple):
        return
    items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    tensors = {key: value for key, value in items if isinstance(key, str) and isinstance(value, Tensor)}
    if tensors:
        yield _Candidate(location, _with_metadata(tensors, content))
    for key, value in items:
        yield from _dictionaries_with_tensors(value, (*location, str(key)))


def _networks_in(candidate: _Candidate) -> Iterator[_Candidate]:
    """Yield the networks in one flat dictionary. There may be several, each under a different key prefix."""
    prefixes = [
        key[: key.rindex(marker.partition(".")[0])]
        for key in candidate.state
        for marker in (PAPER_KEY, LITE_KEY)
        if f".{_WRAPPER_PREFIX.sub('', key)}".endswith(f".{marker}")
    ]
    for prefix in prefixes:
        nested = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        keys = [key for key in candidate.state if key.startswith(prefix) and not key.startswith(nested)]
        tensors = {_WRAPPER_PREFIX.sub("", key.removeprefix(prefix)): candidate.state[key] for key in keys}
        location = (*candidate.location, prefix) if prefix else candidate.location
        yield _Candidate(location, _with_metadata(tensors, candidate.state))


def _preference(candidate: _Candidate) -> tuple[bool, list[int]]:
    """Return a sort key that puts a model before its moving average, and `_USUAL_KEYS` before other locations."""
    order = [_USUAL_KEYS.index(key) if key in _USUAL_KEYS else len(_USUAL_KEYS) for key in candidate.location]
    return any(map(_AVERAGED_MODEL.search, candidate.location)), order


def metadata_of(state: object) -> Mapping[str, Any]:
    """Return the `_metadata` that PyTorch keeps on a state dict, or nothing if a script dropped or cleared it."""
    metadata = getattr(state, "_metadata", None)
    return metadata if isinstance(metadata, Mapping) else {}


def _with_metadata(tensors: State, source: object) -> State:
    """Return `tensors` with the metadata of `source`, which a plain copy would lose."""
    state: Any = OrderedDict(tensors)
    state._metadata = metadata_of(source)
    return state
