"""The background of the noise density: a Student t that models outliers or a secondary mode."""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pymode.arrays import Floats
from pymode.control import CONTROL

DEGREES_OF_FREEDOM = 3
STANDARD_HEIGHT = 2 / (np.pi * np.sqrt(3))  # the density of the standard t at 0
MAX_IRLS_WEIGHT = (DEGREES_OF_FREEDOM + 1) / DEGREES_OF_FREEDOM  # attained at the location
NODE_COUNT = 32  # of the quadrature rule
STANDARD_QUANTILES = stdtrit(DEGREES_OF_FREEDOM, (np.arange(NODE_COUNT) + 0.5) / NODE_COUNT)


class BackgroundValue(NamedTuple):
    """The background's density at some points.

    Attributes
    ----------
    density
        The density at each point.
    by_location, by_log_scale
        The derivatives of the log density.
    irls_weight
        ``(df + 1) / (df + z^2)`` at the standardized point z. Its expectation is 1.
    """

    density: Floats
    by_location: Floats
    by_log_scale: Floats
    irls_weight: Floats


class Background:
    """A t density with scale ``min_background_scale + exp(log_scale)``, in peak scales.

    The lower bound keeps the likelihood finite when the background covers a few tied rows.
    """

    def __init__(self, location: Floats, log_scale: Floats) -> None:
        self.location = location
        self.scale = CONTROL.min_background_scale + np.exp(log_scale)
        self.log_scale_derivative = np.exp(log_scale) / self.scale  # d log(scale) / d log_scale

    @property
    def height(self) -> Floats:
        """The density at `location`."""
        return STANDARD_HEIGHT / self.scale

    def evaluate_density(self, points: Floats) -> BackgroundValue:
        """Return the density at `points`."""
        standardized = (points - self.location) / self.scale
        irls_weight = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + standardized**2)
        score = irls_weight * standardized
        return BackgroundValue(
            # The density is proportional to irls_weight^((df + 1) / 2).
            density=self.height / MAX_IRLS_WEIGHT**2 * irls_weight**2,
            by_location=score / self.scale,
            by_log_scale=(score * standardized - 1) * self.log_scale_derivative,
            irls_weight=irls_weight,
        )

    def compute_cumulative(self, points: Floats) -> Floats:
        """Return the distribution function at `points`, in closed form for 3 degrees of freedom."""
        ratio = (points - self.location) / (self.scale * np.sqrt(DEGREES_OF_FREEDOM))
        return 0.5 + (np.arctan(ratio) + ratio / (1 + ratio**2)) / np.pi

    def compute_nodes(self) -> Floats:
        """Return equally probable quadrature nodes, along the last axis."""
        return self.location + self.scale * STANDARD_QUANTILES
