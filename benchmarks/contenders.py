"""The things that are timed. Each is a small description that any process can open, and loads only what it needs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from runtime import Engine
from runtime.backends.cpu import usable_cores
from runtime.clips import CLIP_FRAMES
from runtime.cuda.runner import CudaRunner


@dataclass(frozen=True)
class Runner:
    """`maps` and `timed` go from host to host. `compute` returns the GPU's own seconds for the same work."""

    library: str
    maps: Callable[[], np.ndarray]
    timed: Callable[[], object]
    compute: Callable[[], float] | None = None


@dataclass(frozen=True)
class Contender:
    """`kind` is engine, inductor, onnxruntime, openvino, eager, eager-half or compiled."""

    name: str
    kind: str
    path: Path
    device: str
    precision: str = "fp32"
    ours: bool = False

    @contextmanager
    def open(self, clips: np.ndarray) -> Iterator[Runner]:
        if self.kind in ("engine", "inductor"):
            with self._engine() as engine:
                yield _engine_runner(engine, clips)
        else:
            yield {"onnxruntime": _onnxruntime, "openvino": _openvino}.get(self.kind, _pytorch)(self, clips)

    def _engine(self) -> Engine:
        if self.kind == "engine":
            return Engine(self.path, self.device)
        from runtime.backends.pytorch import open_pt2

        return Engine(open_pt2(self.path, self.device, inductor=True))


def _engine_runner(engine: Engine, clips: np.ndarray) -> Runner:
    backend, spec = engine.backend, engine.spec
    timed: Callable[[], object] = lambda: engine(clips)  # noqa: E731
    runs = [min(spec.max_batch, len(clips) - start) for start in range(0, len(clips), spec.max_batch)]
    if spec.stream:  # In its steady state, as a camera would drive it.
        maps, runs = engine.stream(cycle(clips[0])), runs * CLIP_FRAMES
        timed = lambda: list(islice(maps, len(runs)))  # noqa: E731
    compute = (lambda: sum(map(backend.time_compute, runs))) if isinstance(backend, CudaRunner) else None
    return Runner(backend.library, lambda: engine(clips), timed, compute)


def _onnxruntime(contender: Contender, clips: np.ndarray) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 3
    session = onnxruntime.InferenceSession(contender.path, options, providers=["CPUExecutionProvider"])

    def run() -> np.ndarray:
        return session.run(["saliency"], {"clips": clips})[0]

    return Runner(f"ONNX Runtime {onnxruntime.__version__}", run, run)


def _openvino(contender: Contender, clips: np.ndarray) -> Runner:
    import sys

    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # Importing OpenVINO would report usage.
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(contender.path, "CPU", settings)

    def run() -> np.ndarray:
        return model(clips)["saliency"]

    return Runner(f"OpenVINO {openvino.__version__.partition('-')[0]}", run, run)


def _pytorch(contender: Contender, clips: np.ndarray) -> Runner:
    import torch

    from mamnet import checkpoint

    network: Any = checkpoint.load(contender.path).to(contender.device)
    if contender.kind != "eager":
        network = network.half().to(memory_format=torch.channels_last)
    if contender.kind == "compiled":
        network = torch.compile(network, mode="max-autotune", dynamic=False)
    torch.backends.cudnn.benchmark = True
    on_gpu, pixels = contender.device != "cpu", torch.from_numpy(clips)
    staged = pixels.pin_memory() if on_gpu else pixels
    resident = staged.to(contender.device)

    @torch.no_grad()
    def run() -> np.ndarray:
        if on_gpu:
            resident.copy_(staged.copy_(pixels), non_blocking=True)
        return network(resident).float().cpu().numpy()

    @torch.no_grad()
    def compute() -> float:
        with torch.cuda.device(contender.device):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            network(resident)
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1000

    return Runner(f"PyTorch {torch.__version__}", run, run, compute if on_gpu else None)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
