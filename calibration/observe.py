"""Watching the tensors inside an ONNX graph, in bounded memory."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.backends.onnxruntime import cpu_session
from runtime.spec import Spec

from .graphs import add_constant, add_node, float_tensors, to_bytes, values_of

SAMPLE_STEP = 31  # A prime, so that the sample falls on every row, column and channel.

Readings = Mapping[str, Mapping[str, np.ndarray]]


def _add_reading(graph: ir.Graph, kind: str, tensor: ir.Value) -> ir.Value:
    name = f"{tensor.name}:{kind}"

    def apply(operator: str, source: ir.Value, *numbers: list[int], **attributes: int) -> ir.Value:
        constants = [add_constant(graph, f"{name}.{operator}{i}", np.array(n, np.int64)) for i, n in enumerate(numbers)]
        result = add_node(graph, operator, [source, *constants], f"{name}.{operator}", ir.DataType.FLOAT, **attributes)
        result.shape = None
        return result

    if kind == "sample":
        return apply("Slice", apply("Reshape", tensor, [-1]), [0], [2**62], [0], [SAMPLE_STEP])
    if kind == "channel_mean":  # Of images (N, C, h, w) or of tokens (N, count, C).
        return apply("ReduceMean", tensor, [0, 2, 3] if len(tensor.shape or ()) == 4 else [0, 1], keepdims=0)
    return apply({"low": "ReduceMin", "high": "ReduceMax"}[kind], tensor, keepdims=0)


def observe(
    model: ir.Model,
    spec: Spec,
    clips: Iterable[np.ndarray],
    wanted: Mapping[str, Collection[str]],
    record: Callable[[Readings], None],
) -> None:
    """Run the clips, and after each run pass `record` the readings as {kind: {tensor: value}}.

    `wanted` lists the tensors for each kind: low, high, sample or channel_mean. They are reduced
    inside the graph, right where they are made, so that no more of them are alive than in a plain run.
    """
    watched = model.clone()
    graph, tensors = watched.graph, {tensor.name: tensor for tensor in float_tensors(watched)}
    readings = {kind: {name: _add_reading(graph, kind, tensors[name]) for name in wanted[kind]} for kind in wanted}
    graph.outputs.extend(reading for by_tensor in readings.values() for reading in by_tensor.values())
    session, names = cpu_session(to_bytes(watched), as_written=True), [str(value.name) for value in graph.outputs]

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = dict(zip(names, session.run(names, inputs), strict=True))
        record({kind: {name: results[str(x.name)] for name, x in readings[kind].items()} for kind in readings})
        return results

    with Engine(CpuRunner(spec, "", run)) as engine:
        for clip in clips:
            engine(clip)


def peaks(model: ir.Model, spec: Spec, clips: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest magnitude in each FP32 tensor, weights included."""
    found = {str(tensor.name): 0.0 for tensor in float_tensors(model)}

    def record(readings: Readings) -> None:
        for name in found:
            found[name] = max(found[name], -float(readings["low"][name]), float(readings["high"][name]))

    observe(model, spec, clips, {"low": found, "high": found}, record)
    weights = {name: weight for name, weight in model.graph.initializers.items() if weight.dtype == ir.DataType.FLOAT}
    return found | {name: float(np.abs(values_of(weight)).max(initial=0)) for name, weight in weights.items()}
