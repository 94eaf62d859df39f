"""Rows as intervals of the latent response. Censoring, limits and rounding are resolved here."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.data.response import ResponseUnits
from pymode.distribution.support import Support
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.formula.survival import Bounds

MIN_WIDTH = 1e-6  # on the standardized response; a narrower interval is an exact value
HALF_WIDTHS = np.array([[-0.5], [0.5]])  # from the center of a unit interval to its two ends


class Region(IntEnum):
    """Where a value lies relative to a row's window; `TRUNCATED` is at or below its entry."""

    TRUNCATED = 0
    BELOW = 1
    INSIDE = 2
    ABOVE = 3


class Intervals(NamedTuple):
    """The observations of n rows on the standardized response, with K inflated values.

    Attributes
    ----------
    bounds : ndarray of shape (2, n)
        The interval of the latent response. It is empty at a point mass that no latent value gives.
    is_exact : ndarray of shape (n,)
        The rows that contribute a density.
    truncation : ndarray of shape (2, n) or None
        The interval in which the row would have been absent from the data. It ends at the entry.
    contains : ndarray of shape (K, n)
        Whether the row may be at each inflated value.
    window : ndarray of shape (2, n)
        The range in which the response would not have been censored. `window`, `step` and
        `regions` determine the Fisher information.
    step : ndarray of shape (n,)
        The rounding step within the window, near the row's own value.
    regions : ndarray of shape (K, n)
        The `Region` of each inflated value.
    """

    bounds: Floats
    is_exact: Mask
    truncation: Floats | None
    contains: Mask
    window: Floats
    step: Floats
    regions: Ints

    @property
    def is_resolved(self) -> Mask:
        """The rows that are exact or in a finite interval, and cannot be at a point mass."""
        return np.isfinite(self.bounds).all(axis=0) & ~self.contains.any(axis=0)

    def take(self, rows: Ints) -> Intervals:
        """Return the intervals of the selected `rows`."""
        return Intervals._make(None if field is None else field[..., rows] for field in self)


class CensoringCurve(NamedTuple):
    """The Kaplan-Meier estimate of the probability that follow-up lasts beyond each of `times`."""

    times: Floats
    survival: Floats

    @classmethod
    def from_rows(cls, times: Floats, is_censored: Mask, weights: Floats) -> CensoringCurve:
        """Estimate the curve from weighted rows; at tied times, events precede censorings."""
        order = np.lexsort((is_censored, times))
        at_risk = weights[order][::-1].cumsum()[::-1]
        is_censored = is_censored[order]
        hazards = (weights[order] / at_risk)[is_censored]
        return cls(times=times[order][is_censored], survival=np.cumprod(1 - hazards))

    def predict_median_censoring_time(self, times: Floats) -> Floats:
        """Return the median censoring time, given that it is not before each of `times`.

        It is infinite where the curve never falls to half its value at that time.
        """
        survival = np.r_[1.0, self.survival][np.searchsorted(self.times, times)]
        median_indices = np.searchsorted(-self.survival, -survival / 2)
        return np.r_[self.times, np.inf][median_indices].clip(times)


class ObservationScheme(NamedTuple):
    """Converts any rows of a dataset to `Intervals`, with quantities estimated from a sample.

    Attributes
    ----------
    support
        The values that the response can take.
    units
        The map between the response and its standardized values.
    left_curve, right_curve
        The distribution of each kind of censoring; the first is that of the negated response.
    typical_width
        The median width of the intervals that are finite, in the response's units.
    is_inestimable
        Returns a mask of the rows whose mode no uncensored row informs.
    """

    support: Support
    units: ResponseUnits
    left_curve: CensoringCurve
    right_curve: CensoringCurve
    typical_width: float
    is_inestimable: Callable[[ModelFrame], Mask] | None

    @classmethod
    def from_sample(
        cls,
        data: Dataset,
        weights: Floats,
        support: Support,
        units: ResponseUnits,
        is_inestimable: Callable[[ModelFrame], Mask] | None,
    ) -> ObservationScheme:
        """Estimate the scheme from the rows of `data` that have positive weight."""
        is_used = weights > 0
        bounds = data.bounds.take(is_used)
        times = data.response[is_used]
        widths = (bounds.upper - bounds.lower)[~bounds.is_one_sided]
        return cls(
            support=support,
            units=units,
            left_curve=CensoringCurve.from_rows(-times, np.isinf(bounds.lower), weights[is_used]),
            right_curve=CensoringCurve.from_rows(times, np.isinf(bounds.upper), weights[is_used]),
            typical_width=float(np.median(widths)) if len(widths) else np.inf,
            is_inestimable=is_inestimable,
        )

    def build_intervals(self, data: Dataset) -> tuple[Intervals, Mask]:
        """Return the intervals of a dataset's rows, and a mask of those that can be fitted."""
        support = self.support
        frame = data.model_frame
        declared = data.bounds
        values = support.clip_values(data.response)
        inflated = np.array(support.inflated)[:, None]
        contains = np.where(
            declared.is_exact,
            values == inflated,
            (declared.lower < inflated) & (inflated <= declared.upper),
        )
        cells = support.compute_cells(values)
        bounds = self._compute_bounds(declared, values, cells)
        window = self._find_window(declared, values)
        truncation = self._compute_truncation(declared)
        regions = self._assign_regions(inflated, window, truncation)

        step = self._measure_steps(data, values, cells)
        bounds = self.units.standardize_bounds(bounds, frame)
        if truncation is not None:
            truncation = self.units.standardize_bounds(truncation, frame)
        is_finite = np.isfinite(bounds).all(axis=0)
        is_narrow = np.diff(np.where(is_finite, bounds, 0.0), axis=0)[0] < MIN_WIDTH
        may_be_inflated = contains.any(axis=0)
        is_exact = is_finite & is_narrow & ~may_be_inflated
        is_used = (bounds[0] < bounds[1]) | is_exact
        if self.is_inestimable:
            is_unknown = self.is_inestimable(frame) & (may_be_inflated | declared.is_one_sided)
            bounds[:, is_unknown] = 0.0  # an empty interval
            is_used &= ~is_unknown
        intervals = Intervals(
            bounds=bounds,
            is_exact=is_exact,
            truncation=truncation,
            contains=contains,
            window=self.units.standardize_bounds(window, frame),
            step=step,
            regions=regions,
        )
        return intervals, is_used | may_be_inflated

    def _compute_bounds(self, declared: Bounds, values: Floats, cells: Floats) -> Floats:
        """Return each row's latent interval, (2, n): its censoring interval, cell or value."""
        support = self.support
        is_cell = support.is_rounded | np.isin(values, [*support.inflated, *support.limits])
        if support.is_truncated and not support.is_rounded:
            is_cell &= values > support.floor
        censored_bounds = self._round_cuts(np.array([declared.lower, declared.upper]))
        return np.where(declared.is_exact, np.where(is_cell, cells, values), censored_bounds)

    def _compute_truncation(self, declared: Bounds) -> Floats | None:
        """Return the latent interval that delayed entry hides, (2, n); None if there is none.

        For a duration it starts at the floor. If the probability below the floor were hidden too, a
        peak anywhere there would fit a decreasing density, and the mode would be unidentified.
        """
        if declared.entry is None:
            return None
        entry = self._round_cuts(declared.entry)
        start = self.support.compute_inner_range()[0] if self.support.is_truncated else -np.inf
        return np.array([np.full(len(entry), start), np.maximum(entry, start)])

    def _assign_regions(self, inflated: Floats, window: Floats, truncation: Floats | None) -> Ints:
        """Return the `Region` of each value in the column `inflated` at each row, (K, n)."""
        lower, upper = window
        regions = np.where(inflated > lower, Region.INSIDE, Region.BELOW)
        is_above = (inflated > upper.clip(lower)) | (inflated == self.support.cap)
        regions = np.where(is_above, Region.ABOVE, regions)
        if truncation is None:
            return regions
        return np.where(inflated > truncation[1], regions, Region.TRUNCATED)

    def _round_cuts(self, cuts: Floats) -> Floats:
        """Convert thresholds of the observed response to those of the latent one."""
        lattice = self.support.lattice
        return lattice.round_cut(cuts) if lattice and self.support.is_rounded else cuts

    def _find_window(self, declared: Bounds, values: Floats) -> Floats:
        """Return each row's censoring limits, (2, n): observed if it is censored, else imputed."""
        if np.isinf(self.typical_width):  # current status data: each row was inspected once
            lower = values
            upper = values
        else:
            imputed_lower = -self.left_curve.predict_median_censoring_time(-values)
            imputed_upper = self.right_curve.predict_median_censoring_time(values)
            lower = np.where(np.isinf(declared.lower), values, imputed_lower)
            upper = np.where(np.isinf(declared.upper), values, imputed_upper)
        lower, upper = self._round_cuts(np.array([lower, upper]))
        minimum, maximum = self.support.compute_inner_range()
        upper = np.minimum(upper, maximum)
        lower = np.minimum(np.maximum(lower, minimum), upper)
        return np.array([lower, upper])

    def _measure_steps(self, data: Dataset, values: Floats, cells: Floats) -> Floats:
        """Return the standardized width of each row's interval; at a limit, of the adjacent one."""
        declared = data.bounds
        support = self.support
        width = np.where(declared.is_one_sided, self.typical_width, declared.upper - declared.lower)
        ends = values + HALF_WIDTHS * np.nan_to_num(width, posinf=0.0)
        if support.lattice and support.is_rounded:
            at_floor, at_cap = np.isinf(cells) | np.equal.outer(self.units.link.limits, values)
            inward_offsets = at_floor.astype(float) - at_cap
            inner_values = support.lattice.round_values(values, inward_offsets)
            ends = np.where(
                width > 0, ends, support.lattice.round_values(inner_values, HALF_WIDTHS)
            )
        ends = self.units.standardize_bounds(ends, data.model_frame)
        return np.diff(np.where(np.isfinite(ends).all(axis=0), ends, 0.0), axis=0)[0]
