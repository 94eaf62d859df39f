"""The normal equations of a working response, and each term's marginal likelihood from them.

A term's raw columns span the columns of all its variants, which are copies of the term with other
hyperparameters. So one pass over the rows serves a whole search over hyperparameters.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, compute_effective_sample_size
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.matrix import Matrix, SymmetricMatrix, as_array, compute_cross_gram, invert_information
from pymode.matrix.symmetric_matrix import select_submatrix
from pymode.runtime import update_progress
from pymode.solver.marginal_likelihood import (
    INACTIVE_LAMBDA,
    Evidence,
    compute_schur_complement,
    optimize_ridge,
)
from pymode.solver.working_response import DispersionSums, WorkingResponse
from pymode.terms.base import Term, TermLikelihood
from pymode.terms.model import AdditiveModel

MAX_RECOMPUTED_ROWS = 30_000  # a variant with other raw columns costs a pass over the rows


class NormalEquations(NamedTuple):
    """``X'WX`` and ``X'Wz`` for raw columns X, and the sums that estimate the dispersion."""

    information: SymmetricMatrix
    moments: Floats
    dispersion_sums: DispersionSums

    @classmethod
    def from_working_response(
        cls, raw_design_matrix: Matrix, working: WorkingResponse
    ) -> NormalEquations:
        """Sum over the rows of a design matrix of raw columns."""
        return cls(
            information=raw_design_matrix.compute_information(working.weights),
            moments=raw_design_matrix.rmatvec(working.weighted_response),
            dispersion_sums=working.dispersion_sums,
        )

    def transform_to_columns(self, model: AdditiveModel) -> tuple[SymmetricMatrix, Floats]:
        """Return ``X'WX`` and ``X'Wz`` for the columns of a model whose bases are fitted."""
        information = model.map_from_raw(model.map_from_raw(self.information).T)
        return information, model.map_from_raw(self.moments)


@dataclass(frozen=True)
class TuningProblem:
    """The inputs to the tuning of hyperparameters by marginal likelihood.

    Attributes
    ----------
    design_cache
        Fits the bases of variants. If it is None, each term keeps its basis.
    dispersion
        The variance of the score over the information.
    design_effects
        For each term, the factor by which dependence inflates the variance of its score.
    residual_df
        The effective sample size, less the number of unpenalized columns.
    working
        The working response, if `normal_equations` sums over the rows of `design_cache`.
    """

    design_cache: DesignMatrixCache | None
    normal_equations: NormalEquations
    dispersion: float
    design_effects: list[float]
    residual_df: float
    working: WorkingResponse | None = None

    @classmethod
    def from_working_response(
        cls,
        design_cache: DesignMatrixCache,
        model: AdditiveModel,
        working: WorkingResponse,
        edf: float,
    ) -> TuningProblem:
        """Sum over the rows of `design_cache`. The fit's `edf` enters the dispersion."""
        sample = design_cache.sample
        normal_equations = NormalEquations.from_working_response(
            design_cache.build_raw_design_matrix(model), working
        )
        design_effects = [
            sample.sampling.estimate_design_effect(
                design_cache.get_block(term).columns, working.score
            )
            if term.has_free_hyperparameters and not term.is_variance
            else 1.0
            for term in model.terms
        ]
        return cls(
            design_cache=design_cache,
            normal_equations=normal_equations,
            dispersion=working.estimate_dispersion(edf),
            design_effects=design_effects,
            residual_df=compute_effective_sample_size(sample.weights)
            - sample.unpenalized_column_count,
            working=working,
        )

    def get_trained_term(self, term: Term) -> Term:
        """Return a variant of a term with its basis fitted."""
        return term if self.design_cache is None else self.design_cache.get_block(term).term

    def iter_likelihoods(
        self, model: AdditiveModel, term_indices: list[int]
    ) -> Iterator[ConditionalLikelihood]:
        """Yield the marginal likelihood of each of some consecutive terms.

        Several terms are the smooths for the levels of one factor. They share one inverse of the
        information, from which each is removed in turn.
        """
        fitted_model = model.with_terms(map(self.get_trained_term, model.terms))
        slices = fitted_model.slices
        raw_slices = fitted_model.raw_slices
        column_counts = [term.column_count for term in fitted_model.terms]
        ridge = np.repeat([term.lam for term in model.terms], column_counts)
        # This has a row for each raw column, and a column for each column of the model.
        raw_cross_information = fitted_model.map_from_raw(self.normal_equations.information).T
        information = fitted_model.map_from_raw(raw_cross_information)
        moments = fitted_model.map_from_raw(self.normal_equations.moments)

        is_shared = len(term_indices) > 1
        is_included = ridge < INACTIVE_LAMBDA
        is_included[slices[term_indices[0]].start : slices[term_indices[-1]].stop] = is_shared
        column_indices = np.flatnonzero(is_included)
        inverse = invert_information(
            select_submatrix(information, column_indices), ridge[column_indices]
        )
        included = NuisanceBlock(
            column_indices=column_indices, inverse=inverse, coef=inverse @ moments[column_indices]
        )
        for index in term_indices:
            cross_information = raw_cross_information[raw_slices[index]]
            nuisance = (
                included.remove_columns(slices[index], cross_information) if is_shared else included
            )
            yield ConditionalLikelihood(
                tuning_problem=self,
                model=model,
                term_index=index,
                raw_columns=raw_slices[index],
                cross_information=cross_information,
                nuisance=nuisance,
            )


class NuisanceBlock(NamedTuple):
    """The columns that are integrated out of a term's marginal likelihood.

    Attributes
    ----------
    column_indices
        Their indices in the model's design matrix.
    inverse, coef
        The inverse of their penalized information, and their coefficients in a fit of them alone.
    """

    column_indices: Ints
    inverse: SymmetricMatrix
    coef: Floats

    def remove_columns(self, term_columns: slice, cross_information: Any) -> NuisanceBlock:
        """Remove a term's columns from the fit, by downdating the inverse and the coefficients.

        The result keeps only the columns whose `cross_information` with the term is nonzero.
        """
        is_term_column = (term_columns.start <= self.column_indices) & (
            self.column_indices < term_columns.stop
        )
        is_coupled = abs(cross_information).sum(axis=0)[self.column_indices] > 0
        kept_indices = np.flatnonzero(is_coupled & ~is_term_column)
        indices = np.r_[kept_indices, np.flatnonzero(is_term_column)]
        inverse = as_array(select_submatrix(self.inverse, indices))
        coef = self.coef[indices]
        kept = slice(len(kept_indices))
        removed = slice(len(kept_indices), None)
        regression = inverse[kept, removed] @ invert_information(inverse[removed, removed])
        return NuisanceBlock(
            column_indices=self.column_indices[kept_indices],
            inverse=inverse[kept, kept] - regression @ inverse[removed, kept],
            coef=coef[kept] - regression @ coef[removed],
        )


class ConditionalLikelihood(TermLikelihood):
    """The marginal likelihood of one term's variants, with the other terms integrated out.

    Parameters
    ----------
    tuning_problem
        The normal equations of the raw columns of all terms.
    model, term_index
        The model, and the term's index in it.
    raw_columns
        The term's slice of the raw columns.
    cross_information
        The information between those raw columns (rows) and all of the model's columns.
    nuisance
        The columns to integrate out.
    """

    tuning_problem: TuningProblem

    def __init__(
        self,
        tuning_problem: TuningProblem,
        model: AdditiveModel,
        term_index: int,
        raw_columns: slice,
        cross_information: Any,
        nuisance: NuisanceBlock,
    ) -> None:
        self.tuning_problem = tuning_problem
        self._model = model
        self._nuisance = nuisance
        term = model.terms[term_index]
        self._term = term
        design_cache = tuning_problem.design_cache
        self.max_rank = 0 if design_cache is None else design_cache.rank
        self.has_rows = (
            design_cache is not None
            and tuning_problem.working is not None
            and len(design_cache.sample) <= MAX_RECOMPUTED_ROWS
        )
        self.dispersion = tuning_problem.dispersion * tuning_problem.design_effects[term_index]
        self._fixed_lam = np.nan if term.tunes_lam else term.lam
        # Cap the edf: near interpolation the dispersion estimate tends to 0, which inflates the
        # marginal likelihood.
        self._max_edf = (
            np.inf
            if term.is_variance
            else max(tuning_problem.residual_df * CONTROL.max_edf_share, 1)
        )
        self._raw_information, self._raw_score = self._eliminate_nuisance(
            gram=tuning_problem.normal_equations.information[raw_columns, raw_columns],
            nuisance_cross=cross_information[:, nuisance.column_indices],
            moments=tuning_problem.normal_equations.moments[raw_columns],
        )
        self._evidence_cache: dict[Hashable, Evidence] = {}

    def _eliminate_nuisance(
        self, gram: SymmetricMatrix, nuisance_cross: Any, moments: Floats
    ) -> tuple[Floats, Floats]:
        """Return the information and score of some columns, with the nuisance integrated out."""
        information = compute_schur_complement(gram, nuisance_cross.T, self._nuisance.inverse)
        return information, moments - nuisance_cross @ self._nuisance.coef

    def get_raw_statistics(self) -> tuple[Floats, Floats]:
        """Return the information and score of the term's raw columns."""
        return self._raw_information, self._raw_score

    def compute_evidence(self, information: Floats, score: Floats) -> Evidence:
        """Return the best lambda for columns with this information and score, and its gain."""
        return optimize_ridge(
            information, score, self.dispersion, lam=self._fixed_lam, max_edf=self._max_edf
        )

    def __call__(self, term: Term) -> Evidence:
        """Return the best lambda for a variant of the term, and its gain."""
        key = term.basis_key
        if key not in self._evidence_cache:
            update_progress()
            information, score = self.get_raw_statistics()
            raw_to_columns = self.tuning_problem.get_trained_term(term).raw_mapping
            if raw_to_columns is not None:
                information = raw_to_columns.T @ information @ raw_to_columns
                score = score @ raw_to_columns
            elif key != self._term.basis_key:
                information, score = self._compute_from_rows(term)
            self._evidence_cache[key] = self.compute_evidence(information, score)
        return self._evidence_cache[key]

    def _compute_from_rows(self, term: Term) -> tuple[Floats, Floats]:
        """Return the information and score of a variant that the raw columns do not span."""
        design_cache = self.tuning_problem.design_cache
        working = self.tuning_problem.working
        assert design_cache is not None and working is not None
        term_matrix = design_cache.get_block(term).columns
        design_matrix = design_cache.build_problem(self._model).design_matrix
        cross_information = compute_cross_gram(term_matrix, design_matrix, working.weights)
        return self._eliminate_nuisance(
            gram=term_matrix.compute_gram(working.weights),
            nuisance_cross=cross_information[:, self._nuisance.column_indices],
            moments=term_matrix.rmatvec(working.weighted_response),
        )

    def count_columns(self, term: Term) -> int:
        """Return the number of columns of a variant."""
        return self.tuning_problem.get_trained_term(term).column_count
