"""Seeded operators and data that several test files share."""

import functools

import numpy as np
import scipy.sparse
from scipy.ndimage import gaussian_filter

from big_trcm.linalg.block_diagonal import BlockDiagonal
from big_trcm.linalg.operators import Dense, Diagonal, Identity, LowRankPlusDiagonal
from big_trcm.linalg.sparse_operators import InverseCholesky, SparsePrecision

KINDS = ["identity", "diagonal", "dense", "low rank", "cholesky", "precision", "blocks"]


def autoregressive(size, correlation):
    return correlation ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))


def operator_and_matrix(kind, size, seed=0):
    """An operator, and its matrix worked out without it."""
    rng = np.random.default_rng([seed, size])
    variances, order = rng.uniform(0.5, 2, size), rng.permutation(size)
    back = np.argsort(order)
    lower = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < 3 / size), -1) / 2
    factor = (lower + np.diag(variances))[back][:, back]
    match kind:
        case "identity":
            return Identity(size), np.eye(size)
        case "diagonal":
            return Diagonal(variances), np.diag(variances)
        case "dense":
            matrix = autoregressive(size, 0.8) * np.outer(variances, variances)
            return Dense(matrix), matrix
        case "low rank":
            loadings = rng.normal(size=(size, 3))
            matrix = loadings @ loadings.T + np.diag(variances)
            return LowRankPlusDiagonal(loadings, variances), matrix
        case "cholesky":
            operator = InverseCholesky(scipy.sparse.csr_array(factor), order)
            return operator, np.linalg.inv(factor.T @ factor)
        case "precision":
            precision = factor.T @ factor
            return SparsePrecision(scipy.sparse.csr_array(precision)), np.linalg.inv(precision)
    members, blocks, matrix = np.array_split(order[1:], 2), [], np.eye(size)
    for at, inner in zip(members, ["cholesky", "dense"], strict=True):
        block, matrix[np.ix_(at, at)] = operator_and_matrix(inner, len(at), seed)
        blocks.append(block)
    return BlockDiagonal(size, tuple(members), tuple(blocks)), matrix


def dense_conditional_mean(x, matrices, mean=0.0):
    """The textbook formula, on the whole Kronecker product."""
    covariance = functools.reduce(np.kron, matrices)
    residuals = (x - mean).ravel()
    gaps = np.isnan(residuals)
    weights = np.linalg.solve(covariance[np.ix_(~gaps, ~gaps)], residuals[~gaps])
    residuals[gaps] = covariance[np.ix_(gaps, ~gaps)] @ weights
    return residuals.reshape(x.shape) + mean


def hide(truth, share=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(truth.shape) < share, np.nan, truth)


def rmse(filled, truth, gappy):
    return np.sqrt(np.mean((np.asarray(filled) - truth)[np.isnan(gappy)] ** 2))


def smooth_field(side, n_times, seed=0, noise=0.05):
    """A field of unit variance, smooth in space and independent in time: (side, side, time)."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=(side, side, n_times)), (2, 2, 0))
    return field / field.std() + noise * rng.normal(size=field.shape)


def low_rank(n_rows, n_columns, rank=3, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(n_rows, rank)) @ rng.normal(size=(rank, n_columns))
    return signal + noise * rng.normal(size=signal.shape)
