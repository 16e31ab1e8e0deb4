"""The errors that the toolkit raises on purpose. Each message is one line that gives the cause and then the fix."""

import errno
import importlib
import re
from types import ModuleType


class MamError(Exception):
    """Base class. The commands print these without a traceback."""


class InputError(MamError, ValueError):
    """A file, array or option that cannot be used."""


class UsageError(InputError):
    """An option that is malformed or conflicts with another, whatever the input files contain."""


class BackendError(MamError, RuntimeError):
    """A library or device that is missing or has failed."""


class UnavailableError(BackendError):
    """The machine or its libraries are at fault, and not the engine file: a driver is too old, or memory is full."""


class AccuracyError(MamError):
    """A result that is not finite, or too far from its reference."""


class ClosedPipeError(MamError):
    """The program that read standard output has exited, as `head` does. A command then ends with no message."""


NO_MEMORY = "Memory ran out. Free some, or use a smaller size or batch."

# Most libraries have no exception class for running out of memory, so we recognise their messages. These are those of
# PyTorch, ONNX Runtime, OpenVINO, OpenCV, C++ and Python.
_OUT_OF_MEMORY_MESSAGES = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|out of memory|(not enough|insufficient) memory|bad.alloc"
    r"|alloc(ation)? failed|can't start new thread|could not create a primitive$",
    re.IGNORECASE,
)

_LONGEST_QUOTE = 300

# For each optional module, the extra that installs it. The first word is the one that the advice uses.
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
    """Import an optional module. If it is missing, the error names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error) from error


def first_line(error: BaseException | str) -> str:
    """The start of another library's message, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0][:_LONGEST_QUOTE].rstrip(". ") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error`, or any exception that caused it, means that memory ran out."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if isinstance(cause, OSError):  # Its message may contain a file name, which could match by accident.
            return cause.errno == errno.ENOMEM
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY_MESSAGES.search(str(cause)):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return False


def message_for(error: BaseException) -> str:
    """The error as one line for the user."""
    if not isinstance(error, MamError) and is_out_of_memory(error):
        return NO_MEMORY
    if isinstance(error, ImportError):
        return str(missing_extra(error))
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Check the path, its permissions and the free space."
    return " ".join(str(error).splitlines())
