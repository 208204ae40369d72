"""Filling wholly missing time points with "autoregressive", beside interpolation.

python benchmarks/time_points.py DATA     (the winds alone without DATA)
"""

import argparse
from pathlib import Path

import matrices
import numpy as np
import pandas as pd
from harness import row, table, timed

import big_trcm as bt

HAXBY_RUN = 121


def patterns(n_times: int) -> dict[str, np.ndarray]:
    """The time points to hide: a tenth at random, two stretches, or both ends."""
    single = np.random.default_rng(1).choice(n_times, n_times // 10, replace=False)
    stretches = np.r_[np.arange(6) + n_times // 5, np.arange(4) + 3 * n_times // 5]
    ends = np.r_[0, 1, n_times - 2, n_times - 1]
    return {"single": single, "stretches": stretches, "ends": ends, "single + 20%": single}


def interpolated(x: np.ndarray, runs: np.ndarray, method: str) -> np.ndarray:
    """Within each run, with the nearest value beyond its first and last."""
    parts = (pd.DataFrame(x[:, runs == run].T) for run in np.unique(runs))
    inside = (part.interpolate(method, limit_area="inside") for part in parts)
    return np.hstack([part.ffill().bfill().to_numpy().T for part in inside])


def compare(name: str, truth: np.ndarray, runs: np.ndarray, only: str | None = None) -> None:
    for pattern, times in patterns(truth.shape[1]).items():
        if only not in (None, pattern):
            continue
        x = matrices.hide(truth, 0.2) if "%" in pattern else truth.copy()
        x[:, times] = np.nan
        seconds, done = timed(
            lambda x=x: bt.impute(x, columns="autoregressive", runs=runs, std=True)
        )
        means = np.broadcast_to(np.nanmean(x, axis=1, keepdims=True), x.shape)
        fills = done.filled, interpolated(x, runs, "linear"), interpolated(x, runs, "pchip"), means
        errors = [float(np.sqrt(np.mean((each - truth)[:, times] ** 2))) for each in fills]
        covered = (np.abs(done.filled - truth) <= 1.645 * done.std)[:, times]
        row(name, pattern, *errors, done.model.order, f"{100 * covered.mean():.1f}", seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real data")
    parser.add_argument("--toy", action="store_true", help="a corner of the winds, in seconds")
    args = parser.parse_args()
    table(
        "RMSE in the missing time points",
        *("matrix", "missing", "impute", "linear", "PCHIP", "row means"),
        *("order", "90% intervals cover", "seconds, with std"),
    )
    if args.toy:
        compare("toy", matrices.load("toy", None)[:40], np.zeros(20), only="single")
        return
    for name in ["winds", "haxby"] if args.data else ["winds"]:
        truth = matrices.load(name, args.data)
        runs = np.arange(truth.shape[1]) // HAXBY_RUN * (name == "haxby")
        compare(name, truth, runs)
        # With this few series, time is the long side.
        compare(f"{name}, 40 series", truth[:: len(truth) // 40][:40], runs)


if __name__ == "__main__":
    main()
