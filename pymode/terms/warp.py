"""A monotone transform of a predictor, so that neither dense regions nor tails set the resolution.

A predictor x is first mapped to the unit scale, on which its range is [0, 1]. That is then mapped
to the equalized scale: a mixture of the unit scale and the smoothed rank of x.
"""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.interpolate import PchipInterpolator

from pymode.arrays import TINY, Floats
from pymode.control import CONTROL

MAX_EXTRAPOLATION = 1e6  # in multiples of the range, so that an outlier does not overflow
TIE_TOLERANCE = 1e-9  # deciles this close differ only by rounding, and cannot be separate nodes
DECILES = np.linspace(0, 1, 11)
CENTRAL_PROBABILITIES = DECILES[[1, -2]]  # the central range is from the first to the last decile
MAX_UNIFORM_STATISTIC = 2  # the squared Kolmogorov statistic of uniform values is rarely larger
GRID_POINTS_PER_KNOT = 20  # of the grid on which the equalizing map is inverted


class Warp(NamedTuple):
    """Two increasing maps, each defined at its nodes and extrapolated linearly.

    The map to the unit scale is linear, except in logarithmic tails, and in gaps so wide that the
    values beyond them are treated as errors.

    Attributes
    ----------
    breakpoints, unit_breakpoints : ndarray
        The nodes of the piecewise linear map to the unit scale: in units of x, and on that scale.
    unit_nodes, equalized_nodes : ndarray
        The nodes of the monotone cubic map from the unit scale to the equalized scale.
    span : float
        The range of x after wide gaps are shrunk, in units of x.
    rank_weight : float
        The weight of the rank in the equalized scale.
    """

    breakpoints: Floats
    unit_breakpoints: Floats
    unit_nodes: Floats
    equalized_nodes: Floats
    span: float
    rank_weight: float

    @classmethod
    def from_values(cls, x: Floats, *, shrink_gaps: bool = True, log_tails: bool = False) -> Warp:
        """Fit the maps to the values `x` of a predictor.

        Parameters
        ----------
        x : ndarray of shape (n,)
        shrink_gaps : bool
            Whether to shrink each gap to at most `Control.max_gap_ratio` times the central range.
        log_tails : bool
            Whether to put the values far outside the central range on a log scale.
        """
        sorted_x = np.sort(x)
        values = sorted_x[np.r_[True, np.diff(sorted_x) > 0]]
        if len(values) == 1:
            return cls(
                breakpoints=values[0] + DECILES,
                unit_breakpoints=DECILES,
                unit_nodes=DECILES,
                equalized_nodes=DECILES,
                span=1.0,
                rank_weight=0.0,
            )
        lower, upper = np.quantile(values, CENTRAL_PROBABILITIES)
        compressed = _compress_tails(values, lower, upper) if log_tails else values

        # Gap i is between values i and i + 1. Both ends of a shrunk or compressed gap are nodes.
        max_gap = CONTROL.max_gap_ratio * (upper - lower)
        shrunk_gaps = np.flatnonzero(shrink_gaps & (np.diff(compressed) > max_gap))
        is_compressed = compressed != values
        changed_gaps = np.r_[shrunk_gaps, np.flatnonzero(is_compressed[1:] | is_compressed[:-1])]
        node_indices = np.unique(np.r_[0, changed_gaps, changed_gaps + 1, len(values) - 1])
        is_shrunk = np.isin(node_indices[:-1], shrunk_gaps)
        lengths = np.where(is_shrunk, max_gap, np.diff(compressed[node_indices]))
        positions = np.r_[0, np.cumsum(lengths)]
        breakpoints = values[node_indices]
        unit_breakpoints = positions / positions[-1]

        unit_deciles = np.interp(np.quantile(sorted_x, DECILES), breakpoints, unit_breakpoints)
        unit_nodes, ranks = _merge_tied_deciles(unit_deciles)
        rank_deviations = (ranks - ranks[0]) / np.ptp(ranks) - unit_nodes
        # The rank gets no weight if the deviation from uniformity could be due to chance.
        squared_statistic = len(x) * np.max(rank_deviations**2) + TINY
        rank_weight = CONTROL.rank_share * max(1 - MAX_UNIFORM_STATISTIC / squared_statistic, 0.0)
        return cls(
            breakpoints=breakpoints,
            unit_breakpoints=unit_breakpoints,
            unit_nodes=unit_nodes,
            equalized_nodes=unit_nodes + rank_weight * rank_deviations,
            span=float(positions[-1] + (np.ptp(values) - np.ptp(compressed))),
            rank_weight=rank_weight,
        )

    def to_unit_scale(self, x: Floats) -> Floats:
        """Return `x` on the unit scale."""
        clipped = x.clip(self.breakpoints[0], self.breakpoints[-1])
        excess = ((x - clipped) / self.span).clip(-MAX_EXTRAPOLATION, MAX_EXTRAPOLATION)
        return np.interp(clipped, self.breakpoints, self.unit_breakpoints) + excess

    def to_equalized_scale(self, unit_values: Floats) -> Floats:
        """Convert values from the unit scale to the equalized scale."""
        clipped = unit_values.clip(0, 1)
        excess = (1 - self.rank_weight) * (unit_values - clipped)
        return PchipInterpolator(self.unit_nodes, self.equalized_nodes)(clipped) + excess

    def compute_knots(self, interval_count: int) -> Floats:
        """Return knots on the unit scale that are equally spaced on the equalized scale."""
        equalized_grid = np.linspace(0, 1, GRID_POINTS_PER_KNOT * interval_count)
        unit_grid = np.interp(equalized_grid, self.equalized_nodes, self.unit_nodes)
        equalized_knots = np.linspace(0, 1, interval_count + 1)
        return np.interp(equalized_knots, self.to_equalized_scale(unit_grid), unit_grid)

    def compute_trend(self, x: Floats) -> Floats:
        """Return `x` on the unit scale, divided by its central range on that scale."""
        probabilities = np.linspace(0, 1, len(self.unit_nodes))
        lower, upper = np.interp(CENTRAL_PROBABILITIES, probabilities, self.unit_nodes)
        return self.to_unit_scale(x) / (upper - lower)

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their keys in a saved file."""
        return {
            "values": self.breakpoints,
            "closed_values": self.unit_breakpoints,
            "nodes": self.unit_nodes,
            "even_nodes": self.equalized_nodes,
            "span": self.span,
            "rank_share": self.rank_weight,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Warp:
        """Rebuild a warp from the result of `to_state`."""
        return cls(
            breakpoints=state["values"],
            unit_breakpoints=state["closed_values"],
            unit_nodes=state["nodes"],
            equalized_nodes=state["even_nodes"],
            span=state["span"],
            rank_weight=state["rank_share"],
        )


def _compress_tails(x: Floats, lower: float, upper: float) -> Floats:
    """Return `x`, continued logarithmically from one central range below and above that range."""
    central_range = upper - lower
    clipped = x.clip(lower - central_range, upper + central_range)
    excess = x - clipped
    return clipped + np.sign(excess) * central_range * np.log1p(np.abs(excess) / central_range)


def _merge_tied_deciles(unit_deciles: Floats) -> tuple[Floats, Floats]:
    """Return the mean value and the mean probability of each group of tied deciles."""
    groups = np.r_[0, np.cumsum(np.diff(unit_deciles) > TIE_TOLERANCE * unit_deciles[1:])]
    group_sizes = np.bincount(groups)
    mean_values = np.bincount(groups, unit_deciles) / group_sizes
    mean_probabilities = np.bincount(groups, DECILES) / group_sizes
    return mean_values, mean_probabilities
