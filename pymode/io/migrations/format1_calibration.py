"""The scale model and held-out residuals behind the prediction intervals of format 1.

A file of that format does not store them, so they are computed as release 0.1.0 computed them on
demand.
"""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, compute_effective_sample_size, compute_weighted_quantiles
from pymode.dependence.sampling import Independent
from pymode.inference.fitted import FittedModel
from pymode.io.records.base import Record
from pymode.io.records.model import write_surface
from pymode.matrix import Matrix, invert_information
from pymode.noise.residual_peak import find_peak
from pymode.noise.surface import Surface
from pymode.solver.marginal_likelihood import eliminate_other_columns
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel

FOLD_COUNT = 10
MAX_ROW_COUNT = 100_000  # for cross-validation, and for fitting the scale model
TAIL_SPLIT_COUNT = 11  # see `ResidualCalibration`

MAX_ROWS_FOR_CONSTANT_SCALE = 30
SCALE_ITERATIONS = 6
SATURATION_QUANTILE = 0.8  # of the absolute residuals, where their bounded transform is 1/2
MIN_SLOPE = 0.05  # of the mean of that transform in the log scale
MAX_LOG_SCALE_STEP = 0.7
MAX_SCALE_RATIO = 30
MIN_RELATIVE_WEIGHT = 0.02  # of a row that counts toward the bounds of the log scale

PENALTY_GRID = np.logspace(-13, 3, 129)
MAX_PENALTY = 1e6  # effectively removes a term
MIN_SIGNIFICANT_GAIN = 1.5  # in log marginal likelihood, for a model with one term


class LogScaleFit(NamedTuple):
    """The log relative scale ``clip(X @ coef, *bounds)``."""

    coef: Floats
    bounds: tuple[float, float]


def compute_noise_records(fit: FittedModel) -> Record:
    """Return format 5's records ``noise`` and ``calibration`` for a fit of format 1."""
    model = fit.curve.model
    is_point_mass = fit.response_model.is_point_mass
    row_indices = np.sort(fit.training.select_spanning_rows(MAX_ROW_COUNT, is_point_mass))
    weights = fit.training.row_fit.case_weights[row_indices]
    design_matrix = fit.training.problem.design_matrix.take(row_indices)
    residuals = _compute_held_out_residuals(fit)[row_indices]
    log_scale = _fit_log_scale(
        design_matrix=design_matrix,
        residuals=residuals,
        weights=weights,
        sampling=fit.training.sampling.take(row_indices),
        term_slices=_list_scale_terms(model, row_count=len(row_indices)),
    )
    residuals /= np.exp(design_matrix.matvec(log_scale.coef).clip(*log_scale.bounds))
    peak = find_peak(residuals, weights)
    unknown_covariance = np.full((len(log_scale.coef), len(log_scale.coef)), np.nan)
    return {
        "noise": {
            "spread": write_surface(Surface(model, log_scale.coef, unknown_covariance)),
            "bounds": log_scale.bounds,
            "width": peak.scale,
            "height": peak.height,
            "step": 0.0,
            "commonest": 0.0,
            "piles": [],
            "rivals": [],
            "valleys": [],
        },
        "calibration": {
            "residuals": residuals,
            "weights": weights,
            "rows": compute_effective_sample_size(weights),
            "splits": TAIL_SPLIT_COUNT,
            "gates": [],
        },
    }


def _compute_held_out_residuals(fit: FittedModel) -> Floats:
    """Return each row's residual from a refit of the linearized problem without its fold."""
    problem = fit.training.problem
    row_fit = fit.training.row_fit
    working = row_fit.working
    if len(problem.response) > MAX_ROW_COUNT:
        # Use leave-one-out residuals: omitting a whole fold would only overstate the error.
        return problem.response - working.fitted + row_fit.loo_shift
    rng = np.random.default_rng(fit.options.seed)
    is_train, is_test = fit.training.sampling.draw_folds(working.score, FOLD_COUNT, rng)
    fold_weights = is_train / is_train.mean(axis=1, keepdims=True)
    initial_coef = np.tile(row_fit.penalized_coef, (FOLD_COUNT, 1))
    coef = problem.penalty.solve_least_squares(
        problem.design_matrix,
        fold_weights * working.weights,
        fold_weights * working.weighted_response,
        initial_coef,
    )
    return ((problem.response - problem.compute_fitted(coef)) * is_test).sum(axis=0)


def _list_scale_terms(model: AdditiveModel, row_count: int) -> list[slice]:
    """Return the columns of each term on which the scale may depend: all but the intercept."""
    has_only_penalized_slopes = bool(model.penalized_terms) and not model.smooths
    if row_count <= MAX_ROWS_FOR_CONSTANT_SCALE or has_only_penalized_slopes:
        return []
    term_slices = []
    for name, columns in model.layout.slices.items():
        if name == "Intercept":
            continue
        # Aliased columns of the layout are absent from the design matrix.
        start, stop = np.searchsorted(
            model.unpenalized_term.column_indices, [columns.start, columns.stop]
        )
        if stop > start:
            term_slices.append(slice(int(start), int(stop)))
    return term_slices + model.slices[1:]


def _fit_log_scale(
    design_matrix: Matrix,
    residuals: Floats,
    weights: Floats,
    sampling: Independent,
    term_slices: list[slice],
) -> LogScaleFit:
    """Regress the log scale of `residuals` on the fit's own columns, by penalized scoring steps.

    Each term has a ridge penalty that maximizes the marginal likelihood, and that is increased
    toward `MAX_PENALTY` unless the term's gain in log marginal likelihood is significant.
    """
    column_count = design_matrix.shape[1]
    coef = np.zeros(column_count)
    bounds = (0.0, 0.0)
    if not term_slices:
        return LogScaleFit(coef=coef, bounds=bounds)
    gram = design_matrix.compute_gram(weights)
    log_scale = np.zeros(len(residuals))
    ridge = np.zeros(column_count)
    for columns in term_slices:
        ridge[columns] = MAX_PENALTY
    gain_threshold = MIN_SIGNIFICANT_GAIN + np.log(len(term_slices))
    for _ in range(SCALE_ITERATIONS):
        working = _linearize_log_scale(residuals, weights, log_scale)
        moments = design_matrix.rmatvec(working.weighted_response)
        for columns in term_slices:
            design_effect = sampling.estimate_design_effect(
                design_matrix.select_columns(columns), working.score
            )
            dispersion = working.estimate_dispersion(0.0) * design_effect
            information, score = eliminate_other_columns(gram, moments, ridge, columns)
            lam, gain = _select_ridge_penalty(information, score, dispersion)
            shrinkage = 1 + (gain_threshold / max(gain, 1e-3)) ** 4
            ridge[columns] = min(lam * shrinkage, MAX_PENALTY)
        coef = invert_information(gram, ridge) @ moments
        step = design_matrix.matvec(coef) - log_scale
        log_scale = log_scale + step.clip(-MAX_LOG_SCALE_STEP, MAX_LOG_SCALE_STEP)
        log_scale -= weights @ log_scale / weights.sum()
        has_weight = weights > MIN_RELATIVE_WEIGHT * weights.mean()
        observed = log_scale[has_weight].clip(-np.log(MAX_SCALE_RATIO), np.log(MAX_SCALE_RATIO))
        bounds = (float(observed.min()), float(observed.max()))
        log_scale = log_scale.clip(*bounds)
    return LogScaleFit(coef=coef, bounds=bounds)


def _linearize_log_scale(residuals: Floats, weights: Floats, log_scale: Floats) -> WorkingResponse:
    """Return the working response for the log scale, given normalized case `weights`.

    The score is the centered, bounded transform ``t = u^2 / (1 + u^2)`` of the scaled residual u,
    divided by the mean of ``dt / d log(u) = 2 t (1 - t)``.
    """
    abs_residuals = np.abs(residuals) / np.exp(log_scale)
    unit = max(
        float(compute_weighted_quantiles(abs_residuals, weights, [SATURATION_QUANTILE])[0]), 1e-12
    )
    transformed = 1 - 1 / (1 + (abs_residuals / unit).clip(0, 1e8) ** 2)
    slope = max(float(weights @ (2 * transformed * (1 - transformed))), MIN_SLOPE)
    score = weights * (transformed - np.average(transformed, weights=weights)) / slope
    return WorkingResponse(fitted=log_scale, weights=weights, score=score)


def _select_ridge_penalty(
    information: Floats, score: Floats, dispersion: float
) -> tuple[float, float]:
    """Return the ridge penalty of highest marginal likelihood, and its log gain over no term."""
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    eigenvalues = np.maximum(eigenvalues, 0.0)
    is_nonzero = eigenvalues > 1e-15 * eigenvalues.max(initial=0.0)
    signal = (score @ eigenvectors) ** 2 / dispersion * is_nonzero
    grid = PENALTY_GRID[:, None]
    gains = 0.5 * (signal / (eigenvalues + grid) - np.log1p(eigenvalues / grid)).sum(axis=1)
    best = int(gains.argmax())
    if best in (0, len(gains) - 1):
        return PENALTY_GRID[best], gains[best]
    # Refine by the vertex of a parabola through the best point and its neighbors.
    left, middle, right = gains[best - 1 : best + 2]
    vertex = (left - right) / (2 * (left - 2 * middle + right) - 1e-300)
    return PENALTY_GRID[best] * (PENALTY_GRID[1] / PENALTY_GRID[0]) ** vertex, middle
