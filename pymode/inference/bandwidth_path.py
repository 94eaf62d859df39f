"""The kernel fit along a grid of bandwidths, with the cross-validation criterion of each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, compute_effective_sample_size
from pymode.data.setup import build_dataset_setup
from pymode.data.singletons import exclude_singletons
from pymode.estimation.kernel_fit import ccv
from pymode.estimation.kernel_fit.candidate import Candidate
from pymode.estimation.kernel_fit.search import refit_candidate, search_subsample
from pymode.inference.fitted import FittedModel
from pymode.kernels.modal import scale_residuals
from pymode.solver.losses import ModalLoss

# Multiples of the widest bandwidth of concatenated cross-validation (CCV), which approach the mean.
WIDE_BANDWIDTH_MULTIPLIERS = np.array([2.0, 4.0, 10.0, 30.0])
SURFACE_LENGTHSCALE_MULTIPLIERS = 2.0 ** np.arange(-1, 1.1, 0.5)
SURFACE_LAM_MULTIPLIERS = 10.0 ** np.arange(-2, 2.1)


class BandwidthPath(NamedTuple):
    """The contents of `BandwidthDiagnostics`, in the response's units.

    Attributes
    ----------
    table, surface, ccv_steps
        See `BandwidthDiagnostics`.
    row_indices : ndarray of shape (rows,)
        The subsample of the fitted rows that was used.
    modes : ndarray of shape (bandwidths, rows)
        The fitted values at those rows.
    """

    table: pd.DataFrame
    surface: pd.DataFrame
    ccv_steps: list[float]
    row_indices: Ints
    modes: Floats


def compute_bandwidth_path(fit: FittedModel) -> BandwidthPath:
    """Refit without bias correction at each bandwidth, on the subsample that tuning uses."""
    options = fit.options
    kernel = fit.loss.kernel
    # Only right censoring has inverse-probability weights. Otherwise the uncensored rows are used.
    setup_options = options
    if fit.training.data.bounds.is_right_censoring:
        setup_options = replace(options, debias=False, response_type="continuous", limits="auto")
    data, _singletons = exclude_singletons(fit.training.data)
    setup = build_dataset_setup(data, setup_options)
    pilot = search_subsample(
        replace(setup.sample, sampling=fit.training.sampling), setup.model, None
    )
    sample = pilot.design_cache.sample
    units = setup.sample.units
    chosen_bandwidth = fit.estimate.bandwidth * (fit.units.unit / units.unit)

    grid = ccv.build_bandwidth_grid(pilot, kernel)
    initial_bandwidth = ccv.compute_initial_bandwidth(pilot, kernel)
    extra_bandwidths = np.r_[chosen_bandwidth, grid[-1] * WIDE_BANDWIDTH_MULTIPLIERS]
    grid_trials = ccv.cross_validate(pilot, kernel, grid, options.seed, options.n_jobs)
    extra_trials = ccv.cross_validate(pilot, kernel, extra_bandwidths, options.seed, options.n_jobs)
    ccv_steps = [initial_bandwidth, *grid_trials.iterate_selection(initial_bandwidth)[:, 0]]
    # Each step of CCV scores the candidates at the bandwidth that the previous step selected.
    scoring_bandwidths = ccv_steps[:-1]

    bandwidths, trial_indices = np.unique(np.r_[grid, extra_bandwidths], return_index=True)
    table = pd.DataFrame(
        {"bandwidth": bandwidths * units.unit, "chosen": bandwidths == chosen_bandwidth}
    )
    for step, scoring_bandwidth in enumerate(scoring_bandwidths, start=1):
        # Each maximum is over the lengthscales and the lambdas.
        best_criteria = [
            trials.compute_criterion(scoring_bandwidth).max(axis=(1, 2))
            for trials in (grid_trials, extra_trials)
        ]
        table[f"ccv_{step}"] = np.concatenate(best_criteria)[trial_indices] / units.unit
    table.insert(2, "criterion", table[f"ccv_{ccv.SELECTION_STEP_COUNT}"])

    candidates = _fit_path(pilot, [ModalLoss(float(bandwidth), kernel) for bandwidth in bandwidths])
    fitted_values = np.array([candidate.working.fitted for candidate in candidates])
    kernel_weights = kernel.window(
        scale_residuals(sample.response - fitted_values, bandwidths[:, None])
    )
    modes = units.to_response(fitted_values, sample.frame)
    table["edf"] = [candidate.leverage.edf for candidate in candidates]
    table["share"] = kernel_weights @ sample.weights
    table["effective_rows"] = [
        compute_effective_sample_size(weights * sample.weights) for weights in kernel_weights
    ]
    table["level"] = modes @ sample.weights
    surface = _compute_criterion_surface(fit, pilot, chosen_bandwidth, scoring_bandwidths[-1])
    return BandwidthPath(
        table=table,
        surface=surface / units.unit,
        ccv_steps=[float(bandwidth * units.unit) for bandwidth in ccv_steps],
        row_indices=sample.row_indices,
        modes=modes,
    )


def _fit_path(pilot: Candidate, losses: list[ModalLoss]) -> list[Candidate]:
    """Fit `losses`, which are in ascending order of bandwidth, at the pilot's smoothness.

    The path runs outward from the pilot's bandwidth, and each fit starts from its neighbor.
    """
    narrower = [loss for loss in reversed(losses) if loss.to_gaussian().scale < pilot.bandwidth]
    wider = losses[len(narrower) :]
    candidates = {}
    for side in (narrower, wider):
        previous = pilot
        for loss in side:
            model = pilot.model.scale_hyperparameters(1.0, pilot.compute_lambda_ratio(loss))
            candidates[loss] = refit_candidate(replace(previous, model=model), loss, tune=False)
            previous = candidates[loss]
    return [candidates[loss] for loss in losses]


def _compute_criterion_surface(
    fit: FittedModel, pilot: Candidate, bandwidth: float, scoring_bandwidth: float
) -> pd.DataFrame:
    """Return the criterion at `bandwidth`, for multiples of the tuned lengthscales and lambdas."""
    trials = ccv.cross_validate(
        pilot,
        fit.loss.kernel,
        bandwidths=np.array([bandwidth]),
        seed=fit.options.seed,
        n_jobs=fit.options.n_jobs,
        lengthscale_factors=SURFACE_LENGTHSCALE_MULTIPLIERS,
        lambda_factors=SURFACE_LAM_MULTIPLIERS,
    )
    return pd.DataFrame(
        trials.compute_criterion(scoring_bandwidth)[0],
        index=pd.Index(trials.lengthscale_factors, name="lengthscale"),
        columns=pd.Index(trials.lambda_factors, name="lam"),
    )
