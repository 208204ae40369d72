"""From a table of events to the regressors of an fMRI study."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gamma, gammainc

from big_trcm.data.inputs import as_labelled
from big_trcm.data.matrix import matrix_layout
from big_trcm.data.nifti.event_text import check_spelling, read_events
from big_trcm.data.nifti.files import find_files
from big_trcm.inference.design import column_coordinates

# The canonical response is a gamma density, less a sixth of a later one. Its area is one.
_SHAPES, _WEIGHTS = np.array([6, 16]), np.array([6, -1]) / 5
_LONGEST_RESPONSE, _STEP = 60.0, 0.01  # seconds
_NUMBERS = ["onset", "duration", "modulation"]


def event_design(
    events: Any, like: Any, *, derivatives: bool = False, slice_time: float = 0.0
) -> pd.DataFrame:
    """The design for `row_tests`: each kind of event convolved with the haemodynamic response.

    Parameters
    ----------
    events : DataFrame, path, pattern or list of them
        Tables as in BIDS, with ``onset`` and ``duration`` in seconds from the start of the run,
        ``trial_type``, and optionally a height, ``modulation``. Give one table for each run, in
        order, or one in all with a ``run`` column. An event of no duration has an area of one.
    like : DataArray or path
        What `read_nifti` returned, or any array with ``run`` and ``seconds`` along time.
    derivatives : bool
        Whether to add each regressor's slope in time, which absorbs a response that comes a
        second or two early or late.
    slice_time : float
        The seconds into each volume to which its values refer, as after slice-time correction.

    Returns
    -------
    pandas.DataFrame
        A row for each volume of ``like``. There is a column for each kind of event, which levels
        off at one in a long block, and then a constant for each run.

    Examples
    --------
    >>> import xarray as xr
    >>> along = {"run": ("time", [1] * 4), "seconds": ("time", [0, 5, 10, 15])}
    >>> x = xr.DataArray(np.zeros((2, 4)), along, ("voxel", "time"))
    >>> events = pd.DataFrame({"onset": [0], "duration": [5], "trial_type": ["face"]})
    >>> event_design(events, x).face.round(2).tolist()
    [0.0, 0.46, 0.65, 0.0]
    """
    if not (isinstance(slice_time, Real) and math.isfinite(slice_time)):
        raise ValueError(f"slice_time={slice_time!r} must be a number of seconds.")
    data = as_labelled(like)
    layout = matrix_layout(data)
    along = column_coordinates(data, layout)
    if not {"run", "seconds"} <= along.keys():
        raise ValueError(
            f"like= needs the coordinates `run` and `seconds` along time, but has {list(along)}. "
            "read_nifti records both, if the headers or tr= give the time between volumes."
        )
    codes, runs = pd.factorize(along["run"])
    table = _checked(_by_run(events, runs.tolist()), runs.tolist())
    kinds, names = pd.factorize(table.trial_type.astype(str), sort=True)
    onsets, lengths, heights = table[_NUMBERS].to_numpy(float).T
    regressors, slopes = np.zeros((2, len(codes), len(names)))
    for code, run in enumerate(runs.tolist()):
        seconds, own = along["seconds"][codes == code] + slice_time, table.index == code
        if own.any() and np.median(onsets[own]) > seconds.max():
            raise ValueError(
                f"Run {run!r} ends at {seconds.max():g} s, before most of its events, which go on "
                f"to {onsets[own].max():g}. Give onsets in seconds from the start of each run, and "
                "drop events that were not scanned."
            )
        since, by_kind = seconds[:, None] - onsets[own], np.eye(len(names))[kinds[own]]
        by_kind *= heights[own, None]
        regressors[codes == code] = _responses(since, lengths[own]) @ by_kind
        if derivatives:
            later, earlier = (_responses(since + step, lengths[own]) for step in (_STEP, -_STEP))
            slopes[codes == code] = (later - earlier) @ by_kind / (2 * _STEP)
    columns = dict(zip(names, regressors.T, strict=True))
    if derivatives:
        columns |= {f"{name} derivative": slopes[:, at] for at, name in enumerate(names)}
    constants = {f"constant {run}": 1.0 * (codes == code) for code, run in enumerate(runs)}
    return pd.DataFrame(columns | constants, data.labels(layout.column_axes))


def _responses(since: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """At these times since each onset. The convolution is exact, so nothing is put on a grid."""
    lengths = np.broadcast_to(lengths, since.shape)
    felt, responses = (since > 0) & (since < lengths + _LONGEST_RESPONSE), np.zeros(since.shape)
    since, lengths = since[felt][:, None], lengths[felt][:, None]
    blocks = gammainc(_SHAPES, since) - gammainc(_SHAPES, (since - lengths).clip(0))
    impulses = since ** (_SHAPES - 1) * np.exp(-since) / gamma(_SHAPES)
    responses[felt] = np.where(lengths > 0, blocks, impulses) @ _WEIGHTS
    return responses


def _by_run(events: Any, runs: list[Any]) -> list[pd.DataFrame]:
    tables: list[pd.DataFrame] = []
    read: list[pd.DataFrame] = []
    for each in events if isinstance(events, list | tuple) else [events]:
        if isinstance(each, str | os.PathLike):
            found = [read_events(path) for path in find_files(each)]
            tables, read = tables + found, read + found
        elif isinstance(each, pd.DataFrame | Mapping):
            tables.append(pd.DataFrame(each))
        else:
            raise TypeError(f"events= takes tables or paths, but got a {type(each).__name__}.")
    check_spelling(read)
    if len(tables) == 1 and "run" in tables[0]:
        table = tables[0]
        # Text such as "01" is also the run numbered 1.
        numbers = pd.to_numeric(table.run, errors="coerce")
        members = {run: (table.run == run) | (numbers == run) for run in runs}
        if absent := [run for run in runs if not members[run].any()]:
            raise ValueError(
                f"events= has nothing for the runs {absent}; its own are "
                f"{table.run.unique().tolist()}. Use the data's labels, or give a list of tables, "
                "with an empty one for a run without events."
            )
        return [table[members[run]] for run in runs]
    if len(tables) != len(runs):
        raise ValueError(
            f"events= holds {len(tables)} tables, but the data has {len(runs)} runs. Give one for "
            "each run, or one table with a `run` column."
        )
    return tables


def _checked(tables: list[pd.DataFrame], runs: list[Any]) -> pd.DataFrame:
    """All events, indexed by the position of their run."""
    table = pd.concat(
        [each.set_axis(list(map(str, each.index))) for each in tables], keys=range(len(runs))
    )
    if absent := [name for name in ("onset", "duration") if name not in table]:
        raise ValueError(f"The events lack the columns {absent}; they have {list(table)}.")
    defaults = {"trial_type": "event", "modulation": 1.0}
    table = table.assign(**{name: value for name, value in defaults.items() if name not in table})
    numbers = table[_NUMBERS].apply(pd.to_numeric, errors="coerce").astype(float)
    usable = np.isfinite(numbers).all(axis=1) & (numbers.duration >= 0) & table.trial_type.notna()
    if not usable.all():
        event = table[~usable].iloc[0]
        code, place = event.name
        raise ValueError(
            f"Run {runs[code]!r} has the event {event.to_dict()} (at {place}). Each needs a type, "
            "a finite onset and modulation, and a duration of 0 or more. Correct it or drop it."
        )
    return table.droplevel(1)
