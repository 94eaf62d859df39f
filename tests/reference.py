"""Reference implementations and closed forms, which share no code with pymode."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import minimize, minimize_scalar
from statsmodels.tools.numdiff import approx_hess

MODAL_KERNEL_FUNCTIONS = {
    "gaussian": lambda u: np.exp(-(u**2)),
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "quartic": lambda u: np.maximum(1 - u**2, 0) ** 2,
    "triangular": lambda u: np.maximum(1 - np.abs(u), 0),
    "uniform": lambda u: 1.0 * (np.abs(u) <= 1),
}
# Each is a function of the distance d, in lengthscales.
PREDICTOR_KERNEL_FUNCTIONS = {
    "gaussian": lambda d: np.exp(-(d**2)),
    "laplacian": lambda d: np.exp(-d),
    "matern32": lambda d: (1 + 3**0.5 * d) * np.exp(-(3**0.5) * d),
    "matern52": lambda d: (1 + 5**0.5 * d + 5 * d**2 / 3) * np.exp(-(5**0.5) * d),
}


class TobitResult(NamedTuple):
    slope: float
    slope_se: float
    llf: float


def compute_kernel_matrix(points, lengthscale, kernel="gaussian"):
    points = np.asarray(points, dtype=float).reshape(len(points), -1) / lengthscale
    return PREDICTOR_KERNEL_FUNCTIONS[kernel](np.linalg.norm(points[:, None] - points, axis=2))


def solve_algorithm_1(matrix, y, sigma, lam, start, tolerance=1e-9):
    """Algorithm 1 of the statistical learning paper, with its lambda; `start` is fitted values."""
    fitted = np.asarray(start)
    y = np.asarray(y)
    for _ in range(1000):
        weights = 2 * np.exp(-(((y - fitted) / sigma) ** 2))
        system = np.block(
            [
                [weights[:, None] * matrix + lam * np.eye(len(y)), weights[:, None]],
                [np.ones((1, len(y))), np.zeros((1, 1))],
            ]
        )
        solution = np.linalg.solve(system, np.r_[weights * y, 0])
        previous = fitted
        fitted = matrix @ solution[:-1] + solution[-1]
        if np.abs(fitted - previous).max() < tolerance:
            return fitted
    raise RuntimeError(f"Algorithm 1 did not converge to tolerance={tolerance}.")


def compute_mean_loss(residuals, sigma, kernel="gaussian"):
    kernel_values = MODAL_KERNEL_FUNCTIONS[kernel](np.asarray(residuals) / sigma)
    return sigma**2 * (1 - kernel_values).mean(axis=-1)


def compute_rmse(actual, expected):
    return float(np.sqrt(np.mean((np.asarray(actual) - np.asarray(expected)) ** 2)))


def compute_smoothed_mode(distribution, bandwidth):
    """Return the limit of the Gaussian kernel fit of a constant, and sqrt(n) times its sd.

    The sd is that of an M-estimator, ``sqrt(E psi^2) / E psi'`` with ``psi(u) = u exp(-u^2)``.
    """
    points = distribution.ppf((np.arange(20_000) + 0.5) / 20_000)
    mode = minimize_scalar(
        lambda location: compute_mean_loss(points - location, bandwidth),
        bounds=distribution.interval(0.9),
    ).x
    u = (points - mode) / bandwidth
    score = u * np.exp(-(u**2))
    score_derivative = (1 - 2 * u**2) * np.exp(-(u**2))
    return mode, bandwidth * np.sqrt(np.mean(score**2)) / score_derivative.mean()


def compute_kaplan_meier_mean(times, is_event):
    """Return the area under the Kaplan-Meier curve and its Greenwood standard error, if no ties."""
    order = np.argsort(np.asarray(times))
    times = np.asarray(times)[order]
    is_event = np.asarray(is_event)[order]
    at_risk_counts = np.arange(len(times), 0, -1)
    survival = np.cumprod(1 - is_event / at_risk_counts)
    # The area under the curve after each time but the last.
    tail_areas = np.cumsum((survival[:-1] * np.diff(times))[::-1])[::-1]
    increments = is_event[:-1] / (at_risk_counts[:-1] * at_risk_counts[1:])
    return times[0] + tail_areas[0], np.sqrt(tail_areas**2 @ increments)


def fit_tobit(x, y, lower, upper):
    """Fit a line with normal errors by maximum likelihood, where `y` is clipped to the limits."""

    def compute_objective(parameters):
        intercept, slope, log_scale = parameters
        normal = stats.norm(intercept + slope * x, np.exp(log_scale))
        is_censored = [y <= lower, y >= upper]
        return -np.select(is_censored, [normal.logcdf(y), normal.logsf(y)], normal.logpdf(y)).sum()

    optimum = minimize(compute_objective, [*np.polyfit(x, y, 1)[::-1], 0])
    covariance = np.linalg.inv(approx_hess(optimum.x, compute_objective))
    return TobitResult(slope=optimum.x[1], slope_se=np.sqrt(covariance[1, 1]), llf=-optimum.fun)
