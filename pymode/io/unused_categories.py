"""Removal of unused category labels, which may be sensitive, from a column before it is saved."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pymode.formula.dataset import Dataset
from pymode.formula.factors import Factor, as_numbers


def drop_unused_categories(data: Dataset, name: str) -> pd.Series:
    """Return the column `name` without the categories that no fitted row has.

    A formula can depend on an unused category, as ``I(grade > 'B')`` does on the position of 'B'.
    So the column keeps the first of these sets under which the formula evaluates as before:

    1. the used categories;
    2. those, and any that occur in the formula's text or in a scalar variable that it reads;
    3. all categories.
    """
    column = data.frame[name]
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    labels = column.cat.categories
    is_used = np.bincount(column.cat.codes, minlength=len(labels)) > 0
    if is_used.all():
        return column

    design = data.design
    scalars = [value for value in design.scope.captured.values() if np.isscalar(value)]
    searched_text = f"{design.formula.text} {scalars}"
    is_mentioned = [str(label) in searched_text for label in labels]
    expected_values = data.model_frame.values | {design.response.code: data.response[:, None]}
    dependent_factors = [
        factor for factor in [design.response, *design.factors.values()] if name in factor.columns
    ]
    for is_retained in (is_used, is_used | is_mentioned):
        candidate = data.frame.assign(**{name: column.cat.set_categories(labels[is_retained])})
        with suppress(TypeError, ValueError):  # raised by a comparison with a removed label
            if all(
                _is_factor_unchanged(factor, candidate, expected_values[factor.code])
                for factor in dependent_factors
            ):
                return candidate[name]
    return column


def _is_factor_unchanged(factor: Factor, frame: pd.DataFrame, expected: Any) -> bool:
    """Return whether `factor` evaluates to `expected` at every row of `frame`."""
    return bool((as_numbers(factor.evaluate(frame)) == as_numbers(expected)).all())
