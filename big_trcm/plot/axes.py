"""What all panels share: titles, ticks, colors, and names beside lines and points."""

import re
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import dates, patheffects, ticker, transforms
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.cm import ScalarMappable

Panels: TypeAlias = dict[str, Callable[[Axes], None]]
#: Rows of panels.
Picture: TypeAlias = list[Panels]

#: Any text may hold a user's label, which is neither mathtext nor TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
BLUE, RED, GRAY = "#2166ac", "#b2182b", "#8c8c8c"

_LONGEST_LABEL = 20
_MOST_TICKS, _SOME_TICKS = 30, 10


def in_rows(panels: Panels) -> Picture:
    items, width = list(panels.items()), 2 if len(panels) == 4 else 3
    return [dict(items[start : start + width]) for start in range(0, len(items), width)]


def label(ax: Axes, title: str, x: str | None = None, y: str | None = None) -> None:
    ax.set_title(textwrap.fill(title, 52), loc="left", fontsize="medium", weight="bold", **PLAIN)
    if x is not None:
        ax.set_xlabel(x, **PLAIN)
    if y is not None:
        ax.set_ylabel(y, **PLAIN)


def text_of(value: Any) -> str:
    """One label, short enough for a tick."""
    if isinstance(value, tuple):
        return ", ".join(map(text_of, value))
    text = f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)
    text = text.removesuffix(" 00:00:00")
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def name_of(array: xr.DataArray, default: str = "") -> str:
    name = array.attrs.get("long_name", array.name)
    return default if name is None or is_unnamed(name) else str(name)


def is_unnamed(dim: Hashable) -> bool:
    return bool(re.fullmatch(r"dim_\d+", str(dim)))


def with_units(text: str, array: xr.DataArray | None) -> str:
    units = None if array is None else array.attrs.get("units")
    return f"{text} ({units})".lstrip() if units else text


def is_ordered(index: pd.Index) -> bool:
    """Whether the labels are places on a line: numbers or dates, in order."""
    in_order = index.dtype.kind in "iufM" and (
        index.is_monotonic_increasing or index.is_monotonic_decreasing
    )
    return bool(in_order and len(index) > 1 and index.is_unique)


def place(axis: Axis, coordinate: xr.DataArray, default: str = "") -> np.ndarray:
    """Label an axis with a coordinate, and return where along it each entry goes."""
    axis.set_label_text(with_units(name_of(coordinate, default), coordinate), **PLAIN)
    index = coordinate.to_index()
    if not is_ordered(index):
        return name_ticks(axis, index)
    if index.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)
        axis.axis_date()
        axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return dates.date2num(index)
    if index.dtype.kind != "f":
        whole_ticks(axis)
    return index.to_numpy(float)


def name_ticks(axis: Axis, labels: pd.Index) -> np.ndarray:
    """Put labels at 0, 1, 2 and so on: all of a few, or some of many."""
    positions = np.arange(len(labels))
    shown = positions[:: 1 if len(labels) <= _MOST_TICKS else len(labels) // _SOME_TICKS]
    texts = [text_of(each) for each in labels[shown]]
    style: dict[str, Any] = {"fontsize": "small" if len(shown) <= 16 else "xx-small"}
    if isinstance(axis, XAxis) and len(texts) * max(map(len, texts), default=0) > 40:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(shown, texts, **style, **PLAIN)
    return positions.astype(float)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(
        ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )


def penalty_scale(ax: Axes, values: np.ndarray) -> None:
    """Falling, so that fits grow from left to right, and logarithmic if the values span much."""
    high, low = values.max(), values.min(where=values > 0, initial=np.inf)
    if high > 10 * low:
        if values.min() > 0:
            ax.set_xscale("log")
        else:
            linear = 10 ** np.floor(np.log10(low))
            ax.set_xscale("symlog", linthresh=linear, linscale=0.5)
            ax.set_xlim(-0.1 * linear, 1.3 * high)
        if values.min() > 0 and high < 300 * low:
            ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    ax.xaxis.set_inverted(True)


def add_legend(ax: Axes, *entries: Any, **style: Any) -> None:
    """With a frame, so that a key is not taken for a point of the data."""
    legend = ax.legend(*entries, edgecolor="#cccccc", framealpha=0.9, fontsize="small", **style)
    for text in legend.get_texts():
        text.set(**PLAIN)


def draw_choice(ax: Axes, x: Any, y: Any, chosen: tuple[Any, float], text: str) -> None:
    """A curve, with one point picked out."""
    ax.plot(x, y, "o-", color=BLUE, markersize=4)
    ax.plot(*chosen, "o", color=RED, markersize=8, label=text)
    add_legend(ax)


def add_colorbar(ax: Axes, colors: ScalarMappable, text: str) -> None:
    """As an inset, which follows the shape of the map: below a wide one, and else beside it."""
    values: np.ndarray = np.ma.array(colors.get_array()).compressed()
    low, high = colors.get_clim()
    extend = ("neither", "min", "max", "both")[(values < low).any() + 2 * (values > high).any()]
    if ax.get_aspect() == 1 and ax.get_data_ratio() < 0.65:
        ax.set_anchor("N")
        under_labels = transforms.ScaledTranslation(0, -0.65, ax.figure.dpi_scale_trans)
        inset = ax.inset_axes((0.1, 0, 0.8, 0.05), transform=ax.transAxes + under_labels)
        orientation = "horizontal"
    else:
        inset, orientation = ax.inset_axes((1.03, 0, 0.035, 1)), "vertical"
    ticks = ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
    bar = ax.figure.colorbar(colors, inset, orientation=orientation, extend=extend, ticks=ticks)
    bar.set_label(textwrap.fill(text, 48), **PLAIN)
    inset.spines[:].set_visible(False)


def name_points(ax: Axes, points: np.ndarray, labels: Any, most: int) -> None:
    """Name up to ``most`` points, first come first served, leaving out those that would collide."""
    spans = np.ptp(points, axis=0)
    centers = points[: 10 * most] / np.where(spans > 0, spans, 1)
    texts = [text_of(each) for each in labels[: 10 * most]]
    # Half the size of each name, roughly, as a share of the panel.
    reach = np.array([(0.013 * (len(text) + 1), 0.04) for text in texts])
    halo = [patheffects.withStroke(linewidth=2.5, foreground="white")]
    style: dict[str, Any] = {"fontsize": "small", "ha": "center", "path_effects": halo, **PLAIN}
    taken: list[int] = []
    for at, text in enumerate(texts):
        overlaps = np.abs(centers[taken] - centers[at]) < reach[taken] + reach[at]
        if len(taken) < most and not overlaps.all(axis=1).any():
            taken.append(at)
            ax.annotate(text, points[at], (0, 5), textcoords="offset points", **style)


def draw_paths(ax: Axes, x: np.ndarray, paths: np.ndarray, labels: Any) -> None:
    """Draw each column of ``paths``. The first few have a color, and a name at their end."""
    n_named = min(len(labels), 10)
    ax.axhline(0, color="#555555", linewidth=1.6, zorder=3)
    ax.plot(x, paths[:, n_named:], color=GRAY, linewidth=0.7, alpha=0.5)
    lines = ax.plot(x, paths[:, :n_named], linewidth=1.6, marker="o" if len(x) == 1 else "")
    low, high = ax.get_ylim()
    order = np.argsort(paths[-1, :n_named])
    # Push the names apart, upwards and downwards, and meet halfway.
    steps = 0.06 * np.arange(n_named)
    wanted = (paths[-1, order] - low) / (high - low) - steps
    up, down = np.maximum.accumulate(wanted), np.minimum.accumulate(wanted[::-1])[::-1]
    heights = np.clip((up + down) / 2, 0.02, 1.04 - 0.06 * n_named) + steps
    for at, height in zip(order, heights, strict=True):
        style: dict[str, Any] = {"color": lines[at].get_color(), "va": "center", "size": "small"}
        ax.text(1.0, height, text_of(labels[at]), transform=ax.transAxes, **style, **PLAIN)
