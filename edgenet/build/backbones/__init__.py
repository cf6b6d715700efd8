"""The user's network: finding it, bringing it to ONNX, running it and timing it."""
