"""What a checkpoint costs in processor time and bytes, and what resuming saves."""

import argparse
import functools
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import zarr
from harness import row, table

import big_trcm as bt
from big_trcm.storage.checkpoints import Folder


def jobs(directory: Path, scale: float) -> dict[str, Callable[..., Any]]:
    rng = np.random.default_rng(0)

    def stored(name: str, n_rows: int, *others: int, gaps: float = 0.0, rank: int = 30) -> Path:
        n_rows, width = max(int(n_rows * scale), 40), int(np.prod(others))
        loadings = rng.normal(size=(rank, width)) / np.arange(1, rank + 1)[:, None]
        x = rng.normal(size=(n_rows, rank)) @ loadings + rng.normal(size=(n_rows, width))
        x[rng.random(x.shape) < gaps] = np.nan
        values = x.astype(np.float32).reshape(n_rows, *others)
        zarr.create_array(directory / name, data=values, fill_value=np.nan)
        return directory / name

    side = min(scale**0.5, 1)
    shape = int(60_000 * side), int(3_000 * side)
    ratings = bt.generate_ratings(shape, int(3e6 * scale), rank=8).ratings
    job = functools.partial
    return {
        "impute": job(bt.impute, stored("a", 100_000, max(int(100 * side), 6), gaps=0.2), std=True),
        "ratings": job(bt.fit_trcm, ratings),
        "svd": job(bt.svd, stored("b", 10_000, int(5_000 * side)), 10),
        "tucker": job(bt.tucker, stored("c", 2_000, *[max(int(100 * side), 6)] * 2, gaps=0.1), 5),
        "sparse_covariance": job(bt.sparse_covariance, stored("d", 60_000, 200, rank=0), 0.3),
    }


def cpu_seconds(job: Callable[[], Any]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def measure(name: str, job: Callable[..., Any], folder: Path) -> None:
    write, written, held, stamps = Folder.write, [], [], []
    last = None

    def watched_write(self: Folder, file: str, *content: Any) -> None:
        write(self, file, *content)
        written.append((folder / f"{file}.big_trcm").stat().st_size)
        if "." not in file:
            held.append(sum(each.stat().st_size for each in folder.iterdir()))
            stamps.append(time.process_time())
            if last is not None and stamps[-1] > last:
                raise KeyboardInterrupt

    job()  # Compiles the kernels.
    plain, start = cpu_seconds(job), time.process_time()
    with mock.patch.object(Folder, "write", watched_write):
        kept = cpu_seconds(lambda: job(checkpoint=folder))
        figures = len(held) - 2, sum(written) / 1e6, max(held) / 1e6
        last = time.process_time() + min(kept / 2, (stamps[-1] - start) * 0.7)
        with suppress(KeyboardInterrupt):
            job(checkpoint=folder)
    row(name, plain, kept, *figures, cpu_seconds(lambda: job(checkpoint=folder)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size")
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bt.ConvergenceWarning)
    with tempfile.TemporaryDirectory() as directory:
        chosen = jobs(Path(directory), 0.002 if options.toy else options.scale)
        bt.svd(np.eye(2, dtype=np.float32), 1, checkpoint=Path(directory, "warm"))
        table(
            "CPU seconds on threads, from Zarr, with the checkpoint on a local disk",
            "job",
            "without",
            "with",
            "states written",
            "MB written",
            "most MB held",
            "after a kill about halfway",
        )
        for name in ["svd"] if options.toy else chosen:
            measure(name, chosen[name], Path(directory, f"{name}.checkpoint"))


if __name__ == "__main__":
    main()
