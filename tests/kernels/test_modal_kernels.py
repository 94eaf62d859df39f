"""Kernels on the residuals."""

import numpy as np
import pytest
from reference import MODAL_KERNEL_FUNCTIONS, compute_mean_loss, compute_rmse

from pymode import modereg


@pytest.mark.parametrize("kernel", MODAL_KERNEL_FUNCTIONS)
def test_each_modal_kernel_finds_global_minimum(rng, kernel):
    y = np.r_[rng.normal(8, 0.2, 120), rng.normal(0, 2, 280)]
    result = modereg("y ~ 1", {"y": y}, modal_kernel=kernel, bandwidth=0.5)
    grid_minimum = compute_mean_loss(y - np.linspace(-5, 10, 6001)[:, None], 0.5, kernel).min()
    assert result.converged
    assert compute_mean_loss(result.resid, 0.5, kernel) <= grid_minimum + 1e-5


def assert_accurate_and_efficient(result, data):
    """Check a fit to `make_sine_data` against the true mode and the information bound."""
    band = result.predict(interval="confidence")
    assert compute_rmse(band.fit, data["mode"]) < 0.08
    assert ((band.fit - data["mode"]).abs() < 3 * band.se).all()
    # Student's t has location information (df + 1) / ((df + 3) * scale**2).
    information = 3 / (5 * 0.2**2)
    efficient_se = np.sqrt(result.edf / (len(data) * information))
    assert 0.9 < np.sqrt(np.mean(band.se**2)) / efficient_se < 1.8


@pytest.mark.parametrize("kernel", MODAL_KERNEL_FUNCTIONS)
def test_default_fit_with_each_modal_kernel(sine_data, kernel):
    result = modereg("y ~ s(x)", sine_data, modal_kernel=kernel)
    assert result.converged
    assert_accurate_and_efficient(result, sine_data)


def test_uniform_kernel_window_has_at_least_as_many_rows_as_true_line(linear_data):
    result = modereg("y ~ x", linear_data, modal_kernel="uniform", bandwidth=0.2)
    assert (result.resid.abs() <= 0.2).sum() >= (
        (linear_data.y - 1 - 2 * linear_data.x).abs() <= 0.2
    ).sum()
    assert 0.03 < result.bse["x"] < 0.3
    assert result.bootstrap(49).bse["x"] == pytest.approx(result.bse["x"], rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", MODAL_KERNEL_FUNCTIONS)
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_coefficient_penalty_with_each_modal_kernel(sine_data, kernel, penalty):
    result = modereg("y ~ s(x)", sine_data, penalty=penalty, modal_kernel=kernel)
    assert_accurate_and_efficient(result, sine_data)
