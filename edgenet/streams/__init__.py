"""What becomes of a stream's frames: model runs, tracks and events. It does no I/O and reads no clock."""
