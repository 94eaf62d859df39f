"""Ridge and lasso penalties (the Markov paper's eq. 8), and cone constraints."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_kernel_matrix
from scipy.optimize import minimize

from pymode import modereg
from pymode.matrix import DenseMatrix
from pymode.solver.penalties import Cone

IRLS_WEIGHT_FUNCTIONS = {
    "gaussian": lambda u: np.exp(-(u**2)),
    "epanechnikov": lambda u: 1.0 * (np.abs(u) <= 1),
    "quartic": lambda u: 2 * np.maximum(1 - u**2, 0),
}


def compute_negative_gradient(result, matrix, kernel="gaussian"):
    """Return the negative gradient of the mean loss with respect to the kernel coefficients."""
    residuals = result.resid.to_numpy()
    return (
        2
        * matrix
        @ (IRLS_WEIGHT_FUNCTIONS[kernel](residuals / result.bandwidth) * residuals)
        / len(residuals)
    )


@pytest.mark.parametrize("kernel", IRLS_WEIGHT_FUNCTIONS)
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x - 1"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_solution_satisfies_optimality_conditions(sine_data, kernel, formula, penalty):
    options = {"modal_kernel": kernel, "penalty": penalty, "lengthscale": 0.2, "lam": 0.003}
    result = modereg(formula, sine_data, kernel="gaussian", bandwidth=1.0, **options)
    matrix = compute_kernel_matrix(sine_data.x, 0.2)
    alpha = result.dual_coef.to_numpy()
    negative_gradient = compute_negative_gradient(result, matrix, kernel)
    assert np.ptp(result.fittedvalues - matrix @ alpha) < 1e-4
    if penalty == "l2":
        assert_allclose(negative_gradient, 2 * 0.003 * alpha, atol=1e-6)
    else:
        assert 0 < np.count_nonzero(alpha) < 15
        assert_allclose(
            negative_gradient[alpha != 0], 0.003 * np.sign(alpha[alpha != 0]), rtol=1e-2
        )
        assert np.abs(negative_gradient).max() < 0.003 * 1.01


def test_support_points_appear_in_summary_and_plot(sine_data):
    result = modereg("y ~ s(x)", sine_data, penalty="l1")
    support = sine_data.x[result.dual_coef != 0]
    assert ["Support points:", str(len(support))] == result.summary().tables[0].data[-1][:2]
    assert_allclose(result.plot().lines[-1].get_xdata(), support)


@pytest.mark.slow
def test_lasso_selects_five_of_500_slopes_despite_outliers():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 500)) * rng.uniform(0.1, 10, 500)
    y = (x[:, :5] / x[:, :5].std(axis=0)) @ [3, -3, 2, -2, 2] + rng.normal(size=200)
    y[:20] += rng.normal(40, 10, 20)
    result = modereg("y ~ .", pd.DataFrame(x).add_prefix("x").assign(y=y), penalty="l1")
    standardized_slopes = (result.params[1:] * x.std(axis=0)).abs()
    assert (standardized_slopes[:5] > 1).all()
    assert (standardized_slopes[5:] < 0.3).all()
    assert (standardized_slopes[5:] > 0).sum() < 15
    assert result.pvalues.isna().all()
    assert "P>" not in result.summary().as_text()
    with pytest.raises(ValueError, match="invalid"):
        result.t_test("x0 = 0")


def test_ridge_penalizes_standardized_slopes(additive_data):
    result = modereg("y ~ x + k", additive_data, penalty="l2", lam=0.5, bandwidth=1e5)
    columns = additive_data[["x", "k"]]
    scaled = ((columns - columns.mean()) / columns.std(ddof=0)).to_numpy()
    slopes = np.linalg.solve(
        scaled.T @ scaled / 400 + 0.5 * np.eye(2), scaled.T @ additive_data.y / 400
    )
    assert_allclose(result.params[1:], slopes / columns.std(ddof=0), rtol=1e-6)


def test_cone_solves_quadratic_program(rng):
    x = rng.normal(size=(50, 6))
    y = rng.normal(size=50)
    constraints = rng.normal(size=(9, 6)) + 1
    actual = Cone(np.full(6, 2.0), constraints).solve_least_squares(
        DenseMatrix(x), np.ones((1, 50)), y[None], np.zeros((1, 6))
    )
    expected = minimize(
        lambda coefficients: np.sum((y - x @ coefficients) ** 2) + 2 * coefficients @ coefficients,
        np.zeros(6),
        constraints={"type": "ineq", "fun": lambda coefficients: constraints @ coefficients},
        tol=1e-12,
    )
    assert_allclose(actual[0], expected.x, atol=1e-6)
