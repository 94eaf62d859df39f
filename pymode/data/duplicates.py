"""Detection and merging of duplicate rows, such as those of a panel unit that never changes.

A pattern is a distinct combination of the values of all predictors.
"""

import numpy as np
lazy from scipy.sparse import csr_array

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.formula.dataset import Dataset
from pymode.formula.factors import as_numbers
from pymode.formula.model_frame import ModelFrame
from pymode.noise.residual_peak import estimate_rounding_step

MAX_TEST_ROWS = 20_000
MAX_SCALE_VALUES = 20  # distinct values of a short ordinal scale, such as a rating
MIN_REPEATED_PATTERNS = 10
MIN_REPEATED_PATTERNS_PER_COLUMN = 3
MIN_TIE_RATE = 0.25  # the probability that two rows of one pattern have the same response
MIN_TIE_RATE_RATIO = 3.0  # the same, over that for two rows of adjacent patterns
MIN_VARYING_PATTERN_SHARE = 0.25  # of repeated patterns, for discreteness to explain the ties
MAX_ADJACENT_DISTANCE = 1.5  # between two adjacent values of the response, in rounding steps


def has_varying_predictors(frame: ModelFrame) -> bool:
    """Return whether any predictor differs between the rows of `frame`."""
    return any(np.ptp(as_numbers(values), axis=0).any() for values in frame.values.values())


def merge_duplicate_weights(data: Dataset, weights: Floats, order: Ints) -> Floats:
    """Return weights with the total of each set of identical rows on its first row in `order`.

    Rows are identical if they have the same predictors, response bounds and ``groups=`` label.
    """
    keys: list[np.ndarray] = [_encode_patterns(data.model_frame.take(order))]
    for column in (*data.bounds, data.encode_role("groups")):
        if column is not None:
            keys.append(column[order])
    _, first_indices, set_codes = np.unique(
        np.transpose(keys), axis=0, return_index=True, return_inverse=True
    )
    merged_weights = np.zeros(len(weights))
    merged_weights[order[first_indices]] = np.bincount(set_codes.ravel(), weights[order])
    return merged_weights


def has_duplicate_rows(response: Floats, frame: ModelFrame, order: Ints, column_count: int) -> bool:
    """Test whether responses tie far more often within a pattern than between adjacent patterns.

    Parameters
    ----------
    response, frame
        The response and the predictors at all rows.
    order
        The indices of the rows to test.
    column_count
        The number of linear columns. Patterns that are hardly more numerous, as the levels of a
        factor are, do not count as duplicates.
    """
    row_indices = order[select_spaced_indices(len(order), MAX_TEST_ROWS)]
    distinct_responses, response_codes = np.unique(response[row_indices], return_inverse=True)
    if len(distinct_responses) == len(row_indices) or not frame.values:
        return False
    pattern_codes = _encode_patterns(frame.take(row_indices))
    counts = csr_array((np.ones(len(row_indices)), (pattern_codes, response_codes)))
    pattern_sizes = counts.sum(axis=1)
    is_repeated = pattern_sizes > 1
    min_pattern_count = max(MIN_REPEATED_PATTERNS, MIN_REPEATED_PATTERNS_PER_COLUMN * column_count)
    if np.count_nonzero(is_repeated) < min_pattern_count:
        return False

    tied_pair_counts = (counts * counts).sum(axis=1) - pattern_sizes
    pair_counts = pattern_sizes * (pattern_sizes - 1)
    within_tie_rate = np.median(tied_pair_counts[is_repeated] / pair_counts[is_repeated])
    adjacent_tied_pair_counts = (counts[1:] * counts[:-1]).sum(axis=1)
    adjacent_tie_rate = np.mean(
        adjacent_tied_pair_counts / (pattern_sizes[1:] * pattern_sizes[:-1])
    )
    if within_tie_rate <= max(MIN_TIE_RATE_RATIO * adjacent_tie_rate, MIN_TIE_RATE):
        return False
    step = estimate_rounding_step(response[row_indices])
    return not _is_explained_by_discreteness(counts[is_repeated], distinct_responses, step)


def _encode_patterns(frame: ModelFrame) -> Ints:
    """Return the code of each row's pattern. Codes follow the patterns' lexicographic order."""
    columns = np.hstack([as_numbers(values) for values in frame.values.values()])
    order = np.lexsort(columns.T)
    is_new_pattern = (np.diff(columns[order], axis=0) != 0).any(axis=1)
    sorted_codes = np.r_[0, is_new_pattern.cumsum()]
    return sorted_codes[np.argsort(order)]


def _is_explained_by_discreteness(
    counts: csr_array, distinct_responses: Floats, step: float
) -> bool:
    """Return whether responses vary within patterns, over a short scale or over adjacent values.

    `counts` has the number of rows for each pattern and each of `distinct_responses`. Different
    panel units that share a pattern would have responses more than one rounding `step` apart.
    """
    value_counts = np.diff(counts.indptr)
    if np.mean(value_counts > 1) <= MIN_VARYING_PATTERN_SHARE:
        return False
    if len(distinct_responses) <= MAX_SCALE_VALUES:
        return True
    pattern_codes = np.repeat(np.arange(len(value_counts)), value_counts)
    responses = distinct_responses[counts.sorted_indices().indices]
    within_pattern_distances = np.diff(responses)[np.diff(pattern_codes) == 0]
    return bool(np.median(within_pattern_distances) < MAX_ADJACENT_DISTANCE * step)
