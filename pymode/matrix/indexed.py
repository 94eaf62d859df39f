"""A design matrix stored as a small basis and each row's index into it (Li and Wood 2020).

A factor or a binned smooth term has few distinct rows. Storing each once, in the basis, makes the
cost of a product depend on the index's entries per row and not on the number of columns. `Matrix`
documents the methods, and `pymode.matrix.two_way_tables` the segments and tables.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from pymode.arrays import CHUNK_CELLS, LARGE_CHUNK_CELLS, Floats, Ints, Mask, iter_chunks
from pymode.matrix.base import Matrix
from pymode.matrix.dense import DenseMatrix
from pymode.matrix.symmetric_matrix import (
    SPARSE_THRESHOLD,
    FactoredMatrix,
    SymmetricMatrix,
    as_array,
    compute_quadratic_forms,
)
from pymode.matrix.two_way_tables import (
    IndexSegment,
    build_padded_segment,
    compute_forms_by_tables,
    compute_gram_by_tables,
    multiply_segments,
    split_index,
)

MAX_COPIED_COLUMNS = 100  # with more dense columns, products avoid tables, which copy them
INDEX_COST = 4  # one index entry per row costs the time and memory of about this many dense columns
MAX_SPARSE_DENSITY = 0.3  # a Gram matrix with a larger fraction of nonzeros is stored dense


class IndexedMatrix:
    """The `Matrix` ``[dense, index] @ basis``.

    Parameters
    ----------
    dense : DenseMatrix of shape (n, d)
        Columns that are stored in full; d may be 0.
    index : sparse array of shape (n, m)
        Each row selects and weights a few rows of `basis`, such as one level of each factor.
    basis : ndarray or sparse array of shape (d + m, p)
        Sparse if it is large.
    """

    def __init__(self, dense: DenseMatrix, index: sparse.csr_array, basis: Any) -> None:
        self.dense = dense
        self.index = index
        self.basis = basis
        self.shape = (dense.shape[0], basis.shape[1])
        self.dense_column_count = dense.shape[1]

    @cached_property
    def _dense_basis(self) -> Floats:
        """The rows of `basis` that multiply `dense`."""
        return as_array(self.basis[: self.dense_column_count])

    @cached_property
    def _index_basis(self) -> Any:
        """The rows of `basis` that multiply `index`."""
        return self.basis[self.dense_column_count :]

    @cached_property
    def _segments(self) -> list[IndexSegment]:
        """The segments of `index`; empty if products should not use two-way tables."""
        if self.dense_column_count > MAX_COPIED_COLUMNS:
            return []
        return split_index(self.index, self._index_basis)

    @cached_property
    def _transposed_index(self) -> sparse.csr_array:
        return self.index.T.tocsr()

    @cached_property
    def _transposed_basis(self) -> sparse.csr_array:
        return self.basis.T.tocsr()

    def compute_weighted_transpose(self, weights: Floats) -> sparse.csr_array:
        """Return ``index' diag(weights)``."""
        transposed = self._transposed_index
        entries = transposed.data * weights[transposed.indices]
        return sparse.csr_array((entries, transposed.indices, transposed.indptr), transposed.shape)

    def matvec(self, coef: Floats) -> Floats:
        basis_values = self.basis @ coef.T
        values = (self.index @ basis_values[self.dense_column_count :]).T
        if not self.dense_column_count:
            return values
        return values + self.dense.matvec(basis_values[: self.dense_column_count].T)

    def rmatvec(self, values: Floats) -> Floats:
        dense_sums = self.dense.rmatvec(values).T
        index_sums = self.index.T @ values.T
        return (self.basis.T @ np.concatenate([dense_sums, index_sums])).T

    def compute_gram(self, weights: Floats) -> Floats:
        if weights.ndim == 2:
            return np.array([self.compute_gram(fit_weights) for fit_weights in weights])
        return as_array(self.compute_information(weights))

    def compute_information(self, weights: Floats) -> SymmetricMatrix:
        if self._segments:
            return self._compute_table_gram(weights)
        return self._compute_sparse_gram(weights)

    def _compute_table_gram(self, weights: Floats) -> Floats:
        """Return the Gram matrix, with the index's part from two-way tables."""
        index_gram = compute_gram_by_tables(self._segments, weights, self.shape[1])
        if not self.dense_column_count:
            return index_gram
        cross_part = self._cross_index_with_dense(self.dense, weights)
        dense_part = self._dense_basis.T @ self.dense.compute_gram(weights) / 2
        # With D the dense part of X and S the indexed part, X'WX = S'WS + R + R', where
        # R = S'WD + D'WD / 2.
        half_remainder = (cross_part + dense_part) @ self._dense_basis
        return index_gram + half_remainder + half_remainder.T

    def compute_cross_gram(self, right: Matrix, weights: Floats) -> Floats:
        """Return ``self' diag(weights) right``."""
        cross = np.zeros((self.shape[1], right.shape[1]))
        if self.dense_column_count:
            cross += self._dense_basis.T @ compute_cross_gram(self.dense, right, weights)
        if not (isinstance(right, IndexedMatrix) and self._segments and right._segments):
            index_cross = right.aggregate_rows(self.compute_weighted_transpose(weights))
            return cross + self._index_basis.T @ index_cross
        if right.dense_column_count:
            cross += self._cross_index_with_dense(right.dense, weights) @ right._dense_basis
        for left_segment, right_segment in product(self._segments, right._segments):
            block = multiply_segments(left_segment, right_segment, weights)
            cross[left_segment.columns, right_segment.columns] += block
        return cross

    def _cross_index_with_dense(self, dense: DenseMatrix, weights: Floats) -> Floats:
        """Return ``(index @ basis)' diag(weights) dense``."""
        weighted = np.multiply(dense.array, weights[:, None], order="C")
        return self._index_basis.T @ (self.index.T @ weighted)

    def _compute_sparse_gram(self, weights: Floats) -> SymmetricMatrix:
        """Return ``basis' G basis``, where G is the Gram matrix of ``[dense, index]``."""
        weighted_transpose = self.compute_weighted_transpose(weights)
        dense_gram = self.dense.compute_gram(weights)
        cross = self.dense.aggregate_rows(weighted_transpose)
        index_gram = weighted_transpose @ self.index
        if index_gram.shape[0] <= SPARSE_THRESHOLD:
            inner_gram = np.block([[dense_gram, cross.T], [cross, index_gram.toarray()]])
            return self.basis.T @ (self.basis.T @ inner_gram).T
        sparse_cross = sparse.csr_array(cross)
        inner_gram = sparse.block_array(
            [[dense_gram, sparse_cross.T], [sparse_cross, index_gram]], format="csr"
        )
        if not sparse.issparse(self.basis):
            return self.basis.T @ (inner_gram @ self.basis)
        gram = self._transposed_basis @ inner_gram @ self.basis
        column_count = self.shape[1]
        is_sparse = (
            column_count > SPARSE_THRESHOLD and gram.nnz < MAX_SPARSE_DENSITY * column_count**2
        )
        return gram if is_sparse else gram.toarray()

    def compute_quadratic_forms(self, middle: SymmetricMatrix) -> Floats:
        if isinstance(middle, FactoredMatrix):
            return self._compute_factored_forms(middle)
        segments = self._segments or build_padded_segment(self.index, self._index_basis)
        if segments:
            return self._compute_table_forms(segments, middle)
        row_count, column_count = self.shape
        forms = np.empty(row_count)
        for chunk in iter_chunks(row_count, column_count, LARGE_CHUNK_CELLS):
            forms[chunk] = compute_quadratic_forms(self.take(chunk).toarray(), middle)
        return forms

    def _compute_factored_forms(self, middle: FactoredMatrix) -> Floats:
        """Return the quadratic forms, as those of ``[dense, index]`` in ``basis middle basis'``."""
        inner_middle = FactoredMatrix(
            sparse_factor=sparse.csr_array(self.basis @ middle.sparse_factor),
            dense_factor=self.basis @ middle.dense_factor,
        )
        row_count = self.shape[0]
        cells_per_row = self.dense_column_count + inner_middle.dense_factor.shape[1]
        forms = np.empty(row_count)
        for chunk in iter_chunks(row_count, cells_per_row, LARGE_CHUNK_CELLS):
            inner_rows = sparse.hstack(
                [sparse.csr_array(self.dense.array[chunk]), self.index[chunk]], format="csr"
            )
            forms[chunk] = compute_quadratic_forms(inner_rows, inner_middle)
        return forms

    def _compute_table_forms(self, segments: list[IndexSegment], middle: Floats) -> Floats:
        """Return the quadratic forms of the rows, with the index's part from two-way tables."""
        forms = compute_forms_by_tables(segments, middle)
        if self.dense_column_count:
            dense_product = middle @ self._dense_basis.T
            index_product = self.index @ (self._index_basis @ dense_product)
            cross_forms = np.einsum("ij,ij->i", index_product, self.dense.array)
            dense_forms = self.dense.compute_quadratic_forms(self._dense_basis @ dense_product)
            forms += 2 * cross_forms + dense_forms
        return forms

    def aggregate_rows(self, aggregator: Any) -> Floats:
        dense_part = self.dense.aggregate_rows(aggregator) @ self._dense_basis
        return dense_part + as_array((aggregator @ self.index) @ self._index_basis)

    def take(self, row_selection: Ints | Mask | slice) -> Matrix:
        return _choose_storage(
            IndexedMatrix(self.dense.take(row_selection), self.index[row_selection], self.basis)
        )

    def select_columns(self, column_selection: Ints | slice) -> Matrix:
        return _choose_storage(
            IndexedMatrix(self.dense, self.index, self.basis[:, column_selection])
        )

    def multiply_right(self, mapping: Any) -> Matrix:
        return IndexedMatrix(self.dense, self.index, self.basis @ mapping)

    def apply_affine_map(self, shift: Floats, mapping: Any) -> Matrix:
        dense_shift = self._dense_basis @ shift
        dense_mapping = self._dense_basis @ mapping
        # The leading column of ones absorbs the part of the shift that belongs to the index.
        dense_mapping[:1] += (dense_shift @ self._dense_basis - shift) @ mapping
        # The dense columns may be nearly collinear, so the triangular factor of their mapping is
        # applied to them now, before a Gram matrix squares their condition number.
        orthogonal, triangular = np.linalg.qr(dense_mapping.T)
        basis = np.vstack([orthogonal.T, as_array(self._index_basis @ mapping)])
        return IndexedMatrix(
            self.dense.apply_affine_map(dense_shift, triangular.T), self.index, basis
        )

    def toarray(self) -> Floats:
        index_basis = self._index_basis
        if self.shape[0] > index_basis.shape[0]:  # a dense basis is faster for this many rows
            index_basis = as_array(index_basis)
        array = as_array(self.index @ index_basis)
        if not self.dense_column_count:
            return array
        return array + self.dense.array @ self._dense_basis


def build_index_matrix(indices: Ints, entries: Floats, column_count: int) -> sparse.csr_array:
    """Return the sparse array whose row i has the values ``entries[i]`` at columns ``indices[i]``.

    `indices` has shape (row_count, entries_per_row), and `entries` has the same size.
    """
    row_count, entries_per_row = indices.shape
    row_starts = np.arange(row_count + 1) * entries_per_row
    return sparse.csr_array(
        (entries.ravel(), indices.ravel(), row_starts), (row_count, column_count)
    )


def build_indexed_matrix(indices: Ints, entries: Floats, basis: Any) -> Matrix:
    """Return the matrix whose row i is ``entries[i] @ basis[indices[i]]``; dense if it is small."""
    index = build_index_matrix(indices, entries, basis.shape[0])
    return _choose_storage(wrap_index_matrix(index, basis))


def wrap_index_matrix(index: sparse.csr_array, basis: Any) -> IndexedMatrix:
    """Return ``index @ basis`` as an `IndexedMatrix` without dense columns."""
    return IndexedMatrix(DenseMatrix(np.empty((index.shape[0], 0))), index, basis)


def expand_rows(matrix: Matrix, row_indices: Ints, row_count: int) -> Matrix:
    """Return the matrix of `row_count` rows with `matrix` at `row_indices` and zeros elsewhere.

    `row_indices` must be increasing, and an `IndexedMatrix` must have no dense columns.
    """
    if isinstance(matrix, IndexedMatrix):
        index = matrix.index
        basis = matrix.basis
    else:
        index = sparse.csr_array(matrix.toarray())
        basis = build_sparse_identity(matrix.shape[1])
    entry_counts = np.zeros(row_count + 1, dtype=index.indptr.dtype)
    entry_counts[row_indices + 1] = np.diff(index.indptr)
    row_starts = entry_counts.cumsum(dtype=entry_counts.dtype)
    expanded = sparse.csr_array(
        (index.data, index.indices, row_starts), (row_count, index.shape[1])
    )
    return wrap_index_matrix(expanded, basis)


def build_sparse_identity(
    row_count: int, column_count: int | None = None, offset: int = 0
) -> sparse.csr_array:
    """Return ``np.eye(row_count, column_count, k=offset)`` as a sparse array."""
    return sparse.eye_array(row_count, column_count, k=offset, format="csr")


def _choose_storage(matrix: IndexedMatrix) -> Matrix:
    """Convert `matrix` to dense if that is faster: if it has few columns, or fits in the cache."""
    row_count, column_count = matrix.shape
    dense_cost = row_count * column_count
    indexed_cost = row_count * matrix.dense_column_count + INDEX_COST * matrix.index.nnz
    fits_in_cache = column_count <= SPARSE_THRESHOLD and dense_cost <= CHUNK_CELLS
    if fits_in_cache or dense_cost <= indexed_cost:
        return DenseMatrix(np.asfortranarray(matrix.toarray()))
    return matrix


def stack_columns(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate `matrices` horizontally."""
    if len(matrices) == 1:
        return matrices[0]
    dense_arrays = [
        (part.dense if isinstance(part, IndexedMatrix) else part).toarray() for part in matrices
    ]
    dense = DenseMatrix(np.concatenate([array.T for array in dense_arrays]).T)
    index_arrays = [part.index for part in matrices if isinstance(part, IndexedMatrix)]
    if not index_arrays:
        return dense

    dense_bases = []
    index_bases = []
    basis_size = 0
    for part, dense_array in zip(matrices, dense_arrays, strict=True):
        part_basis = part.basis if isinstance(part, IndexedMatrix) else np.eye(part.shape[1])
        dense_column_count = dense_array.shape[1]
        dense_bases.append(part_basis[:dense_column_count])
        index_bases.append(part_basis[dense_column_count:])
        basis_size += part_basis.shape[0]
    if basis_size > SPARSE_THRESHOLD:
        basis = sparse.vstack(
            [build_sparse_block_diagonal(dense_bases), build_sparse_block_diagonal(index_bases)],
            format="csr",
        )
    else:
        basis = np.vstack(
            [block_diag(*map(as_array, dense_bases)), block_diag(*map(as_array, index_bases))]
        )
    return _choose_storage(IndexedMatrix(dense, _stack_index_arrays(index_arrays), basis))


def _stack_index_arrays(arrays: list[sparse.csr_array]) -> sparse.csr_array:
    """Concatenate horizontally; much faster than SciPy if all rows have equally many entries."""
    if len(arrays) == 1:
        return arrays[0]
    row_count = arrays[0].shape[0]
    is_ragged = row_count > 0 and any(np.ptp(np.diff(array.indptr)) for array in arrays)
    if is_ragged or not row_count:
        return sparse.hstack(arrays, format="csr")
    column_starts = np.cumsum([0, *(array.shape[1] for array in arrays)])
    indices = np.hstack(
        [
            array.indices.reshape(row_count, -1) + start
            for array, start in zip(arrays, column_starts[:-1], strict=True)
        ]
    )
    entries = np.hstack([array.data.reshape(row_count, -1) for array in arrays])
    return build_index_matrix(indices, entries, column_starts[-1])


def build_sparse_block_diagonal(blocks: Sequence[Any]) -> sparse.csr_array:
    """Return the block diagonal matrix of dense or sparse `blocks`, without explicit zeros."""
    return sparse.block_diag([sparse.coo_array(block) for block in blocks], format="csr")


def compute_cross_gram(left: Matrix, right: Matrix, weights: Floats) -> Floats:
    """Return ``left' diag(weights) right``, without converting an `IndexedMatrix` to dense."""
    if isinstance(left, IndexedMatrix):
        return left.compute_cross_gram(right, weights)
    if isinstance(right, IndexedMatrix) and left.shape[1] > INDEX_COST:
        return compute_cross_gram(right, left, weights).T
    return right.rmatvec(left.toarray().T * weights)


def compute_cross_information(left: Matrix, right: Matrix, weights: Floats) -> Any:
    """Return ``left' diag(weights) right``; as a sparse array if both have many columns.

    Unlike those of `Matrix.compute_information`, the `weights` may be negative.
    """
    is_wide = min(left.shape[1], right.shape[1]) > SPARSE_THRESHOLD
    if not (is_wide and isinstance(left, IndexedMatrix) and isinstance(right, IndexedMatrix)):
        return compute_cross_gram(left, right, weights)
    left_rows = sparse.hstack([sparse.csr_array(left.dense.array), left.index], format="csr")
    right_rows = sparse.hstack([sparse.csr_array(right.dense.array), right.index], format="csr")
    inner_cross = left_rows.T @ (sparse.diags_array(weights) @ right_rows)
    return left.basis.T @ inner_cross @ right.basis
