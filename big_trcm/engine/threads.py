"""Settings of the whole process that overlapping tasks share, such as BLAS's thread count."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import scipy.linalg  # noqa: F401  (loads its own BLAS, which the controller must find)
from threadpoolctl import OpenBLASController, ThreadpoolController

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
@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS from oversubscribing cores that tasks already use."""
    with _in_control():
        limiter = _controller().limit(limits=1, user_api="blas")
    try:
        yield
    finally:
        with _in_control():
            limiter.restore_original_limits()


@contextmanager
def _in_control() -> Iterator[None]:
    """threadpoolctl heeds only the first thread that set OpenBLAS's limit, and ours take turns."""
    OpenBLASController.clear_controlling_thread(force=True)
    yield
    OpenBLASController.clear_controlling_thread()


@functools.cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()
