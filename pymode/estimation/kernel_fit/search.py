"""The search for the branch with the highest peak, with a scale and smoothness that suit it.

`search_subsample` runs it. `refit_candidate` and `transfer_candidate` carry a fit to another loss
and to other rows.
"""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats, compute_effective_sample_size, compute_weighted_quantiles
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.data.sample import Sample
from pymode.dependence.sampling import Serial
from pymode.estimation.kernel_fit.bandwidth_rules import choose_efficient_bandwidth
from pymode.estimation.kernel_fit.candidate import PEAK_ROWS, Candidate, create_candidate
from pymode.estimation.kernel_fit.median_pilot import fit_median_pilot, select_trend_lengthscales
from pymode.estimation.kernel_fit.relative_scale import compute_gaussian_score
from pymode.estimation.kernel_fit.serial_dependence import find_trend_smooths
from pymode.estimation.kernel_fit.tuning import tune_hyperparameters
from pymode.kernel_control import KERNEL_CONTROL
from pymode.matrix import stack_columns
from pymode.noise.residual_peak import (
    MIN_BANDWIDTH_IN_STEPS,
    SMALL_SAMPLE_SIZE,
    SQRT_TWO_PI,
    ResidualPeak,
    find_peak,
    find_shortest_interval,
)
from pymode.solver.irls import Problem, project_fitted_values, solve_irls
from pymode.solver.losses import ModalLoss, QuantileLoss
from pymode.solver.starts import anneal_bandwidth, fit_median, fit_quantile_starts
from pymode.solver.working_response import linearize_loss
from pymode.terms.model import AdditiveModel

SEARCH_ROWS = 2_000  # the size of the subsample that is searched
BANDWIDTH_ROWS = 5 * PEAK_ROWS  # the size of the subsample on which a bandwidth is chosen
TOLERANCE = 0.1**2  # for `_measure_change`

# Exact fits
EXACT_FIT_TOLERANCE = 0.02  # of the rounding step; a row with a smaller residual is interpolated
MAJORITY = 0.51
MAX_ADJACENT_FRACTION = 0.04  # of the rows, at one rounding step from an exact fit

# Alternative starts. Bandwidths are in peak scales.
START_DEGREES_OF_FREEDOM = 4
QUANTILE_START_BANDWIDTH = 3
ANNEALED_BANDWIDTH = 0.7
SHARPER_PEAK_RATIO = 0.8  # of two peak scales, under which the sharper peak needs evidence
# An annealed fit is pursued if it differs from the best fit at this fraction of the rows, or if
# its peak is higher by this ratio.
MIN_DIFFERING_FRACTION = 0.02
MIN_HEIGHT_RATIO = 1.3


def search_subsample(
    sample: Sample, model: AdditiveModel, scale_model: AdditiveModel | None
) -> Candidate:
    """Return the kernel fit with the highest peak, on a subsample without high-leverage rows.

    Parameters
    ----------
    sample
        The rows, of which about `SEARCH_ROWS` are used.
    model
        The mode's model. Its free hyperparameters are tuned.
    scale_model
        The model of the log relative scale, or None for a constant scale.
    """
    central_sample = sample.reweight_rows(
        sample.weights * ~sample.is_high_leverage
    ).take_search_subsample(SEARCH_ROWS)
    design_cache = DesignMatrixCache(
        central_sample, model.to_search_model(), scale_model=scale_model
    )
    pilot_fit = fit_median_pilot(design_cache)
    rounding_step = central_sample.rounding_step
    if is_exact_fit(pilot_fit, rounding_step):
        rounding_step = 0.0
    elif scale_model:
        rounding_step = max(rounding_step, _estimate_rounding_from_ties(pilot_fit))
    design_cache.set_rounding_step(
        max(rounding_step, CONTROL.min_rounding_step if model.smooths else 0.0)
    )
    pilot_fit = pilot_fit.copy_without_cache()  # its peak depends on the rounding step
    sampling = central_sample.sampling
    if isinstance(sampling, Serial) and (
        labels := find_trend_smooths(model, central_sample.frame, sampling)
    ):
        pilot_fit = select_trend_lengthscales(pilot_fit, sampling, labels)
    return _search_branches(pilot_fit)


def _estimate_rounding_from_ties(fit: Candidate) -> float:
    """Return the rounding step at which normal noise would explain the most frequent response."""
    _, value_codes = np.unique(fit.design_cache.sample.response, return_inverse=True)
    is_modal_value = value_codes == np.bincount(value_codes).argmax()
    noise_scale = fit.bandwidth * float(np.median(fit.scale_fit.relative_scale[is_modal_value]))
    tie_count = int(is_modal_value.sum()) - 1
    return SQRT_TWO_PI * noise_scale * tie_count / len(value_codes)


def is_exact_fit(fit: Candidate, rounding_step: float) -> bool:
    """Return whether a fit interpolates most rows, and not only because rounding is coarse."""
    sample = fit.design_cache.sample
    residuals = sample.response - fit.working.fitted
    lower, upper = find_shortest_interval(residuals, sample.weights, MAJORITY)
    # However coarsely a continuous density is rounded, both adjacent values have some mass.
    adjacent_fractions = [
        sample.weights @ (np.abs(residuals - lower - offset) < rounding_step / 2)
        for offset in (rounding_step, -rounding_step)
    ]
    is_concentrated = upper - lower < EXACT_FIT_TOLERANCE * rounding_step
    return bool(is_concentrated and min(adjacent_fractions) < MAX_ADJACENT_FRACTION)


def refit_candidate(
    previous_fit: Candidate,
    loss: ModalLoss,
    shift: float = 0.0,
    scan: bool = False,
    tune: bool = True,
) -> Candidate:
    """Minimize `loss`, starting from the fitted values of `previous_fit`.

    Parameters
    ----------
    shift
        Added to the starting values, after multiplication by each row's relative scale.
    scan
        Whether tuning tries distant lengthscales too.
    tune
        Whether to retune the hyperparameters for `loss` first.
    """
    model = previous_fit.model
    peak_scale = previous_fit.peak.scale
    fitted = previous_fit.working.fitted + shift * previous_fit.scale_fit.relative_scale
    if tune:
        working = linearize_loss(
            previous_fit.build_problem(), loss, fitted, previous_fit.leverage.loo_shift, peak_scale
        )
        model = tune_hyperparameters(
            previous_fit.design_cache, model, working, previous_fit.leverage.edf, scan
        )
    problem = previous_fit.build_problem(model)
    start = project_fitted_values(problem, loss, fitted[None])
    coef = solve_irls(problem, loss, start).coef[0]
    return create_candidate(previous_fit, model, loss, coef, peak_scale)


def _update_scale_model(fit: Candidate) -> Candidate:
    """Take one scoring step for the relative scale, with a score that ignores distant rows."""
    scale_cache = fit.design_cache.scale_cache
    peak = fit.peak
    if (
        scale_cache is None
        or peak.is_point_mass
        or not fit.adjusted_sample_size > CONTROL.min_rows_per_scale_column
    ):
        return fit
    weights, score = compute_gaussian_score(
        fit.compute_abs_residuals() / fit.bandwidth, fit.compute_scale_weights()
    )
    scale_fit = fit.scale_fit.take_scoring_step(scale_cache, weights, score)
    rescaled_fit = replace(fit, scale_fit=scale_fit)
    return create_candidate(rescaled_fit, fit.model, ModalLoss(fit.bandwidth), fit.coef, peak.scale)


def _iterate_until_converged(fit: Candidate) -> Candidate:
    """Move a fit to its residuals' highest peak, and update scale, bandwidth and smoothness."""
    sample = fit.design_cache.sample
    row_indices = sample.select_subsample_indices(BANDWIDTH_ROWS)
    for round_index in range(KERNEL_CONTROL.max_search_rounds):
        previous_fit = fit
        start = _update_scale_model(fit) if round_index > 0 else fit
        peak = start.peak
        bandwidth = choose_efficient_bandwidth(
            residuals=start.compute_residuals()[row_indices],
            case_weights=sample.weights[row_indices],
            peak=peak,
            edf=start.leverage.edf * start.design_effect,
            rounding_step=start.rounding_step,
        )
        is_off_peak = round_index == 0 or abs(peak.location) > bandwidth / 2
        shift = peak.location if is_off_peak and fit.model.has_constant else 0.0
        fit = refit_candidate(start, ModalLoss(bandwidth), shift, scan=round_index == 1)
        if round_index > 0 and _measure_change(previous_fit, fit, peak.scale) < TOLERANCE:
            break
    return fit


def _measure_change(previous_fit: Candidate, fit: Candidate, peak_scale: float) -> float:
    """Return the mean squared change in the mode, in peak scales, plus that in the log scale."""
    fitted_change = fit.working.fitted - previous_fit.working.fitted
    mode_change = fitted_change / fit.scale_fit.relative_scale / peak_scale
    log_scale_change = np.log(fit.scale_fit.relative_scale / previous_fit.scale_fit.relative_scale)
    return float(fit.design_cache.sample.weights @ (mode_change**2 + log_scale_change**2))


def _search_branches(pilot_fit: Candidate) -> Candidate:
    """Converge from the pilot, from a quantile fit and from annealed fits; return the best."""
    best_fit = _iterate_until_converged(pilot_fit)
    if best_fit.adjusted_sample_size < SMALL_SAMPLE_SIZE:
        return best_fit  # among many starts, one would fit so few rows closely by chance

    # The median may lie in a broad component, and be too smooth to follow a sharp one beside it.
    case_weights = pilot_fit.design_cache.sample.weights
    model = pilot_fit.model.increase_flexibility(
        START_DEGREES_OF_FREEDOM, 1 / compute_effective_sample_size(case_weights)
    )
    problem = pilot_fit.build_problem(model)
    median_loss = QuantileLoss(pilot_fit.bandwidth / 2)
    median_coef = project_fitted_values(problem, median_loss, pilot_fit.working.fitted[None])[0]
    starts = fit_quantile_starts(problem, median_coef, pilot_fit.bandwidth)
    start_curves = problem.compute_fitted(starts)

    quantile_coefs = starts[1:]  # the first start is the median
    quantile_peaks = [
        find_peak(residuals, case_weights, pilot_fit.rounding_step)
        for residuals in problem.standardize_residuals(start_curves[1:])
    ]
    highest_peak = max(quantile_peaks, key=lambda peak: peak.height_lower_bound)
    if (
        highest_peak.height_lower_bound
        > CONTROL.tie_ratio * best_fit.find_residual_peak(1.0).height_lower_bound
    ):
        loss = ModalLoss(QUANTILE_START_BANDWIDTH * highest_peak.scale)
        coef = quantile_coefs[quantile_peaks.index(highest_peak)]
        quantile_fit = _iterate_until_converged(
            create_candidate(pilot_fit, model, loss, coef, highest_peak.scale)
        )
        if _is_better_fit(quantile_fit, best_fit):
            best_fit = quantile_fit

    for _ in range(KERNEL_CONTROL.max_annealed_fits):
        annealed_fit = _find_annealed_fit(best_fit, start_curves)
        if annealed_fit is None or not _is_better_fit(annealed_fit, best_fit):
            break
        best_fit = annealed_fit
    return best_fit


def _is_better_fit(new_fit: Candidate, best_fit: Candidate) -> bool:
    """Return whether the leave-one-out peak of `new_fit` is clearly higher, allowing for edf."""
    best_peak = best_fit.find_residual_peak(1.0)
    new_peak = new_fit.find_residual_peak(1.0)
    # A search can sharpen a peak by chance, by about one unit of log likelihood per parameter.
    height_ratio = new_peak.height / best_peak.height
    log_likelihood_gain = new_peak.effective_sample_size * (
        np.log(height_ratio) - 1 + 1 / height_ratio
    )
    is_sharper = new_peak.scale < SHARPER_PEAK_RATIO * best_peak.scale
    if is_sharper and log_likelihood_gain < new_fit.leverage.edf:
        return False
    new_height = _compute_penalized_height(new_fit, new_peak)
    return new_height > CONTROL.tie_ratio * _compute_penalized_height(best_fit, best_peak)


def _compute_penalized_height(fit: Candidate, peak: ResidualPeak) -> float:
    """Return a peak's height, discounted for the fit's degrees of freedom per row in the peak."""
    return float(
        fit.compute_peak_height(peak) * np.exp(-2 * fit.leverage.edf / peak.effective_sample_size)
    )


def _find_annealed_fit(best_fit: Candidate, start_curves: Floats) -> Candidate | None:
    """Return the fit that a narrow bandwidth selects among all starts; None if it is `best_fit`."""
    peak = best_fit.find_residual_peak(1.0)
    if peak.is_point_mass:
        return None
    narrow_bandwidth = max(
        ANNEALED_BANDWIDTH * peak.scale, MIN_BANDWIDTH_IN_STEPS * best_fit.rounding_step
    )
    wide_bandwidth = 2 * narrow_bandwidth
    problem = best_fit.build_problem().rescale_penalty(ANNEALED_BANDWIDTH)
    curves = np.vstack([start_curves, best_fit.working.fitted])
    starts = project_fitted_values(problem, ModalLoss(best_fit.bandwidth), curves)
    coef = anneal_bandwidth(problem, ModalLoss(narrow_bandwidth), starts, wide_bandwidth)[0]
    fit = create_candidate(best_fit, best_fit.model, ModalLoss(wide_bandwidth), coef, peak.scale)
    return _iterate_until_converged(fit) if _is_distinct_fit(fit, best_fit, peak) else None


def _is_distinct_fit(fit: Candidate, best_fit: Candidate, best_peak: ResidualPeak) -> bool:
    """Return whether `fit` lies away from `best_fit`, or has a clearly higher peak."""
    distances = np.abs(fit.compute_residuals(0.0) - best_fit.compute_residuals(0.0))
    is_distant = distances > KERNEL_CONTROL.min_branch_distance * best_peak.scale
    return bool(
        best_fit.design_cache.sample.weights @ is_distant > MIN_DIFFERING_FRACTION
        or fit.peak.height > MIN_HEIGHT_RATIO * best_peak.height
    )


def transfer_candidate(fit: Candidate, design_cache: DesignMatrixCache) -> Candidate:
    """Return a fit on the rows of `design_cache`, after one IRLS step from its predictions.

    A penalty is a prior, so its weight against the mean loss falls as the sample grows.
    """
    old_sample = fit.design_cache.sample
    sample = design_cache.sample
    size_ratio = compute_effective_sample_size(old_sample.weights) / compute_effective_sample_size(
        sample.weights
    )
    predictor = fit.to_predictor()
    fitted = predictor.predict_mode(sample.frame)
    relative_scale = predictor.scale_function(sample.frame)
    has_scale = fit.scale_fit.regression is not None
    if has_scale and sample.is_high_leverage.any():
        row_indices = np.flatnonzero(sample.is_high_leverage)
        design_matrix = predictor.model.build_design_matrix(sample.frame.take(row_indices))
        extrapolated_scale = design_matrix.matvec(fit.regress_relative_scale())
        relative_scale[row_indices] = np.maximum(relative_scale[row_indices], extrapolated_scale)
    scale_fit = fit.scale_fit._replace(relative_scale=relative_scale)
    if has_scale and design_cache.scale_cache:
        scale_fit = scale_fit.project_onto_basis(design_cache.scale_cache, size_ratio)

    model = fit.model.scale_hyperparameters(1.0, size_ratio ** (fit.model.norm.power / 2))
    # Its coefficients and working response are still those of the old rows, and are not read.
    template = replace(fit, design_cache=design_cache, model=model, scale_fit=scale_fit)
    if sample.high_cardinality_index is not None and len(sample.order) > len(old_sample.order):
        fitted = fitted + _estimate_level_effects(template, fit, fitted)
    loss = ModalLoss(fit.bandwidth)
    coef = project_fitted_values(template.build_problem(), loss, fitted[None])[0]
    return create_candidate(template, model, loss, coef, fit.peak.scale)


def _estimate_level_effects(template: Candidate, old_fit: Candidate, fitted: Floats) -> Floats:
    """Return each row's correction to `fitted`, for factor levels that `old_fit` did not include.

    It is the level's median residual, less the distance from mode to median in `old_fit`.
    `template` supplies the new rows, the model and the relative scale.
    """
    design_cache = template.design_cache
    sample = design_cache.sample
    relative_scale = template.scale_fit.relative_scale
    level_model = template.model.with_terms(
        [*template.model.fixed_effects, *template.model.random_effects]
    )
    median_residual = compute_weighted_quantiles(
        old_fit.compute_residuals(), old_fit.design_cache.sample.weights, [0.5]
    )[0]
    problem = Problem(
        design_matrix=stack_columns(
            [design_cache.get_block(term).columns for term in level_model.terms]
        ),
        response=sample.response - fitted - median_residual * relative_scale,
        case_weights=sample.weights,
        penalty=design_cache.build_penalty(level_model),
        relative_scale=relative_scale,
    )
    coef, _ = fit_median(problem)
    return problem.compute_fitted(coef)
