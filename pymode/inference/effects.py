"""Delta-method inference for averaged effects and for the slope at each row."""

import numpy as np
from scipy.special import stdtr, stdtrit

from pymode.arrays import TINY, Floats, Ints, iter_chunks
from pymode.formula.model_frame import ModelFrame
from pymode.inference.absorbed import is_slope_absorbed, relax_for_differences
from pymode.inference.averaging import GroupAverages, get_mode_surfaces
from pymode.inference.covariance import draw_multivariate_normal, draw_t_multipliers
from pymode.inference.fitted import FittedModel
from pymode.matrix import DenseMatrix

MAX_T_DRAW_COUNT = 20_000  # simulated draws of the largest t statistic
SLOPE_CHUNK_CELLS = 2**21


def compute_average_standard_errors(fit: FittedModel, average: GroupAverages) -> Floats:
    """Return the standard error of each group's value in `average`; NaN where the value is NaN."""
    gradient = average.gradient
    variances = np.einsum("ij,ij->i", gradient, _multiply_by_covariance(fit, gradient))
    return np.where(np.isfinite(average.value), np.sqrt(variances.clip(0)), np.nan)


def adjust_for_multiplicity(
    fit: FittedModel,
    means: GroupAverages,
    pairs: tuple[Ints, Ints],
    statistics: Floats,
    alpha: float,
) -> tuple[float, Floats]:
    """Adjust pairwise comparisons for multiplicity, by the single-step max-t method.

    The distribution of the largest absolute t statistic is simulated (Hothorn, Bretz and Westfall
    2008). The results are clipped to lie between the unadjusted and the Bonferroni values.

    Parameters
    ----------
    fit, means
        The fit, and the averages that are compared.
    pairs
        The indices in `means` of the first and of the second member of each pair.
    statistics : ndarray of shape (pairs,)
        The t statistic of each pair's difference.
    alpha
        The family-wise error rate.

    Returns
    -------
    critical_value : float
    pvalues : ndarray of shape (pairs,)
    """
    df = fit.estimate.covariance.df
    pair_count = len(statistics)
    maxima = _simulate_max_t(fit, means, pairs)

    unadjusted = 2 * stdtr(df, -np.abs(statistics))
    bonferroni = np.minimum(pair_count * unadjusted, 1)
    simulated = 1 - np.searchsorted(maxima, np.abs(statistics)) / MAX_T_DRAW_COUNT
    # For a statistic beyond the largest draw, only the Bonferroni bound is known.
    pvalues = np.where(simulated > 0, simulated, 1.0).clip(unadjusted, bonferroni)

    min_critical = stdtrit(df, 1 - alpha / 2)
    max_critical = stdtrit(df, 1 - alpha / 2 / pair_count)
    return float(np.clip(np.quantile(maxima, 1 - alpha), min_critical, max_critical)), pvalues


def compute_row_slopes(
    fit: FittedModel, above: ModelFrame, below: ModelFrame, distance: Floats
) -> Floats:
    """Return the curve's difference quotient between `below` and `above`, at each row.

    Returns
    -------
    ndarray of shape (2, rows)
        The slopes and their standard errors; NaN where a slope is not identified.
    """
    relaxed_fit = relax_for_differences(fit)
    slopes = np.empty(above.row_count)
    errors = np.empty(above.row_count)
    for chunk in iter_chunks(above.row_count, len(fit.curve.coef), SLOPE_CHUNK_CELLS):
        row_indices = np.arange(chunk.start, chunk.stop)
        upper_values, upper_gradient = _linearize_curve(relaxed_fit, above.take(row_indices))
        lower_values, lower_gradient = _linearize_curve(relaxed_fit, below.take(row_indices))
        difference_errors = fit.evaluator.compute_standard_errors(
            DenseMatrix(upper_gradient - lower_gradient)
        )
        slopes[chunk] = (upper_values - lower_values) / distance[chunk]
        errors[chunk] = difference_errors / distance[chunk]
    slopes[is_slope_absorbed(fit, above, below)] = np.nan
    errors[~np.isfinite(slopes)] = np.nan
    return np.array([slopes, errors])


def _linearize_curve(fit: FittedModel, model_frame: ModelFrame) -> tuple[Floats, Floats]:
    """Return the curve in response units, and the design matrix times its derivative."""
    link = fit.units.link
    design_matrix = fit.curve.model.build_design_matrix(model_frame)
    linear = fit.evaluator.compute_linear_predictor(design_matrix, model_frame)
    return link.apply_inverse(linear), (
        design_matrix.toarray().T * link.differentiate_inverse(linear)
    ).T


def _simulate_max_t(fit: FittedModel, means: GroupAverages, pairs: tuple[Ints, Ints]) -> Floats:
    """Return sorted draws of the largest absolute t statistic among `pairs`, under the null."""
    rng = np.random.default_rng(fit.options.seed)
    mean_covariance = means.gradient @ _multiply_by_covariance(fit, means.gradient).T
    draws = draw_multivariate_normal(mean_covariance, MAX_T_DRAW_COUNT, rng)
    first, second = pairs
    covariance = draws.T @ draws / MAX_T_DRAW_COUNT
    variances = (
        covariance[first, first] + covariance[second, second] - 2 * covariance[first, second]
    )
    errors = np.sqrt(variances.clip(TINY))
    maxima = np.empty(MAX_T_DRAW_COUNT)
    for chunk in iter_chunks(MAX_T_DRAW_COUNT, len(first)):
        differences = draws[chunk, first] - draws[chunk, second]
        maxima[chunk] = (np.abs(differences) / errors).max(axis=1)
    multipliers = draw_t_multipliers(fit.estimate.covariance.df, MAX_T_DRAW_COUNT, rng)
    return np.sort(maxima * multipliers[:, 0])


def _multiply_by_covariance(fit: FittedModel, gradient: Floats) -> Floats:
    """Return ``G @ V`` for the `gradient` G of averages, whose covariance is ``G @ V @ G.T``.

    V is block diagonal, with the blocks in the order of the columns of `GroupAverages.gradient`.
    """
    covariances = [fit.estimate.covariance.total]
    covariances += [surface.covariance for surface in get_mode_surfaces(fit)]
    block_ends = np.cumsum([len(covariance) for covariance in covariances])
    *blocks, singleton_loadings = np.split(gradient, block_ends, axis=1)
    products = [
        block @ covariance
        for block, covariance in zip(blocks, covariances, strict=True)
        if block.shape[1]  # a slope's gradient has columns for the curve only
    ]
    return np.hstack([*products, singleton_loadings])  # the singletons' errors have unit variance
