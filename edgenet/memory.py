"""Tunes the garbage collector, and makes glibc return freed memory that it would keep in each thread's heap."""

import ctypes
import gc

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
# This is larger than a decoded 1080p frame, and smaller than the blocks in which Pillow keeps a large picture.
LARGE_BYTES = 9 << 20


def freeze_imports() -> None:
    """Excludes all existing objects from full collections, which stop all threads, and from the collections at exit.

    Call this before a user's module is loaded, because a frozen object may never be finalised.
    """
    gc.freeze()


def trim() -> None:
    """Returns free memory to the system. Call this after something large has been freed."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def share_one_heap() -> None:
    """Makes new threads share one heap. Frames pass between threads, so a heap for each thread would fragment."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def stop_keeping_large_blocks() -> None:
    """Makes glibc free large blocks at once from now on. `trim` alone leaves up to 64 MB in each thread's heap."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, LARGE_BYTES)
