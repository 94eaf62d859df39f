"""A stratified subsample of a large data source, drawn in two passes.

The first pass counts the rows in each stratum. The second keeps each row whose uniform number is
below its inclusion probability. That number is a hash of the row's values, so the subsample does
not depend on the order of the rows, their partitions or their scale. Equal rows have equal hashes
and are drawn together; if they are many, the number comes from the row's position instead.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import TINY, Floats, Ints, generate_golden_sequence
from pymode.data.strata import ROWS_PER_LEVEL, Strata
from pymode.formula.data_source import DataChunk, DataSource
from pymode.formula.dataset import Dataset
from pymode.formula.design import Design

SAMPLE_ROWS = 100_000  # the expected size of the subsample, before rare levels are added
MAX_HASHED_COLUMNS = 8  # numeric columns; every factor is hashed
MIN_DISTINCT_HASH_SHARE = 0.9  # of the selected hashes; with fewer, rows are selected by position
# A chunk overflows if its hashes select more than ratio * expected count + margin rows.
OVERFLOW_RATIO = 2
OVERFLOW_MARGIN = 100


class Population(NamedTuple):
    """The rows from which a subsample was drawn.

    Attributes
    ----------
    source
        Supplies the rows, in chunks.
    row_count
        The number of rows of positive weight.
    total_weight
        The sum of their raw weights.
    effective_sample_size
        Kish's effective sample size.
    """

    source: DataSource
    row_count: int
    total_weight: float
    effective_sample_size: float


@dataclass(frozen=True)
class ColumnExtrema:
    """The maximum of each of several columns, and the number of rows that attain it.

    Adding two instances gives the extrema over the rows of both.
    """

    values: Floats
    counts: Floats

    @classmethod
    def from_columns(cls, columns: list[Floats]) -> ColumnExtrema:
        """Find the maxima of `columns`, which may have no rows."""
        maxima = [column.max(initial=-np.inf) for column in columns]
        counts = [
            np.count_nonzero(column == maximum)
            for column, maximum in zip(columns, maxima, strict=True)
        ]
        return cls(values=np.array(maxima), counts=np.array(counts))

    def __add__(self, other: ColumnExtrema) -> ColumnExtrema:
        maxima = np.maximum(self.values, other.values)
        counts = self.counts * (self.values == maxima) + other.counts * (other.values == maxima)
        return ColumnExtrema(values=maxima, counts=counts)


class PopulationSummary(NamedTuple):
    """The first pass's sums over the rows of positive weight. Chunks add field by field.

    Attributes
    ----------
    row_count, total_weight, total_squared_weight
        The number of rows, and the sums of their raw weights and of the squares of those.
    level_row_counts
        For each stratification, the number of rows in each level.
    negated_minima, maxima
        The extrema of the response and of each numeric predictor.
    """

    row_count: int
    total_weight: float
    total_squared_weight: float
    level_row_counts: tuple[Ints, ...]
    negated_minima: ColumnExtrema
    maxima: ColumnExtrema


class CandidateSubsamples(NamedTuple):
    """The second pass's two subsamples, with a list entry for each chunk.

    Attributes
    ----------
    by_hash, selected_hashes
        The rows that their hashes select, and those hashes.
    overflow_count
        The number of chunks left out of `by_hash` because their hashes select too many rows.
    by_position
        The rows that their positions select.
    """

    by_hash: list[Dataset]
    selected_hashes: list[Floats]
    overflow_count: int
    by_position: list[Dataset]

    @property
    def is_hash_usable(self) -> bool:
        """Whether `by_hash` has about the expected size, and consists of mostly distinct rows."""
        if self.overflow_count or not self.selected_hashes:
            return False
        hashes = np.concatenate(self.selected_hashes)
        if len(hashes) <= SAMPLE_ROWS / 2:
            return False
        return len(pd.unique(hashes)) > MIN_DISTINCT_HASH_SHARE * len(hashes)


def get_raw_weights(data: Dataset) -> Floats:
    """Return the weights without normalization, so that they are comparable between chunks."""
    return data.roles["weights"].to_numpy(float) if "weights" in data.roles else np.ones(len(data))


def draw_subsample(source: DataSource) -> tuple[Dataset, Population | None]:
    """Draw a subsample of about `SAMPLE_ROWS` rows from `source`.

    Returns
    -------
    subsample : Dataset
        The selected rows. Each weight is divided by the row's inclusion probability.
    population : Population or None
        None if `source` has at most `SAMPLE_ROWS` rows of positive weight, all of which are kept.
    """
    strata = Strata.from_design(source.design)
    summary = source.sum_over_chunks(partial(_summarize_chunk, strata))
    candidates = source.sum_over_chunks(partial(_subsample_chunk, strata, summary))
    datasets = candidates.by_hash if candidates.is_hash_usable else candidates.by_position
    subsample = _concatenate_datasets(source.design, datasets)
    if summary.row_count <= SAMPLE_ROWS:
        return subsample, None
    population = Population(
        source=source,
        row_count=summary.row_count,
        total_weight=summary.total_weight,
        effective_sample_size=summary.total_weight**2 / summary.total_squared_weight,
    )
    return subsample, population


def _concatenate_datasets(design: Design, datasets: list[Dataset]) -> Dataset:
    """Return one dataset with the rows of all `datasets`."""
    frame = pd.concat([dataset.frame for dataset in datasets], ignore_index=True)
    return Dataset(
        design=design,
        frame=frame,
        roles=pd.concat([dataset.roles for dataset in datasets], ignore_index=True),
        role_names=datasets[0].role_names,
        index=datasets[0].index.append([dataset.index for dataset in datasets[1:]]),
        is_complete=np.ones(len(frame), dtype=bool),
        # In memory the response may depend on other rows, so it is not evaluated again.
        response=np.concatenate([dataset.response for dataset in datasets]),
        model_frame=design.build_model_frame(frame),
    )


def _list_numeric_columns(data: Dataset) -> list[Floats]:
    """Return the response and the first column of each numeric predictor."""
    predictors = data.model_frame.values.values()
    numeric = [values[:, 0] for values in predictors if isinstance(values, np.ndarray)]
    return [data.response, *numeric]


def _summarize_chunk(strata: Strata, chunk: DataChunk) -> PopulationSummary:
    """Return the first pass's sums for one chunk."""
    weights = get_raw_weights(chunk.data)
    data = chunk.data if weights.all() else chunk.data.take(np.flatnonzero(weights))
    level_codes = strata.compute_codes(data.model_frame)
    columns = _list_numeric_columns(data)
    return PopulationSummary(
        row_count=len(data),
        total_weight=float(weights.sum()),
        total_squared_weight=float(weights @ weights),
        level_row_counts=tuple(
            np.bincount(codes, minlength=level_count)
            for codes, level_count in zip(level_codes, strata.level_counts.values(), strict=True)
        ),
        negated_minima=ColumnExtrema.from_columns([-column for column in columns]),
        maxima=ColumnExtrema.from_columns(columns),
    )


def _subsample_chunk(
    strata: Strata, summary: PopulationSummary, chunk: DataChunk
) -> CandidateSubsamples:
    """Select rows of one chunk both by hash and by position, as the choice needs all chunks."""
    data = chunk.data
    weights = get_raw_weights(data)
    if summary.row_count <= SAMPLE_ROWS:
        all_rows = data.take(np.flatnonzero(weights))
        return CandidateSubsamples(
            by_hash=[], selected_hashes=[], overflow_count=0, by_position=[all_rows]
        )
    inclusion_probability = _compute_inclusion_probability(data, weights, strata, summary)

    def select_rows(uniforms: Floats) -> Dataset:
        row_indices = np.flatnonzero(uniforms < inclusion_probability)
        selected = data.take(row_indices)
        selected_weights = weights[row_indices] / inclusion_probability[row_indices]
        return replace(selected, roles=selected.roles.assign(weights=selected_weights))

    # The golden-ratio sequence is a deterministic, evenly spread function of the row's position.
    by_position = select_rows(generate_golden_sequence(len(data), chunk.start))
    uniform_hashes = _hash_rows(data, summary)
    selected_hashes = uniform_hashes[uniform_hashes < inclusion_probability]
    if len(selected_hashes) > OVERFLOW_RATIO * inclusion_probability.sum() + OVERFLOW_MARGIN:
        return CandidateSubsamples(
            by_hash=[], selected_hashes=[], overflow_count=1, by_position=[by_position]
        )
    return CandidateSubsamples(
        by_hash=[select_rows(uniform_hashes)],
        selected_hashes=[selected_hashes],
        overflow_count=0,
        by_position=[by_position],
    )


def _compute_inclusion_probability(
    data: Dataset, weights: Floats, strata: Strata, summary: PopulationSummary
) -> Floats:
    """Return each row's probability of selection.

    Half of the subsample is drawn uniformly, and half in proportion to `weights`. The probability
    is then raised in each rare level, so that `ROWS_PER_LEVEL` of its rows are expected.
    """
    probability = SAMPLE_ROWS / 2 * (1 / summary.row_count + weights / summary.total_weight)
    level_codes = strata.compute_codes(data.model_frame)
    for codes, row_counts in zip(level_codes, summary.level_row_counts, strict=True):
        np.maximum(probability, (ROWS_PER_LEVEL / row_counts.clip(1))[codes], out=probability)
    # The extrema of a numeric column set its range. If most rows are at an extremum, the interior
    # rows are rare. So the minimum, the maximum and the interior are each treated as a level.
    for index, column in enumerate(_list_numeric_columns(data)):
        is_minimum = column == -summary.negated_minima.values[index]
        is_maximum = column == summary.maxima.values[index]
        minimum_count = summary.negated_minima.counts[index]
        maximum_count = summary.maxima.counts[index]
        interior_count = summary.row_count - (minimum_count + maximum_count)
        for mask, row_count in (
            (is_minimum, minimum_count),
            (is_maximum, maximum_count),
            (~(is_minimum | is_maximum), interior_count),
        ):
            # True if the uniform half is expected to select under ROWS_PER_LEVEL of these rows.
            if 0 < row_count * SAMPLE_ROWS < 2 * ROWS_PER_LEVEL * summary.row_count:
                probability[mask] = probability[mask].clip(ROWS_PER_LEVEL / row_count)
    return probability.clip(0, 1) * (weights > 0)


def _hash_rows(data: Dataset, summary: PopulationSummary) -> Floats:
    """Hash the values of each row to a number in [0, 1].

    Numeric columns are divided by their largest magnitude and rounded to single precision, so a
    change of scale leaves the same bits.
    """
    magnitudes = np.maximum(np.abs(summary.negated_minima.values), np.abs(summary.maxima.values))
    numeric_columns = _list_numeric_columns(data)[:MAX_HASHED_COLUMNS]
    integer_columns: list[np.ndarray] = [
        (column / (magnitude + TINY)).astype(np.float32).view(np.uint32)
        for column, magnitude in zip(numeric_columns, magnitudes[:MAX_HASHED_COLUMNS], strict=True)
    ]
    for code, factor in data.design.factors.items():
        if factor.levels:
            integer_columns.append(data.model_frame.get_level_codes(code))
    hashes = np.zeros(len(data), dtype=np.uint64)
    for integers in integer_columns:
        hashes = pd.util.hash_array(hashes + integers.astype(np.uint64))
    return hashes / 2.0**64
