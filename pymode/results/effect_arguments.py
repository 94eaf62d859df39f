"""Validation and defaults for `variables`, `by` and `at` in `effects` and `adjusted`."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from pymode.data.population import get_raw_weights
from pymode.formula.frames import Table
from pymode.inference import variables
from pymode.inference.averaging import AveragingGroups
from pymode.inference.fitted import FittedModel

MAX_SCENARIOS = 10_000
MAX_GROUPS = 10_000
MAX_ENUMERATED_VALUES = 10  # a numeric column with more distinct values is set to its quartiles
QUARTILES = [0.25, 0.5, 0.75]

type Scenario = dict[str, Any]  # the value to which each of some columns is set in every row
type Levels = dict[Any, Any]  # a column value for each level's label, with the baseline first


def to_name_list(names: str | Sequence[str] | None) -> list[str]:
    """Return an argument that is one name, several names or None as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


def list_default_variables(fit: FittedModel) -> list[str]:
    """Return the predictors, except offsets and the grouping factors of random or fixed effects."""
    formula = fit.design.formula
    codes = [code for term in formula.linear for code in term if code not in formula.absorbed]
    codes += [code for term in fit.curve.model.tested_terms for code in term.factors]
    factors = [fit.design.factors[code] for code in codes]
    names = {name for factor in factors if not factor.is_grouping for name in factor.columns}
    return [name for name in fit.design.inputs if name in names]


def find_effect_levels(fit: FittedModel, name: str) -> Levels | None:
    """Return the levels of column `name` to compare, or None if its effect is a slope."""
    variables.require_input(fit.design, name, "variables")
    if variables.is_numeric_predictor(fit.design, fit.training.data.frame, name):
        return variables.find_indicator_levels(fit.training.data, name)
    return variables.find_levels(fit.training.data, name)


def choose_default_values(fit: FittedModel, name: str) -> list[Any]:
    """Return the values for ``adjusted(name)``: levels, a few distinct values, or quartiles."""
    variables.require_input(fit.design, name, "at")
    levels = find_effect_levels(fit, name)
    if levels is not None:
        return list(levels.values())
    column = fit.training.data.frame[name]
    if column.nunique() <= MAX_ENUMERATED_VALUES:
        return list(column.sort_values().unique())
    return list(column.quantile(QUARTILES).unique())


def expand_scenarios(fit: FittedModel, at: Any) -> list[Scenario]:
    """Return every combination of the values in `at`, and warn of any outside the data's range."""
    if not isinstance(at, Mapping):
        raise TypeError(
            f"at must be a dict of values by column, as in {{'x': [1, 2]}}, not {at!r}."
        )
    for name in at:
        variables.require_input(fit.design, name, "at")
    value_lists = [list(values) if np.ndim(values) else [values] for values in at.values()]
    scenario_count = math.prod(len(values) for values in value_lists)
    if not 0 < scenario_count <= MAX_SCENARIOS:
        raise ValueError(
            f"at must give from 1 to {MAX_SCENARIOS:,} combinations of values; "
            f"it gives {scenario_count:,}."
        )
    scenarios = [dict(zip(at, values, strict=True)) for values in product(*value_lists)]
    if at:
        frame, _, _ = fit.design.evaluate_new_data(Table(pd.DataFrame(scenarios), "at"), list(at))
        fit.design.warn_if_extrapolated(frame)
    return scenarios


def build_groups(fit: FittedModel, names: list[str]) -> AveragingGroups:
    """Return a group for each observed combination of the columns `names`; one if it is empty."""
    frame = fit.training.data.frame
    max_weight = float(get_raw_weights(fit.training.data).max())
    if not names:
        return AveragingGroups(pd.DataFrame(index=[0]), max_weight)
    for name in names:
        variables.require_input(fit.design, name, "by", fit.design.input_kinds)
    group_codes = frame.groupby(names, observed=True).ngroup().to_numpy(dtype=np.intp)
    group_count = group_codes.max() + 1
    if group_count > MAX_GROUPS:
        raise ValueError(
            f"by={names} makes {group_count:,} groups, and the limit is {MAX_GROUPS:,}. "
            "For a numeric predictor, use slopes() or at=."
        )
    representative_rows = np.zeros(group_count, dtype=np.intp)
    representative_rows[group_codes] = np.arange(len(group_codes))
    return AveragingGroups(
        frame[names].iloc[representative_rows].reset_index(drop=True), max_weight
    )
