"""The volumes of a study in order: their runs, their times, and which are kept."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from big_trcm.data.nifti.files import VolumeFile
from big_trcm.linalg.checking import is_positive


@dataclass(frozen=True, eq=False)
class Run:
    """``kept`` numbers the uncensored volumes within the run; ``start`` counts those before it."""

    label: Any
    start: int
    n_volumes: int
    kept: np.ndarray
    repetition_time: float


def plan_runs(files: Sequence[VolumeFile], labels: Any, censor: Any, tr: float | None) -> list[Run]:
    """Divide the volumes of the files into runs."""
    if tr is not None and not is_positive(tr):
        raise ValueError(f"tr={tr!r} must be the positive number of seconds between volumes.")
    counts = np.array([file.n_volumes for file in files])
    labels = _run_labels(labels, counts)
    edges = [0, *(np.flatnonzero(labels[1:] != labels[:-1]) + 1).tolist(), len(labels)]
    names = pd.Index(labels[edges[:-1]])
    if names.has_duplicates:
        raise ValueError(
            f"runs= returns to the label {names[names.duplicated()].tolist()[0]!r} after another "
            "run. Give each run a label of its own, such as 'sub-2_run-1'."
        )
    censored = _censored(censor, edges)
    if censored.all():
        raise ValueError("censor= leaves out every volume. True marks a volume to leave out.")
    steps = np.repeat([tr or file.repetition_time for file in files], counts)
    return [
        Run(name, start, stop - start, np.flatnonzero(~censored[start:stop]), float(steps[start]))
        for name, (start, stop) in zip(names, itertools.pairwise(edges), strict=True)
    ]


def time_coordinates(runs: Sequence[Run]) -> dict[str, xr.Variable]:
    """Volumes keep the numbers that they had before censoring."""
    along = {
        "time": np.concatenate([run.start + run.kept for run in runs]),
        "run": np.repeat([run.label for run in runs], [len(run.kept) for run in runs]),
        "volume": np.concatenate([run.kept for run in runs]),
    }
    seconds = np.concatenate([run.kept * run.repetition_time for run in runs])
    if np.isfinite(seconds).all():
        along["seconds"] = seconds
    return {name: xr.Variable("time", values) for name, values in along.items()}


def _run_labels(given: Any, counts: np.ndarray) -> np.ndarray:
    if given is None:
        single = counts == 1
        continues = single & np.append(False, single[:-1])
        return np.repeat(np.cumsum(~continues) - 1, counts)
    labels = np.asarray(given)
    if labels.shape not in {counts.shape, (counts.sum(),)}:
        raise ValueError(
            f"runs= has shape {labels.shape}, but needs a label for each of the {len(counts)} "
            f"files or each of the {counts.sum()} volumes, as from `np.repeat(labels, lengths)`."
        )
    if pd.isna(labels).any():
        raise ValueError(f"runs= has no label at position {pd.isna(labels).argmax()}. Give it one.")
    return labels if len(labels) == counts.sum() else np.repeat(labels, counts)


def _censored(censor: Any, edges: list[int]) -> np.ndarray:
    if not (isinstance(censor, list | tuple) and any(map(np.ndim, censor))):
        return _flags([] if censor is None else censor, edges[-1], "censor")
    if len(censor) != len(edges) - 1:
        raise ValueError(
            f"censor= holds {len(censor)} lists, but there are {len(edges) - 1} runs. Give one "
            "for each run, empty where nothing is left out."
        )
    parts = enumerate(zip(censor, np.diff(edges).tolist(), strict=True))
    return np.concatenate([_flags(part, length, f"censor[{k}]") for k, (part, length) in parts])


def _flags(given: Any, n_volumes: int, name: str) -> np.ndarray:
    values = np.asarray(given)
    if values.dtype == bool and values.shape == (n_volumes,):
        return values
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} has shape {values.shape} and dtype {values.dtype}, but needs a boolean for "
            f"each of the {n_volumes} volumes (True leaves it out), or integer volume numbers."
        )
    if len(values) > 2 and np.isin(values, (0, 1)).all():
        raise ValueError(
            f"{name} holds only 0 and 1, and programs differ on which of them keeps a volume. "
            "Pass booleans, with True for the volumes to leave out."
        )
    if len(beyond := values[(values < 0) | (values >= n_volumes)]):
        raise ValueError(
            f"{name} names volume {beyond[0]}, but they are numbered 0 to {n_volumes - 1}."
        )
    return np.isin(np.arange(n_volumes), values)
