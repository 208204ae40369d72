"""Reading ratings, against pandas and pyarrow followed by factorize and a CSR matrix.

python benchmarks/read_ratings.py          10 million ratings, with the peers
python benchmarks/read_ratings.py --full   10 and 100 million, from files to a store; 5 GB of disk
"""

import argparse
import contextlib
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import scipy.sparse
from harness import cluster, row, table, timed, watched

import big_trcm as bt

NETFLIX_SHAPE, NETFLIX_RATINGS = (480_189, 17_770), 100_000_000
COLUMNS = ["userId", "movieId", "rating"]


def shape_for(n_ratings):
    """A shape with about the Netflix Prize's ratings for each user."""
    share = n_ratings / NETFLIX_RATINGS
    return max(300, round(NETFLIX_SHAPE[0] * share)), min(NETFLIX_SHAPE[1], n_ratings // 100)


def to_csr(users, films, stars):
    (rows, _), (columns, _) = (pd.factorize(np.asarray(ids), sort=True) for ids in (users, films))
    coords = (rows.astype(np.int32), columns.astype(np.int32))
    return scipy.sparse.csr_array((np.asarray(stars, np.float32), coords))


def under_headings(firsts, stars):
    """The Netflix layout, read so that a heading is a number without a rating."""
    heading = np.isnan(stars)
    films = firsts[heading][np.cumsum(heading) - 1]
    return to_csr(firsts[~heading], films[~heading], stars[~heading])


def netflix_by_pandas(files):
    types = {"first": np.int32, "stars": np.float32}
    options = {"names": [*types, "date"], "dtype": types, "comment": ":"}
    frame = pd.concat(pd.read_csv(file, **options) for file in files)
    return under_headings(frame["first"].to_numpy(), frame["stars"].to_numpy())


def netflix_by_pyarrow(files):
    types = {"first": pa.int32(), "stars": pa.float32()}
    read = partial(
        pyarrow.csv.read_csv,
        read_options=pyarrow.csv.ReadOptions(column_names=[*types, "date"]),
        convert_options=pyarrow.csv.ConvertOptions(column_types=types, include_columns=[*types]),
    )
    texts = (file.read_bytes().replace(b":", b",,") for file in files)
    whole = pa.concat_tables(read(pa.BufferReader(text)) for text in texts)
    return under_headings(*(column.to_numpy() for column in whole.columns))


def csv_by_pandas(path):
    frame = pd.read_csv(path, usecols=COLUMNS)
    return to_csr(*(frame[name] for name in COLUMNS))


def csv_by_pyarrow(path):
    options = pyarrow.csv.ConvertOptions(include_columns=COLUMNS)
    return to_csr(*pyarrow.csv.read_csv(path, convert_options=options).columns)


def parquet_by_pyarrow(path):
    return to_csr(*pyarrow.parquet.read_table(path, columns=COLUMNS).columns)


def against_peers(folder, n_ratings, repeats):
    files = bt.generate_ratings(shape_for(n_ratings), n_ratings, directory=folder / "prize").files
    ratings = bt.read_ratings(files)
    frame = ratings.to_frame().set_axis([*COLUMNS, "timestamp"], axis=1)
    frame["timestamp"] = frame["timestamp"].astype(np.int64)
    pyarrow.csv.write_csv(pa.table(frame), folder / "ratings.csv")
    frame.to_parquet(folder / "ratings.parquet")
    jobs = {
        "Netflix layout": (files, {"pandas": netflix_by_pandas, "pyarrow": netflix_by_pyarrow}),
        "CSV": (folder / "ratings.csv", {"pandas": csv_by_pandas, "pyarrow": csv_by_pyarrow}),
        "Parquet": (folder / "ratings.parquet", {"pyarrow": parquet_by_pyarrow}),
    }
    table(
        f"{n_ratings:,} ratings into memory without their times, on threads",
        *("source", "peer", "peer, s", "big_trcm, s", "speed-up", "entries that differ"),
    )
    for name, (source, peers) in jobs.items():
        ours, read = timed(partial(bt.read_ratings, source, time=False), repeats)
        for peer, function in peers.items():
            theirs, matrix = timed(partial(function, source), repeats)
            row(name, peer, theirs, ours, theirs / ours, (matrix != read.to_sparse()).nnz)


def to_a_store(folder, sizes, workers):
    table(
        "From files in the Netflix layout to a store, with times, on two workers of 2 GB",
        *("ratings", "generating, s", "text, MB", "reading, s", "store, MB"),
        *("worker, MB", "driver, MB", "scratch, MB", "restarts"),
    )
    with workers as client:
        # Compiles the kernels, which happens once for an installation.
        warm = bt.generate_ratings(shape_for(min(sizes)), min(sizes), directory=folder / "warm")
        bt.read_ratings(warm.files)
        for n in sizes:
            text, store, scratch = (folder / f"{name}-{n}" for name in ("text", "store", "scratch"))
            writing, _ = timed(partial(bt.generate_ratings, shape_for(n), n, directory=text))
            with watched(client, scratch) as usage:
                reading, read = timed(partial(bt.read_ratings, text, store=store, scratch=scratch))
            used = (usage.worker, usage.driver, usage.scratch, usage.restarts)
            row(f"{read.n_ratings:,}", writing, megabytes(text), reading, megabytes(store), *used)


def megabytes(directory):
    return sum(file.stat().st_size for file in directory.rglob("*")) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    n_ratings = 10_000 if options.toy else NETFLIX_RATINGS // 10
    with tempfile.TemporaryDirectory() as folder:
        workers = contextlib.nullcontext() if options.toy else cluster("2GB")
        to_a_store(Path(folder), [n_ratings, 10 * n_ratings][: 1 + options.full], workers)
        if not options.full:
            against_peers(Path(folder), n_ratings, repeats=1 if options.toy else 2)


if __name__ == "__main__":
    main()
