"""Reductions over chunks of rows, whose working memory does not grow with the number of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import ceil
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymode.arrays import Ints, iter_chunks, merge_statistics
from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.runtime import TASKS_PER_WORKER, map_in_parallel

MAX_CHUNK_ROWS = 2**17
MAX_CHUNK_CELLS = 2**23
JOINT_SMOOTH_COLUMNS = 200  # the typical basis size of a smooth of several predictors
# Further clusters are merged. They remain independent, and this many give standard errors to 1%.
MAX_CLUSTERS = 2**14


class DataChunk(NamedTuple):
    """Consecutive rows of a `DataSource`.

    Attributes
    ----------
    data : Dataset
        The rows.
    start : int
        The number of the source's rows that precede them.
    row_indices : ndarray of shape (row_count,)
        Their indices in the dataset or the partition from which they were taken.
    cluster_codes : ndarray of shape (row_count,) or None
        The cluster of each, or None without ``groups=``.
    """

    data: Dataset
    start: int
    row_indices: Ints
    cluster_codes: Ints | None


class DataSource(Protocol):
    """The complete rows of a table under one design, which are read in chunks."""

    @property
    def design(self) -> Design:
        """The fitted design."""

    @property
    def cluster_count(self) -> int:
        """The number of clusters after merging to `MAX_CLUSTERS`; 0 without ``groups=``."""

    def sum_over_chunks[Total](self, task: Callable[[DataChunk], Total]) -> Total:
        """Apply `task` to each chunk, and combine the results in order by `merge_statistics`."""


def compute_max_chunk_rows(design: Design) -> int:
    """Return the largest number of rows in a chunk, given the cells that each row needs."""
    numeric_count = sum(
        factor.column_count for factor in design.factors.values() if not factor.levels
    )
    joint_smooth_count = sum(len(smooth.predictors) > 1 for smooth in design.formula.smooths)
    cells_per_row = 1 + numeric_count + JOINT_SMOOTH_COLUMNS * joint_smooth_count
    return min(MAX_CHUNK_ROWS, MAX_CHUNK_CELLS // cells_per_row)


def create_chunk_loaders(
    data: Dataset, *, start: int, cluster_codes: Ints | None, row_order: Ints | None = None
) -> list[Callable[[], DataChunk]]:
    """Split `data` into chunks of nearly equal size, and return a function that loads each.

    A chunk's rows are not copied until its function is called.

    Parameters
    ----------
    start
        The number of the source's rows that precede `data`.
    cluster_codes
        The cluster of each row of `data`, if there are clusters.
    row_order
        The order in which the rows are read; by default, that of `data`.
    """

    def load_chunk(span: slice) -> DataChunk:
        row_indices = np.arange(span.start, span.stop) if row_order is None else row_order[span]
        return DataChunk(
            data=data.take(span if row_order is None else row_indices),  # a slice avoids a copy
            start=start + span.start,
            row_indices=row_indices,
            cluster_codes=None if cluster_codes is None else cluster_codes[row_indices],
        )

    chunk_count = ceil(len(data) / compute_max_chunk_rows(data.design))
    rows_per_chunk = ceil(len(data) / max(chunk_count, 1))
    return [partial(load_chunk, span) for span in iter_chunks(len(data), 1, rows_per_chunk)]


@dataclass(frozen=True)
class InMemorySource:
    """The `DataSource` of a dataset in memory.

    Attributes
    ----------
    data : Dataset
        The rows.
    order : ndarray of shape (row_count,) or None
        The order in which they are read; None for that of `data`.
    n_jobs : int
        The number of parallel workers.
    """

    data: Dataset
    order: Ints | None
    n_jobs: int

    @property
    def design(self) -> Design:
        """The fitted design."""
        return self.data.design

    @cached_property
    def _cluster_codes(self) -> Ints | None:
        group_codes = self.data.encode_role("groups")
        return None if group_codes is None else group_codes % MAX_CLUSTERS

    @property
    def cluster_count(self) -> int:
        """The number of clusters after merging; 0 without ``groups=``."""
        return 0 if self._cluster_codes is None else int(self._cluster_codes.max()) + 1

    def sum_over_chunks[Total](self, task: Callable[[DataChunk], Total]) -> Total:
        """Apply `task` to each chunk, and combine the results in order."""
        loaders = create_chunk_loaders(
            self.data, start=0, cluster_codes=self._cluster_codes, row_order=self.order
        )
        combined: Any = None
        # In batches, to bound the number of results that are in memory at once.
        for batch in iter_chunks(len(loaders), 1, TASKS_PER_WORKER):
            results = map_in_parallel(lambda load: task(load()), loaders[batch], self.n_jobs)
            combined = reduce(merge_statistics, results, combined)
        return combined
