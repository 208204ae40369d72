import re
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from big_trcm.covariance.edge_search import EdgeSearch
from big_trcm.covariance.sparse import SparseCovariance, sparse_covariance
from big_trcm.data.results import load_result
from big_trcm.engine.memory import MemoryBudgetError

# On two threads this makes tiles of 35 lines, and has room for 6,250 edges.
TIGHT = "500kB"


@pytest.fixture(autouse=True)
def _two_threads():
    with dask.config.set(num_workers=2):
        yield


def correlated(n_rows=90, n_columns=60, gaps=0.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, 6)) @ rng.normal(size=(6, n_columns)) / 2
    x = (x + rng.normal(size=x.shape) + 5) * rng.uniform(0.5, 2, (n_rows, 1))
    x[::2][rng.random(x[::2].shape) < gaps] = np.nan
    return x


def oracle(x, threshold=0, top_k=None, correlation=False, soft=False, min_periods=10):
    frame = pd.DataFrame(np.asarray(x, np.float64).T)
    full = frame.corr(min_periods=min_periods) if correlation else frame.cov(min_periods)
    full = full.fillna(0).to_numpy()
    off = full - np.diag(np.diag(full))
    kept = np.abs(off) > threshold
    if top_k:
        order = np.argsort(-np.abs(off).round(11), axis=1, kind="stable")
        best = np.argsort(order, axis=1) < top_k
        kept &= best | best.T
    return kept * (off - soft * threshold * np.sign(off)) + np.diag(np.diag(full))


def assert_matches(result, expected):
    matrix = result.matrix
    assert matrix.format == "csr"
    assert matrix.has_canonical_format
    assert (matrix != matrix.T).nnz == 0
    assert matrix.nnz == np.count_nonzero(expected)
    np.testing.assert_allclose(matrix.toarray(), expected, rtol=1e-9)


def peak_bytes(function):
    function()  # Compiling allocates too.
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


RULES = [
    {"threshold": 0},
    {"threshold": 0.55},
    {"threshold": 0.4, "soft": True},
    {"top_k": 1},
    {"top_k": 4},
    {"top_k": 6, "threshold": 0.45},
]


@pytest.mark.parametrize("memory", [None, TIGHT])
@pytest.mark.parametrize("gaps", [0, 0.4])
@pytest.mark.parametrize("correlation", [False, True])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_equals_pandas(rule, correlation, gaps, memory):
    x = correlated(gaps=gaps)
    for axis, lines in enumerate([x, x.T]):
        result = sparse_covariance(x, axis=axis, correlation=correlation, memory=memory, **rule)
        assert_matches(result, oracle(lines, correlation=correlation, **rule))


def test_equals_numpy_when_nothing_is_dropped():
    x = correlated()
    assert_matches(sparse_covariance(x, top_k=1000), np.cov(x))
    assert_matches(sparse_covariance(x, 0, axis=1, correlation=True), np.corrcoef(x.T))
    assert_matches(sparse_covariance(x[:1], top_k=1), np.cov(x[:1]).reshape(1, 1))
    assert_matches(sparse_covariance(x[:, :2], 0), np.cov(x[:, :2]))


@pytest.mark.parametrize("chunks", [(1, -1), (-1, 1), (17, 23)])
@pytest.mark.parametrize("axis", [0, 1])
def test_any_chunks_on_any_scheduler(scheduler, chunks, axis):
    x = correlated()
    x[3, 5:9] = np.nan
    for rule in {"threshold": 0.5}, {"top_k": 3}:
        lazy = da.from_array(x, chunks)
        result = sparse_covariance(lazy, axis=axis, correlation=True, memory=TIGHT, **rule)
        assert_matches(result, oracle(x.T if axis else x, correlation=True, **rule))


@pytest.mark.parametrize("gaps", [0, 0.2])
def test_few_long_lines(scheduler, gaps):
    x = correlated(7, 3000, gaps)
    result = sparse_covariance(da.from_array(x.T, (700, 3)), 0.1, axis=1, memory=TIGHT)
    assert_matches(result, oracle(x, 0.1))


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_ties_go_to_the_earlier_line(memory):
    rng = np.random.default_rng(0)
    genotypes = rng.integers(3, size=(12, 31))[rng.integers(12, size=100)]
    for units in 1, 0.37:
        result = sparse_covariance(genotypes * units, top_k=3, correlation=True, memory=memory)
        assert_matches(result, oracle(genotypes, top_k=3, correlation=True))


def test_edges_that_float32_cannot_tell_from_the_threshold():
    x = correlated(200, 300).astype(np.float32)
    full = np.corrcoef(x.astype(np.float64))
    for j in np.argsort(-np.abs(full[0]))[1:6]:
        for factor, kept in (1 - 1e-8, True), (1, False), (1 + 1e-8, False):
            result = sparse_covariance(x, abs(full[0, j]) * factor, correlation=True)
            assert bool(result.matrix[0, j]) == kept


def test_uncorrelated_lines_have_no_edge():
    x = 0.1 * np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]) + 0.7
    assert sparse_covariance(x, 0).n_edges == sparse_covariance(x, top_k=1).n_edges == 0


@pytest.mark.parametrize("dtype", ["i1", "u2", ">i8", "f2", ">f4", "bool"])
def test_any_real_type(dtype):
    x = (8 * correlated()).clip(0, 127).astype(int)
    x = (x > 45 if dtype == "bool" else x).astype(dtype)
    x.flags.writeable = False
    assert_matches(sparse_covariance(x, 0.1234), oracle(x, 0.1234))


@pytest.mark.parametrize("memory", [None, TIGHT])
@pytest.mark.parametrize("gaps", [0, 0.3])
@pytest.mark.parametrize(
    ("offset", "units"), [(2.0**50, 1), (0, 1e-200), (0, 1e200), (1e9, 2**-20)]
)
def test_offsets_and_units_change_nothing(offset, units, gaps, memory):
    x = (10 * correlated(gaps=gaps)).round()
    result = sparse_covariance(x * units + offset, 0.6, correlation=True, memory=memory)
    assert_matches(result, oracle(x, 0.6, correlation=True))


def test_covariances_too_small_for_float32():
    x = (correlated() * 1e-30).astype(np.float32)
    assert_matches(sparse_covariance(x, 3e-60), oracle(x, 3e-60))


@pytest.mark.parametrize("rule", [{"threshold": 1e-50}, {"threshold": 1e300}, {"top_k": 2}])
def test_lines_in_wildly_different_units(rule):
    x = correlated() * np.logspace(-60, 60, 90)[np.random.default_rng(0).permutation(90), None]
    full = np.cov(x)
    sizes = np.abs(full - np.diag(np.diag(full)))
    kept = sizes > rule.get("threshold", np.sort(sizes)[:, [-3]])
    assert_matches(sparse_covariance(x, **rule), full * (kept | kept.T | np.eye(90, dtype=bool)))


def test_signalling_nan_and_masks_are_gaps():
    x = correlated(gaps=0.2)
    masked = np.ma.array(np.nan_to_num(x, nan=-999), mask=np.isnan(x))
    signalling = x.copy()
    signalling.view("u8")[np.isnan(x)] = 0x7FF00000000007A2
    for each in masked, signalling:
        assert_matches(sparse_covariance(each, 1), oracle(x, 1))


@pytest.mark.parametrize("memory", [None, TIGHT])
@pytest.mark.parametrize("correlation", [False, True])
def test_empty_and_constant_lines_are_reported_and_harm_no_others(correlation, memory):
    x = correlated()
    x[2], x[40, 5:], x[7] = np.nan, np.nan, 0.1
    x[80] = np.where(np.arange(60) % 3, 1e9 / 7, np.nan)
    result = sparse_covariance(x, top_k=3, correlation=correlation, memory=memory)
    assert (list(result.empty_lines), list(result.constant_lines)) == ([2, 40], [7, 80])
    x[[7, 80]] = np.nan
    assert_matches(result, oracle(x, top_k=3, correlation=correlation))
    assert sparse_covariance(np.ones((4, 5)), 0, correlation=correlation).matrix.nnz == 0


def test_a_line_that_is_constant_where_it_meets_another():
    x = correlated(3)
    x[0, :30], x[1, 30:] = 0.1, np.nan
    matrix = sparse_covariance(x, 0, correlation=True).matrix
    assert matrix[0, 1] == 0
    assert matrix.nnz == 7


def test_pairs_that_share_few_observations_have_no_edge():
    x = correlated(2)
    x[0, 33:], x[1, :30] = np.nan, np.nan
    result = sparse_covariance(x, 0, correlation=True)
    assert (result.n_edges, result.min_periods) == (0, 10)
    assert_matches(sparse_covariance(x, 0, min_periods=3), oracle(x, min_periods=3))


def test_labels_and_stacked_axes(tmp_path):
    x = correlated(42, 30)
    coords = {"time": pd.date_range("2000", periods=30), "y": np.arange(6.0), "x": range(7)}
    field = xr.DataArray(x.T.reshape(30, 6, 7), coords, name="t")
    field.chunk(time=11, y=4, x=3).to_zarr(tmp_path / "in.zarr", consolidated=False)
    result = sparse_covariance(tmp_path / "in.zarr", top_k=2, variable="t", memory="60kB")
    assert result.labels.equals(field.stack(place=("y", "x")).indexes["place"])
    assert_matches(result, oracle(x, top_k=2))
    assert sparse_covariance(field, 1, axis=1).labels.equals(field.indexes["time"])
    assert list(sparse_covariance(field, 1, dim=("time", "x")).labels) == list(range(6))


def test_the_input_is_read_once():
    x, reads = correlated(), []

    def counted(block):
        reads.append(block.shape)
        return block

    lazy = da.from_array(x, (30, 20)).map_blocks(counted, meta=x[:0, :0])
    sparse_covariance(lazy, top_k=2, memory=TIGHT)
    assert len(reads) == 9
    assert sparse_covariance(x, 1).n_passes == 3


def test_saves_and_loads(tmp_path):
    frame = pd.DataFrame(correlated(), index=[f"gene {i}" for i in range(90)])
    result = sparse_covariance(frame, np.float32(0.5), correlation=True, soft=True)
    result.save(tmp_path / "r.zarr")
    loaded = load_result(tmp_path / "r.zarr", [SparseCovariance])
    assert_matches(loaded, result.matrix.toarray())
    assert loaded.labels.equals(frame.index)
    assert repr(loaded) == repr(result)


def test_refuses_with_an_estimate_that_ignores_chunks(tmp_path):
    x = correlated(600)
    estimates = set()
    for each in x, da.from_array(x, (77, 13)):
        with pytest.raises(MemoryBudgetError, match="out=") as caught:
            sparse_covariance(each, 0.3, correlation=True, memory=TIGHT, scratch=tmp_path)
        estimates.add(re.search(r"about ([\d,]+) edges", str(caught.value))[1])
    (estimate,) = estimates
    n_edges = np.count_nonzero(np.triu(np.abs(np.corrcoef(x)) > 0.3, 1))
    assert int(estimate.replace(",", "")) == pytest.approx(n_edges, rel=0.2)
    assert not list(tmp_path.iterdir())


def test_a_wrong_estimate_ends_in_a_refusal_within_the_budget(monkeypatch):
    monkeypatch.setattr(EdgeSearch, "estimate", lambda *_: (0, 0))
    x = correlated(2000)

    def refused():
        with pytest.raises(MemoryBudgetError, match="at least"):
            sparse_covariance(x, 0, memory=8_000_000)

    assert peak_bytes(refused) < 8_000_000


@pytest.mark.parametrize(
    "rule", [{"threshold": 0.1, "soft": True}, {"threshold": 99}, {"top_k": 2}]
)
def test_streams_what_does_not_fit(scheduler, tmp_path, rule):
    x, out = correlated(250), tmp_path / "edges.zarr"
    result = sparse_covariance(x, out=out, memory="1MB", **rule)
    assert isinstance(result.value, da.Array)
    assert "matrix" not in vars(result)
    assert_matches(result, oracle(x, **rule))
    assert_matches(load_result(out, [SparseCovariance]), oracle(x, **rule))
    assert xr.open_zarr(out, consolidated=False).sizes["edge"] == result.n_edges


def test_outputs_are_checked_first(tmp_path):
    source, out = tmp_path / "in.zarr", tmp_path / "out.zarr"
    da.from_array(correlated()).to_zarr(source)
    with pytest.raises(ValueError, match="overlaps"):
        sparse_covariance(source, 1, out=source, overwrite=True)
    sparse_covariance(source, 1, out=out)
    with pytest.raises(FileExistsError):
        sparse_covariance(source, 2, out=out)
    assert sparse_covariance(source, 2, out=out, overwrite=True).threshold == 2


@pytest.mark.parametrize(
    ("shape", "gaps", "rule"),
    [
        ((3000, 20), 0, {"top_k": 5}),
        ((1200, 40), 0.2, {"threshold": 0, "out": "edges.zarr", "overwrite": True}),
        ((50, 60_000), 0.1, {"threshold": 0.1}),
        ((60_000, 50), 0, {"threshold": 0.1, "axis": 1}),
    ],
)
def test_memory_stays_within_the_budget(monkeypatch, tmp_path, shape, gaps, rule):
    monkeypatch.chdir(tmp_path)
    x = correlated(*shape, gaps)
    peak = peak_bytes(lambda: sparse_covariance(x, correlation=True, memory=8_000_000, **rule))
    assert peak < 8_000_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "threshold=, top_k="),
        ({"threshold": -1}, "zero or more"),
        ({"threshold": np.nan}, "finite"),
        ({"threshold": "0.3"}, "number"),
        ({"top_k": 0}, "top_k=0"),
        ({"top_k": 2.5}, "whole number"),
        ({"top_k": 2, "soft": True}, "pass threshold="),
        ({"top_k": 2, "axis": "time"}, "dim="),
        ({"top_k": 2, "min_periods": 1}, "2 or more"),
        ({"top_k": 2, "min_periods": 61}, "more than 60 observed"),
        ({"top_k": 2, "memory": "10kB"}, "Raise memory="),
        ({"top_k": 80, "memory": TIGHT}, "Lower top_k"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        sparse_covariance(correlated(), **settings)


@pytest.mark.parametrize("position", [(4, 0), (4, 7), (4, slice(None))])
@pytest.mark.parametrize("value", [np.inf, -np.inf])
def test_infinities_are_refused(position, value):
    x = correlated(gaps=0.1)
    x[position] = value
    with pytest.raises(ValueError, match=r"infinite.*position 4"):
        sparse_covariance(x, 1)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.full((3, 4), np.nan), "more than 0 observed"),
        (np.ones((3, 1)), "more than 1 observed"),
        (correlated() * 1e-200, "Rescale"),
    ],
)
def test_bad_data(x, message):
    with pytest.raises(ValueError, match=message):
        sparse_covariance(x, 1)
