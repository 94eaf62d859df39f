"""Which of several candidate values is the likeliest, and which are not significantly less so."""

from functools import cached_property

import numpy as np

from pymode.arrays import TINY, Floats, Mask
from pymode.distribution.secondary_mode import adjust_logit_error

ERROR_OFFSET = 1e-100  # added to a standard error that is a denominator
MAX_ABS_STATISTIC = 40  # the normal density underflows to 0 there


class ValueComparison:
    """A comparison of the probabilities of C candidate values, at each of n rows.

    Parameters
    ----------
    values : ndarray of shape (C, n)
        The candidates.
    weights : ndarray of shape (C, n)
        Their probabilities at the fitted linear predictor, up to a factor for each row.
    lower_weights, upper_weights : ndarray of shape (C, n)
        The same with the linear predictor moved down, and up, by some margin.
    eligible_count
        The number of leading candidates that may be the prediction.

    Attributes
    ----------
    best_indices : ndarray of shape (n,)
        The index of the likeliest eligible candidate.
    log_ratios : ndarray of shape (C, n)
        The log of each candidate's weight over that of the best.
    """

    def __init__(
        self,
        values: Floats,
        weights: Floats,
        lower_weights: Floats,
        upper_weights: Floats,
        eligible_count: int,
    ) -> None:
        self.values = values
        self.eligible_count = eligible_count
        self.best_indices = np.log(weights[:eligible_count].clip(TINY)).argmax(axis=0)
        self.log_ratios = self._compute_log_ratios(weights)
        self._lower_changes = self._compute_log_ratios(lower_weights) - self.log_ratios
        self._upper_changes = self._compute_log_ratios(upper_weights) - self.log_ratios

    def _select_best(self, array: Floats) -> Floats:
        """Reduce an array of shape (C, n) to the entries of the best candidates, (n,)."""
        return array[self.best_indices, np.arange(array.shape[-1])]

    def _compute_log_ratios(self, weights: Floats) -> Floats:
        log_weights = np.log(weights.clip(TINY))
        return log_weights - self._select_best(log_weights)

    @cached_property
    def best_values(self) -> Floats:
        """The likeliest value at each row."""
        return self._select_best(self.values)

    def _compute_ratio_errors(self, errors: Floats) -> Floats:
        """Return the standard errors of `log_ratios`, from those of the log weights."""
        wald_errors = np.hypot(errors, self._select_best(errors))
        return adjust_logit_error(
            log_odds=self.log_ratios, log_ratio=self.log_ratios, error=wald_errors
        )

    def find_plausible(self, errors: Floats, critical: float) -> Mask:
        """Return a mask of the candidates that are not significantly less likely than the best.

        `errors`, (C, n), are those of the log weights at a fixed linear predictor. The margins of
        the linear predictor must be `critical` standard errors.
        """
        latent_margins = np.maximum(self._lower_changes, self._upper_changes).clip(0)
        margins = np.hypot(latent_margins, critical * self._compute_ratio_errors(errors))
        return self.log_ratios >= -margins

    def compute_derivatives(self, errors: Floats, margin: Floats) -> tuple[Floats, Floats]:
        """Return the derivatives of the best value in the linear predictor and in each log weight.

        `errors` are as in `find_plausible`. The linear predictor's `margin` must be one standard
        error. The results have the shapes (n,) and (C, n).
        """
        changes = (self._upper_changes - self._lower_changes) / 2
        ratio_errors = np.hypot(changes, self._compute_ratio_errors(errors))
        jumps = np.nan_to_num(self.values - self.best_values)
        by_ratio = jumps * differentiate_switch(self.log_ratios, ratio_errors)
        is_best = np.arange(len(by_ratio))[:, None] == self.best_indices
        by_linear = (by_ratio * changes).sum(axis=0) / (margin + ERROR_OFFSET)
        return by_linear, by_ratio - is_best * by_ratio.sum(axis=0)


def differentiate_switch(log_ratio: Floats, error: Floats, jump: Floats | float = 1.0) -> Floats:
    """Return the derivative in `log_ratio` of ``jump * Phi(log_ratio / error)``.

    A prediction changes by `jump` where `log_ratio` passes 0. That switch is as uncertain as the
    ratio, so it is smoothed on the scale of the ratio's standard `error`.
    """
    error = error + ERROR_OFFSET
    statistics = (log_ratio / error).clip(-MAX_ABS_STATISTIC, MAX_ABS_STATISTIC)
    return jump * np.exp(-(statistics**2) / 2) / np.sqrt(2 * np.pi) / error
