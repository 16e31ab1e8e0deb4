"""Loading OpenVINO without its telemetry, and asking it what this CPU can do."""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...errors import BackendError, require
from ...forks import after_fork, never_free

_TELEMETRY = "openvino_telemetry"
_inherited = False  # Whether OpenVINO was started in a parent process, before the fork that made this one.


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def openvino() -> ModuleType:
    """Import OpenVINO with its telemetry package hidden. Otherwise the import would report usage over the network."""
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino")
    finally:
        sys.modules.pop(_TELEMETRY, None)
        if earlier:
            sys.modules[_TELEMETRY] = earlier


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
    """Whether OpenVINO can be used, and this CPU computes in bfloat16 (with AVX512_BF16, or AMX).

    OpenVINO's list of capabilities has BF16 even on CPUs that can only convert it, such as Arrow Lake. Its default
    precision is bfloat16 only where the CPU computes in it.
    """
    return usable() and core().get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino().Type.bf16


def is_known_to_have_vnni() -> bool:
    """OpenVINO does not report the VNNI instructions for INT8, but every CPU for which it lists BF16 has them."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
