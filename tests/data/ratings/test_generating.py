import numpy as np
import pytest

import big_trcm as bt
from big_trcm.data.ratings import building
from big_trcm.data.ratings.population import Population


@pytest.mark.parametrize(
    ("shape", "n_ratings"), [((200, 50), 3000), ((30, 90), 90), ((20, 20), 200), ((40, 2), 40)]
)
def test_the_count_is_exact_and_nobody_is_left_out(shape, n_ratings):
    ratings = bt.generate_ratings(shape, n_ratings, rank=1).ratings
    assert (ratings.shape, ratings.n_ratings) == (shape, n_ratings)
    assert min(ratings.row_counts.min(), ratings.column_counts.min()) >= 1
    assert set(ratings.to_frame().value) <= {1, 2, 3, 4, 5}


def test_files_hold_the_same_ratings_however_the_work_is_cut(tmp_path, monkeypatch, assert_holds):
    made = bt.generate_ratings((200, 50), 3000, seed=3)
    monkeypatch.setattr(building, "PARTITION_SIZE", 700)
    written = bt.generate_ratings((200, 50), 3000, seed=3, directory=tmp_path / "prize")
    assert len(written.files) == 5
    assert written.noise_floor == pytest.approx(made.noise_floor)
    assert_holds(bt.read_ratings(tmp_path / "prize"), made.ratings.to_frame())
    with pytest.raises(FileExistsError):
        bt.generate_ratings((200, 50), 3000, directory=tmp_path / "prize")


def test_the_noise_floor_is_that_of_a_conditional_mean():
    made = bt.generate_ratings((2000, 500), 100_000, rank=4)
    people, found = Population.draw((2000, 500), 100_000, 4, 0), made.ratings.to_frame()
    users, films = found.row.to_numpy() - 1, found.column.to_numpy() - 1
    expected = people.expected(users, films)
    noise = found.value - expected
    assert made.noise_floor == pytest.approx(np.sqrt(np.mean(noise**2)))
    assert noise.groupby(np.rint(expected)).mean().abs().max() < 0.05
    liking = np.einsum("nk,nk->n", people.user_tastes[users], people.film_tastes[films])
    assert liking.mean() > 0.05


def test_the_skew_is_that_of_the_netflix_prize():
    films = Population.draw((480_189, 17_770), 100_480_507, 1, 0).films["count"]
    assert (np.median(films), films.max()) == pytest.approx((561, 232_944), rel=0.1)
    users = bt.generate_ratings((2000, 17_770), 418_000, rank=2).ratings.row_counts
    assert np.median(users) == pytest.approx(96, rel=0.2)


def test_an_impossible_count_is_refused():
    with pytest.raises(ValueError, match="Choose 20 to 100"):
        bt.generate_ratings((20, 10), 101)
