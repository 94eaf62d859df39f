"""Detection of rows with extreme predictors, a few of which can determine a modal fit."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from pymode.arrays import (
    CHUNK_CELLS,
    Floats,
    Ints,
    Mask,
    compute_median_and_mad,
    iter_chunks,
    select_spaced_indices,
)
from pymode.control import CONTROL
from pymode.data.strata import Strata
from pymode.formula.design import Design
from pymode.formula.model_frame import LinearLayout, ModelFrame, SubtermCoding
from pymode.matrix import DenseMatrix
from pymode.matrix.base import iter_columns

MIN_CONTINUOUS_VALUES = 6  # distinct values of a continuous column

# The usable range of a smooth term's predictor
MAX_RANGE_ROWS = 5_000
ROWS_PER_TRIMMED_ROW = 100  # 1% is trimmed from each end
MIN_RANGE_ROWS = 11

# The robust Mahalanobis distance
TAIL_PROBABILITY = 0.01  # the share of normal rows that would be marked
SUPPORT_FRACTION = 0.6  # the share of the rows that each concentration step keeps
CONCENTRATION_STEPS = 6
MIN_ROWS_PER_COLUMN = 10  # with fewer, the covariance is taken to be diagonal
SMALL_SAMPLE_CORRECTION = 30
DISTANCE_CHUNK_CELLS = 8 * CHUNK_CELLS


def is_continuous_column(column: Floats) -> bool:
    """Return whether `column` has distinct quartiles and `MIN_CONTINUOUS_VALUES` values or more."""
    sorted_values = np.sort(column)
    lower_quartile = sorted_values[len(column) // 4]
    upper_quartile = sorted_values[3 * len(column) // 4]
    distinct_count = np.count_nonzero(np.diff(sorted_values)) + 1
    return bool(upper_quartile > lower_quartile and distinct_count >= MIN_CONTINUOUS_VALUES)


def compute_usable_range(values: Floats) -> tuple[float, float]:
    """Return the range of a predictor beyond which a row is too isolated for a smooth term.

    It is the central 98% of `values`, extended on each side by a large multiple of its length.
    """
    subsample = values[select_spaced_indices(len(values), MAX_RANGE_ROWS)]
    if len(subsample) < MIN_RANGE_ROWS:
        return -np.inf, np.inf
    trimmed_count = max(len(subsample) // ROWS_PER_TRIMMED_ROW, 1)
    lower, upper = np.sort(subsample)[[trimmed_count, -1 - trimmed_count]]
    margin = CONTROL.max_gap_ratio**2 * (upper - lower)
    if margin == 0:
        return -np.inf, np.inf
    return lower - margin, upper + margin


def select_leverage_predictors(design: Design, column_indices: Ints) -> dict[str, int]:
    """Select the numeric predictors in which leverage is measured.

    Each variable counts once, in its simplest expression. Its powers and products lie on a curve,
    much of which would have a large Mahalanobis distance. A variable in a smooth term or a spline
    basis is excluded, since that term can fit a tail without moving elsewhere.

    Parameters
    ----------
    design
        The model's design.
    column_indices
        The linear columns that are fitted without a penalty.

    Returns
    -------
    dict
        For the code of each selected predictor, how many of its leading columns to use.
    """
    factors = design.factors
    is_fitted = np.isin(np.arange(len(design.layout.names)), column_indices)
    numeric_codes = {
        code
        for term in design.formula.linear
        if term and is_fitted[design.layout.slices[":".join(term)]].any()
        for code in term
        if not factors[code].levels
    }
    covered_variables = {
        variable
        for call in design.formula.smooths
        for code in call.predictors
        for variable in factors[code].columns
    }

    def measure_complexity(code: str) -> tuple[int, int, str]:
        return len(factors[code].columns), len(code), code

    column_counts = {}
    for code in sorted(numeric_codes, key=measure_complexity):
        variables = factors[code].columns
        column_count = 1 if factors[code].is_polynomial else factors[code].column_count
        is_basis = column_count > len(variables)
        if not is_basis and not covered_variables.issuperset(variables):
            covered_variables.update(variables)
            column_counts[code] = column_count
    return column_counts


class RobustDistance(NamedTuple):
    """A robust squared Mahalanobis distance, and the `threshold` above which it is extreme.

    Attributes
    ----------
    medians, scales
        The median and robust scale by which each column is first standardized.
    mean, precision
        The robust mean and inverse covariance of the standardized columns.
    """

    medians: Floats
    scales: Floats
    mean: Floats
    precision: Floats
    threshold: float

    @classmethod
    def from_points(cls, points: Floats) -> RobustDistance:
        """Estimate it by the concentration steps of the minimum covariance determinant.

        `points` has shape (row_count, column_count), and may have no columns.
        """
        row_count, column_count = points.shape
        moments = [compute_median_and_mad(column, np.ones(row_count)) for column in points.T]
        medians, scales = np.reshape(moments, (column_count, 2)).T
        scales = np.where(scales > 0, scales, np.ptp(points, axis=0))
        standardized = (points - medians) / scales
        mean: Floats = np.zeros(column_count)
        precision: Floats = np.eye(column_count)
        distances = DenseMatrix(standardized).compute_quadratic_forms(precision)
        if row_count >= MIN_ROWS_PER_COLUMN * column_count > 0:
            for _ in range(CONCENTRATION_STEPS):
                central = standardized[distances <= np.quantile(distances, SUPPORT_FRACTION)]
                mean = central.mean(axis=0)
                precision = np.linalg.pinv(np.atleast_2d(np.cov(central.T)), hermitian=True)
                distances = DenseMatrix(standardized - mean).compute_quadratic_forms(precision)
        # The chi-squared quantile, rescaled so that the chi-squared median is the observed one.
        df = max(column_count, 1)
        threshold = np.median(distances) * chdtri(df, TAIL_PROBABILITY) / chdtri(df, 0.5)
        # With few rows the covariance is itself uncertain.
        threshold *= 1 + SMALL_SAMPLE_CORRECTION * np.sqrt(column_count) / row_count
        return cls(
            medians=medians, scales=scales, mean=mean, precision=precision, threshold=threshold
        )

    def is_extreme(self, points: Floats) -> Mask:
        """Return whether the distance of each row of `points` exceeds `threshold`."""
        centered = DenseMatrix((points - self.medians) / self.scales - self.mean)
        return centered.compute_quadratic_forms(self.precision) > self.threshold


class LeverageDetector(NamedTuple):
    """A callable that marks the rows of high leverage in a model frame.

    Attributes
    ----------
    layout, column_indices
        The numeric predictors' columns, and those among them in which `distance` is measured.
    strata, is_level_eligible
        For each stratification, a mask of the levels whose rows may be marked. A level whose rows
        are mostly extreme is not eligible, because its own coefficient needs them.
    """

    layout: LinearLayout
    column_indices: Ints
    distance: RobustDistance
    strata: Strata
    is_level_eligible: list[Mask]

    def __call__(self, frame: ModelFrame) -> Mask:
        """Return a mask of the rows of `frame` that have high leverage."""
        is_high_leverage = _mask_extreme_rows(
            frame, self.layout, self.column_indices, self.distance
        )
        if is_high_leverage.any():
            level_codes = self.strata.compute_codes(frame)
            for codes, is_eligible in zip(level_codes, self.is_level_eligible, strict=True):
                is_high_leverage &= is_eligible[codes]
        return is_high_leverage


def fit_leverage_detector(
    frame: ModelFrame, column_counts: dict[str, int], subsample_indices: Ints, strata: Strata
) -> tuple[LeverageDetector, Mask]:
    """Fit a `LeverageDetector`, and return it with the mask of high leverage rows in `frame`.

    Parameters
    ----------
    frame
        The predictors at all rows.
    column_counts
        The result of `select_leverage_predictors`.
    subsample_indices
        The rows from which the distance is estimated.
    strata
        The stratifications whose levels may be exempt.
    """
    layout = LinearLayout([SubtermCoding((code,), {}) for code in column_counts], [], {})
    design_matrix = frame.take(subsample_indices).build_linear_matrix(layout)
    is_leading = [
        index < column_count
        for code, column_count in column_counts.items()
        for index in range(frame.values[code].shape[1])
    ]
    is_continuous = [is_continuous_column(column) for column in iter_columns(design_matrix)]
    column_indices = np.flatnonzero(np.logical_and(is_leading, is_continuous))
    distance = RobustDistance.from_points(design_matrix.select_columns(column_indices).toarray())

    is_high_leverage = _mask_extreme_rows(frame, layout, column_indices, distance)
    is_level_eligible = []
    level_counts = strata.level_counts.values()
    for codes, level_count in zip(strata.compute_codes(frame), level_counts, strict=True):
        row_counts = np.bincount(codes, minlength=level_count)
        extreme_counts = np.bincount(codes, weights=is_high_leverage, minlength=level_count)
        is_eligible = 2 * extreme_counts <= row_counts
        is_level_eligible.append(is_eligible)
        is_high_leverage &= is_eligible[codes]
    detector = LeverageDetector(
        layout=layout,
        column_indices=column_indices,
        distance=distance,
        strata=strata,
        is_level_eligible=is_level_eligible,
    )
    return detector, is_high_leverage


def _mask_extreme_rows(
    frame: ModelFrame, layout: LinearLayout, column_indices: Ints, distance: RobustDistance
) -> Mask:
    """Return a mask of the rows whose `distance` is extreme, in whichever level they are."""
    is_extreme = np.zeros(frame.row_count, dtype=bool)
    if len(column_indices):
        for chunk in iter_chunks(frame.row_count, len(column_indices), DISTANCE_CHUNK_CELLS):
            points = (
                frame.take(chunk)
                .build_linear_matrix(layout)
                .select_columns(column_indices)
                .toarray()
            )
            is_extreme[chunk] = distance.is_extreme(points)
    return is_extreme
