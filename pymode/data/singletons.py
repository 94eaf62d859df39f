"""Exclusion of rows that are alone in a level of a fixed effect.

A singleton row is fitted exactly by its level's effect. It carries no information on the other
coefficients, and its residual of zero would bias the estimated noise scale towards zero.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.data.population import get_raw_weights
from pymode.formula.data_source import DataChunk, DataSource, InMemorySource
from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.formula.model_frame import ModelFrame


class Singletons(NamedTuple):
    """The singleton levels of a dataset, and the excluded rows: one for each level.

    Attributes
    ----------
    is_singleton
        A mask over the levels of each fixed effect, by factor code.
    removal_order
        The singleton levels in order of removal, numbered consecutively across the fixed effects.
    datasets
        The excluded rows, in chunks.
    """

    is_singleton: dict[str, Mask]
    removal_order: Ints
    datasets: list[Dataset]


def count_singleton_levels(is_singleton: Mapping[str, Mask], frame: ModelFrame) -> Ints:
    """Return the number of fixed effects in which each row of `frame` has a singleton level."""
    counts = np.zeros(frame.row_count, dtype=np.intp)
    if frame.row_count:
        for code, mask in is_singleton.items():
            counts += mask[frame.get_level_codes(code)]
    return counts


def exclude_singletons[Data: Dataset | DataSource](data: Data) -> tuple[Data, Singletons | None]:
    """Return `data` with zero weight on its singleton rows, and those rows if there are any.

    Removing a row can leave another row alone in its level, so removal is iterated. It takes one
    pass over the rows, and a second one if there are singletons.
    """
    design = data.design
    if not design.formula.absorbed:
        return data, None
    source: DataSource = InMemorySource(data, None, n_jobs=1) if isinstance(data, Dataset) else data
    row_counts, index_sums = source.sum_over_chunks(_sum_by_level)
    removal_order = _remove_iteratively(row_counts, index_sums)
    if not len(removal_order):
        return data, None
    if not row_counts.any():
        raise ValueError(
            f"Every row is a singleton in the fixed effects {', '.join(design.formula.absorbed)}, "
            "so no row is left to fit. Merge levels, or remove a fixed effect."
        )
    is_removed = np.zeros(len(row_counts), dtype=bool)
    is_removed[removal_order] = True
    is_singleton = split_by_fixed_effect(design, is_removed)
    datasets, cluster_sizes = source.sum_over_chunks(
        partial(_collect_rows, is_singleton, source.cluster_count)
    )
    filtered = (
        _filter_dataset(is_singleton, data)
        if isinstance(data, Dataset)
        else _FilteredSource(source, is_singleton, is_cluster_used=cluster_sizes > 0)
    )
    return filtered, Singletons(is_singleton, removal_order, datasets)  # type: ignore[return-value]


def get_level_indices(design: Design, frame: ModelFrame) -> Ints:
    """Return each row's level of each fixed effect, numbered consecutively across them."""
    codes = np.column_stack([frame.get_level_codes(code) for code in design.formula.absorbed])
    return codes + get_level_bounds(design)[:-1]


def get_level_bounds(design: Design) -> Ints:
    """Return the index of each fixed effect's first level, and then the total level count."""
    return np.cumsum([0, *(design.factors[code].column_count for code in design.formula.absorbed)])


def split_by_fixed_effect(design: Design, values: np.ndarray) -> dict[str, np.ndarray]:
    """Split the last axis of `values`, which runs over all levels, by factor code."""
    sections = np.split(values, get_level_bounds(design)[1:-1], axis=-1)
    return dict(zip(design.formula.absorbed, sections, strict=True))


def _sum_by_level(chunk: DataChunk) -> tuple[Ints, Ints]:
    """Return each level's row count, and the sum of `get_level_indices` over its rows.

    Where the count is 1 the sum identifies the row, so removal needs no further pass.
    """
    data = chunk.data
    indices = get_level_indices(data.design, data.model_frame)[get_raw_weights(data) > 0]
    level_count = get_level_bounds(data.design)[-1]
    index_sums = np.zeros((level_count, indices.shape[1]), dtype=np.int64)
    for levels in indices.T:
        np.add.at(index_sums, levels, indices)
    return np.bincount(indices.ravel(), minlength=level_count), index_sums


def _remove_iteratively(row_counts: Ints, index_sums: Ints) -> Ints:
    """Subtract singleton rows from both arrays in place; return one level for each, in order."""
    removed = [np.zeros(0, dtype=np.intp)]
    candidates = np.flatnonzero(row_counts == 1)
    while len(candidates):
        # A row can be alone in several of its levels, and is attributed to the first.
        row_levels, first_indices = np.unique(index_sums[candidates], axis=0, return_index=True)
        removed.append(candidates[first_indices])
        for levels in row_levels.T:
            np.subtract.at(row_counts, levels, 1)
            np.subtract.at(index_sums, levels, row_levels)
        candidates = np.unique(row_levels[row_counts[row_levels] == 1])
    return np.concatenate(removed)


def _collect_rows(
    is_singleton: dict[str, Mask], cluster_count: int, chunk: DataChunk
) -> tuple[list[Dataset], Floats]:
    """Return the singleton rows of `chunk`, and the number of other rows in each cluster."""
    has_weight = get_raw_weights(chunk.data) > 0
    is_excluded = count_singleton_levels(is_singleton, chunk.data.model_frame) > 0
    row_indices = np.flatnonzero(has_weight & is_excluded)
    cluster_sizes = np.zeros(cluster_count)
    if chunk.cluster_codes is not None:
        np.add.at(cluster_sizes, chunk.cluster_codes[has_weight & ~is_excluded], 1)
    datasets = [chunk.data.take(row_indices)] if len(row_indices) else []
    return datasets, cluster_sizes


def _filter_dataset(is_singleton: dict[str, Mask], data: Dataset) -> Dataset:
    """Return `data` with zero weight on the singleton rows."""
    is_kept = count_singleton_levels(is_singleton, data.model_frame) == 0
    weights = get_raw_weights(data) * is_kept
    roles = data.roles.assign(weights=weights)
    if "groups" in roles:
        # Excluded rows join a used cluster, so that their own clusters add no degrees of freedom.
        row_indices = np.where(is_kept, np.arange(len(data)), weights.argmax())
        roles["groups"] = roles["groups"].array.take(row_indices)
    return replace(data, roles=roles)


@dataclass(frozen=True)
class _FilteredSource:
    """The rows of `source`, with zero weight on the singleton rows."""

    source: DataSource
    is_singleton: dict[str, Mask]
    is_cluster_used: Mask

    @property
    def design(self) -> Design:
        """The design."""
        return self.source.design

    @property
    def cluster_count(self) -> int:
        """The number of clusters that have a row with weight."""
        return int(self.is_cluster_used.sum())

    def sum_over_chunks[Total](self, task: Callable[[DataChunk], Total]) -> Total:
        """Sum `task` over the filtered chunks."""
        cluster_codes = (self.is_cluster_used.cumsum() - 1).clip(0)
        return self.source.sum_over_chunks(
            partial(_run_filtered, self.is_singleton, cluster_codes, task)
        )


def _run_filtered[Total](
    is_singleton: dict[str, Mask],
    cluster_codes: Ints,
    task: Callable[[DataChunk], Total],
    chunk: DataChunk,
) -> Total:
    """Run `task` on `chunk`, with zero weight on singleton rows and renumbered clusters."""
    clusters = None if chunk.cluster_codes is None else cluster_codes[chunk.cluster_codes]
    return task(
        chunk._replace(data=_filter_dataset(is_singleton, chunk.data), cluster_codes=clusters)
    )
