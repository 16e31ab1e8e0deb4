"""Watching the tensors inside an ONNX graph, in bounded memory."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.backends.onnxruntime import cpu_session
from runtime.spec import Spec

SAMPLE_STEP = 31  # A prime, so that the sample falls on every row, column and channel.

_CONSTANTS = {
    "all_but_channels4": [0, 2, 3],
    "all_but_channels3": [0, 1],
    "flat": [-1],
    "start": [0],
    "end": [2**62],
    "step": [SAMPLE_STEP],
}

Readings = Mapping[str, Mapping[str, np.ndarray]]


def _reduction(kind: str, tensor: str, rank: int, output: str) -> list[onnx.NodeProto]:
    if kind == "sample":
        return [
            helper.make_node("Reshape", [tensor, "observe.flat"], [f"{output}.flat"]),
            helper.make_node(
                "Slice", [f"{output}.flat", "observe.start", "observe.end", "observe.start", "observe.step"], [output]
            ),
        ]
    if kind == "channel_mean":  # Of images (N, C, h, w) or of tokens (N, count, C).
        return [helper.make_node("ReduceMean", [tensor, f"observe.all_but_channels{rank}"], [output], keepdims=0)]
    return [helper.make_node({"low": "ReduceMin", "high": "ReduceMax"}[kind], [tensor], [output], keepdims=0)]


def float_tensors(model: onnx.ModelProto) -> list[str]:
    """The FP32 tensors that the graph computes."""
    graph = model.graph
    floats = {v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    return [name for node in graph.node for name in node.output if name in floats]


def observe(
    model: onnx.ModelProto,
    spec: Spec,
    clips: Iterable[np.ndarray],
    wanted: Mapping[str, Iterable[str]],
    record: Callable[[Readings], None],
) -> None:
    """Run the clips, and after each run pass `record` the readings as {kind: {tensor: value}}.

    `wanted` lists the tensors for each kind: low, high, sample or channel_mean. They are reduced
    inside the graph, right where they are made, so that no more of them are alive than in a plain run.
    """
    wanted = {kind: set(tensors) for kind, tensors in wanted.items()}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    graph = watched.graph
    del graph.node[:]
    graph.initializer.extend(
        numpy_helper.from_array(np.array(v, np.int64), f"observe.{k}") for k, v in _CONSTANTS.items()
    )
    for node in model.graph.node:
        graph.node.append(node)
        for tensor in node.output:
            for kind in (kind for kind, tensors in wanted.items() if tensor in tensors):
                graph.node.extend(_reduction(kind, tensor, ranks.get(tensor, 0), f"{tensor}:{kind}"))
                graph.output.append(helper.make_tensor_value_info(f"{tensor}:{kind}", TensorProto.FLOAT, None))
    session, names = cpu_session(watched.SerializeToString(), as_written=True), [value.name for value in graph.output]

    def run(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = dict(zip(names, session.run(names, inputs), strict=True))
        record({kind: {tensor: results[f"{tensor}:{kind}"] for tensor in tensors} for kind, tensors in wanted.items()})
        return results

    with Engine(CpuRunner(spec, "", run)) as engine:
        for clip in clips:
            engine(clip)


def peaks(model: onnx.ModelProto, spec: Spec, clips: Iterable[np.ndarray]) -> dict[str, float]:
    """The largest magnitude in each FP32 tensor, weights included."""
    tensors = float_tensors(model)
    found = dict.fromkeys(tensors, 0.0)

    def record(readings: Readings) -> None:
        for name in tensors:
            found[name] = max(found[name], -float(readings["low"][name]), float(readings["high"][name]))

    observe(model, spec, clips, {"low": tensors, "high": tensors}, record)
    weights = (tensor for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT)
    return found | {tensor.name: float(np.abs(numpy_helper.to_array(tensor)).max(initial=0)) for tensor in weights}
