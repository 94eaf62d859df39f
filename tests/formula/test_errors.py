"""Errors in formulas and columns name the input and the cause."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from pymode import modereg

USER_ERRORS = (ValueError, KeyError, TypeError)
TEXT_CONVERTERS = {
    "decimal comma": lambda x: x.map("{:.2f}".format).str.replace(".", ","),
    "thousands": lambda x: (x * 1e4).map("{:,.1f}".format),
    "placeholder": lambda x: x.astype(object).mask(x.index == 5, "n/a"),
    "few values": lambda x: x.round(1).astype(str),
    "currency": lambda x: (x * 100).map("${:.0f}".format),
}


def to_dask(data):
    return dd.from_pandas(data, npartitions=2)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ mdoe", "'mdoe' is not in data. Did you mean 'mode'"),
        ("y ~ s(X)", "Did you mean 'x'"),
        ("y ~ lgo(x)", "'lgo' is not defined. Did you mean 'log'"),
        ("g ~ x", "'g' must be numeric"),
        ("y ~ s(x) * g", "by=g"),
        ("y ~ s(x, m=5)", "takes only the options"),
        ("y ~ s(x, k=2)", "k in s.x. must be a whole number of at least 3"),
        ("y ~ s(x, bs='gp')", "bs= in"),
        ("y ~ s(x, shape='up')", "shape must be one of"),
        ("y ~ s(x, shape='convex', period=1)", "periodic term, which takes no shape="),
        ("y ~ s(x, z, period=1)", "takes one numeric predictor"),
        ("y ~ s(k, period=1)", "same point of a period"),
        ("y ~ x + offset(g)", "offset g must be one number"),
        ("y ~ x - offset(z)", r"offset\(-z\)"),
        ("y ~ -offset(z) + x", r"offset\(-z\)"),
        ("y ~ x + offset(w) - offset(z)", r"offset\(-z\)"),
        ("y ~ x + w - (w + offset (z + k))", r"offset\(-\(z \+ k\)\)"),
        ("y ~ (x - offset(z)) + offset(z)", r"offset\(-z\)"),
        ("y ~ x:offset(z)", "cannot be crossed"),
        ("y ~ x | g | k", "one bar outside brackets"),
        ("y ~ (x * z | g)", "cannot be a crossing"),
        ("y ~ log(s(x))", "term of its own"),
        ("y ~ log(k - 1)", r"log\(k - 1\) is infinite or undefined"),
        ("y ~ log(te(x, z))", "term of its own"),
        ("Surv(y, k) ~ x", "status in Surv"),
        ("y ~ x + (1 | z)", "fewer levels than rows"),
        ("y ~ log(x, 2)", "log2"),
        ("y ~ y + x", "also on the right side"),
        ("~ x", "needs a response"),
        ("y ~ x +", "Cannot read the formula"),
    ],
)
def test_invalid_formula_error_names_cause(additive_data, formula, message):
    with pytest.raises(USER_ERRORS, match=message):
        modereg(formula, additive_data)


@pytest.mark.parametrize("column", ["x", "y"])
def test_infinite_value_is_refused(linear_data, column):
    linear_data.loc[3, column] = np.inf
    with pytest.raises(ValueError, match=f"'{column}' holds 1 infinite"):
        modereg("y ~ x", linear_data)


@pytest.mark.parametrize("kind", TEXT_CONVERTERS)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)", "y ~ log(x)"])
def test_numbers_stored_as_text_are_refused(linear_data, kind, formula):
    with pytest.raises(USER_ERRORS, match=r"'x' .*pd\.to_numeric"):
        modereg(formula, linear_data.assign(x=TEXT_CONVERTERS[kind](linear_data.x)))


def test_text_declared_as_factor_is_accepted(linear_data):
    assert (
        len(
            modereg(
                "y ~ C(x)", linear_data.assign(x=TEXT_CONVERTERS["few values"](linear_data.x))
            ).params
        )
        == 11
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, to_dask])
@pytest.mark.parametrize("is_row_dropped", [False, True])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("x ~ y", {}),
        ('Q("x") ~ y', {}),
        ("y ~ x", {}),
        ("y ~ log(x)", {}),
        ("y ~ np.log(x)", {}),
        ("y ~ x^2", {}),
        ("y ~ 1", {"weights": "x"}),
    ],
)
def test_text_error_quotes_offending_cell(linear_data, convert, is_row_dropped, formula, options):
    data = linear_data.assign(x=linear_data.x.round(3).astype(str))
    data.loc[200, "x"] = "12kg"
    if is_row_dropped:
        data.loc[200, "y"] = np.nan
    with pytest.raises(USER_ERRORS, match="'12kg'"):
        modereg(formula, convert(data), **options)


def test_text_error_in_new_data_quotes_offending_cell(linear_data):
    with pytest.raises(TypeError, match="'n/a'"):
        modereg("y ~ x", linear_data).predict({"x": ["0.5", "n/a"]})


@pytest.mark.parametrize("separator", [";", "\t"])
def test_missing_column_suggests_separator(linear_data, separator):
    unsplit = pd.read_csv(io.StringIO(linear_data.to_csv(sep=separator, index=False)))
    with pytest.raises(KeyError) as fit_error:
        modereg("y ~ x", unsplit)
    with pytest.raises(KeyError) as predict_error:
        modereg("y ~ x", linear_data).predict(unsplit)
    for error in (fit_error, predict_error):
        assert f"sep={separator!r}" in error.value.args[0]
