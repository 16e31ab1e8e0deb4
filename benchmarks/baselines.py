"""What a user can get without this toolkit. One that cannot be had is listed all the same, with its cause."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from export.plan import build_plan, find_builder
from mamnet.base import Network
from mamnet.network import MMN
from runtime import BackendError
from runtime.backends.openvino import library as openvino
from runtime.errors import require
from runtime.spec import Spec, read_spec

from .contenders import Contender, cause_of

PAPERS_BACKBONE = "resnet101"

# Gives the stock ONNX file of a precision.
StockFile = Callable[[str], Path]


def stock_network(network: Network) -> MMN:
    """Users can get only the paper's network elsewhere. Beside any other, it is timed with seeded weights."""
    return network if isinstance(network, MMN) else seeded_paper_network()


def seeded_paper_network() -> MMN:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        seeded = MMN(PAPERS_BACKBONE).eval().requires_grad_(False)
    for name, weight in seeded.named_parameters():
        if name.endswith("bn3.weight"):  # This keeps activations at a trained scale, and so within FP16's range.
            weight.fill_(0.25)
    return seeded


def baselines(
    network: Network, spec: Spec, precisions: set[str], device: str, compiled: bool, ckpt: Path
) -> list[Contender]:
    """For engines of these `precisions`, at the batch size `spec.max_batch`. Their files are written beside `ckpt`."""
    on_gpu = {"fp32" if precision == "fp32" else "fp16" for precision in precisions}
    wanted = {"fp32"} | (precisions & {"int8"}) if device == "cpu" else on_gpu

    @cache
    def files() -> dict[str, Path]:
        for module in ("onnx", "onnxscript", "onnxruntime"):
            require(module)
        from .stock import export_stock

        return export_stock(network, spec, wanted, ckpt.parent)

    field = [Contender("PyTorch FP32", "eager", ckpt, device)]
    if device != "cpu":
        field.append(replace(field[0], name="PyTorch FP16, channels last", kind="eager-half", precision="fp16"))
        if compiled:
            field.append(replace(field[1], name="torch.compile FP16, max-autotune", kind="compiled"))
    for precision in sorted(wanted):
        field += _stock(precision, device, lambda precision: files()[precision])
    return field


def _stock(precision: str, device: str, onnx_file: StockFile) -> list[Contender]:
    def contender(runtime: str, kind: str, make_file: Callable[[], Path]) -> Contender:
        listed = Contender(f"Stock {precision.upper()}, {runtime}", kind, Path(), device, precision)
        try:
            return replace(listed, path=make_file())
        except Exception as error:  # Exporters and builders raise nearly anything.
            return replace(listed, failure=cause_of(error))

    graph = partial(onnx_file, precision)
    if device == "cpu":
        held_to_fp32 = contender("OpenVINO", "openvino", partial(_for_openvino, graph))
        field = [contender("ONNX Runtime", "onnxruntime", graph), held_to_fp32]
        if openvino.has_bfloat16():  # By default it then computes in that whatever is not INT8.
            label, computed_in = ("16-bit", "fp16") if precision == "fp32" else ("INT8", "int8")
            name = f"Stock {label}, OpenVINO's defaults"
            field.append(replace(held_to_fp32, name=name, kind="openvino-defaults", precision=computed_in))
        return field
    plan = contender("TensorRT", "engine", partial(_plan, graph, device))
    return [
        plan,
        replace(plan, name=f"{plan.name} in Polygraphy", kind="polygraphy"),
        contender("ONNX Runtime", "engine", partial(_for_cuda_provider, graph)),
    ]


# Each of these looks for its runtime first, as the export takes a while.


def _for_openvino(graph: Callable[[], Path]) -> Path:
    if not openvino.installed():
        raise BackendError("OpenVINO is not installed. To compare with it, install the cpu extra.")
    return graph()


def _for_cuda_provider(graph: Callable[[], Path]) -> Path:
    if "CUDAExecutionProvider" not in require("onnxruntime").get_available_providers():
        raise BackendError("This ONNX Runtime has no CUDA support. Uninstall onnxruntime and install the gpu extra.")
    return graph()


def _plan(graph: Callable[[], Path], device: str) -> Path:
    builder, source = find_builder(device=device), graph()
    path = source.with_suffix(".plan")
    path.write_bytes(build_plan(builder, source.read_bytes(), read_spec(source)).content)
    return path
