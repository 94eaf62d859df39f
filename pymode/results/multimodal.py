"""`MultiModalResults`, the result of `multimodereg`."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from pymode.arrays import Mask
from pymode.formula.dataset import Dataset
from pymode.formula.frames import Table
from pymode.io import archive, schema
from pymode.multimodal.cells import (
    Cell,
    format_cell_label,
    get_coordinates,
    list_categorical_predictors,
    list_numeric_predictors,
)
from pymode.options import require_alpha, require_choice
from pymode.results.branches import (
    BranchPredictions,
    build_branch_panel,
    evaluate_branches,
    tabulate_branches,
)
from pymode.results.long_table import build_long_table
from pymode.results.saving import SerializableMixin
lazy from pymode.plots.curves import draw_branches, draw_panel
lazy from pymode.results.notes import iter_data_notes
lazy from pymode.results.summary import format_row_counts
lazy from pymode.results.tables import Summary, format_number

METHOD_NOTES = [
    "A branch is shown only where a significant dip in the density separates it from higher ones.",
    "The column stretch is the multiple of the lengthscale at which each branch was fitted.",
]


class MultiModalResults(SerializableMixin):
    """Branches of local modes, from `pymode.multimodereg` or `pymode.load`.

    Each combination of the factors' levels has its own branches. They are numbered from 1, in order
    of decreasing probability.
    """

    _result_type = "multimodereg"

    def __init__(self, data: Dataset, cells: list[Cell]) -> None:
        self._data = data
        self._cells = cells

    def __repr__(self) -> str:
        return (
            f"<MultiModalResults: {self.formula}, {self.nobs:,} rows, {self.n_branches} branch(es)>"
        )

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _map_cells(self, function: Callable[[Cell], Any]) -> Any:
        """Return ``function(cell)`` by cell label; without factors, the only cell's value."""
        design = self._data.design
        if not list_categorical_predictors(design):
            return function(self._cells[0])
        return {format_cell_label(design, cell.levels): function(cell) for cell in self._cells}

    @property
    def formula(self) -> str:
        """The formula in its normalized form."""
        return self._data.design.formula.text

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self._data.row_counts["used"]

    @property
    def n_branches(self) -> int:
        """The number of branches; with factors, the maximum over their combinations of levels."""
        return max(cell.branches.planes.shape[1] for cell in self._cells)

    @property
    def bandwidth(self) -> Any:
        """The modal kernel's bandwidth at a typical row; with factors, a dict by their levels."""
        return self._map_cells(lambda cell: cell.branches.bandwidth * cell.branches.scale)

    @property
    def lengthscale(self) -> dict[str, Any]:
        """The lengthscale of the local weights by predictor; with factors, by levels first."""
        names = list_numeric_predictors(self._data.design)
        return self._map_cells(
            lambda cell: dict(zip(names, cell.branches.lengthscales.tolist(), strict=False))
        )

    def _fit_missing_curves(self) -> None:
        """Fit the curves that confidence limits need, if a saved file did not have them."""
        self._cells = [cell.with_curves(self._data) for cell in self._cells]

    def _evaluate_rows(self, new: Any, alpha: float) -> tuple[pd.DataFrame, BranchPredictions]:
        """Return the predictors of `new`, or of the fitted rows, and the branches at each row."""
        data = self._data
        design = data.design
        if new is None:
            predictors = data.frame[design.inputs].set_axis(data.index)
            model_frame = data.model_frame
            is_complete = np.ones(len(data), dtype=bool)
        else:
            table = Table(new, "new")
            frame, model_frame, is_complete = design.evaluate_new_data(table, design.inputs)
            design.warn_if_extrapolated(frame)
            columns = {name: table.get_column(name) for name in design.inputs}
            predictors = pd.DataFrame(columns).set_axis(table.index)
        shape = (len(is_complete), self.n_branches)
        values = BranchPredictions._make(np.full(shape, np.nan) for _ in BranchPredictions._fields)
        if not is_complete.any():
            return predictors, values
        complete_indices = np.flatnonzero(is_complete)
        points = get_coordinates(design, model_frame)
        for cell in self._cells:
            is_in_cell = cell.mask_rows(design, model_frame)
            if not is_in_cell.any():
                continue
            cell_values = evaluate_branches(data, cell, points[is_in_cell], alpha)
            branch_count = cell_values.mode.shape[1]
            for field, cell_field in zip(values, cell_values, strict=True):
                field[complete_indices[is_in_cell], :branch_count] = cell_field
        return predictors, values

    def predict(
        self, new: Any = None, interval: str | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Predict every mode at each row.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.
        interval : {None, "confidence"}
            Add the limits ``lower`` and ``upper`` of each mode, given that its branch exists.
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            A row for each mode, on the index of `new`: the predictors, ``branch``, ``mode``, the
            ``probability`` that a response is nearest to that branch, and the ``density`` at the
            mode. A row with a missing predictor appears once, with NaN.
        """
        require_choice("interval", interval, (None, "confidence"))
        require_alpha(alpha)
        if interval:
            self._fit_missing_curves()
        predictors, values = self._evaluate_rows(new, alpha)
        is_listed = _mask_listed_branches(values)
        row_indices, branch_indices = np.nonzero(is_listed)
        modes = values.mode[is_listed]
        columns = {
            "branch": pd.arrays.IntegerArray(branch_indices + 1, mask=np.isnan(modes)),
            "mode": modes,
            "probability": values.probability[is_listed],
            "density": values.density[is_listed],
        }
        if interval:
            columns["lower"] = values.lower[is_listed]
            columns["upper"] = values.upper[is_listed]
        return build_long_table(predictors, row_indices, columns)

    def prediction_set(self, new: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return a union of intervals that contains a new response with probability 1 - alpha.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.
        alpha : float, default 0.05
            One minus the coverage, on average over the predictors.

        Returns
        -------
        DataFrame
            A row for each disjoint interval, on the index of `new`: the predictors, ``lower``
            and ``upper``.
        """
        require_alpha(alpha)
        predictors, values = self._evaluate_rows(new, alpha)
        lower = values.local_mode - values.prediction_margin
        upper = values.local_mode + values.prediction_margin

        # Sort each row's intervals by their lower limits. Absent branches are NaN, and sort last.
        order = np.argsort(lower, axis=1)
        is_listed = np.take_along_axis(_mask_listed_branches(values), order, axis=1)
        lower = np.take_along_axis(lower, order, axis=1)
        running_upper = np.fmax.accumulate(np.take_along_axis(upper, order, axis=1), axis=1)

        # Merge overlaps: a new interval starts where a lower limit exceeds all earlier upper ones.
        has_gap = lower[:, 1:] > running_upper[:, :-1]
        is_start = np.c_[np.ones(len(lower), dtype=bool), has_gap][is_listed]
        is_end = np.roll(is_start, -1)
        row_indices, _ = np.nonzero(is_listed)
        columns = {"lower": lower[is_listed][is_start], "upper": running_upper[is_listed][is_end]}
        return build_long_table(predictors, row_indices[is_start], columns)

    def branch_table(self) -> pd.DataFrame:
        """Return the probability and the extent of each branch.

        Returns
        -------
        DataFrame
            A row for each branch; with factors, the index starts with their ``levels``. The columns
            are the overall ``probability``; ``stretch``, the multiple of `lengthscale` that
            cross-validation chose for the branch; and the range of each numeric predictor and of
            the mode, as in ``mode from`` and ``mode to``.
        """
        tables = self._map_cells(lambda cell: tabulate_branches(self._data, cell))
        return pd.concat(tables, names=["levels"]) if isinstance(tables, dict) else tables

    def summary(self) -> Summary:
        """Summarize the branches.

        Returns
        -------
        Summary
            It has ``as_text()``, ``as_html()`` and ``as_latex()``.
        """
        header = format_row_counts(self._data.row_counts)
        header["Branches"] = str(self.n_branches)
        table = self.branch_table().map(format_number)
        if list_categorical_predictors(self._data.design):
            table.index = pd.Index([f"{levels}: branch {branch}" for levels, branch in table.index])
        else:
            table = table.rename(index="branch {}".format)
            header["Bandwidth"] = format_number(self.bandwidth)
            for name, lengthscale in self.lengthscale.items():
                header[f"Lengthscale, {name}"] = format_number(lengthscale)
        return Summary(
            title=f"Multimodal regression: {self.formula}",
            header=header,
            frames=[table],
            notes=[*METHOD_NOTES, *iter_data_notes(self._data)],
        )

    def plot(self, x: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Plot the data and the branches, with confidence bands. Line width shows probability.

        Parameters
        ----------
        x : str, optional
            The numeric predictor on the horizontal axis; by default, the first. Any others are held
            at their medians, and only the rows near those are drawn.
        ax : Axes, optional
            Where to draw. By default, a new figure.

        Returns
        -------
        Axes
        """
        self._fit_missing_curves()
        panel = build_branch_panel(self._data, self._cells, x)
        if panel.levels is not None:
            return draw_panel(panel, ax)
        return draw_branches(panel, ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result, with the columns that it uses, to a file that `pymode.load` reads.

        Parameters
        ----------
        path : str or path-like
        """
        archive.write_state(self.__getstate__(), path)

    def _to_record(self) -> dict[str, Any]:
        return schema.write_branches(self._data, self._cells)

    def _load_record(self, record: dict[str, Any]) -> None:
        self._data, self._cells = schema.read_branches(record)


def _mask_listed_branches(values: BranchPredictions) -> Mask:
    """Mark the branches that are present at each row, or the first if a row has none."""
    is_listed = np.isfinite(values.mode)
    is_listed[~is_listed.any(axis=1), 0] = True
    return is_listed
