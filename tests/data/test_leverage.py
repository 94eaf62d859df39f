"""Extreme values and rows of high leverage."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import SplineTransformer
from synthetic_data import create_rng, make_linear_data

from pymode import modereg


@pytest.fixture(scope="module", params=["y ~ x", "y ~ s(x)"])
def result_without_first_row(request):
    return modereg(request.param, make_linear_data(create_rng())[1:])


@pytest.mark.slow
@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize("value", [-999, 1e12, 1e300])
def test_one_extreme_value_has_no_influence(linear_data, result_without_first_row, column, value):
    linear_data.loc[0, column] = value
    result = modereg(result_without_first_row.formula, linear_data)
    expected = result_without_first_row.predict(None, "confidence")
    actual = result.predict(linear_data[1:], "confidence")
    assert_allclose(actual.fit, expected.fit, atol=0.02)
    assert actual.se.mean() == pytest.approx(expected.se.mean(), rel=0.3)
    assert np.ptp(result.plot().get_ylim()) < 6


@pytest.mark.slow
@pytest.mark.parametrize("outlier_fraction", [0.1, 0.2])
@pytest.mark.parametrize("predictor_count", [1, 5])
@pytest.mark.parametrize(("outlier_location", "outlier_sd"), [(10, 0.01), (10, 0.5), (4, 0.1)])
def test_high_leverage_outlier_cluster_is_downweighted(
    rng, outlier_fraction, predictor_count, outlier_location, outlier_sd
):
    row_count = 300
    outlier_count = int(300 * outlier_fraction)
    x = rng.normal(size=(row_count, predictor_count))
    y = 1 + x[:, 0] + rng.normal(size=row_count)
    x[:outlier_count] = outlier_location + rng.normal(
        0, outlier_sd, (outlier_count, predictor_count)
    )
    y[:outlier_count] = rng.normal(-3, outlier_sd, outlier_count)
    result = modereg("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y))
    assert_allclose(result.params, np.r_[1, 1, np.zeros(predictor_count - 1)], atol=0.3)
    assert result.robustness_weights[:outlier_count].mean() < 0.1


@pytest.mark.parametrize("right_side", ["bs(x, 5) * g", "x * g + I(x**2) * g", "poly(x, 3) * g"])
def test_basis_expansion_does_not_exclude_tail_rows(rng, right_side):
    x = rng.lognormal(-1, 0.7, 300)
    g = rng.choice(list("abc"), 300)
    mode = 2 * x**2
    result = modereg(f"y ~ {right_side}", {"x": x, "g": g, "y": mode + rng.normal(0, 0.3, 300)})
    # An excluded row would be extrapolated to, so the maximum error is what detects it.
    assert np.abs(result.fittedvalues - mode).max() < 1
    assert np.quantile(np.abs(result.fittedvalues - mode), 0.95) < 0.5


def test_precomputed_spline_columns_do_not_exclude_tail_rows(rng):
    x = rng.lognormal(-1, 0.7, 150)
    splines = SplineTransformer(4, knots="quantile", include_bias=False)
    data = pd.DataFrame(splines.fit_transform(x[:, None]), columns=[*"abcde"])
    data = data.assign(g=rng.choice(list("uvw"), 150), y=2 * x + rng.normal(0, 0.3, 150))
    result = modereg("y ~ (a + b + c + d + e) * g", data)
    assert np.abs(result.fittedvalues - 2 * x).max() < 1


def test_high_leverage_inliers_reduce_standard_error(rng):
    x = rng.lognormal(0, 1.5, 500)
    result = modereg("y ~ x", {"x": x, "y": x + rng.normal(size=500)})
    least_squares_se = 1 / np.sqrt(500 * x.var())
    assert 0.8 < result.bse["x"] / least_squares_se < 1.5
