"""Finding TensorRT or TensorRT-RTX, its log, and its caches."""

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
    """Fail if pip's build of this module is for a CUDA that `gpu` cannot run. JetPack's always suits its GPU."""
    for cuda in ("12", "13"):
        with suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(f"{name}_cu{cuda}_bindings")
            return gpu.require_cuda(cuda, f"{name} {version}")
    return None


def installed() -> list[str]:
    return [name for name in MODULES if importlib.util.find_spec(name)]


class Log:
    """What TensorRT said during one operation."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.errors: list[str] = []

    def failure(self) -> str:
        return first_line(self.errors[0]) if self.errors else "it gave no reason"


class TensorRt:
    """Get one with `library`: TensorRT keeps the first logger that it is given, so a process has just one."""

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
        self._logs.append(log := Log())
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
        """A cache only saves time, so a read-only home is no error."""
        with suppress(OSError, InputError), atomic(self._cache(name)) as draft:
            draft.write_bytes(content)


library = functools.cache(TensorRt)


def no_library() -> BackendError:
    return BackendError(
        'TensorRT is not installed. Install the rtx or tensorrt extra: pip install ".[rtx]" in the project\'s folder.'
    )
