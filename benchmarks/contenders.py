"""The things that are timed. Each is a small description that any process can open, and loads only what it needs."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from runtime import BackendError, Engine, MamError
from runtime.backends import Library, gpu_index
from runtime.backends.cpu import usable_cores
from runtime.backends.openvino import library as openvino
from runtime.clips import CLIP_FRAMES
from runtime.cuda.driver import Device
from runtime.cuda.runner import CudaRunner
from runtime.errors import first_line, message_for
from runtime.spec import read_spec


@dataclass(frozen=True)
class Runner:
    """`maps` and `timed` go from host to host. `compute` returns the GPU's own seconds for the same work."""

    library: str
    maps: Callable[[], np.ndarray]
    timed: Callable[[], object]
    compute: Callable[[], float] | None = None
    engine: Engine | None = None


@dataclass(frozen=True)
class Contender:
    """`kind` is engine, inductor, polygraphy, onnxruntime, openvino, openvino-defaults, eager, eager-half or compiled.

    `failure` says why its file could not be made.
    """

    name: str
    kind: str
    path: Path
    device: str
    precision: str = "fp32"
    ours: bool = False
    failure: str = ""
    library: Library | None = None  # For an engine's ONNX file.

    @property
    def required(self) -> bool:
        """Whether the user named it, so that the benchmark is pointless without it."""
        return self.ours and self.kind == "engine"

    def open(self, clips: np.ndarray) -> AbstractContextManager[Runner]:
        if self.failure:
            raise BackendError(self.failure)
        return _OPENERS[self.kind](self, clips)


def cause_of(error: Exception) -> str:
    """One line on why a contender did not run."""
    if isinstance(error, MamError | ImportError | OSError):
        return message_for(error)
    return f"{type(error).__name__}: {first_line(error)}."


@contextmanager
def _engine(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    source: Any = contender.path
    if contender.kind == "inductor":
        from runtime.backends.pytorch import open_pt2

        source = open_pt2(contender.path, contender.device, inductor=True)
    with Engine(source, contender.device, library=contender.library) as engine:
        backend, spec = engine.backend, engine.spec
        timed: Callable[[], object] = lambda: engine(clips)  # noqa: E731
        runs = [min(spec.max_batch, len(clips) - start) for start in range(0, len(clips), spec.max_batch)]
        if spec.stream:  # In its steady state, as a camera would drive it.
            maps, runs = engine.stream(cycle(clips[0])), runs * CLIP_FRAMES
            timed = lambda: list(islice(maps, len(runs)))  # noqa: E731
        compute = (lambda: sum(map(backend.time_compute, runs))) if isinstance(backend, CudaRunner) else None
        yield Runner(backend.library, lambda: engine(clips), timed, compute, engine)


@contextmanager
def _polygraphy(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    """NVIDIA's own runner, with none of our code between the clips and TensorRT."""
    from export.polygraphy_setup import environment, import_polygraphy
    from runtime.backends.tensorrt.libraries import library

    tensorrt = library(read_spec(contender.path).built_by.partition(" ")[0])
    version = import_polygraphy(tensorrt.rtx).__version__
    os.environ.update(environment(tensorrt.rtx))
    from polygraphy.backend import trt

    gpu = Device(gpu_index(contender.device))
    with gpu, tensorrt.listen() as log:
        runtime = tensorrt.trt.Runtime(tensorrt.logger)
        runner = trt.TrtRunner(trt.EngineFromBytes(contender.path.read_bytes(), runtime))
        try:
            runner.activate()
        except Exception as error:
            reason = log.failure() if log.errors else first_line(error)
            raise BackendError(f"Polygraphy cannot run the plan ({reason}).") from error

    def run() -> np.ndarray:
        with gpu:
            return runner.infer({"clips": clips}, check_inputs=False)["saliency"]

    try:
        yield Runner(f"{tensorrt.version}, Polygraphy {version}", run, run)
    finally:
        with gpu:
            runner.deactivate()


@contextmanager
def _onnxruntime(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
    session = onnxruntime.InferenceSession(contender.path, options, providers=["CPUExecutionProvider"])

    def run() -> np.ndarray:
        return session.run(["saliency"], {"clips": clips})[0]

    yield Runner(f"ONNX Runtime {onnxruntime.__version__}", run, run)


@contextmanager
def _openvino(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    settings = {} if contender.kind == "openvino-defaults" else {"INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.core().compile_model(contender.path, "CPU", settings)

    def run() -> np.ndarray:
        return model(clips)["saliency"]

    yield Runner(openvino.library_name(), run, run)


@contextmanager
def _pytorch(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    import torch

    from mamnet import checkpoint
    from runtime.backends.pytorch.gpu_support import require_torch_cuda

    on_gpu, pixels = contender.device != "cpu", torch.from_numpy(clips)
    if on_gpu:
        require_torch_cuda(gpu_index(contender.device))
    network: Any = checkpoint.load(contender.path).to(contender.device)
    if contender.kind != "eager":
        network = network.half().to(memory_format=torch.channels_last)
    if contender.kind == "compiled":
        network = torch.compile(network, mode="max-autotune", dynamic=False)
    staged = pixels.pin_memory() if on_gpu else pixels
    resident = staged.to(contender.device)

    def forward() -> torch.Tensor:
        # By default cuDNN would compute FP32 convolutions in TF32, which our FP32 engines do not.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            return network(resident)

    def run() -> np.ndarray:
        if on_gpu:
            resident.copy_(staged.copy_(pixels), non_blocking=True)
        return forward().float().cpu().numpy()

    def compute() -> float:
        with torch.cuda.device(contender.device):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            forward()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1000

    yield Runner(f"PyTorch {torch.__version__}", run, run, compute if on_gpu else None)


_OPENERS = {
    **dict.fromkeys(["engine", "inductor"], _engine),
    **dict.fromkeys(["eager", "eager-half", "compiled"], _pytorch),
    "polygraphy": _polygraphy,
    "onnxruntime": _onnxruntime,
    **dict.fromkeys(["openvino", "openvino-defaults"], _openvino),
}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
