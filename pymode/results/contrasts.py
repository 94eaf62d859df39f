"""The difference between two predictions, with its standard error by the delta method."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Mask
from pymode.formula.model_frame import ModelFrame
from pymode.inference.absorbed import compute_absorbed_violations, relax_for_differences
from pymode.inference.estimable import VIOLATION_TOLERANCE
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows
from pymode.matrix import DenseMatrix
from pymode.matrix.symmetric_matrix import sum_row_squares
from pymode.results.intervals import (
    compute_singleton_errors,
    compute_t_test,
    propagate_nan,
    tabulate_symmetric_interval,
    tabulate_wald_interval,
)
from pymode.results.row_pairs import require_pairable


class _LinearizedPrediction(NamedTuple):
    """One side of a contrast, at each complete pair of rows.

    Attributes
    ----------
    mode : ndarray of shape (pair_count,)
    model_frame : ModelFrame
    design_matrix : ndarray of shape (pair_count, column_count)
    derivative : ndarray of shape (pair_count, 1)
        Of the mode with respect to the linear predictor. It is 0 where the prediction is not the
        curve, as at a point mass.
    extra_variance : ndarray of shape (pair_count,)
        The variance that the confidence band implies beyond that of the linear predictor.
    """

    mode: Floats
    model_frame: ModelFrame
    design_matrix: Floats
    derivative: Floats
    extra_variance: Floats


def tabulate_contrast(fit: FittedModel, new_a: Any, new_b: Any, alpha: float) -> pd.DataFrame:
    """Return the table of `ModalResults.contrast` for two tables in memory."""
    # The difference can be identified even if the fixed effects leave both sides unidentified.
    relaxed_fit = relax_for_differences(fit)
    rows_a = relaxed_fit.evaluator.build_rows(new_a, "new_a")
    rows_b = relaxed_fit.evaluator.build_rows(new_b, "new_b")
    require_pairable(len(rows_a.is_complete), len(rows_b.is_complete))
    is_complete_pair = rows_a.is_complete & rows_b.is_complete
    critical_value = relaxed_fit.critical_values.compute_value(alpha)
    side_a = _linearize_prediction(relaxed_fit, rows_a, is_complete_pair, critical_value)
    side_b = _linearize_prediction(relaxed_fit, rows_b, is_complete_pair, critical_value)

    violations = compute_absorbed_violations(fit, side_a.model_frame)
    violations -= compute_absorbed_violations(fit, side_b.model_frame)
    is_unidentified = (np.abs(violations) > VIOLATION_TOLERANCE).any(axis=0)
    difference = np.where(is_unidentified, np.nan, side_a.mode - side_b.mode)
    difference_error = _compute_difference_error(relaxed_fit, side_a, side_b)

    # The result takes the index of the table that was not broadcast.
    index_rows = rows_a if len(rows_a.is_complete) == len(is_complete_pair) else rows_b
    table = tabulate_symmetric_interval(
        index_rows._replace(is_complete=is_complete_pair),
        estimate=difference,
        standard_error=propagate_nan(difference_error, difference),
        critical_value=critical_value,
    )
    _, pvalue = compute_t_test(relaxed_fit, table["fit"], table["se"])
    return table.assign(pvalue=pvalue)


def _linearize_prediction(
    fit: FittedModel, rows: PredictionRows, is_complete_pair: Mask, critical_value: float
) -> _LinearizedPrediction:
    # The position of each pair's row among the complete `rows`; a single row is broadcast.
    row_indices = np.broadcast_to(np.cumsum(rows.is_complete) - 1, is_complete_pair.shape)
    row_indices = row_indices[is_complete_pair]
    linear_error = fit.evaluator.compute_standard_errors(rows.design_matrix)
    interval = tabulate_wald_interval(fit, rows, linear_error, critical_value)[rows.is_complete]
    mode = interval["fit"].to_numpy()
    is_on_curve = mode == fit.evaluator.predict_curve(rows)
    derivative = np.where(
        is_on_curve, fit.units.link.differentiate_inverse(fit.evaluator.predict_linear(rows)), 0.0
    )
    linear_error = np.hypot(linear_error, compute_singleton_errors(fit, rows))
    extra_variance = (interval["se"].to_numpy() ** 2 - (derivative * linear_error) ** 2).clip(0)
    return _LinearizedPrediction(
        mode=mode[row_indices],
        model_frame=rows.model_frame.take(row_indices),
        design_matrix=rows.design_matrix.take(row_indices).toarray(),
        derivative=derivative[row_indices, None],
        extra_variance=extra_variance[row_indices],
    )


def _compute_difference_error(
    fit: FittedModel, side_a: _LinearizedPrediction, side_b: _LinearizedPrediction
) -> Floats:
    """Return the standard error of ``side_a.mode - side_b.mode``.

    The variance has three parts: that of the coefficients, both sides' extra variances, which are
    treated as independent unless the two rows are identical, and that of singleton levels.
    """
    gradient = side_a.design_matrix * side_a.derivative - side_b.design_matrix * side_b.derivative
    coefficient_error = fit.evaluator.compute_standard_errors(DenseMatrix(gradient))
    is_distinct = (side_a.design_matrix != side_b.design_matrix).any(axis=1)
    extra_variance = (side_a.extra_variance + side_b.extra_variance) * is_distinct
    error = np.sqrt(coefficient_error**2 + extra_variance)
    if singletons := fit.estimate.singletons:
        loadings_a = singletons.compute_error_loadings(side_a.model_frame)
        loadings_b = singletons.compute_error_loadings(side_b.model_frame)
        loadings = loadings_a.multiply(side_a.derivative) - loadings_b.multiply(side_b.derivative)
        error = np.sqrt(error**2 + sum_row_squares(loadings))
    return error
