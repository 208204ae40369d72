"""Formulas and contrasts written as text, read without running any of it as code."""

import ast
import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

_FUNCTIONS = ("C", "center", "scale", "log", "log2", "log10", "exp", "poly", "bs")


def formula_matrix(formula: str, table: pd.DataFrame) -> pd.DataFrame:
    """formulaic evaluates as Python any term that is not a name, so those are vetted first."""
    try:
        import formulaic
    except ImportError as error:
        raise ImportError("Formulas need formulaic: pip install 'big_trcm[formula]'.") from error
    try:
        parsed = formulaic.Formula(formula)
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise ValueError(f"design={formula!r} must be one right-hand side, as in '~ a + b'.")
        for factor in (factor for term in parsed for factor in term.factors):
            if factor.eval_method.value == "python":
                _check_call(factor.expr, table)
        table = table.apply(_used_categories)
        return pd.DataFrame(parsed.get_model_matrix(table, context={}, na_action="raise"))
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"design={formula!r} does not fit a sample table with columns {list(table)}: {error}"
        ) from error


def _used_categories(column: pd.Series) -> pd.Series:
    return column.cat.remove_unused_categories() if column.dtype == "category" else column


def _check_call(code: str, table: pd.DataFrame) -> None:
    match ast.parse(code, mode="eval").body:
        case ast.Call(ast.Name(function), [ast.Name(column), *numbers], []) if (
            function in _FUNCTIONS
            and column in table
            and all(isinstance(each, ast.Constant) and type(each.value) is int for each in numbers)
        ):
            return
    raise ValueError(
        f"The term {code!r} is not allowed. A formula may name columns of the sample table, alone "
        f"or in one of {', '.join(_FUNCTIONS)}. Compute anything else as a new column."
    )


def contrast_weights(contrast: Any, names: list[Hashable]) -> np.ndarray:
    """From a name, text such as ``"a - 0.5 * b"``, a mapping of names to weights, or a vector."""
    if contrast is None:
        raise ValueError(f"Say what to test: pass contrast= one of {names}, or a sum of them.")
    if len(set(names)) < len(names):
        raise ValueError(f"The design has duplicate column names, in {names}. Rename them.")
    if np.isscalar(contrast):
        contrast = {contrast: 1} if contrast in names else _parse(str(contrast), names)
    if isinstance(contrast, Mapping | pd.Series):
        if unknown := [name for name in dict(contrast) if name not in names]:
            raise ValueError(f"The contrast names {unknown}, but the design has only {names}.")
        contrast = [contrast.get(name, 0) for name in names]
    weights = np.atleast_1d(np.squeeze(contrast))
    usable = weights.shape == (len(names),) and weights.dtype.kind in "biuf"
    if not (usable and np.isfinite(weights).all() and weights.any()):
        raise ValueError(
            f"The contrast must be one finite weight for each of {names}, not all zero, but is "
            f"{contrast!r}. Test several contrasts one at a time."
        )
    return weights.astype(float)


def _parse(text: str, names: list[Hashable]) -> dict[Hashable, float]:
    known = {str(name): name for name in names}
    choices = "|".join(map(re.escape, sorted(known, key=len, reverse=True)))
    term = re.compile(rf"\s*([+-])\s*(?:(\d*\.?\d+)\s*\*\s*)?({choices})\s*")
    rest = text if text.lstrip().startswith(("+", "-")) else f"+{text}"
    weights: dict[Hashable, float] = {}
    while rest:
        if not (found := term.match(rest)):
            raise ValueError(
                f"contrast={text!r} must be one of {names}, or a weighted sum of them."
            )
        name = known[found[3]]
        weights[name] = weights.get(name, 0) + float(found[1] + (found[2] or "1"))
        rest = rest[found.end() :]
    return weights
