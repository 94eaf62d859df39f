"""The records ``noise`` and ``calibration`` of format 5, behind the `Outcomes` protocol."""

from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.data.response import ResponseUnits
from pymode.distribution.response import ResponseDistribution
from pymode.distribution.support import Support
from pymode.formula.design import Design
from pymode.inference.estimate import Curve
from pymode.io.migrations.format5_calibration import ResidualCalibration
from pymode.io.migrations.format5_modes import compare_point_masses, select_highest_mode
from pymode.io.migrations.format5_noise import NoiseModel
from pymode.io.migrations.format5_predictive import LegacyPredictiveDistribution
from pymode.io.records.base import Record
from pymode.noise.band import Band
from pymode.noise.outcomes import CurveRows, Outcomes
from pymode.noise.scale import ScaleModel
from pymode.noise.surface import Surface
from pymode.solver.links import Link

MAX_ABS_Z = 9  # beyond this the normal density is negligible


@dataclass(frozen=True)
class LegacyOutcomes(Outcomes):
    """The model of the response about the curve, in a result of release 0.2.0 or earlier.

    Attributes
    ----------
    noise_record, calibration_record
        The records from which `noise` and `calibration` were read. They are written unchanged
        when the result is saved again.
    curve, units
        The fitted mode, and the units of the response.
    has_scale_inputs
        Whether the columns that a prediction of the mode requires also determine the scale.
    """

    noise_record: Record
    calibration_record: Record
    noise: NoiseModel
    calibration: ResidualCalibration
    curve: Curve
    units: ResponseUnits
    has_scale_inputs: bool

    @classmethod
    def from_record(
        cls, record: Record, design: Design, curve: Curve, link: Link
    ) -> LegacyOutcomes:
        """Read the model from the top-level `record` of a result."""
        return cls(
            noise_record=record["noise"],
            calibration_record=record["calibration"],
            noise=NoiseModel.from_record(record["noise"]),
            calibration=ResidualCalibration.from_record(record["calibration"]),
            curve=curve,
            units=ResponseUnits(
                center=curve.center, scale=curve.scale, slope=curve.slope, link=link
            ),
            has_scale_inputs=set(design.spread_inputs) <= set(design.inputs),
        )

    @property
    def scale(self) -> ScaleModel:
        """The model of the peak scale, on the link's scale."""
        return ScaleModel(
            log_scale=self.noise.log_scale,
            bounds=self.noise.log_scale_bounds,
            typical_scale=self.curve.scale * self.noise.peak_scale,
        )

    @property
    def support(self) -> Support:
        """The floor, the cap and the values of the point masses."""
        floor, cap = self.noise.clip_to_support(np.array([-np.inf, np.inf]))
        values = tuple(point_mass.value for point_mass in self.noise.point_masses)
        return Support(floor=floor, cap=cap, piles=values)

    @property
    def switches_mode(self) -> bool:
        """Whether the prediction may differ from the curve."""
        return bool(self.noise.point_masses)

    @property
    def alters_band(self) -> bool:
        """Whether a confidence band may differ from the curve's."""
        noise = self.noise
        return bool(noise.point_masses or noise.secondary_modes or noise.transitions)

    @property
    def mode_surfaces(self) -> list[Surface]:
        """The log odds of each point mass."""
        return [point_mass.weight_model.log_odds for point_mass in self.noise.point_masses]

    def select_mode(self, rows: CurveRows, band: Band, critical: float) -> Band:
        """Convert the curve's `band` on the link's scale to one for the most likely outcome."""
        return select_highest_mode(
            band=band,
            noise=self.noise,
            model_frame=rows.frame,
            curve=self.curve,
            units=self.units,
            critical_value=critical,
            has_scale_inputs=self.has_scale_inputs,
        )

    def differentiate_mode(self, rows: CurveRows) -> list[Floats]:
        """Return the prediction's derivatives in the curve, and in each of `mode_surfaces`.

        The jump to a point mass is smoothed by the normal density of its z statistic.
        """
        link = self.units.link
        curve_values = link.apply_inverse(rows.linear)
        point_mass_derivatives: list[Floats] = []
        for point_mass, z in compare_point_masses(rows.linear, self.noise, rows.frame, self.units):
            _, standard_errors = point_mass.weight_model.log_odds.predict_with_errors(rows.frame)
            density = np.exp(-(z.clip(-MAX_ABS_Z, MAX_ABS_Z) ** 2) / 2) / np.sqrt(2 * np.pi)
            jump = np.nan_to_num(point_mass.value - self.noise.clip_to_support(curve_values))
            # The point masses are compared in reverse order.
            point_mass_derivatives.insert(0, jump * density / standard_errors.clip(1e-150))
        zero_width_band = Band(fit=rows.linear, lower=rows.linear, upper=rows.linear)
        modes = self.select_mode(rows, zero_width_band, critical=0.0).fit
        curve_derivative = np.where(
            modes == curve_values, link.differentiate_inverse(rows.linear), 0.0
        )
        return [curve_derivative, *point_mass_derivatives]

    def compute_pile_probabilities(self, rows: CurveRows) -> Floats:
        """Return the probability of each point mass, of shape (point masses, rows)."""
        return self.noise.compute_point_mass_probabilities(rows.frame)

    def compute_limits(self, rows: CurveRows, alpha: float, mode: Floats) -> Floats:
        """Return the prediction interval, extended to contain `mode`, of shape (2, rows)."""
        limits = np.empty((2, len(mode)))
        for row_indices, distribution in self._group_by_distribution(rows):
            limits[:, row_indices] = distribution.compute_shortest_interval(alpha)
        return np.array([np.minimum(limits[0], mode), np.maximum(limits[1], mode)])

    def compute_density(self, rows: CurveRows, values: Floats) -> Floats:
        """Return the density without the point masses, of shape (values, rows)."""
        density = np.empty((len(values), rows.frame.row_count))
        for row_indices, distribution in self._group_by_distribution(rows):
            density[:, row_indices] = distribution.compute_density(values)
        return density

    def build_distribution(self, rows: CurveRows) -> ResponseDistribution:
        """Raise ValueError, because these releases fitted no distribution."""
        raise ValueError(
            "This result was saved by pymode 0.2.0 or earlier, which fitted no distribution. Fit "
            "it again, as with result.update()."
        )

    def _group_by_distribution(
        self, rows: CurveRows
    ) -> list[tuple[Ints, LegacyPredictiveDistribution]]:
        """Return groups of rows that share a distribution of the standardized residual."""
        # The held-out residuals come from fitted levels, so they omit the error at a new level.
        new_level_sd = np.hypot(rows.unseen_sd, rows.standard_error * (rows.unseen_sd > 0))
        residual_scale = self.curve.scale * self.noise.compute_relative_scale(rows.frame)
        groups = []
        for row_indices, calibration in self.calibration.add_noise(new_level_sd / residual_scale):
            distribution = LegacyPredictiveDistribution(
                calibration=calibration,
                noise=self.noise,
                link=self.units.link,
                model_frame=rows.frame.take(row_indices),
                linear_predictor=rows.linear[row_indices],
                residual_scale=residual_scale[row_indices],
            )
            groups.append((row_indices, distribution))
        return groups
