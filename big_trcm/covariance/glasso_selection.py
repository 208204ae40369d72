"""Choosing the penalty of the graphical lasso, by EBIC or by cross-validation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse

from big_trcm.covariance.edge_search import Banded
from big_trcm.covariance.glasso_data import StreamedMoments, places_in
from big_trcm.covariance.glasso_fitting import Fit, Moments, Settings, fit_path
from big_trcm.covariance.pairwise import Panel
from big_trcm.covariance.standardizing import paired_products
from big_trcm.engine.blocks import split_rows
from big_trcm.engine.handles import Deferred

Scores = Callable[[Sequence[float]], list[float]]

_RATIO = 0.75
_STEPS_PER_RUN, _MOST_RUNS = 4, 10
_PATIENCE = 2
_FEWEST_IN_FOLD = 2


def score_candidates(
    scores: Scores, candidates: Sequence[float] | None, variances: np.ndarray
) -> pd.DataFrame:
    """Score the candidates or else, from a penalty that allows no edge, ever smaller ones.

    Small penalties are the slow ones, so the descent ends soon after the scores turn.
    """
    if candidates is not None:
        return pd.DataFrame({"alpha": candidates, "score": scores(candidates)})
    top = np.sqrt(np.sort(variances)[-2:]).prod()
    grid = top * _RATIO ** np.arange(_STEPS_PER_RUN * _MOST_RUNS)
    found: list[float] = []
    for run in np.split(grid, _MOST_RUNS):
        found += scores(run.tolist())
        if np.argmin(found) < len(found) - _PATIENCE:
            break
    return pd.DataFrame({"alpha": grid[: len(found)], "score": found})


def ebic_scores(moments: Moments, settings: Settings, n_samples: int, gamma: float) -> Scores:
    """Foygel and Drton's criterion: −2 log-likelihood + edges × (log n + 4γ log p)."""
    size = len(moments.variances)
    price = math.log(n_samples) + 4 * gamma * math.log(size)

    def score(fit: Fit) -> float:
        parts = fit.exact, fit.factor
        deviance = n_samples * sum(part.trace - part.log_determinant for part in parts)
        exact, regressed = (np.count_nonzero(p.entries[0] != p.entries[1]) for p in parts)
        return float(deviance + price * (exact / 2 + regressed))

    return lambda alphas: list(map(score, fit_path(moments, alphas, settings)))


def held_out_scores(moments: StreamedMoments, settings: Settings, n_folds: int) -> Scores:
    """The mean over folds of tr(SΘ) − log |Θ|, with S from the fold and Θ from the others."""
    length, search = len(moments.columns), moments.search
    if length < n_folds * _FEWEST_IN_FOLD:
        raise ValueError(
            f"n_folds={n_folds} needs {n_folds * _FEWEST_IN_FOLD} samples, but there are {length}. "
            "Lower n_folds, or use alpha='ebic'."
        )
    fold_of = (np.random.default_rng([settings.seed, 2]).permutation(length) % n_folds)[
        moments.columns
    ]
    tasks = list(zip(search.bands[-1].tiles))
    shapes = search.engine.map(np.shape, tasks, label="splitting", peak_bytes=search.peak_bytes)
    cuts = np.cumsum([width for _, width in shapes])[:-1]
    folds = []
    for fold in range(n_folds):
        kept = _with_columns(moments, fold_of != fold, cuts)
        train = StreamedMoments.of_samples(search.engine, kept, search.rule.correlation)
        # Held-out samples are centred and scaled as the others were.
        held = _with_columns(moments, fold_of == fold, cuts)
        folds.append(
            (train, StreamedMoments(replace(train.search, bands=held.bands), held.columns))
        )

    def scores(alphas: Sequence[float]) -> list[float]:
        losses = [_losses(fit_path(train, alphas, settings), test) for train, test in folds]
        return np.mean(losses, axis=0).tolist()

    return scores


def _with_columns(moments: StreamedMoments, wanted: np.ndarray, cuts: np.ndarray) -> Banded:
    chosen = [np.flatnonzero(part) for part in np.split(wanted, cuts)]
    bands = []
    for band in moments.search.bands:
        pairs = zip(band.tiles, chosen, strict=True)
        tiles = [Deferred(np.take, (tile, within, 1)) for tile, within in pairs if len(within)]
        bands.append(replace(band, tiles=tiles))
    return Banded(bands, moments.columns[wanted], moments.search.peak_bytes)


def _losses(fits: list[Fit], test: StreamedMoments) -> list[float]:
    size = len(test.variances)
    factors = [fit.factor.matrix(size) for fit in fits]
    precisions = [
        f.exact.matrix(size) + root.T @ root for f, root in zip(fits, factors, strict=True)
    ]
    needed = scipy.sparse.triu(sum(map(abs, precisions)), format="coo")
    parts = split_rows(np.column_stack(needed.coords), test.height**2)
    values = np.concatenate(list(test.map_groups(_mean_products, parts, label="validating")))
    # Each entry above the diagonal stands for two.
    values *= 1 + (needed.row != needed.col)
    held_out = scipy.sparse.csr_array((values, needed.coords), shape=needed.shape)
    return [
        (held_out * precision).sum() - fit.exact.log_determinant - fit.factor.log_determinant
        for fit, precision in zip(fits, precisions, strict=True)
    ]


def _mean_products(panel: Panel, pairs: np.ndarray) -> np.ndarray:
    """The mean product of the deviations of each pair of lines, over what both have."""
    first, second = places_in(panel, pairs).T.copy()
    total, count = np.zeros((2, len(pairs)))
    for tile in panel.band:
        total += paired_products(tile, panel.moments, tile, panel.moments, (first, second))
        count += tile.shape[1]
        if (gaps := np.isnan(tile)).any():
            for word in np.packbits(gaps, axis=1).T:
                count -= np.bitwise_count(word[first] | word[second])
    return total / np.maximum(count, 1) * panel.scale[first] * panel.scale[second]
