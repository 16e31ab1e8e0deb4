"""Check and time everything that needs a GPU, and leave one JSON file. It goes on past a step that fails.

Usage, in the project's folder: python -m tools.gpu_suite [--frames FOLDER] [--steps tests torch ...]

`make gpu` runs this with --install. Without that it uses what is installed and no network, and skips a step whose
library is missing. Each step has a process of its own, so a crash or a hang costs only that step.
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

from .gpu_subjects import SUBJECTS

FORMAT = 1
ROOT = Path(__file__).parents[1]
LOG_CHARACTERS = 30_000

# The functions of gpu_steps.py, the most telling first.
STEPS = ("machine", "frames", "tensorrt", "torch", "tests", "int8", "rtx", "onnx", "stream", "profile", "compiled")
WITHOUT_SUBJECT = ("machine", "tests")


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report.json"), help="the JSON file")
    parser.add_argument("--install", nargs="+", default=[], metavar="EXTRAS", help="each is a step of pip install")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--frames", type=Path, help="a folder of real frames, or of such folders")
    parser.add_argument("--tests", default="", metavar="EXPRESSION", help="which GPU tests to run, as pytest's -k")
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--runs", type=int)
    parser.add_argument("--size", type=int, default=288)
    parser.add_argument("--device", default="cuda", help="cuda:N, or cpu to try the script itself out")
    parser.add_argument("--step-minutes", type=float, default=45, help="the time limit of each step")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="the time limit of all steps together")
    settings = parser.parse_args(arguments)
    if settings.frames and not settings.frames.is_dir():
        parser.error(f"--frames {settings.frames} is not a folder.")
    if settings.out.suffix != ".json":
        parser.error(f"--out is {settings.out}. Give a name that ends in .json.")
    return settings


def commands(settings: argparse.Namespace, work: Path) -> Iterator[tuple[str, list[str]]]:
    """Each step's name, and the arguments of the Python that runs it."""
    for extras in settings.install:
        yield f"install {extras}", ["-m", "pip", "install", "--quiet", "--editable", f".[{extras}]"]
    shared = {name: getattr(settings, name) for name in ("tests", "batch", "runs", "size", "device")}
    shared |= {"work": str(work), "frames": settings.frames and str(settings.frames.resolve())}
    for step in settings.steps:
        for subject in [""] if step in WITHOUT_SUBJECT else settings.subjects:
            order = json.dumps(shared | {"subject": subject})
            yield f"{step} {subject}".strip(), ["-u", "-X", "faulthandler", "-m", "tools.gpu_steps", step, order]


def run_step(arguments: list[str], work: Path, seconds: float) -> dict[str, Any]:
    """`status` is ok, skipped or failed. A step reports through result.json, and may not get that far."""
    if seconds <= 0:
        return {"status": "skipped", "cause": "The time ran out."}
    result, log, started = work / "result.json", work / "log.txt", time.monotonic()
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
            # After every step, so that a run which is cut short leaves what it has.
            draft = settings.out.with_suffix(".json.part")
            draft.write_text(json.dumps({"mam_vsod_gpu": FORMAT, "steps": steps}, indent=1) + "\n", encoding="utf-8")
            draft.replace(settings.out)
    print(f"Wrote {settings.out}. It holds every step's figures and log, and is the one file to send back.")
    return any(step["status"] == "failed" for step in steps.values())


if __name__ == "__main__":
    sys.exit(main())
