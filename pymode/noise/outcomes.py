"""The interface through which results use the fitted distribution of the response."""

from typing import NamedTuple, Protocol

from pymode.arrays import Floats, Ints
from pymode.distribution.response import ResponseDistribution
from pymode.distribution.support import Support
from pymode.formula.model_frame import ModelFrame
from pymode.noise.band import Band
from pymode.noise.scale import ScaleModel
from pymode.noise.surface import Surface


class CurveRows(NamedTuple):
    """Some rows, with the curve at them on the link's scale.

    Attributes
    ----------
    frame
        The rows' predictors.
    linear, standard_error
        The linear predictor, which is NaN where it is not identified, and its standard error.
    unseen_sd
        The standard deviation of the effects of levels that were not fitted.
    level_share
        The share of the curve's variance that is common to all rows; only a band needs it.
    """

    frame: ModelFrame
    linear: Floats
    standard_error: Floats
    unseen_sd: Floats
    level_share: Floats | float = 0.0

    def take(self, rows: Ints) -> CurveRows:
        """Return the selected `rows`, with the default `level_share`."""
        return CurveRows(
            frame=self.frame.take(rows),
            linear=self.linear[rows],
            standard_error=self.standard_error[rows],
            unseen_sd=self.unseen_sd[rows],
        )


class Outcomes(Protocol):
    """A fitted `OutcomeModel`, or its counterpart in a file of an earlier format."""

    @property
    def scale(self) -> ScaleModel:
        """The model of the peak scale."""

    @property
    def support(self) -> Support:
        """The lattice, the limits and the point masses of the response."""

    @property
    def switches_mode(self) -> bool:
        """Whether the prediction may differ from the curve."""

    @property
    def alters_band(self) -> bool:
        """Whether a confidence band may differ from the curve's."""

    @property
    def mode_surfaces(self) -> list[Surface]:
        """The fitted functions, other than the curve, on which the prediction depends."""

    def select_mode(self, rows: CurveRows, band: Band, critical: float) -> Band:
        """Convert the curve's `band`, on the link's scale, to that of the most likely response.

        `critical` is the band's critical value, or 0 if only the prediction is needed.
        """

    def differentiate_mode(self, rows: CurveRows) -> list[Floats]:
        """Return the prediction's derivatives in the curve, and in each of `mode_surfaces`."""

    def compute_pile_probabilities(self, rows: CurveRows) -> Floats:
        """Return the probability of each of `Support.piles`, (piles, rows)."""

    def compute_limits(self, rows: CurveRows, alpha: float, mode: Floats) -> Floats:
        """Return the prediction interval of level ``1 - alpha`` that contains `mode`, (2, rows)."""

    def compute_density(self, rows: CurveRows, values: Floats) -> Floats:
        """Return the density without the point masses, (values, rows)."""

    def build_distribution(self, rows: CurveRows) -> ResponseDistribution:
        """Return the distribution of a new response."""
