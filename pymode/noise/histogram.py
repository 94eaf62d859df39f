"""Residuals binned on a fine grid, so that density estimates cost the same at any row count."""

from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats, Ints

KERNEL_TRUNCATION = 5  # in standard deviations
END_TOLERANCE = 1e-9  # in steps; keeps a value at the upper end inside the last interval


@dataclass(frozen=True)
class UniformGrid:
    """Points at intervals of `step`: one at `center`, and `half_count` on each side of it."""

    center: float
    step: float
    half_count: int

    @property
    def points(self) -> Floats:
        """The points, in increasing order."""
        return self.center + self.offsets

    @property
    def offsets(self) -> Floats:
        """The signed distance of each point from `center`."""
        return self.step * np.arange(-self.half_count, self.half_count + 1)

    def locate_values(self, values: Floats) -> tuple[Ints, Floats]:
        """Return the index of the point below each value, and the fraction of a step above it.

        A value beyond an end of the grid is treated as lying at that end.
        """
        positions = (values - self.center) / self.step + self.half_count
        positions = positions.clip(0, 2 * self.half_count - END_TOLERANCE)
        lower_indices = positions.astype(np.intp)
        return lower_indices, positions - lower_indices

    def smooth_table(self, table: Floats, sd: float) -> Floats:
        """Convolve `table`, which has a value at each point, with the density of N(0, `sd`^2)."""
        radius = min(int(KERNEL_TRUNCATION * sd / self.step) + 1, self.half_count)
        kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) * self.step / sd) ** 2)
        return np.convolve(table, kernel * self.step / (sd * np.sqrt(2 * np.pi)), mode="same")


@dataclass(frozen=True)
class Histogram:
    """Weighted values, linearly binned on a grid.

    Attributes
    ----------
    grid
        The equally spaced points.
    mass
        The weight at each point. It sums to one, and the two ends hold all that lies beyond them.
    squared_weights
        The squared weights, binned in the same way. They give the variance of a weighted mean.
    """

    grid: UniformGrid
    mass: Floats
    squared_weights: Floats

    @classmethod
    def from_values(cls, values: Floats, weights: Floats, grid: UniformGrid) -> Histogram:
        """Divide the weight of each value between the two points of `grid` that enclose it."""
        weights = weights / weights.sum()
        lower_indices, fractions = grid.locate_values(values)
        point_count = 2 * grid.half_count + 1

        def bin_linearly(amounts: Floats) -> Floats:
            totals = np.bincount(lower_indices, weights=amounts, minlength=point_count)
            upper = np.bincount(lower_indices, weights=amounts * fractions, minlength=point_count)
            return totals - upper + np.roll(upper, 1)

        return cls(
            grid=grid, mass=bin_linearly(weights), squared_weights=bin_linearly(weights * weights)
        )

    def estimate_density(self, sd: float) -> Floats:
        """Return the Gaussian kernel density estimate at each point, without the ends' mass."""
        interior_mass = np.r_[0.0, self.mass[1:-1], 0.0]
        return self.grid.smooth_table(interior_mass, sd) / self.grid.step

    def compute_variance(self, table: Floats) -> Floats:
        """Return the sampling variance of the weighted mean of each function in `table`.

        The last axis of `table` runs over the grid's points, and is summed out.
        """
        means = table @ self.mass
        return (table - means[..., None]) ** 2 @ self.squared_weights

    def find_local_maximum(self, density: Floats, start: float) -> float:
        """Return the location of the maximum that ascent on `density` reaches from `start`."""
        points = self.grid.points
        index = int(np.clip(round((start - points[0]) / self.grid.step), 1, len(density) - 2))
        is_increasing = np.diff(density) > 0
        # The appended sentinels stop the ascent one point short of either end.
        if is_increasing[index]:
            index += int(np.argmin(np.r_[is_increasing[index:-1], False]))
        else:
            index -= int(np.argmax(np.r_[is_increasing[1:index][::-1], True]))
        # Interpolate with the parabola through the highest point and its two neighbors.
        left, middle, right = density[index - 1 : index + 2]
        curvature = left - 2 * middle + right
        vertex = np.clip((left - right) / (2 * curvature), -1, 1) if curvature < 0 else 0.0
        return float(points[index] + vertex * self.grid.step)
