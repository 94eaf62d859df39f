"""The IRLS solver, against a general-purpose optimizer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from pymode.kernels.modal import MODAL_KERNELS
from pymode.matrix import DenseMatrix
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.links import LINKS
from pymode.solver.losses import ModalLoss
from pymode.solver.penalties import Lasso, Ridge


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "quartic", "triangular"])
@pytest.mark.parametrize("penalty", [Ridge(np.full(4, 0.01)), Lasso(np.full(4, 0.01), np.eye(4))])
def test_objective_is_non_increasing(rng, kernel, penalty):
    design = rng.normal(size=(200, 4))
    problem = Problem(
        DenseMatrix(design), design[:, 0] + rng.standard_t(2, 200), np.full(200, 0.005), penalty
    )
    loss = ModalLoss(1.0, MODAL_KERNELS[kernel])
    starts = rng.normal(size=(6, 4))
    objectives = [
        problem.compute_objective(loss, solve_irls(problem, loss, starts, 0, step_count).coef)
        for step_count in range(15)
    ]
    assert (np.diff(objectives, axis=0) < 1e-6).all()
    assert (objectives[-1] < objectives[0]).all()


def test_converged_is_false_at_iteration_limit(rng):
    design = rng.normal(size=(200, 4))
    problem = Problem(
        DenseMatrix(design), design[:, 0], np.full(200, 0.005), Ridge(np.full(4, 1e-3))
    )
    assert not solve_irls(problem, ModalLoss(1.0), problem.create_zero_coef(), 1e-8, 1).converged[0]
    assert solve_irls(problem, ModalLoss(1.0), problem.create_zero_coef(), 1e-8, 100).converged[0]


@pytest.mark.parametrize("link", [LINKS["identity"], LINKS["log"]], ids=["identity", "log"])
def test_solver_supports_link_and_row_specific_bandwidth(rng, link):
    x = np.c_[np.ones(300), rng.random((300, 2))]
    relative_scale = np.exp(2 * x[:, 1] - 1)
    penalty_weights = np.array([0, 0.01, 0.01])
    y = link.apply_inverse(x @ [1, 2, -1]) + 0.3 * relative_scale * rng.standard_t(3, 300)

    def compute_objective(coef):
        u = (y - link.apply_inverse(x @ coef)) / (2 * relative_scale)
        return 4 * np.mean(1 - np.exp(-(u**2))) + penalty_weights @ coef**2

    problem = Problem(
        DenseMatrix(x), y, np.full(300, 1 / 300), Ridge(penalty_weights), link, relative_scale
    )
    solution = solve_irls(problem, ModalLoss(2.0), np.outer([0, 1], np.ones(3)), 1e-7, 500)
    assert solution.converged.all()
    assert_allclose(
        solution.coef, [minimize(compute_objective, [1, 2, -1], tol=1e-10).x] * 2, atol=1e-4
    )
    objectives = [
        compute_objective(
            solve_irls(problem, ModalLoss(2.0), problem.create_zero_coef(), 0, step_count).coef[0]
        )
        for step_count in range(9)
    ]
    assert (np.diff(objectives) < 1e-12).all()
