"""How far an iteration moved the covariances, in a measure that has no units."""

from collections.abc import Sequence

import numpy as np

from big_trcm.linalg.operators import Covariance


def relative_change(before: Sequence[Covariance], after: Sequence[Covariance]) -> float:
    """How far the factors moved, along a few fixed directions of both large and small variance."""
    changes = [0.0]
    for old, new in zip(before, after, strict=True):
        white = np.random.default_rng(0).normal(size=(old.size, 4))
        for probes in (white, old.matmul(white)):
            pulled = old.solve(probes)
            moved = new.solve(probes) - pulled
            changes.append(np.sqrt(np.vdot(moved, old.matmul(moved)) / np.vdot(pulled, probes)))
    return float(max(changes))
