"""The record ``calibration`` of format 5: the distribution of the held-out residuals.

Each residual is divided by the relative scale at its row. The pooled residuals are cut at fixed
quantiles, and logistic models let the probability beyond each cut depend on the predictors, as in a
continuation-ratio model (Agresti 2010). Between two cuts, every row has the pooled shape.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymode.arrays import Floats, Ints, generate_golden_sequence
from pymode.formula.model_frame import ModelFrame
from pymode.io.migrations.format5_noise import MixtureWeightModel
from pymode.io.records.base import Record, convert_optional

QUANTILE_COUNT = 2_000
# The pooled probability beyond each cut, on either side of the median.
TAIL_PROBABILITIES = np.array([0.5, 0.2, 0.07, 0.025])
# The pooled cumulative probability at each cut, between 0 and 1.
CUT_LEVELS = np.r_[0, TAIL_PROBABILITIES[::-1], 1 - TAIL_PROBABILITIES[1:], 1]
# The pooled probability of being beyond each cut of a tail, given being beyond the previous one.
TAIL_RATIOS = [outer / inner for inner, outer in pairwise(TAIL_PROBABILITIES)]
# The same for every cut, in the saved order: above the median, the lower tail, the upper tail.
POOLED_RATIOS = [0.5, *TAIL_RATIOS, *TAIL_RATIOS]
MIN_RATIO = 0.01
MAX_RATIO = 0.99
BINS_PER_LOG_SD = 20


class ResidualCalibration(NamedTuple):
    """The distribution of a new row's standardized residual.

    Attributes
    ----------
    residuals, weights
        The pooled residuals or their quantiles, and the weight of each.
    effective_sample_size
        That of the rows from which they came.
    tail_split_count
        A prediction interval is the shortest of this many divisions of alpha between the tails.
    cut_models
        For each of `POOLED_RATIOS`, a model of that ratio, or None if it is constant. The tuple
        may be empty if all are constant.
    """

    residuals: Floats
    weights: Floats
    effective_sample_size: float
    tail_split_count: int
    cut_models: tuple[MixtureWeightModel | None, ...]

    @classmethod
    def from_record(cls, record: Record) -> ResidualCalibration:
        """Read the record ``calibration``."""
        return cls(
            residuals=record["residuals"],
            weights=record["weights"],
            effective_sample_size=record["rows"],
            tail_split_count=record["splits"],
            cut_models=tuple(
                convert_optional(MixtureWeightModel.from_record, item) for item in record["gates"]
            ),
        )

    def compute_pooled_quantiles(self, levels: Floats) -> Floats:
        """Return the weighted quantiles of `residuals` at the probabilities `levels`."""
        order = np.argsort(self.residuals)
        weight_below = np.cumsum(self.weights[order]) - self.weights[order]
        return np.interp(levels, weight_below / weight_below[-1], self.residuals[order])

    def compute_cut_cdf(self, model_frame: ModelFrame) -> Floats:
        """Return each row's probability below each cut, of shape (len(CUT_LEVELS), rows)."""
        ratios = []
        cut_models = self.cut_models or (None,) * len(POOLED_RATIOS)
        for model, pooled_ratio in zip(cut_models, POOLED_RATIOS, strict=True):
            if model is None:
                ratios.append(np.full(model_frame.row_count, pooled_ratio))
            else:
                ratios.append(model.predict_probability(model_frame).clip(MIN_RATIO, MAX_RATIO))
        above_median, *tail_ratios = ratios
        lower_ratios = tail_ratios[: len(TAIL_RATIOS)]
        upper_ratios = tail_ratios[len(TAIL_RATIOS) :]
        beyond_range = 0 * above_median
        below = np.cumprod([1 - above_median, *lower_ratios, beyond_range], axis=0)
        above = np.cumprod([above_median, *upper_ratios, beyond_range], axis=0)
        return np.vstack([below[::-1], 1 - above[1:]])

    def add_noise(self, noise_sd: Floats) -> Iterator[tuple[Ints, ResidualCalibration]]:
        """Yield row indices, and the distribution with normal noise of about their `noise_sd`.

        Rows are grouped by rounding ``log(noise_sd)``.
        """
        log_sd = np.log(np.maximum(noise_sd, 1e-300))
        rounded_log_sd = np.round(BINS_PER_LOG_SD * log_sd) / BINS_PER_LOG_SD
        for group_log_sd in np.unique(rounded_log_sd):
            row_indices = np.flatnonzero(rounded_log_sd == group_log_sd)
            if not noise_sd[row_indices].any():
                yield row_indices, self
                continue
            # Normal quantiles in a low-discrepancy order act as independent noise.
            ranks = np.argsort(np.argsort(generate_golden_sequence(QUANTILE_COUNT)))
            noise = np.exp(group_log_sd) * ndtri((ranks + 0.5) / QUANTILE_COUNT)
            yield row_indices, self._replace(residuals=self.residuals + noise, cut_models=())
