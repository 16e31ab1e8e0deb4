"""The steps of gpu_suite.py, which runs this module once for each step. A step puts its figures into `run.results`.

Each step imports what it needs itself, so that a missing library affects only the steps that use it.
"""

import json
import os
import shutil
import subprocess
import sys
import traceback
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np

from benchmarks.contenders import cause_of, seconds
from runtime import AccuracyError, BackendError, Engine, InputError, MamError
from runtime.clips import CLIP_FRAMES
from runtime.files import write_json

FILES = {"tensorrt": "model.plan", "onnx": "model.onnx", "torch": "model.pt2"}
MAX_MEAN_ERROR = 1e-3  # For any real frame in FP16.
MAX_REAL_CLIPS = 8
FULL_HD = (1920, 1080)
LITE_VARIABLE = "MAM_TEST_LITE"  # It gives tests/test_gpu.py the path of the lite checkpoint to use.


class Skipped(Exception):
    """The step cannot run on this machine. The message says why."""


def skip_without(*modules: str) -> None:
    for module in modules:
        if not find_spec(module):
            raise Skipped(f"The module {module} is not installed.")


@dataclass
class Run:
    """The suite's options, and the network under test. The steps share the folder `work`, so each export runs once."""

    subject: str
    work: str
    device: str
    size: int
    batch: list[int]
    runs: int | None
    frames: str | None
    tests: str
    backbone_file: str | None
    video_frames: int
    results: dict[str, Any] = field(default_factory=dict)

    def checkpoint(self) -> Path:
        """Write the subject's checkpoint unless an earlier step has, and note in the results which weights it has."""
        import torch

        path = Path(self.work, f"{self.subject}.pth")
        note = path.with_suffix(".txt")  # This is written last, so it shows that the checkpoint is complete.
        if not note.exists():
            state, origin = _lite_weights(self.backbone_file) if self.subject == "lite" else _paper_weights()
            torch.save(state, path)
            note.write_text(origin, encoding="utf-8")
        self.results["weights"] = note.read_text(encoding="utf-8")
        return path

    def export(self, backend: str, variant: str = "fp16", **options: Any) -> Path:
        """Export the subject in FP16 with these further options, unless an earlier step has exported this `variant`."""
        self._skip_without_backend(backend)
        from export.options import Options
        from export.pipeline import export_model

        ckpt = self.checkpoint()
        folder = Path(self.work, f"{self.subject}-{backend}-{variant}")
        if not (folder / "model.json").exists():
            if options.get("int8") or options.get("share_deep"):
                # Synthetic footage says nothing about accuracy, so let the accuracy gate pass anything.
                options |= {"calib": [self._write_footage()], "tolerance": 1}
            settings = {"fp16": True, "max_batch": max(self.batch), "size": self.size, "device": self.device}
            try:
                export_model(Options(ckpt=ckpt, out=folder, backend=backend, **settings | options), print)
            except MamError:
                if not (folder / "model.json").exists():  # A failure on the GPU still leaves the good files.
                    raise
        report, name = json.loads((folder / "model.json").read_bytes()), FILES[backend]
        self.results.setdefault("exports", {})[folder.name] = report["files"] | report["not_written"]
        failure = report["not_written"].get(name) or report["files"][name]["failed"]
        if failure:
            raise BackendError(failure)
        return folder / name

    def bench(self, *engines: Path, compiled: bool = False) -> None:
        from benchmarks.speed import benchmark
        from benchmarks.tables import print_speed

        result = benchmark(engines, None, self.batch, self.runs, self.device, compiled, memory=False, say=print)
        self.results["benchmark"] = result
        print_speed(result)
        missed = [row["name"] for row in result["rows"] if row["parity"] is False]
        if missed:
            raise AccuracyError(f"{', '.join(missed)} is too far from PyTorch.")

    def on_each_backend(self, measure: Callable[[Engine], dict[str, Any]]) -> None:
        """Record what `measure` returns for each back end's FP16 engine. One that fails does not stop the others."""
        for backend in FILES:
            try:
                with Engine(self.export(backend), self.device) as engine:
                    self.results[backend] = measure(engine)
            except Skipped as reason:
                self.results[backend] = {"skipped": str(reason)}
            except Exception as error:
                traceback.print_exc()
                self.results[backend] = {"failed": cause_of(error)}
        failed = [backend for backend in FILES if "failed" in self.results[backend]]
        if failed:
            raise MamError(f"It failed on {', '.join(failed)}. {self.results[failed[0]]['failed']}")
        if all("skipped" in self.results[backend] for backend in FILES):
            raise Skipped(self.results["torch"]["skipped"])

    def synthetic_clips(self, count: int) -> np.ndarray:
        from benchmarks.verify import synthetic_clips

        return synthetic_clips(self.size, count)

    def _skip_without_backend(self, backend: str) -> None:
        if backend == "torch":
            return
        if backend == "tensorrt" and not _has_tensorrt():
            raise Skipped("TensorRT is not installed.")
        if backend == "tensorrt" and self.device == "cpu":
            raise Skipped("It needs a GPU.")
        skip_without("onnx", "onnxscript", "onnxruntime")
        from runtime.backends.onnxruntime import has_cuda

        if backend == "onnx" and self.device != "cpu" and not has_cuda():
            raise Skipped("This ONNX Runtime has no CUDA support.")

    def _write_footage(self) -> Path:
        footage = Path(self.work, "footage")
        for number, clip in enumerate(self.synthetic_clips(4)):
            video = footage / str(number)
            video.mkdir(parents=True, exist_ok=True)
            for index, frame in enumerate(clip):
                cv2.imwrite(str(video / f"{index}.png"), frame)
        return footage


def _has_tensorrt() -> bool:
    return bool(find_spec("tensorrt") or find_spec("tensorrt_rtx"))


def _paper_weights() -> tuple[dict[str, Any], str]:
    import torch

    from tests.golden import seeded

    return {key: torch.from_numpy(value) for key, value in seeded.weights(1).items()}, "seeded"


def _lite_weights(backbone_file: str | None) -> tuple[dict[str, Any], str]:
    """The shipped weights if their encoder can be had, because only they give DINOv2's real activations."""
    skip_without("timm")
    from mamnet import checkpoint, pretrained
    from tests.seeded_lite import seeded_lite_state

    try:
        network = pretrained.load_network(None, Path(backbone_file) if backbone_file else None)
    except MamError as error:
        if backbone_file:
            raise
        return seeded_lite_state(), f"seeded, because the real ones cannot be loaded. {error}"
    return checkpoint.state_of(network), "real"


def machine(run: Run) -> None:
    """Record the GPU, its driver and the libraries' versions."""
    from benchmarks.measure import describe_machine

    run.results |= describe_machine()  # Record the versions first, because they matter most if the GPU then fails.
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,compute_cap,driver_version,memory.total,memory.used,power.limit"
        subprocess.run(["nvidia-smi", query, "--format=csv"])
    run.results |= describe_machine(run.device)


def tests(run: Run) -> None:
    """Run the GPU tests, with the same lite weights as the other steps."""
    environment = os.environ | ({LITE_VARIABLE: str(run.checkpoint())} if find_spec("timm") else {})
    conditions = [run.tests, "" if _has_tensorrt() else "not tensorrt"]
    selection = " and ".join(f"({condition})" for condition in conditions if condition)
    record = Path(run.work, "tests.xml")
    command = [sys.executable, "-m", "pytest", "tests/test_gpu.py", "-v", "--tb=short", "-k", selection]
    command += [f"--junitxml={record}", f"--basetemp={run.work}/tests"]
    status = subprocess.run(command, env=environment).returncode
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


def find_videos(folder: Path) -> list[list[Path]]:
    """The frames in each subfolder that has enough for a clip. If there are JPEG files, PNG files count as masks."""
    files = sorted(folder.rglob("*"))
    jpegs = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    by_folder: dict[Path, list[Path]] = {}
    for path in jpegs or [path for path in files if path.suffix.lower() == ".png"]:
        by_folder.setdefault(path.parent, []).append(path)
    videos = [paths for paths in by_folder.values() if len(paths) >= CLIP_FRAMES]
    if not videos:
        raise InputError(f"No folder in {folder} holds {CLIP_FRAMES} JPEG or PNG frames. Give another as --frames.")
    return videos


def read_frame(path: Path, size: tuple[int, int]) -> np.ndarray:
    image = cv2.imread(str(path))
    if image is None:
        raise InputError(f"{path} is not a readable image. Replace or remove it.")
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), size)


def real_clips(folder: Path, size: int) -> np.ndarray:
    videos = find_videos(folder)[:MAX_REAL_CLIPS]
    return np.array([[read_frame(path, (size, size)) for path in video[:CLIP_FRAMES]] for video in videos])


def reference_maps(ckpt: Path, clips: np.ndarray) -> np.ndarray:
    import torch

    from mamnet import checkpoint

    with torch.no_grad():
        return checkpoint.load(ckpt)(torch.from_numpy(clips)).numpy()


def frames(run: Run) -> None:
    """Compare each back end with PyTorch on real frames, both clip by clip and as a batch."""
    if not run.frames:
        raise Skipped("No folder of frames was given.")
    clips = real_clips(Path(run.frames), run.size)
    expected = reference_maps(run.checkpoint(), clips)
    run.results |= {"clips": len(clips), "limit": MAX_MEAN_ERROR}

    def compare(engine: Engine) -> dict[str, Any]:
        errors = np.abs(np.array([engine(clips), [engine(clip) for clip in clips]]) - expected)
        worst = float(errors.mean((-2, -1)).max())
        figures: dict[str, Any] = {"worst_mean_error": worst, "largest_error": float(errors.max())}
        if not worst <= MAX_MEAN_ERROR:
            figures["failed"] = f"The real frames did not come within {MAX_MEAN_ERROR:g} of PyTorch."
        return figures

    run.on_each_backend(compare)


def rtx(run: Run, targets: tuple[str, ...] = ()) -> None:
    """Time a TensorRT-RTX plan. Without `targets` it is the default one, which is meant for any RTX GPU."""
    skip_without("tensorrt_rtx")
    sys.modules["tensorrt"] = None  # Hide TensorRT, so that TensorRT-RTX builds both our plan and the stock one.
    run.bench(run.export("tensorrt", "-".join(["rtx", *targets]), targets=targets))


def torch_eager(run: Run) -> None:
    """Time the .pt2 file without torch.compile, so that there is a result within a minute or two."""
    engines = [run.export("torch")]
    if run.subject == "paper":
        engines.append(run.export("torch", "shared", share_deep=4))
    run.bench(*engines)


def torch_compiled(run: Run) -> None:
    """Time the .pt2 file both on cuDNN and under Inductor, with torch.compile among the baselines."""
    if run.device == "cpu":
        raise Skipped("It needs a GPU.")
    run.bench(run.export("torch"), compiled=True)


def profile(run: Run) -> None:
    """Print the torch back end's slowest operations into the log."""
    import torch

    from runtime.backends.pytorch import fuse_convolutions, load_module
    from runtime.backends.pytorch.gpu_support import full_precision_settings

    module = fuse_convolutions(load_module(run.export("torch")).to(run.device))
    module = module.float() if run.device == "cpu" else module
    for batch in sorted({1, max(run.batch)}):
        clips = torch.from_numpy(run.synthetic_clips(batch)).to(run.device)
        with torch.no_grad(), full_precision_settings():
            module(clips)
            with torch.profiler.profile(record_shapes=True) as profiler:
                module(clips)[0].cpu()
        operations = profiler.key_averages(group_by_input_shape=True)
        print(f"A batch of {batch}:\n{operations.table('self_device_time_total', row_limit=35)}")


def stream(run: Run) -> None:
    """Time `Engine.stream`. At the network's own size the resizes cost nothing, so the gap to 1080p is their cost."""
    import torch

    (clip,) = run.synthetic_clips(1)

    def measure(engine: Engine) -> dict[str, Any]:
        batch_frames = CLIP_FRAMES * engine.spec.max_batch
        warm_up, count = 2 * batch_frames, 10 * batch_frames
        fps = {}
        for width, height in ((run.size, run.size), FULL_HD):
            sources = {"host": [cv2.resize(frame, (width, height)) for frame in clip]}
            if run.device != "cpu":
                sources["GPU"] = [torch.from_numpy(frame).to(run.device) for frame in sources["host"]]
            for memory, source in sources.items():
                maps = engine.stream(cycle(source))
                deque(islice(maps, warm_up), maxlen=0)
                elapsed = seconds(partial(deque, islice(maps, count), maxlen=0))
                fps[f"{width}x{height} in {memory} memory"] = count / elapsed
        return {"fps": fps}

    run.on_each_backend(measure)


def video(run: Run) -> None:
    """Time `mam-run --mode replace` on an H.264 file at 1080p, refined and raw. Opening the engine is not counted."""
    skip_without("av")
    from runtime.video.job import process
    from runtime.video.settings import Settings

    source = _write_video(run)
    output = source.with_name("output.mp4")

    def measure(engine: Engine) -> dict[str, Any]:
        fps = {}
        for name, settings in {"refined": Settings(mode="replace"), "raw": Settings(mode="replace", raw=True)}.items():
            convert = partial(process, source, output, engine, settings, overwrite=True)
            fps[name] = run.video_frames / min(seconds(convert), seconds(convert))  # The first run also warms up.
        return {"fps": fps}

    run.on_each_backend(measure)


def _write_video(run: Run) -> Path:
    """Encode the first folder of real frames, or a synthetic clip. It plays to and fro, so it has no scene cut."""
    import av

    if run.frames:
        images = [read_frame(path, FULL_HD) for path in find_videos(Path(run.frames))[0][: run.video_frames]]
    else:
        images = [cv2.resize(frame, FULL_HD) for frame in run.synthetic_clips(1)[0]]
    run.results["footage"] = "real" if run.frames else "synthetic"
    path = Path(run.work, "1080p.mp4")
    with av.open(str(path), "w") as container:
        encoder = container.add_stream("libx264", rate=25, options={"preset": "veryfast"})
        encoder.width, encoder.height = FULL_HD
        for image in islice(cycle(images + images[::-1]), run.video_frames):
            container.mux(encoder.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(encoder.encode())
    return path


STEPS: dict[str, Callable[[Run], None]] = {
    "machine": machine,
    "frames": frames,
    "tensorrt": lambda run: run.bench(run.export("tensorrt")),
    "torch": torch_eager,
    "tests": tests,
    "int8": lambda run: run.bench(run.export("tensorrt", "int8", int8=True)),
    "rtx": partial(rtx, targets=("current",)),
    "rtx-default": rtx,
    "onnx": lambda run: run.bench(run.export("onnx")),
    "stream": stream,
    "video": video,
    "profile": profile,
    "compiled": torch_compiled,
}


def main(step: str, options: str) -> None:
    run = Run(**json.loads(options))
    outcome = {"status": "ok"}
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
