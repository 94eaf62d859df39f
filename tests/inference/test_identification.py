"""Coefficients, effects and predictions that the data do not identify are NaN."""

import numpy as np
import pandas as pd
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_data import add_singletons, make_panel

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
KERNEL_FIT_OPTIONS = {"bandwidth": 1.0, "dependence": "none"}


@pytest.mark.slow
@pytest.mark.parametrize(("worker_count", "firm_count"), [(40, 6), (300, 6), (440, 220)])
@pytest.mark.parametrize("fixed_effects", ["worker + firm", "firm + year + worker"])
def test_disconnected_levels_are_not_predicted(rng, worker_count, firm_count, fixed_effects):
    worker = np.repeat(np.arange(worker_count), 8)
    firm = 2 * rng.integers(firm_count // 2, size=len(worker)) + worker % 2
    year = rng.integers(3, size=len(worker))
    data = pd.DataFrame({"worker": worker, "firm": firm, "year": year})
    data["x"] = rng.normal(size=len(data))
    data["y"] = rng.normal(data.x + worker % 2, 0.3)
    result = modereg(f"y ~ x | {fixed_effects}", data, **KERNEL_FIT_OPTIONS)
    assert result.fittedvalues.notna().all()
    new_data = data.assign(firm=rng.permutation(firm))
    assert_array_equal(result.predict(new_data).isna(), new_data.firm % 2 != new_data.worker % 2)
    assert result.effects("x").estimate.item() == pytest.approx(result.params["x"])
    pairs = result.adjusted({"firm": [0, 2, 1]}, pairwise=True)
    assert_array_equal(pairs.estimate.isna(), [False, True, True])


@pytest.mark.slow
@pytest.mark.parametrize("firm_count", [30, 210])
@pytest.mark.parametrize(
    ("term", "variable"),
    [
        ("year", "year"),
        ("s(year)", "year"),
        ("size + x:size", "size"),
        ("s(size)", "size"),
        ("I(size > 0)", "size"),
        ("age + I(age^2)", "age"),
        ("s(age)", "age"),
    ],
)
def test_effect_of_absorbed_term_is_nan(firm_count, term, variable):
    data = make_panel(firm_count).eval("age = 30 + size + year")
    result = modereg(f"y ~ x + {term} | firm + year", data)
    assert result.fittedvalues.notna().all()
    assert result.effects(variable)[["estimate", "std_error"]].isna().all(axis=None)
    if ">" not in term:
        assert result.slopes(variable).isna().all(axis=None)
    # The slope of x is identified at any value of the absorbed variable.
    effect = result.effects("x", at={variable: data[variable].iloc[0]})
    assert effect.estimate.item() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("penalty", ["rkhs", "l2"])
def test_contrast_is_nan_only_along_absorbed_column(penalty):
    result = modereg("y ~ x + size | firm", make_panel(30), penalty=penalty)
    table = result.contrast({"x": 1, "size": [0, 1], "firm": 3}, {"x": 0, "size": 0, "firm": 3})
    assert_allclose(table.fit, [result.params["x"], np.nan])
    assert_array_equal(table.se.isna(), [False, True])


@pytest.mark.slow
def test_plots_have_curves_despite_absorbed_columns():
    result = modereg("y ~ s(x) + size | firm + year", add_singletons(make_panel(30), 5))
    for variable in ("x", "size"):
        lines = result.plot(variable).lines
        assert lines
        assert all(np.isfinite(line.get_ydata()).all() for line in lines)
    assert result.plot_slices("x").axes


@pytest.mark.slow
def test_collinear_columns_are_dropped_as_in_lm(additive_data):
    data = additive_data.assign(total=additive_data.x + additive_data.z, constant=3.0)
    result = modereg("y ~ x + z + total + constant", data)
    assert result.params.isna().tolist() == [False, False, False, True, True]
    assert_allclose(result.params[:3], modereg("y ~ x + z", additive_data).params, atol=1e-6)
    assert "collinear with earlier columns: total, constant" in join_notes(result)


def test_unobserved_levels_and_cells_predict_nan(additive_data):
    result = modereg("y ~ x + g", additive_data, weights=1.0 * (additive_data.g != "b"))
    assert result.predict({"x": [0.5] * 3, "g": list("abc")}).isna().tolist() == [
        False,
        True,
        False,
    ]
    result = modereg(
        "y ~ g * high",
        additive_data.assign(high=(additive_data.x > 0.5) & (additive_data.g != "c")),
    )
    assert result.predict({"g": ["b", "c"], "high": [True, True]}).isna().tolist() == [False, True]
