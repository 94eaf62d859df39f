"""Inverse-probability-of-censoring weights, and the effect of estimating them on the scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc
lazy from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from pymode.arrays import Floats, Ints, Mask, select_spaced_indices
from pymode.formula.dataset import Dataset
from pymode.formula.factors import FactorValues

SPLIT_SIGNIFICANCE_LEVEL = 0.1  # after a Bonferroni correction for the number of predictors
MIN_EVENTS_PER_STRATUM = 20
MAX_SPLIT_DEPTH = 4
MAX_TEST_ROWS = 20_000


@dataclass(frozen=True)
class Censoring:
    """Right censoring that is assumed independent of the response within each stratum.

    Attributes
    ----------
    time_ranks
        The rank of each row's time. An event ranks before a censoring at the same time.
    is_event
        Whether each row's response was observed.
    strata
        The code of each row's stratum.
    weights
        The sampling weights.
    """

    time_ranks: Ints
    is_event: Mask
    strata: Ints
    weights: Floats

    @classmethod
    def from_dataset(cls, data: Dataset, strata: Ints | None = None) -> Censoring:
        """Rank the rows by their response. Without `strata`, all rows form one stratum."""
        is_event = data.bounds.is_exact
        _, response_ranks = np.unique(data.response, return_inverse=True)
        return cls(
            time_ranks=2 * response_ranks + ~is_event,
            is_event=is_event,
            strata=np.zeros(len(data), dtype=np.intp) if strata is None else strata,
            weights=data.compute_case_weights(),
        )

    @cached_property
    def stratum_indices(self) -> list[Ints]:
        """For each stratum, the indices of its rows of positive weight, sorted by time."""
        order = np.lexsort((self.time_ranks, self.strata))
        order = order[self.weights[order] > 0]
        stratum_starts = np.flatnonzero(np.diff(self.strata[order])) + 1
        return np.split(order, stratum_starts)

    def compute_case_weights(self) -> Floats:
        """Return ``weight / G(time)`` for each event, and 0 for each censored row.

        G is the Kaplan-Meier estimate, within the row's stratum, of the probability of remaining
        uncensored.
        """
        uncensored_probability = np.ones(len(self.time_ranks))
        for row_indices in self.stratum_indices:
            is_censored = ~self.is_event[row_indices]
            if not is_censored.any():
                continue
            time_ranks = self.time_ranks[row_indices]
            frequencies = self.weights[row_indices] / self.weights[row_indices].min()
            with np.errstate(all="ignore"):  # only the unused standard errors raise warnings
                kaplan_meier = SurvfuncRight(time_ranks, is_censored, freq_weights=frequencies)
            step_indices = np.searchsorted(kaplan_meier.surv_times, time_ranks)
            uncensored_probability[row_indices] = np.r_[1.0, kaplan_meier.surv_prob][step_indices]
        return self.is_event * self.weights / uncensored_probability

    def compute_influence(self, scores: Floats) -> Floats:
        """Return each row's contribution to the total score through the Kaplan-Meier estimate.

        The contribution is the integral, against the row's censoring martingale, of the mean score
        of the rows at risk.

        Parameters
        ----------
        scores : ndarray of shape (row_count, column_count)
            The scores, already multiplied by the case weights.

        Returns
        -------
        ndarray of shape (row_count, column_count)
        """
        contributions = np.zeros_like(scores)
        for row_indices in self.stratum_indices:
            time_ranks = self.time_ranks[row_indices]
            weights = self.weights[row_indices]
            first_tied = np.searchsorted(time_ranks, time_ranks)
            last_tied = np.searchsorted(time_ranks, time_ranks, side="right") - 1
            weight_at_risk = np.cumsum(weights[::-1])[::-1][first_tied]
            score_at_risk = np.cumsum(scores[row_indices][::-1], axis=0)[::-1][first_tied]
            hazard = weights * ~self.is_event[row_indices] / weight_at_risk
            jumps = score_at_risk * hazard[:, None]
            compensator = np.cumsum(jumps / weight_at_risk[:, None], axis=0)[last_tied]
            contributions[row_indices] = jumps - weights[:, None] * compensator
        return contributions


class _Split(NamedTuple):
    """A division of some rows in two, and the p-value for equal censoring in both halves."""

    pvalue: float
    is_upper: Mask


def find_censoring_strata(
    censoring: Censoring, predictors: dict[str, FactorValues]
) -> tuple[Ints, list[str]]:
    """Split the rows recursively wherever censoring depends on a predictor, by a log-rank test.

    Parameters
    ----------
    censoring
        The rows, as one stratum.
    predictors
        The values of each predictor, by name.

    Returns
    -------
    strata : ndarray of shape (row_count,)
        The code of each row's stratum.
    names : list of str
        The predictors that were split on.
    """
    strata = np.zeros(len(censoring.time_ranks), dtype=np.intp)
    split_names = []
    pending = [(censoring.stratum_indices[0], 0)]
    while pending:
        row_indices, depth = pending.pop()
        splits = {
            name: _find_best_split(censoring, row_indices, values[row_indices])
            for name, values in predictors.items()
        }
        best_name = min(splits, key=lambda name: splits[name].pvalue, default=None)
        if best_name is None:
            continue
        pvalue, is_upper = splits[best_name]
        if pvalue * len(splits) < SPLIT_SIGNIFICANCE_LEVEL:
            strata[row_indices[is_upper]] = strata.max() + 1
            split_names.append(best_name)
            if depth + 1 < MAX_SPLIT_DEPTH:
                pending.append((row_indices[is_upper], depth + 1))
                pending.append((row_indices[~is_upper], depth + 1))
    return strata, list(dict.fromkeys(split_names))


def _find_best_split(censoring: Censoring, row_indices: Ints, values: FactorValues) -> _Split:
    """Return the most significant median split on a column of `values`; p is 1 if there is none."""
    is_event = censoring.is_event[row_indices]
    if isinstance(values, pd.Categorical):
        # Levels are ordered by their censoring rates, which costs a degree of freedom for each.
        level_counts = np.bincount(values.codes)
        censoring_rates = np.bincount(values.codes, ~is_event) / np.maximum(level_counts, 1)
        sort_keys = censoring_rates[values.codes][:, None]
        df = max(int(np.count_nonzero(level_counts)) - 1, 1)
    else:
        sort_keys = values
        df = 1
    best = _Split(pvalue=1.0, is_upper=is_event)
    test_indices = select_spaced_indices(len(row_indices), MAX_TEST_ROWS)
    is_censored = ~is_event[test_indices]
    if not is_censored.any():
        return best
    time_ranks = censoring.time_ranks[row_indices][test_indices]
    for sort_key in sort_keys.T:
        median = np.median(sort_key)
        # Ties at the median go to the side that gives the more even split.
        is_upper = min(sort_key > median, sort_key >= median, key=lambda m: abs(m.mean() - 0.5))
        if min(is_event[is_upper].sum(), is_event[~is_upper].sum()) < MIN_EVENTS_PER_STRATUM:
            continue
        try:
            statistic, _ = survdiff(time_ranks, is_censored, is_upper[test_indices])
        except np.linalg.LinAlgError:  # the halves are never at risk of censoring together
            continue
        pvalue = sort_keys.shape[1] * chdtrc(df, statistic)  # Bonferroni, over the columns
        if pvalue < best.pvalue:
            best = _Split(pvalue, is_upper)
    return best
