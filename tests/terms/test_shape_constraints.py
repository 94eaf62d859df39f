"""Monotone, convex and concave smooths."""

import numpy as np
import pytest

from pymode import modereg


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*outside the range")
@pytest.mark.parametrize("options", [{}, {"bandwidth": 1.0}, {"penalty": "l2"}])
@pytest.mark.parametrize(
    ("shape", "order", "sign"),
    [("increasing", 1, 1), ("decreasing", 1, -1), ("convex", 2, 1), ("concave", 2, -1)],
)
def test_shape_constraint_holds_on_dense_and_extrapolated_grids(rng, shape, order, sign, options):
    x = np.r_[rng.lognormal(0, 0.6, 300), 90]
    data = {
        "x": x,
        "y": np.sin(3 * x) + sign * np.minimum(x, 4) ** order / 3 + rng.normal(0, 0.2, 301),
    }
    result = modereg(f"y ~ s(x, shape={shape!r})", data, **options)
    for grid in (np.linspace(-1, 6, 5000), np.linspace(-50, 200, 5000)):
        assert (sign * np.diff(result.predict({"x": grid}), order) > -1e-9).all()


def test_trend_opposite_to_constraint_gives_flat_fit(linear_data):
    result = modereg("y ~ s(x, shape='decreasing')", linear_data)
    assert np.ptp(result.fittedvalues) < 1e-6
    assert result.smooth_table.edf.item() < 0.01
    assert result.smooth_table.pvalue.item() > 0.9
