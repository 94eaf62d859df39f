"""BLAS thread limits, parallel execution and progress bars."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock, RLock
from typing import Any

from threadpoolctl import ThreadpoolController
lazy from joblib import Parallel, delayed, effective_n_jobs
lazy from tqdm import tqdm

BAR_DELAY_SECONDS = 2.0  # a job that finishes sooner shows no progress bar
TASKS_PER_WORKER = 8  # tasks per worker in one batch; the progress bar is updated between batches

_progress_bar: ContextVar[Any] = ContextVar("progress_bar", default=None)
_limiter_lock = Lock()
# A reference count: the limiter of the first running job, repeated once for each running job.
_active_limiters: list[Any] = []


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return the shared controller; creating one scans all loaded libraries."""
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the context, which may be nested or concurrent.

    One thread is faster on small matrices, and makes floating-point sums independent of `n_jobs`.
    """
    with _limiter_lock:
        is_first_job = not _active_limiters
        if is_first_job:
            limiter = _get_threadpool_controller().limit(limits=1, user_api="blas")
        else:
            limiter = _active_limiters[0]
        _active_limiters.append(limiter)
    try:
        yield
    finally:
        with _limiter_lock:
            _active_limiters.pop()
            # threadpoolctl may accept changes only from the thread that set the limit, so that
            # thread restores it too, as does the last job to finish.
            if is_first_job or not _active_limiters:
                # Only exiting the context releases OpenBLAS from this thread's control; after
                # restore_original_limits() alone, limits set by other threads are ignored.
                with limiter:
                    pass


@contextmanager
def run_job(label: str, progress: bool, step_count: int | None = None) -> Iterator[None]:
    """Run a job on one BLAS thread, with a progress bar that `update_progress` advances.

    Parameters
    ----------
    label
        The description beside the progress bar.
    progress
        Whether to show a bar. It appears only in a terminal or a notebook, and only after
        `BAR_DELAY_SECONDS`.
    step_count
        The total number of steps, if known.
    """
    is_notebook = "ipykernel" in sys.modules  # its stderr is interactive, but is not a TTY
    is_interactive = is_notebook or (sys.stderr is not None and sys.stderr.isatty())
    bar = None
    if progress and is_interactive:
        bar_class = _create_bar_class()
        bar = bar_class(
            desc=label, total=step_count, unit=" steps", delay=BAR_DELAY_SECONDS, leave=False
        )
    token = _progress_bar.set(bar)
    try:
        with limit_blas_threads():
            yield
    finally:
        _progress_bar.reset(token)
        if bar is not None:
            bar.close()


@cache
def _create_bar_class() -> Any:
    """Return a subclass of tqdm without its monitor thread or its multiprocessing lock.

    Creating that lock would fix the start method of `multiprocessing` for the whole process.
    """
    return type("ProgressBar", (tqdm,), {"monitor_interval": 0, "_lock": RLock()})


def update_progress() -> None:
    """Advance the progress bar of the running job, if it has one, by one step."""
    bar = _progress_bar.get()
    if bar is not None:
        bar.update()


def _run_task[Result](task: Callable[[Any], Result], item: Any) -> Result:
    """Call ``task(item)`` on one BLAS thread, with progress updates disabled."""
    token = _progress_bar.set(None)
    try:
        with limit_blas_threads():
            return task(item)
    finally:
        _progress_bar.reset(token)


def map_in_parallel[Result](
    task: Callable[[Any], Result], items: Sequence[Any], n_jobs: int, prefer: str = "threads"
) -> list[Result]:
    """Return ``[task(item) for item in items]`` through joblib, with one progress step per item.

    `n_jobs` and `prefer` are passed to `joblib.Parallel`. A task that runs mostly in Python, and
    not in NumPy, holds the GIL and should use ``prefer="processes"``.
    """
    results: list[Result] = []
    with Parallel(n_jobs=n_jobs, prefer=prefer) as pool:
        # Submit in batches, because not every joblib backend can return a generator of results.
        batch_size = 1 if n_jobs == 1 else TASKS_PER_WORKER * effective_n_jobs(n_jobs)
        for start in range(0, len(items), batch_size):
            batch = items[start : start + batch_size]
            for result in pool(delayed(_run_task)(task, item) for item in batch):
                results.append(result)
                update_progress()
    return results
