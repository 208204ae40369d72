"""The estimators keep scikit-learn's contract, and agree with its own and with dense formulas."""

import importlib
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn import covariance, decomposition, impute
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from big_trcm.sklearn import GraphicalLasso, TRCMImputer, TruncatedSVD
from tests.samples import hide, low_rank, rmse

TRUTH = low_rank(260, 8, rank=2) + np.arange(8)
GAPPY = hide(TRUTH)


@estimator_checks.parametrize_with_checks([TRCMImputer(), TruncatedSVD(), GraphicalLasso()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("estimator", [TRCMImputer(rows="identity"), TruncatedSVD()], ids=str)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
    ],
)
def test_its_checks_of_feature_names(estimator, check):
    check(type(estimator).__name__, estimator)


def test_the_graphical_lasso_checks_feature_names():
    estimator_checks.check_dataframe_column_names_consistency("GraphicalLasso", GraphicalLasso())


def test_the_imputer_fills_each_new_row_alone_and_well():
    imputer, new = TRCMImputer().fit(GAPPY[:200]), GAPPY[200:]
    filled = imputer.transform(new)
    alone = np.vstack([imputer.transform(row[None]) for row in new[:10]])
    assert_allclose(alone, filled[:10], atol=1e-8)
    assert_array_equal(filled[~np.isnan(new)], new[~np.isnan(new)])
    peer = impute.KNNImputer().fit(GAPPY[:200]).transform(new)
    assert rmse(filled, TRUTH[200:], new) < rmse(peer, TRUTH[200:], new)


def test_rows_of_the_fitted_shape_are_still_new():
    imputer, other = TRCMImputer().fit(GAPPY[:30]), GAPPY[30:60]
    assert_allclose(imputer.transform(other)[::-1], imputer.transform(other[::-1]), atol=1e-8)


def test_the_imputer_leaves_no_gap_and_keeps_every_feature():
    train, new = GAPPY[:60].copy(), GAPPY[60:63].copy()
    train[:, 3] = new[0] = new[1, 3] = np.nan
    new[2, 3] = 7
    with pytest.warns(UserWarning, match="x3"):
        filled = TRCMImputer().fit(train).transform(new)
    assert_array_equal(filled[:, 3], [0, 0, 7])
    assert_allclose(filled[0, :3], np.nanmean(train[:, :3], axis=0))
    assert np.isfinite(filled).all()


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_the_centered_svd_is_pca(kind):
    ours, theirs = TruncatedSVD(center=True).fit(kind(TRUTH)), decomposition.PCA(2).fit(TRUTH)
    assert_allclose(ours.explained_variance_, theirs.explained_variance_)
    assert_allclose(ours.components_, theirs.components_, atol=1e-6)
    assert_allclose(ours.transform(kind(TRUTH[:5])), theirs.transform(TRUTH[:5]), atol=1e-6)


def test_all_components_give_the_data_back():
    svd = TruncatedSVD(8, center=True, scale=True)
    assert_allclose(svd.inverse_transform(svd.fit_transform(TRUTH)), TRUTH, atol=1e-8)


def test_the_graphical_lasso_agrees_with_scikit_learns_and_scores_a_density():
    fitted = GraphicalLasso(0.2).fit(TRUTH)
    shifted = np.cov(TRUTH.T) + 0.2 * np.eye(8)
    theirs = covariance.graphical_lasso(shifted, 0.2, tol=1e-8, enet_tol=1e-10)[1]
    assert_allclose(fitted.precision_.toarray(), theirs, atol=1e-4)
    density = multivariate_normal(fitted.location_, fitted.covariance_).logpdf(TRUTH[:9])
    assert_allclose(fitted.score(TRUTH[:9]), density.mean())


def test_a_pipeline_is_tuned_and_keeps_names():
    frame = pd.DataFrame(GAPPY[:, 1:], np.arange(260) + 100, list("abcdefg"))
    steps = TRCMImputer(rows="identity"), TruncatedSVD(center=True), Ridge()
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"truncatedsvd__n_components": [1, 2]}, cv=2)
    best = search.fit(frame, TRUTH[:, 0]).best_estimator_
    assert list(best[0].transform(frame)) == list(frame)
    scores = best[:2].transform(frame)
    assert list(scores) == ["truncatedsvd0", "truncatedsvd1"]
    assert scores.index.equals(frame.index)


def test_a_grid_search_finds_a_penalty_between_the_extremes():
    search = GridSearchCV(GraphicalLasso(), {"alpha": [1e-4, 0.05, 5]}, cv=2)
    assert search.fit(low_rank(24, 10)).best_params_ == {"alpha": 0.05}


def test_without_scikit_learn_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "big_trcm.sklearn")
    with pytest.raises(ImportError, match=r"big_trcm\[sklearn\]"):
        importlib.import_module("big_trcm.sklearn")
