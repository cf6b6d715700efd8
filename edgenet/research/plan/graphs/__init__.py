"""Tunes a dataflow graph from one trace of it, after the work on RVC-CAL programs and TURNUS."""
