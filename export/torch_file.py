"""Writing model.pt2 for the PyTorch back end, and checking it on the CPU."""

import copy
import io
from typing import Any

import torch
from torch import Tensor, fx

from runtime import AccuracyError, Engine

from . import parity
from .reference import ON_CPU, SIMULATED, Reference, require_pass, torch_engine
from .report import OutputFile
from .tracing import to_program


class _Fp16Simulator(fx.Interpreter):
    """Runs an FP16 program in FP32, which a CPU is far faster at, and rounds every tensor that would be FP16."""

    def run_node(self, node: fx.Node) -> Any:
        if node.target == torch.ops.aten._assert_tensor_metadata.default:  # It would reject the FP32 tensors.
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


def write_program(reference: Reference, file: OutputFile) -> None:
    """Write the file, and add its checks to it. The program has one precision throughout, so a miss is an error."""
    module, spec, name = reference.model.module, reference.model.spec, file.path.name
    is_half = spec.precision == "fp16"
    program = to_program(copy.deepcopy(module).half() if is_half else module, spec.inputs)

    def verify(engine: Engine, where: str) -> None:
        file.add(require_pass(reference.check_parity(engine, spec.precision, name, where)))
        if not spec.exact:
            file.add(require_pass(reference.check_gate(reference.gate.judge(engine), name, where)))

    as_on_gpu = reference.fp32
    if is_half:
        in_fp32 = copy.deepcopy(program.module(check_guards=False)).float()
        as_on_gpu = torch_engine(_Fp16Simulator(in_fp32).run, spec)
        for clip in reference.overflow_test_clips:  # The simulator raises an error if a tensor nears FP16's limit.
            as_on_gpu(clip)
        verify(as_on_gpu, SIMULATED)
    metadata = reference.with_expected_outputs(as_on_gpu, spec).dumps()
    content = io.BytesIO()  # PyTorch's own file writer does not survive a full disk.
    torch.export.save(program, content, extra_files={"mam_vsod": metadata})
    file.temporary.write_bytes(content.getbuffer())
    with Engine(file.temporary, "cpu") as engine:
        verify(engine, ON_CPU)
