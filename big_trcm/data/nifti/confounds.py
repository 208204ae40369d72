"""Tables of confounds, matched to runs and cut down to the chosen columns."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.data.nifti.confound_text import read_table
from big_trcm.data.nifti.files import find_files
from big_trcm.data.nifti.timeline import Run


def confounds_by_run(
    confounds: Any, columns: str | Sequence[str] | None, runs: Sequence[Run]
) -> tuple[list[np.ndarray | None], list[str]]:
    """Each run's (kept volumes, confounds) matrix, and the files that they came from."""
    if confounds is None:
        if columns is not None:
            raise ValueError("confound_columns= chooses among confounds=, which was not given.")
        return [None] * len(runs), []
    sources = _listed(confounds)
    if len(sources) not in (1, len(runs)):
        raise ValueError(
            f"confounds= holds {len(sources)} tables, but there are {len(runs)} runs. Give one "
            "for each run, or one for all volumes."
        )
    wanted = None if columns is None else [str(c) for c in np.atleast_1d(np.asarray(columns))]
    unmatched = set(wanted or ())
    shares = [runs] if len(sources) == 1 else [[run] for run in runs]
    matrices: list[np.ndarray | None] = []
    for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
        name = source if isinstance(source, str) else f"confounds[{number}]"
        table = read_table(source) if isinstance(source, str) else _as_table(source, name)
        _check_length(table, share, name)
        if wanted is not None:
            table, matched = _chosen(table, wanted, name)
            unmatched -= matched
        for run in share:
            rows = table.iloc[run.start - share[0].start :].iloc[: run.n_volumes]
            matrices.append(_complete(rows, run, name) if len(run.kept) else None)
    if unmatched:
        raise ValueError(
            f"No column of the confounds matches {min(unmatched)!r}. Check its spelling."
        )
    return matrices, [source for source in sources if isinstance(source, str)]


def _listed(confounds: Any) -> list[Any]:
    """A list of numbers, or of lists of them, is one table."""
    several = isinstance(confounds, list | tuple) and any(
        _is_path(each) or getattr(each, "ndim", 0) or np.ndim(each) > 1 for each in confounds
    )
    return [
        table
        for each in (confounds if several else [confounds])
        for table in (find_files(each) if _is_path(each) else [each])
    ]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _as_table(values: Any, name: str) -> pd.DataFrame:
    if np.ndim(values) not in (1, 2):
        raise ValueError(f"{name} has shape {np.shape(values)}, but (volumes, columns) is needed.")
    return pd.DataFrame(values if hasattr(values, "iloc") else np.ma.asarray(values))


def _check_length(table: pd.DataFrame, runs: Sequence[Run], name: str) -> None:
    if len(table) != (n_volumes := sum(run.n_volumes for run in runs)):
        whose = f"run {runs[0].label!r} has" if len(runs) == 1 else f"the {len(runs)} runs have"
        raise ValueError(
            f"{name} has {len(table)} rows of confounds, but {whose} {n_volumes} volumes. "
            "Give one row for each volume, censored ones included."
        )


def _chosen(table: pd.DataFrame, wanted: list[str], name: str) -> tuple[pd.DataFrame, set[str]]:
    """A pattern may match nothing in one table, as runs differ in their number of outliers."""
    labels = [_plain(label) for label in table.columns]
    chosen, matched = np.zeros(len(labels), bool), set()
    for each in wanted:
        key = _plain(each)
        hits = np.array([label == key or fnmatchcase(label, key) for label in labels], bool)
        if hits.any():
            matched.add(each)
        elif not set("*?[") & set(each):
            raise ValueError(
                f"{name} has no column {each!r}. It has {len(labels)}, beginning with "
                f"{list(table.columns[:12])}."
            )
        chosen |= hits
    return table.loc[:, chosen], matched


def _plain(label: Any) -> str:
    return "_".join(str(label).casefold().split())


def _complete(rows: pd.DataFrame, run: Run, name: str) -> np.ndarray:
    """The kept rows as numbers. A difference has no value at first, and gets its mean there."""
    matrix = np.empty((len(run.kept), rows.shape[1]))
    for position, (label, column) in enumerate(rows.items()):
        numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        blank = column.isna().to_numpy()
        leading = np.logical_and.accumulate(blank)[run.kept]
        known = np.isfinite(values := numbers[run.kept])
        if len(wrong := run.kept[~known & ~(leading & known.any())]):
            found = "no value" if blank[wrong[0]] else repr(str(column.iloc[wrong[0]]))
            raise ValueError(
                f"{name} has {found} in column {label!r} for volume {wrong[0]} of run "
                f"{run.label!r}, where a finite number is needed. Correct it, censor that volume, "
                "or choose other columns with confound_columns=."
            )
        # Taken about a value of its own, the mean of a constant column is exact.
        first = values[known][0]
        matrix[:, position] = np.where(known, values, first + (values[known] - first).mean())
    return matrix
