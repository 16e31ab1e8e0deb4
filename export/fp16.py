"""Converting an ONNX graph to FP16, choosing the nodes that stay in FP32, and simulating the result on a CPU.

A strongly typed TensorRT network takes each layer's precision from the tensor types in the graph.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import onnx_ir as ir

from calibration.graphs import add_constant, add_node, drop_unused_constants, redirect, to_bytes, values_of
from calibration.layers import is_layer
from mamnet.base import LayerRoles
from runtime import Engine
from runtime.backends.onnxruntime import cpu_runner
from runtime.backends.onnxruntime.fp32 import to_fp32
from runtime.spec import Spec

from .parity import FP16_LARGEST

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

# If a tensor's largest magnitude is below this, most of its values are subnormal in FP16 and lose digits.
SMALLEST_PEAK = 2**-10


def unsafe_nodes(model: ir.Model, peaks: Mapping[str, float]) -> list[str]:
    """The nodes that read or write a tensor outside FP16's range. `peaks` has each tensor's largest magnitude."""

    def is_unsafe(node: ir.Node) -> bool:
        for index, value in enumerate((*node.inputs, *node.outputs)):
            peak = peaks.get(str(value.name), 0) if value else 0
            # A tiny bias may lose its digits, since it adds next to nothing.
            is_bias = value is not None and value.is_initializer() and index >= 2
            if peak > FP16_LARGEST or (0 < peak < SMALLEST_PEAK and not is_bias):
                return True
        return False

    return [str(node.name) for node in model.graph if is_unsafe(node)]


@dataclass(frozen=True)
class Fallback:
    """The names of the `nodes` that stay in FP32, and for the user the `parts` of the network that they cover."""

    parts: tuple[str, ...] = ()
    nodes: frozenset[str] = frozenset()


def fp32_fallbacks(model: ir.Model, layer_roles: LayerRoles, unsafe: Collection[str]) -> list[Fallback]:
    """What to keep in FP32 on each attempt: first only the `unsafe` nodes, then more, and at last every node."""
    names = [str(node.name) for node in model.graph]
    read_start, decoder_start = (names.index(layer) for layer in layer_roles.attention)
    memory_read = names[read_start:decoder_start]
    parts = {
        # TensorRT's fused attention kernels accumulate in FP16, which the simulation does not model.
        "the transformer's attention": set(_attention_nodes(model)) - set(memory_read),
        "the memory read": set(memory_read),
        # Some TensorRT releases square a normalisation's input in FP16, where it overflows.
        "the normalisations": {str(node.name) for node in model.graph if node.op_type == "LayerNormalization"},
        "the decoder": set(names[decoder_start:]),
        "the rest of the network": set(names),
    }
    fallbacks = [Fallback((), frozenset(unsafe))]
    for part, nodes in parts.items():
        previous = fallbacks[-1]
        if not nodes <= previous.nodes:
            fallbacks.append(Fallback((*previous.parts, part), previous.nodes | nodes))
    return fallbacks


def _attention_nodes(model: ir.Model) -> list[str]:
    """Each run of nodes that lies between two layers with weights and has a softmax, with its two matrix products."""
    runs = [list(nodes) for has_weights, nodes in groupby(model.graph, is_layer) if not has_weights]
    return [str(node.name) for run in runs if any(node.op_type == "Softmax" for node in run) for node in run]


def to_half(model: ir.Model, keep: Collection[str]) -> ir.Model:
    """A copy that computes in FP16, except for the nodes named in `keep`. Its inputs and outputs keep their types."""
    result, keep = model.clone(), set(keep)
    graph = result.graph
    converted: dict[ir.Value, ir.Value] = {}

    def as_type(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if value not in converted:
            name = f"{value.name}.{'fp16' if dtype == HALF else 'fp32'}"
            if value.is_initializer():
                converted[value] = add_constant(graph, name, values_of(value).astype(np.float16))
            else:
                converted[value] = add_node(graph, "Cast", [value], name, dtype, to=int(dtype))
        return converted[value]

    for node in list(graph):
        dtype = FLOAT if node.name in keep or _must_stay_fp32(node) else HALF
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in (FLOAT, HALF):
                is_scale = node.op_type == "Resize" and index > 0  # ONNX takes these only in FP32.
                node.replace_input_with(index, as_type(value, FLOAT if is_scale else dtype))
        if node.attributes.get_int("to") == FLOAT:
            node.attributes.add(ir.AttrInt64("to", dtype))
        for value in node.outputs:
            if value.dtype == FLOAT:
                value.type = ir.TensorType(dtype)
    for index, output in enumerate(graph.outputs):
        if output.dtype == HALF:  # Only a stream engine's state gets here. It is cast back under its own name.
            name = str(output.name)
            output.name = f"{name}.fp16"
            graph.outputs[index] = add_node(graph, "Cast", [output], name, FLOAT, to=int(FLOAT))
    drop_unused_constants(graph)
    return result


def _must_stay_fp32(node: ir.Node) -> bool:
    gives_a_map = any(value.is_graph_output() and value.name != "next" for value in node.outputs)
    # A node such as ConstantOfShape takes its type from a tensor among its attributes, so its result is cast instead.
    tensors = (a.as_tensor() for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
    return gives_a_map or any(tensor.dtype == FLOAT for tensor in tensors)


def simulated(model: ir.Model, spec: Spec) -> Engine:
    """Run a graph on the CPU as a GPU would: each operation computes in FP32, and each FP16 tensor is then rounded."""
    result = model.clone()
    halves = [value for node in result.graph for value in node.outputs if value.dtype == HALF]
    to_fp32(result)
    for value in halves:
        uses = value.uses()
        rounded = add_node(result.graph, "Cast", [value], f"{value.name}.half", HALF, to=int(HALF))
        redirect(uses, add_node(result.graph, "Cast", [rounded], f"{value.name}.float", FLOAT, to=int(FLOAT)))
    # The graph must run as written, since an optimiser would remove the pairs of casts.
    return Engine(cpu_runner(spec, to_bytes(result), as_written=True))
