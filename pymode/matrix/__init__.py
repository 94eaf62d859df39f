"""Design matrices and Gram matrices, with the products that fitting needs."""

from pymode.matrix.base import Matrix
from pymode.matrix.dense import DenseMatrix
from pymode.matrix.indexed import (
    build_index_matrix,
    build_indexed_matrix,
    compute_cross_gram,
    compute_cross_information,
    stack_columns,
)
from pymode.matrix.symmetric_matrix import (
    FactoredMatrix,
    SymmetricMatrix,
    add_jitter,
    as_array,
    invert_information,
)

__all__ = [
    "DenseMatrix",
    "FactoredMatrix",
    "Matrix",
    "SymmetricMatrix",
    "add_jitter",
    "as_array",
    "build_index_matrix",
    "build_indexed_matrix",
    "compute_cross_gram",
    "compute_cross_information",
    "invert_information",
    "stack_columns",
]
