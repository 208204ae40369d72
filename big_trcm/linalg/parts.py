"""Taking an operator apart into groups of lines that are independent of each other."""

import itertools
from typing import TypeAlias

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Covariance, Dense, Diagonal, Identity
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

#: The numbers of some lines, and their covariance.
Part: TypeAlias = tuple[np.ndarray, Covariance]


def components(covariance: Covariance) -> np.ndarray:
    """A number from 0 for each line. Lines with different numbers are independent."""
    match covariance:
        case Identity() | Diagonal():
            return np.arange(covariance.size)
        case InverseCholesky(matrix) | SparsePrecision(matrix):
            return connected_components(matrix != 0, directed=False)[1].astype(np.intp)
        case Dense(matrix) if not np.all(matrix[0]):
            linked = scipy.sparse.csr_array(matrix != 0)
            return connected_components(linked, directed=False)[1].astype(np.intp)
        case BlockDiagonal():
            labels, alone = np.empty(covariance.size, np.intp), covariance.ungrouped()
            labels[alone], count = np.arange(len(alone)), len(alone)
            for members, block in covariance.groups():
                labels[members] = count + components(block)
                count = labels[members].max() + 1
            return labels
    return np.zeros(covariance.size, np.intp)


def independent_parts(covariance: Covariance, bundle: int) -> list[Part]:
    """Parts that cover the lines. Each is diagonal, or one component, or a bundle of components
    with at most ``bundle`` lines in all."""
    match covariance:
        case BlockDiagonal():
            return [
                (members[within], part)
                for members, block in all_groups(covariance)
                for within, part in independent_parts(block, bundle)
            ]
        case Dense(matrix) | InverseCholesky(matrix) | SparsePrecision(matrix):
            order, edges = _bundles(components(covariance), bundle)
            if len(edges) > 2:
                sparse = scipy.sparse.issparse(matrix)
                matrix = (scipy.sparse.csr_array(matrix) if sparse else matrix)[order][:, order]
                spans = itertools.starmap(slice, itertools.pairwise(edges))
                if not isinstance(covariance, InverseCholesky):
                    return [(order[at], type(covariance)(matrix[at, at])) for at in spans]
                ranks = np.argsort(covariance.order)[order]
                return [
                    (order[at], InverseCholesky(matrix[at, at], np.argsort(ranks[at])))
                    for at in spans
                ]
    return [(np.arange(covariance.size), covariance)]


def all_groups(covariance: BlockDiagonal) -> list[Part]:
    """The groups, and one more for the lines that are in none."""
    alone = covariance.ungrouped()
    parts = [*covariance.groups(), (alone, Identity(len(alone)))]
    return [(np.asarray(members), block) for members, block in parts if len(members)]


def _bundles(labels: np.ndarray, most: int) -> tuple[np.ndarray, list[int]]:
    """The lines by component, smallest first, and where to cut that order."""
    sizes = np.bincount(labels)
    edges, end = [0], 0
    for size in np.sort(sizes).tolist():
        if end > edges[-1] and end + size - edges[-1] > most:
            edges.append(end)
        end += size
    return np.lexsort((labels, sizes[labels])), [*edges, end]
