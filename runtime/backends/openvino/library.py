"""Loading OpenVINO so that it sends nothing, and what it can do on this CPU."""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...errors import require

_TELEMETRY = "openvino_telemetry"


def installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def openvino() -> ModuleType:
    """Importing OpenVINO reports usage over the network, unless its telemetry package cannot be imported."""
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino")
    finally:
        sys.modules.pop(_TELEMETRY, None)
        sys.modules.update({_TELEMETRY: earlier} if earlier else {})


@functools.cache
def core() -> Any:
    return openvino().Core()


def library_name() -> str:
    return f"OpenVINO {openvino().__version__.partition('-')[0]}"


def has_bfloat16() -> bool:
    """Whether OpenVINO is installed, and this CPU has instructions for bfloat16."""
    return installed() and "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
