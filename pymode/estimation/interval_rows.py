"""The likelihood of rows that may be censored, truncated, rounded or at a point mass.

With P the latent probability and ``e_k`` the odds of inflated value k, a set A has the weight

    W(A) = P(A) + sum of e_k over the inflated values in A.

A row in A, which delayed entry would have hidden in the interval T, contributes
``log W(A) - log W(not T)``. For an exact row the latent density replaces W(A).
"""

from functools import cached_property
from typing import NamedTuple, override

import numpy as np

from pymode.arrays import TINY, Floats, Ints, Mask
from pymode.data.intervals import Region
from pymode.distribution.conditional import (
    ConditionalDistribution,
    Parameter,
    Probability,
    compute_odds,
)
from pymode.distribution.rounding import MIN_PROBABILITY, compute_window_information
from pymode.estimation.chunks import Chunk
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.specification import FitState

LATENT_COUNT = len(Parameter)  # the predictors after these are the log odds of the point masses
WINDOW_REGIONS = (Region.BELOW, Region.INSIDE, Region.ABOVE)  # the order along an axis of regions
INSIDE_INDEX = WINDOW_REGIONS.index(Region.INSIDE)


class RowLikelihood(NamedTuple):
    """The log likelihood of n rows.

    Attributes
    ----------
    log_likelihood : ndarray of shape (n,)
        The log likelihood of each row.
    scores : ndarray of shape (predictors, n)
        Its derivative in each predictor.
    latent_share : ndarray of shape (n,)
        The posterior probability that the row is from the latent response, not a point mass.
    """

    log_likelihood: Floats
    scores: Floats
    latent_share: Floats


class InformationParts(NamedTuple):
    """The Fisher information, as the variance of the score between regions and within the window.

    Attributes
    ----------
    probabilities, scores : ndarray of shape (3, n) and (parameters, 3, n)
        Those of the regions below, inside and above the window, without the point masses inside.
    mass_probabilities : ndarray of shape (K, n)
        Those of the point masses inside, each of which has a score of 1 in its own log odds.
    mean_scores : ndarray of shape (parameters, n)
        The mean of the scores, before the normalizer's part is subtracted.
    window_information, group_indices, window_weights
        The result of `compute_window_information`, and its factor at each row.
    """

    probabilities: Floats
    scores: Floats
    mass_probabilities: Floats
    mean_scores: Floats
    window_information: Floats
    group_indices: Ints
    window_weights: Floats


class IntervalEvaluation(RowEvaluation):
    """A state's distribution at the rows of a chunk that has `Intervals`.

    Attributes
    ----------
    odds : ndarray of shape (K, n)
        The odds of each point mass.
    bounds : ndarray of shape (2, n)
        The ends of each row's interval, as standardized residuals.
    """

    def __init__(self, state: FitState, chunk: Chunk) -> None:
        super().__init__(state, chunk)
        assert chunk.prepared.intervals is not None
        self.intervals = chunk.prepared.intervals
        log_odds = [
            np.broadcast_to(predictor, self.mode.shape)
            for predictor in self.predictors[LATENT_COUNT:]
        ]
        self.odds = compute_odds(np.reshape(log_odds, (-1, len(self.mode))))
        self.bounds = self.standardize_values(self.intervals.bounds)

    @cached_property
    def truncation(self) -> Floats:
        """The standardized residuals between which each row would be absent, (2, n)."""
        truncation = self.intervals.truncation
        if truncation is None:
            truncation = np.full((2, len(self.mode)), -np.inf)
        return self.standardize_values(truncation)

    @cached_property
    def truncated_probability(self) -> Probability:
        """The latent probability of each row's `truncation`, (n,)."""
        return _evaluate_interval(self.distribution, self.truncation)

    def _select_distribution(self, row_indices: Ints) -> ConditionalDistribution:
        return ConditionalDistribution(self.distribution.shape.take(row_indices))

    def _evaluate_latent(self) -> Probability:
        """Return the latent probability of each row's interval, or its density."""
        intervals = self.intervals
        value = np.zeros(len(self.mode))
        gradient = np.zeros((LATENT_COUNT, len(value)))
        indices = np.flatnonzero(intervals.is_exact)
        if len(indices):
            exact = self._select_distribution(indices).evaluate_residuals(self.bounds[0, indices])
            value[indices] = exact.density / self.scale[indices]
            gradient[:, indices] = exact.scores * value[indices]
        is_interval = ~intervals.is_exact & (intervals.bounds[0] < intervals.bounds[1])
        indices = np.flatnonzero(is_interval)
        if len(indices):
            inside = _evaluate_interval(self._select_distribution(indices), self.bounds[:, indices])
            value[indices] = inside.value
            gradient[:, indices] = inside.gradient
        return Probability(value, gradient)

    @cached_property
    def _likelihood(self) -> RowLikelihood:
        intervals = self.intervals
        latent = self._evaluate_latent()
        # The numerator is the weight of the row's own interval.
        row_odds = self.odds * intervals.contains
        weight = latent.value + row_odds.sum(axis=0) + MIN_PROBABILITY * ~intervals.is_exact + TINY
        scores = np.vstack([latent.gradient, row_odds]) / weight
        # The denominator is the weight of all values that delayed entry does not hide.
        observable_odds = self.odds * (intervals.regions != Region.TRUNCATED)
        total = 1 + observable_odds.sum(axis=0)
        if intervals.truncation is not None:
            truncated = self.truncated_probability
            total += MIN_PROBABILITY - truncated.value
            scores[:LATENT_COUNT] += truncated.gradient / total
        scores[LATENT_COUNT:] -= observable_odds / total
        scores[Parameter.MODE] /= self.scale
        return RowLikelihood(
            log_likelihood=np.log(weight / total), scores=scores, latent_share=latent.value / weight
        )

    @property
    @override
    def log_likelihood(self) -> Floats:
        return self._likelihood.log_likelihood

    @property
    @override
    def latent_weights(self) -> Floats:
        if not len(self.odds):
            return self.weights
        return self.weights * self._likelihood.latent_share

    @property
    @override
    def is_resolved(self) -> Mask:
        return self.intervals.is_resolved

    @override
    def compute_score(self, parameter: int) -> Floats:
        return self._likelihood.scores[parameter]

    @cached_property
    def _window(self) -> Floats:
        """The ends of each row's window as standardized residuals, at or above its entry."""
        return np.maximum(self.standardize_values(self.intervals.window), self.truncation[1])

    @cached_property
    def latent_regions(self) -> Probability:
        """The latent probabilities below, inside and above each row's window, (3, n)."""
        cumulative = self.distribution.evaluate_cumulative(self._window)
        value = np.pad(cumulative.value, ((1, 1), (0, 0)), constant_values=((0.0, 1.0), (0.0, 0.0)))
        gradient = np.pad(cumulative.gradient, ((0, 0), (1, 1), (0, 0)))
        if self.intervals.truncation is not None:  # it lies below the window
            value[0] = self.truncated_probability.value
            gradient[:, 0] = self.truncated_probability.gradient
        return Probability(value, gradient).compute_differences(axis=-2)

    @cached_property
    def _information(self) -> InformationParts:
        intervals = self.intervals
        latent = self.latent_regions
        region_codes = np.array(WINDOW_REGIONS)[:, None]
        odds = self.odds[:, None] * (intervals.regions[:, None] == region_codes)  # (K, 3, n)
        # A point mass inside the window is observed as itself, so it is a cell of its own.
        inside_odds = odds[:, INSIDE_INDEX].copy()
        odds[:, INSIDE_INDEX] = 0.0
        weights = latent.value + odds.sum(axis=0) + MIN_PROBABILITY
        total = weights.sum(axis=0) + inside_odds.sum(axis=0)
        gradient = np.vstack([latent.gradient, odds])
        mean_scores = gradient.sum(axis=1) / total
        mean_scores[LATENT_COUNT:] += inside_odds / total

        window_information, group_indices = compute_window_information(
            shape=self.distribution.shape,
            window=self._window,
            step=intervals.step / (self.unit * self.scale),
            origin=np.where(np.isfinite(intervals.bounds[0]), self.bounds[0], self.bounds[1]),
            weights=self.weights,
        )
        # The latent rows that round to a point mass cannot be distinguished from it. This is an
        # unbiased estimate of the information that is lost.
        share = self._likelihood.latent_share
        is_at_point_mass = (intervals.contains * (inside_odds > 0)).any(axis=0)
        lost_weights = is_at_point_mass * share * (1 - share)
        return InformationParts(
            probabilities=weights / total,
            scores=gradient / weights,
            mass_probabilities=inside_odds / total,
            mean_scores=mean_scores,
            window_information=window_information,
            group_indices=group_indices,
            window_weights=(latent.value[INSIDE_INDEX] / total - lost_weights).clip(0),
        )

    def compute_information(self, first: int, second: int) -> Floats:
        """Return each row's Fisher information for a pair of predictors."""
        parts = self._information
        information = np.einsum(
            "ci,ci,ci->i", parts.probabilities, parts.scores[first], parts.scores[second]
        )
        information -= parts.mean_scores[first] * parts.mean_scores[second]
        if max(first, second) < LATENT_COUNT:
            within = parts.window_information[parts.group_indices, first, second]
            information += parts.window_weights * within
        elif first == second:
            information += parts.mass_probabilities[first - LATENT_COUNT]
        if first == second:
            information = information.clip(0)
        return self._divide_by_scale(information, first, second)


def _evaluate_interval(distribution: ConditionalDistribution, ends: Floats) -> Probability:
    """Return the probability between standardized residuals `ends`, of shape (2, n)."""
    inside = distribution.evaluate_cumulative(ends).compute_differences(axis=-2)
    return Probability(value=inside.value[0], gradient=inside.gradient[:, 0])


def evaluate_rows(state: FitState, chunk: Chunk) -> RowEvaluation:
    """Return the distribution of `state` at the rows of `chunk`."""
    if chunk.prepared.intervals is None:
        return RowEvaluation(state, chunk)
    return IntervalEvaluation(state, chunk)
