"""The threads and processes that load models, decode pictures, and run stages and codecs."""
