"""The time of the default `impute`, model choice included, by each way in and beside its peers."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import imputers
import matrices
import numpy as np
import xarray as xr
import zarr
from fields import Field
from harness import cluster, row, table, timed
from threadpoolctl import threadpool_limits

import big_trcm as bt

PEERS = {
    "IterativeImputer": imputers.iterative,
    "IterativeImputer, one round": partial(imputers.iterative, max_iter=1),
    "KNNImputer": imputers.knn,
}


def ways_in(x: np.ndarray, directory: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    source = directory / "in.zarr"
    zarr.create_array(source, data=x, chunks=(5000, x.shape[1]), fill_value=np.nan)
    store_to_store = partial(bt.impute, source, out=directory / "out.zarr", overwrite=True)
    yield "numpy", partial(bt.impute, x)
    yield "xarray", partial(bt.impute, xr.DataArray(x, {"row": range(len(x))}, ("row", "time")))
    yield "Zarr on threads", store_to_store
    with cluster():
        yield "Zarr on a cluster", store_to_store


def time_peer(name: str, x: np.ndarray) -> tuple[float, object]:
    # IterativeImputer's many small SVDs are several times faster on one BLAS thread.
    with threadpool_limits(1 if name.startswith("Iterative") else None):
        return timed(partial(PEERS[name], x))


def first_calls(directory: Path) -> None:
    """Starting Python, importing and one call: before the kernels are compiled, and after."""
    job = "import big_trcm as bt; bt.impute('in.zarr', out='out.zarr', overwrite=True)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / "kernels")}
    call = partial(
        subprocess.run, [sys.executable, "-c", job], cwd=directory, env=environment, check=True
    )
    row("impute, new process, first ever", timed(call)[0], "", "")
    row("impute, new process", timed(call)[0], "", "")


def compare(name: str, truth: np.ndarray, patience: float, new_process: bool) -> None:
    x = matrices.hide(truth, 0.2)
    table(f"{name}, {len(x):,} × {x.shape[1]}, 20% hidden", "method", "seconds", "relative", "RMSE")
    times = []
    with tempfile.TemporaryDirectory() as directory:
        for way, call in ways_in(x, Path(directory)):
            seconds, done = timed(call, repeats=2 if x.size < 10**6 else 1)
            times.append(seconds)
            row(
                f"impute, {way}",
                seconds,
                f"{seconds / times[0]:.1f}×",
                matrices.rmse(done, truth, x),
            )
        if new_process:
            first_calls(Path(directory))
    for peer in PEERS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(time_peer, (peer, x[:50, :5]))
            try:
                seconds, filled = pool.apply_async(time_peer, (peer, x)).get(patience)
                row(peer, seconds, f"{seconds / times[0]:.1f}×", matrices.rmse(filled, truth, x))
            except multiprocessing.TimeoutError:
                row(peer, f"stopped at {patience:.0f}", f"over {patience / times[0]:.0f}×", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real data")
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for a peer")
    parser.add_argument("--toy", action="store_true", help="a corner of the winds, in seconds")
    args = parser.parse_args()
    for name in ["toy"] if args.toy else ["winds", "nci60"] if args.data else ["winds"]:
        compare(name, matrices.load(name, args.data), args.patience, not args.toy)
    if not args.toy:
        truth, _ = Field(30_000, 200, knots=16, block_rows=30_000).block(0)
        compare("A smooth field, shuffled", truth.astype(float), args.patience, False)


if __name__ == "__main__":
    main()
