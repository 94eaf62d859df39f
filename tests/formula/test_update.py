"""`update_formula` applies a change to the parsed terms of a formula."""

import pytest
from numpy.testing import assert_allclose

from pymode import modereg
from pymode.formula.dataset import prepare_dataset
from pymode.formula.update import update_formula
from pymode.terms.registry import get_formula_functions


def parse_formula(text, data):
    return prepare_dataset(
        text, data, {}, {}, get_formula_functions(), is_joint=False
    ).design.formula


@pytest.mark.parametrize(
    ("formula", "change", "expected"),
    [
        ("y - z ~ x", "2 * . ~ .", "2 * (y - z) ~ x"),
        ("y - z ~ x", "w - .^2 ~ .", "w - (y - z) ** 2 ~ x"),
        ("y ~ x + offset(z)", ". ~ . * w", "y ~ x * w + offset(z)"),
        ("y ~ x + offset(z)", ". ~ .:w", "y ~ x:w + offset(z)"),
        ("y ~ x + w + offset(z) + (1 | g)", "~ .^2", "y ~ x * w + offset(z) + (1 | g)"),
        ("y ~ x + offset(z)", "~ (. - offset(z)) * w", "y ~ x * w"),
        ("y ~ x + offset(z)", "~ . - offset(z) + offset(w)", "y ~ x + offset(w)"),
        ("y ~ x + offset(z)", "~ w", "y ~ w"),
        ("y ~ x", "~ .^2", "y ~ x"),
        ("y ~ 1", "~ . * x", "y ~ x"),
        ("y ~ x", "~ . - x", "y ~ 1"),
        ("y ~ x - 1", "~ . * z", "y ~ x * z - 1"),
        ("y ~ x - 1", "~ z + .", "y ~ z + x - 1"),
        ("y ~ x - 1", "~ . + 1", "y ~ x"),
        ("y ~ x - 1", "~ z", "y ~ z"),
        ("y ~ x", "~ z + (. - 1)", "y ~ z + x - 1"),
        ("y ~ x", "~ -1 + .", "y ~ x - 1"),
        ("y ~ x * z", "~ . - z:x", "y ~ x + z"),
        ("y ~ x + x^2", "~ . - I(x^2)", "y ~ x"),
        ("y ~ x + I(g == 'b')", '~ . - I((`g`)=="b")', "y ~ x"),
        ("y ~ x + s(z, k=5)", "~ . - (x + s(z)) + s(z, k=8)", "y ~ s(z, k=8)"),
        ("y ~ s(z, k=5, by=g)", "~ . - s(z, k=5, by=g) - g", "y ~ 1"),
        ("y ~ s(z, by=x * w)", "~ . + k", "y ~ s(z, by=x * w) + I(x * w) + k"),
        ("y ~ x + s(g, bs='re')", '~ . - s(g, bs="re")', "y ~ x"),
        ("y ~ x + (x | g)", "~ . - s(x, g, bs='re')", "y ~ x + (1 | g)"),
        ("y ~ x", "~ . + s(g, bs='re')", "y ~ x + (1 | g)"),
        ("y ~ x + (1 | g/k)", "~ . - (1 | k:g)", "y ~ x + (1 | g)"),
        ("y ~ x + (1 + z | g)", "~ . - (1 | g)", "y ~ x + (0 + z | g)"),
        ("y ~ x | g + g^k", "~ . | . - k^g", "y ~ x | g"),
        ("y ~ x | factor(k) + g", "~ . | . - k", "y ~ x | g"),
        ("y ~ x | g", "~ . | 0", "y ~ x"),
        ("y ~ x | g", "~ z", "y ~ z | g"),
    ],
)
def test_update_gives_expected_formula(additive_data, formula, change, expected):
    actual = update_formula(parse_formula(formula, additive_data), change)
    assert parse_formula(actual, additive_data) == parse_formula(expected, additive_data)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ x", "~ (. - w) * z", "Cannot remove w"),
        ("y ~ x + (1 | g)", "~ . - (1 | k)", r"Cannot remove \(1 \| k\)"),
        ("y ~ x | g", "~ . | . - k", "Cannot remove k"),
        ("y ~ x + offset(z)", "~ . - (x + offset(w))", r"offset\(-w\)"),
        ("y ~ x + offset(z)", "~ . + offset(z):w", "cannot be crossed"),
        ("y ~ s(x)", "~ . * w", "cannot be crossed"),
        ("y ~ s(x, by=g)", "~ . - g", "requires the main effect"),
    ],
)
def test_ineffective_change_is_refused(additive_data, formula, change, message):
    with pytest.raises(ValueError, match=message):
        parse_formula(update_formula(parse_formula(formula, additive_data), change), additive_data)


@pytest.mark.slow
def test_offset_argument_is_applied_once(additive_data):
    actual = modereg("y ~ x", additive_data, offset="z").update(". ~ . * w")
    assert_allclose(actual.params, modereg("y ~ x * w + offset(z)", additive_data).params)
