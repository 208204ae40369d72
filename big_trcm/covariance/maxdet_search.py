"""Each line's most correlated earlier lines, found on a sketch of the observations.

The sketch adds the observations, with random signs, into at most 1,024 sums, and is rounded to
whole numbers whose products float32 holds exactly. So the neighbors depend on the positions and
the seed, but not on how the lines fall into panels.
"""

import numpy as np

from big_trcm.covariance.edge_search import EdgeSearch
from big_trcm.covariance.maxdet import families, no_neighbors
from big_trcm.covariance.neighbors import keep_strongest
from big_trcm.covariance.standardizing import standardize
from big_trcm.engine.blocks import RowBlocks, cache, regroup, split_rows
from big_trcm.engine.handles import Handle, Kept, Shelf, load
from big_trcm.engine.pairs import Band, Workspace, select_rows
from big_trcm.linalg.compiled import compiled

_WIDTH = 1024
# The length of a sketched line. Its square is below 2²⁴, also after rounding.
_NORM = 4000


def find_families(
    search: EdgeSearch, columns: np.ndarray, members: np.ndarray, alpha: float, seed: int
) -> np.ndarray:
    """The `families` of ``members``, each with its best among those before it.

    ``columns`` holds the position of each observation of the bands.
    """
    engine = search.engine
    sketch = _sketch(search, columns, members, alpha, seed)
    height = max(len(band.rows) for band in search.bands)
    sketch = regroup(engine, sketch, split_rows(members, height))
    sketch = cache(engine, sketch)
    # The longest tasks go first.
    tasks = [(list(sketch.handles[:count]),) for count in range(len(sketch.rows), 0, -1)]
    peak_bytes = 4 * height * (height + 2 * sketch.shape[1])
    found = engine.map(_best_for_last, tasks, label="finding neighbors", peak_bytes=peak_bytes)
    neighbors, products = map(np.concatenate, zip(*list(found)[::-1], strict=True))
    return families(members, neighbors, products / _NORM**2)


def _sketch(
    search: EdgeSearch, columns: np.ndarray, members: np.ndarray, alpha: float, seed: int
) -> RowBlocks:
    rng, length = np.random.default_rng([seed, 1]), len(columns)
    place = np.argsort(np.argsort(columns))
    width = min(length, _WIDTH)
    buckets, signs = rng.permutation(length)[place] % width, rng.choice([-1.0, 1.0], length)[place]
    wanted = np.zeros(len(search.scale), bool)
    wanted[members] = True
    bands = select_rows(search.bands, wanted)
    # Correlations are those of S + αI, in which a line of little variance counts for little.
    norms = search.scale / np.sqrt(search.scale**2 + alpha)
    norms *= _NORM / norms[members].max()
    shelf = search.engine.shelf(4 * len(members) * width)
    tasks = [
        (band, search.moments[band.rows], norms[band.rows], buckets, signs, shelf) for band in bands
    ]
    peak_bytes = max(search.peak_bytes, 24 * width * max(len(band.rows) for band in bands))
    kept = search.engine.map(_sketch_band, tasks, label="sketching", peak_bytes=peak_bytes)
    rows = [band.rows for band in bands]
    return RowBlocks((len(wanted), width), np.dtype(np.float32), rows, list(kept), (shelf,))


def _sketch_band(
    band: Band,
    moments: np.ndarray,
    norms: np.ndarray,
    buckets: np.ndarray,
    signs: np.ndarray,
    shelf: Shelf,
) -> Kept:
    sums, start, workspace = np.zeros((len(norms), buckets.max() + 1)), 0, Workspace()
    for tile in band:
        scores = standardize(tile, moments, workspace.empty("scores", tile.shape, float))
        _scatter(scores, buckets[start:], signs[start:], sums)
        start += tile.shape[1]
    lengths = np.linalg.norm(sums, axis=1)
    sums *= (norms / np.where(lengths > 0, lengths, np.inf))[:, None]
    return shelf.put(np.rint(sums).astype(np.float32))


def _best_for_last(panels: list[Handle]) -> tuple[np.ndarray, np.ndarray]:
    last, first, workspace = load(panels[-1]), 0, Workspace()
    neighbors, strengths = no_neighbors(len(last))
    for index, panel in enumerate(map(load, panels), 1):
        products = workspace.empty("products", (len(panel), len(last)), np.float32)
        np.matmul(panel, last.T, out=products)
        keep_strongest(products, first, neighbors, strengths, index == len(panels))
        first += len(panel)
    return neighbors, strengths


@compiled
def _scatter(scores: np.ndarray, buckets: np.ndarray, signs: np.ndarray, sums: np.ndarray) -> None:
    for i in range(len(scores)):
        for k in range(scores.shape[1]):
            sums[i, buckets[k]] += signs[k] * scores[i, k]
