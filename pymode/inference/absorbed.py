"""Predictions that involve columns or levels which the fixed effects absorb.

Such a prediction is not identified, but a difference of two of them may be.
"""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.formula.model_frame import ModelFrame
from pymode.inference.estimable import SLOPE_VIOLATION_TOLERANCE
from pymode.inference.fitted import FittedModel
from pymode.solver.links import IDENTITY


def relax_for_differences(fit: FittedModel) -> FittedModel:
    """Return `fit` without the null vectors of the fixed effects, to evaluate a difference.

    This is valid under the identity link if the prediction is the curve; otherwise `fit` is
    returned unchanged. The caller must check the difference with `compute_absorbed_violations`.
    """
    inestimable = fit.estimate.inestimable
    if (
        not (inestimable and inestimable.absorbed_count)
        or fit.units.link != IDENTITY
        or fit.response_model.has_other_modes
    ):
        return fit
    inestimable = inestimable.select_vectors(start=inestimable.absorbed_count)
    return replace(fit, estimate=replace(fit.estimate, inestimable=inestimable))


def relax_for_plots(fit: FittedModel) -> FittedModel:
    """Return a fit in which absorbed columns can be set to any value, and have no effect."""
    inestimable = fit.estimate.inestimable
    if not (inestimable and inestimable.absorbed_column_count):
        return fit
    inestimable = inestimable.select_vectors(start=inestimable.absorbed_column_count)
    return replace(fit, estimate=replace(fit.estimate, inestimable=inestimable))


def compute_absorbed_violations(fit: FittedModel, model_frame: ModelFrame) -> Floats:
    """Return the product of each null vector of the fixed effects and each row, (vectors, rows)."""
    inestimable = fit.estimate.inestimable
    if not (inestimable and inestimable.absorbed_count):
        return np.zeros((0, model_frame.row_count))
    absorbed = inestimable.select_vectors(start=0, stop=inestimable.absorbed_count)
    return absorbed.compute_violations(model_frame, fit.curve.model)


def is_slope_absorbed(fit: FittedModel, above: ModelFrame, below: ModelFrame) -> Mask:
    """Mark the rows at which the fixed effects absorb the change from `below` to `above`."""
    change = compute_absorbed_violations(fit, above) - compute_absorbed_violations(fit, below)
    return np.asarray((np.abs(change) > SLOPE_VIOLATION_TOLERANCE).any(axis=0))
