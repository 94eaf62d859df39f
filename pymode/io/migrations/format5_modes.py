"""The most likely outcome under a result of format 5: its curve, or a more likely point mass."""

from collections.abc import Iterator

import numpy as np

from pymode.arrays import Floats
from pymode.data.response import ResponseUnits
from pymode.formula.model_frame import ModelFrame
from pymode.inference.estimate import Curve
from pymode.io.migrations.format5_noise import NoiseModel, PointMass
from pymode.noise.band import Band

MIN_SECONDARY_PROBABILITY = 0.3  # for a confidence band to extend to a secondary mode


def select_highest_mode(
    band: Band,
    noise: NoiseModel,
    model_frame: ModelFrame,
    curve: Curve,
    units: ResponseUnits,
    critical_value: float,
    has_scale_inputs: bool,
) -> Band:
    """Predict a point mass where it is more likely than the curve, and adjust the band.

    The band extends to every mode that is not significantly lower than the predicted one.

    Parameters
    ----------
    band
        The curve and its confidence limits, on the link's scale.
    noise, curve, units
        The saved noise model, the fitted mode and the units of the response.
    critical_value
        The z value for significance, or 0 if the limits are not needed.
    has_scale_inputs
        Whether `model_frame` determines the relative scale. If not, a typical scale is used for
        the prediction and the largest one for the limits.

    Returns
    -------
    Band
        The prediction and its limits, on the response's scale.
    """
    mode, lower, upper = np.array(band)
    if critical_value:
        for offset in _iter_branch_offsets(
            noise, model_frame, curve, critical_value, has_scale_inputs
        ):
            lower = np.minimum(lower, band.lower + offset)
            upper = np.maximum(upper, band.upper + offset)
    mode, lower, upper = noise.clip_to_support(
        units.link.apply_inverse(np.array([mode, lower, upper]))
    )
    for point_mass, z in compare_point_masses(
        band.fit, noise, model_frame, units, has_scale_inputs
    ):
        value = point_mass.value
        is_higher = z > 0
        is_insignificant = np.abs(z) <= critical_value
        mode = np.where(is_higher, value, mode)
        lower = np.where(is_insignificant, np.fmin(lower, value), np.where(is_higher, value, lower))
        upper = np.where(is_insignificant, np.fmax(upper, value), np.where(is_higher, value, upper))
    nan_where_undefined = 0 * mode
    return Band(fit=mode, lower=lower + nan_where_undefined, upper=upper + nan_where_undefined)


def compare_point_masses(
    linear_predictor: Floats,
    noise: NoiseModel,
    model_frame: ModelFrame,
    units: ResponseUnits,
    has_scale_inputs: bool = True,
) -> Iterator[tuple[PointMass, Floats]]:
    """Yield the point masses in reverse order, each with a z statistic at every row.

    The statistic is positive where the point mass is more likely than the curve's peak and than
    every point mass yielded before it.
    """
    relative_scale: Floats | float = 1.0
    if has_scale_inputs and noise.point_masses and noise.rounding_step:
        relative_scale = noise.compute_relative_scale(model_frame)
    peak_probability = noise.compute_peak_probability(
        relative_scale * units.link.differentiate_inverse(linear_predictor) / units.slope
    )
    # The curve is NaN at a level whose rows are all in point masses. The threshold is then 1/2.
    best_probability = np.where(np.isnan(linear_predictor), 1.0, peak_probability)
    for point_mass in reversed(noise.point_masses):
        weight_model = point_mass.weight_model
        probability = weight_model.predict_probability(model_frame)
        if point_mass.is_tail:  # `best_probability` is already unconditional
            threshold = np.minimum(best_probability, 0.5)
            best_probability = np.maximum(probability, best_probability)
        else:  # the threshold solves p = (1 - p) * best_probability
            threshold = best_probability / (1 + best_probability)
            best_probability = np.maximum(probability, (1 - probability) * best_probability)
        # The peak's probability is assumed to have the same variance as that of the point mass.
        yield point_mass, weight_model.compute_z_statistic(model_frame, threshold) / np.sqrt(2)


def _iter_branch_offsets(
    noise: NoiseModel,
    model_frame: ModelFrame,
    curve: Curve,
    critical_value: float,
    has_scale_inputs: bool,
) -> Iterator[Floats]:
    """Yield each other branch's distance from the curve, with 0 where it cannot be the mode."""
    for peak in noise.secondary_modes:
        weight_model = peak.weight_model
        may_be_higher = weight_model.compute_z_statistic(model_frame, 0.5) > -critical_value
        may_be_higher &= weight_model.predict_probability(model_frame) > MIN_SECONDARY_PROBABILITY
        if has_scale_inputs:
            relative_scale = noise.compute_relative_scale(model_frame)
        else:
            relative_scale = np.full(model_frame.row_count, np.exp(noise.log_scale_bounds[1]))
        yield curve.scale * peak.offset * relative_scale * may_be_higher
    for transition in noise.transitions:
        term = curve.model.smooths[transition.smooth_index]
        columns = curve.model.smooth_slices[transition.smooth_index]
        predictor = model_frame.compute_coordinates(term.predictors)[:, 0]
        start, end = transition.interval
        is_in_transition = (start < predictor) & (predictor < end)
        multiplier = term.compute_multiplier(model_frame)
        if multiplier is not None:
            is_in_transition &= multiplier != 0
        row_indices = np.flatnonzero(is_in_transition)
        if len(row_indices):
            term_values = term.build_columns(model_frame.take(row_indices)).matvec(
                curve.coef[columns]
            )
            offsets = np.zeros((2, model_frame.row_count))
            offsets[:, row_indices] = transition.branch_values[:, None] - term_values
            yield from curve.scale * offsets
