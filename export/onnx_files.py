"""Making and checking model.onnx, and with INT8 model.trt.onnx."""

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from calibration.layers import layers_of
from calibration.observe import peaks
from runtime import AccuracyError, Engine

from . import parity
from .bfloat16 import try_bfloat16
from .checks import ON_CPU, SIMULATED, Checks
from .graph_engines import cpu_engine, simulated
from .half import to_half, unsafe_nodes
from .int8_files import Int8Files
from .report import Written
from .tracing import engine_file, to_onnx
from .widening import TooCoarse, ever_wider


def write_onnx(checks: Checks, new_file: Callable[[str], Written]) -> Generator[list[Written], None, None]:
    """Write the files, check them on the CPU, and yield them. The last is the one that TensorRT builds from.

    If that misses on a real GPU, take the next item: the same files, with more of the last one in FP32.
    """
    blueprint, spec = checks.blueprint, checks.blueprint.spec
    checks.reporter.say("Tracing the network.")
    graph = to_onnx(blueprint.module, spec.inputs, list(spec.outputs))
    with cpu_engine(graph, replace(spec, precision="fp32")) as fp32:
        maps = checks.hold_fp32(fp32)
        if spec.precision == "fp32":
            written = new_file("model.onnx")
            written.draft.write_bytes(engine_file(graph, checks.hold(written, fp32, ON_CPU, maps=maps)))
            yield [written]
            return

        unsafe = unsafe_nodes(graph, peaks(graph, spec, checks.reporter.track(checks.range_clips, "FP16's range")))
        if layers_of(graph).keys() <= set(unsafe):
            raise AccuracyError("No layer of this checkpoint stays within FP16's range. Export it in FP32.")
        attempts = partial(ever_wider, graph, blueprint.network.anatomy, unsafe, checks.reporter.say)
        if spec.precision == "fp16":
            for for_gpu in attempts(partial(new_file, "model.onnx"), partial(_write_fp16, graph, fp32, checks)):
                yield [for_gpu]
            return

        int8 = Int8Files(graph, fp32, checks)
        int8.write_for_cpu(for_cpu := new_file("model.onnx"))
        for for_gpu in attempts(partial(new_file, "model.trt.onnx"), int8.write_for_tensorrt):
            yield [for_cpu, for_gpu]


def _write_fp16(graph: ir.Model, fp32: Engine, checks: Checks, written: Written, in_fp32: list[str]) -> None:
    half, spec = to_half(graph, in_fp32), checks.blueprint.spec
    with simulated(half, spec) as engine:
        maps = parity.maps_of(engine, checks.clips)
        difference = parity.compare(maps, checks.unrounded)
        if not difference.within(replace(spec, share_deep=1)):
            raise TooCoarse(parity.too_far(written.path.name, difference))
        spec = checks.hold(written, engine, SIMULATED, maps=maps)
    written.draft.write_bytes(engine_file(half, try_bfloat16(half, spec, fp32, checks, written)))
