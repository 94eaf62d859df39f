"""Moments of binned residuals."""

import numpy as np
import pytest

from pymode.noise.histogram import Histogram, UniformGrid


def test_variance_of_weighted_mean_matches_unbinned_formula(rng):
    values = rng.normal(size=200)
    weights = rng.exponential(size=200)
    grid = UniformGrid(center=0.0, step=0.01, half_count=500)
    deviations = values - np.average(values, weights=weights)
    expected = np.sum((weights * deviations) ** 2) / weights.sum() ** 2
    histogram = Histogram.from_values(values, weights, grid)
    assert histogram.compute_variance(grid.points) == pytest.approx(expected, rel=1e-3)
