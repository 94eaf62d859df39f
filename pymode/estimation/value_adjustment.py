"""Shrunk adjustments of the probabilities of a discrete response's most frequent values.

Value k has the probability ``p_k exp(eta_k(x)) / Z``, with ``p_k`` from the latent model and
``eta = 0`` for all other values. That is multinomial regression with the offsets ``log p_k``. Each
term has one prior variance for all values, which maximizes the marginal likelihood.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from pymode.arrays import TINY, Floats, Ints, compute_effective_sample_size
from pymode.control import CONTROL
from pymode.data.sample import Sample
from pymode.distribution.conditional import Parameter
from pymode.distribution.rounding import MIN_PROBABILITY
from pymode.estimation.scoring import (
    BACKTRACK_FACTOR,
    MAX_BACKTRACKS,
    MAX_LOG_STEP,
    TUNING_TOLERANCE,
)
from pymode.matrix import DenseMatrix, invert_information
from pymode.noise.surface import Surface
from pymode.solver.marginal_likelihood import (
    INACTIVE_LAMBDA,
    choose_ridges,
    compute_undersmoothed_ridge,
)
from pymode.terms.model import AdditiveModel

MAX_ADJUSTED_VALUES = 15
MAX_TERM_COEFFICIENTS = 500  # over all values; a wider term would take most of a fit's time
MAX_STEPS = 15
SHARE_DECIMALS = 12  # shares that differ only by floating-point error are tied
# The prior sd of a term's effect is at most that in the background's log odds.
MAX_EFFECT_SD = CONTROL.shape_term_max_sd[Parameter.LOGIT_WEIGHT - Parameter.SKEW]


def select_adjusted_values(response: Floats, weights: Floats) -> Floats:
    """Return the most frequent values, in increasing order."""
    values, codes = np.unique(response[weights > 0], return_inverse=True)
    shares = np.bincount(codes, weights[weights > 0])
    order = np.argsort(-shares.round(SHARE_DECIMALS), kind="stable")
    return np.sort(values[order[:MAX_ADJUSTED_VALUES]])


class MultinomialLikelihood(NamedTuple):
    """The mean log likelihood of coefficients of shape (columns, values).

    Attributes
    ----------
    design_matrix : ndarray of shape (rows, columns)
    offsets : ndarray of shape (rows, values + 1)
        The log probabilities at zero coefficients; the last class stands for all other values.
    classes, weights : ndarray of shape (rows,)
        The observed class of each row, and its weight.
    """

    design_matrix: Floats
    offsets: Floats
    classes: Ints
    weights: Floats

    def compute_log_probabilities(self, coef: Floats) -> Floats:
        """Return the log probability of each class at each row."""
        predictors = np.pad(self.design_matrix @ coef, ((0, 0), (0, 1)))
        return log_softmax(self.offsets + predictors, axis=1)

    def compute_objective(self, coef: Floats, ridge: Floats) -> float:
        """Return the penalized log likelihood."""
        observed = self.compute_log_probabilities(coef)[np.arange(len(self.classes)), self.classes]
        return float(self.weights @ observed - ridge @ coef.ravel() ** 2 / 2)

    def compute_derivatives(self, coef: Floats) -> tuple[Floats, Floats]:
        """Return the score and the information of the flattened coefficients."""
        column_count, value_count = coef.shape
        probabilities = np.exp(self.compute_log_probabilities(coef))[:, :-1]
        residuals = (self.classes[:, None] == np.arange(value_count)) - probabilities
        score = self.design_matrix.T @ (self.weights[:, None] * residuals)
        # A row's information is the Kronecker product of x x' with diag(p) - p p'.
        products = self.design_matrix[:, :, None] * probabilities[:, None]
        products = products.reshape(len(residuals), -1)
        information = -DenseMatrix(products).compute_gram(self.weights)
        blocks = information.reshape(column_count, value_count, column_count, value_count)
        indices = np.arange(value_count)
        blocks[:, indices, :, indices] += DenseMatrix(self.design_matrix).compute_gram(
            self.weights * probabilities.T
        )
        return score.ravel(), information


def fit_value_adjustments(
    sample: Sample, model: AdditiveModel, classes: Ints, probabilities: Floats, design_effect: float
) -> tuple[Surface, ...]:
    """Return eta for each adjusted value.

    Parameters
    ----------
    sample, model
        The rows, and the terms of eta with fitted bases.
    classes : ndarray of shape (rows,)
        The index of each row's value, or the number of adjusted values if it has another.
    probabilities : ndarray of shape (values, rows)
        The latent model's probabilities of the adjusted values.
    design_effect
        The factor by which dependence between rows inflates variances.
    """
    value_count = len(probabilities)
    model = model.with_terms(
        term for term in model.terms if term.column_count * value_count <= MAX_TERM_COEFFICIENTS
    )
    design_matrix = model.build_design_matrix(sample.frame).toarray()
    probabilities = np.vstack([probabilities, 1 - probabilities.sum(axis=0)])
    likelihood = MultinomialLikelihood(
        design_matrix=design_matrix,
        offsets=np.log(probabilities.clip(MIN_PROBABILITY).T),
        classes=classes,
        weights=sample.weights,
    )
    dispersion = design_effect / compute_effective_sample_size(sample.weights)
    blocks = [
        slice(columns.start * value_count, columns.stop * value_count) for columns in model.slices
    ]
    column_mean_squares = sample.weights @ design_matrix**2
    term_mean_squares = [column_mean_squares[columns].sum() for columns in model.slices]
    block_sizes = [block.stop - block.start for block in blocks]
    min_ridge = np.repeat(term_mean_squares, block_sizes) * dispersion / MAX_EFFECT_SD**2 + TINY
    coef, ridge = _fit_coefficients(likelihood, blocks, dispersion, min_ridge)

    # All values share the penalty of a column. The intercept's covariance uses its widest prior.
    min_column_ridge = min_ridge[::value_count]
    column_ridge = np.r_[min_column_ridge[0], ridge[value_count::value_count]]
    # As in a Poisson model of the counts, a log ratio's variance is the sum of the two values'.
    fitted = np.exp(likelihood.compute_log_probabilities(coef))[:, :-1]
    grams = DenseMatrix(design_matrix).compute_gram(sample.weights * fitted.T)
    surfaces = []
    for value_coef, gram in zip(coef.T, grams, strict=True):
        undersmoothed_ridge = compute_undersmoothed_ridge(gram, column_ridge, model.slices[1:])
        prior_precision = np.maximum(undersmoothed_ridge, min_column_ridge)
        covariance = dispersion * invert_information(gram, prior_precision)
        surfaces.append(Surface(model=model, coef=value_coef, covariance=covariance))
    return tuple(surfaces)


def _fit_coefficients(
    likelihood: MultinomialLikelihood, blocks: list[slice], dispersion: float, min_ridge: Floats
) -> tuple[Floats, Floats]:
    """Take damped Newton steps, and retune the penalty of each of `blocks` before each step.

    Returns
    -------
    coef : ndarray of shape (columns, values)
    ridge : ndarray of shape (columns * values,)
        The penalty weight of each flattened coefficient, which is at least `min_ridge`.
    """
    design_matrix = likelihood.design_matrix
    value_count = likelihood.offsets.shape[1] - 1
    coef = np.zeros((design_matrix.shape[1], value_count))
    ridge: Floats = np.full(coef.size, INACTIVE_LAMBDA)
    for _ in range(MAX_STEPS):
        score, information = likelihood.compute_derivatives(coef)
        moments = score + information @ coef.ravel()
        ridge = choose_ridges(information, moments, [dispersion] * len(blocks), blocks, ridge)
        ridge = np.maximum(ridge, min_ridge)
        step = (invert_information(information, ridge) @ moments).reshape(coef.shape) - coef
        step /= max(np.abs(design_matrix @ step).max() / MAX_LOG_STEP, 1.0)
        objective = likelihood.compute_objective(coef, ridge)
        for _ in range(MAX_BACKTRACKS):
            if likelihood.compute_objective(coef + step, ridge) >= objective:
                coef = coef + step
                break
            step = step / BACKTRACK_FACTOR
        if step.ravel() @ information @ step.ravel() < TUNING_TOLERANCE * dispersion:
            break
    return coef, ridge
