"""Layers that show raw data (scatter, rug, histogram), and axis limits that exclude outliers."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.noise.residual_peak import estimate_rounding_step
from pymode.plots import style

MAX_SCATTER_POINTS = 4_000  # more points are drawn as a 2D histogram
MAX_VECTOR_POINTS = 2_000  # more points are rasterized, to keep PDF and SVG files small
MAX_BINS_PER_AXIS = 70
MAX_RUG_TICKS = 300
RUG_HEIGHT = 0.03  # as a fraction of the axes' height
MIN_HISTOGRAM_BINS = 10
MAX_HISTOGRAM_BINS = 80
AXIS_PADDING = 0.05  # as a fraction of the data's range
MAX_AXIS_TO_DATA_RATIO = 3
GRAY = "0.5"

# The outlier fences are measured from the quantiles at this tail probability.
MIN_TAIL_PROBABILITY = 0.025
MAX_TAIL_PROBABILITY = 0.25
MIN_TAIL_COUNT = 1.5  # in a small sample, the quantiles still exclude the extreme value


def draw_scatter(ax: Axes, x: Any, y: Floats, group_indices: Ints | None = None) -> None:
    """Draw translucent points in their groups' colors, or a 2D histogram if there are many.

    A point is gray if its entry in `group_indices` is negative.
    """
    x = np.asarray(x, dtype=float)
    point_count = len(y)
    if point_count > MAX_SCATTER_POINTS:
        _draw_2d_histogram(ax, x, y)
        return
    colors: str | list[str] = GRAY
    if group_indices is not None:
        colors = [f"C{index}" if index >= 0 else GRAY for index in group_indices]
    # Size and opacity fall with the point count, to limit overplotting.
    ax.scatter(
        x,
        y,
        s=np.clip(400 / np.sqrt(point_count), 3, 20),
        color=colors,
        alpha=np.clip(15 / np.sqrt(point_count), 0.12, 0.6),
        linewidths=0,
        rasterized=point_count > MAX_VECTOR_POINTS,
    )


def _choose_bins(values: Floats) -> tuple[int, Floats]:
    """Return the bin count and the range for one axis of a 2D histogram."""
    limits = compute_inlier_range(values)
    bin_count = min(len(np.unique(values)), MAX_BINS_PER_AXIS)
    # Half a bin of padding at each end centers each value of a discrete variable in its bin.
    half_bin = np.ptp(limits) / max(2 * bin_count - 2, 1)
    return bin_count, np.add(limits, half_bin * np.array([-1, 1]))


def _draw_2d_histogram(ax: Axes, x: Floats, y: Floats) -> None:
    x_bin_count, x_range = _choose_bins(x)
    y_bin_count, y_range = _choose_bins(y)
    is_finite = np.isfinite(y)
    counts, x_edges, y_edges = np.histogram2d(
        x[is_finite], y[is_finite], bins=[x_bin_count, y_bin_count], range=[x_range, y_range]
    )
    colors = [style.get_text_color(opacity=0.07), style.get_text_color(opacity=0.6)]
    mesh = ax.pcolormesh(
        x_edges,
        y_edges,
        np.ma.masked_equal(counts.T, 0),
        cmap=LinearSegmentedColormap.from_list("rows", colors),
        norm=PowerNorm(gamma=0.5),
        rasterized=True,
    )
    # Without sticky edges the axes keep their usual margins.
    mesh.sticky_edges.x[:] = []
    mesh.sticky_edges.y[:] = []


def draw_rug(ax: Axes, x: Any) -> None:
    """Draw ticks along the bottom of the axes at evenly spaced quantiles of `x` and its ends."""
    sorted_x = np.sort(np.asarray(x, dtype=float))
    quantiles = sorted_x[select_spaced_indices(len(sorted_x), MAX_RUG_TICKS)]
    ax.vlines(
        np.unique(np.r_[sorted_x[0], quantiles, sorted_x[-1]]),
        ymin=0,
        ymax=RUG_HEIGHT,
        transform=ax.get_xaxis_transform(),
        color=style.get_text_color(opacity=0.4),
        linewidth=0.6,
    )


def draw_histogram(
    ax: Axes,
    values: Floats,
    weights: Floats,
    limits: tuple[float, float],
    total_weight: float | None = None,
) -> float:
    """Draw a density histogram of `values` within `limits`, and return its maximum height.

    Counts are divided by `total_weight`, which is the sum of `weights` by default.
    """
    lower, upper = limits
    bin_count = int(np.clip(2 * len(values) ** 0.5, MIN_HISTOGRAM_BINS, MAX_HISTOGRAM_BINS))
    bins: int | Floats = bin_count
    if step := estimate_rounding_step(values):
        # Each bin of a rounded response must contain the same number of possible values.
        bin_width = step * max(np.ceil((upper - lower) / bin_count / step), 1)
        first_edge = values[values >= lower].min() - step / 2
        bins = np.arange(first_edge, upper + bin_width, bin_width)
    counts, edges = np.histogram(values, bins, range=limits, weights=weights)
    density = counts / (total_weight or weights.sum()) / np.diff(edges)
    ax.stairs(density, edges, fill=True, color=style.get_text_color(opacity=0.25))
    return float(density.max())


def compute_inlier_range(values: Floats, fence_factor: float = 1.5) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values` that are not outliers.

    An outlier lies beyond a tail quantile by more than `fence_factor` times the distance between
    the two tail quantiles, as in a box plot. If those quantiles are equal, there are no outliers.
    """
    values = values[np.isfinite(values)]
    tail = min(max(MIN_TAIL_PROBABILITY, MIN_TAIL_COUNT / len(values)), MAX_TAIL_PROBABILITY)
    lower, upper = np.quantile(values, [tail, 1 - tail], method="nearest")
    margin = fence_factor * (upper - lower) or np.inf
    inliers = values[(values >= lower - margin) & (values <= upper + margin)]
    return float(inliers.min()), float(inliers.max())


def limit_y_axis(ax: Axes, point_y: Floats, curve_y: Floats) -> None:
    """Limit the vertical axis to the curves and the inlying points, and count the hidden points."""
    lower, upper = compute_inlier_range(point_y)
    lower = min(lower, float(np.nanmin(curve_y)))
    upper = max(upper, float(np.nanmax(curve_y)))
    padding = AXIS_PADDING * (upper - lower)
    if not padding:
        return
    hidden_count = int(((point_y < lower - padding) | (point_y > upper + padding)).sum())
    # A confidence band can be very wide where there are no data.
    is_axis_too_long = np.ptp(ax.get_ylim()) > MAX_AXIS_TO_DATA_RATIO * (upper - lower)
    if hidden_count or is_axis_too_long:
        ax.set_ylim(lower - padding, upper + padding)
    if hidden_count:
        noun = "points" if hidden_count > 1 else "point"
        text = f"{hidden_count} {noun} off scale"
        ax.text(0.99, 0.01, text, transform=ax.transAxes, ha="right", va="bottom", size="small")
