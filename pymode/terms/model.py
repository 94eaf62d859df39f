"""The additive model: a list of terms, and the norm that penalizes them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from pymode.arrays import Floats, Mask
from pymode.formula.model_frame import LinearLayout, ModelFrame
from pymode.matrix import Matrix, stack_columns
from pymode.matrix.indexed import build_sparse_block_diagonal, build_sparse_identity
from pymode.solver.norms import COEFFICIENT_NORM, KERNEL_NORM, Norm
from pymode.solver.penalties import Cone, Penalty
from pymode.terms.base import Term
from pymode.terms.fixed import FixedEffect
from pymode.terms.linear import LinearTerm
from pymode.terms.random import RandomEffect
from pymode.terms.smooth import Smooth

MIN_TARGET_EDF = 4  # of each smooth term, in `increase_flexibility`


@dataclass(frozen=True)
class AdditiveModel:
    """The terms of a model, at particular hyperparameters.

    Attributes
    ----------
    terms : list of Term
        In this order: the unpenalized linear term, fixed effects, penalized linear terms, random
        effects and smooth terms. The design matrix has their columns in the same order.
    norm : Norm
        The norm of each term's coefficients in the penalty.
    """

    terms: list[Term]
    norm: Norm

    # Terms by kind

    @property
    def unpenalized_term(self) -> LinearTerm:
        """The unpenalized linear term."""
        return cast(LinearTerm, self.terms[0])

    @property
    def fixed_effects(self) -> list[FixedEffect]:
        """The fixed effects with many levels."""
        return [term for term in self.terms if isinstance(term, FixedEffect)]

    @property
    def penalized_terms(self) -> list[Term]:
        """The terms that have a penalty."""
        return self.terms[1 + len(self.fixed_effects) :]

    @property
    def random_effects(self) -> list[RandomEffect]:
        """The random effects."""
        return [term for term in self.terms if isinstance(term, RandomEffect)]

    @property
    def smooths(self) -> list[Smooth]:
        """The smooth terms, which are reported as functions and not by their coefficients."""
        return [term for term in self.terms if isinstance(term, Smooth)]

    @property
    def tested_terms(self) -> list[RandomEffect | Smooth]:
        """The terms whose coefficients are tested jointly."""
        return [*self.random_effects, *self.smooths]

    @property
    def layout(self) -> LinearLayout:
        """The coding of the formula's linear matrix."""
        return self.unpenalized_term.layout

    @property
    def has_constant(self) -> bool:
        """Whether the unpenalized columns span the constant."""
        return bool(self.unpenalized_term.constant_coef.any())

    @property
    def selects_slopes(self) -> bool:
        """Whether the penalty selects among the linear columns, which invalidates their tests."""
        return self.norm.induces_sparsity and bool(self.penalized_terms) and not self.smooths

    # Hyperparameters

    @property
    def has_free_hyperparameters(self) -> bool:
        """Whether any term has a hyperparameter that is tuned, and not fixed."""
        return any(term.has_free_hyperparameters for term in self.terms)

    def with_terms(self, terms: Iterable[Term]) -> AdditiveModel:
        """Return a model with `terms` and the same norm."""
        return replace(self, terms=list(terms))

    def scale_hyperparameters(self, lengthscale_factor: float, lam_factor: float) -> AdditiveModel:
        """Multiply free lengthscales by `lengthscale_factor`, and each free lam by `lam_factor`."""
        return self.with_terms(
            term.scale_hyperparameters(lengthscale_factor, lam_factor) for term in self.terms
        )

    def reset_hyperparameters(self) -> AdditiveModel:
        """Return the model with all hyperparameters free, and at their initial values."""
        return self.with_terms(term.reset_hyperparameters() for term in self.terms)

    def increase_flexibility(self, target_edf: float, max_lam: float) -> AdditiveModel:
        """Divide `target_edf` among the smooth terms; see `Term.increase_flexibility`."""
        edf_per_term = max(target_edf / max(len(self.smooths), 1), MIN_TARGET_EDF)
        return self.with_terms(
            term.increase_flexibility(edf_per_term, max_lam) for term in self.terms
        )

    def to_search_model(self) -> AdditiveModel:
        """Return the model for the search, in which a ridge replaces a slow lasso on smooths."""
        if not (self.norm.induces_sparsity and self.smooths):
            return self
        supports_kernel_norm = all(term.supports_norm(KERNEL_NORM) for term in self.smooths)
        ridge_terms = [
            replace(term, lam=term.initial_lam, tunes_lam=True) for term in self.penalized_terms
        ]
        return AdditiveModel(
            terms=[self.unpenalized_term, *ridge_terms],
            norm=KERNEL_NORM if supports_kernel_norm else COEFFICIENT_NORM,
        )

    # Columns. These members require terms whose bases are fitted.

    def build_design_matrix(self, model_frame: ModelFrame) -> Matrix:
        """Return the design matrix at the rows of `model_frame`."""
        return stack_columns([term.build_columns(model_frame) for term in self.terms])

    def center_smooths(self, means: dict[str, Floats]) -> AdditiveModel:
        """Subtract column `means`, by label, from the smooth terms that are to have mean zero."""

        def center_term(term: Term) -> Term:
            if not isinstance(term, Smooth) or term.label not in means:
                return term
            is_centered = term.level is not None if term.by else self.has_constant
            # Every offset becomes a new array, which `BinnedModel.has_raw_columns_of` detects.
            return replace(term, offset=term.offset + is_centered * means[term.label])

        return self.with_terms(map(center_term, self.terms))

    @property
    def slices(self) -> list[slice]:
        """The columns of each term in the design matrix."""
        return _build_slices(term.column_count for term in self.terms)

    @property
    def smooth_slices(self) -> list[slice]:
        """The columns of each term in `smooths`."""
        return self.slices[len(self.terms) - len(self.smooths) :]

    @property
    def tested_slices(self) -> list[slice]:
        """The columns of each term in `tested_terms`."""
        return self.slices[len(self.terms) - len(self.tested_terms) :]

    @property
    def random_slices(self) -> list[slice]:
        """The columns of each term in `random_effects`."""
        return self.tested_slices[: len(self.random_effects)]

    @property
    def named_terms(self) -> list[tuple[FixedEffect | RandomEffect | Smooth, slice]]:
        """Each term that is not part of the linear matrix, with its columns."""
        return [
            (term, columns)
            for term, columns in zip(self.terms, self.slices, strict=True)
            if isinstance(term, FixedEffect | RandomEffect | Smooth)
        ]

    def add_constraints(self, penalty: Penalty) -> Penalty:
        """Return `penalty` with any linear inequality constraints of the terms."""
        constraints = [term.build_constraints() for term in self.terms]
        if not any(len(matrix) for matrix in constraints):
            return penalty
        return Cone(penalty.strength, block_diag(*constraints))

    @property
    def is_aliased(self) -> Mask:
        """For each column of the linear matrix, whether it was dropped as collinear."""
        retained = np.concatenate(
            [term.column_indices for term in self.terms if isinstance(term, LinearTerm)]
        )
        return ~np.isin(np.arange(len(self.unpenalized_term.constant_coef)), retained)

    def build_params_mapping(self) -> Floats:
        """Return the matrix that converts all coefficients to those of the linear matrix."""
        mapping = np.zeros((len(self.unpenalized_term.constant_coef), self.slices[-1].stop))
        for term, columns in zip(self.terms, self.slices, strict=True):
            if isinstance(term, LinearTerm):
                mapping[:, columns] = term.build_params_mapping()
        return mapping

    # Raw columns

    @cached_property
    def raw_mapping(self) -> sparse.csr_array:
        """The block diagonal matrix M with ``columns = raw_columns @ M``."""
        return build_sparse_block_diagonal(
            [
                build_sparse_identity(term.column_count)
                if term.raw_mapping is None
                else term.raw_mapping
                for term in self.terms
            ]
        )

    @property
    def raw_slices(self) -> list[slice]:
        """The raw columns of each term."""
        return _build_slices(
            term.column_count if term.raw_mapping is None else len(term.raw_mapping)
            for term in self.terms
        )

    def map_from_raw(self, raw: Any) -> Any:
        """Return ``raw_mapping' raw``, for a dense or sparse `raw` with a row per raw column."""
        if all(term.raw_mapping is None for term in self.terms):
            return raw
        if sparse.issparse(raw):
            return self.raw_mapping.T.tocsr() @ raw
        blocks = [
            raw[raw_slice] if term.raw_mapping is None else term.raw_mapping.T @ raw[raw_slice]
            for term, raw_slice in zip(self.terms, self.raw_slices, strict=True)
        ]
        return np.concatenate(blocks)


def _build_slices(lengths: Iterable[int]) -> list[slice]:
    """Return consecutive slices of these `lengths`, starting at zero."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]
