"""Loads the user's network, exports it to ONNX, runs it and times it."""
