"""Writing the ONNX files of each precision from the FP32 graph, and checking them on the CPU."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from calibration.fallback import Sensitivity, search_fallback
from calibration.gate import Verdict
from calibration.graphs import to_bytes
from calibration.layers import layers_of
from calibration.qdq import QdqPlacement, Quantiser
from calibration.ranges import measure, peaks
from runtime import AccuracyError, Engine
from runtime.backends.opening import onnx_on_cpu
from runtime.backends.openvino import library as openvino
from runtime.checksum import with_checksum
from runtime.probe import probe_clips
from runtime.spec import Spec

from . import parity
from .fp16 import Fallback, fp32_fallbacks, simulated, to_half, unsafe_nodes
from .reference import ON_CPU, SIMULATED, Reference, require_pass
from .report import Check, OutputFile, Status


def cpu_engine(graph: ir.Model, spec: Spec) -> Engine:
    """Run a graph that is not in a file yet, in the way that `Engine` will run the file."""
    return Engine(onnx_on_cpu(spec, to_bytes(graph)))


def engine_file(graph: ir.Model, spec: Spec) -> bytes:
    """The content of an ONNX file, with the metadata and the checksum that make it an engine."""
    graph.metadata_props.clear()
    graph.metadata_props["mam_vsod"] = spec.dumps()
    return with_checksum(to_bytes(graph))


class OnnxWriter:
    """Writes the files of one export. `reference.fp32` must run the FP32 `graph`.

    The FP32 graph is verified on construction, because everything else is derived from it.
    """

    def __init__(self, graph: ir.Model, reference: Reference) -> None:
        self._graph, self._reference, self._spec = graph, reference, reference.model.spec
        self._fp32_checks = [require_pass(reference.check_parity(reference.fp32, "fp32", "The FP32 graph", ON_CPU))]
        if self._spec.share_deep > 1:  # If sharing deep features fails the accuracy gate in FP32, nothing can pass.
            name = f"--share-deep {self._spec.share_deep} alone"
            verdict = reference.gate.judge(reference.fp32)
            self._fp32_checks.append(require_pass(reference.check_gate(verdict, name, ON_CPU)))

    def fallbacks(self) -> list[Fallback]:
        """The attempts to make with `write_for_gpu`, in order."""
        if self._spec.precision == "fp32":
            return [Fallback()]
        clips = self._reference.reporter.track(self._reference.overflow_test_clips, "Checking for FP16 overflow")
        unsafe = unsafe_nodes(self._graph, peaks(self._graph, self._spec, clips))
        if layers_of(self._graph).keys() <= set(unsafe):
            raise AccuracyError("No layer of this checkpoint stays within FP16's range.")
        return fp32_fallbacks(self._graph, self._reference.model.network.layer_roles, unsafe)

    def write_for_gpu(self, file: OutputFile, fallback: Fallback) -> None:
        """Write the graph that TensorRT builds from. If it fails a check, that is in `file`, and nothing is written."""
        if self._spec.precision == "fp32":
            file.add(*self._fp32_checks)
            spec = self._reference.with_expected_outputs(self._reference.fp32, self._spec)
            file.temporary.write_bytes(engine_file(self._graph, spec))
            return
        if self._spec.precision == "fp16":
            self._write_fp16(file, fallback.nodes)
        else:
            self._write_int8_for_tensorrt(file, fallback.nodes)
        layers = layers_of(self._graph)
        kept = [name for name in layers if name in fallback.nodes]
        text = f"{len(kept)} of {len(layers)} layers need more range or precision than FP16, and stay in FP32"
        if fallback.parts:
            text += f" with {', '.join(fallback.parts)}"
        # The key "widened" lists the parts of the network that fell back to FP32.
        file.add(Check(Status.PASSED, text, {"kept_in_fp32": kept, "widened": list(fallback.parts)}))

    def _write_fp16(self, file: OutputFile, fp32_nodes: Collection[str]) -> None:
        reference, name = self._reference, file.path.name
        graph = to_half(self._graph, fp32_nodes)
        with simulated(graph, self._spec) as engine:
            file.add(reference.check_parity(engine, "fp16", name, SIMULATED))
            if not file.failure and not self._spec.exact:
                file.add(reference.check_gate(reference.gate.judge(engine), name, SIMULATED))
            if file.failure:
                return
            spec = reference.with_expected_outputs(engine, self._spec)
        self._write_with_bfloat16_trial(file, graph, spec)

    def write_int8_for_cpu(self, file: OutputFile) -> None:
        """Write the INT8 graph for CPUs. Unlike TensorRT's, it has uint8 activations, and quantises more tensors."""
        int8, reference = self._int8, self._reference
        graph, kept, verdict = int8.search_fallback(file.path.name, int8.cpu_layers, int8.for_cpu, int8.run_on_cpu)
        with int8.run_on_cpu(graph) as engine:
            where = f"on the CPU, with {engine.backend.library}"
            file.add(reference.check_gate(verdict, file.path.name, where), int8.summary(int8.cpu_layers, kept))
            spec = reference.with_expected_outputs(engine, engine.spec)
        self._write_with_bfloat16_trial(file, graph, spec)

    def _write_int8_for_tensorrt(self, file: OutputFile, fp32_nodes: Collection[str]) -> None:
        int8, reference = self._int8, self._reference

        def quantise(kept: Collection[str]) -> ir.Model:
            return to_half(int8.for_tensorrt({*kept, *fp32_nodes}), fp32_nodes)

        def run(graph: ir.Model) -> Engine:
            return simulated(graph, self._spec)

        verdict = None
        if int8.kept_for_tensorrt is None:  # The search is slow, so later attempts reuse its result.
            graph, int8.kept_for_tensorrt, verdict = int8.search_fallback(
                file.path.name, int8.tensorrt_layers, quantise, run
            )
        else:
            graph = quantise(int8.kept_for_tensorrt)
        with run(graph) as engine:
            file.add(reference.check_gate(verdict or reference.gate.judge(engine), file.path.name, SIMULATED))
            if file.failure:
                return
            spec = reference.with_expected_outputs(engine, self._spec)
        file.add(int8.summary(int8.tensorrt_layers, int8.kept_for_tensorrt))
        file.temporary.write_bytes(engine_file(graph, spec))

    @cached_property
    def _int8(self) -> "_Int8Graphs":
        return _Int8Graphs(self._graph, self._reference)

    def _write_with_bfloat16_trial(self, file: OutputFile, graph: ir.Model, spec: Spec) -> None:
        allowed, check = try_bfloat16(graph, spec, self._reference)
        file.add(check)
        file.temporary.write_bytes(engine_file(graph, replace(spec, bfloat16=allowed)))


class _Int8Graphs:
    """The calibration of one FP32 graph, from which both INT8 graphs are made. Constructing it measures the ranges."""

    def __init__(self, graph: ir.Model, reference: Reference) -> None:
        model, reporter = reference.model, reference.reporter
        assert model.footage
        self._reference = reference
        self._cpu_spec = replace(model.spec, cpu_only=True, gated_on_openvino=openvino.usable())
        self._clips = np.stack([sample.pixels for sample in model.footage.calibration])
        reporter.say(f"Measuring ranges on {len(self._clips)} clips.")
        layout = QdqPlacement(graph, model.network.layer_roles)
        statistics = measure(graph, model.spec, list(self._clips), layout.tensors(), layout.layer_inputs(), reporter)
        quantiser = Quantiser(layout, statistics.ranges(model.options.ranges), statistics.channel_mean)
        self.for_cpu, self.for_tensorrt = quantiser.for_cpu, quantiser.for_tensorrt
        self.cpu_layers, self.tensorrt_layers = layout.cpu_layers, layout.tensorrt_layers
        self.kept_for_tensorrt: list[str] | None = None
        # Quantisation harms the same layers in both graphs, so they are ranked on the CPU's, which runs far faster.
        self._sensitivity = Sensitivity(
            layout.layer_roles.groups(layout.cpu_layers),
            lambda kept: self.run_on_cpu(self.for_cpu(kept)),
            reference.fp32,
            self._clips,
        )

    def run_on_cpu(self, graph: ir.Model) -> Engine:
        return cpu_engine(graph, self._cpu_spec)

    def search_fallback(
        self,
        name: str,
        layers: list[str],
        quantise: Callable[[Collection[str]], ir.Model],
        run: Callable[[ir.Model], Engine],
    ) -> tuple[ir.Model, list[str], Verdict]:
        """Keep the most sensitive of `layers` in floating point until the file `name` passes the accuracy gate.

        `quantise` makes the graph that keeps the given layers, and `run` opens a graph. The result is the graph that
        passed, the layers that it keeps, and the gate's verdict. It is an error if no graph passes.
        """
        reference = self._reference
        latest: ir.Model

        def engine_keeping(kept: Collection[str]) -> Engine:
            nonlocal latest
            latest = quantise(kept)
            return run(latest)

        reference.reporter.say(f"Checking {name}.")
        result = search_fallback(layers, engine_keeping, reference.gate, self._sensitivity, reference.reporter)
        if not result.verdict.passed:
            require_pass(reference.check_gate(result.verdict, name, ON_CPU))
        return latest, result.kept, result.verdict  # The search stops at the first graph that passes.

    def summary(self, layers: list[str], kept: list[str]) -> Check:
        ranges = self._reference.model.options.ranges
        details = {"kept_in_float": kept, "ranges": ranges, "calibration_clips": len(self._clips)}
        return Check(Status.PASSED, f"{len(kept)} of {len(layers)} layers were kept in floating point to pass", details)


def try_bfloat16(graph: ir.Model, spec: Spec, reference: Reference) -> tuple[bool, Check]:
    """Find out whether a CPU may run this graph in bfloat16, which is twice as fast as FP32 but coarser than FP16."""
    if not openvino.has_bfloat16():
        text = "bfloat16, which needs OpenVINO and a CPU that has it. Every CPU will use FP32 instead"
        return False, Check(Status.SKIPPED, text)
    with cpu_engine(graph, replace(spec, bfloat16=True)) as engine:
        worst = parity.compare(parity.maps_of(engine, reference.clips), reference.fp32_maps)
        if spec.precision == "int8":  # INT8's own error is far larger than bfloat16's, so INT8's limits apply.
            allowed = worst.within(spec)
        else:
            allowed = worst.logits <= parity.FP16_LOGITS
            # A network is sure of nearly all the synthetic clip, so the error is larger on the probe and on footage.
            for clip in [*probe_clips(spec), *reference.footage_clips]:
                difference = parity.compare(parity.maps_of(engine, clip), parity.maps_of(reference.fp32, clip))
                worst = max(worst, difference, key=lambda each: each.mean)
            allowed = allowed and worst.mean <= parity.BFLOAT16_MEAN
        verdict = reference.gate.judge(engine) if allowed and not spec.exact else None
    figures = str(worst)
    if verdict:
        allowed = verdict.passed
        figures += f"; {verdict},"
    outcome = "so a CPU that has it uses it" if allowed else "which is too much, so every CPU uses FP32 instead"
    details = {"used": allowed, "error": asdict(worst), "gate": verdict and verdict.to_json()}
    return allowed, Check(Status.PASSED, f"{figures} in bfloat16, {outcome}", {"bfloat16": details})
