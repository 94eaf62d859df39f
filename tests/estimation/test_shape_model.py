"""The default fit where the shape of the noise depends on the predictors."""

import numpy as np
import pandas as pd
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

from pymode import load, modereg


def make_cells(rng, row_count):
    """Return four cells with mode 10, of which the last is wider and more skewed."""
    post, treated = rng.integers(2, size=(2, row_count))
    shape = np.where(post & treated, 3, 6)
    y = rng.gamma(shape, 10 / (shape - 1))
    return pd.DataFrame({"post": post, "treated": treated, "cell": 2 * post + treated, "y": y})


def test_shape_change_does_not_bias_interaction(rng):
    data = make_cells(rng, 8_000)
    result = modereg("y ~ post * treated", data)
    assert abs(result.tvalues["post:treated"]) < 2
    # One shape for all cells gives a spurious interaction on the same data.
    assert abs(result.update(skew="~ 1").tvalues["post:treated"]) > 3


def test_mode_correction_is_group_specific(rng):
    noise = stats.skewnorm(5)
    points = np.linspace(0, 1, 2_001)
    mode = points[noise.pdf(points).argmax()]
    group = rng.integers(2, size=25_000)
    skewed = 1.5 * (noise.rvs(len(group), random_state=rng) - mode)
    y = np.where(group, skewed, rng.normal(size=len(group)))
    result = modereg("y ~ g", {"g": group, "y": y})
    assert_allclose(result.predict({"g": [0, 1]}), 0, atol=0.07)


def test_saturated_model_is_invariant_to_factor_coding(rng):
    data = make_cells(rng, 4_000)
    crossed = modereg("y ~ post * treated", data)
    by_cell = modereg("y ~ 0 + C(cell)", data).t_test([1, -1, -1, 1])
    assert crossed.params["post:treated"] == pytest.approx(by_cell.effect.item(), abs=0.01)
    assert crossed.bse["post:treated"] == pytest.approx(by_cell.sd.item(), rel=0.01)


def test_constant_shape_has_least_squares_efficiency_under_normal_noise(rng):
    x = rng.random(3_000)
    data = {"x": x, "y": x + rng.normal(size=len(x))}
    least_squares_se = stats.linregress(x, data["y"]).stderr
    constant_shape = modereg("y ~ x", data, skew="~ 1")
    assert constant_shape.bse["x"] == pytest.approx(least_squares_se, rel=0.05)
    # The default also allows for a change of shape along x. The ratio varies between samples,
    # so benchmarks/calibration.py measures its mean.
    assert modereg("y ~ x", data).bse["x"] > 1.1 * least_squares_se
    assert constant_shape.settings["skew"] == "~ 1"
    assert_allclose(constant_shape.update().bse, constant_shape.bse)


def test_skew_formula_accepts_column_outside_mode_formula(rng, tmp_path):
    side = rng.choice([-1, 1], 3_000)
    x = rng.random(len(side))
    data = {"x": x, "side": side, "y": x + side * (rng.gamma(3, size=len(x)) - 2)}
    modereg("y ~ x", data, skew="~ side").save(tmp_path / "fit")
    result = load(tmp_path / "fit")
    assert result.predict({"x": [0.5]})[0] == pytest.approx(0.5, abs=0.15)
    limits = result.predict({"x": 0.5, "side": [-1, 1]}, "prediction", alpha=0.2)
    assert_allclose((limits.lower + limits.upper) / 2 - limits.fit, [-0.6, 0.6], atol=0.3)


@pytest.mark.parametrize("value", ["x", "~ offset(x)", None])
def test_invalid_skew_error_names_argument(linear_data, value):
    with pytest.raises(ValueError, match=r"^skew"):
        modereg("y ~ x", linear_data, skew=value)


def test_log_link_mode_accounts_for_cell_specific_scale(rng):
    data = make_cells(rng, 4_000)
    sigma = np.where(data.cell == 3, 0.9, 0.3)
    data["y"] = rng.lognormal(1 + sigma**2, sigma)
    assert_allclose(modereg("y ~ post * treated", data, link="log").fittedvalues, np.e, rtol=0.2)


@pytest.mark.slow
def test_logit_slope_is_unbiased_under_beta_noise(rng):
    x = rng.random(20_000)
    mode = expit(4 * x - 2)
    result = modereg("y ~ x", {"x": x, "y": rng.beta(1 + 6 * mode, 7 - 6 * mode)}, link="logit")
    assert abs(result.params["x"] - 4) < 2.5 * result.bse["x"] < 0.5


def test_opposite_skews_do_not_bias_group_effect(rng):
    g = rng.integers(2, size=6000)
    result = modereg("y ~ g", {"g": g, "y": (2 * g - 1) * (rng.gamma(3, size=6000) - 2)})
    assert result.conf_int().loc["g", 0] < 0 < result.conf_int().loc["g", 1]
    assert abs(result.params["g"]) < 0.5  # the means differ by 2
    assert "shape changes" in join_notes(result)
