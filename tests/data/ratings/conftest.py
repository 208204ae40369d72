import numpy as np
import pandas as pd
import pytest

from big_trcm.data.ratings import building, tables, text


@pytest.fixture
def table():
    """900 ratings of 60 users and 40 films, in no order, with zeros among them."""
    rng = np.random.default_rng(0)
    users, films = np.divmod(rng.choice(60 * 40, 900, replace=False), 40)
    return pd.DataFrame(
        {
            "row": 7 * users + 1,
            "column": 3 * films + 1,
            "value": rng.integers(0, 11, 900) / 2,
            "time": np.datetime64("2004-01-01", "s") + 86400 * rng.integers(0, 400, 900),
        }
    )


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a small input span many blocks, batches and partitions."""
    monkeypatch.setattr(building, "PARTITION_SIZE", 128)
    monkeypatch.setattr(tables, "BATCH_SIZE", 200)
    monkeypatch.setattr(text, "LARGEST_BLOCK", 2048)
    monkeypatch.setattr(text, "WINDOW", 256)


@pytest.fixture
def assert_holds():
    def check(ratings, expected):
        found, expected = (
            frame.sort_values(["row", "column"]).to_dict("list")
            for frame in (ratings.to_frame(), expected)
        )
        assert found == expected

    return check
