"""Handing a finished matrix back in the shape, labels and kind of the input."""

from typing import Any

import numpy as np

from big_trcm.data.inputs import Labelled
from big_trcm.data.writing import std_labels, write_labelled, write_with_std
from big_trcm.engine.blocks import RowBlocks
from big_trcm.engine.layout import Layout, to_lazy, to_numpy
from big_trcm.engine.passes import Engine
from big_trcm.storage.output import Output


def deliver(
    engine: Engine, x: Labelled, blocks: RowBlocks, layout: Layout, output: Output | None
) -> Any:
    """Write to ``output``; or return an array in memory if it is small or the input was there,
    and else a lazy one over scratch."""
    if output is not None:
        return write_labelled(engine, x, to_lazy(engine, blocks, layout, for_user=False), output)
    nbytes = blocks.shape[0] * blocks.shape[1] * blocks.dtype.itemsize
    if engine.fits(nbytes) or is_in_memory(x.values):
        return x.wrap(to_numpy(engine, blocks, layout))
    return x.wrap(to_lazy(engine, blocks, layout))


def deliver_with_std(
    engine: Engine,
    x: Labelled,
    blocks: RowBlocks,
    std: RowBlocks,
    layout: Layout,
    output: Output | None,
) -> tuple[Any, Any]:
    """The same for values and their standard errors, which share one ``output``."""
    if output is not None:
        values, errors = (to_lazy(engine, each, layout, for_user=False) for each in (blocks, std))
        return write_with_std(engine, x, values, errors, output)
    return deliver(engine, x, blocks, layout, None), deliver(
        engine, std_labels(x), std, layout, None
    )


def is_in_memory(values: Any) -> bool:
    while isinstance(values, np.ndarray) and isinstance(values.base, np.ndarray):
        values = values.base
    return isinstance(values, np.ndarray) and not isinstance(values, np.memmap)
