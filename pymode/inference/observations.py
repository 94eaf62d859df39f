"""Observed responses under a fit's distribution: their likelihood and their quantile levels."""

from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.distribution.response import ResponseDistribution
from pymode.formula.dataset import read_bounds
from pymode.formula.frames import Table
from pymode.formula.survival import Bounds
from pymode.inference.fitted import FittedModel
from pymode.inference.prediction_rows import PredictionRows

MIN_PROBABILITY = 1e-16  # the precision of a difference of the distribution function
MIN_DENSITY = 1e-300


class _CdfValues(NamedTuple):
    """The distribution function at each row's entry time and at both ends of its response.

    For an exact response, `lower` is the limit from the left.
    """

    entry: Floats
    lower: Floats
    upper: Floats


class Observations(NamedTuple):
    """The rows of a table that have all predictors, and their responses (NaN if missing)."""

    fit: FittedModel
    rows: PredictionRows
    bounds: Bounds

    @classmethod
    def from_table(
        cls, fit: FittedModel, new: Any, argument: str = "new", all_columns: bool = True
    ) -> Observations:
        """Read the predictors and the response of `new`, or of the fitted rows if it is None.

        `argument` and `all_columns` are as in `ModelEvaluator.build_rows`.
        """
        rows = fit.evaluator.build_rows(new, argument, all_columns=all_columns)
        if new is None:
            return cls(fit=fit, rows=rows, bounds=fit.training.data.bounds)
        bounds = _read_response_bounds(fit, Table(new, argument))
        return cls(fit=fit, rows=rows, bounds=bounds.take(np.flatnonzero(rows.is_complete)))

    def build_distribution(self) -> ResponseDistribution:
        """Return the fitted distribution at the rows."""
        curve_rows = self.fit.evaluator.compute_curve_rows(self.rows)
        return self.fit.response_model.outcomes.build_distribution(curve_rows)

    def compute_log_likelihood(self) -> Floats:
        """Return each row's log density or, at a point mass or in an interval, log probability."""
        distribution = self.build_distribution()
        cdf_values = self._evaluate_cdf(distribution)
        values = distribution.support.clip_values(self.bounds.lower)
        likelihood = np.where(
            self.bounds.is_exact & ~distribution.is_point_mass(values),
            distribution.pdf(values).clip(MIN_DENSITY),
            (cdf_values.upper - cdf_values.lower).clip(MIN_PROBABILITY),
        )
        likelihood /= (1 - cdf_values.entry).clip(MIN_PROBABILITY)
        # A point mass has a probability even where the curve is not identified.
        is_unidentified = np.isnan(distribution.latent.linear)
        if is_unidentified.any() and (point_masses := distribution.support.piles):
            curve_rows = self.fit.evaluator.compute_curve_rows(self.rows)
            probabilities = self.fit.response_model.outcomes.compute_pile_probabilities(curve_rows)
            for point_mass, probability in zip(point_masses, probabilities, strict=True):
                is_replaced = is_unidentified & (values == point_mass)
                likelihood = np.where(is_replaced, probability, likelihood)
        return np.log(likelihood)

    def draw_levels(self, rng: np.random.Generator, condition_on_entry: bool = True) -> Floats:
        """Draw each row's randomized quantile level, uniformly over its response's CDF interval.

        With `condition_on_entry`, levels refer to the distribution truncated at the entry time.
        """
        cdf_values = self._evaluate_cdf(self.build_distribution())
        uniforms = rng.random(len(cdf_values.lower))
        levels = cdf_values.lower + uniforms * (cdf_values.upper - cdf_values.lower)
        if condition_on_entry:
            levels = (levels - cdf_values.entry) / (1 - cdf_values.entry).clip(MIN_PROBABILITY)
        return levels.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)

    def _evaluate_cdf(self, distribution: ResponseDistribution) -> _CdfValues:
        bounds = self.bounds
        values = distribution.support.clip_values(bounds.lower)
        lower = np.where(
            bounds.is_exact, distribution.compute_cdf_below(values), distribution.cdf(bounds.lower)
        )
        upper = distribution.cdf(np.where(bounds.is_exact, values, bounds.upper))
        # ``0 * lower`` keeps NaN where the response is missing or the curve is not identified.
        entry = 0 * lower if bounds.entry is None else distribution.cdf(bounds.entry)
        return _CdfValues(entry=entry, lower=lower, upper=upper)


def _read_response_bounds(fit: FittedModel, table: Table) -> Bounds:
    """Return the response's bounds at every row of `table`, with NaN where it is missing."""
    design = fit.design
    columns = {name: table.get_column(name) for name in design.response.columns}
    if "event" in fit.role_names:
        columns["event="] = table.get_column(fit.role_names["event"] or "event")
    frame, is_complete = design.select_complete_rows(columns)
    if not is_complete.any():
        return Bounds(lower=np.full(len(table), np.nan), upper=np.full(len(table), np.nan))

    def pad_with_nan(values: Floats) -> Floats:
        padded = np.full(len(table), np.nan)
        padded[is_complete] = values
        return padded

    bounds = read_bounds(design, frame, design.evaluate_response(frame), frame.get("event="))
    return Bounds(
        lower=pad_with_nan(bounds.lower),
        upper=pad_with_nan(bounds.upper),
        entry=None if bounds.entry is None else pad_with_nan(bounds.entry),
    )
