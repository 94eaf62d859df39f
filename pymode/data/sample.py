"""The standardized rows of a model, and subsamples of them for search and tuning."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.data.response import ResponseUnits
from pymode.data.strata import ROWS_PER_LEVEL, select_from_level_subset, select_stratified_rows
from pymode.dependence.sampling import Independent
from pymode.formula.model_frame import ModelFrame

ROWS_PER_COLUMN = 30  # the minimum size of a subsample, for each unpenalized column
MIN_SUBSAMPLING_RATIO = 1.5  # a sample within this factor of the target size is kept whole
MAX_RARE_LEVEL_ROWS = 1.5 * ROWS_PER_LEVEL  # a level with more in a subsample was not oversampled
MAX_CASE_WEIGHT = 0.02  # a larger share of the total weight on one row would look like a peak
WEIGHT_CLIP_TOLERANCE = 1.01
IDENTITY_UNITS = ResponseUnits()


@dataclass(frozen=True)
class Sample:
    """The rows of a model, as arrays with one entry for each row.

    Attributes
    ----------
    response, frame
        The standardized response, and the predictors.
    weights
        Case weights that sum to one.
    is_high_leverage
        A mask of the rows of high leverage.
    strata
        For each stratification in `Strata`, the code of each row's level.
    order
        The indices of the rows of positive weight, sorted by `compute_canonical_order`.
    row_indices
        The index of each row in the dataset.
    sampling
        The dependence between the rows.
    rounding_step
        The step to which the response was rounded, in standardized units; 0 if there is none.
    unpenalized_column_count
        The number of unpenalized linear columns.
    max_rank
        The maximum number of features of a smooth term.
    units
        The map from `response` to the response's own units.
    high_cardinality_index
        The index in `strata` of the factor with many levels, if there is one.
    """

    response: Floats
    frame: ModelFrame
    weights: Floats
    is_high_leverage: Mask
    strata: list[Ints]
    order: Ints
    row_indices: Ints
    sampling: Independent
    rounding_step: float
    unpenalized_column_count: int
    max_rank: int
    units: ResponseUnits = IDENTITY_UNITS
    high_cardinality_index: int | None = None

    def __len__(self) -> int:
        return len(self.response)

    def take(self, indices: Ints) -> Sample:
        """Return the rows at `indices`, which must be a subsequence of `order`."""
        weights = self.weights[indices]
        return replace(
            self,
            response=self.response[indices],
            frame=self.frame.take(indices),
            weights=weights / (weights.sum() or 1.0),
            is_high_leverage=self.is_high_leverage[indices],
            strata=[codes[indices] for codes in self.strata],
            order=np.arange(len(indices)),
            row_indices=self.row_indices[indices],
            sampling=self.sampling.take(indices),
        )

    @property
    def _low_cardinality_strata(self) -> list[Ints]:
        return [
            codes for index, codes in enumerate(self.strata) if index != self.high_cardinality_index
        ]

    def select_subsample_indices(self, target_count: int, include_all_levels: bool = False) -> Ints:
        """Return the indices of a stratified subsample, as a subsequence of `order`.

        Parameters
        ----------
        target_count
            The approximate number of rows. It is raised to `ROWS_PER_COLUMN` for each unpenalized
            column, and rows are added for rare levels.
        include_all_levels
            Whether rows are also added for the levels of the factor with many levels.
        """
        strata = self.strata if include_all_levels else self._low_cardinality_strata
        row_count = max(target_count, ROWS_PER_COLUMN * self.unpenalized_column_count)
        return select_stratified_rows(self.order, strata, row_count)

    def take_subsample(self, target_count: int) -> Sample:
        """Return a subsample of about `target_count` rows that has every level.

        Each weight is divided by the row's sampling rate, which is higher in a rare level.
        """
        row_count = len(self.order)
        is_large = row_count > MIN_SUBSAMPLING_RATIO * target_count
        indices = self.select_subsample_indices(
            target_count if is_large else row_count, include_all_levels=True
        )
        selected = self.take(indices)
        if len(indices) == row_count:
            return selected
        sampling_rate = np.full(len(indices), len(indices) / row_count)
        for codes in self.strata:
            selected_codes = codes[indices]
            selected_counts = np.bincount(selected_codes)
            total_counts = np.bincount(codes[self.order])[: len(selected_counts)]
            level_rates = selected_counts / total_counts.clip(1)
            is_rare = selected_counts <= MAX_RARE_LEVEL_ROWS
            sampling_rate = np.maximum(sampling_rate, (level_rates * is_rare)[selected_codes])
        return selected.reweight_rows(selected.weights / sampling_rate)

    def take_search_subsample(self, target_count: int) -> Sample:
        """Return a subsample of about `target_count` rows, with several in each of its levels.

        Unlike `take_subsample`, it keeps only some levels of a factor with many levels.
        """
        if self.high_cardinality_index is None:
            return self.take_subsample(target_count)
        row_count = max(target_count, ROWS_PER_COLUMN * self.unpenalized_column_count)
        if len(self.order) <= MIN_SUBSAMPLING_RATIO * row_count:
            return self.take_subsample(row_count)
        level_codes = self.strata[self.high_cardinality_index]
        other_strata = self._low_cardinality_strata
        indices = select_from_level_subset(self.order, level_codes, other_strata, row_count)
        return self.take(indices)

    def clip_weights(self) -> Sample:
        """Return the sample with weights capped at `MAX_CASE_WEIGHT`, or twice the mean if more."""
        max_share = max(MAX_CASE_WEIGHT, 2 / len(self.order))
        weights = self.weights
        while weights.max() > WEIGHT_CLIP_TOLERANCE * max_share * weights.sum():
            weights = np.minimum(weights, max_share * weights.sum())
        return self if weights is self.weights else self.reweight_rows(weights)

    def with_weights(self, weights: Floats, order: Ints) -> Sample:
        """Return the sample with new `weights`, which may be positive on any row in `order`."""
        return replace(self, order=order).reweight_rows(weights)

    def reweight_rows(self, weights: Floats) -> Sample:
        """Return the sample with new `weights`, which must be zero where the current ones are."""
        order = self.order[weights[self.order] > 0]
        return replace(self, weights=weights / weights.sum(), order=order)


def compute_canonical_order(response: Floats, columns: Iterable[Floats], weights: Floats) -> Ints:
    """Return the indices of the rows of positive weight, in an order that ignores the input's.

    Rows are sorted by `response`. Ties are broken by a linear combination of `weights` and the
    rescaled `columns`, whose mostly irrational coefficients make further ties unlikely.
    """
    order = np.argsort(response)
    if (np.diff(response[order]) == 0).any():
        tie_breaker = weights * len(weights)
        for index, column in enumerate(columns):
            tie_breaker += np.sqrt(index + 2) * (column - column.min()) / (np.ptp(column) or 1.0)
        order = np.lexsort((tie_breaker, response))
    return order[weights[order] > 0]
