import gc
import shutil

import numpy as np
import pandas as pd
import pytest

import big_trcm as bt
from big_trcm.models.ratings import tiles


def table(shape=(400, 120), share=0.25, noise=0.5, seed=0):
    """Ratings of rank 3 with biases, and their true means."""
    rng = np.random.default_rng(seed)
    u, v = rng.normal(size=(shape[0], 4)), rng.normal(size=(shape[1], 4))
    truth = 3 + 0.5 * (u[:, :1] + v[:, 0] + u[:, 1:] @ v[:, 1:].T)
    rows, columns = np.nonzero(rng.random(shape) < share)
    frame = pd.DataFrame({"row": rows, "column": columns, "truth": truth[rows, columns]})
    return frame.assign(value=frame.truth + noise * rng.normal(size=len(frame)))


def split(frame):
    held = np.random.default_rng(1).random(len(frame)) < 0.2
    return frame[~held], frame[held]


def fit(frame, rank=6, **options):
    ratings = bt.read_ratings(frame, row="row", column="column", value="value")
    return bt.fit_trcm(ratings, rank=rank, **options)


def ask(model, frame):
    return model.predict(frame.row, frame.column)


def turned(frame):
    return frame.rename(columns={"row": "column", "column": "row"})


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


TRAIN, TEST = split(table())


@pytest.fixture(scope="module")
def model():
    return fit(TRAIN)


def test_defaults_come_near_the_noise_with_honest_intervals():
    model = fit(TRAIN, rank="auto")
    answers = ask(model, TEST)
    errors = answers.prediction - TEST.value
    assert (model.rows, model.columns, model.converged) == ("factor", "factor", True)
    assert model.n_passes == model.n_iter + 5
    assert rms(errors) < 0.62
    assert model.validation_rmse == pytest.approx(rms(errors), rel=0.12)
    assert 0.87 < (errors.abs() < 1.645 * answers["std"]).mean() < 0.93


@pytest.mark.parametrize(("scale", "offset"), [(1e-150, 0), (1e150, 0), (-1, 1e8)])
def test_units_and_offset_change_nothing(model, scale, offset):
    answers = ask(fit(TRAIN.assign(value=TRAIN.value * scale + offset)), TEST)
    expected = ask(model, TEST)
    assert rms((answers.prediction - offset) / scale - expected.prediction) < 2e-3
    np.testing.assert_allclose(answers["std"] / abs(scale), expected["std"], rtol=1e-2)


def test_orientation_changes_nothing(model):
    pd.testing.assert_frame_equal(ask(fit(turned(TRAIN)), turned(TEST)), ask(model, TEST))


def test_tiles_tasks_and_scheduler_change_nothing(model, scheduler, monkeypatch):
    for name, value in {"_TILE_LINES": 50, "_WORK_PER_SHORT_LINE": 1, "_LEAST_WORK": 9000}.items():
        monkeypatch.setattr(tiles, name, value)
    pd.testing.assert_frame_equal(ask(fit(TRAIN), TEST), ask(model, TEST), atol=2e-3)


@pytest.mark.parametrize("transform", [lambda x: (x > 3.5) * 1.0, np.exp], ids=["binary", "skewed"])
def test_other_kinds_of_value_are_predicted_within_their_range(transform):
    train, test = (part.assign(value=transform(part.value)) for part in (TRAIN, TEST))
    predictions = ask(fit(train), test).prediction
    assert predictions.between(train.value.min(), train.value.max()).all()
    assert rms(predictions - test.value) < 0.92 * test.value.std()


def test_ratings_without_noise_are_recovered():
    train, test = split(table(noise=0, share=0.5))
    assert rms(ask(fit(train), test).prediction - test.value) < 0.06


def test_strong_loadings_survive_a_default_rank_that_is_far_too_large():
    rng = np.random.default_rng(0)
    frame = table((600, 300), share=0.06)
    u, v = rng.normal(size=(600, 5)), rng.normal(size=(300, 5))
    truth = (u @ v.T)[frame.row, frame.column] / np.sqrt(5)
    frame["value"] = truth + 0.1 * rng.normal(size=len(frame))
    train, test = frame.drop(frame.index[::10]), frame[::10]
    assert rms(ask(fit(train, rank="auto"), test).prediction - test.value) < 0.25


def test_ratings_that_are_all_noise_are_not_overfitted():
    train, test = split(table().eval("value = value - truth"))
    assert rms(ask(fit(train, rank="auto"), test).prediction - test.value) < 1.005 * rms(test.value)


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (2, 2), (5, 4), (30, 20)])
@pytest.mark.parametrize("constant", [False, True])
def test_tiny_and_constant_ratings(shape, constant):
    frame = table(shape, share=1)
    frame = frame.assign(value=4.0) if constant else frame
    model = fit(frame, rank="auto")
    answers = ask(model, frame)
    assert rms(answers.prediction - frame.value) <= 1.01 * frame.value.std(ddof=0)
    assert np.isfinite(answers["std"]).all()
    assert np.isfinite(model.column_covariance.log_determinant())
    assert model.recommend(0).empty


def test_who_rated_what_predicts_a_group_that_shows_only_in_its_choices():
    rng = np.random.default_rng(0)
    group = np.arange(3000) % 2
    frame = pd.DataFrame({"row": np.arange(3000).repeat(3)})
    frame["column"] = 2 * rng.integers(30, size=len(frame)) + group[frame.row]
    frame = frame.drop_duplicates().assign(value=lambda f: rng.normal(size=len(f)))
    shared = pd.DataFrame({"row": np.arange(3000), "column": 99, "value": 2.0 * group - 1})
    train, test = split(shared)
    assert rms(ask(fit(pd.concat([frame, train])), test).prediction - test.value) < 0.5


def test_the_covariances_are_those_of_the_truth(model):
    full = table(share=1).pivot(index="row", columns="column", values="truth").to_numpy()
    centered = full - full.mean(axis=0) - full.mean(axis=1)[:, None] + full.mean()
    rows, columns = model.row_covariance.to_dense(), model.column_covariance.to_dense()
    expected = centered.T @ centered / len(full) + 0.25 * np.eye(120)
    assert rms(columns * np.diag(rows).mean() - expected) < 0.3 * rms(expected)
    assert rms(model.row_mean[:, None] + model.column_mean - (full - centered)) < 0.25
    best = model.similar_columns(5, k=3)
    correlations = (columns / np.sqrt(np.outer(np.diag(columns), np.diag(columns))))[5]
    assert best.index.tolist() == np.argsort(-correlations)[1:4].tolist()
    np.testing.assert_allclose(best, correlations[best.index], rtol=1e-4)


def test_unknown_ids_fall_back_to_the_means_and_are_flagged(model):
    answers = model.predict([3, 3, -7, -7], [4, -7, 4, -7])
    assert answers.known.tolist() == [True, False, False, False]
    assert answers.prediction[1] == pytest.approx(model.row_mean[3], abs=0.1)
    assert answers.prediction[3] == pytest.approx(TRAIN.value.mean(), abs=0.1)
    assert answers["std"][3] == pytest.approx(TRAIN.value.std(), rel=0.15)
    assert model.predict([], []).shape == (0, 3)


def test_lines_that_a_split_left_empty_are_unknown():
    train, test = bt.generate_ratings((300, 200), 900, rank=2).ratings.split(0.5)
    model, held = bt.fit_trcm(train, rank=2), test.to_frame()
    empty = held.row.isin(model.empty_rows) | held.column.isin(model.empty_columns)
    assert empty.any()
    assert (ask(model, held).known == ~empty).all()
    user, rated = next(iter(train.to_frame().groupby("row").column))
    offered = model.recommend(user, k=200).index
    assert set(offered) == set(model.column_labels) - set(model.empty_columns) - set(rated)


@pytest.mark.parametrize("orient", [lambda frame: frame, turned], ids=["tall", "wide"])
def test_a_new_row_is_treated_like_a_known_one_with_its_ratings(orient):
    train = orient(TRAIN)
    model, own = fit(train), train[train.row == 8].set_index("column").value
    known = model.recommend(8, k=1000)
    assert set(known.index) == set(train.column) - set(own.index)
    assert known.prediction.is_monotonic_decreasing
    np.testing.assert_allclose(known.prediction, model.predict(8, known.index).prediction)
    new = model.recommend(own.to_dict() | {-1: 5.0}, k=1000).loc[known.index]
    assert rms(new.prediction - known.prediction) < 0.05
    pd.testing.assert_frame_equal(model.recommend(8, k=1000), known)
    pd.testing.assert_frame_equal(model.recommend({}), model.recommend(-1))


@pytest.mark.parametrize("orient", [lambda frame: frame, turned], ids=["tall", "wide"])
def test_a_saved_model_serves_without_its_scratch(orient, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "LARGEST_HISTORY_IN_MEMORY", 0)
    model = fit(orient(TRAIN).astype({"row": str}), rank=2, scratch=tmp_path / "scratch")
    gc.collect()
    expected = model.recommend("8"), model.recommend({1: 5.0})
    model.save(tmp_path / "model.zarr")
    shutil.rmtree(tmp_path / "scratch")
    loaded = bt.load(tmp_path / "model.zarr")
    pd.testing.assert_frame_equal(loaded.recommend("8"), expected[0])
    pd.testing.assert_frame_equal(loaded.recommend({1: 5.0}), expected[1])
    with pytest.raises(TypeError, match="ids are text, such as '0', but it was asked about 1"):
        loaded.predict([1], [1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.predict(["1"], [1]), TypeError, "row ids are numbers"),
        (lambda m: m.predict([1, 2], [1, 2, 3]), ValueError, "2 row ids and 3 column ids"),
        (lambda m: m.predict([2**62 + 1, np.nan], 1), TypeError, "rounds ids this large"),
        (lambda m: m.recommend({"1": 5}), TypeError, "column ids are numbers"),
        (lambda m: m.recommend({1: np.inf}), ValueError, "column 1 is infinite"),
        (lambda m: m.recommend({1: "good"}), ValueError, "must be numbers"),
        (lambda m: m.recommend(pd.Series([1, 2], [7, 7])), ValueError, "more than once"),
        (lambda m: m.recommend([1, 2]), TypeError, "one row's id"),
        (lambda m: m.recommend(1, k=0), ValueError, "k=0"),
        (lambda m: m.similar_columns(-1), KeyError, "had no ratings"),
        (lambda m: m.impute(np.eye(3)), TypeError, "`predict`"),
        (lambda _: fit(TRAIN, rank=500), ValueError, "from 1 to 120"),
        (lambda _: fit(TRAIN, rows="l2"), ValueError, "rows='l2'"),
        (lambda _: fit(TRAIN, penalty=1.0), ValueError, "penalty=1.0"),
        (lambda _: fit(TRAIN, memory="100kB"), bt.MemoryBudgetError, "at rank=6"),
    ],
)
def test_bad_requests_are_explained(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


def test_a_fit_that_is_cut_short_says_so():
    with pytest.warns(bt.ConvergenceWarning):
        assert not fit(TRAIN, max_iter=2).converged
