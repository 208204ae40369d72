"""Letting a task reuse the memory that it frees.

Dask starts its workers with glibc set to return freed memory at once, so that their size can be
watched. Every temporary array is then faulted in page by page, which can cost half as much again
as a kernel's arithmetic. That setting is lifted while our tasks run, and put back after them.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from big_trcm.engine.threads import process_wide

# Options of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_DEFAULT_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD = 2**17, 2**25


@process_wide
@contextmanager
def reused_memory() -> Iterator[None]:
    trim_threshold = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim_threshold.isdigit() or not _has_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, int(trim_threshold))
        return_freed_memory()


def return_freed_memory() -> None:
    """Give back what threads have freed, which glibc would otherwise keep for those threads."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
