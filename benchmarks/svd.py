"""`svd` beside Dask's ``svd_compressed`` and scikit-learn: accuracy, speed, reads and memory.

python benchmarks/svd.py [--toy] [--only accuracy small stores] [--scratch FOLDER]
"""

import argparse
import contextlib
import functools
import gc
import sys
import tempfile
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from harness import cluster, row, table, timed, watched
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

import big_trcm as bt

RANK = 20
STRENGTHS = np.arange(1, 201) ** -0.7
STORES = [((250_000, 2_000), (10_000, 2_000)), ((22_000, 22_000), (2_200, 2_200))]
TOY_STORES = [((600, 400), (300, 200))]


def worst_error(values, exact, floor=0.0):
    """The largest relative error among the values, after allowing each an absolute ``floor``."""
    exact = exact[: len(values)]
    return float(np.max(np.maximum(np.abs(values - exact) - floor, 0) / np.maximum(exact, 1e-300)))


def signal_and_noise(rng, n_rows, patterns):
    scores = rng.standard_normal((n_rows, len(STRENGTHS)), "f4") * STRENGTHS.astype("f4")
    return scores @ patterns + rng.standard_normal((n_rows, patterns.shape[1]), "f4")


def compressed(x, compute=False):
    """Dask's SVD with four QR steps. All three factors are computed, as ours are."""
    options = {"iterator": "QR", "n_power_iter": 4, "seed": 0, "compute": compute}
    # Dask's threads already use every core, and it is much faster if BLAS adds none.
    with threadpool_limits(1):
        return dask.compute(*da.linalg.svd_compressed(x, RANK, **options))[1]


def accuracy(size):
    rng, steps = np.random.default_rng(0), np.arange(float(size))
    u, v = (np.linalg.qr(rng.normal(size=(n, size)))[0] for n in (size * 5 // 4, size))
    matrices = {
        "flat": u * (1 - steps / size / 10) @ v.T,
        "noise": rng.normal(size=u.shape),
        "1/√i": u * (1 + steps) ** -0.5 @ v.T,
        "halving": u * 0.5**steps @ v.T,
        "rank 5": u * np.maximum(5 - steps, 0) @ v.T,
        "columns scaled 1e6 to 1": rng.normal(size=u.shape) * np.maximum(1e6 * 0.2**steps, 1),
    }
    title = f"Worst relative error of {RANK} values beyond 4 eps × the largest, {len(u)} × {size}"
    table(title, "spectrum", "type", "svd", "passes", "scikit-learn", "svd_compressed, 4 QR steps")
    for name, matrix in matrices.items():
        for x in matrix.astype("f4"), matrix:
            exact = np.linalg.svd(x.astype(float), compute_uv=False)
            ours = bt.svd(x, RANK)
            found = ours.s, randomized_svd(x, RANK, random_state=0)[1], compressed(da.asarray(x))
            errors = [worst_error(s, exact, 4 * np.finfo(x.dtype).eps * exact[0]) for s in found]
            row(name, x.dtype, errors[0], ours.n_passes, *errors[1:])


def small(repeats):
    rng = np.random.default_rng(0)
    matrix = signal_and_noise(rng, 2000, rng.standard_normal((len(STRENGTHS), 500), "f4"))
    exact = np.linalg.svd(matrix.astype(float), compute_uv=False)
    table(
        "2,000 × 500 in memory, on the better of one BLAS thread and all",
        "method",
        "type",
        "milliseconds",
        "error",
    )
    for x in matrix, matrix.astype(float):
        for name, method in {
            "svd": lambda x=x: bt.svd(x, RANK).s,
            "scikit-learn": lambda x=x: randomized_svd(x, RANK, random_state=0)[1],
        }.items():
            seconds, values = timed(method, repeats)
            with threadpool_limits(1):
                seconds = min(seconds, timed(method, repeats)[0])
            row(name, x.dtype, 1e3 * seconds, worst_error(values, exact))


def chunks_opened():
    """How often this process has opened a chunk of a benchmark store since the first call."""
    if not hasattr(sys, "chunks_opened"):
        opened = sys.chunks_opened = []
        sys.addaudithook(
            lambda event, args: event == "open" and ".zarr/c/" in str(args[0]) and opened.append(1)
        )
    return len(sys.chunks_opened)


def write_store(path, shape, chunks):
    rng = np.random.default_rng(0)
    patterns = rng.standard_normal((len(STRENGTHS), shape[1]), "f4")
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")
    for start in range(0, shape[0], chunks[0]):
        store[start : start + chunks[0]] = signal_and_noise(rng, chunks[0], patterns)
    return store


def compare(store, path, exact, client):
    def ours(**options):
        result = bt.svd(path, RANK, scratch=path.parent, **options)
        np.asarray(result.u)
        return result.s, result.n_passes

    def bare_read():
        da.from_zarr(path).map_blocks(lambda b: b[:1, :1].copy(), chunks=(1, 1)).compute()
        return None, ""

    def opened():
        return chunks_opened() + (sum(client.run(chunks_opened).values()) if client else 0)

    quarter = max(store.nbytes // 4 // (2 if client else 1), 2**24)
    methods = {
        "one bare read": bare_read,
        "svd, a quarter in memory, rtol=1e-3": functools.partial(ours, memory=quarter, rtol=1e-3),
        "svd, room to cache, rtol=1e-3": functools.partial(ours, rtol=1e-3),
        "svd, defaults": ours,
        "svd_compressed, compute=True": lambda: (compressed(da.from_zarr(path), True), ""),
        "svd_compressed, lazy": lambda: (compressed(da.from_zarr(path)), ""),
    }
    if not client:
        # Four iterations give about the error of the others, and are faster than the default.
        methods["load + scikit-learn, 4 iterations"] = lambda: (
            randomized_svd(store[:], RANK, n_iter=4, random_state=0)[1],
            "",
        )
    where = "two workers" if client else "threads"
    title = f"{store.shape} in chunks of {store.chunks}, {store.nbytes / 1e9:.2g} GB, on {where}"
    peak = "peak MB of a worker" if client else "peak MB"
    table(title, "method", "seconds", "bare reads", "store reads", "passes", peak, "error")
    bare = None
    for name, method in methods.items():
        gc.collect()
        before = opened()
        with watched(client) as usage:
            seconds, (values, passes) = timed(method)
        bare, reads = bare or seconds, (opened() - before) / store.nchunks
        error = "" if values is None else worst_error(values, exact)
        row(name, seconds, seconds / bare, reads, passes, usage.worker or usage.driver, error)


def stores(layouts, scratch):
    for shape, chunks in layouts:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = Path(folder) / "x.zarr"
            store = write_store(path, shape, chunks)
            # Converged to the precision of float32; LAPACK would take hours on the square one.
            exact = randomized_svd(store[:], RANK, n_oversamples=44, n_iter=7, random_state=1)[1]
            for workers in contextlib.nullcontext, cluster:
                with workers() as client:
                    bt.svd(np.eye(RANK), 1)  # Workers import the library.
                    compare(store, path, exact, client)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["accuracy", "small", "stores"]
    parser.add_argument("--toy", action="store_true", help="run in seconds, on tiny arrays")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scratch", help="a folder with room for 4 GB")
    options = parser.parse_args()
    if "accuracy" in options.only:
        accuracy(80 if options.toy else 1600)
    if "small" in options.only:
        small(1 if options.toy else 20)
    if "stores" in options.only:
        stores(TOY_STORES if options.toy else STORES, options.scratch)


if __name__ == "__main__":
    main()
