"""Finding and importing TensorRT or TensorRT-RTX, capturing its log, and storing its caches."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...cuda.driver import Device
from ...errors import BackendError, InputError, first_line, require
from ...files import atomic, cache_folder

MODULES = ("tensorrt", "tensorrt_rtx")


def require_driver(name: str, gpu: Device) -> None:
    """Fail if the module `name` came from pip and needs a newer driver or GPU. JetPack's own always fits its GPU."""
    for cuda in ("12", "13"):
        with suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(f"{name}_cu{cuda}_bindings")
            return gpu.require_cuda(cuda, f"{name} {version}")
    return None


def installed() -> list[str]:
    return [name for name in MODULES if importlib.util.find_spec(name)]


class Log:
    """The messages that TensorRT logged during one operation."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []

    def failure(self) -> str:
        return first_line(self.errors[0]) if self.errors else "it gave no reason"


class TensorRt:
    """An imported TensorRT module. Get it with `library`, since TensorRT allows a process only one logger."""

    def __init__(self, name: str) -> None:
        self.trt = trt = require(name)
        self.rtx = name == "tensorrt_rtx"
        self.version = f"{name} {trt.__version__}"
        logs: list[Log] = []

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                for log in list(logs):
                    log.lines += message.splitlines()
                    if int(severity) <= int(trt.ILogger.Severity.ERROR):
                        log.errors.append(message)

        self._logs, self.logger = logs, Logger()

    @contextmanager
    def listen(self) -> Iterator[Log]:
        """Collect what TensorRT logs during the block."""
        log = Log()
        self._logs.append(log)
        try:
            yield log
        finally:
            self._logs.remove(log)

    def _cache(self, name: str) -> Path:
        return cache_folder() / self.version.replace(" ", "-") / name

    def read_cache(self, name: str) -> bytes:
        with suppress(OSError):
            return self._cache(name).read_bytes()
        return b""

    def write_cache(self, name: str, content: Any) -> None:
        """A cache only saves time, so a failure to write it is ignored."""
        with suppress(OSError, InputError), atomic(self._cache(name)) as temporary:
            temporary.write_bytes(content)


library = functools.cache(TensorRt)


def no_library() -> BackendError:
    return BackendError(
        'TensorRT is not installed. Install the rtx or tensorrt extra: pip install ".[rtx]" in the project\'s folder.'
    )
