"""The fitted parameters of the response's distribution, and that distribution at any rows."""

from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats
from pymode.distribution.conditional import compute_odds
from pymode.distribution.latent import LatentDistribution
from pymode.distribution.response import ResponseDistribution
from pymode.distribution.support import Support
from pymode.formula.model_frame import ModelFrame
from pymode.noise.outcomes import CurveRows
from pymode.noise.scale import ScaleModel
from pymode.noise.shape import ShapeModel
from pymode.noise.surface import Surface
from pymode.solver.links import Link

# Added to the latent weight of each adjusted value, which may be too small for a factor to adjust.
MIN_ADJUSTED_WEIGHT = 1e-4


@dataclass(frozen=True, kw_only=True)
class DistributionModel:
    """The distribution of the response about its curve, as a function of the predictors.

    Attributes
    ----------
    link, scale, shape
        The distribution of the latent response.
    support
        How the latent response is observed.
    inflations
        The log odds of each of `Support.inflated`.
    adjusted_values, adjustments
        Values of a discrete response, and the log of the factor on the probability of each.
        `adjustments` is empty until they are fitted.
    residual_range
        The standardized residuals beyond which every fitted row was censored.
    follow_up
        The range of the uncensored responses on the link's scale. It is infinite on a side
        without censoring.
    mode_offset
        The distribution's mode minus the curve, if the curve was fitted without the distribution.
    has_scale_inputs, has_shape_inputs
        Whether the mode's input columns include those of the scale, and of the shape.
    """

    link: Link
    scale: ScaleModel
    shape: ShapeModel
    support: Support
    inflations: tuple[Surface, ...] = ()
    adjusted_values: tuple[float, ...] = ()
    adjustments: tuple[Surface, ...] = ()
    residual_range: tuple[float, float] = (-np.inf, np.inf)
    follow_up: tuple[float, float] = (-np.inf, np.inf)
    mode_offset: float = 0.0
    has_scale_inputs: bool = True
    has_shape_inputs: bool = True

    @property
    def has_secondary_mode(self) -> bool:
        """Whether the response is continuous, and the background's mode may be its prediction."""
        return (
            self.shape.has_secondary_mode and self.has_shape_inputs and not self.support.is_discrete
        )

    @property
    def can_predict_point_mass(self) -> bool:
        """Whether a value with positive probability may be the prediction."""
        return self.support.is_discrete or bool(self.support.piles)

    def build_distribution(self, rows: CurveRows) -> ResponseDistribution:
        """Return the distribution of a new response, which includes the error of the curve.

        A discrete response omits that error, so that its prediction is its likeliest value.
        """
        scale = self.scale.compute_scale(rows.frame)
        error_sd = rows.unseen_sd
        if not self.support.is_discrete:
            error_sd = np.sqrt(
                error_sd**2 + rows.standard_error**2 + (self.shape.shift_sd * scale) ** 2
            )
        return self._tabulate_distribution(rows, scale, error_sd, is_shape_known=True)

    def build_mode_distribution(self, rows: CurveRows, scale: Floats) -> ResponseDistribution:
        """Return the distribution from which the mode is selected, at the peak scales `scale`.

        It omits the error of the curve, on which the prediction must not depend, and it reads only
        the mode's input columns.
        """
        return self._tabulate_distribution(rows, scale, rows.unseen_sd, self.has_shape_inputs)

    def _tabulate_distribution(
        self, rows: CurveRows, scale: Floats, error_sd: Floats, is_shape_known: bool
    ) -> ResponseDistribution:
        """Tabulate the latent response with normal error `error_sd`, and add point masses."""
        support = self.support
        frame = rows.frame
        linear = rows.linear + self.mode_offset
        latent = LatentDistribution.from_shape(
            shape=self.shape.compute_shape(frame, self.link, linear, scale, is_shape_known),
            link=self.link,
            linear=linear,
            scale=scale,
            error_sd=error_sd,
            mode_shift=self.shape.mode_shift,
        )
        special_values = np.unique([*support.limits, *support.inflated, *self.adjusted_values])
        inflated_indices = np.searchsorted(special_values, support.inflated)
        adjusted_indices = np.searchsorted(special_values, self.adjusted_values)

        inflations = np.zeros((len(special_values), frame.row_count))
        inflations[inflated_indices] = _predict_odds(self.inflations, frame)
        inflations[adjusted_indices] += MIN_ADJUSTED_WEIGHT
        adjustments = np.ones((len(special_values), frame.row_count))
        if self.adjustments:
            adjustments[adjusted_indices] = _predict_odds(self.adjustments, frame)
        if support.is_truncated:  # the floor, which is the first special value, has no probability
            adjustments[:1] *= 0.0
        return ResponseDistribution(
            latent=latent,
            support=support,
            special_values=special_values,
            inflations=inflations,
            adjustments=adjustments,
        )


def _predict_odds(surfaces: tuple[Surface, ...], frame: ModelFrame) -> Floats:
    """Return the exponential of each surface at each row, (surfaces, rows)."""
    log_odds = [surface(frame) for surface in surfaces]
    return compute_odds(np.reshape(log_odds, (len(surfaces), frame.row_count)))
