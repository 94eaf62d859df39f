"""Estimation of the location, scale and height of the highest peak of the residuals' density.

Residuals are standardized, so that the response has a scale of about one. The section "The peak" of
docs/kernel-fit.md gives the equations.
"""

from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats, compute_effective_sample_size
from pymode.noise.histogram import Histogram, UniformGrid

MIN_PEAK_SCALE = 1e-6  # a peak of this scale is a point mass
MIN_SCALE_IN_STEPS = 0.6  # the minimum peak scale of a rounded response, in rounding steps
# The minimum Gaussian bandwidth that smooths over rounding, in rounding steps.
MIN_BANDWIDTH_IN_STEPS = 1.4
SMALL_SAMPLE_SIZE = 30  # a sample of about this size or less says little about the peak's shape
SQRT_TWO_PI = float(np.sqrt(2 * np.pi))
MASS_TOLERANCE = 1e-10  # keeps rounding error from deciding whether a mass is attained
HEIGHT_STANDARD_ERRORS = 2.5  # from a peak's height down to its lower bound
EDF_EXPONENT = 0.75

# The initial interval holds a mass of max(factor * n^exponent, ROWS_PER_EDF * edf / n), in a range.
INTERVAL_MASS_FACTOR = 2.5
INTERVAL_MASS_EXPONENT = -0.4
ROWS_PER_EDF = 3
INTERVAL_MASS_RANGE = (0.06, 0.7)
SMALL_SAMPLE_SCALE_RATIO = 1.3  # the minimum scale over the initial one, as n tends to 0

# A second start, from an interval of half the mass
MIN_HALVED_MASS = 0.15
MIN_HALVED_OBSERVATIONS = 1.5 * SMALL_SAMPLE_SIZE
MIN_HEIGHT_GAIN = 1.1

# A third start, from a broad interval, in case the peak is a small point mass
MIN_MODAL_POINT_MASS = 0.15  # a smaller share of rows at one value is a cap or a round number
BROAD_INTERVAL_MASS = 0.4
BROAD_MIN_SCALE_RATIO = 0.5
MAX_SPIKE_SCALE_RATIO = 0.03  # over the broad peak's scale

# The refinement. Its kernel's sd is clip(factor * N^exponent) peak scales, for N rows in the peak.
MAX_REFINEMENTS = 6
SCALE_TOLERANCE = 0.05  # relative
GRID_STEPS_PER_SCALE = 12
GRID_HALF_COUNT = 120
KERNEL_SD_FACTOR = 1.7
KERNEL_SD_EXPONENT = -0.2
KERNEL_SD_RANGE = (0.3, 1.0)
MIN_VARIANCE_SHARE = 0.1  # of the smoothed peak's, after the kernel's variance is subtracted

FITTED_PEAK_RADIUS = 1.5  # in bandwidths

# A secondary peak
PRIMARY_PEAK_RADIUS = 2.5  # in peak scales
MIN_SECONDARY_ROWS = 10
MIN_PEAK_SEPARATION = 1.5  # in units of the sum of both scales

# The rounding step
MAX_DISTINCT_SHARE = 0.8  # of the rows
MIN_LATTICE_SHARE = 0.2  # of the rows that are not at the most frequent value
MIN_ROWS_PER_SCALE_VALUE = 10


class ResidualPeak(NamedTuple):
    """A peak of the residuals' density.

    Attributes
    ----------
    location, height
        The position of the maximum, and the density there.
    scale
        The half-width at ``exp(-1/2)`` of the height; for a normal density, its standard deviation.
    effective_sample_size
        The effective number of rows in the peak.
    """

    location: float
    scale: float
    height: float
    effective_sample_size: float

    @property
    def is_point_mass(self) -> bool:
        """Whether the peak consists of equal residuals."""
        return self.scale <= MIN_PEAK_SCALE

    @property
    def height_lower_bound(self) -> float:
        """A lower confidence limit for the height, which discounts a spike of few rows."""
        return self.height * max(
            1 - HEIGHT_STANDARD_ERRORS / np.sqrt(self.effective_sample_size), 0.0
        )


def find_shortest_interval(values: Floats, weights: Floats, mass: float) -> tuple[float, float]:
    """Return the bounds of the shortest interval that has the fraction `mass` of the weight."""
    order = np.argsort(values)
    sorted_values = values[order]
    cumulative_weights = np.cumsum(weights[order])
    required_weight = (mass - MASS_TOLERANCE) * cumulative_weights[-1]
    preceding_weights = cumulative_weights - weights[order]
    end_indices = np.searchsorted(cumulative_weights, preceding_weights + required_weight)
    start_indices = np.flatnonzero(end_indices < len(values))
    lengths = sorted_values[end_indices[start_indices]] - sorted_values[start_indices]
    best_start = start_indices[np.argmin(lengths)]
    return float(sorted_values[best_start]), float(sorted_values[end_indices[best_start]])


def compute_observations_per_df(row_count: float, edf: float) -> float:
    """Return ``row_count * (2 / edf)^0.75``, or `row_count` if `edf` is at most 2.

    This is the sample size at which a straight line would overfit as much as a model with `edf`.
    """
    # Rounding keeps floating-point error from deciding a comparison with a threshold.
    return round(row_count * min(2 / max(edf, 1.0), 1.0) ** EDF_EXPONENT, 6)


def find_peak(
    residuals: Floats,
    weights: Floats,
    rounding_step: float = 0.0,
    edf: float = 0.0,
    design_effect: float = 1.0,
) -> ResidualPeak:
    """Find the highest peak of the residuals' density.

    The shortest interval with a given mass gives the start, which `refine_peak` improves.

    Parameters
    ----------
    residuals, weights : ndarray of shape (row_count,)
        The standardized residuals, and their case weights.
    rounding_step
        The step to which the response was rounded. It bounds the peak's scale from below.
    edf
        The effective degrees of freedom of the fit. A flexible fit can produce a spurious narrow
        peak, so the initial interval then has more mass.
    design_effect
        The factor by which dependence between rows inflates variances.
    """
    sample_size = compute_effective_sample_size(weights) / design_effect

    def refine_shortest_interval(mass: float, min_scale_ratio: float) -> ResidualPeak:
        lower, upper = find_shortest_interval(residuals, weights, mass)
        scale = (upper - lower) / (mass * SQRT_TWO_PI)
        start = ResidualPeak(
            location=(lower + upper) / 2, scale=scale, height=0.0, effective_sample_size=sample_size
        )
        # The lower bound on the scale is imposed as an equivalent rounding step.
        return refine_peak(
            residuals,
            weights,
            start,
            max(rounding_step, min_scale_ratio * scale / MIN_SCALE_IN_STEPS),
        )

    def compute_height_bound(candidate: ResidualPeak) -> float:
        return candidate._replace(
            effective_sample_size=candidate.effective_sample_size / design_effect
        ).height_lower_bound

    mass = max(
        INTERVAL_MASS_FACTOR * sample_size**INTERVAL_MASS_EXPONENT, ROWS_PER_EDF * edf / sample_size
    )
    mass = float(np.clip(mass, *INTERVAL_MASS_RANGE))
    # In a small sample a few close residuals arise by chance, and are not a narrower peak.
    observations_per_df = compute_observations_per_df(sample_size, edf)
    min_scale_ratio = SMALL_SAMPLE_SCALE_RATIO * np.exp(
        -((observations_per_df / SMALL_SAMPLE_SIZE) ** 2)
    )
    peak = refine_shortest_interval(mass, min_scale_ratio)

    # A sharp peak may have less mass than the interval.
    if mass > MIN_HALVED_MASS and observations_per_df > MIN_HALVED_OBSERVATIONS:
        sharp_peak = refine_shortest_interval(mass / 2, min_scale_ratio)
        if compute_height_bound(sharp_peak) > MIN_HEIGHT_GAIN * compute_height_bound(peak):
            peak = sharp_peak

    # A point mass with few of the rows is not the mode.
    if peak.effective_sample_size < MIN_MODAL_POINT_MASS * sample_size * design_effect:
        broad_peak = refine_shortest_interval(max(mass, BROAD_INTERVAL_MASS), BROAD_MIN_SCALE_RATIO)
        if peak.scale <= max(
            MAX_SPIKE_SCALE_RATIO * broad_peak.scale, MIN_SCALE_IN_STEPS * rounding_step
        ):
            peak = broad_peak
    return peak._replace(effective_sample_size=max(peak.effective_sample_size / design_effect, 1.0))


def refine_peak(
    residuals: Floats, weights: Floats, start: ResidualPeak, step: float
) -> ResidualPeak:
    """Refine the peak `start`, with a kernel density estimate whose bandwidth follows its scale.

    Each iteration locates the estimate's local maximum, measures its half-width v, and removes the
    effect of the kernel's standard deviation h, as ``scale^2 = v^2 - h^2``. The rounding `step`
    bounds both h and the scale from below.
    """
    sample_size = compute_effective_sample_size(weights)
    min_scale = max(MIN_PEAK_SCALE, MIN_SCALE_IN_STEPS * step)
    peak = start._replace(scale=max(start.scale, min_scale))
    for _ in range(MAX_REFINEMENTS):
        grid = UniformGrid(
            center=peak.location, step=peak.scale / GRID_STEPS_PER_SCALE, half_count=GRID_HALF_COUNT
        )
        histogram = Histogram.from_values(residuals, weights, grid)
        sd_ratio = np.clip(
            KERNEL_SD_FACTOR * peak.effective_sample_size**KERNEL_SD_EXPONENT, *KERNEL_SD_RANGE
        )
        kernel_sd = max(peak.scale * float(sd_ratio), min_scale)
        points = grid.points
        density = histogram.estimate_density(kernel_sd) + TINY
        location = histogram.find_local_maximum(density, peak.location)

        smoothed_height = float(np.interp(location, points, density))
        half_widths = _compute_half_widths(points, density, location, smoothed_height)
        smoothed_scale = max(sum(half_widths) / 2, kernel_sd)
        variance = max(smoothed_scale**2 - kernel_sd**2, MIN_VARIANCE_SHARE * smoothed_scale**2)
        scale = max(float(np.sqrt(variance)), min_scale)
        peak_mass = min(smoothed_height * smoothed_scale * SQRT_TWO_PI, 1.0)

        has_converged = abs(scale / peak.scale - 1) < SCALE_TOLERANCE
        peak = ResidualPeak(
            location=location,
            scale=scale,
            height=smoothed_height * smoothed_scale / scale,
            effective_sample_size=max(sample_size * peak_mass, 1.0),
        )
        if has_converged:
            break
    return peak


def _compute_half_widths(
    points: Floats, density: Floats, location: float, height: float
) -> tuple[float, float]:
    """Return how far right and left of `location` the density falls to exp(-1/2) of `height`."""
    level = height * np.exp(-0.5)
    distances = np.abs(points - location)
    is_right = points > location
    is_left = points < location
    return (
        _find_first_crossing(distances[is_right], density[is_right], level),
        _find_first_crossing(distances[is_left][::-1], density[is_left][::-1], level),
    )


def _find_first_crossing(distances: Floats, density: Floats, level: float) -> float:
    """Interpolate the distance at which `density` first falls below `level`; else the largest."""
    below_indices = np.flatnonzero(density < level)
    if not len(below_indices):
        return float(distances.max(initial=0.0))
    if below_indices[0] == 0:
        return float(distances[0])
    bracket = [below_indices[0], below_indices[0] - 1]  # in order of increasing density
    return float(np.interp(level, density[bracket], distances[bracket]))


def find_fitted_peak(
    residuals: Floats, weights: Floats, bandwidth: float, rounding_step: float
) -> ResidualPeak:
    """Find the peak that a fit with this Gaussian `bandwidth` is on. It need not be the highest."""
    distances = np.abs(residuals)
    radius = max(FITTED_PEAK_RADIUS * bandwidth, float(distances[weights > 0].min()))
    start = find_peak(residuals, weights * (distances <= radius), rounding_step)
    return refine_peak(residuals, weights, start, rounding_step)


def find_secondary_peak(
    residuals: Floats, weights: Floats, peak: ResidualPeak, rounding_step: float
) -> ResidualPeak | None:
    """Find the highest peak that is well separated from `peak`; None if there is none."""
    is_outside = np.abs(residuals - peak.location) > PRIMARY_PEAK_RADIUS * peak.scale
    outside_weights = weights * is_outside
    if compute_effective_sample_size(outside_weights) < MIN_SECONDARY_ROWS:
        return None
    # Without this bound on the resolution, any small point mass would be higher than `peak`.
    step = max(rounding_step, peak.scale / 2)
    start = find_peak(residuals, outside_weights, step)
    secondary = refine_peak(residuals, weights, start, step)
    min_distance = MIN_PEAK_SEPARATION * (peak.scale + secondary.scale)
    return secondary if abs(secondary.location - peak.location) > min_distance else None


def compute_antimode_deviance(peak_count: Any, antimode_count: Any) -> Any:
    """Return the Poisson deviance for equal rates at a peak and at an antimode.

    `peak_count` and `antimode_count` are row counts: two numbers, or two arrays of one shape.
    """
    counts = np.array([peak_count, antimode_count]) + TINY
    return 2 * (counts * np.log(counts / counts.mean(axis=0))).sum(axis=0)


def estimate_rounding_step(response: Floats) -> float:
    """Return the step to which `response` was rounded, or 0 if few of its values are tied."""
    values, counts = np.unique(response, return_counts=True)
    if len(values) < 2 or len(values) > MAX_DISTINCT_SHARE * len(response):
        return 0.0
    spacings = np.diff(values)
    # Only adjacent values that are both repeated indicate a lattice; one point mass does not.
    spacing_weights = np.minimum(counts[1:], counts[:-1]) - 1
    other_count = len(response) - counts.max()
    if spacing_weights.sum() >= MIN_LATTICE_SHARE * other_count:
        return float(np.median(np.repeat(spacings, spacing_weights)))
    # On a short ordinal scale, frequent values may alternate with rare ones.
    is_short_scale = MIN_ROWS_PER_SCALE_VALUE * len(values) < other_count
    return float(np.median(spacings)) if is_short_scale else 0.0
