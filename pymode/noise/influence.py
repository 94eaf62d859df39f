"""Influence functions of the smoothed mode and of the true mode, from binned residuals."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats
from pymode.kernels.modal import GAUSSIAN, ModalKernel, scale_residuals
from pymode.noise.histogram import Histogram, UniformGrid
from pymode.noise.residual_peak import ResidualPeak

GRID_STEPS_PER_SCALE = 10
GRID_RADIUS = 18  # in peak scales
BANDWIDTH_TO_SMOOTHING_SD = 10  # a modal kernel with corners is smoothed by bandwidth / 10
MIN_MEAN_WEIGHT = 1e-12
MIN_EFFICIENCY = 0.02
MIN_SCALE_SENSITIVITY = 0.8  # as a share of the kernel-weighted second moment


class InfluenceFunctions(NamedTuple):
    """Influence functions on a histogram's grid.

    Attributes
    ----------
    smoothed_mode
        That of the kernel's own estimate, the smoothed mode.
    true_mode
        That of an estimate which follows the true mode, and is insensitive to the noise's scale.
    efficiency
        The mean curvature of the loss, as a share of the mean IRLS weight.
    """

    smoothed_mode: Floats
    true_mode: Floats
    efficiency: float


def bin_residuals(residuals: Floats, weights: Floats, peak: ResidualPeak) -> Histogram:
    """Bin `residuals` on a grid that is centered on `peak`, and fine enough to resolve it."""
    step = peak.scale / GRID_STEPS_PER_SCALE
    half_count = int(GRID_RADIUS * peak.scale / step)
    grid = UniformGrid(center=peak.location, step=step, half_count=half_count)
    return Histogram.from_values(residuals, weights, grid)


def find_smoothed_mode(
    histogram: Histogram, peak: ResidualPeak, bandwidth: float, kernel: ModalKernel
) -> float:
    """Return the local minimizer of the modal loss that descent from `peak` reaches."""
    if kernel is GAUSSIAN:
        density = histogram.estimate_density(bandwidth * kernel.sd)
    else:
        grid = histogram.grid
        smoothed_mass = grid.smooth_table(histogram.mass, bandwidth / BANDWIDTH_TO_SMOOTHING_SD)
        kernel_table = kernel.phi(scale_residuals(grid.offsets, bandwidth))
        density = np.convolve(smoothed_mass, kernel_table, mode="same")
    return histogram.find_local_maximum(density, peak.location)


def compute_influence_functions(
    histogram: Histogram, center: float, mode: float, bandwidth: float, kernel: ModalKernel
) -> InfluenceFunctions:
    """Compute the influence functions of the smoothed mode and of the true mode.

    Under skew, the kernel's location score also responds to a change in the noise's scale. It is
    combined with a scale score, so that the combination responds to a shift alone. Both scores
    vanish far from the peak, so outliers and other branches have no influence.

    Parameters
    ----------
    histogram
        The binned residuals.
    center
        The smoothed mode, on which the kernel is centered.
    mode
        The true mode, about which the noise's scale changes.
    bandwidth, kernel
        The modal kernel's bandwidth and shape.
    """
    grid = histogram.grid
    mass = histogram.mass
    positions = scale_residuals(grid.points - center, bandwidth)
    kernel_values = kernel.phi(positions)
    kernel_mass = float(mass @ kernel_values)
    second_moment = (mass * kernel_values) @ (positions * positions) / max(kernel_mass, TINY)

    def prepare_table(table: Floats) -> Floats:
        """Smooth `table` if the kernel has corners, and zero it for the rows beyond the grid."""
        if kernel.is_smooth:
            table = np.array(table, dtype=float)
        else:
            table = grid.smooth_table(table, bandwidth / BANDWIDTH_TO_SMOOTHING_SD)
        table[[0, 1, -2, -1]] = 0.0
        return table

    irls_weights = prepare_table(kernel.window(positions))
    location_score = prepare_table(kernel.compute_score(positions))
    scale_score = prepare_table(kernel_values * (positions * positions - second_moment))
    mean_weight = max(float(mass @ irls_weights), MIN_MEAN_WEIGHT)

    # The derivatives of the two mean scores (rows) in the noise's shift and log scale (columns).
    both_scores = np.array([location_score, scale_score])
    derivatives = np.gradient(both_scores, grid.step, axis=1)
    jacobian = np.c_[derivatives @ mass, derivatives @ (mass * (grid.points - mode))]
    jacobian[0, 0] = max(jacobian[0, 0], MIN_EFFICIENCY * mean_weight / bandwidth)
    # The tail of another branch can cancel the peak's sensitivity to scale, and inflate the score.
    jacobian[1, 1] = max(jacobian[1, 1], MIN_SCALE_SENSITIVITY * second_moment * kernel_mass)
    # Shifts are measured in bandwidths, so that both columns are dimensionless.
    shift_influence, _ = np.linalg.pinv(jacobian * [bandwidth, 1]) @ both_scores
    return InfluenceFunctions(
        smoothed_mode=location_score / jacobian[0, 0],
        true_mode=bandwidth * shift_influence,
        efficiency=float(jacobian[0, 0] * bandwidth / mean_weight),
    )
