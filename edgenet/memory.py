"""Has glibc give freed memory back to the system. It otherwise keeps it, apart for each thread that once used it."""

import ctypes

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Above a decoded 1080p frame, and below the blocks in which Pillow keeps a large picture.
LARGE_BYTES = 9 << 20


def trim() -> None:
    """After something large has been freed."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def stop_keeping_large_blocks() -> None:
    """`trim` leaves up to 64 MB at the end of each thread's heap. This holds for the rest of the process's life."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, LARGE_BYTES)
