"""The summary of a Dask frame to which a design is fitted, computed one partition at a time."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from dask.dataframe.dispatch import concat  # unlike pandas', it takes the union of categories

from pymode.arrays import Ints
from pymode.formula.data_source import MAX_CLUSTERS
from pymode.formula.dataset import DatasetReader, count_missing_values, format_role_key
from pymode.formula.design import Design
from pymode.formula.factors import Factor
from pymode.formula.frames import Table, find_non_numeric_cells
from pymode.formula.instruments import ColumnPair, find_duplicated_pairs
from pymode.formula.sketch import QuantileSketch

MAX_LEVELS = 1_000_000


@dataclass(frozen=True)
class RepresentativeRows:
    """Rows that include every level of each factor, and the extremes of each numeric column.

    Attributes
    ----------
    rows : DataFrame
        The input and role columns at those rows.
    labels : DataFrame
        Each categorical factor's labels at the same rows, by its code.
    """

    rows: pd.DataFrame
    labels: pd.DataFrame

    @classmethod
    def from_candidates(cls, rows: pd.DataFrame, labels: pd.DataFrame) -> RepresentativeRows:
        """Select them from `rows`, whose factors have these `labels`."""
        index_arrays = [np.zeros(1, dtype=np.intp)]  # there is always at least one row
        for code, factor_labels in labels.items():
            first_indices = _find_first_occurrences(factor_labels)
            if len(first_indices) > MAX_LEVELS:
                raise ValueError(
                    f"{code} has over {MAX_LEVELS:,} labels, the limit for a Dask frame. "
                    "If they are numbers or dates stored as text, convert them."
                )
            index_arrays.append(first_indices)
        for name, column in rows.items():
            if column.dtype.kind in "fibMm":
                if column.count():  # a bound of Surv() can be missing in every row
                    index_arrays.append(np.array([column.argmin(), column.argmax()]))
            elif name not in labels:  # enough labels for `require_distinct_labels` to check
                index_arrays.append(_find_first_occurrences(column)[:MAX_CLUSTERS])
        row_indices = np.unique(np.concatenate(index_arrays))
        return cls(
            rows=rows.iloc[row_indices].reset_index(drop=True),
            labels=labels.iloc[row_indices].reset_index(drop=True),
        )

    def __add__(self, other: RepresentativeRows) -> RepresentativeRows:
        return RepresentativeRows.from_candidates(
            rows=concat([self.rows, other.rows], ignore_index=True),
            labels=concat([self.labels, other.labels], ignore_index=True),
        )


@dataclass(frozen=True)
class ClusterEncoder:
    """The distinct `labels` of ``groups=``: at most `MAX_CLUSTERS`, and one to show an excess."""

    labels: pd.Index

    @classmethod
    def from_column(cls, column: pd.Series) -> ClusterEncoder:
        """Collect the labels in one partition's `column`."""
        return cls(pd.Index(column.unique()[: MAX_CLUSTERS + 1].tolist()))

    def __add__(self, other: ClusterEncoder) -> ClusterEncoder:
        return ClusterEncoder(self.labels.append(other.labels).unique()[: MAX_CLUSTERS + 1])

    def encode_labels(self, column: pd.Series) -> Ints:
        """Return the cluster code of each row. Too many clusters are merged by hashing."""
        if len(self.labels) <= MAX_CLUSTERS:
            return self.labels.get_indexer(column)
        label_codes, labels = pd.factorize(column)
        # Integers are floats in a partition with a missing value, and must have the same hash.
        values = labels.astype(float if labels.dtype.kind in "fi" else str).to_numpy()
        return (pd.util.hash_array(values) % MAX_CLUSTERS).astype(np.intp)[label_codes]


class PartitionSummary(NamedTuple):
    """The summary of one or more partitions. `merge_statistics` combines two, field by field.

    Attributes
    ----------
    complete_counts : list of int
        The number of complete rows in each partition.
    total_count : int
        The number of all rows.
    missing_counts : Counter
        The number of missing values in each column.
    non_numeric_cells, duplicated_pairs : list
        The concatenated results of `find_non_numeric_cells` and `find_duplicated_pairs`.
    used_count : int
        The number of complete rows whose weight is not 0.
    representatives : RepresentativeRows or None
        None if no row is complete.
    cluster_encoder : ClusterEncoder or None
        None without ``groups=``.
    sketches : tuple of QuantileSketch or None
        If requested: for each factor from `list_pending_factors`, the first argument of its next
        unfitted transform.
    """

    complete_counts: list[int]
    total_count: int
    missing_counts: Counter[str]
    non_numeric_cells: list[tuple[str, str]]
    duplicated_pairs: list[ColumnPair]
    used_count: int = 0
    representatives: RepresentativeRows | None = None
    cluster_encoder: ClusterEncoder | None = None
    sketches: tuple[QuantileSketch, ...] | None = None

    @property
    def complete_count(self) -> int:
        """The number of complete rows in all the partitions."""
        return sum(self.complete_counts)


def summarize_partition(
    reader: DatasetReader, partition: pd.DataFrame, *, include_sketches: bool = False
) -> PartitionSummary:
    """Summarize one partition. The levels of a factor with an unfitted transform are omitted."""
    design = reader.design
    columns = reader.select_columns(Table(partition))
    rows, is_complete = design.select_complete_rows(columns)
    summary = PartitionSummary(
        complete_counts=[len(rows)],
        total_count=len(is_complete),
        missing_counts=Counter[str]() if is_complete.all() else count_missing_values(columns),
        non_numeric_cells=find_non_numeric_cells(columns),
        duplicated_pairs=find_duplicated_pairs(rows, design.panel_columns),
    )
    if not len(rows):
        return summary

    labels = _collect_labels(design, rows)
    groups = rows.get(format_role_key("groups"))
    weights = rows.get(format_role_key("weights"))
    summary = summary._replace(
        used_count=len(rows) if weights is None else int(np.count_nonzero(weights)),
        representatives=RepresentativeRows.from_candidates(rows, labels),
        cluster_encoder=None if groups is None else ClusterEncoder.from_column(groups),
    )
    if not include_sketches:
        return summary
    sketches = tuple(_create_sketch(factor, rows) for factor in list_pending_factors(design))
    return summary._replace(sketches=sketches)


def list_pending_factors(design: Design) -> list[Factor]:
    """Return the factors, including the response, that have an unfitted transform."""
    factors = [design.response, *design.factors.values()]
    return [factor for factor in factors if factor.has_unfitted_transform]


def _collect_labels(design: Design, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the labels at `rows` of each categorical factor that can be evaluated, by code."""
    labels_by_code = {}
    for code, factor in design.factors.items():
        if factor.has_unfitted_transform:
            continue
        # A later evaluation raises the same error, and can quote a cell from any partition.
        with suppress(TypeError, ValueError):
            labels = factor.evaluate_labels(rows)
            if labels is not None:
                labels_by_code[code] = labels.array
    return pd.DataFrame(labels_by_code, index=rows.index)


def _create_sketch(factor: Factor, rows: pd.DataFrame) -> QuantileSketch:
    """Return the sketch of the first argument of the next unfitted transform in `factor`."""
    call = factor.find_pending_call(rows)
    values: Any = np.asarray(call.args[0]) if call and call.args else None
    if np.ndim(values) != 1 or values.dtype.kind not in "fiub":
        raise ValueError(
            f"{factor.code} cannot be used with a Dask frame, where the first argument of a "
            "stateful transform must be one number for each row."
        )
    return QuantileSketch.from_values(values.astype(float))


def _find_first_occurrences(column: pd.Series) -> Ints:
    """Return the row index at which each distinct value of `column` first occurs."""
    return np.flatnonzero(~column.duplicated().to_numpy())
