"""The result that the kernel fit and the likelihood fit each pass to inference."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from pymode.arrays import Floats, Ints, Mask
from pymode.data.design_cache import DesignMatrixCache
from pymode.dependence.sampling import Independent, Serial
from pymode.estimation.kernel_fit.streaming import ChunkStream, PreparedChunk, Preprocessor
from pymode.formula.data_source import InMemorySource
from pymode.matrix import Matrix, SymmetricMatrix
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.scale import ScaleModel
from pymode.solver.irls import Problem
from pymode.solver.losses import ModalLoss
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel


class ChunkFit(NamedTuple):
    """The final fit on one chunk of the rows.

    Attributes
    ----------
    design_matrix, working, case_weights
        The chunk's columns, its working response at the fit, and the weights of its rows.
    sampling
        How the chunk's rows depend on each other.
    row_indices
        Their indices in the dataset.
    is_screened
        The outliers of high leverage, which have zero weight.
    """

    design_matrix: Matrix
    working: WorkingResponse
    case_weights: Floats
    sampling: Independent
    row_indices: Ints
    is_screened: Mask


class AggregatedStatistics(NamedTuple):
    """The sums of the final fit over all its rows, and a way to compute further sums.

    Attributes
    ----------
    information, moments
        ``X'WX`` and ``X'Wz``, for the working response z.
    mode_shift_gradient
        The change in `moments` per unit of error in the mode of the pooled residuals.
    is_serial
        Whether the rows are treated as a time series.
    reduce_chunks
        Runs a task on every `ChunkFit`, and returns the sum of its results.
    build_subsample_fit
        If the rows are too many to keep, returns the `ChunkFit` of the subsample; otherwise None.
    """

    information: SymmetricMatrix
    moments: Floats
    mode_shift_gradient: Floats
    is_serial: bool
    reduce_chunks: Callable[[Callable[[ChunkFit], Any]], Any]
    build_subsample_fit: Callable[[], ChunkFit] | None = None

    @classmethod
    def from_chunk(cls, chunk_fit: ChunkFit) -> AggregatedStatistics:
        """Compute the sums of a fit that has a single chunk."""
        design_matrix = chunk_fit.design_matrix
        working = chunk_fit.working
        return cls(
            information=design_matrix.compute_information(working.weights),
            moments=design_matrix.rmatvec(working.weighted_response),
            mode_shift_gradient=design_matrix.rmatvec(working.weights * working.relative_scale),
            is_serial=isinstance(chunk_fit.sampling, Serial),
            reduce_chunks=lambda task: task(chunk_fit),
        )

    @classmethod
    def from_stream(
        cls,
        stream: ChunkStream,
        build_chunk_fit: Callable[[PreparedChunk], ChunkFit],
        information: SymmetricMatrix,
        moments: Floats,
        mode_shift_gradient: Floats,
        is_serial: bool,
    ) -> AggregatedStatistics:
        """Wrap sums that are already computed. Each further pass calls `build_chunk_fit` again."""
        is_in_memory = stream.source is None or isinstance(stream.source, InMemorySource)
        return cls(
            information=information,
            moments=moments,
            mode_shift_gradient=mode_shift_gradient,
            is_serial=is_serial,
            reduce_chunks=lambda task: stream.reduce_chunks(
                partial(_run_on_chunk_fit, build_chunk_fit, task)
            ),
            build_subsample_fit=None
            if is_in_memory
            else partial(build_chunk_fit, stream.subsample),
        )


def _run_on_chunk_fit(
    build_chunk_fit: Callable[[PreparedChunk], ChunkFit],
    task: Callable[[ChunkFit], Any],
    chunk: PreparedChunk,
) -> Any:
    return task(build_chunk_fit(chunk))


class CorrectionSummary(NamedTuple):
    """What a result reports about the correction of the smoothing bias.

    Attributes
    ----------
    offset
        The true mode minus the center of the kernel. It is nonzero only in fits from older files.
    skew_edf
        The effective degrees of freedom of the change in skewness between rows.
    """

    offset: float
    skew_edf: float


class Replicator(Protocol):
    """Refits a model under other case weights, at the hyperparameters of the original fit."""

    @property
    def case_weights(self) -> Floats:
        """The case weights of the original fit."""

    def fit_replicate(self, factors: Floats) -> WorkingResponse:
        """Refit with the case weights multiplied by `factors`; return the working response."""


class EstimatorResult(NamedTuple):
    """The estimated mode, with everything that its covariance and its result object need.

    Attributes
    ----------
    model, coef
        The mode's model, with its bases fitted, and its penalized coefficients.
    statistics
        The sums over all the rows.
    design_cache, problem, working
        The rows in memory, which may be a subsample; the problem on them; and its linearization.
    loss
        The modal kernel and its bandwidth.
    converged
        Whether the estimator's iterations met their tolerance.
    bias_directions
        A row for each possible remaining bias, with the change that it makes to ``X'Wz``.
    outcomes
        The conditional distribution, from a likelihood fit.
    scale_model
        The fitted ``spread=`` formula, from a kernel fit.
    preprocessor
        Prepares other rows of the same data as the fitted rows were prepared.
    correction
        The summary of the bias correction; None without ``debias``.
    is_at_grid_edge
        Whether cross-validation selected a bandwidth at an end of its grid.
    replicator
        Refits the bootstrap replicates of a bias-corrected fit.
    is_tuned_for_dependence
        False if the rows are a time series, but the penalties were tuned as for independent rows.
    """

    model: AdditiveModel
    coef: Floats
    statistics: AggregatedStatistics
    design_cache: DesignMatrixCache
    problem: Problem
    working: WorkingResponse
    loss: ModalLoss
    converged: bool
    bias_directions: Floats
    outcomes: OutcomeModel | None = None
    scale_model: ScaleModel | None = None
    preprocessor: Preprocessor | None = None
    correction: CorrectionSummary | None = None
    is_at_grid_edge: bool = False
    replicator: Replicator | None = None
    is_tuned_for_dependence: bool = True
