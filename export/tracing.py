"""From a PyTorch module to a PyTorch program or an ONNX graph."""

from __future__ import annotations

import ast
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from runtime.digest import with_digest
from runtime.spec import Spec, TensorSpec

if TYPE_CHECKING:
    import onnx

OPSET = 20  # The newest that TensorRT 10.3 reads.


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of its own internals, which users can do nothing about."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier)


def to_program(
    module: nn.Module, inputs: Mapping[str, TensorSpec], free_batch: bool = True
) -> torch.export.ExportedProgram:
    """With `free_batch`, the batch axis is free if the inputs allow more than one."""
    free = free_batch and all(tensor.shape[0] > 1 for tensor in inputs.values())
    examples = tuple(torch.zeros(t.at(2) if free else t.shape, dtype=getattr(torch, t.dtype)) for t in inputs.values())
    axes: Any = [{0: torch.export.Dim.DYNAMIC}] * len(inputs) if free else None
    with quiet():
        program = torch.export.export(module, examples, dynamic_shapes=axes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def to_onnx(
    module: nn.Module, inputs: Mapping[str, TensorSpec], outputs: Sequence[str], free_batch: bool = True
) -> onnx.ModelProto:
    """In FP32. Each layer is named after its module, such as `encoder.resnet.layer1.0.conv1`.

    A layer is a convolution or the product of a linear layer. The names of all other nodes start with `node_`.
    """
    with quiet():
        exported = torch.onnx.export(
            to_program(module, inputs, free_batch),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert exported is not None
    model = exported.model_proto
    graph, taken = model.graph, set()
    for node in graph.node:
        if (name := _layer_name(node)) and name not in taken:
            taken.add(name)
            node.name = name
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]
    if symbol := graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        for value in (*graph.input, *graph.output, *graph.value_info):
            for axis in value.type.tensor_type.shape.dim:
                if axis.dim_param:
                    axis.dim_param = axis.dim_param.replace(symbol, "batch")
    return model


def _layer_name(node: onnx.NodeProto) -> str | None:
    if node.op_type == "Conv":
        return node.input[1].removeprefix("net.").removesuffix(".weight").replace(".stage.", ".")
    if node.op_type != "MatMul":
        return None
    # A linear layer's weight is transposed and renamed, but the exporter notes the modules that a node came from.
    notes = {entry.key: entry.value for entry in node.metadata_props}
    classes, scopes = (
        ast.literal_eval(notes.get(f"pkg.torch.onnx.{k}", "[]")) for k in ("class_hierarchy", "name_scopes")
    )
    return scopes[-2] if "torch.nn.modules.linear.Linear" in classes else None


def describe(model: onnx.ModelProto, spec: Spec) -> bytes:
    """The file's content, with the description and digest that make it an engine."""
    del model.metadata_props[:]
    model.metadata_props.add(key="mam_vsod", value=spec.dumps())
    return with_digest(model.SerializeToString())
