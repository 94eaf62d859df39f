"""The fitted shape of the noise, at any rows."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.distribution.conditional import (
    SHAPE_PARAMETERS,
    ConditionalDistribution,
    Parameter,
    Shape,
    compute_link_terms,
)
from pymode.distribution.secondary_mode import adjust_logit_error, locate_secondary_mode
from pymode.formula.model_frame import ModelFrame
from pymode.noise.surface import Surface
from pymode.solver.links import Link


class SecondaryMode(NamedTuple):
    """The background's mode at some rows.

    Attributes
    ----------
    offset, offset_error
        Its distance from the peak's mode on the link's scale, and the standard error of that.
    log_ratio, log_ratio_error
        The log of its height over the peak's, or -inf if it is no mode; and the standard error.
    observed_range
        The minimum and the maximum observed response, on the link's scale.
    """

    offset: Floats
    offset_error: Floats
    log_ratio: Floats
    log_ratio_error: Floats
    observed_range: tuple[float, float]


class ShapeModel(NamedTuple):
    """The predictors of `SHAPE_PARAMETERS`.

    Attributes
    ----------
    surfaces
        One for each parameter, without the terms that were shrunk to 0.
    bounds : ndarray of shape (len(surfaces), 2)
        The range of each over the fitted rows, beyond which it is not extrapolated.
    mode_shift
        The corrected mode minus that of the likelihood, in units of the scale: its intercept, and
        its slope in the density's asymmetry.
    shift_sd
        The standard deviation of the part of the correction that `mode_shift` does not explain.
    has_secondary_mode
        Whether the background may be the highest mode at any fitted row.
    observed_range
        As in `SecondaryMode`.
    background_offset_range
        The minimum and the maximum distance of the background's location from the mode, on the
        link's scale. The location is in units of the scale, so their product needs its own limits.
    """

    surfaces: tuple[Surface, ...]
    bounds: Floats
    mode_shift: tuple[float, float]
    shift_sd: float
    has_secondary_mode: bool
    observed_range: tuple[float, float]
    background_offset_range: tuple[float, float]

    def get_surface(self, parameter: Parameter) -> Surface:
        """Return one parameter's predictor."""
        return self.surfaces[parameter - Parameter.SKEW]

    def compute_shape(
        self, frame: ModelFrame, link: Link, linear: Floats, scale: Floats, is_known: bool = True
    ) -> Shape:
        """Return the shape at rows with these modes and scales, both on the link's scale.

        `is_known` is whether `frame` has the shape's predictors; if not, the intercepts are used.
        """
        values = {}
        for parameter, surface, bounds in zip(
            SHAPE_PARAMETERS, self.surfaces, self.bounds, strict=True
        ):
            is_varying = is_known and surface.model.penalized_terms
            values[parameter] = surface(frame).clip(*bounds) if is_varying else surface.coef[:1]
        link_slope, link_curvature = compute_link_terms(link, np.nan_to_num(linear), scale)
        shape = Shape(
            skew=values[Parameter.SKEW],
            logit_weight=values[Parameter.LOGIT_WEIGHT],
            background_location=values[Parameter.BACKGROUND_LOCATION],
            tail=values[Parameter.TAIL],
            background_log_scale=values[Parameter.BACKGROUND_LOG_SCALE],
            link_slope=link_slope,
            link_curvature=link_curvature,
        )
        min_offset, max_offset = self.background_offset_range
        location = shape.background_location.clip(min_offset / scale, max_offset / scale)
        if np.all(
            location == shape.background_location
        ):  # keep one value for all rows, if it is one
            return shape
        return shape._replace(background_location=location)

    def find_secondary_mode(
        self,
        frame: ModelFrame,
        link: Link,
        linear: Floats,
        scale: Floats,
        follow_up: tuple[float, float] = (-np.inf, np.inf),
    ) -> SecondaryMode:
        """Compare the background's mode with the peak's.

        It counts as a mode only if `follow_up`, the uncensored range, extends for one background
        scale on each side of it, since censored rows do not locate it. `linear`, `scale` and
        `follow_up` are on the link's scale.
        """

        def compute_error(parameter: Parameter) -> Floats:
            _, standard_error = self.get_surface(parameter).predict_with_errors(frame)
            return standard_error

        distribution = ConditionalDistribution(self.compute_shape(frame, link, linear, scale))
        background = distribution.background
        location, log_ratio = locate_secondary_mode(distribution)
        lower, upper = (np.array(follow_up)[:, None] - linear) / scale
        is_observed = (lower < location - background.scale) & (location + background.scale < upper)
        log_ratio = np.where(is_observed, log_ratio, -np.inf)
        log_scale_error = (
            compute_error(Parameter.BACKGROUND_LOG_SCALE) * background.log_scale_derivative
        )
        # Wherever the background is the highest mode, its rows locate it to within its scale.
        location_error = np.minimum(compute_error(Parameter.BACKGROUND_LOCATION), background.scale)
        weight_error = adjust_logit_error(
            log_odds=distribution.shape.logit_weight,
            log_ratio=log_ratio,
            error=compute_error(Parameter.LOGIT_WEIGHT),
        )
        return SecondaryMode(
            offset=scale * (location - distribution.compute_mode_shift(self.mode_shift)),
            offset_error=scale * location_error,
            log_ratio=np.broadcast_to(log_ratio, scale.shape),
            log_ratio_error=np.hypot(weight_error, log_scale_error),
            observed_range=self.observed_range,
        )
