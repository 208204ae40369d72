"""Settings of the whole process that overlapping tasks share, such as BLAS's thread count."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import scipy.linalg  # noqa: F401  (loads its own BLAS, which the controller must find)
from threadpoolctl import ThreadpoolController

Setting = Callable[[], AbstractContextManager[Any]]


def process_wide(setting: Setting) -> Setting:
    """Enter a context for the first thread that wants it, and leave it after the last."""
    lock, restore, users = threading.Lock(), ExitStack(), 0

    @functools.wraps(setting)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                restore.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    restore.close()

    return shared


@process_wide
def serial_blas() -> AbstractContextManager[Any]:
    """Keep BLAS from oversubscribing cores that tasks already use."""
    return _controller().limit(limits=1, user_api="blas")


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()
