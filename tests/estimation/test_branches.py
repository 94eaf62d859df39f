"""Selection of the highest mode when the conditional density has several."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

from pymode import load, modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
GRID = np.linspace(0.02, 0.98, 97)


def make_switching_branches(rng, row_count):
    """Return two diverging lines: the lower is more probable for x < 0.5, the upper otherwise."""
    x = rng.random(row_count)
    is_upper = rng.random(row_count) < 0.1 + 0.8 * x
    return pd.DataFrame({"x": x, "y": rng.normal(np.where(is_upper, 4 + 5 * x, -2 * x), 0.5)})


def is_in_band(result, new_data, expected, margin):
    band = result.predict(new_data, "confidence")
    return (band.lower - margin <= expected) & (expected <= band.upper + margin)


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ s(x)"])
def test_prediction_switches_to_higher_branch(rng, tmp_path, formula):
    result = modereg(formula, make_switching_branches(rng, 1_500))
    band = result.predict({"x": GRID}, "confidence")
    expected = np.where(GRID > 0.5, 4 + 5 * GRID, -2 * GRID)
    is_far_from_switch = np.abs(GRID - 0.5) > 0.15
    assert_allclose(band.fit[is_far_from_switch], expected[is_far_from_switch], atol=0.3)
    assert ((band.lower - 0.1 < expected) & (expected < band.upper + 0.1)).all()
    assert (band.upper - band.lower)[is_far_from_switch].median() < 0.6
    assert_allclose(result.predict_terms({"x": GRID}).sum(axis=1), band.fit)
    values = np.linspace(-5, 12, 851)
    assert_allclose(result.density({"x": [0.1, 0.9]}, values).idxmax(axis=1), [-0.2, 8.5], atol=0.3)
    averages = result.adjusted({"x": [0.1, 0.9]})
    assert_allclose(averages.estimate, result.predict({"x": [0.1, 0.9]}))
    assert averages.std_error.between(0.01, 0.3).all()
    result.save(tmp_path / "fit", data=False)
    assert_allclose(load(tmp_path / "fit").predict({"x": GRID}, "confidence"), band)


@pytest.mark.slow
def test_prediction_is_never_between_parallel_branches(rng):
    x = rng.random(1_500)
    y = rng.normal(6 * (rng.random(len(x)) < 0.1 + 0.8 * x), 0.5)
    predicted = modereg("y ~ s(x)", {"x": x, "y": y}).predict({"x": GRID})
    assert (np.minimum(abs(predicted), abs(predicted - 6)) < 0.5).all()


@pytest.mark.slow
def test_smooth_ignores_minority_crossing_branch(rng):
    x = rng.random(1_500)
    y = rng.normal(np.where(rng.random(len(x)) < 0.65, 4 * x, 4 - 4 * x), 0.3)
    assert_allclose(modereg("y ~ s(x)", {"x": x, "y": y}).predict({"x": GRID}), 4 * GRID, atol=0.1)


def test_narrow_minority_mode_is_selected_and_secondary_mode_reported(rng):
    x = rng.random(1500)
    is_narrow = rng.random(1500) < 0.35
    y = np.sin(6 * x) + np.where(is_narrow, rng.normal(0, 0.2, 1500), rng.normal(5, 0.55, 1500))
    result = modereg("y ~ s(x)", {"x": x, "y": y})
    assert compute_rmse(result.fittedvalues, np.sin(6 * x)) < 0.05
    assert "multimodereg" in result.summary().notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, "gaussian"])
def test_band_reaches_one_branch_at_every_point(rng, kernel):
    x = rng.random(1200)
    new_data = pd.DataFrame({"x": np.linspace(0.05, 0.95, 120)})
    y = x + 5 * (rng.random(1200) > 0.15 + 0.7 * x) + rng.normal(0, 0.4, 1200)
    result = modereg("y ~ s(x)", {"x": x, "y": y}, kernel=kernel)
    assert (
        is_in_band(result, new_data, new_data.x, 0.8)
        | is_in_band(result, new_data, new_data.x + 5, 0.8)
    ).all()
