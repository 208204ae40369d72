"""`plan` against what six jobs then take, at one size and at ten times that size.

Each job and scheduler gets new processes. They count as idle once they have run the job on a
toy input, which loads its code, and both sizes are measured from that same level.
"""

import argparse
import contextlib
import gc
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import zarr
from distributed import Client
from fields import Field
from harness import cluster, row, table, watched

import big_trcm as bt
from big_trcm.engine.allocator import return_freed_memory
from big_trcm.engine.passes import Engine

TOY = 0.02


def write_low_rank(path: Path, shape: tuple[int, ...], height: int, rank: int) -> None:
    rng = np.random.default_rng(0)
    store = zarr.create_array(path, shape=shape, chunks=(height, *shape[1:]), dtype="f4")
    patterns = rng.standard_normal((rank, *shape[1:2], *[1] * (len(shape) - 2)), np.float32)
    if len(shape) > 2:
        patterns = patterns * rng.standard_normal((rank, 1, shape[2]), np.float32)
    for start in range(0, shape[0], height):
        weights = rng.standard_normal((min(height, shape[0] - start), rank), np.float32)
        block = np.tensordot(weights, patterns, 1)
        store[start : start + height] = block + rng.random(block.shape, np.float32)


def write_field(path: Path, scale: float) -> None:
    x = Field(int(20_000 * scale), 100, knots=24).with_gaps().astype(float)
    zarr.create_array(path, data=x, chunks=(5000, 100), fill_value=np.nan)


def write_tall(path: Path, scale: float) -> None:
    write_low_rank(path, (int(25_000 * scale), 600), 2000, 20)


def write_lines(path: Path, scale: float) -> None:
    write_low_rank(path, (int(600 * scale), 10_000), 100, 20)


def write_cube(path: Path, scale: float) -> None:
    side = 300 if scale >= 1 else 40
    write_low_rank(path, (max(int(150 * scale), 20), side, side), 10, 10)


def write_ratings(path: Path, scale: float) -> None:
    shape = int(20_000 * scale), 4000 if scale >= 1 else 200
    bt.generate_ratings(shape, int(1_000_000 * scale), rank=8, store=path)


@dataclass(frozen=True)
class Job:
    """A call, the input for it, and what its user is taken to know of that input."""

    function: str
    write: Callable[[Path, float], None]
    options: dict
    known: dict

    def arguments(self, source: Path) -> tuple[Callable, object, dict]:
        x = bt.read_ratings(source) if self.write is write_ratings else source
        options = self.options | {"scratch": source.with_name("scratch")}
        if "overwrite" in options:
            options["out"] = source.with_name("out.zarr")
        return getattr(bt, self.function), x, options

    def __call__(self, source: Path) -> int:
        function, x, options = self.arguments(source)
        result = function(x, **options)
        return result.attrs["n_passes"] if self.function == "row_tests" else result.n_passes


JOBS = {
    "impute": Job("impute", write_field, {"memory": "80MB", "overwrite": True}, {"missing": 0.1}),
    "svd": Job(
        "svd", write_tall, {"rank": 20, "center": "columns", "memory": "150MB"}, {"missing": 0}
    ),
    "sparse_covariance": Job(
        "sparse_covariance",
        write_lines,
        {"threshold": 0.7, "correlation": True, "memory": "100MB"},
        {"missing": 0, "edges": 20_000},
    ),
    "tucker": Job("tucker", write_cube, {"rank": 10, "memory": "150MB"}, {"missing": 0}),
    "ratings": Job("fit_trcm", write_ratings, {"rank": 16, "memory": "150MB"}, {}),
    "row_tests": Job(
        "row_tests", write_tall, {"groups": [0, 1] * 300, "memory": "200MB"}, {"missing": 0}
    ),
}


def idle_level() -> float:
    gc.collect()
    return_freed_memory()
    return psutil.Process().memory_info().rss


def highest_level() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def of_workers(client: Client | None, level: Callable[[], float]) -> np.ndarray:
    return np.array([value for _, value in sorted(client.run(level).items())] if client else [])


def measure(name: str, sources: dict[str, Path], toy: Path, on_cluster: bool) -> None:
    job = JOBS[name]
    with cluster() if on_cluster else contextlib.nullcontext() as client:
        job(toy)
        for address in client.nthreads() if client else ():
            client.run(job, toy, workers=[address])
        idle, workers_idle = idle_level(), of_workers(client, idle_level)
        for size, source in sources.items():
            function, x, options = job.arguments(source)
            plans = [bt.plan(function, x, **options, **known) for known in (job.known, {})]
            idle_level()  # The allocator gives back what the last run has freed.
            of_workers(client, idle_level)
            before = highest_level(), of_workers(client, highest_level)
            with watched(client, options["scratch"], every=0.02) as usage:
                n_passes = job(source)
            # A new record of the kernel's is exact. Samples may miss a peak.
            driver, workers = highest_level(), of_workers(client, highest_level)
            driver = max(driver * (driver > before[0]), 1e6 * usage.driver) - idle
            worker = 0
            if client:
                worker = max(*(workers * (workers > before[1])), 1e6 * usage.worker)
                worker -= workers_idle.min()
            found = {"driver": driver, "worker": worker, "scratch": 1e6 * usage.scratch}
            report(f"{name}, {size}", plans, found, n_passes, refusal(job, source))


def refusal(job: Job, source: Path) -> str:
    """What comes of a budget that is far too small."""
    function, x, options = job.arguments(source)
    with mock.patch.object(Engine, "_run", autospec=True, side_effect=Engine._run) as passes:
        try:
            function(x, **options | {"memory": "100kB"})
        except bt.MemoryBudgetError:
            return f"refused after {passes.call_count} passes"
    return "ran"


def report(
    call: str, plans: list[bt.Plan], found: dict[str, float], n_passes: int, starved: str
) -> None:
    cells, holds = [], True
    for name, measured in found.items():
        bounds = [getattr(plan, f"{name}_bytes") for plan in plans]
        holds &= measured <= min(bounds)
        cells.append("{:,.0f} / {:,.0f} / {:,.0f}".format(*np.divide([measured, *bounds], 1e6)))
    least, most = plans[0].min_passes, plans[0].max_passes
    holds &= least <= n_passes <= (most or n_passes)
    where = "2 workers" if plans[0].workers else f"{plans[0].threads} threads"
    memory, passes = round(plans[0].memory / 1e6), f"{n_passes} in {least}-{most}"
    row(call, where, memory, *cells, passes, "yes" if holds else "NO", starved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"any of: {' '.join(JOBS)}")
    parser.add_argument("--on", choices=["threads", "cluster"], help="by default both")
    parser.add_argument("--directory", type=Path, help="where there is room for 3 GB")
    parser.add_argument("--toy", action="store_true", help="one small job, in this process")
    args = parser.parse_args()
    title = "MB above idle: measured / planned for the known gaps and edges / planned for any data"
    sizes = "memory=", "driver", "worker", "scratch"
    table(title, "job", "on", *sizes, "passes", "within the plan", "with memory=100kB")
    scales = {"toy": TOY} | ({"small": 0.1} if args.toy else {"1×": 1, "10×": 10})
    for name in ["svd"] if args.toy else args.jobs:
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            sources = {size: Path(directory) / f"{scale}.zarr" for size, scale in scales.items()}
            for size, source in sources.items():
                JOBS[name].write(source, scales[size])
            toy = sources.pop("toy")
            if args.toy:
                measure(name, sources, toy, on_cluster=False)
                return
            for where in [args.on] if args.on else ["threads", "cluster"]:
                process = multiprocessing.get_context("spawn").Process(
                    target=measure, args=(name, sources, toy, where == "cluster")
                )
                process.start()
                process.join()
                if process.exitcode:
                    sys.exit(f"{name} failed.")


if __name__ == "__main__":
    main()
