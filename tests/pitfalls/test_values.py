"""One answer however the same numbers arrive, and no harm from a degenerate line."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import big_trcm as bt
from tests.pitfalls.jobs import assert_same, for_each, groups, response
from tests.samples import hide, low_rank


def with_signalling_nans(x):
    x = x.copy()
    x.view("u8")[np.isnan(x)] = 0x7FF00000000007A2  # R's NA
    return x


@for_each()
def test_chunks_on_both_axes_give_the_answer_of_numpy(job):
    x = job.sample((40, 30))
    assert_same(job(da.from_array(x, 10)), job(x))


@for_each()
def test_units_change_nothing(job):
    x = job.sample()
    expected = job(x)
    # The squares of these would underflow and overflow in float32.
    for unit in (1e-25, 1e25):
        assert_same(job((x * unit).astype("f4")) / unit**job.power, expected)


@for_each()
def test_float32_loses_nothing_to_an_offset(job):
    x = (job.sample() + 1e4).astype("f4")
    if job.gaps == "filled":  # Then the answer has the offset too.
        assert_allclose(job(x), job(x.astype(float)), rtol=np.finfo("f4").eps)
    else:
        assert_same(job(x), job(x.astype(float)))


@for_each()
def test_sums_of_small_integers_do_not_overflow(job):
    x = low_rank(60, 12)
    x = np.rint(127 * x / np.abs(x).max())
    integers = x.astype("i1")
    if job.gaps != "refused":
        x = hide(x, 0.02)
        integers = np.ma.array(integers, mask=np.isnan(x))
    assert_same(job(integers), job(x))


@for_each(lambda job: job.gaps != "refused")
def test_a_gap_is_a_gap_whatever_lies_under_it(job):
    x = job.sample()
    expected, gaps = job(x), np.isnan(x)
    beneath = np.where(gaps, np.resize([-999, np.nan, np.inf, 0, 1e20], x.shape), x)
    assert_array_equal(job(np.ma.array(beneath, mask=gaps)), expected)
    assert_array_equal(job(with_signalling_nans(x)), expected)


@pytest.mark.parametrize("beneath", [0, -999, np.nan])
def test_a_masked_tensor_is_rebuilt_whatever_lies_under_the_mask(beneath):
    rng = np.random.default_rng(0)
    x = np.einsum("i,j,k", *(rng.normal(size=n) for n in (6, 5, 4)))
    gaps = rng.random(x.shape) < 0.2
    found = bt.tucker(np.ma.array(np.where(gaps, beneath, x), mask=gaps), 1, rtol=1e-8)
    assert_same(found.reconstruct(), x, 1e-4)


def test_signalling_nans_are_gaps_in_searches_and_in_new_data():
    x = hide(low_rank(60, 12), 0.05)
    model, factors = bt.fit_trcm(x), bt.svd(x, 3)
    for call in (
        lambda x: bt.ifraa(x).filled,
        lambda x: bt.impute(x, std=True).std,
        lambda x: model.impute(x[:5]).filled,
        model.sphere,
        model.log_likelihood,
        factors.transform,
    ):
        assert_array_equal(call(with_signalling_nans(x)), call(x))


@for_each()
def test_one_gap_spoils_nothing_else_or_is_refused_with_advice(job):
    x = low_rank(40, 30)
    x[3, 4] = np.nan
    if job.gaps == "refused":
        for gappy in (x, with_signalling_nans(x), np.ma.fix_invalid(x, fill_value=-999)):
            with pytest.raises(ValueError, match=r"Fill the gaps first.*impute"):
                job(gappy)
    else:
        assert np.sum(~np.isfinite(job(x))) == (job.name == "decorrelate")  # which keeps gaps


@pytest.mark.filterwarnings("ignore:.*fewer observed cells than the rank")
@pytest.mark.parametrize(
    "rebuilt",
    [
        lambda x: bt.impute(x).filled,
        lambda x: bt.impute(x, method="one_step", penalty=1).filled,
        lambda x: bt.fraa(x, 1).filled,
        lambda x: bt.ifraa(x, 1).filled,
        lambda x: bt.svd(x, 1).reconstruct(),
        lambda x: bt.tucker(x, (1, 1)).reconstruct(),
        lambda x: bt.cur(x, 1, 1).reconstruct(),
        lambda x: bt.fit_trcm(x).sphere(x),
    ],
    ids=["impute", "one_step", "fraa", "ifraa", "svd", "tucker", "cur", "sphere"],
)
def test_an_empty_column_keeps_its_place(rebuilt):
    x = pd.DataFrame(low_rank(6, 4), columns=list("abcd")).assign(c=np.nan)
    pd.testing.assert_frame_equal(rebuilt(x).isna(), x.isna())


@for_each()
def test_rows_without_variance_spoil_no_others(job):
    x = low_rank(50, 8)
    x[0], x[1] = 1, groups(x)  # overall, and within each group
    spoiled = np.flatnonzero(~np.isfinite(job(x)))
    assert spoiled.tolist() == ([0, 1] if job.name == "row_tests" else [])


@for_each(lambda job: job.name not in ("graphical_lasso", "fit_array_normal"))
def test_a_constant_column_does_not_stall_a_job(job):
    x = low_rank(60, 12)
    x[:, 5] = 1
    assert np.isfinite(job(x)).all()  # and a ConvergenceWarning would be an error


@for_each()
def test_zeros_in_a_store_are_data(job, tmp_path):
    x = job.sample()
    x[:10, :4] = 0  # A chunk that equals the fill value is not written.
    store = zarr.create_array(tmp_path, data=x, chunks=(10, 4), zarr_format=2)
    assert not (tmp_path / "0.0").exists()
    assert_same(job(store), job(x))


@for_each(lambda job: job.gaps == "filled" or job.name == "decorrelate")
def test_an_output_has_every_cell_and_its_zeros(job, tmp_path):
    x = job.sample((16, 16))
    x[:8, :4] = 0
    source = zarr.create_array(tmp_path / "in.zarr", data=x, chunks=(2, 2), shards=(8, 8))
    job(da.from_zarr(source), out=tmp_path / "out.zarr")
    (written,) = xr.open_zarr(tmp_path / "out.zarr").data_vars.values()
    assert_same(written, job(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, sheet: bt.row_tests(x.T, sheet.group).statistic,
        lambda x, sheet: bt.row_tests(x.T, design=sheet, contrast="y").statistic,
        lambda x, sheet: bt.decorrelate(x.T, sheet.group),
        lambda x, sheet: bt.null_check(x.T, sheet.group, n_relabellings=3).rejection_rate,
        lambda x, sheet: bt.lars_path(x, sheet.y, max_variables=3).deviance,
        lambda x, sheet: bt.dglars_path(x, sheet.y, max_variables=3).deviance,
        lambda x, sheet: bt.ridge_path(x, sheet.y).deviance,
        lambda x, sheet: bt.svd(x, 2, row_weights=1 + sheet.group).s,
        lambda x, sheet: (
            bt.fit_array_normal(x, "identity", replicates=0, covariates=sheet).variance
        ),
    ],
    ids=[
        "groups",
        "design",
        "decorrelate",
        "null_check",
        "lars",
        "dglars",
        "ridge",
        "svd",
        "array",
    ],
)
def test_a_sample_sheet_is_joined_by_label(call):
    x = pd.DataFrame(low_rank(12, 60), [f"s{number}" for number in range(12)])
    sheet = pd.DataFrame({"group": groups(x.T), "y": response(x)}, x.index)
    assert_same(call(x, sheet.sample(frac=1, random_state=0)), call(x, sheet))
    with pytest.raises(ValueError, match="s3"):
        call(x, sheet.drop("s3"))
    with pytest.raises(ValueError, match=r"s[45]"):
        call(x, sheet.rename({"s5": "s4"}))
