"""F tests of the null hypothesis that a smooth term or a random effect is zero."""

from dataclasses import dataclass

import numpy as np
from scipy.special import fdtrc

from pymode.arrays import Floats
from pymode.inference.covariance import TermTest
from pymode.inference.sandwich import Sandwich
from pymode.matrix import SymmetricMatrix, as_array, invert_information
from pymode.solver.marginal_likelihood import eliminate_other_columns, is_large_diagonal

MIN_SMOOTH_RANK = 3
# Directions whose information is below either tolerance are not tested.
RELATIVE_RANK_TOLERANCE = 1e-9
ABSOLUTE_RANK_TOLERANCE = 1e-14


@dataclass(frozen=True)
class TermTester:
    """Tests blocks of columns of a penalized weighted least-squares problem.

    The tested term is unpenalized, and the other terms are partialled out under their penalties.

    Attributes
    ----------
    information : SymmetricMatrix of shape (columns, columns)
        ``X' W X``.
    moments : ndarray of shape (columns,)
        ``X' W z``, for the working response z.
    penalty, column_edf : ndarray of shape (columns,)
        The diagonal penalty, and each column's effective degrees of freedom.
    sandwich
        The covariance of the coefficients and of the estimating equations.
    dispersion
        The variance of the score per unit of working weight.
    """

    information: SymmetricMatrix
    moments: Floats
    penalty: Floats
    column_edf: Floats
    sandwich: Sandwich
    dispersion: float

    def test_term(self, columns: slice, *, is_smooth: bool) -> TermTest:
        """Test a smooth term along its leading directions, or a random effect along all."""
        edf = float(self.column_edf[columns].sum())
        if is_large_diagonal(self.information[columns, columns]):
            return self._test_levels(columns, edf)
        max_rank = max(int(np.ceil(edf)) + 1, MIN_SMOOTH_RANK) if is_smooth else len(self.penalty)
        return self._test_leading_directions(columns, edf, max_rank)

    def _test_levels(self, columns: slice, edf: float) -> TermTest:
        """Test a block with diagonal information, in which each level is one direction."""
        level_information, level_scores = eliminate_other_columns(
            self.information, self.moments, self.penalty, columns
        )
        is_informed = level_information > 0
        squares = level_scores[is_informed] ** 2 / level_information[is_informed]
        statistic = float(squares.mean()) / self.dispersion / self.sandwich.design_effect
        return self._build_result(edf, statistic, rank=len(squares) - 1)

    def _test_leading_directions(self, columns: slice, edf: float, max_rank: int) -> TermTest:
        """Test the `max_rank` eigenvectors of the block with the largest partial information."""
        column_count = len(self.moments)
        nuisance = np.delete(np.arange(column_count), columns)
        nuisance_rows = self.information[nuisance]
        nuisance_inverse = invert_information(nuisance_rows[:, nuisance], self.penalty[nuisance])
        # ``X @ residualizer`` is the term's columns less their regression on the other columns.
        residualizer = np.eye(column_count, columns.stop - columns.start, -columns.start)
        residualizer[nuisance] = -(nuisance_inverse @ as_array(nuisance_rows[:, columns]))

        eigenvalues, eigenvectors = np.linalg.eigh(self.information[columns] @ residualizer)
        tolerance = max(RELATIVE_RANK_TOLERANCE * eigenvalues[-1], ABSOLUTE_RANK_TOLERANCE)
        rank = min(max_rank, int((eigenvalues > tolerance).sum()))
        if not rank:
            return TermTest(edf=edf)

        contrasts = residualizer @ eigenvectors[:, -rank:]
        score = self.moments @ contrasts
        # The signal that the penalty shrinks out of the other terms adds variance to this score.
        shrinkage_variance = (
            self.dispersion * contrasts[nuisance].T * self.penalty[nuisance]
        ) @ contrasts[nuisance]
        score_covariance = self.sandwich.project_meat(contrasts) + shrinkage_variance
        solved_score = np.linalg.lstsq(score_covariance, score, rcond=None)[0]
        statistic = max(float(score @ solved_score), 0.0) / rank
        return self._build_result(edf, statistic, rank)

    def _build_result(self, edf: float, statistic: float, rank: int) -> TermTest:
        pvalue = float(fdtrc(rank, self.sandwich.covariance.df, statistic))
        return TermTest(edf=edf, statistic=statistic, rank=rank, pvalue=pvalue)
