"""Whether a CPU may compute a file in bfloat16, which is twice as fast as FP32 but has fewer digits than FP16."""

from dataclasses import asdict, replace

import numpy as np
import onnx_ir as ir

from runtime import Engine
from runtime.backends.openvino.library import has_bfloat16
from runtime.spec import Spec

from . import parity
from .checks import Checks
from .graph_engines import cpu_engine
from .report import Written


def try_bfloat16(model: ir.Model, spec: Spec, fp32: Engine, checks: Checks, written: Written) -> Spec:
    """`spec` with the outcome, which also goes into the report. `fp32` runs the graph that `model` was made from."""
    if not has_bfloat16():
        written.unchecked.append(
            "bfloat16, which needs OpenVINO and a CPU that has it. Every CPU will use FP32 instead"
        )
        return spec
    with cpu_engine(model, replace(spec, bfloat16=True)) as engine:
        differences = [parity.compare(parity.maps_of(engine, checks.clips), checks.unrounded)]
        if spec.precision == "fp16" and checks.footage_clips:  # Real pictures lose more than the synthetic clip.
            footage = np.stack(checks.footage_clips)
            differences.append(parity.compare(parity.maps_of(engine, footage), parity.maps_of(fp32, footage)))
        passed = all(difference.within(replace(spec, share_deep=1)) for difference in differences)
        verdict = checks.gate.judge(engine) if passed and not spec.exact else None
    worst = max(differences, key=lambda difference: difference.mean)
    passed, found = (verdict.passed, f"{worst}; {verdict},") if verdict else (passed, str(worst))
    outcome = "so a CPU that has it uses it" if passed else "which is too much, so every CPU uses FP32 instead"
    written.checked.append(f"{found} in bfloat16, {outcome}")
    written.details["bfloat16"] = {"used": passed, "error": asdict(worst), "gate": verdict and verdict.to_json()}
    return replace(spec, bfloat16=passed)
