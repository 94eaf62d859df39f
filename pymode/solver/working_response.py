"""A fit linearized as weighted least squares, the form in which it is tuned and given errors."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats
from pymode.kernels.modal import scale_residuals
from pymode.matrix import Matrix, SymmetricMatrix, invert_information
from pymode.solver.irls import Problem
from pymode.solver.losses import ModalLoss

MAX_LEVERAGE = 0.9  # in the leave-one-out factor 1 / (1 - leverage)
MIN_RESIDUAL_SD = 1e-8  # smaller residuals are rounding error, which must not be tuned as signal
MIN_RESIDUAL_DF_FRACTION = 0.1
MIN_CURVATURE_RATIO = 0.4  # to the curvature under a normal peak


class DispersionSums(NamedTuple):
    """The sums over rows that estimate the dispersion, with each row rescaled to unit scale."""

    score_square_sum: float
    weight_sum: float
    weight_square_sum: float
    row_count: int

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size."""
        return self.weight_sum**2 / max(self.weight_square_sum, TINY)

    def estimate_dispersion(self, edf: float) -> float:
        """Return the variance of the score per unit of weight, for a fit with this `edf`."""
        residual_df_fraction = max(
            1 - edf / max(self.effective_sample_size, 1.0), MIN_RESIDUAL_DF_FRACTION
        )
        estimate = self.score_square_sum / (max(self.weight_sum, TINY) * residual_df_fraction)
        return estimate + MIN_RESIDUAL_SD**2 / self.row_count


@dataclass(frozen=True)
class WorkingResponse:
    """The least-squares problem for the working response ``z = fitted + score / weights``.

    At a solution, ``X' score`` equals half the gradient of the penalty.

    Attributes
    ----------
    fitted
        The linear predictor at which the loss was linearized.
    weights, score
        Each row's expected curvature and its score. Both include the case weights.
    relative_scale
        Each row's noise scale relative to a typical row's, in the units of the linear predictor.
    known_dispersion
        The dispersion, or None if it is estimated from the scores.
    """

    fitted: Floats
    weights: Floats
    score: Floats
    relative_scale: Floats | float = 1.0
    known_dispersion: float | None = None

    @property
    def weighted_response(self) -> Floats:
        """The product ``weights * z``, which is defined even where a weight is zero."""
        return self.weights * self.fitted + self.score

    @property
    def dispersion_sums(self) -> DispersionSums:
        """The sums from which the dispersion is estimated."""
        unit_score = self.score * self.relative_scale
        unit_weights = self.weights * self.relative_scale**2
        return DispersionSums(
            score_square_sum=float(unit_score @ unit_score),
            weight_sum=float(unit_weights.sum()),
            weight_square_sum=float(unit_weights @ unit_weights),
            row_count=len(unit_score),
        )

    def estimate_dispersion(self, edf: float) -> float:
        """Return the variance of the score per unit of weight, for a fit with this `edf`."""
        return (
            self.dispersion_sums.estimate_dispersion(edf)
            if self.known_dispersion is None
            else self.known_dispersion
        )

    def with_fitted(self, fitted: Floats) -> WorkingResponse:
        """Return the same least-squares problem, with the score evaluated at `fitted`."""
        score = self.score - self.weights * (fitted - self.fitted)
        return replace(self, fitted=fitted, score=score)


def estimate_mean_curvature(
    problem: Problem, loss: ModalLoss, fitted: Floats, loo_shift: Floats | float, peak_scale: float
) -> float:
    """Return ``E[psi'(u)] / E[window(u)]``, for the kernel's score psi and scaled residuals u.

    Fitting concentrates the residuals around zero, which overstates the curvature. To offset that,
    they are first moved half way to their leave-one-out values.

    Parameters
    ----------
    problem, loss, fitted
        The objective, and the linear predictor at which it is evaluated.
    loo_shift
        `Leverage.loo_shift`, or 0 to use the residuals as they are.
    peak_scale
        The half-width of the noise's peak, which gives a lower limit for the result.
    """
    kernel = loss.kernel
    half_shift = loo_shift / (2 * problem.compute_linear_scale(fitted))
    scaled_residuals = scale_residuals(
        problem.standardize_residuals(fitted) + half_shift, loss.scale
    )
    mean_window = max(float(problem.case_weights @ kernel.window(scaled_residuals)), TINY)
    mean_slope = float(problem.case_weights @ kernel.compute_score_derivative(scaled_residuals))
    # At a narrow bandwidth the estimate is noisy, and may even be negative.
    kernel_sd = loss.scale * kernel.sd
    min_curvature = MIN_CURVATURE_RATIO * kernel_sd**2 / (kernel_sd**2 + peak_scale**2)
    return max(mean_slope / mean_window, min_curvature)


def linearize_at_curvature(
    problem: Problem, loss: ModalLoss, fitted: Floats, curvature: float
) -> WorkingResponse:
    """Linearize the modal loss at `fitted`, given the result of `estimate_mean_curvature`."""
    scaled_residuals = scale_residuals(problem.standardize_residuals(fitted), loss.scale)
    score_factor, curvature_factor = problem.compute_chain_factors(fitted)
    return WorkingResponse(
        fitted=fitted,
        weights=curvature_factor * loss.kernel.window(scaled_residuals) * curvature,
        score=score_factor * loss.kernel.compute_score(scaled_residuals) * loss.scale,
        relative_scale=problem.compute_linear_scale(fitted),
    )


def linearize_loss(
    problem: Problem, loss: ModalLoss, fitted: Floats, loo_shift: Floats | float, peak_scale: float
) -> WorkingResponse:
    """Linearize the modal loss at `fitted`, with the curvature estimated from the same rows."""
    curvature = estimate_mean_curvature(problem, loss, fitted, loo_shift, peak_scale)
    return linearize_at_curvature(problem, loss, fitted, curvature)


@dataclass(frozen=True)
class Leverage:
    """The influence of each row on its own fitted value.

    Attributes
    ----------
    hat_values
        The diagonal of the hat matrix.
    loo_shift
        The leave-one-out residual minus the ordinary residual, to first order.
    """

    hat_values: Floats
    loo_shift: Floats

    @classmethod
    def from_bread(
        cls, design_matrix: Matrix, working: WorkingResponse, bread: SymmetricMatrix
    ) -> Leverage:
        """Compute the leverages of any of a fit's rows, given the `bread` of the whole fit."""
        quadratic_forms = design_matrix.compute_quadratic_forms(bread)
        diagonal = (quadratic_forms * working.weights).clip(0.0, 1.0)
        loo_shift = quadratic_forms * working.score / (1 - np.minimum(diagonal, MAX_LEVERAGE))
        return cls(hat_values=diagonal, loo_shift=loo_shift)

    @property
    def edf(self) -> float:
        """The effective degrees of freedom, which is the trace of the hat matrix."""
        return float(self.hat_values.sum())


def compute_leverage(problem: Problem, coef: Floats, working: WorkingResponse) -> Leverage:
    """Return the leverages of the solution `coef`, within the directions that are free to move."""
    design_matrix = problem.design_matrix
    directions, ridge = problem.penalty.find_free_directions(coef)
    if directions is not None:
        design_matrix = design_matrix.multiply_right(
            problem.penalty.expand_coefficients(directions).T
        )
    bread = invert_information(design_matrix.compute_information(working.weights), ridge)
    return Leverage.from_bread(design_matrix, working, bread)
