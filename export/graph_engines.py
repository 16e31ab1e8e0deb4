"""Running an ONNX graph that is not in a file yet."""

import onnx_ir as ir

from calibration.graphs import to_bytes
from runtime import Engine
from runtime.backends.onnx_file import onnx_on_cpu
from runtime.backends.onnxruntime import cpu_runner
from runtime.spec import Spec

from .half import simulate


def cpu_engine(model: ir.Model, spec: Spec) -> Engine:
    """As `Engine` will run the file."""
    return Engine(onnx_on_cpu(spec, to_bytes(model)))


def simulated(model: ir.Model, spec: Spec) -> Engine:
    """As a GPU would compute it."""
    return Engine(cpu_runner(spec, to_bytes(simulate(model)), as_written=True))
