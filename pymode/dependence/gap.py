"""Spectral gaps of a Markov chain: Definition 2 of the Markov paper."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from scipy.special import chdtrc, ndtri

from pymode.arrays import Floats
from pymode.dependence.series import compute_autocorrelation

MAX_STATES = 2_000
MAX_POWER = 10_000

# Tolerances for a transition matrix
UNIT_EIGENVALUE_TOLERANCE = 1e-12  # for each state
MIN_STATIONARY_RATIO = 1e-14  # of a recurrent state's probability to the largest
SYMMETRY_TOLERANCE = 1e-10
MIN_ABSOLUTE_GAP = 1e-12

# Estimates from a sequence
MIN_SEQUENCE_LENGTH = 3
MAX_NUMERIC_STATES = 12  # a numeric sequence with more distinct values is treated as continuous
POLYNOMIAL_DEGREE = 3
MAX_INDICATOR_CELLS = 50_000_000
REVERSIBILITY_TEST_LEVEL = 0.001
LONG_LAGS = (2, 4, 8, 16, 32)
ROWS_PER_LAG = 10
BOUND_STANDARD_ERRORS = 4  # from an autocorrelation down to its lower bound


class SpectralGap(NamedTuple):
    """The gaps of a Markov chain. Independent draws have gaps of 1.

    Attributes
    ----------
    spectral : float
        One minus the second largest eigenvalue; for a chain that is not reversible, that of
        ``(P + P*) / 2``.
    absolute : float
        One minus the second largest modulus of an eigenvalue.
    pseudo : float
        The largest value over k of the spectral gap of ``(P*)^k P^k``, divided by k.
    reversible : bool
        Whether the chain has the same distribution when time is reversed.
    """

    spectral: float
    absolute: float
    pseudo: float
    reversible: bool

    @property
    def effective_share(self) -> float:
        """Effective sample size per row: ``2 gap - gap^2`` if reversible, else the pseudo gap."""
        return self.absolute * (2 - self.absolute) if self.reversible else self.pseudo


def spectral_gap(chain: ArrayLike) -> SpectralGap:
    """Return the spectral, absolute and pseudo spectral gaps of a Markov chain.

    Parameters
    ----------
    chain : array_like
        A square transition matrix whose rows sum to one, for exact gaps, or a sequence of
        observed states or numbers, for estimates.

    Returns
    -------
    SpectralGap

    Notes
    -----
    Labels, and numbers with at most 12 distinct values, are taken as the states themselves. Other
    numbers are represented by three polynomials of their normal scores. If the chain mixes slowly
    in a function outside their span, the estimated gap is too large.
    """
    values = np.asarray(chain)
    if values.ndim == 1:
        missing_count = int(pd.isna(values).sum())
        if len(values) < MIN_SEQUENCE_LENGTH or missing_count:
            raise ValueError(
                f"chain must have at least three values, with none missing; it has {len(values)}, "
                f"of which {missing_count} are missing."
            )
        return estimate_sequence_gaps(values)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or len(values) > MAX_STATES:
        raise ValueError(
            f"chain must be a sequence or a square matrix of at most {MAX_STATES:,} states; "
            f"its shape is {values.shape}."
        )
    transitions = values.astype(float)
    is_invalid = (transitions < 0).any(axis=1) | ~np.isclose(transitions.sum(axis=1), 1)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise ValueError(
            "Each row of a transition matrix must be probabilities that sum to one; "
            f"chain[{index}] has sum {transitions[index].sum():g} and minimum "
            f"{transitions[index].min():g}."
        )
    return _compute_matrix_gaps(transitions)


def _compute_matrix_gaps(transitions: Floats) -> SpectralGap:
    """Return the exact gaps of a transition matrix, on its recurrent states."""
    eigenvalues, left_eigenvectors = np.linalg.eig(transitions.T)
    distances_from_one = np.abs(eigenvalues - 1)
    if np.count_nonzero(distances_from_one < UNIT_EIGENVALUE_TOLERANCE * len(transitions)) > 1:
        # The chain has several closed classes, so it never mixes.
        is_symmetric = bool(np.allclose(transitions, transitions.T))
        return SpectralGap(spectral=0.0, absolute=0.0, pseudo=0.0, reversible=is_symmetric)
    stationary = np.abs(left_eigenvectors[:, distances_from_one.argmin()])
    is_recurrent = stationary > MIN_STATIONARY_RATIO * stationary.max()
    sqrt_stationary = np.sqrt(stationary[is_recurrent] / stationary.sum())
    recurrent_transitions = transitions[np.ix_(is_recurrent, is_recurrent)]
    # The chain as an operator on functions of mean zero, in an orthonormal basis.
    basis = np.linalg.qr(sqrt_stationary[:, None], mode="complete").Q[:, 1:]
    operator = (
        basis.T @ (sqrt_stationary[:, None] * recurrent_transitions / sqrt_stationary) @ basis
    )
    is_reversible = bool(np.allclose(operator, operator.T, atol=SYMMETRY_TOLERANCE))
    return _compute_operator_gaps(operator, is_reversible)


def estimate_sequence_gaps(values: np.ndarray) -> SpectralGap:
    """Estimate the gaps from the lag-one correlations between functions of the observed states."""
    features = _build_state_features(values)
    basis = np.linalg.qr(features - features.mean(axis=0)).Q
    feature_count = basis.shape[1]
    operator = basis[:-1].T @ basis[1:]
    # A reversible chain has a symmetric operator, and this statistic is then chi-squared.
    asymmetry = np.square(operator - operator.T).sum() * len(values) / 4
    df = feature_count * (feature_count - 1) / 2
    is_reversible = feature_count < 2 or bool(chdtrc(df, asymmetry) > REVERSIBILITY_TEST_LEVEL)
    if not is_reversible or feature_count == 0:
        return _compute_operator_gaps(operator, is_reversible)
    eigenvalues, eigenvectors = np.linalg.eigh((operator + operator.T) / 2)
    slowest_component = basis @ eigenvectors[:, -1]
    eigenvalues[-1] = max(eigenvalues[-1], _bound_decay_rate(slowest_component))
    return _compute_operator_gaps(np.diag(eigenvalues), is_reversible)


def _build_state_features(values: np.ndarray) -> Floats:
    """Return polynomials of the normal scores of `values`, or indicators of all states but one."""
    codes, states = pd.factorize(values)
    if values.dtype.kind in "fiu" and len(states) > MAX_NUMERIC_STATES:
        normal_scores = ndtri(pd.Series(values).rank().to_numpy() / (len(values) + 1))
        return np.vander(normal_scores, POLYNOMIAL_DEGREE + 1)[:, :-1]
    if len(states) * len(values) > MAX_INDICATOR_CELLS or len(states) > MAX_STATES:
        raise ValueError(
            f"chain has {len(states):,} states, which is too many for its length of "
            f"{len(values):,}. The limits are {MAX_STATES:,} states, and {MAX_INDICATOR_CELLS:,} "
            "for states times length. Merge states, or shorten the sequence."
        )
    return np.eye(len(states))[codes][:, 1:]


def _bound_decay_rate(series: Floats) -> float:
    """Return a lower bound on the autocorrelation's rate of decay per step; -1 if there is none.

    A slowly mixing chain that is observed with noise has a small correlation at lag one, but that
    correlation persists at long lags.
    """
    correlations = compute_autocorrelation(series, min(LONG_LAGS[-1], len(series) // ROWS_PER_LAG))
    # Bartlett's formula; entry k - 1 is the standard error at lag k.
    standard_errors = np.sqrt((2 * np.cumsum(correlations**2) - 1) / len(series))
    rate = -1.0
    for lag in LONG_LAGS:
        if lag < len(correlations):
            lower_bound = correlations[lag] - BOUND_STANDARD_ERRORS * standard_errors[lag - 1]
            if lower_bound > 0:
                rate = max(rate, lower_bound ** (1 / lag))
    return rate


def _compute_operator_gaps(operator: Floats, is_reversible: bool) -> SpectralGap:
    """Return the gaps of a transition operator on functions of mean zero."""
    if not operator.size:
        return SpectralGap(spectral=1.0, absolute=1.0, pseudo=1.0, reversible=True)
    spectral = 1 - np.linalg.eigvalsh((operator + operator.T) / 2)[-1]
    absolute = max(1 - np.abs(np.linalg.eigvals(operator)).max(), 0.0)
    pseudo = 0.0
    power = operator
    for exponent in range(1, MAX_POWER):
        pseudo = max(pseudo, (1 - np.linalg.norm(power, 2) ** 2) / exponent)
        # In each of these cases, no higher power can give a larger value.
        if is_reversible or absolute < MIN_ABSOLUTE_GAP or pseudo >= 1 / (exponent + 1):
            break
        power = power @ operator
    return SpectralGap(
        spectral=float(spectral),
        absolute=float(absolute),
        pseudo=float(pseudo),
        reversible=is_reversible,
    )
