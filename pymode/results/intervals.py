"""Confidence intervals for the mode, and prediction intervals for a new response."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from pymode.arrays import Floats
from pymode.distribution.regions import find_nested_interval
from pymode.formula.frames import Table
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows
from pymode.noise.band import Band

BAND_WIDTH_TOLERANCE = 1e-9  # relative; a band within it of the curve's band is that band


def propagate_nan(values: Floats, source: Floats) -> Floats:
    """Return `values`, broadcast against `source`, with NaN wherever `source` is not finite."""
    return values + 0 * source


def compute_t_test(
    fit: FittedModel, estimate: pd.Series, standard_error: pd.Series | Floats
) -> tuple[pd.Series, pd.Series]:
    """Return the t statistics and two-sided p-values for the hypothesis that `estimate` is 0.

    An estimate of exactly 0 has a statistic of 0, even if its standard error is 0.
    """
    statistic = (estimate / standard_error).mask(estimate == 0, 0.0)
    return statistic, 2 * stdtr(fit.estimate.covariance.df, -statistic.abs())


def compute_singleton_errors(fit: FittedModel, rows: PredictionRows) -> Floats:
    """Return the standard error that singleton levels add to each row's linear predictor."""
    singletons = fit.estimate.singletons
    if not singletons:
        return np.zeros(rows.model_frame.row_count)
    return singletons.compute_errors(rows.model_frame)


def compute_mode_band(fit: FittedModel, rows: PredictionRows, critical_value: float) -> Band:
    """Return the mode at `rows` with a band of `critical_value` standard errors."""
    margin = critical_value * fit.evaluator.compute_standard_errors(rows.design_matrix)
    return fit.evaluator.compute_band(rows, -margin, margin, critical_value)


def tabulate_confidence_interval(
    fit: FittedModel,
    rows: PredictionRows,
    standard_error: Floats,
    lower_offset: Floats,
    upper_offset: Floats,
    critical_value: float,
) -> pd.DataFrame:
    """Transform an interval for the linear predictor into one for the mode.

    Parameters
    ----------
    fit : FittedModel
    rows
        The rows at which to predict, of which kept_count are complete.
    standard_error : ndarray of shape (kept_count,)
        The standard error of the linear predictor, without that of singleton levels.
    lower_offset, upper_offset : ndarray of shape (kept_count,)
        The interval's limits minus the linear predictor, on the link scale.
    critical_value : float
        The t quantile for the interval's level.

    Returns
    -------
    DataFrame
        The columns ``fit``, ``se``, ``lower`` and ``upper`` on the scale of the response, with NaN
        at incomplete rows.
    """
    if fit.estimate.singletons:
        singleton_errors = compute_singleton_errors(fit, rows)
        singleton_margin = critical_value * singleton_errors
        standard_error = np.hypot(standard_error, singleton_errors)
        lower_offset = np.copysign(np.hypot(lower_offset, singleton_margin), lower_offset)
        upper_offset = np.copysign(np.hypot(upper_offset, singleton_margin), upper_offset)
    mode, lower, upper = fit.evaluator.compute_band(
        rows, lower_offset, upper_offset, critical_value
    )
    linear_predictor = fit.evaluator.predict_linear(rows)
    link = fit.units.link
    mode_error = standard_error * link.differentiate_inverse(linear_predictor)
    if fit.response_model.has_wider_bands:
        # Where a second mode or a point mass changes the band, derive the error from the band.
        curve_lower = link.apply_inverse(linear_predictor + lower_offset)
        curve_upper = link.apply_inverse(linear_predictor + upper_offset)
        is_curve_band = np.isclose(
            upper - lower, curve_upper - curve_lower, rtol=BAND_WIDTH_TOLERANCE, atol=0
        )
        band_error = np.maximum(mode - lower, upper - mode) / critical_value
        mode_error = np.where(is_curve_band, mode_error, band_error)
    return rows.to_frame(
        {"fit": mode, "se": propagate_nan(mode_error, mode), "lower": lower, "upper": upper}
    )


def tabulate_wald_interval(
    fit: FittedModel, rows: PredictionRows, standard_error: Floats, critical_value: float
) -> pd.DataFrame:
    """Return `tabulate_confidence_interval` for an interval that is symmetric on the link scale."""
    margin = critical_value * standard_error
    return tabulate_confidence_interval(
        fit,
        rows,
        standard_error,
        lower_offset=-margin,
        upper_offset=margin,
        critical_value=critical_value,
    )


def tabulate_symmetric_interval(
    rows: PredictionRows, estimate: Floats, standard_error: Floats, critical_value: float
) -> pd.DataFrame:
    """Return the columns ``fit``, ``se``, ``lower`` and ``upper`` for any estimate at `rows`."""
    margin = critical_value * standard_error
    return rows.to_frame(
        {
            "fit": estimate,
            "se": standard_error,
            "lower": estimate - margin,
            "upper": estimate + margin,
        }
    )


def compute_prediction_limits(
    fit: FittedModel, new: Any, rows: PredictionRows, alpha: float, mode: Floats
) -> Floats:
    """Return the limits of the prediction interval around `mode`, of shape (2, kept_count).

    The interval is split-conformal if the fit is calibrated. `new` is the table that `rows` came
    from, or None for the fitted rows; it has the column within whose levels the fit was calibrated.
    """
    curve_rows = fit.evaluator.compute_curve_rows(rows)
    conformal = fit.conformal
    if conformal is None:
        return fit.response_model.outcomes.compute_limits(curve_rows, alpha, mode)
    group_labels = None
    if conformal.by is not None:
        table = Table(fit.training.data.frame if new is None else new, "new")
        group_labels = table.get_column(conformal.by)[rows.is_complete]
    distribution = fit.response_model.outcomes.build_distribution(curve_rows)
    return find_nested_interval(distribution, conformal.adjust_alpha(alpha, group_labels), mode)
