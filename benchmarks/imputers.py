"""The peers of `impute`. Those that yield several fills are scored on their best."""

import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer

BPCA = """
suppressMessages(library(pcaMethods))
x <- matrix(readBin("x.bin", "double", {rows} * {columns}), {rows}, byrow = TRUE)
x[is.nan(x)] <- NA
seen <- rowSums(!is.na(x)) > 0
model <- pca(x[seen, ], method = "bpca", nPcs = {rank}, center = FALSE, verbose = FALSE)
x[seen, ] <- completeObs(model)
writeBin(as.vector(t(x)), "x.bin")
"""


def iterative(x: np.ndarray, **settings: object) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        return IterativeImputer(random_state=0, **settings).fit_transform(x)


def knn(x: np.ndarray, n_neighbors: int = 5, weights: str = "uniform") -> np.ndarray:
    return KNNImputer(
        n_neighbors=n_neighbors, weights=weights, keep_empty_features=True
    ).fit_transform(x)


def iterative_settings(x: np.ndarray) -> Iterator[np.ndarray]:
    """Early stopping helps it, and with hundreds of columns so does regressing on fewer."""
    for max_iter in (2, 10):
        yield iterative(x, max_iter=max_iter, n_nearest_features=50 if x.shape[1] > 200 else None)


def knn_settings(x: np.ndarray) -> Iterator[np.ndarray]:
    """Raw or double-centered, between rows; and double-centered, between columns."""
    for center in (0, additive_means(x)):
        for n_neighbors in (4, 15):
            yield knn(x - center, n_neighbors, "distance") + center
    for n_neighbors in (4, 15):
        yield knn((x - center).T, n_neighbors, "distance").T + center


def soft_impute_settings(x: np.ndarray) -> Iterator[np.ndarray]:
    for center in (np.nanmean(x, axis=0), additive_means(x)):
        yield from (fit + center for fit in soft_impute_path(x - center))


def soft_impute_path(x: np.ndarray) -> Iterator[np.ndarray]:
    """Nuclear-norm completion, with warm starts and momentum."""
    missing, residuals = np.isnan(x), np.nan_to_num(x)
    fit = np.zeros_like(x)
    for threshold in np.linalg.norm(residuals, 2) * np.geomspace(0.5, 0.005, 13):
        previous = fit
        for step in range(60):
            completed = np.where(missing, fit + step / (step + 3) * (fit - previous), residuals)
            energies, vectors = np.linalg.eigh(completed.T @ completed)
            kept = np.maximum(1 - threshold / np.sqrt(np.maximum(energies, 1e-30)), 0)
            previous, fit = fit, completed @ (vectors * kept @ vectors.T)
            if np.linalg.norm(fit - previous) < 2e-3 * np.linalg.norm(fit):
                break
        yield fit


def bpca(x: np.ndarray) -> Iterator[np.ndarray]:
    """Bayesian PCA from R's pcaMethods."""
    script = BPCA.format(rows=len(x), columns=x.shape[1], rank=x.shape[1] - 1)
    with tempfile.TemporaryDirectory() as directory:
        x.tofile(Path(directory) / "x.bin")
        subprocess.run(["Rscript", "-e", script], cwd=directory, check=True)
        yield np.fromfile(Path(directory) / "x.bin").reshape(x.shape)


def additive_means(x: np.ndarray) -> np.ndarray:
    columns = np.nanmean(x, axis=0)
    for _ in range(10):
        rows = row_means(x - columns)
        columns = np.nanmean(x - rows, axis=0)
    return rows + columns


def row_means(x: np.ndarray) -> np.ndarray:
    return (np.nansum(x, axis=1) / np.maximum((~np.isnan(x)).sum(axis=1), 1))[:, None]
