"""The grids on which plots evaluate a fit, and the values at which other predictors are held."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.spatial import KDTree

from pymode.arrays import Floats, Ints, Mask
from pymode.formula.factors import NEW_LEVEL
from pymode.formula.frames import Table
from pymode.inference import variables
from pymode.inference.fitted import FittedModel

MAX_PLOTTED_ROWS = 100_000
CURVE_GRID_SIZE = 200
MAX_DEFAULT_GROUP_LEVELS = 6  # a factor with more levels is not chosen as the default by=
MAX_PLOTTED_LEVELS = 40
GROUP_QUANTILES = [0.1, 0.5, 0.9]  # of a numeric by=
# A grid excludes values beyond these quantiles by this multiple of the distance between them.
FENCE_QUANTILES = [0.05, 0.95]
FENCE_FACTOR = 3
# From a contour grid point to the nearest row, with each axis scaled to [0, 1]; as in mgcv's plots.
MAX_DISTANCE_TO_DATA = 0.1


def select_plotted_rows(row_count: int, max_rows: int = MAX_PLOTTED_ROWS) -> Ints:
    """Return the indices of all rows, or of a reproducible random subsample of `max_rows`."""
    if row_count <= max_rows:
        return np.arange(row_count)
    return np.random.default_rng(0).choice(row_count, max_rows, replace=False)


def is_categorical(fit: FittedModel, name: str) -> bool:
    """Return whether column `name` is plotted by level.

    That holds for labels, for binary columns, and for numbers that the formula treats as a factor.
    """
    column = fit.training.data.frame[name]
    if column.dtype.kind not in "fiMm" or column.isin([column.min(), column.max()]).all():
        return True
    return any(
        factor.levels is not None and len(factor.levels) == column.nunique()
        for factor in fit.training.data.design.factors.values()
        if name in factor.columns
    )


def choose_plot_variables(
    fit: FittedModel, candidates: list[str], x: str | None, always_group: bool = False
) -> tuple[str, str | None]:
    """Choose the predictor for the horizontal axis and the one that groups the curves.

    Parameters
    ----------
    fit : FittedModel
    candidates : list of str
        The columns to choose from.
    x : str or None
        The horizontal predictor. If None, the first numeric candidate, or else the first factor.
    always_group : bool
        Let any other candidate group the curves, and not only a factor with few levels.

    Returns
    -------
    x : str
    by : str or None
    """
    categorical_names = [name for name in candidates if is_categorical(fit, name)]
    numeric_names = [name for name in candidates if name not in categorical_names]
    x = x or (numeric_names + categorical_names)[0]
    if always_group:
        grouping_names = categorical_names + numeric_names
    else:
        grouping_names = [
            name
            for name in categorical_names
            if fit.training.data.frame[name].nunique() <= MAX_DEFAULT_GROUP_LEVELS
        ]
    by = next((name for name in grouping_names if name != x), None)
    return x, by


def choose_fixed_values(
    fit: FittedModel, at: Mapping[str, Any], varying: Collection[str | None]
) -> dict[str, Any]:
    """Return a value for each column not in `varying`: its value in `at`, or else a typical one."""
    if not isinstance(at, Mapping):
        raise TypeError(f"at must be a dict of values by column, as in {{'z': 1}}, not {at!r}.")
    for name, value in at.items():
        variables.require_input(fit.design, name, "at", fit.design.input_kinds)
        if np.ndim(value) and name not in varying:
            raise ValueError(f"at gives {name!r} several values. Give one, or add by={name!r}.")
    fixed_names = [name for name in fit.design.input_kinds if name not in varying]
    defaults = {name: _choose_typical_value(fit, name) for name in fixed_names if name not in at}
    defaults |= _find_identified_values(fit, defaults)
    return {name: at[name] if name in at else defaults[name] for name in fixed_names}


def _choose_typical_value(fit: FittedModel, name: str) -> Any:
    """Return a number's median, a random effect's new level, or a factor's most frequent level."""
    column = fit.training.data.frame[name][fit.training.row_fit.case_weights > 0]
    if not is_categorical(fit, name):
        return column.quantile(0.5, interpolation="lower")
    if name in fit.design.grouping_inputs:
        return NEW_LEVEL
    return column.mode().iloc[0]


def _find_identified_values(fit: FittedModel, typical_values: dict[str, Any]) -> dict[str, Any]:
    """Return the fixed effects' columns at the fitted row that best matches `typical_values`.

    The most frequent levels of two fixed effects can be disconnected, and then their combination
    has no identified prediction.
    """
    if not fit.estimate.inestimable:
        return {}
    factors = [fit.design.factors[code] for code in fit.design.formula.absorbed]
    names = {name for factor in factors for name in factor.columns} & typical_values.keys()
    frame = fit.training.data.frame[fit.training.row_fit.case_weights > 0]
    match_counts = sum(
        (frame[name] == typical_values[name] for name in names), start=np.zeros(len(frame))
    )
    return {name: frame[name].iloc[np.argmax(match_counts)] for name in names}


def format_assignment(name: str, value: Any) -> str:
    """Return ``"name = value"``, or ``"a typical name"`` for a new level of a random effect."""
    if isinstance(value, str) and value == NEW_LEVEL:
        return f"a typical {name}"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return f"{name} = {text.removesuffix(' 00:00:00')}"


def format_caption(fit: FittedModel, fixed_values: Mapping[str, Any]) -> str:
    """Return a caption such as ``"at g = b, w = 0.25"`` for the predictors in `fixed_values`."""
    assignments = [
        format_assignment(name, value)
        for name, value in fixed_values.items()
        if name in fit.design.inputs
    ]
    return f"at {', '.join(assignments)}" if assignments else ""


def build_axis_grid(
    fit: FittedModel, name: str, values: pd.Series, grid_size: int = CURVE_GRID_SIZE
) -> pd.Series:
    """Return the distinct levels in `values`, or `grid_size` evenly spaced points across them.

    `values` is column `name` of the fitted data, or a subset of its rows.
    """
    if is_categorical(fit, name):
        return variables.sort_unique_values(values)
    if values.dtype.kind not in "fi":
        # Quantiles interpolate dates and durations, and preserve their unit and time zone.
        endpoints = pd.Series([values.min(), values.max()], dtype=values.dtype)
        grid = endpoints.quantile(np.linspace(0, 1, grid_size))
        return grid.rename(name).reset_index(drop=True)
    # Outliers are excluded, because one would compress all other rows into a small range.
    lower, upper = values.quantile(FENCE_QUANTILES)
    if upper > lower:
        margin = FENCE_FACTOR * (upper - lower)
        values = values[values.between(lower - margin, upper + margin)]
    factors = fit.design.factors.values()
    is_integer = variables.is_integer_only(factors, fit.training.data.frame, name)
    dtype = int if is_integer else float
    return pd.Series(np.linspace(values.min(), values.max(), grid_size, dtype=dtype), name=name)


def choose_group_values(fit: FittedModel, by: str, at: Mapping[str, Any]) -> list[Any]:
    """Return the values of `by` to plot: those in `at`, quantiles, or the most frequent levels."""
    column = fit.training.data.frame[by]
    if by in at:
        values = list(at[by]) if np.ndim(at[by]) else [at[by]]
        # Evaluating the values raises an error for a wrong dtype or an unknown level.
        fit.design.evaluate_new_data(Table({by: values}, "at"), [by])
        return values
    if not is_categorical(fit, by):
        return list(column.quantile(GROUP_QUANTILES, interpolation="lower").drop_duplicates())
    level_counts = column[fit.training.row_fit.case_weights > 0].astype(object).value_counts()
    frequent_levels = level_counts.index[:MAX_PLOTTED_LEVELS]
    return [level for level in build_axis_grid(fit, by, column) if level in frequent_levels]


def build_curve_grids(
    fit: FittedModel, x: str, by: str | None, at: Mapping[str, Any]
) -> dict[str, pd.DataFrame]:
    """Return the predictors along each curve, by its label; the label is "" if `by` is None.

    The curve for a level of a factor spans only the range of `x` within that level.
    """
    frame = fit.training.data.frame
    fixed_values = choose_fixed_values(fit, at, varying=[x, by])
    if by is None:
        return {"": pd.DataFrame({x: build_axis_grid(fit, x, frame[x]), **fixed_values})}
    is_factor = is_categorical(fit, by)
    curve_grids = {}
    for group_value in choose_group_values(fit, by, at):
        group_x = frame[x][frame[by] == group_value] if is_factor else frame[x]
        x_grid = build_axis_grid(fit, x, group_x if len(group_x) else frame[x])
        grid = pd.DataFrame({x: x_grid, by: group_value, **fixed_values})
        curve_grids[format_assignment(by, group_value)] = grid
    return curve_grids


def is_near_data(x: pd.Series, y: pd.Series, x_grid: pd.Series, y_grid: pd.Series) -> Mask:
    """Return whether each grid point is within `MAX_DISTANCE_TO_DATA` of a data point (x, y).

    The result has shape (len(y_grid) * len(x_grid),), and `x_grid` varies fastest.
    """
    data_points = np.column_stack([_scale_to_grid(x, x_grid), _scale_to_grid(y, y_grid)])
    mesh = np.meshgrid(_scale_to_grid(x_grid, x_grid), _scale_to_grid(y_grid, y_grid))
    grid_points = np.stack(mesh, axis=-1).reshape(-1, 2)
    distances, _ = KDTree(data_points).query(grid_points)
    return np.asarray(distances < MAX_DISTANCE_TO_DATA)


def _scale_to_grid(values: pd.Series, grid: pd.Series) -> Floats:
    """Rescale `values` linearly so that `grid` spans [0, 1]."""
    return ((values - grid.iloc[0]) / (grid.iloc[-1] - grid.iloc[0])).to_numpy(dtype=float)
