"""How TensorRT-RTX builds ResNet-101 for sm89 with each placement of INT8. It needs no GPU.

Usage: python -m tools.placement_study
"""

import re
from dataclasses import replace

import onnx_ir as ir

from benchmarks.baselines import seeded_paper_network
from calibration.graphs import to_bytes
from calibration.layout import Layout
from calibration.qdq import Quantiser
from calibration.ranges import measure
from export import probes
from export.deploy import deploy
from export.half import to_half
from export.plan import build_plan, find_builder
from export.tracing import to_onnx
from runtime.spec import Spec

PLACEMENTS = {
    "None: FP16": "(?!)",
    "Every layer": ".",
    "The encoder, as exported": r"encoder\.|key_value",
    "Its layer3 and layer4": r".*layer[34]|key_value",
    "Its 3x3 convolutions": r".*\.conv2|key_value",
}

network, spec, builder = seeded_paper_network(), Spec(), find_builder(["sm89"])
graph: ir.Model = to_onnx(deploy(network, spec.size), spec.inputs, list(spec.outputs))
layout = Layout(graph, replace(network.anatomy, cpu_only_int8="(?!)"))
statistics = measure(graph, spec, [probes.scene(spec.size)], layout.tensors(), layout.layer_inputs())
quantiser = Quantiser(layout, statistics.ranges("minmax"), statistics.channel_mean)

print("| In INT8 | Convolutions | Layers | MB moved |\n|---|---|---|---|")
for name, pattern in PLACEMENTS.items():
    keep = [layer for layer in layout.tensorrt_layers if not re.match(pattern, layer)]
    plan = build_plan(builder, to_bytes(to_half(quantiser.for_tensorrt(keep), [])), spec)
    megabytes = (plan.tensor_bytes or 0) / 1e6
    print(f"| {name} | {plan.convolutions.counts.get('int8', 0)} | {plan.layers} | {megabytes:.0f} |", flush=True)
