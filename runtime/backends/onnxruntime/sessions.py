"""Creating ONNX Runtime's sessions, and turning its errors into one-line messages."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...errors import BackendError, UnavailableError, raise_if_out_of_memory, require
from ...spec import Spec
from ..cpu import CpuRunner, usable_cores

CUDA = "CUDAExecutionProvider"
# The advice avoids --force-reinstall, which would install a later cuDNN than PyTorch needs.
REINSTALL_CUDNN = "Run pip uninstall nvidia-cudnn-cu13, then install the gpu extra again."

# If an error message matches one of these patterns, the machine is at fault. Each value states the cause and the fix.
_MACHINE_PROBLEMS = {
    r"cudnn is (not |un)available|libcudnn|cudnn\w*64_\d|CUDNN_STATUS_SUBLIBRARY": (
        f"cuDNN 9 is missing or broken. {REINSTALL_CUDNN}"
    ),
    r"no kernel image|NoKernelImage": "This ONNX Runtime has no code for this GPU. Run model.plan, or use device cpu.",
    r"driver version is insufficient": "The NVIDIA driver is too old. Upgrade it, or use device cpu.",
    r"out of memory|failed to allocate|ALLOC_FAILED|bad.alloc": (
        "Memory ran out. Free some, or export with a smaller --max-batch."
    ),
    r"failed to load (shared )?library": "A CUDA library is missing. Reinstall the gpu extra, or use device cpu.",
}


def has_cuda() -> bool:
    return CUDA in require("onnxruntime").get_available_providers()


def library_name() -> str:
    return f"ONNX Runtime {require('onnxruntime').__version__}"


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failure of ONNX Runtime into one line with the cause and the fix. `action` is "load" or "run"."""
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class.
        message = " ".join(str(error).split())
        # The cause is buried among source files and C++ signatures, so the whole message is quoted.
        failure = f"ONNX Runtime cannot {action} the engine ({message.rstrip('. ')})."
        for pattern, advice in _MACHINE_PROBLEMS.items():
            if re.search(pattern, message, re.IGNORECASE):
                raise UnavailableError(f"{failure} {advice}") from error
        raise_if_out_of_memory(error)
        is_from_cuda = re.search(r"(CUDA|CUDNN|CUBLAS) (failure|error)", message, re.IGNORECASE)
        advice = "Check the GPU with nvidia-smi, or use device cpu." if is_from_cuda else "Export it again."
        raise BackendError(f"{failure} {advice}") from error


def session_options() -> Any:
    options = require("onnxruntime").SessionOptions()
    options.log_severity_level = 4  # Log only fatal errors. The others come back as exceptions.
    return options


def new_session(model: bytes, options: Any, provider: Any, disabled_optimizers: Sequence[str] = ()) -> Any:
    ort = require("onnxruntime")
    # Turn telemetry off here too, because the variable has no effect if the application imported ONNX Runtime first.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        ort.disable_telemetry_events()
    with explained("load"):
        return ort.InferenceSession(
            model, options, providers=[provider], enable_fallback=False, disabled_optimizers=disabled_optimizers
        )


def cpu_session(model: bytes, threads: int | None = None, as_written: bool = False, int8: bool = False) -> Any:
    """Create a session on the CPU.

    With `as_written`, the graph runs without any optimisation. `int8` says that the graph has quantised layers.
    """
    ort = require("onnxruntime")
    options = session_options()
    options.intra_op_num_threads = threads or usable_cores()
    # Idle workers would otherwise keep spinning after a run, on cores that video decoding and encoding need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # MatMulAddFusion is disabled for INT8, because it would make INT8 linear layers compute in floating point.
    return new_session(model, options, "CPUExecutionProvider", ["MatMulAddFusion"] if int8 else [])


def cpu_runner(
    spec: Spec, model: bytes, threads: int | None = None, as_written: bool = False, name: str = "The graph"
) -> CpuRunner:
    """Return a back end that runs `model` in a `cpu_session`. `name` stands for the file in error messages."""
    session = cpu_session(model, threads, as_written, spec.precision == "int8")
    names = list(spec.outputs)
    spec.require_tensors({value.name: value.shape for value in session.get_inputs() + session.get_outputs()}, name)

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with explained("run"):
            return dict(zip(names, session.run(names, inputs), strict=True))

    # The session works after a fork. The child has no worker threads, so the calling thread does all the work.
    return CpuRunner(spec, library_name(), run, works_after_fork=True)
