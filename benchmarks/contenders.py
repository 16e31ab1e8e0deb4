"""The contenders that `mam-bench` times: our engines and the baselines, each a file with a way to run it.

To measure a contender's memory, it is opened in a new process. Each contender imports its library only when it is
opened, so that the other contenders' libraries do not count in that measurement.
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
from runtime.backends.opening import open_unverified
from runtime.backends.openvino import library as openvino
from runtime.clips import CLIP_FRAMES
from runtime.cuda.driver import Device
from runtime.cuda.runner import CudaRunner
from runtime.errors import first_line, message_for
from runtime.spec import read_spec

# A contender's kind says which type of file it has, and what runs that file.
Kind = Literal[
    "engine",  # An engine file, run by our `Engine`.
    "compiled-engine",  # A .pt2 engine file, run by our `Engine` after torch.compile.
    "polygraphy",  # A TensorRT plan, run by NVIDIA's Polygraphy.
    "onnxruntime",  # An ONNX file, run by ONNX Runtime on the CPU.
    "openvino",  # An ONNX file, run by OpenVINO with its floating-point layers in FP32.
    "openvino-defaults",  # An ONNX file, run by OpenVINO in the precision that OpenVINO chooses.
    "eager",  # A checkpoint, run by plain PyTorch in FP32.
    "eager-half",  # A checkpoint, run by plain PyTorch in FP16 with channels last.
    "compiled",  # A checkpoint, run by PyTorch in FP16 with channels last, after torch.compile.
]


@dataclass(frozen=True)
class Runner:
    """A contender that has been opened on a batch of clips.

    Attributes:
        library: The name and version of the inference library.
        maps: Runs the contender, and returns the clips' saliency maps.
        timed: The call that the benchmark times. It processes the clips, from host memory to host memory.
        time_compute: Runs the network once on a GPU, and returns the GPU's time in seconds, without the copies to and
            from the host. It is None where that time cannot be measured.
        engine: The `Engine`, if one runs this contender.
    """

    library: str
    maps: Callable[[], np.ndarray]
    timed: Callable[[], object]
    time_compute: Callable[[], float] | None = None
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
    ours: bool = False  # This is true for the engines under test, and false for a baseline.
    allows_tf32: bool = False  # If true, its FP32 layers may compute in TF32, which is only as precise as FP16.
    failure: str = ""  # If its file could not be made, this says why.
    library: Library | None = None  # If set, `Engine` runs an ONNX file with this library.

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
def _open_engine(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    if contender.kind == "compiled-engine":
        from runtime.backends.pytorch import open_pt2

        backend = open_pt2(contender.path, contender.device, inductor=True)
    else:  # The self-test is skipped, so that a wrong engine still gets its row, with its error and a cross-check.
        backend = open_unverified(contender.path, contender.device, library=contender.library)
    with Engine(backend) as engine:
        spec = engine.spec
        timed: Callable[[], object] = partial(engine, clips)
        batch_sizes = [min(spec.max_batch, len(clips) - start) for start in range(0, len(clips), spec.max_batch)]
        # An engine that takes one frame at a time is timed on an endless video, as a camera would drive it.
        if spec.stream:
            batch_sizes = [1] * len(clips) * CLIP_FRAMES
            results = engine.stream(cycle(clips[0]))
            timed = lambda: list(islice(results, len(batch_sizes)))  # noqa: E731
        time_compute = None
        if isinstance(backend, CudaRunner):
            time_compute = lambda: sum(map(backend.time_compute, batch_sizes))  # noqa: E731
        yield Runner(backend.library, partial(engine, clips), timed, time_compute, engine)


@contextmanager
def _open_polygraphy(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    """Open a plan in NVIDIA's Polygraphy, with none of our code between the clips and TensorRT."""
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
def _open_onnxruntime(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.log_severity_level = 3  # Log only errors.
    session = onnxruntime.InferenceSession(contender.path, options, providers=["CPUExecutionProvider"])

    def run() -> np.ndarray:
        return session.run(["saliency"], {"clips": clips})[0]

    yield Runner(f"ONNX Runtime {onnxruntime.__version__}", run, run)


@contextmanager
def _open_openvino(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
    settings = {} if contender.kind == "openvino-defaults" else {"INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.core().compile_model(contender.path, "CPU", settings)

    def run() -> np.ndarray:
        return model(clips)["saliency"]

    yield Runner(openvino.library_name(), run, run)


@contextmanager
def _open_pytorch(contender: Contender, clips: np.ndarray) -> Iterator[Runner]:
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
        # Turn TF32 off, as our FP32 engines do. By default cuDNN would use it for FP32 convolutions.
        with torch.no_grad(), full_precision_settings():
            return network(on_device)

    def run() -> np.ndarray:
        if on_gpu:
            pinned.copy_(pixels)
            on_device.copy_(pinned, non_blocking=True)
        return forward().float().cpu().numpy()

    def time_compute() -> float:
        with torch.cuda.device(contender.device):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            forward()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1000

    yield Runner(f"PyTorch {torch.__version__}", run, run, time_compute if on_gpu else None)


_OPENERS = {
    "engine": _open_engine,
    "compiled-engine": _open_engine,
    "polygraphy": _open_polygraphy,
    "onnxruntime": _open_onnxruntime,
    "openvino": _open_openvino,
    "openvino-defaults": _open_openvino,
    "eager": _open_pytorch,
    "eager-half": _open_pytorch,
    "compiled": _open_pytorch,
}


def seconds(work: Callable[[], object]) -> float:
    """Call `work` once, and return how many seconds of wall-clock time it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
