"""The pilot fit from which the search starts: a tuned median fit, with its relative scale."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats, Ints, compute_effective_sample_size
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.dependence.sampling import Serial
from pymode.dependence.series import fit_autoregression
from pymode.estimation.kernel_fit.candidate import Candidate, create_candidate
from pymode.estimation.kernel_fit.relative_scale import RelativeScaleFit, compute_cauchy_score
from pymode.estimation.kernel_fit.tuning import tune_hyperparameters
from pymode.kernel_control import KERNEL_CONTROL
from pymode.solver.irls import project_fitted_values
from pymode.solver.losses import ModalLoss, QuantileLoss
from pymode.solver.starts import fit_median, linearize_median_fit
from pymode.solver.working_response import compute_leverage
from pymode.terms.model import AdditiveModel

TREND_LENGTHSCALE_FACTORS = 2.0 ** np.arange(8)


def fit_median_pilot(
    design_cache: DesignMatrixCache, round_count: int = KERNEL_CONTROL.pilot_rounds
) -> Candidate:
    """Fit the conditional median, and the relative scale if `design_cache` has a scale model.

    Each of at most `round_count` rounds fits the median, takes a scoring step for the scale, and
    retunes the smooths. They start very flexible, so that tuning does not miss a narrow feature.
    """
    sample = design_cache.sample
    scale_cache = design_cache.scale_cache
    scale_model = scale_cache.model if scale_cache else design_cache.model
    scale_fit = RelativeScaleFit(model=scale_model, relative_scale=np.ones(len(sample)))
    sample_size = compute_effective_sample_size(sample.weights)
    model = design_cache.model.increase_flexibility(
        sample_size / KERNEL_CONTROL.initial_rows_per_df, 1 / sample_size
    )
    start: Floats | None = None
    for round_index in range(round_count):
        problem = replace(design_cache.build_problem(model), relative_scale=scale_fit.solver_scale)
        coef, residual_scale = fit_median(problem, start)
        residual_scale = max(residual_scale, CONTROL.min_rounding_step if model.smooths else 0.0)
        fit = Candidate(
            design_cache=design_cache,
            model=model,
            scale_fit=scale_fit,
            bandwidth=residual_scale,
            coef=coef,
            working=linearize_median_fit(problem, coef, residual_scale),
        )
        if round_index == round_count - 1 or not (model.has_free_hyperparameters or scale_cache):
            break
        # The first round keeps a constant scale, or the misfit at a tall feature would be
        # attributed to noise.
        if (
            scale_cache
            and round_index > 0
            and fit.adjusted_sample_size > CONTROL.min_rows_per_scale_column
        ):
            weights = fit.compute_scale_weights()
            score = compute_cauchy_score(fit.compute_abs_residuals() / residual_scale, weights)
            scale_fit = scale_fit.take_scoring_step(
                scale_cache, weights, score, scan=round_index == 1
            )
            problem = replace(problem, relative_scale=scale_fit.relative_scale)
        working = linearize_median_fit(problem, coef, residual_scale)
        model = tune_hyperparameters(
            design_cache, model, working, fit.leverage.edf, scan=round_index < round_count // 2
        )
        problem = replace(design_cache.build_problem(model), relative_scale=problem.relative_scale)
        start = project_fitted_values(
            problem, QuantileLoss(residual_scale / 2), working.fitted[None]
        )[0]
    return fit


class _TrendFit(NamedTuple):
    """A least-squares fit to the pilot's working response, and its BIC under AR(1) noise."""

    bic: float
    model: AdditiveModel
    coef: Floats


def select_trend_lengthscales(fit: Candidate, series: Serial, labels: list[str]) -> Candidate:
    """Lengthen the lengthscales of the smooths in `labels` to minimize BIC under AR(1) noise.

    A flexible smooth of time absorbs autocorrelated noise, and its residuals then show little
    autocorrelation. So the smooth and the autoregression are chosen jointly, by the variance of the
    prewhitened residuals. The result treats its rows as the time series `series`.
    """
    time_order = series.order[fit.design_cache.sample.weights[series.order] > 0]
    best = _TrendFit(bic=np.inf, model=fit.model, coef=fit.coef)
    for factor in TREND_LENGTHSCALE_FACTORS:
        model = fit.model.with_terms(
            term.scale_hyperparameters(factor, 1.0) if term.label in labels else term
            for term in fit.model.terms
        )
        trial = _fit_trend(fit, model, time_order)
        if trial.bic < best.bic:
            best = trial
    serial_fit = replace(fit, design_cache=fit.design_cache.with_sampling(series))
    return create_candidate(
        serial_fit, best.model, ModalLoss(fit.bandwidth), best.coef, fit.peak.scale
    )


def _fit_trend(fit: Candidate, model: AdditiveModel, time_order: Ints) -> _TrendFit:
    """Fit `model` to the working response of `fit`; `time_order` lists the rows with weight."""
    working = fit.working
    problem = fit.build_problem(model)
    coef = problem.solve_least_squares(working.weights, working.weighted_response)
    edf = compute_leverage(problem, coef, working).edf
    score = (
        working.weighted_response - working.weights * problem.compute_fitted(coef)
    ) * working.relative_scale
    score_variance = fit.design_cache.sample.weights * (working.weights * working.relative_scale**2)
    residuals = score[time_order] / np.sqrt(score_variance[time_order] + TINY)
    innovations = np.convolve(residuals, fit_autoregression(residuals, 1), "valid")
    row_count = len(time_order)
    bic = row_count * np.log(innovations @ innovations + TINY) + edf * np.log(row_count)
    return _TrendFit(bic=bic, model=model, coef=coef)
