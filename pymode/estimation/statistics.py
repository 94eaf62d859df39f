"""Sums over rows, which add across chunks. Weights and dependence enter the fit here alone."""

from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymode.arrays import Floats
from pymode.dependence.sampling import DESIGN_EFFECT_COLUMNS, Dependent, ScoreVariances
from pymode.dependence.series import MIN_SERIES_LENGTH
from pymode.distribution.conditional import Parameter
from pymode.estimation.chunks import Chunk
from pymode.estimation.interval_rows import evaluate_rows
from pymode.estimation.kernel_fit.serial_dependence import detect_serial_dependence
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.specification import FitState, TermBlock, is_point_mass
from pymode.matrix import SymmetricMatrix, as_array, compute_cross_information
from pymode.terms.binned import sum_bin_weights

NEGLIGIBLE_INFORMATION = 1e-12  # as between the latent response and a point mass inside its range


class SerialPolicy(NamedTuple):
    """How the order of the rows is treated.

    Attributes
    ----------
    is_declared, has_time
        Whether ``dependence="markov"``, and whether ``time=`` gave the order.
    affects_tuning
        Whether serial dependence increases the penalties, as well as widening the intervals.
    """

    is_declared: bool
    has_time: bool
    affects_tuning: bool

    def select_tuning_effects(self, design_effects: list[float], is_serial: bool) -> list[float]:
        """Return the design effects that tuning allows for; the others only widen intervals."""
        is_ignored = is_serial and not self.affects_tuning
        return [1.0] * len(design_effects) if is_ignored else design_effects


class Curvature(NamedTuple):
    """The sums that are refreshed once in each round.

    Attributes
    ----------
    information : matrix of shape (raw_column_count, raw_column_count)
        The joint information of the raw columns.
    scale_column_means
        The mean of each raw column of the log scale, with 0 for a row that is not resolved: its
        likelihood does not fall as the scale grows, so the `Adjustment` would have no bound.
    variances
        For dependent rows, the sums that estimate the design effect of each term.
    serial_votes
        The number of rows in chunks that are a time series, less the number in other chunks.
    bin_masses
        For binned columns, the weight in each bin of each of the mode's smooths.
    """

    information: SymmetricMatrix
    scale_column_means: Floats
    variances: tuple[ScoreVariances, ...] | None
    serial_votes: int
    bin_masses: tuple[Floats, ...]

    @property
    def is_serial(self) -> bool:
        """Whether most rows are in chunks that are a time series."""
        return self.serial_votes > 0


class SufficientStatistics(NamedTuple):
    """Weighted means over rows, at one state.

    Attributes
    ----------
    log_likelihood, score
        The log likelihood, and its gradient in the raw coefficients.
    log_information, log_information_gradient
        The log of the peak's information for location, and its gradient, for the `Adjustment`.
    curvature
        The second-order sums, or None if they were not requested.
    """

    log_likelihood: float
    score: Floats
    log_information: float
    log_information_gradient: Floats
    curvature: Curvature | None

    def apply_adjustment(self, state: FitState) -> tuple[float, Floats]:
        """Return the adjusted log likelihood of `state`, and its gradient."""
        mean_leverage, scale_gradient = state.adjustment
        value = self.log_likelihood - mean_leverage / 2 * self.log_information
        gradient = self.score - mean_leverage / 2 * self.log_information_gradient
        value += float(np.sum(scale_gradient * state.spec.map_to_raw(state.coef)))
        return value, gradient + scale_gradient

    def extrapolate_change(self, change: Floats, score_change: Floats) -> SufficientStatistics:
        """Return the statistics after a small `change` of the raw coefficients.

        `score_change` is the resulting change of the score. The log likelihood is extrapolated to
        second order, and `log_information` to first order.
        """
        return self._replace(
            log_likelihood=self.log_likelihood + float(change @ (self.score + score_change / 2)),
            score=self.score + score_change,
            log_information=self.log_information + float(change @ self.log_information_gradient),
        )


def compute_statistics(
    state: FitState, policy: SerialPolicy | None, chunk: Chunk
) -> SufficientStatistics:
    """Return one chunk's contribution to the statistics.

    With J the peak's information for location, a row's log likelihood is::

        log f(u) - log scale - J / 2 * (rounding_sd / scale)^2

    The last term is the expected cost of rounding. It keeps the scale positive if residuals tie.

    Parameters
    ----------
    state
        The coefficients at which the sums are taken.
    policy
        How serial dependence is treated. If None, the `Curvature` is not computed.
    chunk
        The rows. It is the last parameter so that `functools.partial` can bind the others.
    """
    spec = state.spec
    design_matrices = chunk.design_matrices
    row_evaluation = evaluate_rows(state, chunk)
    weights = row_evaluation.weights
    peak = row_evaluation.distribution.peak
    log_information, skew_derivative, tail_derivative = peak.compute_log_information()
    rounding_cost = np.exp(log_information) * (state.rounding_sd / row_evaluation.scale) ** 2 / 2
    log_likelihood = row_evaluation.log_likelihood - rounding_cost

    # The rounding cost is proportional to scale^-2, and depends on the skew and tail through J.
    scores = [weights * row_evaluation.compute_score(parameter) for parameter in spec.parameters]
    weighted_cost = weights * rounding_cost
    scores[Parameter.LOG_SCALE] += 2 * weighted_cost
    log_information_gradient = np.zeros(spec.raw_column_count)
    derivatives = {Parameter.SKEW: skew_derivative, Parameter.TAIL: tail_derivative}
    for parameter, derivative in derivatives.items():
        scores[parameter] -= weighted_cost * derivative
        gradient = design_matrices[parameter].rmatvec(weights * derivative)
        log_information_gradient[spec.raw_slices[parameter]] = gradient

    curvature = None
    if policy is not None:
        is_serial = _is_serial(chunk, policy, scores[Parameter.MODE])
        resolved_weights = weights * row_evaluation.is_resolved
        curvature = Curvature(
            information=_compute_information(chunk, row_evaluation, rounding_cost),
            scale_column_means=design_matrices[Parameter.LOG_SCALE].rmatvec(resolved_weights),
            variances=_sum_score_variances(state, chunk, scores, is_serial),
            serial_votes=len(weights) if is_serial else -len(weights),
            bin_masses=_sum_bin_masses(chunk),
        )
    raw_scores = [
        design_matrix.rmatvec(score)
        for design_matrix, score in zip(design_matrices, scores, strict=True)
    ]
    return SufficientStatistics(
        log_likelihood=float(weights @ log_likelihood),
        score=np.concatenate(raw_scores),
        log_information=float(np.sum(weights * log_information)),
        log_information_gradient=log_information_gradient,
        curvature=curvature,
    )


def sum_scale_leverages(
    state: FitState, raw_mapping: Any, inverse: SymmetricMatrix, row_count: float, chunk: Chunk
) -> Floats:
    """Return the mean product of the mode's leverage with each raw column of the log scale.

    A row with the mode's columns x and weighted information w has the leverage ``w x' inverse x``.

    Parameters
    ----------
    raw_mapping : matrix of shape (raw_column_count, active_count)
        Maps the mode's raw columns to its active columns.
    inverse : matrix of shape (active_count, active_count)
        The inverse of those columns' penalized information at `state`.
    row_count
        The effective sample size. No row's weight in the mean exceeds its reciprocal.
    chunk
        The rows to sum over.
    """
    row_evaluation = evaluate_rows(state, chunk)
    weights = row_evaluation.weights
    information = weights * row_evaluation.compute_information(Parameter.MODE, Parameter.MODE)
    mode_matrix = chunk.design_matrices[Parameter.MODE].multiply_right(raw_mapping)
    quadratic_forms = mode_matrix.compute_quadratic_forms(inverse)
    leverages = (quadratic_forms * information).clip(0, 1) * row_evaluation.is_resolved
    capped_weights = np.minimum(weights, 1 / row_count)
    return chunk.design_matrices[Parameter.LOG_SCALE].rmatvec(leverages * capped_weights)


def _is_serial(chunk: Chunk, policy: SerialPolicy, mode_score: Floats) -> bool:
    """Return whether the chunk is a time series, by declaration or by a test of `mode_score`."""
    prepared = chunk.prepared
    if prepared.series is None:
        return False
    if policy.is_declared:
        return True
    sample = prepared.sample
    if prepared.intervals is not None and not policy.has_time:
        # Files are often sorted by whether a row is censored or at a point mass.
        is_resolved = prepared.intervals.is_resolved
        if np.count_nonzero(is_resolved) >= MIN_SERIES_LENGTH:
            sample = replace(sample, weights=sample.weights * is_resolved)
    return detect_serial_dependence(
        sample, prepared.series, policy.has_time, lambda row_indices: mode_score[row_indices]
    )


def _compute_information(
    chunk: Chunk, row_evaluation: RowEvaluation, rounding_cost: Floats
) -> SymmetricMatrix:
    """Return the information of the joint raw columns; sparse if any diagonal block is.

    The block of parameters j and k is ``X_j' diag(weights * information_jk) X_k``.
    """
    design_matrices = chunk.design_matrices
    parameters = range(len(design_matrices))
    blocks: list[list[Any]] = [[None] * len(parameters) for _ in parameters]
    for first, second in combinations_with_replacement(parameters, 2):
        first_matrix = design_matrices[first]
        second_matrix = design_matrices[second]
        information = row_evaluation.compute_information(first, second)
        if first == second == Parameter.LOG_SCALE:
            information += 4 * rounding_cost  # the cost's second derivative in the log scale
        weights = chunk.prepared.sample.weights * information
        if first == second:
            blocks[first][first] = first_matrix.compute_information(weights)
            continue
        if is_point_mass(second) and np.abs(information).max() < NEGLIGIBLE_INFORMATION:
            block = sparse.csr_array((first_matrix.shape[1], second_matrix.shape[1]))
        else:
            block = compute_cross_information(first_matrix, second_matrix, weights)
        blocks[first][second] = block
        blocks[second][first] = block.T
    if any(sparse.issparse(blocks[parameter][parameter]) for parameter in parameters):
        sparse_blocks = [[sparse.csr_array(block) for block in row] for row in blocks]
        return sparse.block_array(sparse_blocks, format="csr")
    return np.block([[as_array(block) for block in row] for row in blocks])


def _sum_bin_masses(chunk: Chunk) -> tuple[Floats, ...]:
    """Return the case weight in each bin of each of the mode's binned smooth terms."""
    if chunk.binning is None:
        return ()
    return sum_bin_weights(chunk.binning.assignments, chunk.prepared.case_weights)


def _sum_score_variances(
    state: FitState, chunk: Chunk, scores: list[Floats], is_serial: bool
) -> tuple[ScoreVariances, ...] | None:
    """Return the sums that estimate each term's design effect; None for independent rows."""
    sampling = chunk.prepared.series if is_serial else chunk.prepared.sample.sampling
    if not isinstance(sampling, Dependent):
        return None

    def sum_block(block: TermBlock) -> ScoreVariances:
        """Sum over the term's leading columns, which hold most of its prior variance."""
        offset = state.spec.raw_slices[block.parameter].start
        start = block.raw_columns.start - offset
        stop = block.raw_columns.stop - offset
        design_matrix = chunk.design_matrices[block.parameter]
        if block.raw_mapping is None:
            stop = min(stop, start + DESIGN_EFFECT_COLUMNS)
            leading_columns = design_matrix.select_columns(slice(start, stop))
        else:
            raw_columns = design_matrix.select_columns(slice(start, stop))
            leading_columns = raw_columns.multiply_right(
                block.raw_mapping[:, :DESIGN_EFFECT_COLUMNS]
            )
        return sampling.sum_score_variances(leading_columns, scores[block.parameter])

    return tuple(sum_block(block) for block in state.spec.blocks)
