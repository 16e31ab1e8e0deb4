"""Rerunning a plan that failed in NVIDIA's Polygraphy, to tell whether the plan or our code around it is at fault.

The plan, its inputs and a script that repeats the run are left in a reproduction folder, for a bug report.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from runtime import Engine, InputError
from runtime.backends import gpu_index
from runtime.backends.cpu import CpuRunner
from runtime.errors import first_line, require
from runtime.spec import Spec

from . import parity
from .plan import profile_for

TIMEOUT_SECONDS = 600

_LIBRARY_PATH = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
_SCRIPT = "reproduce.sh"
_REPRODUCTION_FILES = ("model.plan", "model.onnx", "inputs.json", "expected.json", _SCRIPT)
# The script ends with this line, by which we know that a reproduction folder is ours.
_SIGNATURE = "# Written by mam-vsod, which removes the files of this failure once a plan passes.\n"


@dataclass(frozen=True)
class Case:
    """One run of a plan: its input tensors, and the maps that it should give."""

    inputs: dict[str, np.ndarray]
    expected: parity.Maps


def make_case(spec: Spec, clips: np.ndarray, expected: parity.Maps, on_cpu: Callable[[], Engine]) -> Case:
    """A stream engine's run also needs states. They are recorded from the CPU engine that `on_cpu` opens."""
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
    return steps[2]  # This is the first step whose two states come from different frames.


def ask_polygraphy(plan: Path, onnx: Path | None, spec: Spec, device: str | None, case: Case, folder: Path) -> str:
    """Save the plan, its `onnx` file and the case in `folder`, run them, and return the outcome as a message."""
    if not importlib.util.find_spec("polygraphy"):
        return "To tell a bad plan from a fault in mam-vsod, pip install polygraphy and try again."
    folder, rtx = folder.resolve(), spec.built_by.startswith("tensorrt_rtx")
    import_polygraphy(rtx)
    variables = polygraphy_environment(rtx) | _show_only_gpu(gpu_index(device))
    arguments = _arguments(spec, case, folder)
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    command = " ".join([*assignments, shlex.join(["polygraphy", *arguments])])
    try:
        _save_reproduction(plan, onnx, case, command, folder)
    except InputError as error:
        return f"Polygraphy gave no second opinion. {error}"
    except OSError as error:
        return f"Polygraphy gave no second opinion, as {folder} cannot be written ({error.strerror})."
    return f"{_judge(spec, case, arguments, variables)} To reproduce it: sh {shlex.quote(str(folder / _SCRIPT))}"


def _show_only_gpu(index: int) -> dict[str, str]:
    """Polygraphy has no option for the device. It takes the first GPU that it can see."""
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


def _judge(spec: Spec, case: Case, arguments: list[str], variables: dict[str, str]) -> str:
    """Polygraphy's exit status does not tell wrong maps from a failure to start, so its maps are compared here."""
    from polygraphy.comparator import RunResults

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "maps.json")
        error_message = run_polygraphy([*arguments, "--save-outputs", str(saved)], variables)
        if not saved.is_file() or not saved.stat().st_size:
            return f"Polygraphy cannot run the plan either ({error_message})."
        _runner, iterations = next(iter(RunResults.load(str(saved)).items()))
        maps = {name: np.asarray(iterations[0][name]) for name in case.expected}
    difference = parity.compare_worst_clip(maps, case.expected, spec)
    if difference.within(spec):
        return f"The plan passes in Polygraphy ({difference}), so mam-vsod is at fault. Please report this."
    return f"It misses in Polygraphy too ({difference}), so the plan itself is at fault."


def run_polygraphy(arguments: list[str], variables: dict[str, str]) -> str:
    """Run it in a new process, which shares no CUDA state with ours, and return its first error message."""
    program = [sys.executable, "-c", "from polygraphy.tools import main; raise SystemExit(main())"]
    try:
        result = subprocess.run(
            [*program, *arguments], env=os.environ | variables, timeout=TIMEOUT_SECONDS,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return f"it did not finish in {TIMEOUT_SECONDS} seconds"
    error = re.search(r"(?:\[[E!]\] |^\w*Error: )([^\x1b\n]+)", result.stdout, re.MULTILINE)
    return first_line(error[1]) if error else f"exit status {result.returncode}"


def import_polygraphy(rtx: bool) -> ModuleType:
    """Import it so that it logs only errors and never installs a package, whatever the environment says.

    Its modules choose between TensorRT and TensorRT-RTX when they are first imported, so call this before that.
    """
    polygraphy = require("polygraphy")
    config: Any = require("polygraphy.config")
    config.AUTOINSTALL_DEPS, config.USE_TENSORRT_RTX = False, rtx
    logger = require("polygraphy.logger").G_LOGGER
    logger.module_severity = logger.ERROR
    return polygraphy


def polygraphy_environment(rtx: bool) -> dict[str, str]:
    """The environment variables that Polygraphy needs to run a plan of TensorRT, or with `rtx` of TensorRT-RTX."""
    variables = {"POLYGRAPHY_AUTOINSTALL_DEPS": "0", "POLYGRAPHY_USE_TENSORRT_RTX": str(int(rtx))}
    # Polygraphy does not look where CUDA 13's wheels put the CUDA runtime. If there is none, its own error says so.
    with suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        if cuda_runtime := load_nvidia_dynamic_lib("cudart").abs_path:
            folders = [str(Path(cuda_runtime).parent), *os.environ.get(_LIBRARY_PATH, "").split(os.pathsep)]
            variables[_LIBRARY_PATH] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return variables


def reproduction_folder(plan: Path) -> Path:
    return plan.with_suffix(".failed")


def check_reproduction_folder(folder: Path) -> None:
    """Fail if saving a failure in `folder` would destroy a file that is not ours."""
    in_the_way = [folder / name for name in _REPRODUCTION_FILES] if folder.is_dir() else [folder]
    if not _is_our_reproduction(folder) and any(map(os.path.lexists, in_the_way)):
        raise InputError(f"{folder} was not written by mam-vsod, and a plan that fails would be kept there. Move it.")


def clear_reproduction(folder: Path) -> None:
    """Remove the files of an earlier failure, and nothing else."""
    if _is_our_reproduction(folder):
        with suppress(OSError):
            for name in _REPRODUCTION_FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def _save_reproduction(plan: Path, onnx: Path | None, case: Case, command: str, folder: Path) -> None:
    from polygraphy.comparator import RunResults
    from polygraphy.json import save_json

    check_reproduction_folder(folder)
    clear_reproduction(folder)
    folder.mkdir(exist_ok=True)
    # The script comes first, so that the folder is known as ours even if the copying is interrupted.
    (folder / _SCRIPT).write_text(f"{command}\n{_SIGNATURE}", encoding="utf-8")
    shutil.copyfile(plan, folder / "model.plan")
    if onnx:
        shutil.copyfile(onnx, folder / "model.onnx")
    expected = RunResults()
    expected.add([dict(case.expected)], runner_name="expected")
    for name, content in {"inputs.json": [case.inputs], "expected.json": expected}.items():
        with (folder / name).open("w", encoding="utf-8") as file:
            save_json(content, file)


def _is_our_reproduction(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SCRIPT).is_file() and _SIGNATURE in (folder / _SCRIPT).read_text("utf-8", "replace")
    return False
