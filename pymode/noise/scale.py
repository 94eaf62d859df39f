"""The fitted scale of the noise's peak, at any rows."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.formula.model_frame import ModelFrame
from pymode.noise.surface import Surface


class ScaleModel(NamedTuple):
    """The peak scale ``typical_scale * exp(clip(log_scale, *bounds))``, on the link's scale.

    `bounds` is the range beyond which `log_scale` is not extrapolated.
    """

    log_scale: Surface
    bounds: tuple[float, float]
    typical_scale: float

    def compute_relative_scale(self, frame: ModelFrame) -> Floats:
        """Return the peak scale at each row of `frame`, divided by `typical_scale`."""
        return np.exp(self.log_scale(frame).clip(*self.bounds))

    def compute_scale(self, frame: ModelFrame, is_known: bool = True) -> Floats:
        """Return the peak scale at each row of `frame`.

        `is_known` is whether `frame` has the scale's predictors; if not, `typical_scale` is used.
        """
        relative_scale = (
            self.compute_relative_scale(frame) if is_known else np.ones(frame.row_count)
        )
        return self.typical_scale * relative_scale
