import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.impute import KNNImputer

import big_trcm as bt
from big_trcm.decomposition import fraa_clusters
from tests.samples import hide, low_rank, rmse


def three_planes(noise=0.05):
    rng = np.random.default_rng(0)
    parts = [low_rank(150, 16, 2, noise, seed) + 6 * rng.normal(size=16) for seed in (1, 2, 3)]
    return np.vstack(parts)


@pytest.mark.parametrize("ridge", [0, 1])
@pytest.mark.parametrize("shape", [(200, 30), (30, 200), (80, 80)])
def test_noiseless_data_is_recovered(shape, ridge):
    truth = low_rank(*shape, noise=0)
    gappy = hide(truth, 0.4)
    result = bt.fraa(gappy, 3, ridge=ridge)
    np.testing.assert_allclose(result, truth, atol=1e-6)
    np.testing.assert_array_equal(result.filled[gappy == gappy], truth[gappy == gappy])


def test_plain_fraa_is_a_fixed_point_of_the_truncated_svd():
    gappy = hide(low_rank(100, 20))
    filled = bt.fraa(gappy, 3, ridge=0, rtol=1e-14).filled
    u, s, vt = np.linalg.svd(filled, full_matrices=False)
    assert rmse(filled, u[:, :3] * s[:3] @ vt[:3], gappy) < 1e-6


@pytest.mark.parametrize(("rank", "noise"), [(1, 0.3), (4, 0.3), (9, 0), (13, 0.3)])
def test_the_rank_is_found_on_held_out_cells(rank, noise):
    truth = low_rank(300, 60, rank, noise)
    gappy = hide(truth)
    result = bt.fraa(gappy)
    assert result.rank == rank
    assert result.validation_rmse == pytest.approx(rmse(result, truth, gappy), rel=0.2, abs=1e-6)
    assert rmse(result, truth, gappy) < rmse(KNNImputer().fit_transform(gappy), truth, gappy)


def test_clusters_help_where_there_are_some():
    truth = three_planes()
    gappy = hide(truth, 0.4)
    single, chosen = bt.fraa(gappy), bt.ifraa(gappy)
    assert chosen.n_clusters > 1
    assert rmse(chosen, truth, gappy) < 0.6 * rmse(single, truth, gappy)
    assert bt.ifraa(hide(low_rank(300, 30))).n_clusters == 1


def test_a_cluster_with_too_little_data_keeps_the_overall_fit():
    gappy = hide(low_rank(40, 10))
    np.testing.assert_allclose(bt.ifraa(gappy, 3, 20), bt.fraa(gappy, 3))


@pytest.mark.parametrize("chunks", [(1, -1), (170, 5)])
def test_chunks_budget_and_scheduler_change_nothing(scheduler, chunks):
    gappy = hide(three_planes())[:: 1 if chunks[0] > 1 else 10]
    cut = bt.ifraa(da.from_array(gappy, chunks), 3, 3, memory="400kB", rtol=1e-2)
    np.testing.assert_allclose(cut, bt.ifraa(gappy, 3, 3, rtol=1e-2), atol=1e-8)


def test_clusters_share_passes_only_as_far_as_the_budget_allows(monkeypatch):
    gappy, batches, complete_each = hide(low_rank(160, 150, 1)), [], fraa_clusters.complete_each
    together = bt.ifraa(gappy, 1, 8, rtol=0.1)

    def watched(engine, parts, *arguments):
        batches.append(len(parts))
        return complete_each(engine, parts, *arguments)

    monkeypatch.setattr(fraa_clusters, "complete_each", watched)
    with dask.config.set(num_workers=1):
        apart = bt.ifraa(gappy, 1, 8, rtol=0.1, memory="300kB")
    # Each cluster has 6 vectors of 150 numbers, and a block takes 25 kB.
    assert max(batches) == 3
    np.testing.assert_allclose(apart, together, atol=1e-8)


def test_the_input_is_read_once():
    gappy, reads = hide(low_rank(400, 20)), []
    x = da.from_array(gappy, (100, -1)).map_blocks(lambda b: reads.append(1) or b, meta=gappy[:0])
    np.testing.assert_allclose(bt.fraa(x, memory="500kB"), bt.fraa(gappy), atol=1e-8)
    assert len(reads) == 4


@pytest.mark.parametrize(
    ("dtype", "unit"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-200), ("f8", 1e200)]
)
def test_units_change_nothing(dtype, unit):
    gappy = hide(low_rank(80, 20)).astype(dtype)
    filled = bt.fraa(gappy * unit).filled
    assert filled.dtype == dtype
    np.testing.assert_allclose(filled / unit, bt.fraa(gappy), atol=1e-4)


def test_thin_lines_are_reported_and_empty_ones_stay_empty():
    gappy = hide(low_rank(100, 20))
    gappy[0] = gappy[:, 5] = gappy[1, 1:] = np.nan
    gappy[1, 0] = 1
    for result in bt.fraa(gappy, 3), bt.fraa(gappy, 3, ridge=0), bt.ifraa(gappy, 3, 2):
        assert list(result.underdetermined_rows) == [0, 1]
        assert list(result.underdetermined_columns) == [5]
        assert np.isnan(result).sum() == 100 + 20 - 1
        assert np.nanmax(np.abs(result.filled[1])) < 10


def test_labels_output_and_saving(tmp_path):
    values = hide(low_rank(12, 30)).reshape(12, 5, 6)
    x = xr.DataArray(values, {"time": range(12)}, ("time", "y", "x"), "t")
    result = bt.ifraa(x, 3, 2, out=tmp_path / "filled.zarr")
    xr.testing.assert_equal(result.filled.where(x.notnull()), x)
    result.save(tmp_path / "result.zarr")
    xr.testing.assert_identical(bt.load(tmp_path / "result.zarr").filled, result.filled)
    frame = pd.DataFrame(values[0], columns=list("abcdef"))
    assert bt.fraa(frame).filled.columns.equals(frame.columns)


@pytest.mark.parametrize("value", [0.0, 7.0])
@pytest.mark.parametrize("rank", [None, 3])
def test_constant_data(value, rank):
    np.testing.assert_allclose(bt.ifraa(hide(np.full((60, 8), value)), rank), value, atol=1e-6)


def test_stopping_early_warns():
    with pytest.warns(bt.ConvergenceWarning, match="max_iter"):
        assert not bt.fraa(hide(low_rank(50, 20, noise=0)), 3, max_iter=2).converged


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        *[(np.eye(3), {"rank": rank}, "from 1 to 2") for rank in (0, 3, 1.5, "1")],
        (np.eye(3), {"n_clusters": 4}, "from 1 to 3"),
        (np.eye(3), {"ridge": -1}, "ridge="),
        ([[1, np.inf], [2, 3]], {}, "infinite"),
        (np.full((3, 3), np.nan), {}, "Nothing is observed"),
        (np.ones((1, 5)), {}, "at least two"),
        ([[1, np.nan], [2, np.nan]], {}, "at least two"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.ifraa(x, **options)
