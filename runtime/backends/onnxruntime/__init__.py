"""ONNX Runtime, on the CPU or on CUDA."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...cuda.driver import Device, has_gpu
from ...cuda.pool import Pool
from ...cuda.runner import CudaRunner
from ...errors import BackendError, InputError, first_line, require
from ...spec import Spec, read_spec
from .. import Backend, gpu_index
from ..cpu import CpuRunner, usable_cores

CUDA = "CUDAExecutionProvider"


def has_cuda() -> bool:
    return CUDA in require("onnxruntime").get_available_providers()


def open_onnx(path: Path, device: str | None, threads: int | None) -> Backend:
    spec, can_cuda = read_spec(path), has_cuda()
    if device == "cpu" or (device is None and (spec.cpu_only or not can_cuda or not has_gpu())):
        from .cpu_graph import load_for_cpu

        # TensorRT's INT8 graph has 8-bit weights, which ONNX Runtime's fast kernels overflow on many CPUs.
        as_written = spec.precision == "int8" and not spec.cpu_only
        return cpu_runner(spec, load_for_cpu(path), threads, as_written)
    if spec.cpu_only:
        raise InputError(f"{path} is the INT8 graph for CPUs. On a GPU, run the plan built from model.trt.onnx.")
    gpu = Device(gpu_index(device))
    if not can_cuda:
        raise BackendError("This ONNX Runtime has no CUDA support. Uninstall onnxruntime and install the gpu extra.")
    return CudaRunner(gpu, partial(OnnxProgram, path, spec))


def cpu_runner(spec: Spec, model: bytes, threads: int | None = None, as_written: bool = False) -> CpuRunner:
    session, names = cpu_session(model, threads, as_written), list(spec.outputs)
    return CpuRunner(spec, _library(), lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)))


def cpu_session(model: bytes, threads: int | None = None, as_written: bool = False) -> Any:
    ort = require("onnxruntime")
    options = _options()
    options.intra_op_num_threads = threads or usable_cores()
    # Idle workers would otherwise keep spinning after a run, on cores that the codecs need.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if as_written:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return _session(model, options, "CPUExecutionProvider")


def _library() -> str:
    return f"ONNX Runtime {require('onnxruntime').__version__}"


def _options() -> Any:
    options = require("onnxruntime").SessionOptions()
    options.log_severity_level = 4  # Failures come back as exceptions.
    return options


def _session(model: bytes, options: Any, provider: Any) -> Any:
    try:
        return require("onnxruntime").InferenceSession(model, options, providers=[provider], enable_fallback=False)
    except Exception as error:  # Its errors share no base class.
        raise BackendError(f"ONNX Runtime cannot load the engine ({first_line(error)}). Export it again.") from error


class OnnxProgram:
    """The CUDA provider, on our buffers and our stream."""

    def __init__(self, path: Path, spec: Spec, pool: Pool, stream: int) -> None:
        ort = require("onnxruntime")
        self.spec, self.library, self._index = spec, _library(), pool.device.index
        ort.preload_dlls()
        settings = {"device_id": str(self._index), "user_compute_stream": str(stream), "use_tf32": "0"}
        self._session = _session(path.read_bytes(), _options(), (CUDA, settings))
        pool.callback(delattr, self, "_session")
        if CUDA not in self._session.get_providers():
            raise BackendError(
                "ONNX Runtime cannot load its CUDA libraries. Reinstall the gpu extra, or use device cpu."
            )
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def prepare(self, batch: int, addresses: Mapping[str, int]) -> Callable[[], None]:
        binding = self._session.io_binding()
        for tensors, bind in ((self.spec.inputs, binding.bind_input), (self.spec.outputs, binding.bind_output)):
            for name, tensor in tensors.items():
                bind(name, "cuda", self._index, np.dtype(tensor.dtype).type, tensor.at(batch), addresses[name])
        return partial(self._session.run_with_iobinding, binding, self._run_options)
