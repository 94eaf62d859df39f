"""The most likely value of the response, with its confidence band and its derivatives.

The *latent mode* is the higher of the peak's mode and the background's. If the response has point
masses (values of positive probability), they are then compared with it by their probabilities.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats
from pymode.distribution.conditional import Parameter
from pymode.distribution.response import ResponseDistribution
from pymode.noise.band import Band, extend_to_secondary_mode
from pymode.noise.distribution_model import DistributionModel
from pymode.noise.outcomes import CurveRows
from pymode.noise.shape import SecondaryMode
from pymode.noise.surface import Surface
from pymode.noise.value_comparison import ValueComparison, differentiate_switch

LATENT_MODE_INDEX = 0  # among the candidates of a continuous response
NEIGHBOR_OFFSETS = np.array([[0.0], [-1.0], [1.0]])  # in lattice steps; the first wins a tie
# The multiples of a margin at which the band of a discrete response may end. They are under 2,
# since a value ties with the best one when the mode moves half way to it.
MARGIN_FACTORS = (0.5, 1.0, 1.5, 1.9)


class Margins(NamedTuple):
    """The signed distances from the linear predictor to its lower and its upper limit."""

    lower: Floats
    upper: Floats


class ValueEffect(NamedTuple):
    """An inflation or an adjustment, and the candidate value on which it acts.

    Attributes
    ----------
    candidate_index
        The index of the candidate value.
    derivative : ndarray of shape (rows,)
        The derivative of the candidate's log weight in `surface`.
    """

    surface: Surface
    candidate_index: int
    derivative: Floats


def list_mode_surfaces(model: DistributionModel) -> list[Surface]:
    """Return the surfaces that affect the prediction, in the order of its derivatives."""
    surfaces = []
    if model.has_secondary_mode:
        surfaces.append(model.shape.get_surface(Parameter.LOGIT_WEIGHT))
        surfaces.append(model.shape.get_surface(Parameter.BACKGROUND_LOCATION))
    if model.can_predict_point_mass:
        surfaces += [*model.inflations, *model.adjustments]
    return surfaces


class ModeSelector:
    """Selects the prediction of `model` at `rows`, from the mode's input columns alone."""

    def __init__(self, model: DistributionModel, rows: CurveRows) -> None:
        self.model = model
        self.rows = rows
        self.link = model.link
        self.support = model.support

    @cached_property
    def _peak_scale(self) -> Floats:
        return self.model.scale.compute_scale(self.rows.frame, is_known=self.model.has_scale_inputs)

    @cached_property
    def _distribution(self) -> ResponseDistribution:
        return self.model.build_mode_distribution(self.rows, self._peak_scale)

    def select_mode(self, band: Band, critical: float) -> Band:
        """Return the prediction, with limits that span each value not significantly less likely.

        Parameters
        ----------
        band
            The curve and its confidence limits, on the link's scale.
        critical
            The critical value of those limits, or 0 if only the prediction is needed.
        """
        model = self.model
        margins = Margins(lower=band.lower - band.fit, upper=band.upper - band.fit)
        if model.has_secondary_mode:
            band = extend_to_secondary_mode(band, self._find_secondary_mode(), critical)
        latent_band = band.transform_values(self._to_response)
        if not model.can_predict_point_mass:
            return latent_band
        if model.adjustments and critical:
            margins = self._remove_level_error(margins)
        comparison = self._compare_values(band.fit, margins)
        mode = comparison.best_values
        if not critical:
            return Band(fit=mode, lower=mode, upper=mode)

        errors = self._compute_weight_errors(comparison, self._list_value_effects(comparison))
        is_plausible = comparison.find_plausible(errors, critical) & ~np.isnan(comparison.values)
        lower_limits = comparison.values.copy()
        upper_limits = comparison.values.copy()
        if not self.support.is_discrete:
            lower_limits[LATENT_MODE_INDEX] = latent_band.lower
            upper_limits[LATENT_MODE_INDEX] = latent_band.upper
        lower = np.where(is_plausible, lower_limits, np.inf).min(axis=0)
        upper = np.where(is_plausible, upper_limits, -np.inf).max(axis=0)
        return Band(fit=mode, lower=np.minimum(lower, mode), upper=np.maximum(upper, mode))

    def differentiate_mode(self) -> list[Floats]:
        """Return the prediction's derivatives in the curve, and in each of `list_mode_surfaces`.

        A switch between two values is smoothed, as in `differentiate_switch`.
        """
        link = self.link
        latent_mode = self.rows.linear
        by_surfaces = []
        if self.model.has_secondary_mode:
            secondary = self._find_secondary_mode()
            jump = link.apply_inverse(latent_mode + secondary.offset) - link.apply_inverse(
                latent_mode
            )
            by_weight = differentiate_switch(secondary.log_ratio, secondary.log_ratio_error, jump)
            is_secondary = secondary.log_ratio > 0
            latent_mode = latent_mode + secondary.offset * is_secondary
            by_location = self._peak_scale * link.differentiate_inverse(latent_mode) * is_secondary
            by_surfaces = [by_weight, by_location]
        unclipped = link.apply_inverse(latent_mode)
        is_inside = self.support.clip_values(unclipped) == unclipped
        by_curve = link.differentiate_inverse(latent_mode) * is_inside
        if self.model.can_predict_point_mass:
            standard_error = self.rows.standard_error
            margins = Margins(lower=-standard_error, upper=standard_error)
            comparison = self._compare_values(latent_mode, margins)
            effects = self._list_value_effects(comparison)
            errors = self._compute_weight_errors(comparison, effects)
            by_linear, by_log_weights = comparison.compute_derivatives(errors, standard_error)
            is_latent_mode = (comparison.best_indices == LATENT_MODE_INDEX) & (
                not self.support.is_discrete
            )
            by_curve = np.where(is_latent_mode, by_curve, 0.0) + by_linear
            by_surfaces = [np.where(is_latent_mode, values, 0.0) for values in by_surfaces]
            by_surfaces += [
                by_log_weights[effect.candidate_index] * effect.derivative for effect in effects
            ]
        return [np.nan_to_num(derivative) for derivative in [by_curve, *by_surfaces]]

    def _to_response(self, linear: Floats) -> Floats:
        """Apply the inverse link, and clip the result to the floor and the cap."""
        return self.support.clip_values(self.link.apply_inverse(linear))

    def _find_secondary_mode(self) -> SecondaryMode:
        return self.model.shape.find_secondary_mode(
            frame=self.rows.frame,
            link=self.link,
            linear=self.rows.linear,
            scale=self._peak_scale,
            follow_up=self.model.follow_up,
        )

    def _remove_level_error(self, margins: Margins) -> Margins:
        """Remove from `margins` the error of the curve's level, for the adjusted values' share.

        The shape offsets that error, and the remainder is part of the errors of the adjustments.
        """
        adjusted_values = np.array(self.model.adjusted_values)[:, None]
        adjusted_share = self._distribution.pmf(adjusted_values).sum(axis=0)
        factor = np.sqrt((1 - self.rows.level_share * adjusted_share).clip(0))
        return Margins(lower=margins.lower * factor, upper=margins.upper * factor)

    def _compare_values(self, latent_mode: Floats, margins: Margins) -> ValueComparison:
        """Compare the values that may be the prediction; both arguments are on the link's scale.

        The candidates are, in order: those at or next to the latent mode, the special values, and
        the lattice values that may only be a limit of the band. For a continuous response, only
        the special values in `Support.piles` have weight.
        """
        support = self.support
        distribution = self._distribution
        special_values = distribution.special_values[:, None] + np.zeros(self.rows.frame.row_count)
        is_unidentified = np.isnan(self.rows.linear)
        if support.is_discrete:
            mode_values, limit_values = self._list_lattice_candidates(margins)
            latent_values = np.vstack([mode_values, limit_values])
            is_ordinary = ~np.isin(latent_values, distribution.special_values)
        else:
            mode_values = self._to_response(latent_mode)[None]
            latent_values = mode_values
            mode_weights = self._compute_mode_probability(latent_mode)[None]
            is_point_mass = np.isin(special_values, support.piles)
        mode_count = len(mode_values)

        def merge_candidates(latent: Floats, special: Floats) -> Floats:
            return np.vstack([latent[:mode_count], special, latent[mode_count:]])

        def compute_weights(shifted: ResponseDistribution) -> Floats:
            special_weights = np.where(is_unidentified, shifted.inflations, shifted.special_weights)
            if support.is_discrete:
                latent_weights = shifted.pmf(latent_values) * shifted.total_weight * is_ordinary
            else:
                latent_weights = mode_weights
                special_weights *= is_point_mass
            # Where the curve is not identified, a point mass needs odds over 1 to be selected.
            return merge_candidates(np.where(is_unidentified, 1.0, latent_weights), special_weights)

        return ValueComparison(
            values=merge_candidates(latent_values, special_values),
            weights=compute_weights(distribution),
            lower_weights=compute_weights(distribution.shift_mode(np.nan_to_num(margins.lower))),
            upper_weights=compute_weights(distribution.shift_mode(np.nan_to_num(margins.upper))),
            eligible_count=mode_count + len(special_values),
        )

    def _compute_mode_probability(self, latent_mode: Floats) -> Floats:
        """Return the latent probability within half a peak scale, or rounding step, of the mode."""
        support = self.support
        half_widths = np.array([[-0.5], [0.5]])
        if support.lattice and support.is_rounded:
            positions = support.lattice.get_positions(self.link.apply_inverse(latent_mode))
            ends = support.lattice.get_values(positions + half_widths)
        else:
            ends = self.link.apply_inverse(latent_mode + half_widths * self._peak_scale)
        # The probability beyond the floor or the cap belongs to that value.
        minimum, maximum = support.compute_inner_range()
        return np.ptp(self._distribution.latent.cdf(ends.clip(minimum, maximum)), axis=0)

    def _list_lattice_candidates(self, margins: Margins) -> tuple[Floats, Floats]:
        """Return the lattice values next to the two modes, and those at which a band may end."""
        lattice = self.support.lattice
        assert lattice is not None
        linear = self.rows.linear
        shape = self.model.shape.compute_shape(
            self.rows.frame,
            self.link,
            linear,
            self._peak_scale,
            is_known=self.model.has_shape_inputs,
        )
        background_offset = shape.background_location * self._peak_scale
        peak_mode, background_mode = self.link.apply_inverse(
            linear + np.outer([0, 1], background_offset)
        )
        mode_values = np.vstack(
            [
                lattice.round_values(peak_mode, NEIGHBOR_OFFSETS),
                lattice.round_values(background_mode),
            ]
        )
        changes = np.vstack([factor * margin for factor in MARGIN_FACTORS for margin in margins])
        limit_values = lattice.round_values(self.link.apply_inverse(linear + changes))
        return self.support.clip_values(mode_values), self.support.clip_values(limit_values)

    def _list_value_effects(self, comparison: ValueComparison) -> list[ValueEffect]:
        """Return the effect of each inflation, and then of each adjustment."""
        model = self.model
        distribution = self._distribution
        special_values = distribution.special_values.tolist()
        first_index = comparison.eligible_count - len(special_values)
        inflated_weights = distribution.inflations * distribution.adjustments
        inflated_shares = np.nan_to_num(
            inflated_weights / (distribution.special_weights + TINY), nan=1.0
        )
        effects = []
        for value, surface in zip(self.support.inflated, model.inflations, strict=True):
            index = special_values.index(value)
            effects.append(
                ValueEffect(surface, first_index + index, derivative=inflated_shares[index])
            )
        for value, surface in zip(model.adjusted_values, model.adjustments, strict=True):
            index = special_values.index(value)
            effects.append(
                ValueEffect(
                    surface, first_index + index, derivative=np.ones(distribution.row_count)
                )
            )
        return effects

    def _compute_weight_errors(
        self, comparison: ValueComparison, effects: list[ValueEffect]
    ) -> Floats:
        """Return the standard errors of the candidates' log weights, at a fixed curve."""
        variances = np.zeros(comparison.values.shape)
        for effect in effects:
            _, standard_error = effect.surface.predict_with_errors(self.rows.frame)
            variances[effect.candidate_index] += (effect.derivative * standard_error) ** 2
        return np.sqrt(variances)
