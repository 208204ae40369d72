"""The fitted array normal model, and what it does with data."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.conditioning import drawing, likelihood, sphering
from big_trcm.conditioning.ace import ConditionalMean, conditional_mean
from big_trcm.data.inputs import Labelled, as_labelled
from big_trcm.data.labelled import coordinates_of
from big_trcm.data.matrix import axis_number
from big_trcm.data.results import Plottable, Result
from big_trcm.linalg.checking import is_count
from big_trcm.linalg.operators import Covariance, Identity, times
from big_trcm.models.array_normal.covariates import joined, with_intercept
from big_trcm.models.array_normal.means import mapped

_LONGEST_TABLE = 10_000


@dataclass(frozen=True, eq=False)
class ArrayPosterior(Plottable):
    """What the Gibbs sampler adds to the posterior means. Draws run along each first axis.

    Attributes
    ----------
    variance : numpy.ndarray
    covariances : tuple of numpy.ndarray
        For each axis, matrices if it is "full", and else their diagonals.
    mean_terms : tuple of numpy.ndarray
        As in `ArrayNormal`, but NaN in the cells that no replicate has.
    filled, std : array or None
        The data with each gap's posterior mean, and the posterior standard deviation of each cell.
        None if there are no gaps.
    r_hat, effective_draws : float
        The worst split R̂ and effective sample size, over a few summaries of the covariances.

    Examples
    --------
    >>> from big_trcm import fit_array_normal
    >>> y = np.random.default_rng(0).normal(size=(50, 3))
    >>> model = fit_array_normal(y, replicates=0, method="gibbs", n_draws=100, burn_in=20)
    >>> model.posterior.covariances[1].shape
    (100, 3, 3)
    """

    variance: np.ndarray
    covariances: tuple[np.ndarray, ...]
    mean_terms: tuple[np.ndarray, ...]
    filled: Any
    std: Any
    r_hat: float
    effective_draws: float

    def __repr__(self) -> str:
        return f"ArrayPosterior({len(self.variance):,} draws kept, r_hat={self.r_hat:.3f})"


@dataclass(frozen=True, eq=False, repr=False)
class ArrayNormal(Result):
    """A normal law of an array, with a covariance for each axis.

    ``Cov(y[i, j, ...], y[k, l, ...]) = variance * C0[i, k] * C1[j, l] * ...``, where ``C0`` is
    ``covariances[0].to_dense()``, and so on. For ``y.ravel()`` that is ``variance * kron(C0, C1,
    ...)``.

    Attributes
    ----------
    covariances : tuple of Covariance
        One operator for each axis, in the data's order. The diagonal of each averages 1.
    variance : float
        The average variance of a cell.
    structures : tuple of str
    mean_model : str
    mean_terms : tuple of numpy.ndarray
        Arrays with the data's axes. They add up to `mean`: a constant, then any effects. For
        "regression" there is one, with the coefficients along the axis of the replicates.
    covariates : pandas.DataFrame or None
    dims, labels : tuple
        The name and the index of each axis.
    replicates : int or None
        The number of that axis.
    unique : bool
        False if other covariances are just as likely.
    posterior : ArrayPosterior or None
        The Gibbs sampler's draws. The fields above are then posterior means.
    converged : bool
    n_iter, n_passes : int

    Examples
    --------
    >>> from big_trcm import fit_array_normal
    >>> y = np.random.default_rng(0).normal(size=(50, 4, 3))
    >>> fit_array_normal(y, replicates=0).covariances
    (Identity(size=50), Dense(size=4), Dense(size=3))
    """

    covariances: tuple[Covariance, ...]
    variance: float
    structures: tuple[str, ...]
    mean_model: str
    mean_terms: tuple[np.ndarray, ...]
    covariates: pd.DataFrame | None
    dims: tuple[str, ...]
    labels: tuple[pd.Index, ...]
    kind: Literal["array", "DataArray", "DataFrame"]
    replicates: int | None
    unique: bool
    posterior: ArrayPosterior | None
    converged: bool
    n_iter: int
    n_passes: int

    def __repr__(self) -> str:
        axes = zip(self.dims, self.shape, self.structures, strict=True)
        sides = (f"{dim} {size:,}: {name}" for dim, size, name in axes)
        return self._summary(*sides, f"mean={self.mean_model!r}", f"variance={self.variance:.4g}")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels))

    @property
    def mean(self) -> Any:
        """A float, or an array in memory that broadcasts against the data.

        For labelled data it is a ``DataArray``, without the axes along which it is constant.
        """
        total = functools.reduce(np.add, self._terms(self.covariates))
        return total.item() if total.size == 1 else self._labelled(total, self.dims, self.labels)

    @property
    def coefficients(self) -> Any:
        """The intercept and the slopes of each cell, along a first axis, ``covariate``."""
        if self.covariates is None or self.replicates is None:
            raise AttributeError("Only a model that was fitted with covariates= has coefficients.")
        others = [axis for axis in range(len(self.dims)) if axis != self.replicates]
        return self._labelled(
            np.moveaxis(self.mean_terms[0], self.replicates, 0),
            ("covariate", *(self.dims[axis] for axis in others)),
            (pd.Index(["intercept", *self.covariates]), *(self.labels[axis] for axis in others)),
        )

    def correlation(self, axis: Hashable) -> pd.DataFrame:
        """The correlations between the slices along an axis, given by its name or number."""
        number = axis_number(self.dims, axis, "axis")
        if self.shape[number] > _LONGEST_TABLE:
            raise ValueError(
                f"A table of {self.shape[number]:,} lines is past the limit of {_LONGEST_TABLE:,}. "
                f"Use the operator covariances[{number}]."
            )
        matrix, labels = self.covariances[number].to_dense(), self.labels[number]
        scales = np.sqrt(matrix.diagonal())
        return pd.DataFrame(matrix / scales / scales[:, None], labels, labels)

    def impute(self, y: Any, *, covariates: Any = None, **options: Any) -> ConditionalMean:
        """Fill gaps with their conditional mean. ``options`` go to `conditional_mean`.

        Here and in the other methods, ``y`` is the fitted data or new replicates: any number along
        the axis of the replicates, one without that axis, or many arrays along a new first axis.
        New replicates of a regression need their ``covariates``.
        """
        covariances, mean = self._for(y, covariates, options)
        return conditional_mean(y, *covariances, mean=mean, **options)

    def log_likelihood(self, y: Any, *, covariates: Any = None, **options: Any) -> float:
        """The log density of the observed cells. ``options`` go to the solver."""
        covariances, mean = self._for(y, covariates, options)
        return likelihood.log_likelihood(y, covariances, mean=mean, **options)

    def sphere(self, y: Any, *, covariates: Any = None, **options: Any) -> Any:
        """Remove the mean and all correlations. ``options`` are as in `impute`."""
        covariances, mean = self._for(y, covariates, options)
        return sphering.sphere(y, covariances, mean=mean, **options)

    def sample(
        self, *, n_replicates: int | None = None, covariates: Any = None, **options: Any
    ) -> Any:
        """Draw an array like the data, or one with this many replicates.

        Of the ``options``, ``n`` stacks several draws, ``seed`` changes them, ``out`` stores them.
        """
        labels = list(self.labels)
        if n_replicates is not None:
            if self.replicates is None or not is_count(n_replicates):
                raise ValueError(
                    f"n_replicates={n_replicates!r} must be a whole number, at least 1, and needs "
                    "a model with replicates=. For several whole arrays, pass n=."
                )
            labels[self.replicates] = pd.RangeIndex(n_replicates)
        coords = coordinates_of(dict(zip(self.dims, labels, strict=True)))
        zeros = np.broadcast_to(0.0, [*map(len, labels)])
        like = Labelled(zeros, self.dims, tuple(labels), coords, kind=self.kind).wrap(zeros)
        covariances, mean = self._for(like, covariates, {})
        return drawing.sample(like, covariances, mean=mean, **options)

    def _terms(self, covariates: pd.DataFrame | None) -> tuple[np.ndarray, ...]:
        if covariates is None or self.replicates is None:
            return self.mean_terms
        return (mapped(with_intercept(covariates.to_numpy()), self.mean_terms[0], self.replicates),)

    def _labelled(self, values: np.ndarray, dims: tuple, labels: tuple[pd.Index, ...]) -> Any:
        if self.kind == "array":
            return values
        axes = zip(dims, labels, values.shape, strict=True)
        kept = {dim: index for dim, index, size in axes if size == len(index)}
        return xr.DataArray(
            values.reshape([*map(len, kept.values())]), coordinates_of(kept), [*kept]
        )

    def _for(
        self, y: Any, covariates: Any, options: dict[str, Any]
    ) -> tuple[list[Covariance], tuple[np.ndarray, ...]]:
        """The covariances and the terms of the mean, for the axes of this data."""
        data = as_labelled(y, variable=options.get("variable"))
        axes = self._axes(data)
        covariances = [self._covariance(data, at, axis) for at, axis in enumerate(axes)]
        # Scaling an identity would hide from the solvers that the axis is one.
        carrier = int(np.argmin([isinstance(each, Identity) for each in covariances]))
        covariances[carrier] = times(covariances[carrier], self.variance)

        replicates = data.indexes[axes.index(self.replicates)] if self._has(axes) else None
        known = [axis for axis in axes if axis is not None]
        order = known + [axis for axis in range(len(self.dims)) if axis not in known]
        return covariances, tuple(
            term.transpose(order).reshape([1 if k is None else term.shape[k] for k in axes])
            for term in self._terms(self._covariates(covariates, replicates))
        )

    def _has(self, axes: list[int | None]) -> bool:
        return self.replicates is not None and self.replicates in axes

    def _axes(self, data: Labelled) -> list[int | None]:
        """The model's number for each axis of the data. None for one of independent copies."""
        every: list[int | None] = [*range(len(self.dims))]
        cells = [axis for axis in every if axis != self.replicates]
        names = [str(dim) for dim in data.dims]
        by_name = [self.dims.index(name) if name in self.dims else None for name in names]
        if self.kind == data.kind == "DataArray":
            if set(cells) <= set(by_name):
                return by_name
        elif found := [each for each in (every, cells, [None, *every]) if len(each) == len(names)]:
            return by_name if self.kind == data.kind and set(by_name) == set(every) else found[0]
        raise ValueError(
            f"The data has the axes {tuple(names)}, but the model has {self.dims}. Pass data with "
            "the same axes."
        )

    def _covariance(self, data: Labelled, at: int, axis: int | None) -> Covariance:
        size, index = data.shape[at], data.indexes[at]
        if axis is None or (axis == self.replicates and self.structures[axis] == "identity"):
            return Identity(size)
        if size != self.shape[axis]:
            raise ValueError(
                f"The axis {self.dims[axis]!r} has length {size:,}, but was fitted with "
                f"{self.shape[axis]:,}. Only independent replicates may differ in number."
            )
        unlabelled = any(isinstance(each, pd.RangeIndex) for each in (index, self.labels[axis]))
        if not (unlabelled or index.equals(self.labels[axis])):
            raise ValueError(
                f"The labels along {self.dims[axis]!r} differ from the model's, or are in another "
                f"order. Align the data to the model's `labels[{axis}]` first."
            )
        return self.covariances[axis]

    def _covariates(self, given: Any, replicates: pd.Index | None) -> pd.DataFrame | None:
        if self.covariates is None:
            if given is not None:
                raise ValueError("The model was fitted without covariates; leave covariates= out.")
            return None
        table = self.covariates if given is None else given
        table = joined(table, pd.RangeIndex(1) if replicates is None else replicates)
        names = self.covariates.columns
        if names.is_unique and names.isin(table.columns).all():
            return table[names]
        unnamed = any(isinstance(each, pd.RangeIndex) for each in (names, table.columns))
        if len(names) != table.shape[1] or not (unnamed or names.equals(table.columns)):
            raise ValueError(
                f"covariates has the columns {list(table.columns)}, but the model needs "
                f"{list(names)}."
            )
        return table
