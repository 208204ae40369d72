"""`fit_array_normal`: held-out likelihood and speed on trade data, and a store beyond the workers.

python benchmarks/array_normal.py DATA [--only likelihood speed store] [--side 150] [--scratch DIR]
python benchmarks/array_normal.py --toy

DATA is a folder with comtrade.npz: exporter × importer × commodity × year.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import zarr
from harness import cluster, row, table, timed, watched
from threadpoolctl import threadpool_limits

import big_trcm as bt
from big_trcm.conditioning.likelihood import log_likelihood

AXES = ("exporter", "importer", "commodity", "year")
CORRELATIONS = (0.8, 0.6, -0.5, 0.7)


def autoregressive(size, correlation):
    return correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def slices(shape, dtype):
    """Yield an array, one slice at a time, that is autoregressive along every axis."""
    rng, state = np.random.default_rng(0), None
    first, second, third = (
        np.linalg.cholesky(autoregressive(size, correlation)).astype(dtype)
        for size, correlation in zip(shape[1:], CORRELATIONS[1:], strict=True)
    )
    for _ in range(shape[0]):
        noise = second @ (rng.standard_normal(shape[1:], dtype) @ third.T)
        noise = np.tensordot(first, noise, 1)
        kept = CORRELATIONS[0]
        state = noise if state is None else kept * state + (1 - kept**2) ** 0.5 * noise
        yield state


def fit(y, full, mean):
    structures = ["full" if axis in full else "identity" for axis in range(4)]
    return bt.fit_array_normal(y, structures, replicates=3, mean=mean, rtol=1e-3)


def compare(title, n_axes, score):
    table(title, "full axes", "best of that kind", "log likelihood per cell", "standard error")
    for count in range(n_axes + 1):
        scores = {full: score(full) for full in itertools.combinations(range(n_axes), count)}
        best = max(scores, key=scores.get)
        row(count, ", ".join(AXES[axis] for axis in best) or "none", *scores[best])


def held_out_years(y, mean, n_folds):
    def score(full):
        scores = []
        for fold in range(n_folds):
            held = np.arange(y.shape[3]) % n_folds == fold
            test = y[..., held]
            density = fit(y[..., ~held], full, mean).log_likelihood(test)
            scores.append(density / np.isfinite(test).sum())
        return np.mean(scores), np.std(scores, ddof=1) / np.sqrt(n_folds)

    compare(f"Held-out years, {n_folds} folds, mean={mean!r}; the error is across folds", 3, score)


def held_out_cells(y, mean):
    held = (np.random.default_rng(1).random(y.shape) < 0.1) & np.isfinite(y)
    train = np.where(held, np.nan, y)

    def score(full):
        model = fit(train, full, mean)
        joint, given = model.log_likelihood(y), model.log_likelihood(train)
        error = np.hypot(joint.standard_error, given.standard_error)
        return (joint - given) / held.sum(), error / held.sum()

    title = f"10% of cells given the rest, mean={mean!r}; the error is that of the determinants"
    compare(title, 4, score)


def numpy_flipflop(y, rtol):
    """The textbook iteration, about the plain average."""
    residuals = y - y.mean()
    covariances = [np.eye(size) for size in y.shape]
    roots, change = list(covariances), np.inf
    while change > rtol:
        change = 0
        for axis, size in enumerate(y.shape):
            white = residuals
            for other in set(range(y.ndim)) - {axis}:
                white = np.moveaxis(np.tensordot(roots[other], white, (1, other)), 0, other)
            lines = np.moveaxis(white, axis, 0).reshape(size, -1)
            covariances[axis] = lines @ lines.T / lines.shape[1]
            moved = roots[axis] @ covariances[axis] @ roots[axis].T - np.eye(size)
            change = max(change, np.linalg.norm(moved) / np.sqrt(size))
            roots[axis] = np.linalg.inv(np.linalg.cholesky(covariances[axis]))
    return y.mean(), covariances


def speed(y, n_draws, repeats):
    title = "All four axes full, a constant mean, at the better thread count"
    table(title, "method", "gaps", "seconds", "log likelihood of the observed cells")
    zeros = np.nan_to_num(y)

    def fastest(run):
        with threadpool_limits(1):
            serial = timed(run, repeats)
        return min(serial, timed(run, repeats), key=lambda found: found[0])

    seconds, (mean, covariances) = fastest(functools.partial(numpy_flipflop, zeros, 1e-4))
    density = log_likelihood(y, covariances, mean=mean)
    row("numpy flip-flop", "set to 0", seconds, f"{density:.1f}")
    for gaps, data in ("set to 0", zeros), ("by ECM", y):
        seconds, model = fastest(functools.partial(bt.fit_array_normal, data))
        row("fit_array_normal", gaps, seconds, f"{model.log_likelihood(y):.1f}")
    if n_draws:
        seconds, model = timed(lambda: bt.fit_array_normal(y, method="gibbs", n_draws=n_draws))
        row(f"gibbs, {model.n_iter} sweeps", "drawn", seconds, f"{model.log_likelihood(y):.1f}")


def out_of_core(side, scratch, with_cluster):
    shape = (side,) * 4
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path, room = Path(folder) / "y.zarr", Path(folder) / "scratch"
        store = zarr.create_array(path, shape=shape, chunks=(1, *shape[1:]), dtype="f4")
        for at, values in enumerate(slices(shape, "f4")):
            store[at] = 10 + 2 * values
        title = f"{store.nbytes / 1e9:.2g} GB store, {shape}, all axes full, on two 1 GB workers"
        columns = (
            "seconds",
            "sweeps",
            "passes",
            "driver MB",
            "worker MB",
            "scratch MB",
            "restarts",
        )
        table(title, *columns, "worst error of an entry", "variance (true 4)")
        place = cluster("1GB") if with_cluster else contextlib.nullcontext()
        with place as client, watched(client, room) as usage:
            seconds, model = timed(lambda: bt.fit_array_normal(path, scratch=room))
    error = max(
        np.abs(found.to_dense() - autoregressive(side, correlation)).max()
        for found, correlation in zip(model.covariances, CORRELATIONS, strict=True)
    )
    memory = (usage.driver, usage.worker, usage.scratch, usage.restarts)
    row(seconds, model.n_iter, model.n_passes, *memory, error, model.variance)


def main():
    parts = ["likelihood", "speed", "store"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="without it, the data is generated")
    parser.add_argument("--toy", action="store_true", help="run for seconds, without real data")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--side", type=int, default=150, help="the length of the store's axes")
    parser.add_argument("--scratch", type=Path, help="where to write the store")
    args = parser.parse_args()
    if args.data and not args.toy:
        y = np.load(args.data / "comtrade.npz")["X"]
    else:
        y = np.array([*slices((8, 8, 2, 6), "f8")])
        y[range(8), range(8)] = np.nan
    if "likelihood" in args.only:
        for mean in ["constant"] if args.toy else ["cell", "constant"]:
            held_out_years(y, mean, 2 if args.toy else 5)
        held_out_cells(y, "constant" if args.toy else "cell")
    if "speed" in args.only:
        speed(y, *((0, 1) if args.toy else (500, 3)))
    if "store" in args.only:
        out_of_core(10 if args.toy else args.side, args.scratch, not args.toy)


if __name__ == "__main__":
    main()
