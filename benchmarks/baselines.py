"""The baselines that `mam-bench` compares our engines with.

A baseline is a network with none of our rewrites. It runs in PyTorch, or from a "stock" file, which is what the
standard export and quantisation tools make of that network.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from export.plan import build_plan, find_builder
from export.tracing import quiet, to_onnx
from mamnet.base import Network
from mamnet.network import MMN
from runtime import BackendError
from runtime.backends.onnxruntime.sessions import has_cuda, new_session, session_options
from runtime.backends.openvino import library as openvino
from runtime.errors import require
from runtime.spec import Spec

from .contenders import Contender, Kind, cause_of
from .reference import ReferenceModule

if TYPE_CHECKING:
    import onnx_ir as ir

PAPERS_BACKBONE = "resnet101"


def stock_network(network: Network) -> MMN:
    """Return `network` if it is the paper's network, and otherwise the paper's network with random weights.

    The paper's network is always a baseline, because it is the only one that users can get without this toolkit.
    """
    return network if isinstance(network, MMN) else seeded_paper_network()


def seeded_paper_network() -> MMN:
    """Return the paper's ResNet-101 network with reproducible random weights, which run as fast as trained ones."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        seeded = MMN(PAPERS_BACKBONE).eval().requires_grad_(False)
    for name, weight in seeded.named_parameters():
        # Scaling down each residual branch keeps the activations about as small as in a trained network, and so within
        # FP16's range.
        if name.endswith("bn3.weight"):
            weight.fill_(0.25)
    return seeded


def baselines(stock: StockExport, precisions: set[str], device: str, compiled: bool) -> list[Contender]:
    """Return one network's baselines for engines of these `precisions`.

    A baseline whose file cannot be made is returned too, with the cause as its `failure`.
    """
    eager = Contender("PyTorch FP32", "eager", stock.checkpoint, device)
    contenders = [eager]
    if device == "cpu":
        contenders += _cpu_baselines(stock, "fp32")
        if "int8" in precisions:
            contenders += _cpu_baselines(stock, "int8")
    else:
        half = replace(eager, name="PyTorch FP16, channels last", kind="eager-half", precision="fp16")
        contenders.append(half)
        if compiled:
            contenders.append(replace(half, name="torch.compile FP16, max-autotune", kind="compiled"))
        # FP16 can be faster than INT8, so an INT8 engine is compared with both.
        for precision in sorted(precisions | {"fp16"} if "int8" in precisions else precisions):
            contenders += _gpu_baselines(stock, precision, device)
    network = stock.network.name
    suffix = "" if network == MMN.name else f" ({network})"
    return [replace(contender, name=contender.name + suffix, network=network) for contender in contenders]


def _cpu_baselines(stock: StockExport, precision: str) -> list[Contender]:
    def file_for_openvino() -> Path:
        if not openvino.installed():
            raise BackendError("OpenVINO is not installed. To compare with it, install the cpu extra.")
        return stock.onnx_file(precision, "cpu")

    label = f"Stock {precision.upper()}"
    onnx_file = partial(stock.onnx_file, precision, "cpu")
    on_onnxruntime = _make_contender(f"{label}, ONNX Runtime", "onnxruntime", onnx_file, "cpu", precision)
    on_openvino = _make_contender(f"{label}, OpenVINO", "openvino", file_for_openvino, "cpu", precision)
    if not openvino.has_bfloat16():
        return [on_onnxruntime, on_openvino]
    # On a CPU with bfloat16, OpenVINO uses it for all floating-point layers by default, so that is a baseline too.
    if precision == "fp32":
        label, precision = "Stock 16-bit", "fp16"
    name = f"{label}, OpenVINO's defaults"
    return [on_onnxruntime, on_openvino, replace(on_openvino, name=name, kind="openvino-defaults", precision=precision)]


def _gpu_baselines(stock: StockExport, precision: str, device: str) -> list[Contender]:
    def file_for_onnxruntime() -> Path:
        if not has_cuda():
            raise BackendError(
                "This ONNX Runtime has no CUDA support. Uninstall onnxruntime and install the gpu extra."
            )
        return stock.onnx_file(precision, "gpu")

    label = f"Stock {precision.upper()}"
    name = f"{label} with TF32, TensorRT" if precision == "fp32" else f"{label}, TensorRT"
    plan = _make_contender(name, "engine", partial(stock.plan, precision, device), device, precision)
    plan = replace(plan, allows_tf32=True)
    contenders = [plan, replace(plan, name=f"{name} in Polygraphy", kind="polygraphy")]
    if precision != "int8":  # ONNX Runtime's CUDA provider has no INT8 convolution for a Q/DQ graph.
        contenders.append(_make_contender(f"{label}, ONNX Runtime", "engine", file_for_onnxruntime, device, precision))
    return contenders


def _make_contender(name: str, kind: Kind, make_file: Callable[[], Path], device: str, precision: str) -> Contender:
    """Make a baseline's file, and return its contender. A failure is stored in the contender instead of raised."""
    try:
        return Contender(name, kind, make_file(), device, precision)
    except Exception as error:  # Exporters and TensorRT's builder can raise nearly any exception.
        return Contender(name, kind, Path(), device, precision, failure=cause_of(error))


class StockExport:
    """The stock files of one network. Each is written beside the network's `checkpoint` when it is first needed.

    Their batch size is fixed at `len(clips)`, because every library is fastest with fixed shapes. Those clips also
    calibrate INT8, which is good enough for files whose purpose is to be timed.
    """

    def __init__(self, network: Network, checkpoint: Path, clips: np.ndarray) -> None:
        self.network = network
        self.checkpoint = checkpoint
        self._clips = clips

    def onnx_file(self, precision: str, target: str) -> Path:
        """Return the path of an ONNX file. `target` is "cpu" or "gpu", because the two need different graphs."""
        from export.onnx_files import engine_file

        path = self.checkpoint.with_suffix(f".{precision}-{target}-{len(self._clips)}.onnx")
        if not path.exists():
            model = self._folded_graph if target == "gpu" else self._traced_graph
            if precision == "int8":
                model = _quantise(model, self._clips, target)
            if precision != "fp32" and target == "gpu":
                model = self._to_fp16(model)
            path.write_bytes(engine_file(model, self._spec(precision)))
        return path

    def plan(self, precision: str, device: str | None) -> Path:
        """Build a TensorRT plan with the builder's default flags, as trtexec does, and return its path."""
        builder = find_builder(device=device)  # Fail before the slow export if there is no builder.
        source = self.onnx_file(precision, "gpu")
        path = source.with_suffix(".plan")
        path.write_bytes(build_plan(builder, source.read_bytes(), self._spec(precision), stock=True).content)
        return path

    def _spec(self, precision: str) -> Spec:
        # The metadata does not name lite, so `Engine` runs the clips as they are, without looking for scene cuts.
        batch, _, size, _, _ = self._clips.shape
        return Spec(size, max_batch=batch, precision=precision)

    @cached_property
    def _traced_graph(self) -> ir.Model:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module)
        spec = self._spec("fp32")
        return to_onnx(ReferenceModule(self.network), spec.inputs, list(spec.outputs), free_batch=False)

    @cached_property
    def _folded_graph(self) -> ir.Model:
        """The graph after ONNX Runtime's constant folding, without which TensorRT cannot parse lite.

        DINOv2 resizes its position embeddings with antialiasing, which TensorRT does not support.
        """
        import onnx_ir as ir
        import onnxruntime

        graph = ir.to_proto(self._traced_graph).SerializeToString()
        options = session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
            # MatMulAddFusion is disabled because it turns linear layers into Gemm nodes, which `_quantise` skips.
            new_session(graph, options, "CPUExecutionProvider", disabled_optimizers=["MatMulAddFusion"])
            return _load_with_types(Path(options.optimized_model_filepath))

    def _to_fp16(self, model: ir.Model) -> ir.Model:
        """Convert the floating-point layers to FP16, except the layers whose values FP16 cannot represent."""
        from calibration.ranges import peaks
        from export.fp16 import to_half, unsafe_nodes

        largest_values = peaks(self._folded_graph, self._spec("fp32"), [self._clips])
        return to_half(model, unsafe_nodes(self._folded_graph, largest_values))


def _quantise(model: ir.Model, clips: np.ndarray, target: str) -> ir.Model:
    """Add Q/DQ pairs to the convolutions and linear layers with ONNX Runtime's quantisation tool."""
    import onnx_ir as ir
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"clips": clips}])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    layers = ["Conv", "MatMul"]
    settings: dict[str, Any]
    if target == "cpu":  # These are ONNX Runtime's recommended settings for x86.
        settings = {
            "op_types_to_quantize": [*layers, "Relu", "Add", "MaxPool"],
            "activation_type": quantization.QuantType.QUInt8,
            "reduce_range": True,
        }
    else:  # TensorRT needs symmetric INT8 and floating-point biases, and is fastest with only the inputs quantised.
        settings = {
            "op_types_to_quantize": layers,
            "extra_options": {
                "ActivationSymmetric": True,
                "WeightSymmetric": True,
                "QuantizeBias": False,
                "MinimumRealRange": 1e-3,  # The scale of a channel of tiny weights must not round to zero in FP16.
                "OpTypesToExcludeOutputQuantization": layers,
            },
        }
    # A MatMul without a constant input belongs to an attention, and stays in floating point.
    matmuls = [node for node in model.graph if node.op_type == "MatMul"]
    attention = [node.name for node in matmuls if not any(value and value.is_initializer() for value in node.inputs)]
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, result = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        ir.save(model, source)
        quantization.quantize_static(source, result, Reader(), per_channel=True, nodes_to_exclude=attention, **settings)
        return _load_with_types(result)


def _load_with_types(path: Path) -> ir.Model:
    """Load a graph that ONNX Runtime wrote, and infer the tensor types that it omits, which `to_half` needs."""
    import onnx
    import onnx_ir as ir

    return ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
