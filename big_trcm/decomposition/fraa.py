"""`fraa` and `ifraa`: filling gaps so that a matrix comes close to a low rank."""

import math
import os
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.data.access import checked_output
from big_trcm.data.delivery import deliver
from big_trcm.data.holdout import validation_curve
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout, tall_layout
from big_trcm.data.results import Filled, shape_text
from big_trcm.data.resuming import resuming
from big_trcm.data.survey import survey
from big_trcm.decomposition.costs import fraa_costs
from big_trcm.decomposition.fraa_clusters import complete_clusters
from big_trcm.decomposition.fraa_completion import RTOL, Settings, complete
from big_trcm.decomposition.fraa_selection import Validation, sample_rows
from big_trcm.engine.blocks import cache
from big_trcm.engine.costs import admit
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.engine.threads import serial_blas
from big_trcm.linalg.checking import check_seed, is_count
from big_trcm.linalg.stopping import check_stopping, warn_unconverged
from big_trcm.storage.locations import Location


@dataclass(frozen=True, eq=False)
class Completion(Filled):
    """The data with its gaps filled from a low-rank fit.

    Attributes
    ----------
    filled : array
        Of the input's kind, shape and labels. Wholly missing rows and columns stay NaN.
    rank, n_clusters, cluster_rank : int
        As given or chosen. The last is the rank within each cluster.
    clusters : numpy.ndarray or None
        The cluster of each line of the longer side, or -1 for an empty one.
    validation_rmse : float or None
        The error on held-out cells, if anything was chosen on them.
    validation_curve : pandas.DataFrame or None
        That ``rmse`` for each rank that was tried, before any clustering.
    underdetermined_rows, underdetermined_columns : numpy.ndarray
        The positions of the lines with fewer observed cells than the rank.
    converged, n_iter
        How the slowest fit ended.
    n_passes : int
        Passes over the data or its decoded copy.

    Examples
    --------
    >>> fraa([[1, 2, 3], [2, np.nan, 6], [3, 6, 9], [4, 8, 12]], rank=1)
    Completion(4 × 3, rank=1)
    """

    filled: Any
    rank: int
    n_clusters: int
    cluster_rank: int
    clusters: np.ndarray | None
    validation_rmse: float | None
    underdetermined_rows: np.ndarray
    underdetermined_columns: np.ndarray
    converged: bool
    n_iter: int
    n_passes: int
    validation_curve: pd.DataFrame | None = None

    def __repr__(self) -> str:
        return self._summary(
            shape_text(self.filled.shape),
            f"rank={self.rank}",
            f"{self.n_clusters} clusters of rank {self.cluster_rank}"
            if self.n_clusters > 1
            else None,
            None if self.validation_rmse is None else f"validation_rmse={self.validation_rmse:.4g}",
        )


def fraa(
    x: Any,
    rank: int | None = None,
    *,
    ridge: float = 1.0,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = RTOL,
    max_iter: int = 1000,
    progress: bool | None = None,
) -> Completion:
    """Fill gaps by Friedland's fixed-rank approximation algorithm.

    It minimizes the sum of the squared singular values beyond the first ``rank``, over the missing
    cells. Observed cells come back unchanged.

    Parameters
    ----------
    x : array-like, path or URL
        NaN marks a gap.
    rank : int, optional
        Less than the shorter side. Nothing is centered, so a mean takes one component. By default
        it is chosen on held-out cells.
    ridge : float
        Shrinks each line's coefficients by this many times the ratio of noise to signal, which
        steadies lines with few cells and vanishes on noiseless data. Zero gives plain FRAA.
    seed : int
        Draws the starting vectors and the held-out cells.
    rtol, max_iter
        Stop when a step would gain less than ``rtol`` of the squared residual. Stopping at
        ``max_iter`` instead gives a `ConvergenceWarning`.
    dim, variable, out, overwrite, memory, scratch, checkpoint, progress
        As in `impute`.

    Returns
    -------
    Completion

    Notes
    -----
    The input is read once. Each iteration is one pass over a decoded copy, in memory or scratch.

    Examples
    --------
    >>> fraa([[1, 2, 3], [2, np.nan, 6], [3, 6, 9], [4, 8, np.nan]], rank=1).filled.round(6)
    array([[ 1.,  2.,  3.],
           [ 2.,  4.,  6.],
           [ 3.,  6.,  9.],
           [ 4.,  8., 12.]])
    """
    return _run("fraa", dict(locals()) | {"n_clusters": 1})


def ifraa(
    x: Any,
    rank: int | None = None,
    n_clusters: int | None = None,
    *,
    ridge: float = 1.0,
    dim: Dim = None,
    variable: Hashable | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    checkpoint: Location | None = None,
    seed: int = 0,
    rtol: float = RTOL,
    max_iter: int = 1000,
    progress: bool | None = None,
) -> Completion:
    """Fill gaps by `fraa`, cluster the lines of the longer side, and run it again in each cluster.

    Parameters
    ----------
    x : array-like, path or URL
        NaN marks a gap.
    rank : int, optional
        The rank of both stages. By default each is chosen on held-out cells.
    n_clusters : int, optional
        For k-means. By default it is chosen on held-out cells, and may be 1. A cluster with too
        little data for a fit of its own keeps the first stage's values.
    ridge, seed, rtol, max_iter, dim, variable, out, overwrite
        As in `fraa`.
    memory, scratch, checkpoint, progress
        As in `fraa`.

    Returns
    -------
    Completion

    Examples
    --------
    >>> x = np.vstack([np.outer(range(10, 20), [1, 2, 3]), np.outer(range(10, 20), [-3, 1, -1])])
    >>> x = np.where(x == 24, np.nan, x)
    >>> ifraa(x, rank=1, n_clusters=2).filled[2].round(6)
    array([12., 24., 36.])
    """
    return _run("ifraa", dict(locals()))


def _run(function: str, call: dict[str, Any]) -> Completion:
    """``call`` holds the arguments of `ifraa`."""
    rank, n_clusters, out, overwrite = itemgetter("rank", "n_clusters", "out", "overwrite")(call)
    settings = Settings(call["ridge"], call["rtol"], call["max_iter"], call["seed"])
    data = as_labelled(call["x"], variable=call["variable"])
    given = matrix_layout(data, call["dim"])
    _check(given.matrix_shape, rank, n_clusters, settings)
    output = checked_output(out, overwrite, data.sources)
    layout, turn = tall_layout(given)

    # The products are too thin to gain from BLAS threads, which spin between them.
    with (
        Engine(call["memory"], call["scratch"], call["progress"]) as engine,
        resuming(engine, function, data, call),
        serial_blas(),
    ):
        admit(engine, fraa_costs, data, layout, rank, n_clusters, settings.max_iter, bool(output))
        blocks = row_blocks(engine, data.values, layout, data.dtype)
        blocks = blocks if blocks.shelves else cache(engine, blocks)
        found = survey(engine, blocks)
        counts = (found.row_counts, found.column_counts)[turn]
        _check(tuple(map(np.count_nonzero, counts)), rank, n_clusters, settings)
        if rank is None or n_clusters != 1:
            sample = sample_rows(engine, blocks, found, settings.seed)
        if rank is None or n_clusters is None:
            choose = partial(_choose, Validation.of(engine, sample, settings), rank, n_clusters)
            rank, n_clusters, inner, error, by_rank = engine.stages.once("choosing", choose)
            curve = validation_curve("rank", by_rank.items())
        else:
            inner, error, curve = rank, None, None
        fits = [complete(engine, blocks, found, rank, settings)]
        labels, filled = None, fits[0].filled(blocks)
        if n_clusters > 1:
            done = complete_clusters(engine, blocks, sample, fits[0], n_clusters, inner, settings)
            labels, fits, filled = done.labels, done.fits, done.filled
        delivered = deliver(engine, data, filled, layout, output)

    slowest = max(fits, key=lambda fit: (not fit.converged, fit.n_iter))
    if not slowest.converged:
        warn_unconverged("The completion", slowest.n_iter, slowest.change, settings.rtol, 3)
    return Completion(
        filled=delivered,
        rank=int(rank),
        n_clusters=int(n_clusters),
        cluster_rank=int(inner),
        clusters=labels,
        validation_rmse=error,
        underdetermined_rows=np.flatnonzero(counts[0] < inner),
        underdetermined_columns=np.flatnonzero(counts[1] < inner),
        converged=slowest.converged,
        n_iter=slowest.n_iter,
        n_passes=engine.n_passes,
        validation_curve=curve,
    ).read_from(data.sources)


def _choose(
    validation: Validation, rank: int | None, n_clusters: int | None
) -> tuple[int, int, int, float | None, dict[int, float]]:
    overall = inner = rank or validation.best_rank()
    if n_clusters != 1:
        ranks = [rank] if rank else sorted({-(-overall // part) for part in (1, 2, 4)})[::-1]
        n_clusters, inner = validation.best_clusters(overall, n_clusters, ranks)
    error = validation.error(overall, n_clusters, inner)
    return overall, n_clusters, inner, None if math.isnan(error) else error, validation.by_rank


def _check(shape: tuple[int, ...], rank: Any, n_clusters: Any, settings: Settings) -> None:
    check_stopping(settings.rtol, settings.max_iter)
    check_seed(settings.seed)
    if not (isinstance(settings.ridge, Real) and 0 <= settings.ridge < math.inf):
        raise ValueError(f"ridge={settings.ridge!r} must be a finite number, 0 or more.")
    size = f"{shape[0]} × {shape[1]}"
    if min(shape) < 2:
        raise ValueError(
            f"The rows and columns with data form a {size} matrix, but completion needs at least "
            "two of each. Check dim= and the mask."
        )
    for name, value, most in (
        ("rank", rank, min(shape) - 1),
        ("n_clusters", n_clusters, max(shape)),
    ):
        if value is not None and not is_count(value, most):
            raise ValueError(
                f"{name}={value!r} does not fit data in {size} rows and columns. Give a whole "
                f"number from 1 to {most}, or None to choose it on held-out cells."
            )
