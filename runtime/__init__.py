"""Runs exported MMN-VSOD engines. Importing this package does not load OpenCV, torch or a GPU library."""

import os
from typing import TYPE_CHECKING

from .engine import Engine
from .errors import AccuracyError, BackendError, InputError, MamError

if TYPE_CHECKING:
    from .live import Live
else:

    def __getattr__(name: str) -> type:
        """Import `Live` on first use. It needs OpenCV, which takes longer to import than all the rest."""
        if name != "Live":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .live import Live

        return Live


# ONNX Runtime's own builds report usage over the network unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["AccuracyError", "BackendError", "Engine", "InputError", "Live", "MamError"]
