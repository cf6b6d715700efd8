"""The limit on an answer's outputs, under the name by which the pipeline imports the limit."""

from edgenet.fabric.wire.messages import MAX_OUTPUT_BYTES

__all__ = ["MAX_OUTPUT_BYTES"]
