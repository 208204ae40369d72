import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorly
import xarray as xr
import zarr

import big_trcm as bt
from big_trcm.decomposition import hooi, sequential
from tests.samples import hide


def tensor(shape=(30, 24, 20), rank=(4, 3, 5), noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    factors = [rng.normal(size=pair) for pair in zip(shape, rank, strict=True)]
    signal = tensorly.tucker_to_tensor((rng.normal(size=rank), factors))
    return signal + noise * signal.std() * rng.normal(size=shape)


@pytest.fixture(params=["sequential", "all axes at once"])
def route(request, monkeypatch):
    """Also runs a test the way that an array too large for sequential truncation goes."""
    if request.param != "sequential":
        monkeypatch.setattr(sequential, "_MOST_CELLS", 0)
    return request.param


def error_of(result, x):
    return np.sqrt(np.nansum((np.asarray(result.reconstruct()) - x) ** 2) / np.nansum(x**2))


@pytest.mark.parametrize(
    ("shape", "rank", "noise"),
    [
        ((30, 24, 20), (4, 3, 5), 0.1),
        ((30, 24, 20), (4, 3, 5), 2.0),
        ((12, 9, 14, 8), (3, 2, 4, 2), 0.5),
        ((6, 5, 7, 4, 9), (2, 2, 2, 2, 2), 0.5),
        ((40, 1, 30), (3, 1, 3), 0.5),
        ((300, 4, 5), (6, 4, 5), 0.5),
    ],
)
def test_matches_tensorly_with_a_canonical_result(shape, rank, noise, route):
    x = tensor(shape, rank, noise)
    result = bt.tucker(x, rank)
    peer = tensorly.tucker_to_tensor(tensorly.decomposition.tucker(x, rank, tol=1e-10))
    assert result.relative_error <= 1.001 * np.linalg.norm(peer - x) / np.linalg.norm(x)
    assert result.relative_error == pytest.approx(error_of(result, x))
    for axis, factor in enumerate(result.factors):
        np.testing.assert_allclose(factor.T @ factor, np.eye(rank[axis]), atol=1e-12)
        gram = tensorly.unfold(result.core, axis) @ tensorly.unfold(result.core, axis).T
        np.testing.assert_allclose(gram, np.diag(np.sort(np.diag(gram))[::-1]), atol=1e-6)


def test_a_matrix_gives_its_singular_values():
    x = tensor((80, 60), (5, 5))
    values = np.linalg.svd(x, compute_uv=False)[:5]
    np.testing.assert_allclose(np.abs(np.diag(bt.tucker(x, 5, rtol=1e-9).core)), values, rtol=1e-5)


@pytest.mark.parametrize("chunks", [(7, 24, 9), (1, 24, 20), (30, 1, 7), (16, 13, 11)])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_chunks_and_budget_do_not_matter(chunks, gaps, route):
    x = hide(tensor(), gaps)
    chunked = bt.tucker(da.from_array(x, chunks), (4, 3, 5), memory="200kB")
    np.testing.assert_allclose(chunked.core, bt.tucker(x, (4, 3, 5)).core, atol=0.5)


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_every_scheduler_and_store(scheduler, gaps, tmp_path):
    x = hide(tensor(), gaps)
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(16, 13, 20))
    for given in (tmp_path / "x.zarr", np.asfortranarray(x)):
        result = bt.tucker(given, (4, 3, 5), memory="1MB", rtol=1e-3)
        assert result.relative_error == pytest.approx(error_of(result, x))
        assert result.relative_error < 0.1


@pytest.mark.parametrize("memory", ["200kB", "1GB"])
def test_reads(memory, route):
    reads = []

    def counted(block):
        reads.append(block.shape)
        return block

    x = da.from_array(tensor(), 10).map_blocks(counted, meta=np.empty((0, 0, 0)))
    bt.tucker(x, (4, 3, 5), memory=memory)
    n_reads = 1 if memory == "1GB" else 4 if route == "sequential" else 3
    assert len(reads) == n_reads * x.npartitions


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_units_do_not_matter(unit, gaps, route):
    x = hide(tensor(), gaps)
    np.testing.assert_allclose(bt.tucker(x * unit, 4).core / unit, bt.tucker(x, 4).core, atol=0.5)


def test_float32_with_an_offset_and_exact_data_report_their_true_error(route):
    x = (1e4 + tensor()).astype(np.float32)
    result = bt.tucker(x, (5, 4, 6))
    assert result.core.dtype == np.float32
    assert result.relative_error == pytest.approx(error_of(result, x.astype(float)), rel=1e-3)
    assert bt.tucker(tensor(noise=0), (6, 6, 6)).relative_error < 1e-12


@pytest.mark.parametrize("max_error", [0.9, 0.3, 0.11, 0.05, 1e-6])
@pytest.mark.parametrize("shape", [(30, 24, 20), (90, 50), (200, 1, 3)])
def test_max_error_is_met(max_error, shape):
    x = tensor(shape, np.minimum(shape, 4))
    assert error_of(bt.tucker(x, max_error=max_error), x) <= max_error


def test_max_error_finds_the_true_rank():
    assert bt.tucker(tensor((50, 40, 30), (20, 3, 9), 0.01), max_error=0.011).rank == (20, 3, 9)


def test_a_long_axis_is_sketched_to_the_same_error(monkeypatch):
    x = tensor((400, 14, 12), (4, 3, 3), 0.3)
    expected = [bt.tucker(each, (4, 3, 3)).relative_error for each in (x, hide(x))]
    monkeypatch.setattr(hooi, "MOST_LINE_CELLS", 0)
    monkeypatch.setattr(sequential, "_MOST_CELLS", 0)
    found = [bt.tucker(each, (4, 3, 3)).relative_error for each in (x, hide(x))]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert error_of(bt.tucker(x, max_error=0.2), x) <= 0.2


@pytest.mark.parametrize(
    ("shape", "rank"), [((12, 10, 8), (2, 3, 2)), ((60, 40), (3, 3)), ((12, 9, 14, 8), (2,) * 4)]
)
def test_completion_recovers_a_noiseless_array(shape, rank):
    x = tensor(shape, rank, noise=0)
    gaps = np.isnan(hide(x, 0.4))
    assert error_of(bt.tucker(np.ma.array(np.where(gaps, -999, x), mask=gaps), rank), x) < 1e-6


def test_completion_is_stationary_on_the_observed_cells():
    x = hide(tensor(), 0.4)
    result = bt.tucker(x, (4, 3, 5), rtol=1e-10)
    residual = np.nan_to_num(x - result.reconstruct())
    gradient = tensorly.tenalg.multi_mode_dot(residual, result.factors, transpose=True)
    assert np.linalg.norm(gradient) < 1e-5 * np.linalg.norm(residual)


def test_empty_and_thin_slices_are_flagged():
    truth = tensor(noise=0)
    x = hide(truth)
    x[3] = x[5, 1:] = x[5, 0, 2:] = np.nan
    with pytest.warns(UserWarning, match="2 slices have fewer observed cells"):
        rebuilt = bt.tucker(x, (4, 3, 5), rtol=1e-3, max_iter=2000).reconstruct()
    assert np.isnan(rebuilt[3]).all()
    assert np.isfinite(np.delete(rebuilt, 3, 0)).all()
    np.testing.assert_allclose(rebuilt[6:], truth[6:], atol=1e-3)


def test_labels_come_back_and_are_saved(tmp_path):
    x = xr.DataArray(tensor(), dims=("time", "y", "x"), name="v", attrs={"units": "K"})
    x = x.assign_coords(time=pd.date_range("2000", periods=30), y=np.arange(24.0), level=3)
    x = x.assign_coords(area=(("y", "x"), np.ones((24, 20)))).chunk(time=7)
    result = bt.tucker(x, 3)
    result.save(tmp_path / "t.zarr")
    for each in (result, bt.load(tmp_path / "t.zarr")):
        rebuilt = each.reconstruct()
        assert rebuilt.chunks
        xr.testing.assert_identical(rebuilt, x.copy(data=rebuilt.data))
        product = xr.dot(each.core, *each.factors, dim=each.core.dims, optimize=True)
        np.testing.assert_allclose(product, rebuilt, atol=1e-10)


def test_frames_and_sparse_matrices(tmp_path):
    x = pd.DataFrame(tensor((6, 4), (2, 2), 0), list("abcdef"), list("wxyz"))
    bt.tucker(x, 2).save(tmp_path / "t.zarr")
    pd.testing.assert_frame_equal(bt.load(tmp_path / "t.zarr").reconstruct(), x)
    assert error_of(bt.tucker(scipy.sparse.csr_array(x.to_numpy()), 2), x.to_numpy()) < 1e-12


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "index",
    [np.s_[::-3, -1], np.s_[[4, 2], [1, 3], 5:9], np.s_[2:2], np.s_[1, 2, 3], np.s_[..., 7]],
)
def test_any_slice_is_reconstructed(index, lazy):
    x = xr.DataArray(tensor(), {"a": range(30), "b": range(24), "c": range(20)})
    result = bt.tucker(x.assign_coords(area=x.a * x.b), 3)
    xr.testing.assert_allclose(result.reconstruct(index, lazy=lazy), result.reconstruct()[index])


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (tensor(), {}, "exactly one"),
        (tensor(), {"rank": 2, "max_error": 0.1}, "exactly one"),
        *[(tensor(), {"rank": r}, "does not fit") for r in (0, 31, 2.5, (2, 2), (2, 25, 2), "abc")],
        (tensor(), {"rank": (7, 2, 3)}, "product of the others"),
        (tensor(), {"max_error": 0}, "relative error from"),
        (hide(tensor()), {"max_error": 0.1}, "needs complete data"),
        (hide(tensor()), {"rank": (30, 24, 20)}, "too high"),
        (np.zeros((9, 9, 9)), {"rank": 1}, "is zero"),
        (np.full((9, 9, 9), np.nan), {"rank": 1}, "Nothing is observed"),
        ([[1, np.inf], [np.nan, 2]], {"rank": 1}, "infinite"),
        (np.where(tensor() > 9, np.inf, 1), {"rank": 4}, "infinite"),
        (np.zeros((9, 9, 9)), {"rank": 4}, "is zero"),
        ([[1, np.inf], [-np.inf, 2]], {"rank": 1}, "infinite"),
    ],
)
def test_bad_input(x, options, message, route):
    with pytest.raises(ValueError, match=message):
        bt.tucker(x, **options)


def test_a_budget_too_small_is_refused_before_reading():
    x = da.zeros((10**6, 300, 300), chunks=(10**4, 300, 300))
    with pytest.raises(bt.MemoryBudgetError):
        bt.tucker(x, 5, memory="100MB")


def test_stopping_short_warns(route):
    with pytest.warns(bt.ConvergenceWarning):
        assert not bt.tucker(tensor(noise=3), 6, max_iter=1).converged


@pytest.mark.parametrize("offset", [300, 1e5])
@pytest.mark.parametrize("chunks", [-1, (7, 4, 3)])
def test_gaps_are_filled_when_one_variable_has_a_large_mean(offset, chunks):
    rng = np.random.default_rng(0)
    x = np.einsum("ia,ja,ka->ijk", *(rng.normal(size=(n, 2)) for n in (20, 15, 4)))
    x += 0.01 * rng.normal(size=x.shape)
    x[..., 0] += offset
    gappy = da.from_array(np.where(rng.random(x.shape) < 0.2, np.nan, x), chunks)
    np.testing.assert_allclose(bt.tucker(gappy, 3).reconstruct(lazy=False), x, atol=0.06)
