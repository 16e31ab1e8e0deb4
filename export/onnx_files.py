"""Making and checking model.onnx, and with INT8 model.trt.onnx."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, replace

import numpy as np
import onnx

from calibration import qdq
from calibration.gate import Verdict
from calibration.layers import layers_of
from calibration.observe import peaks
from calibration.ranges import measure
from calibration.repair import Repair, repair
from runtime import AccuracyError, Engine
from runtime.backends.onnx_file import onnx_on_cpu
from runtime.backends.onnxruntime import cpu_runner
from runtime.backends.openvino.library import has_bfloat16
from runtime.spec import Spec

from . import parity
from .half import simulate, to_half, unsafe_nodes
from .job import ON_CPU, SIMULATED, Job
from .report import Written
from .tracing import describe, to_onnx
from .widening import widening_steps

# Writes and checks the file for GPUs, with these nodes in FP32.
WriteForGpu = Callable[[list[str]], Written]


class _TooCoarse(AccuracyError):
    """FP16's rounding alone takes the maps too far from the reference."""


def write_onnx(job: Job) -> Iterator[list[Written]]:
    """Write the files, check them on the CPU, and yield them. The last is the one that TensorRT builds from.

    If that misses on a real GPU, take the next item: the same files, with more of the last one in FP32.
    """
    spec = job.spec
    job.say("Tracing the network.")
    fp32 = to_onnx(job.module, spec.inputs, list(spec.outputs))
    floating = _on_cpu(fp32, replace(spec, precision="fp32"))
    maps = job.check_rewrites(floating)
    if spec.precision == "fp32":
        written = job.new_file("model.onnx")
        yield [_save(job, written, fp32, job.check(written, floating, ON_CPU, maps=maps))]
        return

    unsafe = unsafe_nodes(fp32, peaks(fp32, spec, job.range_clips))
    if set(_layers(fp32)) <= set(unsafe):
        raise AccuracyError("No layer of this checkpoint stays within FP16's range. Export it in FP32.")
    if spec.precision == "fp16":
        floating.close()
        yield from ([file] for file in _ever_wider(job, fp32, unsafe, lambda nodes: _write_fp16(job, fp32, nodes)))
    else:
        cpu_file, write_for_gpu = _write_int8(job, fp32, floating, unsafe)
        floating.close()
        yield from ([cpu_file, file] for file in _ever_wider(job, fp32, unsafe, write_for_gpu))


def _ever_wider(job: Job, fp32: onnx.ModelProto, unsafe: list[str], write: WriteForGpu) -> Iterator[Written]:
    """The file with only the `unsafe` nodes in FP32, and then after each widening step, wherever it passes."""
    attempts: list[tuple[list[str], list[str]]] = [([], unsafe)]
    for step in widening_steps(fp32, job.network.anatomy):
        parts, nodes = attempts[-1]
        if not set(step.nodes) <= set(nodes):
            attempts.append(([*parts, step.part], nodes + step.nodes))
    layers = _layers(fp32)
    for parts, nodes in attempts:
        if parts:
            job.say(f"Trying again with {' and '.join(parts)} in FP32.")
        try:
            written = write(nodes)
        except _TooCoarse as error:
            if nodes is attempts[-1][1]:
                raise
            job.say(str(error))
            continue
        written.details |= {"kept_in_fp32": [name for name in layers if name in nodes], "widened": parts}
        written.checked.append(
            f"{len(written.details['kept_in_fp32'])} of {len(layers)} layers need more range or digits than "
            "FP16, and stay in FP32" + (f" with {' and '.join(parts)}" if parts else "")
        )
        yield written


def _write_fp16(job: Job, fp32: onnx.ModelProto, in_fp32: list[str]) -> Written:
    written, half = job.new_file("model.onnx"), to_half(fp32, in_fp32)
    with _simulated(half, job.spec) as engine:
        maps = parity.maps_of(engine, job.clips)
        error = parity.compare(maps, job.unrounded)
        if not error.within(replace(job.spec, share_deep=1)):
            raise _TooCoarse(parity.too_far(written.path.name, error))
        spec = job.check(written, engine, SIMULATED, maps=maps)
    return _save(job, written, half, replace(spec, bfloat16=_passes_in_bfloat16(job, written, half, spec)))


def _passes_in_bfloat16(job: Job, written: Written, model: onnx.ModelProto, spec: Spec) -> bool:
    """Bfloat16 is twice as fast as FP32 on CPUs that have it, but has fewer digits than FP16."""
    if not has_bfloat16():
        written.unchecked.append(
            "bfloat16, which needs OpenVINO and a CPU that has it. Every CPU will use FP32 instead"
        )
        return False
    with _on_cpu(model, replace(spec, bfloat16=True)) as engine:
        error = parity.compare(parity.maps_of(engine, job.clips), job.unrounded)
        passed = error.within(replace(spec, share_deep=1)) and (spec.exact or job.gate.judge(engine).passed)
    outcome = "so a CPU that has it uses it" if passed else "which is too much, so every CPU uses FP32 instead"
    written.checked.append(f"{error} in bfloat16, {outcome}")
    written.details["bfloat16"] = {"used": passed, "error": asdict(error)}
    return passed


def _write_int8(job: Job, fp32: onnx.ModelProto, floating: Engine, unsafe: list[str]) -> tuple[Written, WriteForGpu]:
    """The file for CPUs, and a function that writes the one for TensorRT."""
    assert job.footage
    spec, layout = job.spec, qdq.Layout(fp32, job.network.anatomy)
    if spec.share_deep > 1:
        job.pass_gate(job.gate.judge(floating), f"--share-deep {spec.share_deep} alone")
    clips = np.stack([sample.pixels for sample in job.footage.calibration])
    job.say(f"Measuring ranges on {len(clips)} clips.")
    statistics = measure(fp32, spec, list(clips), layout.tensors(), layout.layer_inputs())
    ranges, means = statistics.ranges(job.options.ranges), statistics.channel_mean
    cpu_spec = replace(spec, cpu_only=True)
    layers = [layer.name for layer in layout.layers]

    def cpu_graph(keep: Collection[str]) -> onnx.ModelProto:
        return qdq.for_cpu(layout, ranges, means, keep)

    def gpu_graph(keep: Collection[str], in_fp32: list[str] = unsafe) -> onnx.ModelProto:
        return to_half(qdq.for_tensorrt(layout, ranges, means, {*keep, *in_fp32}), in_fp32)

    def repaired(name: str, engine_keeping: Callable[[Collection[str]], Engine]) -> Repair:
        job.say(f"Checking {name}.")
        return repair(layout.anatomy.groups(layers), engine_keeping, floating, job.gate, clips, job.say)

    def write(model: onnx.ModelProto, kept: list[str], verdict: Verdict | None, cpu_only: bool) -> Written:
        written = job.new_file("model.onnx" if cpu_only else "model.trt.onnx")
        with _on_cpu(model, cpu_spec) if cpu_only else _simulated(model, spec) as engine:
            checked = job.check(written, engine, ON_CPU if cpu_only else SIMULATED, verdict)
        written.checked.append(f"{len(kept)} of {len(layers)} layers were kept in floating point to pass")
        written.details |= {"kept_in_float": kept, "ranges": job.options.ranges, "calibration_clips": len(clips)}
        if cpu_only:
            checked = replace(checked, cpu_only=True)
            checked = replace(checked, bfloat16=_passes_in_bfloat16(job, written, model, checked))
        return _save(job, written, model, checked)

    cpu = repaired("model.onnx", lambda keep: _on_cpu(cpu_graph(keep), cpu_spec))
    cpu_file = write(cpu_graph(cpu.kept), cpu.kept, cpu.verdict, cpu_only=True)
    gpu = repaired("model.trt.onnx", lambda keep: _simulated(gpu_graph(keep), spec))

    def write_for_gpu(in_fp32: list[str]) -> Written:
        verdict = gpu.verdict if in_fp32 == unsafe else None  # The repair has judged that graph already.
        return write(gpu_graph(gpu.kept, in_fp32), gpu.kept, verdict, cpu_only=False)

    return cpu_file, write_for_gpu


def _layers(model: onnx.ModelProto) -> list[str]:
    return [node.name for node in layers_of(model)]


def _on_cpu(model: onnx.ModelProto, spec: Spec) -> Engine:
    """As `Engine` will run the file."""
    return Engine(onnx_on_cpu(spec, model.SerializeToString()))


def _simulated(model: onnx.ModelProto, spec: Spec) -> Engine:
    return Engine(cpu_runner(spec, simulate(model), as_written=True))


def _save(job: Job, written: Written, model: onnx.ModelProto, spec: Spec) -> Written:
    job.draft_of(written).write_bytes(describe(model, spec))
    return written
