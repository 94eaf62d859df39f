"""The columns of the user's data: their kinds and levels, and frames with some set to constants."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.formula.factors import Factor
from pymode.formula.frames import Table, format_suggestion
from pymode.formula.model_frame import ModelFrame
from pymode.terms.model import AdditiveModel


def require_input(
    design: Design, name: Any, argument: str, valid_names: Collection[str] = ()
) -> None:
    """Raise KeyError unless `name` is in `valid_names`, by default the predictors of the mode."""
    candidates = valid_names or design.inputs
    if name not in candidates:
        raise KeyError(
            f"{argument}={name!r} is not a predictor of this model. "
            f"{format_suggestion(str(name), candidates)}"
        )


def find_dependent_factors(design: Design, names: Collection[str]) -> list[Factor]:
    """Return the factors of the mode's formula that read any of the columns `names`."""
    factors = (design.factors[code] for code in design.formula.factors)
    return [factor for factor in factors if any(name in factor.columns for name in names)]


def is_integer_only(factors: Iterable[Factor], frame: pd.DataFrame, name: str) -> bool:
    """Return whether any of `factors` is undefined for floats in the column `name`.

    Examples are the bitwise operation ``I(k & 1)`` and the array lookup ``I(table[k])``.
    """
    if frame[name].dtype.kind != "i":
        return False
    float_row = frame[:1].astype({name: float})
    try:
        for factor in factors:
            factor.evaluate(float_row)
    except TypeError, ValueError:
        return True
    return False


def is_numeric_predictor(design: Design, frame: pd.DataFrame, name: str) -> bool:
    """Return whether the column `name` has a slope.

    It has one if it holds numbers or times, and numeric factors read it that accept fractions.
    """
    factors = [factor for factor in find_dependent_factors(design, [name]) if factor.levels is None]
    if not factors or frame[name].dtype.kind not in "fiMm":
        return False
    return not is_integer_only(factors, frame, name)


def is_aliased(model: AdditiveModel, design: Design, name: str) -> bool:
    """Return whether the column `name` enters only through terms dropped as collinear."""
    formula = design.formula
    codes = {factor.code for factor in find_dependent_factors(design, [name])}
    other_codes = {
        *formula.offsets,
        *(code for term, _ in model.named_terms for code in term.factors),
    }
    term_slices = [
        model.layout.slices[":".join(term)] for term in formula.linear if codes & set(term)
    ]
    if not term_slices or codes & other_codes:
        return False
    return all(
        columns.stop > columns.start and model.is_aliased[columns].all() for columns in term_slices
    )


def sort_unique_values(column: pd.Series) -> pd.Series:
    """Return the sorted unique values of `column`. Values of dtype object sort as text."""
    return column.drop_duplicates().sort_values(
        key=lambda values: values.astype(str) if values.dtype == object else values
    )


def find_levels(data: Dataset, name: str) -> dict[Any, Any]:
    """Map each level's label to a value of the column `name` in it, with the baseline first.

    A numeric column that the formula only bins has a level for each bin.
    """
    column = data.frame[name]
    design = data.design
    factors = find_dependent_factors(design, [name])
    categorical = [factor for factor in factors if factor.levels and factor.columns == [name]]
    if not categorical or (
        design.input_kinds[name] == "labels" and len(categorical) < len(factors)
    ):
        return {value: value for value in sort_unique_values(column)}

    finest = max(categorical, key=lambda factor: factor.column_count)
    level_codes = data.model_frame.get_level_codes(finest.code)
    row_by_level = np.zeros(finest.column_count, dtype=np.intp)
    row_by_level[level_codes] = np.arange(len(level_codes))
    contrasts = [
        coding.contrasts[finest.code]
        for coding in design.layout.codings
        if finest.code in coding.contrasts
    ]
    # The baseline is the level whose row of the contrast matrix is zero.
    is_coded = contrasts[0].any(axis=1) if contrasts else np.ones(finest.column_count, dtype=bool)
    labels = finest.levels or []
    return {
        labels[level]: column.iloc[row_by_level[level]]
        for level in np.argsort(is_coded, kind="stable")
    }


def find_indicator_levels(data: Dataset, name: str) -> dict[Any, Any] | None:
    """Return the levels of a numeric column that enters only as an indicator, or else None.

    An example is ``np.where(x > 3, 1, 0)``, whose slope is zero wherever it is defined. The result
    has the form of `find_levels`.
    """
    factors = find_dependent_factors(data.design, [name])
    column = data.frame[name]
    if len(factors) > 1 or factors[0].columns != [name] or factors[0].column_count > 1:
        return None
    values = data.model_frame.values[factors[0].code][:, 0]
    if not np.isin(values, [values.min(), values.max()]).all():
        return None
    classes, row_indices = np.unique(values, return_index=True)
    if len(classes) < 2 or column.nunique() <= 2:
        return None
    pairs = zip(classes, row_indices, strict=True)
    return {f"{value:g}": column.iloc[index] for value, index in pairs}


def assign_constants(
    design: Design, frame: pd.DataFrame, model_frame: ModelFrame, values: Mapping[str, Any]
) -> tuple[pd.DataFrame, ModelFrame]:
    """Return `frame` and its `model_frame` with each column in `values` set to that constant."""
    if not values:
        return frame, model_frame
    # One row is evaluated first, which validates the values and converts them to the fitted types.
    names = list(design.input_kinds)
    probe = frame[names][:1].assign(**{name: [value] for name, value in values.items()})
    probe, probe_model_frame, is_complete = design.evaluate_new_data(Table(probe, "at"), names)
    if not is_complete.all():
        raise ValueError(
            f"The model is not defined at {dict(values)}. Pass values that are not missing and "
            "are in the domain of the formula's functions."
        )
    repeat_indices = np.zeros(len(frame), dtype=np.intp)
    frame = frame.assign(**{name: probe[name].array.take(repeat_indices) for name in values})
    factor_values = dict(model_frame.values)
    for factor in design.factors.values():
        is_assigned = [name in values for name in factor.columns]
        if not any(is_assigned):
            continue
        if all(is_assigned):
            factor_values[factor.code] = probe_model_frame.values[factor.code][repeat_indices]
        else:
            factor_values[factor.code] = factor.evaluate(frame)
    return frame, ModelFrame(factor_values, model_frame.row_count)
