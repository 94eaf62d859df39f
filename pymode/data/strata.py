"""Stratified subsampling, which keeps rows from every level so that each effect is estimable."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Ints, Mask, select_spaced_indices
from pymode.formula.design import MAX_LINEAR_LEVELS, Design
from pymode.formula.model_frame import ModelFrame

ROWS_PER_LEVEL = 25  # added to a subsample for each level that has under half as many
MIN_DOMINANT_SHARE = 0.5  # of the rows at one value, for a numeric predictor to be stratified


class Strata(NamedTuple):
    """The stratifications of a design, each of which partitions the rows into levels.

    There is one for each factor, one for each numeric predictor that mostly has one value, and one
    for each interaction of those.

    Attributes
    ----------
    level_counts
        The number of levels of each stratification, by the codes of its predictors.
    dominant_values
        By code, the usual value of each such numeric predictor. It is level 0, and all other values
        are level 1.
    high_cardinality_index
        The index in `level_counts` of the fixed or random effect with the most levels, if it has
        more than `MAX_LINEAR_LEVELS`.
    """

    level_counts: dict[tuple[str, ...], int]
    dominant_values: dict[str, float]
    high_cardinality_index: int | None

    @classmethod
    def from_design(cls, design: Design, frame: ModelFrame | None = None) -> Strata:
        """Find the stratifications. Numeric predictors are included only if `frame` is given."""
        level_counts: dict[tuple[str, ...], int] = {}
        dominant_values = {}
        for code, factor in design.factors.items():
            if factor.levels:
                level_counts[code,] = factor.column_count
            elif frame is not None:
                column = frame.values[code][:, 0]
                median = np.median(column)
                if np.mean(column == median) >= MIN_DOMINANT_SHARE:
                    level_counts[code,] = 2
                    dominant_values[code] = float(median)
        for term in design.formula.linear:
            interaction = tuple(code for code in term if (code,) in level_counts)
            if len(interaction) > 1:
                main_counts = [level_counts[code,] for code in interaction]
                level_counts[interaction] = int(np.prod(main_counts))

        effect_keys = [
            (code,)
            for code in (*design.formula.high_cardinality_effects, *design.formula.groupings)
        ]
        largest_key = max(effect_keys, key=level_counts.__getitem__, default=None)
        high_cardinality_index = None
        if largest_key is not None and level_counts[largest_key] > MAX_LINEAR_LEVELS:
            high_cardinality_index = list(level_counts).index(largest_key)
        return cls(level_counts, dominant_values, high_cardinality_index)

    def compute_codes(self, frame: ModelFrame) -> list[Ints]:
        """Return, for each stratification, the code of each row's level."""
        return [self._encode_levels(frame, key) for key in self.level_counts]

    def _encode_levels(self, frame: ModelFrame, key: tuple[str, ...]) -> Ints:
        """Return each row's level in the stratification by the predictors in `key`."""
        if len(key) > 1:
            main_codes = [self._encode_levels(frame, (code,)) for code in key]
            return np.ravel_multi_index(main_codes, [self.level_counts[code,] for code in key])
        code = key[0]
        if code in self.dominant_values:
            return (frame.values[code][:, 0] != self.dominant_values[code]).astype(np.intp)
        return frame.get_level_codes(code)


def select_stratified_rows(order: Ints, strata: list[Ints], target_count: int) -> Ints:
    """Return `target_count` evenly spaced entries of `order`, plus more for each rare level.

    Parameters
    ----------
    order
        The row indices to select from. The result is a subsequence of them.
    strata
        For each stratification, the level codes of all rows.
    target_count
        The number of rows before those for rare levels are added.
    """
    if len(order) <= target_count:
        return order
    is_selected = np.zeros(len(order), dtype=bool)
    is_selected[select_spaced_indices(len(order), target_count)] = True
    for codes in strata:
        is_selected[_select_from_rare_levels(codes[order], is_selected)] = True
    return order[is_selected]


def select_from_level_subset(
    order: Ints, level_codes: Ints, strata: list[Ints], target_count: int
) -> Ints:
    """Return about `target_count` entries of `order`, from a few levels of a factor with many.

    Parameters
    ----------
    order
        The row indices to select from. The result is a subsequence of them.
    level_codes
        That factor's level at all rows. Each level that is used contributes several rows.
    strata
        The level codes of the other stratifications, all of whose levels are represented.
    target_count
        The approximate number of rows before those for rare levels are added.
    """
    ordered_codes = level_codes[order]
    max_per_level = max(ROWS_PER_LEVEL, target_count // MAX_LINEAR_LEVELS)
    row_counts = np.bincount(ordered_codes)
    observed_levels = np.flatnonzero(row_counts)
    mean_per_level = row_counts[observed_levels].clip(0, max_per_level).mean()
    level_count = int(target_count / mean_per_level)
    is_level_used = np.zeros(len(row_counts), dtype=bool)
    is_level_used[observed_levels[select_spaced_indices(len(observed_levels), level_count)]] = True

    is_selected = np.zeros(len(order), dtype=bool)
    is_selected[_select_within_levels(ordered_codes, is_level_used, max_per_level)] = True
    for codes in strata:
        added_indices = _select_from_rare_levels(codes[order], is_selected)
        is_selected[added_indices] = True
        is_level_used[ordered_codes[added_indices]] = True
    # The added rows may be in new levels, which also need several rows each.
    is_selected[_select_within_levels(ordered_codes, is_level_used, max_per_level)] = True
    return order[is_selected]


def _select_from_rare_levels(codes: Ints, is_selected: Mask) -> Ints:
    """Return up to `ROWS_PER_LEVEL` indices for each level with under half as many selected."""
    selected_counts = np.bincount(codes[is_selected], minlength=codes.max() + 1)
    return _select_within_levels(codes, selected_counts < ROWS_PER_LEVEL / 2, ROWS_PER_LEVEL)


def _select_within_levels(codes: Ints, is_level_used: Mask, max_per_level: int) -> Ints:
    """Return up to `max_per_level` evenly spaced indices into `codes` for each used level."""
    indices = np.flatnonzero(is_level_used[codes])
    # NumPy sorts small integer types by radix sort, in linear time.
    compact_codes = codes[indices].astype(np.min_scalar_type(len(is_level_used)))
    indices = indices[np.argsort(compact_codes, kind="stable")]
    row_counts = np.bincount(codes[indices])
    level_starts = row_counts.cumsum() - row_counts
    selected_counts = row_counts.clip(0, max_per_level)
    selected_starts = selected_counts.cumsum() - selected_counts
    # The next three arrays have an entry for each selected row.
    levels = np.repeat(np.arange(len(selected_counts)), selected_counts)
    midpoints = np.arange(len(levels)) - selected_starts[levels] + 0.5
    offsets = (midpoints * row_counts[levels] / selected_counts[levels]).astype(np.intp)
    return indices[level_starts[levels] + offsets]
