"""What a job sees of its checkpoint. These classes keep nothing, and serve jobs that have none."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class Stage:
    """One loop of a job, and the last state that it kept."""

    def restore(self, start: Any = None) -> Any:
        """The state that an earlier run kept, or else ``start``."""
        return start

    def keep(self, state: Any, *, last: bool = False) -> None:
        """Offer all that the rest of the loop needs. Only the ``last`` state is sure to be kept."""


UNKEPT = Stage()


class Stages:
    """A job as a sequence of stages. A stage within another keeps nothing.

    Neither the sequence nor the meaning of a state may depend on the memory plan or the chunks,
    as the next run may have others. Where the work does, fix its layout with `fixed`.
    """

    @property
    def is_recording(self) -> bool:
        """Whether a stage that began now would keep its state."""
        return False

    def stage(self, name: str, types: Iterable[type] = ()) -> AbstractContextManager[Stage]:
        """The next stage. ``types`` are the dataclasses in its state, besides the operators."""
        return nullcontext(UNKEPT)

    def once(self, name: str, work: Callable[[], T], types: Iterable[type] = ()) -> T:
        """A stage of one step: ``work()``, unless an earlier run kept its result."""
        with self.stage(name, types) as stage:
            if (found := stage.restore()) is None:
                found = (work(),)
                stage.keep(found, last=True)
        return found[0]

    def fixed(self, name: str, value: T) -> T:
        """``value``, or what the first run had in its place."""
        return self.once(name, lambda: value)
