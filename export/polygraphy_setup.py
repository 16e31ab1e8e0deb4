"""Polygraphy's settings, for this process and for its command line."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from runtime.errors import require

_LIBRARY_PATH = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"


def import_polygraphy(rtx: bool) -> ModuleType:
    """It will log only errors, and never install a package, whatever the environment says.

    Its modules choose between TensorRT and TensorRT-RTX when they are first imported, so call this before that.
    """
    polygraphy = require("polygraphy")
    config: Any = require("polygraphy.config")
    config.AUTOINSTALL_DEPS, config.USE_TENSORRT_RTX = False, rtx
    logger = require("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.ERROR
    return polygraphy


def environment(rtx: bool) -> dict[str, str]:
    """The variables that Polygraphy needs to run a plan of TensorRT, or with `rtx` of TensorRT-RTX."""
    settings = {"POLYGRAPHY_AUTOINSTALL_DEPS": "0", "POLYGRAPHY_USE_TENSORRT_RTX": str(int(rtx))}
    # Polygraphy does not look where CUDA 13's wheels put the CUDA runtime. If there is none, its own error says so.
    with suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if runtime := load_nvidia_dynamic_lib("cudart").abs_path:
            folders = [str(Path(runtime).parent), *os.environ.get(_LIBRARY_PATH, "").split(os.pathsep)]
            settings[_LIBRARY_PATH] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return settings
