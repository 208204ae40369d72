"""Generated ratings with the skew of the Netflix Prize's, and a known noise floor."""

import math
import operator
import os
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from big_trcm.data.access import checked_output
from big_trcm.data.ratings.batches import Batch, Source
from big_trcm.data.ratings.building import build, partition_edges
from big_trcm.data.ratings.partition import Partition
from big_trcm.data.ratings.population import FIRST_DAY, N_DAYS, Population
from big_trcm.data.ratings.store import Ratings
from big_trcm.engine.handles import Deferred, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.storage.locations import Location, is_url, resolve
from big_trcm.storage.output import Output

_TASK_BYTES = 128


@dataclass(frozen=True, eq=False)
class GeneratedRatings:
    """What `generate_ratings` made.

    Attributes
    ----------
    ratings : Ratings or None
        None if the ratings were written to ``files``.
    noise_floor : float
        The RMSE of the true conditional mean over all the ratings. No model can expect less.
    files : tuple of Path

    Examples
    --------
    >>> generate_ratings((30, 20), 200, rank=2).ratings.shape
    (30, 20)
    """

    ratings: Ratings | None
    noise_floor: float
    files: tuple[Path, ...] = ()

    def __repr__(self) -> str:
        made = self.ratings or f"{len(self.files)} files"
        return f"GeneratedRatings({made}, noise_floor={self.noise_floor:.4f})"


def generate_ratings(
    shape: tuple[int, int],
    n_ratings: int,
    *,
    rank: int = 32,
    seed: int = 0,
    store: Location | None = None,
    overwrite: bool = False,
    directory: Location | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> GeneratedRatings:
    """Generate dated ratings of 1 to 5 stars, as skewed as those of the Netflix Prize.

    Users and films have biases and tastes, each user has their own noise, and users tend to rate
    the films that they will like. Ids count from 1, and every user and film has a rating.

    Parameters
    ----------
    shape : (int, int)
        The numbers of users and films. The Netflix Prize had 480,189 and 17,770.
    n_ratings : int
        From the longer side's length up to half of the cells.
    rank : int
        The number of tastes. The variance of the ``k``-th falls as ``1 / k``.
    seed : int
        With the three above, settles every rating.
    store, overwrite
        As in `read_ratings`.
    directory : path, optional
        Write text files in the Netflix Prize's layout to this new or empty directory, in place
        of making a `Ratings`. They appear all together or not at all.
    memory, scratch, progress
        As everywhere.

    Returns
    -------
    GeneratedRatings

    Examples
    --------
    >>> made = generate_ratings((300, 80), 5000, rank=4)
    >>> made.ratings
    Ratings(300 × 80, 5,000 ratings, with times)
    >>> 0.6 < made.noise_floor < 0.8
    True
    """
    _check_size(shape, n_ratings, rank)
    if store is not None and directory is not None:
        raise ValueError("Both store= and directory= were given; choose one.")
    output = checked_output(store, overwrite)
    target = None if directory is None else _free_directory(directory)
    with Engine(memory, scratch, progress) as engine:
        table_bytes = 2 * sum(shape) * (4 * rank + 32)
        engine.plan.concurrency(table_bytes, "generating ratings")
        drawn = Population.draw(shape, n_ratings, rank, seed)
        shelf = engine.shelf(table_bytes // 2)
        edges = partition_edges(drawn.films["count"])
        groups = [range(*span) for span in pairwise(edges.tolist())]
        largest = int(np.add.reduceat(drawn.films["count"], edges[:-1]).max())
        job = _Job(engine, _shelved(drawn, shelf), groups, _TASK_BYTES * largest + table_bytes)
        del drawn
        if target:
            files, squares = job.write_files(target)
            return GeneratedRatings(None, math.sqrt(squares / n_ratings), files)
        ratings, squares = job.build_ratings(shape, n_ratings, output)
        return GeneratedRatings(ratings, math.sqrt(squares / n_ratings))


@dataclass(frozen=True, eq=False)
class _Job:
    """Each task rates a group of films. Both methods also return the sum of squared noise."""

    engine: Engine
    population: Deferred
    groups: list[range]
    peak_bytes: int

    def build_ratings(
        self, shape: tuple[int, int], n_ratings: int, output: Output | None
    ) -> tuple[Ratings, float]:
        handles = [Deferred(Population.rate, (self.population, films)) for films in self.groups]
        labels = (
            pd.RangeIndex(1, shape[0] + 1, name="user"),
            pd.RangeIndex(1, shape[1] + 1, name="movie"),
        )
        source = Source(handles, "the generator", n_ratings, self.peak_bytes, labels=labels)
        ratings = build(self.engine, source, output=output)
        tasks = [
            (self.population, handle, lines.start, ratings.by_rows)
            for lines, handle in ratings.without_times().partitions
        ]
        return ratings, self.engine.reduce(
            _squared_noise, tasks, operator.add, label="measuring noise", peak_bytes=self.peak_bytes
        )

    def write_files(self, target: Path) -> tuple[tuple[Path, ...], float]:
        names = [f"combined_data_{k + 1:05}.txt" for k in range(len(self.groups))]
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", target.parent) as holder:
            draft = Path(holder, "files")
            draft.mkdir()
            tasks = [
                (self.population, films, draft / name)
                for films, name in zip(self.groups, names, strict=True)
            ]
            squares = self.engine.reduce(
                _write_file, tasks, operator.add, label="writing files", peak_bytes=self.peak_bytes
            )
            draft.rename(target)
        return tuple(target / name for name in names), squares


def _shelved(population: Population, shelf: Shelf) -> Deferred:
    return Deferred(Population, tuple(map(shelf.put, vars(population).values())))


def _check_size(shape: tuple[int, int], n_ratings: int, rank: int) -> None:
    numbers = (*np.atleast_1d(shape), n_ratings, rank)
    if len(numbers) != 4 or not all(isinstance(n, int | np.integer) and n > 0 for n in numbers):
        raise ValueError(
            f"Got shape={shape!r}, n_ratings={n_ratings!r} and rank={rank!r}; the shape must be "
            "two positive integers, and the others one each."
        )
    if not max(shape) <= n_ratings <= math.prod(shape) // 2:
        raise ValueError(
            f"n_ratings={n_ratings:,} does not fit the shape {shape}: every row and column needs "
            f"a rating, and at most half of the cells may have one. Choose {max(shape):,} to "
            f"{math.prod(shape) // 2:,}."
        )


def _free_directory(directory: Location) -> Path:
    if is_url(location := resolve(directory)):
        raise ValueError(f"directory={directory!r} must be on a mounted disk.")
    path = Path(location)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty directory. Choose another.")
    return path


def _squared_noise(
    population: Population, partition: Partition, first: int, by_rows: bool
) -> float:
    expected = population.expected(*partition.pairs(first, by_rows))
    return float(np.square(partition.values - expected).sum())


def _write_file(population: Population, films: range, path: Path) -> float:
    batch = population.rate(films)
    path.write_bytes(_netflix_text(batch))
    users, movies = (ids.distinct[ids.codes] - 1 for ids in (batch.rows, batch.columns))
    return float(np.square(batch.values - population.expected(users, movies)).sum())


def _netflix_text(batch: Batch) -> bytes:
    """Lay out the lines at a fixed width from tables of their parts, then drop the padding."""
    assert batch.times is not None
    dates = np.strings.add((FIRST_DAY + np.arange(N_DAYS)).astype("S10"), b"\n")
    lines = np.empty(len(batch.values), [("user", "S10"), ("stars", "S3"), ("date", "S11")])
    lines["user"] = batch.rows.distinct.astype("S10")[batch.rows.codes]
    lines["stars"] = np.array([b",%d," % stars for stars in range(6)])[batch.values]
    lines["date"] = dates[(batch.times - FIRST_DAY).astype(np.intp)]
    starts = np.searchsorted(batch.columns.codes, np.arange(len(batch.columns.distinct)))
    headings = [b"%d:\n" % film for film in batch.columns.distinct]
    return np.insert(lines.view("S24"), starts, headings).tobytes().translate(None, b"\0")
