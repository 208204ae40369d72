"""The speed of `row_tests` beside sva + limma and nilearn's GLM, and on a store beyond memory.

python benchmarks/row_tests_speed.py [genes] [fmri] [store] [--scale 0.1] [--toy]

`genes` needs R with limma and sva; `store` needs 4 GB of disk.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.signal
import scipy.stats
import zarr
from harness import cluster, row, table, timed, watched
from row_tests_designs import Case, draw, r_peers
from threadpoolctl import threadpool_limits

import big_trcm as bt

QUALITY = ("false discovery proportion", "power")
THREADS = sorted({1, os.cpu_count()})


def quality(p, changed):
    """Of the step-up rule at 0.10."""
    found = scipy.stats.false_discovery_control(p) <= 0.1
    return found[~changed].sum() / max(found.sum(), 1), found[changed].mean()


def genes(n_rows, with_r):
    x, groups, changed = draw(Case("latent", n_rows=n_rows, sizes=(30, 30)), 0)
    title = f"{n_rows:,} × 60 with two latent variables, in memory"
    table(title, "method", "seconds", "× row_tests", *QUALITY)
    ours, found = timed(partial(bt.row_tests, x, groups), 3)
    row("row_tests", ours, 1.0, *quality(found.p_value, changed))
    for threads in THREADS if with_r else []:
        with mock.patch.dict(os.environ, OPENBLAS_NUM_THREADS=str(threads)), r_peers() as limma:
            for name, sva in [("sva + limma", True), ("limma alone", False)]:
                seconds, p = min((limma(x, groups, sva) for _ in range(2)), key=lambda run: run[0])
                row(f"{name}, {threads} thread(s)", seconds, seconds / ours, *quality(p, changed))


def series(n_voxels, n_volumes):
    """AR(1) noise that varies by voxel, and a design of two tasks, six confounds and drift."""
    rng, x = np.random.default_rng(0), np.empty((n_voxels, n_volumes), np.float32)
    for part, pole in zip(np.array_split(x, 50), np.linspace(0, 0.6, 50), strict=True):
        part[:] = scipy.signal.lfilter([1], [1, -pole], rng.standard_normal(part.shape))
    volumes = np.arange(n_volumes)
    tasks = [np.convolve(volumes // k % 2, np.hanning(9) / 4)[:n_volumes] for k in (15, 22)]
    drift = np.cos(np.pi / n_volumes * np.outer(volumes + 0.5, range(n_volumes // 90 + 1)))
    changed = rng.random(n_voxels) < 0.1
    x[changed] += 12 / np.sqrt(n_volumes) * tasks[0]
    return x, np.column_stack([*tasks, rng.normal(size=(n_volumes, 6)), drift]), changed


def nilearn_glm(by_time, design, contrast, n_jobs):
    from nilearn.glm import compute_contrast
    from nilearn.glm.first_level import run_glm

    found = compute_contrast(*run_glm(by_time, design, "ar1", n_jobs=n_jobs), contrast, "t")
    return 2 * scipy.stats.t.sf(np.abs(found.stat()), found.dof)


def fmri(n_voxels, n_volumes, toy):
    x, design, changed = series(n_voxels, n_volumes)
    contrast = np.eye(design.shape[1])[0]
    title = f"{n_voxels:,} voxels × {n_volumes:,} volumes, {design.shape[1]} regressors, in memory"
    table(title, "method", "seconds", "× row_tests", *QUALITY)
    ours, found = timed(partial(bt.row_tests, x, design=design, contrast=contrast, runs=True), 2)
    row("row_tests", ours, 1.0, *quality(found.p_value, changed))
    nilearn_glm(x[:10].T, design, contrast, 1)  # Its import is not timed.
    settings = [("F", 1, threads) for threads in THREADS] + [("C", 1, THREADS[-1])]
    for order, jobs, threads in settings[:1] if toy else [*settings, ("F", THREADS[-1], 1)]:
        job = partial(nilearn_glm, np.asarray(x.T, order=order), design, contrast, jobs)
        with threadpool_limits(threads):
            seconds, p = timed(job, 1 if toy else 2)
        name = f"nilearn AR(1), {order} order, {jobs} job(s), {threads} BLAS thread(s)"
        row(name, seconds, seconds / ours, *quality(p, changed))


def write_store(path, n_rows, n_columns):
    """Two latent variables, and an effect in every tenth row."""
    rng, groups = np.random.default_rng(0), np.arange(n_columns) % 2
    height = min(2**21 // n_columns, n_rows // 2)
    array = zarr.create_array(
        path, shape=(n_rows, n_columns), chunks=(height, n_columns), dtype="f4", fill_value=np.nan
    )
    latent, changed = rng.standard_normal((2, n_columns), "f4"), np.arange(n_rows) % 10 == 0
    for top in range(0, n_rows, height):
        marked = changed[top : top + height]
        block = rng.standard_normal((len(marked), n_columns), "f4")
        block += rng.standard_normal((len(marked), 2), "f4") @ latent
        block[marked] += 8 / np.sqrt(n_columns) * groups
        array[top : top + height] = block
    return groups, changed


def store(n_rows, n_columns, directory):
    title = f"A store of {n_rows:,} × {n_columns}, {4e-9 * n_rows * n_columns:.2g} GB"
    memory = ("driver MB", "worker MB", "restarts")
    table(f"{title}, on two workers of 1 GB", "method", "seconds", "passes", *memory, *QUALITY)
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        path, p = Path(folder) / "x.zarr", {}
        groups, changed = write_store(path, n_rows, n_columns)
        with cluster("1GB") as client:
            for method in ("gls", "t"):
                with watched(client) as usage:
                    seconds, found = timed(partial(bt.row_tests, path, groups, method=method))
                p[method], peaks = (
                    found.p_value.to_numpy(),
                    map(round, (usage.driver, usage.worker)),
                )
                cost = (seconds, found.attrs["n_passes"], *peaks, usage.restarts)
                row(method, *cost, *quality(p[method], changed))
        last = zarr.open_array(path, mode="r")[-5000:].astype(float)
        expected = scipy.stats.ttest_ind(last[:, groups == 1], last[:, groups == 0], axis=1).pvalue
        on_threads = bt.row_tests(path, groups).p_value
    table("Checks of those p-values", "against", "largest difference")
    row("t: scipy on the last rows", np.abs(p["t"][-5000:] - expected).max())
    row("gls: the same call on threads, with no budget", np.abs(p["gls"] - on_threads).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["genes", "fmri", "store"])
    parser.add_argument("--scale", type=float, default=1.0, help="the share of the rows to use")
    parser.add_argument("--directory", type=Path, help="where to put the store")
    parser.add_argument("--toy", action="store_true", help="small inputs, no R and no cluster")
    args = parser.parse_args()
    scale = 0.01 if args.toy else args.scale
    # First, so that the driver's memory is not that of the other parts.
    if "store" in args.parts and not args.toy:
        store(round(2_000_000 * scale), 500, args.directory)
    if "genes" in args.parts:
        genes(10 * round(2000 * scale), with_r=not args.toy)
    if "fmri" in args.parts:
        fmri(round(91_282 * scale), 120 if args.toy else 1200, args.toy)


if __name__ == "__main__":
    main()
