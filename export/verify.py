"""Verifying an engine file on a GPU, and building and verifying a plan. This needs neither torch nor onnx."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from runtime import AccuracyError, BackendError, Engine, MamError
from runtime.backends.opening import onnx_on_cpu, open_unverified
from runtime.errors import UnavailableError
from runtime.probe import probe_error
from runtime.spec import read_spec

from . import parity
from .cross_check import ask_polygraphy, clear_reproduction, make_case, reproduction_folder
from .plan import Builder, Plan, build_plan, find_gpu
from .report import Check, OutputFile, Status


@dataclass(frozen=True)
class Expected:
    """What a file should give on a GPU, beside the probe outputs in its own metadata.

    Attributes:
        source: Where `maps` came from, such as "PyTorch".
        maps: The maps of `parity.synthetic_batch`, or None if nothing on this machine can compute them.
        gate: For INT8 and shared features, a function that runs the accuracy gate on an open engine.
    """

    source: str
    maps: parity.Maps | None
    gate: Callable[[Engine], Check] | None = None


def reference_engine(onnx_file: Path) -> Engine:
    """Open a file on the CPU and never in bfloat16, whose error alone could use up a plan's whole tolerance."""
    return Engine(onnx_on_cpu(replace(read_spec(onnx_file), bfloat16=False), onnx_file))


def verify_on_gpu(file: OutputFile, device: str | None, expected: Expected, gpu_is_supported: bool = True) -> Status:
    """Run a file on the GPU, add the checks to it, and return the overall result. It stops at the first failure.

    Set `gpu_is_supported` to False for a TensorRT-RTX plan on a GPU that is not on that library's list. It is then no
    fault of the plan if it does not open.
    """
    try:
        device = f"cuda:{find_gpu(device).index}"
    except BackendError as error:
        file.add(Check(Status.SKIPPED, f"its results on a GPU. {error}"))
        return Status.SKIPPED
    name, engine = file.path.name, None
    batch: int | None = 1
    try:
        with Engine(open_unverified(file.temporary, device)) as engine:
            # One clip and the largest batch use different kernels and different CUDA graphs.
            for batch in sorted({1, engine.spec.max_batch}):
                file.add(_check_batch(engine, batch, name, expected))
                if file.failure:
                    return Status.INACCURATE
            batch = None  # The synthetic clips have passed, so they would not reproduce a later failure.
            if engine.spec.probe_outputs:
                file.add(_check_probe(engine, name))
            if expected.gate and not file.failure:
                file.add(expected.gate(engine))
    except UnavailableError as error:
        file.add(Check(Status.SKIPPED, f"its results on a GPU. {error}"))
    except AccuracyError:
        file.add(Check(Status.INACCURATE, f"{name} gives maps that are not finite on {device}.", batch=batch))
    except MamError as error:
        text = f"{name} does not run on {device}. " + str(error).replace(str(file.temporary), name)
        if engine is None and not gpu_is_supported:
            advice = "TensorRT-RTX does not support this GPU. Install the tensorrt extra."
            file.add(Check(Status.UNSUPPORTED, f"{advice} {text}"))
        else:
            file.add(Check(Status.CRASHED, text, batch=batch))
    return file.checks[-1].status


def _check_batch(engine: Engine, batch: int, name: str, expected: Expected) -> Check:
    clips = parity.synthetic_batch(engine.spec)
    order = np.arange(batch) % len(clips)
    maps = parity.maps_of(engine, clips[order])
    where = f"on {engine.device}, in a batch of {batch}"
    if expected.maps is None:
        return Check(Status.PASSED, f"it gives finite maps {where}")
    worst = parity.compare_worst_clip(maps, parity.select(expected.maps, order), engine.spec)
    return replace(parity.check(worst, engine.spec, name, f"against {expected.source} {where}"), batch=batch)


def _check_probe(engine: Engine, name: str) -> Check:
    error, tolerance = probe_error(engine.backend), engine.spec.probe_tolerance
    figures = f"error {error:.2f} in logits, tolerance {tolerance:.2f}"
    if error <= tolerance:
        return Check(Status.PASSED, f"{figures}, against the stored probe outputs on {engine.device}")
    return Check(Status.INACCURATE, f"{name} is too far from its stored probe outputs on {engine.device} ({figures}).")


def write_plan(builder: Builder, onnx_file: Path, file: OutputFile, device: str | None, expected: Expected) -> Status:
    """Build a plan and verify it as far as this machine allows. Add the checks to `file`, and return their result."""
    try:
        plan = build_plan(builder, onnx_file.read_bytes(), read_spec(onnx_file))
    except BackendError as error:
        file.add(Check(Status.UNSUPPORTED, str(error)))
        return Status.UNSUPPORTED
    file.temporary.write_bytes(plan.content)
    _describe_plan(plan, file)
    if builder.is_for_other_gpus:
        file.add(Check(Status.SKIPPED, f"its results, as it is for {plan.spec.built_for} and this GPU is another"))
        return Status.SKIPPED
    status = verify_on_gpu(file, device, expected, builder.supports_this_gpu)
    if status is Status.PASSED:
        clear_reproduction(reproduction_folder(file.path))
    return status


def cross_check_failure(file: OutputFile, onnx_file: Path, device: str | None, expected: Expected) -> None:
    """Rerun a plan's failure in Polygraphy, and add to its message whether the plan or our own code is at fault."""
    failure = file.failure
    if not failure or not failure.batch or expected.maps is None:
        return
    spec = read_spec(file.temporary)
    clips = parity.synthetic_batch(spec)
    order = np.arange(failure.batch) % len(clips)
    case = make_case(spec, clips[order], parity.select(expected.maps, order), partial(reference_engine, onnx_file))
    opinion = ask_polygraphy(file.temporary, onnx_file, spec, device, case, reproduction_folder(file.path))
    file.extend_failure(opinion)


def _describe_plan(plan: Plan, file: OutputFile) -> None:
    """Add what is known of a plan without running it, most of which comes from the build log."""
    spec = plan.spec
    file.details |= {
        "built_by": spec.built_by,
        "built_for": spec.built_for,
        "layers": plan.layers,
        "tensor_bytes": plan.tensor_bytes,
        "bytes": len(plan.content),  # `Engine` uses the size to tell our own damaged plan from another tool's.
        "convolutions": plan.convolutions.counts,
        "linear_layers": plan.linear_layers.counts,
    }
    file.facts.append(f"runs only on {spec.built_for}, and only with {spec.built_by}")
    if plan.tensor_bytes:
        file.facts.append(f"moves {plan.tensor_bytes / 1e6:.0f} MB of tensors for one clip or frame, by the build log")
    if not plan.has_checksum:
        file.add(Check(Status.SKIPPED, f"later damage to it, as {spec.built_by} does not load a plan with a checksum"))
    summaries = []
    for kind, types in {"convolutions": plan.convolutions, "linear layers": plan.linear_layers}.items():
        if types.counts:
            counts = ", ".join(f"{count} {precision.upper()}" for precision, count in types.counts.items())
            summaries.append(f"{kind}: {counts}")
        if types.unlisted:
            layers = f"{len(types.unlisted)} {kind} (first {types.unlisted[0]})"
            text = f"the precision of {layers}, which the build log of {spec.built_by} does not show"
            file.add(Check(Status.SKIPPED, text))
    if summaries:
        file.add(Check(Status.PASSED, f"{plan.layers} layers in the build log, with {'; and '.join(summaries)}"))
