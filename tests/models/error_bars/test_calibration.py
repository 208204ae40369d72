import numpy as np
import pytest

import big_trcm as bt
from big_trcm.models.error_bars.calibration import calibrate, standard_errors
from big_trcm.models.error_bars.evidence import Filling
from tests.samples import autoregressive


def test_a_wrong_scale_and_a_missed_feature_are_corrected_despite_heavy_tails():
    rng = np.random.default_rng(0)
    raw, features = rng.normal(size=24_000), rng.normal(size=(24_000, 2))
    errors = 5 * np.exp(raw + 0.5 * features[:, 0]) * rng.standard_t(2, 24_000)
    calibration = calibrate(raw[:4000], features[:4000], errors[:4000], spread=1.0)
    covered = np.abs(errors) < 1.645 * np.exp(calibration.log_std(raw, features))
    for part in np.array_split(4000 + np.argsort(features[4000:, 0]), 5):
        assert covered[part].mean() == pytest.approx(0.9, abs=0.025)


def test_too_few_errors_give_at_least_the_spread_of_the_data():
    calibration = calibrate(np.zeros(3), np.zeros((3, 2)), np.full(3, 0.01), spread=2.0)
    assert np.exp(calibration.log_std(np.zeros(1), np.ones((1, 2)))) == pytest.approx(2)


def test_under_the_true_model_they_are_the_conditional_standard_deviations():
    rng, matrix = np.random.default_rng(0), 49 * autoregressive(30, 0.9)
    truth = rng.multivariate_normal(np.zeros(30), matrix, 1500)
    missing, held = rng.random(truth.shape) < 0.4, rng.random(truth.shape) < 0.2

    def filling(gaps):
        factors = bt.Identity(1500), bt.Dense(matrix)
        return Filling(
            bt.conditional_mean(np.where(gaps, np.nan, truth), *factors).filled, gaps, *factors
        )

    trial = filling(missing | held)
    errors = np.where(held & ~missing, trial.residuals - truth, np.nan)
    std = standard_errors(filling(missing), [(trial, errors)])
    precision = np.linalg.inv(matrix)
    exact = [np.diag(np.linalg.inv(precision[np.ix_(gaps, gaps)])) for gaps in missing]
    assert np.abs(np.log(std[missing] / np.sqrt(np.concatenate(exact)))).mean() < 0.06
    assert not std[~missing].any()
