"""At fixed hyperparameters, the kernel fit minimizes the objective that the papers define."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from reference import (
    MODAL_KERNEL_FUNCTIONS,
    PREDICTOR_KERNEL_FUNCTIONS,
    compute_kernel_matrix,
    solve_algorithm_1,
)
from sklearn.kernel_ridge import KernelRidge

from pymode import modereg

FIXED_HYPERPARAMETERS = {"bandwidth": 0.6, "lengthscale": 0.3, "lam": 1e-3}


@pytest.mark.parametrize("kernel", PREDICTOR_KERNEL_FUNCTIONS)
def test_agrees_with_dense_algorithm_1(sine_data, kernel):
    result = modereg("y ~ x", sine_data, kernel=kernel, **FIXED_HYPERPARAMETERS)
    matrix = compute_kernel_matrix(sine_data.x, 0.3, kernel)
    expected = solve_algorithm_1(
        matrix, sine_data.y, 0.6, 2 * len(sine_data) * 1e-3, sine_data["mode"]
    )
    assert result.converged
    assert_allclose(result.fittedvalues, expected, atol=1e-4 * sine_data.y.std())
    curve = matrix @ result.dual_coef
    assert_allclose(curve - curve.mean(), expected - expected.mean(), atol=1e-3)


def test_joint_kernel_agrees_with_dense_algorithm_1(additive_data):
    lengthscales = {"x": 1.5, "z": 0.4}
    result = modereg(
        "y ~ x + z",
        additive_data,
        kernel="gaussian",
        bandwidth=1.5,
        lengthscale=lengthscales,
        lam=1e-3,
    )
    matrix = compute_kernel_matrix(additive_data[["x", "z"]], np.array([1.5, 0.4]))
    expected = solve_algorithm_1(
        matrix, additive_data.y, 1.5, 2 * len(additive_data) * 1e-3, additive_data["mode"]
    )
    assert result.formula == "y ~ s(x, z)"
    assert_allclose(result.fittedvalues, expected, atol=1e-4 * additive_data.y.std())


def test_wide_bandwidth_gives_least_squares(additive_data):
    actual = modereg("y ~ x + g", additive_data, bandwidth=1e5)
    ols = smf.ols("y ~ x + g", additive_data)
    assert_allclose(actual.params[ols.exog_names], ols.fit().params, atol=1e-7)
    assert_allclose(actual.bse[ols.exog_names], ols.fit(cov_type="HC1").bse, rtol=0.02)


def test_wide_bandwidth_gives_kernel_ridge_regression(sine_data):
    result = modereg(
        "y ~ x", sine_data, kernel="gaussian", **FIXED_HYPERPARAMETERS | {"bandwidth": 1e5}
    )
    centering = np.eye(len(sine_data)) - 1 / len(sine_data)
    matrix = centering @ compute_kernel_matrix(sine_data.x, 0.3) @ centering
    ridge = KernelRidge(alpha=len(sine_data) * 1e-3, kernel="precomputed").fit(
        matrix, centering @ sine_data.y
    )
    assert_allclose(result.fittedvalues, ridge.predict(matrix) + sine_data.y.mean(), atol=1e-4)


def test_fixed_bandwidth_is_consistent_under_cauchy_noise(rng):
    x = rng.normal(size=4000)
    result = modereg("y ~ x", {"x": x, "y": 1 + 2 * x + rng.standard_cauchy(4000)}, bandwidth=3)
    assert_allclose(result.params, [1, 2], atol=0.08)


def test_modal_risk_equals_residual_density_at_zero(sine_data):
    result = modereg("y ~ s(x)", sine_data, **FIXED_HYPERPARAMETERS)
    density = np.exp(-((result.resid / 0.6) ** 2)) / (0.6 * np.sqrt(np.pi))
    assert result.modal_risk() == pytest.approx(density.mean())
    assert result.modal_risk(sine_data[:50]) == pytest.approx(density[:50].mean())
    assert_allclose(result.robustness_weights, np.exp(-((result.resid / 0.6) ** 2)), atol=1e-12)


def test_fit_without_intercept_passes_through_origin(linear_data):
    result = modereg("y ~ x - 1", linear_data, bandwidth=1e5)
    assert result.params.to_dict() == pytest.approx(
        {"x": linear_data.x @ linear_data.y / (linear_data.x @ linear_data.x)}
    )


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_breakdown_point_is_smallest_contamination_to_move_estimate(rng, kernel):
    y = rng.normal(size=200)
    options = {"bandwidth": 1.0, "modal_kernel": kernel}
    result = modereg("y ~ 1", {"y": y}, **options)
    outlier_count = int(MODAL_KERNEL_FUNCTIONS[kernel](result.resid).sum()) + 1
    assert result.breakdown_point == pytest.approx(outlier_count / (200 + outlier_count))
    below_breakdown = modereg("y ~ 1", {"y": np.r_[y, [1e3] * (outlier_count - 1)]}, **options)
    at_breakdown = modereg("y ~ 1", {"y": np.r_[y, [1e3] * outlier_count]}, **options)
    assert below_breakdown.params.iloc[0] == pytest.approx(result.params.iloc[0], abs=1e-6)
    assert at_breakdown.params.iloc[0] == pytest.approx(1e3)
