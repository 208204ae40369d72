"""Scratch space: raw arrays in a directory that lives as long as anything refers to it."""

import math
import shutil
import tempfile
import uuid
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ScratchArray:
    """Rows of a C-ordered array in a scratch file. Slicing reads nothing."""

    path: str
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    def __getitem__(self, rows: slice) -> "ScratchArray":
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(
            self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * row_bytes
        )

    def load(self) -> np.ndarray:
        values = np.empty(self.shape, self.dtype)
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise OSError(f"The scratch file {self.path} is cut short; run the job again.")
        return values


class ScratchDirectory:
    """A directory that is removed with the object that made it. Copies sent to workers only
    point to it."""

    def __init__(self, parent: Path | None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="big_trcm-", dir=parent)).resolve()
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def put(self, values: np.ndarray) -> ScratchArray:
        # A fresh name each time, so that a task that runs twice never rewrites a file in use.
        path = self.path / uuid.uuid4().hex
        path.write_bytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        return ScratchArray(str(path), values.dtype, values.shape)
