"""Right-censored responses, against Kaplan-Meier, Tobit and known modes."""

import numpy as np
import pandas as pd
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_kaplan_meier_mean, compute_rmse, fit_tobit
from scipy import stats

from pymode import modereg


def censor_at(data, limit):
    return data.assign(y=np.minimum(data.y, limit), seen=data.y <= limit)


def test_kaplan_meier_weights_count_events_before_tied_censorings():
    # The survival curve drops by 1/5, 1/5, 3/10 and 3/10 at the times 1, 2, 3 and 5.
    data = {"y": [1, 2, 2, 3, 5], "seen": [1, 1, 0, 1, 1]}
    result = modereg("y ~ 1", data, event="seen", bandwidth=1e6)
    assert result.params.iloc[0] == pytest.approx(0.2 + 0.4 + 0.9 + 1.5)


def test_fit_is_unchanged_when_every_event_is_observed(linear_data):
    result = modereg("y ~ x", linear_data, event=np.ones(300))
    pd.testing.assert_frame_equal(result.tidy(), modereg("y ~ x", linear_data).tidy())


def test_standard_error_of_kaplan_meier_mean_matches_greenwood_formula(rng):
    """With a very wide bandwidth, the estimate is the mean of the Kaplan-Meier curve."""
    data = censor_at(pd.DataFrame({"y": rng.uniform(5, 10, 1_000)}), rng.uniform(0, 16, 1_000))
    result = modereg("y ~ 1", data, event="seen", bandwidth=1e4, dependence="none")
    expected_mean, expected_se = compute_kaplan_meier_mean(data.y, data.seen)
    assert result.params.item() == pytest.approx(expected_mean, abs=0.1 * expected_se)
    assert result.bse.item() == pytest.approx(expected_se, rel=0.02)
    assert result.bootstrap().bse.item() == pytest.approx(result.bse.item(), rel=0.12)


def test_smooth_recovers_mode_under_censoring(rng):
    x = rng.random(3000)
    mode = 6 + 2 * np.sin(6 * x)
    data = pd.DataFrame({"x": x, "y": mode + rng.gamma(4, 0.7, 3000) - 2.1})
    result = modereg("y ~ s(x)", censor_at(data, rng.exponential(18, 3000)), event="seen")
    assert compute_rmse(result.fittedvalues, mode) < 0.2


@pytest.mark.slow
def test_group_specific_censoring_does_not_bias_group_effect(rng):
    data = pd.DataFrame({"g": rng.choice(["a", "b"], 6000), "y": rng.gamma(4, 2, 6000)})
    data = censor_at(data, np.where(data.g == "a", np.inf, rng.exponential(9, 6000)))
    stratified = modereg("y ~ g", data, event="seen", bandwidth=3)
    assert abs(stratified.params.iloc[1]) < 0.45
    assert_allclose(modereg("y ~ g", data, event="seen").params, [6, 0], atol=0.45)
    assert "within 2 strata of g" in join_notes(stratified)
    assert_allclose(stratified.update(censoring_strata="g").params, stratified.params)
    pooled = stratified.update(censoring_strata=np.zeros(6000))
    assert pooled.params.iloc[1] < -1


def test_kernel_fit_reports_end_of_follow_up(rng):
    data = censor_at(pd.DataFrame({"y": rng.gamma(4, 2, 1000)}), 7)
    notes = join_notes(modereg("y ~ 1", data, event="seen", bandwidth=2))
    assert "near the end of follow-up" in notes
    assert "beyond the end of follow-up" in notes


def test_censored_fit_matches_tobit(rng):
    x = rng.random(3_000)
    latent = 1 + 4 * x + rng.normal(size=len(x))
    data = {"x": x, "y": latent.clip(max=4), "is_observed": latent < 4}
    tobit = fit_tobit(x, data["y"], lower=-np.inf, upper=4)
    result = modereg("Surv(y, is_observed) ~ x", data, spread="~ 1", skew="~ 1")
    assert result.params["x"] == pytest.approx(tobit.slope, abs=0.5 * result.bse["x"])
    assert result.bse["x"] == pytest.approx(tobit.slope_se, rel=0.1)
    assert result.llf == pytest.approx(tobit.llf, abs=5)


def test_prediction_limit_is_infinite_beyond_follow_up(rng):
    lifetime = rng.gamma(3, size=2_000)
    result = modereg(
        "Surv(y, is_observed) ~ 1", {"y": lifetime.clip(max=4), "is_observed": lifetime < 4}
    )
    wide = result.predict({"": [0]}, "prediction", 0.05).iloc[0]
    narrow = result.predict({"": [0]}, "prediction", 0.6).iloc[0]
    assert wide.lower >= 0
    assert wide.upper == np.inf
    assert np.ptp(stats.gamma(3).cdf([narrow.lower, narrow.upper])) == pytest.approx(0.4, abs=0.04)


def test_duration_is_not_predicted_below_zero(rng):
    x = rng.random(500)
    data = {"x": x, "y": 1 + 5 * x + rng.gamma(4, 0.2, 500), "is_observed": rng.random(500) < 0.9}
    with pytest.warns(UserWarning, match="outside the range"):
        table = modereg("y ~ x", data, event="is_observed").predict({"x": [-2]}, "prediction")
    assert_array_equal(table[["fit", "lower"]], 0)


@pytest.mark.parametrize("max_entry", [0.0, 0.5])
@pytest.mark.parametrize("weibull_shape", [0.7, 1.0])
def test_duration_with_decreasing_density_has_true_survival_curve(rng, weibull_shape, max_entry):
    lifetime = rng.weibull(weibull_shape, 800)
    entry = rng.uniform(0, max_entry, 800)
    time = np.minimum(lifetime, entry + rng.uniform(0, 6, 800))
    data = pd.DataFrame({"entry": entry, "time": time, "died": time == lifetime})
    data = data.assign(x=rng.random(800)).query("time > entry")
    response = "Surv(entry, time, died)" if max_entry else "Surv(time, died)"
    result = modereg(f"{response} ~ x", data)
    times = np.array([0.3, 0.6, 1.0, 2.0, 3.0])
    actual = result.get_distribution({"x": [0.5]}).sf(times[:, None])[:, 0]
    expected = stats.weibull_min(weibull_shape).sf(times)
    assert_allclose(actual / actual[0], expected / expected[0], atol=0.08)
    assert 0 <= result.predict({"x": [0.5]}, which="linear").iloc[0] < 0.4
