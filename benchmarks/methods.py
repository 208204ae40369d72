"""The named imputation methods beside the default, and the size and power of `identity_test`."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from harness import row, table, timed
from matrices import hide, load, rmse
from scipy.linalg import toeplitz

import big_trcm as bt

CALLS = {
    "default": {},
    "marginal EM": {"method": "marginal_em"},
    "one-step L2": {"method": "one_step", "rows": "l2", "columns": "l2"},
    "one-step L1": {"method": "one_step", "rows": "l1", "columns": "l1"},
    "ECM L2": {"method": "ecm"},
    "Gibbs": {"method": "gibbs"},
}


def autoregressive(
    shape: tuple[int, int], correlations: tuple[float, float], seed: int
) -> np.ndarray:
    rows, columns = (
        np.linalg.cholesky(toeplitz(correlation ** np.arange(size)))
        for size, correlation in zip(shape, correlations, strict=True)
    )
    return rows @ np.random.default_rng(seed).normal(size=shape) @ columns.T


def methods(matrices: dict[str, np.ndarray], calls: dict[str, dict]) -> None:
    table("RMSE (seconds) with a fifth of the cells hidden", "matrix", *calls)
    for name, truth in matrices.items():
        gappy = hide(truth, 0.2)
        runs = (timed(partial(bt.impute, gappy, **options)) for options in calls.values())
        row(name, *(f"{rmse(done, truth, gappy):.3f} ({seconds:.1f})" for seconds, done in runs))


def identity(n_replicates: int) -> None:
    title = f"Share of {n_replicates} matrices of 60 × 20 rejected at 0.05"
    table(title, "AR of the rows", "AR of the columns", "Σ = I", "Δ = I")
    for correlations in [(0.0, 0.0), (0.9, 0.0), (0.0, 0.9), (0.3, 0.3)]:
        p_values = [
            [
                bt.identity_test(x, side, n_simulations=99, seed=seed).p_value
                for side in ("rows", "columns")
            ]
            for seed in range(n_replicates)
            for x in [autoregressive((60, 20), correlations, seed)]
        ]
        row(*correlations, *np.mean(np.array(p_values) <= 0.05, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real matrices")
    parser.add_argument("--toy", action="store_true", help="one small matrix, in seconds")
    args = parser.parse_args()
    matrices = {"50 × 50, AR 0.8 and 0.6": autoregressive((50, 50), (0.8, 0.6), 0)}
    if args.data:
        matrices |= {name: load(name, args.data) for name in ("spellman800", "golub")}
    methods(matrices, dict([*CALLS.items()][1:3]) if args.toy else CALLS)
    identity(3 if args.toy else 500)


if __name__ == "__main__":
    main()
