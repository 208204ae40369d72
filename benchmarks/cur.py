"""`cur` beside the SVD of the same rank and SciPy's interpolative decomposition.

python benchmarks/cur.py [FOLDER] [--toy]

FOLDER holds the real matrices. Without it, only the winds and Indian Pines are used.
"""

import argparse
import functools
import tempfile
from pathlib import Path

import matrices
import numpy as np
import scipy.linalg.interpolative
import tensorly.datasets
import zarr
from harness import row, table, timed, watched
from tucker import peak_megabytes

import big_trcm as bt


def joined(x, rows, columns):
    c, r = x[:, columns], x[rows]
    return c, np.linalg.pinv(c) @ x @ np.linalg.pinv(r), r


def interpolative(x, rank):
    decompose = functools.partial(scipy.linalg.interpolative.interp_decomp, rng=0)
    return joined(x, *(decompose(np.array(each), rank)[0][:rank] for each in (x.T, x)))


def at_random(x, rank):
    rng = np.random.default_rng(0)
    return joined(x, *(rng.choice(length, rank, replace=False) for length in x.shape))


def our_methods(x, rank, **options):
    return {
        "svd": functools.partial(bt.svd, x, rank, **options),
        "cur, best core": functools.partial(bt.cur, x, rank, rank, **options),
        "cur, cheap core": functools.partial(bt.cur, x, rank, rank, core="cheap", **options),
    }


def in_memory(name, x, rank):
    values = np.linalg.svd(x, compute_uv=False)
    least = np.linalg.norm(values[rank:]) / np.linalg.norm(values)
    peers = {
        "SciPy interpolative, best core": functools.partial(interpolative, x, rank),
        "random lines, best core": functools.partial(at_random, x, rank),
    }
    for method, run in (our_methods(x, rank) | peers).items():
        seconds, result = timed(run, 3)
        rebuilt = np.linalg.multi_dot(result) if method in peers else result.reconstruct()
        error = np.linalg.norm(rebuilt - x) / np.linalg.norm(x)
        cost = (seconds, getattr(result, "n_passes", ""), peak_megabytes(run))
        row(f"{name} {x.shape}", rank, method, *cost, error, error / least)


def out_of_core(shape, rank):
    rng, height = np.random.default_rng(0), shape[0] // 50
    patterns = rng.standard_normal((rank, shape[1]), "f4")
    with tempfile.TemporaryDirectory() as folder:
        store = zarr.create_array(folder, shape=shape, chunks=(height, shape[1]), dtype="f4")
        for start in range(0, shape[0], height):
            noise = rng.standard_normal((height, shape[1]), "f4")
            store[start : start + height] = (
                rng.standard_normal((height, rank), "f4") @ patterns + noise
            )
        title = f"{store.nbytes / 1e9:.2g} GB store, {shape}, rank {rank} and noise, memory=250MB"
        table(title, "method", "seconds", "passes", "peak MB", "error")
        for method, run in our_methods(folder, rank, memory="250MB").items():
            with watched() as usage:
                seconds, result = timed(run)
            left = 1 - result.explained_variance_ratio.sum() if method == "svd" else None
            error = result.relative_error if left is None else float(np.sqrt(left))
            row(method, seconds, result.n_passes, usage.driver, error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--toy", action="store_true", help="run for seconds")
    args = parser.parse_args()
    out_of_core((1000, 50) if args.toy else (250_000, 1000), 5 if args.toy else 20)
    names = ["toy"] if args.toy else matrices.NAMES if args.folder else ["winds"]
    data = {name: matrices.load(name, args.folder) for name in names}
    if not args.toy:
        data["Indian Pines"] = tensorly.datasets.load_indian_pines().tensor.reshape(-1, 200)
    columns = ("seconds", "passes", "peak MB", "error", "× the SVD's")
    table("Relative error in memory, complete rows only", "data", "rank", "method", *columns)
    for name, x in data.items():
        for rank in (10,) if args.toy else (10, 30):
            in_memory(name, x[~np.isnan(x).any(axis=1)].astype(float), rank)


if __name__ == "__main__":
    main()
