"""Making and checking model.onnx, and with INT8 model.trt.onnx."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import onnx

from calibration import qdq
from calibration.observe import peaks
from calibration.ranges import measure
from calibration.repair import repair
from runtime import AccuracyError, Engine
from runtime.backends.onnxruntime import cpu_runner, has_cuda
from runtime.backends.onnxruntime.cpu_graph import for_cpu
from runtime.cuda.driver import has_gpu
from runtime.spec import Spec

from . import parity
from .half import simulate, to_half, unsafe_nodes
from .job import ON_CPU, SIMULATED, Job
from .report import Written
from .tracing import describe, to_onnx


def write_onnx(job: Job) -> list[Written]:
    """The last file is the one that TensorRT builds from."""
    spec = job.spec
    job.say("Tracing the network.")
    fp32 = to_onnx(job.module, spec.inputs, list(spec.outputs))
    if spec.precision == "fp32":
        written = job.new_file("model.onnx")
        engine = _on_cpu(fp32, spec)
        if not spec.exact:
            job.check_rewrites(engine)
        return [_save(job, written, fp32, job.check(written, engine, ON_CPU))]

    floating = _on_cpu(fp32, spec)
    job.check_rewrites(floating)
    in_fp32 = unsafe_nodes(fp32, peaks(fp32, spec, job.range_clips))
    convs = [node.name for node in fp32.graph.node if node.op_type == "Conv"]
    if set(convs) <= set(in_fp32):
        raise AccuracyError("No convolution of this checkpoint stays within FP16's range. Export it in FP32.")
    if spec.precision == "fp16":
        in_fp32 = _precise_enough(job, fp32, in_fp32)
        written, half = job.new_file("model.onnx"), to_half(fp32, in_fp32)
        files = [_save(job, written, half, job.check(written, _simulated(half, spec), SIMULATED))]
    else:
        files = _write_int8(job, fp32, floating, in_fp32)
    files[-1].details["kept_in_fp32"] = kept = [name for name in convs if name in in_fp32]
    files[-1].checked.append(
        f"{len(kept)} of {len(convs)} convolutions need more range or digits than FP16, and stay in FP32"
    )
    return files


def _precise_enough(job: Job, fp32: onnx.ModelProto, in_fp32: list[str]) -> list[str]:
    """`in_fp32`, and as much more as parity needs: the attention, whose logits can be large, then all that follows."""
    names = [node.name for node in fp32.graph.node]
    start, end = names.index("key_value"), names.index("astm.reduce.conv")
    for more in ([], names[start:end]):
        maps = parity.maps_of(_simulated(to_half(fp32, in_fp32 + more), job.spec), job.clips)
        if parity.compare(maps, job.unrounded).within(replace(job.spec, share_deep=1)):
            return in_fp32 + more
    return in_fp32 + names[start:]


def _write_int8(job: Job, fp32: onnx.ModelProto, floating: Engine, in_fp32: list[str]) -> list[Written]:
    assert job.footage
    spec, layout = job.spec, qdq.Layout(fp32)
    if spec.share_deep > 1:
        job.pass_gate(job.gate.judge(floating), f"--share-deep {spec.share_deep} alone")
    clips = np.stack([sample.pixels for sample in job.footage.calibration])
    job.say(f"Measuring ranges on {len(clips)} clips.")
    statistics = measure(fp32, spec, list(clips), layout.tensors(), layout.conv_inputs())
    ranges, means = statistics.ranges(job.options.ranges), statistics.channel_mean
    convs = [conv.name for conv in layout.convs]

    def write(
        name: str,
        make: Callable[[Collection[str]], onnx.ModelProto],
        run: Callable[[onnx.ModelProto, Spec], Engine],
        how: str,
    ) -> Written:
        job.say(f"Checking {name}.")
        result = repair(convs, lambda keep: run(make(keep), spec), floating, job.gate, clips, job.say)
        written, model = job.new_file(name), make(result.kept)
        checked = job.check(written, run(model, spec), how, result.verdict)
        written.checked.append(f"{len(result.kept)} of {len(convs)} convolutions were kept in floating point to pass")
        written.details |= {"kept_in_float": result.kept, "ranges": job.options.ranges, "calibration_clips": len(clips)}
        return _save(job, written, model, replace(checked, cpu_only=name == "model.onnx"))

    return [
        write("model.onnx", lambda keep: qdq.for_cpu(layout, ranges, means, keep), _on_cpu, ON_CPU),
        write(
            "model.trt.onnx",
            lambda keep: to_half(qdq.for_tensorrt(layout, ranges, means, {*keep, *in_fp32}), in_fp32),
            _simulated,
            SIMULATED,
        ),
    ]


def _on_cpu(model: onnx.ModelProto, spec: Spec) -> Engine:
    return Engine(cpu_runner(spec, for_cpu(model.SerializeToString())))


def _simulated(model: onnx.ModelProto, spec: Spec) -> Engine:
    return Engine(cpu_runner(spec, simulate(model), as_written=True))


def _save(job: Job, written: Written, model: onnx.ModelProto, spec: Spec) -> Written:
    (job.staging / written.path.name).write_bytes(describe(model, spec))
    if spec.precision != "int8" and has_cuda() and has_gpu():
        with Engine(job.staging / written.path.name, "cuda") as engine:
            job.check(written, engine, f"on {engine.device}")
    return written
