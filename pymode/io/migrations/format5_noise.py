"""The record ``noise`` of format 5: the noise's scale at each row, its peak and other modes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from pymode.arrays import Floats
from pymode.formula.model_frame import ModelFrame
from pymode.io.records.base import Record
from pymode.io.records.model import read_surface
from pymode.noise.surface import Surface

# The values of `PointMass.side` at the limits of the response. Any other point mass has 0.
FLOOR_SIDE = -1
CAP_SIDE = 1


class MixtureWeightModel(NamedTuple):
    """A logistic model of the probability p of a mixture component.

    The model is ``expit(log_odds) = label_noise + (1 - 2 label_noise) p``, which keeps the log odds
    finite where p is 0 or 1.
    """

    log_odds: Surface
    label_noise: float

    @classmethod
    def from_record(cls, record: Record) -> MixtureWeightModel:
        """Read the model from its record."""
        return cls(log_odds=read_surface(record["surface"]), label_noise=record["error"])

    def predict_probability(self, model_frame: ModelFrame) -> Floats:
        """Return p at each row."""
        noisy_probability = expit(self.log_odds(model_frame))
        return ((noisy_probability - self.label_noise) / (1 - 2 * self.label_noise)).clip(0, 1)

    def compute_z_statistic(self, model_frame: ModelFrame, threshold: Floats | float) -> Floats:
        """Return the z statistic for ``p > threshold`` at each row."""
        log_odds, standard_errors = self.log_odds.predict_with_errors(model_frame)
        threshold_log_odds = logit(self.label_noise + (1 - 2 * self.label_noise) * threshold)
        return (log_odds - threshold_log_odds) / (standard_errors + 1e-300)


class PointMass(NamedTuple):
    """A value of the response that has positive probability.

    Attributes
    ----------
    value
        The value, in the response's units.
    weight_model
        Its probability, given that the response equals no earlier point mass.
    side
        `FLOOR_SIDE`, `CAP_SIDE` or 0.
    is_tail
        Whether it is the clipped tail of the noise. The peak's height then counts its rows too.
    """

    value: float
    weight_model: MixtureWeightModel
    side: int
    is_tail: bool

    @classmethod
    def from_record(cls, record: Record) -> PointMass:
        """Read an item of ``piles``."""
        return cls(
            value=record["gate"]["value"],
            weight_model=MixtureWeightModel.from_record(record["gate"]),
            side=record["side"],
            is_tail=record["is_tail"],
        )


class SecondaryPeak(NamedTuple):
    """A second peak of the noise.

    Attributes
    ----------
    offset
        Its distance from the curve, on the standardized scale at a relative scale of 1.
    weight_model
        Its probability among the rows that are near either peak.
    """

    offset: float
    weight_model: MixtureWeightModel

    @classmethod
    def from_record(cls, record: Record) -> SecondaryPeak:
        """Read an item of ``rivals``."""
        return cls(offset=record["value"], weight_model=MixtureWeightModel.from_record(record))


class BranchTransition(NamedTuple):
    """An `interval` of a smooth term's predictor, over which the term moves between two values."""

    smooth_index: int
    interval: Floats
    branch_values: Floats

    @classmethod
    def from_record(cls, record: Record) -> BranchTransition:
        """Read an item of ``valleys``."""
        return cls(
            smooth_index=record["smooth"],
            interval=record["stretch"],
            branch_values=record["levels"],
        )


class NoiseModel(NamedTuple):
    """Noise of one shape, times the relative scale ``exp(clip(log_scale, *log_scale_bounds))``.

    Attributes
    ----------
    log_scale, log_scale_bounds
        The fitted log of the relative scale, and its limits.
    peak_scale, peak_density
        The half-width and the height of the shape's peak.
    rounding_step
        The spacing of the response's values if it is a count or a rating, and otherwise 0.
    max_tie_fraction
        Among the rows outside the point masses, the fraction that have the most frequent value.
    point_masses, secondary_modes
        The response's point masses, and the noise's other peaks.
    transitions
        The intervals over which a smooth term moves between two values.
    """

    log_scale: Surface
    log_scale_bounds: tuple[float, float]
    peak_scale: float
    peak_density: float
    rounding_step: float
    max_tie_fraction: float
    point_masses: tuple[PointMass, ...]
    secondary_modes: tuple[SecondaryPeak, ...]
    transitions: tuple[BranchTransition, ...]

    @classmethod
    def from_record(cls, record: Record) -> NoiseModel:
        """Read the record ``noise``."""
        return cls(
            log_scale=read_surface(record["spread"]),
            log_scale_bounds=record["bounds"],
            peak_scale=record["width"],
            peak_density=record["height"],
            rounding_step=record["step"],
            max_tie_fraction=record["commonest"],
            point_masses=tuple(PointMass.from_record(item) for item in record["piles"]),
            secondary_modes=tuple(SecondaryPeak.from_record(item) for item in record["rivals"]),
            transitions=tuple(BranchTransition.from_record(item) for item in record["valleys"]),
        )

    def compute_relative_scale(self, model_frame: ModelFrame) -> Floats:
        """Return the relative scale at each row."""
        return np.exp(self.log_scale(model_frame).clip(*self.log_scale_bounds))

    def clip_to_support(self, values: Floats) -> Floats:
        """Clip `values`, in the response's units, to any floor and cap."""
        limits = {point_mass.side: point_mass.value for point_mass in self.point_masses}
        return values.clip(limits.get(FLOOR_SIDE, -np.inf), limits.get(CAP_SIDE, np.inf))

    def compute_point_mass_probabilities(self, model_frame: ModelFrame) -> Floats:
        """Return the unconditional probabilities, of shape (point masses, rows)."""
        conditional = [
            point_mass.weight_model.predict_probability(model_frame)
            for point_mass in self.point_masses
        ]
        probabilities = np.array(conditional).reshape(-1, model_frame.row_count)
        probabilities[1:] *= np.cumprod(1 - probabilities[:-1], axis=0)
        return probabilities

    def compute_peak_probability(self, relative_scale: Floats | float) -> Floats | float:
        """Return the probability of the peak, given that the response is no point mass.

        It is that of the most likely value if the response is rounded, and otherwise that of being
        within ``peak_scale / 2`` of the mode.
        """
        if self.rounding_step:
            probability = self.peak_density * self.rounding_step / relative_scale
            return np.clip(probability, self.max_tie_fraction, 1.0)
        return max(self.peak_density * self.peak_scale, self.max_tie_fraction)
