import gc

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import big_trcm as bt
from big_trcm.data.ratings import building
from big_trcm.engine import passes


def frame(rows, columns, values, **more):
    return pd.DataFrame({"row": rows, "column": columns, "value": values, **more})


@pytest.mark.parametrize("kind", ["pandas", "dask", "parquet", "csv"])
def test_every_source_gives_the_same_ratings(
    kind, scheduler, table, tmp_path, small_pieces, assert_holds
):
    table["row"] = table.row.map("{:03}".format)
    source = {"pandas": table, "dask": dd.from_pandas(table, 3)}.get(kind, tmp_path)
    if kind == "parquet":
        table[:500].to_parquet(tmp_path / "a.parquet", row_group_size=150)
        table[500:].to_parquet(tmp_path / "b.parquet")
    elif kind == "csv":
        for k in range(3):
            table[k::3].to_csv(tmp_path / f"{k}.csv.gz")
    assert_holds(bt.read_ratings(source), table)


@pytest.mark.parametrize("by_rows", [True, False])
def test_partitions_are_sorted_bounded_and_independent_of_order(by_rows, table, small_pieces):
    names = {} if by_rows else {"row": "column", "column": "row"}
    in_order = table.sort_values(["row", "column"])
    ratings, other = (bt.read_ratings(each, **names) for each in (table, in_order))
    pd.testing.assert_frame_equal(ratings.to_frame(), other.to_frame())
    assert ratings.by_rows == by_rows
    assert [lines for lines, _ in ratings.partitions] == [lines for lines, _ in other.partitions]
    dense = table.pivot(index="row", columns="column", values="value").to_numpy()
    assert [line for lines, _ in ratings.partitions for line in lines] == list(range(60))
    for lines, handle in ratings.partitions:
        part, block = handle.load(), dense[lines.start : lines.stop]
        assert (part.indptr.dtype, part.indices.dtype, part.values.dtype) == ("i8", "i4", "f4")
        assert len(part.values) <= 128 + 40
        np.testing.assert_array_equal([part.lines(), part.indices], np.nonzero(~np.isnan(block)))
        np.testing.assert_array_equal(part.values, block[~np.isnan(block)])
    counts = ratings.row_counts if by_rows else ratings.column_counts
    np.testing.assert_array_equal(counts, np.isfinite(dense).sum(1))


@pytest.mark.parametrize("value", [0.1, 2**24 + 1, 1e300, 300, -0.5])
def test_one_late_value_widens_them_all(value, small_pieces):
    ratings = bt.read_ratings(frame(range(300), 1, [3] * 299 + [value]))
    assert ratings.to_frame().value.tolist() == [3] * 299 + [value]


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "7", "NA", "null", "é\0"],
        ["1.0", "2.0"],
        [-5, 2**62 + 1],
        np.array([1, 2**64 - 1], np.uint64),
        [1, 2**80],
        [1.0, 2.0],
        pd.Categorical(["a", "c"], ["c", "b", "a"]),
        pd.array([1, 2], "Int64"),
    ],
    ids=str,
)
def test_ids_are_kept_through_a_store(ids, tmp_path, monkeypatch):
    monkeypatch.setattr("big_trcm.data.ratings.tables.BATCH_SIZE", 1)
    ratings = bt.read_ratings(frame(ids, 1, 3), store=tmp_path / "r.zarr")
    assert ratings.row_labels.tolist() == pd.Series(ids).tolist()


def test_columns_by_name_and_from_the_index(table, assert_holds):
    renamed = table.set_axis([*"abcd"], axis=1).set_index(["a", "b"])
    ratings = bt.read_ratings(renamed, row="a", column="B", value="c", time="d")
    assert_holds(ratings, table)
    assert (ratings.row_labels.name, ratings.column_labels.name) == ("a", "b")
    assert not bt.read_ratings(table, time=False).has_times


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (frame([1], 1, 3), {"row": "who"}, ValueError, "columns are 'row', 'column', 'value'"),
        (frame([1], 1, 3), {"row": 0, "column": 0}, ValueError, "one column twice"),
        (frame([1], 1, 3), {"duplicates": "sum"}, ValueError, "must be one of"),
        (frame([], [], []), {}, ValueError, "no ratings in the DataFrame"),
        (frame([1, 2], 1, [3, np.nan]), {}, ValueError, "index 1: the rating is NaN"),
        (frame([1, 2], 1, [3, np.inf]), {}, ValueError, "index 1: the rating inf is not finite"),
        (frame([1, 2], 1, [3, "x"]), {}, ValueError, "index 1: the rating 'x'"),
        (frame(["a", None], 1, 3), {}, ValueError, "index 1: the row id is NaN or missing"),
        (frame([1, "1"], 1, 3), {}, TypeError, "all strings or all exact integers"),
        (frame([2.0**60], 1, 3), {}, TypeError, "all strings or all exact integers"),
        (scipy.sparse.csr_array([[1]]), {"row": 1}, ValueError, "already a matrix"),
        (np.ones((2, 3)), {}, TypeError, "ndarray"),
        (scipy.sparse.eye_array(3), {}, TypeError, "pads with zeros"),
        (scipy.sparse.csr_array([[0, np.inf]]), {}, ValueError, r"\(0, 1\): the rating inf"),
    ],
)
def test_bad_input(source, options, error, message):
    with pytest.raises(error, match=message):
        bt.read_ratings(source, **options)


def test_duplicates_are_never_summed_and_zero_is_a_rating():
    entries = scipy.sparse.coo_array(([4, 0, 5], ([1, 0, 1], [2, 0, 2])), shape=(3, 4))
    with pytest.raises(ValueError, match=r"Row 1 and column 2 have more .* duplicates='last'"):
        bt.read_ratings(entries)
    for rule, expected in {"first": 4, "last": 5, "mean": 4.5}.items():
        matrix = bt.read_ratings(entries, duplicates=rule).to_sparse()
        assert (matrix.shape, matrix.data.tolist()) == ((3, 4), [0, expected])
    assert entries.data.tolist() == [4, 0, 5]


@pytest.mark.parametrize("rule", ["first", "last", "mean"])
@pytest.mark.parametrize("timed", [False, True])
def test_duplicates_across_batches(rule, timed, table, small_pieces, assert_holds):
    table["row"] %= 20
    ordered = table.sort_values("time", kind="stable") if timed else table
    expected = ordered.groupby(["row", "column"], as_index=False).value.agg(rule)
    ratings = bt.read_ratings(table, time=timed, duplicates=rule)
    assert_holds(ratings.without_times(), expected)
    assert ratings.n_ratings == ratings.row_counts.sum() == len(expected)


def test_a_duplicate_on_a_cluster_leaves_no_store(cluster, tmp_path):
    with pytest.raises(ValueError, match="Row 'a' and column 1 have more"):
        bt.read_ratings(frame(["a", "a"], 1, [4, 5]), store=tmp_path / "r.zarr")
    assert not list(tmp_path.iterdir())


def test_positions_past_32_bits():
    corner = ([1, 2], ([480_188, 480_188], [0, 17_769]))
    ratings = bt.read_ratings(scipy.sparse.coo_array(corner, shape=(480_189, 17_770)))
    assert ratings.to_frame().values.tolist() == [[480_188, 0, 1], [480_188, 17_769, 2]]
    edges = building.partition_edges(np.full(4096, 2**20, np.int32))
    np.testing.assert_array_equal(edges, np.arange(4097))
    np.testing.assert_array_equal(building._sorted(np.array([2**62, 0, 2**61]))[0], [1, 2, 0])


def test_a_store_reopens_and_is_protected(scheduler, table, tmp_path, small_pieces, assert_holds):
    path, copy = tmp_path / "r.zarr", tmp_path / "copy.zarr"
    stored = bt.read_ratings(table, store=path)
    stored.save(copy)
    assert_holds(bt.load(path), table)
    assert_holds(bt.read_ratings(copy), table)
    assert not bt.read_ratings(copy, time=False).has_times
    assert xr.open_zarr(path).row_counts.sum() == 900
    with pytest.raises(FileExistsError):
        bt.read_ratings(table, store=path)
    with pytest.raises(ValueError, match="overlaps the input"):
        stored.split()[0].save(path, overwrite=True)
    chunk = path / "values/c/1/0"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    (copy / "indices/c/2/0").unlink()
    for each in (path, copy):
        with pytest.raises(bt.DamagedStoreError):
            bt.load(each).to_sparse()


def test_small_ratings_need_no_scratch_and_large_ones_free_it(table, tmp_path, monkeypatch):
    small = bt.read_ratings(table, scratch=tmp_path)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(passes.Engine, "fits", lambda *_: False)
    _, handle = bt.read_ratings(table, scratch=tmp_path).partitions[0]
    gc.collect()
    assert len(list(tmp_path.iterdir())) == 1
    np.testing.assert_array_equal(handle.load().values, small.to_frame().value)
    del handle
    assert not list(tmp_path.iterdir())


def test_a_token_in_a_url_stays_out_of_messages():
    with fsspec.open(url := "memory://store/ratings.csv?token=hunter2", "w") as file:
        file.write("user,film,rating\n1,1,4\n1,2,good\n")
    with pytest.raises(ValueError, match=r"ratings.csv\?\.\.\., line 3") as refusal:
        bt.read_ratings(url)
    assert "hunter2" not in str(refusal.value)
