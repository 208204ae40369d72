"""What every result can do: describe, plot and save itself, and be loaded."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import xarray as xr
import zarr

from big_trcm.data.lazy import sources_of
from big_trcm.data.loading import Loader
from big_trcm.data.saving import Saver
from big_trcm.engine.passes import Engine
from big_trcm.storage import locations
from big_trcm.storage.locations import Location, StorageOptions
from big_trcm.storage.output import Output
from big_trcm.storage.record import read_record, record_content

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plottable:
    """Something that `big_trcm.plot` has a picture for."""

    def plot(self, *panels: str, ax: Any = None, **options: Any) -> "Figure":
        """Draw this with matplotlib, and return the figure. See `big_trcm.plot.draw`."""
        # The pictures know every kind of result, and matplotlib is optional and slow to import.
        from big_trcm.plot import draw

        return draw(self, *panels, ax=ax, **options)


class Result(Plottable):
    """The base of every result: a frozen dataclass that can be saved.

    Its fields may be None, numbers, strings, numpy, Dask and sparse arrays, ``DataArray``,
    ``DataFrame`` and ``Index`` objects, and tuples, lists, string-keyed dicts and dataclasses of
    these. Fields with ``init=False`` are taken to be derived, and are not saved.
    """

    #: The field that `open_array` opens in a saved result that has several arrays.
    main_array: ClassVar[str | None] = None

    _inputs: ClassVar[tuple[str, ...]] = ()

    def read_from(self, sources: tuple[str, ...]) -> Self:
        """Note the stores that this was computed from, so that `save` never replaces them."""
        object.__setattr__(self, "_inputs", sources)
        return self

    def _summary(self, *facts: str | None) -> str:
        """A repr of one line, which never hides that an iteration stopped short."""
        stopped_short = None if getattr(self, "converged", True) else "not converged"
        return f"{type(self).__name__}({', '.join(filter(None, (*facts, stopped_short)))})"

    def save(
        self, location: Location, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Save to a Zarr store that `big_trcm.load` restores and xarray can open.

        Lazy arrays are streamed. The store appears whole or not at all.

        Parameters
        ----------
        location : path or URL
            Where to write.
        overwrite : bool
            Whether to replace a Zarr store that is there. One that this result came from is
            never replaced.
        storage_options : mapping, optional
            Passed to the fsspec file system of a URL.
        """
        output = Output(
            location, overwrite=overwrite, sources=_sources(self), storage_options=storage_options
        )
        with Engine() as engine, output.open() as group:
            write_result(engine, self, group)


@dataclasses.dataclass(frozen=True, eq=False)
class Filled(Result):
    """A result that holds filled data, and can stand in for it in numpy."""

    main_array = "filled"

    filled: Any

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self.filled), dtype, copy=copy)


def shape_text(shape: Iterable[int]) -> str:
    return " × ".join(f"{size:,}" for size in shape)


def write_result(engine: Engine, result: Result, group: zarr.Group) -> None:
    """Write a result to the group that `Output.open` yields.

    A field may be a Zarr array that was streamed into this group. It stays where it is, and
    loads as a Dask array.
    """
    saver = Saver(engine, group)
    record_content(group, saver.save(result, "") | {"main": result.main_array})
    group.update_attributes(saver.settings)


def load_result(
    location: Location, types: Iterable[type], *, storage_options: StorageOptions = None
) -> Any:
    """Load a saved result. Arrays that were lazy are lazy again, and read from the store.

    Parameters
    ----------
    location : path or URL
        A store that `Result.save` wrote.
    types : iterable of dataclasses
        The only classes that may be built. Nothing is imported, unpickled or evaluated.
    storage_options : mapping, optional
        Passed to the fsspec file system of a URL.

    Raises
    ------
    FileNotFoundError
        If there is no Zarr store at ``location``.
    ValueError
        If the store is no saved result, or has an unknown version or class.
    DamagedStoreError
        If it is unfinished, or a chunk is lost or corrupt.
    """
    location = locations.resolve(location)
    where = locations.shown(location)
    if not locations.holds_zarr(location, storage_options):
        raise FileNotFoundError(
            f"There is no Zarr store at {where}. Give the location that was passed to `save`."
        )
    group = zarr.open(locations.open_store(location, storage_options), mode="r")
    if isinstance(group, zarr.Group):
        content = (read_record(group) or {}).get("content", {})
        if content.get("type") == "dataclass":
            return Loader(group, types).load(content)
    raise ValueError(
        f"{where} holds arrays, not a saved result. Open it with `big_trcm.open_array`."
    )


def _sources(value: Any) -> Iterator[str]:
    """Yield the locations that the lazy parts of a value read from."""
    parts: Iterable[Any] = ()
    if isinstance(value, xr.DataArray):
        parts = [each.data for each in (value, *value.coords.values()) if each.chunks]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value) if field.init]
    elif isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
    yield from value._inputs if isinstance(value, Result) else sources_of(value)
    for part in parts:
        yield from _sources(part)
