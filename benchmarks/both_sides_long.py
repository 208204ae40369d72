"""Sparse covariances, an L1 model and sphering on two workers of 1 GB, with both sides long.

The data is a smooth field on a cube of voxels, plus noise, and is autoregressive in time.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr
from distributed import Client
from harness import cluster, row, table, timed, watched
from scipy.ndimage import gaussian_filter

import big_trcm as bt

SIZES = {"full": (91_282, 12_000), "small": (9_000, 2_400), "toy": (216, 60)}
MEMORY_IN_TIME = 0.6


def write_field(path: Path, n_voxels: int, n_times: int) -> None:
    side, rng = math.ceil(n_voxels ** (1 / 3)), np.random.default_rng(0)
    chunks = min(n_voxels, 8192), min(n_times, 400)
    store = zarr.create_array(path, shape=(n_voxels, n_times), chunks=chunks, dtype="f4")
    previous = 0
    for start in range(0, n_times, chunks[1]):
        shocks = rng.standard_normal((chunks[1], side, side, side), np.float32)
        volumes = gaussian_filter(shocks, 1.2, mode="wrap", radius=3, axes=(1, 2, 3))
        volumes = (volumes / volumes.std()).reshape(len(volumes), -1)[:, :n_voxels]
        volumes += 0.2 * rng.standard_normal(volumes.shape, np.float32)
        for volume in volumes:
            volume += MEMORY_IN_TIME * previous
            previous = volume
        store[:, start : start + chunks[1]] = 100 + volumes.T


def neighbor_correlations(x: zarr.Array) -> tuple[float, float]:
    """The mean absolute correlation of adjacent voxels, and of adjacent times, in some slices."""
    side = math.ceil(x.shape[0] ** (1 / 3))
    slices = np.asarray(x[side**2 : 5 * side**2]).reshape(4, side, side, -1)

    def adjacent(lines: np.ndarray, axis: int) -> float:
        lines = np.moveaxis(lines - lines.mean(axis=-1, keepdims=True), axis, 0)
        lines /= np.sqrt(np.vecdot(lines, lines))[..., None]
        return float(np.abs(np.vecdot(lines[1:], lines[:-1])).mean())

    in_space = np.mean([adjacent(slices, axis) for axis in range(3)])
    return float(in_space), adjacent(slices.reshape(-1, x.shape[1]).T, 0)


def improvement(*stores: Path) -> str:
    found = [neighbor_correlations(zarr.open_array(store, mode="r")) for store in stores]
    text = "neighbors correlate {:.3f} → {:.3f} in space, {:.3f} → {:.3f} in time"
    return text.format(*np.transpose(found).ravel())


def measured(client: Client, scratch: Path, name: str, job: Callable, describe: Callable) -> object:
    with watched(client, scratch) as usage:
        seconds, result = timed(job)
    memory = map(round, (usage.scratch, usage.driver, usage.worker))
    row(name, round(seconds), *memory, usage.restarts, describe(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["model", "edges"], help="any of: model edges")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--directory", type=Path, help="where there is room for 30 GB")
    parser.add_argument("--toy", action="store_const", dest="size", const="toy")
    args = parser.parse_args()
    shape = SIZES[args.size]
    with tempfile.TemporaryDirectory(dir=args.directory) as directory, cluster("1GB") as client:
        source, out, scratch = (Path(directory) / name for name in ("in.zarr", "out.zarr", "tmp"))
        write_field(source, *shape)
        title = f"{shape[0]:,} × {shape[1]:,} on two workers of 1 GB"
        table(
            title, "call", "seconds", "scratch MB", "driver MB", "worker MB", "restarts", "result"
        )
        if "model" in args.parts:
            model = measured(
                client,
                scratch,
                '`fit_trcm(x, "l1", "l1")`',
                lambda: bt.fit_trcm(source, "l1", "l1", scratch=scratch),
                lambda model: (
                    f"α = {2 * model.penalty / math.sqrt(math.prod(shape)):.3f}, approximate: "
                    f"{model.approximate}, {model.n_passes} passes"
                ),
            )
            measured(
                client,
                scratch,
                "`model.sphere(x, out=...)`",
                lambda: model.sphere(source, out=out, scratch=scratch),
                lambda _: improvement(source, out / "data"),
            )
        for axis in (1, 0) if "edges" in args.parts else ():
            measured(
                client,
                scratch,
                f"`sparse_covariance(x, threshold=0.5, axis={axis})`",
                lambda axis=axis: bt.sparse_covariance(
                    source, threshold=0.5, axis=axis, correlation=True, scratch=scratch
                ),
                lambda found: f"{found.n_edges:,} edges",
            )


if __name__ == "__main__":
    main()
