"""FP16 as types in the ONNX graph, which is where a strongly typed TensorRT network takes its precision from."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from runtime.backends.onnxruntime.cpu_graph import widen

from .parity import FP16_LARGEST

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16

# A tensor that never passes this lies mostly among FP16's subnormals, where digits are lost.
SMALLEST = 2**-10


def unsafe_nodes(model: onnx.ModelProto, peaks: Mapping[str, float]) -> list[str]:
    """The nodes that touch a tensor which FP16 cannot hold."""
    constants = {tensor.name for tensor in model.graph.initializer}

    def unsafe(node: onnx.NodeProto) -> bool:
        # A tiny bias or offset adds nothing. Tiny weights matter.
        scaled = [name for index, name in enumerate((*node.input, *node.output)) if name not in constants or index < 2]
        too_large = any(peaks.get(name, 0) > FP16_LARGEST for name in (*node.input, *node.output))
        return too_large or any(0 < peaks.get(name, 0) < SMALLEST for name in scaled)

    return [node.name for node in model.graph.node if unsafe(node)]


def to_half(model: onnx.ModelProto, keep: list[str]) -> onnx.ModelProto:
    """A copy that computes in FP16, but for the nodes in `keep` and the last step to each map. Its interface stays."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    declared = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in declared}
    types |= {name: tensor.data_type for name, tensor in constants.items()}
    outputs = {value.name for value in graph.output}
    in_fp32 = set(keep) | {node.name for node in graph.node if outputs.intersection(node.output) - {"next"}}
    # A node such as ConstantOfShape takes its type from a tensor of its own, so its result is cast instead.
    in_fp32 |= {node.name for node in graph.node if any(a.t.data_type == FLOAT for a in node.attribute)}
    del graph.node[:], graph.initializer[:]
    floats = {name for name, kind in types.items() if kind == FLOAT}
    copies: dict[tuple[str, int], str] = {}

    def converted(name: str, kind: int) -> str:
        if name not in floats:
            kind = types.get(name, kind)
        if (name, kind) not in copies:
            copies[name, kind] = copy = (
                name if types.get(name, kind) == kind else f"{name}.{'fp16' if kind == HALF else 'fp32'}"
            )
            if name in constants:
                array = numpy_helper.to_array(constants[name])
                graph.initializer.append(
                    numpy_helper.from_array(array.astype(np.float16) if copy != name else array, copy)
                )
            elif copy != name:
                graph.node.append(helper.make_node("Cast", [name], [copy], name=copy, to=kind))
        return copies[name, kind]

    for original in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        kind = FLOAT if node.name in in_fp32 else HALF
        # Resize's scales are FP32 whatever it resizes.
        node.input[:] = [
            converted(name, FLOAT if node.op_type == "Resize" and i else kind) for i, name in enumerate(node.input)
        ]
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == FLOAT:
                attribute.i = kind
        types.update({name: kind for name in node.output if name in floats})
        graph.node.append(node)
        if kind == HALF and "next" in node.output:
            graph.node[-1].output[0] = "next.fp16"
            graph.node.append(helper.make_node("Cast", ["next.fp16"], ["next"], name="next.fp32", to=FLOAT))
    for value in graph.value_info:
        value.type.tensor_type.elem_type = types[value.name]
    unused = [value for value in graph.value_info if value.name in constants]
    for value in unused:
        graph.value_info.remove(value)
    return result


def simulate(model: onnx.ModelProto) -> bytes:
    """A graph that gives a CPU the results of FP16: it computes in FP32 and rounds every FP16 tensor.

    Run it as written, since an optimiser would drop the rounding.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    halves = {value.name for value in model.graph.value_info if value.type.tensor_type.elem_type == HALF}
    halves |= {
        node.output[0] for node in model.graph.node if any(a.name == "to" and a.i == HALF for a in node.attribute)
    }
    widen(result)
    nodes = list(result.graph.node)
    del result.graph.node[:]
    for node in nodes:
        rounded = [name for name in node.output if name in halves]
        node.output[:] = [f"{name}.exact" if name in halves else name for name in node.output]
        result.graph.node.append(node)
        for name in rounded:
            result.graph.node.append(helper.make_node("Cast", [f"{name}.exact"], [f"{name}.rounded"], to=HALF))
            result.graph.node.append(helper.make_node("Cast", [f"{name}.rounded"], [name], to=FLOAT))
    return result.SerializeToString()
