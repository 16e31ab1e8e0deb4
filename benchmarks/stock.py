"""The stock export: the reference network with no rewrite, as a user would get it from the standard tools."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibration.observe import peaks
from export import probes
from export.half import to_half, unsafe_nodes
from export.tracing import engine_file, quiet, to_onnx
from mamnet.base import Network
from runtime.spec import Spec

from .reference import ReferenceModule


def export_stock(network: Network, spec: Spec, precisions: set[str], folder: Path) -> dict[str, Path]:
    """A file for each precision, at the fixed batch size `spec.max_batch`, which suits every runtime best."""
    fp32 = to_onnx(ReferenceModule(network), spec.inputs, list(spec.outputs), free_batch=False)
    clips = np.stack([probes.scene(spec.size, seed) for seed in range(spec.max_batch)])
    paths = {}
    for precision in precisions:
        model = fp32
        if precision == "fp16":
            model = to_half(fp32, unsafe_nodes(fp32, peaks(fp32, spec, [clips])))
        elif precision == "int8":
            model = _quantise(fp32, clips)
        paths[precision] = folder / f"stock-{precision}-{spec.max_batch}.onnx"
        paths[precision].write_bytes(engine_file(model, replace(spec, precision=precision)))
    return paths


def _quantise(model: ir.Model, clips: np.ndarray) -> ir.Model:
    """By ONNX Runtime's recipe for x86. It is made to be timed, so the probe clip is calibration enough."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"clips": clips}])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder, quiet():
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        ir.save(model, source)
        quantization.quantize_static(
            source, target, Reader(), per_channel=True, reduce_range=True,
            activation_type=quantization.QuantType.QUInt8, op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
        )  # fmt: skip
        return ir.load(target)
