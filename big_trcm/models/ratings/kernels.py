"""Compiled loops: sums over the ratings of each line, and the posteriors that follow from them.

A line (a row or a column) is the vector z = (1, bias, loadings). Its *moments* are the upper
triangle of E[zzᵀ], packed row by row, times its noise precision. Its *sums* run over its ratings
y: the partners' moments, then y times their first row, then y² times their first entry.
Widths are padded to whole vector registers.
"""

import numpy as np

from big_trcm.linalg.compiled import compiled

#: A line's noise scale is shrunk to 1 as if by this many ratings.
PSEUDO_COUNT = 20.0

_REGISTER = 8
# Lines are solved side by side, one in each lane, so that every step is a vector operation.
_LANES = 64


def writable(values: np.ndarray) -> np.ndarray:
    """What reaches a worker may be read-only, for which each kernel would be compiled again."""
    return np.require(values, requirements="W")


@compiled
def padded(width: int) -> int:
    return -(-width // _REGISTER) * _REGISTER


@compiled
def moments_width(size: int) -> int:
    return padded(size * (size + 1) // 2)


@compiled
def sums_width(size: int) -> int:
    return moments_width(size) + padded(size) + _REGISTER


@compiled
def _add_rows(
    table: np.ndarray, rows: np.ndarray, weights: np.ndarray, start: int, stop: int, out: np.ndarray
) -> None:
    """out += weights[start:stop] @ table[rows[start:stop], :len(out)]"""
    at = start
    # Eight rows at once keep eight reads in flight, and write `out` an eighth as often.
    while at + 8 <= stop:
        a, b, c, d = table[rows[at]], table[rows[at + 1]], table[rows[at + 2]], table[rows[at + 3]]
        e, f = table[rows[at + 4]], table[rows[at + 5]]
        g, h = table[rows[at + 6]], table[rows[at + 7]]
        wa, wb, wc, wd = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
        we, wf, wg, wh = weights[at + 4], weights[at + 5], weights[at + 6], weights[at + 7]
        for k in range(len(out)):
            half = wa * a[k] + wb * b[k] + wc * c[k] + wd * d[k]
            out[k] += half + we * e[k] + wf * f[k] + wg * g[k] + wh * h[k]
        at += 8
    for last in range(at, stop):
        a, wa = table[rows[last]], weights[last]
        for k in range(len(out)):
            out[k] += wa * a[k]


@compiled
def add_products(
    starts: np.ndarray,
    partners: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
) -> None:
    """out += (the CSR matrix of these weights) @ table"""
    for line in range(len(out)):
        if starts[line] < starts[line + 1]:
            _add_rows(table, partners, weights, starts[line], starts[line + 1], out[line])


@compiled
def remove_biases(
    starts: np.ndarray, partners: np.ndarray, values: np.ndarray, own: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """The values of a CSR matrix, less the biases of their lines and of their partners."""
    residuals = np.empty_like(values)
    for line in range(len(own)):
        for at in range(starts[line], starts[line + 1]):
            residuals[at] = values[at] - own[line] - other[partners[at]]
    return residuals


@compiled
def add_totals(starts: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
    for line in range(len(totals)):
        for at in range(starts[line], starts[line + 1]):
            totals[line] += values[at]


@compiled
def add_sums(
    starts: np.ndarray,
    partners: np.ndarray,
    values: np.ndarray,
    moments: np.ndarray,
    size: int,
    sums: np.ndarray,
) -> None:
    """Add the ratings of a CSR matrix to the ``sums`` of its lines."""
    first, second = moments_width(size), moments_width(size) + padded(size)
    ones = np.ones(8 * _REGISTER, np.float32)
    for line in range(len(sums)):
        # In short runs, the first row of each partner is still in cache for the second product.
        for start in range(starts[line], starts[line + 1], len(ones)):
            stop = min(start + len(ones), starts[line + 1])
            _add_rows(moments, partners[start:stop], ones, 0, stop - start, sums[line, :first])
            _add_rows(moments, partners, values, start, stop, sums[line, first:second])
            squares = np.float32(0)
            for at in range(start, stop):
                squares += values[at] * values[at] * moments[partners[at], 0]
            sums[line, second] += squares


@compiled
def _unpack(sums: np.ndarray, gram: np.ndarray) -> None:
    """Fill the upper triangle of Σ E[ξξᵀ], with ξ = (bias − y, 1, loadings) of the partners.

    A residual is then −ξ·z.
    """
    size, lanes = len(gram), len(sums)
    at = 0
    for r in range(size):
        for c in range(r, size):
            row, column = (1 - r if r < 2 else r), (1 - c if c < 2 else c)
            target = gram[min(row, column), max(row, column)]
            for lane in range(lanes):
                target[lane] = sums[lane, at]
            at += 1
    first = moments_width(size)
    for lane in range(lanes):
        gram[0, 0, lane] += sums[lane, first + padded(size)] - 2 * sums[lane, first + 1]
        gram[0, 1, lane] -= sums[lane, first]
        for c in range(2, size):
            gram[0, c, lane] -= sums[lane, first + c]


@compiled
def _sweep(system: np.ndarray, lanes: int) -> None:
    """Turn the upper triangle of [[·, hᵀ], [h, A]] into that of [[·, (A⁻¹h)ᵀ], [A⁻¹h, −A⁻¹]]."""
    size = len(system)
    column = np.empty((size, _LANES), np.float32)
    ratio = np.empty((size, _LANES), np.float32)
    inverse = np.empty(_LANES, np.float32)
    for pivot in range(1, size):
        for lane in range(lanes):
            inverse[lane] = np.float32(1) / system[pivot, pivot, lane]
        for r in range(size):
            source = system[min(r, pivot), max(r, pivot)]
            for lane in range(lanes):
                column[r, lane] = source[lane]
                ratio[r, lane] = source[lane] * inverse[lane]
        for r in range(size):
            for c in range(np.uint64(r), np.uint64(size)):
                for lane in range(lanes):
                    system[r, c, lane] -= ratio[r, lane] * column[c, lane]
        for r in range(size):
            target = system[min(r, pivot), max(r, pivot)]
            for lane in range(lanes):
                target[lane] = ratio[r, lane]
        for lane in range(lanes):
            system[pivot, pivot, lane] = -inverse[lane]


@compiled
def solve_lines(
    sums: np.ndarray,
    counts: np.ndarray,
    precisions: np.ndarray,
    noise: float,
    prior_precision: np.ndarray,
    prior_pulls: np.ndarray,
    partner: np.ndarray,
    moments: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The posterior of each line given its sums, and then its noise precision.

    ``prior_pulls`` are the prior means times ``prior_precision``. Fills ``moments``, and returns
    the means; the new precisions; each covariance's inner product with ``partner``; the expected
    sums of squared residuals, weighted by the partners' precisions; and the covariances' sum.
    """
    n, size = len(sums), len(prior_precision) + 1
    means = np.empty((n, size - 1), np.float32)
    updated = np.empty(n, np.float32)
    spreads, misfits = np.zeros(n, np.float32), np.zeros(n, np.float32)
    covariance = np.zeros((size, size))
    gram = np.empty((size, size, _LANES), np.float32)
    system = np.zeros((size, size, _LANES), np.float32)
    weight = np.empty(_LANES, np.float32)
    for start in range(0, n, _LANES):
        lanes = min(_LANES, n - start)
        block = slice(start, start + lanes)
        _unpack(sums[block], gram)
        for lane in range(lanes):
            weight[lane] = precisions[start + lane] / noise
        for r in range(1, size):
            for lane in range(lanes):
                pull = prior_pulls[start + lane, r - 1]
                system[0, r, lane] = pull - weight[lane] * gram[0, r, lane]
            for c in range(r, size):
                # A trace of jitter keeps what rounding did to the sums positive definite.
                prior, jitter = prior_precision[r - 1, c - 1], np.float32(1 + 2e-6 * (r == c))
                for lane in range(lanes):
                    system[r, c, lane] = prior + jitter * weight[lane] * gram[r, c, lane]
        _sweep(system, lanes)

        system[0, 0] = 1
        spread, misfit = spreads[block], misfits[block]
        for r in range(size):
            for c in range(r, size):
                times = np.float32(1 if r == c else 2)
                if r > 0:
                    total, reach = np.float32(0), times * partner[r - 1, c - 1]
                    for lane in range(lanes):
                        total -= system[r, c, lane]
                        spread[lane] -= reach * system[r, c, lane]
                        product = system[0, r, lane] * system[0, c, lane]
                        system[r, c, lane] = product - system[r, c, lane]
                    covariance[r, c] += total
                    covariance[c, r] = covariance[r, c]
                for lane in range(lanes):
                    misfit[lane] += times * gram[r, c, lane] * system[r, c, lane]
        for lane in range(lanes):
            line = start + lane
            misfits[line] = max(misfits[line], 0)
            updated[line] = (PSEUDO_COUNT + counts[line]) / (PSEUDO_COUNT + misfits[line] / noise)
            for c in range(1, size):
                means[line, c - 1] = system[0, c, lane]
        _pack(system, updated[block], moments[block])
    return means, updated, spreads, misfits, covariance[1:, 1:]


@compiled
def _pack(second_moments: np.ndarray, precisions: np.ndarray, moments: np.ndarray) -> None:
    at = 0
    for r in range(len(second_moments)):
        for c in range(r, len(second_moments)):
            for lane in range(len(moments)):
                moments[lane, at] = precisions[lane] * second_moments[r, c, lane]
            at += 1
    moments[:, at:] = 0
