"""Evaluate the branches of a multimodal fit, for its predictions, table and plot.

A cell is one combination of the factors' levels. Each cell has its own branches.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints
from pymode.formula.dataset import Dataset
from pymode.formula.frames import format_suggestion
from pymode.multimodal.cells import (
    Cell,
    format_cell_label,
    get_coordinates,
    list_numeric_predictors,
)
from pymode.plots.panel import Line, Panel
from pymode.results.grids import CURVE_GRID_SIZE, select_plotted_rows

MAX_ROWS_PER_CELL = 10_000
# A row is plotted if its other predictors are within this many lengthscales of their medians,
# or if it is among this fraction of the nearest rows.
MAX_PLOTTED_DISTANCE = 0.5
MIN_PLOTTED_FRACTION = 0.1


class BranchPredictions(NamedTuple):
    """Arrays of shape (point_count, branch_count), with NaN where a branch is absent.

    Attributes
    ----------
    mode, lower, upper
        The mode and its confidence limits.
    probability
        The probability that a response is nearest to the branch.
    density
        The conditional density at the mode.
    local_mode
        The local-linear estimate of the mode, around which prediction sets were calibrated.
    prediction_margin
        The half-width of the branch's interval in a prediction set.
    """

    mode: Floats
    lower: Floats
    upper: Floats
    probability: Floats
    density: Floats
    local_mode: Floats
    prediction_margin: Floats


class _CellPlotData(NamedTuple):
    """The data points and the branches that are plotted for one cell."""

    x: Floats
    y: Floats
    lines: list[Line]


def evaluate_branches(
    data: Dataset, cell: Cell, points: Floats, alpha: float = 0.05
) -> BranchPredictions:
    """Evaluate the branches of `cell` at `points` of shape (point_count, predictor_count)."""
    values = cell.evaluate_branches(points, alpha)
    # The local plane at the end of a branch can extrapolate beyond the observed responses.
    min_response = data.response.min()
    max_response = data.response.max()
    mode = values["mode"].clip(min_response, max_response)
    # The conformal quantile of the held-out scores, with the finite-sample factor 1 + 1 / n.
    scores = cell.branches.calibration_scores
    cumulative_weights = cell.branches.calibration_cdf
    level = (1 - alpha) * (1 + 1 / len(cumulative_weights))
    score_index = min(int(np.searchsorted(cumulative_weights, level)), len(scores) - 1)
    return BranchPredictions(
        mode=mode,
        lower=np.minimum(values["lower"], mode),
        upper=np.maximum(values["upper"], mode),
        probability=values["probability"],
        density=values["density"],
        local_mode=values["local"].clip(min_response, max_response),
        prediction_margin=values["spread"] * scores[score_index],
    )


def tabulate_branches(data: Dataset, cell: Cell) -> pd.DataFrame:
    """Return the rows of `MultiModalResults.branch_table` for one cell."""
    row_indices, points = _sample_cell_rows(data, cell)
    values = evaluate_branches(data, cell, points)
    weights = data.compute_case_weights()[row_indices]
    columns = {
        "probability": weights @ np.nan_to_num(values.probability) / weights.sum(),
        "stretch": cell.branches.lengthscale_factors,
    }
    # Each array has shape (row_count, branch_count), and is NaN where a branch is absent.
    is_present = np.isfinite(values.mode)
    values_by_name = {
        name: np.where(is_present, points[:, [index]], np.nan)
        for index, name in enumerate(list_numeric_predictors(data.design))
    }
    values_by_name["mode"] = values.mode
    for name, branch_values in values_by_name.items():
        columns[f"{name} from"] = np.fmin.reduce(branch_values)
        columns[f"{name} to"] = np.fmax.reduce(branch_values)
    branch_count = len(cell.branches.lengthscale_factors)
    return pd.DataFrame(columns, index=pd.RangeIndex(1, branch_count + 1, name="branch"))


def build_branch_panel(data: Dataset, cells: list[Cell], x: str | None) -> Panel:
    """Return the branches against the numeric predictor `x` or, if there is none, by cell."""
    numeric_names = list_numeric_predictors(data.design)
    if x is not None and x not in numeric_names:
        raise KeyError(
            f"x={x!r} is not a numeric predictor here. {format_suggestion(x, numeric_names)}"
        )
    x_index = numeric_names.index(x) if x else 0
    plot_data = {
        format_cell_label(data.design, cell.levels): _build_cell_plot_data(data, cell, x_index)
        for cell in cells
    }
    response_name = data.design.formula.response
    if not numeric_names:
        return _build_factor_panel(plot_data, response_name)
    lines = [
        line._replace(label=f"{cell_label}: {line.label}") if cell_label else line
        for cell_label, cell_data in plot_data.items()
        for line in cell_data.lines
    ]
    return Panel(
        xlabel=numeric_names[x_index],
        ylabel=response_name,
        x=pd.Series(np.concatenate([cell_data.x for cell_data in plot_data.values()])),
        y=np.concatenate([cell_data.y for cell_data in plot_data.values()]),
        lines=lines,
        caption="other predictors near their medians" if len(numeric_names) > 1 else "",
    )


def _build_factor_panel(plot_data: dict[str, _CellPlotData], response_name: str) -> Panel:
    """Return a panel that has the cells on its horizontal axis, and one line for each branch."""
    cell_labels = list(plot_data)
    branch_count = max(len(cell_data.lines) for cell_data in plot_data.values())
    modes = np.full((branch_count, len(cell_labels)), np.nan)
    lower = modes.copy()
    upper = modes.copy()
    for cell_index, cell_data in enumerate(plot_data.values()):
        # Without a numeric predictor a branch is constant, so its first point represents it.
        for branch_index, line in enumerate(cell_data.lines):
            modes[branch_index, cell_index] = line.y[0]
            lower[branch_index, cell_index] = line.lower[0]
            upper[branch_index, cell_index] = line.upper[0]
    lines = [
        Line(f"branch {i + 1}", pd.Series(cell_labels), y=modes[i], lower=lower[i], upper=upper[i])
        for i in range(branch_count)
    ]
    responses = [cell_data.y for cell_data in plot_data.values()]
    return Panel(
        xlabel="",
        ylabel=response_name,
        x=pd.Series(np.repeat(cell_labels, [len(response) for response in responses])),
        y=np.concatenate(responses),
        lines=lines,
        levels=cell_labels,
    )


def _sample_cell_rows(data: Dataset, cell: Cell) -> tuple[Ints, Floats]:
    """Return the indices and numeric predictors of at most `MAX_ROWS_PER_CELL` rows in `cell`."""
    row_indices = np.flatnonzero(cell.mask_rows(data.design, data.model_frame))
    row_indices = row_indices[select_plotted_rows(len(row_indices), MAX_ROWS_PER_CELL)]
    return row_indices, get_coordinates(data.design, data.model_frame.take(row_indices))


def _build_cell_plot_data(data: Dataset, cell: Cell, x_index: int) -> _CellPlotData:
    """Return the branches along predictor `x_index` at the others' medians, with nearby rows."""
    branches = cell.branches
    row_indices, points = _sample_cell_rows(data, cell)
    medians = np.median(points, axis=0)
    offsets = np.delete((points - medians) / branches.lengthscales, x_index, axis=1)
    distances = np.linalg.norm(offsets, axis=1)
    is_near = distances <= max(MAX_PLOTTED_DISTANCE, np.quantile(distances, MIN_PLOTTED_FRACTION))

    anchor_x = branches.anchors[:, x_index]
    half_step = branches.step[x_index] / 2 if list_numeric_predictors(data.design) else 0.0
    x_grid = np.linspace(anchor_x.min() - half_step, anchor_x.max() + half_step, CURVE_GRID_SIZE)
    grid = np.tile(medians, (CURVE_GRID_SIZE, 1))
    grid[:, x_index] = x_grid
    values = evaluate_branches(data, cell, grid)
    lines = [
        Line(
            label=f"branch {index + 1}",
            x=pd.Series(x_grid),
            y=values.mode[:, index],
            lower=values.lower[:, index],
            upper=values.upper[:, index],
            probability=np.nan_to_num(values.probability[:, index]),
        )
        for index in range(values.mode.shape[1])
        if np.isfinite(values.mode[:, index]).any()
    ]
    return _CellPlotData(
        x=points[is_near, x_index], y=data.response[row_indices][is_near], lines=lines
    )
