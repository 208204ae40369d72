"""Finding the files of ratings that a path stands for, and opening them."""

import codecs
import contextlib
import glob
import json
import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

import fsspec
import pyarrow as pa

from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions

T = TypeVar("T")

_PARQUET = r"\.(parquet|parq|pq)"
_PACKED = r"(\.(gz|bz2|xz|zip))?"
# What MovieLens and the Netflix Prize ship beside their ratings.
_COMPANIONS = (
    r"(readme|license|checksums|movies?|tags?|links?|users|genome[-_](scores|tags)"
    r"|movie_titles|probe|qualifying)"
)
# What to take from a directory: the first of these that matches the name of any file.
_IN_DIRECTORY = (
    rf"(mv|combined_data)_\d+\.txt{_PACKED}",
    rf"u\.data{_PACKED}",
    rf"(?!{_COMPANIONS}\.).*({_PARQUET}|\.(csv|tsv|txt|dat){_PACKED})",
)


@dataclass(frozen=True)
class File:
    """A file at a URL or an absolute path. A link keeps its own name, which tells the format."""

    location: str
    size: int
    encoding: str | None = None
    storage_options: StorageOptions = field(default=None, repr=False)

    @property
    def shown(self) -> str:
        """The location for a message, which must not give away a password."""
        return locations.shown(self.location)

    @property
    def is_parquet(self) -> bool:
        return bool(re.search(f"{_PARQUET}$", self.location, re.IGNORECASE))

    @property
    def compression(self) -> str | None:
        return fsspec.utils.infer_compression(self.location)

    @property
    def is_plain(self) -> bool:
        """Whether it is uncompressed UTF-8, which can be read from any byte on."""
        with self._open_bytes() as stream:
            return not self.compression and self._codec(stream) == "utf-8"

    @contextlib.contextmanager
    def open_text(self) -> Iterator[IO[bytes]]:
        """The text as UTF-8 bytes."""
        with self._open_bytes() as stream:
            codec = self._codec(stream)
            try:
                yield pa.transcoding_input_stream(pa.PythonFile(stream, "r"), codec, "utf-8")
            except UnicodeError as error:
                raise ValueError(
                    f"{self.shown} is not {codec} text ({error}). Pass its encoding, "
                    "as in encoding='cp1252', or save it as CSV in UTF-8."
                ) from None

    @contextlib.contextmanager
    def open_parquet(self) -> Iterator[Any]:
        import pyarrow.parquet  # Slow to import, and seldom needed.

        with self._open_bytes() as stream:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)

    @contextlib.contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        fs, path = locations.filesystem(self.location, self.storage_options)
        try:
            with fs.open(path, "rb") as raw:
                if self.compression == "zip":
                    stream = self._only_member(zipfile.ZipFile(raw))
                else:
                    stream = fsspec.compression.compr[self.compression](raw, mode="r")
                with stream:
                    yield stream
        except (FileNotFoundError, PermissionError):
            raise
        except _DAMAGE as error:
            raise OSError(
                f"Cannot read {self.shown}, which is damaged or not what its name says: {error}"
            ) from error

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if _is_visible(name) and name[-1] != "/"]
        chosen = names if len(names) == 1 else _choose(names)
        if len(chosen) != 1:
            raise ValueError(f"{self.shown} holds {len(names)} files. Unpack it first.")
        return archive.open(chosen[0])

    def _codec(self, stream: IO[bytes]) -> str:
        """The one that was named, or else the Unicode form that the first bytes show."""
        start = stream.read(4)
        stream.seek(0)
        return codecs.lookup(self.encoding or json.detect_encoding(start).removesuffix("-sig")).name


_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowInvalid)


def find_files(
    paths: Iterable[Location], encoding: str | None, storage_options: StorageOptions
) -> list[File]:
    """The files that paths, directories and glob patterns stand for, each group in name order."""
    files = []
    for location in map(_absolute, paths):
        fs, path = locations.filesystem(location, storage_options)
        if fs.isdir(path):
            listed = fs.find(path, detail=True)
            names = _choose(name.removeprefix(f"{path}/") for name in listed)
            found = [f"{path}/{name}" for name in names]
        elif fs.exists(path):
            listed, found = {}, [path]
        else:
            listed = fs.glob(path, detail=True) if glob.has_magic(path) else {}
            found = sorted(name for name in listed if not fs.isdir(name))
        if not found:
            raise FileNotFoundError(
                f"There is no file of ratings at {locations.shown(location)}. Give a CSV, TSV or "
                "Parquet file, a directory of such files, or one from MovieLens or the Netflix "
                "Prize."
            )
        for name in found:
            info = listed.get(name, {})
            size = info["size"] if info and not info.get("islink") else fs.size(name)
            place = fs.unstrip_protocol(name) if locations.is_url(location) else name
            files.append(File(place, size or 0, encoding, fs.storage_options))
    return files


def _absolute(path: Location) -> str:
    local = Path(path).expanduser()
    return str(local.absolute()) if local.is_file() else locations.resolve(path)


def describe(files: Sequence[File]) -> str:
    more = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
    return files[0].shown + more


def grouped(items: Sequence[T], sizes: Sequence[int], most: int) -> list[list[T]]:
    """Consecutive items in groups of at most this size, unless one alone is larger."""
    groups: list[list[T]] = []
    room = -1
    for item, size in zip(items, sizes, strict=True):
        if size > room:
            groups.append([])
            room = most
        groups[-1].append(item)
        room -= size
    return groups


def _choose(names: Iterable[str]) -> list[str]:
    visible = sorted(filter(_is_visible, names))
    for pattern in _IN_DIRECTORY:
        if chosen := [n for n in visible if re.fullmatch(pattern, posixpath.basename(n), re.I)]:
            return chosen
    return []


def _is_visible(name: str) -> bool:
    return not any(part.startswith((".", "_")) for part in name.split("/"))
