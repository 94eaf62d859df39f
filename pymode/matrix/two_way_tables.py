"""Products of ``X = index @ basis`` by a two-way table per pair of terms (Li and Wood 2020).

If row i of two terms is ``A[j[i]]`` and ``B[k[i]]``, their weighted cross product is ``A' T B``,
where ``T[j, k]`` sums the weights of the rows with that pair of indices. The pass over the rows
then costs the same for any number of columns.

A slot is a position among the stored entries of each row of `index`: slot s holds the s-th entry
of every row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymode.arrays import Floats, Ints
from pymode.matrix.symmetric_matrix import MAX_DENSE_COLUMNS, SPARSE_THRESHOLD, as_array

MAX_CELLS_PER_ENTRY = 20  # up to this many table cells per entry, tables beat a sparse product
MAX_TABLE_CELLS = 2**25  # 270 MB


class IndexSegment(NamedTuple):
    """Consecutive slots of an index that refer to one range of basis rows, usually one term's.

    Attributes
    ----------
    indices : ndarray of shape (slot_count, row_count)
        Row indices into `basis`.
    entries : ndarray of shape (slot_count, row_count), or None
        The multipliers of those basis rows; None if all are 1.
    basis : ndarray of shape (size, column_count)
        That range of the full basis, restricted to `columns`.
    columns : slice
        The columns of X outside which those basis rows are zero.
    """

    indices: Ints
    entries: Floats | None
    basis: Floats
    columns: slice

    @property
    def slot_count(self) -> int:
        """The number of entries per row."""
        return len(self.indices)

    def iter_table_cells(self, other: IndexSegment) -> Iterator[tuple[Ints, Floats | None]]:
        """Yield, per pair of slots, each row's flat index in the table of `self` by `other`.

        With it comes the product of the two entries, or None if both segments have only ones.
        """
        for slot, offsets in enumerate(self.indices * len(other.basis)):
            for other_slot, other_indices in enumerate(other.indices):
                factors = []
                if self.entries is not None:
                    factors.append(self.entries[slot])
                if other.entries is not None:
                    factors.append(other.entries[other_slot])
                yield offsets + other_indices, np.prod(factors, axis=0) if factors else None


def split_index(index: sparse.csr_array, basis: Any) -> list[IndexSegment]:
    """Split `index` into segments that refer to disjoint ranges of the rows of `basis`.

    The list is empty if rows differ in their number of entries, or if tables would be slower than
    a sparse product.
    """
    row_count = index.shape[0]
    entry_counts = np.diff(index.indptr)
    if not index.nnz or np.ptp(entry_counts) or basis.shape[1] > MAX_DENSE_COLUMNS:
        return []
    indices = index.indices.reshape(row_count, -1).T.astype(np.intp, order="C")
    slot_count = len(indices)

    # A segment starts at each slot from which all indices exceed those of all earlier slots.
    lower_bounds = np.minimum.accumulate(indices.min(axis=1)[::-1])[::-1]
    upper_bounds = np.maximum.accumulate(indices.max(axis=1)) + 1
    starts = np.flatnonzero(np.r_[True, lower_bounds[1:] >= upper_bounds[:-1]])
    stops = np.r_[starts[1:], slot_count]
    sizes = upper_bounds[stops - 1] - lower_bounds[starts]

    has_diagonal_table = stops - starts == 1  # a single slot, crossed with itself
    cell_count = sizes.sum() ** 2 - sizes @ (sizes * has_diagonal_table)
    if cell_count > MAX_CELLS_PER_ENTRY * row_count * slot_count**2:
        return []

    entries = index.data.reshape(row_count, -1).T
    segments = []
    for start, stop, size in zip(starts, stops, sizes, strict=True):
        first_row = lower_bounds[start]
        basis_rows = as_array(basis[first_row : first_row + size])
        nonzero = np.flatnonzero(basis_rows.any(axis=0))
        columns = slice(nonzero[0], nonzero[-1] + 1) if len(nonzero) else slice(0, 0)
        if (
            columns.stop - columns.start > SPARSE_THRESHOLD
        ):  # a factor with many levels needs sparse products
            return []
        segment_entries = entries[start:stop]
        segment = IndexSegment(
            indices=indices[start:stop] - first_row,
            entries=None if (segment_entries == 1).all() else segment_entries.copy(),
            basis=basis_rows[:, columns].copy(),
            columns=columns,
        )
        segments.append(segment)
    return segments


def build_padded_segment(index: sparse.csr_array, basis: Any) -> list[IndexSegment]:
    """Return any `index` as a list of one segment, with short rows padded by zero entries.

    The list is empty if the table would cost more than forming the dense rows.
    """
    row_count, basis_size = index.shape
    column_count = basis.shape[1]
    entry_counts = np.diff(index.indptr)
    slot_count = entry_counts.max(initial=0)
    is_sparse_enough = 0 < MAX_CELLS_PER_ENTRY * slot_count < column_count
    cell_count = basis_size * (basis_size + column_count)
    if not is_sparse_enough or cell_count > min(row_count * column_count, MAX_TABLE_CELLS):
        return []
    indices = np.zeros((slot_count, row_count), dtype=np.intp)
    entries = np.zeros((slot_count, row_count))
    is_stored = np.arange(slot_count) < entry_counts[:, None]
    indices.T[is_stored] = index.indices
    entries.T[is_stored] = index.data
    segment = IndexSegment(
        indices=indices, entries=entries, basis=as_array(basis), columns=slice(0, column_count)
    )
    return [segment]


def _iter_segment_pairs(
    segments: list[IndexSegment],
) -> Iterator[tuple[IndexSegment, IndexSegment]]:
    """Yield the pairs in the lower triangle, including each segment with itself."""
    for position, left in enumerate(segments):
        for right in segments[: position + 1]:
            yield left, right


def multiply_segments(left: IndexSegment, right: IndexSegment, weights: Floats) -> Floats:
    """Return the weighted cross product of two segments' columns, from their two-way table."""
    cell_count = len(left.basis) * len(right.basis)
    table: Any = 0
    for cell_indices, products in left.iter_table_cells(right):
        row_weights = weights if products is None else weights * products
        table += np.bincount(cell_indices, row_weights, minlength=cell_count)
    return np.linalg.multi_dot([left.basis.T, table.reshape(len(left.basis), -1), right.basis])


def compute_gram_by_tables(
    segments: list[IndexSegment], weights: Floats, column_count: int
) -> Floats:
    """Return ``X' diag(weights) X``, of shape (column_count, column_count)."""
    half_gram = np.zeros((column_count, column_count))
    for left, right in _iter_segment_pairs(segments):
        if left is right and left.slot_count == 1:  # the table is diagonal
            row_weights = weights if left.entries is None else weights * left.entries[0] ** 2
            block = left.basis.T * np.bincount(left.indices[0], row_weights) @ left.basis
        else:
            block = multiply_segments(left, right, weights)
        half_gram[left.columns, right.columns] += block / 2 if left is right else block
    return half_gram + half_gram.T


def compute_forms_by_tables(segments: list[IndexSegment], middle: Floats) -> Floats:
    """Return the quadratic form ``x' middle x`` for each row x of X."""
    forms = np.zeros(segments[0].indices.shape[1])
    for left, right in _iter_segment_pairs(segments):
        # An off-diagonal block also counts for its transpose.
        block = middle[left.columns, right.columns] * (1 if left is right else 2)
        if left is right and left.slot_count == 1:  # only the table's diagonal is read
            values = np.einsum("ij,ij->i", left.basis @ block, left.basis)[left.indices[0]]
            forms += values if left.entries is None else values * left.entries[0] ** 2
            continue
        table = np.linalg.multi_dot([left.basis, block, right.basis.T]).ravel()
        for cell_indices, products in left.iter_table_cells(right):
            forms += table[cell_indices] if products is None else table[cell_indices] * products
    return forms
