"""Loading OpenVINO without its telemetry, and asking it what this CPU can do."""

import functools
import importlib.util
import sys
from types import ModuleType
from typing import Any

from ...errors import BackendError, require
from ...forks import after_fork, never_free

_TELEMETRY = "openvino_telemetry"
_inherited = False  # This is true in a forked process whose parent had already started OpenVINO.


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def openvino() -> ModuleType:
    """Import OpenVINO with its telemetry package hidden. Otherwise the import would report usage over the network."""
    already_imported = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino")
    finally:
        sys.modules.pop(_TELEMETRY, None)
        if already_imported:
            sys.modules[_TELEMETRY] = already_imported


@functools.cache
def _core() -> Any:
    return openvino().Core()


def core() -> Any:
    """Return the process's one OpenVINO `Core`, or raise an error if a fork has made it unusable."""
    if _inherited:
        raise BackendError(
            "OpenVINO was in use when this process was forked, and would hang. "
            'Give library="onnxruntime", or start processes with spawn.'
        )
    return _core()


@after_fork
def _disable_in_forked_child() -> None:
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

    This asks for OpenVINO's default precision, which is bfloat16 only on such a CPU. OpenVINO's list of capabilities is
    no guide, because it has BF16 even on CPUs that can only convert to bfloat16, such as Arrow Lake.
    """
    return usable() and core().get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino().Type.bf16


def is_known_to_have_vnni() -> bool:
    """Whether this CPU certainly has the VNNI instructions, which speed up INT8.

    OpenVINO does not report VNNI, but every CPU for which it lists BF16 has VNNI too.
    """
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
