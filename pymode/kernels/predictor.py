"""Kernels on the predictors.

Each takes points `a` of shape (m, p) and `b` of shape (n, p), already divided by the lengthscales,
and returns the (m, n) matrix ``k(a[i], b[j])``. Below, d is the Euclidean distance.
"""

from collections.abc import Callable

import numpy as np
lazy from scipy.spatial.distance import cdist

from pymode.arrays import Floats

Kernel = Callable[[Floats, Floats], Floats]
MAX_EXPONENT = 60.0  # larger exponents are clipped, because floating-point underflow is slow


def _compute_squared_distances(a: Floats, b: Floats) -> Floats:
    if a.shape[1] == 1:
        return np.square(a - b.T)
    return cdist(a, b, "sqeuclidean")


def _compute_decay(exponent: Floats) -> Floats:
    """Return ``exp(-exponent)``, with the exponent clipped at `MAX_EXPONENT`."""
    return np.exp(-np.minimum(exponent, MAX_EXPONENT))


def evaluate_gaussian(a: Floats, b: Floats) -> Floats:
    """Return ``exp(-d^2)``."""
    return _compute_decay(_compute_squared_distances(a, b))


def evaluate_laplacian(a: Floats, b: Floats) -> Floats:
    """Return ``exp(-d)``."""
    return _compute_decay(np.sqrt(_compute_squared_distances(a, b)))


def evaluate_matern32(a: Floats, b: Floats) -> Floats:
    """Return the Matern 3/2 kernel ``(1 + t) exp(-t)``, with ``t = sqrt(3) d``."""
    t = np.minimum(np.sqrt(3 * _compute_squared_distances(a, b)), MAX_EXPONENT)
    return (1 + t) * np.exp(-t)


def evaluate_matern52(a: Floats, b: Floats) -> Floats:
    """Return the Matern 5/2 kernel ``(1 + t + t^2 / 3) exp(-t)``, with ``t = sqrt(5) d``."""
    t = np.minimum(np.sqrt(5 * _compute_squared_distances(a, b)), MAX_EXPONENT)
    return (1 + t + t * t / 3) * np.exp(-t)


def evaluate_polynomial(a: Floats, b: Floats) -> Floats:
    """Return ``(1 + a.b)^3``."""
    base = 1 + a @ b.T
    return base * base * base


def evaluate_linear(a: Floats, b: Floats) -> Floats:
    """Return ``a.b``."""
    return a @ b.T


# The keys are the values of ``kernel=``, and are stored in saved files.
STATIONARY_KERNELS: dict[str, Kernel] = {
    "gaussian": evaluate_gaussian,
    "matern32": evaluate_matern32,
    "matern52": evaluate_matern52,
    "laplacian": evaluate_laplacian,
}
KERNELS: dict[str, Kernel] = {
    **STATIONARY_KERNELS,
    "polynomial": evaluate_polynomial,
    "linear": evaluate_linear,
}
ROUGH_KERNELS = ("laplacian", "matern32", "matern52")  # their eigenvalues decay slowly


def is_stationary(kernel: str | Kernel) -> bool:
    """Return whether `kernel` names a built-in kernel that depends only on the distance."""
    return isinstance(kernel, str) and kernel in STATIONARY_KERNELS


def evaluate_kernel(kernel: str | Kernel, a: Floats, b: Floats) -> Floats:
    """Return the matrix ``k(a[i], b[j])``, validating the output of a user-defined `kernel`."""
    if isinstance(kernel, str):
        return KERNELS[kernel](a, b)
    matrix = np.asarray(kernel(a, b), dtype=float)
    expected_shape = (len(a), len(b))
    if matrix.shape != expected_shape or not np.isfinite(matrix).all():
        raise ValueError(
            "kernel(A, B) must return a finite array of shape (len(A), len(B)) = "
            f"{expected_shape}; it returned shape {matrix.shape}, with "
            f"{np.count_nonzero(~np.isfinite(matrix))} non-finite values."
        )
    return matrix
