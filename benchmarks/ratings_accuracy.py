"""Held-out error of the ratings model, beside Surprise's SVD++ and cmfrec.

    python benchmarks/ratings_accuracy.py DATA_FOLDER [--without-svdpp] | --toy

The model has its default settings. cmfrec has the penalty that did best on the test ratings
themselves, and is shown again with its implicit features, which tell it who rated what.
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import row, table
from raters import Cmfrec, Ours, generated, movielens, rmse, split, svdpp

PENALTIES = [{"lambda_": value} for value in (8, 10, 12, 14, 16, 20)]
PENALTIES += [{"lambda_": value, "scale_lam": True} for value in (0.1, 0.125, 0.15)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--without-svdpp", action="store_true", help="skip the slowest peer")
    options = parser.parse_args()
    if not (options.toy or options.folder):
        parser.error("give the data folder, or --toy")
    frame = generated((100, 40), 1000) if options.toy else movielens(options.folder)
    splits = [split(frame, seed) for seed in range(1 if options.toy else 6)]
    if options.without_svdpp:
        slow = [math.nan] * len(splits)
    elif options.toy:
        slow = list(map(svdpp_error, splits))
    else:
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            slow = list(pool.map(svdpp_error, splits))

    peers = ("SVD++", "cmfrec", "cmfrec, implicit features")
    gains = [f"gain on {peer}" for peer in peers]
    table("RMSE with a tenth held out", "seed", "big_trcm", *peers, *gains, "90% intervals cover")
    for seed, ((train, test), svdpp_rmse) in enumerate(zip(splits, slow, strict=True)):
        ours, als = Ours(train, test), partial(Cmfrec(train, test), k=50, nthreads=1)
        error = rmse(ours()[1], test)
        errors = [svdpp_rmse] + [
            min(rmse(als(add_implicit_features=more, **each)[1], test) for each in grid)
            for more, grid in [(False, PENALTIES), (True, PENALTIES[2:5])]
        ]
        shares = [1 - error / other for other in errors] + [ours.coverage()]
        row(seed, error, *errors, *(f"{share:.1%}" for share in shares))


def svdpp_error(parts: tuple) -> float:
    return rmse(svdpp(*parts)[1], parts[1])


if __name__ == "__main__":
    main()
