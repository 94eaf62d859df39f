"""Gram matrices and their inverses: dense, or sparse for factors with thousands of levels.

The indicator of a factor level overlaps few other columns, so the Gram matrix is bordered block
diagonal. The blocks are eliminated by a Schur complement, at a cost linear in their number.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from pymode.arrays import Floats, Ints

type SymmetricMatrix = Any  # a NumPy array, a sparse array or, for an inverse, a `FactoredMatrix`
# Column count up to which dense algebra is faster; also the maximum block size.
SPARSE_THRESHOLD = 400
# Column count above which a sparse matrix is not made dense for its eigenvalues.
MAX_DENSE_COLUMNS = 1_500
RELATIVE_JITTER = 1e-13
ABSOLUTE_JITTER = 1e-18
MIN_EIGENVALUE = 1e-14  # of a matrix scaled to a unit diagonal


@dataclass(frozen=True)
class FactoredMatrix:
    """The symmetric matrix ``S S' + D D'``, which is sparse plus low rank.

    Attributes
    ----------
    sparse_factor : sparse array of shape (p, m)
        S, whose columns are each specific to one block, such as a factor level.
    dense_factor : ndarray of shape (p, r)
        D, whose few columns are common to all blocks.
    """

    sparse_factor: sparse.csr_array
    dense_factor: Floats
    __array_ufunc__ = None  # makes NumPy defer ``array @ self`` to `__rmatmul__`

    @classmethod
    def from_dense_factor(cls, dense_factor: Floats) -> FactoredMatrix:
        """Return the low-rank matrix ``dense_factor dense_factor'``."""
        return cls(sparse.csr_array((len(dense_factor), 1)), dense_factor)

    def __len__(self) -> int:
        return len(self.dense_factor)

    def __matmul__(self, other: Any) -> Floats:
        sparse_product = as_array(self.sparse_factor @ (self.sparse_factor.T @ other))
        return sparse_product + self.dense_factor @ (self.dense_factor.T @ other)

    def __rmatmul__(self, other: Any) -> Floats:
        return (self @ other.T).T

    def __rmul__(self, scalar: float) -> FactoredMatrix:
        return FactoredMatrix(self.sparse_factor * scalar**0.5, self.dense_factor * scalar**0.5)

    def diagonal(self) -> Floats:
        """Return the diagonal, as `numpy.ndarray.diagonal` does."""
        return sum_row_squares(self.sparse_factor) + sum_row_squares(self.dense_factor)

    def toarray(self) -> Floats:
        """Return the matrix as a dense array."""
        return (
            self.sparse_factor @ self.sparse_factor.T
        ).toarray() + self.dense_factor @ self.dense_factor.T


def as_array(matrix: Any) -> Floats:
    """Return a dense, sparse or factored matrix as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def select_submatrix(matrix: SymmetricMatrix, indices: Ints) -> SymmetricMatrix:
    """Return the principal submatrix with the rows and columns `indices`."""
    if isinstance(matrix, FactoredMatrix):
        return FactoredMatrix(matrix.sparse_factor[indices], matrix.dense_factor[indices])
    return matrix[indices][:, indices]


def add_outer_product(matrix: SymmetricMatrix, vector: Floats) -> SymmetricMatrix:
    """Return ``matrix + vector vector'``."""
    if isinstance(matrix, FactoredMatrix):
        return FactoredMatrix(matrix.sparse_factor, np.c_[matrix.dense_factor, vector])
    return matrix + np.outer(vector, vector)


def sum_row_squares(matrix: Any) -> Floats:
    """Return the sum of squares of each row of a dense or sparse array."""
    if sparse.issparse(matrix):
        return matrix.power(2) @ np.ones(matrix.shape[1])
    return np.einsum("ij,ij->i", matrix, matrix)


def compute_quadratic_forms(vectors: Any, middle: SymmetricMatrix) -> Floats:
    """Return ``x' middle x`` for each row x of the dense or sparse array `vectors`."""
    if isinstance(middle, FactoredMatrix):
        return sum_row_squares(vectors @ middle.sparse_factor) + sum_row_squares(
            vectors @ middle.dense_factor
        )
    return np.einsum("ij,ij->i", vectors @ middle, as_array(vectors))


def compute_product_diagonal(inverse: SymmetricMatrix, information: SymmetricMatrix) -> Floats:
    """Return ``diag(inverse @ information)``.

    If `inverse` is that of the penalized information, this is the edf of each column.
    """
    if not isinstance(inverse, FactoredMatrix):
        return np.einsum("ij,ji->i", inverse, as_array(information))
    sparse_part = inverse.sparse_factor.multiply(information @ inverse.sparse_factor) @ np.ones(
        inverse.sparse_factor.shape[1]
    )
    dense_part = np.einsum("ij,ij->i", inverse.dense_factor, information @ inverse.dense_factor)
    return sparse_part + dense_part


def add_jitter(information: SymmetricMatrix, ridge: Floats | float = 0.0) -> SymmetricMatrix:
    """Return ``information + diag(ridge)``, plus a jitter that keeps it positive definite.

    The jitter is needed for columns without data. A dense `information` may be a batch.
    """
    if sparse.issparse(information):
        increment = ridge + RELATIVE_JITTER * information.diagonal() + ABSOLUTE_JITTER
        return (information + sparse.diags_array(increment)).tocsr()
    matrix = information.copy()
    diagonal_view = np.einsum("...ii->...i", matrix)
    diagonal_view += ridge + RELATIVE_JITTER * diagonal_view + ABSOLUTE_JITTER
    return matrix


def invert_information(
    information: SymmetricMatrix, ridge: Floats | float = 0.0
) -> SymmetricMatrix:
    """Return the inverse of ``information + diag(ridge)``.

    A large sparse matrix is partitioned as ``[[A, B'], [B, C]]``, with A block diagonal. If
    ``S S'`` is the inverse of A, and ``R R'`` that of the Schur complement ``C - B S S' B'``, the
    inverse is ``S S' + D D'``, where D stacks ``-S S' B' R`` on R.

    Parameters
    ----------
    information : ndarray of shape (..., p, p), or sparse array of shape (p, p)
        A Gram matrix, or a batch of dense ones.
    ridge : float or ndarray of shape (p,)

    Returns
    -------
    ndarray or FactoredMatrix
        The latter if `information` is sparse, with over `SPARSE_THRESHOLD` columns.
    """
    matrix = add_jitter(information, ridge)
    if not sparse.issparse(matrix) or matrix.shape[0] <= SPARSE_THRESHOLD:
        return np.linalg.inv(as_array(matrix))
    partition = _partition_columns(matrix)
    block_root = _compute_block_inverse_roots(matrix, partition)
    border_rows = matrix[partition.border_indices]
    whitened_border = (border_rows @ block_root).toarray()
    corner = border_rows[:, partition.border_indices].toarray()
    schur_complement = corner - whitened_border @ whitened_border.T
    schur_root = _compute_inverse_root(schur_complement, corner.diagonal())
    border_root = block_root @ (-whitened_border.T @ schur_root)
    border_root[partition.border_indices] = schur_root
    return FactoredMatrix(block_root, border_root)


class _BlockPartition(NamedTuple):
    """The columns of a bordered block diagonal matrix, with a label for each of `block_indices`."""

    border_indices: Ints
    block_indices: Ints
    block_labels: Ints


def _partition_columns(matrix: sparse.csr_array) -> _BlockPartition:
    """Move the columns with the most nonzeros to the border, until the rest form small blocks."""
    degrees = np.diff(matrix.indptr)
    max_degree = min(degrees.max(), SPARSE_THRESHOLD)
    while True:
        block_indices = np.flatnonzero(degrees <= max_degree)
        graph = matrix[block_indices][:, block_indices]
        _, block_labels = connected_components(graph, connection="strong")
        if np.bincount(block_labels, minlength=1).max() <= SPARSE_THRESHOLD:
            return _BlockPartition(
                border_indices=np.flatnonzero(degrees > max_degree),
                block_indices=block_indices,
                block_labels=block_labels,
            )
        max_degree = max_degree // 2


def _compute_block_inverse_roots(
    matrix: sparse.csr_array, partition: _BlockPartition
) -> sparse.csr_array:
    """Return the inverse roots of the diagonal blocks, with blocks of equal size as one batch."""
    labels = partition.block_labels
    block_sizes = np.bincount(labels)[labels]
    order = np.lexsort((labels, block_sizes))
    # The empty arrays keep the concatenation valid if there are no blocks.
    entries: list[Floats] = [np.zeros(0)]
    row_indices: list[Ints] = [partition.block_indices[:0]]
    column_indices: list[Ints] = [partition.block_indices[:0]]
    for size in np.unique(block_sizes):
        indices = partition.block_indices[order[block_sizes[order] == size]].reshape(-1, size)
        row_grid, column_grid = np.broadcast_arrays(indices[..., None], indices[:, None])
        block_rows = row_grid.ravel()
        block_columns = column_grid.ravel()
        blocks = np.asarray(matrix[block_rows, block_columns]).reshape(-1, size, size)
        entries.append(_compute_inverse_root(blocks, np.einsum("kii->ki", blocks)).ravel())
        row_indices.append(block_rows)
        column_indices.append(block_columns)
    coordinates = (np.concatenate(row_indices), np.concatenate(column_indices))
    return sparse.csr_array((np.concatenate(entries), coordinates), matrix.shape)


def _compute_inverse_root(matrices: Floats, diagonal: Floats) -> Floats:
    """Return R such that ``R R'`` is the inverse of each matrix.

    Eigenvalues are floored at `MIN_EIGENVALUE` after scaling by `diagonal`, which sets the
    magnitude of the rounding error.
    """
    scale = diagonal[..., None] ** -0.5
    if matrices.shape[-1] == 1:
        return scale / np.sqrt((matrices * scale**2).clip(MIN_EIGENVALUE))
    eigenvalues, eigenvectors = np.linalg.eigh(scale * matrices * np.swapaxes(scale, -1, -2))
    return scale * eigenvectors / np.sqrt(eigenvalues.clip(MIN_EIGENVALUE))[..., None, :]


def compute_covariance_root(covariance: SymmetricMatrix) -> Floats:
    """Return R such that ``R R'`` is `covariance`, with negative eigenvalues set to zero.

    For a `FactoredMatrix` this is the dense factor, which omits the variance specific to levels.
    """
    if isinstance(covariance, FactoredMatrix):
        return covariance.dense_factor
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * np.sqrt(eigenvalues.clip(0))
