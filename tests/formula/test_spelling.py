"""Quotes, spaces, brackets, backticks, shorthands and term order do not change a fit."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymode import load, modereg

# Each name in braces is a column. The templates are terms that can share a model.
TERM_TEMPLATES = [
    ["{log.dose}", "I({log.dose} * ({g} == 'b'))", "s({log.dose}) + {log.dose}"],
    ["{unit price}", "{unit price} + {unit price}^2", "s({unit price}, by={g})"],
    ["{g}", "C({g}, Treatment('b'))", "{g} * {w}"],
    ["(1 | {k})", "offset({w} * ({g} == 'a'))", "log({k} + 1.50)"],
]


@pytest.fixture
def data(additive_data):
    additive_data = additive_data.assign(
        y=additive_data.y + 0.3 * additive_data.z * additive_data.y
    )  # the spread depends on z
    return additive_data.rename(columns={"x": "log.dose", "z": "unit price"})


def randomize_spelling(rng, template):
    def format_column(match):
        name = match[1]
        spellings = [f"`{name}`", f"Q('{name}')", *([name] if " " not in name else [])]
        return rng.choice(["{}", "({})"]).format(rng.choice(spellings))

    text = re.sub(
        r" ?([(),*=|^+]+) ?", lambda match: rng.choice(["{}", " {} "]).format(match[1]), template
    )
    text = re.sub(r"\{(.*?)\}", format_column, text)
    return re.sub(r"'(.*?)'", lambda match: rng.choice(["'{}'", '"{}"']).format(match[1]), text)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_equivalent_spellings_give_same_fit(data, seed):
    rng = np.random.default_rng(seed)
    templates = [str(rng.choice(choices)) for choices in TERM_TEMPLATES]
    reference = re.sub(r"\{(.*?)\}", r"`\1`", " + ".join(templates))
    summands = re.split(r"(?<=[})]) \+ (?!1)|(?<=2) \+ ", " + ".join(templates))
    # Smooths keep their relative order, which affects tuning within its convergence tolerance.
    smooths = iter([term for term in summands if term.startswith("s(")])
    shuffled = [
        next(smooths) if term.startswith("s(") else term for term in rng.permutation(summands)
    ]
    respelled = " + ".join(randomize_spelling(rng, term) for term in shuffled)
    expected = modereg(f"y ~ {reference}", data)
    actual = modereg(f"y ~ {respelled}", data)
    assert len(actual.params) == len(expected.params), respelled
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-6, err_msg=respelled)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ('y ~ Q("log.dose") + `log.dose` + log.dose', 'y ~ Q("log.dose")'),
        ('y ~ . - Q("unit price") - log.dose - `mode` - Q("k")', "y ~ w + g"),
        ('y ~ s(w, by=Q("g")) + g', "y ~ s(w, by=g) + g"),
        ("y ~ (w)^2 + (w + k)^2", "y ~ I((w) ** 2) + w + k + w:k"),
        ('y ~ w + offset(k) - offset(Q("k"))', "y ~ w"),
    ],
)
def test_equivalent_factors_are_deduplicated(data, formula, expected):
    assert modereg(formula, data, bandwidth=1.0).formula == expected


def test_response_in_another_spelling_is_refused_as_predictor(data):
    with pytest.raises(ValueError, match="also on the right side"):
        modereg('(y) ~ w + Q("y")', data)


def test_backticks_prevent_unicode_normalization(linear_data):
    result = modereg("y ~ `\u00b5g`", linear_data.rename(columns={"x": "\u00b5g"}))
    assert_allclose(result.params, modereg("y ~ x", linear_data).params)


@pytest.mark.parametrize(
    "right_side",
    [
        'Q("log.dose") + I(w * (g == "b"))',
        's(Q("unit price"), period=1) + C(g, Treatment("b")) + (1 | Q("k"))',
        "w + offset(0.1 * (k > 4) - 0.2 * (k > 6))",
        's(w, by=(k > 4) * (g == "a") * 2.0)',
    ],
)
def test_spread_setting_round_trips(data, right_side):
    expected = modereg(f"y ~ {right_side}", data)
    actual = modereg(expected.formula, data, **expected.settings)
    assert actual.settings["spread"] == expected.settings["spread"]
    assert_allclose(actual.spread.predict(), expected.spread.predict(), rtol=1e-6)
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-6)


@pytest.mark.slow
def test_spread_setting_round_trips_with_many_fixed_effects(rng, tmp_path):
    firm = np.arange(6300) % 210
    data = {"firm": firm, "x": rng.random(6300)}
    data["y"] = data["x"] + np.exp(rng.normal(0, 0.3, 210))[firm] * rng.normal(size=6300)
    expected = modereg("y ~ x | firm", data)
    assert np.log(expected.spread.predict()).std() > 0.15
    modereg(expected.formula, data, **expected.settings).save(tmp_path / "fit")
    assert_allclose(load(tmp_path / "fit").fittedvalues, expected.fittedvalues, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shorthand", "expansion"),
    [
        ("(x | k)", "(1 | k) + (0 + x | k)"),
        ("(1 + x || k)", "(1 | k) + (x - 1 | k)"),
        ("s(k, bs='re') + s(x, g, bs='re')", "(1 | k) + (0 + x | g)"),
        ("(1 | g/k)", "(1 | g) + (1 | g:k)"),
        ("s(z, bs='cr')", "s(z)"),
        ("x | g + k", "C(g) + C(k) + x"),
        ("x | g^k", "C(g):C(k) + x"),
        ("I((k > 4) | (x > 0.5))", "np.logical_or(k > 4, x > 0.5)"),
    ],
)
def test_term_shorthands_match_expanded_forms(additive_data, shorthand, expansion):
    actual = modereg(f"y ~ {shorthand}", additive_data, spread="~ 1")
    expected = modereg(f"y ~ {expansion}", additive_data, spread="~ 1")
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=0.02)
