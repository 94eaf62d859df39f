"""Responses with point masses: zero inflation, floors and caps."""

import numpy as np
import pandas as pd
import pytest
from helpers import check_reports, join_notes
from numpy.testing import assert_allclose
from reference import fit_tobit

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
@pytest.mark.parametrize("zero_probability", [0.3, 0.7])
def test_zero_inflated_response_has_mode_zero(linear_data, rng, formula, zero_probability):
    y = np.where(rng.random(300) < zero_probability, 0, rng.gamma(3, 1 + linear_data.x))
    result = check_reports(modereg(formula, linear_data.assign(y=y)))
    assert_allclose(result.fittedvalues, 0, atol=1e-4)
    assert "point mass" in join_notes(result)


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_zero_inflated_and_geometric_counts_have_mode_zero(rng, formula):
    x = rng.random(3000)
    for y in ((rng.random(3000) > 0.3) * rng.poisson(4 + 2 * x), rng.geometric(0.4 - x / 10) - 1):
        assert_allclose(modereg(formula, {"x": x, "y": y}).fittedvalues, 0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1e-6, 1, 100])
@pytest.mark.parametrize("capped_fraction", [0, 0.01, 0.08])
@pytest.mark.parametrize("slope", [0, 20_000])
def test_fine_rounding_and_small_cap_do_not_bias_mode(rng, step, capped_fraction, slope):
    x = rng.random(5000)
    y = (22_000 + slope * x + rng.gamma(3, 4000, 5000)) // step * step
    result = modereg("y ~ x", {"x": x, "y": y.clip(max=np.quantile(y, 1 - capped_fraction))})
    assert_allclose(result.params, [30_000, slope], atol=1200)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bandwidth": 3.0}])
def test_any_zeros_form_point_mass_under_log_link(wage_data, rng, options):
    two_zeros_result = modereg(
        "y ~ x", wage_data.assign(y=wage_data.y * (wage_data.index > 1)), link="log", **options
    )
    assert two_zeros_result.pile.value == 0
    one_zero_data = wage_data.assign(y=wage_data.y * (wage_data.index > 1))[1:]
    assert_allclose(
        two_zeros_result.params,
        modereg("y ~ x", one_zero_data, link="log", **options).params,
        atol=0.01,
    )
    no_zeros_result = modereg("y ~ x", wage_data[2:], link="log", **options)
    assert (abs(two_zeros_result.params - no_zeros_result.params) < no_zeros_result.bse).all()
    inflated_data = wage_data.assign(y=wage_data.y * (rng.random(2000) < wage_data.x))
    result = modereg("y ~ x", inflated_data, link="log", **options)
    assert list(result.predict({"x": [0.2, 0.97]}) > 0) == [False, True]
    assert_allclose(result.pile.predict({"x": [0.3, 0.7]}), [0.7, 0.3], atol=0.06)
    assert_allclose(np.exp(result.predict_terms().sum(axis=1)), result.fittedvalues)


def test_both_limits_are_point_masses_under_logit_link(rng):
    x = rng.random(1000)
    y = (1.6 * x - 0.3 + rng.normal(0, 0.1, 1000)).clip(0, 1)
    result = modereg("y ~ x", {"x": x, "y": y}, link="logit")
    assert {result.pile.value, result.pile.next.value} == {0, 1}
    assert_allclose(result.predict({"x": [0.03, 0.5, 0.97]}), [0, 0.5, 1], atol=0.03)


def test_steep_point_mass_probability_matches_poisson_formula():
    rng = np.random.default_rng(0)
    x = rng.random(800)
    result = modereg("y ~ x", {"x": x, "y": rng.poisson(12 * x)}, link="log")
    points = np.array([0.04, 0.2, 0.6])
    assert_allclose(result.pile.predict({"x": points}), np.exp(-12 * points), atol=0.15)
    assert (result.predict({"x": np.linspace(0.2, 0.99)}) > 0).all()


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_point_mass_is_predicted_only_when_most_likely(rng, formula):
    x = rng.random(2000)
    y = np.where(rng.random(2000) < 0.85 - 0.8 * x, 0, rng.normal(5 + 2 * x, 0.5))
    result = modereg(formula, {"x": x, "y": y})
    new_data = pd.DataFrame({"x": [0.2, 0.95]})
    assert_allclose(result.predict(new_data), [0, 6.9], atol=0.2)
    assert_allclose(result.pile.predict(new_data), 0.85 - 0.8 * new_data.x, atol=0.07)
    assert_allclose(result.predict_terms(new_data).sum(axis=1), result.predict(new_data), atol=1e-9)
    assert (result.pile.value, result.pile.next) == (0, None)
    assert result.contrast(new_data, new_data).to_numpy().tolist() == [[0, 0, 0, 0, 1]] * 2
    assert y.size == result.nobs
    limits = result.predict(interval="prediction")
    assert ((limits.lower <= y) & (y <= limits.upper)).mean() == pytest.approx(0.96, abs=0.02)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("cap", [4, np.inf])
def test_slope_with_floor_or_cap_matches_tobit(rng, sign, cap):
    x = rng.random(800)
    y = rng.normal(8 * x - 3).clip(0, cap)
    result = modereg("y ~ x", {"x": x, "y": sign * y})
    tobit = fit_tobit(x, y, lower=0, upper=cap)
    # Least squares, which ignores the limits, gives a slope under 6.
    assert sign * result.params["x"] == pytest.approx(tobit.slope, abs=0.4)
    # With Tobit's assumption of constant scale and shape, the two estimators should agree.
    constrained = result.update(spread="~ 1", skew="~ 1")
    assert sign * constrained.params["x"] == pytest.approx(tobit.slope, abs=0.5 * tobit.slope_se)
    assert constrained.bse["x"] == pytest.approx(tobit.slope_se, rel=0.15)


@pytest.mark.parametrize("kernel", [None, "gaussian"])
def test_band_is_clipped_to_floor_and_cap(rng, kernel):
    x = rng.random(1500)
    result = modereg(
        "y ~ s(x)", {"x": x, "y": rng.normal(160 * x - 30, 6).clip(0, 100)}, kernel=kernel
    )
    band = result.predict({"x": np.linspace(-0.2, 1.2, 57)}, "confidence")
    assert (band.lower.min(), band.upper.max()) == (0, 100)
    assert_allclose(result.predict({"x": [0.05, 0.5, 0.95]}), [0, 50, 100], atol=2)
    assert {result.pile.value, result.pile.next.value} == {0, 100}


@pytest.mark.parametrize(("level_count", "link"), [(20, "identity"), (20, "log"), (220, "log")])
def test_level_entirely_at_point_mass_predicts_point_mass(rng, level_count, link):
    firm = np.repeat(np.arange(level_count), 12)
    x = rng.random(len(firm))
    data = pd.DataFrame({"firm": firm, "x": x, "y": rng.normal(5 + x, 0.3) * (firm != 5)})
    result = modereg("y ~ x | firm", data, link=link)
    assert result.predict({"x": 0.5, "firm": 5})[0] == 0
    assert result.effects("x").estimate[0] == pytest.approx(1, abs=0.25)
    assert np.isfinite(result.llf)
