"""Convolution, bias, residual and ReLU as one cuDNN call."""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional as F

aten = torch.ops.aten
_RELUS, _ADDS = (aten.relu.default, aten.relu_.default), (aten.add.Tensor, aten.add_.Tensor)


def conv_relu(
    skip: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
) -> Tensor:
    if not x.is_cuda:
        y = F.conv2d(x, weight, bias, tuple(stride), tuple(padding))
        return (y if skip is None else y.add_(skip)).relu_()
    x = x.contiguous(memory_format=torch.channels_last)
    if skip is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
    return torch.cudnn_convolution_add_relu(x, weight, skip, 1.0, bias, stride, padding, (1, 1), 1)


def _is_lone(node: object, targets: tuple[object, ...]) -> bool:
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1


def fuse_convolutions(module: fx.GraphModule) -> fx.GraphModule:
    """In place."""
    graph = module.graph
    for relu in [node for node in graph.nodes if node.target in _RELUS]:
        add = relu.args[0] if _is_lone(relu.args[0], _ADDS) else None
        conv, skip = add.args if add else (relu.args[0], None)
        if _is_lone(conv, (aten.conv2d.default,)):
            with graph.inserting_after(relu):
                relu.replace_all_uses_with(graph.call_function(conv_relu, (skip, *conv.args)))
            for node in filter(None, (relu, add, conv)):
                graph.erase_node(node)
    module.recompile()
    return module
