"""The default estimator, from the choice of branch to the corrected coefficients."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Mask, compute_weighted_quantiles
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.intervals import ObservationScheme
from pymode.data.setup import FitSetup
from pymode.data.source import find_unstreamable_option
from pymode.distribution.conditional import Parameter
from pymode.distribution.support import Support
from pymode.estimation.branches import BranchFit, fit_highest_branch
from pymode.estimation.chunks import Chunk, StreamedChunks
from pymode.estimation.correction import Corrector
from pymode.estimation.final_step import FinalFit, FinalStep, Linearization
from pymode.estimation.initialization import RESOLUTION_SHARE, find_branches, is_exact_relation
from pymode.estimation.interval_rows import evaluate_rows
from pymode.estimation.kernel_fit.candidate import PEAK_ROWS, Candidate
from pymode.estimation.kernel_fit.result import CorrectionSummary, EstimatorResult
from pymode.estimation.kernel_fit.screening import search_with_screening
from pymode.estimation.kernel_fit.selection import select_bandwidth
from pymode.estimation.kernel_fit.serial_dependence import find_trend_smooths
from pymode.estimation.kernel_fit.streaming import ChunkStream, PreparedChunk
from pymode.estimation.observation import choose_support, finalize_outcomes, is_binary
from pymode.estimation.posterior import Posterior
from pymode.estimation.replicates import ReplicateFitter
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.scoring import ScoringResult, maximize_likelihood
from pymode.estimation.smoothing import Tuner
from pymode.estimation.specification import FIRST_POINT_MASS, Adjustment
from pymode.estimation.statistics import SerialPolicy
from pymode.formula.model_frame import ModelFrame
from pymode.kernels.modal import MODAL_KERNELS
from pymode.options import Options
from pymode.solver.losses import ModalLoss
from pymode.terms.model import AdditiveModel

MAX_STORED_ROWS = 30_000  # beyond them, `PEAK_ROWS` are stored and the rest are streamed
FIXED_SCALE_PRECISION = 1e3  # a prior precision for each row, which holds the scale at its start


class LikelihoodFit(NamedTuple):
    """The maximum of the penalized likelihood: the result of lines 3 to 9.

    Attributes
    ----------
    branch_fit
        The highest branch's fit to the stored rows.
    result
        The fit to all rows.
    row_evaluation
        The distribution of `result` at the stored rows.
    streamed_chunks
        All rows, or None if they are all stored.
    """

    branch_fit: BranchFit
    result: ScoringResult
    row_evaluation: RowEvaluation
    streamed_chunks: StreamedChunks | None

    @property
    def stored_chunk(self) -> Chunk:
        """The stored rows, with their design matrices."""
        return self.branch_fit.source.chunk


class CorrectedMode(NamedTuple):
    """The result of line 10.

    Attributes
    ----------
    linearization
        The mode's scoring step, with its correction.
    loss
        The modal kernel and its bandwidth at a typical row, on the standardized response.
    corrector
        Repeats the correction in bootstrap replicates.
    """

    linearization: Linearization
    loss: ModalLoss
    corrector: Corrector


def estimate_by_likelihood(
    setup: FitSetup,
    options: Options,
    terms: DistributionTerms,
    is_inestimable: Callable[[ModelFrame], Mask] | None,
) -> EstimatorResult:
    """Fit the conditional distribution, and return the corrected mode.

    docs/method.md gives the model, and the algorithm whose line numbers this module cites.

    Parameters
    ----------
    setup, options
        The rows with the mode's model, and the user's arguments.
    terms
        Builds the models of the other predictors.
    is_inestimable
        Marks the rows of a frame whose mode the kernel fit's rows do not determine.

    Returns
    -------
    EstimatorResult
        The mode's coefficients, the fitted distribution, and the sums that inference needs.
    """
    # Lines 1 and 2: find the starting values by kernel fits. A remote row of high leverage cannot
    # move those, but could dominate the fitted scale, so such rows are screened.
    scale_model = terms.build_scale_model()
    policy = _create_serial_policy(setup, options, scale_model)
    search = partial(find_branches, setup, options, policy, scale_model)
    branches, screen = search_with_screening(setup.sample, search, CONTROL.leverage_distance)

    # Choose the response's support, which decides the rows that are intervals.
    support = choose_support(setup, options, branches[0])
    scheme = _create_scheme(setup, support, is_inestimable)
    stream = ChunkStream.from_setup(setup, options, screen, scheme)
    is_streamed = _should_stream(setup, options)
    rounding_step = _choose_rounding_step(setup, support, branches[0])
    prepared = _select_stored_rows(stream, is_streamed, rounding_step)

    # Lines 3 to 9: maximize the likelihood from each branch, and keep the highest.
    shape_model = terms.build_shape_model()
    if is_binary(support):  # two values identify neither the scale nor a change of shape
        fixed_intercept = replace(scale_model.terms[0], lam=FIXED_SCALE_PRECISION)
        scale_model = scale_model.with_terms([fixed_intercept])
        shape_model = shape_model.with_terms(shape_model.terms[:1])
    tuner = _create_tuner(setup, prepared, branches[0], scale_model, support, is_streamed)
    point_mass_models = [terms.value_model for _ in support.inflated]
    branch_fit = fit_highest_branch(
        branches, prepared, tuner, [shape_model, *point_mass_models], policy
    )
    fit = _extend_to_all_rows(branch_fit, stream if is_streamed else None, policy, tuner)

    # Line 10: correct the mode by the kernel's moments.
    corrected = _correct_mode(fit, prepared, setup, options)
    linearization = corrected.linearization

    # Line 11: regress the corrected working response on the mode's columns.
    final_fit = _solve_final_step(fit, linearization, prepared, setup.model, tuner.mode_cache)
    fitted = final_fit.problem.compute_fitted(final_fit.coef)

    # Collect the fitted distribution and the inputs of the covariance.
    result = fit.result
    posterior = Posterior.from_result(result)
    outcomes = finalize_outcomes(
        outcomes=posterior.build_outcome_model(
            fit.row_evaluation, prepared.sample, fitted, support
        ),
        terms=terms,
        setup=setup,
        curve=final_fit.predict_mode,
        options=options,
        design_effect=result.design_effects[_get_skew_block_index(result)],
    )
    working_response = linearization.compute_working_response(
        fit.row_evaluation, prepared.case_weights
    )
    bias_directions = posterior.propagate_errors(
        final_fit.problem.design_matrix, fit.stored_chunk, fit.row_evaluation, linearization
    )
    return EstimatorResult(
        model=final_fit.model,
        coef=final_fit.coef,
        statistics=final_fit.statistics,
        design_cache=final_fit.design_cache,
        problem=final_fit.problem,
        working=working_response.with_fitted(fitted),
        loss=corrected.loss,
        converged=result.converged,
        outcomes=outcomes,
        bias_directions=bias_directions,
        preprocessor=stream.preprocessor,
        correction=CorrectionSummary(offset=0.0, skew_edf=_sum_skew_edf(result)),
        replicator=ReplicateFitter(
            scorer=posterior.wide_scorer,
            source=branch_fit.source,
            corrector=corrected.corrector,
            linearization=linearization,
        ),
        is_tuned_for_dependence=policy.affects_tuning or not result.is_serial,
    )


def _create_tuner(
    setup: FitSetup,
    prepared: PreparedChunk,
    branch: Candidate,
    scale_model: AdditiveModel,
    support: Support,
    is_streamed: bool,
) -> Tuner:
    """Return the tuner, whose bases are trained on the stored rows that the kernel fit may use."""
    sample = prepared.sample
    is_kernel_row = setup.sample.weights[sample.row_indices] > 0
    kernel_sample = sample.reweight_rows(sample.weights * is_kernel_row)
    # Before the first ascent, a point mass would absorb what the start leaves unexplained. One at a
    # limit of the link is exempt, since the latent response never reaches it.
    deferred_parameters = [
        parameter
        for parameter, value in enumerate(support.inflated, start=FIRST_POINT_MASS)
        if value not in sample.units.link.limits
    ]
    return Tuner(
        mode_cache=branch.design_cache.with_sample(kernel_sample, is_exact=is_streamed),
        scale_cache=DesignMatrixCache(kernel_sample, scale_model),
        deferred_parameters=deferred_parameters,
    )


def _extend_to_all_rows(
    branch_fit: BranchFit, stream: ChunkStream | None, policy: SerialPolicy, tuner: Tuner
) -> LikelihoodFit:
    """Repeat lines 4 to 8 over `stream`, from the fit to the stored rows; None if those are all."""
    result = branch_fit.result
    streamed_chunks = None
    if stream is not None:
        # The leverages of the stored rows do not apply to the stream.
        state = replace(result.state, adjustment=Adjustment())
        streamed_chunks = StreamedChunks.from_stream(stream, state.spec)
        result = maximize_likelihood(state, streamed_chunks, policy, tuner, tuning_rounds=1)
    return LikelihoodFit(
        branch_fit=branch_fit,
        result=result,
        row_evaluation=evaluate_rows(result.state, branch_fit.source.chunk),
        streamed_chunks=streamed_chunks,
    )


def _correct_mode(
    fit: LikelihoodFit, prepared: PreparedChunk, setup: FitSetup, options: Options
) -> CorrectedMode:
    """Line 10: estimate the bias of the likelihood's mode, from the modal kernel's moments."""
    result = fit.result
    state = result.state
    source = result.scorer.source
    linearization = Linearization.from_rows(state, fit.row_evaluation)
    peak_scale = state.unit * linearization.typical_scale
    loss = _choose_loss(fit.branch_fit.branch, setup, options, peak_scale)
    # A uniform rounding error has the variance step^2 / 12.
    rounding_step = np.sqrt(12) * state.rounding_sd * state.unit
    # The corrector measures lengths in peak scales.
    corrector = Corrector(
        loss=replace(loss, scale=loss.scale / peak_scale).with_score_function(),
        row_count=source.row_count / result.tuning_effects[_get_skew_block_index(result)],
        rounding=max(rounding_step, _compute_median_step(prepared)) / peak_scale,
    )
    correction = corrector.correct_mode(state, fit.row_evaluation, source)
    return CorrectedMode(
        linearization=replace(linearization, correction=correction), loss=loss, corrector=corrector
    )


def _solve_final_step(
    fit: LikelihoodFit,
    linearization: Linearization,
    prepared: PreparedChunk,
    user_model: AdditiveModel,
    design_cache: DesignMatrixCache,
) -> FinalFit:
    """Line 11: take one scoring step for the mode, under the penalty of `user_model`."""
    step = FinalStep(
        user_model=user_model,
        start_model=fit.branch_fit.mode_model,
        design_cache=design_cache,
        result=fit.result,
        linearization=linearization,
    )
    if fit.streamed_chunks is None:
        return step.solve_in_memory(fit.row_evaluation, prepared)
    return step.solve_streamed(fit.streamed_chunks)


def _get_skew_block_index(result: ScoringResult) -> int:
    """Return the block of the skew's intercept, whose design effect stands for the shape's."""
    return result.state.spec.get_blocks(Parameter.SKEW)[0].block_index


def _sum_skew_edf(result: ScoringResult) -> float:
    """Return the effective degrees of freedom of the skew's terms, without its intercept."""
    columns = result.state.spec.slices[Parameter.SKEW]
    return result.scorer.sum_edf(slice(columns.start + 1, columns.stop))


def _create_serial_policy(
    setup: FitSetup, options: Options, scale_model: AdditiveModel
) -> SerialPolicy:
    """Return how the order of the rows is treated.

    An order that was not declared affects tuning only if a smooth term is a trend along it.
    """
    is_declared = options.dependence == "markov"
    series = setup.series
    models = [setup.model, scale_model]
    has_trend = series is not None and any(
        find_trend_smooths(model, setup.sample.frame, series) for model in models
    )
    return SerialPolicy(
        is_declared=is_declared,
        has_time=setup.has_time,
        affects_tuning=is_declared or setup.has_time or has_trend,
    )


def _create_scheme(
    setup: FitSetup, support: Support, is_inestimable: Callable[[ModelFrame], Mask] | None
) -> ObservationScheme | None:
    """Return the scheme that converts responses to intervals; None if every row is exact."""
    data = setup.data
    is_censored = not data.bounds.is_exact.all() or data.bounds.entry is not None
    is_at_limit = np.isin(support.clip_values(data.response), support.limits).any()
    # Rows outside a subsample may be censored, although none of its own is.
    can_be_censored = data.is_censorable or bool(support.limits)
    may_be_censored = setup.population is not None and can_be_censored
    has_interval_values = support.is_rounded or bool(support.inflated)
    if not (is_censored or is_at_limit or may_be_censored or has_interval_values):
        return None
    return ObservationScheme.from_sample(
        data=data,
        weights=setup.row_selection.likelihood_weights,
        support=support,
        units=setup.sample.units,
        is_inestimable=is_inestimable,
    )


def _choose_rounding_step(setup: FitSetup, support: Support, branch: Candidate) -> float:
    """Return the rounding step whose expected cost enters the objective."""
    step = setup.sample.rounding_step
    if support.is_rounded:
        # The intervals account for the rounding. A small step is kept, so that the scale stays
        # positive where each row's value is certain.
        return RESOLUTION_SHARE * step
    return 0.0 if is_exact_relation(branch, step) else step


def _compute_median_step(prepared: PreparedChunk) -> float:
    """Return the median rounding step of the rows' intervals, on the standardized response."""
    if prepared.intervals is None:
        return 0.0
    (median,) = compute_weighted_quantiles(prepared.intervals.step, prepared.sample.weights, [0.5])
    return float(median)


def _should_stream(setup: FitSetup, options: Options) -> bool:
    """Return whether the fit makes passes over chunks, instead of storing every row's columns."""
    if setup.population is not None:
        return True
    is_large = len(setup.row_selection.likelihood_order) > MAX_STORED_ROWS
    return is_large and not find_unstreamable_option(setup.data.design.formula, options)


def _select_stored_rows(
    stream: ChunkStream, is_streamed: bool, rounding_step: float
) -> PreparedChunk:
    """Return the rows whose design matrices are kept in memory, with their `rounding_step`."""
    prepared = _take_subsample(stream.subsample) if is_streamed else stream.subsample
    return prepared._replace(sample=replace(prepared.sample, rounding_step=rounding_step))


def _take_subsample(prepared: PreparedChunk) -> PreparedChunk:
    """Return the stratified subsample that represents a stream between its passes."""
    sample = prepared.sample.take_subsample(PEAK_ROWS)
    row_indices = sample.row_indices
    return PreparedChunk(
        sample=sample,
        case_weights=sample.weights,
        raw_response=prepared.raw_response[row_indices],
        is_screened=prepared.is_screened[row_indices],
        series=None if prepared.series is None else prepared.series.take(row_indices),
        intervals=None if prepared.intervals is None else prepared.intervals.take(row_indices),
    )


def _choose_loss(
    branch: Candidate, setup: FitSetup, options: Options, peak_scale: float
) -> ModalLoss:
    """Return the modal kernel and its bandwidth at a typical row, on the standardized response."""
    if options.bandwidth == "auto":
        kernel = MODAL_KERNELS[options.modal_kernel]
        return ModalLoss(CONTROL.bandwidth_ratio * peak_scale).with_kernel(kernel)
    return select_bandwidth(branch, setup.sample, options).loss
