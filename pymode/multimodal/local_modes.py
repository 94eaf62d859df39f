"""The search for all local modes at one anchor point, by local linear mean shift.

Each mode is a plane: its value at the anchor, followed by its slopes per lengthscale.
"""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, compute_weighted_quantiles
from pymode.kernels.modal import GAUSSIAN, scale_residuals
from pymode.noise.residual_peak import compute_antimode_deviance
from pymode.runtime import update_progress
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.losses import ModalLoss, QuantileLoss

# The search
MODE_RADIUS = 2  # in bandwidths; a mode explains the rows within it
MIN_UNEXPLAINED_ROWS = 5  # for another mode to be sought
START_QUANTILES = [0.02, 0.07, 0.17, 0.32, 0.5, 0.68, 0.83, 0.93, 0.98]
MEDIAN_TOLERANCE = 0.05
MEDIAN_MAX_STEPS = 8
MEAN_SHIFT_TOLERANCE = 1e-2
MEAN_SHIFT_MAX_STEPS = 12
MIN_MODE_SEPARATION = 1.5  # in bandwidths

# The test of a mode against the antimode, which is the lowest density between it and another mode
MIN_SIGNIFICANCE = 1.0  # z statistic
CONCLUSIVE_SIGNIFICANCE = 3.0
RANGE_QUANTILES = [0.1, 0.9]
BANDWIDTHS_PER_TEST = 8.0  # each such length of the residuals' range counts as a separate test
ANTIMODE_FRACTIONS = np.linspace(0.2, 0.8, 7)[:, None]  # of the way to the other mode
ANTIMODE_WINDOW = 3  # adjacent fractions whose counts are averaged
MIN_RELATIVE_SEPARATION = 0.7  # of two planes at a row, over their separation at the anchor
MAX_CENTROID_DISTANCE = 0.65  # in lengthscales, from the anchor to the centroid of a mode's rows
MIN_KERNEL_WEIGHT = 1e-100
MIN_COUNT = 1e-9


class LocalMode(NamedTuple):
    """A local mode, and the bandwidth at which it was found.

    Attributes
    ----------
    plane : ndarray of shape (1 + predictor_count,)
        The value at the anchor, and the slopes per lengthscale.
    bandwidth
        The modal kernel's bandwidth, on the standardized response.
    significance
        A z statistic for its density against the antimode's; infinite for the highest mode.
    """

    plane: Floats
    bandwidth: float
    significance: float


def find_local_modes(problem: Problem, bandwidths: list[float]) -> list[LocalMode]:
    """Find the highest mode, and each other that a significant antimode separates from the rest.

    The other modes are sought without the highest one's rows, which would attract any plane near
    them.

    Parameters
    ----------
    problem
        The local linear problem at one anchor.
    bandwidths
        In increasing order. Wider ones add the modes that are too broad for narrower ones.
    """
    update_progress()
    highest_plane = _run_mean_shift(problem, bandwidths[0])[0]
    modes = [LocalMode(plane=highest_plane, bandwidth=bandwidths[0], significance=np.inf)]
    is_unexplained = np.abs(problem.compute_residuals(highest_plane)) > MODE_RADIUS * bandwidths[0]
    if np.count_nonzero(is_unexplained) < MIN_UNEXPLAINED_ROWS:
        return modes
    remainder = problem.take(np.flatnonzero(is_unexplained))
    residuals = remainder.response - remainder.compute_fitted(highest_plane)
    residual_range = float(
        np.ptp(compute_weighted_quantiles(residuals, remainder.case_weights, RANGE_QUANTILES))
    )
    for bandwidth in bandwidths:
        # Rows that span many bandwidths give as many opportunities for a spurious mode.
        test_count = max(residual_range / (BANDWIDTHS_PER_TEST * bandwidth), 1.0)
        multiplicity_penalty = 2 * np.log(test_count)
        for plane in _run_mean_shift(remainder, bandwidth):
            modes = _add_significant_mode(problem, modes, plane, bandwidth, multiplicity_penalty)
        planes = np.array([mode.plane for mode in modes])
        distances = np.abs(remainder.compute_residuals(planes)).min(axis=0)
        unexplained_count = np.count_nonzero(distances > MODE_RADIUS * bandwidth)
        is_inconclusive = any(mode.significance < CONCLUSIVE_SIGNIFICANCE for mode in modes)
        if not is_inconclusive and unexplained_count < MIN_UNEXPLAINED_ROWS:
            break
    return modes


def _run_mean_shift(problem: Problem, bandwidth: float) -> list[Floats]:
    """Return the distinct planes that mean shift reaches from many starts, the highest first."""
    loss = ModalLoss(bandwidth)
    starts = _create_starts(problem, bandwidth)
    planes = solve_irls(
        problem, loss, starts, tolerance=MEAN_SHIFT_TOLERANCE, max_steps=MEAN_SHIFT_MAX_STEPS
    ).coef
    distinct_planes: list[Floats] = []
    for plane in planes[np.argsort(problem.compute_objective(loss, planes))]:
        if all(abs(plane[0] - other[0]) > bandwidth for other in distinct_planes):
            distinct_planes.append(plane)
    return distinct_planes


def _create_starts(problem: Problem, bandwidth: float) -> Floats:
    """Return planes at several quantiles: some parallel to the median fit, and some constant."""
    constant_median = problem.create_zero_coef()
    constant_median[0, 0] = compute_weighted_quantiles(
        problem.response, problem.case_weights, [0.5]
    )[0]
    median_plane = solve_irls(
        problem,
        QuantileLoss(bandwidth),
        constant_median,
        tolerance=MEDIAN_TOLERANCE,
        max_steps=MEDIAN_MAX_STEPS,
    ).coef[0]
    parallel_starts = np.tile(median_plane, (len(START_QUANTILES), 1))
    residuals = problem.compute_residuals(median_plane)
    parallel_starts[:, 0] += compute_weighted_quantiles(
        residuals, problem.case_weights, START_QUANTILES
    )
    constant_quantiles = START_QUANTILES[1::2]
    constant_starts = problem.create_zero_coef(len(constant_quantiles))
    constant_starts[:, 0] = compute_weighted_quantiles(
        problem.response, problem.case_weights, constant_quantiles
    )
    return np.vstack([parallel_starts, constant_starts])


def _add_significant_mode(
    problem: Problem,
    modes: list[LocalMode],
    plane: Floats,
    bandwidth: float,
    multiplicity_penalty: float,
) -> list[LocalMode]:
    """Return `modes` with `plane` added if it is significant.

    It replaces any nearby modes, unless one of those is conclusive or at least as significant.
    `multiplicity_penalty` is subtracted from its deviance.
    """
    min_separation = MIN_MODE_SEPARATION * bandwidth
    nearby_modes = [mode for mode in modes if abs(mode.plane[0] - plane[0]) <= min_separation]
    distant_modes = [mode for mode in modes if abs(mode.plane[0] - plane[0]) > min_separation]
    threshold = max((mode.significance for mode in nearby_modes), default=MIN_SIGNIFICANCE)
    if threshold > CONCLUSIVE_SIGNIFICANCE:
        return modes
    deviance = min(_test_antimode(problem, bandwidth, plane, mode.plane) for mode in distant_modes)
    significance = float(np.sqrt(max(deviance - multiplicity_penalty, 0.0)))
    if significance > threshold:
        return [*distant_modes, LocalMode(plane, bandwidth, significance)]
    return modes


def _test_antimode(problem: Problem, bandwidth: float, plane: Floats, other_plane: Floats) -> float:
    """Return the Poisson deviance of the rows at `plane` against the antimode before `other_plane`.

    It is 0 if the antimode has at least as many rows.
    """
    difference = other_plane - plane
    path = np.vstack([plane, plane + ANTIMODE_FRACTIONS * difference])
    kernel_weights = (
        GAUSSIAN.phi(scale_residuals(problem.compute_residuals(path), bandwidth))
        * problem.case_weights
    )
    mode_weights = kernel_weights[0] + MIN_KERNEL_WEIGHT
    offset_sums = problem.design_matrix.rmatvec(mode_weights)[1:]
    if np.linalg.norm(offset_sums) > MAX_CENTROID_DISTANCE * mode_weights.sum():
        return 0.0  # the mode's rows lie to one side, so its branch ends before the anchor
    # Rows at which the two planes converge cannot show an antimode.
    kernel_weights *= problem.compute_fitted(difference) / difference[0] > MIN_RELATIVE_SEPARATION
    # Sums of weights are converted to effective numbers of rows.
    counts = kernel_weights.sum(axis=1) * mode_weights.sum() / (mode_weights @ mode_weights)
    counts += MIN_COUNT
    # A plane can pass through a few rows wherever they lie, so those are not evidence.
    mode_count = counts[0] - len(plane) / 2
    moving_average = np.ones(ANTIMODE_WINDOW) / ANTIMODE_WINDOW
    min_count = np.convolve(counts[1:], moving_average, mode="valid").min()
    if mode_count <= min_count:
        return 0.0
    return float(compute_antimode_deviance(mode_count, min_count))
