"""Build the panels that `plot` and `plot_terms` draw, by evaluating a fit on grids."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints
from pymode.formula.frames import format_suggestion
from pymode.inference.comparators import fit_comparator
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.term_estimates import compute_level_effects, decompose_terms
from pymode.inference.variables import require_input
from pymode.matrix import DenseMatrix
from pymode.noise.band import Band
from pymode.plots.panel import ContourPanel, Line, Panel
from pymode.results import grids
from pymode.results.intervals import compute_mode_band
from pymode.results.labels import format_link_suffix, list_response_labels
from pymode.terms.random import RandomEffect

RESPONSE_JITTER = 0.2  # as a fraction of the step between a discrete response's values
CONTOUR_GRID_SIZE = 60  # along each axis

# Evaluates the plotted function and its confidence band at some rows.
type BandFunction = Callable[[PredictionRows], Band]
# Maps the indices of fitted rows, and their predictors with the fixed values substituted, to the
# vertical positions of their points.
type PointFunction = Callable[[Ints, pd.DataFrame], Floats]


def build_fit_panel(
    fit: FittedModel,
    x: str | Sequence[str] | None,
    by: str | None,
    at: Mapping[str, Any],
    critical_value: float,
    reference_curves: list[str],
) -> Panel | ContourPanel:
    """Return the fitted mode against one or two predictors, with the others held fixed.

    Parameters
    ----------
    fit : FittedModel
    x, by, at
        As in `ModalResults.plot`.
    critical_value : float
        The half-width of the confidence band in standard errors; 0 for no band.
    reference_curves : list of {"mean", "median"}
        Further curves to fit and add.

    Returns
    -------
    Panel or ContourPanel
        A `ContourPanel` if `x` names two predictors.
    """
    x_names: list[Any] = [x] if x is None or isinstance(x, str) else list(x)
    for name in x_names:
        if name is not None:
            require_input(fit.design, name, "x")
    if by is not None:
        require_input(fit.design, by, "by")
    if len(x_names) == 1:
        x_name, by = _choose_fit_variables(fit, x_names[0], by, at)
        return _build_mode_panel(fit, x_name, by, at, critical_value, reference_curves)
    if (
        len(set(x_names)) != 2
        or by
        or reference_curves
        or any(grids.is_categorical(fit, name) for name in x_names)
    ):
        raise ValueError(
            f"x={x!r} requests a contour plot, which takes two numeric predictors and no by=, "
            "mean= or median=. For a factor, use plot(x, by=)."
        )
    return _build_contour_panel(
        fit,
        x_names,
        at,
        band_function=partial(compute_mode_band, fit, critical_value=0.0),
        label=f"mode of {fit.design.formula.response}",
        has_caption=True,
    )


def compute_reference_curve(fit: FittedModel, coefficients: Floats, rows: PredictionRows) -> Floats:
    """Return the curve at `rows` for other `coefficients`, on the scale of the response."""
    return fit.units.to_response(rows.design_matrix.matvec(coefficients), rows.model_frame)


def _choose_fit_variables(
    fit: FittedModel, x: str | None, by: str | None, at: Mapping[str, Any]
) -> tuple[str, str | None]:
    """Return `x` and `by` with defaults for None, preferably from the predictors not in `at`."""
    predictor_names = fit.design.inputs
    fixed_values = grids.choose_fixed_values(fit, at, varying=[x, by])
    candidates = [name for name in predictor_names if name != by and (name == x or name not in at)]
    if not candidates:
        candidates = [name for name in fixed_values if name in predictor_names]
    if not candidates:
        raise ValueError(
            f"by={by!r} leaves no predictor for the horizontal axis. Pass it as x instead."
        )
    x, default_by = grids.choose_plot_variables(fit, candidates, x)
    return x, by or default_by


def _build_mode_panel(
    fit: FittedModel,
    x: str,
    by: str | None,
    at: Mapping[str, Any],
    critical_value: float,
    reference_curves: list[str],
) -> Panel:
    """Return the data, the modal curves and the reference curves against `x`."""
    if fit.response_model.support.is_discrete and fit.response_model.support.lattice:
        reference_curves = ["latent", *reference_curves]
    panel = _build_curve_panel(
        fit,
        x,
        by,
        at,
        band_function=partial(compute_mode_band, fit, critical_value=critical_value),
        point_function=partial(_adjust_responses, fit),
        ylabel=fit.design.formula.response,
    )
    if reference_curves and by:
        panel.lines = [line._replace(label=f"mode, {line.label}") for line in panel.lines]
    for target in reference_curves:
        coefficients = fit.curve.coef if target == "latent" else fit_comparator(fit, target)
        curve_function = partial(compute_reference_curve, fit, coefficients)
        for group_label, grid in grids.build_curve_grids(fit, x, by, at).items():
            label = f"{target}, {group_label}" if group_label else target
            curve = _evaluate_curve(fit, curve_function, grid)
            panel.lines.append(Line(label, x=grid[x], y=curve, lower=curve, upper=curve))
    panel.caption = grids.format_caption(fit, grids.choose_fixed_values(fit, at, varying=[x, by]))
    data = fit.training.data
    panel.is_censored = data.bounds.is_one_sided[grids.select_plotted_rows(len(data))]
    panel.response_labels = list_response_labels(fit)
    return panel


def _adjust_responses(fit: FittedModel, row_indices: Ints, predictors: pd.DataFrame) -> Floats:
    """Shift each response by the change in its linear predictor when moved to `predictors`.

    The shift is on the link scale. Rows in a point mass are not shifted. A discrete response is
    only jittered, because a shifted value could not occur.
    """
    response = fit.training.data.response[row_indices]
    support = fit.response_model.support
    lattice = support.lattice
    if support.is_discrete and lattice:
        jitter = np.random.default_rng(0).uniform(-RESPONSE_JITTER, RESPONSE_JITTER, len(response))
        return lattice.round_values(response, jitter)
    fitted_linear = fit.units.to_linear_predictor(
        fit.training.row_fit.working.fitted, fit.training.data.model_frame
    )
    panel_linear = _evaluate_curve(fit, fit.evaluator.predict_linear, predictors)
    shift = panel_linear - fitted_linear[row_indices]
    link = fit.units.link
    adjusted_response = support.clip_values(link.apply_inverse(link(response) + shift))
    return np.where(fit.response_model.is_point_mass[row_indices], response, adjusted_response)


def build_term_panels(
    fit: FittedModel, alpha: float, term_names: Sequence[str] | None, show_residuals: bool
) -> list[Panel | ContourPanel]:
    """Return panels of each term's centered effect. See `ModalResults.plot_terms`."""
    design = fit.training.data.design
    model = fit.curve.model
    critical_value = fit.critical_values.compute_value(alpha)
    factor_codes = {":".join(term): list(term) for term in design.formula.linear if term}
    factor_codes |= {term.name: term.factors for term in model.smooths}
    factor_codes |= {term.name: term.factors for term in model.random_effects}
    for name in term_names or ():
        if name not in factor_codes:
            raise KeyError(
                f"terms has {name!r}, which is not a term. {format_suggestion(name, factor_codes)}"
            )
    fitted_contributions = decompose_terms(fit.curve, fit.evaluator.build_rows(None))
    residuals = None
    if show_residuals:
        residuals = np.where(
            fit.response_model.is_point_mass, np.nan, fit.curve.scale * fit.training.residuals
        )

    panels: list[Panel | ContourPanel] = []
    for name in term_names or factor_codes:
        random_effect_panels = [
            _build_random_effect_panel(fit, term, coefficient_slice, critical_value)
            for term, coefficient_slice in zip(
                model.random_effects, model.random_slices, strict=True
            )
            if term.name == name
        ]
        if random_effect_panels:
            panels += random_effect_panels
            continue
        term_design, _, _ = fitted_contributions[name]
        column_means = term_design.rmatvec(fit.training.row_fit.case_weights)
        band_function = partial(_compute_term_band, fit, name, column_means, critical_value)
        columns = (column for code in factor_codes[name] for column in design.factors[code].columns)
        predictor_names = list(dict.fromkeys(columns))
        panels.append(_build_term_panel(fit, name, predictor_names, band_function, residuals))
    return panels


def _build_term_panel(
    fit: FittedModel,
    term_name: str,
    predictor_names: list[str],
    band_function: BandFunction,
    residuals: Floats | None,
) -> Panel | ContourPanel:
    """Return the panel of a linear or smooth term, with partial residuals if given `residuals`."""
    label = f"effect of {term_name}{format_link_suffix(fit)}"
    x, by = grids.choose_plot_variables(fit, predictor_names, x=None, always_group=True)
    is_surface = any(
        term.name == term_name and len(term.predictors) > 1 for term in fit.curve.model.smooths
    )
    if is_surface and by and residuals is None and not grids.is_categorical(fit, by):
        return _build_contour_panel(
            fit, [x, by], at={}, band_function=band_function, label=label, has_caption=False
        )
    point_function: PointFunction | None = None
    if residuals is not None:
        point_function = partial(_compute_partial_residuals, fit, band_function, residuals)
    panel = _build_curve_panel(
        fit, x, by, at={}, band_function=band_function, point_function=point_function, ylabel=label
    )
    fixed_values = grids.choose_fixed_values(fit, at={}, varying=[x, by])
    term_values = {name: fixed_values[name] for name in predictor_names if name in fixed_values}
    panel.caption = grids.format_caption(fit, term_values)
    return panel


def _compute_partial_residuals(
    fit: FittedModel,
    band_function: BandFunction,
    residuals: Floats,
    row_indices: Ints,
    predictors: pd.DataFrame,
) -> Floats:
    return _evaluate_band(fit, band_function, predictors).fit + residuals[row_indices]


def _compute_term_band(
    fit: FittedModel,
    term_name: str,
    column_means: Floats,
    critical_value: float,
    rows: PredictionRows,
) -> Band:
    """Return a term's contribution to the linear predictor, centered at `column_means`."""
    term_design, transform, shift = decompose_terms(fit.curve, rows)[term_name]
    centered_design = DenseMatrix(term_design.toarray() - column_means)
    variances = centered_design.multiply_right(transform).compute_quadratic_forms(
        fit.estimate.covariance.total
    )
    margin = critical_value * np.sqrt(variances.clip(0))
    effect = centered_design.matvec(transform @ fit.curve.coef + shift)
    return Band(fit=effect, lower=effect - margin, upper=effect + margin)


def _build_random_effect_panel(
    fit: FittedModel, term: RandomEffect, coefficient_slice: slice, critical_value: float
) -> Panel:
    """Return each level's effect and its confidence interval, sorted by effect."""
    effects, effect_errors = compute_level_effects(fit.estimate, term, coefficient_slice)
    order = np.argsort(effects)
    effects = effects[order]
    margin = critical_value * effect_errors[order]
    levels = pd.Series(fit.design.factors[term.grouping].levels).iloc[order]
    return Panel(
        xlabel=term.group,
        ylabel=f"effect of {term.label}{format_link_suffix(fit)}",
        x=levels,
        y=None,
        lines=[Line("effect", x=levels, y=effects, lower=effects - margin, upper=effects + margin)],
        levels=list(levels),
    )


def _evaluate_curve(
    fit: FittedModel, curve_function: Callable[[PredictionRows], Floats], predictors: pd.DataFrame
) -> Floats:
    """Evaluate `curve_function` at `predictors`, with NaN where the model is undefined."""
    rows = fit.evaluator.build_rows(predictors, "at", warn=False, all_columns=True)
    curve = np.full(len(predictors), np.nan)
    curve[rows.is_complete] = curve_function(rows)
    return curve


def _evaluate_band(fit: FittedModel, band_function: BandFunction, predictors: pd.DataFrame) -> Band:
    """Evaluate `band_function` at `predictors`, with NaN where the model is undefined."""
    rows = fit.evaluator.build_rows(predictors, "at", warn=False, all_columns=True)
    values = np.full((len(Band._fields), len(predictors)), np.nan)
    values[:, rows.is_complete] = band_function(rows)
    curve, lower, upper = values
    return Band(fit=curve, lower=lower, upper=upper)


def _build_contour_panel(
    fit: FittedModel,
    predictor_names: list[str],
    at: Mapping[str, Any],
    band_function: BandFunction,
    label: str,
    has_caption: bool,
) -> ContourPanel:
    """Return `band_function` on a grid of two numeric predictors, masked far from the data."""
    frame = fit.training.data.frame
    fixed_values = grids.choose_fixed_values(fit, at, varying=predictor_names)
    x, y = predictor_names
    x_grid = grids.build_axis_grid(fit, x, frame[x], CONTOUR_GRID_SIZE)
    y_grid = grids.build_axis_grid(fit, y, frame[y], CONTOUR_GRID_SIZE)
    grid = pd.merge(y_grid, x_grid, how="cross").assign(**fixed_values)
    row_indices = grids.select_plotted_rows(len(frame))
    is_shown = grids.is_near_data(
        frame[x].iloc[row_indices], frame[y].iloc[row_indices], x_grid, y_grid
    )
    values = np.where(is_shown, _evaluate_band(fit, band_function, grid).fit, np.nan)
    return ContourPanel(
        x=x_grid,
        y=y_grid,
        values=values.reshape(len(y_grid), len(x_grid)),
        label=label,
        caption=grids.format_caption(fit, fixed_values) if has_caption else "",
    )


def _build_curve_panel(
    fit: FittedModel,
    x: str,
    by: str | None,
    at: Mapping[str, Any],
    band_function: BandFunction,
    point_function: PointFunction | None,
    ylabel: str,
) -> Panel:
    """Return `band_function` against `x` for each value of `by`, with the data points.

    If `point_function` is None, the data are shown as a rug.
    """
    frame = fit.training.data.frame
    lines = []
    for label, grid in grids.build_curve_grids(fit, x, by, at).items():
        band = _evaluate_band(fit, band_function, grid)
        lines.append(
            Line(label or "mode", x=grid[x], y=band.fit, lower=band.lower, upper=band.upper)
        )
    row_indices = grids.select_plotted_rows(len(fit.training.data))
    fixed_values = grids.choose_fixed_values(fit, at, varying=[x, by])
    predictors = frame.iloc[row_indices].assign(**fixed_values)
    panel = Panel(
        xlabel=x,
        ylabel=ylabel,
        x=predictors[x],
        y=point_function(row_indices, predictors) if point_function else None,
        lines=lines,
        group_count=len(lines),
    )
    if by and grids.is_categorical(fit, by):
        group_values = pd.Index(grids.choose_group_values(fit, by, at), dtype=object)
        panel.group_indices = group_values.get_indexer(predictors[by].astype(object))
    if grids.is_categorical(fit, x):
        panel.levels = list(grids.build_axis_grid(fit, x, frame[x]))
    if fit.curve.model.norm.induces_sparsity and fit.training.row_fit.dual_coefs:
        panel.support_points = frame[x][np.any(fit.training.row_fit.dual_coefs, axis=0)]
    return panel
