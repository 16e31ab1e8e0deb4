"""Latency and memory."""

import multiprocessing
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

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


def take_turns(runners: Sequence[Runner], runs: int) -> list[Timing | Exception]:
    """Host to host, and compute alone on a GPU. Taking turns gives every runner the same conditions.

    A runner that fails drops out, and its result is its error.
    """
    samples: list[tuple[list[float], list[float]]] = [([], []) for _ in runners]
    errors: dict[int, Exception] = {}
    on_gpu = any(runner.compute for runner in runners)
    warm_up = 5 if on_gpu else 2  # ONNX Runtime plans its memory on run two.
    for _ in range(warm_up + runs):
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


def peak_megabytes(contender: Contender, clips: np.ndarray) -> float:
    """Of a fresh process that loads the contender and runs it: all its RAM, or on a GPU what it takes of that."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_bytes, contender, clips).result() / 1e6


def _peak_bytes(contender: Contender, clips: np.ndarray) -> int:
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
    with contender.open(clips) as runner:
        for _ in range(2):
            runner.timed()
        sample()
        done.set()
    return peak
