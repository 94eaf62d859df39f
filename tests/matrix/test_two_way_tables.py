"""Products by two-way tables equal the dense products."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from pymode.matrix import DenseMatrix
from pymode.matrix.indexed import IndexedMatrix, build_index_matrix, compute_cross_gram

ROW_COUNT = 200


def build_matrix_and_array(rng, dense_count, level_count):
    """Return an `IndexedMatrix` and its array, with a factor, a slope and a term of two slots."""
    dense = rng.normal(size=(ROW_COUNT, dense_count))
    indices = rng.integers(level_count, size=(ROW_COUNT, 4)) + level_count * np.array([0, 1, 2, 2])
    entries = np.c_[np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, 3))]
    index = build_index_matrix(indices, entries, 3 * level_count)
    # The first two terms share their columns, so their blocks of a product must be summed.
    index_basis = block_diag(
        rng.normal(size=(2 * level_count, 4)), rng.normal(size=(level_count, 3))
    )
    basis = np.vstack([rng.normal(size=(dense_count, 7)), index_basis])
    matrix = IndexedMatrix(DenseMatrix(dense), index, basis)
    assert [segment.slot_count for segment in matrix._segments] == [1, 1, 2]
    return matrix, np.c_[dense, index.toarray()] @ basis


@pytest.mark.parametrize("left_dense_count", [0, 2])
@pytest.mark.parametrize("right_dense_count", [0, 5])
def test_cross_gram_matches_numpy(rng, left_dense_count, right_dense_count):
    left, left_array = build_matrix_and_array(rng, left_dense_count, level_count=5)
    right, right_array = build_matrix_and_array(rng, right_dense_count, level_count=8)
    weights = rng.normal(size=ROW_COUNT)
    assert_allclose(compute_cross_gram(left, right, weights), left_array.T * weights @ right_array)


@pytest.mark.parametrize("dense_count", [0, 2])
def test_gram_and_quadratic_forms_match_numpy(rng, dense_count):
    matrix, array = build_matrix_and_array(rng, dense_count, level_count=5)
    weights = rng.random(ROW_COUNT)
    middle = np.cov(array.T)
    assert_allclose(matrix.compute_gram(weights), array.T * weights @ array)
    assert_allclose(matrix.compute_quadratic_forms(middle), (array @ middle * array).sum(axis=1))
