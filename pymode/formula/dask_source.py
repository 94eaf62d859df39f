"""A Dask frame as a `DataSource`: each pass is a task per partition, and a tree reduction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, batched
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
lazy from dask import delayed
lazy from dask.callbacks import Callback
lazy from dask.dataframe.dispatch import make_meta

from pymode.arrays import merge_statistics
from pymode.formula.data_source import MAX_CLUSTERS, DataChunk, create_chunk_loaders
from pymode.formula.dataset import Dataset, DatasetReader, create_reader, tabulate_row_counts
from pymode.formula.design import Design
from pymode.formula.frames import Table
from pymode.formula.instruments import require_panel_index
from pymode.formula.parsed_formula import TermFunctions
from pymode.formula.partition_summary import (
    ClusterEncoder,
    PartitionSummary,
    list_pending_factors,
    summarize_partition,
)
from pymode.runtime import limit_blas_threads, update_progress

REDUCTION_FAN_IN = 4  # the number of results that each node of the tree combines
IN_MEMORY_ROLES = ("time", "censoring_strata")
# The representative rows have one row for each level, so any factor would be rejected as an
# identifier. With this many copies, only a factor that is one in the whole frame is.
REPRESENTATIVE_COPIES = 3


@dataclass(frozen=True)
class DaskSource:
    """The `DataSource` of a Dask frame.

    Attributes
    ----------
    frame : dask.dataframe.DataFrame
        The columns that the model uses.
    reader : DatasetReader
        Converts a partition to a `Dataset`, under the fitted design.
    summary : PartitionSummary
        The row counts and cluster labels of the whole frame.
    """

    frame: Any
    reader: DatasetReader
    summary: PartitionSummary

    @classmethod
    def from_formula(
        cls,
        formula: str,
        frame: Any,
        caller_namespace: Mapping[str, Any],
        roles: Mapping[str, Any],
        term_functions: TermFunctions,
        is_joint: bool,
        missing: str,
        spread: str,
        skew: str,
    ) -> DaskSource:
        """Fit a design to the Dask `frame`. The parameters are those of `prepare_dataset`.

        This takes one pass over the data, and more if the formulas have stateful transforms.
        """
        for role, value in roles.items():
            if value is not None and role in IN_MEMORY_ROLES:
                raise make_dask_error(f"{role}=")
            if not isinstance(value, str | None):
                raise TypeError(
                    f"With a Dask frame, {role}= must be the name of a column, not "
                    f"{type(value).__name__}."
                )
        reader, _ = create_reader(
            formula,
            Table(make_meta(frame)),
            caller_namespace=caller_namespace,
            roles=roles,
            term_functions=term_functions,
            is_joint=is_joint,
            missing=missing,
            spread=spread,
            skew=skew,
        )
        used_names = {*reader.inputs, *reader.role_names.values()}
        frame = frame[[name for name in frame.columns if str(name) in used_names]]
        summary = _summarize_and_fit_transforms(frame, reader)

        assert summary.representatives
        rows = summary.representatives.rows
        row_count = min(REPRESENTATIVE_COPIES * len(rows), summary.complete_count)
        rows = rows.iloc[np.arange(row_count) % len(rows)]
        data = reader.fit_design(
            rows.reset_index(drop=True),
            index=rows.index,
            is_complete=np.ones(row_count, dtype=bool),
        )
        # These rows span the partitions; `_reduce_partition` repeats the check within each one.
        reader.design.require_row_wise(data.frame, data.response, data.model_frame)
        summary = summary._replace(representatives=None, non_numeric_cells=[])
        return cls(frame=frame, reader=reader, summary=summary)

    @property
    def design(self) -> Design:
        """The fitted design."""
        return self.reader.design

    @property
    def cluster_count(self) -> int:
        """The number of clusters after merging; 0 without ``groups=``."""
        encoder = self.summary.cluster_encoder
        return min(len(encoder.labels), MAX_CLUSTERS) if encoder else 0

    @property
    def row_counts(self) -> dict[str, int]:
        """As `Dataset.row_counts`."""
        return tabulate_row_counts(
            total_count=self.summary.total_count,
            complete_count=self.summary.complete_count,
            used_count=self.summary.used_count,
        )

    def sum_over_chunks[Total](self, task: Callable[[DataChunk], Total]) -> Total:
        """Apply `task` to each chunk of each partition, and combine the results in order."""
        complete_counts = self.summary.complete_counts
        starts = accumulate(complete_counts[:-1], initial=0)
        return _map_reduce(
            self.frame,
            partial(_reduce_partition, self.reader, self.summary.cluster_encoder, task),
            partition_arguments=list(zip(starts, complete_counts, strict=True)),
        )


class OpaqueTask:
    """Wraps a function so that Dask neither hashes it nor searches it for other tasks."""

    def __init__(self, task: Callable[..., Any]) -> None:
        self.task = task
        self.token = uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self.token

    def run_task(self, *args: Any) -> Any:
        """Call the wrapped function."""
        return self.task(*args)


def make_dask_error(feature: str) -> ValueError:
    """Return the error for a feature that needs every row in memory."""
    return ValueError(
        f"{feature} needs all the rows at once, so it cannot be used with a Dask frame. Fit a "
        "frame in memory, such as data.sample(frac=0.01).compute()."
    )


def read_partition(reader: DatasetReader, partition: pd.DataFrame) -> Dataset | None:
    """Return the dataset of the complete rows of `partition`, or None if it has none."""
    rows, is_complete = reader.design.select_complete_rows(reader.select_columns(Table(partition)))
    if not len(rows):
        return None
    index = partition.index if is_complete.all() else partition.index[is_complete]
    return reader.create_dataset(rows, index, is_complete)


def _summarize_and_fit_transforms(frame: Any, reader: DatasetReader) -> PartitionSummary:
    """Validate `frame`, fit every stateful transform, and return a summary with every level."""
    design = reader.design
    scope = design.scope
    summary = _map_reduce(frame, partial(summarize_partition, reader))
    reader.validate_missing_values(summary.missing_counts, summary.complete_count)
    rows = summary.representatives.rows
    # Reversed, so that each column keeps the cell from its earliest partition.
    scope.non_numeric_cells = dict(reversed(summary.non_numeric_cells))
    require_panel_index(
        design.formula.repeated_variables,
        rows[design.panel_columns],
        row_count=summary.complete_count,
        duplicated_pairs=summary.duplicated_pairs,
    )

    pending_factors = list_pending_factors(design)
    scope.origins.clear()  # a partition may have set an origin from its own dates
    if pending_factors:  # their sketches must all count days from the frame's earliest date
        for name in reader.inputs:
            if rows[name].dtype.kind == "M":
                scope.origins[name] = rows[name].min()
    design.validate_basis_sizes(rows)
    _fit_transforms(frame, reader, rows)
    # The first pass omitted the levels of any categorical factor that has a transform.
    if any(factor.evaluate_labels(rows) is not None for factor in pending_factors):
        return _map_reduce(frame, partial(summarize_partition, reader))
    return summary


def _fit_transforms(frame: Any, reader: DatasetReader, representative_rows: pd.DataFrame) -> None:
    """Fit the stateful transforms to sketches of `frame`: one in each factor on each pass."""
    design = reader.design
    while factors := list_pending_factors(design):
        summary = _map_reduce(frame, partial(summarize_partition, reader, include_sketches=True))
        for factor, sketch in zip(factors, summary.sketches, strict=True):
            call = factor.find_pending_call(representative_rows)
            assert call
            transform = design.scope.namespace[call.key]
            try:
                transform.fit_from_sketch(sketch, *call.args[1:], **call.kwargs)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Cannot evaluate {factor.code}: {error}") from error


def _reduce_partition[Total](
    reader: DatasetReader,
    cluster_encoder: ClusterEncoder | None,
    task: Callable[[DataChunk], Total],
    partition: pd.DataFrame,
    start: int,
    expected_row_count: int,
) -> Total | None:
    """Combine the results of `task` on the chunks of `partition`; None if no row is complete.

    `start` is the number of complete rows in earlier partitions.
    """
    data = read_partition(reader, partition)
    row_count = 0 if data is None else len(data)
    if row_count != expected_row_count:
        raise ValueError(
            f"The Dask frame gave other rows when it was read again: a partition has {row_count} "
            f"complete rows instead of {expected_row_count}. If it is drawn at random, fix its "
            "seed or persist it."
        )
    if data is None:
        return None
    reader.design.require_row_wise(data.frame, data.response, data.model_frame)
    cluster_codes = cluster_encoder.encode_labels(data.roles["groups"]) if cluster_encoder else None
    loaders = create_chunk_loaders(data, start=start, cluster_codes=cluster_codes)
    with limit_blas_threads():
        return reduce(merge_statistics, (task(load()) for load in loaders))


def _map_reduce(
    frame: Any, task: Callable[..., Any], partition_arguments: Sequence[tuple[Any, ...]] = ()
) -> Any:
    """Compute ``task(partition, *arguments)`` for each partition, and combine the results."""
    # A graph node of its own, so that the task is sent once and is not searched for Dask objects.
    task_node = delayed(OpaqueTask(task), traverse=False)
    partition_arguments = partition_arguments or [()] * frame.npartitions
    nodes = [
        delayed(OpaqueTask.run_task)(task_node, partition, *arguments)
        for partition, arguments in zip(frame.to_delayed(), partition_arguments, strict=True)
    ]
    while len(nodes) > 1:
        groups = batched(nodes, REDUCTION_FAN_IN, strict=False)
        nodes = [delayed(_merge_results)(*group) for group in groups]
    update_progress()  # a distributed scheduler does not call the callback
    with Callback(posttask=lambda *_: update_progress()):
        return nodes[0].compute()


def _merge_results(*results: Any) -> Any:
    return reduce(merge_statistics, results)
