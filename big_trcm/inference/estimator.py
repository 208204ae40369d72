"""What is computed for each row once the column model is known, with its gaps left out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from big_trcm.inference.design import Design
from big_trcm.inference.outliers import damped
from big_trcm.inference.spectrum import Spectrum

REASONS = ("", "too few observations", "infinite values", "not estimable", "no residual variance")
_TOO_FEW, _INFINITE, _NOT_ESTIMABLE, _NO_VARIANCE = range(1, 5)
SUMMARY = np.dtype(
    [(name, float) for name in ("contrast", "variance", "inflation", "shared")]
    + [("df", np.int32), ("reason", np.int8)]
)
_BATCH_CELLS = 2**18
_ROUNDING = 1e-15
# In units. Beyond it a cell is as good as infinite, since the powers of it overflow.
_LARGEST = 1e70


@dataclass(frozen=True, eq=False)
class Estimator:
    """Generalized least squares for rows in multiples of ``unit``, less the columns' ``offsets``.

    The residuals' precision is ``I - vectors @ diag(shrinkage) @ vectors.T``, and the noise along
    the contrast is predicted as ``row @ vectors @ slopes``. For a time series, ``whitening`` acts
    first, the design is the whitened one, and the variance comes from ``spectrum``.
    """

    design: Design
    unit: float
    offsets: np.ndarray
    vectors: np.ndarray
    shrinkage: np.ndarray
    slopes: np.ndarray
    #: The weight of each squared score in a row's share of the noise that columns have in common.
    emphasis: np.ndarray
    whitening: scipy.sparse.csr_array | None = None
    #: Whether outlying cells are damped.
    robust: bool = False
    spectrum: Spectrum | None = None

    @classmethod
    def ordinary(cls, design: Design, unit: float) -> "Estimator":
        size, none = len(design.basis), np.zeros(0)
        return cls(design, unit, np.zeros(size), np.zeros((size, 0)), none, none, none)

    @cached_property
    def maps(self) -> np.ndarray:
        """From a row to its coordinates in the design's basis, then along ``vectors``."""
        stacked = np.column_stack([self.design.basis, self.vectors])
        return stacked if self.whitening is None else self.whitening.T @ stacked

    @cached_property
    def weights(self) -> np.ndarray:
        """From those coordinates to the contrast."""
        return np.r_[np.zeros(self.design.nuisance.shape[1]), 1, -self.slopes]

    @cached_property
    def root(self) -> np.ndarray:
        """L, where the residuals' precision is I − LLᵀ, or has the whitening's in place of I."""
        root = self.maps * np.sqrt(np.r_[np.ones(self.design.basis.shape[1]), self.shrinkage])
        return root[:, root.any(axis=0)]

    def innovations(self, rows: np.ndarray) -> np.ndarray:
        """The rows times the residuals' precision, without whitening."""
        return rows - (rows @ self.root) @ self.root.T

    @property
    def precisions(self) -> np.ndarray:
        """The diagonal of that precision."""
        return 1 - np.vecdot(self.root, self.root)

    @property
    def mean_precision(self) -> float:
        return float(1 - self.shrinkage.sum() / self.design.df)


def summarize(block: np.ndarray, model: Estimator) -> np.ndarray:
    """A `SUMMARY` of each row. Its contrast has the variance ``variance * inflation``."""
    found = _fitted(block, model)
    if model.offsets.any():  # They would lend variance to a row that has none of its own.
        found["reason"] = _fitted(block, Estimator.ordinary(model.design, model.unit))["reason"]
    return found


def _fitted(block: np.ndarray, model: Estimator) -> np.ndarray:
    rows, found = completed(block, model)
    n_terms = model.design.basis.shape[1]
    coordinates, total = rows @ model.maps, np.vecdot(rows, rows)
    squares = coordinates[:, n_terms:] ** 2
    found["contrast"], found["shared"] = coordinates @ model.weights, squares @ model.emphasis
    if model.spectrum is None:
        energy = total - np.vecdot(coordinates[:, :n_terms], coordinates[:, :n_terms])
        cancelled = energy < 1e-3 * total
        energy[cancelled] = np.square(model.design.residuals(rows[cancelled])).sum(axis=1)
        energy = np.maximum(energy - squares @ model.shrinkage, _ROUNDING * energy + 1e-300)
    else:
        energy = model.spectrum.energy(rows, coordinates)
    found["variance"] = energy / np.maximum(found["df"], 1)
    if model.robust:
        rows, n_gaps = model.innovations(rows), model.design.df - found["df"]
        pulls, factors = damped(rows, model.precisions, found["variance"], n_gaps)
        if n_gaps.any():  # Where a group has gaps, each of its other cells weighs more.
            pulls[np.isnan(block)] = np.nan
            pulls = completed(pulls, Estimator.ordinary(model.design, 1))[0]
        found["contrast"] += pulls @ model.design.direction / model.mean_precision
        found["variance"] *= factors
    rounding = max(float(np.finfo(block.dtype).eps), 1e-14) ** 2 * total
    found["reason"][(found["reason"] == 0) & (energy <= rounding + 1e-300)] = _NO_VARIANCE
    return found


def completed(block: np.ndarray, model: Estimator) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose gaps are filled so that fitting all cells equals fitting the observed ones, and
    summaries that charge for the gaps. Rows that cannot be fitted are zero."""
    found = np.zeros(len(block), SUMMARY)
    found["df"], found["inflation"] = model.design.df, 1
    with np.errstate(invalid="ignore", over="ignore"):  # A signalling NaN is a gap like any other.
        rows = np.multiply(block, 1 / model.unit, dtype=float)
        if model.offsets.any():
            rows -= model.offsets
        uneven = np.flatnonzero(~(np.vecdot(rows, rows) < _LARGEST**2))
    if not len(uneven):
        return rows, found
    size, counts = rows.shape[1], np.isnan(rows[uneven]).sum(axis=1)
    found["reason"][uneven[counts > size - 2]] = _TOO_FEW
    found["reason"][uneven[(np.abs(rows[uneven]) > _LARGEST).any(axis=1)]] = _INFINITE
    counts[found["reason"][uneven] > 0] = 0
    for count in np.unique(counts[counts > 0]):
        alike = uneven[counts == count]
        width = max(model.maps.shape[1], 0 if model.whitening is None else count)
        height = max(_BATCH_CELLS // max(count * width, size), 1)
        for start in range(0, len(alike), height):
            at = alike[start : start + height]
            rows[at], found[at] = _fill(rows[at], found[at], model)
    rows[found["reason"] > 0] = 0
    return rows, found


def _fill(rows: np.ndarray, found: np.ndarray, model: Estimator) -> tuple[np.ndarray, np.ndarray]:
    """Each gap is a further parameter of its row. The rows have equally many.

    The residuals' precision is B − LLᵀ, where B is the identity unless there is whitening.
    """
    each, gaps = np.arange(len(rows))[:, None], np.nonzero(np.isnan(rows))[1].reshape(len(rows), -1)
    rows[each, gaps] = np.nanmean(rows, axis=1, keepdims=True)
    low = model.root
    banded = None if model.whitening is None else model.whitening.T @ model.whitening
    pull = (rows if banded is None else rows @ banded) - (rows @ low) @ low.T
    sides, local = np.stack([pull[each, gaps], (model.maps @ model.weights)[gaps]], 2), low[gaps]
    if banded is not None:
        root = np.linalg.cholesky([banded[at][:, at].toarray() for at in gaps])
        sides, local = np.linalg.solve(root, sides), np.linalg.solve(root, local)
    if local.shape[1] <= local.shape[2]:
        levels, axes = np.linalg.eigh(local @ local.mT)
        axes *= np.sqrt(levels.clip(0))[:, None]
    else:
        levels, axes = np.linalg.eigh(local.mT @ local)
        axes = local @ axes
    # A level of one is a term of the design that no observed cell informs.
    lost, along = levels > 1 - 1e-9, axes.mT @ sides
    solved = sides + axes @ (along / np.where(lost, -1, 1 - levels)[:, :, None])
    found["inflation"] += model.mean_precision * np.vecdot(sides[:, :, 1], solved[:, :, 1])
    found["df"] -= gaps.shape[1] - lost.sum(axis=1)
    found["reason"][found["df"] < 1] = _TOO_FEW
    found["reason"][(lost & (np.abs(along[:, :, 1]) > 1e-7)).any(axis=1)] = _NOT_ESTIMABLE
    rows[each, gaps] -= (solved if banded is None else np.linalg.solve(root.mT, solved))[:, :, 0]
    return rows, found
