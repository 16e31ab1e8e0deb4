"""INT8 calibration and quantisation, and the accuracy gate that INT8 and shared-feature engines must pass."""

import runtime  # noqa: F401  # It must be imported before ONNX Runtime, because it turns that library's telemetry off.
