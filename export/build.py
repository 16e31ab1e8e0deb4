"""`mam-build`'s job: a plan from an exported ONNX file, with neither torch nor onnx installed."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime import BackendError, Engine, InputError
from runtime.cuda.driver import has_gpu
from runtime.files import StrPath, atomic
from runtime.spec import read_spec

from . import parity
from .plan import Plan, build_plan, find_builder
from .report import Written


def build(onnx: StrPath, output: StrPath | None = None, targets: Sequence[str] = ()) -> Written:
    """Build `output`, by default model.plan beside model.onnx or model.trt.onnx. It appears only when checked."""
    source = Path(onnx)
    spec = read_spec(source)
    if source.suffix.lower() != ".onnx" or spec.built_by:
        raise InputError(f"{source} is not an ONNX file. Give the model.onnx that mam-export wrote.")
    if spec.cpu_only:
        raise InputError(f"{source} is the INT8 graph for CPUs. Build from the model.trt.onnx that came with it.")
    path = Path(output) if output else source.with_name(source.stem.removesuffix(".trt") + ".plan")
    if path.suffix.lower() not in (".plan", ".engine", ".trt"):
        raise InputError(f"{path} would not be recognised as a plan. End its name in .plan.")
    builder = find_builder(targets)
    with atomic(path) as draft:
        plan = build_plan(builder, source.read_bytes(), spec, targets)
        draft.write_bytes(plan.content)
        reference = None
        if has_gpu() and importlib.util.find_spec("onnxruntime") and spec.exact:
            with Engine(source, device="cpu") as engine:
                reference = parity.maps_of(engine, parity.probe_batch(spec))
        return check_plan(plan, draft, path, reference, "ONNX Runtime", bool(targets))


def check_plan(
    plan: Plan, draft: Path, path: Path, reference: parity.Maps | None, against: str, for_other_gpu: bool
) -> Written:
    """Run the plan if this machine can, and compare it with any `reference` maps of the probe clips."""
    details: dict[str, Any] = {"built_by": plan.spec.built_by, "built_for": plan.spec.built_for}
    written = Written(path, details=details | {"layers": plan.layers, "convolutions": plan.convolutions})
    if plan.convolutions:
        counts = ", ".join(f"{count} {kind.upper()}" for kind, count in plan.convolutions.items())
        written.checked.append(f"{plan.layers} layers in the build log, with convolutions: {counts}")
    if not has_gpu():
        written.unchecked.append("its results, as there is no GPU here. Run mam-bench on it where there is one")
        return written
    try:
        engine = Engine(draft)
    except BackendError:
        if not for_other_gpu:
            raise
        written.unchecked.append("its results, as it is for another GPU. Run mam-bench on it there")
        return written
    with engine:
        clips = parity.probe_batch(plan.spec)
        if reference is None:
            parity.maps_of(engine, clips)
            written.checked.append("it runs and gives finite maps")
            written.unchecked.append("its results, as there is no reference here. Run mam-bench on it")
        else:
            written.compared(parity.check(engine, clips, reference, path.name), f"against {against} on {engine.device}")
    return written
