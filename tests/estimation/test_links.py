"""Links and offsets, against known modes and a general-purpose optimizer."""

import numpy as np
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit

from pymode import modereg


def test_log_link_estimates_mode_rather_than_median(wage_data):
    result = modereg("y ~ x", wage_data, link="log")
    assert_allclose(result.params, [1, 1], atol=0.12)
    assert result.bse["x"] < 1.5 * 0.7 / np.sqrt(2000 / 12)
    assert_allclose(np.exp(result.predict(wage_data, which="linear")), result.predict(wage_data))
    ratios = result.tidy(exponentiate=True)
    log_ratios = result.tidy()
    assert_allclose(ratios[["estimate", "conf_low"]], np.exp(log_ratios[["estimate", "conf_low"]]))
    # A lognormal's peak half-width is approximately its mode times sinh(sd).
    assert_allclose(result.spread.predict() / result.predict(), 0.73, rtol=0.15)
    assert (result.predict(wage_data, "prediction", alpha=0.001).lower > 0).all()


def test_increasing_scale_lowers_mode_under_log_link(rng):
    x = rng.random(4000)
    y = rng.lognormal(x, np.sqrt(0.1 + 0.6 * x))
    assert_allclose(modereg("y ~ x", {"x": x, "y": y}, link="log").params, [-0.1, 0.4], atol=0.1)


def test_logit_link_estimates_beta_mode(rng):
    x = rng.random(3000)
    mode = expit(4 * x - 2)
    result = modereg("y ~ x", {"x": x, "y": rng.beta(1 + 12 * mode, 13 - 12 * mode)}, link="logit")
    assert_allclose(result.params, [-2, 4], atol=0.2)
    for interval in ("confidence", "prediction"):
        limits = result.predict(None, interval)[["lower", "upper"]]
        assert ((limits > 0) & (limits < 1)).all().all()


def test_peak_heights_are_compared_on_response_scale(rng):
    x = rng.random(1500)
    is_low = rng.random(1500) < 0.35
    y = np.exp(x + rng.normal(0, 0.1, 1500)) * np.where(is_low, 1, 6)
    assert_allclose(modereg("y ~ x", {"x": x, "y": y}, link="log").params, [0, 1], atol=0.06)


def test_log_link_estimates_negative_binomial_mode(rng):
    g = rng.integers(3, size=3000)
    distribution = stats.nbinom(6, 6 / (6 + np.array([4.3, 8, 14])[g]))
    result = modereg("y ~ C(g)", {"g": g, "y": distribution.rvs(random_state=rng)}, link="log")
    assert_allclose(result.predict({"g": [0, 1, 2]}), [3.1, 6.2, 11.2], rtol=0.15)


@pytest.mark.parametrize(("link", "inverse"), [("log", np.exp), ("logit", expit)])
def test_fixed_bandwidth_minimizes_objective_on_response_scale(rng, link, inverse):
    x, shift = rng.random((2, 400))
    y = inverse(x - shift - 1 + 0.3 * rng.standard_t(4, 400))

    def compute_objective(coef):
        return -np.mean(np.exp(-(((y - inverse(coef[0] + coef[1] * x - shift)) / 0.2) ** 2)))

    result = modereg(
        "y ~ x + offset(-shift)", {"x": x, "shift": shift, "y": y}, link=link, bandwidth=0.2
    )
    assert_allclose(result.params, minimize(compute_objective, [-1, 1], tol=1e-12).x, atol=1e-4)
    assert_allclose(result.bootstrap(300).bse, result.bse, rtol=0.3)


@pytest.mark.parametrize(
    ("link", "values", "message"),
    [("log", [-1, 2], "'pay' has 10 outside"), ("logit", [0.5, 2], "from 0 to 1"),
     ("logit", [0, 1], "logistic regression"), ("probit", [0.1, 0.2], "link must be one of")],
)  # fmt: skip
def test_response_outside_link_range_is_refused(link, values, message):
    with pytest.raises(ValueError, match=message):
        modereg("pay ~ 1", {"pay": values * 10}, link=link)


def test_log_link_fit_is_invariant_to_units_and_row_order(wage_data):
    wage_data = wage_data.assign(y=np.ceil(wage_data.y))
    result = modereg("y ~ x", wage_data, link="log")
    transformed = modereg(
        "y ~ x", wage_data.assign(y=wage_data.y * 1000).sample(frac=1, random_state=0), link="log"
    )
    assert_allclose(transformed.params - [np.log(1000), 0], result.params, atol=1e-5)
    assert transformed.bandwidth == pytest.approx(1000 * result.bandwidth, rel=1e-4)


def test_offset_term_and_argument_give_same_fit(wage_data):
    data = wage_data.assign(total=wage_data.y * wage_data.hours, logs=np.log(wage_data.hours))
    options = {"link": "log", "spread": "~ 1", "skew": "~ 1"}
    rate_result = modereg("y ~ x", data, **options)
    for formula, offset in [("x + offset(log(hours))", None), ("x", "logs"), ("x", data.logs)]:
        result = modereg(f"total ~ {formula}", data, offset=offset, **options)
        assert_allclose(result.params, rate_result.params, atol=1e-6)
        assert_allclose(
            result.predict(data.assign(offset=data.logs)), rate_result.predict() * data.hours
        )
    with pytest.raises(KeyError, match="'offset' is not in new"):
        result.predict(data)
    options = {"spread": "~ x", "skew": "~ x"}
    offset_result = modereg("y ~ x + offset(hours)", wage_data, **options)
    assert_allclose(offset_result.params, modereg("y - hours ~ x", wage_data, **options).params)


def test_censored_log_link_fit_is_accelerated_failure_time_model(wage_data, rng):
    censoring_times = rng.exponential(30, len(wage_data))
    data = wage_data.assign(
        y=np.minimum(wage_data.y, censoring_times), seen=wage_data.y <= censoring_times
    )
    assert_allclose(modereg("y ~ x", data, link="log", event="seen").params, [1, 1], atol=0.15)


def test_log_link_supports_weights_groups_and_lasso(wage_data, rng):
    sampled = wage_data[rng.random(len(wage_data)) < np.where(wage_data.y > 7, 1, 0.4)]
    weights = np.where(sampled.y > 7, 1, 2.5)
    result = modereg("y ~ x", sampled, link="log", weights=weights, groups=sampled.index // 5)
    assert (abs(result.params - 1) < 2.5 * result.bse).all()
    with_noise_columns = wage_data.assign(
        **{f"z{i}": rng.random(len(wage_data)) for i in range(10)}
    )
    lasso_params = modereg("y ~ .", with_noise_columns, link="log", penalty="l1").params
    assert list(lasso_params.index[lasso_params != 0]) == ["Intercept", "x"]
    assert lasso_params["x"] == pytest.approx(1, abs=0.25)


def test_mode_is_not_equivariant_under_log_transform(rng):
    data = {"y": rng.lognormal(0, 0.6, 5000)}
    logged = modereg("log(y) ~ 1", data)
    assert np.exp(logged.params.iloc[0]) == pytest.approx(1, abs=0.04)
    assert modereg("y ~ 1", data).params.iloc[0] == pytest.approx(np.exp(-0.36), abs=0.04)
    assert "mode of log(y)" in join_notes(logged)
