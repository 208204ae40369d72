"""Finding NIfTI files, checking their headers, and decoding their volumes in order."""

import glob
import gzip
import importlib
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TypeAlias

import numpy as np

from big_trcm.storage.locations import Location, is_url

Paths: TypeAlias = Location | Iterable[Location]

_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}


def extra(name: str) -> ModuleType:
    """Import a module of the ``nifti`` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"NIfTI files need the package {name.partition('.')[0]}. "
            "Run `pip install 'big_trcm[nifti]'`."
        ) from error


def find_files(paths: Paths) -> list[str]:
    """Absolute paths in the order given, each pattern's matches in natural order.

    Links are not followed, since the two files of a pair find each other by name.
    """
    listed = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    found = [file for path in listed for file in _matches(path)]
    if not found:
        raise ValueError("The list of files is empty. Check the search that produced it.")
    return found


def _matches(path: Any) -> list[str]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Needed the path of a file, but got an object of type {type(path).__name__}. "
            "Pass a path, a pattern or a flat list of them; save an image in memory first."
        )
    if is_url(os.fspath(path)):
        raise ValueError(f"{path} is a URL, but the file must be on a mounted disk. Download it.")
    given = Path(path).expanduser()
    if given.is_dir():
        raise IsADirectoryError(f"{given} is a directory. Give a pattern for the files in it.")
    if given.exists():
        return [str(given.absolute())]
    matches = set(glob.glob(str(given), recursive=True))  # noqa: PTH207
    if not matches:
        raise FileNotFoundError(f"No file matches {given.absolute()}. Check the spelling.")
    matches -= {re.sub(r"\.img(\.gz)?$", r".hdr\1", m) for m in matches if _is_half_a_pair(m)}
    return [str(Path(match).absolute()) for match in sorted(matches, key=_natural_order)]


def _is_half_a_pair(path: str) -> bool:
    return path.endswith((".img", ".img.gz"))


def _natural_order(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path)
    return [int(part) if k % 2 else part for k, part in enumerate(parts)], path


def open_image(source: Any) -> Any:
    """A nibabel image of real numbers, of which only the header has been read."""
    nibabel, image = extra("nibabel"), source
    if isinstance(source, str):
        unreadable = nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError
        try:
            image = nibabel.load(source)
        except (*unreadable, nibabel.wrapstruct.WrapStructError, EOFError, zlib.error) as error:
            raise ValueError(
                f"{source} is not a NIfTI file, or is truncated within its header ({error})."
            ) from error
    name = source if isinstance(source, str) else "The image"
    if not isinstance(image, nibabel.Nifti1Pair):
        raise ValueError(
            f"{name} is a {type(image).__name__}, but a NIfTI-1 or NIfTI-2 volume is needed. "
            "Convert it with nibabel."
        )
    if (kind := image.get_data_dtype().kind) not in "iuf":
        raise TypeError(
            f"{name} holds {'complex numbers' if kind == 'c' else 'RGB colors'}, but real numbers "
            "are needed. Save the part that you want as an image of its own."
        )
    return image


@dataclass(frozen=True)
class VolumeFile:
    """Where a file keeps its volumes and how they are encoded: all that a task needs of it."""

    path: str
    offset: int
    dtype: np.dtype
    n_cells: int
    n_volumes: int
    slope: float
    intercept: float
    #: The seconds between volumes, or NaN if the header does not state them.
    repetition_time: float

    @classmethod
    def of(cls, image: Any) -> "VolumeFile":
        """Describe an image on disk. A plain file that is too short is refused here."""
        stored, path = image.dataobj, image.file_map["image"].filename
        if min(image.shape) < 1 or sum(length > 1 for length in image.shape[3:]) > 1:
            raise ValueError(
                f"{path} has shape {image.shape}, but a volume or one series of volumes is needed."
            )
        step = float(image.header["pixdim"][4]) * _SECONDS.get(units(image.header)[1], math.nan)
        file = cls(
            path,
            int(stored.offset),
            stored.dtype,
            math.prod(image.shape[:3]),
            math.prod(image.shape[3:]),
            float(stored.slope),
            float(stored.inter),
            step if step > 0 and len(image.shape) > 3 else math.nan,
        )
        size = Path(path).stat().st_size
        if size < file.nbytes and not file.is_compressed:
            raise file._truncated(max(0, size - file.offset) // file.volume_bytes)
        return file

    @property
    def volume_bytes(self) -> int:
        return self.n_cells * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The length of the file once decompressed."""
        return self.offset + self.n_volumes * self.volume_bytes

    @property
    def is_compressed(self) -> bool:
        return not self.path.lower().endswith((".nii", ".img"))

    @property
    def is_gzipped(self) -> bool:
        return self.path.lower().endswith(".gz")

    def looks_truncated(self) -> bool:
        """Whether a gzip file's last bytes misstate its length, as also when it has many parts."""
        if not self.is_gzipped:
            return False
        with Path(self.path).open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - 4))
            return int.from_bytes(stream.read(), "little") != self.nbytes % 2**32

    def volumes(self, numbers: range) -> Iterator[np.ndarray]:
        """Yield consecutive volumes, flat and unscaled."""
        with self._open() as stream:
            stream.seek(self.offset + numbers.start * self.volume_bytes)
            for number in numbers:
                if len(stored := stream.read(self.volume_bytes)) < self.volume_bytes:
                    raise self._truncated(number)
                yield np.frombuffer(stored, self.dtype)
            # The checksum comes last, and is compared only by reading on to the end.
            while self.is_compressed and stream.read(2**16):
                pass

    def scaled(self, stored: np.ndarray) -> np.ndarray:
        """The values that stored numbers stand for."""
        if (self.slope, self.intercept) == (1, 0):
            return stored
        return stored * np.float64(self.slope) + self.intercept

    @contextmanager
    def _open(self) -> Iterator[Any]:
        damage = EOFError, gzip.BadGzipFile, extra("isal.isal_zlib").error
        try:
            with open_stream(self.path, "rb") as stream:
                yield stream
        except damage as error:
            raise ValueError(
                f"{self.path} is truncated or damaged ({error}). Copy or download it again."
            ) from error

    def _truncated(self, n_whole: int) -> ValueError:
        return ValueError(
            f"{self.path} is truncated: it holds {n_whole} whole volumes of the {self.n_volumes} "
            "that its header declares. Copy or download it again."
        )


def open_stream(path: str, mode: str) -> IO[bytes]:
    """Open a file according to its suffix. ISA-L handles gzip several times faster than zlib."""
    if path.lower().endswith(".gz"):
        return extra("isal.igzip").open(path, mode)
    return extra("nibabel.openers").ImageOpener(path, mode).fobj


def units(header: Any) -> tuple[str, str]:
    """The units of space and of time. Some programs write codes that stand for neither."""
    names, code = extra("nibabel.nifti1").unit_codes.label, int(header["xyzt_units"])
    return names.get(code & 0o7, "unknown"), names.get(code & 0o70, "unknown")
