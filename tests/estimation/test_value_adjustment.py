"""The multinomial likelihood that adjusts the probabilities of a discrete response's values."""

import numpy as np
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from pymode.estimation.value_adjustment import MultinomialLikelihood


def test_weighted_derivatives_match_finite_differences(rng):
    likelihood = MultinomialLikelihood(
        design_matrix=rng.normal(size=(50, 2)),
        offsets=rng.normal(size=(50, 4)),
        classes=rng.integers(4, size=50),
        weights=rng.dirichlet(np.ones(50)),
    )
    coef = rng.normal(size=(2, 3))

    def compute_objective(flat_coef):
        return likelihood.compute_objective(flat_coef.reshape(coef.shape), np.zeros(coef.size))

    score, information = likelihood.compute_derivatives(coef)
    assert_allclose(score, approx_fprime(coef.ravel(), compute_objective, centered=True), atol=1e-7)
    assert_allclose(information, -approx_hess(coef.ravel(), compute_objective), atol=1e-5)
