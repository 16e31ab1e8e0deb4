"""Runs exported MMN-VSOD engines. Importing this package loads neither torch nor a GPU library."""

from .engine import Engine
from .errors import AccuracyError, BackendError, InputError, MamError

__all__ = ["AccuracyError", "BackendError", "Engine", "InputError", "MamError"]
