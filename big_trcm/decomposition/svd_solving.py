"""The leading singular triplets of a tall matrix: choosing a route, and forming ``u``."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.linalg

from big_trcm.decomposition.svd_krylov import Krylov, Subspace, block_width, lanczos, relative_error
from big_trcm.decomposition.svd_matrix import Band, gram_bytes, times
from big_trcm.decomposition.svd_standardizing import Standardized
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.handles import Deferred, Shelf
from big_trcm.linalg.subspaces import leading_eigenpairs, orthonormalize, stable_signs

FIRST_RANK = 12
USUAL_PASSES = 6
#: What the QR factorization needs for each cell of a band's share of ``u``.
QR_BYTES = 24
_LEAST_SHARE = 1e-12


@dataclass(eq=False)
class Solver:
    """Finds the right singular vectors. ``wanted`` is a rank, or a share of the energy.

    Making one takes the first pass, which gives ``energy``, the sum of squares.
    """

    data: Standardized
    wanted: int | float
    rtol: float
    max_iter: int
    seed: int
    energy: float = field(init=False)

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)
        self._size = int(self.data.live_columns.sum())
        self._limit = min(self._size, int(self.data.live_rows.sum()))
        self._eps = float(np.finfo(self.data.matrix.dtype).eps)
        self._rank = min(FIRST_RANK, self._limit) if self.wanted < 1 else int(self.wanted)
        source = self.data.matrix.source
        self._stages = source.engine.stages
        room = 0 if source.sparse else source.engine.plan.budget - source.band_bytes
        # A job that resumes with more memory keeps to the route that it began on.
        self._room = min(self._stages.fixed("route", room), room)
        first = self._stages.once("first product", self._first_product)
        self._gram, self._block, self._image, self.energy, self._rng = first

    @property
    def is_sound(self) -> bool:
        """Whether the first pass met no gaps, and nothing near overflow or underflow."""
        return 1e-12 < self.energy < 1e30

    def solve(self) -> Subspace:
        """Exactly the wanted vectors. For a share, the rank doubles until it is reached."""
        found = self._converge(0)
        while self.wanted < 1:
            reached = np.cumsum(found.squares[: self._rank]) >= self.wanted * self.energy
            if reached.any() or self._rank == self._limit or found.n_iter >= self.max_iter:
                self._rank = int(reached.argmax()) + 1 if reached.any() else self._rank
                break
            self._rank = min(2 * self._rank, self._limit)
            self._block = self._widen(found.vectors)
            found = self._converge(found.n_iter)
        return replace(found, vectors=found.vectors[:, : self._rank])

    def embed(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors over the live columns, with zeros for the masked ones."""
        if self._size == len(self.data.live_columns):
            return vectors
        whole = np.zeros((len(self.data.live_columns), vectors.shape[1]))
        whole[self.data.live_columns] = vectors
        return whole

    def _first_product(self) -> tuple[Any, Any, Any, float, np.random.Generator]:
        """The Gram matrix, or else a random block and its image."""
        if self._gram_cost() <= USUAL_PASSES:
            gram = self._form_gram()
            return gram, None, None, float(np.trace(gram)), self._rng
        block = self._widen(np.empty((self._size, 0)))
        image, energy = self.data.matrix.gram_times(self.embed(block), measure=True)
        return None, block, image[self.data.live_columns], energy, self._rng

    def _converge(self, n_iter: int) -> Subspace:
        if self._gram is None:
            # On a flat spectrum, turn to the Gram matrix once as much has been spent without it.
            found = self._iterate(n_iter, self._gram_cost())
            if found.error <= self.rtol or found.n_iter >= self.max_iter:
                return found
            self._gram, n_iter = self._stages.once("Gram matrix", self._form_gram), found.n_iter + 1
        # The Gram matrix is no more exact than the data's type, and float32 takes half the time.
        squares, vectors = leading_eigenpairs(self._gram, self._rank, self.data.matrix.dtype)
        squares, vectors = squares.astype(float), orthonormalize(vectors.astype(float))
        error = relative_error(squares, 4 * self._eps * squares[0], self._eps, self.rtol)
        n_iter = max(n_iter, 1)
        if error <= self.rtol or n_iter >= self.max_iter:
            return Subspace(vectors, squares, error, n_iter)
        self._block = self._widen(vectors)
        return self._iterate(n_iter, math.inf)

    def _iterate(self, n_iter: int, most: float) -> Subspace:
        image, self._image = self._image, None
        with self._stages.stage("refining the subspace", (Krylov, Subspace)) as stage:
            found = lanczos(
                lambda block: self.data.matrix.gram_times(self.embed(block))[0][
                    self.data.live_columns
                ],
                self._block,
                image,
                self._rank,
                eps=self._eps,
                rtol=self.rtol,
                max_iter=math.ceil(min(most, self.max_iter - n_iter)),
                memory=self.data.matrix.source.engine.plan.budget // 2,
                rng=self._rng,
                stage=stage,
            )
        return replace(found, n_iter=n_iter + found.n_iter)

    def _gram_cost(self) -> float:
        return gram_cost(self.data.matrix.shape, block_width(self._rank, self._size), self._room)

    def _form_gram(self) -> np.ndarray:
        gram, live = self.data.matrix.gram(), self.data.live_columns
        return gram if live.all() else gram[np.ix_(live, live)]

    def _widen(self, vectors: np.ndarray) -> np.ndarray:
        n_more = block_width(self._rank, self._size) - vectors.shape[1]
        return orthonormalize(np.hstack([vectors, self._rng.standard_normal((self._size, n_more))]))


def gram_cost(shape: tuple[int, int], width: int, room: int) -> float:
    """The Gram matrix and its eigenvectors, in Lanczos passes with a block this wide."""
    n_rows, n_columns = shape
    if 2 * gram_bytes(n_columns) > room:
        return math.inf
    return n_columns * (1 + 4 * n_columns / n_rows) / (5 * width)


def triplets(data: Standardized, basis: np.ndarray) -> tuple[RowBlocks, np.ndarray, np.ndarray]:
    """``u``, ``s`` and ``v`` within a basis, from a blockwise QR factorization of ``A @ basis``.

    So ``u`` is orthonormal whatever the rank of ``A``, and ``A @ v`` is ``u * s``.
    """
    matrix, rank = data.matrix, basis.shape[1]
    rows = matrix.source.tiles.rows

    def project(kernel: Callable[..., Any]) -> tuple[Shelf, Any, Any]:
        shelf = matrix.source.engine.shelf(matrix.shape[0] * rank * matrix.dtype.itemsize)
        extra_bytes = QR_BYTES * rank * max(map(len, rows))
        shared = basis.astype(matrix.dtype), shelf
        return shelf, *matrix.sweep(
            kernel, *shared, by_row=[data.live_rows], label="projecting", extra_bytes=extra_bytes
        )

    shelf, gram, kept = project(_project)
    root = _safe_root(gram)
    if root is not None and _needs_no_turn(root, matrix.dtype):
        values, right = root.diagonal().copy(), np.eye(rank)
        turns = [1 / values] * len(rows)
    elif root is not None:
        left, values, right = np.linalg.svd(root)
        turns = [scipy.linalg.solve_triangular(root, left)] * len(rows)
    else:
        del shelf, kept  # Frees the first product before the second is made.
        shelf, _, notes = project(_factorize)
        kept, triangles = zip(*notes, strict=True)
        left, values, right = np.linalg.svd(np.vstack(triangles), full_matrices=False)
        turns = np.split(left, np.cumsum([len(triangle) for triangle in triangles])[:-1])
    v = basis @ right.T
    signs = stable_signs(v)
    handles = [
        Deferred(_turn, (part, turn, signs, data.live_rows[at]))
        for part, turn, at in zip(kept, turns, rows, strict=True)
    ]
    u = RowBlocks((matrix.shape[0], rank), matrix.dtype, rows, handles, (shelf,))
    return u, values, np.where(data.live_columns[:, None], v * signs, np.nan)


def _safe_root(gram: np.ndarray) -> np.ndarray | None:
    """The triangle of a QR factorization, if the vectors are so near orthogonal that it is exact.

    That holds unless the rank is deficient, and is several times as fast as Householder's way.
    """
    lengths = np.sqrt(gram.diagonal())
    if not lengths.min() > _LEAST_SHARE * lengths.max():
        return None
    cosines = gram / lengths / lengths[:, None]
    if np.abs(cosines).sum(axis=0).max() > 1.9:  # Otherwise no eigenvalue is below 0.1.
        return None
    return np.linalg.cholesky(cosines).T * lengths


def _needs_no_turn(root: np.ndarray, dtype: np.dtype) -> bool:
    """Whether the vectors of this triangle are in order, and orthogonal but for rounding."""
    lengths = root.diagonal()
    in_order = (lengths[:-1] >= lengths[1:]).all()
    return bool(in_order and np.abs(np.triu(root / lengths, 1)).max() < np.finfo(dtype).eps ** 0.8)


def _product(band: Band, live: np.ndarray, basis: np.ndarray) -> np.ndarray:
    product = np.empty((len(band), basis.shape[1]), basis.dtype)
    for panel in band.product_panels():
        product[panel] = times(list(band.pieces(panel)), basis)
    return product if live.all() else product[live]


def _project(band: Band, live: np.ndarray, basis: np.ndarray, shelf: Shelf) -> tuple[Any, Any]:
    product = _product(band, live, basis)
    exact = product.astype(float, copy=False)
    return exact.T @ exact, shelf.put(product)


def _factorize(band: Band, live: np.ndarray, basis: np.ndarray, shelf: Shelf) -> tuple[int, Any]:
    orthonormal, triangle = np.linalg.qr(_product(band, live, basis).astype(float, copy=False))
    return 0, (shelf.put(orthonormal.astype(basis.dtype, copy=False)), triangle)


def _turn(vectors: np.ndarray, turn: np.ndarray, signs: np.ndarray, live: np.ndarray) -> np.ndarray:
    """``turn`` is a matrix, or only its diagonal."""
    turn = (turn * signs).astype(vectors.dtype)
    turned = vectors * turn if turn.ndim == 1 else vectors @ turn
    if live.all():
        return turned
    block = np.full((len(live), len(signs)), np.nan, vectors.dtype)
    block[live] = turned
    return block
