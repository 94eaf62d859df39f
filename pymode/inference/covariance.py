"""The uncertainty of a fit: its covariance and term tests, and random draws from a covariance."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.matrix import FactoredMatrix, SymmetricMatrix


class Covariance(NamedTuple):
    """The covariance of the mode's coefficients, on the standardized scale.

    Attributes
    ----------
    total : SymmetricMatrix of shape (columns, columns)
        The covariance that intervals and tests use. It includes the smoothing bias.
    sampling : SymmetricMatrix of shape (columns, columns)
        The part of `total` that resampling the rows reproduces.
    df : float
        The degrees of freedom of the reference t distribution.
    """

    total: SymmetricMatrix
    sampling: SymmetricMatrix
    df: float


class TermTest(NamedTuple):
    """An F test of the null hypothesis that a smooth term or a random effect is zero.

    Attributes
    ----------
    edf
        The term's effective degrees of freedom.
    statistic, pvalue
        The F statistic and its p-value; NaN if the term has no testable direction.
    rank
        The numerator degrees of freedom, which is the number of directions tested.
    """

    edf: float
    statistic: float = np.nan
    rank: int = 0
    pvalue: float = np.nan


def draw_multivariate_normal(
    covariance: SymmetricMatrix, count: int, rng: np.random.Generator
) -> Floats:
    """Draw from N(0, `covariance`), with shape (count, columns).

    Negative eigenvalues of `covariance` are treated as zero.
    """
    if isinstance(covariance, FactoredMatrix):
        sparse_draws = rng.standard_normal((covariance.sparse_factor.shape[1], count))
        dense_draws = rng.standard_normal((covariance.dense_factor.shape[1], count))
        return (covariance.sparse_factor @ sparse_draws + covariance.dense_factor @ dense_draws).T
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    root = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ eigenvectors.T
    return rng.standard_normal((count, len(eigenvalues))) @ root


def draw_t_multipliers(df: float, count: int, rng: np.random.Generator) -> Floats:
    """Draw multipliers that turn normal draws into t draws with `df` degrees of freedom.

    The result has shape (count, 1).
    """
    return np.sqrt(df / rng.chisquare(df, (count, 1)))
