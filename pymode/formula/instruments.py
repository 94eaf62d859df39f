"""Detection of ivreg's ``y ~ x + w | z + w``, whose syntax is that of fixed effects.

A variable on both sides of the bar is an exogenous regressor to ivreg. As a fixed effect it
absorbs its own term, so rejecting the formula excludes no model. The fixed-effect interpretation
is accepted only where the other one is impossible or implausible:

- the variable is in an interaction, and there would be fewer instruments than endogenous terms:
  ``treated * year | state + year``;
- two variables after the bar index a panel: ``x + year | firm + year``.
"""

import ast
from collections.abc import Collection, Sequence
from itertools import combinations

import pandas as pd

from pymode.formula.spelling import (
    CATEGORICAL_FUNCTIONS,
    canonicalize_code,
    parse_expression,
    unwrap_calls,
)
from pymode.formula.syntax import TermCodes

MIN_ROWS_PER_PANEL_LEVEL = 2
type ColumnPair = tuple[str, str]


def find_repeated_variables(terms: Sequence[TermCodes], absorbed: Sequence[str]) -> list[str]:
    """Return the variables in `absorbed` that also have a main effect in `terms`.

    A main effect may be a function of the variable, such as ``log(w)`` or ``s(w)``. If ivreg would
    have too few instruments, the variables that are in an interaction are omitted.
    """
    variables = [unwrap_calls(code, CATEGORICAL_FUNCTIONS) for code in absorbed]
    if not variables:
        return []
    main_effects = [term[0] for term in terms if len(term) == 1]
    repeated = [
        variable
        for variable in variables
        if any(_is_function_of(code, variable) for code in main_effects)
    ]
    instrument_count = len(variables) - len(repeated)
    exogenous_count = sum(
        any(_is_function_of(code, variable) for variable in repeated) for code in main_effects
    )
    regressor_count = sum(term != () for term in terms)
    endogenous_count = regressor_count - exogenous_count
    if instrument_count >= endogenous_count:
        return repeated
    interaction_codes = [code for term in terms if len(term) > 1 for code in term]
    return [
        variable
        for variable in repeated
        if not any(_is_function_of(code, variable) for code in interaction_codes)
    ]


def _is_function_of(code: str, variable: str) -> bool:
    """Return whether `code` is `variable`, or nested calls and arithmetic on it and constants."""

    def collect_leaves(node: ast.expr) -> set[str]:
        text = ast.unparse(node)
        if text == variable:
            return {text}
        match node:
            case ast.Constant():
                return set()
            case ast.Call(func=function, args=operands) if ast.unparse(function) != "Q":
                if any(keyword.arg == "by" for keyword in node.keywords):
                    return {text}
            case ast.BinOp(left=left, right=right):
                operands = [left, right]
            case _:
                return {text}
        return set[str]().union(*map(collect_leaves, operands))

    node = parse_expression(canonicalize_code(code))
    return node is not None and collect_leaves(node) == {variable}


def find_duplicated_pairs(rows: pd.DataFrame, columns: Sequence[str]) -> list[ColumnPair]:
    """Return the pairs of `columns` in which some combination of values occurs twice."""
    return [pair for pair in combinations(columns, 2) if rows.duplicated(list(pair)).any()]


def require_panel_index(
    repeated_variables: Sequence[str],
    rows: pd.DataFrame,
    *,
    row_count: int,
    duplicated_pairs: Collection[ColumnPair],
) -> None:
    """Raise if there are `repeated_variables`, unless two columns of `rows` index a panel.

    Parameters
    ----------
    repeated_variables
        The result of `find_repeated_variables`.
    rows
        The columns after the bar, at rows that include every level.
    row_count, duplicated_pairs
        The number of all rows, and the result of `find_duplicated_pairs` on them.
    """
    if not repeated_variables:
        return
    max_level_count = row_count / MIN_ROWS_PER_PANEL_LEVEL
    candidates = [name for name in rows.columns if rows[name].nunique() <= max_level_count]
    if all(pair in duplicated_pairs for pair in combinations(candidates, 2)):
        names = ", ".join(repeated_variables)
        raise ValueError(
            f"The formula has {names} on both sides of the bar. Instrumental "
            "variables are not supported: the terms after a bar are fixed effects. For fixed "
            f"effects, remove {names} before the bar."
        )
