"""`update` and `drop1`."""

import pickle

import pytest
from numpy.testing import assert_allclose

from pymode import modereg


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "change", "expected_formula"),
    [
        ("y ~ x + s(z)", ". ~ . + w - s(z)", "y ~ x + w"),
        ("y ~ s(z, k=5) + (x | k) | g", "~ . - s(z) - (0 + x | k) | . - g", "y ~ (1 | k)"),
        ("y ~ x - 1", "~ . + z", "y ~ x + z - 1"),
        ("y ~ x + z", "log(. + 9) ~ .^2", "log(y + 9) ~ x * z"),
        ("y ~ x + (1 | k) | g", ". ~ . + z", "y ~ x + z + (1 | k) | g"),
        ("y ~ x | g", ". ~ . | . + k", "y ~ x | g + k"),
    ],
)
def test_update_expands_dots_as_in_r(additive_data, formula, change, expected_formula):
    actual = modereg(formula, additive_data, weights="w").update(change)
    expected = modereg(expected_formula, additive_data, weights="w")
    assert actual.formula == expected.formula
    assert_allclose(actual.params, expected.params)


@pytest.mark.slow
def test_update_works_after_unpickling(additive_data):
    result = modereg("y ~ x + z", additive_data, weights="w", groups=additive_data.k)
    assert_allclose(
        pickle.loads(pickle.dumps(result)).update("~ . - z").bse, result.update("~ x").bse
    )
    with pytest.raises(TypeError, match="Did you mean 'link'"):
        result.update(lnk="log")
    with pytest.raises(ValueError, match="Cannot remove w"):
        result.update("~ . - w + k")


@pytest.mark.slow
def test_drop1_respects_marginality(additive_data):
    result = modereg("y ~ x * g + w + s(z) + s(k) + ti(z, k)", additive_data)
    table = result.drop1()
    assert set(table.index) == {"x:g", "w", "ti(z, k)"}
    assert table.pvalue["w"] == pytest.approx(result.pvalues["w"])
    assert table.pvalue["ti(z, k)"] == pytest.approx(result.smooth_table.pvalue["ti(z, k)"])
    assert set(modereg("y ~ s(z, by=g) + x + (x | k)", additive_data).drop1().index) == {
        "s(z, by=g)",
        "x",
        "(0 + x | k)",
    }
