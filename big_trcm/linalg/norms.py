"""Rows as directions, whose products are correlations."""

import numpy as np


def unit_rows(samples: np.ndarray) -> np.ndarray:
    """A float32 copy whose rows have length one, or zero."""
    rows = np.array(samples, np.float32, order="C")
    rows /= np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-15)[:, None]
    return rows
