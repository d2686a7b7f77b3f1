"""ONNX files: exporting and quantising them, and running them in ONNX Runtime."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
