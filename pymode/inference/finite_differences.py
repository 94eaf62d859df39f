"""Central differences of a model frame in one numeric column, which never span a jump."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Mask
from pymode.formula.design import Design
from pymode.formula.factors import Factor
from pymode.formula.model_frame import ModelFrame
from pymode.formula.scope import DAY
from pymode.inference.variables import find_dependent_factors

RELATIVE_STEP = 1e-5  # about the cube root of the machine epsilon, as suits a central difference
PROBE_FRACTION = 1e-3  # of the step, for a second difference quotient that detects a jump
SLOPE_TOLERANCE = 1e-2  # the relative difference up to which two quotients agree
# A jump at the row itself makes the ratio of the two quotients 1,000, and sqrt(x) at 0 makes it 32.
MAX_SLOPE_RATIO = 50.0
MAX_STEP_PER_VALUE = 10 * RELATIVE_STEP  # for a nonnegative column
MIN_STEP_ULPS = 1000  # a shift spans this many floating-point spacings, unless the step is smaller
ROUNDING_ERROR_ULPS = 8  # the assumed error in a factor's value
MICROSECOND = pd.Timedelta(microseconds=1)


class _Shift(NamedTuple):
    """A frame with one column shifted, and the signed `distance` as an array of one column."""

    frame: pd.DataFrame
    distance: Floats


class _Side(NamedTuple):
    """A factor's behavior on one side of each row.

    Attributes
    ----------
    values
        The factor's values one step away.
    slope
        The one-sided slope, excluding any jump.
    is_smooth, is_continuous
        Whether there is no jump within the step, and whether there is none at the row itself.
    """

    values: Floats
    slope: Floats
    is_smooth: Mask
    is_continuous: Mask


def perturb_column(
    design: Design, frame: pd.DataFrame, model_frame: ModelFrame, name: str
) -> tuple[ModelFrame, ModelFrame, Floats]:
    """Return model frames with the column `name` a step higher and lower, and their distance.

    A factor that jumps within the step is extrapolated from the piece that contains the row, and
    categorical factors are unchanged. At a kink the difference averages the one-sided slopes.
    """
    shift = _create_shifter(design, frame, name)
    above = dict(model_frame.values)
    below = dict(model_frame.values)
    for factor in find_dependent_factors(design, [name]):
        if factor.levels is None:
            above[factor.code], below[factor.code] = _perturb_factor(factor, shift)
    distance = (shift(1.0).distance - shift(-1.0).distance)[:, 0]
    return (
        ModelFrame(above, model_frame.row_count),
        ModelFrame(below, model_frame.row_count),
        distance,
    )


def _create_shifter(design: Design, frame: pd.DataFrame, name: str) -> Callable[[float], _Shift]:
    """Return a function that shifts the column `name` by a signed fraction of the step."""
    column = frame[name]
    low, high = design.input_ranges.get(name) or (column.min(), column.max())
    if column.dtype.kind in "Mm":
        return partial(_shift_times, frame, name, (high - low) * RELATIVE_STEP)
    values = column.to_numpy(dtype=float)
    step = np.full(len(values), RELATIVE_STEP * (float(high - low) or 1.0))
    if low >= 0:  # the curvature of a log or a root grows as the value approaches 0
        step = np.minimum(step, MAX_STEP_PER_VALUE * np.where(values > 0, values, np.inf))
    return partial(_shift_numbers, frame, name, step, is_nonnegative=low >= 0)


def _shift_times(frame: pd.DataFrame, name: str, step: Any, fraction: float) -> _Shift:
    """Shift a column of dates or durations by at least a microsecond; the distance is in days."""
    change = int(np.sign(fraction)) * max(abs(fraction) * step, MICROSECOND).floor("us")
    distance = np.full((len(frame), 1), change / DAY)
    return _Shift(frame.assign(**{name: frame[name] + change}), distance)


def _shift_numbers(
    frame: pd.DataFrame, name: str, step: Floats, fraction: float, *, is_nonnegative: bool
) -> _Shift:
    """Shift a numeric column. If it `is_nonnegative`, zeros are not shifted below zero."""
    values = frame[name].to_numpy(dtype=float)
    resolution = np.minimum(step, MIN_STEP_ULPS * np.spacing(np.abs(values)))
    shifted = values + np.sign(fraction) * np.maximum(abs(fraction) * step, resolution)
    if is_nonnegative and fraction < 0:
        shifted[values == 0] = 0.0
    return _Shift(frame.assign(**{name: shifted}), (shifted - values)[:, None])


def _perturb_factor(factor: Factor, shift: Callable[[float], _Shift]) -> tuple[Floats, Floats]:
    """Return a numeric factor's values a step above and a step below each row."""
    upper = shift(1.0)
    lower = shift(-1.0)
    if factor.code in factor.columns:  # the factor is the untransformed column
        return factor.evaluate(upper.frame), factor.evaluate(lower.frame)
    center = factor.evaluate(shift(0.0).frame)
    with np.errstate(all="ignore"):
        right = _evaluate_side(factor, center, upper, shift(PROBE_FRACTION))
        left = _evaluate_side(factor, center, lower, shift(-PROBE_FRACTION))
        right_slope = np.where(right.is_continuous, right.slope, left.slope)
        left_slope = np.where(left.is_continuous, left.slope, right.slope)
        if (is_isolated := ~(right.is_continuous | left.is_continuous)).any():
            outer_slope = _compute_outer_slope(factor, shift)
            right_slope = np.where(is_isolated, outer_slope, right_slope)
            left_slope = np.where(is_isolated, outer_slope, left_slope)
    return (
        np.where(right.is_smooth, right.values, center + right_slope * upper.distance),
        np.where(left.is_smooth, left.values, center + left_slope * lower.distance),
    )


def _evaluate_side(factor: Factor, center: Floats, step: _Shift, probe: _Shift) -> _Side:
    """Compare the difference quotients over `step` and over the much shorter `probe`.

    A jump inflates the quotient of any interval that spans it, so the smaller one is the slope.
    """
    values = factor.evaluate(step.frame)
    step_slope = (values - center) / step.distance
    probe_slope = (factor.evaluate(probe.frame) - center) / probe.distance
    rounding_error = ROUNDING_ERROR_ULPS * np.spacing(np.abs(center)) / np.abs(probe.distance)
    is_smooth = np.isclose(probe_slope, step_slope, rtol=SLOPE_TOLERANCE, atol=rounding_error)
    uses_step = is_smooth | (np.abs(step_slope) < np.abs(probe_slope))
    slope = np.where(uses_step, step_slope, probe_slope)
    is_continuous = is_smooth | (np.abs(probe_slope) <= MAX_SLOPE_RATIO * np.abs(slope))
    return _Side(values, slope, is_smooth, is_continuous)


def _compute_outer_slope(factor: Factor, shift: Callable[[float], _Shift]) -> Floats:
    """Return the slope just above each row if it has a finite limit there, and otherwise 0.

    It is used for rows with a jump on both sides, such as 0 in ``np.sign(x)``.
    """
    shifts = [shift(fraction) for fraction in (PROBE_FRACTION, 0.5, 1.0)]
    changes = np.diff([factor.evaluate(point.frame) for point in shifts], axis=0)
    inner, outer = changes / np.diff([point.distance for point in shifts], axis=0)
    return np.where(np.isclose(inner, outer, rtol=SLOPE_TOLERANCE, atol=0), outer, 0.0)
