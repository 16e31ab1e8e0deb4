"""`mam-export`'s job."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from calibration import footage
from mamnet import checkpoint, pretrained
from runtime import BackendError, Engine, InputError
from runtime.backends.tensorrt.libraries import Library
from runtime.cuda.driver import has_gpu
from runtime.errors import require
from runtime.files import write_json
from runtime.spec import Spec, read_spec

from .build import check_plan
from .deploy import StreamNetwork, deploy
from .job import Job
from .options import Options
from .plan import build_plan, find_builder
from .publish import publishing
from .report import Report, Written


def export_model(options: Options, say: Callable[[str], None] = lambda message: None) -> Report:
    """Write the engine files into `options.out`. They replace an earlier export only once all have been checked."""
    builder = _builder(options, say)
    with publishing(Path(options.out)) as staging:
        job = _prepare(options, staging, say)
        if options.backend == "torch":
            from .torch_file import write_program

            files = [write_program(job)]
        else:
            from .onnx_files import write_onnx

            files = write_onnx(job)
        if builder:
            files.append(_write_plan(job, builder, staging / files[-1].path.name, options.targets))
        ckpt = (
            options.ckpt
            and Path(options.ckpt).is_file()
            and os.path.relpath(Path(options.ckpt).resolve(), Path(options.out).resolve())
        )
        report = Report(job.spec, ckpt or None, files)
        write_json(staging / "model.json", report.to_json())
    return report


def _builder(options: Options, say: Callable[[str], None]) -> Library | None:
    if options.backend == "torch":
        return None
    require("onnxruntime")
    if options.backend == "onnx":
        return None
    try:
        return find_builder(options.targets)
    except BackendError as error:
        if options.backend == "tensorrt" or options.targets:
            raise
        say(f"There will be no model.plan. {error}")
        return None


def _prepare(options: Options, staging: Path, say: Callable[[str], None]) -> Job:
    ckpt, backbone_file = (Path(path) if path else None for path in (options.ckpt, options.backbone_file))
    if ckpt is None:
        say("Using the starter weights (ResNet-50), as there is no --ckpt. They are not for commercial use.")
    network = pretrained.load_network(ckpt, backbone_file)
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
        state_size=module.state_size if isinstance(module, StreamNetwork) else 0,
        share_deep=options.share_deep,
        backbone=network.backbone,
        weights=checkpoint.digest(checkpoint.state_of(network))[:16],
    )
    return Job(options, network, module, spec, clips, staging, say)


def _write_plan(job: Job, builder: Library, source: Path, targets: Sequence[str]) -> Written:
    job.say(f"Building the plan with {builder.version}.")
    plan = build_plan(builder, source.read_bytes(), read_spec(source), targets)
    draft = job.staging / "model.plan"
    draft.write_bytes(plan.content)
    written = check_plan(plan, draft, Path(job.options.out) / draft.name, job.reference, "PyTorch", bool(targets))
    if not job.spec.exact and has_gpu() and not written.unchecked:
        with Engine(draft) as engine:
            job.check(written, engine, f"on {engine.device}")
    return written
