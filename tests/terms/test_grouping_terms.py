"""Random and fixed effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import join_notes, record_calls
from numpy.testing import assert_allclose
from synthetic_data import make_level_data

from pymode import modereg
from pymode.formula import design
from pymode.terms.fixed import FixedEffect


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x + (1 | g)"])
def test_thousands_of_levels_have_calibrated_intervals(rng, formula):
    data = make_level_data(rng, 2_000, 12)
    result = modereg(formula, data, skew="~ 1")
    band = result.predict(interval="confidence")
    assert abs(result.params["x"] - 2) < 3 * result.bse["x"] < 0.015
    assert 0.93 < data["mode"].between(band.lower, band.upper).mean() < 0.99


@pytest.mark.slow
def test_sparse_fixed_effects_match_dense_columns(rng, monkeypatch):
    data = make_level_data(rng, 250, 10)
    sparse_terms = record_calls(monkeypatch, FixedEffect, FixedEffect.__init__)
    actual = modereg("y ~ x | g", data, bandwidth=3.0).predict(interval="confidence")
    assert sparse_terms
    sparse_terms.clear()
    monkeypatch.setattr(design, "MAX_LINEAR_LEVELS", 1_000)
    expected = modereg("y ~ x | g", data, bandwidth=3.0).predict(interval="confidence")
    assert not sparse_terms
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_random_intercepts_match_mixedlm_under_normal_noise(rng):
    g = rng.integers(60, size=900)
    data = pd.DataFrame({"g": g, "x": rng.random(900), "between": rng.random(60)[g]})
    data["y"] = data.x + rng.normal(0, 1, 60)[g] + rng.normal(0, 0.5, 900)
    result = modereg("y ~ x + between + (1 | g)", data, skew="~ 1")
    mixed = smf.mixedlm("y ~ x + between", data, groups="g").fit()
    # The intercept differs more, since it also estimates the distance from mean to mode.
    assert (abs(result.params - mixed.fe_params) < [1, 0.5, 0.5] * mixed.bse_fe).all()
    assert_allclose(result.bse, mixed.bse_fe, rtol=0.25)
    assert result.bse["between"] == pytest.approx(mixed.bse["between"], rel=0.1)
    assert_allclose(
        result.random_effects["g"].Intercept,
        [*map(sum, mixed.random_effects.values())],
        atol=0.15,
    )
    limits = result.predict(data.iloc[[0, 0]].assign(g=[0, -1]), "prediction")
    known_level_width, new_level_width = limits.upper - limits.lower
    assert known_level_width == pytest.approx(3.92 * 0.52, rel=0.15)
    assert new_level_width == pytest.approx(
        3.92 * np.sqrt(mixed.cov_re.iloc[0, 0] + mixed.scale), rel=0.15
    )
    with pytest.raises(ValueError, match="has the level '3'"):
        result.predict(data[:1].assign(g="3"))


@pytest.mark.slow
def test_fixed_effects_are_omitted_from_coefficient_table(additive_data):
    additive_data = additive_data.assign(
        firm=np.arange(len(additive_data)) % 50, odd=np.arange(len(additive_data)) % 2 == 1
    )
    result = modereg("y ~ x + odd | firm", additive_data)
    dummies = modereg("y ~ C(firm) + x + odd", additive_data)
    assert list(result.params.index) == ["Intercept", "odd[T.True]", "x"]
    assert_allclose(result.conf_int(), dummies.conf_int().loc[result.params.index])
    assert np.isnan(result.params["odd[T.True]"])
    assert list(result.wald_test_terms().table.index) == ["Intercept", "odd", "x"]
    assert "50 of the 50 levels of C(firm) have under 10 rows" in join_notes(result)
