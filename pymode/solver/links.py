"""Link functions g, which relate the mode to the linear predictor: ``eta = g(mode)``."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from pymode.arrays import Floats, Ints

MAX_ABS_LINEAR_PREDICTOR = 200.0  # so that the square of its exponential does not overflow


@dataclass(frozen=True)
class Link:
    """The identity link, and the base class of the others.

    Below, h is the inverse link, so that ``mode = h(eta)``. Its derivative h' is the Jacobian that
    converts a density on the link's scale to one on the response's scale. The argument `linear`
    is eta. A derivative may be returned as a scalar if it does not depend on eta.

    Attributes
    ----------
    limits
        The ends of the response's range. A row that lies on one belongs to a point mass.
    has_ratio_coefficients
        Whether ``exp(coefficient)`` is a ratio, as ``tidy(exponentiate=True)`` requires.
    """

    limits = -np.inf, np.inf
    has_ratio_coefficients = False

    def __call__(self, mode: Floats) -> Floats:
        """Return the linear predictor ``g(mode)``, which is infinite at the limits."""
        return mode

    def apply_inverse(self, linear: Floats) -> Floats:
        """Return the mode ``h(eta)``."""
        return linear

    def differentiate_inverse(self, linear: Floats) -> Floats | float:
        """Return the Jacobian ``h'(eta)``."""
        return 1.0

    def compute_log_jacobian_slope(self, linear: Floats) -> Floats | float:
        """Return the first derivative of ``log h'(eta)``, which is ``h'' / h'``.

        Where it is nonzero, the mode on the response's scale is not h of that on the link's scale.
        """
        return 0.0

    def compute_log_jacobian_curvature(self, linear: Floats) -> Floats | float:
        """Return the second derivative of ``log h'(eta)``."""
        return 0.0

    def take(self, row_indices: Ints) -> Link:
        """Return the link for a subset of the rows, which matters if it stores row values."""
        return self


class LogLink(Link):
    """The log link, for positive responses."""

    limits = 0.0, np.inf
    has_ratio_coefficients = True

    def __call__(self, mode: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(mode)

    def apply_inverse(self, linear: Floats) -> Floats:
        return np.exp(np.minimum(linear, MAX_ABS_LINEAR_PREDICTOR))

    def differentiate_inverse(self, linear: Floats) -> Floats:
        return np.exp(np.clip(linear, -MAX_ABS_LINEAR_PREDICTOR, MAX_ABS_LINEAR_PREDICTOR))

    def compute_log_jacobian_slope(self, linear: Floats) -> float:
        return 1.0


class LogitLink(Link):
    """The logit link, for proportions."""

    limits = 0.0, 1.0
    has_ratio_coefficients = True

    def __call__(self, mode: Floats) -> Floats:
        return logit(mode)

    def apply_inverse(self, linear: Floats) -> Floats:
        return expit(linear)

    def differentiate_inverse(self, linear: Floats) -> Floats:
        clipped = np.clip(linear, -MAX_ABS_LINEAR_PREDICTOR, MAX_ABS_LINEAR_PREDICTOR)
        return expit(clipped) * expit(-clipped)

    def compute_log_jacobian_slope(self, linear: Floats) -> Floats:
        return -np.tanh(linear / 2)

    def compute_log_jacobian_curvature(self, linear: Floats) -> Floats:
        return -2 * self.differentiate_inverse(linear)


IDENTITY = Link()
LINKS = {"identity": IDENTITY, "log": LogLink(), "logit": LogitLink()}


@dataclass(frozen=True, eq=False)
class StandardizedLink(Link):
    """Another link in standardized units: ``mode = h(origin + scale * eta) / unit``.

    Attributes
    ----------
    link
        The link whose inverse is h.
    origin
        For each row, the original linear predictor at ``eta = 0``, including any offset.
    scale, unit
        The divisors that standardize the linear predictor and the response.
    """

    link: Link
    origin: Floats
    scale: float
    unit: float

    def __call__(self, mode: Floats) -> Floats:
        return (self.link(mode * self.unit) - self.origin) / self.scale

    def apply_inverse(self, linear: Floats) -> Floats:
        return self.link.apply_inverse(self.origin + self.scale * linear) / self.unit

    def differentiate_inverse(self, linear: Floats) -> Floats | float:
        return self.link.differentiate_inverse(self.origin + self.scale * linear) * (
            self.scale / self.unit
        )

    def take(self, row_indices: Ints) -> StandardizedLink:
        return replace(self, origin=self.origin[row_indices])
