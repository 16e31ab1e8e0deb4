"""Making and checking model.pt2."""

import copy
import io
from typing import Any

import torch
from torch import Tensor, fx

from runtime import AccuracyError, Engine
from runtime.spec import Spec

from . import parity
from .checks import ON_CPU, SIMULATED, Checks, torch_engine
from .report import Written
from .tracing import to_program


class _Rounded(fx.Interpreter):
    """Runs an FP16 program in FP32, which a CPU is far faster at, and rounds every tensor that would be FP16."""

    def run_node(self, node: fx.Node) -> Any:
        if node.target == torch.ops.aten._assert_tensor_metadata.default:
            return None
        value = super().run_node(node)
        if not isinstance(value, Tensor) or getattr(node.meta.get("val"), "dtype", None) != torch.half:
            return value
        if not value.abs().max() <= parity.FP16_LARGEST:
            raise AccuracyError(
                "This checkpoint's activations could pass FP16's range, and the torch back end cannot mix precisions. "
                "Export it in FP32, or for TensorRT or ONNX."
            )
        return value.half().float()


def write_program(checks: Checks, written: Written) -> None:
    checks.reporter.say("Tracing the network.")
    blueprint, path = checks.blueprint, written.draft
    half = blueprint.spec.precision == "fp16"
    program = to_program(copy.deepcopy(blueprint.module).half() if half else blueprint.module, blueprint.spec.inputs)

    def save(spec: Spec) -> None:
        content = io.BytesIO()  # PyTorch's own writer does not survive a full disk.
        torch.export.save(program, content, extra_files={"mam_vsod": spec.dumps()})
        path.write_bytes(content.getbuffer())

    save(blueprint.spec)
    if half:
        simulation = torch_engine(
            _Rounded(copy.deepcopy(program.module(check_guards=False)).float()).run, blueprint.spec
        )
        for clip in checks.range_clips:
            parity.maps_of(simulation, clip)
        checks.hold(written, simulation, SIMULATED)
    if not (spec := checks.hold_on_gpu(written)):
        with Engine(path, "cpu") as engine:
            spec = checks.hold(written, engine, ON_CPU)
    if spec != blueprint.spec:
        save(spec)
