"""The distribution of an observed response: the latent one, with point masses at special values.

Special value k replaces a cell of latent probability ``p_k`` by a point mass of weight

    W_k = (p_k + inflation_k) * adjustment_k,

and all weights are divided by ``Z = 1 + sum(W_k - p_k)``.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.distribution.latent import LatentDistribution
from pymode.distribution.support import POSITION_TOLERANCE, Support

LEVEL_TOLERANCE = 1e-12  # for rounding error, when a level is compared with a jump of the cdf


@dataclass(frozen=True)
class ResponseDistribution:
    """The distribution at n rows. Arguments of the methods broadcast against them.

    Attributes
    ----------
    latent
        The distribution of the continuous latent response.
    support
        The values that can be observed, and the latent interval of each.
    special_values : ndarray of shape (K,)
        The floor, the cap and the inflated or adjusted values, in increasing order.
    inflations, adjustments : ndarray of shape (K, n)
        The odds that are added to each special value, and the factor on its weight.
    """

    latent: LatentDistribution
    support: Support
    special_values: Floats
    inflations: Floats
    adjustments: Floats

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.latent.linear)

    def take(self, rows: Ints | slice) -> ResponseDistribution:
        """Return the distribution of the selected `rows`."""
        return replace(
            self,
            latent=self.latent.take(rows),
            inflations=self.inflations[:, rows],
            adjustments=self.adjustments[:, rows],
        )

    def shift_mode(self, change: Floats | float) -> ResponseDistribution:
        """Return the distribution with `change` added to the linear predictor."""
        return replace(self, latent=self.latent._replace(linear=self.latent.linear + change))

    @cached_property
    def _cells(self) -> Floats:
        """The ends of the latent interval of each special value, (2, K)."""
        return self.support.compute_cells(self.special_values)

    @cached_property
    def _cell_levels(self) -> Floats:
        """The latent distribution function at both ends of each special cell, (2, K, n)."""
        return self.latent.cdf(self._cells[..., None])

    @cached_property
    def special_weights(self) -> Floats:
        """The weight W of each special value, (K, n)."""
        lower, upper = self._cell_levels
        return (upper - lower + self.inflations) * self.adjustments

    @cached_property
    def _excess(self) -> Floats:
        """The sum of ``W - p`` over the first 0, 1, ..., K special values, (K + 1, n)."""
        lower, upper = self._cell_levels
        return np.pad((self.special_weights - upper + lower).cumsum(axis=0), ((1, 0), (0, 0)))

    @property
    def total_weight(self) -> Floats:
        """The normalizer Z."""
        return 1 + self._excess[-1]

    def _match_special(self, values: Floats) -> tuple[Ints, Mask]:
        """Return the number of special values up to each value, and whether it is special."""
        tolerance = POSITION_TOLERANCE * self.support.lattice.step if self.support.lattice else 0.0
        counts = np.searchsorted(self.special_values, values + tolerance, "right")
        return counts, counts > np.searchsorted(self.special_values, values - tolerance)

    def _select_entries(self, table: Floats, indices: Ints) -> Floats:
        """Return each row's entry of `table`, which has a column for each row."""
        return table[indices, np.arange(self.row_count)]

    def is_point_mass(self, values: Floats) -> Mask:
        """Return a mask of the values that have a probability, and no density."""
        _, is_special = self._match_special(values)
        is_truncation_point = self.support.is_truncated & (values == self.support.floor)
        return (is_special & ~is_truncation_point) | self.support.is_discrete

    def pmf(self, values: Floats) -> Floats:
        """Return the probability of exactly each value."""
        support = self.support
        counts, is_special = self._match_special(values)
        weights_by_count = np.pad(self.special_weights, ((1, 0), (0, 0)))
        weights = self._select_entries(weights_by_count, counts) * is_special
        if support.lattice and support.is_discrete:
            lower, upper = map(self.latent.cdf, support.compute_cells(values))
            tolerance = POSITION_TOLERANCE * support.lattice.step
            is_possible = np.isclose(support.to_observed(values), values, rtol=0, atol=tolerance)
            weights = np.where(is_special, weights, (upper - lower) * is_possible)
        return np.where(np.isnan(values), np.nan, weights / self.total_weight)

    def pdf(self, values: Floats) -> Floats:
        """Return the density of the continuous part, which a discrete response does not have."""
        is_continuous = np.full(values.shape, not self.support.is_discrete)
        for lower, upper in self._cells.T:
            is_continuous &= ~((lower < values) & (values < upper))
        return self.latent.pdf(values) * is_continuous / self.total_weight

    def cdf(self, values: Floats) -> Floats:
        """Return the probability of at most each value."""
        support = self.support
        cuts = values
        if support.lattice and support.is_discrete:
            cuts = support.lattice.round_cut(values)
        counts, _ = self._match_special(values)
        # Within a special cell, the cut is the end that lies on the same side of its point mass.
        lower, upper = self._cells
        cuts = cuts.clip(np.r_[-np.inf, upper][counts], np.r_[lower, np.inf][counts])
        weights = self.latent.cdf(cuts) + self._select_entries(self._excess, counts)
        return (weights / self.total_weight).clip(0, 1)

    def compute_cdf_below(self, values: Floats) -> Floats:
        """Return the probability of less than each value."""
        return (self.cdf(values) - self.pmf(values)).clip(0, 1)

    def ppf(self, levels: Floats) -> Floats:
        """Return the smallest value at which `cdf` reaches each of `levels`."""
        targets = levels * self.total_weight
        lower_levels, upper_levels = self._cell_levels
        counts = np.zeros(targets.shape, dtype=np.intp)  # of the special values under the quantile
        for weight_up_to in upper_levels + self._excess[1:]:
            counts += weight_up_to < targets - LEVEL_TOLERANCE
        weights_below = lower_levels + self._excess[:-1]
        weights_below = np.pad(weights_below, ((0, 1), (0, 0)), constant_values=np.inf)
        latent_levels = targets - self._select_entries(self._excess, counts)
        # A level that equals a step of a discrete distribution belongs to the value under it.
        tolerance = LEVEL_TOLERANCE if self.support.is_discrete else 0.0
        latent_levels = np.where(levels < 1, latent_levels - tolerance, 1.0)
        values = self.support.to_observed(self.latent.ppf(latent_levels))
        is_special = targets > self._select_entries(weights_below, counts) + LEVEL_TOLERANCE
        values = np.where(is_special, np.r_[self.special_values, np.inf][counts], values)
        return np.where(np.isnan(targets + self.latent.linear), np.nan, values)
