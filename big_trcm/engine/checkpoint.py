"""Keeping the stages of a job in a checkpoint, and finding them again.

A state is one file, written after the parts that hold its scratch arrays. It replaces the one
before only once it is whole. New progress in a stage first discards all later stages, so the
files always tell of a single history.
"""

import hashlib
import json
import math
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from big_trcm.engine.handles import Kept, Shelf, load
from big_trcm.engine.memory import MemoryBudgetError
from big_trcm.engine.passes import Engine
from big_trcm.engine.stages import UNKEPT, Stage, Stages
from big_trcm.engine.states import Decoder, Encoder
from big_trcm.engine.workers import check_writable
from big_trcm.storage.checkpoints import BrokenFileError, Folder
from big_trcm.storage.scratch import ScratchArray

#: What makes two runs the same job: a description of each thing, by the name that users know.
Identity = Mapping[str, str]

# A loop runs this many times as long as its last state took to write, before the next is written.
_WORK_PER_WRITE = 20
# A part is held as the file's bytes and as arrays.
_COPIES = 3


class CheckpointMismatchError(ValueError):
    """A checkpoint was written for other data or other settings.

    Examples
    --------
    >>> import contextlib, tempfile
    >>> from big_trcm import ConvergenceWarning, svd
    >>> x, folder = [[1, 2, 3], [2, None, 5], [3, 7, 9]], tempfile.TemporaryDirectory()
    >>> with warnings.catch_warnings(action="error"), contextlib.suppress(ConvergenceWarning):
    ...     svd(x, rank=1, max_iter=1, checkpoint=folder.name)  # Fails, and leaves its checkpoint.
    >>> try:
    ...     svd(x, rank=2, max_iter=1, checkpoint=folder.name)
    ... except CheckpointMismatchError as error:
    ...     print("rank was 1 and is now 2" in str(error))
    True
    >>> folder.cleanup()
    """


class Checkpoint(Stages):
    """The stages of one job in ``folder``. ``fingerprint`` reads the data, as late as it can.

    As a context manager it removes its files if the job ends well, or leaves nothing to resume.
    """

    def __init__(
        self,
        engine: Engine,
        folder: Folder,
        settings: Identity,
        fingerprint: Callable[[], Identity],
    ) -> None:
        self._engine, self._folder = engine, folder
        self._settings, self._fingerprint = settings, fingerprint
        self._digest: str | None = None
        self._made_directory = self._is_resumed = False
        self._n_stages, self._in_stage, self._thread = 0, False, threading.get_ident()

    def __enter__(self) -> None:
        folder, (own, others) = self._folder, self._folder.listing()
        if others and not own:
            raise FileExistsError(
                f"{folder} holds {others[0]!r}, and no checkpoint. Pass checkpoint= a "
                "new or empty directory."
            )
        check_writable(self._engine.client, folder.location, None, "as checkpoint=")
        if (job := self._header("job")) is not None:
            self._made_directory, self._is_resumed = job["made_directory"], bool(_of_stages(own))
            self._compare(job["settings"], self._settings, "other settings")
        else:
            self._made_directory = folder.create()
            folder.write(
                "job", {"settings": self._settings, "made_directory": self._made_directory}
            )
        if "data" in own:
            self._identify()

    def __exit__(self, _type: object, error: BaseException | None, *_: object) -> None:
        if isinstance(error, CheckpointMismatchError):
            return  # The files are another job's, which may be about to keep its first state.
        if isinstance(error, MemoryBudgetError) and self._is_resumed:
            error.add_note(
                "A resumed job keeps the blocks that it began with. If it had more memory then, "
                f"remove the checkpoint {self._folder} to start afresh with smaller ones."
            )
        try:
            own = self._folder.listing()[0]
            if error is None or not _of_stages(own):
                self._folder.remove(own)  # In order of name, so the identity goes last.
                if self._made_directory:
                    self._folder.remove_if_empty()
        except OSError as failure:  # The job's result, or its own error, matters more.
            warnings.warn(f"The checkpoint {self._folder} was left: {failure}", stacklevel=2)

    @property
    def is_recording(self) -> bool:
        return not self._in_stage and threading.get_ident() == self._thread

    @contextmanager
    def stage(self, name: str, types: Iterable[type] = ()) -> Iterator[Stage]:
        if not self.is_recording:
            yield UNKEPT
            return
        label = {"job": self._digest or self._identify(), "stage": name}
        self._n_stages += 1
        self._in_stage = True
        try:
            yield _KeptStage(self._engine, self._folder, self._n_stages, label, tuple(types))
        finally:
            self._in_stage = False

    def _identify(self) -> str:
        """Every state carries this digest, so none can be taken for another job's."""
        data = self._fingerprint()
        if (found := self._header("data")) is not None:
            self._compare(found, data, "other data")
        else:
            self._folder.write("data", data)
        described = json.dumps([self._settings, data], sort_keys=True)
        self._digest = hashlib.sha256(described.encode()).hexdigest()
        return self._digest

    def _header(self, name: str) -> Any:
        try:
            return self._folder.read(name)[0]
        except BrokenFileError:
            return None

    def _compare(self, then: Identity, now: Identity, what: str) -> None:
        differences = [
            f"{name} was {then[name]} and is now {now[name]}"
            for name in now
            if name in then and then[name] != now[name]
        ]
        if then != now:
            raise CheckpointMismatchError(
                f"The checkpoint {self._folder} was written for {what}: "
                f"{'; '.join(differences) or 'it has other parameters'}. Repeat the original call "
                "to resume it. To start afresh, remove it or choose another checkpoint=."
            )


class _KeptStage(Stage):
    """Its states are named ``stage-generation-token``, and their parts ``state.position``."""

    def __init__(
        self, engine: Engine, folder: Folder, number: int, label: Identity, types: tuple[type, ...]
    ) -> None:
        self._engine, self._folder = engine, folder
        self._number, self._label, self._types = number, label, types
        self._whole: str | None = None
        self._due = -math.inf

    def restore(self, start: Any = None) -> Any:
        names = _of_stages(self._folder.listing()[0])
        states = [name for name in names if _place(name)[0] == self._number and "." not in name]
        for name in sorted(states, key=_place, reverse=True):
            try:
                header, arrays = self._folder.read(name)
                if header["label"] != self._label:
                    continue
                in_scratch, shelf = self._read_parts(name, header["parts"])
            except BrokenFileError as error:
                warnings.warn(
                    f"In the checkpoint {self._folder}, {error}. The job goes on from "
                    "the state before it.",
                    stacklevel=2,
                )
            else:
                self._whole = name
                return Decoder(self._types, arrays, in_scratch, shelf).decode(header["state"])
        return start

    def keep(self, state: Any, *, last: bool = False) -> None:
        began = monotonic()
        if began < self._due and not last:
            return
        encoder = Encoder(self._types)
        description = encoder.encode(state)
        names = [n for n in _of_stages(self._folder.listing()[0]) if _place(n)[0] >= self._number]
        before = [name for name in names if name.partition(".")[0] == self._whole]
        self._folder.remove(sorted({*names} - {*before}))
        generation = _place(self._whole)[1] + 1 if self._whole else 1
        name = f"{self._number:03d}-{generation:05d}-{uuid.uuid4().hex[:8]}"
        parts = self._write_parts(name, encoder.in_scratch)
        header = {"label": self._label, "parts": parts, "state": description}
        self._folder.write(name, header, encoder.arrays)
        self._folder.remove(before)
        ended = monotonic()
        self._whole, self._due = name, ended + _WORK_PER_WRITE * (ended - began)

    def _write_parts(self, name: str, arrays: Sequence[ScratchArray]) -> list[int]:
        """Workers copy the arrays, about a block's worth to a file. Returns the bytes of each."""
        groups: list[list[ScratchArray]] = []
        sizes: list[int] = []
        for array in arrays:
            if not groups or sizes[-1] + array.nbytes > self._engine.plan.block_bytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append(array)
            sizes[-1] += array.nbytes
        self._over_parts(_write_part, name, groups, "writing the checkpoint", sizes)
        return sizes

    def _read_parts(self, name: str, sizes: list[int]) -> tuple[list[Kept], Shelf]:
        """Copy them to scratch, as a result may outlive the checkpoint."""
        shelf = self._engine.scratch_shelf(sum(sizes)) if sizes else Shelf()
        parts = self._over_parts(_read_part, name, [shelf] * len(sizes), "resuming", sizes)
        return [array for part in parts for array in part], shelf

    def _over_parts(
        self, kernel: Callable[..., Any], name: str, each: list[Any], label: str, sizes: list[int]
    ) -> list[Any]:
        if not sizes:
            return []
        engine = self._engine
        tasks = [(self._folder, f"{name}.{at}", own) for at, own in enumerate(each)]
        # Parts that were cut for a larger budget are read one at a time, and not refused.
        peak_bytes = min(_COPIES * max(sizes), engine.plan.budget)
        results = engine.map(kernel, tasks, label=label, peak_bytes=peak_bytes)
        engine.n_passes -= 1  # It is no pass over the data.
        return list(results)


def _write_part(folder: Folder, name: str, arrays: list[ScratchArray]) -> None:
    folder.write(name, None, map(load, arrays))


def _read_part(folder: Folder, name: str, shelf: Shelf) -> list[Kept]:
    return [shelf.put(array) for array in folder.read(name)[1]]


def _of_stages(names: Iterable[str]) -> list[str]:
    return [name for name in names if name[0].isdigit()]


def _place(name: str) -> tuple[int, int]:
    """The stage and the generation of a state or a part."""
    stage, generation, _ = name.split("-")
    return int(stage), int(generation)
