"""Array type aliases and the numerical helpers that every layer shares."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

CHUNK_CELLS = 2**17  # array elements per chunk, so that a chunk's temporaries fit in the CPU cache
LARGE_CHUNK_CELLS = 8 * CHUNK_CELLS  # where chunking bounds memory and cache locality matters less
MAD_TO_SD = 1.4826  # standard deviation over median absolute deviation of a normal distribution
TINY = 1e-300  # a positive floor for a denominator, or for the argument of a logarithm
# Added to a probability, so that rounding error cannot decide between two adjacent values when the
# cumulative weight equals that probability exactly.
QUANTILE_OFFSET = 1e-10


def iter_chunks(row_count: int, column_count: int, max_cells: int = CHUNK_CELLS) -> Iterator[slice]:
    """Yield row slices of a `row_count` by `column_count` array, of about `max_cells` elements."""
    chunk_size = max(max_cells // max(column_count, 1), 1)
    return (
        slice(start, min(start + chunk_size, row_count))
        for start in range(0, row_count, chunk_size)
    )


def select_spaced_indices(count: int, max_count: int) -> Ints:
    """Return ``min(count, max_count)`` evenly spaced indices into a sequence of length `count`."""
    size = min(count, max_count)
    return ((np.arange(size) + 0.5) * count / max(size, 1)).astype(np.intp)


def generate_golden_sequence(count: int, start: int = 0) -> Floats:
    """Return `count` elements of the golden-ratio sequence, from index `start`.

    The sequence has low discrepancy: any consecutive elements cover [0, 1) almost uniformly.
    """
    multiples = np.arange(start, start + count) * (5**0.5 - 1) / 2 + 0.5
    return multiples - np.floor(multiples)


def merge_statistics(first: Any, second: Any) -> Any:
    """Combine the additive statistics of two disjoint sets of rows.

    Tuples, named or not, are merged element by element. None is the identity. Other values use
    ``+``, which adds numbers and arrays and concatenates lists.
    """
    if first is None:
        return second
    if second is None:
        return first
    if isinstance(first, tuple):
        make_tuple = getattr(first, "_make", tuple)  # preserves the type of a named tuple
        return make_tuple(map(merge_statistics, first, second, strict=True))
    return first + second


def compute_r_factor(matrix: Floats) -> Floats:
    """Return the upper triangular factor R of the QR decomposition of `matrix`.

    A tall, narrow matrix is first reduced to the stacked R factors of its chunks, which is faster.
    """
    row_count, column_count = matrix.shape
    is_tall_and_narrow = row_count > CHUNK_CELLS // 4 > 16 * column_count**2
    if is_tall_and_narrow:
        matrix = np.vstack(
            [
                np.linalg.qr(matrix[chunk], mode="r")
                for chunk in iter_chunks(row_count, column_count)
            ]
        )
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def compute_weighted_quantiles(
    values: Floats, weights: Floats, probabilities: Floats | list[float]
) -> Floats:
    """Return the weighted quantiles of `values` at `probabilities`, without interpolation."""
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    thresholds = (np.asarray(probabilities) + QUANTILE_OFFSET) * cumulative_weights[-1]
    ranks = np.searchsorted(cumulative_weights, thresholds)
    return values[order[np.minimum(ranks, len(values) - 1)]]


def compute_median_and_mad(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted median and the normal-consistent median absolute deviation."""
    median = compute_weighted_quantiles(values, weights, [0.5])[0]
    median_deviation = compute_weighted_quantiles(np.abs(values - median), weights, [0.5])[0]
    return float(median), MAD_TO_SD * float(median_deviation)


def compute_effective_sample_size(weights: Floats) -> float:
    """Return Kish's effective sample size, ``sum(weights)^2 / sum(weights^2)``."""
    return float(weights.sum() ** 2 / max(weights @ weights, TINY))
