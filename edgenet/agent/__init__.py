"""The threads and processes around the core: the event loop, workers, streams, sinks and control."""
