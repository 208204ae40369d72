"""The result of `svd`: rebuilding the data, and projecting new data."""

import math
import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from big_trcm.data.alignment import line_weights, positions
from big_trcm.data.inputs import Labelled, as_labelled, open_matrix
from big_trcm.data.results import Result, shape_text
from big_trcm.decomposition.fraa_regression import regress
from big_trcm.decomposition.svd_labels import deliver_factor, label_factor, move_components
from big_trcm.decomposition.svd_matrix import Band, times
from big_trcm.decomposition.svd_standardizing import Lines, Side, reciprocal, standardize
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.layout import Layout
from big_trcm.engine.outer import lazy_product
from big_trcm.engine.passes import Engine
from big_trcm.engine.sweeps import Sweeper
from big_trcm.linalg.checking import is_count


@dataclass(frozen=True, eq=False)
class SVD(Result):
    """The leading singular triplets of the centered, scaled and weighted data.

    Attributes
    ----------
    u : array of shape (*row axes, rank)
    s : numpy.ndarray of shape (rank,)
    vt : array of shape (rank, *column axes)
        The factors have the input's kind and labels, and NaN for wholly missing lines. The one on
        the longer side is lazy if it is large.
    explained_variance : numpy.ndarray
        ``s**2 / (n - 1)``, where ``n`` counts the columns if ``center="rows"``, else the rows.
    explained_variance_ratio : numpy.ndarray
        Each component's share of the sum of squares.
    rows, columns : Lines
        The ``mean``, ``scale`` and ``weights`` of each side, flat; None where none was applied.
    converged, n_iter
        Whether ``rtol`` was reached, and in how many iterations.
    n_passes : int
        Passes over the data or its decoded copy.

    Examples
    --------
    >>> from big_trcm import svd
    >>> svd([[3, 0], [0, 4], [0, 0]], rank=1)
    SVD(3 × 2, rank=1, 64.0% explained)
    """

    u: Any
    s: np.ndarray
    vt: Any
    explained_variance: np.ndarray
    explained_variance_ratio: np.ndarray
    rows: Lines
    columns: Lines
    converged: bool
    n_iter: int
    n_passes: int
    # What it takes to give the data back in the form that it came in.
    axes: tuple[int, ...]
    lazy: bool
    template: xr.DataArray | None

    def __repr__(self) -> str:
        lengths = (*self.u.shape[:-1], *self.vt.shape[1:])
        return self._summary(
            shape_text(lengths[at] for at in np.argsort(self.axes)),
            f"rank={self.rank}",
            f"{self.explained_variance_ratio.sum():.1%} explained",
        )

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.s)

    def reconstruct(self, rank: int | None = None) -> Any:
        """The data as its first ``rank`` components describe it, in its own units and shape.

        The result is lazy, unless the input was a dense array in memory. Slicing it computes only
        the chunks that the slice meets.

        Examples
        --------
        >>> from big_trcm import svd
        >>> svd([[1, 12], [2, 14], [3, 16]], 1, center="columns").reconstruct()
        array([[ 1., 12.],
               [ 2., 14.],
               [ 3., 16.]])
        """
        rank = self.rank if rank is None else rank
        if not is_count(rank, self.rank):
            raise ValueError(f"rank={rank!r} must be a whole number from 1 to {self.rank}.")
        u, v = (as_labelled(self._factor(side)) for side in ("rows", "columns"))
        left = _restore(u.values[..., :rank] * self.s[:rank], self.rows, mean_at=0)
        right = _restore(v.values[..., :rank], self.columns, mean_at=1)
        product = lazy_product(left, right) if self.lazy else np.tensordot(left, right, (-1, -1))
        order = np.argsort(self.axes).tolist()
        indexes = tuple((u.indexes[:-1] + v.indexes[:-1])[at] for at in order)
        dims = tuple((u.dims[:-1] + v.dims[:-1])[at] for at in order)
        whole = Labelled(product.transpose(order), dims, indexes, kind=u.kind)
        if (header := self.template) is not None:
            coords = u.coords.merge(v.coords).drop_vars(u.dims[-1:]).coords
            whole = replace(whole, coords=coords, name=header.name, attrs=header.attrs)
        return whole.wrap(whole.values)

    def transform(
        self,
        x: Any,
        new: Literal["rows", "columns"] = "rows",
        *,
        weights: Any = None,
        variable: Hashable | None = None,
        memory: int | str | None = None,
        scratch: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
    ) -> Any:
        """The scores of new rows, like ``u * s``, or of new columns, like ``s * vt``.

        Parameters
        ----------
        x : array-like, path or URL
            Laid out as the data was. The side that is not new is matched by label where both have
            labels. A line with gaps is regressed on the components over its observed cells.
        new : {"rows", "columns"}
            Which side is new. New time steps of a field are columns.
        weights : array-like, optional
            Those of the new lines. The other side keeps its fitted means, scales and weights.
        variable, memory, scratch, progress
            As in `svd`.

        Examples
        --------
        >>> from big_trcm import svd
        >>> svd([[3, 4], [-3, -4]], 1).transform([[6, 8], [3, np.nan]]).round(6)
        array([[10.],
               [ 5.]])
        """
        if new not in ("rows", "columns"):
            raise ValueError(f"new={new!r} must be 'rows' or 'columns': the side that is new.")
        data, values = open_matrix(x, variable)
        known = as_labelled(self._factor("columns" if new == "rows" else "rows"))
        layout = self._layout_of(data, known, new)
        order = _match(data, layout.column_axes, known)
        own, other = (self.rows, self.columns) if new == "rows" else (self.columns, self.rows)
        fitted = Lines(*(None if a is None else a[order] for a in vars(other).values()))
        asked = Lines(weights=line_weights(weights, data, layout.row_axes, "weights"))
        basis = np.asarray(known.values).reshape(-1, self.rank)[order]
        with Engine(memory, scratch, progress) as engine:
            source = Sweeper.of(engine, values, layout, data.dtype)
            scores = _project(
                source, Side(asked, own.mean is not None, own.scale is not None), fitted, basis
            )
            found = deliver_factor(engine, data, layout.row_axes, scores)
        labelled = label_factor(data, layout.row_axes, found)
        return labelled if new == "rows" else move_components(labelled, to_front=True)

    def _factor(self, side: str) -> Any:
        return self.u if side == "rows" else move_components(self.vt, to_front=False)

    def _layout_of(self, x: Labelled, known: Labelled, new: str) -> Layout:
        """The new lines as rows. Axes are found by name if they can be, else by position."""
        n_row_axes = self.u.ndim - 1
        axes = self.axes[n_row_axes:] if new == "rows" else self.axes[:n_row_axes]
        if x.kind == known.kind == "DataArray" and set(known.dims[:-1]) < set(x.dims):
            axes = tuple(map(x.dims.index, known.dims[:-1]))
        others = tuple(axis for axis in range(len(x.shape)) if axis not in axes)
        if (
            not others
            or max(axes) >= len(x.shape)
            or known.shape[:-1] != tuple(x.shape[a] for a in axes)
        ):
            raise ValueError(
                f"The new data has shape {x.shape}, but new {new} need the lengths "
                f"{known.shape[:-1]} along its axes {axes}. Use new= to say which side is new."
            )
        return Layout(x.shape, others, axes)


def _restore(factor: Any, lines: Lines, mean_at: int) -> Any:
    """Undo one side's scaling, and append two columns that carry the means into the product."""
    shape = (*factor.shape[:-1], 1)
    if lines.factor is not None:
        factor = factor * reciprocal(lines.factor).reshape(shape).astype(factor.dtype)
    means = np.ones((math.prod(shape), 2), factor.dtype)
    means[:, mean_at] = 0 if lines.mean is None else lines.mean
    return np.concatenate([factor, means.reshape(*shape[:-1], 2)], axis=-1)


def _match(x: Labelled, axes: tuple[int, ...], known: Labelled) -> np.ndarray:
    """The fitted line that each line of ``x`` along ``axes`` stands for."""
    found = []
    for at, axis in enumerate(axes):
        labelled = x.dims[axis] in x.coords and known.dims[at] in known.coords
        given = x.indexes[axis] if labelled else known.indexes[at]
        found.append(np.argsort(positions(given, known.indexes[at], "The new data")))
    return np.ravel_multi_index(np.ix_(*found), known.shape[:-1]).ravel()


def _project(source: Sweeper, side: Side, fitted: Lines, basis: np.ndarray) -> RowBlocks:
    live = ~np.isnan(basis[:, 0])
    if not live.all():  # Masked lines must not count towards the new lines' means and scales.
        fitted = replace(fitted, weights=live * (1.0 if fitted.weights is None else fitted.weights))
    data = standardize(source, side, Side(fitted))
    matrix, rank = replace(data.matrix, masked=False), basis.shape[1]
    shelf = source.engine.shelf(matrix.shape[0] * rank * matrix.dtype.itemsize)
    basis, level = np.nan_to_num(basis), None
    if side.center:
        level = live * (
            1.0 if fitted.factor is None else fitted.factor / (fitted.factor.max() or 1)
        )
        level /= np.linalg.norm(level) or 1
    shared = basis.astype(matrix.dtype), level, data.matrix.masked, data.unit, shelf
    _, kept = matrix.sweep(_scores, *shared, label="projecting", extra_bytes=basis.nbytes)
    return RowBlocks((matrix.shape[0], rank), matrix.dtype, source.tiles.rows, kept, (shelf,))


def _scores(
    band: Band,
    basis: np.ndarray,
    level: np.ndarray | None,
    has_nan: bool,
    unit: float,
    shelf: Shelf,
) -> tuple[int, Kept]:
    parts = [
        _regress(band.dense(panel), basis, level)
        if has_nan
        else times(list(band.pieces(panel)), basis)
        for panel in band.panels()
    ]
    return 0, shelf.put((np.vstack(parts) * unit).astype(basis.dtype, copy=False))


def _regress(rows: np.ndarray, basis: np.ndarray, level: np.ndarray | None) -> np.ndarray:
    """A line with gaps was centered on its observed cells, so a multiple of ``level`` is left."""
    scores = regress(rows, basis)
    if level is not None and (gappy := np.isnan(rows[:, level > 0]).any(axis=1)).any():
        scores[gappy] = regress(rows[gappy], np.column_stack([basis, level]))[:, :-1]
    return scores
