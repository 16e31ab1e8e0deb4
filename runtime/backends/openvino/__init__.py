"""The back end for ONNX files in OpenVINO on the CPU. It is faster than ONNX Runtime, and can use bfloat16."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import NO_MEMORY, BackendError, is_out_of_memory, raise_if_out_of_memory
from ...spec import Spec
from ..cpu import CpuRunner, usable_cores
from .library import core, has_bfloat16, is_known_to_have_vnni, library_name
from .rewrites import linear_as_convolutions, use_winograd


def openvino_runner(spec: Spec, model: Path | bytes, threads: int | None, name: str) -> CpuRunner:
    """Return a back end for an ONNX file or its content. `name` stands for the file in error messages.

    A batch runs one clip at a time, because a CPU gains nothing from a batch and fixed shapes run faster.
    """
    bfloat16 = spec.bfloat16 and has_bfloat16()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        "INFERENCE_NUM_THREADS": threads or usable_cores(),
        "ENABLE_CPU_PINNING": False,  # With pinning, several engines or processes would all share the same cores.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # Quantise nothing that the graph does not quantise itself.
    }
    openvino = core()
    with _explained("load"):
        graph = openvino.read_model(model) if isinstance(model, Path) else openvino.read_model(model, b"")
        spec.require_tensors(_shapes(graph, spec), name)
        graph.reshape({key: list(tensor.at(1)) for key, tensor in spec.inputs.items()})
        if spec.precision != "int8":
            use_winograd(graph, tile=2 if bfloat16 else 3)
        elif not is_known_to_have_vnni():
            linear_as_convolutions(graph)
        request = openvino.compile_model(graph, "CPU", settings).create_infer_request()
    one_at_a_time = threading.Lock()

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        batch = len(next(iter(inputs.values())))
        outputs = {name: np.empty(tensor.at(batch), np.float32) for name, tensor in spec.outputs.items()}
        with one_at_a_time, _explained("run"):
            for index in range(batch):
                results = request.infer({name: x[index : index + 1] for name, x in inputs.items()}, share_outputs=True)
                for name, output in outputs.items():
                    output[index] = results[name][0]
        return outputs

    return CpuRunner(spec, library_name() + (", bfloat16" if bfloat16 else ""), run)


def _shapes(graph: Any, spec: Spec) -> dict[str, list[int | None]]:
    """Return the shapes of the graph's inputs and outputs by name. Of a tensor's names, the one in `spec` is used."""
    expected = spec.inputs | spec.outputs
    shapes = {}
    for port in (*graph.inputs, *graph.outputs):
        name = next((name for name in port.names if name in expected), port.any_name)
        shapes[name] = [axis.get_length() if axis.is_static else None for axis in port.partial_shape]
    return shapes


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Turn a failure of OpenVINO into one line with the cause and the fix. `action` is "load" or "run"."""
    try:
        yield
    except RuntimeError as error:
        raise_if_out_of_memory()
        # The message's last line has the cause. Its earlier lines only name source files.
        cause = str(error).strip().rpartition("\n")[2][:300].rstrip(". ")
        fix = NO_MEMORY if is_out_of_memory(error) else 'Copy or export it again, or give library="onnxruntime".'
        raise BackendError(f"OpenVINO cannot {action} the engine ({cause}). {fix}") from error
