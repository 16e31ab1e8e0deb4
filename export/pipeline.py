"""`mam-export`'s job."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from calibration import footage
from mamnet import checkpoint, pretrained
from runtime import AccuracyError, BackendError, Engine, InputError
from runtime.errors import require
from runtime.files import write_json
from runtime.spec import Spec, read_spec

from .deploy import deploy
from .evidence import check_evidence, evidence_folder
from .gpu import optional_gpu
from .job import Job
from .options import Options
from .ownership import foreign_plans
from .plan import Builder, build_plan, find_builder
from .plan_check import PlanCheck, Reference
from .publish import publishing
from .report import NON_COMMERCIAL, Report, Written

PLAN = "model.plan"


def export_model(options: Options, say: Callable[[str], None] = lambda message: None) -> Report:
    """Write the engine files into `options.out`. They replace an earlier export only once all have been checked."""
    optional_gpu(options.device)  # A GPU that was asked for and is not there ends the export before its work.
    builder = _builder(options, say)
    folder = Path(options.out)
    if builder:
        check_evidence(evidence_folder(folder / PLAN))
    with publishing(folder, _names(options, builder)) as staging:
        job = _prepare(options, staging, say)
        try:
            files, not_written = _write_files(job, builder)
        except AccuracyError as error:
            advice = " An export in FP32 may pass." if job.spec.precision != "fp32" else ""
            raise AccuracyError(f"No engine was written.{advice} {error}") from error
        ckpt = (
            options.ckpt
            and Path(options.ckpt).is_file()
            and os.path.relpath(Path(options.ckpt).resolve(), Path(options.out).resolve())
        )
        # It also describes the plans that other tools build, so it is that of the file which they build from.
        source = [file for file in files if file.path.name != PLAN][-1]
        report = Report(read_spec(job.draft_of(source)), ckpt or None, files, not_written, job.network.non_commercial)
        write_json(staging / "model.json", report.to_json())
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


def _plan_is_required(options: Options) -> bool:
    return options.backend == "tensorrt" or bool(options.targets)


def _builder(options: Options, say: Callable[[str], None]) -> Builder | None:
    if options.backend == "torch":
        return None
    require("onnxruntime")
    if options.backend == "onnx":
        return None
    try:
        return find_builder(options.targets, options.device)
    except BackendError as error:
        if _plan_is_required(options):
            raise
        say(f"There will be no {PLAN}. {error}")
        return None


def _prepare(options: Options, staging: Path, say: Callable[[str], None]) -> Job:
    ckpt, backbone_file = (Path(path) if path else None for path in (options.ckpt, options.backbone_file))
    if ckpt is None:
        say("Using the lite network's weights, as there is no --ckpt.")
    network = pretrained.load_network(ckpt, backbone_file)
    if network.non_commercial:
        say(NON_COMMERCIAL)
    if options.share_deep > 1 and Spec(network=network.name).has_key_frames:
        say(f"The {network.name} network shares its deep features already, so --share-deep changes nothing.")
        options = replace(options, share_deep=1, tolerance=options.tolerance if options.int8 else None)
    if options.motion and network.motion_head is None:
        raise InputError(f"{ckpt} has no motion head. Leave --motion out, or give a checkpoint that has one.")
    clips = None
    if options.calib:
        clips = footage.choose(
            [Path(path) for path in options.calib], options.size, options.int8, options.share_deep > 1
        )
    module = deploy(network, options.size, options.motion, options.stream, options.share_deep)
    spec = Spec(
        size=options.size,
        max_batch=options.max_batch,
        precision=options.precision,
        motion=options.motion,
        state_size=module.state_size,
        share_deep=options.share_deep,
        network=network.name,
        backbone=network.backbone,
        weights=checkpoint.digest(checkpoint.state_of(network))[:16],
    )
    return Job(options, network, module, spec, clips, staging, say)


def _write_files(job: Job, builder: Builder | None) -> tuple[list[Written], dict[str, str]]:
    """The files that passed, and the cause for each that could not be made."""
    if job.options.backend == "torch":
        from .torch_file import write_program

        return [write_program(job)], {}
    from .onnx_files import write_onnx

    # A GPU may add up in FP16 where the simulation does not, so a miss there is tried again with more in FP32.
    for files in write_onnx(job):
        try:
            return _finish_on_gpu(job, builder, files)
        except AccuracyError as error:
            job.say(str(miss := error))
    raise miss


def _finish_on_gpu(job: Job, builder: Builder | None, files: list[Written]) -> tuple[list[Written], dict[str, str]]:
    """Add the plan to the ONNX `files`. It comes first, as a failure in ONNX Runtime can leave CUDA unusable."""
    source, not_written = files[-1], {}
    try:
        files = [*files, _write_plan(job, builder, job.draft_of(source))] if builder else files
    except BackendError as error:
        if _plan_is_required(job.options):
            raise
        (job.staging / PLAN).unlink(missing_ok=True)
        not_written[PLAN] = str(error)
    if job.spec.precision != "int8":  # Of INT8 graphs, a GPU runs only the plan.
        job.check_on_gpu(source)
    return files, not_written


def _write_plan(job: Job, builder: Builder, source: Path) -> Written:
    job.say(f"Building the plan with {builder.library.version}.")
    plan = build_plan(builder, source.read_bytes(), read_spec(source))
    draft = job.staging / PLAN
    draft.write_bytes(plan.content)

    def gate(written: Written, engine: Engine) -> None:
        job.check(written, engine, f"on {engine.device}")

    check = PlanCheck(builder, plan, source, draft, Path(job.options.out) / PLAN, job.options.device)
    return check.run(Reference("PyTorch", lambda: job.reference), None if job.spec.exact else gate)
