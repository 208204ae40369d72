import numpy as np
import pandas as pd
import pytest

import big_trcm as bt
from big_trcm.data.ratings import building


def test_a_random_split_does_not_depend_on_order_or_partitions(
    table, small_pieces, monkeypatch, assert_holds
):
    ratings = bt.read_ratings(table)
    train, test = ratings.split(0.2, seed=1)
    assert 140 < test.n_ratings < 220
    assert train.shape == test.shape == ratings.shape
    np.testing.assert_array_equal(train.column_counts + test.column_counts, ratings.column_counts)
    assert_holds(bt.read_ratings(pd.concat([train.to_frame(), test.to_frame()])), table)
    monkeypatch.setattr(building, "PARTITION_SIZE", 500)
    assert_holds(bt.read_ratings(table[::-1]).split(0.2, seed=1)[1], test.to_frame())
    shared = ratings.split(0.2, seed=2)[1].to_frame().merge(test.to_frame())
    assert 15 < len(shared) < 60


def test_split_at_a_date(scheduler, table, small_pieces, assert_holds):
    later = table.time >= "2004-10-01"
    for each in (table, table.assign(time=table.time.astype("int64"))):
        train, test = bt.read_ratings(each).split_by_time("2004-10-01")
        assert_holds(train, each[~later])
        assert_holds(test, each[later])


@pytest.mark.parametrize("kind", ["dates", "floats", "integers"])
def test_split_off_the_latest_share(kind, table, small_pieces, assert_holds):
    draws = np.random.default_rng(0).standard_normal(900)
    table["time"] = {"floats": draws, "integers": (draws * 2e18).astype(int)}.get(kind, table.time)
    test = bt.read_ratings(table).split_by_time(share=0.7)[1]
    assert_holds(test, table[table.time >= table.time.nlargest(630).min()])


@pytest.mark.parametrize("names", [{}, {"row": "column", "column": "row"}])
def test_split_off_the_last_of_each_row(names, table, small_pieces):
    ratings = bt.read_ratings(table, **names)
    train, test = ratings.split_by_time(last=14)
    np.testing.assert_array_equal(test.row_counts, np.minimum(14, ratings.row_counts - 1))
    kept, held = (part.to_frame().groupby("row").time for part in (train, test))
    assert (kept.max() <= held.min()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one"),
        ({"share": 10}, "between 0 and 1"),
        ({"last": 0}, "positive integer"),
        ({"at": "2020-01-01"}, "times run from 2004"),
    ],
)
def test_bad_splits(options, message, table):
    with pytest.raises(ValueError, match=message):
        bt.read_ratings(table).split_by_time(**options)


def test_a_split_by_time_needs_times(table):
    with pytest.raises(ValueError, match="no times"):
        bt.read_ratings(table, time=False).split_by_time(last=1)


def test_a_part_can_be_split_again_with_the_same_seed(table):
    for part in bt.read_ratings(table).split(0.5):
        assert part.split(0.5)[1].n_ratings == pytest.approx(part.n_ratings / 2, rel=0.2)


def test_a_date_in_doubt_is_refused(table):
    with pytest.raises(ValueError, match="Put the year first"):
        bt.read_ratings(table).split_by_time("01/02/2004")
