"""Sampling schemes: independent rows, clusters and time series.

A scheme sums scores into uncorrelated units, and draws folds, subsamples and bootstrap replicates
that respect the dependence. Throughout, `score` has shape (row_count,), and the score of the
coefficients is ``design_matrix' score``.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.signal import lfilter

from pymode.arrays import TINY, Floats, Ints, Mask, iter_chunks
from pymode.dependence.series import choose_block_length, fit_autoregression
from pymode.matrix import DenseMatrix, Matrix, build_index_matrix
from pymode.matrix.base import iter_columns

# A design effect is estimated from this many consecutive rows of a series, and from this many
# leading columns, which hold most of a kernel's variance.
DESIGN_EFFECT_ROWS = 50_000
DESIGN_EFFECT_COLUMNS = 12
MIN_EFFECTIVE_SAMPLE_SIZE = 15  # caps the design effect at the row count divided by this
UNIT_CHUNK_ROWS = 4_096  # rows of the design matrix that are made dense at a time
BLOCKS_PER_FOLD = 4  # keeps a test block short enough to interpolate a trend in time across it
BLOCK_TO_BUFFER_RATIO = 8  # the bootstrap's block length, over the buffer beside a test block
MIN_FOLD_TO_BUFFER_RATIO = 20  # a fold's row count, over that buffer
SUBSAMPLE_BLOCK_COUNT = 4
CELLS_PER_DRAWN_UNIT = 4  # sizes the chunks of units so that their counts stay in the CPU cache
FULL_SLICE = slice(0, None)

# Chunks of units: their indices, and their scores of shape (unit_count, column_count).
UnitScores = Iterator[tuple[Ints | slice, Floats]]


class ScoreVariances(NamedTuple):
    """Sums over rows that estimate the variance of each column's score. They add across chunks.

    Attributes
    ----------
    cluster_sums : ndarray of shape (cluster_count, column_count), or None
        The scores summed within clusters. They are not squared yet, since a cluster may span
        several chunks.
    dependent_squares : ndarray of shape (column_count,)
        The variance under dependence, less the squares of any `cluster_sums`.
    independent_squares : ndarray of shape (column_count,)
        The variance if the rows were independent.
    row_count
        The number of rows in the sums.
    """

    cluster_sums: Floats | None
    dependent_squares: Floats
    independent_squares: Floats
    row_count: int

    def compute_design_effect(self, columns: slice = FULL_SLICE) -> float:
        """Return the factor by which dependence inflates the score variance of `columns`."""
        dependent_variance = self.dependent_squares[columns].sum()
        if self.cluster_sums is not None:
            dependent_variance += np.square(self.cluster_sums[:, columns]).sum()
        independent_variance = np.maximum(self.independent_squares[columns].sum(), TINY)
        max_design_effect = max(self.row_count / MIN_EFFECTIVE_SAMPLE_SIZE, 1.0)
        return float(np.clip(dependent_variance / independent_variance, 1.0, max_design_effect))


@dataclass(frozen=True)
class Independent:
    """Independent rows. This is also the base class of the other schemes."""

    def take(self, row_indices: Ints) -> Independent:
        """Return the scheme of the rows at `row_indices`."""
        return self

    def iterate_unit_scores(self, design_matrix: Matrix, score: Floats) -> UnitScores:
        """Yield the scores of uncorrelated units, in chunks, each with its units' indices.

        The sum of their outer products estimates the covariance of ``design_matrix' score``.
        """
        for chunk in iter_chunks(len(score), column_count=1, max_cells=UNIT_CHUNK_ROWS):
            yield chunk, design_matrix.take(chunk).toarray() * score[chunk, None]

    def sum_by_unit(self, row_values: Floats) -> Floats:
        """Sum `row_values`, of shape (row_count, column_count), within independent units."""
        return row_values

    def estimate_design_effect(self, design_matrix: Matrix, score: Floats) -> float:
        """Return the factor by which dependence inflates the variance of the score."""
        return 1.0

    def draw_folds(
        self, score: Floats, fold_count: int, rng: np.random.Generator
    ) -> tuple[Mask, Mask]:
        """Return masks of the training rows and the test rows, of shape (fold_count, row_count)."""
        row_folds = rng.permutation(len(score)) % fold_count
        is_test = _mask_folds(row_folds, fold_count)
        return ~is_test, is_test

    def draw_bootstrap_counts(
        self, score: Floats, replicate_count: int, rng: np.random.Generator
    ) -> Floats:
        """Return how often each row is drawn, with shape (replicate_count, row_count)."""
        return _draw_counts(
            unit_count=len(score), draw_count=len(score), replicate_count=replicate_count, rng=rng
        )

    def draw_subsample(self, row_count: int, fraction: float, rng: np.random.Generator) -> Ints:
        """Return the indices of about `fraction` of the rows, drawn without replacement."""
        subsample_size = max(round(fraction * row_count), 1)
        return rng.choice(row_count, subsample_size, replace=False)


@dataclass(frozen=True)
class Dependent(Independent):
    """The base class of the schemes whose design effect is estimated."""

    def estimate_design_effect(self, design_matrix: Matrix, score: Floats) -> float:
        """Return the factor by which dependence inflates the variance of the score."""
        leading_columns = design_matrix.select_columns(slice(DESIGN_EFFECT_COLUMNS))
        variances = self.sum_score_variances(leading_columns, score)
        return variances.compute_design_effect()

    def sum_score_variances(
        self, design_matrix: Matrix, score: Floats, max_rows: int = DESIGN_EFFECT_ROWS
    ) -> ScoreVariances:
        """Return the sums that estimate the design effect. A series uses at most `max_rows`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Clustered(Dependent):
    """Independent clusters of rows.

    Attributes
    ----------
    labels : ndarray of shape (row_count,)
        Each row's cluster, numbered from 0.
    min_cluster_count
        A lower bound on `cluster_count`, for a chunk that may lack the last clusters.
    """

    labels: Ints
    min_cluster_count: int = 0

    @cached_property
    def cluster_count(self) -> int:
        """The number of clusters."""
        return max(int(self.labels.max(initial=0)) + 1, self.min_cluster_count)

    def take(self, row_indices: Ints) -> Clustered:
        """Return the scheme of the rows at `row_indices`, with their clusters renumbered."""
        _, labels = np.unique(self.labels[row_indices], return_inverse=True)
        return Clustered(labels)

    def iterate_unit_scores(self, design_matrix: Matrix, score: Floats) -> UnitScores:
        """Yield the scores of all clusters, as one chunk."""
        yield FULL_SLICE, self._sum_within_clusters(design_matrix, score)

    def sum_by_unit(self, row_values: Floats) -> Floats:
        """Sum `row_values`, of shape (row_count, column_count), within clusters."""
        return self._sum_within_clusters(DenseMatrix(row_values), np.ones(len(row_values)))

    def sum_score_variances(
        self, design_matrix: Matrix, score: Floats, max_rows: int = DESIGN_EFFECT_ROWS
    ) -> ScoreVariances:
        """Return the sums that estimate the design effect, from all rows."""
        independent_squares = design_matrix.compute_information(score**2).diagonal()
        return ScoreVariances(
            cluster_sums=self._sum_within_clusters(design_matrix, score),
            dependent_squares=np.zeros_like(independent_squares),
            independent_squares=independent_squares,
            row_count=len(score),
        )

    def draw_folds(
        self, score: Floats, fold_count: int, rng: np.random.Generator
    ) -> tuple[Mask, Mask]:
        """Return the training and test masks of folds that never split a cluster."""
        cluster_folds = rng.permutation(self.cluster_count) % fold_count
        is_test = _mask_folds(cluster_folds[self.labels], fold_count)
        return ~is_test, is_test

    def draw_bootstrap_counts(
        self, score: Floats, replicate_count: int, rng: np.random.Generator
    ) -> Floats:
        """Draw ``cluster_count - 1`` clusters, which makes the variance unbiased.

        The counts are rescaled to a mean of 1.
        """
        draw_count = self.cluster_count - 1
        counts = _draw_counts(self.cluster_count, draw_count, replicate_count, rng)
        return counts[:, self.labels] * self.cluster_count / draw_count

    def draw_subsample(self, row_count: int, fraction: float, rng: np.random.Generator) -> Ints:
        """Return the indices of the rows in about `fraction` of the clusters."""
        selected_clusters = super().draw_subsample(self.cluster_count, fraction, rng)
        return np.flatnonzero(np.isin(self.labels, selected_clusters))

    def _sum_within_clusters(self, design_matrix: Matrix, score: Floats) -> Floats:
        """Return each cluster's sum of the rows of `design_matrix`, weighted by `score`."""
        weighted_indicators = build_index_matrix(self.labels[:, None], score, self.cluster_count)
        return design_matrix.aggregate_rows(weighted_indicators.T)


@dataclass(frozen=True)
class Serial(Dependent):
    """A time series.

    Attributes
    ----------
    order : ndarray of shape (row_count,)
        The row indices, from the earliest to the latest.
    """

    order: Ints

    @cached_property
    def time_indices(self) -> Ints:
        """Each row's rank in time: the inverse of the permutation `order`."""
        return np.argsort(self.order)

    def take(self, row_indices: Ints) -> Serial:
        """Return the scheme of the rows at `row_indices`."""
        return Serial(np.argsort(self.time_indices[row_indices]))

    def iterate_unit_scores(self, design_matrix: Matrix, score: Floats) -> UnitScores:
        """Yield the scores of the innovations of an autoregression, from the latest row back.

        With A the lower triangular filter that whitens the scores s, and X the design matrix::

            X' s = (A^-T X)' (A s)

        The innovations ``A s`` are uncorrelated, and ``A^-T X`` is the inverse filter applied to X
        in reverse time. Unlike a kernel-weighted sum of autocovariances, the resulting variance
        remains accurate for a column that is a smooth function of time.
        """
        ordered_score = score[self.order]
        whitening_filter = fit_autoregression(ordered_score)
        innovations = lfilter(whitening_filter, [1.0], ordered_score)
        lag_count = len(whitening_filter) - 1
        filter_state = np.zeros((lag_count, design_matrix.shape[1]))
        # The filter would spread the leverage of a row with zero score, such as an outlier, to its
        # neighbors. So the columns are clipped to their range over the other rows.
        column_ranges = None if score.all() else _compute_column_ranges(design_matrix, score != 0)
        chunks = list(iter_chunks(len(score), column_count=1, max_cells=UNIT_CHUNK_ROWS))
        for chunk in reversed(chunks):
            row_indices = self.order[chunk][::-1]
            columns = design_matrix.take(row_indices).toarray()
            if column_ranges is not None:
                minima, maxima = column_ranges
                columns = columns.clip(minima, maxima)
            if lag_count > 0:
                columns, filter_state = lfilter(
                    [1.0], whitening_filter, columns, axis=0, zi=filter_state
                )
            yield row_indices, columns * innovations[chunk][::-1, None]

    def sum_score_variances(
        self, design_matrix: Matrix, score: Floats, max_rows: int = DESIGN_EFFECT_ROWS
    ) -> ScoreVariances:
        """Return the sums that estimate the design effect, from the earliest `max_rows` rows."""
        row_indices = self.order[:max_rows]
        ordered_matrix = DenseMatrix(design_matrix.take(row_indices).toarray())
        ordered_score = score[row_indices]
        series = Serial(np.arange(len(row_indices)))
        dependent_squares = np.zeros(ordered_matrix.shape[1])
        for _, unit_scores in series.iterate_unit_scores(ordered_matrix, ordered_score):
            dependent_squares += np.square(unit_scores).sum(axis=0)
        return ScoreVariances(
            cluster_sums=None,
            dependent_squares=dependent_squares,
            independent_squares=ordered_score**2 @ np.square(ordered_matrix.array),
            row_count=len(row_indices),
        )

    def draw_folds(
        self, score: Floats, fold_count: int, rng: np.random.Generator
    ) -> tuple[Mask, Mask]:
        """Return the training and test masks of folds that consist of contiguous blocks.

        A buffer on each side of a test block is in neither mask.
        """
        row_count = len(score)
        buffer_length = min(
            choose_block_length(score[self.order]) // BLOCK_TO_BUFFER_RATIO,
            row_count // (MIN_FOLD_TO_BUFFER_RATIO * fold_count),
        )
        block_length = max(row_count // (fold_count * BLOCKS_PER_FOLD), 1)
        shifted_times = self.time_indices + rng.integers(block_length)

        def mask_test_rows(lag: int) -> Mask:
            row_folds = (shifted_times + lag) // block_length % fold_count
            return _mask_folds(row_folds, fold_count)

        is_test = mask_test_rows(0)
        is_near_test = mask_test_rows(-buffer_length) | mask_test_rows(buffer_length)
        return ~(is_test | is_near_test), is_test

    def draw_bootstrap_counts(
        self, score: Floats, replicate_count: int, rng: np.random.Generator
    ) -> Floats:
        """Return how often the circular block bootstrap draws each row."""
        row_count = len(score)
        block_length = choose_block_length(score[self.order])
        block_count = math.ceil(row_count / block_length)
        block_starts = rng.integers(row_count, size=(replicate_count, block_count, 1))
        blocks = (block_starts + np.arange(block_length)) % row_count
        drawn_times = blocks.reshape(replicate_count, -1)[:, :row_count]
        counts = np.array(
            [np.bincount(times, minlength=row_count) for times in drawn_times], dtype=float
        )
        return counts[:, self.time_indices]

    def draw_subsample(self, row_count: int, fraction: float, rng: np.random.Generator) -> Ints:
        """Return the indices of about `fraction` of the rows, in evenly spaced circular blocks."""
        offsets = np.arange(SUBSAMPLE_BLOCK_COUNT)[:, None] * row_count // SUBSAMPLE_BLOCK_COUNT
        block_starts = rng.integers(row_count) + offsets
        block_length = max(round(fraction * row_count / SUBSAMPLE_BLOCK_COUNT), 1)
        blocks = block_starts + np.arange(block_length)
        return self.order[blocks.ravel() % row_count]


def _mask_folds(row_folds: Ints, fold_count: int) -> Mask:
    """Return whether each row is in each fold, with shape (fold_count, row_count)."""
    return row_folds == np.arange(fold_count)[:, None]


def _compute_column_ranges(design_matrix: Matrix, is_selected: Mask) -> tuple[Floats, Floats]:
    """Return each column's minimum and maximum over the selected rows, extended to include 0."""
    minima = []
    maxima = []
    for column in iter_columns(design_matrix.take(is_selected)):
        minima.append(column.min(initial=0.0))
        maxima.append(column.max(initial=0.0))
    return np.array(minima), np.array(maxima)


def _draw_counts(
    unit_count: int, draw_count: int, replicate_count: int, rng: np.random.Generator
) -> Floats:
    """Draw units with replacement; return their counts, of shape (replicate_count, unit_count).

    The draws are first allocated to chunks of units, whose counts fit in the CPU cache.
    """
    counts = np.empty((replicate_count, unit_count))
    chunks = list(iter_chunks(unit_count, CELLS_PER_DRAWN_UNIT))
    chunk_sizes = np.array([chunk.stop - chunk.start for chunk in chunks])
    for replicate_counts in counts:
        allocation = rng.multinomial(draw_count, chunk_sizes / unit_count)
        for chunk, size, chunk_draw_count in zip(chunks, chunk_sizes, allocation, strict=True):
            drawn_units = rng.integers(size, size=chunk_draw_count)
            replicate_counts[chunk] = np.bincount(drawn_units, minlength=size)
    return counts
