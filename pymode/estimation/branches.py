"""The likelihood's fit from each branch, on the stored rows, and the choice among those fits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import compute_effective_sample_size
from pymode.control import CONTROL
from pymode.distribution.conditional import Parameter
from pymode.distribution.secondary_mode import locate_secondary_mode
from pymode.estimation.chunks import StoredChunk
from pymode.estimation.initialization import create_state, estimate_point_masses
from pymode.estimation.interval_rows import IntervalEvaluation, evaluate_rows
from pymode.estimation.kernel_fit.candidate import Candidate
from pymode.estimation.kernel_fit.streaming import PreparedChunk
from pymode.estimation.kernel_fit.tuning import tune_hyperparameters
from pymode.estimation.scoring import ScoringResult, maximize_likelihood
from pymode.estimation.smoothing import Tuner
from pymode.estimation.specification import FitState
from pymode.estimation.statistics import SerialPolicy
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel

# The mean fitted probability below the entry, under which the peak is still among the rows.
MIN_TRUNCATED_SHARE = 0.1
RETUNING_ROUNDS = 2  # of the penalties, after the lengthscales have changed


class BranchFit(NamedTuple):
    """The fit that started from the kernel fit `branch`.

    `mode_model` is the mode's model at the start, which a lasso's fit reduces to its support.
    """

    branch: Candidate
    mode_model: AdditiveModel
    source: StoredChunk
    result: ScoringResult


def fit_highest_branch(
    branches: list[Candidate],
    batch: PreparedChunk,
    tuner: Tuner,
    models: list[AdditiveModel],
    policy: SerialPolicy,
) -> BranchFit:
    """Maximize the likelihood of `batch` from each branch, and return the best fit.

    Parameters
    ----------
    branches
        The kernel fits that give the starting values.
    batch
        The stored rows.
    tuner, policy
        As in `maximize_likelihood`.
    models
        The model of the shape, and then one for each point mass.
    """
    fits = []
    for branch in branches:
        state, mode_model = create_state(branch, batch, tuner, models)
        source = StoredChunk.from_prepared(
            batch, state.spec, compute_effective_sample_size(batch.sample.weights)
        )
        state = estimate_point_masses(state, source.chunk)
        result = maximize_likelihood(state, source, policy, tuner)
        fit = BranchFit(branch=branch, mode_model=mode_model, source=source, result=result)
        fits.append(_refit_from_untruncated(fit, state, tuner, policy))
    best_fit = _select_fit(fits) if len(fits) > 1 else fits[0]
    return _tune_kernel_lengthscales(best_fit, tuner, policy)


def _refit_from_untruncated(
    fit: BranchFit, start: FitState, tuner: Tuner, policy: SerialPolicy
) -> BranchFit:
    """Return the likelier of `fit` and a refit that starts at the optimum without truncation.

    The peak can move into the truncated region, which has no rows, and stay at a poor optimum.
    """
    chunk = fit.source.chunk
    intervals = chunk.prepared.intervals
    if intervals is None or intervals.truncation is None:
        return fit
    rows = IntervalEvaluation(fit.result.state, chunk)
    truncated_share = rows.weights @ rows.truncated_probability.value
    if truncated_share < MIN_TRUNCATED_SHARE:
        return fit
    batch = chunk.prepared._replace(intervals=intervals._replace(truncation=None))
    untruncated = fit.source._replace(chunk=chunk._replace(prepared=batch))
    start = maximize_likelihood(start, untruncated, policy, tuner).state
    refit = fit._replace(result=maximize_likelihood(start, fit.source, policy, tuner))
    return max(fit, refit, key=lambda candidate: BranchScore.from_fit(candidate).log_likelihood)


class BranchScore(NamedTuple):
    """How well a fit describes the mode.

    Attributes
    ----------
    log_height
        The mean log density at its predictions.
    peak_share
        The share of the rows at which the peak, which the coefficients describe, is the prediction.
    log_likelihood
        The mean log likelihood, minus Akaike's penalty.
    """

    log_height: float
    peak_share: float
    log_likelihood: float

    @classmethod
    def from_fit(cls, fit: BranchFit) -> BranchScore:
        """Score a fit on its own rows."""
        state = fit.result.state
        rows = evaluate_rows(state, fit.source.chunk)
        _, log_ratio = locate_secondary_mode(rows.distribution)
        scale = state.unit * rows.scale
        peak_height = rows.distribution.compute_response_density(0.0) / scale / rows.link_derivative
        intervals = fit.source.chunk.prepared.intervals
        # Only a density depends on the unit, which differs between branches.
        exact_share = rows.weights @ intervals.is_exact if intervals else 1.0
        log_likelihood = rows.weights @ rows.log_likelihood - exact_share * np.log(state.unit)
        return cls(
            log_height=rows.weights @ (np.log(peak_height) + log_ratio.clip(0)),
            peak_share=float(np.sum(rows.weights * (log_ratio < 0))),
            log_likelihood=log_likelihood - fit.result.scorer.edfs.sum() / fit.source.row_count,
        )


def _select_fit(fits: list[BranchFit]) -> BranchFit:
    """Return the fit with the highest density at its predictions, or the likeliest of a tie.

    Tied fits may describe the same two modes, with the peak and the background exchanged. A fit
    whose peak is the higher one at enough rows is then preferred.
    """
    scores = [BranchScore.from_fit(fit) for fit in fits]
    min_log_height = max(score.log_height for score in scores) - np.log(CONTROL.tie_ratio)
    sort_keys = [
        (
            score.log_height >= min_log_height,
            score.peak_share > CONTROL.min_branch_share,
            score.log_likelihood,
        )
        for score in scores
    ]
    return fits[sort_keys.index(max(sort_keys))]


def _tune_kernel_lengthscales(fit: BranchFit, tuner: Tuner, policy: SerialPolicy) -> BranchFit:
    """Tune the lengthscales on which the mode's raw columns depend, and refit.

    The scoring loop cannot tune them, since it has only sums over the rows of fixed raw columns.
    """
    state = fit.result.state
    mode_blocks = state.spec.get_blocks(Parameter.MODE)
    if not any(block.term.tunes_basis and block.raw_mapping is None for block in mode_blocks):
        return fit
    batch = fit.source.chunk.prepared
    rows = evaluate_rows(state, fit.source.chunk)
    working = WorkingResponse(
        fitted=rows.mode,
        weights=rows.weights * rows.compute_information(Parameter.MODE, Parameter.MODE),
        score=rows.weights * rows.compute_score(Parameter.MODE),
        relative_scale=rows.scale,
        known_dispersion=1 / fit.source.row_count,
    )
    design_cache = tuner.mode_cache
    if fit.result.is_serial and policy.affects_tuning and batch.series:
        design_cache = design_cache.with_sampling(batch.series)
    model = tune_hyperparameters(
        design_cache, state.spec.models[Parameter.MODE], working, edf=0.0, scan=True
    )
    problem = design_cache.build_problem(model)
    # Without its score, the working response is the current fit, which the new basis must express.
    target = replace(working, score=0 * working.score).weighted_response
    mode_coef = problem.penalty.solve_least_squares(
        problem.design_matrix, working.weights[None], target[None], problem.create_zero_coef()
    )[0]
    spec = state.spec.replace_terms(Parameter.MODE, design_cache.get_trained_model(model).terms)
    other_coef = state.coef[state.spec.slices[Parameter.MODE].stop :]
    coef = np.r_[mode_coef, other_coef]
    state = FitState(spec=spec, coef=coef, unit=state.unit, rounding_sd=state.rounding_sd)
    source = StoredChunk.from_prepared(batch, spec, fit.source.row_count)
    result = maximize_likelihood(state, source, policy, tuner, tuning_rounds=RETUNING_ROUNDS)
    return fit._replace(source=source, result=result)
