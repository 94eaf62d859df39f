"""An intermediate kernel fit, with the diagnostics by which the search compares and updates it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats, compute_effective_sample_size
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.estimation.kernel_fit.relative_scale import RelativeScaleFit, RelativeScaleFunction
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import DenseMatrix
from pymode.noise.residual_peak import (
    MIN_PEAK_SCALE,
    MIN_SCALE_IN_STEPS,
    ResidualPeak,
    compute_observations_per_df,
    find_peak,
    find_secondary_peak,
)
from pymode.solver.irls import Problem
from pymode.solver.links import IDENTITY
from pymode.solver.losses import ModalLoss
from pymode.solver.working_response import (
    Leverage,
    WorkingResponse,
    compute_leverage,
    linearize_loss,
)
from pymode.terms.model import AdditiveModel

PEAK_ROWS = 20_000  # the size of a subsample that is enough to estimate the shape of a peak
LAMBDA_CURVATURE_EXPONENT = 0.8  # lambda is scaled by this power of the loss's mean curvature


class CandidatePredictor(NamedTuple):
    """A candidate's mode and relative scale as functions of the predictors, without its rows.

    `column_coef` has the coefficients of the design matrix's columns.
    """

    model: AdditiveModel
    column_coef: Floats
    scale_function: RelativeScaleFunction

    def predict_mode(self, model_frame: ModelFrame) -> Floats:
        """Return the fitted mode of the standardized response at any rows."""
        return self.model.build_design_matrix(model_frame).matvec(self.column_coef)


@dataclass(frozen=True)
class Candidate:
    """A kernel or median fit to the sample of `design_cache`.

    Its residuals, and the peak and bandwidth that go with them, are divided by the relative scale.

    Attributes
    ----------
    model
        The mode's model, at this fit's hyperparameters.
    scale_fit
        The relative scale of each row.
    bandwidth
        That of the equivalent Gaussian kernel. For a median fit, the scale of its residuals.
    working
        The loss, linearized at `coef`.
    """

    design_cache: DesignMatrixCache
    model: AdditiveModel
    scale_fit: RelativeScaleFit
    bandwidth: float
    coef: Floats
    working: WorkingResponse

    def build_problem(self, model: AdditiveModel | None = None) -> Problem:
        """Return the problem at this fit's relative scale, for `model` or else its own model."""
        unscaled_problem = self.design_cache.build_problem(self.model if model is None else model)
        return replace(unscaled_problem, relative_scale=self.scale_fit.solver_scale)

    def copy_without_cache(self) -> Candidate:
        """Return a copy that recomputes its cached properties, for use after the sample changes."""
        return replace(self)

    def to_predictor(self) -> CandidatePredictor:
        """Return the mode and the relative scale as functions, for use at any rows."""
        column_coef = self.design_cache.build_penalty(self.model).expand_coefficients(self.coef)
        scale_function = self.scale_fit.to_function(self.design_cache.scale_cache)
        return CandidatePredictor(
            model=self.design_cache.get_trained_model(self.model),
            column_coef=column_coef,
            scale_function=scale_function,
        )

    def regress_relative_scale(self) -> Floats:
        """Regress the relative scale on the mode's columns, and return their coefficients.

        They extrapolate an increasing scale to rows of high leverage. Judged by the central rows'
        scale, most of those would be outliers, and the few that remained would confirm the fit's
        errors.
        """
        problem = self.build_problem()
        coef = problem.solve_least_squares(
            problem.case_weights, problem.case_weights * self.scale_fit.relative_scale
        )
        return problem.penalty.expand_coefficients(coef)

    @cached_property
    def leverage(self) -> Leverage:
        """The leverage of each row."""
        return compute_leverage(self.build_problem(), self.coef, self.working)

    @cached_property
    def design_effect(self) -> float:
        """The factor by which dependence between rows inflates the variance of an intercept."""
        sample = self.design_cache.sample
        # Unlike the kernel's score, the sign shows the dependence of rows far from the fit too.
        signs = np.sign(self.compute_residuals(0.0))
        mean_sign = sample.weights @ signs / max(sample.weights.sum(), TINY)
        intercept_column = DenseMatrix(np.ones((len(sample), 1)))
        return sample.sampling.estimate_design_effect(
            intercept_column, sample.weights * (signs - mean_sign)
        )

    def compute_residuals(self, loo_fraction: float = 0.5) -> Floats:
        """Return the residuals, moved `loo_fraction` of the way to their leave-one-out values."""
        unscaled = self.design_cache.sample.response - self.working.fitted
        if loo_fraction:
            unscaled = unscaled + loo_fraction * self.leverage.loo_shift
        return unscaled / self.scale_fit.relative_scale

    @property
    def rounding_step(self) -> float:
        """The response's rounding step in the units of the residuals, averaged over the rows."""
        sample = self.design_cache.sample
        return sample.rounding_step * float(sample.weights @ (1 / self.scale_fit.relative_scale))

    def find_residual_peak(self, loo_fraction: float) -> ResidualPeak:
        """Return the highest peak of ``compute_residuals(loo_fraction)``."""
        sample = self.design_cache.sample
        row_indices = sample.select_subsample_indices(PEAK_ROWS)
        weights = sample.weights[row_indices]
        residuals = self.compute_residuals(loo_fraction)[row_indices]
        peak = find_peak(
            residuals, weights, self.rounding_step, self.leverage.edf, self.design_effect
        )
        if sample.units.link == IDENTITY or peak.is_point_mass:
            return peak
        # With a link, another peak may be the higher one on the response's scale.
        secondary_peak = find_secondary_peak(residuals, weights, peak, self.rounding_step)
        if secondary_peak and self.compute_peak_height(
            secondary_peak
        ) > CONTROL.tie_ratio * self.compute_peak_height(peak):
            return secondary_peak
        return peak

    def compute_peak_height(self, peak: ResidualPeak) -> float:
        """Return a lower confidence limit for a peak's height on the response's scale."""
        sample = self.design_cache.sample
        units = sample.units
        if units.link == IDENTITY:
            return peak.height_lower_bound
        fitted_at_peak = self.working.fitted + self.scale_fit.relative_scale * peak.location
        jacobians = units.link.differentiate_inverse(
            units.to_linear_predictor(fitted_at_peak, sample.frame)
        )
        mean_jacobian = float(np.exp(sample.weights @ np.log(jacobians)))  # geometric
        return peak.height_lower_bound * units.slope / mean_jacobian

    @cached_property
    def peak(self) -> ResidualPeak:
        """The highest peak of the residuals, moved half way to their leave-one-out values."""
        return self.find_residual_peak(0.5)

    @property
    def adjusted_sample_size(self) -> float:
        """The number of independent rows at which a straight line would overfit as much."""
        independent_row_count = (
            compute_effective_sample_size(self.design_cache.sample.weights) / self.design_effect
        )
        return compute_observations_per_df(independent_row_count, self.leverage.edf)

    def compute_abs_residuals(self) -> Floats:
        """Return the absolute residuals, with the rounding error added in quadrature.

        That keeps the fitted scale from falling below the response's rounding step.
        """
        min_step = CONTROL.min_rounding_step if self.model.smooths else MIN_PEAK_SCALE
        step = max(self.design_cache.sample.rounding_step, min_step)
        return np.hypot(
            self.compute_residuals(), MIN_SCALE_IN_STEPS * step / self.scale_fit.relative_scale
        )

    def compute_scale_weights(self) -> Floats:
        """Return each row's weight in the scale's regression, which leverage reduces."""
        return self.design_cache.sample.weights * (1 - self.leverage.hat_values)

    def compute_lambda_ratio(self, loss: ModalLoss) -> float:
        """Return the factor on lambda that keeps the fit about as smooth under another loss.

        At a normal peak of scale w, the Gaussian loss of bandwidth sigma has the mean curvature
        ``(sigma^2 / (sigma^2 + 2 w^2))^1.5``. Retuning at a narrow bandwidth would be too noisy.
        """
        squared_bandwidths = np.square([loss.to_gaussian().scale, self.bandwidth])
        new_curvature, current_curvature = (
            squared_bandwidths / (squared_bandwidths + 2 * self.peak.scale**2)
        ) ** 1.5
        return float((new_curvature / current_curvature) ** LAMBDA_CURVATURE_EXPONENT)


def create_candidate(
    previous_fit: Candidate, model: AdditiveModel, loss: ModalLoss, coef: Floats, peak_scale: float
) -> Candidate:
    """Return the candidate for the solution `coef`, with the rows and scale of `previous_fit`.

    `peak_scale` is the half-width of the noise's peak, which the linearization needs.
    """
    problem = previous_fit.build_problem(model)
    working = linearize_loss(
        problem, loss, problem.compute_fitted(coef), loo_shift=0.0, peak_scale=peak_scale
    )
    return Candidate(
        design_cache=previous_fit.design_cache,
        model=model,
        scale_fit=previous_fit.scale_fit,
        bandwidth=loss.to_gaussian().scale,
        coef=coef,
        working=working,
    )
