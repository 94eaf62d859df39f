"""The conditional density, and its prediction intervals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import trapezoid

from pymode import modereg


@pytest.mark.parametrize("link", ["identity", "log"])
def test_density_matches_true_density_and_prediction_intervals(rng, link):
    x = rng.random(3000)
    new_data = {"x": [0.2, 0.8]}
    y = np.linspace(0, 60, 6001)
    result = modereg("y ~ x", {"x": x, "y": rng.gamma(4, 1 + x)}, link=link)
    density = result.density(new_data, y)
    limits = result.predict(new_data, "prediction", alpha=0.2)
    expected = stats.gamma(4, scale=np.array([[1.2], [1.8]])).pdf(y)
    assert (trapezoid(abs(density - expected), y) < 0.13).all()
    assert_allclose(density.idxmax(axis=1), limits.fit, atol=0.02)
    is_inside = (limits[["lower"]].to_numpy() <= y) & (y <= limits[["upper"]].to_numpy())
    assert_allclose(trapezoid(density * is_inside, y), 0.8, atol=0.015)


def test_density_excludes_point_mass_and_missing_rows(rng):
    x = rng.random(2000)
    y = np.linspace(-3, 12, 3001)
    data = {"x": x, "y": rng.normal(2 + x).clip(0) * (rng.random(2000) < x)}
    result = modereg("y ~ x", data)
    new_data = pd.DataFrame({"x": [0.3, np.nan, 0.9]}, list("abc"))
    density = result.density(new_data, y)
    assert_allclose(trapezoid(density, y), 1 - result.pile.predict(new_data), atol=0.005)
    assert not density.loc[["a", "c"], y < 0].any().any()
    assert list(density.index) == list("abc")


@pytest.mark.filterwarnings("ignore:.*outside the range")
@pytest.mark.parametrize("alpha", [0.05, 0.2])
def test_prediction_intervals_cover_conditionally_under_changing_shape(rng, alpha):
    x = rng.random(12_000)
    side = rng.choice([-1, 1], 12_000)
    noise = side * np.exp(x) * (rng.gamma(2, size=12_000) - 1)
    data = pd.DataFrame({"x": x, "side": side, "y": x + noise})
    new_data = data[3000:]
    limits = modereg("y ~ x + side", data[:3000]).predict(new_data, "prediction", alpha)
    is_covered = new_data.y.between(limits.lower, limits.upper)
    for stratum in (new_data.side, (3 * new_data.x).astype(int)):
        assert (is_covered.groupby(stratum).mean() - 1 + alpha).between(-0.025, 0.05).all()
    # One pooled shape would give both sides the same limits about the mode.
    assert ((limits.upper + limits.lower - 2 * limits.fit) * new_data.side > 0).all()
