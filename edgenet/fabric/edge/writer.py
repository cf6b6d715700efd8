"""The size of a chunk, under the name by which agents and tools import the size."""

from edgenet.fabric.wire.messages import CHUNK_BYTES

__all__ = ["CHUNK_BYTES"]
