"""Rules that choose a bandwidth from a fit's residuals. All are for the Gaussian modal kernel.

Throughout, `peak` is the highest peak of the residuals, `edf` is the fit's effective degrees of
freedom, and `rounding_step` is the response's, in the units of the residuals.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermeval

from pymode.arrays import TINY, Floats, compute_effective_sample_size, compute_median_and_mad
from pymode.kernel_control import KERNEL_CONTROL
from pymode.kernels.modal import GAUSSIAN
from pymode.noise.histogram import Histogram
from pymode.noise.influence import bin_residuals, compute_influence_functions, find_smoothed_mode
from pymode.noise.mode import locate_mode
from pymode.noise.residual_peak import (
    MIN_BANDWIDTH_IN_STEPS,
    MIN_PEAK_SCALE,
    ResidualPeak,
    find_secondary_peak,
)

# Bandwidths are in peak scales.
POINT_MASS_BANDWIDTH = 3
EFFICIENT_GRID_SIZE = 9
# A small sample cannot establish light tails, so the bandwidth is limited to SMALL_SAMPLE_BANDWIDTH
# + n / ROWS_PER_EXTRA_BANDWIDTH. A bandwidth of 3 is 95% efficient under normal noise.
SMALL_SAMPLE_BANDWIDTH = 3.2
ROWS_PER_EXTRA_BANDWIDTH = 100
TIE_EXPONENT = 25  # a bandwidth's weight in the average is this power of its relative efficiency
MIN_LIMITED_BANDWIDTH = 0.7
LIMIT_GRID_SIZE = 30
MIN_MSE_BANDWIDTH = 0.4
MSE_GRID_SIZE = 12
MAX_PILOT_DISTANCE = 12  # in standard deviations of the pilot kernel, which is negligible beyond


def choose_efficient_bandwidth(
    residuals: Floats, case_weights: Floats, peak: ResidualPeak, edf: float, rounding_step: float
) -> float:
    """Return the bandwidth of minimum variance, among those at which the fit stays on the peak.

    The variance is that of the kernel's influence function, times ``1 + k (edf + 2) / (n e^3)``.
    Here k is `KernelControl.finite_sample_coefficient`, n is the effective sample size, and e is
    the ratio of the loss's mean curvature to its mean IRLS weight. Bandwidths that nearly tie are
    averaged.
    """
    if peak.is_point_mass:
        return POINT_MASS_BANDWIDTH * peak.scale
    histogram = bin_residuals(residuals, case_weights, peak)
    sample_size = compute_effective_sample_size(case_weights)
    ratios = np.geomspace(
        KERNEL_CONTROL.min_bandwidth_ratio, KERNEL_CONTROL.max_bandwidth_ratio, EFFICIENT_GRID_SIZE
    )
    max_ratio = SMALL_SAMPLE_BANDWIDTH + sample_size / ROWS_PER_EXTRA_BANDWIDTH
    bandwidths: list[float] = []
    variances: list[float] = []
    for bandwidth in ratios[ratios < max_ratio] * peak.scale:
        center = find_smoothed_mode(histogram, peak, bandwidth, GAUSSIAN)
        # The narrowest bandwidth is always allowed.
        if bandwidths and _is_oversmoothed(histogram, peak, center, bandwidth):
            break
        influence = compute_influence_functions(
            histogram, center, peak.location, bandwidth, GAUSSIAN
        )
        # With few rows per parameter, a narrow bandwidth exceeds its asymptotic variance.
        finite_sample_factor = 1 + KERNEL_CONTROL.finite_sample_coefficient * (edf + 2) / (
            sample_size * min(influence.efficiency, 1.0) ** 3
        )
        bandwidths.append(bandwidth)
        variances.append(
            float(histogram.compute_variance(influence.true_mode)) * finite_sample_factor
        )
    tie_weights = (min(variances) / np.maximum(variances, TINY)) ** TIE_EXPONENT + TINY
    best_bandwidth = float(np.exp(np.average(np.log(bandwidths), weights=tie_weights)))
    secondary_peak = find_secondary_peak(residuals, case_weights, peak, rounding_step)
    best_bandwidth = _limit_for_secondary_peak(best_bandwidth, peak, secondary_peak)
    return max(best_bandwidth, MIN_BANDWIDTH_IN_STEPS * rounding_step)


def _is_oversmoothed(
    histogram: Histogram, peak: ResidualPeak, center: float, bandwidth: float
) -> bool:
    """Return whether the smoothed mode, `center`, has left the peak or has a close competitor."""
    if abs(center - peak.location) > KERNEL_CONTROL.max_mode_shift * peak.scale:
        return True
    density = histogram.estimate_density(bandwidth * GAUSSIAN.sd)
    points = histogram.grid.points
    is_local_maximum = (density[1:-1] > density[:-2]) & (density[1:-1] >= density[2:])
    maxima = np.flatnonzero(is_local_maximum) + 1
    other_maxima = maxima[np.abs(points[maxima] - center) > bandwidth / 2]
    center_height = np.interp(center, points, density) + TINY
    relative_height = float(density[other_maxima].max(initial=0.0) / center_height)
    return relative_height > KERNEL_CONTROL.max_secondary_height


def _limit_for_secondary_peak(
    bandwidth: float, peak: ResidualPeak, secondary_peak: ResidualPeak | None
) -> float:
    """Reduce a bandwidth at which a lower but broader peak, at any distance, is nearly as high."""
    if secondary_peak is None or secondary_peak.scale <= peak.scale:
        return bandwidth
    min_bandwidth = min(MIN_LIMITED_BANDWIDTH * peak.scale, bandwidth)
    grid = np.geomspace(min_bandwidth, bandwidth, LIMIT_GRID_SIZE)
    max_ratio = max(
        KERNEL_CONTROL.max_secondary_height, (1 + secondary_peak.height / peak.height) / 2
    )
    max_heights = max_ratio * _compute_smoothed_heights(peak, grid)
    is_allowed = _compute_smoothed_heights(secondary_peak, grid) < max_heights
    return float(grid[is_allowed].max(initial=grid[0]))


def _compute_smoothed_heights(peak: ResidualPeak, bandwidths: Floats) -> Floats:
    """Return the height of a normal peak after convolution with the kernel at each bandwidth."""
    return peak.height / np.hypot(1, bandwidths * GAUSSIAN.sd / peak.scale)


def choose_mse_bandwidth(
    residuals: Floats,
    case_weights: Floats,
    peak: ResidualPeak,
    edf: float,
    rounding_step: float,
    max_bandwidth: float,
) -> float:
    """Return the bandwidth of minimum mean squared error, for a fit without bias correction."""
    if peak.is_point_mass:
        return max_bandwidth
    histogram = bin_residuals(residuals, case_weights, peak)
    design_effect = 1.0
    mode = locate_mode(histogram, peak, design_effect, rounding_step)
    mode_variance = float(histogram.compute_variance(mode.influence))
    min_bandwidth = max(MIN_MSE_BANDWIDTH * peak.scale, MIN_BANDWIDTH_IN_STEPS * rounding_step)
    bandwidths = np.geomspace(min(min_bandwidth, max_bandwidth), max_bandwidth, MSE_GRID_SIZE)
    squared_errors = []
    for bandwidth in bandwidths:
        center = find_smoothed_mode(histogram, peak, bandwidth, GAUSSIAN)
        influence = compute_influence_functions(
            histogram, center, center, bandwidth, GAUSSIAN
        ).smoothed_mode
        # The error in the estimated mode inflates the squared difference by its variance.
        squared_bias = max((center - mode.location) ** 2 - mode_variance, 0.0)
        squared_errors.append(squared_bias + edf * float(histogram.compute_variance(influence)))
    return float(bandwidths[np.argmin(squared_errors)])


def estimate_noise_scale(residuals: Floats, case_weights: Floats) -> float:
    """Return the residuals' median absolute deviation, scaled to a normal standard deviation."""
    _, scale = compute_median_and_mad(residuals, case_weights)
    return max(scale, MIN_PEAK_SCALE)


def choose_plugin_bandwidth(
    residuals: Floats, case_weights: Floats, peak: ResidualPeak, edf: float
) -> float:
    """Return the plug-in bandwidth of Yao and Li (2014), for noise independent of the predictors.

    The kernel's standard deviation h satisfies ``h^7 = 3 v p g / (n g'''^2)``, where g and g''' are
    the noise's density and its third derivative at the mode, p is `edf`, n is the effective sample
    size, and v is the integral of the squared derivative of the standard normal density.
    """
    sample_size = compute_effective_sample_size(case_weights)
    # A kernel estimate of the third derivative, whose optimal bandwidth has the rate n^(-1/11).
    pilot_sd = peak.scale * peak.effective_sample_size ** (-1 / 11)
    distances = (peak.location - residuals) / pilot_sd
    distances = distances.clip(-MAX_PILOT_DISTANCE, MAX_PILOT_DISTANCE)
    normalized_weights = case_weights / case_weights.sum()
    kernel_weights = normalized_weights * np.exp(-distances * distances / 2) / np.sqrt(2 * np.pi)
    third_hermite = hermeval(distances, [0, 0, 0, 1])
    third_derivative = -(kernel_weights @ third_hermite) / pilot_sd**4

    kernel_roughness = 1 / (4 * np.sqrt(np.pi))
    numerator = 3 * kernel_roughness * edf * peak.height
    kernel_sd = (numerator / (sample_size * third_derivative**2 + TINY)) ** (1 / 7)
    # At a symmetric peak the third derivative is zero, and the rule would be unbounded.
    return float(min(kernel_sd / GAUSSIAN.sd, KERNEL_CONTROL.max_bandwidth_ratio * peak.scale))


def theorem2_schedule(
    nobs: float, gap: float = 1.0, beta: float = 2.0, s: float = 0.0
) -> tuple[float, float]:
    """Return the rates for sigma and lambda in Theorem 2 of the Markov paper.

    The theorem gives no constants or units, so these say how the two should change with the
    sample size, and are not values to pass to `modereg`.

    Parameters
    ----------
    nobs : float
        The number of observations.
    gap : float
        The absolute spectral gap, in (0, 1]; 1 for independent rows.
    beta : float
        The smoothness of the true function, in (0, 2].
    s : float
        The capacity exponent of the kernel, in [0, 2); near 0 for the Gaussian.

    Returns
    -------
    sigma, lam : float
        ``m^(-theta / (2 beta))`` and ``m^(-theta / beta)``, where ``m = (2 gap - gap^2) nobs``
        and ``theta = 2 beta / (8 beta + 5 s beta + 2 s + 4)``.
    """
    if not (nobs > 0 and 0 < gap <= 1 and 0 < beta <= 2 and 0 <= s < 2):
        raise ValueError(
            "theorem2_schedule() needs nobs > 0, 0 < gap <= 1, 0 < beta <= 2 and 0 <= s < 2; "
            f"got nobs={nobs}, gap={gap}, beta={beta} and s={s}."
        )
    theta = 2 * beta / (8 * beta + 5 * s * beta + 2 * s + 4)
    effective_sample_size = (2 * gap - gap**2) * nobs
    return effective_sample_size ** (-theta / (2 * beta)), effective_sample_size ** (-theta / beta)
