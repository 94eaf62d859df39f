"""The `Outcomes` of the default fit: predictions, probabilities and prediction intervals."""

from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats
from pymode.distribution.regions import find_shortest_prediction_interval
from pymode.distribution.response import ResponseDistribution
from pymode.noise.band import Band
from pymode.noise.distribution_model import DistributionModel
from pymode.noise.mode_selection import ModeSelector, list_mode_surfaces
from pymode.noise.outcomes import CurveRows
from pymode.noise.surface import Surface

MAX_BAND_EXCESS = 1 / 3  # how far a band may pass the observed responses, as a share of their range


@dataclass(frozen=True, kw_only=True)
class OutcomeModel(DistributionModel):
    """A `DistributionModel` that implements `Outcomes`, where its methods are documented."""

    @property
    def switches_mode(self) -> bool:
        return self.can_predict_point_mass or self.has_secondary_mode or bool(self.support.limits)

    @property
    def alters_band(self) -> bool:
        return self.switches_mode

    @property
    def mode_surfaces(self) -> list[Surface]:
        return list_mode_surfaces(self)

    def select_mode(self, rows: CurveRows, band: Band, critical: float) -> Band:
        return ModeSelector(self, rows).select_mode(band, critical)

    def differentiate_mode(self, rows: CurveRows) -> list[Floats]:
        return ModeSelector(self, rows).differentiate_mode()

    def compute_pile_probabilities(self, rows: CurveRows) -> Floats:
        return _compute_point_mass_probabilities(self.build_distribution(rows), rows)

    def compute_density(self, rows: CurveRows, values: Floats) -> Floats:
        distribution = self.build_distribution(rows)
        if self.support.is_discrete:
            return distribution.pmf(values[:, None])
        return distribution.pdf(values[:, None])

    def compute_limits(self, rows: CurveRows, alpha: float, mode: Floats) -> Floats:
        distribution = self.build_distribution(rows)
        limits = find_shortest_prediction_interval(distribution, alpha, mode)
        is_unidentified = np.isnan(rows.linear)
        if is_unidentified.any() and self.support.piles:
            # A point mass of enough probability is the interval, whatever the latent response.
            probabilities = _compute_point_mass_probabilities(distribution, rows)
            has_coverage = probabilities.max(axis=0) >= 1 - alpha
            limits = np.where(is_unidentified & has_coverage, mode, limits)
        return self.extend_censored_limits(rows, limits)

    def extend_censored_limits(self, rows: CurveRows, limits: Floats) -> Floats:
        """Extend each of `limits`, (2, rows), beyond `residual_range` to the support's end."""
        if np.isinf(self.residual_range).all():
            return limits
        offsets = np.outer(self.residual_range, self.scale.compute_scale(rows.frame))
        minimum, maximum = self.link.apply_inverse(rows.linear + self.mode_offset + offsets)
        lower_end, upper_end = self.support.clip_values(np.array(self.link.limits))
        lower, upper = limits
        return np.array(
            [
                np.where(lower < minimum, lower_end, lower),
                np.where(upper > maximum, upper_end, upper),
            ]
        )

    def limit_band(self, band: Band) -> Band:
        """Clip a band to near the range of the responses; for rows that are not extrapolated.

        A smooth term's prior is unbounded, but a mode lies among the responses of nearby rows.
        """
        minimum, maximum = self.link.apply_inverse(np.array(self.shape.observed_range))
        margin = MAX_BAND_EXCESS * (maximum - minimum)
        return Band(
            fit=band.fit,
            lower=np.maximum(band.lower, np.minimum(band.fit, minimum) - margin),
            upper=np.minimum(band.upper, np.maximum(band.fit, maximum) + margin),
        )


def _compute_point_mass_probabilities(
    distribution: ResponseDistribution, rows: CurveRows
) -> Floats:
    """Return the probability of each of `Support.piles`, (piles, rows)."""
    values = np.array(distribution.support.piles)
    # Where the curve is not identified, only the inflation of a value is known to give it.
    odds = distribution.inflations
    shares = odds[np.searchsorted(distribution.special_values, values)] / (1 + odds.sum(axis=0))
    return np.where(np.isnan(rows.linear), shares, distribution.pmf(values[:, None]))
