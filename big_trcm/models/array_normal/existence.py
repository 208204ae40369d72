"""Whether the likelihood has a maximum: from the shape beforehand, and as the fit goes.

The rule for the shape is that of Derksen, Makam and Walter (2022).
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from big_trcm.linalg.operators import Covariance, Dense
from big_trcm.models.array_normal.request import Request
from big_trcm.models.likelihood.lines import Lines
from big_trcm.models.likelihood.structures import POWERS, Estimate, Structure

CURE = "An L2 penalty cures that: pass structures='l2', or a dict that gives it to some axes"

# The least share of a line's variance that the other lines may leave unexplained.
_LEAST_OWN_VARIANCE = 1e-11


@dataclass(frozen=True)
class Maximum:
    """What holds for almost all complete data of a shape."""

    exists: bool
    unique: bool
    #: Whether the data are just enough, so that a mean fitted by likelihood would be too much.
    marginal: bool = False

    @classmethod
    def of_shape(cls, sizes: Sequence[int], n_samples: int) -> "Maximum":
        """For independent samples with a known mean, and a full covariance on each axis."""
        cells = n_samples * math.prod(sizes)
        surplus = cells + sum(
            (-1) ** count * math.gcd(*subset) ** 2
            for count in range(1, len(sizes) + 1)
            for subset in itertools.combinations(sizes, count)
        )
        shared = max(itertools.starmap(math.gcd, itertools.combinations(sizes, 2)), default=1)
        if surplus <= 0:
            return cls(surplus == 0, surplus == 0 and shared == 1, True)
        if n_samples == 1:
            unique = cells >= sum(size**2 - 1 for size in sizes)
        else:
            unique = shared == 1 or surplus > shared**2
        return cls(True, unique, not unique)


def checked_maximum(request: Request) -> Maximum:
    """Refuse a model whose likelihood has no bound.

    Positions along an axis that is not "full" count as samples. That is exact for "identity" and
    "diagonal", and necessary for the other structures, which all hold the identity.
    """
    sizes = list(request.shape)
    if request.design and request.replicates is not None:
        sizes[request.replicates] -= request.design.n_coefficients
    names = [name if size > 1 else "" for name, size in zip(request.names, sizes, strict=True)]
    full = [size for size, name in zip(sizes, names, strict=True) if name == "full"]
    n_samples = math.prod(sizes) // math.prod(full)
    if request.mean == "additive":
        _check_additive(request, names)
        n_samples -= len(full) == 1 and names.index("full") in request.mean_axes
    found = Maximum.of_shape(full, n_samples) if full else Maximum(True, True)
    if not found.exists:
        raise ValueError(
            f"The likelihood has no maximum for data of shape {request.shape} with the structures "
            f"{request.names} and mean={request.mean!r}: the data are too few, and the 'full' "
            f"covariances would become singular. {CURE}. Or use method='gibbs', replicates= an "
            "axis of independent samples, or simpler structures."
        )
    # When the full factors alone can whiten the data, they can also undo any other factor.
    others = set(names) - {"", "full", "identity", *POWERS}
    return Maximum(True, found.unique and not (found.marginal and others), found.marginal)


def _check_additive(request: Request, names: list[str]) -> None:
    long = [axis for axis, size in enumerate(request.shape) if size > 1]
    for axis, other in itertools.permutations(long if len(long) == 2 else [], 2):
        if names[axis] in ("full", "diagonal") and other in request.mean_axes:
            raise ValueError(
                f"The likelihood has no maximum: an additive mean can match any one line of a "
                f"matrix, whose variance along the {names[axis]!r} axis {request.dims[axis]!r} "
                f"then falls to zero. {CURE}. Or use method='gibbs', or mean='constant'."
            )


@dataclass(frozen=True, eq=False)
class Watched(Structure):
    """The ``inner`` structure of the axis ``dim``, stopped if its estimate becomes singular."""

    inner: Structure = field(kw_only=True)
    dim: Hashable = field(kw_only=True)

    def estimate(self, lines: Lines, previous: Covariance, rtol: float, seed: int) -> Estimate:
        try:
            found = self.inner.estimate(lines, previous, rtol, seed)
            assert isinstance(found.factor, Dense)
            inflation = (found.factor.matrix.diagonal() * found.factor.precision_diagonal()).max()
        except np.linalg.LinAlgError:
            inflation = np.inf
        if not inflation < 1 / _LEAST_OWN_VARIANCE:
            raise ValueError(
                f"The covariance of the axis {self.dim!r} became singular, so the likelihood has "
                "no maximum. Some of its slices are copies or sums of others, as after centering, "
                f"or gaps leave too little data. {CURE}."
            )
        return found
