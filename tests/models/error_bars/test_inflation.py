import numpy as np
import pytest
from numpy.testing import assert_allclose

import big_trcm as bt
from big_trcm.covariance.autoregressive import Autoregression
from big_trcm.covariance.neighbors import neighbor_covariance
from big_trcm.models.error_bars.inflation import inflation
from tests.samples import KINDS, operator_and_matrix, smooth_field


def by_inversion(matrix, missing):
    precision, ratios = np.linalg.inv(matrix), np.ones(missing.shape)
    for line, gaps in zip(ratios, missing, strict=True):
        among = precision[np.ix_(gaps, gaps)]
        line[gaps] = np.diag(np.linalg.inv(among)) * np.diag(among)
    return ratios


def masks(size):
    """From no gaps to nothing else."""
    return np.random.default_rng(0).random((12, size)) < np.linspace(0, 1, 12)[:, None]


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_the_dense_inverse(kind):
    operator, matrix = operator_and_matrix(kind, 60)
    logs = np.log(inflation(operator, masks(60)) / by_inversion(matrix, masks(60)))
    drawn = kind in ("cholesky", "precision", "blocks")
    assert np.abs(logs).mean() < (0.05 if drawn else 1e-6)


@pytest.mark.parametrize("partial", [[0.9], [0.8, -0.5, 0.3, 0.4]])
def test_a_band_is_exact(partial):
    operator = Autoregression(3.0, np.array(partial)).operator(np.arange(50) % 30)
    expected = by_inversion(operator.to_dense(), masks(50))
    assert_allclose(inflation(operator, masks(50)), expected, rtol=1e-5)


def test_draws_reach_the_middle_of_a_cloud():
    field = smooth_field(16, 200).reshape(256, -1)
    operator = neighbor_covariance(field, np.ones(256), 8, ridge=0.2)
    cloud = np.zeros((4, 16, 16), bool)
    cloud[:, 4:12, 4:12] = True
    cloud = cloud.reshape(4, -1)
    expected = by_inversion(operator.to_dense(), cloud)
    deep = expected > expected.max() / 2
    assert expected.max() > 10
    assert inflation(operator, cloud)[deep].mean() == pytest.approx(expected[deep].mean(), rel=0.25)
    assert (inflation(bt.Identity(256), cloud) == 1).all()
