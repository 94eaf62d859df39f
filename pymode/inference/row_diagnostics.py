"""Diagnostics of robustness: the weight of each fitted row, and the breakdown point."""

import numpy as np

from pymode.arrays import Floats
from pymode.inference.fitted import FittedModel
from pymode.kernels.modal import scale_residuals

FLOOR_TOLERANCE = 1e-9  # keeps rounding error from lowering an integer value in np.floor


def compute_robustness_weights(fit: FittedModel) -> Floats:
    """Return each row's IRLS weight in [0, 1], about the smoothed mode at the row's scale."""
    row_fit = fit.training.row_fit
    correction = fit.estimate.correction
    mode_offset = correction.offset if correction else 0.0
    residuals = fit.training.residuals / row_fit.relative_scale + mode_offset
    kernel_weights = fit.loss.kernel.window(scale_residuals(residuals, fit.estimate.bandwidth))
    return kernel_weights * ~row_fit.is_screened * ~fit.response_model.is_point_mass


def compute_breakdown_point(fit: FittedModel) -> float:
    """Return the breakdown point, whose formula `ModalResults.breakdown_point` gives."""
    if fit.summary_statistics:
        return fit.summary_statistics.breakdown_point
    row_fit = fit.training.row_fit
    row_count = fit.counts["used"]
    bandwidth = fit.estimate.bandwidth
    penalty = row_fit.penalty.compute_value(row_fit.penalized_coef)
    kernel_values = fit.loss.kernel.phi(scale_residuals(fit.training.residuals, bandwidth))
    objective = row_fit.case_weights @ kernel_values - penalty / bandwidth**2
    # Each outlier adds at most 1 / row_count to the objective of a competing fit.
    outlier_count = max(np.floor(row_count * objective + FLOOR_TOLERANCE) + 1, 1)
    return float(outlier_count / (row_count + outlier_count))
