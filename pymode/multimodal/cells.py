"""A separate multimodal fit in each cell, which is a combination of the factors' levels."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.formula.model_frame import ModelFrame
from pymode.multimodal.branch_curves import (
    BranchCurve,
    create_smooth_dataset,
    fit_branch_curves,
    get_coordinate_name,
)
from pymode.multimodal.branches import Branches
from pymode.multimodal.fit import MIN_CELL_ROWS, fit_branches
from pymode.multimodal.grid import MAX_ANCHORS_PER_AXIS
from pymode.noise.residual_peak import MIN_PEAK_SCALE
from pymode.options import Options
from pymode.terms.base import get_option_entry
from pymode.terms.registry import require_known_keys

MAX_NUMERIC_PREDICTORS = max(MAX_ANCHORS_PER_AXIS)
FALLBACK_MARGIN = 2  # in spreads, for a branch that has too few rows for a curve
MAX_POINT_MASS_SPREAD = 2 * MIN_PEAK_SCALE  # allows for rounding error in the interpolation


class Cell(NamedTuple):
    """The fit in one cell.

    Attributes
    ----------
    levels : ndarray of shape (factor_count,)
        The code of each factor's level.
    branches
        The modal branches of the cell's rows.
    curves
        The result of `fit_branch_curves`, or None if it has not been run.
    """

    levels: Ints
    branches: Branches
    curves: list[BranchCurve | None] | None

    def mask_rows(self, design: Design, frame: ModelFrame) -> Mask:
        """Return a mask of the rows of `frame` that are in this cell."""
        return np.asarray((_get_level_codes(design, frame) == self.levels).all(axis=1))

    def with_curves(self, data: Dataset, may_replace_planes: bool = False) -> Cell:
        """Return the cell with a curve for each branch, fitted to its rows of `data` if need be.

        With `may_replace_planes`, a curve that stays on its branch becomes the reported mode.
        """
        if self.curves is not None:
            return self
        is_in_cell = self.mask_rows(data.design, data.model_frame)
        points = get_coordinates(data.design, data.model_frame)[is_in_cell]
        response = data.response[is_in_cell]
        weights = data.compute_case_weights()[is_in_cell]
        curves = fit_branch_curves(self.branches, points, response, weights, may_replace_planes)
        return self._replace(curves=curves)

    def evaluate_branches(self, points: Floats, alpha: float = 0.05) -> dict[str, Floats]:
        """Evaluate the branches at `points`, of shape (point_count, predictor_count).

        Returns
        -------
        dict of ndarray of shape (point_count, branch_count)
            In the response's units, with NaN where a branch is absent. ``mode`` is the estimate,
            ``lower`` and ``upper`` are its ``1 - alpha`` confidence limits, and ``local`` is the
            mode of the local planes. ``probability``, ``density`` and ``spread`` are as in
            `Branches`.
        """
        values = self.branches.interpolate_at(points)
        scale = self.branches.scale
        local_mode = self.branches.center + scale * values.mode
        spread = scale * values.spread
        # Without a curve, the margin comes from the rows' spread; a point mass has none.
        fallback_margin = FALLBACK_MARGIN * spread * (values.spread > MAX_POINT_MASS_SPREAD)
        mode = local_mode.copy()
        lower = local_mode - fallback_margin
        upper = local_mode + fallback_margin
        for branch, curve in enumerate(self.curves or []):
            is_present = np.isfinite(local_mode[:, branch])
            if curve is None or not is_present.any():
                continue
            curve_mode, margin = curve.predict_with_margin(points[is_present], alpha)
            if curve.replaces_planes:
                mode[is_present, branch] = curve_mode
            lower[is_present, branch] = np.minimum(curve_mode - margin, mode[is_present, branch])
            upper[is_present, branch] = np.maximum(curve_mode + margin, mode[is_present, branch])
        return {
            "mode": mode,
            "probability": values.probability,
            "density": values.density / scale,
            "spread": spread,
            "lower": lower,
            "upper": upper,
            "local": local_mode,
        }


def list_numeric_predictors(design: Design) -> list[str]:
    """Return the code of each numeric predictor."""
    return [code for code, factor in design.factors.items() if factor.levels is None]


def list_categorical_predictors(design: Design) -> list[str]:
    """Return the code of each categorical predictor."""
    return [code for code, factor in design.factors.items() if factor.levels is not None]


def get_coordinates(design: Design, frame: ModelFrame) -> Floats:
    """Return the numeric predictors as columns, or one column of zeros if there are none."""
    codes = list_numeric_predictors(design)
    return frame.compute_coordinates(codes) if codes else np.zeros((frame.row_count, 1))


def _get_level_codes(design: Design, frame: ModelFrame) -> Ints:
    """Return each row's level of each factor, with shape (row_count, factor_count)."""
    columns = [frame.get_level_codes(code) for code in list_categorical_predictors(design)]
    return np.reshape(columns, (-1, frame.row_count)).T.astype(np.intp)


def format_cell_label(design: Design, levels: Ints) -> str:
    """Return the label of the cell with the codes `levels`, such as "g = a, h = b"."""
    assignments = []
    for code, level_index in zip(list_categorical_predictors(design), levels, strict=True):
        level_names = design.factors[code].levels or []
        assignments.append(f"{code} = {level_names[level_index]}")
    return ", ".join(assignments)


def fit_cells(data: Dataset, options: Options) -> list[Cell]:
    """Fit branches and their curves in each cell that has rows of positive weight."""
    design = data.design
    _validate_formula(design)
    require_known_keys(design, [], options)
    weights = data.compute_case_weights()
    level_codes = _get_level_codes(design, data.model_frame)
    points = get_coordinates(design, data.model_frame)
    cell_levels, row_counts = np.unique(level_codes[weights > 0], axis=0, return_counts=True)
    if row_counts.min() < MIN_CELL_ROWS:
        smallest_cell = format_cell_label(design, cell_levels[row_counts.argmin()])
        if smallest_cell:
            detail = f" for {smallest_cell}, which has {row_counts.min()}. Merge or drop that level"
        else:
            detail = f"; data has {row_counts.min()}"
        raise ValueError(f"multimodereg needs at least {MIN_CELL_ROWS} complete rows{detail}.")

    fixed_lengthscales = _get_fixed_lengthscales(design, options)
    cell_options = Options(
        bandwidth=options.bandwidth,
        lengthscale=fixed_lengthscales or None,
        seed=options.seed,
        debias=False,
    )
    is_fully_tuned = isinstance(options.bandwidth, str) and not fixed_lengthscales
    cells = []
    for levels in cell_levels:
        mask = (level_codes == levels).all(axis=1)
        cell_data = create_smooth_dataset(points[mask], data.response[mask], weights[mask])
        cell = Cell(levels=levels, branches=fit_branches(cell_data, cell_options), curves=None)
        cells.append(cell.with_curves(data, may_replace_planes=is_fully_tuned))
    return cells


def _get_fixed_lengthscales(design: Design, options: Options) -> dict[str, float]:
    """Return the lengthscales that the user fixed, by the names of `create_smooth_dataset`."""
    calls = design.formula.smooths
    term_setting = design.get_option_values(calls[0]).get("lengthscale") if calls else None
    setting = term_setting or options.lengthscale
    # A dict may be keyed by the smooth term's label, by predictor, or by one within the other.
    setting = get_option_entry(setting, [call.label for call in calls], default=setting)
    lengthscales = {}
    for index, code in enumerate(list_numeric_predictors(design)):
        lengthscale = get_option_entry(setting, [code])
        if lengthscale is not None:
            lengthscales[get_coordinate_name(index)] = lengthscale
    return lengthscales


def _validate_formula(design: Design) -> None:
    """Raise ValueError unless the formula has only factors and at most one plain ``s()`` term."""
    formula = design.formula
    numeric_codes = list_numeric_predictors(design)
    is_supported = (
        len(numeric_codes) <= MAX_NUMERIC_PREDICTORS
        and all(design.factors[code].column_count == 1 for code in numeric_codes)
        and [call.function for call in formula.smooths] in ([], ["s"])
        and not any(call.periodic_options or "shape" in call.options for call in formula.smooths)
        and all(design.factors[code].levels for term in formula.linear for code in term)
        and not (formula.offsets or formula.random_effects)
    )
    if not is_supported:
        raise ValueError(
            "multimodereg takes up to three numeric predictors and any categorical ones, as in "
            f"'y ~ a + b + g'; the formula is {formula.text!r}."
        )
