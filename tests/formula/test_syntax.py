"""Formulas have R's semantics. With a very wide bandwidth, least squares is the reference."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from pymode import load, modereg

WIDE_BANDWIDTH = 1e6


@pytest.mark.parametrize(
    ("formula", "patsy_formula"),
    [
        ("y ~ 1", None),
        ("y ~ x * g", None),
        ("y ~ x:g + C(k)", None),
        ("y ~ g - 1", None),
        ("y ~ C(g, Sum) + center(x) + standardize(z)", None),
        ("y ~ C(g, Treatment('b'))", None),
        ("y ~ C(g, levels=['c', 'a', 'b'])", None),
        ("y ~ bs(z, df=5)", None),
        ("y ~ cr(z, df=4) - 1", None),
        ("y ~ Q('x') + I(z > 0.5)", None),
        ("y ~ (x + z + w)^2", "y ~ (x + z + w)**2"),
        ("y ~ log(x) + exp(z) + sqrt(w)", "y ~ np.log(x) + np.exp(z) + np.sqrt(w)"),
        ("y ~ factor(k)", "y ~ C(k)"),
        ("y ~ as.factor(k)", "y ~ C(k)"),
        ("y ~ I(x^2) + I(k^2)", "y ~ I(x**2) + I(k**2)"),
        ("y ~ x + x^2", "y ~ x + I(x**2)"),
        ("y ~ poly(z, 2, raw=TRUE)", "y ~ z + I(z**2)"),
        ("y - x ~ z", "I(y - x) ~ z"),
        ("log(y + 5) ~ z", "np.log(y + 5) ~ z"),
        ("y ~ . - mode", "y ~ x + z + w + g + k"),
    ],
)
def test_matches_least_squares(additive_data, formula, patsy_formula):
    result = modereg(formula, additive_data, bandwidth=WIDE_BANDWIDTH)
    ols = smf.ols(patsy_formula or formula, additive_data).fit()
    assert_allclose(np.sort(result.params), np.sort(ols.params), atol=1e-6)
    assert_allclose(result.predict(additive_data[5:8]), ols.fittedvalues[5:8], atol=1e-6)
    if patsy_formula is None:
        assert list(result.params.index) == list(ols.params.index)


def test_poly_is_orthonormal_as_in_r():
    # poly(1:5, 2) has the columns (-2:2) / sqrt(10) and c(2, -1, -2, -1, 2) / sqrt(14).
    y = 3 * np.arange(-2, 3) / np.sqrt(10) + 5 * np.array([2, -1, -2, -1, 2]) / np.sqrt(14)
    result = modereg("y ~ poly(x, 2)", {"x": np.arange(1, 6), "y": y}, bandwidth=WIDE_BANDWIDTH)
    assert_allclose(result.params, [0, 3, 5], atol=1e-8)


def test_dot_excludes_columns_used_by_arguments(additive_data):
    data = additive_data[["y", "x", "k", "g", "z"]].assign(seen=1)
    result = modereg("y ~ .", data, weights="k", groups="g", time="z", event="seen")
    assert result.formula == "y ~ x"


def test_formula_reads_caller_variables_and_functions(linear_data):
    power = 2  # noqa: F841
    extra = linear_data.x.to_numpy() ** 3  # noqa: F841

    def add_one(values):
        return values + 1

    result = modereg("y ~ add_one(x) + I(x^power) + extra", linear_data, bandwidth=WIDE_BANDWIDTH)
    assert_allclose(
        result.fittedvalues,
        np.polyval(np.polyfit(linear_data.x, linear_data.y, 3), linear_data.x),
        atol=1e-6,
    )


def test_formula_reads_caller_lazy_imports_and_frozendicts(linear_data, tmp_path):
    program = """
lazy import numpy as numerical
lazy import not_installed
lazy from math import pi
lazy from scipy.special import expit
shifts = frozendict(x=1)
result = modereg("y ~ expit(pi * x) + numerical.log(x + shifts['x'])", data)
"""
    namespace = {"modereg": modereg, "data": linear_data}
    exec(program, namespace)
    namespace["result"].save(tmp_path / "fit")
    transformed = linear_data.assign(
        a=1 / (1 + np.exp(-np.pi * linear_data.x)), b=np.log(linear_data.x + 1)
    )
    expected = modereg("y ~ a + b", transformed).predict()
    assert_allclose(load(tmp_path / "fit").predict(linear_data), expected, atol=0.01)


@pytest.mark.slow
def test_column_name_may_shadow_function(additive_data):
    formula = "y ~ s({}) + exp(x) + log(w) + C(k)"
    expected = modereg(formula.format("z"), additive_data)
    for name in ["s", "exp", "C", "log", "np"]:
        actual = modereg(formula.format(name), additive_data.rename(columns={"z": name}))
        assert_allclose(actual.fittedvalues, expected.fittedvalues, err_msg=name)


@pytest.mark.parametrize(
    ("name", "code"), [("a b", "`a b`"), ("a^b~", "Q('a^b~')"), ("a.b", "a.b")]
)
def test_non_identifier_column_names(linear_data, name, code):
    result = modereg(f"y ~ {code}", linear_data.rename(columns={"x": name}))
    assert_allclose(result.params, modereg("y ~ x", linear_data).params)


@pytest.mark.parametrize(
    "term", ["I(x - np.mean(x))", "I(x / x.max())", "x.rank()", "pd.qcut(x, 3)"]
)
def test_row_dependent_terms_are_refused(linear_data, term):
    with pytest.raises(ValueError, match="depends on the other rows"):
        modereg(f"y ~ {term}", linear_data)


def test_prediction_does_not_depend_on_other_rows(additive_data):
    result = modereg("y ~ poly(x, 2) + standardize(w) + s(z) + g", additive_data)
    rowwise_predictions = pd.concat(
        [result.predict(additive_data[row : row + 1]) for row in range(5)]
    )
    assert_allclose(rowwise_predictions, result.fittedvalues[:5])


@pytest.mark.slow
def test_formula_with_thousands_of_operands(rng):
    data = pd.DataFrame(rng.random((20, 1200))).add_prefix("x").assign(y=rng.random(20))
    right_side = (
        " + ".join(data.columns[:-1]) + " + x0^2 - " + " - ".join(data.columns[2:-1]) + " - 1"
    )
    assert (
        modereg(f"y ~ {right_side}", data, bandwidth=WIDE_BANDWIDTH).formula
        == "y ~ x0 + x1 + I(x0 ** 2) - 1"
    )


@pytest.mark.parametrize(
    ("short", "full"),
    [
        ("log(x + 1)^2:g", "I(log(x + 1)**2):g"),
        ("x^(1/3) + z^-1", "I(x**(1/3)) + I(z**-1)"),
        ("(x + z)^2 + w ^ 0.5", "x * z + I(w**0.5)"),
        (
            "bs(x, 5, degree=2, include_intercept=True) - 1",
            "bs(x, df=5, degree=2, include_intercept=True) - 1",
        ),
    ],
)
def test_power_and_positional_shorthands_match_explicit_forms(additive_data, short, full):
    actual = modereg(f"y ~ {short}", additive_data, bandwidth=WIDE_BANDWIDTH)
    expected = modereg(f"y ~ {full}", additive_data, bandwidth=WIDE_BANDWIDTH)
    assert_allclose(actual.params, expected.params)


def test_booleans_add_as_numbers(additive_data):
    additive_data = additive_data.assign(a=additive_data.x > 0.5, b=additive_data.z > 0.5)
    actual = pickle.loads(pickle.dumps(modereg("y ~ I(a + b) + I(-a)", additive_data))).predict(
        additive_data
    )
    assert_allclose(actual, modereg("y ~ I(1 * a + 1 * b) + I(-1 * a)", additive_data).fittedvalues)


def test_ns_spans_natural_cubic_splines(sine_data):
    knots = list(sine_data.x.quantile([0, 1 / 3, 2 / 3, 1]))[1:3]
    actual = modereg("y ~ ns(x, df=3)", sine_data, bandwidth=1.0)
    assert actual.params.count() == 4
    expected = modereg(f"y ~ cr(x, knots={knots}) - 1", sine_data, bandwidth=1.0)
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-5)
