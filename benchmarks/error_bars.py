"""How often fill ± 1.645 std holds the hidden truth, and what `std=True` costs.

python benchmarks/error_bars.py DATA     (the winds alone without DATA)
"""

import argparse
from pathlib import Path

import matrices
import numpy as np
from harness import row, table, timed

import big_trcm as bt


def by_quintile(covered: np.ndarray, key: np.ndarray) -> str:
    shares = [100 * part.mean() for part in np.array_split(covered[np.argsort(key)], 5)]
    return f"{min(shares):.1f} to {max(shares):.1f}"


def measure(name: str, truth: np.ndarray, pattern: float | str) -> None:
    x = matrices.hide(truth, pattern)
    alone, _ = timed(lambda: bt.impute(x))
    seconds, done = timed(lambda: bt.impute(x, std=True))
    hidden = np.isnan(x) & ~np.isnan(truth) & ~np.isnan(done.filled)
    errors, std = np.abs(done.filled - truth)[hidden], done.std[hidden]
    covered = errors <= 1.645 * std
    variances = np.nanvar(truth, axis=1)[np.nonzero(hidden)[0]]
    # The narrowest interval of one width that covers as many, chosen knowing the truth.
    constant = np.quantile(errors, covered.mean())
    row(
        name,
        pattern,
        f"{100 * covered.mean():.1f}",
        by_quintile(covered, std),
        by_quintile(covered, variances),
        by_quintile(errors <= constant, std),
        f"{1.645 * std.mean() / constant:.2f}",
        f"{alone:.2f}",
        f"{seconds / alone:.2f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real data")
    parser.add_argument("--toy", action="store_true", help="a corner of the winds, in seconds")
    parser.add_argument("--hidden", nargs="+", default=["0.2", "clouds"])
    args = parser.parse_args()
    patterns = [0.2] if args.toy else [p if p == "clouds" else float(p) for p in args.hidden]
    names = ["toy"] if args.toy else matrices.NAMES if args.data else ["winds"]

    if not args.toy:  # Load the compiled kernels before anything is timed.
        bt.impute(matrices.hide(matrices.load("toy", None), 0.2), rows="neighbors", std=True)
    table(
        "Coverage of 90% intervals, in %",
        *("matrix", "hidden", "all cells", "quintiles of std", "quintiles of row variance"),
        *("one width, quintiles of std", "mean width / one width", "fill, s", "with std / fill"),
    )
    for pattern in patterns:
        for name in names:
            measure(name, matrices.load(name, args.data), pattern)


if __name__ == "__main__":
    main()
