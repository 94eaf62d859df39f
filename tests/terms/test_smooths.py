"""Spline, kernel, periodic, tensor and by= smooths recover known functions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.slow
def test_smooth_recovers_narrow_dip_with_two_percent_of_rows(rng):
    x = rng.random(3_000)
    y = x - 6 * (np.abs(x - 0.4) < 0.01) + 0.2 * (rng.gamma(3, size=len(x)) - 2)
    predicted = modereg("y ~ s(x)", {"x": x, "y": y}).predict({"x": [0.2, 0.4, 0.6]})
    assert_allclose(predicted, [0.2, -5.6, 0.6], atol=1.5)


@pytest.mark.slow
def test_additive_model_recovers_each_term(additive_data):
    result = modereg("y ~ x + s(z) + s(w) + g", additive_data)
    terms = result.predict_terms()
    sine = np.sin(2 * np.pi * additive_data.z)
    assert_allclose(terms.sum(axis=1), result.fittedvalues)
    assert compute_rmse(terms["s(z)"], sine - sine.mean()) < 0.06
    assert terms["s(z)"].mean() == pytest.approx(0, abs=1e-8)
    assert result.params[["x", "g[T.b]", "g[T.c]"]].tolist() == pytest.approx([2, 1, 0], abs=0.12)
    assert result.smooth_table.edf["s(w)"] < 0.5
    assert result.smooth_table.pvalue["s(z)"] < 1e-6 < result.smooth_table.pvalue["s(w)"]


@pytest.mark.slow
def test_factor_by_adds_smooth_and_intercept_per_level(additive_data, rng):
    mode = np.where(additive_data.g == "a", 3 + np.sin(6 * additive_data.x), additive_data.x**2)
    result = modereg(
        "y ~ s(x, by=g)", additive_data.assign(y=mode + rng.normal(0, 0.1, len(additive_data)))
    )
    assert result.formula == "y ~ s(x, by=g) + g"
    assert len(result.smooth_table) == 3
    assert compute_rmse(result.fittedvalues, mode) < 0.04


def test_numeric_by_gives_varying_coefficient(additive_data, rng):
    mode = additive_data.z * (2 + np.sin(6 * additive_data.x))
    result = modereg(
        "y ~ s(x, by=z)", additive_data.assign(y=mode + rng.normal(0, 0.1, len(additive_data)))
    )
    assert compute_rmse(result.fittedvalues, mode) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, "gaussian"])
def test_skewed_predictor_with_proportional_noise(rng, kernel):
    x = rng.lognormal(0, 1.4, 1500)
    result = modereg("y ~ s(x)", {"x": x, "y": x**0.7 * rng.normal(1, 0.15, 1500)}, kernel=kernel)
    quantiles = np.quantile(x, [0.05, 0.3, 0.6, 0.9, 0.99])
    assert_allclose(result.predict({"x": quantiles}), quantiles**0.7, rtol=0.12)


@pytest.mark.parametrize("kernel", [None, "gaussian"])
def test_smooth_continues_trend_across_gap_and_beyond_range(rng, kernel):
    x = rng.permutation(np.r_[rng.uniform(0, 5, 500), rng.uniform(8, 10, 200)])
    y = 3 * x + 4 * np.tanh(2 * (x - 2)) + rng.normal(0, 0.3, 700)
    new_data = pd.DataFrame({"x": [4.0, 6.5, 10.5]})
    band = modereg("y ~ s(x)", {"x": x, "y": y}, kernel=kernel).predict(new_data, "confidence")
    assert_allclose(band.fit, 3 * new_data.x + 4, atol=1.5)
    assert (band.se[1:] > 2 * band.se[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, "gaussian"])
@pytest.mark.parametrize("sign", [1, -1])
def test_smooth_recovers_narrow_spike(rng, kernel, sign):
    x = rng.random(1500)
    y = x + sign * 6 * np.exp(-(((x - 0.3) / 0.015) ** 2)) + rng.normal(0, 0.25, 1500)
    result = modereg("y ~ s(x)", {"x": x, "y": y}, kernel=kernel)
    assert_allclose(result.predict({"x": [0.3, 0.7]}), [0.3 + sign * 6, 0.7], atol=0.7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "spline"),
        ({"kernel": "spline", "lam": 0}, "spline"),
        ({"kernel": "gaussian"}, "gaussian"),
        ({"lengthscale": 0.3}, "gaussian"),
        ({"lam": 1e-3}, "gaussian"),
        ({"penalty": "l2"}, "gaussian"),
    ],
)
def test_settings_report_smooth_basis(sine_data, options, kernel):
    result = modereg("y ~ s(x)", sine_data, **options)
    assert result.settings["kernel"] == kernel
    assert compute_rmse(result.fittedvalues, sine_data["mode"]) < 0.1


@pytest.mark.slow
def test_periodic_smooth_and_intervals_repeat(rng):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.uniform(0, 60, 800), "D")
    days = (dates - dates.min()) / pd.Timedelta(days=1)
    mode = np.sin(2 * np.pi * days) + np.cos(2 * np.pi * days / 7)
    data = pd.DataFrame({"t": dates, "y": rng.normal(mode, 0.2 * np.exp(np.sin(2 * np.pi * days)))})
    result = modereg("y ~ s(t, period=1) + s(t, period=7)", data)
    assert list(result.smooth_table.index) == ["s(t, period=1)", "s(t, period=7)"]
    assert compute_rmse(result.predict(), mode) < 0.05
    later = data.assign(t=data.t + pd.Timedelta(weeks=30))
    assert_allclose(
        result.predict(later, "prediction"), result.predict(data, "prediction"), atol=1e-6
    )


@pytest.mark.slow
def test_ti_tests_only_interaction(additive_data):
    formula = "y ~ s(x) + s(z) + ti(x, z) + g"
    assert modereg(formula, additive_data).smooth_table.pvalue["ti(x, z)"] > 0.05
    crossed = modereg(
        formula, additive_data.assign(y=additive_data.y + 3 * additive_data.x * additive_data.z)
    )
    assert crossed.smooth_table.pvalue["ti(x, z)"] < 1e-4
    expected = (
        3 * (additive_data.x - additive_data.x.mean()) * (additive_data.z - additive_data.z.mean())
    )
    assert compute_rmse(crossed.predict_terms()["ti(x, z)"], expected) < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(
    "term", ["s(z", "s(z, period=1", "s(z, kernel='matern32'", "te(x, z", "ti(x, z"]
)
def test_k_limits_basis_size(additive_data, term):
    result = modereg(f"y ~ {term}, k=4)", additive_data)
    assert result.dual_coef is not None
    assert 0 < int(result.summary().tables[2][1][4].data) <= 4
    assert result.smooth_table.edf.item() <= 4
