"""The cross-validation scores by which `compare` ranks models."""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.data.support import find_lattice
from pymode.dependence.sampling import Clustered, Independent, Serial
from pymode.formula.dataset import Dataset
from pymode.formula.survival import Bounds
from pymode.inference.fitted import FittedModel, HasFittedModel
from pymode.inference.observations import Observations
from pymode.inference.prediction_rows import PredictionRows
from pymode.kernels.modal import GAUSSIAN
from pymode.matrix import DenseMatrix
from pymode.noise.residual_peak import MIN_BANDWIDTH_IN_STEPS, estimate_rounding_step

NARROW_KERNEL_SD = 0.55  # in units of the peak scale
MAX_ABS_Z_SCORE = 30  # the Gaussian kernel is negligible beyond it, and squares could overflow


def choose_shared_sampling(fits: list[FittedModel]) -> Independent:
    """Return a sampling scheme that respects the dependence of all `fits`.

    It is the coarsest clustering if there is one. Otherwise it is a time series, preferably one
    with an explicit ``time=``, or else independent rows.
    """
    samplings = [fit.training.sampling for fit in fits]
    clustered = [sampling for sampling in samplings if isinstance(sampling, Clustered)]
    if clustered:
        return min(clustered, key=lambda sampling: sampling.cluster_count)
    with_time = [fit.training.sampling for fit in fits if "time" in fit.role_names]
    serial = [sampling for sampling in with_time + samplings if isinstance(sampling, Serial)]
    return serial[0] if serial else Independent()


def predict_held_out(task: tuple[HasFittedModel, Mask, Mask]) -> Floats:
    """Refit and retune a model on one training fold, and evaluate it on the test fold.

    Parameters
    ----------
    task
        The result, the mask of the training rows and the mask of the test rows.

    Returns
    -------
    ndarray of shape (2, test rows)
        The predicted modes, and the log likelihoods of the responses.
    """
    result, is_training, is_test = task
    data = result._fit.training.data
    fit = FittedModel.from_dataset(
        data.reweight_rows(is_training), replace(result._fit.options, n_jobs=1)
    )
    test_indices = np.flatnonzero(is_test)
    rows = PredictionRows(
        design_matrix=fit.training.problem.design_matrix.take(test_indices),
        model_frame=data.model_frame.take(test_indices),
        is_complete=np.ones(len(test_indices), dtype=bool),
        row_labels=data.index[test_indices],
    )
    bounds = _expand_to_rounding_cells(data.bounds.take(test_indices), data, fit)
    observations = Observations(fit=fit, rows=rows, bounds=bounds)
    return np.array([fit.evaluator.predict_mode(rows), observations.compute_log_likelihood()])


def _expand_to_rounding_cells(bounds: Bounds, data: Dataset, fit: FittedModel) -> Bounds:
    """Replace each exact value in `bounds` by its rounding cell, if the response is rounded.

    Discrete and continuous models are then both scored by a probability, and so are comparable.
    """
    if not data.bounds.is_exact.any():
        return bounds
    lattice = find_lattice(data.response[data.bounds.is_exact])
    if not lattice:
        return bounds
    half_steps = np.array([[-0.5], [0.5]])
    cell_lower, cell_upper = lattice.round_values(bounds.lower, half_steps)
    # A value beyond a limit of the training rows stays exact, and is scored as that limit.
    is_within_limits = fit.response_model.outcomes.support.clip_values(bounds.lower) == bounds.lower
    is_expanded = bounds.is_exact & is_within_limits
    return bounds._replace(
        lower=np.where(is_expanded, cell_lower, bounds.lower),
        upper=np.where(is_expanded, cell_upper, bounds.upper),
    )


def choose_shared_peak_scale(fits: list[FittedModel], weights: Floats) -> Floats:
    """Return each row's peak scale under the fit in which its geometric mean is smallest.

    It is bounded below, so that the kernel spans the response's rounding step.
    """
    peak_scales = []
    for fit in fits:
        model_frame = fit.training.data.model_frame
        linear = fit.units.to_linear_predictor(fit.training.row_fit.working.fitted, model_frame)
        peak_scales.append(fit.response_model.compute_peak_scale(model_frame, linear))
    step = estimate_rounding_step(fits[0].training.data.response[weights > 0])
    min_scale = MIN_BANDWIDTH_IN_STEPS * GAUSSIAN.sd * step / NARROW_KERNEL_SD
    smallest = min(peak_scales, key=lambda peak_scale: weights @ np.log(peak_scale))
    return np.maximum(smallest, min_scale)


def compute_density_scores(residuals: Floats) -> Floats:
    """Return each standardized residual's contribution to the estimated density at zero.

    The bias of a kernel density estimate is proportional to the squared bandwidth, so two
    bandwidths extrapolate to a bandwidth of zero (Schucany and Sommers 1977). A single bandwidth
    would favor the smoothed mode.
    """
    narrow = _evaluate_gaussian_kernel(residuals, NARROW_KERNEL_SD)
    wide = _evaluate_gaussian_kernel(residuals, NARROW_KERNEL_SD * np.sqrt(2))
    return 2 * narrow - wide


def _evaluate_gaussian_kernel(residuals: Floats, sd: float) -> Floats:
    z_scores = (residuals / sd).clip(-MAX_ABS_Z_SCORE, MAX_ABS_Z_SCORE)
    return np.exp(-0.5 * z_scores**2) / (sd * np.sqrt(2 * np.pi))


def compute_paired_standard_error(
    differences: Floats, weights: Floats, sampling: Independent
) -> float:
    """Return the standard error of the weighted mean of `differences` in held-out score.

    Each row is scored by fits to the other rows, and is also in their training folds. For models
    of nearly equal score, where the error matters, each pair of rows therefore contributes twice,
    which doubles the variance.
    """
    intercept = DenseMatrix(np.ones((len(differences), 1)))
    contributions = sampling.iterate_unit_scores(
        intercept, weights * (differences - weights @ differences)
    )
    variance = sum(np.square(chunk).sum() for _, chunk in contributions)
    return float(np.sqrt(2 * variance))
