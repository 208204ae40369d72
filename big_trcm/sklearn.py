"""scikit-learn estimators for the imputer, the SVD and the graphical lasso.

Samples are rows, and are held in memory. The functions that these wrap take data of any size.
"""

import warnings
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd

import big_trcm as bt

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        OneToOneFeatureMixin,
        TransformerMixin,
    )
    from sklearn.utils import Tags, check_array, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "The estimators need scikit-learn 1.6 or later. Run `pip install 'big_trcm[sklearn]'`."
    ) from error

__all__ = ["GraphicalLasso", "TRCMImputer", "TruncatedSVD"]

_WITH_GAPS: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
# Rows share a solver. At this tolerance a fill owes nothing to the rows that came with it.
_FILL_RTOL = 1e-10


class TRCMImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each sample's gaps with their conditional mean, under a model that `fit_trcm` fits.

    Every row is filled from its own observed cells alone, in `fit_transform` too, so a later step
    sees training and test samples treated alike.

    Parameters
    ----------
    rows, columns, penalty, rank, rtol, max_iter, memory
        As in `impute`.
    random_state : int, RandomState or None
        Picks the held-out cells.

    Attributes
    ----------
    model_ : TRCM
    mean_ : numpy.ndarray of shape (n_features,)
        What a sample with no data is filled with. It is 0 for a feature that had no data in `fit`,
        and fills all the gaps of such a feature.
    n_iter_ : int

    Examples
    --------
    >>> train = np.outer(np.arange(1.0, 41), [1, 2, 3])
    >>> TRCMImputer().fit(train).transform([[10, np.nan, 30]]).round()
    array([[10., 20., 30.]])
    """

    def __init__(
        self,
        *,
        rows: str = "auto",
        columns: str = "auto",
        penalty: float | str = "auto",
        rank: int | str = "auto",
        rtol: float = 1e-2,
        max_iter: int = 200,
        memory: int | str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.rows = rows
        self.columns = columns
        self.penalty = penalty
        self.rank = rank
        self.rtol = rtol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the means and the covariances."""
        X = validate_data(self, X, ensure_min_samples=2, **_WITH_GAPS)
        self.model_ = bt.fit_trcm(X, **_options(self))
        self.n_iter_ = max(self.model_.n_iter, 1)
        counts = np.count_nonzero(~np.isnan(X), axis=0)
        self.mean_ = np.nansum(X, axis=0, dtype=float) / np.maximum(counts, 1)
        if empty := self.get_feature_names_out()[self.model_.empty_columns].tolist():
            warnings.warn(f"The features {empty} have no data, so their gaps get 0.", stacklevel=2)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return a copy with no gaps."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, copy=True, force_writeable=True, **_WITH_GAPS)
        gaps = np.isnan(X)
        if (partial := gaps.any(axis=1) & ~gaps.all(axis=1)).any():
            done = self.model_.impute(X[partial], new="rows", rtol=_FILL_RTOL, memory=self.memory)
            X[partial] = done.filled
        np.copyto(X, self.mean_, where=np.isnan(X))
        return X

    def __sklearn_tags__(self) -> Tags:
        return _with_gaps(super().__sklearn_tags__())


class TruncatedSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Reduce dense, sparse or gappy samples to their scores on the components that `svd` finds.

    Parameters
    ----------
    n_components : int or float
        Their number; or, between 0 and 1, the share of the sum of squares to explain.
    center, scale : bool
        Whether to remove each feature's mean, which gives PCA, and to divide it by its root mean
        square. Sparse data stays sparse.
    rtol, max_iter, memory
        As in `svd`.
    random_state : int, RandomState or None
        Draws the starting vectors.

    Attributes
    ----------
    result_ : SVD
    components_ : numpy.ndarray of shape (n_components, n_features)
    singular_values_, explained_variance_, explained_variance_ratio_ : numpy.ndarray
        As in `SVD`: without ``center`` they measure squares about zero.
    n_iter_ : int

    Examples
    --------
    >>> TruncatedSVD(1).fit([[3, 4], [-3, -4]]).transform([[6, 8], [3, np.nan]]).round(6)
    array([[10.],
           [ 5.]])
    """

    def __init__(
        self,
        n_components: int | float = 2,
        *,
        center: bool = False,
        scale: bool = False,
        rtol: float = 1e-4,
        max_iter: int = 300,
        memory: int | str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.center = center
        self.scale = scale
        self.rtol = rtol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components."""
        X, options = validate_data(self, X, accept_sparse="csr", **_WITH_GAPS), _options(self)
        options |= {name: "columns" if options[name] else None for name in ("center", "scale")}
        self.result_ = result = bt.svd(X, options.pop("n_components"), **options)
        self.components_ = np.nan_to_num(result.vt)
        self.singular_values_ = result.s
        self.explained_variance_ = result.explained_variance
        self.explained_variance_ratio_ = result.explained_variance_ratio
        self.n_iter_ = max(result.n_iter, 1)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The scores: by regression for a sample with gaps, and 0 for one with no data."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", **_WITH_GAPS)
        return np.nan_to_num(np.asarray(self.result_.transform(X, memory=self.memory)))

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The samples that these scores stand for, in the data's units."""
        check_is_fitted(self)
        samples, features = check_array(X) @ self.components_, self.result_.columns
        if features.scale is not None:
            samples *= features.scale
        return samples if features.mean is None else samples + features.mean

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Tags:
        tags = _with_gaps(super().__sklearn_tags__())
        tags.input_tags.sparse = True
        return tags


class GraphicalLasso(BaseEstimator):
    """Estimate a sparse precision matrix between the features, by `graphical_lasso`.

    Unlike scikit-learn's, it penalizes the diagonal too, and forms no dense matrix unless asked.

    Parameters
    ----------
    alpha : float, "ebic" or "cv"
        The penalty, in the units of the covariance, or how to choose it.
    max_exact, rtol, max_iter, memory
        As in `graphical_lasso`.
    random_state : int, RandomState or None
        Chooses the folds of "cv".

    Attributes
    ----------
    result_ : big_trcm.GraphicalLasso
        Its labels are the features' names, if they had any.
    alpha_ : float
    location_ : numpy.ndarray of shape (n_features,)
    precision_ : scipy.sparse.csr_array of shape (n_features, n_features)
    n_iter_ : int

    Examples
    --------
    >>> frame = pd.DataFrame({"a": [1, 2, 3, 4], "b": [2, 4, 5, 9], "c": [1, -1, -1, 1]})
    >>> GraphicalLasso(alpha=1).fit(frame).result_.edges()[["source", "target"]]
      source target
    0      a      b
    """

    def __init__(
        self,
        alpha: float | str = 0.01,
        *,
        max_exact: int = 5000,
        rtol: float = 1e-6,
        max_iter: int = 1000,
        memory: int | str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.max_exact = max_exact
        self.rtol = rtol
        self.max_iter = max_iter
        self.memory = memory
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Estimate the mean and the precision."""
        if np.ndim(self.alpha):
            raise ValueError(
                f"alpha={self.alpha!r} must be one number, 'ebic' or 'cv'. To try several, use "
                "`GridSearchCV`."
            )
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        data = pd.DataFrame(X, columns=getattr(self, "feature_names_in_", None), copy=False)
        result = bt.graphical_lasso(data=data, axis=1, **_options(self))
        assert isinstance(result, bt.GraphicalLasso)
        self.result_, self.alpha_, self.precision_ = result, result.alpha, result.precision
        self.location_, self.n_iter_ = X.mean(axis=0), max(result.n_iter, 1)
        return self

    @property
    def covariance_(self) -> np.ndarray:
        """The inverse of ``precision_``. It is dense, and computed on each use."""
        check_is_fitted(self)
        return self.result_.covariance.to_dense()

    def mahalanobis(self, X: Any) -> np.ndarray:
        """Each sample's squared Mahalanobis distance from ``location_``."""
        check_is_fitted(self)
        centered = validate_data(self, X, reset=False, dtype=np.float64) - self.location_
        return np.vecdot(centered @ self.precision_, centered)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean Gaussian log density of the samples."""
        distance = self.mahalanobis(X).mean()
        log_determinant = self.result_.covariance.log_determinant()
        return float(-(distance + log_determinant + self.n_features_in_ * np.log(2 * np.pi)) / 2)


def _options(estimator: BaseEstimator) -> dict[str, Any]:
    """The parameters as the functions take them."""
    options = estimator.get_params()
    state = options.pop("random_state")
    seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31 - 1)
    return options | {"seed": seed}


def _with_gaps(tags: Tags) -> Tags:
    tags.input_tags.allow_nan = True
    tags.transformer_tags.preserves_dtype = ["float64", "float32"]
    return tags
