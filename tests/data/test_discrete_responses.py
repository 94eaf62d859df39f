"""Rounded, count, rating, ordered and Boolean responses."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import check_reports
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_rmse
from scipy import stats

from pymode import modereg

BANDWIDTH_RULES = ["auto", "ccv", "theory"]


@pytest.mark.slow
@pytest.mark.parametrize("bandwidth_rule", BANDWIDTH_RULES)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_rounded_response_does_not_collapse_bandwidth(rng, bandwidth_rule, formula):
    x = rng.random(2000)
    data = {"x": x, "y": np.round(10 + 3 * x + rng.normal(0, 0.8, 2000))}
    result = check_reports(modereg(formula, data, bandwidth=bandwidth_rule))
    assert result.bandwidth > 1
    assert compute_rmse(result.predict(which="linear"), 10 + 3 * x) < 0.12


def test_rounded_response_with_binary_predictor(rng):
    g = rng.integers(2, size=2000)
    result = modereg("y ~ g", {"g": g, "y": np.round(3.2 + 0.6 * g + rng.normal(0, 0.6, 2000))})
    assert_allclose(result.params, [3.2, 0.6], atol=0.12)


def test_poisson_mode_increases_from_zero(rng):
    x = rng.random(3000)
    result = modereg("y ~ s(x)", {"x": x, "y": rng.poisson(np.exp(3 * x - 1))})
    assert compute_rmse(result.fittedvalues, np.floor(np.exp(3 * x - 1))) < 0.5


@pytest.mark.parametrize(
    "counts", [(837, 604, 380, 148, 31), (120, 240, 480, 1350, 810), (500, 150, 90, 160, 700)]
)
def test_rating_predicts_most_frequent_value(rng, counts):
    result = modereg("y ~ 1", {"y": rng.permutation(np.repeat([1, 2, 3, 4, 5], counts))})
    table = result.predict({"": [0]}, "confidence")
    assert_array_equal(table[["fit", "lower", "upper"]], 1 + np.argmax(counts))
    probabilities = result.get_distribution({"": [0]}).pmf([1, 2, 3, 4, 5])
    assert_allclose(probabilities, np.divide(counts, sum(counts)), atol=0.015)


def test_interval_spans_nearly_tied_values(rng):
    y = rng.permutation(np.repeat([1, 2, 3, 4, 5], [30, 205, 100, 195, 40]))
    table = modereg("y ~ 1", {"y": y}).predict({"": [0]}, "confidence")
    assert_array_equal(table[["lower", "upper"]], [[2, 4]])


def test_ordered_category_predicts_labels(rng):
    x = rng.random(800)
    labels = ["low", "middle", "high"]
    y = pd.cut(3 * x + rng.normal(0, 0.4, 800), [-9, 1, 2, 9], labels=labels)
    result = modereg("y ~ x", {"x": x, "y": y})
    new_data = {"x": [0.1, 0.5, 0.9, np.nan]}
    assert result.predict(new_data).tolist()[:3] == labels
    assert result.predict(new_data).isna().tolist() == [False, False, False, True]
    assert result.predict(new_data, "prediction").upper.cat.ordered
    distribution = result.get_distribution(new_data)
    assert distribution.median()[:3].tolist() == labels
    expected = stats.norm.cdf(1, 0.3, 0.4)
    assert distribution.pmf("low")[0] == pytest.approx(expected, abs=0.04)
    assert [tick.get_text() for tick in result.plot().get_yticklabels()] == labels
    assert pickle.loads(pickle.dumps(result)).fittedvalues.equals(result.fittedvalues)


def test_boolean_response_matches_probit_probabilities(rng):
    x = rng.random(2_000)
    result = modereg("y ~ x", {"x": x, "y": 3 * x - 1.5 + rng.normal(size=2_000) > 0})
    new_data = pd.DataFrame({"x": [0.1, 0.4, 0.9]})
    assert result.predict(new_data).tolist() == [False, False, True]
    assert_allclose(
        result.get_distribution(new_data).pmf(True), stats.norm.cdf(3 * new_data.x - 1.5), atol=0.04
    )
    assert result.pvalues["x"] < 1e-6
