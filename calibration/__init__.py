"""Footage, activation ranges, INT8 graphs, and the gate that every inexact engine must pass."""

import runtime  # noqa: F401  # It must load before ONNX Runtime, to turn that library's telemetry off.
