"""INT8 calibration and quantisation, and the accuracy gate that --int8 and --share-deep engines must pass."""

import runtime  # noqa: F401  # Importing it first turns ONNX Runtime's telemetry off before that library is loaded.
