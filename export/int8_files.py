"""Making and checking the two INT8 files: model.onnx for CPUs, and model.trt.onnx for TensorRT."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.gate import Verdict
from calibration.layout import Layout
from calibration.qdq import Quantiser
from calibration.ranges import measure
from calibration.repair import Sensitivity, repair
from runtime import Engine
from runtime.backends.openvino import library as openvino

from .bfloat16 import try_bfloat16
from .checks import SIMULATED, Checks, require_pass
from .graph_engines import cpu_engine, simulated
from .half import to_half
from .report import Written
from .tracing import engine_file


class Int8Files:
    """Making one measures the ranges. `fp32` runs the FP32 `graph`, and stays open."""

    def __init__(self, graph: ir.Model, fp32: Engine, checks: Checks) -> None:
        blueprint, reporter = checks.blueprint, checks.reporter
        assert blueprint.footage
        if blueprint.spec.share_deep > 1:
            require_pass(checks.gate.judge(fp32), f"--share-deep {blueprint.spec.share_deep} alone")
        self._fp32, self._checks, self._spec = fp32, checks, blueprint.spec
        self._cpu_spec = replace(self._spec, cpu_only=True, gated_on_openvino=openvino.usable())
        self._layout = layout = Layout(graph, blueprint.network.anatomy)
        self._clips = np.stack([sample.pixels for sample in blueprint.footage.calibration])
        reporter.say(f"Measuring ranges on {len(self._clips)} clips.")
        statistics = measure(
            graph, blueprint.spec, list(self._clips), layout.tensors(), layout.layer_inputs(), reporter
        )
        self._quantiser = Quantiser(layout, statistics.ranges(blueprint.options.ranges), statistics.channel_mean)
        # Rounding harms the same layers in both graphs, and the one for CPUs runs far faster.
        self._sensitivity = Sensitivity(
            layout.anatomy.groups(layout.cpu_layers),
            lambda keep: cpu_engine(self._quantiser.for_cpu(keep), self._cpu_spec),
            fp32,
            self._clips,
        )
        self._kept_for_tensorrt: list[str] | None = None

    def write_for_cpu(self, written: Written) -> None:
        spec, layers = self._cpu_spec, self._layout.cpu_layers
        model, kept, verdict = self._repaired(written, layers, self._quantiser.for_cpu, lambda m: cpu_engine(m, spec))
        with cpu_engine(model, spec) as engine:
            held = self._checks.hold(written, engine, f"on the CPU, with {engine.backend.library}", verdict)
        spec = replace(spec, drift=held.drift)
        self._report(written, layers, kept)
        written.draft.write_bytes(engine_file(model, try_bfloat16(model, spec, self._fp32, self._checks, written)))

    def write_for_tensorrt(self, written: Written, in_fp32: list[str]) -> None:
        """A later call, with more nodes `in_fp32`, keeps the same layers out of INT8."""
        layers, verdict = self._layout.tensorrt_layers, None

        def graph_keeping(kept: Collection[str]) -> ir.Model:
            return to_half(self._quantiser.for_tensorrt({*kept, *in_fp32}), in_fp32)

        if self._kept_for_tensorrt is None:
            model, self._kept_for_tensorrt, verdict = self._repaired(written, layers, graph_keeping, self._simulated)
        else:
            model = graph_keeping(self._kept_for_tensorrt)
        with self._simulated(model) as engine:
            spec = self._checks.hold(written, engine, SIMULATED, verdict)
        self._report(written, layers, self._kept_for_tensorrt)
        written.draft.write_bytes(engine_file(model, spec))

    def _simulated(self, model: ir.Model) -> Engine:
        return simulated(model, self._spec)

    def _repaired(
        self,
        written: Written,
        layers: list[str],
        graph_keeping: Callable[[Collection[str]], ir.Model],
        run: Callable[[ir.Model], Engine],
    ) -> tuple[ir.Model, list[str], Verdict]:
        """The graph that passes the gate, and the layers that it keeps in floating point for that."""
        checks = self._checks
        tried: list[ir.Model] = []

        def engine_keeping(kept: Collection[str]) -> Engine:
            tried[:] = [graph_keeping(kept)]
            return run(tried[0])

        checks.reporter.say(f"Checking {written.path.name}.")
        result = repair(layers, engine_keeping, checks.gate, self._sensitivity, checks.reporter)
        require_pass(result.verdict, written.path.name)  # An attempt that passes is the last one.
        return tried[0], result.kept, result.verdict

    def _report(self, written: Written, layers: list[str], kept: list[str]) -> None:
        written.checked.append(f"{len(kept)} of {len(layers)} layers were kept in floating point to pass")
        ranges = self._checks.blueprint.options.ranges
        written.details |= {"kept_in_float": kept, "ranges": ranges, "calibration_clips": len(self._clips)}
