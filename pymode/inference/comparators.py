"""Mean and median regression on the columns of a modal fit, for comparison in plots."""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats
from pymode.inference.fitted import FittedModel
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.losses import SquaredLoss
from pymode.solver.marginal_likelihood import choose_ridges
from pymode.solver.penalties import Ridge
from pymode.solver.starts import fit_median, linearize_median_fit
from pymode.solver.working_response import WorkingResponse

TUNING_ROUNDS = 4
INITIAL_RIDGE = 1e-3
MEDIAN_SMOOTHING_WIDTH = 0.05  # of the residuals' scale; the absolute loss is rounded within it
MEAN_TOLERANCE = 1e-6


def fit_comparator(fit: FittedModel, target: str) -> Floats:
    """Return the coefficients of the "mean" or "median" curve, with penalties tuned for it."""
    penalized_slices = fit.curve.model.slices[1:]
    ridge: Floats = np.zeros(len(fit.curve.coef))
    for columns in penalized_slices:
        ridge[columns] = INITIAL_RIDGE
    case_weights = fit.training.outcome_weights / fit.training.outcome_weights.sum()
    problem = replace(
        fit.training.problem, case_weights=case_weights, penalty=Ridge(ridge), relative_scale=None
    )
    problem = fit.training.to_response_scale(problem)
    coef, working = _solve_for_target(problem, target, start=fit.curve.coef)
    if not penalized_slices:
        return coef
    for _ in range(TUNING_ROUNDS):
        information = problem.design_matrix.compute_information(working.weights)
        moments = problem.design_matrix.rmatvec(working.weighted_response)
        dispersions = [working.estimate_dispersion(0.0)] * len(penalized_slices)
        ridge = choose_ridges(information, moments, dispersions, penalized_slices, ridge)
        problem = replace(problem, penalty=Ridge(ridge))
        coef, working = _solve_for_target(problem, target, start=coef)
    return coef


def _solve_for_target(
    problem: Problem, target: str, start: Floats
) -> tuple[Floats, WorkingResponse]:
    """Return the coefficients of the mean or median at a fixed penalty, and their linearization."""
    if target == "median":
        coef, residual_scale = fit_median(problem, start, smoothing_fraction=MEDIAN_SMOOTHING_WIDTH)
        return coef, linearize_median_fit(problem, coef, residual_scale)
    coef = solve_irls(problem, SquaredLoss(), start[None], tolerance=MEAN_TOLERANCE).coef[0]
    fitted = problem.compute_fitted(coef)
    weights, score, _ = problem.compute_bound(SquaredLoss(), fitted)
    return coef, WorkingResponse(fitted=fitted, weights=weights, score=score)
