"""Check and time everything that needs a GPU, and leave one JSON file. It goes on past a step that fails.

Usage, in the project's folder: python -m tools.gpu_suite [--frames FOLDER] [--steps tests torch ...]

`make gpu` runs this with --install. Without that it uses what is installed, and skips a step whose library is
missing. Each step has a process of its own, so a crash or a hang affects only that step.

Lite's real weights need its encoder, which comes from --backbone-file, from Hugging Face's cache or from a download.
If none of these works, lite gets seeded weights. Each step's `weights` in the JSON says which it had.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
ROOT = Path(__file__).parents[1]
LOG_CHARACTERS = 30_000

# This module runs before anything is installed, so it cannot import these names from gpu_steps.py.
# The most informative steps come first, in case the time runs out.
STEPS = "machine frames tensorrt torch tests int8 rtx rtx-default onnx stream video profile compiled".split()
SUBJECTS = ["paper", "lite"]
RUN_ONCE = ("machine", "tests")  # The other steps run once for each subject.


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report.json"), help="the JSON file")
    parser.add_argument("--install", nargs="+", default=[], metavar="EXTRAS", help="each word is one pip install")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS, help="the steps to run, in order")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=SUBJECTS, help="the networks to test")
    parser.add_argument("--frames", type=Path, help="a folder of real frames, or of such folders")
    parser.add_argument("--backbone-file", type=Path, help="lite's encoder, in place of the download")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="which GPU tests to run, as pytest's -k")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16], help="the batch sizes to time")
    parser.add_argument("--runs", type=int, help="the number of timed runs in each benchmark")
    parser.add_argument("--video-frames", type=int, default=300, help="the length of the 1080p video")
    parser.add_argument("--size", type=int, default=288, help="the side of the networks' input")
    parser.add_argument("--device", default="cuda", help="cuda:N, or cpu to try the script itself out")
    parser.add_argument("--step-minutes", type=float, default=45, help="the time limit of each step")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="the time limit of all steps together")
    settings = parser.parse_args(arguments)
    if settings.frames and not settings.frames.is_dir():
        parser.error(f"--frames {settings.frames} is not a folder.")
    if settings.backbone_file and not settings.backbone_file.is_file():
        parser.error(f"--backbone-file {settings.backbone_file} is not a file.")
    if settings.out.suffix != ".json":
        parser.error(f"--out is {settings.out}. Give a name that ends in .json.")
    return settings


def commands(settings: argparse.Namespace, work: Path) -> Iterator[tuple[str, list[str]]]:
    """Each step's name, and the arguments of the Python that runs it."""
    for extras in settings.install:
        yield f"install {extras}", ["-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"]
    shared = {name: getattr(settings, name) for name in ("tests", "batch", "runs", "video_frames", "size", "device")}
    paths = {"work": work, "frames": settings.frames, "backbone_file": settings.backbone_file}
    shared |= {name: str(path.resolve()) if path else None for name, path in paths.items()}
    python = ["-u", "-X", "faulthandler", "-m", "tools.gpu_steps"]
    for step in settings.steps:
        if step in RUN_ONCE:  # The tests take their lite weights from the suite.
            yield step, [*python, step, json.dumps(shared | {"subject": "lite"})]
            continue
        for subject in settings.subjects:
            yield f"{step} {subject}", [*python, step, json.dumps(shared | {"subject": subject})]


def run_step(arguments: list[str], work: Path, seconds: float) -> dict[str, Any]:
    """Return the step's record, whose `status` is ok, skipped or failed. A step that crashes leaves no result.json."""
    if seconds <= 0:
        return {"status": "skipped", "cause": "The time ran out."}
    result, log = work / "result.json", work / "log.txt"
    started = time.monotonic()
    result.unlink(missing_ok=True)
    with log.open("wb") as file:
        try:
            command = [sys.executable, *arguments]
            status = subprocess.run(command, stdout=file, stderr=file, cwd=ROOT, timeout=seconds).returncode
            failure = f"It ended with exit status {status}." if status else ""
        except subprocess.TimeoutExpired:
            failure = f"It was stopped after {seconds:.0f} seconds."
    outcome = json.loads(result.read_bytes()) if result.exists() else {"status": "ok"}
    lines = log.read_text(encoding="utf-8", errors="replace")[-LOG_CHARACTERS:].rstrip().splitlines()
    if failure and outcome["status"] != "failed":
        outcome |= {"status": "failed", "cause": failure + (f" Its last line: {lines[-1][:300]}" if lines else "")}
    return outcome | {"seconds": round(time.monotonic() - started), "log": lines}


def main(arguments: list[str] | None = None) -> int:
    settings = parse_arguments(arguments)
    deadline = time.monotonic() + 60 * settings.minutes
    steps: dict[str, dict[str, Any]] = {}
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, command in commands(settings, Path(folder)):
            print(f"{name}: ", end="", flush=True)
            seconds = min(60 * settings.step_minutes, deadline - time.monotonic())
            steps[name] = step = run_step(command, Path(folder), seconds)
            print(f"{step['status']} after {step.get('seconds', 0)} s. {step.get('cause', '')}", flush=True)
            # Save the report after every step, so that an interrupted run still leaves one.
            temporary = settings.out.with_suffix(".json.part")
            report = json.dumps({"mam_vsod_gpu": FORMAT, "steps": steps}, indent=1)
            temporary.write_text(report + "\n", encoding="utf-8")
            temporary.replace(settings.out)
    print(f"Wrote {settings.out}. It holds every step's figures and log, and is the one file to send back.")
    return any(step["status"] == "failed" for step in steps.values())


if __name__ == "__main__":
    sys.exit(main())
