"""Fit a model to ratings, test it on held-out ones, save it, and recommend films.

With no path, it generates ratings that are as skewed as those of the Netflix Prize.
"""

import argparse
import re
from pathlib import Path

import numpy as np

import big_trcm as bt
import big_trcm.plot  # Without matplotlib, stop now rather than after the work.

# Enough to tell the error to three digits, and few enough to predict in memory.
MOST_HELD_OUT = 1_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="CSV, Parquet, MovieLens or Netflix Prize files")
    for name in ("row", "column", "value"):
        text = f"the name or position of the field with the {name}s, if it is unusual"
        parser.add_argument(f"--{name}", type=lambda f: int(f) if f.isdigit() else f, help=text)
    parser.add_argument("--output", type=Path, default=Path("ratings-output"))
    args = parser.parse_args()

    if args.path:
        try:
            ratings = bt.read_ratings(args.path, row=args.row, column=args.column, value=args.value)
        except (OSError, ValueError) as error:
            parser.error(re.sub(r"\b(row|column|value)=", r"--\1=", str(error)))
    else:
        ratings = bt.generate_ratings((1000, 300), 50_000, rank=8).ratings
    print(ratings)

    train, test = ratings.split(min(0.1, MOST_HELD_OUT / ratings.n_ratings))
    model = bt.fit_trcm(train)
    held_out = test.to_frame()
    predicted = model.predict(held_out["row"], held_out["column"])
    errors = held_out["value"] - predicted["prediction"]
    print(f"Spread of the held-out ratings: {held_out['value'].std():.4f}")
    print(f"RMSE on them: {np.sqrt(np.mean(errors**2)):.4f}")
    print(f"Within their 90% intervals: {np.mean(errors.abs() < 1.645 * predicted['std']):.1%}")

    args.output.mkdir(parents=True, exist_ok=True)
    model.plot().savefig(args.output / "model.png")
    model.save(args.output / "model.zarr", overwrite=True)

    # A saved model does not need the ratings.
    model = bt.load(args.output / "model.zarr")
    user, film = model.row_labels[0], ratings.column_labels[ratings.column_counts.argmax()]
    print(f"\nFor user {user}:\n{model.recommend(user, k=5)}")
    newcomer = model.recommend({film: held_out["value"].max()}, k=5)
    print(f"\nFor a newcomer who loved film {film}:\n{newcomer}")
    print(f"\nWrote model.zarr and model.png in {args.output}")


if __name__ == "__main__":
    main()
