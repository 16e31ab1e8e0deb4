"""The steps of gpu_suite.py, which starts this module once for each. A step puts what it finds into `run.results`."""

import json
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import torch

from benchmarks.contenders import cause_of
from benchmarks.machine import describe_machine
from benchmarks.speed import benchmark
from benchmarks.tables import print_speed
from export import parity, probes
from export.checks import reference_maps
from export.options import Options
from export.pipeline import export_model
from mamnet import checkpoint
from runtime import AccuracyError, BackendError, Engine, InputError
from runtime.backends.pytorch import _load
from runtime.backends.pytorch.fusion import fuse_convolutions
from runtime.backends.tensorrt.libraries import installed
from runtime.clips import CLIP_FRAMES
from runtime.files import write_json
from runtime.images import resize
from runtime.video.stills.reader import read_still

from .gpu_subjects import SUBJECTS

FILES = {"tensorrt": "model.plan", "onnx": "model.onnx", "torch": "model.pt2"}
MOST_REAL_CLIPS = 8


class Skipped(Exception):
    """The step does not apply to this machine."""


@dataclass
class Run:
    """The suite's options. Its steps share the folder `work`, so each engine is exported once."""

    subject: str
    work: str
    device: str
    size: int
    batch: list[int]
    runs: int | None
    frames: str | None
    tests: str
    results: dict[str, Any] = field(default_factory=dict)

    @property
    def checkpoint(self) -> Path:
        path = Path(self.work, f"{self.subject}.pth")
        if not path.exists():
            SUBJECTS[self.subject].write_checkpoint(draft := path.with_name("draft.pth"))
            draft.replace(path)
        return path

    def why_not(self, backend: str) -> str | None:
        """The reason why this machine does not have the back end."""
        if backend == "tensorrt":
            return "It needs a GPU." if self.device == "cpu" else None if installed() else "TensorRT is not installed."
        if backend == "onnx":
            try:
                import onnxruntime
            except ImportError:
                return "ONNX Runtime is not installed."
            if self.device != "cpu" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
                return "This ONNX Runtime has no CUDA support."
        return None

    def export(self, backend: str, variant: str = "fp16", **options: Any) -> Path:
        if reason := self.why_not(backend):
            raise Skipped(reason)
        folder = Path(self.work, f"{self.subject}-{backend}-{variant}")
        if not (folder / "model.json").exists():
            if options.get("int8") or options.get("share_deep"):
                # Seeded weights say nothing about accuracy, so the gate is open.
                options |= {"calib": [self._footage()], "tolerance": 1}
            settings = {"fp16": True, "max_batch": max(self.batch), "size": self.size, "device": self.device}
            export_model(Options(self.checkpoint, folder, backend=backend, **settings | options), print)
        self.results.setdefault("exports", {})[folder.name] = json.loads((folder / "model.json").read_bytes())["files"]
        return folder / FILES[backend]

    def _footage(self) -> Path:
        for seed in range(4):
            (video := Path(self.work, "footage", str(seed))).mkdir(parents=True, exist_ok=True)
            for t, frame in enumerate(probes.scene(self.size, seed)):
                cv2.imwrite(str(video / f"{t}.png"), frame)
        return video.parent

    def bench(self, *engines: Path, compiled: bool = False) -> None:
        result = benchmark(engines, None, self.batch, self.runs, self.device, compiled, memory=False, say=print)
        self.results["benchmark"] = result
        print_speed(result)
        if missed := [row["name"] for row in result["rows"] if row["parity"] is False]:
            raise AccuracyError(f"{', '.join(missed)} is too far from PyTorch.")


def machine(run: Run) -> None:
    run.results |= describe_machine()  # The versions matter most where the GPU cannot be reached.
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,compute_cap,driver_version,memory.total,memory.used,power.limit"
        subprocess.run(["nvidia-smi", query, "--format=csv"])
    run.results |= describe_machine(run.device)


def tests(run: Run) -> None:
    chosen = " and ".join(f"({part})" for part in (run.tests, "" if installed() else "not tensorrt") if part)
    record = Path(run.work, "tests.xml")
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-v", "--tb=short", "-k", chosen]
    status = subprocess.run([*command, f"--junitxml={record}", f"--basetemp={run.work}/tests"]).returncode
    if not record.exists():
        raise BackendError(f"pytest ended with exit status {status}, and left no results.")
    outcomes = {}
    for case in ElementTree.parse(record).iter("testcase"):
        notes = [note for note in case if note.tag in ("failure", "error", "skipped")]
        outcomes[case.get("name")] = f"{notes[0].tag}: {notes[0].get('message')}" if notes else "passed"
    counts = Counter(outcome.partition(":")[0] for outcome in outcomes.values())
    run.results |= {"counts": counts, "tests": outcomes}
    if status:
        raise BackendError(f"Not every test passed: {dict(counts)}.")
    if not counts["passed"]:
        raise Skipped("Every test was skipped, as they are without a GPU.")


def real_clips(folder: Path, size: int) -> np.ndarray:
    """The first clip of each folder of frames. Where there are JPEG files, the PNG files are taken for masks."""
    files = sorted(folder.rglob("*"))
    pictures = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    videos: dict[Path, list[Path]] = {}
    for path in pictures or [path for path in files if path.suffix.lower() == ".png"]:
        videos.setdefault(path.parent, []).append(path)
    clips = [paths[:CLIP_FRAMES] for paths in videos.values() if len(paths) >= CLIP_FRAMES][:MOST_REAL_CLIPS]
    if not clips:
        raise InputError(f"No folder in {folder} holds {CLIP_FRAMES} JPEG or PNG frames. Give another as --frames.")
    return np.array([[resize(read_still(path), size, size) for path in clip] for clip in clips])


def frames(run: Run) -> None:
    """Real frames through each back end's FP16 engine, singly and as a batch. No frame's mean error may pass 1e-3."""
    if not run.frames:
        raise Skipped("No folder of frames was given.")
    clips = real_clips(Path(run.frames), run.size)
    expected = reference_maps(checkpoint.load(run.checkpoint), clips, motion=False)["saliency"]
    run.results |= {"clips": len(clips), "limit": parity.FP16_MEAN}
    failed = []
    for backend in FILES:
        try:
            with Engine(run.export(backend), run.device) as engine:
                gaps = np.abs(np.array([engine(clips), [engine(clip) for clip in clips]]) - expected)
            worst = float(gaps.mean((-2, -1)).max())
            run.results[backend] = {"worst_mean_error": worst, "largest_error": float(gaps.max())}
            if not worst <= parity.FP16_MEAN:
                failed.append(backend)
        except Skipped as reason:
            run.results[backend] = {"skipped": str(reason)}
        except Exception as error:
            traceback.print_exc()
            run.results[backend] = {"failed": cause_of(error)}
            failed.append(backend)
    if failed:
        raise AccuracyError(f"The real frames did not come within {parity.FP16_MEAN:g} on {', '.join(failed)}.")


def tensorrt(run: Run) -> None:
    """The plan that `mam-export --fp16` gives here."""
    run.bench(run.export("tensorrt"))


def int8(run: Run) -> None:
    run.bench(run.export("tensorrt", "int8", int8=True))


def rtx(run: Run) -> None:
    """TensorRT-RTX's plan for this very GPU, beside its own stock plan."""
    if "tensorrt_rtx" not in installed():
        raise Skipped("TensorRT-RTX is not installed.")
    sys.modules["tensorrt"] = None  # So that it builds the baseline too.
    run.bench(run.export("tensorrt", "rtx", targets=["current"]))


def onnx(run: Run) -> None:
    run.bench(run.export("onnx"))


def torch_back_end(run: Run) -> None:
    """Without torch.compile, so that there is a result within a minute or two."""
    variants = [run.export("torch", name, **options) for name, options in SUBJECTS[run.subject].variants.items()]
    run.bench(run.export("torch"), *variants)


def compiled(run: Run) -> None:
    """With torch.compile as a baseline, and our own network under Inductor beside cuDNN."""
    if run.device == "cpu":
        raise Skipped("It needs a GPU.")
    run.bench(run.export("torch"), compiled=True)


def profile(run: Run) -> None:
    """The torch back end's slowest operations, in the log."""
    module = fuse_convolutions(_load(run.export("torch")).to(run.device))
    module = module.float() if run.device == "cpu" else module
    for batch in sorted({1, max(run.batch)}):
        clips = torch.from_numpy(np.stack([probes.scene(run.size)] * batch)).to(run.device)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            module(clips)
            with torch.profiler.profile(record_shapes=True) as profiler:
                module(clips)[0].cpu()
        operations = profiler.key_averages(group_by_input_shape=True)
        print(f"A batch of {batch}:\n{operations.table('self_device_time_total', row_limit=35)}")


def stream(run: Run) -> None:
    """`Engine.stream`'s FPS. At the network's own size the resizes cost nothing, so the gap to 1080p is theirs."""
    rates = run.results["fps"] = {}
    with Engine(run.export("torch"), run.device) as engine:
        step = CLIP_FRAMES * engine.spec.max_batch
        for width, height in ((run.size, run.size), (1920, 1080)):
            sources = {"host": [cv2.resize(frame, (width, height)) for frame in probes.scene(run.size)]}
            if run.device != "cpu":
                sources["GPU"] = [torch.from_numpy(frame).to(run.device) for frame in sources["host"]]
            for memory, pictures in sources.items():
                maps = engine.stream(cycle(pictures))
                deque(islice(maps, 2 * step), 0)
                start = time.perf_counter()
                deque(islice(maps, 10 * step), 0)
                rates[f"{width}x{height} in {memory} memory"] = 10 * step / (time.perf_counter() - start)


STEPS = {step.__name__: step for step in (machine, tests, frames, tensorrt, int8, rtx, onnx, compiled, profile, stream)}
STEPS["torch"] = torch_back_end


def main(step: str, order: str) -> None:
    run, outcome = Run(**json.loads(order)), {"status": "ok"}
    try:
        STEPS[step](run)
    except Skipped as reason:
        outcome = {"status": "skipped", "cause": str(reason)}
    except Exception as error:
        traceback.print_exc()
        outcome = {"status": "failed", "cause": cause_of(error)}
    write_json(Path(run.work, "result.json"), outcome | run.results)


if __name__ == "__main__":
    main(*sys.argv[1:])
