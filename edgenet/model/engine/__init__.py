"""Runs a bundle's stages. The only part of edgenet that imports ONNX Runtime."""

import os

# ONNX Runtime's Linux builds report to Microsoft unless this is set before they load.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
