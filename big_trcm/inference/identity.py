"""`identity_test`: whether the rows, or the columns, are uncorrelated and of equal variance.

One matrix has one spectrum, which both sides share, so its eigenvalues cannot tell which side is
correlated. Its singular vectors can: if one side's covariance is a multiple of the identity, that
side's vectors are uniformly random, whatever the other covariance is. The test simulates them.
"""

import os
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.stats

from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import Dim, matrix_layout, tall_layout
from big_trcm.data.results import Result
from big_trcm.data.survey import survey
from big_trcm.engine.blocks import RowBlocks, take_cells
from big_trcm.engine.layout import row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.linalg.checking import check_seed, is_count

_MOST_LINES = 512
_MOST_CELLS = 2**23
_MOST_VECTORS = 64
_BATCH_CELLS = 2**18
_FEWEST = 4


@dataclass(frozen=True, eq=False, repr=False)
class IdentityTest(Result):
    """The outcome of `identity_test`.

    Attributes
    ----------
    side : str
    p_value : float
        Of the whole test. It is at least ``1 / (n_simulations + 1)``.
    p_values : dict
        Of each kind of departure alone: "variances", "adjacent" lines, strong "pairs", and, if the
        other side is known to be the identity, the "spectrum".
    n_lines, n_samples : int
        How many lines of the tested side, and of the other, were used.
    n_simulations, n_passes : int

    Examples
    --------
    >>> walks = np.random.default_rng(0).normal(size=(60, 20)).cumsum(axis=1)
    >>> identity_test(walks, "columns", n_simulations=99).p_values["adjacent"]
    0.01
    """

    side: str
    p_value: float
    p_values: dict[str, float]
    n_lines: int
    n_samples: int
    n_simulations: int
    n_passes: int

    def __repr__(self) -> str:
        return f"IdentityTest({self.n_lines:,} {self.side}, p_value={self.p_value:.3g})"


def identity_test(
    x: Any,
    side: str,
    *,
    other: str = "unknown",
    n_simulations: int = 999,
    dim: Dim = None,
    variable: Hashable | None = None,
    memory: int | str | None = None,
    scratch: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> IdentityTest:
    """Test Σ = I or Δ = I, up to scale, for a normal matrix with row and column means.

    Parameters
    ----------
    x : path, URL or array-like
        Either the rows or the columns that have gaps are left out, whichever keeps more cells.
    side : {"rows", "columns"}
        Of a side longer than 512, the middle 512 lines are tested.
    other : {"unknown", "identity"}
        What the other side's covariance is. If it is unknown the test holds its size whatever it
        is, but cannot see a correlation that is spread evenly over all pairs of lines.
    n_simulations : int
    dim, variable, memory, scratch, seed, progress
        As in `impute`.

    Returns
    -------
    IdentityTest

    Examples
    --------
    >>> walks = np.random.default_rng(0).normal(size=(60, 20)).cumsum(axis=1)
    >>> identity_test(walks, "columns").p_value < 0.01 < identity_test(walks, "rows").p_value
    True
    """
    _check(side, other, n_simulations, seed)
    data = as_labelled(x, variable=variable)
    layout = matrix_layout(data, dim)
    tall, _ = tall_layout(layout)
    with Engine(memory, scratch, progress) as engine:
        blocks = row_blocks(engine, data.values, tall, data.dtype)
        lines = _complete_lines(engine, blocks, are_rows=(side == "rows") == (tall == layout))
    vectors, squares = _leading_vectors(lines)

    rng, (size, rank) = np.random.default_rng([seed, 3]), vectors.shape
    step = max(1, _BATCH_CELLS // size**2)
    counts = np.diff([*range(0, n_simulations, step), n_simulations])
    found = [_departures(vectors[None])]
    found += [_departures(_random_vectors(rng, count, size, rank)) for count in counts]
    statistics = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    statistics["adjacent"] = np.abs(statistics["adjacent"] - statistics["adjacent"].mean())
    if other == "identity":
        simulated = _wishart_spreads(rng, n_simulations, size - 1, lines.shape[1] - 1)
        statistics["spectrum"] = np.r_[squares @ squares / squares.sum() ** 2, simulated]

    # The data is one more draw among the simulations, so ranking all of them together is exact.
    tails = scipy.stats.rankdata(-np.array([*statistics.values()]), "max", axis=1) / (
        n_simulations + 1
    )
    evidence = np.log(tails).sum(axis=0)
    return IdentityTest(
        side,
        float(np.mean(evidence <= evidence[0])),
        dict(zip(statistics, tails[:, 0].tolist(), strict=True)),
        size,
        lines.shape[1],
        int(n_simulations),
        engine.n_passes,
    ).read_from(data.sources)


def _check(side: str, other: str, n_simulations: int, seed: int) -> None:
    check_seed(seed)
    if side not in ("rows", "columns"):
        raise ValueError(f"side={side!r} must be 'rows' or 'columns'.")
    if other not in ("unknown", "identity"):
        raise ValueError(f"other={other!r} must be 'unknown' or 'identity'.")
    if not is_count(n_simulations):
        raise ValueError(f"n_simulations={n_simulations!r} must be a whole number, at least 1.")


def _complete_lines(engine: Engine, blocks: RowBlocks, are_rows: bool) -> np.ndarray:
    """A matrix without gaps whose rows are lines of the tested side."""
    found, turn = survey(engine, blocks), 1 if are_rows else -1
    tested, others = (np.flatnonzero(found.row_counts), np.flatnonzero(found.column_counts))[::turn]
    tested = tested[max(len(tested) - _MOST_LINES, 0) // 2 :][:_MOST_LINES]
    others = others[:: 1 + len(tested) * len(others) // _MOST_CELLS]
    cells = take_cells(engine, blocks, *(tested, others)[::turn])
    lines = cells if are_rows else cells.T
    seen = ~np.isnan(lines)
    lines = max(lines[seen.all(axis=1)], lines[:, seen.all(axis=0)], key=np.size)
    if min(lines.shape) < _FEWEST:
        raise ValueError(
            f"The test needs {_FEWEST} complete lines on each side, but has {lines.shape[0]} and "
            f"{lines.shape[1]}. Pass a part of the data without gaps; fills would bias the test."
        )
    return lines.astype(float)


def _leading_vectors(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading left singular vectors after double centring, and all the squared values."""
    lines = lines / (np.abs(lines).max() or 1)
    lines -= lines.mean(axis=0)
    lines -= lines.mean(axis=1, keepdims=True)
    squares, vectors = np.linalg.eigh(lines @ lines.T)
    # Beyond the numerical rank the vectors would follow the rounding, not the data.
    least = max(1e-12 * squares[-1], 1e-28 * lines.size)
    rank = min(int((squares > least).sum()), _MOST_VECTORS)
    if not rank:
        raise ValueError("Row and column means explain the data entirely, leaving nothing to test.")
    return vectors[:, : -rank - 1 : -1], squares


def _random_vectors(rng: np.random.Generator, count: int, size: int, rank: int) -> np.ndarray:
    noise = rng.standard_normal((count, size, rank))
    return np.linalg.qr(noise - noise.mean(axis=1, keepdims=True))[0]


def _departures(vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Statistics of a covariance with these eigenvectors and evenly falling eigenvalues.

    With the data's own eigenvalues, a few strong factors on the other side would drown the rest.
    """
    _, size, rank = vectors.shape
    matrices = (vectors * np.linspace(1, 0, rank, endpoint=False)) @ vectors.mT
    variances = np.diagonal(matrices, axis1=1, axis2=2).copy()
    adjacent = np.diagonal(matrices, 1, axis1=1, axis2=2).mean(axis=1)
    matrices += variances.mean() / (size - 1)  # Centring alone makes covariances this negative.
    matrices[:, range(size), range(size)] = 0
    matrices *= matrices
    pairs = np.einsum("nij,nij->n", matrices, matrices)
    return {"variances": variances.var(axis=1), "adjacent": adjacent, "pairs": pairs}


def _wishart_spreads(rng: np.random.Generator, count: int, *shape: int) -> np.ndarray:
    """Draws of tr(S²) / tr(S)² for white noise of this shape, from its bidiagonal form."""
    short, long = sorted(shape)
    diagonal = rng.chisquare(long - np.arange(short), (count, short))
    below = rng.chisquare(short - np.arange(1, short), (count, short - 1))
    totals = diagonal + np.pad(below, ((0, 0), (1, 0)))
    squares = np.vecdot(totals, totals) + 2 * np.vecdot(diagonal[:, :-1], below)
    return squares / totals.sum(axis=1) ** 2
