"""`mam-export`'s job."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from calibration.reporter import Reporter
from runtime import AccuracyError, BackendError, Engine
from runtime.errors import require
from runtime.files import write_json
from runtime.spec import read_spec

from .blueprint import Blueprint, load_blueprint
from .checks import Checks
from .evidence import check_evidence, evidence_folder
from .gpu import optional_gpu
from .options import Options
from .ownership import foreign_plans
from .plan import Builder, build_plan, find_builder
from .plan_check import Comparison, PlanCheck
from .provenance import describe_footage, note_checkpoint
from .publish import publishing
from .report import Report, Written

PLAN = "model.plan"

NewFile = Callable[[str], Written]


def export_model(options: Options, say: Callable[[str], None] = lambda message: None, bars: bool = False) -> Report:
    """Write the engine files into `options.out`. They replace an earlier export only once all have been checked.

    `say` is told of each step. With `bars`, the long ones show their progress on standard error.
    """
    optional_gpu(options.device)  # A GPU that was asked for and is not there ends the export before its work.
    builder, folder = _builder(options, say), Path(options.out)
    if builder:
        check_evidence(evidence_folder(folder / PLAN))
    with publishing(folder, _names(options, builder)) as staging:
        blueprint = load_blueprint(options, say)
        checks = Checks(blueprint, Reporter(say, bars))
        try:
            files, not_written = _write_files(checks, builder, lambda name: Written(folder / name, staging / name))
        except AccuracyError as error:
            advice = " An export in FP32 may pass." if options.precision != "fp32" else ""
            raise AccuracyError(f"No engine was written.{advice} {error}") from error
        report = _report(blueprint, files, not_written)
        write_json(staging / "model.json", report.to_json(private=[staging, folder]))
    for plan in foreign_plans(folder):
        say(f"{plan} is from another tool, and was left alone. Rebuild it: it does not belong to the new model.json.")
    return report


def _names(options: Options, builder: Builder | None) -> list[str]:
    """Of the files that this export may write."""
    written = {
        "model.json": True,
        "model.onnx": options.backend != "torch",
        "model.pt2": options.backend == "torch",
        "model.trt.onnx": options.int8,
        "model.worst.png": options.int8 or options.share_deep > 1,
        PLAN: builder is not None,
    }
    return [name for name, is_written in written.items() if is_written]


def _builder(options: Options, say: Callable[[str], None]) -> Builder | None:
    if options.backend == "torch":
        return None
    require("onnxruntime")
    if options.backend == "onnx":
        return None
    try:
        return find_builder(options.targets, options.device)
    except BackendError as error:
        if options.requires_plan:
            raise
        say(f"There will be no {PLAN}. {error}")
        return None


def _write_files(checks: Checks, builder: Builder | None, new_file: NewFile) -> tuple[list[Written], dict[str, str]]:
    """The files that passed, and the cause for each that could not be made."""
    if checks.blueprint.options.backend == "torch":
        from .torch_file import write_program

        write_program(checks, written := new_file("model.pt2"))
        return [written], {}
    from .onnx_files import write_onnx

    # A GPU may add up in FP16 where the simulation does not, so a miss there is tried again with more in FP32.
    with closing(write_onnx(checks, new_file)) as attempts:
        for files in attempts:
            try:
                return _finish_on_gpu(checks, builder, files, new_file(PLAN))
            except AccuracyError as error:
                checks.reporter.say(str(miss := error))
    raise miss


def _finish_on_gpu(
    checks: Checks, builder: Builder | None, files: list[Written], plan: Written
) -> tuple[list[Written], dict[str, str]]:
    """Add the plan to the ONNX `files`. It comes first, as a failure in ONNX Runtime can leave CUDA unusable."""
    for_gpu, not_written = files[-1], {}
    if builder:
        try:
            _write_plan(checks, builder, for_gpu.draft, plan)
            files = [*files, plan]
        except BackendError as error:
            if checks.blueprint.options.requires_plan:
                raise
            plan.draft.unlink(missing_ok=True)
            not_written[PLAN] = str(error)
    if checks.blueprint.spec.precision != "int8":  # Of INT8 graphs, a GPU runs only the plan.
        checks.hold_on_gpu(for_gpu)
    return files, not_written


def _write_plan(checks: Checks, builder: Builder, onnx_file: Path, written: Written) -> None:
    checks.reporter.say(f"Building the plan with {builder.library.version}.")
    plan = build_plan(builder, onnx_file.read_bytes(), read_spec(onnx_file))
    written.draft.write_bytes(plan.content)

    def gate(engine: Engine) -> None:
        checks.hold(written, engine, f"on {engine.device}")

    check = PlanCheck(builder, plan, onnx_file, written, checks.blueprint.options.device)
    check.run(Comparison("PyTorch", lambda: checks.reference), None if plan.spec.exact else gate)


def _report(blueprint: Blueprint, files: list[Written], not_written: dict[str, str]) -> Report:
    # It also describes the plans that other tools build, so its description is that of the file which they build from.
    spec = read_spec([file for file in files if file.path.name != PLAN][-1].draft)
    return Report(
        spec=spec,
        checkpoint=note_checkpoint(blueprint.options.ckpt, spec),
        files=files,
        not_written=not_written,
        non_commercial=blueprint.network.non_commercial,
        footage=describe_footage(blueprint.footage, blueprint.options.calib) if blueprint.footage else None,
    )
