"""The distribution of the response about the fitted curve: its shape, scale and support."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.data.response import ResponseUnits
from pymode.data.support import find_link_point_masses
from pymode.distribution.support import Support
from pymode.formula.model_frame import ModelFrame
from pymode.inference.estimate import Estimate
from pymode.inference.residual_distribution import fit_residual_distribution
from pymode.inference.training_rows import TrainingRows
from pymode.noise.outcomes import Outcomes
from pymode.noise.scale import ScaleModel
from pymode.options import Options


@dataclass(frozen=True, eq=False)
class ResponseModel:
    """The conditional distribution of a fit, and how it affects the predicted mode.

    A likelihood fit stores the distribution in `estimate`. A kernel fit estimates it from
    `training`, and only when a result depends on it, because that costs another fit.

    Attributes
    ----------
    options, estimate, units, training
        As in `FittedModel`.
    """

    options: Options
    estimate: Estimate
    units: ResponseUnits
    training: TrainingRows

    @cached_property
    def outcomes(self) -> Outcomes:
        """The response's distribution about the curve. A kernel fit estimates it on first use."""
        if self.estimate.outcomes:
            return self.estimate.outcomes
        row_fit = self.training.row_fit
        # Residuals halfway to their leave-one-out values have the variance of the noise.
        adjusted_fitted = row_fit.working.fitted - row_fit.loo_shift / 2
        data = self.training.data
        linear = self.units.to_linear_predictor(adjusted_fitted, data.model_frame)
        return fit_residual_distribution(data, self.options, linear)

    @cached_property
    def _prediction_outcomes(self) -> Outcomes | None:
        """`outcomes`, or None if it is not yet estimated and cannot change a predicted mode."""
        if (
            self.estimate.outcomes
            or self.training.data.is_censorable
            or find_link_point_masses(self.training.data.response, self.options.link)
        ):
            return self.outcomes
        return None

    @property
    def scale_model(self) -> ScaleModel:
        """The model of the peak scale."""
        return self.estimate.scale_model or self.outcomes.scale

    @property
    def support(self) -> Support:
        """The limits, point masses and discrete values that predictions respect."""
        return self._prediction_outcomes.support if self._prediction_outcomes else Support()

    @property
    def has_other_modes(self) -> bool:
        """Whether the predicted mode may differ from the curve."""
        return bool(self._prediction_outcomes and self._prediction_outcomes.switches_mode)

    @property
    def has_wider_bands(self) -> bool:
        """Whether the confidence band of the mode may differ from that of the curve."""
        return bool(self._prediction_outcomes and self._prediction_outcomes.alters_band)

    @property
    def is_point_mass(self) -> Mask:
        """Marks the fitted rows of a continuous response that lie at a point mass."""
        support = self.support
        values = support.clip_values(self.training.data.response)
        return np.isin(values, support.piles) & (not support.is_discrete)

    def compute_peak_scale(self, model_frame: ModelFrame, linear: Floats) -> Floats:
        """Return the peak scale in the response's units, at the linear predictor `linear`."""
        jacobian = self.units.link.differentiate_inverse(linear)
        return self.scale_model.compute_scale(model_frame) * jacobian
