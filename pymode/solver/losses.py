"""Loss functions that have a quadratic upper bound at every residual, as IRLS requires."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pymode.arrays import Floats
from pymode.kernels.modal import EPANECHNIKOV, GAUSSIAN, UNIFORM, ModalKernel, scale_residuals

SMOOTH_KERNEL_REFRESH_INTERVAL = 6
MAX_ABS_SCALED_RESIDUAL = 1e100  # so that its square does not overflow


class QuadraticBound(NamedTuple):
    """The bound ``loss(r - d) <= loss(r) - 2 * score * d + weight * d**2`` at each residual r.

    Attributes
    ----------
    weight
        The IRLS weight.
    score, curvature
        Half the first and half the second derivative of the loss.
    """

    weight: Floats
    score: Floats
    curvature: Floats


class Loss(Protocol):
    """The interface of a loss function."""

    @property
    def scale(self) -> float:
        """The size of residual beyond which the loss is no longer approximately quadratic."""

    @property
    def refresh_interval(self) -> int:
        """The number of steps for which one inverse of the weighted Gram matrix is reused."""

    def compute_values(self, residuals: Floats) -> Floats:
        """Return the loss of each residual."""

    def compute_bound(self, residuals: Floats) -> QuadraticBound:
        """Return the quadratic upper bound at each residual."""


@dataclass(frozen=True)
class ModalLoss:
    """The loss ``sigma^2 (1 - phi(r / sigma))``, with bandwidth sigma = `scale` and kernel phi."""

    scale: float
    kernel: ModalKernel = GAUSSIAN

    @property
    def refresh_interval(self) -> int:
        # Discontinuous weights can change abruptly in one step, so their inverse is not reused.
        return SMOOTH_KERNEL_REFRESH_INTERVAL if self.kernel.is_smooth else 1

    def compute_values(self, residuals: Floats) -> Floats:
        return self.scale**2 * (1 - self.kernel.phi(scale_residuals(residuals, self.scale)))

    def compute_bound(self, residuals: Floats) -> QuadraticBound:
        scaled_residuals = scale_residuals(residuals, self.scale)
        weight = self.kernel.weight(scaled_residuals)
        return QuadraticBound(
            weight=weight,
            score=weight * residuals,
            curvature=self.kernel.curvature(scaled_residuals, weight),
        )

    def with_kernel(self, kernel: ModalKernel) -> ModalLoss:
        """Return the loss with another kernel, at the bandwidth of equal standard deviation."""
        return ModalLoss(self.scale * (self.kernel.sd / kernel.sd), kernel)

    def to_gaussian(self) -> ModalLoss:
        """Return the loss whose Gaussian kernel has the same standard deviation."""
        return self.with_kernel(GAUSSIAN)

    def with_score_function(self) -> ModalLoss:
        """Return a loss that has a score function.

        Only the uniform kernel has none. The nearest kernel that does is Epanechnikov's.
        """
        return self.with_kernel(EPANECHNIKOV) if self.kernel is UNIFORM else self


@dataclass(frozen=True)
class QuantileLoss:
    """The check loss of a quantile, smoothed over residuals of size s = `scale`.

    For the quantile level tau, it is ``2 s (sqrt(r^2 + s^2) - s + (2 tau - 1) r)``.
    """

    scale: float
    quantile_level: float = 0.5
    refresh_interval: int = 3

    def compute_values(self, residuals: Floats) -> Floats:
        linear_term = (2 * self.quantile_level - 1) * residuals
        return 2 * self.scale * (np.hypot(residuals, self.scale) - self.scale + linear_term)

    def compute_bound(self, residuals: Floats) -> QuadraticBound:
        scaled_residuals = (residuals / self.scale).clip(
            -MAX_ABS_SCALED_RESIDUAL, MAX_ABS_SCALED_RESIDUAL
        )
        weight = 1 / np.sqrt(1 + scaled_residuals * scaled_residuals)
        score = self.scale * (weight * scaled_residuals + (2 * self.quantile_level - 1))
        return QuadraticBound(weight=weight, score=score, curvature=weight * weight * weight)


@dataclass(frozen=True)
class SquaredLoss:
    """The squared error, which estimates the mean and equals its own quadratic bound."""

    scale: float = 1.0
    refresh_interval: int = 1

    def compute_values(self, residuals: Floats) -> Floats:
        return residuals**2

    def compute_bound(self, residuals: Floats) -> QuadraticBound:
        return QuadraticBound(
            weight=np.ones_like(residuals), score=residuals, curvature=np.ones_like(residuals)
        )
