"""`mam-export`: load the model, write and verify its engine files, and publish them together."""

from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from calibration.reporter import Reporter
from runtime import AccuracyError, BackendError, Engine
from runtime.errors import require
from runtime.files import write_json
from runtime.spec import read_spec

from .cross_check import check_reproduction_folder, reproduction_folder
from .folder import PLAN, PREVIOUS_PLAN, WORST_FRAMES, foreign_plans, publishing
from .options import Options
from .plan import Builder, find_builder, optional_gpu
from .reference import Model, Reference, load_model, require_pass, torch_engine
from .report import Check, OutputFile, Report, Status, remember_checkpoint
from .torch_file import write_program
from .tracing import to_onnx
from .verify import Expected, cross_check_failure, verify_on_gpu, write_plan


def export_model(options: Options, say: Callable[[str], None] = lambda message: None, bars: bool = False) -> Report:
    """Write the engine files into `options.out`. They replace an earlier export there only once they are verified.

    If the plan or a run on the GPU fails, the ONNX files that passed on the CPU are still written, and the error is
    raised after that.

    Args:
        options: What to export.
        say: A function that is given a sentence about each step.
        bars: Whether long steps show progress bars on standard error.

    Returns:
        The content of model.json: each file, and what was and was not checked.
    """
    optional_gpu(options.device)  # If the user named a GPU that is not there, this fails before any work.
    builder, folder = _choose_builder(options, say), Path(options.out)
    if builder:
        check_reproduction_folder(reproduction_folder(folder / PLAN))
    had_plan = builder is not None and (folder / PLAN).exists()

    with publishing(folder, _planned_names(options, builder), options.overwrite) as staging:
        model, reporter = load_model(options, say), Reporter(say, bars)
        reporter.say("Tracing the network.")
        try:
            if options.backend == "torch":
                files, plan = [_export_torch(model, staging, reporter)], None
            else:
                files, plan = _export_onnx(model, builder, staging, reporter)
        except AccuracyError as error:
            advice = " An export in FP32 may pass." if options.precision != "fp32" else ""
            raise AccuracyError(f"No engine was written.{advice} {error}") from error
        report = _stage(model, files, plan, staging)

    if had_plan and PLAN in report.not_written:
        say(f"The earlier export's plan is kept as {folder / PREVIOUS_PLAN}.")
    for other in foreign_plans(folder):
        say(f"{other} is from another tool, and was left alone. Rebuild it: it does not belong to the new model.json.")
    for file in [plan, *files]:
        if file and file.failure and (file.failure.status is not Status.UNSUPPORTED or options.requires_plan):
            written = " and ".join(str(file.path) for file in report.files)
            raise file.failure.as_error(f"Wrote {written}, but {file.path.name} failed.")
    return report


def _choose_builder(options: Options, say: Callable[[str], None]) -> Builder | None:
    """The TensorRT that will build the plan, or None if there will be no plan."""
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


def _planned_names(options: Options, builder: Builder | None) -> list[str]:
    """The names of the files that this export may write."""
    is_planned = {
        "model.json": True,
        "model.onnx": options.backend != "torch",
        "model.pt2": options.backend == "torch",
        "model.trt.onnx": options.int8,
        WORST_FRAMES: options.int8 or options.share_deep > 1,
        PLAN: builder is not None,
    }
    return [name for name, planned in is_planned.items() if planned]


def _export_torch(model: Model, staging: Path, reporter: Reporter) -> OutputFile:
    file = _new_file(model, staging, "model.pt2")
    reference = Reference(model, torch_engine(model.module, model.spec), reporter)
    write_program(reference, file)
    verify_on_gpu(file, model.options.device, _expected(reference, file))
    if file.failure:
        require_pass(file.failure)
    return file


def _export_onnx(
    model: Model, builder: Builder | None, staging: Path, reporter: Reporter
) -> tuple[list[OutputFile], OutputFile | None]:
    """Return the ONNX files, with the one for TensorRT last, and the plan if one was tried, whether or not it passed.

    A GPU may be less accurate than our simulation of it. So each attempt that misses a limit, in the simulation or on
    the GPU, is followed by one that keeps more of the network in FP32.
    """
    from .onnx_files import OnnxWriter, cpu_engine  # The torch back end must work without onnx.

    options, spec = model.options, model.spec
    graph = to_onnx(model.module, spec.inputs, list(spec.outputs))
    with cpu_engine(graph, replace(spec, precision="fp32")) as fp32:
        reference = Reference(model, fp32, reporter)
        writer = OnnxWriter(graph, reference)
        fallbacks = writer.fallbacks()
        cpu_files = []
        if options.int8:
            cpu_files.append(_new_file(model, staging, "model.onnx"))
            writer.write_int8_for_cpu(cpu_files[0])

        def verify_in_onnx_runtime(file: OutputFile) -> None:
            if not options.int8:  # A GPU runs the INT8 graph only as a plan.
                verify_on_gpu(file, options.device, _expected(reference, file))

        candidates: list[OutputFile] = []  # These are the ONNX files that passed on the CPU.
        plan = None
        for attempt, fallback in enumerate(fallbacks):
            if fallback.parts:
                reporter.say(f"Trying again with {', '.join(fallback.parts)} in FP32.")
            attempt_folder = staging / f"attempt-{attempt}"
            onnx_file = _new_file(model, attempt_folder, "model.trt.onnx" if options.int8 else "model.onnx")
            writer.write_for_gpu(onnx_file, fallback)
            failure = onnx_file.failure
            if not failure:
                candidates.append(onnx_file)
                if builder:
                    reporter.say(f"Building the plan with {builder.library.version}.")
                    plan = _new_file(model, attempt_folder, PLAN)
                    write_plan(builder, onnx_file.temporary, plan, options.device, _expected(reference, plan))
                if plan and _was_built(plan):
                    failure = plan.failure
                else:  # Without a plan, the user's GPU will run the ONNX file.
                    verify_in_onnx_runtime(onnx_file)
                    failure = onnx_file.failure
            if not failure or failure.status is not Status.INACCURATE:
                break
            reporter.say(failure.text)

        if failure and not candidates:
            require_pass(failure)
        # If no attempt passed on the GPU, more FP32 gained nothing, so the first and fastest file is the one to keep.
        chosen = candidates[0] if failure else candidates[-1]
        if plan and _was_built(plan):
            cross_check_failure(plan, candidates[-1].temporary, options.device, _expected(reference, plan))
            # A crash can leave CUDA unusable in this process, so ONNX Runtime goes last, and never after a crash.
            if not (plan.failure and plan.failure.status is Status.CRASHED):
                verify_in_onnx_runtime(chosen)
    return [*cpu_files, chosen], plan


def _was_built(plan: OutputFile) -> bool:
    return not plan.failure or plan.failure.status is not Status.UNSUPPORTED


def _new_file(model: Model, temporary_folder: Path, name: str) -> OutputFile:
    temporary_folder.mkdir(exist_ok=True)
    return OutputFile(Path(model.options.out, name), temporary_folder / name)


def _expected(reference: Reference, file: OutputFile) -> Expected:
    def run_gate(engine: Engine) -> Check:
        return reference.check_gate(reference.gate.judge(engine), file.path.name, f"on {engine.device}")

    return Expected("PyTorch", reference.maps, None if reference.model.spec.exact else run_gate)


def _stage(model: Model, files: list[OutputFile], plan: OutputFile | None, staging: Path) -> Report:
    """Put everything that is to be published directly into `staging`, with its report."""
    # Plans from other tools take their metadata from the report, so it has that of the file which they are built from.
    spec = read_spec(files[-1].temporary)
    report = Report(spec, remember_checkpoint(model.options.ckpt, spec), [*files], footage=_describe_footage(model))
    if plan and plan.failure:
        report.not_written[PLAN] = plan.failure.text
    elif plan:
        report.files.append(plan)
    images = [check.worst_frames for file in report.files for check in file.checks if check.worst_frames]
    if images:
        (staging / WORST_FRAMES).write_bytes(images[-1])
    for file in report.files:
        file.temporary.replace(staging / file.path.name)
    write_json(staging / "model.json", report.to_json(private=[staging, Path(model.options.out)]))
    return report


def _describe_footage(model: Model) -> dict[str, Any] | None:
    """The hash covers the pixels of the chosen clips, so it is the same for two exports that saw the same footage."""
    if not model.footage:
        return None
    samples, pixels_hash = model.footage.calibration + model.footage.gate, sha256()
    for sample in samples:
        pixels_hash.update(sample.pixels.tobytes())
    return {
        "names": [Path(path).resolve().name for path in model.options.calib],
        "videos": len({sample.source for sample in samples}),
        "calibration_clips": len(model.footage.calibration),
        "gate_clips": len(model.footage.gate),
        "sha256": pixels_hash.hexdigest(),
    }
