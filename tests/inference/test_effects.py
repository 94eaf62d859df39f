"""Effects, against finite differences of `predict` and against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from pymode import modereg


@pytest.fixture
def age_data(rng):
    """Integer ages, so that many rows lie exactly at a jump or a kink."""
    data = pd.DataFrame({"age": rng.integers(20, 70, 400)})
    return data.assign(y=0.05 * data.age + 2 * (data.age >= 45) + rng.normal(0, 0.3, 400))


@pytest.mark.slow
@pytest.mark.parametrize("link", ["identity", "log"])
@pytest.mark.parametrize(
    "right_side",
    ["x * g + I(x^2) + log(z)", "s(x, by=g) + te(x, z) + offset(z)", "poly(x, 2) + g + (z | k)"],
)
def test_effects_are_weighted_averages_of_predictions(additive_data, right_side, link):
    additive_data = additive_data.assign(y=additive_data.y + 2, z=additive_data.z.clip(0.01, 0.99))
    result = modereg(f"y ~ {right_side}", additive_data, link=link, weights="w")
    estimates = result.effects().set_index(["term", "contrast"]).estimate

    def predict_at(**changes):
        return result._fit.evaluator.predict_mode(
            result._fit.evaluator.build_rows(additive_data.assign(**changes), warn=False)
        )

    for name in "xz":
        slopes = (
            predict_at(**{name: additive_data[name] + 1e-6})
            - predict_at(**{name: additive_data[name] - 1e-6})
        ) / 2e-6
        assert estimates[name, "dY/dX"] == pytest.approx(
            np.average(slopes, weights=additive_data.w), rel=1e-4
        )
        assert_allclose(result.slopes(name).fit, slopes, rtol=1e-4, atol=1e-4)
    means = [np.average(predict_at(g=level), weights=additive_data.w) for level in "abc"]
    assert_allclose(result.adjusted("g").estimate, means)
    assert_allclose(estimates["g"], np.subtract(means[1:], means[0]))
    effects_by_group = result.effects("z", by="g").estimate
    assert_allclose(
        effects_by_group,
        [
            np.average(slopes[additive_data.g == g], weights=additive_data.w[additive_data.g == g])
            for g in "abc"
        ],
        rtol=1e-4,
    )


@pytest.mark.slow
def test_standard_errors_match_get_margeff_under_log_link(additive_data):
    additive_data = additive_data.assign(y=additive_data.y + 2)
    result = modereg("y ~ x + z", additive_data, link="log")
    reference_result = smf.poisson("y ~ x + z", additive_data).fit(disp=False)._results
    reference_result.params = result.params.to_numpy()
    reference_result.cov_params_default = result.cov_params().to_numpy()
    expected = reference_result.get_margeff()
    actual = result.effects()
    assert_allclose(actual.estimate, expected.margeff, rtol=1e-6)
    assert_allclose(actual.std_error, expected.margeff_se, rtol=1e-5)


@pytest.mark.slow
def test_linear_model_effects_equal_coefficients(additive_data):
    additive_data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * additive_data.z, "D")
    result = modereg("y ~ C(g, Treatment('b')) + I(w > 0.5) + x + day", additive_data)
    actual = result.effects()
    assert list(actual.contrast) == ["a - b", "c - b", "True - False", "dY/dX", "dY/dX"]
    assert_allclose(actual.iloc[:, 2:], result.tidy().iloc[1:, 1:], rtol=1e-5, atol=1e-9)


@pytest.mark.slow
def test_at_sets_values_and_agrees_with_contrast(additive_data):
    result = modereg("y ~ x * g + s(z)", additive_data)
    actual = result.effects("g", at={"x": [0.2, 0.8]})
    assert list(actual.columns[:4]) == ["term", "contrast", "x", "estimate"]
    expected = result.contrast({"x": 0.8, "z": 0.5, "g": "c"}, {"x": 0.8, "z": 0.5, "g": "a"})
    assert_allclose(actual.iloc[-1][["estimate", "std_error"]].astype(float), expected.iloc[0, :2])
    point = result.adjusted({"x": 0.3, "z": 0.6, "g": "a"})
    assert_allclose(point.iloc[:, 3:], result.predict(point, "confidence"))
    with pytest.raises(KeyError, match="Did you mean 'x'"):
        result.effects("X")


@pytest.mark.slow
def test_pairwise_differences_have_tukeys_adjustment(rng):
    g = np.arange(1000) % 5
    result = modereg("y ~ C(g)", {"g": g, "y": rng.normal(0.07 * g)}, spread="~ 1", skew="~ 1")
    actual = result.adjusted("g", pairwise=True)
    assert list(actual.contrast[:2]) == ["1 - 0", "2 - 0"]
    tukey = stats.studentized_range(5, result.df_resid)
    assert_allclose(actual.p_value, tukey.sf(np.sqrt(2) * actual.statistic.abs()), atol=0.02)
    assert_allclose((actual.conf_high - actual.estimate) / actual.std_error, 2.73, rtol=0.02)


@pytest.mark.slow
def test_effects_include_switch_to_point_mass(rng):
    data = pd.DataFrame({"x": rng.random(2000), "b": rng.random(2000) < 0.5})
    data["y"] = rng.normal(6 + data.x) * (rng.random(2000) > 0.05 + 0.6 * data.b * data.x)
    result = modereg("y ~ x + b", data, skew="~ 1")
    actual = result.effects().set_index("term")
    differences = result.predict(data.assign(b=True)) - result.predict(data.assign(b=False))
    assert actual.estimate["b"] == pytest.approx(differences.mean())
    assert actual.std_error["b"] > 3 * result.bse["b[T.True]"]
    assert actual.estimate["x"] == pytest.approx(result.params["x"])


@pytest.mark.slow
def test_effects_include_random_slope_variance_and_omit_inestimable_terms(rng):
    g = np.arange(600) // 30
    data = pd.DataFrame({"g": g, "x": rng.normal(size=600), "age": rng.random(20)[g]})
    data["y"] = rng.normal(size=20)[g] * data.x + rng.normal(0, 0.3, 600)
    result = modereg("y ~ x + (0 + x | g)", data)
    assert result.effects().std_error.item() == pytest.approx(result.bse["x"])
    assert (result.effects("x", by="g").std_error < 0.5 * result.bse["x"]).all()
    fixed_effect_result = modereg("y ~ x + age | g", data)
    assert list(fixed_effect_result.effects().estimate.isna()) == [False, True]
    assert fixed_effect_result.slopes("age").isna().all().all()


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0.0, 1e-4, 0.5])
@pytest.mark.parametrize(
    "step",
    [
        "np.where(age >= 45, 1, 0)",
        "np.where(age > 45, 1e-3, 0)",
        "I(1.0 * (np.abs(age - 45) < 0.6))",
        "np.floor(age / 10)",
        "np.ceil(age / 10)",
        "np.round(age, -1)",
        "I(age // 10)",
        "np.sign(age - 45)",
        "np.digitize(age, [30, 45])",
        "s(age // 5)",
    ],
)
def test_step_function_adds_no_slope(age_data, step, shift):
    result = modereg(f"y ~ {step} + age", age_data.assign(age=age_data.age + shift), bandwidth=1.0)
    assert_allclose(result.slopes("age").fit, result.params["age"], rtol=1e-6)
    assert result.effects().std_error.item() == pytest.approx(result.bse["age"])


@pytest.mark.parametrize(
    ("term", "derivative"),
    [
        ("np.where(age >= 45, age, 0)", lambda age: 1.0 * (age >= 45)),
        ("I(age % 10)", lambda age: 1 + 0 * age),
        ("I(age + np.sign(age - 45))", lambda age: 1 + 0 * age),
        ("np.maximum(age - 45, 0)", lambda age: (1 + np.sign(age - 45)) / 2),
        ("abs(age - 45)", lambda age: np.sign(age - 45)),
        (
            "np.where(age > 20, np.log(age - 20), 0)",
            lambda age: (age > 20) / (age - 20).clip(lower=1),
        ),
    ],
)
def test_slope_of_piecewise_function(age_data, term, derivative):
    result = modereg(f"y ~ {term}", age_data, bandwidth=1.0)
    expected = result.params.iloc[1] * derivative(age_data.age)
    assert_allclose(result.slopes("age").fit, expected, rtol=1e-5, atol=1e-9)


def test_step_function_of_date_adds_no_slope(age_data):
    age_data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(age_data.age, "D")
    result = modereg("y ~ day + np.where(day.dt.month > 1, 1, 0)", age_data, bandwidth=1.0)
    assert_allclose(result.slopes("day").fit, result.params["day"], rtol=1e-6)


def test_numeric_indicator_has_same_effect_as_boolean(age_data):
    expected = modereg("y ~ I(age >= 45)", age_data).effects()
    actual = modereg("y ~ np.where(age >= 45, 1, 0)", age_data).effects()
    assert actual.contrast.item() == "1 - 0"
    assert actual.estimate.item() == pytest.approx(expected.estimate.item(), abs=0.02)


@pytest.mark.parametrize("link", ["identity", "log"])
@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ x + offset(z)", {}), ("y ~ x", {"offset": "z"})]
)
def test_effect_of_offset_column(additive_data, formula, options, link):
    """No term reads z, so its effect has no gradient from any block of columns."""
    data = additive_data.assign(y=additive_data.y + 2)
    result = modereg(formula, data, link=link, **options)
    expected_slope = 1.0 if link == "identity" else np.exp(result.predict(which="linear")).mean()
    effect = result.effects("z")
    assert effect.estimate[0] == pytest.approx(expected_slope, rel=1e-6)
    assert (effect.std_error[0] > 1e-6) == (link == "log")
    expected_mean = result.predict(data.assign(z=0.5)).mean()
    assert result.adjusted({"z": 0.5}).estimate[0] == pytest.approx(expected_mean)


@pytest.mark.parametrize("term", ["I(k & 3)", "I(lookup[k])"])
def test_integer_only_column_gets_contrasts(additive_data, term):
    lookup = np.arange(9.0) ** 2  # noqa: F841
    result = modereg(f"y ~ x + {term}", additive_data)
    means = np.array([result.predict(additive_data.assign(k=k)).mean() for k in range(1, 9)])
    effects = result.effects("k")
    assert list(effects.contrast) == [f"{k} - 1" for k in range(2, 9)]
    assert_allclose(effects.estimate, means[1:] - means[0], atol=1e-12)
    assert set(result.plot("k").lines[0].get_xdata()) == set(range(1, 9))
    with pytest.raises(ValueError, match="no slope"):
        result.slopes("k")
