"""Starting values: the branches that kernel IRLS finds, each as a state of the distribution."""

from dataclasses import replace
from typing import cast

import numpy as np
from scipy.special import logit

from pymode.arrays import Floats, Ints, compute_effective_sample_size, compute_weighted_quantiles
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.data.intervals import Region
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.dependence.sampling import Independent
from pymode.distribution.conditional import SHAPE_PARAMETERS, Parameter
from pymode.estimation.chunks import Chunk
from pymode.estimation.interval_rows import IntervalEvaluation
from pymode.estimation.kernel_fit.candidate import Candidate, create_candidate
from pymode.estimation.kernel_fit.median_pilot import fit_median_pilot, select_trend_lengthscales
from pymode.estimation.kernel_fit.search import (
    EXACT_FIT_TOLERANCE,
    SEARCH_ROWS,
    is_exact_fit,
    refit_candidate,
    transfer_candidate,
)
from pymode.estimation.kernel_fit.serial_dependence import (
    detect_serial_dependence,
    find_trend_smooths,
)
from pymode.estimation.kernel_fit.streaming import PreparedChunk
from pymode.estimation.smoothing import Tuner
from pymode.estimation.specification import FitState, ModelSpec, get_intercept_prior
from pymode.estimation.statistics import SerialPolicy
from pymode.kernels.modal import MODAL_KERNELS
from pymode.noise.residual_peak import MIN_PEAK_SCALE, SMALL_SAMPLE_SIZE, find_peak
from pymode.options import Options
from pymode.solver.irls import project_fitted_values, solve_irls
from pymode.solver.losses import ModalLoss, QuantileLoss
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA
from pymode.solver.starts import fit_elemental_starts, fit_quantile_starts
from pymode.terms.base import Term
from pymode.terms.linear import LinearTerm
from pymode.terms.model import AdditiveModel

MEDIAN_ROUNDS = 4
SEARCH_EDF = 4  # shared by the smooth terms, in the search for other branches
SEARCH_TOLERANCE = 1e-2  # of IRLS in that search
HEIGHT_EDF_PENALTY = 2  # on a branch's log height, for each degree of freedom per effective row
PROJECTION_PENALTY = 1e-3  # of the starting one, to express the scale in another model's columns
RESOLUTION_SHARE = 0.1  # of the start's resolution, so that the fit of an exact curve can sharpen
UNIFORM_WIDTH_PER_SD = np.sqrt(12)  # a rounding error is uniform over one step

MIN_START_SHARE = 0.05  # of the rows at a floor or cap, for its own point mass
# These two keep the starting log odds of a point mass finite.
MIN_POINT_MASS_SHARE = 1e-6
MIN_LATENT_SHARE = 1e-3

OUTLIER_DISTANCE = 4.0  # in peak scales; under 1e-4 of a normal peak lies beyond it
MIN_OUTLIER_COUNT = 3  # to estimate the background's starting values
MAX_BACKGROUND_SHARE = 0.9  # at the start
MAX_BACKGROUND_PRIOR_SDS = 4  # its starting location and scale, in prior sds of the location


def find_branches(
    setup: FitSetup,
    options: Options,
    policy: SerialPolicy,
    scale_model: AdditiveModel,
    sample: Sample,
) -> list[Candidate]:
    """Return the kernel fit of each branch that may be the highest, from the highest down.

    They are fitted to a subsample of `sample` without its rows of high leverage, which could
    determine a start. Hyperparameters that the user fixed are ignored, so that a fit's `settings`
    reproduce it. These are lines 1 to 3 of the algorithm in docs/method.md.
    """
    sample = sample.clip_weights()
    low_leverage_sample = sample.reweight_rows(sample.weights * ~sample.is_high_leverage)
    subsample = low_leverage_sample.take_search_subsample(SEARCH_ROWS)
    model = setup.model.reset_hyperparameters()
    design_cache = DesignMatrixCache(subsample, model.to_search_model(), scale_model=scale_model)
    if not model.has_free_hyperparameters:
        # Otherwise a few clusters would get one scale, and the wide ones would be outliers.
        design_cache = design_cache.with_sampling(Independent())
    needs_resolution = model.smooths and np.ptp(subsample.response)
    resolution = CONTROL.min_rounding_step if needs_resolution else 0.0
    design_cache.set_rounding_step(max(sample.rounding_step, resolution))
    median = _adjust_for_trends(fit_median_pilot(design_cache, MEDIAN_ROUNDS), setup, policy)
    if is_exact_relation(median, sample.rounding_step):
        median.design_cache.set_rounding_step(resolution)
        median = replace(median)  # a copy without the cached peak, which used the previous step
    kernel = MODAL_KERNELS[options.modal_kernel]
    loss = (
        ModalLoss(CONTROL.bandwidth_ratio * median.peak.scale)
        .with_kernel(kernel)
        .with_score_function()
    )
    shift = median.peak.location if model.has_constant else 0.0
    first_branch = refit_candidate(median, loss, shift, tune=False)
    # With few rows, one of many starts would fit well by chance. With a short scale, one would
    # fit a single value.
    if (
        first_branch.adjusted_sample_size < SMALL_SAMPLE_SIZE
        or first_branch.peak.is_point_mass
        or first_branch.peak.scale < first_branch.rounding_step
    ):
        return [first_branch]
    branches = [first_branch, *_find_other_branches(median, first_branch)]
    heights = np.array([_estimate_height(branch) for branch in branches])
    min_height = CONTROL.min_branch_height * heights.max()
    order = np.argsort(-heights, kind="stable")
    return [branches[index] for index in order if heights[index] >= min_height]


def is_exact_relation(fit: Candidate, step: float) -> bool:
    """Return whether most of a response with a rounding `step` is a function of the predictors.

    A fit that passes through one value for each coefficient may only have found the most frequent
    values of a discrete response.
    """
    if not step or not is_exact_fit(fit, step):
        return False
    sample = fit.design_cache.sample
    is_on_fit = np.abs(sample.response - fit.working.fitted) < EXACT_FIT_TOLERANCE * step
    value_count = len(np.unique(sample.response[is_on_fit]))
    return bool(is_on_fit[sample.order].all() or value_count > fit.leverage.edf + 1)


def _adjust_for_trends(median: Candidate, setup: FitSetup, policy: SerialPolicy) -> Candidate:
    """Lengthen the lengthscales of time trends in a series, which would fit correlated noise."""
    sample = median.design_cache.sample
    if setup.series is None:
        return median
    series = setup.series.take(sample.row_indices)
    labels = find_trend_smooths(median.model, sample.frame, series)

    median_scores = median.working.score

    def get_scores(row_indices: Ints) -> Floats:
        return median_scores[row_indices]

    if labels and (
        policy.is_declared or detect_serial_dependence(sample, series, policy.has_time, get_scores)
    ):
        return select_trend_lengthscales(median, series, labels)
    return median


def _estimate_height(branch: Candidate) -> float:
    """Return the height of the peak of the held-out residuals, discounted for the search."""
    peak = branch.find_residual_peak(loo_fraction=1.0)
    discount = np.exp(-HEIGHT_EDF_PENALTY * branch.leverage.edf / peak.effective_sample_size)
    return branch.compute_peak_height(peak) * float(discount)


def _find_other_branches(median: Candidate, first_branch: Candidate) -> list[Candidate]:
    """Run kernel IRLS from outer quantiles and elemental fits; return the distinct solutions."""
    weights = median.design_cache.sample.weights
    # The median may lie in a diffuse component, and be too smooth to follow a narrow branch.
    model = median.model.increase_flexibility(
        target_edf=SEARCH_EDF, max_lam=1 / compute_effective_sample_size(weights)
    )
    problem = median.build_problem(model)
    start = project_fitted_values(
        problem, QuantileLoss(median.bandwidth / 2), median.working.fitted[None]
    )[0]
    starts = fit_quantile_starts(problem, start, median.bandwidth)
    peaks = [
        find_peak(residuals, weights, median.rounding_step)
        for residuals in problem.compute_residuals(starts[1:])
    ]
    peak_scale = max([first_branch.peak, *peaks], key=lambda peak: peak.height_lower_bound).scale
    loss = ModalLoss(CONTROL.bandwidth_ratio * peak_scale)
    starts = np.vstack([starts, fit_elemental_starts(problem, loss)])
    solutions = solve_irls(problem, loss, starts, tolerance=SEARCH_TOLERANCE).coef

    def is_distinct(fitted: Floats, branch: Candidate) -> bool:
        """Return whether `fitted` is over a bandwidth from `branch` at enough rows."""
        distances = abs(fitted - branch.working.fitted) / median.scale_fit.relative_scale
        return bool(weights @ (distances > loss.scale) > CONTROL.min_branch_share)

    other_branches: list[Candidate] = []
    for coef in solutions[np.argsort(problem.compute_objective(loss, solutions), kind="stable")]:
        fitted = problem.compute_fitted(coef)
        if all(is_distinct(fitted, branch) for branch in [first_branch, *other_branches]):
            other_branches.append(create_candidate(median, model, loss, coef, peak_scale))
    return other_branches


def create_state(
    branch: Candidate, batch: PreparedChunk, tuner: Tuner, models: list[AdditiveModel]
) -> tuple[FitState, AdditiveModel]:
    """Return the starting state of a branch on the stored rows, and the mode's model.

    The peak starts as a normal one, and the background at the median of any outliers. `models` has
    that of the shape, and then one for each point mass.
    """
    design_cache = tuner.mode_cache
    peak = branch.peak
    start = transfer_candidate(branch, design_cache)
    full_model = design_cache.get_trained_model(start.model)
    mode_coef = design_cache.build_penalty(start.model).expand_coefficients(start.coef)
    if full_model.has_constant:
        mode_coef = mode_coef + peak.location * start.regress_relative_scale()
    mode_model, mode_coef = _select_lasso_support(full_model, mode_coef)
    scale_model, scale_coef = _project_scale(start, tuner.scale_cache)
    shape_model, *point_mass_models = (_deactivate_terms(model) for model in models)
    intercept_model = shape_model.with_terms(shape_model.terms[:1])
    shape_models = [
        shape_model if parameter < Parameter.TAIL else intercept_model
        for parameter in SHAPE_PARAMETERS
    ]
    spec = ModelSpec((mode_model, scale_model, *shape_models, *point_mass_models))

    coef = np.zeros(len(spec.precision))
    coef[spec.slices[Parameter.MODE]] = mode_coef / peak.scale
    coef[spec.slices[Parameter.LOG_SCALE]] = scale_coef
    residuals = (start.compute_residuals() - peak.location) / peak.scale
    weights = batch.sample.weights
    if intervals := batch.intervals:  # each row is taken to be as near the mode as it can
        distances = (intervals.bounds - start.working.fitted) / start.scale_fit.relative_scale
        lower, upper = (distances - peak.location) / peak.scale
        residuals = np.clip(0.0, lower, upper)
        weights = weights * ~intervals.contains.any(axis=0)
    for parameter, value in _estimate_background(residuals, weights / weights.sum()).items():
        prior_mean, _ = get_intercept_prior(parameter)
        coef[spec.slices[parameter].start] = value - prior_mean
    rounding_step = max(
        batch.sample.rounding_step,
        RESOLUTION_SHARE * branch.design_cache.sample.rounding_step,
        MIN_PEAK_SCALE,
    )
    rounding_sd = rounding_step / UNIFORM_WIDTH_PER_SD / peak.scale
    state = FitState(spec=spec, coef=coef, unit=peak.scale, rounding_sd=rounding_sd)
    return state, full_model


def _deactivate_terms(model: AdditiveModel) -> AdditiveModel:
    """Return `model` with every term but the intercept shrunk to 0."""
    intercept, *other_terms = model.terms
    inactive_terms = [replace(term, lam=INACTIVE_LAMBDA) for term in other_terms]
    return model.with_terms([intercept, *inactive_terms])


def estimate_point_masses(state: FitState, chunk: Chunk) -> FitState:
    """Start each point mass with the share that the latent response does not explain."""
    parameters = state.spec.parameters[len(Parameter) :]
    if not parameters:
        return state
    rows = IntervalEvaluation(state, chunk)
    intervals = rows.intervals
    below, _, above = rows.latent_regions.value
    is_below = intervals.regions == Region.BELOW
    is_above = intervals.regions == Region.ABOVE
    # The latent probability of being censored in the region that has each point mass, (K, n).
    censored = below * is_below + above * is_above
    observed = intervals.contains @ rows.weights
    explained = (censored @ rows.weights).clip(0, 1 - MIN_POINT_MASS_SHARE)
    shares = np.maximum((observed - explained) / (1 - explained), MIN_START_SHARE * observed)
    odds = shares.clip(MIN_POINT_MASS_SHARE) / max(1 - shares.sum(), MIN_LATENT_SHARE)
    coef = state.coef.copy()
    for parameter, log_odds in zip(parameters, np.log(odds), strict=True):
        prior_mean, _ = get_intercept_prior(parameter)
        coef[state.spec.slices[parameter].start] = log_odds - prior_mean
    return replace(state, coef=coef)


def _select_lasso_support(model: AdditiveModel, coef: Floats) -> tuple[AdditiveModel, Floats]:
    """Replace lasso slopes by the selected ones, unpenalized. The last step restores the lasso."""
    if not model.selects_slopes:
        return model, coef
    intercept = model.unpenalized_term
    slopes = cast(LinearTerm, model.penalized_terms[0])
    intercept_coef, slope_coef = np.split(coef, [intercept.column_count])
    is_selected = slope_coef != 0
    selected = replace(slopes.select_columns(is_selected), lam=0.0, tunes_lam=False)
    terms = [intercept, selected] if is_selected.any() else [intercept]
    return model.with_terms(terms), np.r_[intercept_coef, slope_coef[is_selected]]


def _project_scale(
    start: Candidate, design_cache: DesignMatrixCache
) -> tuple[AdditiveModel, Floats]:
    """Express a branch's log scale in the scale's model, which keeps any smooths that it tuned."""
    tuned: dict[str, Term] = {term.label: term for term in start.scale_fit.model.smooths}
    model = design_cache.model.with_terms(
        replace(tuned.get(term.label, term), lam=term.lam) for term in design_cache.model.terms
    )
    problem = design_cache.build_problem(model)
    weights = problem.case_weights[None]
    penalty = problem.penalty.scale_strength(PROJECTION_PENALTY)
    target = weights * np.log(start.scale_fit.relative_scale)
    coef = penalty.solve_least_squares(
        problem.design_matrix, weights, target, problem.create_zero_coef()
    )[0]
    return design_cache.get_trained_model(model), coef


def _estimate_background(residuals: Floats, weights: Floats) -> dict[Parameter, float]:
    """Return the background's intercepts, estimated from the outliers; empty if they are few."""
    weights = weights * (np.abs(residuals) > OUTLIER_DISTANCE)
    share = float(weights.sum())
    weight_prior_mean, _ = get_intercept_prior(Parameter.LOGIT_WEIGHT)
    if logit(share) <= weight_prior_mean or np.count_nonzero(weights) < MIN_OUTLIER_COUNT:
        return {}
    lower, median, upper = compute_weighted_quantiles(residuals, weights, [0.25, 0.5, 0.75])
    if lower < 0 < upper:  # outliers on both sides
        median = 0.0
    log_scale_prior_mean, _ = get_intercept_prior(Parameter.BACKGROUND_LOG_SCALE)
    _, location_prior_sd = get_intercept_prior(Parameter.BACKGROUND_LOCATION)
    prior_scale = np.exp(log_scale_prior_mean)
    max_distance = MAX_BACKGROUND_PRIOR_SDS * location_prior_sd
    return {
        Parameter.LOGIT_WEIGHT: float(logit(min(share, MAX_BACKGROUND_SHARE))),
        Parameter.BACKGROUND_LOCATION: float(np.clip(median, -max_distance, max_distance)),
        Parameter.BACKGROUND_LOG_SCALE: float(
            np.log(np.clip((upper - lower) / 2, prior_scale, max_distance))
        ),
    }
