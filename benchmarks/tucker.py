"""`tucker` beside tensorly and pyttb: in memory, with gaps, and on a store larger than the workers.

python benchmarks/tucker.py [--toy] [--only memory completion store] [--scratch FOLDER]

A peer's best setting is the fastest one found whose error is as good as required.
"""

import argparse
import contextlib
import functools
import importlib.util
import tempfile
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
import tensorly
import tensorly.datasets
import zarr
from harness import cluster, row, table, timed, watched
from threadpoolctl import threadpool_limits

import big_trcm as bt


def random_model(rng, shape, rank):
    """A core and factors whose product has about unit variance."""
    factors = [rng.normal(size=pair) / np.sqrt(pair[1]) for pair in zip(shape, rank, strict=True)]
    return rng.normal(size=rank), factors


def ours(x, rank, **options):
    result = bt.tucker(x, rank, **options)
    return result.core, result.factors


def by_tensorly(x, rank, **options):
    return tensorly.decomposition.tucker(x, rank, random_state=0, **options)


def by_pyttb(tensor, rank, sweeps=0, start="hosvd"):
    import pyttb

    if start == "hosvd":
        order = np.argsort(np.divide(rank, tensor.shape), kind="stable")
        model = pyttb.hosvd(tensor, 1e-4, verbosity=0, dimorder=order, ranks=list(rank))
        start = model.factor_matrices
    if sweeps:
        np.random.seed(0)  # noqa: NPY002  (pyttb has no other seed)
        model = pyttb.tucker_als(tensor, list(rank), 0, sweeps, init=start, printitn=0)[0]
    return model.core.data, model.factor_matrices


def fastest(run, settings, error_of, bound, repeats):
    """The first of ever longer settings that is within the bound, at its better thread count."""
    for setting in settings:
        with threadpool_limits(1):
            serial, model = timed(functools.partial(run, **setting))
        if error_of(model) <= bound:
            break
    if serial > 5:  # Too far behind for the thread count or the noise to matter.
        return setting, serial, error_of(model)
    seconds = timed(functools.partial(run, **setting), repeats)[0]
    with threadpool_limits(1):
        serial = min(serial, timed(functools.partial(run, **setting), repeats)[0])
    return setting, min(seconds, serial), error_of(model)


def peak_megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def compare(title, x, rank, peers, error_of, bound, repeats, **options):
    table(title, "method", "setting", "seconds", "× tucker", "passes", "peak MB", "error", "within")
    run = functools.partial(bt.tucker, x, rank, **options)
    run()
    base, result = timed(run, repeats + 1)
    error = error_of((result.core, result.factors))
    cells = (result.n_passes, peak_megabytes(run), f"{error:.6g}", error <= bound)
    row("tucker", "default", base, 1.0, *cells)
    for name, (peer, settings) in peers.items():
        setting, seconds, error = fastest(peer, settings, error_of, bound, repeats)
        peak = peak_megabytes(functools.partial(peer, **setting))
        text = ", ".join(f"{key}={value}" for key, value in setting.items()) or "default"
        row(name, text, seconds, seconds / base, "", peak, f"{error:.6g}", error <= bound)


def in_memory(name, x, rank, repeats):
    def error_of(model):
        return np.linalg.norm(tensorly.tucker_to_tensor(model) - x) / np.linalg.norm(x)

    # Each peer gets the memory order that it prefers, at no cost.
    run = functools.partial(by_tensorly, np.ascontiguousarray(x), rank)
    seconds, model = timed(run)
    peers = {
        "tensorly": (run, [{"init": "random", "tol": 0, "n_iter_max": n} for n in range(1, 13)])
    }
    if x.size < 1e7:
        starts = [{"svd": "randomized_svd", "n_iter_max": n} for n in range(1, 13)]
        peers["tensorly, SVD start"] = run, starts
    if importlib.util.find_spec("pyttb"):
        import pyttb

        run = functools.partial(by_pyttb, pyttb.tensor(np.asfortranarray(x)), rank)
        peers["pyttb hosvd + ALS"] = run, [{"sweeps": n} for n in range(12)]
        peers["pyttb ALS"] = run, [{"start": "random", "sweeps": n} for n in range(1, 13)]
    best = error_of(model)
    title = f"{name}, {x.shape} to {rank}: within 0.1% of tensorly's default"
    compare(
        f"{title} ({best:.6g} in {seconds:.3g} s)", x, rank, peers, error_of, 1.001 * best, repeats
    )


def completion(name, truth, rank, share, repeats):
    held = (np.random.default_rng(1).random(truth.shape) < share) & ~np.isnan(truth)
    x = np.ascontiguousarray(np.where(held, np.nan, truth))

    def error_of(model):
        missed = (tensorly.tucker_to_tensor(model) - truth)[held]
        return np.linalg.norm(missed) / np.linalg.norm(truth[held])

    start = np.where(np.isnan(x), np.nanmean(x), x)
    run = functools.partial(by_tensorly, start, rank, mask=(~np.isnan(x)).astype(float))
    lengths = [3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 30, 50, 100]
    peers = {
        "tensorly": (run, [{}]),
        "tensorly, SVD start": (run, [{"svd": "randomized_svd", "n_iter_max": n} for n in lengths]),
        "tensorly, random start": (
            run,
            [{"init": "random", "tol": 0, "n_iter_max": n} for n in lengths],
        ),
    }
    title = (
        f"{name}, {x.shape} to {rank}, {share:.0%} held out: within 0.1% of tucker's error there"
    )
    compare(title, x, rank, peers, error_of, 1.001 * error_of(ours(x, rank)), repeats)


def write_store(path, shape, chunks, rank, noise):
    rng = np.random.default_rng(0)
    core, factors = random_model(rng, shape, rank)
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")
    for cut in da.core.slices_from_chunks(da.core.normalize_chunks(chunks, shape)):
        rows = [factor[span] for factor, span in zip(factors, cut, strict=True)]
        signal = tensorly.tucker_to_tensor((core, rows)).astype("f4")
        store[cut] = signal + noise * rng.standard_normal(signal.shape, "f4")
    return store


def out_of_core(shape, chunks, rank, scratch, with_cluster):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder) / "x.zarr"
        store = write_store(path, shape, chunks, rank, noise=0.1)
        title = f"{store.nbytes / 1e9:.2g} GB store, {shape} in {chunks} to {rank}, 10% noise"
        columns = ("seconds", "one read", "passes", "driver MB", "worker MB", "restarts", "error")
        table(title, "on", *columns)
        places = {"threads, memory=400MB": contextlib.nullcontext}
        if with_cluster:
            places["two 1 GB workers"] = functools.partial(cluster, "1GB")
        for name, place in places.items():
            with place() as client:
                bare = timed(bt.open_array(path).data.max().compute)[0]
                options = {} if client else {"memory": "400MB"}
                with watched(client) as usage:
                    seconds, result = timed(functools.partial(bt.tucker, path, rank, **options))
            memory = (usage.driver, usage.worker, usage.restarts)
            row(name, seconds, bare, result.n_passes, *memory, result.relative_error)


def main():
    parts = ["store", "memory", "completion"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="run for seconds, without real data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scratch", type=Path, help="where to write the 4 GB store")
    args = parser.parse_args()
    rng, repeats = np.random.default_rng(0), 1 if args.toy else 2
    if "store" in args.only and args.toy:
        out_of_core((40, 20, 20, 20), (10, 10, 20, 20), (4, 3, 3, 3), args.scratch, False)
    elif "store" in args.only:
        out_of_core((1000, 100, 100, 100), (25, 50, 50, 50), (20, 10, 10, 10), args.scratch, True)
    if "memory" in args.only:
        if not args.toy:
            pines = tensorly.datasets.load_indian_pines().tensor
            in_memory("Indian Pines", pines, (30, 30, 10), repeats)
        shape, rank = ((30,) * 3, (3,) * 3) if args.toy else ((400,) * 3, (20,) * 3)
        x = tensorly.tucker_to_tensor(random_model(rng, shape, rank)) + 0.1 * rng.normal(size=shape)
        in_memory("Low rank with 10% noise", x, rank, repeats)
    if "completion" in args.only:
        shape, rank = ((12, 10, 8), (2, 3, 2)) if args.toy else ((60, 50, 40), (5, 4, 3))
        x = tensorly.tucker_to_tensor(random_model(rng, shape, rank))
        completion("Noiseless", x, rank, 0.4, repeats)
        if not args.toy:
            kinetic = tensorly.datasets.load_kinetic()
            x = np.where(kinetic.missing_values_position, np.nan, kinetic.tensor)
            for share in (0.2, 0.4):
                completion("Kinetic", x, (4, 4, 4, 4), share, repeats)


if __name__ == "__main__":
    main()
