"""The peak of the noise density: Pearson's family, with mode 0 and half-width 1.

A member solves ``d log p / du = -u / Q(u)``, where, before its rescaling to unit half-width,

    Q(u) = 1 - s^2 + SKEW_SLOPE * s * u + t * u^2,    s = tanh(skew),    t = TAIL_UNIT * sinh(tail).

The family includes the normal, Student t, gamma and beta densities. Members are tabulated on a
grid of (skew, tail) and blended with quadratic B-spline weights. A blend is a mixture of
densities with mode 0, so it has unit mass and mode 0, and its derivatives are those of the weights.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.control import CONTROL

# These two only parameterize Q: they give every member a half-width near 1 before rescaling.
SKEW_SLOPE = 1.6
TAIL_UNIT = 0.1

# The points at which functions are tabulated: dense about 0, and geometrically spaced in the tails.
GRID_SIZE = 601
GRID_UNIT = 0.4
GRID_STEP = 0.022
GRID = GRID_UNIT * np.sinh(GRID_STEP * (np.arange(GRID_SIZE) - GRID_SIZE // 2))
GRID_SPACING = np.diff(GRID)

SPLINE_NODE_COUNT = 3  # the nodes at which a quadratic B-spline has nonzero weight
MIN_LOG_DENSITY = -200  # relative to the mode
SCORE_BARRIER_POWER = 7  # odd, so that the barrier is increasing


class ParameterGrid(NamedTuple):
    """The nodes ``step * k`` of one shape parameter, for ``|k| <= half_count``."""

    step: float
    half_count: int

    @property
    def limit(self) -> float:
        """The largest absolute value that has a node on each side."""
        return self.step * (self.half_count - 1)

    def compute_weights(self, values: Floats) -> tuple[Ints, Floats, Floats]:
        """Return the index of the first of three nodes, and their weights and derivatives, (3, n).

        Values are mapped into the grid by ``limit * tanh(value / limit)``, which is smooth.
        """
        fraction = np.tanh(values / self.limit)
        position = fraction * self.limit / self.step + self.half_count
        nearest = np.rint(position)
        offset = position - nearest
        below = 0.5 - offset
        above = 0.5 + offset
        weights = np.array([0.5 * below**2, 0.75 - offset**2, 0.5 * above**2])
        derivatives = np.array([-below, -2 * offset, above]) * ((1 - fraction**2) / self.step)
        return nearest.astype(np.intp) - 1, weights, derivatives


SKEW_GRID = ParameterGrid(step=0.1, half_count=26)
TAIL_GRID = ParameterGrid(step=0.25, half_count=11)


class TableValue(NamedTuple):
    """A tabulated function, with its derivatives in its argument and in the shape parameters."""

    value: Floats
    by_argument: Floats
    by_skew: Floats
    by_tail: Floats


class PeakTables(NamedTuple):
    """Functions of the members at one tail node, with a row for each skew node.

    Attributes
    ----------
    density : ndarray of shape (skew nodes, 2, GRID_SIZE)
        The density and its derivative at `GRID`.
    cumulative : ndarray of shape (skew nodes, 2, GRID_SIZE)
        The distribution function and the density at `GRID`.
    inverse_score : ndarray of shape (skew nodes, 2, GRID_SIZE)
        The u at which ``d log p / du`` equals each value of `GRID`, and its derivative.
    log_information : ndarray of shape (skew nodes,)
        The log of the Fisher information for location.
    """

    density: Floats
    cumulative: Floats
    inverse_score: Floats
    log_information: Floats


def _solve_pearson(points: Floats, skew: Floats, tail: float) -> tuple[Floats, Floats]:
    """Return ``log p - log p(0)`` and ``-d log p / du`` at increasing `points`, centered on 0.

    `skew` is a column of values of s, and `tail` is t. Both results have a row for each s.
    """
    quadratic = 1 - skew**2 + SKEW_SLOPE * skew * points + tail * points**2
    # A smooth positive part of Q replaces a hard end of the support by a steep decay.
    score = 2 * points / (quadratic + np.hypot(quadratic, CONTROL.edge_softness))
    increments = (score[:, 1:] + score[:, :-1]) / 2 * np.diff(points)
    center = GRID_SIZE // 2
    right = -increments[:, center:].cumsum(axis=1)
    left = increments[:, center - 1 :: -1].cumsum(axis=1)[:, ::-1]
    return np.hstack([left, np.zeros_like(skew), right]), score


def _measure_half_width(log_density: Floats) -> float:
    """Return half the length of the interval on which `log_density` exceeds -1/2."""
    signed_root = np.sign(GRID) * np.sqrt(-2 * log_density)
    return float(np.ptp(np.interp([-1.0, 1.0], signed_root, GRID))) / 2


@cache
def tabulate_peak(tail_index: int) -> PeakTables:
    """Return the tables at one node of `TAIL_GRID`."""
    node_indices = np.arange(-SKEW_GRID.half_count, SKEW_GRID.half_count + 1)
    skew: Floats = np.tanh(SKEW_GRID.step * node_indices[:, None])
    tail = TAIL_UNIT * np.sinh(TAIL_GRID.step * (tail_index - TAIL_GRID.half_count))
    unscaled, _ = _solve_pearson(GRID, skew, tail)
    half_widths = np.array([[_measure_half_width(row)] for row in unscaled])
    log_density, score = _solve_pearson(GRID * half_widths, skew, tail)
    score = score * half_widths
    density = np.exp(log_density.clip(MIN_LOG_DENSITY))
    density[:, [0, -1]] = 0.0
    density /= np.reshape(np.trapezoid(density, GRID), (-1, 1))
    # A heavy tail bounds the score. The barrier keeps its inverse finite and smooth.
    barrier = (GRID / CONTROL.max_peak_shift) ** SCORE_BARRIER_POWER
    increasing_score = np.sort(score + barrier, axis=1)
    inverse = np.array([np.interp(-GRID, row, GRID) for row in increasing_score])
    cell_masses = (density[:, 1:] + density[:, :-1]) / 2 * GRID_SPACING
    cumulative = np.pad(cell_masses.cumsum(axis=1), ((0, 0), (1, 0)))
    return PeakTables(
        density=np.stack([density, -score * density], axis=1),
        cumulative=np.stack([cumulative, density], axis=1),
        inverse_score=np.stack([inverse, np.gradient(inverse, GRID, axis=1)], axis=1),
        log_information=np.log(np.trapezoid(score**2 * density, GRID)),
    )


def locate_on_grid(points: Floats) -> tuple[Ints, Floats]:
    """Return the index of the interval of `GRID` at each point, and the fraction along it."""
    points = points.clip(GRID[0], GRID[-1])
    position = np.arcsinh(points / GRID_UNIT) / GRID_STEP + GRID_SIZE // 2
    index = position.astype(np.intp).clip(0, GRID_SIZE - 2)
    return index, (points - GRID.take(index)) / GRID_SPACING.take(index)


class Peak:
    """Members of the family that share a tail parameter.

    Parameters
    ----------
    skew : ndarray
        The skew of each row, or one value for all. Arguments broadcast against it.
    tail : ndarray of shape (1,)
        The tail parameter.
    """

    def __init__(self, skew: Floats, tail: Floats) -> None:
        first_tail, tail_weights, tail_derivatives = TAIL_GRID.compute_weights(tail.ravel())
        self._tables = [
            tabulate_peak(int(first_tail[0]) + offset) for offset in range(SPLINE_NODE_COUNT)
        ]
        # Its product with the tables gives their blend, and the blend's derivative in the tail.
        self._tail_weights = np.hstack([tail_weights, tail_derivatives]).T
        first_skew, self._skew_weights, self._skew_derivatives = SKEW_GRID.compute_weights(skew)
        self._skew_nodes = slice(first_skew.min(), first_skew.max() + SPLINE_NODE_COUNT)
        self._first_skew = first_skew - self._skew_nodes.start

    def evaluate_density(self, points: Floats) -> TableValue:
        """Return the density at `points`."""
        return self._interpolate_tables([table.density for table in self._tables], points)

    def evaluate_cumulative(self, points: Floats) -> TableValue:
        """Return the distribution function at `points`: the exact integral of the density."""
        tables = [table.cumulative for table in self._tables]
        return self._interpolate_tables(tables, points, is_integral=True)

    def invert_score(self, slopes: Floats) -> TableValue:
        """Return the point at which the log density has each of `slopes`."""
        return self._interpolate_tables([table.inverse_score for table in self._tables], slopes)

    def compute_log_information(self) -> tuple[Floats, Floats, Floats]:
        """Return the log information for location, and its derivatives in skew and in tail."""
        stacked = np.array([table.log_information[self._skew_nodes] for table in self._tables])
        nodes = np.add.outer(np.arange(SPLINE_NODE_COUNT), self._first_skew)
        value, by_tail = (self._tail_weights @ stacked)[:, nodes]
        return (
            _combine_nodes(self._skew_weights, value),
            _combine_nodes(self._skew_derivatives, value),
            _combine_nodes(self._skew_weights, by_tail),
        )

    def _interpolate_tables(
        self, tables: list[Floats], points: Floats, is_integral: bool = False
    ) -> TableValue:
        """Blend `tables` over the shape parameters, and interpolate the blend at `points`.

        Parameters
        ----------
        tables : list of ndarray of shape (skew nodes, 2, GRID_SIZE)
            A function and its derivative, at each of the three tail nodes.
        is_integral
            Whether to interpolate the function as the integral of its piecewise linear derivative.
            Otherwise both are piecewise linear.
        """
        stacked = np.array([table[self._skew_nodes] for table in tables])
        flat_blends = self._tail_weights @ stacked.reshape(SPLINE_NODE_COUNT, -1)
        blended, by_tail = flat_blends.reshape(2, -1, 2, GRID_SIZE)
        # Axes: (value, derivative in the argument, derivative in tail), skew node, grid point.
        table = np.array([blended[:, 0], blended[:, 1], by_tail[:, 0]])
        index, fraction = locate_on_grid(points)
        chord_error: Floats | float = 0.0
        if is_integral:
            # The integral of a linear function departs from its chord by this, per unit of rise.
            chord_error = GRID_SPACING.take(index) * fraction * (fraction - 1) / 2

        def read_table(flat_table: Floats, flat_index: Ints) -> Floats:
            """Interpolate each row; the first two are the function and its derivative."""
            lower = flat_table.take(flat_index, axis=1)
            result = flat_table.take(flat_index + 1, axis=1)
            result -= lower
            if is_integral:
                lower[0] += chord_error * result[1]
            result *= fraction
            result += lower
            return result

        if self._first_skew.size == 1:  # blending the table first is cheaper than blending rows
            value, by_argument, by_tail = self._skew_weights.ravel() @ table
            by_skew = self._skew_derivatives.ravel() @ table[0]
            value, by_argument, by_skew, by_tail = read_table(
                np.array([value, by_argument, by_skew, by_tail]), index
            )
        else:
            index = index + self._first_skew * GRID_SIZE
            flat_table = table.reshape(len(table), -1)
            nodes = [
                read_table(flat_table, index + offset * GRID_SIZE)
                for offset in range(SPLINE_NODE_COUNT)
            ]
            value, by_argument, by_tail = _combine_nodes(self._skew_weights, nodes)
            by_skew = _combine_nodes(self._skew_derivatives, [node[0] for node in nodes])
        return TableValue(value=value, by_argument=by_argument, by_skew=by_skew, by_tail=by_tail)


def _combine_nodes(weights: Floats, nodes: Floats | list[Floats]) -> Floats:
    """Return the weighted sum of the values at the three nodes of a B-spline."""
    return weights[0] * nodes[0] + weights[1] * nodes[1] + weights[2] * nodes[2]
