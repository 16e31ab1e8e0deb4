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

from .report import OPSET

if TYPE_CHECKING:
    import onnx_ir as ir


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
) -> ir.Model:
    """In FP32. Each layer is named after its module, such as `encoder.resnet.layer1.0.conv1`.

    A layer is a convolution or the product of a linear layer. See `calibration.layers`.
    """
    import onnx_ir as ir  # The torch back end needs this module, and no ONNX.

    with quiet():
        exported = torch.onnx.export(
            to_program(module, inputs, free_batch),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
        )
    assert exported is not None
    model = exported.model
    graph, taken = model.graph, set()
    for node in graph:
        if (name := _layer_name(node)) and name not in taken:
            taken.add(name)
            node.name = name
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for part in (graph, *graph, *values):
        part.metadata_props.clear()
    if free_batch and not isinstance(symbol := (graph.inputs[0].shape or [0])[0], int):
        for value in (value for value in values if value.shape is not None):
            axes = (axis if isinstance(axis, int) else axis.value for axis in value.shape or ())
            value.shape = ir.Shape([a.replace(str(symbol), "batch") if isinstance(a, str) else a for a in axes])
    return model


def _layer_name(node: ir.Node) -> str | None:
    if node.op_type == "Conv" and (weight := node.inputs[1]):
        return str(weight.name).removeprefix("net.").removesuffix(".weight").replace(".stage.", ".")
    if node.op_type != "MatMul":
        return None
    # A linear layer's weight is transposed and renamed, but the exporter notes the modules that a node came from.
    classes, scopes = (
        ast.literal_eval(node.metadata_props.get(f"pkg.torch.onnx.{key}", "[]"))
        for key in ("class_hierarchy", "name_scopes")
    )
    return scopes[-2] if "torch.nn.modules.linear.Linear" in classes else None


def engine_file(model: ir.Model, spec: Spec) -> bytes:
    """The file's content, with the description and digest that make it an engine."""
    from calibration.graphs import to_bytes

    model.metadata_props.clear()
    model.metadata_props["mam_vsod"] = spec.dumps()
    return with_digest(to_bytes(model))
