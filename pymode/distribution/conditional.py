"""The density of the standardized residual ``u = (g(y) - mode) / scale``, for a link g.

    f(u) = (1 - weight) * peak(u + shift) + weight * background(u)

`shift` is not a parameter. It moves the peak so that the density of y itself, which includes the
background and the Jacobian of the link, is stationary at u = 0.
"""

from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pymode.arrays import Floats, Ints
from pymode.distribution.background import Background
from pymode.distribution.grouping import RowGroups
from pymode.distribution.peak import GRID, Peak
from pymode.solver.links import Link

MAX_ABS_RESIDUAL = 1e70  # so that the fourth power in the background does not overflow
# Limits on the arguments of exponentials.
MAX_ABS_LOGIT = 20.0
MAX_ABS_LOG_SCALE = 30.0
MAX_ABS_LOG_JACOBIAN = 50
ASYMMETRY_DISTANCE = 1.5  # in peak scales, where a normal peak has a third of its height
NORMAL_HEIGHT = 1 / np.sqrt(2 * np.pi)
PEAK_NODES = GRID[60:-60:5]  # quadrature nodes: every fifth point of `GRID`, without its far tails
PEAK_NODE_SPACING = np.gradient(PEAK_NODES)
PEAK_WINDOW = 6.0  # within it, the spacing of `PEAK_NODES` is under the background's minimum scale


class Parameter(IntEnum):
    """The parameters of the distribution, in the order of their scores."""

    MODE = 0
    LOG_SCALE = 1
    SKEW = 2
    LOGIT_WEIGHT = 3
    BACKGROUND_LOCATION = 4
    TAIL = 5
    BACKGROUND_LOG_SCALE = 6


SHAPE_PARAMETERS = tuple(Parameter)[Parameter.SKEW :]


class Shape(NamedTuple):
    """The parameters of the density of u. Each array has a value for each row, or one for all.

    Attributes
    ----------
    skew, logit_weight, background_location, tail, background_log_scale
        The values of `SHAPE_PARAMETERS`. The last two are common to all rows.
    link_slope, link_curvature
        The first two derivatives of ``log(dy / du)`` at u = 0; both are 0 for the identity link.
    """

    skew: Floats
    logit_weight: Floats
    background_location: Floats
    tail: Floats
    background_log_scale: Floats
    link_slope: Floats = np.zeros(1)
    link_curvature: Floats = np.zeros(1)

    def take(self, rows: Ints | slice) -> Shape:
        """Return the shape of the selected `rows`."""
        return Shape._make(values[rows] if values.size > 1 else values for values in self)

    def with_mirrored_rows(self, signs: Floats) -> Shape:
        """Return the shape of ``signs * u``."""
        return self._replace(
            skew=signs * self.skew,
            background_location=signs * self.background_location,
            link_slope=signs * self.link_slope,
        )

    def round_to(self, resolution: Shape) -> Shape:
        """Round each field that varies between rows to a multiple of its `resolution`."""
        return Shape._make(
            np.rint(values / step) * step if values.size > 1 else values
            for values, step in zip(self, resolution, strict=True)
        )

    def average_groups(self, groups: RowGroups) -> Shape:
        """Return the weighted mean of each field in each group, as columns."""
        return Shape._make(groups.average_values(values) for values in self)

    def group_rows(self, resolution: Shape, weights: Floats | float = 1.0) -> tuple[Shape, Ints]:
        """Group the rows that round to the same shape.

        Returns
        -------
        means : Shape
            The weighted mean of each group, as columns that broadcast against a row of points.
        group_indices : ndarray
            The group of each row; of length 1 if no field varies.
        """
        groups = RowGroups.from_keys(self.round_to(resolution), weights)
        return self.average_groups(groups), groups.indices


# Rows whose shapes agree to this resolution share one information matrix, to within about 10%.
INFORMATION_RESOLUTION = Shape(
    skew=np.array([0.2]),
    logit_weight=np.array([0.75]),
    background_location=np.array([1.5]),
    tail=np.array([1.0]),
    background_log_scale=np.array([1.0]),
    link_slope=np.array([0.2]),
    link_curvature=np.array([0.2]),
)


class Evaluation(NamedTuple):
    """The density and the scores of some standardized residuals.

    Attributes
    ----------
    density
        The density of u. That of ``g(y)`` is ``density / scale``.
    scores : ndarray of shape (len(Parameter), ...)
        The derivatives of the log likelihood; that of `Parameter.MODE` is per unit of scale.
    peak_probability
        The posterior probability that the row is from the peak.
    background_weight
        The posterior probability of the background, times its IRLS weight.
    """

    density: Floats
    scores: Floats
    peak_probability: Floats
    background_weight: Floats


class Probability(NamedTuple):
    """Probabilities, and their derivative in each parameter along the first axis of `gradient`.

    The derivative in `Parameter.MODE` is per unit of scale.
    """

    value: Floats
    gradient: Floats

    def compute_differences(self, axis: int) -> Probability:
        """Turn a distribution function at increasing points into the probabilities between them.

        `axis` must be negative, since `gradient` has one more leading axis than `value`.
        """
        return Probability(
            value=np.diff(self.value, axis=axis).clip(0), gradient=np.diff(self.gradient, axis=axis)
        )


class ConditionalDistribution:
    """The distribution of the standardized residual at each row of a `Shape`.

    Attributes
    ----------
    weight
        The probability of the background.
    peak, background
        The two components of the mixture.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.weight = expit(shape.logit_weight.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT))
        self.peak = Peak(skew=shape.skew, tail=shape.tail)
        self.background = Background(
            location=shape.background_location,
            log_scale=shape.background_log_scale.clip(-MAX_ABS_LOG_SCALE, MAX_ABS_LOG_SCALE),
        )

    @cached_property
    def _shift_and_gradient(self) -> tuple[Floats, dict[Parameter, Floats]]:
        """The shift, and its derivative in each `Parameter`.

        Stationarity requires ``d log peak / du = t + r (t - d log background / du)`` at u = 0, with
        t the link's slope and r the ratio of the background to the peak there. r takes the peak's
        height to be a normal one, and saturates at 1, beyond which the peak is not the mode.
        """
        shape = self.shape
        background = self.background
        at_mode = background.evaluate_density(np.zeros(1))
        raw_ratio = self.weight / (1 - self.weight) * at_mode.density / NORMAL_HEIGHT
        saturation = 1 / (1 + raw_ratio**2)
        ratio = raw_ratio * np.sqrt(saturation)
        excess_slope = shape.link_slope + at_mode.by_location
        shift = self.peak.invert_score(shape.link_slope + ratio * excess_slope)

        by_link_slope = shift.by_argument * (1 + ratio)
        by_log_ratio = shift.by_argument * excess_slope * ratio * saturation
        by_background_score = shift.by_argument * ratio
        # Derivatives of `at_mode.by_location`; 1/2 is 2 / (df + 1), and 3/2 is 2 df / (df + 1).
        score_by_location = at_mode.by_location**2 / 2 - at_mode.irls_weight / background.scale**2
        score_by_log_scale = (
            -1.5 * at_mode.irls_weight * at_mode.by_location * background.log_scale_derivative
        )
        return shift.value, {
            Parameter.MODE: by_link_slope * shape.link_curvature,
            Parameter.LOG_SCALE: by_link_slope * shape.link_slope,
            Parameter.SKEW: shift.by_skew,
            Parameter.LOGIT_WEIGHT: by_log_ratio,
            Parameter.BACKGROUND_LOCATION: (
                by_log_ratio * at_mode.by_location + by_background_score * score_by_location
            ),
            Parameter.TAIL: shift.by_tail,
            Parameter.BACKGROUND_LOG_SCALE: (
                by_log_ratio * at_mode.by_log_scale + by_background_score * score_by_log_scale
            ),
        }

    @property
    def shift(self) -> Floats:
        """The distance from the peak's own mode to the mode of y."""
        return self._shift_and_gradient[0]

    def compute_density(self, residuals: Floats) -> Floats:
        """Return the density at standardized `residuals`, without derivatives."""
        peak = self.peak.evaluate_density(residuals + self.shift).value
        background = self.background.evaluate_density(residuals).density
        return (1 - self.weight) * peak + self.weight * background

    def compute_response_density(self, residuals: Floats | float) -> Floats:
        """Return the density of y at `residuals`, up to a factor and to first order in the link."""
        points, _ = np.broadcast_arrays(residuals, self.shift)
        return self.compute_density(points) * compute_jacobian_factor(self.shape.link_slope, points)

    def measure_asymmetry(self) -> Floats:
        """Return ``(f(d) - f(-d)) / f(0)`` for the density f of y and d = `ASYMMETRY_DISTANCE`.

        The denominator is the largest of the three densities, so the result is in [-1, 1].
        """
        right = self.compute_response_density(ASYMMETRY_DISTANCE)
        left = self.compute_response_density(-ASYMMETRY_DISTANCE)
        at_mode = self.compute_response_density(0.0)
        return (right - left) / np.maximum(at_mode, np.maximum(right, left))

    def compute_mode_shift(self, coefficients: tuple[float, float]) -> Floats:
        """Return a correction of the mode, from its intercept and its slope in the asymmetry."""
        intercept, slope = coefficients
        return intercept + slope * self.measure_asymmetry()

    def evaluate_residuals(self, residuals: Floats) -> Evaluation:
        """Return the density and the scores of standardized `residuals`."""
        residuals = residuals.clip(-MAX_ABS_RESIDUAL, MAX_ABS_RESIDUAL)
        shift, shift_gradient = self._shift_and_gradient
        peak = self.peak.evaluate_density(residuals + shift)
        background = self.background.evaluate_density(residuals)
        weighted_background = self.weight * background.density
        density = (1 - self.weight) * peak.value + weighted_background
        peak_factor = (1 - self.weight) / density
        background_probability = weighted_background / density

        by_shift = peak_factor * peak.by_argument
        by_location = background_probability * background.by_location
        scores = np.empty((len(Parameter), *density.shape))
        scores[Parameter.MODE] = by_location - by_shift
        scores[Parameter.LOG_SCALE] = residuals * scores[Parameter.MODE] - 1
        scores[Parameter.SKEW] = peak_factor * peak.by_skew
        scores[Parameter.LOGIT_WEIGHT] = background_probability - self.weight
        scores[Parameter.BACKGROUND_LOCATION] = by_location
        scores[Parameter.TAIL] = peak_factor * peak.by_tail
        scores[Parameter.BACKGROUND_LOG_SCALE] = background_probability * background.by_log_scale
        # Each parameter also acts through the shift.
        for parameter, derivative in shift_gradient.items():
            scores[parameter] += by_shift * derivative
        return Evaluation(
            density=density,
            scores=scores,
            peak_probability=1 - background_probability,
            background_weight=background_probability * background.irls_weight,
        )

    def evaluate_cumulative(self, residuals: Floats) -> Probability:
        """Return the distribution function at standardized `residuals`, which may be infinite."""
        residuals = residuals.clip(-MAX_ABS_RESIDUAL, MAX_ABS_RESIDUAL)
        shift, shift_gradient = self._shift_and_gradient
        peak = self.peak.evaluate_cumulative(residuals + shift)
        background = self.background
        background_cumulative = background.compute_cumulative(residuals)
        background_density = self.weight * background.evaluate_density(residuals).density
        peak_weight = 1 - self.weight
        peak_density = peak_weight * peak.by_argument
        excess = background_cumulative - peak.value

        gradient = np.empty((len(Parameter), *excess.shape))
        gradient[Parameter.MODE] = -peak_density - background_density
        gradient[Parameter.LOG_SCALE] = residuals * gradient[Parameter.MODE]
        gradient[Parameter.SKEW] = peak_weight * peak.by_skew
        gradient[Parameter.LOGIT_WEIGHT] = self.weight * peak_weight * excess
        gradient[Parameter.BACKGROUND_LOCATION] = -background_density
        gradient[Parameter.TAIL] = peak_weight * peak.by_tail
        gradient[Parameter.BACKGROUND_LOG_SCALE] = (
            background_density * (background.location - residuals) * background.log_scale_derivative
        )
        for parameter, derivative in shift_gradient.items():
            gradient[parameter] += peak_density * derivative
        return Probability(value=peak.value + self.weight * excess, gradient=gradient)

    def compute_component_information(self) -> Floats:
        """Return the mean outer product of the scores within the peak and within the background.

        Returns
        -------
        ndarray of shape (2, shapes, len(Parameter), len(Parameter))
            For a `Shape` of columns. Weighted by the components' probabilities, the two sum to the
            Fisher information.
        """
        shape_count = max(len(values) for values in self.shape)
        peak_nodes = np.broadcast_to(PEAK_NODES, (shape_count, len(PEAK_NODES)))
        peak_weights = self.peak.evaluate_density(peak_nodes).value * PEAK_NODE_SPACING
        background_nodes = self.background.compute_nodes() + np.zeros((shape_count, 1))
        nodes = np.hstack([peak_nodes - self.shift, background_nodes])
        # The scores change too fast near the peak for the background's nodes, so a smooth window
        # gives that part of the background's integral to the peak's nodes.
        window = np.exp(-((nodes / PEAK_WINDOW) ** 4))
        inner_weights, outer_window = np.split(window, [len(PEAK_NODES)], axis=1)
        inner_weights *= self.background.evaluate_density(peak_nodes - self.shift).density
        outer_weights = (1 - outer_window) / outer_window.shape[1]
        background_weights = np.hstack([inner_weights * PEAK_NODE_SPACING, outer_weights])
        scores = self.evaluate_residuals(nodes).scores.transpose(1, 0, 2)  # shape, parameter, node
        in_peak = scores[:, :, : len(PEAK_NODES)]
        return np.array(
            [
                (in_peak * peak_weights[:, None]) @ in_peak.mT,
                (scores * background_weights[:, None]) @ scores.mT,
            ]
        )


def compute_odds(log_odds: Floats) -> Floats:
    """Return ``exp(log_odds)``, with `log_odds` clipped to `MAX_ABS_LOGIT`."""
    return np.exp(log_odds.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT))


def compute_jacobian_factor(link_slope: Floats | float, residuals: Floats) -> Floats:
    """Return ``du / dy`` at `residuals`, relative to its value at 0 and with a linear log."""
    return np.exp(-(link_slope * residuals).clip(-MAX_ABS_LOG_JACOBIAN, MAX_ABS_LOG_JACOBIAN))


def compute_link_terms(link: Link, linear: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """Return `Shape.link_slope` and `Shape.link_curvature`, from values on the link's scale."""
    slope = link.compute_log_jacobian_slope(linear)
    curvature = link.compute_log_jacobian_curvature(linear)
    return (
        slope * scale if np.any(slope) else np.zeros(1),
        curvature * scale**2 if np.any(curvature) else np.zeros(1),
    )
