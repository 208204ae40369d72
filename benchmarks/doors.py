"""Every public function through numpy, xarray, Zarr on threads and Zarr on a cluster.

python benchmarks/doors.py [--only svd tucker] [--sizes small] [--doors numpy threads] [--toy]

A door's cell has the seconds of a warm call and, in brackets, the best peer's time over ours, so
above 1 is ahead. Each peer gets its fastest setting that is as accurate, and its better BLAS thread
count; given a store, it is charged the fastest bare read. "≥" marks a peer that was stopped, and
"†" one that is less accurate at every setting. For ratings and images, the first door is the data
in memory and the last two are files. Columns with slashes have a figure for each door. The limit is
one bare read or, if longer, the least arithmetic at the rate of BLAS. "Cold" is the import and the
first call in a new process, on threads, with the compiled kernels on disk.
"""

import argparse
import contextlib
import gc
import itertools
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import dask
import doors_decompositions
import doors_files
import doors_models
import doors_regression
from distributed import Client, LocalCluster
from doors_problems import CLUSTER, DOORS, THREADS, Problem, Setup
from doors_timing import Clock, Rival, Visit, best_rival, first_call, import_seconds, visit
from graphical_lasso import find_r
from harness import row, table, workers
from sparse_covariance import blas_rate
from threadpoolctl import threadpool_limits

import big_trcm as bt

JOBS = {
    job.__name__: job
    for module in (doors_models, doors_decompositions, doors_regression, doors_files)
    for job in module.JOBS
}
R_PACKAGES = {"glassoFast": "graphical_lasso", "glmnet": "dglars_path", "sva": "row_tests"}


def brief(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.2g}"


def cell(problem: Problem, door: str, ours: Visit, rival: Rival | None) -> str:
    if rival is None:
        return brief(ours.seconds)
    theirs = rival.seconds + ours.read_seconds * problem.doors[door].charged
    mark = "≥" if rival.stopped else "" if rival.accurate else "†"
    return f"{brief(ours.seconds)} ({mark}{brief(theirs / ours.seconds)}×)"


def measure(
    problem: Problem, local: LocalCluster | None, clock: Clock, doors: list[str]
) -> dict[str, Visit]:
    visits: dict[str, Visit] = {}
    for door in doors:
        with Client(local) if door == CLUSTER else contextlib.nullcontext() as client:
            visits[door] = visit(problem, problem.doors[door], client, clock, warm=bool(visits))
    # These doors lead to the same store, and a peer may read it by the fastest way.
    stored = [door for door in doors if problem.doors[door].charged]
    read = min((visits[door].read_seconds for door in stored), default=0.0)
    return visits | {door: replace(visits[door], read_seconds=read) for door in stored}


def report(
    name: str, problem: Problem, visits: dict[str, Visit], rival: Rival | None, rate: float
) -> list[str]:
    least = problem.operations / rate
    limits = [(v.seconds, max(v.read_seconds, least)) for v in visits.values()]
    errors = [v.error for v in visits.values() if v.error is not None]
    peer = rival.name if rival else "none"
    return [
        name,
        problem.title,
        *(cell(problem, door, visits[door], rival) if door in visits else "" for door in DOORS),
        f"{max(errors):.3g}" if errors else "",
        peer if rival is None or rival.error is None else f"{peer}: {rival.error:.3g}",
        "/".join(brief(seconds / limit) for seconds, limit in limits if limit),
        "/".join(str(v.passes) for v in visits.values() if v.passes),
        "/".join(f"{v.megabytes:.0f}" for v in visits.values()),
    ]


def imports(repeats: int) -> None:
    table("Imports, in a new process", "statement", "seconds", "× the first")
    statements = ["import xarray, dask.array", "import big_trcm"]
    base = None
    for statement in statements + ["from big_trcm import impute"] * (repeats > 1):
        seconds = import_seconds(statement, repeats)
        base = base or seconds
        row(f"`{statement}`", brief(seconds), brief(seconds / base))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, names, sizes = parser.add_argument, [*JOBS, "imports"], ["small", "large"]
    add("--toy", action="store_true", help="tiny arrays, one door each and no R, in seconds")
    add("--only", nargs="+", choices=names, default=names, metavar="JOB", help=", ".join(names))
    add("--sizes", nargs="+", choices=sizes, default=sizes)
    add("--doors", nargs="+", choices=[*DOORS, "cold"], default=[*DOORS, "cold"])
    add("--patience", type=float, default=2.5, help="stop a peer at this many times our time")
    add("--cpu", action="store_true", help="CPU time on one thread, for a busy machine")
    add("--rscript", nargs="+", default=[], help="tried before the one on PATH")
    options = parser.parse_args()
    if options.cpu:
        options.doors = [door for door in options.doors if door not in (CLUSTER, "cold")]
    if options.toy:
        options.sizes = ["toy"]
    return options


def main() -> None:
    options = parse()
    names = [name for name in options.only if name in JOBS]
    wanted = [package for package, job in R_PACKAGES.items() if job in names and not options.toy]
    found = {package: find_r(package, [*options.rscript, "Rscript"]) for package in wanted}
    rscripts = {package: program for package, program in found.items() if program}
    clock = Clock(
        time.process_time if options.cpu else time.perf_counter, 0 if options.toy else 0.4
    )
    # Some rows stop early on purpose, and every row shows its error.
    warnings.simplefilter("ignore", bt.ConvergenceWarning)
    if "imports" in options.only:
        imports(1 if options.toy else 3)
    with contextlib.ExitStack() as stack:
        local = None
        if options.cpu:
            stack.enter_context(dask.config.set(num_workers=1))
            stack.enter_context(threadpool_limits(1))
        rate = blas_rate(200 if options.toy else 2500)
        if CLUSTER in options.doors and names:
            local = stack.enter_context(workers(processes=not options.toy))
        table(
            f"Seconds, and the lead over the best peer. float32 BLAS: {rate / 1e9:.0f} GFLOP/s",
            *("job", "input, chunks", "numpy", "xarray", "Zarr, threads", "Zarr, cluster", "error"),
            *("best peer: its error", "× limit", "passes", "peak MB", "cold: import + call"),
        )
        gc.freeze()  # Each visit starts with a collection, which need not search the imports.
        for turn, (name, size) in enumerate(itertools.product(names, options.sizes)):
            with tempfile.TemporaryDirectory() as folder:
                problem = JOBS[name](Setup(size, Path(folder), rscripts))
                doors = [door for door in options.doors if door in problem.doors]
                if not doors:
                    continue
                if options.toy:
                    doors = [doors[turn % len(doors)]]
                visits = measure(problem, local, clock, doors)
                rival = best_rival(problem, visits[doors[0]], clock, options.patience)
                cold = ()
                if "cold" in options.doors and (
                    size == "small" or (options.toy and name == "q_values")
                ):
                    door = THREADS if THREADS in problem.doors else doors[0]
                    cold = first_call(problem, problem.doors[door])
                row(*report(name, problem, visits, rival, rate), " + ".join(map(brief, cold)))


if __name__ == "__main__":
    main()
