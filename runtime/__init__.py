"""Runs exported MMN-VSOD engines. Importing this package loads neither torch nor a GPU library."""

import os

from .engine import Engine
from .errors import AccuracyError, BackendError, InputError, MamError
from .live import Live

# ONNX Runtime's own builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["AccuracyError", "BackendError", "Engine", "InputError", "Live", "MamError"]
