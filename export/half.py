"""FP16 as types in the ONNX graph, which is where a strongly typed TensorRT network takes its precision from."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from calibration.graphs import add_constant, add_node, drop_unused_constants, redirect, values_of
from runtime.backends.onnxruntime.fp32 import widen

from .parity import FP16_LARGEST

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

# A tensor that never passes this lies mostly among FP16's subnormals, where digits are lost.
SMALLEST = 2**-10


def unsafe_nodes(model: ir.Model, peaks: Mapping[str, float]) -> list[str]:
    """The nodes that touch a tensor which FP16 cannot hold."""

    def is_unsafe(node: ir.Node) -> bool:
        for index, value in enumerate((*node.inputs, *node.outputs)):
            peak = peaks.get(str(value.name), 0) if value else 0
            is_offset = value is not None and value.is_initializer() and index >= 2  # A tiny one adds nothing.
            if peak > FP16_LARGEST or (0 < peak < SMALLEST and not is_offset):
                return True
        return False

    return [str(node.name) for node in model.graph if is_unsafe(node)]


def to_half(model: ir.Model, keep: Collection[str]) -> ir.Model:
    """A copy that computes in FP16, but for the nodes in `keep` and the last step to each map. Its interface stays."""
    result, keep = model.clone(), set(keep)
    graph = result.graph
    copies: dict[ir.Value, ir.Value] = {}

    def in_type(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype != dtype and value not in copies:
            name = f"{value.name}.{'fp16' if dtype == HALF else 'fp32'}"
            if value.is_initializer():
                copies[value] = add_constant(graph, name, values_of(value).astype(np.float16))
            else:
                copies[value] = add_node(graph, "Cast", [value], name, dtype, to=int(dtype))
        return value if value.dtype == dtype else copies[value]

    for node in list(graph):
        dtype = FLOAT if node.name in keep or _must_stay_fp32(node) else HALF
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in (FLOAT, HALF):
                # Resize's scales are FP32 whatever it resizes.
                node.replace_input_with(index, in_type(value, FLOAT if node.op_type == "Resize" and index else dtype))
        if node.attributes.get_int("to") == FLOAT:
            node.attributes.add(ir.AttrInt64("to", dtype))
        for value in (value for value in node.outputs if value.dtype == FLOAT):
            value.type = ir.TensorType(dtype)
    for index, output in enumerate(graph.outputs):
        if output.dtype == HALF:  # A stream engine's state.
            name, output.name = str(output.name), f"{output.name}.fp16"
            graph.outputs[index] = add_node(graph, "Cast", [output], name, FLOAT, to=int(FLOAT))
    drop_unused_constants(graph)
    return result


def _must_stay_fp32(node: ir.Node) -> bool:
    gives_a_map = any(value.is_graph_output() and value.name != "next" for value in node.outputs)
    # A node such as ConstantOfShape takes its type from a tensor of its own, so its result is cast instead.
    tensors = (a.as_tensor() for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
    return gives_a_map or any(tensor.dtype == FLOAT for tensor in tensors)


def simulate(model: ir.Model) -> ir.Model:
    """A copy that gives a CPU the results of FP16: it computes in FP32 and rounds every FP16 tensor.

    Run it as written, since an optimiser would drop the rounding.
    """
    result = model.clone()
    halves = [value for node in result.graph for value in node.outputs if value.dtype == HALF]
    widen(result)
    for value in halves:
        uses = value.uses()
        rounded = add_node(result.graph, "Cast", [value], f"{value.name}.half", HALF, to=int(HALF))
        redirect(uses, add_node(result.graph, "Cast", [rounded], f"{value.name}.widened", FLOAT, to=int(FLOAT)))
    return result
