"""Iteratively reweighted least squares (IRLS), on a batch of fits at once.

The fits of a batch share the design matrix and the response. They may differ in starting values,
case weights and penalty strengths, as starts, folds and bootstrap replicates do.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.matrix import Matrix
from pymode.runtime import update_progress
from pymode.solver.links import IDENTITY, Link
from pymode.solver.losses import Loss, QuadraticBound
from pymode.solver.penalties import Penalty, StepCache

DEFAULT_TOLERANCE = 1e-3
MIN_STEP_SIZE = 1e-14  # smaller changes in the fitted values are rounding error
MAX_HALVINGS = 30


@dataclass(frozen=True)
class Problem:
    """The data and penalty of an objective, which `solve_irls` minimizes for a given loss.

    With X the design matrix and h the inverse link, the objective is::

        sum(case_weights * loss((response - h(X coef)) / relative_scale)) + penalty(coef)

    Methods take the coefficients or the linear predictor (`fitted`) of one fit as a vector, or
    those of a batch with a row for each fit.

    Attributes
    ----------
    design_matrix
        X, with a column for each coefficient.
    response
        Standardized to about unit size.
    case_weights
        One vector, or a row for each fit in a batch. Each sums to about 1.
    penalty, link
        The penalty on the coefficients, and the link whose inverse is h.
    relative_scale
        The factor on the loss's bandwidth at each row; None stands for 1.
    """

    design_matrix: Matrix
    response: Floats
    case_weights: Floats
    penalty: Penalty
    link: Link = IDENTITY
    relative_scale: Floats | None = None

    def compute_fitted(self, coef: Floats) -> Floats:
        """Return the linear predictor."""
        return self.design_matrix.matvec(self.penalty.expand_coefficients(coef))

    def standardize_residuals(self, fitted: Floats) -> Floats:
        """Return the residuals of a linear predictor, divided by the relative scale."""
        residuals = self.response - self.link.apply_inverse(fitted)
        return residuals if self.relative_scale is None else residuals / self.relative_scale

    def compute_residuals(self, coef: Floats) -> Floats:
        """Return the residuals of some coefficients, divided by the relative scale."""
        return self.standardize_residuals(self.compute_fitted(coef))

    def compute_linear_scale(self, fitted: Floats) -> Floats | float:
        """Return each row's relative scale, converted to the units of the linear predictor."""
        return (
            1.0 if self.relative_scale is None else self.relative_scale
        ) / self.link.differentiate_inverse(fitted)

    def compute_chain_factors(self, fitted: Floats) -> tuple[Floats, Floats]:
        """Return the chain rule's factors for the loss's first and second derivatives.

        They are ``case_weights * s`` and ``case_weights * s**2``, where -s is the derivative of the
        standardized residual in the linear predictor.
        """
        if self.relative_scale is None and self.link == IDENTITY:
            return self.case_weights, self.case_weights
        slope = 1 / self.compute_linear_scale(fitted)
        return self.case_weights * slope, self.case_weights * slope**2

    def compute_bound(self, loss: Loss, fitted: Floats) -> QuadraticBound:
        """Return the weighted loss's quadratic bound in the linear predictor, by Gauss-Newton."""
        loss_bound = loss.compute_bound(self.standardize_residuals(fitted))
        score_factor, curvature_factor = self.compute_chain_factors(fitted)
        return QuadraticBound(
            weight=loss_bound.weight * curvature_factor,
            score=loss_bound.score * score_factor,
            curvature=loss_bound.curvature * curvature_factor,
        )

    def compute_objective(self, loss: Loss, coef: Floats) -> Floats:
        """Return the weighted mean loss plus the penalty."""
        losses = self.case_weights * loss.compute_values(self.compute_residuals(coef))
        return losses.sum(axis=-1) + self.penalty.compute_value(coef)

    def create_zero_coef(self, batch_size: int = 1) -> Floats:
        """Return zero coefficients, of shape (batch_size, column_count)."""
        return np.zeros((batch_size, self.penalty.strength.shape[-1]))

    def take(self, row_indices: Ints) -> Problem:
        """Return the problem on a subset of the rows, with case weights normalized to sum to 1."""
        return Problem(
            design_matrix=self.design_matrix.take(row_indices),
            response=self.response[row_indices],
            case_weights=self.case_weights[row_indices] / self.case_weights[row_indices].sum(),
            penalty=self.penalty,
            link=self.link.take(row_indices),
            relative_scale=None
            if self.relative_scale is None
            else self.relative_scale[row_indices],
        )

    def select_fits(self, is_selected: Mask) -> Problem:
        """Return the problem for a subset of the batch."""
        selected_weights = (
            self.case_weights[is_selected] if self.case_weights.ndim == 2 else self.case_weights
        )
        return replace(
            self, case_weights=selected_weights, penalty=self.penalty.select_fits(is_selected)
        )

    def rescale_penalty(self, noise_ratio: float) -> Problem:
        """Return the problem with the penalty that suits noise `noise_ratio` times as large."""
        return replace(self, penalty=self.penalty.scale_strength(noise_ratio**self.penalty.power))

    def solve_least_squares(self, weights: Floats, weighted_response: Floats) -> Floats:
        """Return the penalized least-squares coefficients for one other set of weights and y."""
        return self.penalty.solve_least_squares(
            self.design_matrix, weights[None], weighted_response[None], self.create_zero_coef()
        )[0]


class IRLSResult(NamedTuple):
    """The result of `solve_irls`.

    Attributes
    ----------
    coef
        The coefficients, of shape (batch_size, column_count).
    converged
        For each fit, whether its last step was under the tolerance.
    """

    coef: Floats
    converged: Mask


def solve_irls(
    problem: Problem,
    loss: Loss,
    start: Floats,
    tolerance: float = DEFAULT_TOLERANCE,
    max_steps: int = 30,
) -> IRLSResult:
    """Find a local minimum of the objective from each starting point.

    Each step lowers the sum of the penalty and a quadratic upper bound of the loss, so no step
    raises the objective. Fits leave the batch as they converge.

    Parameters
    ----------
    problem, loss
        Together they define the objective.
    start
        Starting coefficients, of shape (batch_size, column_count).
    tolerance
        A fit has converged when the root mean square change in its fitted values, in an IRLS step,
        is under `tolerance` times ``loss.scale``, or times the response's scale if that is smaller.
    max_steps
        The maximum number of steps.
    """
    coef = start.copy()
    converged = np.zeros(len(start), dtype=bool)
    squared_tolerance = max(tolerance * min(loss.scale, 1.0), MIN_STEP_SIZE) ** 2
    # These describe the fits that are still in the batch.
    active_indices = np.arange(len(start))
    active_coef = start.copy()
    fitted = problem.compute_fitted(start)
    cache: StepCache = {}
    for step_index in range(max_steps):
        bound = problem.compute_bound(loss, fitted)
        is_restart = step_index % loss.refresh_interval == 0
        coef_change, fitted_change, squared_size = problem.penalty.compute_step(
            problem.design_matrix, bound, active_coef, cache, is_restart
        )
        if problem.link != IDENTITY:
            fractions = _find_step_fractions(problem, loss, active_coef, coef_change)
            coef_change = fractions * coef_change
            fitted_change = fractions * fitted_change
        active_coef += coef_change
        fitted += fitted_change
        coef[active_indices] = active_coef
        weight_sums = bound.weight.sum(axis=1)
        is_finished = squared_size <= squared_tolerance * weight_sums
        update_progress()
        if is_finished.any():
            # A fit with no row inside the kernel's support has stalled, and not converged.
            converged[active_indices[is_finished]] = weight_sums[is_finished] > 0
            if is_finished.all():
                break
            is_active = ~is_finished
            active_indices = active_indices[is_active]
            active_coef = active_coef[is_active]
            fitted = fitted[is_active]
            problem = problem.select_fits(is_active)
            cache = {key: array[is_active] for key, array in cache.items()}
    return IRLSResult(coef, converged)


def _find_step_fractions(problem: Problem, loss: Loss, coef: Floats, coef_change: Floats) -> Floats:
    """Halve each fit's step until it does not raise the objective; return shape (batch_size, 1).

    With a link other than the identity, the quadratic bound holds only locally.
    """
    fractions = np.ones((len(coef), 1))
    start_objective = problem.compute_objective(loss, coef)
    for _ in range(MAX_HALVINGS):
        trial_objective = problem.compute_objective(loss, coef + fractions * coef_change)
        is_rejected = ~(trial_objective <= start_objective)  # also rejects NaN
        if not is_rejected.any():
            break
        fractions[is_rejected] /= 2
    return fractions


def project_fitted_values(problem: Problem, loss: Loss, fitted: Floats) -> Floats:
    """Return the coefficients after one IRLS step from each row of `fitted`.

    The fitted values need not be in the span of the design matrix, so this transfers a fit to
    another basis. `fitted` has shape (batch_size, row_count).
    """
    bound = problem.compute_bound(loss, fitted)
    weighted_response = bound.weight * fitted + bound.score
    start = problem.create_zero_coef(len(fitted))
    return problem.penalty.solve_least_squares(
        problem.design_matrix, bound.weight, weighted_response, start
    )
