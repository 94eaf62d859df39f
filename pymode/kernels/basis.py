"""Low-rank (Nystrom) bases: features f with ``f(x) . f(z)`` approximately ``k(x, z)``.

The ridge penalty on the coefficients of such features is the squared RKHS norm of the function.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pymode.arrays import TINY, Floats, Ints, iter_chunks, select_spaced_indices
from pymode.kernels.predictor import Kernel, evaluate_kernel, is_stationary

MAX_CALLABLE_CENTERS = 1_500  # a user-defined kernel needs a full SVD of this order
INITIAL_CANDIDATE_COUNT = 120
CANDIDATE_GROWTH_FACTOR = 3
MAX_REFINEMENTS = 2
REFINEMENT_THRESHOLD = 100.0  # multiple of the tolerance above which a row becomes a candidate
MAX_CHUNK_CENTERS = 256  # chunks are sized as if for at most this many centers
DIAGONAL_BLOCK_SIZE = 64
DEFINITENESS_TOLERANCE = 1e-8  # relative to the infinity norm of the kernel matrix


@dataclass(frozen=True)
class KernelBasis:
    """The features ``k(centers, x)' mapping``.

    Attributes
    ----------
    kernel : str or callable
        The kernel k.
    centers : ndarray of shape (center_count, dimension)
        Training points, divided by the lengthscales.
    mapping : ndarray of shape (center_count, feature_count)
        The linear map from kernel values to features.
    error : float
        The largest fraction of ``k(x, x)`` that the features omit at a training row.
    """

    kernel: str | Kernel
    centers: Floats
    mapping: Floats
    error: float = 0.0

    def compute_features(self, points: Floats) -> Floats:
        """Return the features at `points`, of shape (len(points), feature_count)."""
        features = np.empty((len(points), self.mapping.shape[1]), order="F")
        for chunk in iter_chunks(len(points), min(len(self.centers), MAX_CHUNK_CENTERS)):
            kernel_values = evaluate_kernel(self.kernel, self.centers, points[chunk])
            features[chunk] = (self.mapping.T @ kernel_values).T
        return features


class KernelExpansion(NamedTuple):
    """A basis, its values at the training rows, and its relation to the kernel coefficients alpha.

    Attributes
    ----------
    basis : KernelBasis
    features : ndarray of shape (row_count, feature_count)
    atoms : ndarray of shape (feature_count, atom_count)
        Under a penalty on alpha, the coefficients of the features are ``atoms @ alpha``.
    atom_rows : ndarray of shape (atom_count,)
        The index of the training row of each alpha.
    """

    basis: KernelBasis
    features: Floats
    atoms: Floats
    atom_rows: Ints


def build_expansion(
    kernel: str | Kernel,
    points: Floats,
    row_order: Ints,
    *,
    atom_count: int,
    tolerance: float,
    max_rank: int,
) -> KernelExpansion:
    """Build a low-rank basis of `kernel` at the training points.

    Parameters
    ----------
    kernel : str or callable
    points : ndarray of shape (row_count, dimension)
        The predictors, divided by the lengthscales.
    row_order : ndarray of int
        The rows from which centers and atoms are chosen, at even spacing.
    atom_count : int
        The number of kernel coefficients alpha; 0 unless the penalty is on alpha.
    tolerance : float
        The relative approximation error at which the factorization stops.
    max_rank : int
        The maximum number of features.
    """
    atom_rows = row_order[select_spaced_indices(len(row_order), atom_count)]
    if callable(kernel) and atom_count:
        return _build_svd_expansion(kernel, points, atom_rows, tolerance, max_rank)
    basis, features = _build_cholesky_basis(kernel, points, row_order, tolerance, max_rank)
    return KernelExpansion(
        basis=basis, features=features, atoms=features[atom_rows].T, atom_rows=atom_rows
    )


def _build_cholesky_basis(
    kernel: str | Kernel, points: Floats, row_order: Ints, tolerance: float, max_rank: int
) -> tuple[KernelBasis, Floats]:
    """Return a basis by pivoted Cholesky on candidate rows, and its features at `points`.

    The candidates are evenly spaced rows and the extremes of each coordinate. Rows that the basis
    approximates badly are added to them, at most `MAX_REFINEMENTS` times.
    """
    is_used = np.zeros(len(points), dtype=bool)
    is_used[row_order] = True
    used_points = points[row_order]
    extra_rows = row_order[np.r_[used_points.argmin(axis=0), used_points.argmax(axis=0)]]
    diagonal = _compute_kernel_diagonal(kernel, points)
    # A smooth kernel needs few candidates, so their number grows only if over half become pivots.
    max_candidate_count = 2 * max_rank
    candidate_count = min(max_candidate_count, INITIAL_CANDIDATE_COUNT)
    refinement_count = 0
    while True:
        spaced_rows = row_order[select_spaced_indices(len(row_order), candidate_count)]
        candidates = points[np.r_[spaced_rows, extra_rows]]
        basis = _factorize_candidates(kernel, candidates, tolerance, max_rank)
        rank = len(basis.centers)
        can_grow = candidate_count < min(max_candidate_count, len(row_order))
        if rank > candidate_count / 2 and can_grow:
            candidate_count = min(CANDIDATE_GROWTH_FACTOR * candidate_count, max_candidate_count)
            continue
        features = basis.compute_features(points)
        errors = is_used * (1 - np.einsum("ij,ij->i", features, features) / diagonal)
        errors[diagonal <= TINY] = 0.0
        inaccurate_rows = row_order[errors[row_order] > REFINEMENT_THRESHOLD * tolerance]
        if refinement_count == MAX_REFINEMENTS or rank >= max_rank or not len(inaccurate_rows):
            return replace(basis, error=max(float(errors.max()), 0.0)), features
        new_rows = inaccurate_rows[select_spaced_indices(len(inaccurate_rows), candidate_count)]
        extra_rows = np.r_[extra_rows, new_rows, errors.argmax()]
        refinement_count += 1


def _compute_kernel_diagonal(kernel: str | Kernel, points: Floats) -> Floats:
    """Return ``k(x, x)`` for each point x, floored at `TINY`."""
    if is_stationary(kernel):
        return np.ones(len(points))
    blocks = (points[chunk] for chunk in iter_chunks(len(points), 1, max_cells=DIAGONAL_BLOCK_SIZE))
    diagonals = [np.diag(evaluate_kernel(kernel, block, block)) for block in blocks]
    return np.maximum(np.concatenate(diagonals), TINY)


def _factorize_candidates(
    kernel: str | Kernel, candidates: Floats, tolerance: float, max_rank: int
) -> KernelBasis:
    """Return the basis whose centers are the Cholesky pivots among the points `candidates`."""
    matrix = evaluate_kernel(kernel, candidates, candidates)
    if callable(kernel):
        _require_positive_definite(matrix)
    # Normalize to a unit diagonal, so that one outlying point cannot set the tolerance for all.
    scales = np.sqrt(np.maximum(np.diag(matrix), TINY))
    correlation = matrix / scales / scales[:, None]
    factor, pivots, numerical_rank, _ = lapack.dpstrf(correlation, tol=tolerance, lower=1)
    if not numerical_rank:
        return KernelBasis(kernel, centers=candidates[:1], mapping=np.zeros((1, 1)))
    rank = min(numerical_rank, max_rank)
    pivot_indices = pivots[:rank] - 1  # LAPACK's indices start at 1
    inverse_factor, _ = lapack.dtrtri(np.tril(factor[:rank, :rank]), lower=1)
    return KernelBasis(
        kernel,
        centers=candidates[pivot_indices],
        mapping=inverse_factor.T / scales[pivot_indices, None],
    )


def _require_positive_definite(matrix: Floats) -> None:
    """Raise ValueError unless a kernel matrix is symmetric and positive semidefinite."""
    tolerance = DEFINITENESS_TOLERANCE * np.abs(matrix).sum(axis=1).max()
    if np.abs(matrix - matrix.T).max() > tolerance:
        missing_property = "symmetric"
    elif np.linalg.eigvalsh(matrix)[0] < -tolerance:
        missing_property = "positive definite"
    else:
        return
    raise ValueError(
        f'kernel is not {missing_property}, and penalty="rkhs" requires a symmetric, positive '
        'definite kernel. Use penalty="l2" or penalty="l1", which accept any kernel.'
    )


def _build_svd_expansion(
    kernel: Kernel, points: Floats, atom_rows: Ints, tolerance: float, max_rank: int
) -> KernelExpansion:
    """Factorize by truncated SVD a kernel that need not be symmetric or positive definite."""
    matrix = evaluate_kernel(kernel, points[atom_rows], points[atom_rows])
    left_vectors, singular_values, _ = np.linalg.svd(matrix)
    rank = int(np.clip((singular_values > tolerance * singular_values[0]).sum(), 1, max_rank))
    roots = np.sqrt(np.maximum(singular_values[:rank], TINY))
    basis = KernelBasis(
        kernel,
        centers=points[atom_rows],
        mapping=left_vectors[:, :rank] / roots,
        error=float(singular_values[rank:].max(initial=0.0) / roots[0] ** 2),
    )
    return KernelExpansion(
        basis=basis,
        features=basis.compute_features(points),
        atoms=(left_vectors[:, :rank] * roots).T,
        atom_rows=atom_rows,
    )
