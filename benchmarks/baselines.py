"""What a user can get without this toolkit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from export.plan import build_plan, find_builder
from mamnet.network import MMN
from runtime import BackendError, Engine
from runtime.spec import Spec, read_spec

from .contenders import Contender

_CPU_RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}


def baselines(
    network: MMN, spec: Spec, precisions: set[str], device: str, compiled: bool, ckpt: Path, say: Callable[[str], None]
) -> list[Contender]:
    """For engines of these `precisions`, at the batch size `spec.max_batch`. Their files are written beside `ckpt`."""
    field = [Contender("PyTorch FP32", "eager", ckpt, device)]
    if device != "cpu":
        field.append(replace(field[0], name="PyTorch FP16, channels last", kind="eager-half", precision="fp16"))
        if compiled:
            field.append(replace(field[1], name="torch.compile FP16, max-autotune", kind="compiled"))
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        say("There is no row for the stock export, which needs the cpu or gpu extra.")
        return field
    from .stock import export_stock

    if device == "cpu":
        files = export_stock(network, spec, {"fp32"} | (precisions & {"int8"}), ckpt.parent)
        return field + [
            Contender(f"Stock {precision.upper()}, {name}", module, files[precision], device, precision)
            for precision in sorted(files)
            for module, name in _CPU_RUNTIMES.items()
            if find_spec(module)
        ]
    precision = "fp32" if precisions == {"fp32"} else "fp16"
    path, name = export_stock(network, spec, {precision}, ckpt.parent)[precision], "ONNX Runtime"
    try:
        with suppress(BackendError):
            plan = build_plan(find_builder(), path.read_bytes(), read_spec(path))
            path, name = path.with_suffix(".plan"), "TensorRT"
            path.write_bytes(plan.content)
        Engine(path, device).close()
    except BackendError as error:
        say(f"There is no row for the stock export. {error}")
        return field
    return [*field, Contender(f"Stock {precision.upper()}, {name}", "engine", path, device, precision)]
