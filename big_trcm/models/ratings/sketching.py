"""A few cheap passes of subspace iteration, on two matrices at once.

The ratings less their biases give the first loadings. The pattern of who rated what gives every
line a *footprint*. A line's *features*, which set its prior mean, are the sum of its partners'
footprints over the root of its count, after a constant and the logarithm of that count.
"""

from dataclasses import dataclass

import numpy as np

from big_trcm.engine.handles import Kept, Shelf
from big_trcm.engine.passes import Engine
from big_trcm.linalg.sums import add_each
from big_trcm.models.ratings.kernels import (
    add_products,
    add_totals,
    padded,
    remove_biases,
    writable,
)
from big_trcm.models.ratings.tiles import Tile, Tiling, span_of, with_features, within

N_COUNT_FEATURES = 2

N_PASSES = 3
# For the start only: lines with few ratings count as if they had this many more.
_DAMPING = 10.0


@dataclass(frozen=True, eq=False)
class Sketch:
    """The short side's start, ``(bias, loadings)``, with its features and footprints.

    A long line's footprint is the sum of its partners' times ``to_long_footprint``.
    """

    means: np.ndarray
    features: np.ndarray
    footprints: np.ndarray
    to_long_footprint: np.ndarray


def sketch(
    engine: Engine, tiling: Tiling, rank: int, n_footprints: int, seed: int, peak_bytes: int
) -> tuple[Tiling, Sketch]:
    """Also returns the tiles with the features of their lines."""
    long_counts, counts = tiling.counts
    biases = (tiling.short_totals / (counts + _DAMPING)).astype(np.float32)
    scales = [(counts[:, None] + _DAMPING) ** -0.5, counts[:, None] ** -0.5]
    rng = np.random.default_rng([seed, 1])
    bases = [rng.standard_normal((len(counts), width)) for width in (rank, n_footprints)]
    shelf = engine.shelf(4 * len(long_counts) * (N_COUNT_FEATURES + n_footprints))
    for remaining in reversed(range(N_PASSES)):
        tables = [_table(scale * basis) for scale, basis in zip(scales, bases, strict=True)]
        passing = engine.shelf(sum(table.nbytes for table in tables))
        shared = (biases, *map(passing.put, tables), n_footprints, None if remaining else shelf)
        tasks = [(band, long_counts[span_of(band)], *shared) for band in tiling.bands]
        *products, features = engine.reduce(
            _multiply, tasks, add_each, label="sketching ratings", peak_bytes=peak_bytes
        )
        images = [
            scale * product[:, : basis.shape[1]]
            for scale, product, basis in zip(scales, products, bases, strict=True)
        ]
        whiteners = [_whitener(image) for image in images]
        bases = [image @ turn for image, (turn, _) in zip(images, whiteners, strict=True)]

    loadings = scales[0] * bases[0]
    loadings /= np.sqrt(np.maximum(counts @ loadings**2 / counts.sum(), 1e-30))
    # The image holds the squares of the singular values. Features should hold them once.
    turn, norms = whiteners[1]
    to_long_footprint = turn * np.sqrt(norms)
    short_features = line_features(products[1][:, :n_footprints] @ to_long_footprint, counts)
    found = Sketch(
        np.column_stack([biases, loadings]),
        short_features,
        tables[1][:, :n_footprints],
        to_long_footprint,
    )
    return with_features(tiling, iter(features), shelf), found


def line_features(footprint_sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    features = np.ones((len(counts), N_COUNT_FEATURES + footprint_sums.shape[1]), np.float32)
    features[:, 1] = np.log(counts)
    roots = np.sqrt(counts, dtype=np.float32)
    np.divide(footprint_sums, roots[:, None], out=features[:, N_COUNT_FEATURES:])
    return features


def _table(basis: np.ndarray) -> np.ndarray:
    table = np.zeros((len(basis), padded(basis.shape[1])), np.float32)
    table[:, : basis.shape[1]] = basis
    return table


def _whitener(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that makes the columns orthonormal, and the singular values that it divides by.

    Directions that hold only rounding become zero.
    """
    squares, vectors = np.linalg.eigh(image.T @ image)
    vectors = vectors * np.where(vectors.sum(axis=0) < 0, -1, 1)
    real = squares > 1e-10 * squares.max(initial=0)
    norms = np.sqrt(np.where(real, squares, 1))
    return vectors * real / norms, norms


def _multiply(
    band: list[Tile],
    counts: np.ndarray,
    short_biases: np.ndarray,
    loadings: np.ndarray,
    footprints: np.ndarray,
    n_footprints: int,
    shelf: Shelf | None,
) -> tuple[np.ndarray, np.ndarray, list[Kept]]:
    """A band's shares of RᵀDR @ loadings and AᵀA @ footprints, for residuals R and pattern A."""
    short_biases, loadings, footprints = map(writable, (short_biases, loadings, footprints))
    residual_image, pattern_image = np.zeros_like(loadings), np.zeros_like(footprints)
    features = []
    for tile, lines in within(band):
        own = counts[lines]
        by_long, by_short = ([s.load() for s in side] for side in (tile.by_long, tile.by_short))
        starts, partners, _ = by_long[0]
        residuals = remove_biases(*by_long[0], np.zeros(len(own), np.float32), short_biases)
        totals = np.zeros(len(own))
        add_totals(starts, residuals, totals)
        biases = (totals / (own + _DAMPING)).astype(np.float32)

        scores = np.zeros((len(own), loadings.shape[1]), np.float32)
        residuals = remove_biases(*by_long[0], biases, short_biases)
        add_products(starts, partners, residuals, loadings, scores)
        scores /= (own[:, None] + _DAMPING).astype(np.float32)
        residuals = remove_biases(*by_short[0], short_biases, biases)
        add_products(*by_short[0][:2], residuals, scores, residual_image)

        sums = np.zeros((len(own), footprints.shape[1]), np.float32)
        ones = np.ones(own.sum(), np.float32)
        for starts, partners, _ in by_long:
            add_products(starts, partners, ones, footprints, sums)
        for starts, partners, _ in by_short:
            add_products(starts, partners, ones, sums, pattern_image)
        if shelf is not None:
            features.append(shelf.put(line_features(sums[:, :n_footprints], own)))
    return residual_image, pattern_image, features
