"""Finding inputs, and reading frames and audio from them.

`source.Source` reads one input. It uses `container_reader` for what FFmpeg opens, and `images` for image files.

Code outside `runtime.video` uses only the names in `__all__`. Each is imported on first use, so that a program which
reads only image files does not load PyAV.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .discovery import find_inputs
    from .images import read_still
    from .sampling import count_clips, decode_clips

__all__ = ["count_clips", "decode_clips", "find_inputs", "read_still"]

_MODULES = {"count_clips": "sampling", "decode_clips": "sampling", "find_inputs": "discovery", "read_still": "images"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
