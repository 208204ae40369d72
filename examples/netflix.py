"""Fit a model to ratings on a local Dask cluster, test it, save it and recommend films.

With no path, it first generates files in the layout of the Netflix Prize.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster

import big_trcm as bt

# Enough to tell the error to three digits, and few enough to predict in memory.
MOST_HELD_OUT = 1_000_000


def fit_and_test(source: str | Path) -> bt.TRCM:
    ratings = bt.read_ratings(source)
    print(ratings)
    train, test = ratings.split(min(0.1, MOST_HELD_OUT / ratings.n_ratings))
    model = bt.fit_trcm(train)

    held_out = test.to_frame()
    predicted = model.predict(held_out["row"], held_out["column"])
    errors = held_out["value"] - predicted["prediction"]
    print(f"Spread of the held-out ratings: {held_out['value'].std():.4f}")
    print(f"RMSE on them: {np.sqrt(np.mean(errors**2)):.4f}")
    print(f"Within their 90% intervals: {np.mean(errors.abs() < 1.645 * predicted['std']):.1%}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a Netflix Prize or MovieLens file or directory")
    parser.add_argument("--generate", type=int, default=1_000_000, help="how many ratings")
    parser.add_argument("--workers", type=int, default=2, help="0 for threads")
    parser.add_argument("--output", type=Path, default=Path("netflix-model.zarr"))
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        if args.workers:
            local = LocalCluster(
                n_workers=args.workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
            )
            stack.enter_context(Client(stack.enter_context(local)))
        source = args.path
        if source is None:
            source = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            shape = (max(200, args.generate // 200), min(17_770, max(200, args.generate // 500)))
            made = bt.generate_ratings(shape, args.generate, directory=source)
            print(f"Noise floor: {made.noise_floor:.4f}")
        fit_and_test(source).save(args.output, overwrite=True)

    # A saved model needs neither the cluster nor the ratings.
    model = bt.load(args.output)
    user = model.row_labels[0]
    best = model.recommend(user, k=5)
    print(f"\nFor user {user}:\n{best}")
    film = best.index[0]
    print(f"\nFor a newcomer who gave film {film} five stars:\n{model.recommend({film: 5}, k=5)}")


if __name__ == "__main__":
    main()
