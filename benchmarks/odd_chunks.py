"""Each long job on a store of 100,000 tiny chunks, and on one of a single huge chunk."""

import argparse
import tempfile
import time
from pathlib import Path

import numcodecs
import numpy as np
import pandas as pd
import zarr
from harness import row, table

import big_trcm as bt

N_COLUMNS = 40

JOBS = {
    "impute": lambda x, **k: bt.impute(x / "gappy", **k),
    "svd": lambda x, **k: bt.svd(x / "whole", 3, **k),
    "sparse_covariance": lambda x, **k: bt.sparse_covariance(x / "whole", 0.5, axis=1, **k),
    "tucker": lambda x, **k: bt.tucker(x / "whole", (3, 3), **k),
    "row_tests": lambda x, **k: bt.row_tests(x / "whole", np.arange(N_COLUMNS) % 2, **k),
    "ratings": lambda x, **k: bt.fit_trcm(bt.read_ratings(x / "ratings", **k), rank=3, **k),
}


def write_matrix(path: Path, values: np.ndarray, chunks: tuple[int, int]) -> None:
    """As Zarr would, in a tenth of the time."""
    zarr.create_array(path, shape=values.shape, chunks=chunks, dtype=values.dtype, zarr_format=2)
    (height, width), encode = chunks, numcodecs.Zstd().encode
    for i, j in np.ndindex(len(values) // height, N_COLUMNS // width):
        chunk = values[i * height : (i + 1) * height, j * width : (j + 1) * width]
        (path / f"{i}.{j}").write_bytes(encode(chunk.copy()))


def write(folder: Path, n_rows: int, chunks: tuple[int, int]) -> Path:
    """Two stores, and a tenth of their cells as ratings in as many files as they have chunks."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, N_COLUMNS))
    values = (values + 0.3 * rng.normal(size=values.shape)).astype(np.float32)
    write_matrix(folder / "whole", values, chunks)
    cells = np.flatnonzero(rng.random(values.size) < 0.1)
    ratings = {"user": cells // N_COLUMNS, "item": cells % N_COLUMNS, "rating": values.flat[cells]}
    header, *lines = pd.DataFrame(ratings).to_csv(index=False).splitlines(keepends=True)
    (folder / "ratings").mkdir()
    n_files = values.size // (chunks[0] * chunks[1])
    for number in range(n_files):
        (folder / f"ratings/{number}.csv").write_text("".join([header, *lines[number::n_files]]))
    values.flat[cells] = np.nan
    write_matrix(folder / "gappy", values, chunks)
    return folder


def outcome(job, folder: Path, **options: object) -> str:
    start, verb = time.process_time(), ""
    try:
        job(folder, **options)
    except ValueError as error:
        verb = f"refused ({type(error).__name__}) in "
    return f"{verb}{time.process_time() - start:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="100 chunks, in seconds")
    n_rows = 100 if parser.parse_args().toy else 100_000
    with tempfile.TemporaryDirectory() as directory:
        first = write(Path(directory, "first"), 100, (100, N_COLUMNS))
        usual = write(Path(directory, "usual"), n_rows, (n_rows // 10, N_COLUMNS))
        tiny = write(Path(directory, "tiny"), n_rows, (4, 10))
        single = write(Path(directory, "single"), n_rows, (n_rows, N_COLUMNS))
        budget = 2 * n_rows * N_COLUMNS * 4
        table(
            f"{n_rows:,} × {N_COLUMNS} on a local disk, CPU seconds; for ratings a chunk is a file",
            *("job", "10 chunks", f"{n_rows:,} chunks", "1 chunk", "1 chunk of half the budget"),
        )
        for name, job in JOBS.items():
            job(first)  # Loads the kernels.
            times = [outcome(job, folder) for folder in (usual, tiny, single)]
            row(name, *times, outcome(job, single, memory=budget))


if __name__ == "__main__":
    main()
