"""Bootstrap replicates as batches of case weights, and subsampling for the uniform kernel."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, iter_chunks
from pymode.dependence.sampling import Independent
from pymode.inference.score_sums import Influence
from pymode.kernels.modal import UNIFORM
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.losses import ModalLoss
from pymode.solver.uniform_kernel import maximize_inlier_count

TARGET_BATCH_CELLS = 100_000  # replicates times rows
MIN_BATCH_SIZE = 4
SUBSAMPLE_COUNT = 80
MAX_SUBSAMPLE_ROWS = 2_000
MAX_SUBSAMPLE_SWEEPS = 2  # of the uniform kernel's line searches


class ReplicateBatch(NamedTuple):
    """A number of bootstrap replicates that one worker computes, and their random seed."""

    size: int
    seed: np.random.SeedSequence


@dataclass(frozen=True)
class Resampler:
    """Computes bootstrap replicates at fixed hyperparameters, by refitting or by linearization.

    Attributes
    ----------
    problem, coef
        The problem that was solved, and its solution in the penalty's parameterization.
    loss
        The loss to minimize under each replicate's weights. If None, a replicate is one linear
        step from `coef`.
    influence
        Each row's contribution to the estimating equations. It supplies what is not refitted: the
        effect of the censoring weights and, without `loss`, that of the scores.
    bread : SymmetricMatrix of shape (columns, columns)
        Maps a change in the estimating equations to a change in the coefficients.
    """

    problem: Problem
    coef: Floats
    loss: ModalLoss | None
    influence: Influence
    bread: Floats

    def __call__(self, batch: ReplicateBatch) -> Floats:
        """Return each replicate's coefficients minus the fit's, of shape (replicates, columns)."""
        rng = np.random.default_rng(batch.seed)
        problem = self.problem
        sampling = self.influence.sampling
        if self.loss and self.loss.kernel is UNIFORM:
            return _draw_subsample_deviations(
                problem, self.loss, self.coef, sampling, count=batch.size, rng=rng
            )
        counts = sampling.draw_bootstrap_counts(self.influence.score, batch.size, rng)
        deviations = self._compute_linear_step(counts) - self._step_at_unit_counts
        if not self.loss:
            return deviations
        start = np.tile(self.coef, (batch.size, 1))
        refitted = solve_irls(
            replace(problem, case_weights=counts * problem.case_weights), self.loss, start
        ).coef
        return deviations + problem.penalty.expand_coefficients(refitted - start)

    @cached_property
    def _censoring_contributions(self) -> Floats:
        return self.influence.compute_censoring_contributions()

    @cached_property
    def _step_at_unit_counts(self) -> Floats:
        return self._compute_linear_step(np.ones((1, len(self.influence.score))))

    def _compute_linear_step(self, counts: Floats) -> Floats:
        """Return the linearized part of the coefficients when each row is drawn `counts` times.

        Without `loss`, this overwrites `counts` to save memory.
        """
        influence = self.influence
        equations = np.zeros((len(counts), influence.design_matrix.shape[1]))
        if influence.censoring:
            equations += counts @ self._censoring_contributions
        if not self.loss:
            counts *= influence.score
            equations += influence.design_matrix.rmatvec(counts)
        return equations @ self.bread


def choose_batch_sizes(replicate_count: int, row_count: int) -> list[int]:
    """Return the number of replicates in each batch of a `Resampler`."""
    cell_count = max(TARGET_BATCH_CELLS, MIN_BATCH_SIZE * row_count)
    return [
        batch.stop - batch.start for batch in iter_chunks(replicate_count, row_count, cell_count)
    ]


def estimate_subsampling_covariance(
    problem: Problem, loss: ModalLoss, coef: Floats, sampling: Independent, seed: int
) -> Floats:
    """Return the covariance of a fit with the uniform kernel, for which no sandwich is valid."""
    deviations = _draw_subsample_deviations(
        problem, loss, coef, sampling, count=SUBSAMPLE_COUNT, rng=np.random.default_rng(seed)
    )
    return deviations.T @ deviations / SUBSAMPLE_COUNT


def _draw_subsample_deviations(
    problem: Problem,
    loss: ModalLoss,
    coef: Floats,
    sampling: Independent,
    *,
    count: int,
    rng: np.random.Generator,
) -> Floats:
    """Refit on `count` subsamples, and return the deviations from `coef`, (count, columns).

    A subsample has ``n^(3/4)`` of the n rows, up to half of them and up to `MAX_SUBSAMPLE_ROWS`.
    The deviations are rescaled to the full sample at the uniform kernel's cube-root rate.
    """
    row_count = len(problem.response)
    fraction = 1 / max(row_count ** (1 / 4), row_count / MAX_SUBSAMPLE_ROWS, 2)
    rate_ratio = (fraction / (1 - fraction)) ** (1 / 3)
    deviations = []
    for _ in range(count):
        row_indices = sampling.draw_subsample(row_count, fraction, rng)
        row_indices = row_indices[problem.case_weights[row_indices] > 0]
        refitted = coef
        if len(row_indices):
            subproblem = problem.take(row_indices)
            start = solve_irls(subproblem, loss, coef[None]).coef[0]
            refitted, _converged = maximize_inlier_count(
                subproblem, loss, start, MAX_SUBSAMPLE_SWEEPS
            )
        deviations.append(problem.penalty.expand_coefficients(refitted - coef) * rate_ratio)
    return np.array(deviations)
