"""A Dask frame gives the same fit as a pandas frame of the same rows."""

import os
import pickle
import threading
from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import DEFAULT_SUBSAMPLE_SIZE, record_calls, set_subsample_size
from numpy.testing import assert_allclose

import pymode
from pymode import modereg
from pymode.estimation.kernel_fit.streaming import ChunkStream

ROW_COUNT = 12_000


@pytest.fixture(autouse=True, scope="module")
def small_subsample():
    """Make `ROW_COUNT` rows exceed the subsample size, and use a scheduler that starts quickly."""
    with pytest.MonkeyPatch.context() as monkeypatch, dask.config.set(scheduler="synchronous"):
        set_subsample_size(monkeypatch, 4_000)
        yield


@pytest.fixture(scope="module")
def data():
    """Rows sorted by x, with a level of g that occurs only in the last partition."""
    rng = np.random.default_rng(5)
    x = np.sort(rng.random(ROW_COUNT))
    z = rng.gamma(2, size=ROW_COUNT)
    is_last = np.arange(ROW_COUNT) >= ROW_COUNT - 150
    g = np.where(is_last, "last", rng.choice(["a", "b"], ROW_COUNT))
    table = pd.DataFrame({"x": x, "z": z, "g": g, "k": rng.integers(60, size=ROW_COUNT)})
    mode = 5 + np.sin(5 * x) + 0.3 * z + (g == "b")
    table["y"] = mode + (0.2 + 0.2 * x) * (rng.gamma(4, size=ROW_COUNT) - 3)
    table["w"] = rng.choice([0, 1, 2, 3], ROW_COUNT)
    days = pd.to_timedelta(rng.integers(900, size=ROW_COUNT), "D")
    table["day"] = pd.Timestamp("2020-01-01") + days
    table.loc[rng.choice(ROW_COUNT, 40, replace=False), "z"] = np.nan
    return table


def make_partitioned(data):
    """Return a Dask frame with unequal partitions, of which the first and third are empty."""
    boundaries = [0, 0, 3_000, 3_000, 3_001, 9_000, len(data)]
    return dd.from_map(lambda bounds: data.iloc[bounds[0] : bounds[1]], [*pairwise(boundaries)])


@pytest.fixture(scope="module")
def result_pair(data):
    """The pandas and Dask fits of a response with a floor."""
    floored = data.assign(y=data.y.clip(lower=4.6))
    formula = "y ~ s(x) + z + g"
    return modereg(formula, floored), modereg(formula, make_partitioned(floored))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ s(x) + z + g", {"weights": "w"}),
        ("y ~ s(x, by=g) + z", {"link": "log"}),
        ("y ~ bs(x, df=6) + poly(z, 2) + standardize(day) + g", {"groups": "k"}),
        ("y ~ te(x, z) + C(center(z) > 0) + g + (1 | k)", {}),
        ("y ~ s(x, by=g)", {"bandwidth": 1.0, "lengthscale": 0.3, "lam": 1e-5}),
        ("y ~ s(x) + z | g", {"bandwidth": 1.0, "lengthscale": 0.3, "lam": 1e-5}),
    ],
)
def test_dask_fit_matches_pandas_fit(data, monkeypatch, formula, options):
    pandas_result = modereg(formula, data, **options)
    passes = record_calls(monkeypatch, ChunkStream, ChunkStream.reduce_chunks)
    dask_result = modereg(formula, make_partitioned(data), **options)
    assert any(call.args[0].source is not None for call in passes)  # not collected into memory
    assert dask_result.nobs == pandas_result.nobs
    assert (abs(dask_result.params - pandas_result.params) < 0.2 * pandas_result.bse).all()
    assert_allclose(dask_result.bse, pandas_result.bse, rtol=0.15)
    expected = pandas_result.predict(data, "confidence")
    actual = dask_result.predict(make_partitioned(data), "confidence").compute()
    assert actual.index.equals(data.index)
    assert (abs(actual.fit - expected.fit) / expected.se).quantile(0.99) < 0.2


@pytest.mark.slow
def test_row_outputs_are_lazy_and_match_pandas(result_pair):
    pandas_result, dask_result = result_pair
    for get_output in (
        lambda result: result.fittedvalues,
        lambda result: result.resid,
        lambda result: result.robustness_weights,
        lambda result: result.predict(interval="prediction").upper,
        lambda result: result.predict_terms()["s(x)"],
        lambda result: result.augment()[".lower"],
        lambda result: result.spread.predict(),
        lambda result: result.pile.predict(),
        lambda result: result.slopes("z").fit,
    ):
        lazy_output = get_output(dask_result)
        assert isinstance(lazy_output, dd.Series)
        actual = lazy_output.compute()
        expected = get_output(pandas_result)
        assert actual.name == expected.name
        assert list(actual.index) == list(expected.index)
        assert (actual - expected).abs().mean() < 0.02 * expected.abs().mean()


@pytest.mark.slow
def test_average_effects_match_pandas(result_pair):
    pandas_result, dask_result = result_pair
    for get_table in (lambda result: result.effects(by="g"), lambda result: result.adjusted("g")):
        actual = get_table(dask_result)
        expected = get_table(pandas_result)
        assert (abs(actual.estimate - expected.estimate) < 0.2 * expected.std_error).all()
        assert_allclose(actual.std_error, expected.std_error, rtol=0.25)


@pytest.mark.slow
def test_reports_work_and_saved_file_has_no_rows(result_pair, data, tmp_path):
    _, result = result_pair
    assert "Dropped (missing): 40" in " ".join(result.summary().as_text().split())
    assert result.plot("x").has_data()
    assert result.plot_terms().axes
    assert result.plot_diagnostics().axes
    result.save(tmp_path / "fit")
    for restored in (pymode.load(tmp_path / "fit"), pickle.loads(pickle.dumps(result))):
        assert restored.summary().as_text() == result.summary().as_text()
        assert_allclose(restored.predict(data), result.predict(data))
        with pytest.raises(ValueError, match="from a Dask frame"):
            restored.resid  # noqa: B018
    for name in ("bootstrap", "dependence_diagnostics"):
        with pytest.raises(ValueError, match=rf"{name}\(\) needs all the rows"):
            getattr(result, name)()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"censoring_strata": "w"}, "censoring_strata= needs all the rows"),
        ("y ~ x", {"time": "day"}, "time= needs all the rows"),
        ("y ~ x", {"bandwidth": "ccv"}, 'bandwidth="ccv" needs all the rows'),
        ("y ~ x", {"weights": np.ones(ROW_COUNT)}, "weights= must be the name of a column"),
        ("y ~ x + z", {"missing": "raise"}, "'z' in 40 row"),
        ("y ~ I(x - x.mean())", {}, "depends on the other rows"),
        ("y ~ log(k)", {}, r"log\(k\) is infinite"),
    ],
)
def test_unsupported_input_error_names_cause(data, formula, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        modereg(formula, make_partitioned(data), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("I(y - y.mean()) ~ x", {}),
        ("y.rank() ~ x", {}),
        ("center(y / y.max()) ~ x", {}),
        ("y.clip(upper=y.quantile(0.99)) ~ x", {}),
        ("np.where(y > y.quantile(0.999), 6, y) ~ x", {}),
        ("y ~ x.clip(upper=x.quantile(0.99))", {}),
        ("y ~ x + offset(z.clip(upper=z.quantile(0.99)))", {}),
        ("y ~ x", {"spread": "~ z.clip(upper=z.quantile(0.99))"}),
    ],
)
def test_row_dependent_expression_is_refused(data, formula, options):
    with pytest.raises(ValueError, match="depends on the other rows"):
        modereg(formula, make_partitioned(data), **options)


@pytest.mark.slow
def test_stateful_response_uses_all_partitions(data):
    expected = modereg("center(y) ~ x", data)
    actual = modereg("center(y) ~ x", make_partitioned(data))
    assert (abs(actual.params - expected.params) < 0.2 * expected.bse).all()


@pytest.mark.slow
def test_in_memory_response_is_not_reevaluated_on_subsample(data):
    expected = modereg("ranks ~ x", data.assign(ranks=data.y.rank()))
    assert_allclose(modereg("y.rank() ~ x", data).params, expected.params)


@pytest.mark.slow
def test_fit_survives_worker_failure(data, tmp_path, monkeypatch):
    set_subsample_size(monkeypatch, DEFAULT_SUBSAMPLE_SIZE)  # patches do not reach the workers
    copies = [data.assign(y=data.y + 1e-3 * index) for index in range(9)]
    large_data = pd.concat(copies, ignore_index=True)
    large_data["x"] += np.random.default_rng(0).normal(0, 1e-3, len(large_data))
    large_data.to_parquet(tmp_path / "rows")
    partition_count = 4
    partition_size = len(large_data) // partition_count

    def read_partition(index, directory=str(tmp_path)):
        """Log one byte for each read, and kill the worker at the 15th."""
        with open(f"{directory}/reads", "a") as log:
            log.write(".")
            if log.tell() == 15 and threading.current_thread() is not threading.main_thread():
                log.flush()
                os._exit(1)
        start = index * partition_size
        return pd.read_parquet(f"{directory}/rows").iloc[start : start + partition_size]

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        initial_workers = set(client.nthreads())
        dask_frame = dd.from_map(read_partition, range(partition_count), meta=large_data[:0])
        result = modereg("y ~ s(x) + z + g", dask_frame)
        assert initial_workers - set(client.nthreads())
    read_count = (tmp_path / "reads").stat().st_size
    assert read_count <= 11 * partition_count  # ten passes, and one repeated after the failure
    expected = modereg("y ~ s(x) + z + g", dd.from_pandas(large_data, chunksize=partition_size))
    assert_allclose(result.params, expected.params, atol=1e-6)
