"""Text, colors, axes and ticks for all plots. Colors and fonts follow the user's rcParams."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
from matplotlib.figure import Figure

# Lines differ in dash pattern as well as color, so that they are distinct in grayscale.
DASH_PATTERNS: list[Any] = ["-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3))]
MARKERS = "osD^vP"
BAND_OPACITY = 0.25

# Sizes in inches.
PANEL_WIDTH = 3.7
PANEL_HEIGHT = 3.1
MIN_FIGURE_WIDTH = 5.5
MIN_FIGURE_HEIGHT = 3.6

# Text widths in characters.
YLABEL_WIDTH = 34
MULTIROW_YLABEL_WIDTH = 20
CAPTION_WIDTH = 60
LEGEND_LABEL_WIDTH = 36
RESPONSE_LABEL_WIDTH = 14

MAX_SINGLE_ROW_AXES = 3
MAX_INSIDE_LEGEND_ENTRIES = 6
MAX_LARGE_FONT_LEGEND_ENTRIES = 12
LEGEND_ENTRIES_PER_COLUMN = 21


def escape_text(text: object) -> str:
    """Return `text` so that matplotlib neither parses it as math nor hides it from a legend."""
    escaped = str(text).replace("$", r"\$")
    return " " + escaped if escaped.startswith("_") else escaped


def wrap_text(text: object, width: int = 40) -> str:
    """Return escaped `text` on at most three lines of `width` characters."""
    return escape_text(textwrap.fill(str(text), width, max_lines=3, placeholder="..."))


def truncate_text(text: object, width: int = LEGEND_LABEL_WIDTH) -> str:
    """Return escaped `text` in at most `width` characters.

    The middle is removed, because long names usually differ at their ends.
    """
    full_text = str(text)
    if len(full_text) <= width:
        return escape_text(full_text)
    end_length = (width - len("...")) // 2
    return escape_text(f"{full_text[:end_length]}...{full_text[-end_length:]}")


def label_axes(ax: Axes, xlabel: object, ylabel: object, caption: str = "") -> None:
    """Set the axis labels, and show any `caption` above the axes."""
    is_single_row = len(ax.figure.axes) <= MAX_SINGLE_ROW_AXES
    ylabel_width = YLABEL_WIDTH if is_single_row else MULTIROW_YLABEL_WIDTH
    ax.set(xlabel=wrap_text(xlabel), ylabel=wrap_text(ylabel, ylabel_width))
    if caption:
        ax.set_title(wrap_text(caption, CAPTION_WIDTH), size="small", loc="right")


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend, outside the axes if it has many entries. `options` go to ``ax.legend``."""
    handles = options.get("handles") or ax.get_legend_handles_labels()[0]
    entry_count = len(handles)
    if entry_count > MAX_INSIDE_LEGEND_ENTRIES:
        options |= {
            "loc": "upper left",
            "bbox_to_anchor": (1, 1),
            "ncols": 1 + entry_count // LEGEND_ENTRIES_PER_COLUMN,
        }
    fontsize = "x-small" if entry_count > MAX_LARGE_FONT_LEGEND_ENTRIES else "small"
    ax.legend(fontsize=fontsize, title_fontsize="small", **options)


def get_text_color(opacity: float) -> tuple[float, float, float, float]:
    """Return the current style's text color as RGBA, which contrasts with any background."""
    return to_rgba(plt.rcParams["text.color"], opacity)


def get_line_style(index: int) -> dict[str, Any]:
    """Return the ``color`` and ``linestyle`` of the line at `index`."""
    return {"color": f"C{index}", "linestyle": DASH_PATTERNS[index % len(DASH_PATTERNS)]}


def get_marker(index: int) -> str:
    """Return the marker of the line at `index`."""
    return MARKERS[index % len(MARKERS)]


def ensure_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return ax if ax is not None else plt.subplots(layout="constrained")[1]


def ensure_axes_grid(
    panel_count: int, axes: Sequence[Axes] | None, max_columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """Return a figure and `panel_count` axes: the first of `axes`, or new ones if it is None."""
    if axes is not None:
        flat_axes = list(np.ravel(np.array(axes, dtype=object)))
        if len(flat_axes) < panel_count:
            raise ValueError(
                f"ax must hold {panel_count} axes; it holds {len(flat_axes)}. "
                "Pass more axes, or ax=None for a new figure."
            )
        return cast(Figure, flat_axes[0].figure), flat_axes[:panel_count]
    column_count = 2 if panel_count == 4 else min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    width = max(PANEL_WIDTH * column_count, MIN_FIGURE_WIDTH)
    height = max(PANEL_HEIGHT * row_count, MIN_FIGURE_HEIGHT)
    figure = plt.figure(figsize=(width, height), layout="constrained")
    new_axes = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    return figure, new_axes


def to_axis_units(values: pd.Series) -> Any:
    """Return `values` as matplotlib coordinates: dates as date numbers, and durations in days."""
    if values.dtype.kind == "M":
        naive_dates = values.dt.tz_convert(None) if values.dt.tz else values
        return date2num(naive_dates.to_numpy())
    if values.dtype.kind == "m":
        return values / pd.Timedelta(days=1)
    return values


def set_date_ticks(axis: Axis, values: pd.Series) -> None:
    """If `values` are dates, label `axis` with dates in their time zone."""
    if values.dtype.kind != "M":
        return
    time_zone = values.dt.tz or "UTC"
    axis.axis_date(time_zone)
    locator = AutoDateLocator(time_zone, minticks=3, maxticks=7)
    axis.set_major_locator(locator)
    axis.set_major_formatter(ConciseDateFormatter(locator, time_zone))


def set_response_ticks(axis: Axis, labels: list[Any] | None) -> None:
    """If the response has `labels`, show them at the codes 0, 1, ... on `axis`."""
    if labels:
        tick_labels = [truncate_text(label, RESPONSE_LABEL_WIDTH) for label in labels]
        axis.set_ticks(range(len(labels)), tick_labels)


def reduce_x_ticks(ax: Axes) -> None:
    """Use fewer horizontal ticks if the numbers have enough digits to overlap."""
    has_short_labels = 0.1 < np.abs(ax.get_xlim()).max() < 1e4
    if not has_short_labels:
        ax.locator_params(axis="x", nbins=4)
