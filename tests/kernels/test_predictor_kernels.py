"""Kernels on the predictors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

from pymode import modereg


def compute_asymmetric_kernel(a, b):
    difference = a - b.T
    return np.exp(-((difference / 0.2) ** 2)) * (1 + 2 * difference) - 0.3


def test_polynomial_kernel_recovers_cubic(rng):
    x = rng.uniform(-2, 2, 300)
    result = modereg(
        "y ~ x", {"x": x, "y": x**3 - x + rng.normal(0, 0.2, 300)}, kernel="polynomial"
    )
    assert compute_rmse(result.fittedvalues, x**3 - x) < 0.06


def test_summary_reports_binding_max_rank(rng):
    data = pd.DataFrame(rng.random((300, 7))).add_prefix("x").assign(y=rng.normal(size=300))
    options = {"kernel": "gaussian", "bandwidth": 2, "lengthscale": 0.7, "lam": 0.01}
    assert "max_rank" in modereg("y ~ .", data, max_rank=30, **options).summary().as_text()
    assert "max_rank" not in modereg("y ~ .", data, **options).summary().as_text()


@pytest.mark.slow
def test_joint_kernel_handles_mixed_scales_factors_and_irrelevant_predictors(additive_data):
    data = additive_data.assign(x=additive_data.x * 1e6, w=additive_data.w * 1e-3)
    result = modereg("y ~ x + z + w + g", data, kernel="gaussian")
    assert compute_rmse(result.fittedvalues, additive_data["mode"]) < 0.13
    assert result.lengthscale["w"] / 1e-3 > 10 * result.lengthscale["z"]


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_asymmetric_kernel_works_with_coefficient_penalties(sine_data, penalty):
    result = modereg("y ~ x", sine_data, kernel=compute_asymmetric_kernel, penalty=penalty)
    x = sine_data[["x"]].to_numpy()
    assert compute_rmse(result.fittedvalues, sine_data["mode"]) < 0.08
    assert (
        np.ptp(result.fittedvalues - result.dual_coef.to_numpy() @ compute_asymmetric_kernel(x, x))
        < 1e-4
    )


@pytest.mark.parametrize(
    ("kernel", "requirement"),
    [(compute_asymmetric_kernel, "symmetric"), (lambda a, b: -abs(a - b.T), "positive definite")],
)
def test_rkhs_penalty_requires_positive_definite_kernel(sine_data, kernel, requirement):
    with pytest.raises(ValueError, match=f"kernel is not {requirement}.*l2"):
        modereg("y ~ x", sine_data, kernel=kernel)


def test_callable_kernel_matches_named_kernel(sine_data):
    options = {"bandwidth": 1.0, "lam": 1e-3}
    actual = modereg(
        "y ~ x", sine_data, kernel=lambda a, b: np.exp(-(((a - b.T) / 0.3) ** 2)), **options
    )
    expected = modereg("y ~ x", sine_data, kernel="gaussian", lengthscale=0.3, **options)
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-5)
