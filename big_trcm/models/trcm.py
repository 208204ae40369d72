"""The model of a matrix, and what can be done with it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.conditioning.ace import ConditionalMean, conditional_mean
from big_trcm.conditioning.drawing import sample
from big_trcm.conditioning.likelihood import LogLikelihood, log_likelihood
from big_trcm.conditioning.sphering import sphere
from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import matrix_layout
from big_trcm.data.results import Result
from big_trcm.decomposition.template import Template
from big_trcm.linalg.operators import Covariance
from big_trcm.models.marginals import Marginal
from big_trcm.models.new_lines import impute_new, is_turned, new_side
from big_trcm.models.ratings import serving
from big_trcm.models.ratings.predictor import Predictor


@dataclass(frozen=True, eq=False, repr=False)
class TRCM(Result):
    """A transposable regularized covariance model of a matrix.

    ``x.ravel() ~ N((row_mean[:, None] + column_mean).ravel(), kron(row_covariance,
    column_covariance))``. Only that sum and that product are identified, not their parts.

    Attributes
    ----------
    rows, columns : str
        The structure of each covariance.
    row_mean, column_mean : numpy.ndarray
        NaN for a line with no data.
    row_covariance, column_covariance : Covariance
        Operators. A line with no data is independent of the rest.
    row_labels, column_labels : pandas.Index
    shape, dims, column_axes : tuple
        The shape and the axes of the data, and which of its axes form the columns.
    penalty, ridge, n_neighbors, rank, order
        The settings of the last iteration; None where no structure uses one.
    validation_rmse : float
        The error on held-out cells shaped like the gaps; NaN if there was too little data.
    validation_curve : pandas.DataFrame or None
        That ``rmse`` on the way to this model: by iteration, by round, or by penalty.
    approximate : bool
        Whether a penalized factor was too large for its exact maximum: a truncated "l2" factor,
        or a thresholded "l1" one.
    converged : bool
    n_iter, n_passes : int
        Iterations on, and passes over, the whole data. The search on a sample is not counted.
    new_rows, new_columns : Marginal or None
        What the fit learned about lines it has not seen, beyond the parameters above.
    template
        The kind and the labels of the data, which `sample` gives to its draws.
    predictor : Predictor or None
        What `predict` and `recommend` use; None unless the data were ratings.

    Examples
    --------
    >>> from big_trcm import fit_trcm
    >>> x = np.random.default_rng(0).normal(size=(200, 4))
    >>> model = fit_trcm(x, rows="identity", columns="l2")
    >>> model.column_covariance, model.sample().shape
    (Dense(size=4), (200, 4))
    """

    rows: str
    columns: str
    row_mean: np.ndarray
    column_mean: np.ndarray
    row_covariance: Covariance
    column_covariance: Covariance
    row_labels: pd.Index
    column_labels: pd.Index
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    column_axes: tuple[int, ...]
    penalty: float | None
    ridge: float | None
    n_neighbors: int | None
    seed: int
    validation_rmse: float
    converged: bool
    n_iter: int
    n_passes: int
    template: Template | None = None
    predictor: Predictor | None = None
    rank: int | None = None
    order: int | None = None
    new_rows: Marginal | None = None
    new_columns: Marginal | None = None
    approximate: bool = False
    validation_curve: pd.DataFrame | None = None

    def __repr__(self) -> str:
        return self._summary(
            f"{len(self.row_mean):,} rows: {self.rows}",
            f"{len(self.column_mean):,} columns: {self.columns}",
            f"validation_rmse={self.validation_rmse:.4g}",
        )

    @property
    def empty_rows(self) -> pd.Index:
        """The labels of the rows that had no data."""
        return self.row_labels[np.isnan(self.row_mean)]

    @property
    def empty_columns(self) -> pd.Index:
        """The labels of the columns that had no data."""
        return self.column_labels[np.isnan(self.column_mean)]

    def impute(
        self,
        x: Any,
        *,
        new: str | None = None,
        variable: Hashable | None = None,
        rtol: float = 1e-6,
        **options: Any,
    ) -> ConditionalMean:
        """Fill gaps without a refit: in the fitted rows and columns, or in new rows or columns.

        A side is new if its length or its labels differ from the model's. Where they cannot tell,
        say ``new="rows"`` or ``new="columns"``. Lines that had no data stay as they are.
        ``options`` are those of `conditional_mean`.
        """
        if self.predictor is None and (side := new_side(self, x, new, variable)):
            return impute_new(self, x, side, variable=variable, rtol=rtol, **options)
        rows, columns = self._covariances
        known = self._known(x, variable)
        return conditional_mean(x, rows, columns, variable=variable, rtol=rtol, **known, **options)

    def draw(self, x: Any, n: int = 1, *, seed: int = 0, **options: Any) -> ConditionalMean:
        """Multiple imputation: ``n`` completions of the data, stacked in ``filled``.

        Each is an exact draw of all gaps given the observed cells and the fitted parameters.
        ``options`` are those of `impute`.
        """
        self._known(x, options.get("variable"))  # New lines are filled, but not drawn.
        return self.impute(x, draws=n, seed=seed, **options)

    def log_likelihood(
        self, x: Any, *, variable: Hashable | None = None, **options: Any
    ) -> LogLikelihood:
        """The log density of the observed cells, less those in lines that had no data.

        It is a float. With very many gaps it is an estimate, and its ``standard_error`` is not 0.
        ``options`` are ``seed`` and those of `impute`, but for ``out``.
        """
        known = self._known(x, variable)
        return log_likelihood(x, self._covariances, variable=variable, **known, **options)

    def sphere(self, x: Any, *, variable: Hashable | None = None, **options: Any) -> Any:
        """Σ^(-1/2) (x − mean) Δ^(-1/2), whose cells the model takes to be standard normal.

        Gaps are conditioned on, and come back as NaN. ``options`` are those of `impute`.
        """
        known = self._known(x, variable)
        return sphere(x, self._covariances, variable=variable, **known, **options)

    def sample(self, n: int | None = None, seed: int = 0, **options: Any) -> Any:
        """An array drawn from the model, or ``n`` of them along a leading axis, ``draw``.

        It has the fitted shape and labels, and NaN in lines that had no data. ``options`` are
        ``dtype``, ``out``, ``overwrite``, ``memory``, ``scratch`` and ``progress``.
        """
        like = np.broadcast_to(0.0, self.shape)
        like = like if self.template is None else self.template.wrap(like)
        return sample(like, self._covariances, n=n, seed=seed, **self._known(like), **options)

    @property
    def _covariances(self) -> tuple[Covariance, Covariance]:
        return self.row_covariance, self.column_covariance

    def _known(self, x: Any, variable: Hashable | None = None) -> dict[str, Any]:
        """The keywords that apply the model to data, once that is seen to be as fitted."""
        if self.predictor is not None:
            raise TypeError(
                "This model was fitted to ratings, which have too many gaps to fill them all. "
                "Ask for the pairs that you need with `predict`."
            )
        data = as_labelled(x, variable=variable)
        if is_turned(self, data):
            raise ValueError(
                f"The data has the axes {data.dims}; transpose it to {self.dims}, as fitted."
            )
        if data.shape != self.shape:
            raise ValueError(
                f"The data has shape {data.shape}, but the model was fitted to {self.shape}. "
                "Pass data with the same rows and columns, or call `impute` to fit anew."
            )
        layout = matrix_layout(data, self.column_axes)
        means = []
        for side, axes, labels, mean in [
            ("row", layout.row_axes, self.row_labels, self.row_mean),
            ("column", layout.column_axes, self.column_labels, self.column_mean),
        ]:
            if data.kind != "array" and not data.labels(axes).equals(labels):
                raise ValueError(
                    f"The data's {side} labels differ from the model's, or are in another order. "
                    f"Align the data to the model's `{side}_labels` first."
                )
            means.append(
                mean.reshape([n if axis in axes else 1 for axis, n in enumerate(self.shape)])
            )
        return {"mean": tuple(means), "dim": self.column_axes}

    def predict(self, row_labels: Any, column_labels: Any) -> pd.DataFrame:
        """Predict the ratings of pairs of ids, with a model of ratings.

        Parameters
        ----------
        row_labels, column_labels : sequence of ids, or one id
            Taken in pairs. The result has the index of the first that is a Series.

        Returns
        -------
        pandas.DataFrame
            ``prediction``; ``std``, of the rating about it; and ``known``, which is false if an
            id had no ratings. The prediction then falls back to the means.

        Examples
        --------
        >>> from big_trcm import fit_trcm, generate_ratings
        >>> model = fit_trcm(generate_ratings((300, 80), 5000, rank=2).ratings)
        >>> model.predict([1, 1000], 7).known.tolist()
        [True, False]
        """
        labels = (self.row_labels, self.column_labels)
        return serving.predict(self._predictor("predict"), labels, row_labels, column_labels)

    def recommend(self, row: Any = None, k: int = 10) -> pd.DataFrame:
        """The ``k`` columns that a row has not rated and should rate highest.

        Parameters
        ----------
        row : id, dict, Series or None
            A row's id, or a new row's ratings by column id. The model is not changed.
        k : int

        Returns
        -------
        pandas.DataFrame
            As from `predict`, by column id and best first. ``known`` is false if nothing is known
            of the row.

        Examples
        --------
        >>> from big_trcm import fit_trcm, generate_ratings
        >>> model = fit_trcm(generate_ratings((300, 80), 5000, rank=2).ratings)
        >>> model.recommend({7: 5, 12: 1}, k=3).shape
        (3, 3)
        """
        labels = (self.row_labels, self.column_labels)
        return serving.recommend(self._predictor("recommend"), labels, row, k)

    def similar_columns(self, column: Hashable, k: int = 10) -> pd.Series:
        """The ``k`` columns most correlated with this one in a model of ratings, best first."""
        predictor = self._predictor("similar_columns")
        return serving.similar_columns(
            predictor, self.column_covariance, self.column_labels, column, k
        )

    def _predictor(self, method: str) -> Predictor:
        if self.predictor is None:
            raise TypeError(
                f"`{method}` needs a model of ratings, but this one was fitted to an array. Fill "
                "its gaps with `impute`, or fit what `read_ratings` returns."
            )
        return self.predictor
