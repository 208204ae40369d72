"""Answering questions about ratings in the user's own ids."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from big_trcm.linalg.checking import is_count
from big_trcm.linalg.operators import Covariance, LowRankPlusDiagonal
from big_trcm.models.ratings.predictor import Predictor, largest

_TEXT = {"string"}
_NUMBERS = {"integer", "floating", "mixed-integer-float", "decimal"}


def predict(
    predictor: Predictor, labels: tuple[pd.Index, pd.Index], rows: Any, columns: Any
) -> pd.DataFrame:
    asked = _ids(rows, "row"), _ids(columns, "column")
    lengths = {len(ids) for ids, given in zip(asked, (rows, columns), strict=True) if _many(given)}
    if len(lengths) > 1:
        raise ValueError(
            f"Got {len(asked[0]):,} row ids and {len(asked[1]):,} column ids. They are taken in "
            "pairs, so give as many of each, or a single id for one of them."
        )
    positions = _positions(labels[0], asked[0], "row"), _positions(labels[1], asked[1], "column")
    # With the index of the frame that was asked about, arithmetic with its columns aligns.
    index = next((each.index for each in (rows, columns) if isinstance(each, pd.Series)), None)
    return pd.DataFrame(predictor.predict(*np.broadcast_arrays(*positions)), index=index)


def recommend(
    predictor: Predictor, labels: tuple[pd.Index, pd.Index], row: Any, k: int
) -> pd.DataFrame:
    _check_k(k)
    if row is None or isinstance(row, Mapping | pd.Series):
        ids, values = _new_ratings({} if row is None else row)
        rated = _positions(labels[1], ids, "column")
        posterior = predictor.new_row(rated, values)
        known = bool((predictor.column_lines[rated] >= 0).any())
    elif _many(row):
        raise TypeError(
            f"Got a {type(row).__name__}. Give one row's id, or a new row's ratings as a dict or "
            "Series from column id to rating."
        )
    else:
        (position,) = _positions(labels[0], _ids(row, "row"), "row")
        posterior, rated = predictor.known_row(position)
        known = bool(predictor.row_lines[position] >= 0)
    best, table = predictor.best_columns(posterior, rated, k)
    return pd.DataFrame(table | {"known": np.full(len(best), known)}, index=labels[1][best])


def similar_columns(
    predictor: Predictor, covariance: Covariance, labels: pd.Index, column: Hashable, k: int
) -> pd.Series:
    _check_k(k)
    if _many(column):
        raise TypeError(f"Got a {type(column).__name__}. Give one column's id.")
    (position,) = _positions(labels, _ids(column, "column"), "column")
    if predictor.column_lines[position] < 0:
        raise KeyError(f"The column {column!r} had no ratings, so nothing is known to resemble it.")
    assert isinstance(covariance, LowRankPlusDiagonal)
    loadings = covariance.loadings
    deviations = np.sqrt(np.einsum("ik,ik->i", loadings, loadings) + covariance.noise)
    correlations = loadings @ loadings[position] / (deviations * deviations[position])
    correlations[position] = correlations[predictor.column_counts == 0] = -np.inf
    best = largest(correlations, k)
    return pd.Series(correlations[best], index=labels[best], name="correlation")


def _many(ids: Any) -> bool:
    return pd.api.types.is_list_like(ids)


def _ids(given: Any, side: str) -> pd.Index:
    if isinstance(given, set | frozenset | Mapping) or getattr(given, "ndim", 1) > 1:
        raise TypeError(
            f"The {side} ids came as a {type(given).__name__} that is no flat sequence. Give a "
            "list, a one-dimensional array or a Series."
        )
    if not _many(given):
        return pd.Index([given.item() if isinstance(given, np.ndarray) else given])
    ids = pd.Index(given, tupleize_cols=False)
    return pd.Index(np.asarray(ids)) if isinstance(ids, pd.CategoricalIndex) else ids


def _positions(labels: pd.Index, ids: pd.Index, side: str) -> np.ndarray:
    """-1 for an id that is not among the labels. An id of the wrong kind is an error."""
    if ids.dtype.kind == "f" and (np.spacing(np.abs(ids.dropna().to_numpy())) > 1).any():
        raise TypeError(
            f"The {side} ids came as {ids.dtype}, which rounds ids this large to other ids. Keep "
            "them integers; if some are missing, use pandas' 'Int64'."
        )
    positions = labels.get_indexer(ids)
    strangers = ids[positions < 0].dropna() if (positions < 0).any() else ids[:0]
    is_text = isinstance(labels[0], str)
    if len(strangers) and strangers.inferred_type not in (_TEXT if is_text else _NUMBERS):
        odd = next((each for each in strangers.tolist() if isinstance(each, str) != is_text), None)
        if odd is not None:
            kind, cast = ("text", "str") if is_text else ("numbers", "int")
            raise TypeError(
                f"The model's {side} ids are {kind}, such as {labels[:1].tolist()[0]!r}, but it "
                f"was asked about {odd!r}. Convert the ids first, as with astype({cast})."
            )
    return positions


def _new_ratings(given: Mapping | pd.Series) -> tuple[pd.Index, np.ndarray]:
    """The ids and values of a new row's ratings. NaN is no rating."""
    ids = _ids(given.index if isinstance(given, pd.Series) else list(given), "column")
    try:
        values = pd.Series(given if isinstance(given, pd.Series) else list(given.values()))
        numbers = values.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"A new row's ratings must be numbers: {error}.") from None
    if np.isinf(numbers).any():
        odd = ids[np.isinf(numbers)].tolist()[0]
        raise ValueError(f"The rating of column {odd!r} is infinite; ratings must be finite.")
    ids, numbers = ids[~np.isnan(numbers)], numbers[~np.isnan(numbers)]
    if not ids.is_unique:
        odd = ids[ids.duplicated()].tolist()[0]
        raise ValueError(f"The column {odd!r} is rated more than once; keep one of its ratings.")
    return ids, numbers


def _check_k(k: Any) -> None:
    if not is_count(k):
        raise ValueError(f"k={k!r} must be a whole number, at least 1.")
