"""Estimation of the mode of a sample, without the smoothing bias of a kernel density estimate.

Near its peak a density p is assumed to follow Pearson's equation,
``p'(u) / p(u) = (m - u) / Q(u)`` with Q a quadratic. That is exact for the normal, t, gamma and
beta families, and holds for any smooth density in a small enough window. Integrating by parts
against a function g gives ``E[(Q g)' + m g - u g] = 0``, which is linear in Q and in the mode m.
Hermite functions serve as g. There are more of them than the four parameters, and the
overidentifying restrictions test whether a window is too wide.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermevander

from pymode.arrays import TINY, Floats
from pymode.kernel_control import KERNEL_CONTROL
from pymode.noise.histogram import Histogram
from pymode.noise.residual_peak import ResidualPeak

WINDOW_RATIOS = np.array([0.5, 1.0, 2.0])  # in peak scales
PARAMETER_COUNT = 4  # the mode, and then the three coefficients of Q
GMM_ITERATIONS = 3
MAX_ABS_POSITION = 12  # in windows; the Hermite functions are negligible beyond it
COVARIANCE_RIDGE = 1e-12


class ModeEstimate(NamedTuple):
    """An estimate of the mode, with its influence function on the histogram's grid."""

    location: float
    influence: Floats


class _WindowEstimates(NamedTuple):
    """The estimates from several windows, along the first axis.

    Attributes
    ----------
    shifts : ndarray of shape (window_count,)
        The mode minus the peak's location.
    influences : ndarray of shape (window_count, point_count)
        The influence function of each shift.
    j_statistics : ndarray of shape (window_count,)
        Hansen's statistic for the overidentifying restrictions.
    """

    shifts: Floats
    influences: Floats
    j_statistics: Floats


def locate_mode(
    histogram: Histogram, peak: ResidualPeak, design_effect: float, min_window: float
) -> ModeEstimate:
    """Average the modes from several windows, weighted by their inverse mean squared errors.

    A window's mean squared error is estimated as ``V + B``. V is its variance, and B is the maximum
    of ``V * max(J - df, 0)`` over it and the narrower windows, for Hansen's statistic J.

    Parameters
    ----------
    histogram, peak
        The binned sample, and the peak on which the windows are centered.
    design_effect
        The factor by which dependence between rows inflates variances.
    min_window
        A lower bound on the windows' standard deviations, such as the rounding step.
    """
    windows = np.unique(np.maximum(WINDOW_RATIOS * peak.scale, min_window))
    estimates = _solve_moment_conditions(histogram, peak, design_effect, windows)
    variances = design_effect * histogram.compute_variance(estimates.influences) + TINY
    df = KERNEL_CONTROL.moment_condition_count - PARAMETER_COUNT
    # A misspecification in one window is assumed to persist in every wider one.
    squared_biases = np.maximum.accumulate(variances * np.maximum(estimates.j_statistics - df, 0))
    window_weights = 1 / (variances + squared_biases)
    window_weights /= window_weights.sum()
    shift = window_weights @ estimates.shifts.clip(-peak.scale, peak.scale)
    # Rows beyond the grid must have exactly zero influence, whatever their leverage.
    influence = window_weights @ (estimates.influences - estimates.influences[:, :1])
    influence[[1, -2, -1]] = 0.0
    return ModeEstimate(location=peak.location + float(shift), influence=influence)


def _solve_moment_conditions(
    histogram: Histogram, peak: ResidualPeak, design_effect: float, windows: Floats
) -> _WindowEstimates:
    """Solve each window's conditions by the iterated generalized method of moments (Hansen 1982).

    The conditions are ``E[targets - parameters @ regressors] = 0``. In the einsum subscripts, w is
    the window, k the parameter, e and f the equation, and p the grid point.
    """
    mass = histogram.mass
    equation_count = KERNEL_CONTROL.moment_condition_count
    positions = (histogram.grid.points - peak.location) / windows[:, None]
    positions = positions.clip(-MAX_ABS_POSITION, MAX_ABS_POSITION)
    envelope = np.exp(-positions * positions / 2)
    hermite = (hermevander(positions, equation_count) * envelope[..., None]).transpose(0, 2, 1)
    # As in the module's docstring. The derivative of a Hermite function is minus the next one.
    u = positions[:, None]
    g = hermite[:, :-1]
    g_prime = -hermite[:, 1:]
    targets = u * g
    # The mode multiplies g, and the coefficients of Q multiply g', (u g)' and (u^2 g)'.
    regressors = np.stack([g, g_prime, g + u * g_prime, 2 * targets + u * u * g_prime], axis=1)
    mean_regressors = regressors @ mass
    mean_targets = targets @ mass

    # Start from a normal density at the peak, for which m is 0 and Q is the variance.
    parameters = np.outer((peak.scale / windows) ** 2, [0, 1, 0, 0])
    for _ in range(GMM_ITERATIONS):
        errors = targets - np.einsum("wk,wkep->wep", parameters, regressors)
        errors -= (errors @ mass)[..., None]
        weighted_errors = errors * histogram.squared_weights
        covariance = design_effect * weighted_errors @ errors.transpose(0, 2, 1)
        precision = np.linalg.inv(covariance + COVARIANCE_RIDGE * np.eye(equation_count))
        weighted_regressors = mean_regressors @ precision
        gram = weighted_regressors @ mean_regressors.transpose(0, 2, 1)
        projection = np.linalg.pinv(gram, hermitian=True) @ weighted_regressors
        parameters = (projection @ mean_targets[..., None])[..., 0]
    mean_errors = mean_targets - np.einsum("wk,wke->we", parameters, mean_regressors)
    return _WindowEstimates(
        shifts=windows * parameters[:, 0],
        influences=windows[:, None] * np.einsum("we,wep->wp", projection[:, 0], errors),
        j_statistics=np.einsum("we,wef,wf->w", mean_errors, precision, mean_errors),
    )
