"""The hardware and versions that a figure was measured on."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from runtime.backends import gpu_index
from runtime.backends.cpu import usable_cores
from runtime.cuda.driver import Device, call

_PACKAGES = (
    "mam-vsod torch triton onnxruntime onnxruntime-gpu openvino tensorrt tensorrt-cu12 tensorrt-cu13 tensorrt-rtx "
    "polygraphy cuda-bindings cuda-core numpy av pillow opencv-python-headless"
)
# Those that set the speed of a precision, as Linux names them on x86 and on Arm.
_INSTRUCTION_SETS = "avx2 avx_vnni avx512f avx512_vnni avx512_bf16 amx_int8 amx_bf16 asimddp i8mm bf16"


def describe_machine(device: str = "cpu") -> dict[str, Any]:
    cpu, versions = platform.processor() or platform.machine(), {"python": platform.python_version()}
    words: list[str] = []
    with suppress(OSError):
        cpuinfo = Path("/proc/cpuinfo").read_text()
        cpu, words = next(iter(re.findall(r"model name\s*: (.+)", cpuinfo)), cpu), cpuinfo.split()
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware: dict[str, Any] = {
        "cpu": cpu,
        "instruction_sets": [name for name in _INSTRUCTION_SETS.split() if name in words],
        "cores": usable_cores(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if device != "cpu":
        hardware |= {"gpu": Device(gpu_index(device)).describe(), "cuda_driver": call("cuDriverGetVersion")}
    return {"hardware": hardware, "versions": versions}


def peak_tmacs(device: str) -> float:
    """The GPU's FP16 rate on a large matrix product, in 10^12 multiply-accumulates a second."""
    import torch

    from .contenders import seconds

    matrix = torch.randn(8192, 8192, dtype=torch.half, device=device)

    def products() -> None:
        for _ in range(10):
            matrix @ matrix
        torch.cuda.synchronize(device)

    return 10 * 8192**3 / min(seconds(products) for _ in range(4)) / 1e12
