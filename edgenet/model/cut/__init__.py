"""Finds and makes cuts in ONNX graphs. It needs the onnx package, but neither torch nor ONNX Runtime."""
