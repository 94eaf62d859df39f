"""Chunks of rows with the design matrix of every parameter, stored in memory or streamed."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple, Protocol

from pymode.distribution.conditional import Parameter
from pymode.estimation.kernel_fit.streaming import ChunkStream, PreparedChunk
from pymode.estimation.specification import ModelSpec, has_fixed_basis, is_point_mass
from pymode.matrix import Matrix, stack_columns
from pymode.terms.binned import BinAssignment, BinnedModel, build_bins
from pymode.terms.model import AdditiveModel


class ModeBinning(NamedTuple):
    """The mode's binned model, and by term label the assignment of a chunk's rows to its bins."""

    binned_model: BinnedModel
    assignments: dict[str, BinAssignment]


class Chunk(NamedTuple):
    """A `PreparedChunk` with the design matrix of every parameter.

    Attributes
    ----------
    prepared
        The rows' predictors, response and weights.
    design_matrices
        The raw columns of each of `ModelSpec.parameters`.
    binning
        The mode's bins, or None if the columns are evaluated exactly.
    """

    prepared: PreparedChunk
    design_matrices: list[Matrix]
    binning: ModeBinning | None = None


class ChunkSource(Protocol):
    """All the rows of a fit. Their weights sum to 1 over the chunks."""

    @property
    def row_count(self) -> float:
        """The effective sample size, if the rows are independent."""

    def sum_over_chunks[Total](self, task: Callable[[Chunk], Total]) -> Total:
        """Return the sum of `task` over the chunks."""


class StoredChunk(NamedTuple):
    """A `ChunkSource` of one chunk, whose design matrices are kept in memory."""

    chunk: Chunk
    row_count: float

    @classmethod
    def from_prepared(
        cls, prepared: PreparedChunk, spec: ModelSpec, row_count: float
    ) -> StoredChunk:
        """Evaluate the raw columns of `spec` at the `prepared` rows, without binning."""
        frame = prepared.sample.frame

        def build_matrix(parameter: int, model: AdditiveModel) -> Matrix:
            if has_fixed_basis(parameter):
                return model.build_design_matrix(frame)
            term_matrices = []
            for term in model.terms:
                raw_columns = term.build_raw_columns(frame)
                term_matrices.append(
                    term.build_columns(frame) if raw_columns is None else raw_columns
                )
            return stack_columns(term_matrices)

        return cls(Chunk(prepared, _build_design_matrices(spec, build_matrix)), row_count)

    def sum_over_chunks[Total](self, task: Callable[[Chunk], Total]) -> Total:
        """Apply `task` to the chunk."""
        return task(self.chunk)


class StreamedChunks(NamedTuple):
    """A `ChunkSource` that bins the rows of a stream in every pass, and stores none.

    `binned_models` has one entry for each of `spec.parameters`.
    """

    stream: ChunkStream
    spec: ModelSpec
    binned_models: list[BinnedModel]

    @classmethod
    def from_stream(cls, stream: ChunkStream, spec: ModelSpec) -> StreamedChunks:
        """Choose the bins from the stream's subsample."""
        sample = stream.subsample.sample
        binned_models = [
            BinnedModel.from_model(model, build_bins(model, sample.frame, sample.order))
            for model in spec.models
        ]
        return cls(stream=stream, spec=spec, binned_models=binned_models)

    @property
    def row_count(self) -> float:
        """The effective sample size, if the rows are independent."""
        return self.stream.effective_sample_size

    def sum_over_chunks[Total](self, task: Callable[[Chunk], Total]) -> Total:
        """Return the sum of `task` over the chunks, in one pass."""
        binned_task = partial(_run_on_binned_chunk, self.spec, self.binned_models, task)
        return self.stream.reduce_chunks(binned_task)


def build_binned_chunk(
    spec: ModelSpec, binned_models: list[BinnedModel], prepared: PreparedChunk
) -> Chunk:
    """Return the `Chunk` of the `prepared` rows, with smooth terms evaluated at bin centers."""
    frame = prepared.sample.frame
    binned_mode = binned_models[Parameter.MODE]
    binning = ModeBinning(binned_mode, binned_mode.assign_bins(frame))

    def build_matrix(parameter: int, model: AdditiveModel) -> Matrix:
        binned_model = binned_models[parameter]
        is_mode = parameter == Parameter.MODE
        assignments = binning.assignments if is_mode else binned_model.assign_bins(frame)
        raw_columns = binned_model.build_raw_columns(frame, assignments)
        if has_fixed_basis(parameter):
            return raw_columns.multiply_right(model.raw_mapping)
        return raw_columns

    return Chunk(prepared, _build_design_matrices(spec, build_matrix), binning)


def _build_design_matrices(
    spec: ModelSpec, build_matrix: Callable[[int, AdditiveModel], Matrix]
) -> list[Matrix]:
    """Return ``build_matrix(parameter, model)`` for each parameter.

    Shape parameters with the same terms share one matrix, and so do point masses.
    """
    matrices_by_key: dict[Hashable, Matrix] = {}
    design_matrices = []
    for parameter, model in enumerate(spec.models):
        key: Hashable = parameter
        if has_fixed_basis(parameter):
            labels = tuple(term.label for term in model.terms)
            key = (is_point_mass(parameter), labels)
        if key not in matrices_by_key:
            matrices_by_key[key] = build_matrix(parameter, model)
        design_matrices.append(matrices_by_key[key])
    return design_matrices


def _run_on_binned_chunk[Total](
    spec: ModelSpec,
    binned_models: list[BinnedModel],
    task: Callable[[Chunk], Total],
    prepared: PreparedChunk,
) -> Total:
    """Bin the `prepared` rows and apply `task`. It is at module level so that it can be pickled."""
    return task(build_binned_chunk(spec, binned_models, prepared))
