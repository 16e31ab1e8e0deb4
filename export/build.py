"""`mam-build`'s job: a plan from an exported ONNX file, with neither torch nor onnx installed."""

from collections.abc import Sequence
from pathlib import Path

from runtime import AccuracyError, InputError
from runtime.files import StrPath, atomic
from runtime.spec import PLAN_SUFFIXES, read_spec

from . import parity
from .evidence import check_evidence, evidence_folder
from .ownership import refuse_foreign
from .plan import build_plan, find_builder
from .plan_check import Comparison, PlanCheck, reference_engine
from .report import Written


def build(
    onnx: StrPath, output: StrPath | None = None, targets: Sequence[str] = (), device: str | None = None
) -> Written:
    """Build `output`, by default model.plan beside model.onnx or model.trt.onnx. It appears only when checked."""
    source = Path(onnx)
    spec = read_spec(source)
    if source.suffix.lower() != ".onnx" or spec.built_by:
        raise InputError(f"{source} is not an ONNX file. Give the model.onnx that mam-export wrote.")
    if spec.cpu_only:
        raise InputError(f"{source} is the INT8 graph for CPUs. Build from the model.trt.onnx that came with it.")
    path = Path(output) if output else source.with_name(source.stem.removesuffix(".trt") + ".plan")
    if path.suffix.lower() not in PLAN_SUFFIXES:
        raise InputError(f"{path} would not be recognised as a plan. End its name in .plan.")
    refuse_foreign([path], "-o")
    check_evidence(evidence_folder(path))
    builder = find_builder(targets, device)

    def maps_on_cpu() -> parity.Maps:
        with reference_engine(source) as engine:
            return parity.maps_of(engine, parity.probe_batch(spec))

    with atomic(path) as draft:
        plan = build_plan(builder, source.read_bytes(), spec)
        draft.write_bytes(plan.content)
        written = Written(path, draft)
        try:
            PlanCheck(builder, plan, source, written, device).run(Comparison("the ONNX file", maps_on_cpu))
        except AccuracyError as error:
            if spec.precision == "fp32":
                raise
            raise AccuracyError(f"On this GPU, mam-export would try again with more in FP32. {error}") from error
        refuse_foreign([path], "-o")  # A build takes minutes, in which a file may have appeared.
    return written
