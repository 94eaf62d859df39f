"""The mergeable quantile sketch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymode.formula.sketch import QuantileSketch


def test_sketch_preserves_extrema_moments_and_quantiles(rng):
    x = np.sort(rng.lognormal(size=300_000))
    first_sketch, *other_sketches = map(
        QuantileSketch.from_values, np.split(x, [1, 70_000, 200_000])
    )
    values = sum(other_sketches, first_sketch).generate_values()
    for statistic in (np.min, np.max, np.mean, np.std):
        assert statistic(values) == pytest.approx(statistic(x), rel=1e-4)
    assert_allclose(
        np.quantile(values, [0.25, 0.5, 0.9]), np.quantile(x, [0.25, 0.5, 0.9]), rtol=0.002
    )
