"""The errors that the toolkit raises on purpose. Each message is one line that gives the cause and then the fix."""

import errno
import importlib
import re
from contextlib import suppress
from types import ModuleType


class MamError(Exception):
    """The base class of the toolkit's errors. The commands print such an error without a traceback."""


class InputError(MamError, ValueError):
    """A file, array or option that cannot be used."""


class UsageError(InputError):
    """An option that is malformed or conflicts with another, whatever the input files contain."""


class BackendError(MamError, RuntimeError):
    """A library or device that is missing or has failed."""


class UnavailableError(BackendError):
    """The machine or its libraries are at fault, and not the engine file: a driver is too old, or memory is full."""


class OutOfMemoryError(MamError, MemoryError):
    """A library failed because memory ran out. The input and the options are not at fault."""


class AccuracyError(MamError):
    """A result that is not finite, or too far from its reference."""


class ClosedPipeError(MamError):
    """The program that read standard output has exited, as `head` does. The command then ends with no message."""


NO_MEMORY = "Memory ran out. Free some, or use a smaller size or batch."

# Most libraries have no exception class for running out of memory, so we recognise their messages. This pattern covers
# PyTorch, ONNX Runtime, OpenVINO, OpenCV, Pillow, C++, Python and the loader of shared libraries.
_OUT_OF_MEMORY_MESSAGES = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|out of memory|(not enough|insufficient) memory|bad.alloc"
    r"|alloc(ation)? failed|can't start new thread|could not create a primitive$"
    r"|failed to map segment|cannot map zero-fill pages|pthread_create (has )?failed",
    re.IGNORECASE,
)
_MIN_FREE_BYTES = 2**28  # If a library fails while less than this can be allocated, lack of memory is the cause.

_MAX_QUOTE_CHARACTERS = 300

# For each optional module, the extra that installs it. The suggested pip command uses only the first word.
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


def missing_extra(error: ImportError) -> MamError:
    """Turn a failed import into an error that names the extra to install, or the other cause of the failure."""
    if is_out_of_memory(error):
        return OutOfMemoryError(NO_MEMORY)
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
    """Return the start of another library's error message, for quoting inside our own message."""
    return str(error).strip().partition("\n")[0][:_MAX_QUOTE_CHARACTERS].rstrip(". ") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or any exception that caused it, says that memory ran out."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if _says_out_of_memory(cause):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return False


def _says_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    if code := getattr(error, "errno", None):
        # FFmpeg returns EAGAIN when it cannot start a thread, because there is no room for the thread's stack.
        return code == errno.ENOMEM or (code == errno.EAGAIN and type(error).__module__ == "av.error")
    # A file's name could match by accident. It may be anywhere in an InputError, and Pillow puts it after "name=".
    message = "" if isinstance(error, InputError) else str(error).partition("name=")[0]
    return bool(_OUT_OF_MEMORY_MESSAGES.search(message))


def raise_if_out_of_memory(error: BaseException | None = None) -> None:
    """Raise an OutOfMemoryError if a library's `error` says that memory ran out, or if almost no memory is free.

    Call this before blaming a failure on the input. Many codecs report a failed allocation as bad data or as a generic
    error, so only a trial allocation shows the cause.
    """
    with suppress(MemoryError):
        if not (error and is_out_of_memory(error)):
            bytes(_MIN_FREE_BYTES)  # This is quick, since the pages are only reserved and never touched.
            return
    raise OutOfMemoryError(NO_MEMORY) from None  # The library's message may contain a URL with its password.


def message_for(error: BaseException) -> str:
    """Return the error as one line for the user."""
    if not isinstance(error, MamError) and is_out_of_memory(error):
        return NO_MEMORY
    if isinstance(error, ImportError):
        return str(missing_extra(error))
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Check the path, its permissions and the free space."
    return " ".join(str(error).splitlines())
