"""The values of a formula's factors at a set of rows, and the linear terms' design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints
from pymode.formula.factors import FactorValues
from pymode.matrix import DenseMatrix, Matrix, build_indexed_matrix, stack_columns


class SubtermCoding(NamedTuple):
    """One of patsy's subterms: a block of consecutive columns of a linear term.

    Attributes
    ----------
    factors : sequence of str
        The codes of the factors whose interaction it is; empty for the intercept.
    contrasts : dict
        For each categorical one, its contrast matrix, of shape (level_count, column_count).
    """

    factors: Sequence[str]
    contrasts: dict[str, Floats]


class LinearLayout(NamedTuple):
    """The columns of a formula's linear terms.

    Attributes
    ----------
    codings : list of SubtermCoding
        The blocks of columns, in order.
    names : list of str
        The name of each column.
    slices : dict
        The columns of each term, by the term's name.
    """

    codings: list[SubtermCoding]
    names: list[str]
    slices: dict[str, slice]


@dataclass(frozen=True)
class ModelFrame:
    """The evaluated factors of a formula.

    Attributes
    ----------
    values : dict
        By the factor's code: a Categorical, or an array of shape (row_count, column_count).
    row_count : int
        The number of rows, which is needed when there is no factor.
    """

    values: dict[str, FactorValues]
    row_count: int

    def take(self, row_indices: Ints | slice) -> ModelFrame:
        """Return the model frame of the selected rows."""
        selected_count = len(
            range(self.row_count)[row_indices] if isinstance(row_indices, slice) else row_indices
        )
        selected_values = {code: values[row_indices] for code, values in self.values.items()}
        return ModelFrame(selected_values, selected_count)

    def get_level_codes(self, code: str) -> Ints:
        """Return the index of each row's level in the categorical factor `code`."""
        return cast(pd.Categorical, self.values[code]).codes.astype(np.intp)

    def sum_factors(self, codes: Sequence[str]) -> Floats | float:
        """Return the row-wise sum of single-column numeric factors; 0.0 if there is none."""
        if not self.row_count:
            return 0.0
        return sum((self.values[code][:, 0] for code in codes), 0.0)

    def compute_coordinates(self, codes: Sequence[str]) -> Floats:
        """Return the factors as Euclidean coordinates, of shape (row_count, coordinate_count).

        A categorical factor is one-hot encoded, and scaled so that any two levels are 1 apart.
        """
        blocks: list[Floats] = []
        for code in codes:
            values = self.values[code]
            if isinstance(values, pd.Categorical):
                blocks.append(np.eye(len(values.categories))[values.codes] / np.sqrt(2))
            else:
                blocks.append(values)
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def build_linear_matrix(self, layout: LinearLayout) -> Matrix:
        """Return the design matrix of the linear terms in `layout`."""
        blocks = [self.build_subterm_matrix(coding) for coding in layout.codings]
        return stack_columns(blocks or [DenseMatrix(np.empty((self.row_count, 0)))])

    def count_subterm_columns(self, coding: SubtermCoding) -> int:
        """Return the number of columns of one subterm."""
        return prod(
            coding.contrasts.get(code, self.values[code]).shape[1] for code in coding.factors
        )

    def build_subterm_matrix(self, coding: SubtermCoding) -> Matrix:
        """Return the columns of one subterm, in patsy's order: the first factor varies fastest.

        With a categorical factor, row i is stored as ``entries[i] @ basis[basis_indices[i]]``.
        `entries` has the products of the numeric factors' columns. `basis` is the Kronecker product
        of each categorical factor's contrast matrix and each numeric factor's identity matrix.
        """
        numeric_values = [
            self.values[code] for code in coding.factors if code not in coding.contrasts
        ]
        entries: Floats
        if numeric_values:
            entries = reduce(self._cross_columns, numeric_values)
        else:
            entries = np.ones((self.row_count, 1))
        if not coding.contrasts:
            return DenseMatrix(entries)

        basis_indices: np.ndarray = np.zeros((self.row_count, 1), dtype=np.intp)
        basis: Floats = np.ones((1, 1))
        for code in coding.factors:
            values = self.values[code]
            if isinstance(values, pd.Categorical):
                factor_indices = values.codes[:, None].astype(np.intp)
                factor_basis = coding.contrasts[code]
            else:
                factor_indices = np.arange(values.shape[1])[None]
                factor_basis = np.eye(values.shape[1])
            basis_indices = self._cross_columns(basis_indices, factor_indices * len(basis), np.add)
            basis = np.kron(factor_basis, basis)
        return build_indexed_matrix(basis_indices, entries, basis)

    def _cross_columns(
        self, first: np.ndarray, second: np.ndarray, operation: np.ufunc = np.multiply
    ) -> Floats:
        """Apply `operation` to every pair of columns. Those of `first` vary fastest."""
        return operation(second[:, :, None], first[:, None]).reshape(self.row_count, -1)
