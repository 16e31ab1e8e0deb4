"""Latency, the time to open, and memory."""

import multiprocessing
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

from calibration.reporter import SILENT, Reporter
from runtime.backends import gpu_index
from runtime.cuda.driver import Device

from .contenders import Contender, Runner, seconds


@dataclass(frozen=True)
class Latency:
    median_ms: float
    p99_ms: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Latency":
        return Latency(*(1000 * float(value) for value in np.percentile(samples, [50, 99])))


Timing = tuple[Latency, Latency | None]


def take_turns(runners: Sequence[Runner], runs: int, reporter: Reporter = SILENT) -> list[Timing | Exception]:
    """Host to host, and compute alone on a GPU. Taking turns gives every runner the same conditions.

    A runner that fails drops out, and its result is its error.
    """
    samples: list[tuple[list[float], list[float]]] = [([], []) for _ in runners]
    errors: dict[int, Exception] = {}
    on_gpu = any(runner.compute for runner in runners)
    warm_up = 5 if on_gpu else 2  # ONNX Runtime plans its memory on run two.
    for _ in reporter.track(range(warm_up + runs), "Rounds"):
        for index, (runner, (host, compute)) in enumerate(zip(runners, samples, strict=True)):
            if index in errors:
                continue
            try:
                if runner.compute:
                    compute.append(runner.compute())
                elif not on_gpu:
                    time.sleep(0.05)  # The last runner's threads spin for a while.
                host.append(seconds(runner.timed))
            except Exception as error:  # torch.compile, for one, fails only when it is first called.
                errors[index] = error
    return [
        errors.get(index) or (Latency.of(host[warm_up:]), Latency.of(compute[warm_up:]) if compute else None)
        for index, (host, compute) in enumerate(samples)
    ]


@dataclass(frozen=True)
class FreshStart:
    """Of a new process that opens a contender and runs it. Memory is all its RAM, or on a GPU what it takes of that."""

    open_seconds: float
    peak_memory_mb: float


def start_afresh(contender: Contender, clips: np.ndarray) -> FreshStart:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_open_and_run, contender, clips).result()


def _open_and_run(contender: Contender, clips: np.ndarray) -> FreshStart:
    gpu = None if contender.device == "cpu" else Device(gpu_index(contender.device))
    free, process = gpu.free_bytes() if gpu else 0, psutil.Process()
    peak, done = 0, threading.Event()

    def sample() -> None:
        nonlocal peak
        peak = max(peak, free - gpu.free_bytes() if gpu else process.memory_info().rss)

    def watch() -> None:
        while not done.wait(0.005):
            sample()

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with contender.open(clips) as runner:
        open_seconds = time.perf_counter() - start
        for _ in range(2):
            runner.timed()
        sample()
        done.set()
    return FreshStart(open_seconds, peak / 1e6)
