"""Sparse regression paths against scikit-learn and R's dglars, and in Wit's logistic simulations.

`--data` is a folder with `breast.npz` (Bartlett and Witton, as in dglars) and the two paths that
dglars 2.1.7 computes on it. The L1 rows need `Rscript` with glmnet.
"""

import argparse
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from harness import row, table
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lars_path

import big_trcm as bt

SHARES = np.array([0.2, 0.4, 0.6, 0.8, 1.0])
N_TRUE = 10
# A step of the L1 path is a variable entering or leaving, counted along a fine grid of penalties.
L1_PATHS = """
suppressMessages(library(glmnet)); glmnet.control(fdev = 0, devmax = 1)
given <- commandArgs(TRUE); n <- as.integer(given[2]); p <- as.integer(given[3])
input <- file(given[1], "rb")
while (length(y <- readBin(input, "double", n))) {
  x <- matrix(readBin(input, "double", n * p), n)
  beta <- glmnet(x, y, "binomial", nlambda = 300, lambda.min.ratio = 1e-4, thresh = 1e-9)$beta
  active <- as.matrix(beta != 0)
  steps <- cumsum(c(0, colSums(active[, -1] != active[, -ncol(active)])))
  cat(colSums(active[1:10, ])[findInterval(round(n * (1:5) / 5), steps)], "\n")
}
"""


def references(data):
    table("Largest differences from other programs", "path", "peer", "points", "difference")
    x, y = load_diabetes(return_X_y=True)
    for method in "lar", "lasso":
        alphas, _, coef = lars_path(x, y, method=method)
        ours = bt.lars_path(x, y, method=method)
        gaps = (
            np.abs(ours.coef.toarray() - coef.T).max(),
            np.abs(ours.gamma / len(y) - alphas).max(),
        )
        row(f"diabetes, {method}", "scikit-learn", len(alphas), max(gaps))
    if data is None:
        return
    x, y = (np.load(data / "breast.npz")[name] for name in "Xy")
    for method in "dglars", "dglasso":
        ours = bt.dglars_path(x, y, "binomial", method=method, gamma_min=0.5)
        theirs = pd.read_csv(data / f"breast_{method}_path.csv", index_col="gamma")
        theirs = theirs.reindex(columns=["intercept", *(f"x{j}" for j in range(x.shape[1]))])
        fits = [[ours.intercept_at(g), *ours.coefficients(g)] for g in theirs.index]
        gap = np.abs(fits - theirs.fillna(0).to_numpy()).max()
        row(f"breast, {method}", "dglars", len(theirs), gap)


def three_true_predictors(sizes, p, n_replicates):
    title = f"logit = 1 + 2 x1 + 3 x2 + 4 x3 among {p} predictors, {n_replicates} replicates"
    found = "true among the first 3", "true among the first 15", "true by BIC", "false by BIC"
    table(title, "n", *found)
    for n in sizes:
        counts = []
        for replicate in range(n_replicates):
            rng = np.random.default_rng([n, replicate])
            x = rng.standard_normal((n, p))
            y = 1 + x[:, :3] @ [2, 3, 4] > rng.logistic(size=n)
            path = bt.dglars_path(x, y, "binomial", method="dglars", max_iter=15)
            true, chosen = path.to_frame().columns < 3, path.coefficients("bic").to_numpy() != 0
            counts.append([true[:3].sum(), true.sum(), chosen[:3].sum(), chosen[3:].sum()])
        row(n, *np.mean(counts, axis=0))


def two_groups(n, p, replicate):
    """Two groups of five true predictors, with a correlation of 0.9 within each."""
    rng = np.random.default_rng([n, p, replicate])
    x = rng.standard_normal((n, p))
    common = np.repeat(rng.standard_normal((n, 2)), N_TRUE // 2, axis=1)
    x[:, :N_TRUE] = np.sqrt(0.9) * common + np.sqrt(0.1) * x[:, :N_TRUE]
    return x, (5 * x[:, :N_TRUE].sum(axis=1) > rng.logistic(size=n)).astype(float)


def found_by_dglars(n, p, n_replicates):
    for replicate in range(n_replicates):
        x, y = two_groups(n, p, replicate)
        path = bt.dglars_path(x, y, "binomial", method="dglars", gamma_min=0, max_iter=n)
        steps = np.minimum(np.round(n * SHARES).astype(int), path.n_iter)
        yield np.count_nonzero(path.coef[:, :N_TRUE].toarray()[steps], axis=1)


def found_by_l1(n, p, n_replicates):
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data"), Path(folder, "peer.R")
        script.write_text(L1_PATHS)
        with data.open("wb") as file:
            for replicate in range(n_replicates):
                x, y = two_groups(n, p, replicate)
                file.write(np.append(y, x.T).data)
        command = ["Rscript", script, data, str(n), str(p)]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.loadtxt(printed.splitlines(), ndmin=2)


def true_variables(shapes, n_replicates, with_r):
    title = f"True variables of {N_TRUE} after k steps: mean (standard error) of {n_replicates}"
    table(title, "method", "n", "p", *(f"k/n = {share}" for share in SHARES))
    methods = {"dgLARS": found_by_dglars} | ({"L1, glmnet": found_by_l1} if with_r else {})
    for name, method in methods.items():
        for n, p in shapes:
            found = np.array([*method(n, p, n_replicates)])
            errors = found.std(axis=0, ddof=1) / np.sqrt(n_replicates)
            row(name, n, p, *map("{:.2f} ({:.2f})".format, found.mean(axis=0), errors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="run in seconds, on tiny arrays")
    parser.add_argument("--data", type=Path, help="the folder with the breast cancer data")
    parser.add_argument("--replicates", type=int, default=200, help="0 skips the simulations")
    options = parser.parse_args()
    references(options.data)
    # These classes are separable, and a path that ends there counts with its last point.
    warnings.simplefilter("ignore", bt.ConvergenceWarning)
    if options.toy:
        three_true_predictors([50], 100, 2)
        true_variables([(20, 50)], 2, with_r=False)
    elif options.replicates:
        three_true_predictors([100, 200, 500], 5000, options.replicates)
        shapes = [(50, 500), (50, 1000), (100, 500), (100, 1000)]
        true_variables(shapes, options.replicates, with_r=shutil.which("Rscript") is not None)


if __name__ == "__main__":
    main()
