"""Results that earlier releases saved still open, and still work."""

import shutil
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import big_trcm as bt


def test_an_imputation_from_the_first_release(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "saved/imputation-0.1.0.zip", tmp_path)
    done = bt.load(tmp_path)
    x = np.outer(np.arange(1.0, 7), np.arange(1.0, 5)) + np.sin(np.arange(24.0)).reshape(6, 4)
    x[1, 2] = x[4, 0] = np.nan
    assert list(done.filled.columns) == list("abcd")
    assert (done.std, done.model.rows) == (None, "neighbors")
    assert_allclose(done.model.impute(x).filled, done.filled, rtol=1e-2)
    assert done.model.sample().shape == (6, 4)
    assert np.isfinite(done.model.impute(x[:3]).filled).all()
