"""Check and time everything that needs a GPU, in one go. A step that fails is logged, and the rest go on.

Usage, in the project's folder: python -m tools.gpu_suite --out results [--steps tests bench ...]

It needs torch, torchvision, cuda-bindings, cuda-core, psutil and pytest, and no network.
The tensorrt step also needs TensorRT or TensorRT-RTX, onnx, onnxscript and onnxruntime.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from contextlib import redirect_stdout
from functools import cache
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.speed import benchmark
from benchmarks.tables import print_speed
from export import probes
from export.options import Options
from export.pipeline import export_model
from runtime import Engine
from runtime.backends.pytorch import _load
from runtime.backends.pytorch.fusion import fuse_convolutions
from runtime.files import write_json
from tests.golden import seeded


@cache
def export(name: str, **options: object) -> Path:
    """ResNet-101 with seeded weights. They say nothing about accuracy, so the gate is open."""
    if options.get("int8") or options.get("share_deep"):
        options |= {"calib": [work / "footage"], "tolerance": 1}
    settings = {"fp16": True, "max_batch": max(args.batch), "size": args.size, "backend": "torch"} | options
    return export_model(Options(work / "seeded.pth", work / name, **settings), print).files[-1].path


def record(name: str, engines: list[Path], compiled: bool) -> None:
    result = benchmark(engines, None, args.batch, args.runs, args.device, compiled, memory=not compiled, say=print)
    print_speed(result)
    write_json(args.out / f"{name}.json", result)


def tests() -> None:
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-k", "not tensorrt", "--tb=short"]
    subprocess.run(command, stdout=sys.stdout, check=True)


def bench() -> None:
    """Without torch.compile, so that there is a result within a minute or two."""
    record("bench", [export("exact"), export("shared", share_deep=4)], compiled=False)


def compiled() -> None:
    """With the strongest baseline, and our own network under Inductor beside cuDNN."""
    record("compiled", [export("exact")], compiled=True)


def profile() -> None:
    module = fuse_convolutions(_load(export("exact")).to(args.device))
    module = module.float() if args.device == "cpu" else module
    for batch in (1, max(args.batch)):
        clips = torch.from_numpy(np.stack([probes.scene(args.size)] * batch)).to(args.device)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            module(clips)
            with torch.profiler.profile(record_shapes=True) as profiler:
                module(clips)
        print(profiler.key_averages(group_by_input_shape=True).table("self_device_time_total", row_limit=40))


def stream() -> None:
    """At the network's own size the resizes cost nothing, so the gap to 1080p is theirs."""
    rates = {}
    with Engine(export("exact"), args.device) as engine:
        for size in ((args.size, args.size), (1920, 1080)):
            maps = engine.stream(cycle(cv2.resize(frame, size) for frame in probes.scene(args.size)))
            step = 4 * engine.spec.max_batch
            deque(islice(maps, 2 * step), 0)
            start = time.perf_counter()
            deque(islice(maps, 10 * step), 0)
            rates["{}x{}".format(*size)] = 10 * step / (time.perf_counter() - start)
    write_json(args.out / "stream.json", {"fps": rates})


def tensorrt() -> None:
    """A plan for the default target, and failing that one built in place."""
    try:
        targets, plan = (), export("plan", backend="tensorrt")
    except Exception:
        traceback.print_exc(file=sys.stdout)
        targets, plan = ("current",), export("plan", backend="tensorrt", targets=("current",))
    record("tensorrt", [plan, export("int8", backend="tensorrt", int8=True, targets=targets)], compiled=False)
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-k", "tensorrt", "--tb=short"]
    subprocess.run(command, stdout=sys.stdout, check=True)


STEPS = {step.__name__: step for step in (tests, bench, profile, stream, compiled, tensorrt)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--runs", type=int)
    parser.add_argument("--size", type=int, default=288)
    parser.add_argument("--device", default="cuda", help="cpu tries the script itself out")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    failures = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        torch.save({key: torch.from_numpy(value) for key, value in seeded.weights(1).items()}, work / "seeded.pth")
        for seed in range(4):
            (work / "footage" / str(seed)).mkdir(parents=True)
            for t, frame in enumerate(probes.scene(args.size, seed)):
                cv2.imwrite(str(work / "footage" / str(seed) / f"{t}.png"), frame)
        for name in args.steps:
            started = time.perf_counter()
            with (args.out / f"{name}.log").open("w", buffering=1) as log, redirect_stdout(log):
                try:
                    STEPS[name]()
                except Exception as error:
                    traceback.print_exc(file=log)
                    failures[name] = str(error)
            print(
                f"{name}: {json.dumps(failures.get(name, 'ok'))} in {time.perf_counter() - started:.0f} s", flush=True
            )
    sys.exit(bool(failures))
