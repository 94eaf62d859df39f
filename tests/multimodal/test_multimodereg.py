"""`multimodereg` recovers every branch of the conditional modes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

import pymode
from pymode import multimodereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})


def make_two_branch_data(rng, row_count):
    x = rng.random(row_count)
    upper = rng.random(row_count) < 0.65
    y = np.where(upper, 3 + np.sin(5 * x), -2 * x) + rng.normal(0, 0.3, row_count)
    return pd.DataFrame({"x": x, "y": y})


@pytest.mark.slow
def test_two_branches_are_recovered(rng):
    result = multimodereg("y ~ x", make_two_branch_data(rng, 800))
    modes = result.predict(GRID)
    assert list(modes) == ["x", "branch", "mode", "probability", "density"]
    upper = modes[modes.branch == 1]
    lower = modes[modes.branch == 2]
    assert compute_rmse(upper["mode"], 3 + np.sin(5 * GRID.x)) < 0.08
    assert compute_rmse(lower["mode"], -2 * GRID.x) < 0.08
    assert upper.probability.mean() == pytest.approx(0.65, abs=0.05)
    assert upper.density.mean() == pytest.approx(0.65 / (0.3 * np.sqrt(2 * np.pi)), rel=0.25)
    assert "branch 2" in result.summary().as_text()
    assert result.plot().get_xlabel() == "x"


@pytest.mark.slow
def test_branch_may_span_part_of_predictor_range(rng):
    x = rng.random(1500)
    y = 4.0 * ((x > 0.5) & (rng.random(1500) < 0.4)) + rng.normal(0, 0.3, 1500)
    counts = multimodereg("y ~ x", {"x": x, "y": y}).predict(GRID).groupby("x").size()
    assert set(counts[:0.4]) == {1}
    assert set(counts[0.58:]) == {2}


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["normal", "standard_cauchy", "lognormal"])
def test_unimodal_noise_gets_one_branch(rng, noise):
    x = rng.random(600)
    result = multimodereg("y ~ x", {"x": x, "y": np.sin(5 * x) + getattr(rng, noise)(size=600)})
    assert result.n_branches == 1


def test_point_mass_and_continuous_branch_are_separated(rng):
    x = rng.random(1000)
    y = (rng.random(1000) < 0.5) * rng.normal(4 + x, 0.4)
    modes = multimodereg("y ~ x", {"x": x, "y": y}).predict({"x": 0.5})["mode"]
    assert_allclose(np.sort(modes), [0, 4.5], atol=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("names", ["ab", "abc"])
def test_branches_are_recovered_with_several_predictors(rng, names):
    data = pd.DataFrame({name: rng.random(2000) for name in names})
    data["y"] = rng.choice([-2, 2], 2000) + data.sum(axis=1) + rng.normal(0, 0.25, 2000)
    result = multimodereg("y ~ .", data)
    modes = result.predict(dict.fromkeys(names, 0.5))["mode"]
    assert_allclose(np.sort(modes), np.array([-2, 2]) + len(names) / 2, atol=0.1)
    assert result.plot("b").get_xlabel() == "b"


@pytest.mark.slow
def test_prediction_sets_are_calibrated_unions(rng):
    new_data = make_two_branch_data(rng, 5000).query("0.01 < x < 0.99")
    sets = multimodereg("y ~ x", make_two_branch_data(rng, 1500)).prediction_set(
        new_data, alpha=0.1
    )
    coverage = new_data.y[sets.index].between(sets.lower, sets.upper).sum() / len(new_data)
    assert coverage == pytest.approx(0.9, abs=0.025)
    assert len(sets) == 2 * len(new_data)
    assert (sets.upper - sets.lower).mean() == pytest.approx(2 * 1.645 * 0.3, rel=0.15)


@pytest.mark.slow
def test_rescaling_missing_values_and_fixed_bandwidth(rng):
    data = make_two_branch_data(rng, 500)
    result = multimodereg("y ~ x", data)
    rescaled = multimodereg("y ~ x", data * 1e6 + 5)
    assert_allclose((rescaled.predict()["mode"] - 5) / 1e6, result.predict()["mode"], atol=1e-4)
    assert result.predict({"x": [np.nan, 0.5]})["mode"].isna().tolist() == [True, False, False]
    fixed = multimodereg("y ~ x", data, bandwidth=0.7, lengthscale=0.1)
    assert (fixed.bandwidth, fixed.lengthscale["x"]) == pytest.approx((0.7, 0.1))


@pytest.mark.parametrize("formula", ["y ~ s(x) + z", "y ~ x + (1 | g)", "y ~ x + z + w + k"])
def test_unsupported_formula_is_refused(additive_data, formula):
    with pytest.raises(ValueError, match="up to three numeric predictors"):
        multimodereg(formula, additive_data)


@pytest.mark.slow
def test_branches_and_intervals_are_fitted_per_level(rng, tmp_path):
    upper_branch = make_two_branch_data(rng, 500).query("y > 1")
    both_branches = make_two_branch_data(rng, 600)
    data = pd.concat([both_branches.assign(g="two"), upper_branch.assign(g="one")])
    multimodereg("y ~ x + g", data).save(tmp_path / "fit")
    result = pymode.load(tmp_path / "fit")
    new_data = GRID.merge(pd.DataFrame({"g": ["one", "two"]}), "cross")
    modes = result.predict(new_data, "confidence")
    assert modes.groupby("g").branch.max().to_dict() == {"one": 1, "two": 2}
    expected = np.where(modes.branch == 1, 3 + np.sin(5 * modes.x), -2 * modes.x)
    z_scores = (modes["mode"] - expected) / ((modes.upper - modes.lower) / (2 * 1.96))
    assert z_scores.abs().max() < 3.5
    assert np.sqrt(np.mean(z_scores**2)) == pytest.approx(1, abs=0.35)
    assert (modes.upper - modes.lower).median() < 0.25
    assert "g = two: branch 2" in result.summary().as_text()
    assert len(result.plot().get_legend().texts) == 3
    with pytest.raises(ValueError, match="30 complete rows for g = one, which has 9"):
        multimodereg("y ~ x + g", data[:609])


def test_formula_with_only_factors(rng):
    g = rng.choice(["a", "b"], 1000)
    result = multimodereg(
        "y ~ g", {"g": g, "y": rng.normal(6 * (g == "b") * (rng.random(1000) < 0.3))}
    )
    assert_allclose(result.predict({"g": ["a", "b"]})["mode"], [0, 0, 6], atol=0.25)
    assert result.plot().has_data()


@pytest.mark.slow
def test_branches_are_recovered_under_increasing_scale(rng):
    x = rng.random(2000)
    y = np.exp(3 * x) * (6 * (rng.random(2000) < 0.35) + rng.normal(size=2000))
    modes = multimodereg("y ~ x", {"x": x, "y": y}).predict(GRID)
    assert len(modes) >= 2 * len(GRID) - 1
    assert compute_rmse(modes["mode"] / np.exp(3 * modes.x), 6 * (modes.branch == 2)) < 0.25


def test_modereg_summary_suggests_multimodereg_only_for_bimodal_noise(speed_flow_result, rng):
    assert "multimodereg" in speed_flow_result.summary().as_text()
    x = rng.random(3000)
    skewed = pymode.modereg("y ~ x", {"x": x, "y": x + rng.lognormal(size=3000)})
    assert "multimodereg" not in skewed.summary().as_text()


def test_cap_forms_separate_branch(rng):
    x = rng.random(1200)
    y = np.where(rng.random(1200) < 0.35, 20, rng.normal(10 + 6 * x, 0.5))
    modes = multimodereg("y ~ x", {"x": x, "y": y}).predict({"x": [0.75]})["mode"]
    assert sorted(modes) == pytest.approx([14.5, 20], abs=0.3)
