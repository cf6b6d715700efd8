"""The threads that load models, decode pictures, and run stages and codecs."""
