"""The score sums and the degrees of freedom of the sandwich covariance."""

import numpy as np
from numpy.testing import assert_allclose

from pymode.dependence.sampling import Clustered, Independent
from pymode.inference.sandwich import SandwichBasis, _compute_model_meat
from pymode.inference.score_sums import Influence, ScoreSums
from pymode.matrix import DenseMatrix
from pymode.solver.working_response import WorkingResponse


def sum_least_squares_scores(columns, residuals, case_weights, sampling):
    """Return the `ScoreSums` of weighted least squares, with leverages of 0."""
    zeros = np.zeros(len(residuals))
    working = WorkingResponse(fitted=zeros, weights=case_weights, score=case_weights * residuals)
    influence = Influence(DenseMatrix(columns), working.score, sampling, censoring=None)
    return ScoreSums.from_rows(influence, working, leverages=zeros, case_weights=case_weights)


def test_model_meat_equals_empirical_meat_for_residuals_of_equal_size(rng):
    columns = rng.normal(size=(60, 3))
    case_weights = rng.uniform(0.2, 5, 60)
    residuals = rng.choice([-2.0, 2.0], 60)
    sums = sum_least_squares_scores(columns, residuals, case_weights, Independent())
    assert_allclose(_compute_model_meat(sums), 4 * columns.T * case_weights**2 @ columns)


def test_degrees_of_freedom_are_cluster_count_minus_one(rng):
    columns = rng.normal(size=(60, 3))
    sampling = Clustered(np.arange(60) % 6)
    sums = sum_least_squares_scores(columns, rng.normal(size=60), np.ones(60), sampling)
    basis = SandwichBasis(columns.T @ columns, penalty=np.zeros(3), prior_penalty=np.zeros(3))
    sandwich = basis.compute_sandwich(
        sums, biases=np.zeros((0, 3)), has_scale_model=True, inflates_prior=False
    )
    assert sandwich.covariance.df == 5
