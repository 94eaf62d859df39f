"""Noiseless, constant and very small data sets."""

import numpy as np
import pytest
from helpers import check_reports
from numpy.testing import assert_allclose
from reference import compute_rmse

from pymode import modereg

BANDWIDTH_RULES = ["auto", "ccv", "theory"]


@pytest.mark.slow
@pytest.mark.parametrize("bandwidth_rule", [*BANDWIDTH_RULES, "plugin"])
@pytest.mark.parametrize("outlier", [0, 50])
def test_noiseless_line_is_recovered(bandwidth_rule, outlier):
    x = np.arange(30.0)
    data = {"x": x, "y": 1 + 2 * x + outlier * (x == 11)}
    result = check_reports(modereg("y ~ x", data, bandwidth=bandwidth_rule))
    assert_allclose(result.params, [1, 2], atol=1e-6)
    assert result.converged


@pytest.mark.slow
@pytest.mark.parametrize("outlier", [0, 50])
def test_noiseless_smooth_is_recovered(outlier):
    x = np.linspace(0, 1, 100)
    result = check_reports(
        modereg("y ~ s(x)", {"x": x, "y": np.sin(5 * x) + outlier * (x == x[40])})
    )
    assert_allclose(result.fittedvalues, np.sin(5 * x), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bandwidth_rule", BANDWIDTH_RULES)
@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x", "y ~ s(x)"])
@pytest.mark.parametrize("value", [0, 7.5])
def test_constant_response(linear_data, bandwidth_rule, formula, value):
    result = check_reports(modereg(formula, linear_data.assign(y=value), bandwidth=bandwidth_rule))
    assert_allclose(result.fittedvalues, value, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_fit_to_ten_rows_is_near_least_squares(linear_data, formula):
    result = check_reports(modereg(formula, linear_data[:10]))
    least_squares = np.polyval(
        np.polyfit(linear_data.x[:10], linear_data.y[:10], 1), linear_data.x[:10]
    )
    assert compute_rmse(result.fittedvalues, least_squares) < 0.15


def test_predictor_values_within_rounding_error_fit_as_ties(rng):
    x = np.where(rng.random(400) < 0.4, 0, rng.normal(0, 4000, 400))
    y = np.sin(x / 3000) + rng.normal(0, 0.2, 400)
    perturbed = modereg("y ~ s(x)", {"x": x + rng.normal(0, 1e-12, 400), "y": y}).predict()
    assert_allclose(perturbed, modereg("y ~ s(x)", {"x": x, "y": y}).predict(), atol=0.03)


def test_level_with_one_row_has_large_standard_error(additive_data):
    additive_data.loc[0, "g"] = "rare"
    result = modereg("y ~ x + s(z) + g", additive_data)
    assert result.resid[0] == pytest.approx(0, abs=0.2)
    assert result.bse["g[T.rare]"] > 0.15
