"""A confidence band, and its extension to a secondary mode that may be the highest."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.noise.shape import SecondaryMode


class Band(NamedTuple):
    """Predictions and their confidence limits."""

    fit: Floats
    lower: Floats
    upper: Floats

    def transform_values(self, function: Callable[[Floats], Floats]) -> Band:
        """Apply a nondecreasing `function` to the predictions and to both limits."""
        return Band(fit=function(self.fit), lower=function(self.lower), upper=function(self.upper))


def extend_to_secondary_mode(band: Band, secondary: SecondaryMode, critical: float) -> Band:
    """Predict the higher of two modes, with limits that span each that is not significantly lower.

    `band` is that of the peak's mode on the link's scale, and `critical` its critical value.
    """
    margin = critical * secondary.offset_error
    mode = band.fit + secondary.offset
    lower = mode - np.hypot(band.fit - band.lower, margin)
    upper = mode + np.hypot(band.upper - band.fit, margin)
    # The background's offset grows with the scale, so it can point to where no row lies.
    is_secondary = secondary.log_ratio > 0
    minimum, maximum = secondary.observed_range
    lower = np.where(is_secondary, lower, lower.clip(minimum, maximum))
    upper = np.where(is_secondary, upper, upper.clip(minimum, maximum))
    may_be_peak = secondary.log_ratio <= critical * secondary.log_ratio_error
    may_be_secondary = secondary.log_ratio > -critical * secondary.log_ratio_error
    return Band(
        fit=np.where(is_secondary, mode, band.fit),
        lower=np.minimum(
            np.where(may_be_peak, band.lower, np.inf), np.where(may_be_secondary, lower, np.inf)
        ),
        upper=np.maximum(
            np.where(may_be_peak, band.upper, -np.inf), np.where(may_be_secondary, upper, -np.inf)
        ),
    )
