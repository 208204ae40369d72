"""From text files in the Netflix Prize's layout to a saved model, on two workers of 2 GB.

    python benchmarks/ratings_netflix.py [--millions 10 100] [--scratch DIRECTORY] | --toy

The ratings are generated. The users grow with them, to 480,189 at 100 million; the films stay
17,770. The largest size needs 6 GB of disk.
"""

import argparse
import tempfile
from pathlib import Path

from distributed import Client
from harness import cluster, row, table, timed, watched
from raters import rmse

import big_trcm as bt


def run(
    client: Client | None, shape: tuple[int, int], n_ratings: int, rank: int, folder: Path
) -> float:
    """Print each figure as it is known, and return the seconds from files to saved model."""
    made = bt.generate_ratings(shape, n_ratings, directory=folder / "files", scratch=folder)
    title = f"{shape[0]:,} × {shape[1]:,}, {n_ratings:,} ratings, rank {rank}"
    table(title, "step", "seconds", "peak MB, worker", "peak MB, driver", "restarts")
    times = []

    def step(name: str, job):
        with watched(client) as usage:
            seconds, result = timed(job)
        times.append(seconds)
        row(name, seconds, usage.worker, usage.driver, usage.restarts)
        return result

    ratings = step("read", lambda: bt.read_ratings(folder / "files", scratch=folder))
    train, test = step("hold out 1%", lambda: ratings.without_times().split(0.01, scratch=folder))
    model = step("fit", lambda: bt.fit_trcm(train, rank=rank, scratch=folder))
    step("save", lambda: model.save(folder / "model.zarr"))
    row("all", sum(times), "", "", "")

    held, n_iter = test.to_frame(), model.n_iter
    model = bt.load(folder / "model.zarr")
    answers = model.predict(held.row, held.column)
    covered = (answers.prediction - held.value).abs() <= 1.645 * answers["std"]
    columns = ("iterations", "seconds each, with the start", "held-out RMSE", "noise floor")
    table("The saved model", *columns, "90% intervals cover", "seconds for a known user's top ten")
    seconds, _ = timed(lambda: model.recommend(model.row_labels[-1]))
    error = rmse(answers.prediction, held)
    row(n_iter, times[2] / n_iter, error, made.noise_floor, f"{covered.mean():.1%}", seconds)
    return sum(times)


def warm_up() -> None:
    """Keep compiling out of the first size's time, where it would flatter the ratio."""
    with tempfile.TemporaryDirectory() as folder:
        bt.generate_ratings((100, 40), 1000, directory=Path(folder, "files"))
        bt.fit_trcm(bt.read_ratings(Path(folder, "files")), rank=2, rtol=0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    if options.toy:
        with tempfile.TemporaryDirectory() as folder:
            run(None, (100, 40), 1900, 2, Path(folder))
        return
    totals = []
    with cluster("2GB") as client:
        warm_up()
        for millions in options.millions:
            shape = (round(4801.89 * millions), 17_770)
            with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
                totals.append(run(client, shape, round(millions * 1e6), 32, Path(folder)))
    table("Growth", "times the ratings", "times the seconds")
    row(options.millions[-1] / options.millions[0], totals[-1] / totals[0])


if __name__ == "__main__":
    main()
