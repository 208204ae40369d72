import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import big_trcm as bt
from tests.samples import hide, low_rank

cores = pytest.mark.parametrize("core", ["best", "cheap"])


def error_of(rebuilt, x):
    return np.linalg.norm(np.asarray(rebuilt) - x) / np.linalg.norm(x)


@cores
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
def test_lines_are_the_datas_own_and_the_error_is_true(core, shape):
    x = low_rank(*shape, rank=5, noise=0.01)
    result = bt.cur(x, 9, 7, core=core)
    np.testing.assert_array_equal(result.c, x[:, result.column_positions])
    np.testing.assert_array_equal(result.r, x[result.row_positions])
    assert result.relative_error == pytest.approx(error_of(result.c @ result.u @ result.r, x))
    values = np.linalg.svd(x, compute_uv=False)
    assert result.relative_error < 3 * np.linalg.norm(values[5:]) / np.linalg.norm(values)
    if core == "best":
        expected = np.linalg.pinv(result.c) @ x @ np.linalg.pinv(result.r)
    else:
        u, s, vt = np.linalg.svd(result.c[result.row_positions], full_matrices=False)
        inverses = [vt[:rank].T / s[:rank] @ u.T[:rank] for rank in range(8)]
        expected = min(inverses, key=lambda each: error_of(result.c @ each @ result.r, x))
    np.testing.assert_allclose(result.u, expected, atol=1e-8)


@cores
@pytest.mark.parametrize(
    ("x", "counts"),
    [
        (low_rank(50, 30, noise=0), (3, 3)),
        (low_rank(50, 30, noise=0), (40, 8)),
        (np.ones((7, 5), int), (7, 5)),
        (np.arange(5.0)[None], (1, 2)),
    ],
)
def test_low_rank_is_exact(core, x, counts):
    result = bt.cur(x, *counts, core=core)
    assert error_of(result.reconstruct(), x) < 1e-10
    assert (len(set(result.row_labels)), len(set(result.column_labels))) == counts


@cores
@pytest.mark.parametrize("chunks", [(1, 40), (37, 11)])
def test_chunks_scheduler_and_units_do_not_matter(core, chunks, scheduler):
    x = low_rank(90, 40)
    expected = bt.cur(x, 5, 4, core=core)
    result = bt.cur(da.from_array(x * 1e200, chunks), 5, 4, core=core, memory="2MB")
    np.testing.assert_allclose(result.reconstruct() / 1e200, expected.reconstruct(), atol=1e-9)


@cores
def test_lazy_data_is_read_once(core):
    reads = []

    def counted(block):
        reads.append(block.shape)
        return block

    x = da.from_array(low_rank(2000, 40), (100, 40)).map_blocks(counted, meta=np.empty((0, 0)))
    bt.cur(x, 4, 4, core=core, memory="1MB")
    assert len(reads) == x.npartitions


@cores
def test_a_masked_field_keeps_its_labels_and_is_saved(core, tmp_path):
    values = low_rank(12, 30, noise=0).reshape(12, 5, 6).astype(np.float32)
    values[:, 0, :2] = values[4] = np.nan
    coords = {"time": pd.date_range("2000", periods=12), "y": list("abcde"), "x": range(6)}
    x = xr.DataArray(values, coords, name="v").chunk(time=5)
    bt.cur(x, 4, 4, core=core).save(tmp_path / "c.zarr")
    result = bt.load(tmp_path / "c.zarr")
    np.testing.assert_array_equal(result.c, x.sel(time=result.column_labels).transpose(..., "time"))
    np.testing.assert_array_equal(result.r[0], x.loc[:, *result.row_labels[0]])
    xr.testing.assert_allclose(result.reconstruct(), x, atol=1e-4)


def test_frames_and_sparse_matrices():
    x = pd.DataFrame(low_rank(4, 6, rank=2, noise=0), list("wxyz"), list("abcdef"))
    result = bt.cur(x, 2, 3)
    pd.testing.assert_frame_equal(result.c, x[result.column_labels])
    pd.testing.assert_frame_equal(result.r, x.loc[result.row_labels])
    pd.testing.assert_frame_equal(result.c @ result.u @ result.r, x)
    assert error_of(bt.cur(scipy.sparse.csr_array(x), 2, 2).reconstruct(), x.to_numpy()) < 1e-10


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        *[(np.eye(4), {"n_rows": count}, "does not fit") for count in (0, 5, 1.5, True)],
        ([[1, 2], [np.nan, np.nan]], {}, "without its empty lines"),
        (np.eye(4), {"core": "fast"}, "'best' or 'cheap'"),
        (np.eye(4), {"n_trials": -1}, "n_trials"),
        (hide(low_rank(9, 9)), {}, "Fill the gaps first"),
        (np.zeros((4, 4)), {}, "is zero"),
        ([[1, np.inf], [1, 2]], {}, "infinite"),
    ],
)
def test_bad_input(x, options, message):
    with pytest.raises(ValueError, match=message):
        bt.cur(x, **{"n_rows": 2, "n_columns": 2} | options)
