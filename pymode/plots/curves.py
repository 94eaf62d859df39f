"""Plots of fitted curves, surfaces and branches against the predictors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pymode.arrays import Floats
from pymode.plots import style
from pymode.plots.data_layers import AXIS_PADDING, draw_rug, draw_scatter, limit_y_axis
from pymode.plots.panel import ContourPanel, Panel

MAX_TERM_PANELS = 24
CONTOUR_LEVEL_COUNT = 12
SUPPORT_POINT_HEIGHT = 0.025  # as a fraction of the axes' height

# A factor's levels are one unit apart on the horizontal axis.
JITTER_HALF_WIDTH = 0.25
DODGE_WIDTH = 0.5  # the groups' error bars at one level are spread over this width
LEVEL_LABEL_WIDTH = 19
CHARACTERS_PER_INCH = 12
TICKS_PER_INCH = 6

# A branch's line width in points is linear in its probability.
MIN_BRANCH_LINEWIDTH = 0.6
BRANCH_LINEWIDTH_SLOPE = 4


def draw_panel(panel: Panel | ContourPanel, ax: Axes | None, force_legend: bool = True) -> Axes:
    """Draw `panel` on `ax` or a new figure, and return the axes.

    A panel with a single line has a legend only if `force_legend` is true.
    """
    ax = style.ensure_axes(ax)
    if isinstance(panel, ContourPanel):
        _draw_contours(panel, ax)
        return ax
    if panel.levels is None:
        _draw_numeric_panel(panel, ax)
    else:
        _draw_factor_panel(panel, panel.levels, ax)
    curve_y = np.concatenate([line.y for line in panel.lines])
    if panel.y is not None:
        limit_y_axis(ax, panel.y, curve_y)
    elif panel.levels is None:
        _limit_y_axis_to_curves(panel, curve_y, ax)
    style.label_axes(ax, panel.xlabel, panel.ylabel, panel.caption)
    style.set_response_ticks(ax.yaxis, panel.response_labels)
    if force_legend or len(panel.lines) > 1:
        style.add_legend(ax)
    return ax


def draw_term_panels(panels: list[Panel | ContourPanel], axes: Sequence[Axes] | None) -> Figure:
    """Draw one panel for each term on `axes` or a new figure, and return the figure."""
    if not 0 < len(panels) <= MAX_TERM_PANELS:
        raise ValueError(
            f"plot_terms() draws 1 to {MAX_TERM_PANELS} terms, and the model has {len(panels)} "
            "besides its intercept. Select terms with terms=."
        )
    figure, axes = style.ensure_axes_grid(len(panels), axes)
    for panel, ax in zip(panels, axes, strict=True):
        draw_panel(panel, ax, force_legend=False)
    return figure


def draw_branches(panel: Panel, ax: Axes | None) -> Axes:
    """Draw the branches of a multimodal fit, with line widths that show their probabilities."""
    ax = style.ensure_axes(ax)
    assert panel.y is not None
    draw_scatter(ax, panel.x, panel.y, panel.group_indices)
    legend_handles = []
    for index, line in enumerate(panel.lines):
        assert line.probability is not None
        color = f"C{index}"
        marker = style.get_marker(index)
        points = np.c_[line.x, line.y]
        segments = LineCollection(
            list(np.stack([points[:-1], points[1:]], axis=1)),
            linewidths=MIN_BRANCH_LINEWIDTH + BRANCH_LINEWIDTH_SLOPE * line.probability,
            colors=color,
            capstyle="round",
        )
        ax.add_collection(segments)
        ax.fill_between(
            line.x, line.lower, line.upper, color=color, alpha=style.BAND_OPACITY, linewidth=0
        )
        end_x, end_y = points[np.isfinite(line.y)][[0, -1]].T
        ax.plot(end_x, end_y, linestyle="", markersize=7, marker=marker, color=color)
        legend_handles.append(
            Line2D([], [], label=style.truncate_text(line.label), marker=marker, color=color)
        )
    limit_y_axis(ax, panel.y, np.concatenate([line.y for line in panel.lines]))
    style.label_axes(ax, panel.xlabel, panel.ylabel, panel.caption)
    style.add_legend(ax, handles=legend_handles, title="width: probability")
    return ax


def _limit_y_axis_to_curves(panel: Panel, curve_y: Floats, ax: Axes) -> None:
    """Clip bands that are very wide where data are sparse, which would hide the curves' shape."""
    band_widths = np.concatenate([line.upper - line.lower for line in panel.lines])
    lower = np.nanmin(curve_y)
    upper = np.nanmax(curve_y)
    margin = max(3 * np.nanmedian(band_widths), 0.5 * (upper - lower))
    if margin > 0:
        bottom, top = np.clip(ax.get_ylim(), lower - margin, upper + margin)
        ax.set_ylim(bottom, top)


def _draw_contours(panel: ContourPanel, ax: Axes) -> None:
    contours = ax.contourf(
        style.to_axis_units(panel.x),
        style.to_axis_units(panel.y),
        np.ma.masked_invalid(panel.values),
        levels=CONTOUR_LEVEL_COUNT,
    )
    ax.figure.colorbar(contours, ax=ax, label=style.wrap_text(panel.label, style.YLABEL_WIDTH))
    style.label_axes(ax, panel.x.name, panel.y.name, panel.caption)
    style.set_date_ticks(ax.xaxis, panel.x)
    style.set_date_ticks(ax.yaxis, panel.y)


def _draw_points(ax: Axes, x: Floats, y: Floats, panel: Panel) -> None:
    """Draw the data points of `panel` at `x` and `y`, with a separate marker for censored rows."""
    is_censored = panel.is_censored
    if is_censored is None or not is_censored.any():
        draw_scatter(ax, x, y, panel.group_indices)
        return
    ax.plot(
        x[is_censored],
        y[is_censored],
        "+",
        label="censored",
        zorder=0,
        color=style.get_text_color(opacity=0.3),
        markersize=4,
        rasterized=True,
    )
    is_observed = ~is_censored
    if is_observed.any():
        group_indices = None if panel.group_indices is None else panel.group_indices[is_observed]
        draw_scatter(ax, x[is_observed], y[is_observed], group_indices)


def _get_curve_style(line_index: int, group_count: int) -> dict[str, Any]:
    """Return the style of a line. With several groups, a reference curve has its group's color."""
    if group_count <= 1 or line_index < group_count:
        return style.get_line_style(line_index) | {"linewidth": 2}
    block_index, group_index = divmod(line_index, group_count)
    line_style = style.get_line_style(block_index + group_count - 1)
    return line_style | {"color": f"C{group_index}", "linewidth": 1}


def _draw_numeric_panel(panel: Panel, ax: Axes) -> None:
    """Draw curves and bands against a numeric predictor or a date."""
    # This must come first, because a change of axis units resets the data limits.
    style.set_date_ticks(ax.xaxis, panel.x)
    if panel.y is None:
        draw_rug(ax, style.to_axis_units(panel.x))
    else:
        _draw_points(ax, np.asarray(style.to_axis_units(panel.x)), panel.y, panel)
    # Bands overlap, so their opacity falls with their number.
    band_opacity = min(style.BAND_OPACITY, 0.6 / np.sqrt(panel.group_count))
    for index, line in enumerate(panel.lines):
        x = style.to_axis_units(line.x)
        line_style = _get_curve_style(index, panel.group_count)
        ax.plot(x, line.y, label=style.truncate_text(line.label), **line_style)
        if (line.upper > line.lower).any():
            ax.fill_between(
                x, line.lower, line.upper, color=f"C{index}", alpha=band_opacity, linewidth=0
            )
    if panel.support_points is not None:
        ax.plot(
            style.to_axis_units(panel.support_points),
            np.full(len(panel.support_points), SUPPORT_POINT_HEIGHT),
            "^",
            color="C0",
            transform=ax.get_xaxis_transform(),
            label="support points",
        )
    if panel.x.dtype.kind in "fi":
        style.reduce_x_ticks(ax)
        # The curves' grids exclude outliers of the predictor, and so must the axis.
        left, right = pd.concat([line.x for line in panel.lines]).agg(["min", "max"])
        if not panel.x.between(left, right).all():
            padding = AXIS_PADDING * (right - left)
            ax.set_xlim(left - padding, right + padding)


def _draw_factor_panel(panel: Panel, levels: list[Any], ax: Axes) -> None:
    """Draw jittered points and error bars at each of a factor's `levels`."""
    level_index = pd.Index(levels, dtype=object)
    if panel.y is not None:
        rng = np.random.default_rng(0)
        jitter = rng.uniform(-JITTER_HALF_WIDTH, JITTER_HALF_WIDTH, len(panel.y))
        _draw_points(ax, level_index.get_indexer(panel.x.astype(object)) + jitter, panel.y, panel)
    for index, line in enumerate(panel.lines):
        dodge = DODGE_WIDTH * ((index + 0.5) / len(panel.lines) - 0.5)
        ax.errorbar(
            level_index.get_indexer(line.x.astype(object)) + dodge,
            line.y,
            yerr=np.abs([line.y - line.lower, line.upper - line.y]),
            fmt=style.get_marker(index),
            color=f"C{index}",
            capsize=3,
            label=style.truncate_text(line.label),
        )
    _set_level_ticks(ax, levels)


def _set_level_ticks(ax: Axes, levels: list[Any]) -> None:
    """Label as many `levels` as fit on the horizontal axis, rotated if they would overlap."""
    width_inches = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    tick_stride = int(np.ceil(len(levels) / (TICKS_PER_INCH * width_inches)))
    ticks = range(0, len(levels), tick_stride)
    tick_labels = [style.truncate_text(levels[tick], LEVEL_LABEL_WIDTH) for tick in ticks]
    character_count = len(tick_labels) * (1 + max(map(len, tick_labels)))
    would_overlap = character_count > CHARACTERS_PER_INCH * width_inches
    ax.set_xticks(ticks, tick_labels, rotation=90 if would_overlap else 0)
    ax.set_xlim(-0.5, len(levels) - 0.5)
