"""Allen's comparison on 250 × 250 Netflix ratings, rerun on the densest block of MovieLens.

    python benchmarks/ratings_dense_block.py DATA_FOLDER | --toy

The block holds the most rated films, and the users who rated most of them. Ratings are hidden
until 74% or 95% of its cells are missing: for 74% in the pattern of other users, as in the talk,
and for 95% at random. The peers get the settings that did best on the hidden ratings.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import imputers
import numpy as np
import pandas as pd
from harness import row, table
from raters import generated, movielens

import big_trcm as bt


def kept_cells(everyone: np.ndarray, size: int, missing: float, patterned: bool) -> np.ndarray:
    """Which ratings of the first ``size`` users stay. Every user and film keeps one if it can."""
    rng, rated = np.random.default_rng(0), ~np.isnan(everyone)
    priority = rng.random((size, everyone.shape[1]))
    if patterned:
        priority += rated[rng.choice(len(rated), size, replace=False)]
    priority[~rated[:size]] = -1
    priority[(priority == priority.max(axis=0)) | (priority == priority.max(axis=1)[:, None])] = 3
    return rated[:size] & (priority > np.quantile(priority, missing))


def svd_settings(x: np.ndarray) -> Iterator[np.ndarray]:
    """Iterated truncation after the means. Stopping early is its only shrinkage."""
    center, missing = imputers.additive_means(x), np.isnan(x)
    for rank in (1, 2, 4, 8):
        fit = np.zeros_like(x)
        for _ in range(10):
            completed = np.where(missing, fit, x - center)
            vectors = np.linalg.eigh(completed.T @ completed)[1][:, -rank:]
            fit = completed @ vectors @ vectors.T
            yield center + fit


def knn_settings(x: np.ndarray) -> Iterator[np.ndarray]:
    yield from imputers.knn_settings(x)
    center = imputers.additive_means(x)
    yield imputers.knn(x - center, 50) + center


def ratings_model(x: np.ndarray) -> Iterator[np.ndarray]:
    rows, columns = np.nonzero(~np.isnan(x))
    frame = pd.DataFrame({"row": rows, "column": columns, "value": x[rows, columns]})
    answers = bt.fit_trcm(bt.read_ratings(frame)).predict(*np.indices(x.shape).reshape(2, -1))
    yield answers.prediction.to_numpy().reshape(x.shape)


METHODS = {
    "ratings model": ratings_model,
    "row and column means": lambda x: [imputers.additive_means(x)],
    "SVD": svd_settings,
    "soft-impute": imputers.soft_impute_settings,
    "KNN": knn_settings,
    "TRCM, L2": lambda x: [bt.impute(x, rows="l2", columns="l2").filled],
    "TRCM, L1": lambda x: [bt.impute(x, rows="l1", columns="l1").filled],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    if not (options.toy or options.folder):
        parser.error("give the data folder, or --toy")
    frame = generated((60, 30), 900) if options.toy else movielens(options.folder)
    size, cases = (12, [(0.4, True)]) if options.toy else (250, [(0.74, True), (0.95, False)])
    films = frame.column.value_counts().index[:size]
    block = frame[frame.column.isin(films)].pivot(index="row", columns="column", values="value")
    everyone = block.to_numpy(float)[np.argsort(-block.count(axis=1).to_numpy(), kind="stable")]
    truth = everyone[:size]
    for missing, patterned in cases:
        kept = kept_cells(everyone, size, missing, patterned)
        hidden, x = ~kept & ~np.isnan(truth), np.where(kept, truth, np.nan)
        table(f"{1 - kept.mean():.0%} missing, {hidden.sum():,} ratings hidden", "method", "RMSE")
        for name, method in METHODS.items():
            fills = (np.clip(fill, np.nanmin(x), np.nanmax(x)) for fill in method(x))
            row(name, min(float(np.sqrt(np.mean((f - truth)[hidden] ** 2))) for f in fills))


if __name__ == "__main__":
    main()
