"""The default fit to each branch's rows, which corrects its mode and gives its confidence band."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from pymode.arrays import Floats
from pymode.formula.dataset import Dataset, prepare_dataset
from pymode.formula.factors import FactorValues
from pymode.formula.model_frame import ModelFrame
from pymode.inference.fit import fit_dataset
from pymode.multimodal.branches import Branches
from pymode.noise.residual_peak import MIN_PEAK_SCALE
from pymode.noise.surface import Surface
from pymode.options import Options
from pymode.terms.registry import get_formula_functions

MIN_CURVE_ROWS = 10
CURVE_OPTIONS = Options(response_type="continuous", limits=(None, None))
# A curve is on its branch if this quantile of its distances from it is under so many spreads.
AGREEMENT_QUANTILE = 0.9
MAX_CURVE_DISTANCE = 2


class BranchCurve(NamedTuple):
    """The mode of one branch as a smooth function, ``center + surface``, in the response's units.

    Attributes
    ----------
    surface, center
        The fitted smooth function, and the constant that is added to it.
    df
        The degrees of freedom of its t intervals.
    replaces_planes
        Whether it is the reported mode. Otherwise the local planes are, and it gives only the band.
    """

    surface: Surface
    center: float
    df: float
    replaces_planes: bool

    def predict_with_margin(self, points: Floats, alpha: float) -> tuple[Floats, Floats]:
        """Return the mode at `points`, and the half-width of its ``1 - alpha`` interval."""
        values, standard_errors = self.surface.predict_with_errors(_create_model_frame(points))
        return self.center + values, stdtrit(self.df, 1 - alpha / 2) * standard_errors


def get_coordinate_name(index: int) -> str:
    """Return the name that `create_smooth_dataset` gives to the predictor at `index`."""
    return f"x{index}"


def _create_model_frame(points: Floats) -> ModelFrame:
    """Return `points` under the predictor names of `create_smooth_dataset`."""
    columns: dict[str, FactorValues] = {
        get_coordinate_name(index): points[:, [index]] for index in range(points.shape[1])
    }
    return ModelFrame(columns, len(points))


def create_smooth_dataset(points: Floats, response: Floats, weights: Floats) -> Dataset:
    """Return a dataset for ``y ~ s(x0, x1, ...)``, with a predictor for each column of `points`."""
    columns: Mapping[str, Any] = {
        get_coordinate_name(index): column for index, column in enumerate(points.T)
    }
    return prepare_dataset(
        formula=f"y ~ s({', '.join(columns)})",
        data={**columns, "y": response},
        caller_namespace={},
        roles={"weights": weights},
        term_functions=get_formula_functions(),
        is_joint=True,
    )


def fit_branch_curves(
    branches: Branches, points: Floats, response: Floats, weights: Floats, may_replace_planes: bool
) -> list[BranchCurve | None]:
    """Fit a curve to the rows nearest to each branch.

    Parameters
    ----------
    branches
        The local planes, which assign the rows.
    points, response, weights
        The rows of the cell, in their own units.
    may_replace_planes
        Whether a curve that stays on its branch becomes the reported mode.

    Returns
    -------
    list
        A curve for each branch; None for a point mass, or with under `MIN_CURVE_ROWS` rows.
    """
    values = branches.interpolate_at(points)
    modes = branches.center + branches.scale * values.mode
    spreads = branches.scale * values.spread
    distances = np.nan_to_num(np.abs(response[:, None] - modes), nan=np.inf)
    # A point mass takes all rows at its own value, and no others.
    is_point_mass = np.fmax.reduce(branches.spread, axis=0) <= MIN_PEAK_SCALE
    is_at_value = distances[:, is_point_mass] < MIN_PEAK_SCALE * branches.scale
    distances[:, is_point_mass] = np.where(is_at_value, -1.0, np.inf)
    is_assigned = np.isfinite(distances).any(axis=1) & (weights > 0)
    nearest_branch = distances.argmin(axis=1)

    curves: list[BranchCurve | None] = []
    for branch in range(len(is_point_mass)):
        mask = is_assigned & (nearest_branch == branch)
        if is_point_mass[branch] or mask.sum() < MIN_CURVE_ROWS:
            curves.append(None)
            continue
        curve = _fit_curve(points[mask], response[mask], weights[mask])
        if may_replace_planes:
            # A fit that converged to another peak of these rows must not move the branch.
            fitted = curve.center + curve.surface(_create_model_frame(points[mask]))
            deviations = np.abs(fitted - modes[mask, branch]) / spreads[mask, branch]
            is_on_branch = np.quantile(deviations, AGREEMENT_QUANTILE) < MAX_CURVE_DISTANCE
            curve = curve._replace(replaces_planes=bool(is_on_branch))
        curves.append(curve)
    return curves


def _fit_curve(points: Floats, response: Floats, weights: Floats) -> BranchCurve:
    """Run the default fit on some rows, and return its curve in the response's units."""
    estimate, _ = fit_dataset(create_smooth_dataset(points, response, weights), CURVE_OPTIONS)
    curve = estimate.curve
    surface = Surface(
        model=curve.model,
        coef=curve.scale * curve.coef,
        covariance=curve.scale**2 * estimate.covariance.total,
    )
    return BranchCurve(
        surface=surface, center=curve.center, df=estimate.covariance.df, replaces_planes=False
    )
