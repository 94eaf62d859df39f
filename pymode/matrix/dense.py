"""A dense design matrix. Sums over rows run in chunks that fit in the CPU cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pymode.arrays import LARGE_CHUNK_CELLS, Floats, Ints, Mask, iter_chunks
from pymode.matrix.symmetric_matrix import SymmetricMatrix, compute_quadratic_forms

MAX_ABS_ENTRY = 1e40  # entries are clipped to this, so that the square of an outlier is finite
MAX_CHUNK_COLUMNS = 128  # chunks are sized as if for at most this many columns


class DenseMatrix:
    """A `Matrix` stored as a NumPy `array`. Column-major order is fastest."""

    def __init__(self, array: Floats) -> None:
        self.array = array
        self.shape = (array.shape[0], array.shape[1])

    def _iter_row_chunks(self) -> Iterator[slice]:
        row_count, column_count = self.shape
        return iter_chunks(row_count, min(column_count, MAX_CHUNK_COLUMNS))

    def matvec(self, coef: Floats) -> Floats:
        return coef @ self.array.T

    def rmatvec(self, values: Floats) -> Floats:
        return values @ self.array

    def compute_gram(self, weights: Floats) -> Floats:
        row_count, column_count = self.shape
        batch_weights = np.atleast_2d(weights)
        batch_size = len(batch_weights)
        grams = np.zeros((batch_size, column_count, column_count))
        if batch_size > column_count:
            # For a large batch it is cheaper to form each row's outer product once.
            for chunk in iter_chunks(row_count, column_count**2, LARGE_CHUNK_CELLS):
                block = np.ascontiguousarray(self.array[chunk])
                outer_products = (block[:, :, None] * block[:, None, :]).reshape(len(block), -1)
                grams += (batch_weights[:, chunk] @ outer_products).reshape(grams.shape)
        else:
            for chunk in self._iter_row_chunks():
                for gram, root_weights in zip(grams, np.sqrt(batch_weights[:, chunk]), strict=True):
                    block = self.array[chunk] * root_weights[:, None]
                    gram += block.T @ block  # in place, on a view of `grams`
        return grams if weights.ndim == 2 else grams[0]

    def compute_information(self, weights: Floats) -> Floats:
        return self.compute_gram(weights)

    def compute_quadratic_forms(self, middle: SymmetricMatrix) -> Floats:
        forms = np.empty(self.shape[0])
        for chunk in self._iter_row_chunks():
            forms[chunk] = compute_quadratic_forms(self.array[chunk], middle)
        return forms

    def aggregate_rows(self, aggregator: Any) -> Floats:
        row_count, column_count = self.shape
        totals = np.empty((aggregator.shape[0], column_count))
        # The sparse product copies its dense operand, so it gets a chunk of columns at a time.
        for column_chunk in iter_chunks(column_count, row_count, LARGE_CHUNK_CELLS):
            totals[:, column_chunk] = aggregator @ self.array[:, column_chunk]
        return totals

    def take(self, row_selection: Ints | Mask | slice) -> DenseMatrix:
        return DenseMatrix(np.asfortranarray(self.array[row_selection]))

    def select_columns(self, column_selection: Ints | slice) -> DenseMatrix:
        return DenseMatrix(self.array[:, column_selection])

    def multiply_right(self, mapping: Any) -> DenseMatrix:
        return DenseMatrix((mapping.T @ self.array.T).T)

    def apply_affine_map(self, shift: Floats, mapping: Any) -> DenseMatrix:
        result = np.empty((self.shape[0], mapping.shape[1]), order="F")
        for chunk in self._iter_row_chunks():
            result[chunk] = (self.array[chunk] - shift) @ mapping
        return DenseMatrix(result.clip(-MAX_ABS_ENTRY, MAX_ABS_ENTRY, out=result))

    def toarray(self) -> Floats:
        return self.array
