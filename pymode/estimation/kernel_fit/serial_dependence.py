"""Tests for serial dependence between rows, and for the smooths that it can bias."""

from collections.abc import Callable

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.data.sample import Sample
from pymode.dependence.sampling import Serial
from pymode.dependence.series import (
    MIN_SERIES_LENGTH,
    count_sorted_runs,
    has_serial_correlation,
    is_sorted_by_response,
)
from pymode.formula.factors import as_numbers
from pymode.formula.model_frame import ModelFrame
from pymode.terms.model import AdditiveModel

SEGMENT_COUNT = 4
MIN_SEGMENT_ROWS = 500
MIN_SEGMENT_ROWS_PER_COLUMN = 5


def detect_serial_dependence(
    sample: Sample, series: Serial, has_time: bool, compute_scores: Callable[[Ints], Floats]
) -> bool:
    """Test a fit's scores for autocorrelation, on a few segments of consecutive rows.

    Parameters
    ----------
    sample, series
        The rows, and their order.
    has_time
        Whether the user declared that order to be time. If not, autocorrelation that sorting by
        the response or by a predictor would explain is not counted as dependence.
    compute_scores
        Returns the scores at some row indices.
    """
    row_indices = series.order[sample.weights[series.order] > 0]
    if len(row_indices) < MIN_SERIES_LENGTH:
        return False
    segment_length = max(
        MIN_SEGMENT_ROWS, MIN_SEGMENT_ROWS_PER_COLUMN * sample.unpenalized_column_count
    )
    if len(row_indices) > SEGMENT_COUNT * segment_length:
        segments = np.array_split(row_indices, SEGMENT_COUNT)
        row_indices = np.concatenate([segment[:segment_length] for segment in segments])
    run_count = 0
    if not has_time:
        model_frame = sample.frame.take(row_indices)
        predictors = [as_numbers(values)[:, 0] for values in model_frame.values.values()]
        if is_sorted_by_response(sample.response[row_indices], predictors):
            return False
        run_count = max(map(count_sorted_runs, predictors), default=0)
    return has_serial_correlation(compute_scores(row_indices), run_count)


def find_trend_smooths(model: AdditiveModel, model_frame: ModelFrame, series: Serial) -> list[str]:
    """Return the labels of the smooths that have a predictor sorted in the order of `series`.

    Such a smooth can absorb autocorrelated noise.
    """

    def is_sorted(predictor: str) -> bool:
        return bool(count_sorted_runs(as_numbers(model_frame.values[predictor])[series.order, 0]))

    return [term.label for term in model.smooths if any(map(is_sorted, term.predictors))]
