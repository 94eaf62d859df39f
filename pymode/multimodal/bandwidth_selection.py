"""Selection of a multimodal fit's bandwidths, on the response, and lengthscales, on predictors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, compute_effective_sample_size, select_spaced_indices
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.estimation.kernel_fit.search import search_subsample
from pymode.formula.factors import FactorValues
from pymode.formula.model_frame import ModelFrame
from pymode.kernels.modal import GAUSSIAN, scale_residuals
from pymode.matrix import DenseMatrix
from pymode.multimodal.branches import Branches, get_points
from pymode.noise.residual_peak import find_peak
from pymode.solver.penalties import Ridge
from pymode.terms.kernel import KernelSmooth

# The search for modes
BANDWIDTH_RATIOS = 1.9 * np.array([1.0, 2.0, 4.0])  # in peak scales of the sharpest branch
MIN_BRANCH_SCALE = 0.005  # a point mass would give a bandwidth of 0, and hide every other branch
MIN_BRANCH_SCALE_IN_STEPS = 0.75  # of a rounded response
MIN_CONTINUOUS_SHARE = 0.1  # of the rows, for their peak to be used in place of a point mass
# For d predictors, a lengthscale over sqrt(d) spans is the smaller of these factors times
# edf^(-1/d) and n^(-1/(4 + d)).
EDF_LENGTHSCALE_FACTOR = 0.6
RATE_LENGTHSCALE_FACTOR = 0.55

# The cross-validation of each branch's lengthscale
LENGTHSCALE_FACTORS = 2.0 ** np.arange(-1.0, 2.1, 0.5)
TUNING_ROWS = 3_000
VALIDATION_ROWS = 300
MIN_TUNING_ROWS = 10
TUNING_BANDWIDTH = 4  # in spreads of the branch
MAX_SQUARED_ERROR = 4.0  # in squared bandwidths
MAX_ABS_COORDINATE = 1e3  # in lengthscales
SLOPE_RIDGE = 1e-4
MIN_WEIGHT = 1e-100
MIN_LOSS = 1e-12


class SearchSmoothing(NamedTuple):
    """The smoothing parameters of the search for local modes.

    Attributes
    ----------
    bandwidths
        The standardized bandwidths at a typical row, in increasing order.
    lengthscales : ndarray of shape (predictor_count,)
        The lengthscales of the local weights.
    compute_relative_scale
        Returns the factor on `bandwidths` at each row of an array of points.
    """

    bandwidths: list[float]
    lengthscales: Floats
    compute_relative_scale: Callable[[Floats], Floats]


def choose_search_smoothing(
    setup: FitSetup, term: KernelSmooth, bandwidth: float | str
) -> SearchSmoothing:
    """Choose the bandwidths and lengthscales that the user did not fix, from a unimodal pilot fit.

    The bandwidths follow the pilot's peak scale, and the lengthscales its edf.

    Parameters
    ----------
    setup, term
        The rows, and the smooth term of all the numeric predictors.
    bandwidth
        A number in the response's units, or the name of a rule if it is to be chosen.
    """
    sample = setup.sample
    scale_model = DistributionTerms(setup).build_scale_model()
    pilot_model = setup.model.with_terms(
        [setup.model.unpenalized_term, term.reset_hyperparameters()]
    )
    pilot = search_subsample(sample, pilot_model, scale_model)
    pilot_sample = pilot.design_cache.sample

    dimension = len(term.span)
    span_fraction = min(
        EDF_LENGTHSCALE_FACTOR * pilot.leverage.edf ** (-1 / dimension),
        RATE_LENGTHSCALE_FACTOR * len(pilot_sample) ** (-1 / (4 + dimension)),
    )
    size_factor = _compute_sample_size_factor(sample, len(pilot_sample))
    tuned_lengthscales = term.span * np.sqrt(dimension) * span_fraction * size_factor
    is_tuned = np.isin(range(dimension), term.free_indices)
    lengthscales = np.where(is_tuned, tuned_lengthscales, term.lengthscales)
    if not isinstance(bandwidth, str):
        return SearchSmoothing(
            bandwidths=[bandwidth / sample.units.scale],
            lengthscales=lengthscales,
            compute_relative_scale=lambda points: np.ones(len(points)),
        )

    peak = pilot.peak
    if peak.is_point_mass:
        residuals = pilot.compute_residuals()
        is_continuous = np.abs(residuals - peak.location) > MIN_BRANCH_SCALE
        continuous_weights = pilot_sample.weights * is_continuous
        if continuous_weights.sum() > MIN_CONTINUOUS_SHARE:
            peak = find_peak(residuals, continuous_weights)
    min_scale = max(MIN_BRANCH_SCALE_IN_STEPS * sample.rounding_step, MIN_BRANCH_SCALE)
    peak_scale = max(peak.scale, min_scale)

    def compute_relative_scale(points: Floats) -> Floats:
        columns: dict[str, FactorValues] = dict(
            zip(term.predictors, points.T[..., None], strict=True)
        )
        relative_scale = pilot.to_predictor().scale_function(ModelFrame(columns, len(points)))
        return np.maximum(relative_scale, min_scale / peak_scale)

    return SearchSmoothing(
        bandwidths=(peak_scale * BANDWIDTH_RATIOS).tolist(),
        lengthscales=lengthscales,
        compute_relative_scale=compute_relative_scale,
    )


def _compute_sample_size_factor(sample: Sample, row_count: int) -> float:
    """Return the optimal lengthscale for all of `sample`, over that for `row_count` of its rows.

    For local linear regression on d predictors, it is proportional to ``n^(-1/(4 + d))``.
    """
    dimension = len(sample.frame.values)
    return float((len(sample.order) / row_count) ** (-1 / (4 + dimension)))


def select_lengthscale_factors(sample: Sample, branches: Branches) -> Floats:
    """Return, for each branch, the multiple of the lengthscales that best predicts its rows."""
    subsample = sample.take(sample.select_subsample_indices(TUNING_ROWS))
    points = get_points(subsample.frame)
    values = branches.interpolate_at(points)
    distances = values.compute_distances(subsample.response)
    nearest_branch = distances.argmin(axis=1)
    size_factor = _compute_sample_size_factor(sample, len(subsample))
    coordinates = (points - np.median(points, axis=0)) * size_factor / branches.lengthscales
    coordinates = coordinates.clip(-MAX_ABS_COORDINATE, MAX_ABS_COORDINATE)

    factors = np.ones(distances.shape[1])
    for branch in range(len(factors)):
        row_indices = np.flatnonzero(nearest_branch == branch)
        if len(row_indices) < MIN_TUNING_ROWS:
            continue
        bandwidth = TUNING_BANDWIDTH * float(np.median(values.spread[row_indices, branch]))
        modal_weights = GAUSSIAN.phi(scale_residuals(distances[row_indices, branch], bandwidth))
        factors[branch] = _cross_validate_factor(
            points=coordinates[row_indices],
            response=subsample.response[row_indices] / bandwidth,
            case_weights=subsample.weights[row_indices] * modal_weights + MIN_WEIGHT,
        )
    return factors


def _cross_validate_factor(points: Floats, response: Floats, case_weights: Floats) -> float:
    """Choose a lengthscale for local linear regression by leave-one-out cross-validation.

    The result is a geometric mean of `LENGTHSCALE_FACTORS`, each weighted by the normal likelihood
    of its loss, so that near ties are averaged. `points` is in lengthscales, and `response` in
    bandwidths.
    """
    held_out = select_spaced_indices(len(response), VALIDATION_ROWS)
    squared_distances = ((points[held_out, None] - points) ** 2).sum(axis=2)
    squared_distances[np.arange(len(held_out)), held_out] = np.inf
    # The nearest row gets a kernel weight of 1, so that not all weights can underflow.
    squared_distances -= squared_distances.min(axis=1, keepdims=True)
    distances = np.sqrt(squared_distances)
    design_matrix = np.c_[np.ones(len(points)), points]
    held_out_design = design_matrix[held_out]
    penalty = Ridge(np.r_[0.0, np.full(points.shape[1], SLOPE_RIDGE)])
    start = np.zeros_like(held_out_design)

    losses = np.empty(len(LENGTHSCALE_FACTORS))
    for index, factor in enumerate(LENGTHSCALE_FACTORS):
        weights = case_weights * GAUSSIAN.phi(scale_residuals(distances, factor))
        weights /= weights.sum(axis=1, keepdims=True)
        coef = penalty.solve_least_squares(
            DenseMatrix(design_matrix), weights, weights * response, start
        )
        errors = response[held_out] - (coef * held_out_design).sum(axis=1)
        losses[index] = case_weights[held_out] @ np.minimum(errors**2, MAX_SQUARED_ERROR) + MIN_LOSS
    likelihoods = (losses.min() / losses) ** (
        compute_effective_sample_size(case_weights[held_out]) / 2
    )
    return float(np.exp(np.average(np.log(LENGTHSCALE_FACTORS), weights=likelihoods)))
