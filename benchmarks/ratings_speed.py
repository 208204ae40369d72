"""The time that the ratings model and cmfrec take to reach cmfrec's best error, and serving times.

    python benchmarks/ratings_speed.py DATA_FOLDER [--only movielens|generated] | --toy

Both use every core, and both get the rank and the number of iterations that reach the error
soonest. cmfrec need only come within 0.1% of its own best.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
from harness import row, table, timed
from raters import Cmfrec, Ours, generated, movielens, rmse, split, svdpp

_ITERATIONS = 10
Run = tuple[float, float, str]


def soonest(
    run: Callable[[int, int], tuple], ranks: Sequence[int], test: pd.DataFrame, target: float
) -> Run:
    """The seconds, error and settings of the quickest run that reaches the target.

    Iterations are found by bisection. Ranks go down until one fails.
    """
    best = (math.inf, math.nan, "never")
    for rank in ranks:
        failing, reaching = 0, _ITERATIONS + 1
        while reaching - failing > 1:
            n_iter = (failing + reaching) // 2
            seconds, predictions = run(rank, n_iter)
            if (error := rmse(predictions, test)) <= target:
                reaching = n_iter
                best = min(best, (seconds, error, f"rank {rank}, {n_iter} iterations"))
            elif seconds > best[0]:
                break
            else:
                failing = n_iter
        if reaching > _ITERATIONS:
            break
    return best


def race(name: str, frame: pd.DataFrame, penalties: Sequence[float], repeats: int) -> Ours:
    train, test = split(frame, 0)
    ours, als = Ours(train, test), Cmfrec(train, test)
    table(f"{name}: {len(frame):,} ratings", "fit", "settings", "seconds", "RMSE")
    tuning = []
    for penalty in penalties:
        seconds, predictions = als(repeats, k=50, lambda_=penalty, niter=_ITERATIONS)
        tuning.append((rmse(predictions, test), seconds, penalty))
        row("cmfrec", f"rank 50, {_ITERATIONS} iterations, λ = {penalty}", seconds, tuning[-1][0])
    target, seconds, penalty = min(tuning)
    theirs = min(
        (seconds, target, f"rank 50, {_ITERATIONS} iterations"),
        soonest(
            lambda k, n: als(repeats, k=k, lambda_=penalty, niter=n),
            (50, 32, 16, 8),
            test,
            1.001 * target,
        ),
    )
    row("cmfrec, soonest", theirs[2], *theirs[:2])
    ours(rank=2, max_iter=2)  # Compiles the kernels, or loads them.
    mine = soonest(lambda k, n: ours(repeats, rank=k, max_iter=n), (16, 8, 4), test, target)
    row("big_trcm, soonest", mine[2], *mine[:2])
    row("its share of cmfrec's time", "", f"{mine[0] / theirs[0]:.2f}", "")
    ours.seconds, predictions = ours(repeats)
    row(
        "big_trcm",
        f"default: {ours.model.n_iter} iterations",
        ours.seconds,
        rmse(predictions, test),
    )
    return ours


def against_svdpp(frame: pd.DataFrame, ours: Ours) -> None:
    seconds, predictions = svdpp(*split(frame, 0))
    row(
        "SVD++", "default, with its cache; it has one thread", seconds, rmse(predictions, ours.test)
    )
    row("its multiple of the default's time", "", f"{seconds / ours.seconds:.1f}", "")


def serving(ours: Ours) -> None:
    model, test = ours.model, ours.test
    iteration = (ours.seconds - ours(max_iter=1)[0]) / (model.n_iter - 1)
    newcomer = dict(zip(model.column_labels[:40:2], [5, 1, 4, 3] * 5, strict=True))
    table("Serving", "job", "milliseconds", "share of an iteration")
    row("one iteration of the fit", 1e3 * iteration, 1.0)
    for job, call in {
        "top ten for a new user with 20 ratings": partial(model.recommend, newcomer),
        "top ten for a known user": partial(model.recommend, model.row_labels[-1]),
        "ten similar columns": partial(model.similar_columns, model.column_labels[0]),
        f"{len(test):,} predictions": partial(model.predict, test.row, test.column),
    }.items():
        seconds, _ = timed(call, 3)
        row(job, 1e3 * seconds, seconds / iteration)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", choices=["movielens", "generated"])
    options = parser.parse_args()
    if options.toy:
        frame = generated((100, 40), 1000)
        against_svdpp(frame, ours := race("Generated", frame, [10], 1))
        serving(ours)
        return
    if options.only != "generated":
        if not options.folder:
            parser.error("give the data folder, --only generated, or --toy")
        frame = movielens(options.folder)
        against_svdpp(frame, race("MovieLens", frame, (10, 12, 14, 16), 3))
    if options.only != "movielens":
        serving(race("Generated", generated((48_000, 17_770), 10_000_000), (20, 30, 45), 1))


if __name__ == "__main__":
    main()
