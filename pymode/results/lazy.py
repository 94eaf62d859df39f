"""Lazy per-row results for Dask frames, which are computed one partition at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
lazy from dask.dataframe.dispatch import make_meta

from pymode.formula.dask_source import OpaqueTask, read_partition
from pymode.formula.dataset import DatasetReader
from pymode.formula.frames import is_partitioned
from pymode.inference.fitted import FittedModel, HasFittedModel

type PartitionTask[Result] = Callable[[Result, Any], pd.Series | pd.DataFrame]


def is_lazy(fit: FittedModel, new: Any = None) -> bool:
    """Return whether `new` is a Dask frame or, if it is None, whether the fitted data are."""
    return bool(fit.partitions) if new is None else is_partitioned(new)


def map_partitions[Result: HasFittedModel](
    result: Result, new: Any, task: PartitionTask[Result]
) -> Any:
    """Return the Dask collection that applies `task` to each partition.

    Parameters
    ----------
    result
        An object whose class can be constructed from a `FittedModel` alone. Each worker constructs
        one from a copy of the fit that has no rows.
    new : Dask DataFrame or None
        New data, or None for the fitted Dask frame.
    task : callable
        Called as ``task(result, partition)`` for new data. For the fitted data it is called as
        ``task(result, None)``, with a result whose fitted rows are those of the partition.

    Returns
    -------
    Dask Series or DataFrame
    """
    result_class: Any = type(result)
    fit = result._fit
    if new is not None:
        run_task = partial(_run_on_new_rows, result_class, fit.portable_copy, task)
        return new.map_partitions(
            _run_partition, OpaqueTask(run_task), meta=run_task(make_meta(new))
        )
    source = fit.partitions
    assert source
    # Dask needs the output's columns and dtypes in advance, so the task is run on one row.
    single_row_fit = fit.portable_copy.with_rows(fit.training.data.take(slice(1)))
    meta = task(result_class(single_row_fit), None).iloc[:0]
    meta.index = make_meta(source.frame).index
    run_task = partial(
        _run_on_fitted_rows, result_class, fit.portable_copy, source.reader, task, meta
    )
    return source.frame.map_partitions(_run_partition, OpaqueTask(run_task), meta=meta)


def _run_partition(partition: pd.DataFrame, opaque_task: OpaqueTask) -> Any:
    return opaque_task.run_task(partition)


def _run_on_new_rows(
    result_class: Any, fit: FittedModel, task: PartitionTask[Any], partition: pd.DataFrame
) -> Any:
    return task(result_class(fit), partition)


def _run_on_fitted_rows(
    result_class: Any,
    fit: FittedModel,
    reader: DatasetReader,
    task: PartitionTask[Any],
    meta: Any,
    partition: pd.DataFrame,
) -> Any:
    """Run `task` on the complete rows of `partition`; return the empty `meta` if it has none."""
    data = read_partition(reader, partition)
    return meta if data is None else task(result_class(fit.with_rows(data)), None)
