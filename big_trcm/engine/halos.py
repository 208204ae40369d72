"""Blocks with halos: multiplying blocks of rows by a matrix that couples them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from big_trcm.engine.handles import Deferred, Handle, load


@dataclass(frozen=True, eq=False)
class Halo:
    """One block's rows of a square matrix: ``weights[i]`` meets the block ``sources[i]``."""

    sources: list[int]
    weights: list[Any]

    def product(self, handles: Sequence[Handle]) -> Deferred:
        """A handle to this block of ``matrix @ blocks``. It reads one source at a time."""
        return Deferred(_product, (self.weights, [handles[source] for source in self.sources]))


def halos(matrix: np.ndarray | scipy.sparse.csr_array, groups: Sequence[np.ndarray]) -> list[Halo]:
    """Cut a matrix along ``groups``, which cover its rows, leaving out the pieces that are zero."""
    order = np.concatenate(groups)
    edges = np.cumsum([0, *map(len, groups)])
    result = []
    for rows in groups:
        band = matrix[rows][:, order]
        touched = band.indices if scipy.sparse.issparse(band) else np.flatnonzero(band.any(axis=0))
        sources = np.unique(np.searchsorted(edges, touched, side="right") - 1).tolist()
        result.append(Halo(sources, [band[:, edges[i] : edges[i + 1]] for i in sources]))
    return result


def mean_halo(matrix: scipy.sparse.csr_array, groups: Sequence[np.ndarray]) -> float:
    """How many blocks the product reads for each, on average."""
    owners = np.empty(matrix.shape[0], np.intp)
    for number, rows in enumerate(groups):
        owners[rows] = number
    return float(np.mean([len(np.unique(owners[matrix[rows].indices])) for rows in groups]))


def _product(weights: list[Any], sources: list[Handle]) -> np.ndarray:
    total = weights[0] @ load(sources[0])
    for weight, source in zip(weights[1:], sources[1:], strict=True):
        total += weight @ load(source)
    return total
