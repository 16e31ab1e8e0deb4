"""Compare the range methods, and show how the gate's measure of agreement tracks the S-measure that is lost.

Usage: python -m tools.gate_study DATA_SET    (on the starter weights and the CPU graph)
"""

import sys
from pathlib import Path

import onnx

from calibration import footage, qdq
from calibration.gate import Gate
from calibration.ranges import measure
from export.deploy import deploy
from export.options import RANGE_METHODS
from export.tracing import to_onnx
from mamnet.pretrained import STARTER, load_network
from runtime import Engine
from runtime.backends.onnxruntime import cpu_runner
from runtime.spec import Spec

network, spec = load_network(STARTER), Spec()


def graph(share_deep: int) -> onnx.ModelProto:
    return to_onnx(deploy(network, spec.size, share_deep=share_deep), spec.inputs, list(spec.outputs))


def engine(model: onnx.ModelProto) -> Engine:
    return Engine(cpu_runner(spec, model.SerializeToString()))


def row(name: str, model: onnx.ModelProto) -> None:
    verdict = gate.judge(engine(model))
    print(f"| {name} | {verdict.s_loss:.4f} | {verdict.disagreement:.3f} | {verdict.mean_difference:.4f} |", flush=True)


clips = footage.choose([Path(sys.argv[1])], spec.size, calibrate=True, moving=False)
layout = qdq.Layout(graph(1), network.anatomy)
gate = Gate(clips.gate, engine(layout.model), None)
pixels = [sample.pixels for sample in clips.calibration]
statistics = measure(layout.model, spec, pixels, layout.tensors(), layout.layer_inputs())

print("| Candidate | S lost | Disagreement | Mean difference |\n|---|---|---|---|")
for method in RANGE_METHODS:
    row(f"INT8, {method}", qdq.for_cpu(layout, statistics.ranges(method), statistics.channel_mean, []))
for factor in (0.5, 0.35, 2, 3):
    spoilt = {name: (low * factor, high * factor) for name, (low, high) in statistics.ranges("minmax").items()}
    row(f"INT8, ranges times {factor}", qdq.for_cpu(layout, spoilt, statistics.channel_mean, []))
for share_deep in (2, 4):
    row(f"`--share-deep {share_deep}`", graph(share_deep))
