"""The default fit where the scale of the noise depends on the predictors."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import pymode
from pymode import load, modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


def test_scale_is_estimated_per_group(rng):
    size = np.repeat([1.0, 30.0, 900.0], 400)
    result = modereg("y ~ C(size)", {"size": size, "y": size * rng.normal(5, 1, 1200)})
    new_data = pd.DataFrame({"size": [1.0, 30.0, 900.0]})
    assert_allclose(result.spread.predict(new_data), new_data["size"], rtol=0.2)
    assert_allclose(result.predict(new_data), 5 * new_data["size"], rtol=0.05)
    assert (result.robustness_weights.groupby(size).mean() > 0.7).all()


def test_spread_formula_is_estimated_reproduced_and_saved(additive_data, rng, tmp_path):
    data = additive_data.assign(
        y=1 + additive_data.x + 0.1 * np.exp(3 * additive_data.w) * rng.normal(size=400)
    )
    result = modereg("y ~ x", data, spread="~ w", skew="~ 1")
    assert abs(result.spread.params["w"] - 3) < 3 * result.spread.bse["w"] < 1
    constant_scale = modereg("y ~ x", data, spread="~ 1", skew="~ 1")
    assert result.bse["x"] < 0.7 * constant_scale.bse["x"]
    assert result.spread.predict({"w": [0.5, None]}).isna().tolist() == [False, True]
    assert np.ptp(constant_scale.spread.predict()) == 0
    assert_allclose(modereg("y ~ x", data, **result.settings).params, result.params)
    assert np.isfinite(result.predict({"x": [0.5]}, "confidence")).all().all()
    result.save(tmp_path / "fit", data=False)
    assert_allclose(pymode.load(tmp_path / "fit").spread.predict(data), result.spread.predict())


@pytest.mark.slow
def test_confidence_prediction_does_not_require_spread_columns(additive_data, rng):
    count_result = modereg(
        "y ~ x", additive_data.assign(y=rng.poisson(6 * additive_data.x)), spread="~ z"
    )
    assert_allclose(count_result.predict({"x": [0.02, 0.9]}), [0, 5], atol=0.8)
    data = additive_data.assign(y=3 * (rng.random(400) < 0.48) + rng.normal(0, 0.2, 400))
    assert modereg("y ~ 1", data, spread="~ z").plot(mean=True).has_data()
    band = modereg("y ~ x", data, spread="~ z").predict({"x": [0.5]}, "confidence")
    assert band.upper[0] - band.lower[0] > 2.5


def test_standard_error_follows_hundredfold_scale_change(rng):
    x = rng.random(5000)
    y = np.sin(5 * x) + np.exp(5 * x - 3) * (rng.gamma(3, size=5000) - 2)
    band = modereg("y ~ s(x)", {"x": x, "y": y}).predict({"x": [0.1, 0.9]}, "confidence")
    assert (np.abs(band.fit - np.sin([0.5, 4.5])) < 3 * band.se).all()
    assert 10 * band.se[0] < band.se[1] < 1


@pytest.mark.parametrize(("right_side", "curvature"), [("x", 0), ("poly(x, 2)", 0.05)])
def test_proportional_noise_in_long_tail_is_not_treated_as_outliers(
    rng, tmp_path, right_side, curvature
):
    x = rng.lognormal(0, 1.5, 3000)
    mode = 1 + x + curvature * x**2
    y = mode * (0.7 + 0.15 * rng.gamma(3, size=3000))
    result = modereg(f"y ~ {right_side}", {"x": x, "y": y})
    band = result.predict(interval="confidence")
    assert (np.abs(band.fit - mode) < 3 * band.se).all()
    assert (band.se / mode).median() < 0.03
    result.save(tmp_path / "fit", data=False)
    peak_scales = load(tmp_path / "fit").spread.predict({"x": [1, 30]})
    expected_ratio = (31 + 900 * curvature) / (2 + curvature)
    assert peak_scales[1] / peak_scales[0] == pytest.approx(expected_ratio, rel=0.4)


def test_scale_does_not_collapse_at_remote_row(rng):
    x = rng.lognormal(0, 1.5, 1000)
    y = rng.normal(2 * x, 0.3 * x)
    # A remote row with no noise invites a scale near zero, which would give it all the weight.
    x[0] = 5 * x.max()
    y[0] = 2 * x[0]
    result = modereg("y ~ x", {"x": x, "y": y}, skew="~ 1")
    weighted_least_squares = sm.WLS(y, sm.add_constant(x), weights=x**-2).fit()
    assert 0.8 < result.bse["x"] / weighted_least_squares.bse[1] < 3
