"""The model that a user asks for, checked against the data's shape and labels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from big_trcm.data.inputs import Labelled
from big_trcm.data.matrix import axis_number
from big_trcm.linalg.checking import is_count, is_positive
from big_trcm.models.array_normal.covariates import Design, joined
from big_trcm.models.likelihood.structures import POWERS, Structure

_STRUCTURES = ("full", "identity", "diagonal", "l2", "l1", "autoregressive", "factor")
_MEANS = ("auto", "zero", "constant", "additive", "cell", "regression")
# Any other structure would shrink the variance along the directions that the mean takes away.
_BESIDE_CELL_MEANS = ("identity", "full")


@dataclass(frozen=True, eq=False)
class Request:
    """Axes are numbered as in the data."""

    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    structures: tuple[Structure, ...]
    replicates: int | None
    mean: str
    covariates: pd.DataFrame | None
    #: Of the regression in each cell, if the mean is "cell" or "regression".
    design: Design | None

    @classmethod
    def checked(
        cls,
        x: Labelled,
        structures: Any,
        replicates: Hashable | None,
        mean: str,
        covariates: Any,
        **settings: Any,
    ) -> "Request":
        """``settings`` are the ``penalty``, the ``rank`` and the ``order``."""
        axis = None if replicates is None else axis_number(x.dims, replicates, "replicates")
        chosen = _structures(x.dims, structures, axis, settings)
        mean = _mean(mean, axis, covariates)
        table = design = None
        if axis is not None and mean in ("cell", "regression"):
            if chosen[axis].name not in _BESIDE_CELL_MEANS:
                raise ValueError(
                    f"With a mean for each cell, a {chosen[axis].name!r} covariance between the "
                    f"replicates collapses. Give that axis one of {_BESIDE_CELL_MEANS}, or pass "
                    "mean='additive' or 'constant'."
                )
            table = None if covariates is None else joined(covariates, x.indexes[axis])
            design = Design.of(table, x.shape[axis])
        return cls(x.dims, x.shape, chosen, axis, mean, table, design)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.structures)

    @property
    def mean_axes(self) -> tuple[int, ...]:
        """The axes along which each position has a mean of its own."""
        varies = self.mean not in ("zero", "constant")
        return tuple(k for k in range(len(self.shape)) if varies and k != self.replicates)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, led by the one to cut into blocks.

        A long axis gives small slices, and an independent one saves whitening across blocks.
        """
        cheap = [name == "identity" and self.design is None for name in self.names]
        axes = range(len(self.shape))
        first = max(axes, key=lambda axis: self.shape[axis] * (4 if cheap[axis] else 1))
        return (first, *(axis for axis in axes if axis != first))


def _by_axis(dims: Sequence[Hashable], given: Any, argument: str) -> dict[int, Any] | None:
    """The entries of a mapping or of a sequence. None for a single value."""
    if isinstance(given, Mapping):
        found = {axis_number(dims, axis, argument): value for axis, value in given.items()}
        if len(found) < len(given):
            raise ValueError(f"{argument} gives an axis twice, by its name and by its number.")
        return found
    if not isinstance(given, list | tuple):
        return None
    if len(given) != len(dims):
        raise ValueError(
            f"{argument} has {len(given)} entries, but the data has the axes {tuple(dims)}. Give "
            "one for each, or a dict for some of them."
        )
    return dict(enumerate(given))


def _structures(
    dims: Sequence[Hashable], given: Any, replicates: int | None, settings: dict[str, Any]
) -> tuple[Structure, ...]:
    named = _by_axis(dims, given, "structures")
    usual = given if named is None else "full"
    names = [
        (named or {}).get(axis, "identity" if axis == replicates else usual)
        for axis in range(len(dims))
    ]
    for name in names:
        if not (isinstance(name, str) and name in _STRUCTURES):
            raise ValueError(f"{name!r} is not a structure. Choose from {_STRUCTURES}.")
    options: list[dict[str, Any]] = [{"penalty": 1.0} if name in POWERS else {} for name in names]
    users = {"penalty": tuple(POWERS), "rank": ("factor",), "order": ("autoregressive",)}
    for argument, value in settings.items():
        axes = [axis for axis, name in enumerate(names) if name in users[argument]]
        values = _by_axis(dims, value, argument) or dict.fromkeys(axes or [0], value)
        for axis, each in values.items():
            if each is None:
                continue
            _check_setting(argument, each)
            if axis not in axes:
                raise ValueError(
                    f"{argument}={value!r} is for axes with a structure in {users[argument]}, but "
                    f"the structures are {tuple(names)}. Change structures=, or leave it out."
                )
            options[axis][argument] = each
    return tuple(Structure(name, **each) for name, each in zip(names, options, strict=True))


def _check_setting(argument: str, value: Any) -> None:
    if argument != "penalty" and not is_count(value):
        raise ValueError(f"{argument}={value!r} must be a whole number, at least 1.")
    if not is_positive(value):
        raise ValueError(
            f"penalty={value!r} must be a positive number, such as 1. For no penalty, use the "
            "structure 'full'."
        )


def _mean(mean: str, replicates: int | None, covariates: Any) -> str:
    if not (isinstance(mean, str) and mean in _MEANS):
        raise ValueError(f"mean={mean!r} must be one of {_MEANS}.")
    if mean == "auto":
        usual = "constant" if replicates is None else "cell"
        mean = usual if covariates is None else "regression"
    if (mean == "regression") != (covariates is not None):
        raise ValueError("mean='regression' and covariates= go together; give both or neither.")
    if mean in ("cell", "regression") and replicates is None:
        raise ValueError(
            f"mean={mean!r} is fitted in each cell across replicates. Pass replicates= the name or "
            "the number of the axis that holds them."
        )
    return mean
