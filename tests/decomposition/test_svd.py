import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import big_trcm as bt
from big_trcm.decomposition import svd_solving
from big_trcm.engine import layout
from tests.samples import hide, low_rank

STEPS = np.arange(300.0)
SPECTRA = {
    "flat": 1 - STEPS / 3000,
    "equal": np.ones(300),
    "slow": (1 + STEPS) ** -0.5,
    "halving": 0.5**STEPS,
    "tenths": 0.1**STEPS,
    "deficient": np.maximum(5 - STEPS, 0),
    "spikes on a plateau": np.where(STEPS < 5, 1000, 1 - STEPS / 30_000),
    "cliff": np.where(STEPS < 3, 1, 1e-5 / (1 + STEPS) ** 0.3),
    "deep cliff": np.where(STEPS < 3, 1, 1e-11 / (1 + STEPS) ** 0.3),
}


def with_spectrum(values, n_rows=400):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (n_rows, len(values)))
    return u * values @ v.T


def assert_matches_lapack(result, x):
    expected = np.linalg.svd(np.asarray(x, float), compute_uv=False)[: result.rank]
    # Two roundings of the result's, and one of LAPACK's own.
    floor = (2 * np.finfo(result.s.dtype).eps + np.finfo(float).eps) * expected[0]
    np.testing.assert_allclose(result.s, expected, rtol=1e-4, atol=floor)


@pytest.fixture(params=["gram", "lanczos"])
def route(request, monkeypatch):
    cost = 0 if request.param == "gram" else np.inf
    monkeypatch.setattr(svd_solving.Solver, "_gram_cost", lambda self: cost)


@pytest.fixture
def field():
    values = low_rank(60, 40, rank=6, noise=0.05).T.reshape(40, 6, 10) + 280
    values[:, 0, :3] = np.nan
    coords = {"time": pd.date_range("2000", periods=40), "lat": np.linspace(-75, 75, 6)}
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst", {"units": "K"})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_values_match_lapack_and_vectors_are_orthonormal(route, spectrum, dtype):
    x = with_spectrum(SPECTRA[spectrum]).astype(dtype)
    result = bt.svd(x, 20)
    assert_matches_lapack(result, x)
    assert result.converged
    assert result.u.dtype == result.s.dtype == result.vt.dtype == dtype
    tiny = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(result.u.T @ result.u, np.eye(20), atol=tiny)
    np.testing.assert_allclose(result.vt @ result.vt.T, np.eye(20), atol=tiny)
    np.testing.assert_allclose(x @ result.vt.T, result.u * result.s, atol=tiny * result.s[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_badly_scaled_columns(route, dtype):
    x = (np.random.default_rng(0).normal(size=(500, 200)) * 0.4 ** STEPS[:200]).astype(dtype)
    assert_matches_lapack(bt.svd(x, 30), x)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1e-25), ("f4", 1e-7), ("f4", 1e25), ("f8", 1e-200), ("f8", 1e200)]
)
@pytest.mark.parametrize("center", [None, "columns"])
def test_units_change_nothing(route, dtype, unit, center):
    x = low_rank(200, 90).astype(dtype)
    plain, scaled = (bt.svd(each, 3, center=center) for each in (x, x * unit))
    np.testing.assert_allclose(scaled.s / unit, plain.s, rtol=1e-5)
    np.testing.assert_allclose(scaled.u, plain.u, atol=1e-5)


@pytest.mark.parametrize("chunks", [(1, -1), (-1, 1), (17, 13), (-1, -1)])
@pytest.mark.parametrize("wide", [False, True])
def test_chunks_change_nothing(route, chunks, wide):
    x = low_rank(50, 90) if wide else low_rank(90, 50)
    whole, cut = bt.svd(x, 5), bt.svd(da.from_array(x, chunks), 5, memory="400kB")
    assert_matches_lapack(cut, x)
    np.testing.assert_allclose(cut.u, whole.u, atol=1e-8)
    np.testing.assert_allclose(cut.vt, whole.vt, atol=1e-8)


def test_signs_do_not_depend_on_the_seed():
    x = with_spectrum(0.8**STEPS)
    np.testing.assert_allclose(bt.svd(x, 4).vt, bt.svd(x, 4, seed=1).vt, atol=1e-4)
    assert (bt.svd(x, 4).vt.max(axis=1) > -0.999 * bt.svd(x, 4).vt.min(axis=1)).all()


@pytest.mark.parametrize("chunks", [(300, 300), (250, 100), (3000, 20)])
def test_store_larger_than_the_budget(scheduler, chunks, tmp_path):
    x = with_spectrum((1 + STEPS) ** -0.7, 3000).astype("f4")
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=chunks)
    result = bt.svd(tmp_path / "x.zarr", 10, memory="3MB", scratch=tmp_path / "scratch")
    assert_matches_lapack(result, x)
    np.testing.assert_allclose(x @ np.asarray(result.vt).T, result.u * result.s, atol=1e-6)
    assert result.n_passes <= 7


@pytest.mark.parametrize("memory", ["2MB", "1GB"])
def test_each_stored_chunk_is_decoded_once(memory, tmp_path, monkeypatch):
    x, cells = with_spectrum((1 + STEPS) ** -0.7, 2000), []
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(200, 100))
    read = layout.read_box
    monkeypatch.setattr(layout, "read_box", lambda *a: cells.append(read(*a).size) or read(*a))
    bt.svd(da.from_zarr(stored), 5, center="columns", memory=memory)
    assert sum(cells) == x.size


def test_without_scratch_space_the_source_is_read_again(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 0}))
    x = low_rank(2000, 100)
    assert_matches_lapack(bt.svd(da.from_array(x, (100, -1)), 3, memory="1MB"), x)


def test_a_short_side_takes_two_passes_and_a_large_factor_stays_lazy(tmp_path):
    x = low_rank(40_000, 12)
    result = bt.svd(da.from_array(x, (1000, -1)), 10, memory="4MB")
    assert result.n_passes == 2
    assert isinstance(result.u, da.Array)
    result.save(tmp_path / "svd.zarr")
    rebuilt = bt.load(tmp_path / "svd.zarr").reconstruct()
    np.testing.assert_allclose(rebuilt[-5:], x[-5:] @ result.vt.T @ result.vt, atol=1e-10)


def test_pca_matches_scikit_learn(route):
    x = low_rank(300, 80, rank=6) * np.geomspace(1, 1e4, 80) + 1e3
    x[:, 7] = 0.1
    result = bt.svd(x[:250], 4, center="columns", scale="columns")
    scaler = StandardScaler().fit(x[:250])
    pca = PCA(4, svd_solver="full").fit(scaler.transform(x[:250]))
    np.testing.assert_allclose(result.vt, pca.components_, atol=1e-4)
    np.testing.assert_allclose(result.explained_variance, pca.explained_variance_)
    np.testing.assert_allclose(result.explained_variance_ratio, pca.explained_variance_ratio_)
    scores = pca.transform(scaler.transform(x))
    np.testing.assert_allclose(result.transform(x[250:]), scores[250:], atol=1e-3)
    rebuilt = scaler.inverse_transform(pca.inverse_transform(scores[:250]))
    np.testing.assert_allclose((result.reconstruct() - rebuilt) / scaler.scale_, 0, atol=1e-3)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csc_array, da.from_array])
@pytest.mark.parametrize("scale", [None, "rows", "columns"])
@pytest.mark.parametrize("center", [None, "rows", "columns", "both"])
@pytest.mark.parametrize("shape", [(30, 12), (12, 30)])
def test_centering_scaling_and_weights(shape, center, scale, kind):
    rng = np.random.default_rng(0)
    x = rng.normal(3, size=shape) * (rng.random(shape) < 0.6)
    down, across = (rng.uniform(0.1, 2, size) for size in shape)
    expected = x.copy()
    if center in ("rows", "both"):
        expected -= np.average(expected, 1, across, keepdims=True)
    if center in ("columns", "both"):
        expected -= np.average(expected, 0, down, keepdims=True)
    if scale:
        axis = int(scale == "rows")
        expected /= np.sqrt(np.average(expected**2, axis, (down, across)[axis], keepdims=True))
    expected *= np.sqrt(np.outer(down, across))

    given = kind(x, (7, 5)) if kind is da.from_array else kind(x)
    result = bt.svd(given, 12, center=center, scale=scale, row_weights=down, column_weights=across)
    np.testing.assert_allclose(result.u * result.s @ result.vt, expected, atol=1e-10)
    np.testing.assert_allclose(result.explained_variance_ratio.sum(), 1)
    np.testing.assert_allclose(result.reconstruct(), x, atol=1e-10)
    scores = result.transform(given, weights=down)
    np.testing.assert_allclose(scores, result.u * result.s, atol=1e-10)
    scores = result.transform(given, "columns", weights=across)
    np.testing.assert_allclose(scores, result.s[:, None] * result.vt, atol=1e-10)


def test_an_offset_does_not_spoil_float32(route):
    x = (low_rank(2000, 100) + 1e4).astype("f4")
    assert_matches_lapack(bt.svd(x, 6, center="columns"), x - x.mean(axis=0, dtype=float))


def test_integers_do_not_overflow():
    x = np.random.default_rng(0).integers(100, 127, (500, 20), dtype="int8")
    assert_matches_lapack(bt.svd(x, 5), x)


def test_sparse_data_is_never_made_dense(scheduler):
    size = 40_000
    values = np.r_[np.arange(10.0, 5, -1), np.ones(size - 5)]
    x = scipy.sparse.diags_array(values, shape=(3 * size, size))
    np.testing.assert_allclose(bt.svd(x, 3).s, [10, 9, 8], rtol=1e-4)


@pytest.mark.parametrize("share", [0.3, 0.9, 0.999999])
def test_rank_by_share_of_energy(route, share):
    values = (1 + STEPS[:120]) ** -0.7
    expected = np.searchsorted(np.cumsum(values**2) / np.sum(values**2), share) + 1
    assert bt.svd(with_spectrum(values), share).rank == expected


def test_eofs_keep_labels_mask_land_and_survive_saving(field, scheduler, tmp_path):
    area = np.cos(np.radians(field.lat))
    bt.svd(
        field.chunk(time=7, lat=4), 6, center="rows", row_weights=area[::-1] + area.lat / 400
    ).save(tmp_path / "eofs.zarr")
    result = bt.load(tmp_path / "eofs.zarr")
    anomalies = (field - field.mean("time")) * np.sqrt(area + area.lat / 400)
    assert_matches_lapack(result, anomalies.fillna(0).to_numpy().reshape(40, -1))
    assert result.u.dims == ("lat", "lon", "component")
    assert result.vt.indexes["time"].equals(field.indexes["time"])
    np.testing.assert_array_equal(result.u.isnull().any("component"), field[0].isnull())
    rebuilt = result.reconstruct()
    assert (rebuilt.name, rebuilt.attrs, bool(rebuilt.chunks)) == ("sst", {"units": "K"}, True)
    xr.testing.assert_allclose(rebuilt, field, atol=0.3)
    new = field.fillna(0)[:5, ::-1].transpose("lon", "time", "lat")
    xr.testing.assert_allclose(
        result.transform(new, "columns"), result.vt[:, :5] * result.s[:, None]
    )


def test_several_axes_on_each_side():
    x = np.random.default_rng(0).normal(size=(3, 7, 4, 5))
    result = bt.svd(da.from_array(x, (2, 3, 3, 2)), 12, dim=(0, 2))
    assert (result.u.shape, result.vt.shape) == ((7, 5, 12), (12, 3, 4))
    np.testing.assert_allclose(result.reconstruct(), x, atol=1e-12)
    np.testing.assert_allclose(result.transform(x), result.u * result.s, atol=1e-12)


def test_frames_are_matched_by_label():
    frame = pd.DataFrame(low_rank(8, 4), list("stuvwxyz"), list("abcd"))
    result = bt.svd(frame, 4, center="columns", scale="columns")
    pd.testing.assert_frame_equal(result.reconstruct(), frame)
    pd.testing.assert_frame_equal(result.transform(frame[list("cadb")]), result.u * result.s)
    with pytest.raises(ValueError, match="lacks the label 'a'"):
        result.transform(frame.rename(columns={"a": "e"}))
    with pytest.raises(ValueError, match="which side is new"):
        result.transform(frame.T)


def test_missing_lines_are_masked_even_beyond_the_true_rank(route):
    x = low_rank(150, 70, noise=0)
    x[:2] = x[:, :3] = np.nan
    result = bt.svd(x, 6)
    assert_matches_lapack(result, x[2:, 3:])
    np.testing.assert_allclose(result.vt[:, 3:] @ result.vt[:, 3:].T, np.eye(6), atol=1e-12)
    np.testing.assert_allclose(result.u[2:].T @ result.u[2:], np.eye(6), atol=1e-12)
    np.testing.assert_allclose(result.reconstruct(), x, atol=1e-10)


@pytest.mark.parametrize("rank", [3, 0.9999])
@pytest.mark.parametrize("scale", [None, "columns"])
def test_scattered_gaps_are_completed(rank, scale):
    truth = low_rank(120, 30, noise=0) + np.arange(30) / 5
    gappy = hide(truth)
    result = bt.svd(da.from_array(gappy, (50, 11)), rank, center="columns", scale=scale)
    np.testing.assert_allclose(result.reconstruct(), truth, atol=1e-6)
    np.testing.assert_allclose(result.transform(gappy), result.u * result.s, atol=1e-6)


@pytest.mark.parametrize("x", [np.zeros((90, 70)), np.ones((1, 5)), np.ones((5, 1)), [[-2.0]]])
def test_degenerate_data(route, x):
    result = bt.svd(x, 1)
    np.testing.assert_allclose(result.reconstruct(), x)
    np.testing.assert_allclose([np.linalg.norm(result.u), np.linalg.norm(result.vt)], 1)
    assert bt.svd(x, 0.5, center="both", scale="rows").explained_variance_ratio == [0]


def test_stopping_early_warns():
    with pytest.warns(bt.ConvergenceWarning, match="max_iter"):
        assert not bt.svd(scipy.sparse.diags_array(SPECTRA["flat"]), 5, max_iter=2).converged


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        *[(np.eye(3), {"rank": rank}, "from 1 to 3") for rank in (0, 4, 2.5, 1.0, "2", None, True)],
        ([[1, np.inf], [2, 3]], {}, "infinite"),
        ([[1, -np.inf], [np.nan, 3]], {"center": "both"}, "infinite"),
        (scipy.sparse.csr_array([[1, np.inf], [0, 3]]), {}, "infinite"),
        (np.full((3, 3), np.nan), {}, "Nothing is observed"),
        ([[1, np.nan], [2, np.nan]], {"rank": 2}, "missing lines"),
        (np.eye(3), {"center": True}, "'columns' .for PCA"),
        (np.eye(3), {"scale": "both"}, "scale="),
        (np.eye(3), {"row_weights": [1, 2]}, "one weight for each"),
        (np.eye(3), {"column_weights": [1, -1, 1]}, "not negative"),
        (np.eye(3), {"seed": -1}, "seed="),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.svd(x, **{"rank": 1} | options)


def _rank_three_with_gaps():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 20))
    return x, np.where(rng.random(x.shape) < 0.1, np.nan, x)


@pytest.mark.parametrize("center", ["rows", "columns", "both"])
def test_an_offset_does_not_change_centered_data_with_gaps(center):
    x, gappy = _rank_three_with_gaps()
    expected = bt.svd(x, 3, center=center).s
    np.testing.assert_allclose(bt.svd(gappy + 1e9, 3, center=center).s, expected, rtol=1e-5)


def test_a_line_without_weight_does_not_shape_the_gaps():
    x, gappy = _rank_three_with_gaps()
    gappy[0] = 1e4 * np.cos(np.arange(20))
    found = bt.svd(gappy, 3, row_weights=np.arange(60) > 0)
    np.testing.assert_allclose(found.s, bt.svd(x[1:], 3).s, rtol=1e-5)


@pytest.mark.parametrize("scale", [None, "columns"])
@pytest.mark.parametrize("center", ["rows", "both"])
def test_gaps_do_not_bias_the_mean_of_a_new_line(center, scale):
    x, gappy = _rank_three_with_gaps()
    found = bt.svd(x, 3, center=center, scale=scale, column_weights=np.arange(1, 21))
    np.testing.assert_allclose(found.transform(gappy), found.u * found.s, atol=1e-6)


def test_a_data_array_of_weights_is_matched_to_a_frame_by_label():
    x = pd.DataFrame(_rank_three_with_gaps()[0]).add_prefix("c")
    weights = pd.Series(np.arange(1.0, 21), x.columns)
    found = bt.svd(x, 2, column_weights=weights[::-1].to_xarray())
    np.testing.assert_allclose(found.s, bt.svd(x, 2, column_weights=weights).s)


@pytest.mark.parametrize("scale", [None, "columns"])
@pytest.mark.parametrize("shape", [(300, 40), (40, 300)])
def test_a_large_offset_in_a_sparse_matrix_is_centered_away(shape, scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape) * (rng.random(shape) < 0.2)
    x[:, :5] += 1e9 + 3 * rng.normal(size=(len(x), 1))
    x[:, 5] = 0.1
    found = bt.svd(scipy.sparse.csr_array(x), 3, center="columns", scale=scale)
    np.testing.assert_allclose(found.s, bt.svd(x, 3, center="columns", scale=scale).s, rtol=1e-4)
