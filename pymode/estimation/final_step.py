"""The last step: the corrected mode as weighted least squares, under the user's penalty.

This is line 11 of the algorithm in docs/method.md.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.data.design_cache import DesignMatrixCache
from pymode.dependence.sampling import Independent
from pymode.distribution.conditional import Parameter
from pymode.estimation.chunks import ModeBinning, StreamedChunks, build_binned_chunk
from pymode.estimation.correction import ModeCorrection
from pymode.estimation.interval_rows import evaluate_rows
from pymode.estimation.kernel_fit.normal_equations import NormalEquations, TuningProblem
from pymode.estimation.kernel_fit.result import AggregatedStatistics, ChunkFit
from pymode.estimation.kernel_fit.selection import copy_searched_hyperparameters, tune_user_model
from pymode.estimation.kernel_fit.streaming import PreparedChunk
from pymode.estimation.kernel_fit.tuning import tune_from_normal_equations
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.scoring import ScoringResult
from pymode.estimation.specification import FitState
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix
from pymode.solver.irls import Problem
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA
from pymode.solver.working_response import WorkingResponse
from pymode.terms.binned import BinnedModel
from pymode.terms.model import AdditiveModel

SOLVE_COUNT = 2  # the second solve is a step of iterative refinement, for exact fits


@dataclass(frozen=True)
class Linearization:
    """The mode's Fisher scoring step, with the other parameters held fixed.

    Attributes
    ----------
    state
        The likelihood's fit, at which the step is taken.
    typical_scale, typical_information
        The geometric mean of the scale, and the mode's information at a row that has it. Dividing
        by the latter gives the weights a mean near 1, as in the kernel objective, so that ``lam``
        has the same units in both.
    correction
        The correction that is added to the mode, if any.
    """

    state: FitState
    typical_scale: float
    typical_information: float
    correction: ModeCorrection | None = None

    @classmethod
    def from_rows(cls, state: FitState, row_evaluation: RowEvaluation) -> Linearization:
        """Take the typical values from the stored rows, whose weights sum to 1."""
        scale = row_evaluation.scale
        mean_log_scale = np.average(np.log(scale), weights=row_evaluation.latent_weights)
        typical_scale = float(np.exp(mean_log_scale))
        information = row_evaluation.compute_information(Parameter.MODE, Parameter.MODE)
        mean_unit_information = float(row_evaluation.weights @ (information * scale**2))
        return cls(
            state=state,
            typical_scale=typical_scale,
            typical_information=mean_unit_information / typical_scale**2,
        )

    def compute_working_response(
        self, row_evaluation: RowEvaluation, case_weights: Floats
    ) -> WorkingResponse:
        """Return the least-squares problem of the step, on the standardized response.

        With each row's score and information for the mode, and the shift from its correction::

            response = unit * (mode + shift * scale + score / information)
            weight = case_weight * information / typical_information
        """
        unit = self.state.unit
        scale = row_evaluation.scale
        row_factors = case_weights / self.typical_information
        shifts = 0.0 if self.correction is None else self.correction.compute_shifts(row_evaluation)
        information = row_evaluation.compute_information(Parameter.MODE, Parameter.MODE)
        return WorkingResponse(
            fitted=unit * (row_evaluation.mode + shifts * scale),
            weights=row_factors * information,
            score=row_factors * unit * row_evaluation.compute_score(Parameter.MODE),
            relative_scale=scale / self.typical_scale,
        )


class FinalFit(NamedTuple):
    """The result of the last step.

    Attributes
    ----------
    model, coef
        The mode's trained model, and its coefficients.
    design_cache, problem
        The design matrices and the penalized problem, on the stored rows.
    statistics
        The sums over all rows, from which the covariance is computed.
    """

    model: AdditiveModel
    coef: Floats
    design_cache: DesignMatrixCache
    problem: Problem
    statistics: AggregatedStatistics

    def predict_mode(self, frame: ModelFrame) -> Floats:
        """Return the mode's linear predictor at the rows of `frame`, in standardized units."""
        design_matrix = self.model.build_design_matrix(frame)
        return design_matrix.matvec(self.problem.penalty.expand_coefficients(self.coef))


class FinalStep(NamedTuple):
    """Solves the `Linearization` under the user's penalty, constraints and hyperparameters.

    Attributes
    ----------
    user_model, start_model
        The mode's model as the user gave it, and as the kernel fit tuned it.
    design_cache
        The mode's design matrices on the stored rows.
    result
        The likelihood's fit.
    linearization
        Gives the working response and the weights of the step.
    """

    user_model: AdditiveModel
    start_model: AdditiveModel
    design_cache: DesignMatrixCache
    result: ScoringResult
    linearization: Linearization

    @property
    def _tuned_model(self) -> AdditiveModel:
        """The mode's model, with the likelihood's penalties in the units of the linearization."""
        if self.start_model.selects_slopes:  # the likelihood saw only the lasso's support
            return self.start_model
        model = self.result.state.spec.models[Parameter.MODE]
        factor = 1 / self.linearization.typical_information
        return model.with_terms(
            replace(term, lam=min(factor * term.lam, INACTIVE_LAMBDA)) for term in model.terms
        )

    @property
    def _needs_retuning(self) -> bool:
        """Whether the user's penalty is not the one that the likelihood tuned."""
        model = self.user_model
        if model.norm.induces_sparsity:
            return True
        default_terms = model.reset_hyperparameters().terms
        return any(
            term.tunes_lam != default.tunes_lam or term.tunes_basis != default.tunes_basis
            for term, default in zip(model.terms, default_terms, strict=True)
        )

    @property
    def _edf(self) -> float:
        """The effective degrees of freedom of the mode in the likelihood's fit."""
        return self.result.scorer.sum_edf(self.result.state.spec.slices[Parameter.MODE])

    def solve_in_memory(self, row_evaluation: RowEvaluation, prepared: PreparedChunk) -> FinalFit:
        """Solve on the `prepared` chunk, which has every row."""
        working_response = self.linearization.compute_working_response(
            row_evaluation, prepared.case_weights
        )
        if self._needs_retuning:
            model = tune_user_model(
                user_model=self.user_model,
                design_cache=self.design_cache,
                searched_model=self._tuned_model,
                working=working_response,
                edf=self._edf,
            )
        else:
            model = copy_searched_hyperparameters(self.user_model, self._tuned_model)

        is_serial = self.result.is_serial
        sampling = _get_sampling(prepared, is_serial)
        sample = replace(prepared.sample, weights=prepared.case_weights, sampling=sampling)
        design_cache = DesignMatrixCache(sample, model, is_exact=True)
        problem = design_cache.build_constrained_problem()
        # The solver takes a batch of problems, which here has one member.
        batch_coef = problem.create_zero_coef()
        for _ in range(SOLVE_COUNT):
            batch_coef = problem.penalty.solve_least_squares(
                problem.design_matrix,
                working_response.weights[None],
                working_response.weighted_response[None],
                batch_coef,
            )
        coef = batch_coef[0]

        working_response = working_response.with_fitted(problem.compute_fitted(coef))
        chunk_fit = _create_chunk_fit(problem.design_matrix, working_response, prepared, is_serial)
        statistics = AggregatedStatistics.from_chunk(chunk_fit)
        return FinalFit(
            model=design_cache.get_trained_model(model),
            coef=coef,
            design_cache=design_cache,
            problem=problem,
            statistics=statistics,
        )

    def solve_streamed(self, source: StreamedChunks) -> FinalFit:
        """Solve the normal equations, which are summed in one pass over `source`."""
        design_cache = self.design_cache
        step = self._create_streamed_step(source)
        equations = source.stream.reduce_chunks(step.sum_normal_equations)
        model = step.final_model.model
        if self._needs_retuning:
            tuning_problem = TuningProblem(
                design_cache=None,
                normal_equations=equations,
                dispersion=equations.dispersion_sums.estimate_dispersion(self._edf),
                design_effects=[1.0] * len(model.terms),
                residual_df=source.row_count,
            )
            model = tune_from_normal_equations(design_cache, model, tuning_problem)

        information, moments = equations.transform_to_columns(model)
        penalty = model.add_constraints(design_cache.build_penalty(model))
        coef = penalty.solve_normal_equations(information, moments)

        step = step._replace(final_model=step.final_model._replace(model=model))
        statistics = AggregatedStatistics.from_stream(
            stream=source.stream,
            build_chunk_fit=partial(step.create_chunk_fit, penalty.expand_coefficients(coef)),
            information=information,
            moments=moments,
            mode_shift_gradient=np.zeros_like(moments),
            is_serial=step.is_serial,
        )
        sample = design_cache.sample
        design_matrix = model.build_design_matrix(sample.frame)
        return FinalFit(
            model=model,
            coef=coef,
            design_cache=design_cache,
            problem=Problem(design_matrix, sample.response, sample.weights, penalty),
            statistics=statistics,
        )

    def _create_streamed_step(self, source: StreamedChunks) -> StreamedStep:
        """Bin the user's model as `source` bins the mode, and center it over all rows."""
        model = copy_searched_hyperparameters(self.user_model, self._tuned_model)
        trained_model = self.design_cache.get_trained_model(model)
        bins = source.binned_models[Parameter.MODE].bins
        binned_model = BinnedModel.from_model(trained_model, bins)
        return StreamedStep(
            linearization=self.linearization,
            binned_models=source.binned_models,
            final_model=binned_model.center_smooths(self.result.scorer.curvature.bin_masses),
            is_serial=self.result.is_serial,
        )


class StreamedStep(NamedTuple):
    """Evaluates the `Linearization` at each chunk of a stream.

    Attributes
    ----------
    linearization
        Gives the working response and the weights of the step.
    binned_models
        The likelihood's model of each parameter.
    final_model
        The mode's model in the last step, on the same bins.
    is_serial
        Whether the rows are a time series.
    """

    linearization: Linearization
    binned_models: list[BinnedModel]
    final_model: BinnedModel
    is_serial: bool

    def sum_normal_equations(self, prepared: PreparedChunk) -> NormalEquations:
        """Return one chunk's contribution to the normal equations of the raw columns."""
        _, raw_columns, working_response = self._linearize_chunk(prepared)
        return NormalEquations.from_working_response(raw_columns, working_response)

    def create_chunk_fit(self, coef: Floats, prepared: PreparedChunk) -> ChunkFit:
        """Return the fit with the coefficients `coef` at one chunk."""
        binning, raw_columns, working_response = self._linearize_chunk(prepared)
        design_matrix = raw_columns.multiply_right(self.final_model.model.raw_mapping)
        working_response = working_response.with_fitted(design_matrix.matvec(coef))
        binning_error = self.final_model.compute_binning_error(
            prepared.sample.frame, binning.assignments, coef
        )
        working_response = replace(working_response, fitted=working_response.fitted + binning_error)
        return _create_chunk_fit(design_matrix, working_response, prepared, self.is_serial)

    def _linearize_chunk(
        self, prepared: PreparedChunk
    ) -> tuple[ModeBinning, Matrix, WorkingResponse]:
        """Return a chunk's bins, the raw columns of `final_model`, and their working response."""
        state = self.linearization.state
        chunk = build_binned_chunk(state.spec, self.binned_models, prepared)
        binning = chunk.binning
        assert binning is not None
        row_evaluation = evaluate_rows(state, chunk)
        working_response = self.linearization.compute_working_response(
            row_evaluation, prepared.case_weights
        )
        # The binned columns cannot fit the binning error, so it is removed from their response.
        binned_fitted = working_response.fitted - state.unit * row_evaluation.binning_error
        if self.final_model.has_raw_columns_of(binning.binned_model):
            raw_columns = chunk.design_matrices[Parameter.MODE]
        else:
            raw_columns = self.final_model.build_raw_columns(
                prepared.sample.frame, binning.assignments
            )
        return binning, raw_columns, replace(working_response, fitted=binned_fitted)


def _get_sampling(prepared: PreparedChunk, is_serial: bool) -> Independent:
    """Return the chunk's time order if the rows are a time series, or else its own scheme."""
    if is_serial and prepared.series is not None:
        return prepared.series
    return prepared.sample.sampling


def _create_chunk_fit(
    design_matrix: Matrix,
    working_response: WorkingResponse,
    prepared: PreparedChunk,
    is_serial: bool,
) -> ChunkFit:
    """Collect what inference needs of the fit at one chunk."""
    return ChunkFit(
        design_matrix=design_matrix,
        working=working_response,
        case_weights=prepared.case_weights,
        sampling=_get_sampling(prepared, is_serial),
        row_indices=prepared.sample.row_indices,
        is_screened=prepared.is_screened,
    )
