"""Construction of solver problems from a sample and a model, with cached design matrices."""

import operator
from collections.abc import Hashable
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from pymode.data.sample import Sample
from pymode.dependence.sampling import Independent
from pymode.matrix import Matrix, stack_columns
from pymode.solver.irls import Problem
from pymode.solver.penalties import Penalty
from pymode.terms.base import Term, TermDesign, TrainingData
from pymode.terms.model import AdditiveModel

MAX_SEARCH_RANK = 120  # features of a smooth term, unless the cache is exact
MAX_CACHED_CELLS = 20_000_000


class _StackedMatrix(NamedTuple):
    """The matrices of several terms, and their horizontal concatenation."""

    term_matrices: list[Matrix]
    design_matrix: Matrix


class DesignMatrixCache:
    """Builds problems on one sample for variants of a model, and caches each term's columns.

    A variant has the same terms with other hyperparameters or penalty weights.

    Parameters
    ----------
    sample, model
        The rows, and the model whose variants are built.
    is_exact
        Whether bases have the sample's full `max_rank` and a precision that follows the penalty,
        as a final fit needs. Otherwise they are the approximations that suffice for a search.
    scale_model
        The model of the noise's log scale, if there is one.

    Attributes
    ----------
    rank
        The maximum number of features of a smooth term.
    scale_cache
        The cache of `scale_model` on the same sample, or None.
    """

    def __init__(
        self,
        sample: Sample,
        model: AdditiveModel,
        is_exact: bool = False,
        scale_model: AdditiveModel | None = None,
    ) -> None:
        self.sample = sample
        self.model = model
        self.is_exact = is_exact
        self.rank = sample.max_rank if is_exact else min(sample.max_rank, MAX_SEARCH_RANK)
        self.scale_cache = None if scale_model is None else DesignMatrixCache(sample, scale_model)
        # By term label and hyperparameters, from the least to the most recently used.
        self._blocks: dict[tuple[str, Hashable], TermDesign] = {}
        self._raw_columns: dict[str, Matrix | None] = {}
        self._last_stacked: dict[bool, _StackedMatrix] = {}  # by whether the columns are raw

    def with_sample(self, sample: Sample, is_exact: bool = False) -> DesignMatrixCache:
        """Return an empty cache for the same models on another `sample`."""
        scale_model = None if self.scale_cache is None else self.scale_cache.model
        return DesignMatrixCache(sample, self.model, is_exact=is_exact, scale_model=scale_model)

    def with_sampling(self, sampling: Independent) -> DesignMatrixCache:
        """Return a cache for the same rows under another `sampling`. The columns are shared."""
        other = copy(self)
        other.sample = replace(self.sample, sampling=sampling)
        if self.scale_cache is not None:
            other.scale_cache = self.scale_cache.with_sampling(sampling)
        return other

    def set_rounding_step(self, step: float) -> None:
        """Set the response's rounding step in place. No cached column depends on it."""
        self.sample = replace(self.sample, rounding_step=step)
        if self.scale_cache is not None:
            self.scale_cache.set_rounding_step(step)

    def get_block(self, term: Term) -> TermDesign:
        """Return the trained `term` with its columns, which are built unless they are cached."""
        key = (term.label, term.basis_key)
        term_block = self._blocks.pop(key, None)
        if term_block is None:
            self._drop_least_recent_blocks()
            training = TrainingData(
                model_frame=self.sample.frame,
                weights=self.sample.weights,
                row_order=self.sample.order,
                has_constant=self.model.has_constant,
                norm=self.model.norm,
                max_rank=self.rank,
                is_exact=self.is_exact,
            )
            term_block = term.fit_basis(training)
        self._blocks[key] = term_block
        return term_block

    def _drop_least_recent_blocks(self) -> None:
        """Evict blocks down to `MAX_CACHED_CELLS`, but keep as many as there are terms."""
        max_column_count = MAX_CACHED_CELLS / len(self.sample)
        while (
            len(self._blocks) > len(self.model.terms)
            and sum(cached.term.column_count for cached in self._blocks.values()) > max_column_count
        ):
            del self._blocks[next(iter(self._blocks))]

    def get_trained_model(self, model: AdditiveModel) -> AdditiveModel:
        """Return `model` with each term's basis trained on this sample."""
        return model.with_terms(
            replace(self.get_block(term).term, lam=term.lam) for term in model.terms
        )

    def build_penalty(self, model: AdditiveModel) -> Penalty:
        """Return the penalty of `model`, without shape constraints."""
        penalty_weights = [term.lam for term in model.terms]
        atoms = [self.get_block(term).atoms for term in model.terms]
        return model.norm.build_penalty(penalty_weights, atoms)

    def build_problem(self, model: AdditiveModel) -> Problem:
        """Return the problem of `model`, unpenalized columns first, without shape constraints."""
        term_matrices = [self.get_block(term).columns for term in model.terms]
        return Problem(
            design_matrix=self._stack_matrices(term_matrices, is_raw=False),
            response=self.sample.response,
            case_weights=self.sample.weights,
            penalty=self.build_penalty(model),
        )

    def build_constrained_problem(self) -> Problem:
        """Return the problem of the cache's own model, with its terms' shape constraints."""
        unconstrained = self.build_problem(self.model)
        trained_model = self.get_trained_model(self.model)
        return replace(unconstrained, penalty=trained_model.add_constraints(unconstrained.penalty))

    def build_raw_design_matrix(self, model: AdditiveModel) -> Matrix:
        """Return the design matrix in the terms' raw columns, which no hyperparameter affects.

        A term that has no raw columns contributes its trained ones.
        """
        for term in model.terms:
            if term.label not in self._raw_columns:
                self._raw_columns[term.label] = term.build_raw_columns(self.sample.frame)
        term_matrices = []
        for term in model.terms:
            raw_matrix = self._raw_columns[term.label]
            term_matrices.append(self.get_block(term).columns if raw_matrix is None else raw_matrix)
        is_raw = any(matrix is not None for matrix in self._raw_columns.values())
        return self._stack_matrices(term_matrices, is_raw=is_raw)

    def _stack_matrices(self, term_matrices: list[Matrix], is_raw: bool) -> Matrix:
        """Concatenate `term_matrices`, or reuse the last result if they are the same objects."""
        stacked = self._last_stacked.get(is_raw)
        if stacked is None or any(
            map(operator.is_not, term_matrices, stacked.term_matrices, strict=True)
        ):
            stacked = _StackedMatrix(term_matrices, stack_columns(term_matrices))
            self._last_stacked[is_raw] = stacked
        return stacked.design_matrix
