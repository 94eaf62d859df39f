"""A mergeable, fixed-size summary of a column, to which a stateful transform can be fitted."""

from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats

MAX_POINTS = 2**15
NEWTON_STEPS = 10
TAIL_LEVELS = [0.02, 0.98]  # moments are matched mainly by moving the points beyond these quantiles
MIN_MOBILITY = 1e-3  # keeps the Newton system regular if no point is beyond them


@dataclass(frozen=True)
class QuantileSketch:
    """The approximate quantiles of a column, with its exact range, mean and variance.

    Adding two sketches gives the sketch of the concatenated columns.

    Attributes
    ----------
    points : ndarray
        At most `MAX_POINTS` sorted values, each of which represents an equal share of the column.
    count : int
        The length of the column.
    mean, minimum, maximum : float
        Those of the column.
    sum_of_squares : float
        The sum of squared deviations from `mean`.
    """

    points: Floats
    count: int
    mean: float
    sum_of_squares: float
    minimum: float
    maximum: float

    @classmethod
    def from_values(cls, values: Floats) -> QuantileSketch:
        """Summarize a one-dimensional array, which must not be empty."""
        mean = float(values.mean())
        return cls(
            points=_compress_points(np.sort(values), weights=np.ones(len(values))),
            count=len(values),
            mean=mean,
            sum_of_squares=float(np.square(values - mean).sum()),
            minimum=float(values.min()),
            maximum=float(values.max()),
        )

    def __add__(self, other: QuantileSketch) -> QuantileSketch:
        points = np.r_[self.points, other.points]
        weights = np.r_[self._compute_point_weights(), other._compute_point_weights()]
        order = points.argsort()
        count = self.count + other.count
        other_share = other.count / count
        mean_difference = other.mean - self.mean
        between_sum_of_squares = mean_difference**2 * self.count * other_share
        return QuantileSketch(
            points=_compress_points(points[order], weights[order]),
            count=count,
            mean=self.mean + mean_difference * other_share,
            sum_of_squares=self.sum_of_squares + other.sum_of_squares + between_sum_of_squares,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
        )

    def _compute_point_weights(self) -> Floats:
        """Return the number of the column's values that each point represents."""
        return np.full(len(self.points), self.count / len(self.points))

    def generate_values(self) -> Floats:
        """Return values with the column's range, mean and variance, and nearly its quantiles.

        With z the standardized points, Newton's method solves ``sum(z) = 0`` and
        ``sum(z**2) = len(z)``. Each step minimizes ``sum(step**2 / mobility)`` subject to the
        linearized equations.
        """
        points = self.points.copy()
        if self.count <= MAX_POINTS or not self.sum_of_squares:
            return points
        points[0] = self.minimum
        points[-1] = self.maximum
        sd = np.sqrt(self.sum_of_squares / self.count)
        # Move mainly the tails, where a spline is unlikely to have a knot, and never the extremes.
        lower_quantile, upper_quantile = np.quantile(points, TAIL_LEVELS)
        mobility = np.abs(points - points.clip(lower_quantile, upper_quantile)) / sd + MIN_MOBILITY
        mobility[[0, -1]] = 0.0
        for _ in range(NEWTON_STEPS):
            z = (points - self.mean) / sd
            jacobian = np.array([np.ones_like(z), 2 * z])
            moment_errors = [z.sum(), z @ z - MAX_POINTS]
            gram = (jacobian * mobility) @ jacobian.T
            multipliers = np.linalg.lstsq(gram, moment_errors, rcond=None)[0]
            step = sd * mobility * (multipliers @ jacobian)
            points = (points - step).clip(self.minimum, self.maximum)
        return points


def _compress_points(points: Floats, weights: Floats) -> Floats:
    """Reduce sorted `points` to at most `MAX_POINTS` weighted quantiles at evenly spaced levels."""
    if len(points) <= MAX_POINTS:
        return points
    cumulative_weights = weights.cumsum()
    levels = (np.arange(MAX_POINTS) + 0.5) / MAX_POINTS
    return points[np.searchsorted(cumulative_weights, levels * cumulative_weights[-1])]
