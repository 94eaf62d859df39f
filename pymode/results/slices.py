"""Build the panels of `plot_slices`: the response's distribution at some values of a predictor."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, compute_weighted_quantiles
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.variables import require_input
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.outcomes import CurveRows
from pymode.plots.panel import ModeInterval, PointMassShare, SlicePanel
from pymode.results import grids
from pymode.results.intervals import compute_mode_band
from pymode.results.labels import list_response_labels

MAX_SLICES = 24
SLICE_QUANTILES = [0.1, 0.37, 0.63, 0.9]  # of a numeric predictor
# A slice of a numeric predictor has this fraction of the rows, and at least this many.
SLICE_ROW_FRACTION = 0.2
MIN_SLICE_ROWS = 30
MAX_LISTED_POINT_MASSES = 4

# The horizontal axis covers a prediction interval at this alpha, and these observed quantiles.
AXIS_ALPHA = 0.03
CONTINUOUS_AXIS_QUANTILES = [0.03, 0.97]
DISCRETE_AXIS_QUANTILES = [0.005, 0.995]
AXIS_MARGIN = 0.05  # as a fraction of that range
DENSITY_GRID_SIZE = 300


def build_slice_panels(
    fit: FittedModel, x: str | None, at: Any, alpha: float
) -> tuple[list[SlicePanel], str]:
    """Return a panel for each slice, and the caption. See `ModalResults.plot_slices`."""
    frame = fit.training.data.frame
    critical_value = fit.critical_values.compute_value(alpha)
    if x is not None:
        require_input(fit.design, x, "x")
    if not fit.design.inputs:
        fixed_values = grids.choose_fixed_values(fit, at={}, varying=[])
        all_rows = np.arange(len(frame))
        return [_build_slice_panel(fit, fixed_values, all_rows, critical_value, title="")], ""

    x, _ = grids.choose_plot_variables(fit, fit.design.inputs, x)
    if not isinstance(at, Mapping):
        at = {} if at is None else {x: at}
    fixed_values = grids.choose_fixed_values(fit, at, varying=[x])
    is_factor = grids.is_categorical(fit, x)
    if x in at or is_factor:
        x_values = grids.choose_group_values(fit, x, at)
    else:
        x_values = list(frame[x].quantile(SLICE_QUANTILES, interpolation="lower").drop_duplicates())
    if not 0 < len(x_values) <= MAX_SLICES:
        raise ValueError(
            f"plot_slices() draws 1 to {MAX_SLICES} slices, and x={x!r} has {len(x_values)} "
            "values. Select values with at=."
        )

    panels = []
    for x_value in x_values:
        is_in_slice = frame[x] == x_value if is_factor else _mask_nearest_rows(frame[x], x_value)
        row_indices = np.flatnonzero(is_in_slice.to_numpy() & (fit.training.outcome_weights > 0))
        title = f"{grids.format_assignment(x, x_value)} ({len(row_indices):,} rows)"
        predictor_values = fixed_values | {x: x_value}
        panels.append(_build_slice_panel(fit, predictor_values, row_indices, critical_value, title))
    return panels, grids.format_caption(fit, fixed_values)


def compute_mode_interval(
    fit: FittedModel, row: PredictionRows, critical_value: float
) -> ModeInterval:
    """Return the mode and its confidence limits at a single complete `row`."""
    band = compute_mode_band(fit, row, critical_value)
    return ModeInterval(mode=band.fit[0], lower=band.lower[0], upper=band.upper[0])


def _mask_nearest_rows(column: pd.Series, value: Any) -> pd.Series:
    distances = (column - value).abs()
    fraction = min(max(SLICE_ROW_FRACTION, MIN_SLICE_ROWS / len(distances)), 1.0)
    return distances <= distances.quantile(fraction, interpolation="higher")


def _build_slice_panel(
    fit: FittedModel,
    predictor_values: dict[str, Any],
    row_indices: Ints,
    critical_value: float,
    title: str,
) -> SlicePanel:
    """Return the fit at `predictor_values`, with the responses of the fitted `row_indices`."""
    predictors = pd.DataFrame({name: [value] for name, value in predictor_values.items()}, [0])
    slice_row = fit.evaluator.build_rows(predictors, "at", all_columns=True)
    if not slice_row.is_complete.all() or np.isnan(fit.evaluator.predict_linear(slice_row)).any():
        location = grids.format_caption(fit, predictor_values)
        raise ValueError(f"The model has no curve {location}. Change at=.")
    builder = _SliceBuilder(fit, slice_row, row_indices, critical_value)
    if fit.response_model.support.lattice and fit.response_model.support.is_discrete:
        return builder.build_discrete_panel(title)
    return builder.build_continuous_panel(title)


class _SliceBuilder:
    """The quantities that the discrete and the continuous panel of one slice both need.

    Attributes
    ----------
    slice_curve
        The fitted curve at the slice's predictor values; a single row.
    interval : ModeInterval
        The mode there.
    prediction_limits : ndarray
        The finite limits of the prediction interval there.
    row_indices, response, weights : ndarray of shape (row_count,)
        The fitted rows in the slice, their responses, and their weights normalized to sum to 1.
    sample_curve
        The fitted curve at those rows.
    """

    def __init__(
        self, fit: FittedModel, slice_row: PredictionRows, row_indices: Ints, critical_value: float
    ) -> None:
        self.fit = fit
        self.slice_curve: CurveRows = fit.evaluator.compute_curve_rows(slice_row)
        self.interval = compute_mode_interval(fit, slice_row, critical_value)
        mode = np.array([self.interval.mode])
        outcomes = fit.response_model.outcomes
        limits = outcomes.compute_limits(self.slice_curve, AXIS_ALPHA, mode)[:, 0]
        self.prediction_limits = limits[np.isfinite(limits)]
        self.row_indices = row_indices
        response = fit.training.data.response[row_indices]
        self.response = fit.response_model.support.clip_values(response)
        weights = fit.training.outcome_weights[row_indices]
        self.weights = weights / (weights.sum() or 1.0)
        fitted_rows = fit.evaluator.build_rows(None)
        self.sample_curve: CurveRows = fit.evaluator.compute_curve_rows(fitted_rows).take(
            row_indices
        )

    def build_discrete_panel(self, title: str) -> SlicePanel:
        """Return the observed and the fitted probability of each value of the response."""
        support = self.fit.response_model.support
        lattice = support.lattice
        assert lattice is not None
        shown_values: list[float] = list(self.prediction_limits)
        if len(self.row_indices):
            shown_values.extend(
                compute_weighted_quantiles(self.response, self.weights, DISCRETE_AXIS_QUANTILES)
            )
        shown_values.append(self.interval.mode)
        first, last = lattice.get_positions(np.array([min(shown_values), max(shown_values)]))
        grid = lattice.get_values(np.arange(round(first), round(last) + 1.0))
        # Discrete responses cannot be shifted to the slice, so the fit is averaged over their rows.
        row_probabilities = self.fit.response_model.outcomes.compute_density(
            self.sample_curve, grid
        )
        observed = support.to_observed(self.response)
        return SlicePanel(
            title=title,
            values=grid,
            weights=np.array([self.weights @ (observed == value) for value in grid]),
            grid=grid,
            density=np.nan_to_num(row_probabilities) @ self.weights,
            interval=self.interval,
            point_masses=[],
            is_discrete=True,
            response_labels=list_response_labels(self.fit),
        )

    def build_continuous_panel(self, title: str) -> SlicePanel:
        """Return the responses, shifted to the slice, with the fitted density."""
        values, weights = self._shift_responses()
        grid = self._build_density_grid(values, weights)
        probability = self._compute_histogram_probability(values)
        return SlicePanel(
            title=title,
            values=values,
            weights=probability * weights / (weights.sum() or 1.0),
            grid=grid,
            density=self.fit.response_model.outcomes.compute_density(self.slice_curve, grid)[:, 0],
            interval=self.interval,
            point_masses=self._list_point_masses(),
        )

    def _shift_responses(self) -> tuple[Floats, Floats]:
        """Return the responses outside point masses at the slice's mode and scale, and weights."""
        fit = self.fit
        scale_model = fit.response_model.scale_model
        slice_scale = scale_model.compute_relative_scale(self.slice_curve.frame)
        scale_ratios = slice_scale / scale_model.compute_relative_scale(self.sample_curve.frame)
        residuals = fit.curve.scale * scale_ratios * fit.training.residuals[self.row_indices]
        values = fit.units.link.apply_inverse(self.slice_curve.linear + residuals)
        # A response that is shifted beyond a floor or cap belongs to that point mass.
        is_continuous = ~fit.response_model.is_point_mass[self.row_indices] & (
            values == fit.response_model.support.clip_values(values)
        )
        return values[is_continuous], self.weights[is_continuous]

    def _build_density_grid(self, values: Floats, weights: Floats) -> Floats:
        """Return a grid that covers most of `values`, both intervals and the peak scale."""
        shown_values: list[float] = list(self.prediction_limits)
        if len(values):
            shown_values.extend(
                compute_weighted_quantiles(values, weights, CONTINUOUS_AXIS_QUANTILES)
            )
        peak_scale = self.fit.response_model.compute_peak_scale(
            self.slice_curve.frame, self.slice_curve.linear
        )[0]
        lower = min(*shown_values, self.interval.lower, self.interval.mode)
        upper = max(*shown_values, self.interval.upper, lower + peak_scale)
        margin = AXIS_MARGIN * (upper - lower or 1)
        return np.linspace(lower - margin, upper + margin, DENSITY_GRID_SIZE)

    def _compute_histogram_probability(self, values: Floats) -> float:
        """Return the fitted probability outside the point masses and within follow-up.

        The histogram of `values` is scaled to it, so that its shape compares with the density's.
        """
        outcomes = self.fit.response_model.outcomes
        probability = 1 - outcomes.compute_pile_probabilities(self.slice_curve).sum()
        is_right_censored = np.isinf(self.fit.training.data.bounds.upper).any()
        if len(values) and is_right_censored and isinstance(outcomes, OutcomeModel):
            distribution = outcomes.build_distribution(self.slice_curve)
            probability *= distribution.cdf(values.max(keepdims=True))[0]
        return float(probability)

    def _list_point_masses(self) -> list[PointMassShare]:
        point_mass_values = self.fit.response_model.support.piles[:MAX_LISTED_POINT_MASSES]
        if not (point_mass_values and len(self.row_indices)):
            return []
        outcomes = self.fit.response_model.outcomes
        row_probabilities = outcomes.compute_pile_probabilities(self.sample_curve)
        fitted_probabilities = row_probabilities @ self.weights
        return [
            PointMassShare(
                value=value,
                observed=float(self.weights @ (self.response == value)),
                fitted=float(probability),
            )
            for value, probability in zip(point_mass_values, fitted_probabilities, strict=False)
        ]
