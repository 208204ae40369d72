import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.signal
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.inference.design import Design
from big_trcm.inference.spectrum import Spectrum
from big_trcm.inference.timing import Timing, learn_whitening
from tests.samples import hide

RUNS = np.repeat([0, 1], 100)
BLOCKS = np.convolve(np.arange(200) // 8 % 2, [0.2, 0.5, 0.3])[:200]
EVENTS = np.convolve(np.random.default_rng(0).random(200) < 0.2, [0.3, 1, 0.6])[:200]


def noise(n_rows=1000, length=200, poles=(0.5,), zero=0.0, seed=0):
    shocks = np.random.default_rng(seed).normal(
        size=(len(poles), n_rows // len(poles), length + 30)
    )
    pairs = zip(poles, shocks, strict=True)
    return np.vstack([scipy.signal.lfilter([1, zero], [1, -a], e)[:, 30:] for a, e in pairs])


def series_tests(x, regressor, runs=RUNS, **options):
    design = pd.DataFrame({"task": regressor, "constant": 1})
    return bt.row_tests(x, design=design, runs=runs, **options)


def image(path, values):
    nibabel = pytest.importorskip("nibabel")
    nibabel.Nifti1Image(values[:, None, None], np.eye(4)).to_filename(path)
    return path


@pytest.mark.parametrize("regressor", [BLOCKS, EVENTS], ids=["blocks", "events"])
@pytest.mark.parametrize("zero", [0, -0.4])
def test_the_level_holds_for_every_kind_of_spectrum_at_once(regressor, zero):
    p = series_tests(noise(4500, poles=(0, 0.5, 0.85), zero=zero), regressor).p_value.to_numpy()
    assert_allclose((p < 0.05).reshape(3, -1).mean(axis=1), 0.05, atol=0.02)


def test_it_is_nearly_gls_with_the_true_covariance():
    x, design = noise(), np.column_stack([BLOCKS, np.eye(2)[RUNS]])
    covariance = np.kron(np.eye(2), scipy.linalg.toeplitz(0.5 ** np.arange(100))) / 0.75
    pull = np.linalg.solve(covariance, design)
    variances = np.linalg.inv(design.T @ pull)
    table, error = series_tests(x, BLOCKS), np.sqrt(variances[0, 0])
    assert_allclose(table.effect, x @ pull @ variances[0], atol=0.2 * error)
    assert table.std_error.mean() == pytest.approx(error, rel=0.04)
    assert table.df.min() > 60


def test_what_recurs_in_every_run_is_noise_to_a_design_that_recurs_too():
    x = noise(1000, 600) + np.tile(0.5 * noise(1000, 100, seed=1), 6)
    table = series_tests(x, np.tile(BLOCKS[:100], 6), np.arange(600) // 100)
    assert 0.03 < (table.p_value < 0.05).mean() < 0.075


def test_a_response_in_most_rows_is_not_taken_for_the_null():
    sizes = np.random.default_rng(1).normal(size=1000) * (np.arange(1000) < 800)
    found = series_tests(noise() + np.outer(sizes, BLOCKS), BLOCKS).q_value <= 0.05
    assert found[np.abs(sizes) > 1].mean() > 0.95
    assert found[800:].sum() < 0.05 * found.sum()


@pytest.mark.parametrize("groups", [None, np.arange(200) // 20 % 2])
def test_a_contrast_of_the_runs_levels_is_judged_by_their_scatter(groups):
    runs = np.arange(200) // 20
    x = noise(2000) + np.random.default_rng(1).normal(size=(2000, 10))[:, runs]
    assert 0.035 < (bt.row_tests(x, groups, runs=runs).p_value < 0.05).mean() < 0.065


def test_data_that_was_filtered_elsewhere_keeps_its_signal():
    sections = scipy.signal.butter(5, [0.04, 0.4], "band", output="sos")
    x = noise(poles=(0.3,)) + np.outer(np.arange(1000) < 200, BLOCKS)
    low = series_tests(scipy.signal.sosfiltfilt(sections, x), BLOCKS).p_value < 0.05
    assert low[:200].mean() > 0.9
    assert low[200:].mean() < 0.08


def test_baselines_and_units_of_rows_change_nothing():
    x, rng = noise(200), np.random.default_rng(1)
    changed = (x + rng.normal(1000, 100, (200, 2))[:, RUNS]) * rng.lognormal(0, 2, (200, 1))
    expected = series_tests(x, BLOCKS).statistic
    assert_allclose(series_tests(changed, BLOCKS).statistic, expected, atol=1e-5)


def test_chunks_and_scheduler_change_nothing(scheduler):
    x = hide(noise(200), 0.01)
    table = series_tests(xr.DataArray(x).chunk(70), BLOCKS, memory="4MB")
    assert_allclose(table.statistic, series_tests(x, BLOCKS).statistic, atol=1e-8)


@pytest.mark.parametrize(("n_rows", "length"), [(1, 200), (20, 200), (300, 30), (300, 8)])
def test_few_rows_or_volumes_keep_the_level(n_rows, length):
    regressor, count = np.arange(length) // 4 % 2, min(600 // n_rows, 40)
    studies = (noise(n_rows, length, (0.3,), seed=seed) for seed in range(count))
    p = np.concatenate([series_tests(x, regressor, True).p_value for x in studies])
    assert scipy.stats.binomtest(int((p < 0.05).sum()), len(p), 0.06, "greater").pvalue > 0.01
    assert 0.4 < p.mean() < 0.6


def test_rows_with_nothing_but_baselines_are_flagged():
    x = noise(100)
    x[0], x[1] = RUNS, np.nan
    assert series_tests(x, BLOCKS).flag[:3].tolist() == [
        "no residual variance",
        "too few observations",
        "",
    ]
    assert series_tests(x[:2], BLOCKS).p_value.isna().all()


@pytest.mark.parametrize("method", ["t", "gls"])
def test_what_read_nifti_removed_is_charged_as_if_it_were_in_the_design(tmp_path, method):
    path, censored = image(tmp_path / "bold.nii", noise(100) + 500), [3, 50, 51, 120]
    motion = np.random.default_rng(1).normal(size=(200, 2)) + BLOCKS[:, None]
    cleaned = bt.read_nifti(path, runs=RUNS, censor=censored, drift=2, confounds=motion)
    raw = bt.read_nifti(path, runs=RUNS, censor=censored)
    terms = np.column_stack([np.vander(np.arange(200), 3), motion])
    full = np.column_stack([BLOCKS, scipy.linalg.block_diag(terms[:100], terms[100:])])[raw.time]
    table = bt.row_tests(cleaned, design=full[:, 0], method=method)
    expected = bt.row_tests(raw, design=full, contrast=np.eye(11)[0], method=method)
    pd.testing.assert_frame_equal(table, expected, rtol=1e-5)
    if method == "t":
        assert (table.df == 196 - 11).all()
        assert_allclose(table.effect, np.linalg.lstsq(full, raw.values.T)[0][0], atol=1e-8)


def test_the_noise_model_is_unbiased_bridges_censored_volumes_and_ends_with_the_run():
    kept = np.flatnonzero(np.random.default_rng(1).random(200) > 0.25)
    runs, design = RUNS[kept], Design.of(np.vander(kept / 200, 6), BLOCKS[kept], "blocks")
    x = np.hstack([noise(2000, 100, (0.7,), seed=run) for run in (0, 1)])[:, kept]
    factor = learn_whitening(design.residuals(x), design, Timing(runs, kept % 100)).toarray()
    expected = 0.7 ** np.abs(kept - kept[:, None]) * (runs == runs[:, None])
    assert_allclose(np.linalg.inv(factor.T @ factor), expected, atol=0.04)


def test_the_level_holds_with_a_quarter_of_the_volumes_censored(tmp_path):
    censored = np.random.default_rng(1).random(200) < 0.25
    path = image(tmp_path / "bold.nii", noise(2000, poles=(0.7,)))
    x = bt.read_nifti(path, runs=RUNS, censor=censored, drift=1)
    assert 0.035 < (bt.row_tests(x, design=BLOCKS[x.time]).p_value < 0.05).mean() < 0.065
    with pytest.raises(ValueError, match="censored"):
        bt.row_tests(x, design=BLOCKS)
    with pytest.raises(ValueError, match="cannot be permuted"):
        bt.row_tests(x, design=BLOCKS[x.time], fdr="permutation")


def test_the_bands_degrees_of_freedom_match_a_simulation():
    assert Spectrum.of(np.zeros(0), np.ones(12)).df == pytest.approx(12, rel=1e-3)
    weights = 0.7 ** np.arange(12)
    logs = np.log(np.random.default_rng(0).chisquare(1, (100_000, 12)) @ weights)
    half = Spectrum.of(np.zeros(0), weights).df / 2
    assert scipy.special.polygamma(1, half) == pytest.approx(logs.var(), rel=0.02)


def test_the_example_maps_both_patches(tmp_path, monkeypatch):
    nibabel = pytest.importorskip("nibabel")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["fmri.py"])
    runpy.run_path(Path(__file__).parents[2] / "examples/fmri.py", run_name="__main__")
    q, effect = (
        nibabel.load(f"fmri-output/{name}.nii.gz").get_fdata() for name in ("q_value", "effect")
    )
    signs = np.sign(effect) * (q <= 0.05)
    assert (signs[2:5, 2:5] == 1).all()
    assert (signs[10:13, 10:13] == -1).all()
    assert np.count_nonzero(signs) <= 18 + 3
    assert Path("fmri-output/map.png").read_bytes().startswith(b"\x89PNG")
