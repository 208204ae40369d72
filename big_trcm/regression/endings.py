"""Why a path ends."""

from enum import StrEnum


class Ending(StrEnum):
    """Each value is the ``reason`` that the user sees."""

    COMPLETE = "reached gamma = 0"
    GAMMA_MIN = "reached gamma_min"
    MAX_ITER = "took max_iter steps"
    MAX_VARIABLES = "reached max_variables"
    NO_SIGNAL = "no predictor can enter: each is constant or uncorrelated with y"
    SEPARATION = "perfect separation: the coefficients grow without bound as gamma falls"
    SATURATED = "saturated: there are as many coefficients as samples"
    COLLINEAR = "the next predictor to enter is collinear with the active ones"
    TURNS_BACK = "the path turns back: no nearby solution has a smaller gamma"
    MEMORY = "more active predictors would not fit in memory"

    @property
    def is_converged(self) -> bool:
        """Whether the path went as far as there was to go, or as ``gamma_min`` asked."""
        return self in (Ending.COMPLETE, Ending.GAMMA_MIN, Ending.NO_SIGNAL)

    @property
    def is_premature(self) -> bool:
        """Whether it ended short of a full fit, at a place that the user did not choose."""
        return self in (Ending.COLLINEAR, Ending.TURNS_BACK, Ending.MEMORY)
