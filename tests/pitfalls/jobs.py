"""Every public function that takes an array, as a call on a matrix that returns numbers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import big_trcm as bt
from tests.samples import hide, low_rank


@dataclass(frozen=True)
class Job:
    #: That of the public function, and after a hyphen that of a variant.
    name: str
    #: Takes the matrix and the usual keywords.
    call: Callable
    #: The answer is multiplied by this power of a factor on the data.
    power: int
    #: "filled" if the answer is the completed matrix, "allowed", or "refused".
    gaps: str = "allowed"

    def __call__(self, x, **options):
        return np.asarray(self.call(x, **options), float)

    @property
    def function(self):
        return self.name.split("-")[0]

    def sample(self, shape=(60, 12)):
        """Data that it accepts, with a few gaps if it takes them."""
        x = low_rank(*shape)
        return x if self.gaps == "refused" else hide(x, 0.02)


def assert_same(answer, expected, tolerance=1e-5):
    """The tolerance is a share of the largest entry."""
    largest = np.nanmax(np.abs(expected))
    assert 0 < largest < np.inf
    np.testing.assert_allclose(answer, expected, rtol=0, atol=tolerance * largest)


def groups(x):
    return np.arange(x.shape[1]) % 2


def response(x):
    return np.sin(np.arange(x.shape[0]))


def _conditional_mean(x, **options):
    rows, columns = (bt.LowRankPlusDiagonal(np.ones((n, 1)), np.ones(n)) for n in x.shape)
    return bt.conditional_mean(x, rows, columns, **options).filled


def _array_normal(x, **options):
    model = bt.fit_array_normal(x, ("identity", "l2"), mean="constant", **options)
    return model.variance * model.covariances[1].precision_diagonal()


def _closed_form(x, **options):
    model = bt.fit_trcm(x, rows="l2", columns="l2", penalty=1, **options)
    return model.column_mean - model.column_mean[0]


def _glasso(x, **options):
    fit = bt.graphical_lasso(data=x, axis=1, alpha=0.7, correlation=True, max_exact=100, **options)
    return fit.precision.diagonal()


def _covariance(x, **options):
    return np.sort(bt.sparse_covariance(x, top_k=3, **options).value)


def _identity(x, **options):
    return [*bt.identity_test(x, "columns", n_simulations=99, **options).p_values.values()]


def _null_check(x, **options):
    return bt.null_check(x, groups(x), n_relabellings=3, **options).rejection_rate


def _filled(function, **settings):
    return lambda x, **options: function(x, **settings, **options).filled


def _path(function, **settings):
    return lambda x, **options: function(x, response(x), **settings, **options).deviance


JOBS = [
    Job("conditional_mean", _conditional_mean, 1, gaps="filled"),
    Job("cur", lambda x, **o: bt.cur(x, 4, 4, n_trials=5, **o).relative_error, 0, gaps="refused"),
    Job("decorrelate", lambda x, **o: bt.decorrelate(x, groups(x), **o), 1),
    Job("dglars_path", _path(bt.dglars_path, center=True, max_variables=3), 0, gaps="refused"),
    Job("fit_array_normal", _array_normal, 2),
    Job("fit_trcm", _closed_form, 1),
    Job("fraa", _filled(bt.fraa, rank=3), 1, gaps="filled"),
    Job("graphical_lasso", _glasso, 0),
    Job("identity_test", _identity, 0),
    Job("ifraa", _filled(bt.ifraa, rank=3, n_clusters=2), 1, gaps="filled"),
    Job("impute", _filled(bt.impute), 1, gaps="filled"),
    Job(
        "impute-one_step",
        _filled(bt.impute, method="one_step", penalty=1),
        1,
        gaps="filled",
    ),
    Job("lars_path", _path(bt.lars_path, max_variables=3), 0, gaps="refused"),
    Job("null_check", _null_check, 0),
    Job("ridge_path", _path(bt.ridge_path, gamma=[1.0, 0.1]), 0, gaps="refused"),
    Job("row_tests", lambda x, **o: bt.row_tests(x, groups(x), **o).statistic, 0),
    Job("sparse_covariance", _covariance, 2),
    Job("svd", lambda x, **o: bt.svd(x, 3, center="columns", **o).s, 1),
    Job("tucker", lambda x, **o: bt.tucker(x, (3, 3), **o).core, 1),
]


def for_each(condition=lambda job: True):
    return pytest.mark.parametrize("job", list(filter(condition, JOBS)), ids=lambda job: job.name)
