"""Plots of the distribution of the response, with the fitted mode."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pymode.arrays import Floats
from pymode.plots import style
from pymode.plots.data_layers import compute_inlier_range, draw_histogram
from pymode.plots.panel import ModeInterval, SlicePanel

BAR_WIDTH = 0.8  # as a fraction of the smallest distance between discrete values
LEGEND_HEADROOM = 1.25  # the factor by which the vertical axis is extended for the legend
FIGURE_CAPTION_WIDTH = 80  # in characters
MAX_THREE_COLUMN_SLICES = 9


def draw_response_histogram(
    response: Floats,
    weights: Floats,
    interval: ModeInterval,
    reference_values: dict[str, float],
    response_name: str,
    ax: Axes | None,
) -> Axes:
    """Draw the histogram of a model without predictors, and return the axes.

    Vertical lines mark the mode and each of `reference_values`, such as the mean, by label.
    """
    ax = style.ensure_axes(ax)
    draw_histogram(ax, response, weights, compute_inlier_range(response, fence_factor=0.5))
    _draw_confidence_span(ax, interval)
    locations = {"mode": interval.mode} | reference_values
    for index, (label, location) in enumerate(locations.items()):
        ax.axvline(location, label=label, linewidth=2, **style.get_line_style(index))
    ax.set(xlabel=style.escape_text(response_name), ylabel="density")
    ax.legend(fontsize="small")
    return ax


def draw_slices(
    panels: list[SlicePanel], response_name: str, caption: str, axes: Sequence[Axes] | None
) -> Figure:
    """Draw each slice's observed and fitted distribution, and return the figure.

    The `caption` is shown only on a new figure, which is created if `axes` is None.
    """
    max_columns = 3 if len(panels) <= MAX_THREE_COLUMN_SLICES else 4
    figure, panel_axes = style.ensure_axes_grid(len(panels), axes, max_columns)
    for panel, ax in zip(panels, panel_axes, strict=True):
        _draw_slice(panel, response_name, ax)
        if panel.point_masses or ax is panel_axes[0]:
            ax.legend(fontsize="x-small", ncols=2 if panel.point_masses else 1)
    if caption and axes is None:
        figure.suptitle(style.wrap_text(caption, FIGURE_CAPTION_WIDTH), size="small")
    return figure


def _draw_slice(panel: SlicePanel, response_name: str, ax: Axes) -> None:
    grid = panel.grid
    if panel.is_discrete:
        spacing = np.diff(grid).min() if len(grid) > 1 else 1.0
        ax.bar(grid, panel.weights, BAR_WIDTH * spacing, color=style.get_text_color(opacity=0.25))
        ax.plot(grid, panel.density, "o", color="C1", markersize=4, label="fitted probability")
    else:
        if len(panel.values):
            limits = (grid[0], grid[-1])
            draw_histogram(ax, panel.values, panel.weights, limits, total_weight=1.0)
        ax.plot(grid, panel.density, label="fitted density", **style.get_line_style(1))
    _draw_confidence_span(ax, panel.interval)
    ax.axvline(panel.interval.mode, label="mode", linewidth=2, **style.get_line_style(0))
    for point_mass in panel.point_masses:
        label = (
            f"at {point_mass.value:g}: {point_mass.observed:.0%}, fitted {point_mass.fitted:.0%}"
        )
        ax.plot(point_mass.value, 0, "^", color="C2", clip_on=False, label=label)
    ax.set_title(style.wrap_text(panel.title), size="medium")
    ax.set_ylim(0, LEGEND_HEADROOM * ax.get_ylim()[1])
    style.label_axes(ax, response_name, "probability" if panel.is_discrete else "density")
    style.reduce_x_ticks(ax)
    style.set_response_ticks(ax.xaxis, panel.response_labels)


def _draw_confidence_span(ax: Axes, interval: ModeInterval) -> None:
    ax.axvspan(interval.lower, interval.upper, color="C0", alpha=style.BAND_OPACITY, linewidth=0)
