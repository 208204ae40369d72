"""The rows of `doors.py` for ratings, images and stores, whose doors are files."""

import importlib.util
from functools import partial
from pathlib import Path

import nibabel
import nifti
import numpy as np
import pyarrow as pa
import pyarrow.csv
import raters
import read_ratings as reading_peers
import xarray as xr
from doors_problems import (
    CLUSTER,
    MEMORY,
    THREADS,
    XARRAY,
    Door,
    Peer,
    Problem,
    Setup,
    Timed,
    describe,
    single,
    write_store,
)

import big_trcm as bt


def _on_disk(source: object, *files: Path) -> dict[str, Door]:
    door = Door(source, (lambda: [file.read_bytes() for file in files]) if files else None)
    return {THREADS: door, CLUSTER: door}


def _ratings_size(setup: Setup) -> tuple[tuple[int, int], int]:
    return setup.pick(((100, 40), 1000), ((1500, 900), 60_000), ((6000, 15_000), 1_500_000))


def _fit_ratings(setup: Setup, **options: int) -> Problem:
    shape, count = _ratings_size(setup)
    train, test = raters.split(raters.generated(shape, count), 0)
    stored = bt.read_ratings(train, store=setup.folder / "ratings.zarr")
    on_disk = Door(stored, stored.to_sparse, charged=True)

    def by_cmfrec() -> Peer:
        fit = raters.Cmfrec(train, test)
        for k, n in (8, 2), (8, 4), (16, 6), (32, 10):
            run = partial(fit, k=k, niter=n, lambda_=setup.pick(10, 12, 20))
            yield f"cmfrec, rank {k}, {n} iterations", lambda run=run: Timed(*run())

    def error(answer: object) -> float:
        if isinstance(answer, bt.TRCM):
            answer = answer.predict(test.row, test.column).prediction
        return raters.rmse(answer, test)

    return Problem(
        "fit_trcm",
        f"{describe(shape)}, {count:,} ratings",
        {MEMORY: Door(bt.read_ratings(train)), THREADS: on_disk, CLUSTER: on_disk},
        options=options,
        error=error,
        peers=[by_cmfrec()] if setup.size != "toy" and importlib.util.find_spec("cmfrec") else [],
    )


def ratings(setup: Setup) -> Problem:
    return _fit_ratings(setup)


def ratings_quick(setup: Setup) -> Problem:
    """Cut short, to an error that the peer has a chance of reaching."""
    return _fit_ratings(setup, rank=8, max_iter=3)


def read_ratings(setup: Setup) -> Problem:
    shape, count = _ratings_size(setup)
    frame = raters.generated(shape, count).set_axis(reading_peers.COLUMNS, axis=1)
    path = setup.folder / "ratings.csv"
    pyarrow.csv.write_csv(pa.table(frame.sample(frac=1, random_state=0, ignore_index=True)), path)
    exact = reading_peers.csv_by_pandas(path)
    return Problem(
        "read_ratings",
        f"{count:,} shuffled lines of CSV",
        _on_disk(path, path),
        error=lambda read: (
            ((read.to_sparse() if isinstance(read, bt.Ratings) else read) != exact).nnz
        ),
        peers=[
            single("pandas", reading_peers.csv_by_pandas, path),
            single("pyarrow", reading_peers.csv_by_pyarrow, path),
        ],
    )


def generate_ratings(setup: Setup) -> Problem:
    shape, count = _ratings_size(setup)
    title = f"{describe(shape)}, {count:,} ratings"
    return Problem("generate_ratings", title, _on_disk(shape), (count,))


def _images(setup: Setup) -> tuple[str, list[Path], Path]:
    shape, n_runs = setup.pick(((6, 6, 6, 8), 2), ((24, 28, 20, 40), 2), ((50, 60, 44, 120), 6))
    return f"{n_runs} runs of {describe(shape)}", *nifti.make_study(
        setup.folder / "s", shape, n_runs
    )


def read_nifti(setup: Setup) -> Problem:
    title, paths, mask = _images(setup)
    exact = nifti.nibabel_loop(paths, mask)
    return Problem(
        "read_nifti",
        title,
        _on_disk(paths, *paths),
        (mask,),
        answer=np.asarray,
        error=lambda values: np.abs(values - exact).max(),
        peers=[single("nibabel on two threads", nifti.nibabel_loop, paths, mask, 2)],
    )


def write_nifti(setup: Setup) -> Problem:
    _, paths, mask = _images(setup)
    store, path = setup.folder / "run.zarr", setup.folder / "out.nii.gz"
    x = bt.read_nifti(paths[0], mask, store).compute()
    image = nibabel.load(mask)
    inside = image.get_fdata() > 0

    def by_nibabel() -> Path:
        volumes = np.full((*inside.shape, x.shape[1]), np.nan, x.dtype, order="F")
        volumes[inside] = x.values
        nibabel.Nifti1Image(volumes, image.affine).to_filename(path)
        return path

    stored = Door(store, lambda: xr.open_zarr(store)[x.name].values, charged=True)
    return Problem(
        "write_nifti",
        f"{describe(x.shape)} f4",
        {XARRAY: Door(x, x.values.max), THREADS: stored, CLUSTER: stored},
        (path,),
        {"overwrite": True},
        error=lambda file: np.abs(np.asarray(nibabel.load(file).dataobj)[inside] - x.values).max(),
        peers=[single("nibabel", by_nibabel)],
    )


def open_array(setup: Setup) -> Problem:
    shape, path = setup.pick((20, 30), (300, 400), (6000, 6000)), setup.folder / "x.zarr"
    x = np.random.default_rng(3).standard_normal(shape, "f4")
    write_store(path, x, "shards")
    return Problem(
        "open_array",
        f"{describe(shape)} f4, shards, read whole",
        _on_disk(path),
        answer=np.asarray,
        error=lambda values: np.abs(values - x).max(),
        peers=[single("xarray", lambda: xr.open_zarr(path, consolidated=False).x.values)],
    )


def load(setup: Setup) -> Problem:
    shape, path = setup.pick((30, 20), (1000, 50), (200_000, 50)), setup.folder / "svd.zarr"
    result = bt.svd(np.random.default_rng(3).standard_normal(shape, "f4"), 15)
    result.save(path)
    return Problem(
        "load",
        f"an SVD of {describe(shape)}",
        _on_disk(path),
        answer=lambda loaded: np.asarray(loaded.u),
        error=lambda u: np.abs(u - result.u).max(),
    )


JOBS = [
    ratings,
    ratings_quick,
    read_ratings,
    generate_ratings,
    read_nifti,
    write_nifti,
    open_array,
    load,
]
