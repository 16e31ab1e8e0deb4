"""Tracing a PyTorch module into an exported program or an ONNX graph."""

from __future__ import annotations

import ast
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from runtime.spec import TensorSpec

from .report import OPSET

if TYPE_CHECKING:
    import onnx_ir as ir


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter's warnings, which are about its own internals and mean nothing to our users."""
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
    """Trace with `torch.export`. With `free_batch`, the batch axis is dynamic if the largest batch is above one."""
    free = free_batch and all(tensor.shape[0] > 1 for tensor in inputs.values())
    examples = tuple(torch.zeros(t.at(2) if free else t.shape, dtype=getattr(torch, t.dtype)) for t in inputs.values())
    axes: Any = [{0: torch.export.Dim.DYNAMIC}] * len(inputs) if free else None
    with quiet():
        program = torch.export.export(module, examples, dynamic_shapes=axes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It would put the exporting machine's paths into the file.
    return program


def to_onnx(
    module: nn.Module, inputs: Mapping[str, TensorSpec], outputs: Sequence[str], free_batch: bool = True
) -> ir.Model:
    """Trace into an FP32 graph, with its convolutions and linear layers named after their modules.

    An example is `encoder.resnet.layer1.0.conv1`. Calibration and the FP32 fallback find layers by these names.
    """
    import onnx_ir as ir  # The torch back end imports this module too, and must work without ONNX.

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
        name = _layer_name(node)
        if name and name not in taken:
            taken.add(name)
            node.name = name
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for part in (graph, *graph, *values):
        part.metadata_props.clear()
    symbol = (graph.inputs[0].shape or [0])[0]
    if free_batch and not isinstance(symbol, int):  # The exporter's name for the dynamic axis is replaced by "batch".
        for value in (value for value in values if value.shape is not None):
            axes = (axis if isinstance(axis, int) else axis.value for axis in value.shape or ())
            value.shape = ir.Shape([a.replace(str(symbol), "batch") if isinstance(a, str) else a for a in axes])
    return model


def _layer_name(node: ir.Node) -> str | None:
    """The path of the module that a convolution or linear layer came from, or None for any other node."""
    if node.op_type == "Conv" and node.inputs[1]:
        return str(node.inputs[1].name).removeprefix("net.").removesuffix(".weight").replace(".stage.", ".")
    if node.op_type != "MatMul":
        return None
    # A linear layer's weight is transposed and renamed, but the exporter records the modules that a node came from.
    classes, scopes = (
        ast.literal_eval(node.metadata_props.get(f"pkg.torch.onnx.{key}", "[]"))
        for key in ("class_hierarchy", "name_scopes")
    )
    return scopes[-2] if "torch.nn.modules.linear.Linear" in classes else None
