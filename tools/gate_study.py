"""Compare the range methods, and show how the gate's measure of agreement tracks the S-measure that is lost.

Usage: python -m tools.gate_study DATA_SET    (on the starter weights and the CPU graph)
"""

import sys
from pathlib import Path

import onnx_ir as ir

from calibration import footage
from calibration.gate import Gate
from calibration.layout import Layout
from calibration.qdq import Quantiser
from calibration.ranges import measure
from export.deploy import deploy
from export.graph_engines import cpu_engine
from export.options import RANGE_METHODS
from export.tracing import to_onnx
from mamnet.pretrained import STARTER, load_network
from runtime import Engine
from runtime.backends.openvino import library as openvino
from runtime.spec import Spec

network, spec = load_network(STARTER), Spec()


def graph(share_deep: int) -> ir.Model:
    return to_onnx(deploy(network, spec.size, share_deep=share_deep), spec.inputs, list(spec.outputs))


def int8(ranges: dict[str, tuple[float, float]]) -> Engine:
    model = Quantiser(layout, ranges, statistics.channel_mean).for_cpu()
    return cpu_engine(model, Spec(precision="int8", cpu_only=True, gated_on_openvino=openvino.usable()))


def row(name: str, engine: Engine) -> None:
    verdict = gate.judge(engine)
    print(f"| {name} | {verdict.s_loss:.4f} | {verdict.disagreement:.3f} | {verdict.mean_difference:.4f} |", flush=True)


clips = footage.choose([Path(sys.argv[1])], spec.size, calibrate=True, moving=False)
layout = Layout(graph(1), network.anatomy)
gate = Gate(clips.gate, cpu_engine(layout.model, spec), None)
pixels = [sample.pixels for sample in clips.calibration]
statistics = measure(layout.model, spec, pixels, layout.tensors(), layout.layer_inputs())

print("| Candidate | S lost | Disagreement | Mean difference |\n|---|---|---|---|")
for method in RANGE_METHODS:
    row(f"INT8, {method}", int8(statistics.ranges(method)))
for factor in (0.5, 0.35, 2, 3):
    spoilt = {name: (low * factor, high * factor) for name, (low, high) in statistics.ranges("minmax").items()}
    row(f"INT8, ranges times {factor}", int8(spoilt))
for share_deep in (2, 4):
    row(f"`--share-deep {share_deep}`", cpu_engine(graph(share_deep), spec))
