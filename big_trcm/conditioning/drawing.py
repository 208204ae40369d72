"""Draws from a known model in blocks: of all cells, or of the gaps given the rest.

A draw of all cells is white noise, colored along each axis. Adding the conditional mean of what
the data differs from it by makes it an exact draw of the gaps (Matheron's rule).

Draws of a small array go side by side in batches, as more columns. The noise is keyed by draw and
cell, so neither that nor the blocks change a draw.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from big_trcm.conditioning.blockwise import fill_residuals
from big_trcm.conditioning.known import Known
from big_trcm.conditioning.means import subtract
from big_trcm.conditioning.transforming import apply_along_axes
from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.matrix import Dim
from big_trcm.engine.blocks import RowBlocks, cache, regroup, split_rows
from big_trcm.engine.generated import placeholder
from big_trcm.engine.handles import Deferred
from big_trcm.engine.layout import Layout
from big_trcm.engine.passes import Engine
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.conjugate_gradients import Solution
from big_trcm.linalg.noise import normal_at
from big_trcm.linalg.operators import Identity
from big_trcm.linalg.roots import coloring
from big_trcm.storage.locations import Location

_BATCH_CELLS = 2**18
# With one stream, drawing the gaps of a sample with the sample's seed would give back the sample.
_OF_ALL_CELLS, _OF_GAPS = (0, 1), (0, 2)


def sample(
    like: Any,
    covariances: Sequence[Any],
    *,
    mean: Any = 0.0,
    dim: Dim = None,
    n: int | None = None,
    seed: int = 0,
    dtype: DTypeLike = np.float64,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Any:
    """Draw from ``N(mean, kron(*covariances))``.

    Parameters
    ----------
    like : array-like, path or URL
        Gives the draws their shape, kind and labels. Its values are not read.
    covariances, mean, dim, out, overwrite, memory, scratch, progress
        As in `conditional_mean`. A cell whose mean is NaN is NaN.
    n : int, optional
        Stack this many draws along a leading axis, ``draw``. More draws extend fewer.
    seed : int
    dtype : float32 or float64

    Examples
    --------
    >>> draws = sample(np.empty((1, 2)), [[[1.0]], [[1.0, 0.8], [0.8, 1.0]]], n=10_000)
    >>> np.cov(draws[:, 0].T).round(1)
    array([[1. , 0.8],
           [0.8, 1. ]])
    """
    check_draws(n, seed)
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype={dtype!r} must be float32 or float64.")
    data, dtype = as_labelled(like), np.dtype(dtype)
    output = checked_output(out, overwrite, data.sources)
    known = Known.of(data, covariances, mean, dim)
    n_rows, width = known.layout.matrix_shape
    with Engine(memory, scratch, progress) as engine:
        engine.check_scratch(2 * (n or 1) * n_rows * width * dtype.itemsize)
        groups = split_rows(np.arange(n_rows), engine.plan.block_bytes // (8 * width))
        means = [known.mean.rows(rows) for rows in groups]
        batches = [
            free.deferred(_add_mean, means)
            for free in _free_draws(engine, known, groups, n or 1, (seed, *_OF_ALL_CELLS), dtype)
        ]
        unread = replace(data, values=placeholder(data.shape))
        like, layout = with_draws(unread, known.layout, n)
        return deliver(engine, like, _stacked(batches, width), layout, output)


def draw_blocks(
    engine: Engine,
    blocks: RowBlocks,
    n_gaps: int,
    known: Known,
    n: int,
    seed: int,
    dtype: np.dtype,
    *,
    rtol: float,
    max_iter: int,
) -> Solution[RowBlocks]:
    """``n`` completions of the blocks, one below the other, in ``dtype``."""
    n_rows, width = blocks.shape
    engine.check_scratch(n_rows * width * (2 * n * dtype.itemsize + 4 * 8))
    first, *others = known.safe_factors
    means = [known.mean.rows(rows) for rows in blocks.rows]
    batches = []
    for free in _free_draws(engine, known, blocks.rows, n, (seed, *_OF_GAPS), np.dtype(float)):
        count, wide = free.shape[1] // width, replace(blocks, shape=free.shape)
        solution = fill_residuals(
            engine,
            wide.deferred(_difference, means, free.handles),
            max(n_gaps, 1) * count,
            [first, Identity(count), *others],
            rtol=rtol,
            max_iter=max_iter,
        )
        shifts = regroup(engine, solution.value, blocks.rows)
        drawn = wide.deferred(_complete, means, free.handles, shifts.handles, [dtype] * len(means))
        batches.append(solution.with_value(cache(engine, replace(drawn, dtype=dtype))))
    joined = Solution.joined(batches)
    return joined.with_value(_stacked(joined.value, width))


def check_draws(n: int | None, seed: int) -> None:
    check_seed(seed)
    if n is not None and not is_count(n):
        raise ValueError(f"The number of draws must be a whole number, at least 1, not {n!r}.")


def with_draws(x: Labelled, layout: Layout, n: int | None) -> tuple[Labelled, Layout]:
    """The labels and the layout of ``n`` such arrays, whose rows are stacked."""
    if n is None:
        return x, layout
    name, shape = "draw", (int(n), *x.shape)
    while name in (*x.dims, *x.coords, x.name):
        name += "_"
    stacked = replace(
        x,
        values=placeholder(shape),
        dims=(name, *x.dims),
        indexes=(pd.RangeIndex(n, name=name), *x.indexes),
        kind="array" if x.kind == "array" else "DataArray",
    )
    rows, columns = (tuple(a + 1 for a in axes) for axes in (layout.row_axes, layout.column_axes))
    return stacked, Layout(shape, (0, *rows), columns)


def _free_draws(
    engine: Engine,
    known: Known,
    groups: Sequence[np.ndarray],
    n: int,
    key: tuple[int, ...],
    dtype: np.dtype,
) -> Iterator[RowBlocks]:
    """Batches of draws with mean zero, in blocks of these rows."""
    n_rows, width = shape = known.layout.matrix_shape
    roots = [coloring(factor) for factor in known.factors]
    cells = engine.stages.fixed("batches", min(_BATCH_CELLS, engine.plan.block_bytes // 8))
    step = max(1, cells // (n_rows * width))
    for start in range(0, n, step):
        draws = np.arange(start, min(start + step, n))
        noise = [Deferred(_noise, (rows, draws, shape, key, dtype)) for rows in groups]
        white = RowBlocks((n_rows, len(draws) * width), dtype, groups, noise)
        yield apply_along_axes(engine, white, roots)


def _stacked(batches: list[RowBlocks], width: int) -> RowBlocks:
    """Draws that lie side by side, as one matrix with each draw below the last."""
    n_rows, done = batches[0].shape[0], 0
    groups, handles = [], []
    for batch in batches:
        draws = done + np.arange(batch.shape[1] // width)
        groups += [(rows[:, None] + draws * n_rows).ravel() for rows in batch.rows]
        handles += [Deferred(np.reshape, (handle, (-1, width))) for handle in batch.handles]
        done += len(draws)
    shelves = tuple(shelf for batch in batches for shelf in batch.shelves)
    return RowBlocks((done * n_rows, width), batches[0].dtype, groups, handles, shelves)


def _noise(
    rows: np.ndarray,
    draws: np.ndarray,
    shape: tuple[int, int],
    key: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    starts = (rows[:, None] + draws * shape[0]) * shape[1]
    noise = normal_at(starts[:, :, None] + np.arange(shape[1]), *key)
    return noise.astype(dtype, copy=False).reshape(len(rows), -1)


def _add_mean(free: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return (free + _repeated(mean, free)).astype(free.dtype, copy=False)


def _difference(block: np.ndarray, mean: np.ndarray, free: np.ndarray) -> np.ndarray:
    return _repeated(subtract(block, mean), free) - free


def _complete(
    block: np.ndarray, mean: np.ndarray, free: np.ndarray, shift: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    block = _repeated(block, free)
    with np.errstate(invalid="ignore"):  # A signalling NaN is a gap like any other.
        return np.where(np.isnan(block), _add_mean(free + shift, mean), block).astype(dtype)


def _repeated(block: np.ndarray, like: np.ndarray) -> np.ndarray:
    return block if block.shape == like.shape else np.tile(block, like.shape[1] // block.shape[1])
