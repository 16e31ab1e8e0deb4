"""The errors that the toolkit raises on purpose. Each message is one line: the cause, then the fix."""

import errno
import importlib
import re
from types import ModuleType


class MamError(Exception):
    """Base class. The commands print these without a traceback."""


class InputError(MamError, ValueError):
    """A file, array or option that cannot be used."""


class UsageError(InputError):
    """An option that is malformed, or does not fit the others. It is wrong whatever the files hold."""


class BackendError(MamError, RuntimeError):
    """A library or device that is missing or has failed."""


class UnavailableError(BackendError):
    """This machine cannot run engines on its GPU at present, whatever the file: a driver is too old, or memory full."""


class AccuracyError(MamError):
    """A result that is not finite, or too far from its reference."""


class ClosedPipeError(MamError):
    """The program that was reading standard output has left, as `head` does. A command then ends without a word."""


NO_MEMORY = "Memory ran out. Free some, or use a smaller size or batch."

# Most libraries have no class for it. These are the words of PyTorch, ONNX Runtime, OpenVINO, OpenCV, C++ and Python.
_WORDS_FOR_NO_MEMORY = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|out of memory|(not enough|insufficient) memory|bad.alloc"
    r"|alloc(ation)? failed|can't start new thread|could not create a primitive$",
    re.IGNORECASE,
)

_EXTRAS = {
    "onnxruntime": "cpu (or gpu)",
    "cuda": "gpu (or cuda12 or cuda13)",
    "tensorrt": "tensorrt",
    "openvino": "cpu",
    "tensorrt_rtx": "rtx",
    "py_sod_metrics": "eval",
    "tensorboard": "train",
    "ray": "ray",
    **dict.fromkeys(
        ["torch", "torchvision", "timm", "onnx", "onnx_ir", "onnxscript", "safetensors", "huggingface_hub", "psutil"],
        "export",
    ),
}


def missing_extra(error: ImportError) -> BackendError:
    """Turn a failed import into advice on which extra to install."""
    package = (error.name or "").partition(".")[0]
    if not isinstance(error, ModuleNotFoundError) or package not in _EXTRAS:
        return BackendError(f"A library cannot be loaded ({first_line(error)}). Reinstall it.")
    extra = _EXTRAS[package]
    return BackendError(
        f"{package} is not installed. Install the {extra} extra: "
        f'pip install ".[{extra.split()[0]}]" in the project\'s folder.'
    )


def require(module: str) -> ModuleType:
    """Import a module that an extra provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error) from error


def first_line(error: BaseException | str) -> str:
    """The start of another library's message, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0][:300].rstrip(". ") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a lack of memory lies behind `error`, whichever library raised or wrapped it."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        if isinstance(link, OSError):  # Its text may hold a file's name.
            return link.errno == errno.ENOMEM
        if isinstance(link, MemoryError) or _WORDS_FOR_NO_MEMORY.search(str(link)):
            return True
        seen.append(link)
        link = link.__cause__ or link.__context__
    return False


def message_for(error: BaseException) -> str:
    """One line for the user."""
    if not isinstance(error, MamError) and is_out_of_memory(error):
        return NO_MEMORY
    if isinstance(error, ImportError):
        return str(missing_extra(error))
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Check the path, its permissions and the free space."
    return " ".join(str(error).splitlines())
