"""Sparse regression paths beside scikit-learn and glmnet, and on a store larger than memory.

glmnet is timed inside R, if `Rscript` and the package are installed.
"""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import zarr
from harness import cluster, row, table, timed, watched
from sklearn.linear_model import lars_path
from svd import chunks_opened
from threadpoolctl import threadpool_limits

import big_trcm as bt

N_TRUE = 20
# glmnet solves on a grid of penalties. Both runs end once it has `most` variables: one takes the
# default grid, and one a grid of five that ends there, which only hindsight can know.
GLMNET = """
suppressMessages(library(glmnet))
given <- commandArgs(TRUE); n <- as.integer(given[2]); most <- as.integer(given[4])
x <- readBin(given[1], "double", n * (as.integer(given[3]) + 1))
y <- x[1:n]; x <- x[-(1:n)]; dim(x) <- c(n, length(x) / n)
invisible(glmnet(x[, 1:10], y, "binomial"))
run <- function(...) {
  seconds <- system.time(fit <- glmnet(x, y, "binomial", ...))[["elapsed"]]
  cat(seconds, length(fit$lambda), tail(fit$df, 1), "\n")
  fit$lambda
}
lambda <- run(dfmax = most - 1, pmax = ncol(x))
invisible(run(nlambda = 5, lambda.min.ratio = min(lambda) / max(lambda), pmax = 4 * most))
"""


def signal(x, rng):
    true = x[:, :N_TRUE]
    return true / true.std(axis=0) @ rng.uniform(0.5, 1.5, N_TRUE)


def linear(x, rng, steps):
    y = signal(x, rng) + 2 * rng.normal(size=len(x))
    y -= y.mean()
    title = f"{steps} steps of the lasso on {x.shape}"
    table(title, "method", "seconds", "passes", "largest difference in a coefficient")
    bt.lars_path(x[:, :50], y)
    seconds, ours = timed(lambda: bt.lars_path(x, y, method="lasso", max_iter=steps), 2)
    row("lars_path", seconds, ours.n_passes, "")
    for threads in 1, 2:
        # It is given its best layout, may overwrite it, and is not charged for the copy.
        given = np.array(x, order="F")
        options = {"method": "lasso", "max_iter": steps, "copy_X": False}
        with threadpool_limits(threads):
            seconds, (*_, coef) = timed(lambda: lars_path(given, y, **options))  # noqa: B023
        difference = np.abs(coef.T - ours.coef.toarray()).max()
        row(f"scikit-learn, BLAS threads: {threads}", seconds, "", difference)


def logistic(x, rng, most, folder):
    y = (signal(x, rng) > rng.logistic(size=len(x))).astype(float)
    table(f"Logistic path on {x.shape}", "method", "seconds", "points", "variables")
    found = glmnet(x, y, most, folder)
    for name, (seconds, points, variables) in zip(
        ["glmnet, default grid", "glmnet, five penalties"], found, strict=False
    ):
        row(name, seconds, int(points), int(variables))
    most = int(found[0][2]) if found else most
    seconds, path = timed(lambda: bt.dglars_path(x, y, "binomial", max_variables=most), 2)
    row(f"dglars_path, {path.n_passes} passes", seconds, len(path.gamma), path.df[-1] - 1)


def glmnet(x, y, most, folder):
    if folder is None or not shutil.which("Rscript"):
        return []
    data, script = folder / "data", folder / "peer.R"
    script.write_text(GLMNET)
    with data.open("wb") as file:
        file.write(y.data)
        file.write(np.ascontiguousarray(x.T).data)
    command = ["Rscript", script, data, *map(str, (*x.shape, most))]
    done = subprocess.run(command, capture_output=True, text=True)
    data.unlink()
    if done.returncode:
        print(f"glmnet did not run: {done.stderr}")
    return [[*map(float, line.split())] for line in done.stdout.splitlines()]


def out_of_core(shape, width, steps, folder, rng):
    path = folder / "x.zarr"
    store = zarr.create_array(path, shape=shape, chunks=(shape[0], width), dtype="f4")
    for start in range(0, shape[1], width):
        store[:, start : start + width] = rng.standard_normal((shape[0], width), "f4")
    true = rng.choice(shape[1], N_TRUE, replace=False)
    eta = signal(store.oindex[:, true], rng)
    y, classes = eta + 2 * rng.normal(size=shape[0]), eta > rng.logistic(size=shape[0])
    options = {"max_iter": steps, "scratch": folder}
    jobs = {
        "lasso": lambda: bt.lars_path(path, y, method="lasso", **options),
        "logistic dgLASSO": lambda: bt.dglars_path(path, classes, "binomial", **options),
    }
    title = f"{steps} steps on {shape}, {store.nbytes / 1e9:.2g} GB, on two workers of 1 GB"
    costs = "seconds", "passes", "store reads", "worker MB", "driver MB", "restarts"
    table(title, "path", "steps", *costs, f"true variables of {N_TRUE}")
    with cluster("1GB") as client:
        bt.lars_path(np.eye(3), [1, 2, 4])  # Workers import the library.
        for name, job in jobs.items():
            before = sum(client.run(chunks_opened).values())
            with watched(client) as usage:
                seconds, fit = timed(job)
            reads = (sum(client.run(chunks_opened).values()) - before) / store.nchunks
            found = np.isin(true, fit.coef[[-1]].indices).sum()
            memory = usage.worker, usage.driver, usage.restarts
            row(name, fit.n_iter, seconds, fit.n_passes, reads, *memory, found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["store", "linear", "logistic"]
    parser.add_argument("--toy", action="store_true", help="run in seconds, on tiny arrays")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--share", type=float, default=1, help="of the full number of predictors")
    parser.add_argument("--scratch", help="a folder with room for 8 GB")
    options = parser.parse_args()
    n, steps, share = (50, 10, 0.01) if options.toy else (500, 100, options.share)
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        folder = Path(name)
        if "store" in options.only:
            shape = 2 * n, 5000 * max(1, round(200 * share))
            out_of_core(shape, 5000, steps, folder, np.random.default_rng(0))
            shutil.rmtree(folder / "x.zarr")
        if options.only == ["store"]:
            return
        x = np.random.default_rng(1).standard_normal((n, int(200_000 * share)))
        x -= x.mean(axis=0)
        x /= np.linalg.norm(x, axis=0)
        if "linear" in options.only:
            linear(x, np.random.default_rng(2), steps)
        if "logistic" in options.only:
            logistic(x, np.random.default_rng(3), steps, None if options.toy else folder)


if __name__ == "__main__":
    main()
