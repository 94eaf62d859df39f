"""The fitting loop: Fisher scoring on the penalized likelihood, with tuning between rounds.

This is lines 4 to 8 of the algorithm in docs/method.md.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.distribution.conditional import Parameter
from pymode.estimation.chunks import ChunkSource
from pymode.estimation.smoothing import QuadraticModel, Tuner
from pymode.estimation.specification import Adjustment, FitState, ModelSpec
from pymode.estimation.statistics import (
    Curvature,
    SerialPolicy,
    SufficientStatistics,
    compute_statistics,
    sum_scale_leverages,
)
from pymode.matrix import SymmetricMatrix, invert_information
from pymode.matrix.symmetric_matrix import compute_product_diagonal, select_submatrix
from pymode.runtime import update_progress
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA

MAX_ROUNDS = 15
MAX_TUNING_ROUNDS = 7
MAX_STEPS_PER_ROUND = 10
MAX_BACKTRACKS = 6
BACKTRACK_FACTOR = 3.0
MAX_STEP = 0.5  # the root mean square of a step over rows, in units of one row's standard error
# The root mean square hardly constrains the log odds of a rare value, or the log scale at an
# isolated row. So each of their raw coefficients has a limit too.
MAX_LOG_STEP = 4.0
# Both tolerances are squared Newton steps for each degree of freedom, in standard errors.
TOLERANCE = 2e-3
TUNING_TOLERANCE = 0.2
# The same in one row's standard errors: a step of 0.001 peak scales. Intervals include the rest.
MIN_ROW_TOLERANCE = 1e-6
NEGLIGIBLE_LEVERAGE = 0.005  # under this mean leverage every row takes the mean, to save a pass
MIN_CURVATURE = 0.1  # of the Fisher information's along a step, for the step to update L-BFGS
MAX_TUNING_LOSS = 1.0  # the largest fall in the mean log likelihood that retuning may cause
PROJECTION_PENALTY = 1e-2  # the fraction of the tuned penalty, to express a fit in another basis
SCAN_ROUND = 1  # the round that tries distant lengthscales: the first after an ascent


class Iterate(NamedTuple):
    """A state, with the penalized objective and its gradient in the active coefficients."""

    state: FitState
    statistics: SufficientStatistics
    objective: float
    gradient: Floats


class ScoringResult(NamedTuple):
    """The last iterate, and the scorer of its round.

    Attributes
    ----------
    iterate, scorer
        The last iterate, and the `Scorer` that produced it.
    design_effects
        For each of `ModelSpec.blocks`, the factor by which dependence inflates its score variance.
    tuning_effects
        The design effects that tuning allowed for; see `SerialPolicy.select_tuning_effects`.
    converged
        Whether the tolerance was met within the limit on rounds.
    """

    iterate: Iterate
    scorer: Scorer
    design_effects: list[float]
    tuning_effects: list[float]
    converged: bool

    @property
    def state(self) -> FitState:
        """The fitted state."""
        return self.iterate.state

    @property
    def is_serial(self) -> bool:
        """Whether the rows are a time series."""
        return self.scorer.curvature.is_serial


def maximize_likelihood(
    state: FitState,
    source: ChunkSource,
    policy: SerialPolicy,
    tuner: Tuner,
    tuning_rounds: int = MAX_TUNING_ROUNDS,
) -> ScoringResult:
    """Maximize the penalized likelihood, with penalties that maximize its Laplace approximation.

    Each round sums the Fisher information, retunes the penalties on it, and ascends the objective
    at those penalties (Wood, Pya and Säfken 2016). Tuning stops once it hardly moves the fit.
    With coefficients b and a diagonal penalty S, the objective is equation (3) of docs/method.md::

        mean(log likelihood of a row) + Cox and Reid's adjustment - b' S b / 2

    Parameters
    ----------
    state
        The starting values.
    source
        The rows. Each evaluation of the objective is one pass over them.
    policy, tuner
        How serial dependence is treated, and what chooses the penalties.
    tuning_rounds
        The largest number of rounds that tune.

    Returns
    -------
    ScoringResult
        It has not `converged` if the step still exceeds the tolerance after `MAX_ROUNDS`.
    """
    tolerance = max(TOLERANCE, MIN_ROW_TOLERANCE * source.row_count)
    tuning_tolerance = max(TUNING_TOLERANCE, tolerance)
    scan_round = min(SCAN_ROUND, tuning_rounds - 1)
    is_tuning = True
    for round_index in range(MAX_ROUNDS):
        # Line 5: sum the score and the Fisher information.
        statistics = source.sum_over_chunks(partial(compute_statistics, state, policy))
        curvature = statistics.curvature
        assert curvature is not None
        design_effects = _compute_design_effects(state.spec, curvature)
        tuning_effects = policy.select_tuning_effects(design_effects, curvature.is_serial)

        # Line 6: retune the penalties and the leverages.
        spec = state.spec
        if is_tuning:
            _, gradient = statistics.apply_adjustment(state)
            quadratic = QuadraticModel(
                information=curvature.information,
                moments=gradient + curvature.information @ spec.map_to_raw(state.coef),
                row_count=source.row_count,
                design_effects=tuning_effects,
            )
            spec = tuner.tune_penalties(
                spec,
                quadratic,
                scan=round_index == scan_round,
                is_at_start=round_index < scan_round,
            )
        scorer = Scorer.from_curvature(spec, source, curvature)
        if is_tuning:
            state = replace(state, adjustment=scorer.compute_adjustment(state))
        start = scorer.project_state(state, statistics)
        min_log_likelihood = statistics.log_likelihood - MAX_TUNING_LOSS
        is_acceptable = start.statistics.log_likelihood > min_log_likelihood  # False for NaN
        if round_index > 0 and not is_acceptable:
            # The quadratic approximation has failed, so the previous penalties are kept.
            scorer = Scorer.from_curvature(state.spec, source, curvature)
            start = scorer.add_penalty(state, statistics)
            is_tuning = False
        is_stable = round_index > 0 and scorer.measure_step(start) < tuning_tolerance
        if is_stable or round_index + 1 >= tuning_rounds:
            is_tuning = False

        # Lines 7 and 8: ascend the objective, until neither tuning nor a step moves the fit.
        iterate, converged = scorer.maximize_objective(
            start, tuning_tolerance if is_tuning else tolerance
        )
        if converged and not is_tuning:
            break
        state = iterate.state
    return ScoringResult(
        iterate=iterate,
        scorer=scorer,
        design_effects=design_effects,
        tuning_effects=tuning_effects,
        converged=converged,
    )


def _compute_design_effects(spec: ModelSpec, curvature: Curvature) -> list[float]:
    """Return the design effect of each of `spec.blocks`."""
    if curvature.variances is None:
        return [1.0] * len(spec.blocks)
    # A random effect models the dependence within its levels, which must not count twice.
    return [
        1.0 if block.term.is_variance else variances.compute_design_effect()
        for block, variances in zip(spec.blocks, curvature.variances, strict=True)
    ]


@dataclass(frozen=True)
class Scorer:
    """Ascends the objective at fixed penalties and fixed `curvature`.

    Attributes
    ----------
    spec
        The model of each parameter of the distribution.
    source
        Sums the statistics over the rows.
    information, inverse, edfs
        For the active coefficients: their information, the inverse of its sum with the penalty,
        and the effective degrees of freedom of each.
    """

    spec: ModelSpec
    source: ChunkSource
    curvature: Curvature
    information: SymmetricMatrix
    inverse: SymmetricMatrix
    edfs: Floats

    @classmethod
    def from_curvature(cls, spec: ModelSpec, source: ChunkSource, curvature: Curvature) -> Scorer:
        """Factorize the penalized information."""
        information = spec.transform_information(curvature.information)
        information = select_submatrix(information, spec.active_indices)
        inverse = invert_information(information, spec.precision[spec.active_indices])
        return cls(
            spec=spec,
            source=source,
            curvature=curvature,
            information=information,
            inverse=inverse,
            edfs=compute_product_diagonal(inverse, information),
        )

    def sum_edf(self, columns: slice) -> float:
        """Return the effective degrees of freedom of some of the joint coefficients."""
        active_indices = self.spec.active_indices
        return float(
            self.edfs[(columns.start <= active_indices) & (active_indices < columns.stop)].sum()
        )

    def compute_adjustment(self, state: FitState) -> Adjustment:
        """Return the adjustment under this scorer's penalties.

        `state` must be the one at which `curvature` was summed.
        """
        spec = self.spec
        row_count = self.source.row_count
        mode_columns = spec.slices[Parameter.MODE]
        mean_leverage = min(self.sum_edf(mode_columns) / row_count, 1.0)
        column_leverages = mean_leverage * self.curvature.scale_column_means
        if mean_leverage > NEGLIGIBLE_LEVERAGE:
            active_indices = spec.active_indices[spec.active_indices < mode_columns.stop]
            information = select_submatrix(self.information, np.arange(len(active_indices)))
            inverse = invert_information(information, spec.precision[active_indices])
            raw_mapping = spec.models[Parameter.MODE].raw_mapping[:, active_indices]
            task = partial(sum_scale_leverages, state, raw_mapping, inverse, row_count)
            column_leverages = self.source.sum_over_chunks(task)
        scale_gradient = np.zeros(spec.raw_column_count)
        scale_gradient[spec.raw_slices[Parameter.LOG_SCALE]] = column_leverages
        return Adjustment(mean_leverage, scale_gradient)

    def evaluate_state(self, state: FitState) -> Iterate:
        """Return the objective and gradient at a state, from one pass over the rows."""
        update_progress()
        task = partial(compute_statistics, state, None)
        return self.add_penalty(state, self.source.sum_over_chunks(task))

    def add_penalty(self, state: FitState, statistics: SufficientStatistics) -> Iterate:
        """Return the iterate of a state whose statistics are known."""
        spec = self.spec
        log_likelihood, score = statistics.apply_adjustment(state)
        gradient = spec.map_from_raw(score) - spec.precision * state.coef
        return Iterate(
            state=state,
            statistics=statistics,
            objective=log_likelihood - state.penalty,
            gradient=gradient[spec.active_indices],
        )

    def project_state(self, state: FitState, statistics: SufficientStatistics) -> Iterate:
        """Return the iterate that is nearest to a `state` of another specification.

        The distance is that of the raw coefficients, in the metric of their information.
        `statistics` are those of `state`.
        """
        spec = self.spec
        if state.spec is spec:
            return self.add_penalty(state, statistics)
        raw_coef = state.spec.map_to_raw(state.coef)
        raw_information = self.curvature.information
        inverse = invert_information(
            self.information, PROJECTION_PENALTY * spec.precision[spec.active_indices]
        )
        # A fixed basis keeps its coefficients, which the information may hardly determine.
        coef = np.zeros(len(spec.precision))
        fixed_start = spec.slices[Parameter.SKEW].start
        fixed_count = len(coef) - fixed_start
        is_active = spec.precision[fixed_start:] < INACTIVE_LAMBDA
        coef[fixed_start:] = np.where(is_active, state.coef[-fixed_count:], 0.0)
        raw_gradient = raw_information @ (raw_coef - spec.map_to_raw(coef))
        gradient = spec.map_from_raw(raw_gradient)[spec.active_indices]
        origin = replace(state, spec=spec, coef=coef)
        projected = origin.apply_step(inverse @ gradient)
        change = spec.map_to_raw(projected.coef) - raw_coef
        score_change = raw_information @ change
        squared_distance = self.source.row_count * (change @ score_change)  # in standard errors
        if squared_distance > 1:
            return self.evaluate_state(projected)
        # Within a standard error the quadratic model is accurate, which saves a pass.
        return self.add_penalty(projected, statistics.extrapolate_change(change, -score_change))

    def measure_step(self, iterate: Iterate) -> float:
        """Return the squared Fisher scoring step for each degree of freedom, in standard errors."""
        return self._standardize_decrement(iterate.gradient @ (self.inverse @ iterate.gradient))

    def _standardize_decrement(self, decrement: Floats) -> float:
        """Convert a Newton decrement to squared standard errors for each degree of freedom."""
        return float(decrement) * self.source.row_count / max(float(self.edfs.sum()), 1.0)

    def maximize_objective(self, iterate: Iterate, tolerance: float) -> tuple[Iterate, bool]:
        """Ascend the objective by L-BFGS with backtracking, from `iterate`.

        Returns the last iterate, and whether it converged: whether the next squared step for each
        degree of freedom, in standard errors, is under `tolerance`.
        """
        history: list[tuple[Floats, Floats]] = []
        for _ in range(MAX_STEPS_PER_ROUND):
            step = self._compute_direction(iterate.gradient, history)
            step_size = self._standardize_decrement(step @ iterate.gradient)
            if step_size < tolerance:
                return iterate, True
            step = self._limit_step(step)
            for _ in range(MAX_BACKTRACKS):
                trial = self.evaluate_state(iterate.state.apply_step(step))
                if trial.objective > iterate.objective:
                    break
                step = step / BACKTRACK_FACTOR
            else:
                # The objective is flat to the precision of the tabulated densities. That counts
                # as convergence within one standard error.
                return iterate, step_size < 1
            gradient_change = iterate.gradient - trial.gradient
            if step @ gradient_change > MIN_CURVATURE * (step @ iterate.gradient):
                history.append((step, gradient_change))
            iterate = trial
        return iterate, False

    def _limit_step(self, step: Floats) -> Floats:
        """Shorten a step of the active coefficients to the trust region."""
        spec = self.spec
        length = math.sqrt(abs(step @ (self.information @ step)))
        joint_step = np.zeros(len(spec.precision))
        joint_step[spec.active_indices] = step
        raw_step = np.abs(spec.map_to_raw(joint_step))
        log_parameters = [Parameter.LOG_SCALE, *spec.point_mass_parameters]
        log_columns = [spec.raw_slices[parameter] for parameter in log_parameters]
        log_step = max(float(raw_step[columns].max()) for columns in log_columns)
        return step / max(length / MAX_STEP, log_step / MAX_LOG_STEP, 1.0)

    def _compute_direction(self, gradient: Floats, history: list[tuple[Floats, Floats]]) -> Floats:
        """Multiply `gradient` by the L-BFGS inverse Hessian, with the two-loop recursion.

        The initial inverse Hessian is `inverse`. `history` has each earlier step with the decrease
        of the gradient over it, oldest first.
        """
        alphas = []
        for step, gradient_change in reversed(history):
            alpha = step @ gradient / (step @ gradient_change)
            alphas.append(alpha)
            gradient = gradient - alpha * gradient_change
        direction = self.inverse @ gradient
        for (step, gradient_change), alpha in zip(history, reversed(alphas), strict=True):
            beta = gradient_change @ direction / (step @ gradient_change)
            direction += (alpha - beta) * step
        return direction
