"""From a labelled matrix to the two sides of its model, by penalized likelihood."""

from dataclasses import dataclass

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.data.survey import survey
from big_trcm.engine.layout import Layout, row_blocks
from big_trcm.engine.passes import Engine
from big_trcm.models.assembly import Side
from big_trcm.models.likelihood.structures import Structure
from big_trcm.models.penalized.matrix import Matrix
from big_trcm.models.penalized.methods import Outcome, maximize
from big_trcm.models.penalized.recipe import Recipe


@dataclass(frozen=True, eq=False)
class PenalizedFit:
    """``sides`` are in the data's orientation, and ``matrix`` is in that of ``layout``."""

    sides: tuple[Side, ...]
    matrix: Matrix
    layout: Layout
    outcome: Outcome


def fit_penalized(
    engine: Engine,
    x: Labelled,
    layout: Layout,
    method: str,
    asked: tuple[Structure, Structure],
    penalty: float | None,
    seed: int,
    rtol: float,
    max_iter: int,
) -> PenalizedFit:
    wide = layout.matrix_shape[1] > layout.matrix_shape[0]
    tall, turn = (layout.transposed, -1) if wide else (layout, 1)
    recipe = Recipe.of(method, asked[::turn], tall.matrix_shape, penalty, seed)
    blocks = row_blocks(engine, x.values, tall, x.dtype)
    matrix = Matrix.of(engine, blocks, survey(engine, blocks))
    outcome = maximize(engine, matrix.problem, recipe, rtol, max_iter)
    return PenalizedFit(
        matrix.sides(outcome.found, outcome.trial.structures)[::turn], matrix, tall, outcome
    )
