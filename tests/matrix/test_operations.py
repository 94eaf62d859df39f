"""Every kind of matrix gives the same products and inverses as NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from pymode.matrix import (
    DenseMatrix,
    FactoredMatrix,
    build_indexed_matrix,
    invert_information,
    stack_columns,
)
from pymode.matrix.indexed import IndexedMatrix, wrap_index_matrix
from pymode.matrix.two_way_tables import build_padded_segment

ROW_COUNT = 6_000


@pytest.fixture(params=["dense", "indexed", "both"])
def matrix_and_array(request, rng):
    """A `Matrix` of each kind, and the NumPy array that it represents."""
    dense_array = np.c_[np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, 2))]
    basis = rng.normal(size=(50, 30))
    row_indices = rng.integers(50, size=(ROW_COUNT, 2))
    entries = rng.normal(size=(ROW_COUNT, 2))
    indexed_matrix = build_indexed_matrix(row_indices, entries, basis)
    indexed_array = (basis[row_indices] * entries[..., None]).sum(axis=1)
    assert isinstance(indexed_matrix, IndexedMatrix)
    if request.param == "dense":
        return stack_columns([DenseMatrix(dense_array)]), dense_array
    if request.param == "indexed":
        return stack_columns([indexed_matrix]), indexed_array
    matrix = stack_columns([DenseMatrix(dense_array), indexed_matrix, indexed_matrix])
    return matrix, np.hstack([dense_array, indexed_array, indexed_array])


@pytest.mark.parametrize("batch_shape", [(), (5,)])
def test_products_match_numpy(matrix_and_array, rng, batch_shape):
    matrix, x = matrix_and_array
    weights = rng.random((*batch_shape, ROW_COUNT))
    coef = rng.normal(size=(*batch_shape, x.shape[1]))
    assert_allclose(matrix.matvec(coef), coef @ x.T, atol=1e-9)
    assert_allclose(matrix.rmatvec(weights), weights @ x)
    assert_allclose(matrix.compute_gram(weights), (x.T * weights[..., None, :]) @ x)


def test_slicing_and_transforms_match_numpy(matrix_and_array, rng):
    matrix, x = matrix_and_array
    row_indices = rng.integers(ROW_COUNT, size=5_000)
    middle = np.cov(x.T)
    aggregator = sparse.csr_array(rng.random((4, ROW_COUNT)))
    assert_allclose(matrix.compute_quadratic_forms(middle), ((x @ middle) * x).sum(axis=1))
    assert_allclose(matrix.aggregate_rows(aggregator), aggregator @ x)
    for selector in (row_indices, row_indices[:3], slice(10, 20)):
        assert_allclose(
            matrix.take(selector).select_columns(slice(1, None)).toarray(),
            x[selector, 1:],
            atol=1e-12,
        )
    shift = np.r_[0, rng.normal(size=x.shape[1] - 1)] * (x[:, 0] == 1).all()
    assert_allclose(
        matrix.apply_affine_map(shift, middle).toarray(), (x - shift) @ middle, atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("dense_column_count", [0, 3])
def test_block_inverse_matches_numpy(rng, dense_column_count):
    indicators = sparse.csr_array(np.eye(600)[rng.integers(600, size=5_000)])
    slopes = indicators.multiply(rng.normal(size=(5_000, 1)))
    x = sparse.hstack([rng.normal(size=(5_000, dense_column_count)), indicators, slopes]).tocsr()
    inverse = invert_information(sparse.csr_array(x.T @ x), 0.5)
    assert isinstance(inverse, FactoredMatrix)
    assert inverse.dense_factor.shape[1] == dense_column_count
    expected = np.linalg.inv((x.T @ x).toarray() + 0.5 * np.eye(x.shape[1]))
    assert_allclose(inverse.toarray(), expected, atol=1e-10)


def test_table_based_products_match_numpy(rng):
    row_indices = np.c_[rng.integers(20, size=9_000), rng.integers(20, 60, size=(9_000, 2))]
    entries = np.c_[np.ones(9_000), rng.normal(size=(9_000, 2))]
    basis = rng.normal(size=(60, 40))
    matrix = build_indexed_matrix(row_indices, entries, basis)
    weights = rng.random(9_000)
    assert isinstance(matrix, IndexedMatrix)
    assert len(matrix._segments) == 2
    x = (basis[row_indices] * entries[..., None]).sum(axis=1)
    middle = np.cov(x.T)
    assert_allclose(matrix.compute_gram(weights), x.T * weights @ x)
    assert_allclose(matrix.compute_quadratic_forms(middle), (x @ middle * x).sum(axis=1))


def test_row_forms_of_ragged_index_match_numpy(rng):
    index = sparse.random_array((2_000, 50), density=0.03, format="csr", rng=rng)
    basis = rng.normal(size=(50, 200))
    matrix = wrap_index_matrix(index, basis)
    assert build_padded_segment(index, basis)
    x = index @ basis
    middle = np.cov(x.T)
    assert_allclose(matrix.compute_quadratic_forms(middle), (x @ middle * x).sum(axis=1))
