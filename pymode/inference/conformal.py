"""Split-conformal prediction intervals, from the nested intervals of the fitted distribution."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats

RANK_TOLERANCE = 1e-9  # keeps rounding error from lowering a rank that is exactly an integer


class ConformalCalibration(NamedTuple):
    """The conformity scores of held-out rows.

    A row's score is the largest alpha at which the model's prediction interval contains it.

    Attributes
    ----------
    by
        The column within whose levels the intervals are calibrated, or None for all rows together.
    levels
        The levels of that column; one placeholder if `by` is None.
    scores
        The sorted scores of each level.
    """

    by: str | None
    levels: list[Any]
    scores: list[Floats]

    @classmethod
    def from_scores(
        cls, scores: Floats, by: str | None, labels: pd.Series | None
    ) -> ConformalCalibration:
        """Group `scores` by `labels`. Rows with a missing score or label are dropped."""
        if labels is None:
            labels = pd.Series(np.zeros(len(scores), dtype=int))
        codes, levels = pd.factorize(labels.astype(object).mask(np.isnan(scores)))
        if not len(levels):
            raise ValueError(
                "data has no complete row to calibrate on. Pass rows that have the response and "
                "all predictors."
            )
        scores_by_level = [np.sort(scores[codes == code]) for code in range(len(levels))]
        return cls(by=by, levels=levels.tolist(), scores=scores_by_level)

    def adjust_alpha(self, alpha: float, labels: pd.Series | None) -> Floats:
        """Return for each label the nominal alpha at which the miscoverage is at most `alpha`.

        It is the ``floor(alpha (n + 1))``-th smallest of the level's n scores, or 0 if that rank
        is 0. A missing label gives NaN.
        """
        adjusted = np.zeros(len(self.scores))
        for code, level_scores in enumerate(self.scores):
            rank = int(alpha * (len(level_scores) + 1) + RANK_TOLERANCE)
            if rank:
                adjusted[code] = level_scores[rank - 1]
        if labels is None:
            return adjusted
        codes = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(labels, dtype=object))
        unknown_labels = labels[(codes < 0) & labels.notna()]
        if len(unknown_labels):
            raise ValueError(
                f"{self.by!r} has the level {unknown_labels.iloc[0]!r}, which is not in the data "
                "passed to calibrate(). Calibrate on rows of every level, or without by=."
            )
        return np.where(codes < 0, np.nan, adjusted[codes])
