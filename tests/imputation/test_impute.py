import itertools

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.impute import KNNImputer

import big_trcm as bt
from tests.samples import autoregressive, dense_conditional_mean, hide, low_rank, rmse, smooth_field

STRUCTURES = ["identity", "diagonal", "l2", "neighbors"]
TRUTH = low_rank(300, 12)
X = hide(TRUTH)


@pytest.fixture(scope="module")
def reference():
    return bt.impute(X)


@pytest.fixture
def small_patches(monkeypatch):
    """Makes a few thousand rows take the path of millions."""
    for module in ("fitting", "costs"):
        monkeypatch.setattr(
            f"big_trcm.models.{module}.patch_shape", lambda layout: (512, layout.matrix_shape[1])
        )


def test_comes_close_to_the_true_model():
    rng = np.random.default_rng(0)
    covariance = autoregressive(10, 0.8)
    truth = rng.multivariate_normal(np.arange(10), covariance, 1500)
    x = hide(truth)
    best = np.vstack([dense_conditional_mean(row, [covariance], np.arange(10)) for row in x])
    done = bt.impute(x)
    assert done.model.rows != "neighbors"
    assert rmse(done, truth, x) < 1.01 * rmse(best, truth, x)


def test_finds_neighbors_among_shuffled_rows_and_beats_knn():
    truth = np.random.default_rng(0).permutation(smooth_field(30, 60).reshape(-1, 60))
    x = hide(truth)
    done = bt.impute(x)
    error = rmse(done, truth, x)
    assert done.model.rows == "neighbors"
    assert error < 0.7 * rmse(KNNImputer(weights="distance").fit_transform(x), truth, x)
    assert done.validation_rmse == pytest.approx(error, rel=0.2)


def test_recovers_a_noiseless_low_rank_matrix():
    truth = low_rank(400, 30, noise=0)
    x = hide(truth, 0.3)
    assert rmse(bt.impute(x), truth, x) < 1e-3


@pytest.mark.parametrize("layout", ["grid", "stations"])
def test_positions_help_when_most_cells_are_missing(layout):
    truth = smooth_field(30, 40)
    x = hide(truth, 0.8)
    order = np.random.default_rng(0).permutation(900)
    shuffled, shuffled_truth = (each.reshape(900, 40)[order] for each in (x, truth))
    blind = rmse(bt.impute(shuffled), shuffled_truth, shuffled)
    if layout == "grid":
        error = rmse(bt.impute(xr.DataArray(x, dims=("y", "x", "time"))), truth, x)
    else:
        coords = {"lat": ("site", order // 30 / 10), "lon": ("site", order % 30 / 10)}
        sites = xr.DataArray(shuffled, coords, ("site", "time"))
        error = rmse(bt.impute(sites), shuffled_truth, shuffled)
    assert error < 0.7 * blind


def test_validation_follows_the_error_inside_clouds():
    truth = smooth_field(30, 60)
    cover = gaussian_filter(np.random.default_rng(5).normal(size=truth.shape), (2, 2, 0))
    x = np.where(cover > np.quantile(cover, 0.8), np.nan, truth)
    done = bt.impute(x, dim=2)
    assert done.validation_rmse == pytest.approx(rmse(done, truth, x), rel=0.2)


@pytest.mark.parametrize(("rows", "columns"), list(itertools.product(STRUCTURES, repeat=2)))
def test_the_fill_is_the_conditional_mean_under_the_returned_model(rows, columns):
    x = hide(low_rank(40, 9) + np.arange(40)[:, None] / 10) * np.geomspace(1, 50, 9)
    done = bt.impute(x, rows=rows, columns=columns, rtol=1e-4)
    model = done.model
    assert (model.rows, model.columns) == (rows, columns)
    matrices = [model.row_covariance.to_dense(), model.column_covariance.to_dense()]
    expected = dense_conditional_mean(x, matrices, model.row_mean[:, None] + model.column_mean)
    assert_allclose(done.filled, expected, atol=1e-3 * np.nanstd(x))
    assert_allclose(model.impute(x), expected, atol=1e-4 * np.nanstd(x))


def test_observed_cells_and_the_input_are_untouched(reference):
    observed = ~np.isnan(X)
    assert_array_equal(reference.filled[observed], X[observed])
    assert_array_equal(X, hide(TRUTH))
    assert reference.n_filled == np.isnan(X).sum()
    assert reference.converged


def test_empty_lines_stay_nan_and_are_reported():
    frame = pd.DataFrame(X, [f"gene{i}" for i in range(300)], list("abcdefghijkl"), copy=True)
    frame.loc["gene7"] = frame["c"] = np.nan
    done = bt.impute(frame)
    assert (list(done.empty_rows), list(done.empty_columns)) == (["gene7"], ["c"])
    assert done.filled.isna().sum().sum() == 300 + 12 - 1
    assert "1 empty row and 1 empty column left NaN" in repr(done)
    pd.testing.assert_frame_equal(done.model.impute(frame).filled, done.filled, atol=0.01)


def test_the_model_refuses_other_labels_or_shapes():
    frame = pd.DataFrame(X, columns=list("abcdefghijkl"))
    model = bt.fit_trcm(frame)
    with pytest.raises(ValueError, match="column labels differ"):
        model.impute(frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"fitted to \(300, 12\)"):
        model.impute(X[:5, :5])
    square = xr.DataArray(X[:12], dims=("site", "time"))
    with pytest.raises(ValueError, match="transpose it"):
        bt.fit_trcm(square).impute(square.T)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: da.from_array(x, (7, 5)),
        lambda x: da.from_array(x, (-1, 1)),
        lambda x: np.ma.array(np.nan_to_num(x, nan=-999), mask=np.isnan(x)),
        lambda x: x.astype(">f8"),
        lambda x: np.asfortranarray(x),
        lambda x: np.where(np.isnan(x), np.uint64(0x7FF00000000007A2), x.view("u8")).view("f8"),
        lambda x: zarr.create_array({}, data=x, chunks=(64, 5), fill_value=np.nan),
        xr.DataArray,
        pd.DataFrame,
    ],
)
def test_every_kind_of_input_gives_the_same_answer(reference, convert):
    assert_array_equal(bt.impute(convert(X)).filled, reference.filled)


def test_either_orientation_gives_the_same_answer(reference):
    done = bt.impute(X.T)
    assert_array_equal(done.filled.T, reference.filled)
    assert (done.model.rows, done.model.columns) == (reference.model.columns, reference.model.rows)


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (1, 1e9), (3e-7, 1)])
def test_units_do_not_matter(reference, scale, offset):
    done = bt.impute(X * scale + offset)
    assert_allclose((done.filled - offset) / scale, reference.filled, atol=1e-3)
    assert done.validation_rmse == pytest.approx(reference.validation_rmse * scale, rel=1e-3)


@pytest.mark.parametrize("axis", [0, 1])
def test_huge_offsets_of_single_lines_cost_no_more_than_modest_ones(axis):
    offsets = np.expand_dims(np.random.default_rng(0).normal(size=X.shape[axis]), 1 - axis)
    modest, huge = (bt.impute(X + size * offsets).filled - size * offsets for size in (5, 1e7))
    assert rmse(huge, TRUTH, X) < 1.05 * rmse(modest, TRUTH, X)


@pytest.mark.parametrize("axis", [0, 1])
def test_lines_in_different_units(reference, axis):
    scales = np.expand_dims(np.geomspace(1e-3, 1e3, X.shape[axis]), 1 - axis)
    done = bt.impute(X * scales)
    assert_allclose(done.model.impute(X * scales).filled / scales, done.filled / scales, atol=0.05)
    assert rmse(done.filled / scales, TRUTH, X) < 1.2 * rmse(reference, TRUTH, X)


@pytest.mark.parametrize(("dtype", "result"), [("i2", "f4"), ("u4", "f8"), ("f2", "f4")])
def test_narrow_and_integer_types(dtype, result):
    truth = (TRUTH * 50 + 1000).astype(dtype)
    done = bt.impute(np.ma.array(truth, mask=np.isnan(X)))
    assert done.filled.dtype == result
    assert_array_equal(done.filled[~np.isnan(X)], truth[~np.isnan(X)])
    assert rmse(done, truth, X) < 50 * 0.45


def test_a_sparse_tall_table_is_not_mistaken_for_rows_in_their_own_units():
    truth = load_wine().data
    x = hide(truth, 0.6)
    assert rmse(bt.impute(x), truth, x) < rmse(
        KNNImputer(n_neighbors=15).fit_transform(x), truth, x
    )


def test_a_wide_table_keeps_the_units_of_its_features():
    truth = load_breast_cancer().data[:25]
    x = hide(truth, 0.3)
    assert rmse(bt.impute(x).filled / truth.std(axis=0), truth / truth.std(axis=0), x) < 0.7


@pytest.mark.usefixtures("small_patches")
def test_a_column_too_rare_for_the_sample_keeps_its_units():
    truth = low_rank(20_000, 6)
    truth[:, 5] = truth[:, 0] / 1000
    x = hide(truth, 0.05)
    x[12:, 5] = np.nan
    assert (
        rmse(bt.impute(x, rows="diagonal").filled[:, 5], truth[:, 5], x[:, 5])
        < 3 * truth[:, 5].std()
    )


@pytest.mark.parametrize("outlier", [1e4, 1e8, 1e13])
def test_an_outlier_does_not_stop_the_fit(outlier):
    assert np.isfinite(bt.impute(np.where(np.nanmax(X) == X, outlier, X)).filled).all()


def test_rows_of_one_cell_get_column_means():
    truth = low_rank(500, 10) + np.arange(10)
    x = np.where(np.arange(500)[:, None] % 10 == np.arange(10), truth, np.nan)
    assert_allclose(
        bt.impute(x).filled[np.isnan(x)],
        (0 * truth + np.nanmean(x, axis=0))[np.isnan(x)],
        atol=0.05,
    )


def test_constant_lines_stay_constant():
    truth = low_rank(200, 20)
    truth[:60], truth[60] = 0, 5
    x = hide(truth)
    assert_array_equal(bt.impute(x).filled[:61], truth[:61])
    assert_array_equal(
        bt.impute(np.column_stack([x[61:], hide(np.full(139, 2.5))])).filled[:, -1], 2.5
    )
    assert_array_equal(bt.impute(hide(np.full((6, 5), 7.0))).filled, 7)


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (2, 2), (3, 2), (5, 4), (40, 2), (3, 50)])
@pytest.mark.parametrize("structure", ["auto", *STRUCTURES])
def test_tiny_arrays(shape, structure):
    x = hide(low_rank(*shape) + 10, 0.3)
    filled = bt.impute(x, rows=structure).filled
    has_data = ~np.isnan(x).all(axis=1)[:, None] & ~np.isnan(x).all(axis=0)
    assert_array_equal(np.isfinite(filled), has_data)
    assert np.nanmax(np.abs(filled - 10)) < 15


def test_complete_data_comes_back_as_it_is():
    done = bt.impute(TRUTH)
    assert_array_equal(done.filled, TRUTH)
    assert done.n_filled == 0


def test_from_store_to_store(scheduler, tmp_path):
    coords = {"time": pd.date_range("2000", periods=20), "lat": np.arange(12.0)}
    truth = smooth_field(12, 20).transpose(2, 0, 1).astype("f4")
    x = xr.DataArray(hide(truth), coords, ("time", "lat", "lon"), "sst", {"units": "K"})
    x[:, 0, :3] = np.nan
    x.chunk(time=1).to_zarr(tmp_path / "in.zarr", consolidated=False)
    done = bt.impute(tmp_path / "in.zarr", out=tmp_path / "filled.zarr")
    written = xr.open_zarr(tmp_path / "filled.zarr").sst
    xr.testing.assert_identical(written, bt.impute(x).filled)
    xr.testing.assert_identical(written, done.filled)
    assert list(done.empty_rows) == [(0, 0), (0, 1), (0, 2)]

    done.save(tmp_path / "saved.zarr")
    loaded = bt.load(tmp_path / "saved.zarr")
    xr.testing.assert_identical(loaded.filled, written)
    xr.testing.assert_allclose(loaded.model.impute(x).filled, written, atol=0.05)


class TestManyPatches:
    truth = np.random.default_rng(0).permutation(smooth_field(48, 40).reshape(-1, 40))
    x = hide(truth, 0.1).astype("f4")
    x[100:140] = np.nan

    @pytest.mark.usefixtures("small_patches")
    def test_patches_keep_neighbors_together(self):
        done = bt.impute(self.x)
        assert len(done.model.row_covariance.blocks) == 5
        exhaustive = KNNImputer(weights="distance").fit_transform(self.x[140:])
        ours, theirs = (
            rmse(x, self.truth[140:], self.x[140:]) for x in (done.filled[140:], exhaustive)
        )
        assert ours < 0.85 * theirs
        assert_allclose(done.model.impute(self.x), done.filled, atol=0.02)

    @pytest.mark.usefixtures("small_patches")
    @pytest.mark.parametrize("rows", ["auto", "identity", "l2"])
    def test_one_answer_for_any_budget_chunks_and_scheduler(self, rows, request, tmp_path):
        expected = bt.impute(self.x, rows=rows).filled
        tight = {"rows": rows, "memory": "2MB", "scratch": tmp_path}
        assert_array_equal(bt.impute(da.from_array(self.x, (-1, 1)), **tight).filled, expected)
        request.getfixturevalue("cluster")
        assert_array_equal(bt.impute(da.from_array(self.x, (700, 13)), **tight).filled, expected)

    @pytest.mark.usefixtures("small_patches")
    def test_reads_do_not_grow_with_iterations_and_scratch_goes(self, tmp_path):
        reads = []

        def counted(chunk):
            reads.append(len(chunk))
            return chunk

        x = da.from_array(self.x, (500, -1)).map_blocks(counted, meta=self.x[:0, :0])
        bt.impute(x, out=tmp_path / "out.zarr", memory="2MB", scratch=tmp_path / "scratch")
        assert sum(reads) == 2 * len(self.x)
        assert not any((tmp_path / "scratch").iterdir())


def test_stopping_short_is_reported():
    with pytest.warns(bt.ConvergenceWarning, match="after 1 iterations"):
        done = bt.impute(X, rows="identity", rtol=1e-6, max_iter=1)
    assert not done.converged
    with pytest.warns(bt.ConvergenceWarning, match="more to do"):
        assert not bt.impute(hide(smooth_field(20, 30)), dim=2, max_iter=1).converged


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (np.where(X > 4, np.inf, X), {}, ValueError, "infinite"),
        (np.where(X > 4, -np.inf, X), {}, ValueError, "infinite"),
        (np.where(np.nanmax(X) == X, 9.96921e36, X), {}, ValueError, "missing_value"),
        (X.astype(str), {}, TypeError, "text"),
        (X.astype(complex), {}, TypeError, "complex"),
        (X[:0], {}, ValueError, "empty"),
        (X * np.nan, {}, ValueError, "Nothing is observed"),
        (da.from_array(X)[da.from_array(X[:, 0]) > 0], {}, ValueError, "compute_chunk_sizes"),
        ("absent.zarr", {}, FileNotFoundError, "absent.zarr"),
        (xr.Dataset({"a": (("i", "j"), X)}), {"variable": "b"}, (KeyError, ValueError), "'a'"),
        (X.reshape(30, 10, 12), {}, ValueError, "Pass dim="),
        (X, {"dim": "depth"}, ValueError, "not an axis"),
        (X, {"memory": "10kB"}, bt.MemoryBudgetError, "needs about"),
        (X, {"rows": "l3"}, ValueError, "rows='l3' is unknown"),
        (X, {"penalty": -1}, ValueError, "positive number"),
        (X, {"n_neighbors": 2.5}, ValueError, "whole number"),
        (X, {"seed": None}, ValueError, "seed=None"),
    ],
)
def test_bad_input_gets_a_clear_error_and_no_output(x, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        bt.impute(x, out=tmp_path / "out.zarr", **options)
    assert not any(tmp_path.iterdir())


def test_an_output_never_replaces_the_input_or_anything_unasked(tmp_path):
    source, other = tmp_path / "in.zarr", tmp_path / "other.zarr"
    for path in (source, other):
        zarr.create_array(path, data=X, fill_value=np.nan)
    with pytest.raises(FileExistsError):
        bt.impute(source, out=other)
    with pytest.raises(ValueError, match="input"):
        bt.impute(source).save(source, overwrite=True)
    inlined = da.from_array(zarr.open_array(source, mode="r"), inline_array=True)
    for x in (source, bt.open_array(source) + 1, inlined):
        with pytest.raises(ValueError, match="input"):
            bt.impute(x, out=source, overwrite=True)
    for path in (source, other):
        assert_array_equal(zarr.open_array(path, mode="r"), X)


def test_a_job_over_the_budget_is_refused_before_any_read():
    def unreadable(chunk):
        raise AssertionError("read")

    x = da.zeros((10**6, 1000), chunks=(1000, -1)).map_blocks(unreadable, meta=np.empty((0, 0)))
    with pytest.raises(bt.MemoryBudgetError, match="1,000 cells"):
        bt.impute(x, memory="50MB")
