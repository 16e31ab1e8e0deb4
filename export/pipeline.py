"""`mam-export`: load the model, write and verify its engine files, and publish them together."""

import os
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from calibration.reporter import Reporter
from runtime import AccuracyError, BackendError, Engine, InputError
from runtime.errors import require
from runtime.files import atomic, write_json
from runtime.spec import read_spec

from .cross_check import check_reproduction_folder, reproduction_folder
from .folder import PLAN, PREVIOUS_PLAN, foreign_plans, publishing
from .options import Options
from .plan import Builder, find_builder, optional_gpu
from .reference import Model, Reference, load_model, require_pass, torch_engine
from .report import Check, OutputFile, Report, Status, remember_checkpoint
from .torch_file import write_program
from .tracing import to_onnx
from .verify import Expected, cross_check_failure, verify_on_gpu, write_plan


def export_model(options: Options, say: Callable[[str], None] = lambda message: None, bars: bool = False) -> Report:
    """Write the engine files into `options.out`. They replace an earlier export there only once they are verified.

    If the TensorRT plan or a run on the GPU fails, the ONNX files that passed on the CPU are still written, and the
    error is raised after that.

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
    if options.worst_frames and os.path.lexists(options.worst_frames) and not options.overwrite:
        raise InputError(f"{options.worst_frames} exists. Add --overwrite to replace it.")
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


class _Attempt(NamedTuple):
    """An ONNX file that passed on the CPU, and the plan that was built from it, if any."""

    onnx_file: OutputFile
    plan: OutputFile | None

    @property
    def gpu_file(self) -> OutputFile:
        """The file that the user's GPU will run."""
        return self.plan or self.onnx_file


def _export_onnx(
    model: Model, builder: Builder | None, staging: Path, reporter: Reporter
) -> tuple[list[OutputFile], OutputFile | None]:
    """Return the ONNX files, with the one for TensorRT last, and the plan if one was tried, whether or not it passed.

    A GPU's FP16 and INT8 arithmetic is first simulated on the CPU, and a real GPU may be less accurate still. Each
    attempt that exceeds a limit in either place is followed by one that keeps more of the network in FP32.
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

        attempts: list[_Attempt] = []
        unsupported_plan = None
        for number, fallback in enumerate(fallbacks):
            if fallback.parts:
                reporter.say(f"Trying again with {', '.join(fallback.parts)} in FP32.")
            folder = staging / f"attempt-{number}"
            onnx_file = _new_file(model, folder, "model.trt.onnx" if options.int8 else "model.onnx")
            writer.write_for_gpu(onnx_file, fallback)
            if onnx_file.failure:
                reporter.say(onnx_file.failure.text)
                continue

            plan = None
            if builder:
                reporter.say(f"Building the plan with {builder.library.version}.")
                plan = _new_file(model, folder, PLAN)
                status = write_plan(builder, onnx_file.temporary, plan, options.device, _expected(reference, plan))
                if status is Status.UNSUPPORTED and not attempts:  # From here on, the export goes without a plan.
                    unsupported_plan, plan, builder = plan, None, None
            if not plan:
                status = _verify_in_onnx_runtime(onnx_file, reference)
            attempt = _Attempt(onnx_file, plan)
            outcome = attempt.gpu_file.checks[-1].text
            if attempts and status not in (Status.PASSED, Status.INACCURATE):
                # The previous attempt gave wrong maps, and nothing shows that this one is better.
                attempts[-1].gpu_file.extend_failure(f"The FP32 fallback could not be verified: {outcome}")
                break
            attempts.append(attempt)
            if status is not Status.INACCURATE:
                break
            reporter.say(outcome)
        if not attempts:
            raise AccuracyError(f"{onnx_file.path.name} is too far from PyTorch, even with every layer in FP32.")

        onnx_file, plan = attempts[-1]
        if plan:
            cross_check_failure(plan, onnx_file.temporary, options.device, _expected(reference, plan))
        if attempts[-1].gpu_file.failure:  # More FP32 gained nothing, so the first and fastest file is the one to keep.
            onnx_file = attempts[0].onnx_file
        # A crash can leave CUDA unusable in this process, so ONNX Runtime goes last, and never after a crash.
        if plan and status is not Status.CRASHED:
            _verify_in_onnx_runtime(onnx_file, reference)
    return [*cpu_files, onnx_file], plan or unsupported_plan


def _verify_in_onnx_runtime(file: OutputFile, reference: Reference) -> Status:
    options = reference.model.options
    if options.int8:  # A GPU runs the INT8 graph only as a plan.
        return Status.SKIPPED
    return verify_on_gpu(file, options.device, _expected(reference, file))


def _new_file(model: Model, temporary_folder: Path, name: str) -> OutputFile:
    temporary_folder.mkdir(exist_ok=True)
    return OutputFile(Path(model.options.out, name), temporary_folder / name)


def _expected(reference: Reference, file: OutputFile) -> Expected:
    def run_gate(engine: Engine) -> Check:
        return reference.check_gate(reference.gate.judge(engine), file.path.name, f"on {engine.device}")

    return Expected("PyTorch", reference.maps, None if reference.model.spec.exact else run_gate)


def _stage(model: Model, files: list[OutputFile], plan: OutputFile | None, staging: Path) -> Report:
    """Put everything that is to be published directly into `staging`, with its report."""
    # Plans that other tools build read their metadata from model.json, so it holds that of the ONNX file for TensorRT.
    spec = read_spec(files[-1].temporary)
    report = Report(spec, remember_checkpoint(model.options.ckpt, spec), [*files], footage=_describe_footage(model))
    if plan and plan.failure:
        report.not_written[PLAN] = plan.failure.text
    elif plan:
        report.files.append(plan)
    images = [check.worst_frames for file in report.files for check in file.checks if check.worst_frames]
    if model.options.worst_frames:
        with atomic(Path(model.options.worst_frames)) as temporary:
            temporary.write_bytes(images[-1])
    for file in report.files:
        file.temporary.replace(staging / file.path.name)
    write_json(staging / "model.json", report.to_json(private=[staging, Path(model.options.out)]))
    return report


def _describe_footage(model: Model) -> dict[str, Any] | None:
    """Summarise the `--calib` footage without naming it. Two exports that saw the same clips have the same hash."""
    if not model.footage:
        return None
    samples, pixels_hash = model.footage.calibration + model.footage.gate, sha256()
    for sample in samples:
        pixels_hash.update(sample.pixels.tobytes())
    return {
        "videos": len({sample.source for sample in samples}),
        "calibration_clips": len(model.footage.calibration),
        "gate_clips": len(model.footage.gate),
        "sha256": pixels_hash.hexdigest(),
    }
