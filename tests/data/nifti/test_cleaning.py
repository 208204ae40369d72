import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.linalg

from big_trcm.data.nifti.cleaning import removed_bases
from big_trcm.data.nifti.reading import read_nifti
from tests.data.nifti.images import MASK, noise, save


def residuals(series, regressors):
    return series - (regressors @ np.linalg.lstsq(regressors, series.T)[0]).T


@pytest.mark.parametrize("seed", range(3))
def test_runs_are_cleaned_by_least_squares_on_the_kept_volumes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(30, 60, size=3)
    data, kept = noise(lengths.sum(), seed), rng.random(lengths.sum()) > 0.15
    data[..., ~kept] = 1e6
    confounds = [rng.normal(size=(n, k + 1)) for k, n in enumerate(lengths)]
    x = read_nifti(
        save(tmp_path / "a.nii", data),
        MASK,
        tmp_path / "x.zarr",
        runs=np.repeat(list("cab"), lengths),
        drift=2,
        high_pass=1 / 50,
        # Neither units, offsets nor repeated columns matter.
        confounds=[np.hstack([1e-12 * each, 1e3 + each]) for each in confounds],
        censor=~kept,
    )
    parts = []
    for n, table in zip(lengths, confounds, strict=True):
        cosines = scipy.fft.dct(np.eye(n))[:, np.arange(n) / (2 * n * 2.0) <= 1 / 50]
        parts.append(np.hstack([np.vander(np.arange(n) / n, 3), cosines[:, 1:], table]))
    regressors = scipy.linalg.block_diag(*parts)
    np.testing.assert_allclose(x, residuals(data[MASK][:, kept], regressors[kept]), atol=1e-7)
    assert [basis.shape[1] for _, basis in removed_bases(x.coords)] == [p.shape[1] for p in parts]

    chosen = x.isel(time=rng.permutation(x.sizes["time"])[:70])
    again = chosen.to_numpy().copy()
    for positions, basis in removed_bases(chosen.coords):
        again[:, positions] -= again[:, positions] @ basis @ basis.T
    expected = residuals(data[MASK][:, chosen.time], regressors[chosen.time])
    np.testing.assert_allclose(again, expected, atol=1e-6)


def test_nothing_is_removed_unless_asked(tmp_path):
    assert removed_bases(read_nifti(save(tmp_path / "a.nii", noise(5))).coords) == []


def test_gaps_stay_gaps_and_flat_voxels_become_exactly_zero(tmp_path):
    data = noise(12, grid=(4, 1, 1))
    data[0, ..., 3], data[1], data[2] = np.nan, np.nan, 123.456
    x = read_nifti(save(tmp_path / "a.nii", data), drift=1).to_numpy()
    seen = np.delete(np.arange(12), 3)
    np.testing.assert_allclose(x[0, seen], residuals(data[0, 0, 0, seen], np.vander(seen, 2)))
    np.testing.assert_array_equal(np.isnan(x), np.isnan(data[:, 0, 0]))
    assert not x[2].any()


def test_high_pass_uses_the_unit_of_time_and_does_not_guess_one(tmp_path):
    expected = read_nifti(save(tmp_path / "a.nii", noise(40)), high_pass=0.05)
    path = save(tmp_path / "b.nii", noise(40), tr=None)
    with pytest.raises(ValueError, match="Pass tr="):
        read_nifti(path, high_pass=0.05)
    np.testing.assert_allclose(read_nifti(path, high_pass=0.05, tr=2), expected)
    path = save(tmp_path / "c.nii", noise(40), tr=2000, unit="msec")
    np.testing.assert_allclose(read_nifti(path, high_pass=0.05), expected)


def test_confound_files_are_matched_to_runs_and_columns_are_chosen(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 15, 3))
    values[:, 0, 2] = values[:, 1:, 2].mean(axis=1)
    for run, number in enumerate((2, 10)):
        save(tmp_path / f"run-{number}.nii", noise(15, run))
        table = pd.DataFrame(values[run], columns=["rot_x", "rot_y", "DVARS"]).assign(note="text")
        table.loc[0, "DVARS"] = np.nan
        table.to_csv(tmp_path / f"run-{number}.tsv", sep="\t", na_rep="n/a", index=False)

    def read(**options):
        return read_nifti(tmp_path / "*.nii", **{"confounds": tmp_path / "*.tsv"} | options)

    expected = read(confounds=values.reshape(30, 3))
    np.testing.assert_allclose(read(confound_columns=["rot_?", "dvars"]), expected, atol=1e-10)
    with pytest.raises(ValueError, match="'text' in column 'note'"):
        read()
    with pytest.raises(ValueError, match=r"run-2\.tsv has no column 'csf'"):
        read(confound_columns="csf")
    with pytest.raises(ValueError, match="matches 'trans_"):
        read(confound_columns=["rot_?", "trans_?"])
    values[1, 4, 0] = np.nan
    with pytest.raises(ValueError, match="no value in column 0 for volume 4 of run 1"):
        read(confounds=list(values))
    assert read(confounds=list(values), censor=[[], [4]]).notnull().all()
