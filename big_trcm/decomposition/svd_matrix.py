"""A centered, scaled and weighted matrix that is never formed, and its products."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.engine.sweeps import Sweeper

_PRODUCT_HEIGHT = 512


@dataclass(frozen=True, eq=False)
class Adjustment:
    """A cell becomes ``(x - row shift - column shift) * row factor * column factor``.

    This is one side's part. None changes nothing.
    """

    shift: np.ndarray | None = None
    factor: np.ndarray | None = None

    def __getitem__(self, lines: np.ndarray | slice) -> "Adjustment":
        return Adjustment(*(None if a is None else a[lines] for a in (self.shift, self.factor)))


@dataclass(frozen=True, eq=False)
class Band:
    """Whole rows, as a kernel sees them."""

    tiles: Sequence[Any]
    places: Sequence[np.ndarray]
    height: int
    rows: Adjustment
    columns: Adjustment
    masked: bool

    def __len__(self) -> int:
        return self.tiles[0].shape[0]

    def panels(self, least_height: int = 1) -> Iterator[slice]:
        height = max(self.height, least_height)
        return (slice(start, start + height) for start in range(0, len(self), height))

    def product_panels(self) -> Iterator[slice]:
        """BLAS is slow on flat panels, and a product needs only one copy of its panel."""
        widths = [*map(len, self.places)]
        room = 16 * self.height * max(widths) // (sum(widths) * self.tiles[0].dtype.itemsize)
        return self.panels(min(_PRODUCT_HEIGHT, room))

    def pieces(self, panel: slice | np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        """Each tile's column numbers with its adjusted share of a panel."""
        for place, tile in zip(self.places, self.tiles, strict=True):
            if scipy.sparse.issparse(tile):
                yield place, SparsePiece.of(tile, self.rows, self.columns)
            else:
                yield (
                    place,
                    _adjust(tile[panel], self.rows[panel], self.columns[place], self.masked),
                )

    def dense(self, panel: slice | np.ndarray) -> np.ndarray:
        """A panel in one piece."""
        if len(self.tiles) == 1:
            return next(self.pieces(panel))[1]
        shape = len(self.tiles[0][panel]), sum(map(len, self.places))
        whole = np.empty_like(self.tiles[0], shape=shape)
        for place, piece in self.pieces(panel):
            consecutive = place[-1] - place[0] == len(place) - 1
            whole[:, slice(place[0], place[-1] + 1) if consecutive else place] = piece
        return whole


@dataclass(frozen=True, eq=False)
class Matrix:
    """The adjusted matrix. If ``masked``, NaN counts as zero."""

    source: Sweeper
    rows: Adjustment = Adjustment()
    columns: Adjustment = Adjustment()
    masked: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.tiles.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.tiles.dtype

    def sweep(
        self,
        kernel: Callable[..., tuple[Any, Any]],
        *shared: Any,
        by_row: Sequence[np.ndarray] = (),
        label: str,
        extra_bytes: int = 0,
    ) -> tuple[Any, list[Any]]:
        """Sum and list what ``kernel(band, *its part of by_row, *shared)`` returns."""
        tiles, height = self.source.tiles, self.source.piece_height
        extras = [(self.rows[at], [values[at] for values in by_row]) for at in tiles.rows]
        common = kernel, tiles.columns, height, self.columns, self.masked, shared
        return self.source.sweep(_on_band, extras, common, label=label, extra_bytes=extra_bytes)

    def in_row_order(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Join one array from each band along the last axis."""
        joined = np.concatenate(parts, axis=-1)
        ordered = np.empty_like(joined)
        ordered[..., np.concatenate(self.source.tiles.rows)] = joined
        return ordered

    def gram_times(self, basis: np.ndarray, *, measure: bool = False) -> tuple[np.ndarray, float]:
        """``A.T @ A @ basis`` from one read and, if asked, the sum of the squares of ``A``."""
        total, energies = self.sweep(
            _gram_times,
            basis.astype(self.dtype),
            measure,
            label="refining the subspace",
            extra_bytes=2 * basis.nbytes,
        )
        return total.T.astype(float), sum(energies)

    def gram(self) -> np.ndarray:
        """``A.T @ A`` of a dense matrix."""
        needed = gram_bytes(self.shape[1])
        return self.sweep(_gram, label="forming the Gram matrix", extra_bytes=needed)[0]


@dataclass(frozen=True, eq=False)
class SparsePiece:
    """``entries - left @ right.T``, as centering would fill a sparse matrix."""

    entries: scipy.sparse.csr_array
    left: np.ndarray
    right: np.ndarray

    __array_ufunc__ = None  # Makes `array @ piece` call `__rmatmul__`.

    @classmethod
    def of(cls, entries: Any, rows: Adjustment, columns: Adjustment) -> "SparsePiece":
        entries, rows, columns = _shifted_where_full(entries, rows, columns)
        left, right = (
            np.column_stack([np.ones(size), np.zeros(size) if side.shift is None else side.shift])
            for side, size in zip((rows, columns), entries.shape, strict=True)
        )
        if rows.factor is not None:
            entries, left = (
                _scaled(entries, rows.factor.repeat(np.diff(entries.indptr))),
                left * rows.factor[:, None],
            )
        if columns.factor is not None:
            entries, right = (
                _scaled(entries, columns.factor[entries.indices]),
                right * columns.factor[:, None],
            )
        used = np.array([columns.shift is not None, rows.shift is not None])
        return cls(entries, left[:, used], right[:, ::-1][:, used])

    def __matmul__(self, basis: np.ndarray) -> np.ndarray:
        return self.entries @ basis - self.left @ (self.right.T @ basis)

    def __rmatmul__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.entries - rows @ self.left @ self.right.T

    def squares(self, axis: int) -> np.ndarray:
        entries = self.entries if axis else self.entries.T
        own, other = (self.left, self.right) if axis else (self.right, self.left)
        cross = own @ (other.T @ other) - 2 * (entries @ other)
        return np.maximum(entries.power(2).sum(axis=1) + np.vecdot(own, cross), 0)


def gram_bytes(n_columns: int) -> int:
    """What a task needs for the Gram matrix, with the partial sums that wait beside it."""
    return 48 * n_columns**2


def times(pieces: Sequence[tuple[np.ndarray, Any]], basis: np.ndarray) -> np.ndarray:
    """The product of a panel's pieces with a basis."""
    (place, piece), *others = pieces
    product = piece @ (basis[place] if others else basis)
    for place, piece in others:
        product += piece @ basis[place]
    return product


def _on_band(
    tiles: Sequence[Any], own: tuple[Any, ...], common: tuple[Any, ...]
) -> tuple[Any, Any]:
    (rows, by_row), (kernel, places, height, columns, masked, shared) = own, common
    # The first sweep may meet infinities or overflow, and its caller looks for them.
    with np.errstate(all="ignore"):
        return kernel(Band(tiles, places, height, rows, columns, masked), *by_row, *shared)


def _shifted_where_full(
    entries: scipy.sparse.csr_array, rows: Adjustment, columns: Adjustment
) -> tuple[scipy.sparse.csr_array, Adjustment, Adjustment]:
    """Take the shift out of lines that store every cell, before a large one can cancel digits.

    In any other line a zero makes the spread comparable to the mean.
    """
    values, (height, width) = entries.data, entries.shape
    if rows.shift is not None and (full := np.diff(entries.indptr) == width).any():
        values = values - (rows.shift * full).repeat(np.diff(entries.indptr))
        rows = Adjustment(rows.shift * ~full, rows.factor)
    if (
        columns.shift is not None
        and (full := np.bincount(entries.indices, minlength=width) == height).any()
    ):
        values = values - (columns.shift * full)[entries.indices]
        columns = Adjustment(columns.shift * ~full, columns.factor)
    return _with_values(entries, values), rows, columns


def _with_values(entries: scipy.sparse.csr_array, values: np.ndarray) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((values, entries.indices, entries.indptr), shape=entries.shape)


def _scaled(entries: scipy.sparse.csr_array, factors: np.ndarray) -> scipy.sparse.csr_array:
    return _with_values(entries, entries.data * factors)


def _adjust(piece: np.ndarray, rows: Adjustment, columns: Adjustment, masked: bool) -> np.ndarray:
    out = None
    for operation, operand, shape in (
        (np.subtract, rows.shift, (-1, 1)),
        (np.subtract, columns.shift, (1, -1)),
        (np.multiply, rows.factor, (-1, 1)),
        (np.multiply, columns.factor, (1, -1)),
    ):
        if operand is not None:
            piece = out = operation(piece, operand.astype(piece.dtype).reshape(shape), out=out)
    if masked:
        piece = piece.copy(order="K") if out is None else out
        np.copyto(piece, 0, where=np.isnan(piece))
    return piece


def _gram_times(band: Band, basis: np.ndarray, measure: bool) -> tuple[np.ndarray, float]:
    totals, energy = [np.zeros((basis.shape[1], len(at)), basis.dtype) for at in band.places], 0.0
    for panel in band.product_panels():
        pieces = list(band.pieces(panel))
        product = times(pieces, basis).T
        for total, (_, piece) in zip(totals, pieces, strict=True):
            total += product @ piece
            energy += _energy(piece) if measure else 0
    return np.hstack(totals)[:, np.argsort(np.concatenate(band.places))], energy


def _energy(piece: np.ndarray | SparsePiece) -> float:
    if isinstance(piece, SparsePiece):
        return float(piece.squares(1).sum())
    lines = piece if piece.strides[1] == piece.itemsize else piece.T
    return float(np.vecdot(lines, lines).sum(dtype=float))


def _gram(band: Band) -> tuple[np.ndarray, None]:
    size = sum(map(len, band.places))
    total = np.zeros((size, size))
    for panel in band.panels(least_height=2 * size):
        rows = band.dense(panel)
        total += rows.T @ rows
    return total, None
