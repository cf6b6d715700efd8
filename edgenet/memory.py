"""Tunes the garbage collector, and has glibc give back freed memory, which it otherwise keeps for each thread."""

import ctypes
import gc

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# Above a decoded 1080p frame, and below the blocks in which Pillow keeps a large picture.
LARGE_BYTES = 9 << 20


def freeze_imports() -> None:
    """Takes what exists so far out of every full collection, which stops all threads, and out of those at the exit.

    Call it before a user's module is loaded, because a frozen object may never be finalised.
    """
    gc.freeze()


def trim() -> None:
    """After something large has been freed."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def share_one_heap() -> None:
    """For threads that start from now on. Frames pass between threads, and a heap for each would grow in pieces."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def stop_keeping_large_blocks() -> None:
    """`trim` leaves up to 64 MB at the end of each thread's heap. This holds for the rest of the process's life."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, LARGE_BYTES)
