"""The kernel fit to rows that are not in memory: Newton's method, with one pass for each step."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.estimation.kernel_fit.result import AggregatedStatistics, ChunkFit
from pymode.estimation.kernel_fit.serial_dependence import detect_serial_dependence
from pymode.estimation.kernel_fit.streaming import ChunkStream, PreparedChunk
from pymode.kernels.modal import scale_residuals
from pymode.matrix.symmetric_matrix import MAX_DENSE_COLUMNS, SymmetricMatrix, as_array
from pymode.noise.scale import ScaleModel
from pymode.solver.irls import Problem
from pymode.solver.links import IDENTITY
from pymode.solver.losses import ModalLoss
from pymode.solver.penalties import Penalty
from pymode.solver.working_response import WorkingResponse, linearize_at_curvature
from pymode.terms.model import AdditiveModel

MAX_PASSES = 30
TOLERANCE = 0.03  # for the size of a step, in standard errors
EIGENVALUE_TOLERANCE = 1e-9  # relative to the Hessian's largest diagonal entry


class NewtonSums(NamedTuple):
    """The sums over rows for one Newton step, and for the covariance if that step is the last.

    Attributes
    ----------
    loss, score
        The weighted loss, and minus half its gradient in the columns' coefficients.
    convex_hessian, concave_hessian
        Half the Hessian is their difference. They sum the rows of positive and negative curvature.
    information, moments
        ``X'WX`` and ``X'Wz``, for the working response z.
    score_square_sum, weight_sum
        Their ratio estimates the dispersion.
    serial_votes
        The number of rows in chunks that show serial dependence, less the number in other chunks.
    """

    loss: float
    score: Floats
    convex_hessian: SymmetricMatrix
    concave_hessian: SymmetricMatrix
    information: SymmetricMatrix
    moments: Floats
    score_square_sum: float
    weight_sum: float
    serial_votes: int


class StreamedObjective(NamedTuple):
    """The kernel objective at fixed hyperparameters, evaluated one chunk at a time.

    Attributes
    ----------
    model, penalty, loss
        The mode's model, the penalty on its coefficients, and the loss of each residual.
    scale_model
        Gives each row's relative scale; None if the scale is constant.
    start
        The subsample's coefficients. With a link, the relative scale is converted to the
        response's scale at these, so that the objective does not change between steps.
    curvature
        The result of `estimate_mean_curvature` on the subsample.
    dependence
        The user's ``dependence=`` argument.
    """

    model: AdditiveModel
    penalty: Penalty
    loss: ModalLoss
    scale_model: ScaleModel | None
    start: Floats
    curvature: float
    dependence: str

    def _linearize_chunk(
        self, coef: Floats, chunk: PreparedChunk
    ) -> tuple[Problem, WorkingResponse]:
        """Return the problem on a chunk, and its linearization at `coef`."""
        sample = chunk.sample
        scale_model = self.scale_model
        problem = Problem(
            design_matrix=self.model.build_design_matrix(sample.frame),
            response=sample.response,
            case_weights=chunk.case_weights,
            penalty=self.penalty,
            relative_scale=None
            if scale_model is None
            else scale_model.compute_relative_scale(sample.frame),
        )
        if sample.units.link != IDENTITY:
            start_fitted = problem.compute_fitted(self.start)
            problem = sample.units.to_response_problem(
                problem, chunk.raw_response, sample.frame, start_fitted
            )
        working = linearize_at_curvature(
            problem, self.loss, problem.compute_fitted(coef), self.curvature
        )
        return problem, working

    def _is_serial_chunk(self, chunk: PreparedChunk, score: Floats) -> bool:
        """Return whether a chunk is declared to be a time series, or its scores show one."""
        if chunk.series is None:
            return False
        return self.dependence == "markov" or detect_serial_dependence(
            chunk.sample,
            chunk.series,
            has_time=False,
            compute_scores=lambda indices: score[indices],
        )

    def compute_sums(self, coef: Floats, chunk: PreparedChunk) -> NewtonSums:
        """Return one chunk's contribution to the sums at `coef`."""
        problem, working = self._linearize_chunk(coef, chunk)
        design_matrix = problem.design_matrix
        residuals = problem.standardize_residuals(working.fitted)
        _, curvature_factor = problem.compute_chain_factors(working.fitted)
        curvatures = (
            self.loss.kernel.compute_score_derivative(scale_residuals(residuals, self.loss.scale))
            * curvature_factor
        )
        dispersion_sums = working.dispersion_sums
        row_count = len(residuals)
        return NewtonSums(
            loss=float(chunk.case_weights @ self.loss.compute_values(residuals)),
            score=design_matrix.rmatvec(working.score),
            convex_hessian=design_matrix.compute_information(curvatures.clip(0)),
            concave_hessian=design_matrix.compute_information((-curvatures).clip(0)),
            information=design_matrix.compute_information(working.weights),
            moments=design_matrix.rmatvec(working.weighted_response),
            score_square_sum=dispersion_sums.score_square_sum,
            weight_sum=dispersion_sums.weight_sum,
            serial_votes=row_count if self._is_serial_chunk(chunk, working.score) else -row_count,
        )

    def build_chunk_fit(self, coef: Floats, is_serial: bool, chunk: PreparedChunk) -> ChunkFit:
        """Return the fit at `coef` on one chunk."""
        problem, working = self._linearize_chunk(coef, chunk)
        return ChunkFit(
            design_matrix=problem.design_matrix,
            working=working,
            case_weights=chunk.case_weights,
            sampling=chunk.series if is_serial and chunk.series else chunk.sample.sampling,
            row_indices=chunk.sample.row_indices,
            is_screened=chunk.is_screened,
        )


class SmoothSums(NamedTuple):
    """The total weight of the rows that a smooth applies to, and its columns' weighted sums."""

    weight_sum: float
    column_sums: Floats


def center_smooths(stream: ChunkStream, model: AdditiveModel) -> AdditiveModel:
    """Return `model` with its smooths centered on all the rows, and not only on the subsample."""
    if not model.smooths:
        return model
    smooth_sums = stream.reduce_chunks(partial(_sum_smooth_columns, model))
    column_means = {
        term.label: sums.column_sums / sums.weight_sum
        for term, sums in zip(model.smooths, smooth_sums, strict=True)
        if sums.weight_sum
    }
    return model.center_smooths(column_means)


def _sum_smooth_columns(model: AdditiveModel, chunk: PreparedChunk) -> tuple[SmoothSums, ...]:
    """Return one chunk's sums for each smooth, as a tuple so that chunks add elementwise."""
    model_frame = chunk.sample.frame
    smooth_sums = []
    for term in model.smooths:
        by_values = term.compute_multiplier(model_frame)
        weight_sum = (
            chunk.case_weights.sum() if by_values is None else chunk.case_weights @ by_values
        )
        column_sums = term.build_columns(model_frame).rmatvec(chunk.case_weights)
        smooth_sums.append(SmoothSums(weight_sum=float(weight_sum), column_sums=column_sums))
    return tuple(smooth_sums)


def minimize_streamed(
    stream: ChunkStream, objective: StreamedObjective
) -> tuple[Floats, bool, AggregatedStatistics]:
    """Minimize the objective over all the rows by Newton's method, with step halving.

    Returns
    -------
    coef : ndarray
    converged : bool
        Whether a step was under `TOLERANCE` within `MAX_PASSES` passes.
    statistics : AggregatedStatistics
        The sums at `coef`.
    """
    penalty = objective.penalty
    coef = objective.start
    step = 0 * coef
    best_value: Floats | float = np.inf
    converged = False
    for _ in range(MAX_PASSES):
        trial_coef = coef + step
        trial_sums = stream.reduce_chunks(partial(objective.compute_sums, trial_coef))
        trial_value = trial_sums.loss + penalty.compute_value(trial_coef)
        if trial_value <= best_value:
            coef = trial_coef
            best_value = trial_value
            sums = trial_sums
            step = _minimize_quadratic_model(penalty, sums, coef) - coef
        else:
            step = step / 2
        column_step = penalty.expand_coefficients(step)
        squared_step = column_step @ (sums.information @ column_step)
        converged = bool(squared_step < TOLERANCE**2 * sums.score_square_sum / sums.weight_sum)
        if converged:
            break
    is_serial = sums.serial_votes > 0
    statistics = AggregatedStatistics.from_stream(
        stream,
        partial(objective.build_chunk_fit, coef, is_serial),
        information=sums.information,
        moments=sums.moments,
        mode_shift_gradient=0 * sums.moments,
        is_serial=is_serial,
    )
    return coef, converged, statistics


def _minimize_quadratic_model(penalty: Penalty, sums: NewtonSums, coef: Floats) -> Floats:
    """Return the minimizer of the penalty plus the loss's second-order expansion at `coef`.

    The rows of negative curvature are dropped if the Hessian is indefinite, or too large to check.
    """
    column_coef = penalty.expand_coefficients(coef)
    hessian = sums.convex_hessian - sums.concave_hessian
    if len(column_coef) > MAX_DENSE_COLUMNS or _is_indefinite(hessian):
        hessian = sums.convex_hessian
    return penalty.solve_normal_equations(hessian, hessian @ column_coef + sums.score)


def _is_indefinite(hessian: SymmetricMatrix) -> bool:
    min_eigenvalue = np.linalg.eigvalsh(as_array(hessian))[0]
    return bool(min_eigenvalue < -EIGENVALUE_TOLERANCE * hessian.diagonal().max())
