"""Applies the user's options to the search's fit: the bandwidth rule, penalty and fixed values."""

from dataclasses import replace
from typing import NamedTuple

from pymode.arrays import compute_effective_sample_size
from pymode.data.design_cache import DesignMatrixCache
from pymode.data.sample import Sample
from pymode.dependence.gap import estimate_sequence_gaps
from pymode.dependence.sampling import Serial
from pymode.estimation.kernel_fit.bandwidth_rules import (
    choose_mse_bandwidth,
    choose_plugin_bandwidth,
    estimate_noise_scale,
)
from pymode.estimation.kernel_fit.candidate import Candidate
from pymode.estimation.kernel_fit.ccv import (
    build_bandwidth_grid,
    compute_initial_bandwidth,
    cross_validate,
)
from pymode.estimation.kernel_fit.median_pilot import fit_median_pilot
from pymode.estimation.kernel_fit.search import SEARCH_ROWS
from pymode.estimation.kernel_fit.tuning import tune_hyperparameters
from pymode.kernels.modal import GAUSSIAN, MODAL_KERNELS, ModalKernel
from pymode.noise.residual_peak import MIN_BANDWIDTH_IN_STEPS
from pymode.options import Options
from pymode.solver.losses import ModalLoss
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel

MAX_SERIES_ROWS = 2 * SEARCH_ROWS  # consecutive rows, from which the dependence is estimated


class BandwidthChoice(NamedTuple):
    """The result of a bandwidth rule.

    Attributes
    ----------
    loss
        The modal kernel with its bandwidth, on the standardized response.
    lengthscale_factor, lambda_factor
        The multiples of the tuned hyperparameters that cross-validation selected.
    is_at_grid_edge
        Whether cross-validation selected a bandwidth at an end of its grid.
    """

    loss: ModalLoss
    lengthscale_factor: float = 1.0
    lambda_factor: float = 1.0
    is_at_grid_edge: bool = False


def select_bandwidth(
    search_fit: Candidate, full_sample: Sample, options: Options
) -> BandwidthChoice:
    """Apply the rule or the number in ``options.bandwidth``.

    Parameters
    ----------
    search_fit
        The search's fit to a subsample, whose residuals the rules read.
    full_sample
        All the rows, to whose number the bandwidth is extrapolated.
    options
        The options of the fit.
    """
    kernel = MODAL_KERNELS[options.modal_kernel]
    rule = options.bandwidth
    if not isinstance(rule, str):
        return BandwidthChoice(ModalLoss(rule / full_sample.units.unit, kernel))
    residuals = search_fit.compute_residuals()
    case_weights = search_fit.design_cache.sample.weights
    min_bandwidth = MIN_BANDWIDTH_IN_STEPS * search_fit.rounding_step
    if rule == "theory":
        sample_size = compute_effective_sample_size(full_sample.weights)
        if isinstance(full_sample.sampling, Serial):
            sample_size *= _estimate_effective_fraction(
                full_sample, full_sample.sampling, search_fit.design_cache.model
            )
        bandwidth = estimate_noise_scale(residuals, case_weights) * sample_size**-0.2
        return BandwidthChoice(ModalLoss(max(bandwidth, min_bandwidth), kernel))

    if rule == "ccv":
        choice = _choose_by_cross_validation(search_fit, kernel, options)
    elif rule == "plugin":
        bandwidth = choose_plugin_bandwidth(
            residuals, case_weights, search_fit.peak, search_fit.leverage.edf
        )
        choice = BandwidthChoice(ModalLoss(bandwidth).with_kernel(kernel))
    else:
        bandwidth = choose_mse_bandwidth(
            residuals=residuals,
            case_weights=case_weights,
            peak=search_fit.peak,
            edf=search_fit.leverage.edf,
            rounding_step=search_fit.rounding_step,
            max_bandwidth=search_fit.bandwidth,
        )
        choice = BandwidthChoice(ModalLoss(bandwidth).with_kernel(kernel))
    # A bandwidth that balances bias and variance shrinks at the rate n^(-1/7).
    size_ratio = (full_sample.weights[~full_sample.is_high_leverage] > 0).sum() / len(case_weights)
    full_sample_bandwidth = max(
        choice.loss.scale * size_ratio ** (-1 / 7), min_bandwidth * GAUSSIAN.sd / kernel.sd
    )
    return choice._replace(loss=ModalLoss(full_sample_bandwidth, kernel))


def _choose_by_cross_validation(
    fit: Candidate, kernel: ModalKernel, options: Options
) -> BandwidthChoice:
    """Return the last step's selection in concatenated cross-validation."""
    grid = build_bandwidth_grid(fit, kernel)
    result = cross_validate(fit, kernel, grid, options.seed, options.n_jobs)
    settings = result.iterate_selection(compute_initial_bandwidth(fit, kernel))
    bandwidth, lengthscale_factor, lambda_factor = settings[-1]
    # The selection is an average, so an edge is a grid's outer interval. A short grid has no other.
    is_at_grid_edge = len(grid) > 3 and not grid[1] < bandwidth < grid[-2]
    return BandwidthChoice(
        loss=ModalLoss(float(bandwidth), kernel),
        lengthscale_factor=lengthscale_factor,
        lambda_factor=lambda_factor,
        is_at_grid_edge=is_at_grid_edge,
    )


def _estimate_effective_fraction(sample: Sample, series: Serial, model: AdditiveModel) -> float:
    """Return the ratio of a time series' effective sample size to its number of rows.

    It is estimated from consecutive rows, since subsampling would weaken the dependence.
    """
    row_indices = series.order[sample.weights[series.order] > 0][:MAX_SERIES_ROWS]
    pilot_fit = fit_median_pilot(DesignMatrixCache(sample.take(row_indices), model))
    return estimate_sequence_gaps(pilot_fit.working.score).effective_share


def copy_searched_hyperparameters(
    user_model: AdditiveModel, searched_model: AdditiveModel
) -> AdditiveModel:
    """Return `user_model` with its free hyperparameters copied from `searched_model`."""
    source_terms = searched_model.terms
    if searched_model.norm is not user_model.norm:
        # The search used a ridge in place of the lasso, whose lambda is inversely proportional to
        # the prior's standard deviation, and not to its variance.
        source_terms = [replace(term, lam=term.lam**0.5) for term in searched_model.terms]
    pairs = zip(user_model.terms, source_terms, strict=True)
    return user_model.with_terms(
        user_term.copy_hyperparameters(source_term) for user_term, source_term in pairs
    )


def tune_user_model(
    user_model: AdditiveModel,
    design_cache: DesignMatrixCache,
    searched_model: AdditiveModel,
    working: WorkingResponse,
    edf: float,
) -> AdditiveModel:
    """Tune the free hyperparameters of `user_model`, starting from those of `searched_model`."""
    # A cache holds the columns for one norm only.
    user_cache = (
        design_cache
        if searched_model.norm is user_model.norm
        else DesignMatrixCache(design_cache.sample, user_model)
    )
    return tune_hyperparameters(
        user_cache, copy_searched_hyperparameters(user_model, searched_model), working, edf
    )
