"""A plan that failed its check, run again in NVIDIA's Polygraphy: is the plan at fault, or our code around it?"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from runtime import Engine, InputError
from runtime.backends import gpu_index
from runtime.backends.cpu import CpuRunner
from runtime.errors import first_line
from runtime.spec import Spec

from . import parity
from .evidence import start_evidence
from .plan import profile_for
from .polygraphy_setup import environment, import_polygraphy

TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Case:
    """One run of a plan: its input tensors, and the maps that it should give."""

    inputs: dict[str, np.ndarray]
    expected: parity.Maps


@dataclass(frozen=True)
class Opinion:
    """`plan_is_good` is true only if Polygraphy got the expected maps from it. `text` is for the user."""

    plan_is_good: bool
    text: str


def make_case(spec: Spec, clips: np.ndarray, expected: parity.Maps, on_cpu: Callable[[], Engine]) -> Case:
    """A stream engine's run also takes states. They and its maps come from `on_cpu`, an engine with equal tensors."""
    if not spec.stream:
        return Case({"clips": clips}, expected)
    steps: list[Case] = []

    def record(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = {name: np.empty(tensor.shape, tensor.dtype) for name, tensor in spec.outputs.items()}
        engine.backend.submit(inputs, outputs)()
        steps.append(Case({name: x.copy() for name, x in inputs.items()}, {name: outputs[name] for name in expected}))
        return outputs

    with on_cpu() as engine, Engine(CpuRunner(spec, "", record)) as recorder:
        recorder(clips[0])
    return steps[2]  # The first whose two states come from different frames.


def ask_polygraphy(plan: Path, onnx: Path | None, spec: Spec, device: str, case: Case, folder: Path) -> Opinion:
    """Leave the plan, its `onnx` file, the case and the command that reruns it in `folder`, and run that command."""
    if not importlib.util.find_spec("polygraphy"):
        return Opinion(False, "To tell a bad plan from a fault in mam-vsod, pip install polygraphy and try again.")
    folder = folder.resolve()
    import_polygraphy(rtx := spec.built_by.startswith("tensorrt_rtx"))
    settings = environment(rtx) | _only_gpu(gpu_index(device))
    arguments = _arguments(spec, case, folder)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    command = " ".join([*assignments, shlex.join(["polygraphy", *arguments])])
    try:
        _save(plan, onnx, case, command, folder)
    except InputError as error:
        return Opinion(False, f"Polygraphy gave no second opinion. {error}")
    except OSError as error:
        return Opinion(False, f"Polygraphy gave no second opinion, as {folder} cannot be written ({error.strerror}).")
    opinion = _judge(spec, case, arguments, settings)
    return Opinion(opinion.plan_is_good, f"{opinion.text} To reproduce it: sh {shlex.quote(f'{folder}/reproduce.sh')}")


def _only_gpu(index: int) -> dict[str, str]:
    """Polygraphy takes the first GPU that it sees."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index].strip() if visible else str(index)}


def _arguments(spec: Spec, case: Case, folder: Path) -> list[str]:
    statistic, limit = parity.limit(spec)
    batch = len(next(iter(case.inputs.values())))
    return [
        "run", str(folder / "model.plan"), "--trt", "--optimization-profile", str(profile_for(batch)),
        "--load-inputs", str(folder / "inputs.json"), "--load-outputs", str(folder / "expected.json"),
        "--check-error-stat", statistic, "--atol", f"{limit:g}", "--rtol", "0",
    ]  # fmt: skip


def _save(plan: Path, onnx: Path | None, case: Case, command: str, folder: Path) -> None:
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json

    start_evidence(folder, command)
    shutil.copyfile(plan, folder / "model.plan")
    if onnx:
        shutil.copyfile(onnx, folder / "model.onnx")
    expected = RunResults()
    expected.add([dict(case.expected)], runner_name="expected")
    for name, content in {"inputs.json": [case.inputs], "expected.json": expected}.items():
        with (folder / name).open("w", encoding="utf-8") as file:
            save_json(content, file)


def _judge(spec: Spec, case: Case, arguments: list[str], settings: dict[str, str]) -> Opinion:
    """Its exit status would not tell wrong maps from a failure to start, so its maps are compared here."""
    from polygraphy.comparator import RunResults

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "maps.json")
        complaint = run_polygraphy([*arguments, "--save-outputs", str(saved)], settings)
        if not saved.is_file() or not saved.stat().st_size:
            return Opinion(False, f"Polygraphy cannot run the plan either ({complaint}).")
        ((_, (outputs,)), *_) = RunResults.load(str(saved)).items()
        error = parity.compare({name: np.asarray(outputs[name]) for name in case.expected}, case.expected)
    if error.within(spec):
        return Opinion(True, f"The plan passes in Polygraphy ({error}), so mam-vsod is at fault. Please report this.")
    return Opinion(False, f"It misses in Polygraphy too ({error}), so the plan itself is at fault.")


def run_polygraphy(arguments: list[str], settings: dict[str, str]) -> str:
    """In a process of its own, which shares no CUDA state with ours. Returns its first complaint."""
    program = [sys.executable, "-c", "from polygraphy.tools import main; raise SystemExit(main())"]
    try:
        result = subprocess.run(
            [*program, *arguments], env=os.environ | settings, timeout=TIMEOUT_SECONDS,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return f"it did not finish in {TIMEOUT_SECONDS} seconds"
    complaint = re.search(r"(?:\[[E!]\] |^\w*Error: )([^\x1b\n]+)", result.stdout, re.MULTILINE)
    return first_line(complaint[1]) if complaint else f"exit status {result.returncode}"
