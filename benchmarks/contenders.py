"""The things that `mam-bench` times.

A contender can be sent to a new process, where its memory is measured. So each imports its library only when it opens.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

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

Kind = Literal[
    "engine",  # An engine file in our `Engine`.
    "inductor",  # A .pt2 file in our `Engine`, compiled by torch.compile.
    "polygraphy",  # A plan in NVIDIA's own runner.
    "onnxruntime",  # An ONNX file in ONNX Runtime on the CPU.
    "openvino",  # An ONNX file in OpenVINO, with its floating-point layers in FP32.
    "openvino-defaults",  # The same in the precision that OpenVINO chooses.
    "eager",  # A checkpoint in PyTorch, in FP32.
    "eager-half",  # The same in FP16, with channels last.
    "compiled",  # That again, compiled by torch.compile.
]


@dataclass(frozen=True)
class Runner:
    """A contender that has been opened on a batch of clips."""

    library: str
    maps: Callable[[], np.ndarray]  # Returns the maps of the clips.
    timed: Callable[[], object]  # Processes the clips, from host memory to host memory.
    compute: Callable[[], float] | None = None  # On a GPU, returns its seconds for that work without the copies.
    engine: Engine | None = None


@dataclass(frozen=True)
class Contender:
    """One row of the benchmark: a file, and the way to run it."""

    name: str
    kind: Kind
    path: Path
    device: str
    precision: str = "fp32"
    network: str = "paper"
    ours: bool = False  # False for a baseline.
    allows_tf32: bool = False  # Whether its FP32 layers may compute in TF32, which has only FP16's digits.
    failure: str = ""  # Why its file could not be made, if it could not.
    library: Library | None = None  # The library that `Engine` should use for an ONNX file.

    def open(self, clips: np.ndarray) -> AbstractContextManager[Runner]:
        if self.failure:
            raise BackendError(self.failure)
        return _OPENERS[self.kind](self, clips)


def cause_of(error: Exception) -> str:
    """Say in one line why something did not run."""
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
        timed: Callable[[], object] = partial(engine, clips)
        batches = [min(spec.max_batch, len(clips) - start) for start in range(0, len(clips), spec.max_batch)]
        if spec.stream:  # Time it in the middle of an endless video, as a camera would drive it.
            batches = [1] * len(clips) * CLIP_FRAMES
            stream = engine.stream(cycle(clips[0]))
            timed = lambda: list(islice(stream, len(batches)))  # noqa: E731
        compute = (lambda: sum(map(backend.time_compute, batches))) if isinstance(backend, CudaRunner) else None
        yield Runner(backend.library, partial(engine, clips), timed, compute, engine)


@contextmanager
def _polygraphy(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    """Open a plan in NVIDIA's own runner, with none of our code between the clips and TensorRT."""
    from export.cross_check import import_polygraphy, polygraphy_environment
    from runtime.backends.tensorrt.libraries import library

    tensorrt = library(read_spec(contender.path).built_by.partition(" ")[0])
    version = import_polygraphy(tensorrt.rtx).__version__
    os.environ.update(polygraphy_environment(tensorrt.rtx))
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
    options.intra_op_num_threads = usable_cores()
    options.log_severity_level = 3  # Log only errors.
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
    from runtime.backends.pytorch.gpu_support import full_precision_settings, require_torch_cuda

    on_gpu = contender.device != "cpu"
    if on_gpu:
        require_torch_cuda(gpu_index(contender.device))
    network: Any = checkpoint.load(contender.path).to(contender.device)
    if contender.kind != "eager":
        network = network.half().to(memory_format=torch.channels_last)
    if contender.kind == "compiled":
        network = torch.compile(network, mode="max-autotune", dynamic=False)
    pixels = torch.from_numpy(clips)
    pinned = pixels.pin_memory() if on_gpu else pixels
    on_device = pinned.to(contender.device)

    def forward() -> torch.Tensor:
        # By default cuDNN would compute FP32 convolutions in TF32, which our FP32 engines do not.
        with torch.no_grad(), full_precision_settings():
            return network(on_device)

    def run() -> np.ndarray:
        if on_gpu:
            pinned.copy_(pixels)
            on_device.copy_(pinned, non_blocking=True)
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
    "engine": _engine,
    "inductor": _engine,
    "polygraphy": _polygraphy,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "openvino-defaults": _openvino,
    "eager": _pytorch,
    "eager-half": _pytorch,
    "compiled": _pytorch,
}


def seconds(work: Callable[[], object]) -> float:
    """Run `work` once, and return its wall-clock time."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
