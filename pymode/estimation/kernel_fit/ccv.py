"""Concatenated cross-validation (CCV): section 5.3 of the statistical learning paper.

A setting of the bandwidth, lengthscale and lambda is scored by the kernel density of its held-out
residuals at zero. That score needs a bandwidth too, so the selection is repeated, each time scoring
with the bandwidth that the previous step selected.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Mask, compute_effective_sample_size
from pymode.estimation.kernel_fit.bandwidth_rules import estimate_noise_scale
from pymode.estimation.kernel_fit.candidate import Candidate
from pymode.kernels.modal import GAUSSIAN, ModalKernel, estimate_density_at_zero, scale_residuals
from pymode.noise.residual_peak import MIN_BANDWIDTH_IN_STEPS
from pymode.runtime import map_in_parallel
from pymode.solver.irls import Problem, project_fitted_values, solve_irls
from pymode.solver.losses import ModalLoss

FOLD_COUNT = 5
REPEAT_COUNT = 2
SELECTION_STEP_COUNT = 3  # the number of times that the selection is made
BANDWIDTH_RATIOS = 2.0 ** np.arange(-1.5, 2.6, 2 / 3)  # to the peak scale
# These multiply the pilot fit's hyperparameters.
LENGTHSCALE_FACTORS = np.array([2**-0.5, 1.0, 2**0.5])
LAMBDA_FACTORS = np.array([1 / 6, 1.0, 6.0])
MIN_STANDARD_ERROR = 1e-12


@dataclass(frozen=True)
class CrossValidationResult:
    """The held-out residuals of each setting on a grid.

    Attributes
    ----------
    kernel
        The modal kernel that scores the residuals.
    bandwidths, lengthscale_factors, lambda_factors
        The axes of the grid.
    residuals
        Indexed by bandwidth, lengthscale factor, lambda factor, repeat and row.
    case_weights
        The weight of each row.
    """

    kernel: ModalKernel
    bandwidths: Floats
    lengthscale_factors: Floats
    lambda_factors: Floats
    residuals: Floats
    case_weights: Floats

    def compute_criterion(self, bandwidth: float) -> Floats:
        """Return each setting's held-out density at zero, estimated with `bandwidth`."""
        densities = estimate_density_at_zero(
            self.residuals, self.case_weights, bandwidth, self.kernel
        )
        return densities.mean(axis=-1)

    def select_setting(self, scoring_bandwidth: float) -> Floats:
        """Return the best bandwidth, lengthscale factor and lambda factor.

        Settings are averaged geometrically with weights ``exp(-t^2)``, where t is the paired
        t statistic of the difference from the best setting.
        """
        row_scores = self.kernel.phi(scale_residuals(self.residuals, scoring_bandwidth)).mean(
            axis=-2
        )
        mean_scores = row_scores @ self.case_weights
        best_index = np.unravel_index(mean_scores.argmax(), mean_scores.shape)
        differences = row_scores - row_scores[best_index]
        standard_errors = np.sqrt(differences**2 @ self.case_weights**2) + MIN_STANDARD_ERROR
        t_statistics = differences @ self.case_weights / standard_errors
        setting_weights = np.exp(-(t_statistics**2))
        grids = np.meshgrid(
            self.bandwidths, self.lengthscale_factors, self.lambda_factors, indexing="ij"
        )
        return np.exp([np.average(np.log(grid), weights=setting_weights) for grid in grids])

    def iterate_selection(self, initial_bandwidth: float) -> Floats:
        """Return a row from `select_setting` for each step, scored at the previous bandwidth."""
        settings = []
        scoring_bandwidth = initial_bandwidth
        for _ in range(SELECTION_STEP_COUNT):
            setting = self.select_setting(scoring_bandwidth)
            settings.append(setting)
            scoring_bandwidth, _, _ = setting
        return np.array(settings)


def compute_initial_bandwidth(pilot_fit: Candidate, kernel: ModalKernel) -> float:
    """Return the paper's first scoring bandwidth, ``m^(-1/5)``, times the scale of the noise."""
    sample = pilot_fit.design_cache.sample
    fold_size = compute_effective_sample_size(sample.weights) / FOLD_COUNT
    bandwidth = (
        estimate_noise_scale(pilot_fit.compute_residuals(), sample.weights) * fold_size**-0.2
    )
    return max(bandwidth, MIN_BANDWIDTH_IN_STEPS * sample.rounding_step) * GAUSSIAN.sd / kernel.sd


def build_bandwidth_grid(pilot_fit: Candidate, kernel: ModalKernel) -> Floats:
    """Return the bandwidths to try, each wide enough to smooth over the response's rounding."""
    grid = np.maximum(
        BANDWIDTH_RATIOS * pilot_fit.peak.scale, MIN_BANDWIDTH_IN_STEPS * pilot_fit.rounding_step
    )
    return np.unique(grid) * GAUSSIAN.sd / kernel.sd


class _FoldBatch(NamedTuple):
    """The fits at one bandwidth and lengthscale: one for each lambda, repeat and fold."""

    loss: ModalLoss
    problem: Problem
    start: Floats


def cross_validate(
    pilot_fit: Candidate,
    kernel: ModalKernel,
    bandwidths: Floats,
    seed: int,
    n_jobs: int,
    lengthscale_factors: Floats = LENGTHSCALE_FACTORS,
    lambda_factors: Floats = LAMBDA_FACTORS,
) -> CrossValidationResult:
    """Fit every fold at every setting on a grid.

    Parameters
    ----------
    pilot_fit
        Supplies the rows, the hyperparameters and the start of every fit. It is too smooth to leak
        information about any one held-out row.
    kernel, bandwidths
        The modal kernel, and the bandwidths to try.
    seed, n_jobs
        The seed of the folds, and the number of workers.
    lengthscale_factors, lambda_factors
        Multiples of the pilot's hyperparameters to try. Each is ignored if the user fixed them all.
    """
    design_cache = pilot_fit.design_cache
    sample = design_cache.sample
    model = pilot_fit.model
    if not any(term.tunes_basis for term in model.terms):
        lengthscale_factors = np.ones(1)
    if not any(term.tunes_lam for term in model.terms):
        lambda_factors = np.ones(1)

    rng = np.random.default_rng(seed)
    splits = [
        sample.sampling.draw_folds(pilot_fit.working.score, FOLD_COUNT, rng)
        for _ in range(REPEAT_COUNT)
    ]
    is_training = np.vstack([training_mask for training_mask, _ in splits])
    is_test = np.vstack([test_mask for _, test_mask in splits])
    fold_weights = is_training * sample.weights / (is_training @ sample.weights)[:, None]
    batch_weights = np.tile(fold_weights, (len(lambda_factors), 1))

    losses = [ModalLoss(float(bandwidth), kernel) for bandwidth in bandwidths]
    lambda_ratios = [pilot_fit.compute_lambda_ratio(loss) for loss in losses]
    batches = []
    for lengthscale_factor in lengthscale_factors:
        problem = pilot_fit.build_problem(model.scale_hyperparameters(lengthscale_factor, 1.0))
        start = project_fitted_values(
            problem, ModalLoss(pilot_fit.bandwidth), pilot_fit.working.fitted[None]
        )
        batch_start = np.repeat(start, len(batch_weights), axis=0)
        for loss, lambda_ratio in zip(losses, lambda_ratios, strict=True):
            variants = [
                model.scale_hyperparameters(lengthscale_factor, factor * lambda_ratio)
                for factor in lambda_factors
            ]
            strengths = [design_cache.build_penalty(variant).strength for variant in variants]
            batch_strength = np.repeat(strengths, len(fold_weights), axis=0)
            penalty = replace(problem.penalty, strength=batch_strength)
            batch_problem = replace(problem, case_weights=batch_weights, penalty=penalty)
            batches.append(_FoldBatch(loss=loss, problem=batch_problem, start=batch_start))

    results = map_in_parallel(partial(_compute_held_out_residuals, is_test), batches, n_jobs)
    shape = (
        len(lengthscale_factors),
        len(bandwidths),
        len(lambda_factors),
        REPEAT_COUNT,
        len(sample),
    )
    return CrossValidationResult(
        kernel=kernel,
        bandwidths=bandwidths,
        lengthscale_factors=lengthscale_factors,
        lambda_factors=lambda_factors,
        residuals=np.array(results).reshape(shape).swapaxes(0, 1),
        case_weights=sample.weights,
    )


def _compute_held_out_residuals(is_test: Mask, batch: _FoldBatch) -> Floats:
    """Return each row's residual in the fold that tests it, indexed by lambda, repeat and row.

    `is_test` has shape (REPEAT_COUNT * FOLD_COUNT, row_count).
    """
    coef = solve_irls(batch.problem, batch.loss, batch.start, tolerance=5e-3, max_steps=12).coef
    test_residuals = batch.problem.compute_residuals(coef).reshape(-1, *is_test.shape) * is_test
    return test_residuals.reshape(-1, REPEAT_COUNT, FOLD_COUNT, is_test.shape[1]).sum(axis=2)
