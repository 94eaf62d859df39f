"""The distribution of a new latent response, tabulated about its predicted mode."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from pymode.arrays import TINY, Floats, Ints, iter_chunks
from pymode.distribution.conditional import ConditionalDistribution, Shape
from pymode.distribution.peak import GRID
from pymode.solver.links import IDENTITY, Link

TAIL_NODES = GRID[-1] * np.cumprod(np.linspace(1.05, 2.0, 30))  # up to 3e7 peak scales
NODES = np.r_[-TAIL_NODES[::-1], GRID[::2], TAIL_NODES]
# A segment joins two adjacent nodes. A cell surrounds one node, between two `EDGES`.
SEGMENT_LENGTHS = np.diff(NODES)
EDGES = np.r_[NODES[0], (NODES[1:] + NODES[:-1]) / 2, NODES[-1]]
CELL_WIDTHS = np.diff(EDGES)
# Rows share a table if their rounded shapes agree, which moves a quantile by about 1% of the scale.
TABLE_RESOLUTION = Shape(
    skew=np.array([0.02]),
    logit_weight=np.array([0.1]),
    background_location=np.array([0.1]),
    tail=np.array([1.0]),
    background_log_scale=np.array([1.0]),
    link_slope=np.array([0.005]),
    link_curvature=np.array([1.0]),
)
# The three nodes of the finite differences at the mode, about 0.05 peak scales apart.
STENCIL_INDICES = len(NODES) // 2 + np.array([-3, 0, 3])
MAX_NEWTON_STEP = 4  # in spacings of that stencil
ERROR_RESOLUTION = 0.05  # of the arcsinh of the relative error, for rows to share a table
MAX_RELATIVE_ERROR = 10.0  # beyond it the table is rescaled, so that it spans the error
MIN_TAIL_DISTANCE = GRID[-1] / 10  # beyond it the background is averaged over each cell
MIN_CELL_PROBABILITY = 1e-10  # under it the density at the node replaces that average


class LatentDistribution(NamedTuple):
    """Responses ``link.apply_inverse(linear + unit * v)``, where v has a piecewise linear density.

    Arguments of the methods broadcast against the rows, along their last axis.

    Attributes
    ----------
    link
        Its inverse maps the link's scale to the response's.
    linear, unit : ndarray of shape (rows,)
        The location and the scale, on the link's scale.
    table_indices : ndarray of shape (rows,)
        The table that each row uses.
    heights, cumulative : ndarray of shape (tables, len(NODES))
        The density and the distribution function of v.
    """

    link: Link
    linear: Floats
    unit: Floats
    table_indices: Ints
    heights: Floats
    cumulative: Floats

    @classmethod
    def from_shape(
        cls,
        shape: Shape,
        link: Link,
        linear: Floats,
        scale: Floats,
        error_sd: Floats,
        mode_shift: tuple[float, float],
    ) -> LatentDistribution:
        """Tabulate ``linear + error + scale * u``, with a normal error.

        Parameters
        ----------
        shape
            The density of u at each row.
        link
            Its inverse maps the link's scale to the response's.
        linear, scale, error_sd
            The predicted mode of the peak, the scale, and the standard deviation of the mode's
            error, all on the link's scale.
        mode_shift
            The coefficients of the mode's correction. The density is warped within the peak so
            that its mode is at `linear`, while its tails stay those of the likelihood's fit.
        """
        error_sd = np.nan_to_num(error_sd)
        unit = np.maximum(scale, error_sd / MAX_RELATIVE_ERROR)
        error_levels = np.rint(np.arcsinh(error_sd / unit) / ERROR_RESOLUTION)
        shapes = shape._replace(link_curvature=np.zeros(1)).round_to(TABLE_RESOLUTION)
        table_indices = np.empty(len(linear), dtype=np.intp)
        tables: list[Floats] = [np.empty((0, len(NODES)))]
        for error_level in np.unique(error_levels):
            row_indices = np.flatnonzero(error_levels == error_level)
            groups, group_indices = shapes.take(row_indices).group_rows(TABLE_RESOLUTION)
            table_indices[row_indices] = sum(map(len, tables)) + group_indices
            kernel = _build_error_kernel(float(np.sinh(error_level * ERROR_RESOLUTION)))
            for chunk in iter_chunks(int(group_indices.max()) + 1, len(NODES)):
                distribution = ConditionalDistribution(groups.take(chunk))
                tables.append(_tabulate_mass(distribution, kernel, mode_shift))
        mass = np.vstack(tables)
        heights = mass / mass.sum(axis=1, keepdims=True) / CELL_WIDTHS
        segment_masses = (heights[:, 1:] + heights[:, :-1]) / 2 * SEGMENT_LENGTHS
        cumulative = np.pad(segment_masses.cumsum(axis=1), ((0, 0), (1, 0)))
        return cls(
            link=link,
            linear=linear,
            unit=unit,
            table_indices=table_indices,
            heights=heights,
            cumulative=cumulative / cumulative[:, -1:],
        )

    def take(self, rows: Ints | slice) -> LatentDistribution:
        """Return the distribution of some rows."""
        return self._replace(
            linear=self.linear[rows], unit=self.unit[rows], table_indices=self.table_indices[rows]
        )

    def standardize_tables(self) -> LatentDistribution:
        """Return the distribution of v, with a row for each table."""
        table_count = len(self.heights)
        return self._replace(
            link=IDENTITY,
            linear=np.zeros(table_count),
            unit=np.ones(table_count),
            table_indices=np.arange(table_count),
        )

    def _read_segment(self, index: Ints) -> tuple[Floats, Floats, Floats]:
        """Return the distribution function, the density and its slope at the start of a segment."""
        height = self.heights[self.table_indices, index]
        slope = (self.heights[self.table_indices, index + 1] - height) / SEGMENT_LENGTHS[index]
        return self.cumulative[self.table_indices, index], height, slope

    def _find_segments(self, values: Floats) -> tuple[Ints, Floats]:
        """Return the index of the segment that has each value, and the distance from its start."""
        residuals = (self.link(values.clip(*self.link.limits)) - self.linear) / self.unit
        residuals = residuals.clip(NODES[0], NODES[-1])
        index = (np.searchsorted(NODES, residuals, "right") - 1).clip(0, len(SEGMENT_LENGTHS) - 1)
        return index, residuals - NODES[index]

    def cdf(self, values: Floats) -> Floats:
        """Return the distribution function."""
        index, distance = self._find_segments(values)
        cumulative, height, slope = self._read_segment(index)
        return (cumulative + distance * (height + slope * distance / 2)).clip(0, 1)

    def pdf(self, values: Floats) -> Floats:
        """Return the density."""
        index, distance = self._find_segments(values)
        _, height, slope = self._read_segment(index)
        lower, upper = self.link.limits
        jacobian = self.unit * self.link.differentiate_inverse(self.link(values.clip(lower, upper)))
        is_in_range = (lower < values) & (values < upper)
        return (height + slope * distance).clip(0) / jacobian * is_in_range

    def ppf(self, levels: Floats) -> Floats:
        """Return the quantiles."""
        # Adding twice its index to each table makes all of them one increasing sequence.
        offsets = 2.0 * np.arange(len(self.cumulative))
        sequence = (self.cumulative + offsets[:, None]).ravel()
        index = np.searchsorted(sequence, levels + offsets[self.table_indices]) - 1
        index = (index - self.table_indices * len(NODES)).clip(0, len(SEGMENT_LENGTHS) - 1)
        cumulative, height, slope = self._read_segment(index)
        # Solve height * distance + slope * distance^2 / 2 = excess, in a form that allows slope 0.
        excess = levels - cumulative
        root = np.sqrt((height**2 + 2 * slope * excess).clip(0))
        distance = (2 * excess / (height + root + TINY)).clip(0, SEGMENT_LENGTHS[index])
        values = self.link.apply_inverse(self.linear + self.unit * (NODES[index] + distance))
        lower, upper = self.link.limits
        return np.where(levels <= 0, lower, np.where(levels >= 1, upper, values))


def _tabulate_mass(
    distribution: ConditionalDistribution, kernel: Floats, mode_shift: tuple[float, float]
) -> Floats:
    """Return the probability of each node's cell up to a factor, (shapes, len(NODES))."""
    shift = distribution.compute_mode_shift(mode_shift)
    mode = _locate_mode(distribution, kernel)

    def warp_points(points: Floats) -> Floats:
        """Translate 0 to `mode`, and the tails by `shift`."""
        return points + shift + (mode - shift) * np.exp(-(points**2) / 2)

    points = warp_points(NODES)
    edges = warp_points(EDGES)
    background = distribution.background
    # A remote background can be narrower than the cells, so it is averaged over each.
    at_nodes = background.evaluate_density(points).density
    averages = np.diff(background.compute_cumulative(edges)) / np.diff(edges)
    is_remote = np.abs(NODES) > MIN_TAIL_DISTANCE
    is_resolved = averages * CELL_WIDTHS > MIN_CELL_PROBABILITY
    heights = np.where(is_remote & is_resolved, averages, at_nodes) * distribution.weight
    peak = distribution.peak.evaluate_density(points + distribution.shift).value
    return ((heights + (1 - distribution.weight) * peak) * CELL_WIDTHS) @ kernel


def _locate_mode(distribution: ConditionalDistribution, kernel: Floats) -> Floats:
    """Return the mode of y, convolved with the error's `kernel`, by a Newton step from 0."""
    points = NODES[STENCIL_INDICES]
    mass = (distribution.compute_density(NODES) * CELL_WIDTHS) @ kernel[:, STENCIL_INDICES]
    heights = mass / CELL_WIDTHS[STENCIL_INDICES] * np.exp(-distribution.shape.link_slope * points)
    left, middle, right = np.hsplit(heights, 3)
    curvature = np.maximum(2 * middle - left - right, TINY)
    spacing = points[-1]
    return spacing * ((right - left) / (2 * curvature)).clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)


def _build_error_kernel(error_sd: float) -> Floats:
    """Return the matrix of probabilities that a normal error moves node i into cell j."""
    if not error_sd:
        return np.eye(len(NODES))
    return np.diff(ndtr((EDGES - NODES[:, None]) / error_sd), axis=1)
