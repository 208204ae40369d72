"""`impute` from store to store on two workers of 1 GB, on a smooth field with shuffled rows."""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from fields import Field
from harness import cluster, row, table, timed, watched

import big_trcm as bt


def on_small_workers(field: Field, source: Path, **options: object) -> None:
    out, scratch = source.with_name("filled.zarr"), source.with_name("scratch")
    with cluster("1GB") as client:
        bt.impute(replace(field, n_rows=300, n_columns=10).with_gaps())  # Loads the kernels.
        with watched(client, scratch) as usage:
            job = partial(bt.impute, source, out=out, overwrite=True, scratch=scratch, **options)
            seconds, done = timed(job)
    row(
        f"{field.n_rows:,} × {field.n_columns:,}",
        "marginal EM" if options else "default",
        f"{done.model.rows} × {done.model.columns}",
        round(seconds),
        field.rmse(done.filled),
        done.validation_rmse,
        done.n_passes,
        *map(round, (usage.scratch, usage.driver, usage.worker)),
        usage.restarts,
    )


def one_answer(field: Field, source: Path) -> None:
    by_column = source.with_name("columns.zarr")
    values = zarr.open_array(source, mode="r")[:]
    zarr.create_array(by_column, data=values, chunks=(field.n_rows, 1), fill_value=np.nan)
    quarter = max(values.nbytes // 4, 25_000_000)
    del values
    on_cluster = da.from_zarr(source.with_name("filled.zarr"), component="data")
    table(
        f"{field.n_rows:,} rows on threads",
        "run",
        "seconds",
        "largest difference from the cluster's",
    )
    for name, store, memory in [
        ("no budget", source, None),
        (f"a budget of {quarter / 1e6:.0f} MB", source, quarter),
        ("chunks one column wide", by_column, None),
    ]:
        out = source.with_name("other.zarr")
        seconds, done = timed(partial(bt.impute, store, out=out, overwrite=True, memory=memory))
        row(name, round(seconds), float(abs(done.filled.data - on_cluster).max()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        default=["tenth", "full", "marginal", "fmri"],
        help="any of: tenth full marginal fmri",
    )
    parser.add_argument("--directory", type=Path, help="where there is room for 20 GB")
    parser.add_argument("--toy", action="store_true", help="a small field, in seconds")
    args = parser.parse_args()
    full = Field(2_000_000, 500)
    fields = {
        "tenth": Field(400, 12, knots=8) if args.toy else replace(full, n_rows=200_000),
        "full": full,
        "marginal": full,
        "fmri": Field(91_282, 1200, knots=48, block_rows=4000),
    }
    memory = ("scratch MB", "driver MB", "worker MB", "restarts")
    columns = ("shape", "call", "model", "seconds", "RMSE", "validation", "passes", *memory)
    for part in ["tenth"] if args.toy else args.parts:
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            field = fields[part]
            source = field.write(Path(directory) / "in.zarr")
            table("Two workers of 1 GB, 10% missing", *columns)
            options = {"rows": "identity", "columns": "l2"} if part == "marginal" else {}
            on_small_workers(field, source, **options)
            if part == "tenth":
                one_answer(field, source)


if __name__ == "__main__":
    main()
