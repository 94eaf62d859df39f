"""Diagnostic plots of the residuals, the bandwidth path and serial dependence."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from pymode.arrays import Floats, select_spaced_indices
from pymode.plots import style
from pymode.plots.data_layers import (
    compute_inlier_range,
    draw_histogram,
    draw_scatter,
    limit_y_axis,
)

RESIDUAL_PANEL_COUNT = 3  # without the normal quantile plot
BANDWIDTH_PANEL_COUNT = 4  # without the path of the fit and the tuning surface
WEIGHT_BIN_COUNT = 20
MAX_COEFFICIENT_PATHS = 6
MAX_CURVE_POINTS = 500
NORMAL_CRITICAL_VALUE = 1.96  # two-sided, at the 5% level
CRITERION_LABEL = "held-out density at zero"


def draw_residual_diagnostics(
    *,
    fitted_values: Floats,
    residuals: Floats,
    case_weights: Floats,
    robustness_weights: Floats,
    kernel_grid: Floats,
    kernel_values: Floats,
    quantile_residuals: Floats | None,
    scale_suffix: str,
    axes: Sequence[Axes] | None,
) -> Figure:
    """Draw the residual density, residuals against fitted values, weights and a normal Q-Q plot.

    Parameters
    ----------
    fitted_values, residuals, case_weights, robustness_weights : ndarray of shape (row_count,)
    kernel_grid, kernel_values : ndarray of shape (grid_size,)
        Residual values and the modal kernel there, which is rescaled to the histogram's height.
    quantile_residuals : ndarray or None
        The data of the Q-Q plot. It is omitted if this is None or `axes` has only three axes.
    scale_suffix : str
        Appended to the axis labels, to name the link scale.
    axes : sequence of Axes or None
        Where to draw. If None, a new figure.

    Returns
    -------
    Figure
    """
    if axes is not None and np.size(np.array(axes, dtype=object)) <= RESIDUAL_PANEL_COUNT:
        quantile_residuals = None
    panel_count = RESIDUAL_PANEL_COUNT + (quantile_residuals is not None)
    figure, panel_axes = style.ensure_axes_grid(panel_count, axes)
    density_ax, scatter_ax, weight_ax = panel_axes[:RESIDUAL_PANEL_COUNT]
    residual_label = f"residual{scale_suffix}"

    _draw_residual_density(density_ax, residuals, case_weights, kernel_grid, kernel_values)
    density_ax.set(xlabel=residual_label, ylabel="density")
    _draw_residual_scatter(scatter_ax, fitted_values, residuals)
    scatter_ax.set(xlabel=f"fitted curve{scale_suffix}", ylabel=residual_label)
    _draw_weight_histogram(weight_ax, robustness_weights)
    if quantile_residuals is not None:
        _draw_normal_quantiles(panel_axes[-1], quantile_residuals)
    return figure


def _draw_residual_density(
    ax: Axes, residuals: Floats, case_weights: Floats, kernel_grid: Floats, kernel_values: Floats
) -> None:
    # The range is limited so that the kernel remains visible when the tails are long.
    max_abs_residual = 2 * (kernel_grid[-1] - kernel_grid[0])
    lower, upper = compute_inlier_range(residuals, fence_factor=0.5)
    lower = max(lower, -max_abs_residual)
    upper = min(upper, max_abs_residual)
    limits = (lower, upper) if lower < upper else (-max_abs_residual, max_abs_residual)
    max_density = draw_histogram(ax, residuals, case_weights, limits)
    histogram_xlim = ax.get_xlim()
    ax.plot(
        kernel_grid, max_density * kernel_values, label="modal kernel", **style.get_line_style(1)
    )
    ax.axvline(0, label="fit", **style.get_line_style(0))
    ax.set_xlim(histogram_xlim)
    ax.legend(fontsize="small")
    style.reduce_x_ticks(ax)


def _draw_residual_scatter(ax: Axes, fitted_values: Floats, residuals: Floats) -> None:
    draw_scatter(ax, fitted_values, residuals)
    ax.axhline(0, **style.get_line_style(0))
    limit_y_axis(ax, residuals, curve_y=np.zeros(1))
    left, right = compute_inlier_range(fitted_values)
    if fitted_values.min() < left or fitted_values.max() > right:
        ax.set_xlim(left, right)
    style.reduce_x_ticks(ax)


def _draw_weight_histogram(ax: Axes, robustness_weights: Floats) -> None:
    row_count = len(robustness_weights)
    ax.hist(
        robustness_weights,
        bins=WEIGHT_BIN_COUNT,
        range=(0, 1),
        weights=np.full(row_count, 1 / row_count),
        color=style.get_text_color(opacity=0.3),
    )
    ax.set(xlabel="robustness weight", ylabel="share of rows")


def _draw_normal_quantiles(ax: Axes, residuals: Floats) -> None:
    observed = np.sort(residuals[np.isfinite(residuals)])
    expected = ndtri((np.arange(len(observed)) + 0.5) / len(observed))
    color = style.get_text_color(opacity=0.5)
    ax.plot(expected, observed, ".", color=color, markersize=3, rasterized=True)
    ax.axline((0, 0), slope=1, **style.get_line_style(0))
    ax.set(xlabel="normal quantile", ylabel="quantile residual")


def draw_bandwidth_diagnostics(
    *,
    table: pd.DataFrame,
    surface: pd.DataFrame,
    ccv_steps: list[float],
    params: pd.DataFrame,
    predictors: pd.DataFrame,
    fitted_values: Floats,
    response_name: str,
    axes: Sequence[Axes] | None,
) -> Figure:
    """Draw the cross-validation criterion and summaries of the fit against the bandwidth.

    Four panels are always drawn. A fifth shows the fitted curves if there is one numeric predictor,
    or else any slopes. The last shows the tuning `surface`, if it has more than one cell.

    Parameters
    ----------
    table, surface, ccv_steps, params
        The attributes of `BandwidthDiagnostics` that have these names.
    predictors : DataFrame of length row_count
    fitted_values : ndarray of shape (len(table), row_count)
        The fitted mode for each bandwidth at each row of `predictors`.
    response_name : str
    axes : sequence of Axes or None
        Where to draw. If None, a new figure.

    Returns
    -------
    Figure
    """
    has_curve_panel = predictors.shape[1] == 1 and predictors.dtypes.iloc[0].kind in "fiMm"
    slopes = params.drop(columns="Intercept", errors="ignore")
    has_slope_panel = not has_curve_panel and slopes.shape[1] > 0
    has_surface_panel = surface.size > 1
    panel_count = BANDWIDTH_PANEL_COUNT + has_curve_panel + has_slope_panel + has_surface_panel
    figure, panel_axes = style.ensure_axes_grid(panel_count, axes)
    bandwidth_axes = panel_axes[:BANDWIDTH_PANEL_COUNT]
    optional_axes = panel_axes[BANDWIDTH_PANEL_COUNT:]
    criterion_ax, edf_ax, weight_ax, level_ax = bandwidth_axes

    _draw_criteria(criterion_ax, table, ccv_steps)
    _draw_table_column(edf_ax, table, "edf", ylabel="effective df")
    edf_ax.set_ylim(0, 1.15 * table["edf"].max())
    _draw_table_column(weight_ax, table, "share", ylabel="mean robustness weight")
    _draw_table_column(level_ax, table, "level", ylabel=f"mean fitted {response_name}")
    if has_curve_panel:
        predictor = predictors.iloc[:, 0]
        _draw_curve_path(optional_axes[0], table, predictor, fitted_values, response_name)
    if has_slope_panel:
        _draw_slope_paths(optional_axes[0], table["bandwidth"], slopes)
        bandwidth_axes.append(optional_axes[0])
    chosen_bandwidth = table["bandwidth"][table["chosen"]].iloc[0]
    for ax in bandwidth_axes:
        ax.axvline(chosen_bandwidth, color="0.5", linewidth=1, label="used")
        ax.set(xscale="log", xlabel="bandwidth")
    criterion_ax.legend(fontsize="small")
    if has_surface_panel:
        _draw_tuning_surface(figure, optional_axes[-1], surface)
    return figure


def _draw_criteria(ax: Axes, table: pd.DataFrame, ccv_steps: list[float]) -> None:
    """Draw the criterion of each cross-validation step, and mark the bandwidth that it chose."""
    bandwidths = table["bandwidth"]
    for index, chosen_bandwidth in enumerate(ccv_steps[1:]):
        criterion = table[f"ccv_{index + 1}"]
        ax.plot(bandwidths, criterion, label=f"CCV step {index + 1}", **style.get_line_style(index))
        chosen_criterion = np.interp(chosen_bandwidth, bandwidths, criterion)
        ax.plot(chosen_bandwidth, chosen_criterion, style.get_marker(index), color=f"C{index}")
    ax.set_ylabel(CRITERION_LABEL)


def _draw_table_column(ax: Axes, table: pd.DataFrame, column: str, ylabel: str) -> None:
    ax.plot(table["bandwidth"], table[column], marker=".")
    ax.set_ylabel(style.escape_text(ylabel))


def _draw_slope_paths(ax: Axes, bandwidths: pd.Series, slopes: pd.DataFrame) -> None:
    """Draw the slopes that are largest in absolute value against the bandwidth."""
    names = slopes.abs().max().nlargest(MAX_COEFFICIENT_PATHS).index
    for index, name in enumerate(names):
        label = style.escape_text(name)
        ax.plot(bandwidths, slopes[name], label=label, **style.get_line_style(index))
    ax.set_ylabel("coefficient")
    ax.legend(fontsize="small")


def _draw_curve_path(
    ax: Axes, table: pd.DataFrame, predictor: pd.Series, fitted_values: Floats, response_name: str
) -> None:
    """Draw the fitted curve at the chosen, the smallest, a larger and the largest bandwidth."""
    order = np.argsort(predictor.to_numpy())
    order = order[select_spaced_indices(len(order), MAX_CURVE_POINTS)]
    x = style.to_axis_units(predictor.iloc[order])
    chosen_index = int(np.flatnonzero(table["chosen"])[0])
    larger_index = (chosen_index + len(table)) // 2
    bandwidth_indices = dict.fromkeys([chosen_index, 0, larger_index, len(table) - 1])
    for line_index, bandwidth_index in enumerate(bandwidth_indices):
        label = f"bandwidth {table['bandwidth'].iloc[bandwidth_index]:.3g}"
        if bandwidth_index == chosen_index:
            label += " (used)"
        curve = fitted_values[bandwidth_index, order]
        ax.plot(x, curve, label=label, **style.get_line_style(line_index))
    style.label_axes(ax, predictor.name, response_name)
    style.set_date_ticks(ax.xaxis, predictor)
    ax.legend(fontsize="small")


def _draw_tuning_surface(figure: Figure, ax: Axes, surface: pd.DataFrame) -> None:
    image = ax.imshow(surface.to_numpy(), origin="lower", aspect="auto", cmap="cividis")
    ax.set_xticks(range(surface.shape[1]), [f"{value:g}" for value in surface.columns])
    ax.set_yticks(range(surface.shape[0]), [f"{value:.2g}" for value in surface.index])
    ax.set(xlabel="lambda, as a multiple of that used", ylabel="lengthscale, as a multiple")
    ax.grid(False)
    figure.colorbar(image, ax=ax, label=CRITERION_LABEL)


def draw_autocorrelation(autocorrelation: pd.Series, row_count: int, ax: Axes | None) -> Axes:
    """Draw `autocorrelation` from lag 1, with the 95% band for `row_count` independent rows."""
    ax = style.ensure_axes(ax)
    margin = NORMAL_CRITICAL_VALUE / np.sqrt(row_count)
    band_color = style.get_text_color(opacity=0.15)
    ax.axhspan(-margin, margin, color=band_color, label="95% band under independence")
    correlations = autocorrelation.iloc[1:]
    ax.vlines(correlations.index, 0, correlations, color="C0")
    ax.plot(correlations.index, correlations, "o", markersize=3, color="C0")
    ax.set(xlabel="lag", ylabel="autocorrelation of residual scores")
    ax.legend(fontsize="small")
    return ax
