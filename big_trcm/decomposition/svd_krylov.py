"""Block Lanczos on ``A.T @ A``, restarted so that squaring costs no accuracy.

A product with a vector ``q`` errs by about ``eps * s[0] * |A q|``, which drowns small singular
values while every vector of the basis has a share of the large ones. Restarting from the Ritz
vectors sorts the basis by size, and then each value is good to ``eps * s[0]``.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from big_trcm.engine.stages import Stage
from big_trcm.linalg.subspaces import orthonormalize

_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 10
_ALWAYS_AVAILABLE = 2**27
_SAFETY = 2
# A null vector keeps a residual of a few roundings however long the iteration runs. So an error
# that has been down to so many roundings so many times is accepted.
_ROUNDINGS, _PATIENCE = 4, 4


@dataclass(frozen=True, eq=False)
class Subspace:
    """Orthonormal vectors, their squared singular values, and the estimated relative error of the
    wanted singular values. There may be more vectors than were wanted."""

    vectors: np.ndarray
    squares: np.ndarray
    error: float
    n_iter: int


@dataclass(frozen=True, eq=False)
class Krylov:
    """The basis since the last restart, which may grow to ``room`` vectors, and the next block."""

    basis: np.ndarray
    images: np.ndarray
    projected: np.ndarray
    block: np.ndarray
    room: int
    n_iter: int
    n_close: int


def block_width(rank: int, size: int) -> int:
    """A wide block costs little beside reading the data, and saves whole passes."""
    return min(size, 16 * -(-(rank + max(rank // 2, 20)) // 16))


def basis_width(size: int, width: int, memory: int) -> int:
    """How many vectors, with their images, are kept before a restart."""
    n_blocks = max(memory, _ALWAYS_AVAILABLE) // (16 * size * width)
    return min(size, width * min(max(n_blocks, _FEWEST_BLOCKS), _MOST_BLOCKS))


def relative_error(
    squares: np.ndarray, slack: np.ndarray | float, eps: float, rtol: float
) -> float:
    """The worst effect of ``slack`` in the squares on a singular value, beyond ``eps * s[0]``."""
    values = np.sqrt(squares)
    errors = (np.sqrt(squares + slack) - values) / (values + eps * values[0] / rtol + 1e-300)
    return float(errors.max())


def lanczos(
    multiply: Callable[[np.ndarray], np.ndarray],
    block: np.ndarray,
    image: np.ndarray | None,
    rank: int,
    *,
    eps: float,
    rtol: float,
    max_iter: int,
    memory: int,
    rng: np.random.Generator,
    stage: Stage,
) -> Subspace:
    """Iterate from an orthonormal ``block``, whose ``image`` under `multiply` may be known."""
    size, width = block.shape
    room = basis_width(size, width, memory)
    kept, rng.bit_generator.state = stage.restore((None, rng.bit_generator.state))
    if isinstance(kept, Subspace):
        return kept
    room, end, first = (kept.room, len(kept.projected), kept.n_iter + 1) if kept else (room, 0, 1)
    basis, images = np.empty((room, size)).T, np.empty((room, size)).T
    projected, n_close = np.zeros((room, room)), kept.n_close if kept else 0
    if kept:
        basis[:, :end], images[:, :end] = kept.basis, kept.images
        projected[:end, :end], block, image, kept = kept.projected, kept.block, None, None
    # A run that had no room for the Gram matrix may have gone past this one's limit.
    for n_iter in range(first, max(first, max_iter) + 1):
        image = multiply(block) if image is None else image
        start, end = end, end + block.shape[1]
        basis[:, start:end], images[:, start:end] = block, image
        overlaps = basis[:, :end].T @ image
        projected[start:end, :end] = overlaps.T
        outside = image - basis[:, :end] @ overlaps
        squares, mix, sizes = _ritz(projected[:end, :end], width, eps)

        wanted, last = squares[:rank], mix[start:end, :rank]
        residuals = np.sqrt(np.abs(np.diag(last.T @ (outside.T @ outside) @ last)))
        slack = _SAFETY * _truncation(wanted, residuals, squares[-1])
        spread = np.linalg.norm(sizes[:, None] * mix[:, :rank], axis=0)
        excess = np.maximum(spread - 4 * np.sqrt(wanted), 0)
        noise = eps * np.sqrt(squares[0]) * excess
        n_close += relative_error(wanted, np.maximum(slack, noise), _ROUNDINGS * eps, rtol) <= rtol
        floor = eps if n_close < _PATIENCE else _ROUNDINGS * eps
        error, rounding = (relative_error(wanted, each, floor, rtol) for each in (slack, noise))
        # One block of random vectors says nothing about what lies outside it.
        trusted = n_iter > 1 or end == size
        done = n_iter >= max_iter or (trusted and max(error, rounding) <= rtol)
        if done or end == room or (start and rounding > max(rtol, error / 100)):
            block, end = orthonormalize(images[:, :end] @ mix), 0
            if done:
                break
        else:
            block = _extend(
                basis[:, :end], outside[:, : room - end] if room == size else outside, rng
            )
        image = None
        used = basis[:, :end], images[:, :end], projected[:end, :end]
        stage.keep((Krylov(*used, block, room, n_iter, n_close), rng.bit_generator.state))
    found = Subspace(block, squares, max(error, rounding) if trusted else 1.0, n_iter)
    stage.keep((found, rng.bit_generator.state), last=True)
    return found


def _ritz(lower: np.ndarray, count: int, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Leading eigenpairs from a lower triangle, and the square roots of its diagonal."""
    diagonal = np.abs(np.diag(lower))
    sizes = np.sqrt(np.maximum(diagonal, eps**2 * diagonal.max() + 1e-300))
    squares, vectors = np.linalg.eigh(lower)
    if squares[-count] > 1e-9 * squares[-1]:
        return squares[::-1][:count], vectors[:, ::-1][:, :count], sizes
    # Small eigenvalues are lost in `eigh`, but survive in the SVD of a scaled square root.
    squares, vectors = np.linalg.eigh(np.tril(lower) / sizes / sizes[:, None])
    _, values, rows = np.linalg.svd(np.sqrt(np.maximum(squares, 0))[:, None] * vectors.T * sizes)
    return values[:count] ** 2, rows[:count].T, sizes


def _truncation(squares: np.ndarray, residuals: np.ndarray, beyond: float) -> np.ndarray:
    """How far each square may still rise after the last power step, which costs no pass.

    That is ``r² / gap``, or ``r`` if the gap to the values ``beyond`` the block is too narrow.
    """
    gaps = np.maximum(squares - beyond, residuals) + 1e-300
    damping = np.minimum((beyond + residuals) / (squares + 1e-300), 1)
    return residuals * (residuals / gaps) * damping**2


def _extend(basis: np.ndarray, outside: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An orthonormal block for what lies outside the basis; random where nothing does."""
    block = outside / (np.linalg.norm(outside, axis=0) + 1e-300)
    block -= basis @ (basis.T @ block)
    gram = block.T @ block
    if np.linalg.eigvalsh(gram)[0] > 1e-10:
        block = _cholesky_qr(block, gram)
    else:
        block += 1e-13 * rng.standard_normal(block.shape)
        block = orthonormalize(block - basis @ (basis.T @ block))
    block -= basis @ (basis.T @ block)
    return _cholesky_qr(block, block.T @ block)


def _cholesky_qr(block: np.ndarray, gram: np.ndarray) -> np.ndarray:
    return block @ np.linalg.inv(np.linalg.cholesky(gram)).T
