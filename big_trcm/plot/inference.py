"""Tests: the null histogram, the FDR curve, and checks of the null."""

from functools import partial
from numbers import Real

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.special import ndtri

from big_trcm import IdentityTest, NullCheck
from big_trcm.plot.axes import BLUE, GRAY, RED, Picture, add_legend, label, whole_ticks

_COLUMNS = ["statistic", "p_value", "q_value"]
_LARGEST_Z = 8.0
_MOST_MARKED = 200


def of_row_tests(table: pd.DataFrame, level: float = 0.1) -> Picture:
    if lacking := [name for name in _COLUMNS if name not in table]:
        raise ValueError(f"The table lacks the columns {lacking}. Pass one from `row_tests`.")
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level={level!r} must be a false discovery rate between 0 and 1.")
    statistic, p, q = table[_COLUMNS].dropna().to_numpy(float).T
    z = np.copysign(np.minimum(-ndtri(p / 2), _LARGEST_Z), statistic)
    null = partial(_null, z=z, q=q, level=level, scale=table.attrs.get("null_scale", 1))
    return [{"null": null, "fdr": partial(_fdr, q=q, level=level)}]


def of_null_check(check: NullCheck) -> Picture:
    def rates(ax: Axes) -> None:
        names = ["relabellings with\na discovery", "p-values at or\nbelow the level"]
        ax.bar(names, [check.error_rate, check.rejection_rate], 0.55, color=BLUE)
        ax.errorbar(0, check.error_rate, check.std_error, color="black", capsize=4)
        ax.axhline(check.level, color=RED, linestyle=":", label=f"level: {check.level:g}")
        add_legend(ax)
        label(ax, "Error rates where nothing is real", None, "share")

    def discoveries(ax: Axes) -> None:
        counts = np.sort(check.n_discoveries)
        ax.bar(np.arange(1, len(counts) + 1), counts, color=BLUE)
        ax.set(xlim=(0, len(counts) + 1), ylim=(0, 1.05 * max(counts[-1], 1)))
        whole_ticks(ax.xaxis)
        whole_ticks(ax.yaxis)
        label(ax, "False discoveries", "relabellings, fewest first", "discoveries")

    return [{"rates": rates, "discoveries": discoveries}]


def of_identity_test(test: IdentityTest) -> Picture:
    def p_values(ax: Axes) -> None:
        values, least = {"overall": test.p_value, **test.p_values}, 1 / (test.n_simulations + 1)
        colors = [RED] + [BLUE] * len(test.p_values)
        ax.hlines(list(values), list(values.values()), 1, colors)
        ax.scatter(list(values.values()), list(values), 50, colors, zorder=3)
        ax.axvline(least, color=GRAY, linestyle=":")
        ax.set(xscale="log", xlim=(1.1, least / 1.5), ylim=(len(values) - 0.5, -0.5))
        x = f"p-value (at least {least:.2g})"
        label(ax, f"Are the {test.side} independent and alike?", x)

    return [{"p-values": p_values}]


def _null(ax: Axes, z: np.ndarray, q: np.ndarray, level: float, scale: float) -> None:
    """The p-values as z-values, which the null makes standard normal whatever the test."""
    reach = max(np.abs(z).max(initial=0), 4)
    bins, width = np.linspace(-reach, reach, 62 if len(z) > 500 else 22, retstep=True)
    found, names = q <= level, ["other rows", f"discoveries at {level:g}"]
    ax.hist([z[~found], z[found]], list(bins), stacked=True, color=["#bdbdbd", RED], label=names)
    x = np.linspace(-reach, reach, 300)
    expected = len(z) * width * np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    ax.plot(x, expected, color="black", linewidth=1.2, label="if all were null")
    if found.sum() <= _MOST_MARKED:  # Their bars would be too low to see.
        ax.plot(z[found], np.zeros(found.sum()), "|", color=RED, markersize=12)
    ax.set_ylim(top=1.15 * ax.get_ylim()[1])
    add_legend(ax, loc="upper left")
    # The histogram cannot show that the null was fitted to it.
    fitted = (
        "" if f"{scale:.1f}" == "1.0" else f", under a null {scale:.1f} times as wide as theory"
    )
    label(ax, f"{len(z):,} tests against the null", f"z-value{fitted}", "rows")


def _fdr(ax: Axes, q: np.ndarray, level: float) -> None:
    levels, q = np.linspace(0, min(max(0.25, 2 * level), 1), 501), np.sort(q)
    counts, count = np.searchsorted(q, levels, "right"), np.searchsorted(q, level, "right")
    ax.step(levels, counts, where="post", color=BLUE)
    ax.plot(level, count, "o", color=RED, markersize=8, label=f"{count:,} at {level:g}")
    ax.set(xlim=(0, levels[-1]), ylim=(0, 1.05 * max(counts[-1], 1)))
    add_legend(ax)
    whole_ticks(ax.yaxis)
    label(ax, "Discoveries at each level", "false discovery rate", "discoveries")
