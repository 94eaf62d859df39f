"""Workers, threads, progress bars and lazy imports."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

from pymode import modereg, runtime
from pymode.solver import irls


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.slow
def test_dask_backend_gives_same_bootstrap_draws(sine_data):
    result = modereg("y ~ s(x)", sine_data, bandwidth="ccv")
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster), joblib.parallel_config("dask"), get_task_stream() as tasks:
        parallel_result = modereg("y ~ s(x)", sine_data, bandwidth="ccv", n_jobs=-1)
        draws = parallel_result.bootstrap().draws
    assert_allclose(draws, result.bootstrap().draws, rtol=1e-12)
    assert len(tasks.data) > 2  # the scheduler decides which worker runs each task


@pytest.mark.parametrize(
    ("stream", "delay", "progress", "is_shown"),
    [
        (FakeTerminal, 0, True, True),
        (FakeTerminal, 1e3, True, False),
        (FakeTerminal, 0, False, False),
        (io.StringIO, 0, True, False),
    ],
)
def test_progress_bar_requires_terminal_delay_and_progress_flag(
    sine_data, monkeypatch, stream, delay, progress, is_shown
):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(runtime, "BAR_DELAY_SECONDS", delay)
    modereg("y ~ s(x)", sine_data, progress=progress)
    assert ("modereg" in sys.stderr.getvalue()) == is_shown


def test_interrupt_restores_blas_threads(sine_data, monkeypatch):
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def raise_interrupt():
        counts_during_fit.update(get_blas_thread_counts())
        raise KeyboardInterrupt

    counts_during_fit = set()
    monkeypatch.setattr(irls, irls.update_progress.__name__, raise_interrupt)
    with threadpool_limits(2):
        counts_before_fit = get_blas_thread_counts()
        with pytest.raises(KeyboardInterrupt):
            modereg("y ~ s(x)", sine_data)
        assert counts_during_fit == {1}
        assert get_blas_thread_counts() == counts_before_fit


@pytest.mark.slow
def test_import_does_not_load_heavy_libraries():
    code = "import sys, pymode; print({'matplotlib', 'statsmodels', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_fit_on_worker_thread_does_not_pin_blas_limits(linear_data):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(modereg, "y ~ x", linear_data).result()
        for limit in (1, 2):  # the worker thread is still alive
            with threadpool_limits(limit, user_api="blas"):
                pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
                assert {pool["num_threads"] for pool in pools} == {limit}


@pytest.mark.slow
def test_bootstrap_draws_are_invariant_to_joblib_backend(linear_data):
    result = modereg("y ~ x", linear_data)
    for backend in ("multiprocessing", "threading"):
        with joblib.parallel_config(backend):
            assert_allclose(result.bootstrap(30, n_jobs=2).draws, result.bootstrap(30).draws)


def test_overlapping_jobs_restore_blas_threads():
    with threadpool_limits(2):
        before = threadpool_info()
        jobs = [runtime.limit_blas_threads() for _ in range(2)]
        for job in jobs:
            job.__enter__()
        assert threadpool_info() != before
        for job in jobs:
            job.__exit__(None, None, None)
        assert threadpool_info() == before


@pytest.mark.slow
def test_progress_bar_has_no_side_effects_and_tolerates_missing_stderr():
    code = """
import multiprocessing, sys, threading, pymode
data = pymode.datasets.make_paper_example()
sys.stderr.isatty = lambda: True
pymode.modereg("y ~ x", data)
original_stderr = sys.stderr
sys.stderr = None
pymode.modereg("y ~ x", data)
sys.stderr = original_stderr
multiprocessing.set_start_method("spawn")
print(threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "1"


def test_fit_and_bootstrap_are_invariant_to_n_jobs(sine_data):
    serial = modereg("y ~ s(x)", sine_data, bandwidth="ccv", n_jobs=1)
    parallel = modereg("y ~ s(x)", sine_data, bandwidth="ccv", n_jobs=2)
    assert_array_equal(parallel.fittedvalues, serial.fittedvalues)
    assert_array_equal(parallel.bootstrap().draws, serial.bootstrap().draws)
