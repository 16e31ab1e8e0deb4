"""Measuring a benchmark contender's latency, memory and time to open, and describing the machine."""

import multiprocessing
import platform
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from calibration.reporter import SILENT, Reporter
from runtime.backends import gpu_index
from runtime.backends.cpu import usable_cores
from runtime.cuda.driver import Device, call

from .contenders import Contender, Runner, seconds

CPU_WARM_UP_RUNS = 2  # One is too few, because ONNX Runtime plans its memory during the second run.
GPU_WARM_UP_RUNS = 5
# The pause before each timed run on a CPU lasts this long. A CPU library's threads keep spinning for a while after a
# run, and would slow the next contender.
SPIN_SECONDS = 0.05
MEMORY_POLL_SECONDS = 0.005

PACKAGES = (
    "mam-vsod torch triton onnxruntime onnxruntime-gpu openvino tensorrt tensorrt-cu12 tensorrt-cu13 tensorrt-rtx "
    "polygraphy cuda-bindings cuda-core numpy av pillow opencv-python-headless"
).split()
# These CPU features decide how fast each precision is. They are named as in Linux's /proc/cpuinfo, for x86 and Arm.
INSTRUCTION_SETS = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_int8 amx_bf16 asimddp i8mm bf16".split()


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Timing:
    host: Latency  # This is the time from clips in host memory to maps in host memory.
    compute: Latency | None  # This is the GPU's time without the copies, or None where that cannot be measured.


def take_turns(runners: Sequence[Runner], runs: int, reporter: Reporter = SILENT) -> list[Timing | Exception]:
    """Time the runners in rotation, so that changes in clock speed and load affect them all alike.

    A runner that fails is not run again, and its exception is returned in place of its timing.
    """
    host: list[list[float]] = [[] for _ in runners]
    compute: list[list[float]] = [[] for _ in runners]
    errors: dict[int, Exception] = {}
    on_gpu = any(runner.time_compute for runner in runners)
    warm_up = GPU_WARM_UP_RUNS if on_gpu else CPU_WARM_UP_RUNS
    for _ in reporter.track(range(warm_up + runs), "Rounds"):
        for index, runner in enumerate(runners):
            if index in errors:
                continue
            try:
                if runner.time_compute:
                    compute[index].append(runner.time_compute())
                elif not on_gpu:
                    time.sleep(SPIN_SECONDS)
                host[index].append(seconds(runner.timed))
            except Exception as error:  # For example, torch.compile fails only when it is first called.
                errors[index] = error

    def latency(samples: list[float]) -> Latency:
        median, p99 = np.percentile(samples[warm_up:], [50, 99]).tolist()
        return Latency(1000 * median, 1000 * p99)

    return [
        errors.get(index) or Timing(latency(host[index]), latency(compute[index]) if runner.time_compute else None)
        for index, runner in enumerate(runners)
    ]


def measure_in_new_process(contender: Contender, clips: np.ndarray) -> dict[str, float]:
    """Open and run the contender in a new process, and return its `open_seconds` and `peak_memory_mb`.

    On a CPU the memory is the RAM of that whole process. On a GPU it is the GPU memory that was taken.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_open_and_run, contender, clips).result()


def _open_and_run(contender: Contender, clips: np.ndarray) -> dict[str, float]:
    gpu = None if contender.device == "cpu" else Device(gpu_index(contender.device))
    free_at_start = gpu.free_bytes() if gpu else 0
    process = psutil.Process()
    done = threading.Event()
    used: list[int] = []

    def sample() -> None:
        used.append(free_at_start - gpu.free_bytes() if gpu else process.memory_info().rss)

    def keep_sampling() -> None:
        while not done.wait(MEMORY_POLL_SECONDS):
            sample()

    threading.Thread(target=keep_sampling, daemon=True).start()
    start = time.perf_counter()
    with contender.open(clips) as runner:
        open_seconds = time.perf_counter() - start
        for _ in range(CPU_WARM_UP_RUNS):
            runner.timed()
        sample()
        done.set()
    return {"open_seconds": open_seconds, "peak_memory_mb": max(0, *used) / 1e6}


def peak_tmacs(device: str) -> float | None:
    """Measure the GPU's FP16 rate on a large matrix product, in 10^12 multiply-accumulates a second.

    Return None on a CPU, or if PyTorch cannot use the GPU. In that case PyTorch's rows in the benchmark say why.
    """
    import torch  # A process that measures another library's memory imports this module, and must not load PyTorch.

    if device == "cpu" or not torch.cuda.is_available():
        return None
    size, count, attempts = 8192, 10, 4

    def multiply() -> None:
        for _ in range(count):
            matrix @ matrix
        torch.cuda.synchronize(device)

    try:
        matrix = torch.randn(size, size, dtype=torch.half, device=device)
        return count * size**3 / min(seconds(multiply) for _ in range(attempts)) / 1e12
    except RuntimeError:
        return None


def describe_machine(device: str = "cpu") -> dict[str, Any]:
    """Return the `hardware` and `versions` entries of a benchmark's JSON result."""
    cpuinfo = ""
    with suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.+)", cpuinfo)
    hardware: dict[str, Any] = {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "instruction_sets": [name for name in INSTRUCTION_SETS if name in cpuinfo.split()],
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device != "cpu":
        hardware |= {"gpu": Device(gpu_index(device)).describe(), "cuda_driver": call("cuDriverGetVersion")}
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"hardware": hardware, "versions": versions}
