"""Factors and rounded predictors are stored as an index into a small basis."""

import tracemalloc

import numpy as np
import pandas as pd
import patsy
import pytest
from helpers import record_calls
from numpy.testing import assert_allclose

from pymode import modereg
from pymode.formula.dataset import prepare_dataset
from pymode.matrix.indexed import IndexedMatrix
from pymode.terms import smooth

ROW_COUNT = 6_000


@pytest.mark.parametrize(
    "right_side",
    ["C(a) * x", "C(a, Sum):C(b, Helmert) - 1", "bs(x, df=4):C(a) + z", "x:C(b):z:C(a)"],
)
def test_linear_columns_match_patsy(rng, right_side):
    data = pd.DataFrame(rng.random((ROW_COUNT, 3)), columns=list("xyz"))
    data = data.assign(a=rng.integers(30, size=ROW_COUNT), b=rng.integers(3, size=ROW_COUNT))
    dataset = prepare_dataset(f"y ~ {right_side}", data, {}, {}, {}, False)
    design_matrix = dataset.model_frame.build_linear_matrix(dataset.design.layout)
    assert isinstance(design_matrix, IndexedMatrix)
    assert_allclose(design_matrix.toarray(), patsy.dmatrix(right_side, data), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"groups": "cluster"}, {"dependence": "markov"}])
def test_peak_memory_is_below_dense_design_size(rng, options):
    row_count = 150_000
    level_count = 200
    data = pd.DataFrame(
        {"g": rng.integers(level_count, size=row_count), "x": rng.random(row_count)}
    )
    data = data.assign(
        y=data.x + data.g % 3 + rng.normal(size=row_count), cluster=data.index // 500
    )
    tracemalloc.start()
    result = modereg("y ~ x + C(g)", data, bandwidth=3.0, **options)
    result.predict(data, "confidence")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.5 * 8 * row_count * level_count
    assert result.params["x"] == pytest.approx(1, abs=0.05)


def has_row_indices(calls):
    """Return whether any call replaced a predictor by its distinct values and an index."""
    return any(row_indices is not None for _, (_, row_indices) in calls)


@pytest.mark.parametrize(
    "term", ["s(x)", "s(x, by=g)", "s(x, period=1)", "s(x, kernel='gaussian')"]
)
def test_indexed_storage_of_rounded_predictor_matches_dense_fit(rng, monkeypatch, term):
    x = rng.random(12_000).round(2)
    g = rng.choice(["a", "b"], 12_000)
    data = {"x": x, "g": g, "y": np.sin(4 * np.pi * x) + rng.gamma(3, 0.1, 12_000)}
    calls = record_calls(monkeypatch, smooth, smooth.deduplicate_points)
    actual = modereg(f"y ~ {term}", data).predict(None, "confidence")
    assert has_row_indices(calls)
    calls.clear()
    monkeypatch.setattr(smooth, "MAX_DISTINCT_VALUES", 0)
    expected = modereg(f"y ~ {term}", data).predict(None, "confidence")
    assert not has_row_indices(calls)
    assert ((actual.fit - expected.fit).abs() < 0.1 * expected.se).all()
    assert_allclose(actual.se, expected.se, rtol=0.02)
