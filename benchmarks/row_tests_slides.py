"""The four models in the talk of Allen and Tibshirani (2010), under each method of `row_tests`.

python benchmarks/row_tests_slides.py [--replicates 30] [--toy]

There are 250 genes and 25 + 25 arrays, and 50 genes differ by one. The talk does not give the
noise, so it was chosen to match the published figures for the t test. No noise matched those of
the last model, which is shown with both signs of the arrays' correlation.
"""

import argparse

import numpy as np
import scipy.stats
from harness import row, table
from row_tests_designs import autoregressive
from threadpoolctl import threadpool_limits

import big_trcm as bt

METHODS = {"t": "t test", "sphered": "sphered", "gls": "default"}
# For the t test and after sphering.
PUBLISHED = {
    "latent variables": ("0.189 / 0.383", "0.167 / 0.166"),
    "random effects": ("0.52 / 0.0229", "0.154 / 0.207"),
    "gene correlations": ("0.169 / 0.19", "0.141 / 0.185"),
    "gene and array, +0.5": ("0.111 / 0.426", "0.105 / 0.124"),
    "gene and array, -0.5": ("0.111 / 0.426", "0.105 / 0.124"),
}
GROUPS, N_REJECTED = np.repeat([0, 1], 25), 55


def in_blocks(size, correlation):
    """A root of the covariance of autoregressive blocks of ten."""
    return np.kron(np.eye(size // 10), np.linalg.cholesky(autoregressive(10, correlation)))


def draw(model, n_genes, rng):
    """The matrix, and which genes differ."""
    x = rng.standard_normal((n_genes, 50))
    if model == "latent variables":
        x += rng.standard_normal((n_genes, 2)) @ rng.integers(0, 2, (2, 50))
    elif model == "random effects":
        batches = rng.normal(np.linspace(-0.5, 0.5, 5), np.sqrt(0.5), (n_genes, 5))
        x = in_blocks(n_genes, 0.9) @ x + np.repeat(batches, 10, axis=1)
    elif model == "gene correlations":
        x = in_blocks(n_genes, -0.9) @ x
    else:
        x = in_blocks(n_genes, 0.9) @ x @ in_blocks(50, float(model.split()[-1])).T
    effects = np.repeat([-1, 1, 0], [n_genes // 10, n_genes // 10, n_genes * 8 // 10])
    return x + np.outer(effects, GROUPS - 0.5), effects != 0


def scores(found, changed):
    top, rejected = found.p_value.nsmallest(N_REJECTED).index, found.q_value <= 0.1
    false = rejected[~changed].sum() / max(rejected.sum(), 1)
    return 1 - changed[top].mean(), found.q_value[top].max(), false, rejected[changed].mean()


def cell(pairs):
    means, errors = pairs.mean(axis=0), scipy.stats.sem(pairs)
    return " / ".join(
        f"{mean:.3f} ± {error:.3f}" for mean, error in zip(means, errors, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=30)
    parser.add_argument("--toy", action="store_true", help="two replicates of one small model")
    args = parser.parse_args()
    models, n_genes, count = list(PUBLISHED), 250, args.replicates
    if args.toy:
        models, n_genes, count = models[:1], 60, 2
    title = f"True false discovery proportion / estimated rate at {N_REJECTED} rejections"
    names, results = METHODS.values(), {}
    table(f"{title}, {count} replicates", "model", "published t test", "published sphered", *names)
    for model in models:
        studies = [draw(model, n_genes, np.random.default_rng(seed)) for seed in range(count)]
        with threadpool_limits(1):  # The matrices are small.
            results[model] = [
                np.array(
                    [scores(bt.row_tests(x, GROUPS, method=name), true) for x, true in studies]
                )
                for name in METHODS
            ]
        row(model, *PUBLISHED[model], *(cell(each[:, :2]) for each in results[model]))
    table("False discovery proportion / power of the step-up rule at 0.10", "model", *names)
    for model, found in results.items():
        row(model, *(cell(each[:, 2:]) for each in found))


if __name__ == "__main__":
    main()
