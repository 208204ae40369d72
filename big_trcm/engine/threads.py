"""Keeping BLAS from oversubscribing cores that tasks already use."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import scipy.linalg  # noqa: F401  (loads its own BLAS, which the controller must find)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_restore = ExitStack()
_users = 0


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Run BLAS on one thread. The limit is process-wide, so the last user restores it."""
    global _users
    with _lock:
        if _users == 0:
            _restore.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _restore.close()
