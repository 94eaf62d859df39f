"""Lazy results for two tables whose rows are paired by position, where either is a Dask frame."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
lazy import dask
lazy from dask.dataframe import from_delayed
lazy from dask.dataframe.dispatch import concat, make_meta

from pymode.arrays import Ints
from pymode.formula.dask_source import OpaqueTask
from pymode.formula.frames import Table, is_partitioned
from pymode.inference.fitted import FittedModel, HasFittedModel
from pymode.results.lazy import map_partitions

type PairTask[Result] = Callable[[Result, pd.DataFrame, pd.DataFrame], pd.DataFrame]
type ChunkPair = tuple[Any, Any]  # two delayed pandas frames


def require_pairable(row_count_a: int, row_count_b: int) -> None:
    """Raise ValueError unless the row counts are equal or one of them is 1."""
    if row_count_a != row_count_b and 1 not in (row_count_a, row_count_b):
        raise ValueError(
            "new_a and new_b must have the same number of rows, or one a single row; they have "
            f"{row_count_a:,} and {row_count_b:,}."
        )


def map_row_pairs[Result: HasFittedModel](
    result: Result, new_a: Any, new_b: Any, task: PairTask[Result]
) -> Any:
    """Return a Dask frame of ``task(result, chunk_a, chunk_b)`` over aligned chunks of two tables.

    Unless one table is a single row in memory, the partitions' lengths are computed first.
    """
    table_a = _resolve_table(result, new_a, "new_a")
    table_b = _resolve_table(result, new_b, "new_b")
    run_task = partial(_run_task, type(result), result._fit.portable_copy, task)
    meta = run_task(_make_empty_frame(table_a), _make_empty_frame(table_b))
    opaque_task = dask.delayed(OpaqueTask(run_task), traverse=False)
    outputs = [
        dask.delayed(OpaqueTask.run_task)(opaque_task, chunk_a, chunk_b)
        for chunk_a, chunk_b in _align_chunks(table_a, table_b)
    ]
    return from_delayed(outputs, meta=meta, verify_meta=False)


def _run_task(
    result_class: Any,
    fit: FittedModel,
    task: PairTask[Any],
    chunk_a: pd.DataFrame,
    chunk_b: pd.DataFrame,
) -> Any:
    return task(result_class(fit), chunk_a, chunk_b)


def _resolve_table(result: HasFittedModel, new: Any, argument_name: str) -> Any:
    """Return `new` as a pandas or Dask frame, or the fitted rows if it is None."""
    if new is None and result._fit.partitions:
        return map_partitions(result, None, lambda chunk_result, _: _get_fitted_rows(chunk_result))
    if new is None:
        return _get_fitted_rows(result)
    if is_partitioned(new):
        return new
    table = Table(new, argument_name)
    columns = {name: table.get_column(name) for name in result._fit.design.inputs}
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table))).set_axis(table.index)


def _get_fitted_rows(result: HasFittedModel) -> pd.DataFrame:
    return result._fit.training.data.frame.set_axis(result._fit.training.data.index)


def _make_empty_frame(table: Any) -> pd.DataFrame:
    return make_meta(table) if is_partitioned(table) else table[:0]


def _list_delayed_chunks(table: Any) -> list[Any]:
    return table.to_delayed() if is_partitioned(table) else [dask.delayed(table, traverse=False)]


def _is_single_row_in_memory(table: Any) -> bool:
    return isinstance(table, pd.DataFrame) and len(table) == 1


def _align_chunks(table_a: Any, table_b: Any) -> list[ChunkPair]:
    """Return pairs of delayed frames with equal row counts, or with a single row on one side."""
    chunks_a = _list_delayed_chunks(table_a)
    chunks_b = _list_delayed_chunks(table_b)
    if _is_single_row_in_memory(table_b):
        return _broadcast_row_b(chunks_a, chunks_b)
    if _is_single_row_in_memory(table_a):
        return _broadcast_row_a(chunks_a, chunks_b)

    lengths_a, lengths_b = dask.compute(
        [dask.delayed(len)(chunk) for chunk in chunks_a],
        [dask.delayed(len)(chunk) for chunk in chunks_b],
    )
    offsets_a = np.cumsum([0, *lengths_a])
    offsets_b = np.cumsum([0, *lengths_b])
    row_count_a = offsets_a[-1]
    row_count_b = offsets_b[-1]
    require_pairable(row_count_a, row_count_b)
    if row_count_a != row_count_b:
        broadcast = _broadcast_row_b if row_count_b == 1 else _broadcast_row_a
        return broadcast(chunks_a, chunks_b)
    # Two empty tables still give one pair of empty chunks.
    common_offsets = np.union1d(offsets_a, offsets_b) if row_count_a else np.zeros(2, dtype=np.intp)
    slices_a = _split_chunks(chunks_a, offsets_a, common_offsets)
    slices_b = _split_chunks(chunks_b, offsets_b, common_offsets)
    return list(zip(slices_a, slices_b, strict=True))


def _broadcast_row_a(chunks_a: list[Any], chunks_b: list[Any]) -> list[ChunkPair]:
    """Pair the single row in `chunks_a` with each of `chunks_b`."""
    single_row = dask.delayed(concat)(chunks_a)
    return [(dask.delayed(_repeat_row)(single_row, chunk), chunk) for chunk in chunks_b]


def _broadcast_row_b(chunks_a: list[Any], chunks_b: list[Any]) -> list[ChunkPair]:
    """Pair each of `chunks_a` with the single row in `chunks_b`."""
    single_row = dask.delayed(concat)(chunks_b)
    return [(chunk, single_row) for chunk in chunks_a]


def _repeat_row(row: pd.DataFrame, chunk: pd.DataFrame) -> pd.DataFrame:
    """Repeat `row` on the index of `chunk`, so the output has that index even for one row."""
    return row.iloc[np.zeros(len(chunk), dtype=np.intp)].set_axis(chunk.index)


def _split_chunks(chunks: list[Any], offsets: Ints, new_offsets: Ints) -> list[Any]:
    """Slice delayed frames, which start at the row numbers `offsets`, at finer `new_offsets`."""
    slices = []
    for start, stop in pairwise(new_offsets):
        index = min(int(np.searchsorted(offsets, start, side="right")), len(chunks)) - 1
        slices.append(chunks[index].iloc[start - offsets[index] : stop - offsets[index]])
    return slices
