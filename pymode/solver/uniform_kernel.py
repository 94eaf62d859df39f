"""The last step for the uniform kernel, whose loss counts the rows outside the bandwidth.

That count is piecewise constant, so IRLS cannot minimize it. Exact line searches do. An inlier is
a row whose absolute residual is at most the bandwidth.
"""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats
from pymode.matrix import invert_information
from pymode.solver.irls import Problem
from pymode.solver.losses import ModalLoss

MAX_SWEEPS = 20
MAX_AXES = 8  # with the diagonals between them, there are about three times as many directions
MAX_SWEEP_ROWS = 30_000
MAX_BREAKPOINTS = 4_000  # in one line search
MAX_TRIAL_STEPS = 50  # in one line search, at which the penalty is evaluated
SWEEP_TOLERANCE = 0.1  # relative to the sampling variation of the objective
MIN_IMPROVEMENT = 1e-12  # in the weighted fraction of inliers; less is rounding error
MIN_RESIDUAL_SLOPE = 1e-12  # under it, a row's residual is constant along a line
TIE_BREAKING_RIDGE = 1e-6  # relative to the diagonal of the Gram matrix


def maximize_inlier_count(
    problem: Problem, loss: ModalLoss, start: Floats, max_sweeps: int = MAX_SWEEPS
) -> tuple[Floats, bool]:
    """Maximize the weighted count of inliers, less the penalty, from the coefficients `start`.

    Each sweep runs one line search along each of a fixed set of directions.

    Returns
    -------
    coef : ndarray
        The best coefficients.
    converged : bool
        Whether a sweep gave a negligible improvement before `max_sweeps` was reached.
    """
    coef = start
    objective = problem.compute_objective(loss, start)
    directions = _compute_search_directions(problem, start)
    # Near its maximum the count varies by about the cube root of the rows (Kim and Pollard 1990).
    tolerance = SWEEP_TOLERANCE * loss.scale**2 * len(problem.response) ** (-2 / 3)
    for _ in range(max_sweeps):
        previous_objective = objective
        trial = _run_sweep(_select_boundary_rows(problem, loss, coef), loss, coef, directions)
        trial_objective = problem.compute_objective(loss, trial)
        if trial_objective < objective:
            coef = trial
            objective = trial_objective
        if objective >= previous_objective - tolerance:
            return coef, True
    return coef, False


def _select_boundary_rows(problem: Problem, loss: ModalLoss, coef: Floats) -> Problem:
    """Restrict a large problem to the rows whose absolute residuals are nearest the bandwidth.

    The short steps of a sweep cannot change whether the other rows are inliers.
    """
    if len(problem.response) <= MAX_SWEEP_ROWS:
        return problem
    distances = np.abs(np.abs(problem.compute_residuals(coef)) - loss.scale)
    distances = np.where(problem.case_weights > 0, distances, np.inf)
    row_indices = np.argpartition(distances, MAX_SWEEP_ROWS)[:MAX_SWEEP_ROWS]
    # The weights are not renormalized, so that the loss keeps its ratio to the penalty.
    return replace(problem.take(row_indices), case_weights=problem.case_weights[row_indices])


def _run_sweep(problem: Problem, loss: ModalLoss, coef: Floats, directions: Floats) -> Floats:
    """Search along each row of `directions` in turn, and keep the steps that improve the fit."""
    slopes = problem.compute_fitted(directions) / problem.compute_linear_scale(
        problem.compute_fitted(coef)
    )
    objective = problem.compute_objective(loss, coef)
    for direction, row_slopes in zip(directions, slopes, strict=True):
        trial = coef + _search_line(problem, loss.scale, coef, direction, row_slopes) * direction
        trial_objective = problem.compute_objective(loss, trial)
        if trial_objective < objective - MIN_IMPROVEMENT * loss.scale**2:
            coef = trial
            objective = trial_objective
    return coef


def _compute_search_directions(problem: Problem, coef: Floats) -> Floats:
    """Return principal axes of the least-squares ellipsoid, and diagonals of adjacent axes."""
    free_directions, ridge = problem.penalty.find_free_directions(coef)  # keeps a lasso's zeros
    basis = np.eye(len(coef)) if free_directions is None else free_directions
    expanded_basis = problem.penalty.expand_coefficients(basis)
    gram = (
        expanded_basis @ problem.design_matrix.compute_gram(problem.case_weights) @ expanded_basis.T
    )
    # Break ties, or rounding error would choose the axes of a sphere, and the sign of every axis.
    tie_breakers = np.arange(len(gram), 0, -1) / len(gram)
    covariance = invert_information(gram, ridge + TIE_BREAKING_RIDGE * tie_breakers * np.diag(gram))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    signs = np.where(tie_breakers @ eigenvectors < 0, -1, 1)
    eigenvectors *= signs * np.sqrt(np.abs(eigenvalues))
    axes = (eigenvectors.T @ basis)[:MAX_AXES]
    return np.vstack([axes, axes[1:] + axes[:-1], axes[1:] - axes[:-1]])


def _search_line(
    problem: Problem, bandwidth: float, coef: Floats, direction: Floats, row_slopes: Floats
) -> float:
    """Return the step length along `direction` that has the lowest objective.

    A step of length t lowers the standardized residuals by ``t * row_slopes``, so each row is an
    inlier for one interval of t. A cumulative sum over the intervals' sorted ends, the breakpoints,
    gives the inliers' weight between each pair of them, up to a constant.
    """
    is_affected = (np.abs(row_slopes) > MIN_RESIDUAL_SLOPE) & (problem.case_weights > 0)
    if not is_affected.any():
        return 0.0
    centers = problem.compute_residuals(coef)[is_affected] / row_slopes[is_affected]
    half_lengths = bandwidth / np.abs(row_slopes[is_affected])
    breakpoints = np.r_[centers - half_lengths, centers + half_lengths]
    weight_changes = np.r_[problem.case_weights[is_affected], -problem.case_weights[is_affected]]

    breakpoint_count = min(MAX_BREAKPOINTS, len(breakpoints))
    nearest = np.argpartition(np.abs(breakpoints), breakpoint_count - 1)[:breakpoint_count]
    order = nearest[np.argsort(breakpoints[nearest])]
    inlier_weights = np.cumsum(weight_changes[order])[:-1]
    steps = (breakpoints[order][1:] + breakpoints[order][:-1]) / 2

    pivot = min(MAX_TRIAL_STEPS, len(inlier_weights) - 1)
    trial_indices = np.argpartition(-inlier_weights, pivot)[:MAX_TRIAL_STEPS]
    penalties = problem.penalty.compute_value(coef + steps[trial_indices, None] * direction)
    objectives = penalties - bandwidth**2 * inlier_weights[trial_indices]
    return float(steps[trial_indices[np.argmin(objectives)]])
