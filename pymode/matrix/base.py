"""The interface of a design matrix."""

from collections.abc import Iterator
from typing import Any, Protocol

from pymode.arrays import LARGE_CHUNK_CELLS, Floats, Ints, Mask, iter_chunks
from pymode.matrix.symmetric_matrix import SymmetricMatrix


class Matrix(Protocol):
    """A design matrix X of shape (n, p).

    `matvec`, `rmatvec` and `compute_gram` accept one vector, or a 2-D array with one row for each
    fit in a batch. The result then has the same leading dimension.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """The row count n and the column count p."""

    def matvec(self, coef: Floats) -> Floats:
        """Return ``X coef``, of shape (..., n), for `coef` of shape (..., p)."""

    def rmatvec(self, values: Floats) -> Floats:
        """Return ``X' values``, of shape (..., p), for `values` of shape (..., n)."""

    def compute_gram(self, weights: Floats) -> Floats:
        """Return ``X' diag(weights) X``, of shape (..., p, p), for non-negative `weights`."""

    def compute_information(self, weights: Floats) -> SymmetricMatrix:
        """Return the Gram matrix of one fit, as a sparse array if it is large and mostly zero."""

    def compute_quadratic_forms(self, middle: SymmetricMatrix) -> Floats:
        """Return ``x' middle x`` for each row x, of shape (n,)."""

    def aggregate_rows(self, aggregator: Any) -> Floats:
        """Return ``aggregator X``: weighted sums of rows, for a sparse (m, n) `aggregator`."""

    def take(self, row_selection: Ints | Mask | slice) -> Matrix:
        """Return ``X[row_selection]``."""

    def select_columns(self, column_selection: Ints | slice) -> Matrix:
        """Return ``X[:, column_selection]``."""

    def multiply_right(self, mapping: Any) -> Matrix:
        """Return ``X mapping``, for a dense or sparse `mapping` of shape (p, q)."""

    def apply_affine_map(self, shift: Floats, mapping: Any) -> Matrix:
        """Return ``(X - shift) mapping``.

        A nonzero `shift` requires that the first column of X is all ones, and that ``shift[0]``
        is zero.
        """

    def toarray(self) -> Floats:
        """Return X as a dense array. Intended for few rows or few columns."""


def iter_columns(matrix: Matrix) -> Iterator[Floats]:
    """Yield the columns of `matrix`, converting one chunk of them at a time to a dense array."""
    row_count, column_count = matrix.shape
    for column_chunk in iter_chunks(column_count, row_count, LARGE_CHUNK_CELLS):
        yield from matrix.select_columns(column_chunk).toarray().T
