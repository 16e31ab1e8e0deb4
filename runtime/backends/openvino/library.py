"""Loading OpenVINO so that it sends nothing, and what it can do on this CPU."""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...errors import BackendError, require
from ...forks import after_fork, never_free

_TELEMETRY = "openvino_telemetry"
_inherited = False  # Whether it was started by a process that then forked this one.


@functools.cache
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
def _core() -> Any:
    return openvino().Core()


def core() -> Any:
    if _inherited:
        raise BackendError(
            "OpenVINO was in use when this process was forked, and would hang. "
            'Give library="onnxruntime", or start processes with spawn.'
        )
    return _core()


@after_fork
def _inherit() -> None:
    global _inherited
    if _core.cache_info().currsize:
        never_free(_core())
        _inherited = True


def usable() -> bool:
    return installed() and not _inherited


def library_name() -> str:
    return f"OpenVINO {openvino().__version__.partition('-')[0]}"


def has_bfloat16() -> bool:
    """Whether OpenVINO can be used, and this CPU has instructions for bfloat16."""
    return usable() and "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
