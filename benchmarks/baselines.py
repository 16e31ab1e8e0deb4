"""The baselines: a reference network with none of our rewrites, in PyTorch and as the standard tools export it."""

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
    """The paper's network, which is all that users can get elsewhere. Unless it is `network`, it has seeded weights."""
    return network if isinstance(network, MMN) else seeded_paper_network()


def seeded_paper_network() -> MMN:
    """The paper's ResNet-101 network with reproducible random weights. It is as fast as a trained one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        seeded = MMN(PAPERS_BACKBONE).eval().requires_grad_(False)
    for name, weight in seeded.named_parameters():
        if name.endswith("bn3.weight"):  # This keeps activations at a trained scale, and so within FP16's range.
            weight.fill_(0.25)
    return seeded


def baselines(stock: StockExport, precisions: set[str], device: str, compiled: bool) -> list[Contender]:
    """One network's baselines for engines of these `precisions`. One that cannot be made is listed with the cause."""
    eager = Contender("PyTorch FP32", "eager", stock.checkpoint, device)
    contenders = [eager]
    if device == "cpu":
        contenders += _on_cpu(stock, "fp32")
        if "int8" in precisions:
            contenders += _on_cpu(stock, "int8")
    else:
        half = replace(eager, name="PyTorch FP16, channels last", kind="eager-half", precision="fp16")
        contenders.append(half)
        if compiled:
            contenders.append(replace(half, name="torch.compile FP16, max-autotune", kind="compiled"))
        # FP16 can be faster than INT8, so an INT8 engine is compared with both.
        for precision in sorted(precisions | {"fp16"} if "int8" in precisions else precisions):
            contenders += _on_gpu(stock, precision, device)
    network = stock.network.name
    suffix = "" if network == MMN.name else f" ({network})"
    return [replace(contender, name=contender.name + suffix, network=network) for contender in contenders]


def _on_cpu(stock: StockExport, precision: str) -> list[Contender]:
    def file_for_openvino() -> Path:
        if not openvino.installed():
            raise BackendError("OpenVINO is not installed. To compare with it, install the cpu extra.")
        return stock.onnx_file(precision, "cpu")

    label = f"Stock {precision.upper()}"
    onnx_file = partial(stock.onnx_file, precision, "cpu")
    on_onnxruntime = _contender(f"{label}, ONNX Runtime", "onnxruntime", onnx_file, "cpu", precision)
    on_openvino = _contender(f"{label}, OpenVINO", "openvino", file_for_openvino, "cpu", precision)
    if not openvino.has_bfloat16():
        return [on_onnxruntime, on_openvino]
    # On such a CPU, OpenVINO's default is to compute all floating-point layers in bfloat16.
    if precision == "fp32":
        label, precision = "Stock 16-bit", "fp16"
    name = f"{label}, OpenVINO's defaults"
    return [on_onnxruntime, on_openvino, replace(on_openvino, name=name, kind="openvino-defaults", precision=precision)]


def _on_gpu(stock: StockExport, precision: str, device: str) -> list[Contender]:
    def file_for_onnxruntime() -> Path:
        if not has_cuda():
            raise BackendError(
                "This ONNX Runtime has no CUDA support. Uninstall onnxruntime and install the gpu extra."
            )
        return stock.onnx_file(precision, "gpu")

    label = f"Stock {precision.upper()}"
    name = f"{label} with TF32, TensorRT" if precision == "fp32" else f"{label}, TensorRT"
    plan = _contender(name, "engine", partial(stock.plan, precision, device), device, precision)
    plan = replace(plan, allows_tf32=True)
    contenders = [plan, replace(plan, name=f"{name} in Polygraphy", kind="polygraphy")]
    if precision != "int8":  # ONNX Runtime's CUDA provider has no INT8 convolution for a Q/DQ graph.
        contenders.append(_contender(f"{label}, ONNX Runtime", "engine", file_for_onnxruntime, device, precision))
    return contenders


def _contender(name: str, kind: Kind, make_file: Callable[[], Path], device: str, precision: str) -> Contender:
    try:
        return Contender(name, kind, make_file(), device, precision)
    except Exception as error:  # Exporters and builders raise nearly anything.
        return Contender(name, kind, Path(), device, precision, failure=cause_of(error))


class StockExport:
    """The stock files of one network. Each is written beside the network's `checkpoint` when it is first needed.

    Their batch size is fixed at that of `clips`, because every runtime is fastest with fixed shapes. The files are only
    timed, so those clips are enough to calibrate INT8.
    """

    def __init__(self, network: Network, checkpoint: Path, clips: np.ndarray) -> None:
        self.network = network
        self.checkpoint = checkpoint
        self._clips = clips

    def onnx_file(self, precision: str, target: str) -> Path:
        """`target` is "cpu" or "gpu", which need different INT8 graphs."""
        from export.onnx_files import engine_file

        path = self.checkpoint.with_suffix(f".{precision}-{target}-{len(self._clips)}.onnx")
        if not path.exists():
            model = self._folded if target == "gpu" else self._traced
            if precision == "int8":
                model = _quantise(model, self._clips, target)
            if precision != "fp32" and target == "gpu":
                model = self._to_fp16(model)
            path.write_bytes(engine_file(model, self._spec(precision)))
        return path

    def plan(self, precision: str, device: str | None) -> Path:
        """A TensorRT plan that is built with the builder's default flags, as trtexec builds it."""
        builder = find_builder(device=device)  # Fail before the slow export if there is no builder.
        source = self.onnx_file(precision, "gpu")
        path = source.with_suffix(".plan")
        path.write_bytes(build_plan(builder, source.read_bytes(), self._spec(precision), stock=True).content)
        return path

    def _spec(self, precision: str) -> Spec:
        # It names no network, so that `Engine` runs the clips as they are and spends no time looking for scene cuts.
        batch, _, size, _, _ = self._clips.shape
        return Spec(size, max_batch=batch, precision=precision)

    @cached_property
    def _traced(self) -> ir.Model:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module)
        spec = self._spec("fp32")
        return to_onnx(ReferenceModule(self.network), spec.inputs, list(spec.outputs), free_batch=False)

    @cached_property
    def _folded(self) -> ir.Model:
        """The graph after ONNX Runtime's constant folding, without which TensorRT cannot parse lite.

        DINOv2 resizes its position embeddings with antialiasing, which TensorRT does not support.
        """
        import onnx_ir as ir
        import onnxruntime

        graph = ir.to_proto(self._traced).SerializeToString()
        options = session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
            # That fusion would turn linear layers into Gemm nodes, which are not among those that get quantised.
            new_session(graph, options, "CPUExecutionProvider", disabled_optimizers=["MatMulAddFusion"])
            return _load_with_types(Path(options.optimized_model_filepath))

    def _to_fp16(self, model: ir.Model) -> ir.Model:
        """Convert the floating-point layers, except those whose values FP16 cannot represent."""
        from calibration.ranges import peaks
        from export.fp16 import to_half, unsafe_nodes

        largest_values = peaks(self._folded, self._spec("fp32"), [self._clips])
        return to_half(model, unsafe_nodes(self._folded, largest_values))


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
    products = [node for node in model.graph if node.op_type == "MatMul"]
    attention = [node.name for node in products if not any(value and value.is_initializer() for value in node.inputs)]
    with tempfile.TemporaryDirectory() as folder, quiet():
        source, result = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        ir.save(model, source)
        quantization.quantize_static(source, result, Reader(), per_channel=True, nodes_to_exclude=attention, **settings)
        return _load_with_types(result)


def _load_with_types(path: Path) -> ir.Model:
    """Load a graph that ONNX Runtime wrote. It leaves out its tensors' types, which the conversion to FP16 needs."""
    import onnx
    import onnx_ir as ir

    return ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
