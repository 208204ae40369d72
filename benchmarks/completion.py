"""`fraa` and `ifraa` beside nearest neighbors, the iterated SVD and CUR, with 20% of cells hidden.

python benchmarks/completion.py DATA_FOLDER
python benchmarks/completion.py --toy

Each peer's setting is the best of a grid, judged on the hidden cells themselves, and only that one
run is timed. FRAA and IFRAA choose without seeing those cells, and their time includes choosing.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import zarr
from harness import row, table, timed, watched
from sklearn.impute import KNNImputer

import big_trcm as bt

RANKS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def hide(truth, share):
    return np.where(np.random.default_rng(1).random(truth.shape) < share, np.nan, truth)


def low_rank(shape, rank, noise):
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    return signal + noise * rng.normal(size=shape)


def rmse(filled, truth, gappy):
    return float(np.sqrt(np.nanmean((np.asarray(filled) - truth)[np.isnan(gappy)] ** 2)))


def truncated_svd(x, rank):
    vectors = np.linalg.eigh(x.T @ x)[1][:, -rank:]
    return x @ vectors @ vectors.T


def cur(x, rank):
    return np.asarray(bt.cur(x, min(4 * rank, len(x)), rank).reconstruct())


def iterated(approximate, gappy, rank, rtol=1e-2, max_iter=100):
    """Copy an approximation into the gaps again and again, starting from the column means."""
    gaps = np.isnan(gappy)
    filled = np.where(gaps, np.nanmean(gappy, axis=0), gappy)
    for _ in range(max_iter):
        old, filled[gaps] = filled[gaps], approximate(filled, rank)[gaps]
        if np.linalg.norm(filled[gaps] - old) < rtol * np.linalg.norm(old):
            break
    return filled


def neighbors(gappy, count, center=False):
    means = np.nanmean(gappy, axis=1, keepdims=True) if center else 0
    return KNNImputer(n_neighbors=count, weights="distance").fit_transform(gappy - means) + means


def recovery(shape):
    truth = low_rank(shape, 10, 0)
    gappy = hide(truth, 0.4)
    table(f"Noiseless {shape} of rank 10, 40% missing", "method", "seconds", "relative error")
    for name, method in {
        "fraa, rank given": lambda: bt.fraa(gappy, 10),
        "fraa, rank chosen": lambda: bt.fraa(gappy),
        "iterated SVD, rank given": lambda: iterated(truncated_svd, gappy, 10, 1e-9, 2000),
    }.items():
        seconds, filled = timed(method)
        row(name, seconds, rmse(filled, truth, gappy) / truth.std())


def compare(name, truth):
    gappy = hide(truth, 0.2)
    table(f"{name}, {truth.shape}", "method", "setting", "seconds", "peak MB", "RMSE")
    for method in bt.fraa, bt.ifraa:
        with watched() as usage:
            seconds, result = timed(functools.partial(method, gappy))
        setting = f"rank {result.cluster_rank} in {result.n_clusters} clusters"
        row(method.__name__, setting, seconds, usage.driver, rmse(result, truth, gappy))
    ranks = [rank for rank in RANKS if rank < truth.shape[1]]
    for peer, method, setting, grid in [
        ("KNNImputer", neighbors, "{} neighbors", (3, 10, 20)),
        (
            "KNNImputer, rows centered",
            functools.partial(neighbors, center=True),
            "{} neighbors",
            (3, 10, 20),
        ),
        ("iterated SVD", functools.partial(iterated, truncated_svd), "rank {}", ranks),
        ("iterated CUR", functools.partial(iterated, cur, max_iter=10), "{} columns", ranks[::2]),
    ]:
        runs = []
        for value in grid:
            with watched() as usage:
                seconds, filled = timed(functools.partial(method, gappy, value))
            runs.append((rmse(filled, truth, gappy), setting.format(value), seconds, usage.driver))
        error, *rest = min(runs)
        row(peer, *rest, error)


def out_of_core(shape):
    truth = low_rank(shape, 10, 0.3).astype("f4")
    gappy = hide(truth, 0.2)
    title = f"A {shape} store of rank 10 with noise of 0.3, a quarter of it in memory"
    table(title, "method", "seconds", "passes", "RMSE")
    with tempfile.TemporaryDirectory() as folder:
        store = zarr.create_array(f"{folder}/x.zarr", data=gappy, chunks=(shape[0] // 40, shape[1]))
        options = {"memory": max(gappy.nbytes // 4, 2**23), "out": f"{folder}/filled.zarr"}
        seconds, result = timed(lambda: bt.fraa(store, 10, **options))
        row("fraa", seconds, result.n_passes, rmse(result, truth, gappy))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="holds the .npz files and winds.zarr")
    parser.add_argument("--toy", action="store_true", help="run in seconds, without real data")
    options = parser.parse_args()
    if not (options.toy or options.data):
        parser.error("give the data folder, or --toy")
    bt.fraa(hide(low_rank((20, 10), 2, 0), 0.1), 2)  # Compiles the kernels.
    recovery((200, 60) if options.toy else (5000, 500))
    out_of_core((2000, 50) if options.toy else (200_000, 500))
    if options.toy:
        compare("Simulated", low_rank((200, 20), 3, 0.3))
        return
    for name in "nci60", "golub", "spellman800":
        compare(name, np.load(options.data / f"{name}.npz")["X"].astype(float))
    winds = bt.open_array(options.data / "winds.zarr").to_numpy()
    compare("winds", winds.reshape(len(winds), -1).T.astype(float))


if __name__ == "__main__":
    main()
