"""Damping outlying cells, by one Newton step of an M-estimator from least squares."""

import numpy as np

#: In standard deviations. At this width the step costs Gaussian noise about 2% in variance.
_WIDTH = 2.5


def damped(
    innovations: np.ndarray, precisions: np.ndarray, variances: np.ndarray, n_gaps: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's pull on the fit, and the factor by which the step changes its row's variance.

    ``innovations`` are the residuals times their precision matrix, and are zero at gaps.
    ``precisions`` is that matrix's diagonal, and ``variances`` are those of the whitened rows.
    """
    squares = innovations**2
    squares /= np.maximum(precisions, 1e-9)
    total = squares.sum(axis=1) + 1e-300
    # No cell holds more than its row, even where rounding has left the variance at nothing.
    widths = _WIDTH**2 * np.maximum(variances, total / squares.shape[1] ** 2)[:, None]
    weights = squares + widths
    np.divide(widths, weights, out=weights)
    kept, roots = np.vecdot(squares, weights) / total, np.sqrt(weights, out=squares)
    slopes = (np.vecdot(weights, roots) - n_gaps) / np.maximum(squares.shape[1] - n_gaps, 1)
    roots *= innovations
    roots /= slopes[:, None]
    return roots, kept / slopes**2
