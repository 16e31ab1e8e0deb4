"""A graph pass that fuses a convolution, its bias, a residual addition and a ReLU into one cuDNN call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional as F

aten = torch.ops.aten
_RELUS = (aten.relu.default, aten.relu_.default)
_ADDS = (aten.add.Tensor, aten.add_.Tensor)
_CONV_DEFAULTS = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": [1, 1],
    "padding": [0, 0],
    "dilation": [1, 1],
    "groups": 1,
}


def conv_relu(
    skip: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Compute relu(conv(x) + skip), in one cuDNN call if `x` is on a GPU."""
    if not x.is_cuda:
        y = F.conv2d(x, weight, bias, tuple(stride), tuple(padding))
        return (y if skip is None else y.add_(skip)).relu_()
    x = x.contiguous(memory_format=torch.channels_last)
    if skip is None:
        return torch.cudnn_convolution_relu(x, weight, bias, stride, padding, (1, 1), 1)
    return torch.cudnn_convolution_add_relu(x, weight, skip, 1.0, bias, stride, padding, (1, 1), 1)


def fuse_convolutions(module: fx.GraphModule) -> fx.GraphModule:
    """Replace convolutions and their ReLUs by `conv_relu`, in place, wherever that computes exactly the same."""
    graph = module.graph
    for relu in [node for node in graph.nodes if node.target in _RELUS]:
        add = relu.args[0] if _has_one_user(relu.args[0], _ADDS) else None
        conv, skip = add.args[:2] if add else (relu.args[0], None)
        if not _has_one_user(conv, (aten.conv2d.default,)):
            continue
        arguments = _dense_arguments(conv)
        if arguments is None or (add and not _is_residual(add)) or _writes_between(conv, relu, add):
            continue
        with graph.inserting_after(relu):
            relu.replace_all_uses_with(graph.call_function(conv_relu, (skip, *arguments)), propagate_meta=True)
        for node in filter(None, (relu, add, conv)):
            graph.erase_node(node)
    module.recompile()
    return module


def _has_one_user(node: object, targets: tuple[object, ...]) -> bool:
    """Whether `node` calls one of `targets`, and only one other node reads its result."""
    return isinstance(node, fx.Node) and node.target in targets and len(node.users) == 1


def _dense_arguments(conv: fx.Node) -> tuple[Any, ...] | None:
    """Return the arguments for `conv_relu`, or None for a grouped or dilated convolution, which is faster unfused."""
    arguments: dict[str, Any] = _CONV_DEFAULTS | dict(zip(_CONV_DEFAULTS, conv.args, strict=False)) | dict(conv.kwargs)
    dense = arguments["groups"] == 1 and set(arguments["dilation"]) == {1}
    if not dense or conv.meta["val"].ndim != 4 or not len(arguments["stride"]) == len(arguments["padding"]) == 2:
        return None
    return tuple(arguments[name] for name in ("input", "weight", "bias", "stride", "padding"))


def _is_residual(add: fx.Node) -> bool:
    """Whether `add` sums two different tensors of one shape and type, unscaled. cuDNN can fuse no other addition."""
    conv, skip = add.args[:2]
    if add.kwargs or not isinstance(conv, fx.Node) or not isinstance(skip, fx.Node) or skip is conv:
        return False
    first, second = conv.meta["val"], skip.meta["val"]
    return (
        isinstance(second, Tensor)
        and first.dtype == second.dtype
        and statically_known_true(sym_eq(tuple(first.shape), tuple(second.shape)))
    )


def _writes_between(conv: fx.Node, relu: fx.Node, add: fx.Node | None) -> bool:
    """Whether an in-place operation lies between the convolution and the ReLU.

    The fused call runs at the ReLU's position, so such an operation could change the convolution's inputs first.
    """
    node = conv.next
    while node is not relu:
        if node is not add and isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            return True
        node = node.next
    return False
