"""Files of tensors: .pth, .pt and .safetensors. Reading one runs no code that it holds."""

import io
import pickle
import re
import warnings
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from runtime.errors import InputError, first_line, require
from runtime.files import atomic

MOST_CLASSES = 64  # The file is read again for each unknown class in it, so their number is limited.

_DICT_LIKE = re.compile(r"(dict|node|munch)$", re.IGNORECASE)
_LIST_LIKE = re.compile(r"\.(deque|list)$")


class Ignored:
    """Takes the place of a pickled object that is neither a tensor nor a plain value, such as a run's settings."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """Takes the place of a dictionary of a special class, so that its items are still read."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _PlainList:
    """The same for a list of a special class."""

    def __new__(cls, *arguments: object) -> Any:
        return []


def _stand_in(name: str) -> type:
    return _PlainDict if _DICT_LIKE.search(name) else _PlainList if _LIST_LIKE.search(name) else Ignored


def write_tensors(content: object, path: Path) -> None:
    torch.save(content, buffer := io.BytesIO())  # On a full disk, PyTorch's own writer would raise no OSError.
    with atomic(path) as draft:
        draft.write_bytes(buffer.getbuffer())


def read_tensors(path: Path) -> object:
    """The file's content, with `Ignored` for each object that only its own code could make."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}. Check the path.")
    with path.open("rb") as file:
        head = file.read(256)
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself, with a browser.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")
    safetensors = require("safetensors.torch") if head[8:10] == b'{"' else None
    try:
        return safetensors.load_file(path) if safetensors else _unpickle(path)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error).partition('. ')[0]})"
        raise InputError(f"{path} is truncated or not a checkpoint{detail}. Copy or download it again.") from error


def _unpickle(path: Path) -> object:
    """PyTorch's safe loader stops at the first class or function that it does not know. That then gets a stand-in."""
    names: list[str] = []
    while True:
        stand_ins = [(_stand_in(name), name) for name in names]
        try:
            with path.open("rb") as file, warnings.catch_warnings(), torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
                warnings.simplefilter("ignore")
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if f"Unsupported operand {pickle.FRAME[0]}" in str(error):
                raise InputError(
                    f"{path} has pickle protocol 4 or 5, which PyTorch cannot load safely. "
                    "Save it with torch.save's default protocol."
                ) from error
            found = re.search(r"GLOBAL (\S+)", str(error))
            if not found and not names:
                raise
            name = (found[1] if "." in found[1] else f"builtins.{found[1]}") if found else names[-1]
            if name in names or len(names) == MOST_CLASSES:
                raise pickled_code_error(path, name) from error
            names.append(name)


def pickled_code_error(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} holds pickled code ({what}), which is never run. "
        "Save the weights alone with torch.save(model.state_dict(), path)."
    )
