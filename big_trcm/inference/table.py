"""The table that `row_tests` returns."""

from typing import Any

import pandas as pd

from big_trcm.data.results import Plottable


class RowTests(pd.DataFrame):
    """A ``DataFrame`` of tests, whose bare ``plot()`` shows the null histogram and the FDR curve.

    Every other use of ``plot`` is pandas' own. Whatever is derived from the table is a plain
    ``DataFrame``, since the histogram of some chosen rows says nothing about the null.

    Examples
    --------
    >>> import numpy as np
    >>> from big_trcm import row_tests
    >>> table = row_tests(np.random.default_rng(0).normal(size=(50, 8)), [0, 1] * 4)
    >>> type(table).__name__, type(table[table.p_value < 0.5]).__name__
    ('RowTests', 'DataFrame')
    """

    @property
    def plot(self) -> "_Plots":
        """Draw the tests as `big_trcm.plot.draw` does, unless given options that are pandas'."""
        return _Plots(self)


class _Plots(pd.plotting.PlotAccessor):
    def __call__(self, *panels: Any, **options: Any) -> Any:
        named = all(isinstance(panel, str) and panel in ("null", "fdr") for panel in panels)
        if named and options.keys() <= {"ax", "level"}:
            return Plottable.plot(self._parent, *panels, **options)
        return super().__call__(*panels, **options)
