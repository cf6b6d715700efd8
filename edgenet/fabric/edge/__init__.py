"""VR-PRUNE-E interface edges: a write never blocks and may be lost, and a read may yield nothing.

An edge carries whole messages of bytes from one node to another, in order and at most once. It knows nothing of
what they mean, does no I/O and reads no clock.
"""
