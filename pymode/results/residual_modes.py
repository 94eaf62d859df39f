"""Locate the main peak of a fit's residuals and any secondary mode, for the summary's notes."""

from itertools import product
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.inference.fitted import FittedModel
from pymode.noise.residual_peak import (
    ResidualPeak,
    compute_antimode_deviance,
    estimate_rounding_step,
    find_fitted_peak,
)

MAX_SAMPLE_ROWS = 20_000

# The search for a second branch counts residuals in sliding windows.
SEGMENT_COUNTS = (1, 2, 4, 8)  # the rows are split into this many ranges of fitted values
WINDOW_MULTIPLES = (2, 4, 8, 12)  # window widths, in peak scales
MIN_WINDOW_STEPS = 3  # the minimum window width, in rounding steps of the response
BINS_PER_WINDOW = 4
BIN_COUNT = 48
# A branch's count must exceed the preceding minimum by this many standard errors and this ratio.
MIN_Z_SCORE = 3.5
MIN_COUNT_RATIO = 2


class ResidualSample(NamedTuple):
    """A subsample of the residuals, on the standardized scale, and their peak at the fit.

    Attributes
    ----------
    row_indices : ndarray of shape (row_count,)
        The sampled rows, in order of their fitted values.
    residuals, weights : ndarray of shape (row_count,)
        The residuals divided by each row's relative scale, and the case weights.
    resolution : float
        The response's rounding step, or 0 if rounding is to be ignored.
    peak : ResidualPeak
    """

    row_indices: Ints
    residuals: Floats
    weights: Floats
    resolution: float
    peak: ResidualPeak


def sample_residuals(fit: FittedModel) -> ResidualSample:
    """Sample rows across the fitted values, and measure the peak of their residuals."""
    row_fit = fit.training.row_fit
    row_indices = fit.training.select_spanning_rows(
        MAX_SAMPLE_ROWS, is_excluded=fit.response_model.is_point_mass
    )
    is_censored = fit.training.data.bounds.is_one_sided[row_indices]
    if not is_censored.all():
        row_indices = row_indices[~is_censored]
    # Halfway to their leave-one-out values, the residuals have the variance of the noise.
    adjusted_residuals = fit.training.residuals + row_fit.loo_shift / 2
    residuals = (adjusted_residuals / row_fit.relative_scale)[row_indices]
    weights = row_fit.case_weights[row_indices]
    resolution = estimate_rounding_step(fit.training.data.response[row_indices]) / fit.units.unit
    if fit.estimate.bandwidth < resolution and not fit.response_model.support.is_rounded:
        resolution = 0.0
    peak = find_fitted_peak(residuals, weights, fit.loss.to_gaussian().scale, resolution)
    return ResidualSample(row_indices, residuals, weights, resolution, peak)


def find_second_branch(fit: FittedModel, sample: ResidualSample) -> float | None:
    """Return the median residual of a cluster of rows that is separated from the fit, or None.

    A branch may exist over only part of the fit's range, so the search runs over successively
    smaller ranges of fitted values, with several window widths, on both sides of the fit.
    """
    row_indices = sample.row_indices
    residuals = fit.training.residuals[row_indices]
    relative_scale = fit.training.row_fit.relative_scale[row_indices]
    min_width = (
        MIN_WINDOW_STEPS
        * estimate_rounding_step(fit.training.data.response[row_indices])
        / fit.units.unit
    )
    segments = [
        segment
        for segment_count in SEGMENT_COUNTS
        for segment in np.array_split(np.arange(len(row_indices)), segment_count)
    ]
    for segment, multiple, sign in product(segments, WINDOW_MULTIPLES, (-1, 1)):
        window_width = max(multiple * sample.peak.scale, min_width)
        positions = BINS_PER_WINDOW * sign * residuals[segment] / relative_scale[segment]
        positions = (positions / window_width).clip(-1, BIN_COUNT)
        window_start = _find_separated_window(positions)
        if window_start is not None:
            is_inside = (window_start <= positions) & (positions < window_start + BINS_PER_WINDOW)
            return float(np.median(residuals[segment][is_inside]))
    return None


def _find_separated_window(positions: Floats) -> int | None:
    """Return the first bin of the window whose count most exceeds the minimum nearer to the fit.

    `positions` are residuals in bins; negative ones are on the other side of the fit. The result
    is None if no window's excess is significant.
    """
    bin_indices = positions[positions >= 0].astype(np.intp)
    bin_counts = np.bincount(bin_indices, minlength=BIN_COUNT + 1)[:BIN_COUNT]
    counts = np.convolve(bin_counts, np.ones(BINS_PER_WINDOW), mode="valid")
    running_minimum = np.minimum.accumulate(counts)
    is_significant = compute_antimode_deviance(counts, running_minimum) > MIN_Z_SCORE**2
    is_significant &= counts > MIN_COUNT_RATIO * running_minimum
    if not is_significant.any():
        return None
    return int((is_significant * (counts - running_minimum)).argmax())
