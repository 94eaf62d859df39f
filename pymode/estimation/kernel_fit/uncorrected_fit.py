"""The estimator for ``debias=False``: the exact minimizer of the kernel objective."""

from dataclasses import replace
from functools import partial

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.data.design_cache import DesignMatrixCache
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.estimation.kernel_fit.candidate import PEAK_ROWS, Candidate
from pymode.estimation.kernel_fit.median_pilot import fit_median_pilot
from pymode.estimation.kernel_fit.result import AggregatedStatistics, ChunkFit, EstimatorResult
from pymode.estimation.kernel_fit.search import (
    SEARCH_ROWS,
    refit_candidate,
    search_subsample,
    transfer_candidate,
)
from pymode.estimation.kernel_fit.selection import (
    BandwidthChoice,
    select_bandwidth,
    tune_user_model,
)
from pymode.estimation.kernel_fit.serial_dependence import detect_serial_dependence
from pymode.estimation.kernel_fit.streamed_newton import (
    StreamedObjective,
    center_smooths,
    minimize_streamed,
)
from pymode.estimation.kernel_fit.streaming import ChunkStream
from pymode.kernels.modal import GAUSSIAN, MODAL_KERNELS
from pymode.noise.residual_peak import find_peak
from pymode.noise.scale import ScaleModel
from pymode.options import Options
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.links import IDENTITY
from pymode.solver.losses import ModalLoss
from pymode.solver.starts import find_local_minima, refine_minimum, select_best_fits
from pymode.solver.working_response import (
    compute_leverage,
    estimate_mean_curvature,
    linearize_at_curvature,
    linearize_loss,
)
from pymode.terms.model import AdditiveModel

MAX_HIGH_LEVERAGE_FRACTION = 0.5  # of the rows; if there are more, they are not excluded
MIN_WIDER_RATIO = 1.01  # of two bandwidths, under which they count as equal
WIDER_BANDWIDTH_ROUNDS = 3  # of retuning, for a bandwidth that is wider than the search's


def estimate_by_kernel(setup: FitSetup, options: Options) -> EstimatorResult:
    """Choose the bandwidth and the free hyperparameters, then minimize the kernel objective.

    The minimization does not start from the fit that tuning reached. So a fit whose values are all
    fixed runs the same computation, and a result's `settings` reproduce it exactly.
    """
    sample = setup.sample
    if setup.series is not None and _is_serial_in_memory(setup, options):
        sample = replace(sample, sampling=setup.series)
    model, choice = _choose_hyperparameters(sample, setup.model, options)
    loss = choice.loss
    if setup.population:
        model = _rescale_lambdas(model, size_ratio=len(sample.order) / setup.population.row_count)

    design_cache = DesignMatrixCache(sample, model, is_exact=True)
    scale_model = _fit_scale_model(setup, sample) if setup.data.design.spread else None
    relative_scale = (
        None if scale_model is None else scale_model.compute_relative_scale(sample.frame)
    )
    problem = replace(design_cache.build_constrained_problem(), relative_scale=relative_scale)
    fitted_model = design_cache.get_trained_model(model)
    stream = ChunkStream.from_setup(setup, options) if setup.population else None
    if stream is not None:
        fitted_model = center_smooths(stream, fitted_model)
        problem = replace(problem, design_matrix=fitted_model.build_design_matrix(sample.frame))

    coef, converged = _minimize_objective(problem, sample, loss)
    if sample.units.link != IDENTITY:
        # That fit was on the link's scale. It is the start for the fit on the response's scale.
        problem = sample.units.to_response_problem(
            problem, setup.row_selection.response, sample.frame, problem.compute_fitted(coef)
        )
        coef, converged = _minimize_objective(problem, sample, loss, start=coef)
    fitted = problem.compute_fitted(coef)
    curvature = _estimate_curvature(problem, sample, loss, coef, fitted)
    working = linearize_at_curvature(problem, loss, fitted, curvature)

    if stream is None:
        chunk_fit = ChunkFit(
            design_matrix=problem.design_matrix,
            working=working,
            case_weights=problem.case_weights,
            sampling=sample.sampling,
            row_indices=sample.row_indices,
            is_screened=np.zeros(len(sample), dtype=bool),
        )
        statistics = AggregatedStatistics.from_chunk(chunk_fit)
    else:
        objective = StreamedObjective(
            model=fitted_model,
            penalty=problem.penalty,
            loss=loss,
            scale_model=scale_model,
            start=coef,
            curvature=curvature,
            dependence=options.dependence,
        )
        coef, converged, statistics = minimize_streamed(stream, objective)
    return EstimatorResult(
        model=fitted_model,
        coef=coef,
        statistics=statistics,
        design_cache=design_cache,
        problem=problem,
        working=working,
        loss=loss,
        converged=converged,
        bias_directions=np.zeros((0, problem.design_matrix.shape[1])),
        scale_model=scale_model,
        is_at_grid_edge=choice.is_at_grid_edge,
    )


def _is_serial_in_memory(setup: FitSetup, options: Options) -> bool:
    """Return whether the rows are a time series. A streamed fit decides that during its passes."""
    if setup.series is None or setup.population:
        return False
    return options.dependence == "markov" or detect_serial_dependence(
        setup.sample, setup.series, setup.has_time, partial(_compute_median_scores, setup)
    )


def _compute_median_scores(setup: FitSetup, row_indices: Ints) -> Floats:
    """Return the scores of a median fit to some rows, without those of high leverage."""
    sample = setup.sample.take(row_indices)
    if sample.is_high_leverage.mean() < MAX_HIGH_LEVERAGE_FRACTION:
        sample = sample.reweight_rows(1.0 * ~sample.is_high_leverage)
    return fit_median_pilot(DesignMatrixCache(sample, setup.model.to_search_model())).working.score


def _choose_hyperparameters(
    sample: Sample, model: AdditiveModel, options: Options
) -> tuple[AdditiveModel, BandwidthChoice]:
    """Return the tuned model and the bandwidth. If the user fixed both, there is no search."""
    rule = options.bandwidth
    if not isinstance(rule, str) and not model.has_free_hyperparameters:
        loss = ModalLoss(rule / sample.units.unit, MODAL_KERNELS[options.modal_kernel])
        return model, BandwidthChoice(loss)
    search_fit = search_subsample(sample, model, scale_model=None)
    choice = select_bandwidth(search_fit, sample, options)
    if model.has_free_hyperparameters:
        model = _tune_for_loss(search_fit, sample, model, choice.loss, is_ccv=rule == "ccv")
        model = model.scale_hyperparameters(choice.lengthscale_factor, choice.lambda_factor)
    return model, choice


def _tune_for_loss(
    fit: Candidate, sample: Sample, user_model: AdditiveModel, loss: ModalLoss, is_ccv: bool
) -> AdditiveModel:
    """Tune `user_model` for `loss` on all of `sample`, starting from the search's `fit`.

    Tuning never uses a narrower bandwidth than the search's, where it would be too noisy. For such
    a loss lambda is rescaled instead, as it is in cross-validation.
    """
    search_loss = ModalLoss(fit.bandwidth).with_kernel(loss.kernel)
    if is_ccv or loss.scale < search_loss.scale:
        tuning_loss = search_loss
        lambda_ratio = fit.compute_lambda_ratio(loss)
    else:
        tuning_loss = loss
        lambda_ratio = 1.0
    if len(sample.order) > len(fit.design_cache.sample):
        larger_fit = transfer_candidate(
            fit, fit.design_cache.with_sample(sample.take_subsample(PEAK_ROWS))
        )
        fit = refit_candidate(larger_fit, ModalLoss(fit.bandwidth), scan=True)
    if tuning_loss.to_gaussian().scale > MIN_WIDER_RATIO * fit.bandwidth:
        round_count = WIDER_BANDWIDTH_ROUNDS
    else:
        round_count = 0 if tuning_loss.kernel is GAUSSIAN else 1
    for _ in range(round_count):
        fit = refit_candidate(fit, tuning_loss)
    model = tune_user_model(user_model, fit.design_cache, fit.model, fit.working, fit.leverage.edf)
    size_ratio = len(fit.design_cache.sample) / len(sample.order)
    return _rescale_lambdas(model, size_ratio, lambda_ratio)


def _rescale_lambdas(
    model: AdditiveModel, size_ratio: float, lambda_ratio: float = 1.0
) -> AdditiveModel:
    """Adapt the free lambdas to a larger sample, and multiply them by `lambda_ratio`.

    `size_ratio` is the old number of rows over the new. A penalty is a prior, so its weight against
    the mean loss falls as the sample grows.
    """
    return model.scale_hyperparameters(1.0, lambda_ratio * size_ratio ** (model.norm.power / 2))


def _fit_scale_model(setup: FitSetup, sample: Sample) -> ScaleModel:
    """Fit the ``spread=`` formula, by a search that ignores any fixed hyperparameters."""
    fit = search_subsample(
        sample, setup.model.reset_hyperparameters(), DistributionTerms(setup).build_scale_model()
    )
    scale_cache = fit.design_cache.scale_cache
    assert scale_cache is not None
    return ScaleModel(
        log_scale=fit.scale_fit.build_log_surface(scale_cache),
        bounds=fit.scale_fit.bounds,
        typical_scale=sample.units.scale * fit.peak.scale,
    )


def _minimize_objective(
    problem: Problem, sample: Sample, loss: ModalLoss, start: Floats | None = None
) -> tuple[Floats, bool]:
    """Return the coefficients of the lowest minimum from many starts, and whether they converged.

    The starts are searched on a small subsample and compared on a larger one. The best is then
    refined on all the rows.
    """
    row_count = len(sample.order)
    row_indices = sample.select_subsample_indices(SEARCH_ROWS, include_all_levels=True)
    # The subsample's estimates are noisier, so they need a stronger penalty.
    noise_ratio = np.sqrt(row_count / len(row_indices))
    search_problem = problem.take(row_indices).rescale_penalty(noise_ratio)
    minima = find_local_minima(search_problem, loss, sample.is_high_leverage[row_indices], start)
    if len(row_indices) < row_count and len(minima) > 1:
        larger_problem = problem.take(
            sample.select_subsample_indices(PEAK_ROWS, include_all_levels=True)
        )
        minima = solve_irls(larger_problem, loss, minima).coef
        minima = select_best_fits(larger_problem, loss, minima, max_count=1)
    return refine_minimum(problem, loss, minima[0])


def _estimate_curvature(
    problem: Problem, sample: Sample, loss: ModalLoss, coef: Floats, fitted: Floats
) -> float:
    """Return the loss's mean curvature at a solution, adjusted for the rows' leverages."""
    row_indices = sample.select_subsample_indices(PEAK_ROWS)
    residuals = problem.standardize_residuals(fitted)[row_indices]
    peak_scale = find_peak(residuals, problem.case_weights[row_indices]).scale
    # The leverages need a curvature themselves, so the unadjusted one is used for them.
    unadjusted = linearize_loss(problem, loss, fitted, loo_shift=0.0, peak_scale=peak_scale)
    loo_shift = compute_leverage(problem, coef, unadjusted).loo_shift
    return estimate_mean_curvature(problem, loss, fitted, loo_shift, peak_scale)
