"""Kernels on the residuals r. Each is a function phi of ``u = r / bandwidth``, with phi(0) = 1."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats

ElementwiseFunction = Callable[[Floats], Floats]
# Every kernel is zero for larger |u|. The Gaussian is truncated there, at a height of 5e-22.
MAX_SCALED_RESIDUAL = 7.0
MIN_TRIANGULAR_RESIDUAL = 1e-6  # floor on |u| in the triangular weight, which is infinite at zero
DIFFERENCE_STEP = 0.2  # in u, of the central difference of a discontinuous score


@dataclass(frozen=True, kw_only=True)
class ModalKernel:
    """A kernel on the scaled residuals u.

    Attributes
    ----------
    name : str
        The value of ``modal_kernel=``.
    phi : callable
        The kernel function.
    weight : callable
        The IRLS weight, ``-phi'(u) / (2 u)``.
    window : callable
        The robustness weight of a row, between 0 and 1.
    curvature : callable
        The derivative of the score ``u * weight(u)`` where it exists, given u and ``weight(u)``.
    area : float
        The integral of phi.
    sd : float
        The standard deviation of the density ``phi / area``.
    is_smooth : bool
        Whether the score is continuous, so that `curvature` omits no jump.
    """

    name: str
    phi: ElementwiseFunction
    weight: ElementwiseFunction
    window: ElementwiseFunction
    curvature: Callable[[Floats, Floats], Floats]
    area: float
    sd: float
    is_smooth: bool = False

    def __reduce__(self) -> tuple[Callable[[str], ModalKernel], tuple[str]]:
        """Pickle by name, so that identity comparisons hold in another process."""
        return _get_modal_kernel, (self.name,)

    def compute_score(self, u: Floats) -> Floats:
        """Return the score function ``psi(u) = u * weight(u)``."""
        return u * self.weight(u)

    def compute_score_derivative(self, u: Floats) -> Floats:
        """Return the derivative of the score.

        A discontinuous score uses a central difference, so that its jumps contribute to a mean
        over rows.
        """
        if self.is_smooth:
            return self.curvature(u, self.weight(u))
        upper_score = self.compute_score(u + DIFFERENCE_STEP)
        lower_score = self.compute_score(u - DIFFERENCE_STEP)
        return (upper_score - lower_score) / (2 * DIFFERENCE_STEP)


def scale_residuals(residuals: Floats, bandwidth: float | Floats) -> Floats:
    """Return ``u = residuals / bandwidth``, clipped to `MAX_SCALED_RESIDUAL` against overflow."""
    u = residuals / bandwidth
    return u.clip(-MAX_SCALED_RESIDUAL, MAX_SCALED_RESIDUAL, out=u)


def _evaluate_gaussian(u: Floats) -> Floats:
    square = u * u
    return np.exp(-square) * (square < MAX_SCALED_RESIDUAL**2)


def _evaluate_epanechnikov(u: Floats) -> Floats:
    return np.maximum(1 - u * u, 0.0)


def _evaluate_uniform(u: Floats) -> Floats:
    return (np.abs(u) <= 1).astype(float)


GAUSSIAN = ModalKernel(
    name="gaussian",
    phi=_evaluate_gaussian,
    weight=_evaluate_gaussian,
    window=_evaluate_gaussian,
    curvature=lambda u, weight: weight * (1 - 2 * u * u),
    area=np.pi**0.5,
    sd=2**-0.5,
    is_smooth=True,
)
EPANECHNIKOV = ModalKernel(
    name="epanechnikov",
    phi=_evaluate_epanechnikov,
    weight=_evaluate_uniform,
    window=_evaluate_uniform,
    curvature=lambda u, weight: weight,
    area=4 / 3,
    sd=5**-0.5,
)
QUARTIC = ModalKernel(
    name="quartic",
    phi=lambda u: _evaluate_epanechnikov(u) ** 2,
    weight=lambda u: 2 * _evaluate_epanechnikov(u),
    window=_evaluate_epanechnikov,
    curvature=lambda u, weight: (weight > 0) * (2 - 6 * u * u),
    area=16 / 15,
    sd=7**-0.5,
    is_smooth=True,
)
TRIANGULAR = ModalKernel(
    name="triangular",
    phi=lambda u: np.maximum(1 - np.abs(u), 0.0),
    weight=lambda u: _evaluate_uniform(u) / (2 * np.maximum(np.abs(u), MIN_TRIANGULAR_RESIDUAL)),
    window=_evaluate_uniform,
    curvature=lambda u, weight: weight * (np.abs(u) < MIN_TRIANGULAR_RESIDUAL),
    area=1.0,
    sd=6**-0.5,
)
# A step function has no IRLS weight. Epanechnikov's weight gives an approximate fit, and a final
# step maximizes the number of rows in the window.
UNIFORM = ModalKernel(
    name="uniform",
    phi=_evaluate_uniform,
    weight=_evaluate_uniform,
    window=_evaluate_uniform,
    curvature=lambda u, weight: weight,
    area=2.0,
    sd=3**-0.5,
)

MODAL_KERNELS = {
    kernel.name: kernel for kernel in (GAUSSIAN, EPANECHNIKOV, QUARTIC, TRIANGULAR, UNIFORM)
}


def estimate_density_at_zero(
    residuals: Floats, weights: Floats, bandwidth: float, kernel: ModalKernel = GAUSSIAN
) -> Floats:
    """Return the weighted kernel density estimate of the residuals at zero.

    `residuals` has shape (..., n) and `weights` shape (n,). The result has shape (...).
    """
    weighted_sum = kernel.phi(scale_residuals(residuals, bandwidth)) @ weights
    return weighted_sum / (weights.sum() * bandwidth * kernel.area)


def _get_modal_kernel(name: str) -> ModalKernel:
    return MODAL_KERNELS[name]
