"""The marginal likelihood of one penalized block of a weighted least-squares problem.

A ridge penalty ``lam * |b|^2`` is a normal prior on the block's coefficients b. The block's score
is then normal, with a covariance that one eigendecomposition diagonalizes for every lambda at once.

Throughout, `information` is ``X'WX``, `score` is ``X'Wz`` for the working response z, and `ridge`
has the lambda of each column. A 1-D `information` is the diagonal of a diagonal matrix.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from pymode.arrays import TINY, Floats
from pymode.control import CONTROL
from pymode.kernel_control import KERNEL_CONTROL
from pymode.matrix.symmetric_matrix import (
    SPARSE_THRESHOLD,
    SymmetricMatrix,
    as_array,
    compute_quadratic_forms,
    invert_information,
)

LAMBDA_GRID = np.logspace(-18, 6, 24 * 6 + 1)  # six values in each of 24 decades
INACTIVE_LAMBDA = 1e9  # the lambda of a term that is shrunk to zero
# Both are relative to the largest eigenvalue of the information. Less is lost in its rounding.
MIN_RELATIVE_EIGENVALUE = 1e-15
MIN_RELATIVE_LAMBDA = 1e-11
MIN_GAIN = 1e-3  # a floor, for a gain that is a divisor
RANK_TOLERANCE = 1e-9  # of an eigenvalue, relative to the trace of a block's information
MIN_VARIANCE_DF = 3.0  # keeps df / (df - 2) finite


class Evidence(NamedTuple):
    """A lambda, and its gain in log marginal likelihood over the model without the block."""

    lam: float
    gain: float


def _decompose_information(information: Floats, score: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvalues of `information`, and `score` in the basis of its eigenvectors."""
    if information.ndim == 1:
        is_positive = information > 0
        return information[is_positive], score[is_positive]
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return np.maximum(eigenvalues, 0.0), score @ eigenvectors


def optimize_ridge(
    information: Floats,
    score: Floats,
    dispersion: float,
    lam: float = np.nan,
    max_edf: float = np.inf,
) -> Evidence:
    """Maximize a block's marginal likelihood over lambda.

    With eigenvalues d of the information, and the score s in their basis::

        gain(lam) = sum(s^2 / (dispersion (d + lam)) + log(lam / (d + lam))) / 2

    The best point of `LAMBDA_GRID` is refined by a parabola through it and its two neighbors.

    Parameters
    ----------
    information, score
        Those of the block, after `eliminate_other_columns`.
    dispersion
        The variance of the score per unit of information.
    lam
        A fixed lambda at which to evaluate the gain, or NaN to search.
    max_edf
        The search skips each lambda whose edf, ``sum(d / (d + lam))``, exceeds this.
    """
    eigenvalues, rotated_score = _decompose_information(information, score)
    max_eigenvalue = eigenvalues.max(initial=0.0)
    is_identified = eigenvalues > MIN_RELATIVE_EIGENVALUE * max_eigenvalue
    squared_scores = rotated_score**2 / dispersion * is_identified
    is_search = np.isnan(lam)
    grid = (LAMBDA_GRID if is_search else np.array([max(lam, TINY)]))[:, None]
    inverses = 1 / (eigenvalues + grid)
    gains = 0.5 * (inverses @ squared_scores + np.log(inverses * grid).sum(axis=1))

    # The edf falls along the grid. The last point is always allowed.
    min_index = int((inverses[:-1] @ eigenvalues > max_edf).sum())
    if is_search:
        min_index = max(min_index, int((grid[:-1] < MIN_RELATIVE_LAMBDA * max_eigenvalue).sum()))
    best_index = min_index + int(gains[min_index:].argmax())
    if not min_index < best_index < len(gains) - 1:
        return Evidence(lam=float(grid[best_index, 0]), gain=float(gains[best_index]))
    left_gain, best_gain, right_gain = gains[best_index - 1 : best_index + 2]
    vertex = (left_gain - right_gain) / (2 * (left_gain - 2 * best_gain + right_gain) - TINY)
    grid_ratio = LAMBDA_GRID[1] / LAMBDA_GRID[0]
    return Evidence(lam=float(LAMBDA_GRID[best_index] * grid_ratio**vertex), gain=float(best_gain))


def compute_average_information(
    information: Floats, score: Floats, root: Floats, row_factors: Floats, column_factors: Floats
) -> tuple[float, Floats, Floats]:
    """Return the log marginal likelihood of a parametrized prior, with derivatives for a step.

    The coefficients are ``root @ z``, with z standard normal, and the dispersion is 1.

    Parameters
    ----------
    information, score
        Of shapes (column_count, column_count) and (column_count,).
    root
        A square root of the prior covariance, of shape (column_count, rank).
    row_factors, column_factors
        Of shapes (parameter_count, column_count) and (parameter_count, rank). The derivative of
        `root` in the k-th parameter is ``root * outer(row_factors[k], column_factors[k])``.

    Returns
    -------
    log_likelihood : float
    gradient : ndarray of shape (parameter_count,)
    average_information : ndarray of shape (parameter_count, parameter_count)
        The approximation to the negative Hessian of Gilmour, Thompson and Cullis (1995).
    """
    information_root = information @ root
    determinant_factors, z_covariance = _invert_identity_plus(root.T @ information_root)
    covariance_product = information_root @ z_covariance
    z_mean = z_covariance @ (score @ root)
    residual_score = score - information_root @ z_mean
    log_likelihood = float(score @ root @ z_mean - np.log(determinant_factors).sum()) / 2

    root_gradient = np.outer(residual_score, z_mean) - covariance_product
    gradient = np.einsum("kj,kj->k", row_factors @ (root * root_gradient), column_factors)

    # Row k is the k-th derivative of the prior covariance, times the residual score.
    variates = (
        row_factors * (column_factors * z_mean @ root.T)
        + (row_factors * residual_score @ root * column_factors) @ root.T
    )
    explained = (variates @ covariance_product) @ (variates @ information_root).T
    curvature = variates @ information @ variates.T - explained
    return log_likelihood, gradient, curvature / 2


def _invert_identity_plus(gram: Floats) -> tuple[Floats, Floats]:
    """Return numbers whose product is the determinant of ``I + gram``, and its inverse."""
    cholesky_factor, error_code = lapack.dpotrf(gram + np.eye(len(gram)), lower=True)
    if not error_code:
        inverse_factor, _ = lapack.dtrtri(cholesky_factor, lower=True)
        return cholesky_factor.diagonal() ** 2, inverse_factor.T @ inverse_factor
    gram_eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = 1 + gram_eigenvalues.clip(0)  # rounding error has made some negative
    return eigenvalues, eigenvectors / eigenvalues @ eigenvectors.T


def compute_schur_complement(
    block_information: SymmetricMatrix, cross_information: Any, other_inverse: SymmetricMatrix
) -> Floats:
    """Return ``A - B' C B``, a block's information after other columns are eliminated.

    A is `block_information`, B is `cross_information`, with a row for each other column, and C is
    `other_inverse`. For a factor with many levels only the diagonal is returned, since the few
    other columns hardly correlate the levels.
    """
    if is_large_diagonal(block_information):
        return block_information.diagonal() - compute_quadratic_forms(
            cross_information.T, other_inverse
        )
    dense_cross = as_array(cross_information)
    return as_array(block_information) - dense_cross.T @ (other_inverse @ dense_cross)


def is_large_diagonal(block: SymmetricMatrix) -> bool:
    """Return whether a block of a Gram matrix is large and diagonal, as for many factor levels."""
    return block.shape[0] > SPARSE_THRESHOLD and (block != 0).sum() <= block.shape[0]


def eliminate_other_columns(
    information: SymmetricMatrix, score: Floats, ridge: Floats, block: slice
) -> tuple[Floats, Floats]:
    """Return a block's information and score, with all other coefficients integrated out."""
    other_indices = np.delete(np.arange(len(score)), block)
    other_rows = information[other_indices]
    cross_information = other_rows[:, block]
    other_inverse = invert_information(other_rows[:, other_indices], ridge[other_indices])
    block_score = score[block] - cross_information.T @ (other_inverse @ score[other_indices])
    block_information = compute_schur_complement(
        information[block, block], cross_information, other_inverse
    )
    return block_information, block_score


def choose_ridges(
    information: SymmetricMatrix,
    score: Floats,
    dispersions: list[float],
    blocks: list[slice],
    ridge: Floats,
) -> Floats:
    """Return `ridge` after one pass of coordinate ascent on the marginal likelihood.

    Each block in turn gets its best lambda, or `INACTIVE_LAMBDA` if it shows no effect.
    `dispersions` has a value for each block.
    """
    ridge = ridge.copy()
    for block, dispersion in zip(blocks, dispersions, strict=True):
        block_information, block_score = eliminate_other_columns(information, score, ridge, block)
        evidence = optimize_ridge(block_information, block_score, dispersion)
        ridge[block] = adjust_lambda_for_evidence(evidence.lam, evidence.gain)
    return ridge


def adjust_lambda_for_evidence(lam: float, gain: float) -> float:
    """Increase the lambda of a term whose `gain` in log marginal likelihood is small.

    The increase is continuous in `gain`, so a small change in the data cannot switch a term off.
    """
    return min(lam * (1 + (CONTROL.min_gain / max(gain, MIN_GAIN)) ** 4), INACTIVE_LAMBDA)


def adjust_random_effect_ridge(
    information: SymmetricMatrix, ridge: Floats, blocks: list[slice]
) -> Floats:
    """Return `ridge`, reduced in the random effects' `blocks` for the error of their variances.

    The variance of a level's mean is that of its effect plus that of its noise. If this sum is
    estimated on df degrees of freedom (Satterthwaite 1946), its posterior mean is df / (df - 2)
    times the estimate. The whole increase is assigned to the effect's variance.
    """
    adjusted_ridge = ridge.copy()
    for block in blocks:
        block_information, zero_score = eliminate_other_columns(
            information, 0 * ridge, ridge, block
        )
        eigenvalues, _ = _decompose_information(block_information, zero_score)
        min_eigenvalue = RANK_TOLERANCE * information.diagonal()[block].sum()
        eigenvalues = eigenvalues[eigenvalues > min_eigenvalue]
        if not len(eigenvalues):
            continue
        lam = ridge[block.start]
        # In each direction, the fraction of the total variance that is the effect's.
        fractions = eigenvalues / (eigenvalues + lam)
        df = max(fractions.sum() ** 2 / (fractions @ fractions), MIN_VARIANCE_DF)
        total_to_effect_ratio = fractions.sum() / (fractions @ fractions)
        adjusted_ridge[block] = lam / (1 + total_to_effect_ratio * 2 / (df - 2))
    return adjusted_ridge


def compute_undersmoothed_ridge(
    information: SymmetricMatrix,
    ridge: Floats,
    blocks: list[slice],
    undersmoothing: float = KERNEL_CONTROL.undersmoothing,
) -> Floats:
    """Return the weaker ridge that intervals use: in `blocks`, it is divided by `undersmoothing`.

    It is also capped at each block's largest eigenvalue, since a term that was shrunk to zero may
    still have an effect as large as its standard error.
    """
    reduced_ridge = ridge.copy()
    for block in blocks:
        block_information = information[block, block]
        if is_large_diagonal(block_information):
            eigenvalues = block_information.diagonal()
        else:
            eigenvalues = np.linalg.eigvalsh(as_array(block_information))
        max_lam = max(eigenvalues.max(), TINY)
        reduced_ridge[block] = np.minimum(ridge[block] / undersmoothing, max_lam)
    return reduced_ridge
