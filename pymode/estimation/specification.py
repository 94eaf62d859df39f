"""The additive predictors of the distribution's parameters, and the state of their fit."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pymode.arrays import Floats, Ints
from pymode.control import CONTROL
from pymode.distribution.conditional import Parameter
from pymode.matrix import SymmetricMatrix
from pymode.matrix.indexed import build_sparse_block_diagonal, build_sparse_identity
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA
from pymode.terms.base import Term
from pymode.terms.model import AdditiveModel

# A `parameter` is an index into `ModelSpec.models`: a `Parameter`, or after those a point mass.
FIRST_POINT_MASS = len(Parameter)


def is_point_mass(parameter: int) -> bool:
    """Return whether `parameter` is the log odds of a point mass."""
    return parameter >= FIRST_POINT_MASS


def has_fixed_basis(parameter: int) -> bool:
    """Return whether `parameter` is of the shape or a point mass, whose bases are not tuned."""
    return parameter >= Parameter.SKEW


class InterceptPrior(NamedTuple):
    """The normal prior on an intercept. It is flat if `sd` is infinite."""

    mean: float
    sd: float


FLAT_PRIOR = InterceptPrior(mean=0.0, sd=np.inf)


def get_intercept_prior(parameter: int) -> InterceptPrior:
    """Return the prior on an intercept. A point mass has that of the background's logit weight."""
    if not has_fixed_basis(parameter):
        return FLAT_PRIOR
    shape_parameter = Parameter.LOGIT_WEIGHT if is_point_mass(parameter) else parameter
    index = shape_parameter - Parameter.SKEW
    return InterceptPrior(CONTROL.shape_prior_mean[index], CONTROL.shape_prior_sd[index])


class TermBlock(NamedTuple):
    """One term's indices in the joint model of all parameters.

    Attributes
    ----------
    parameter, term_index
        The term is ``spec.models[parameter].terms[term_index]``.
    block_index
        Its index in `ModelSpec.blocks`.
    term
        The term that the block indexes.
    columns, raw_columns
        Its slice of the joint coefficients, and of the joint raw columns.
    raw_mapping : ndarray of shape (raw_column_count, column_count), or None
        The term's columns are its raw columns times this; None if they are the same.
    """

    parameter: int
    term_index: int
    block_index: int
    term: Term
    columns: slice
    raw_columns: slice
    raw_mapping: Floats | None


@dataclass(frozen=True)
class ModelSpec:
    """The terms and penalties of each `Parameter`, with trained bases.

    Sums over rows are taken on raw columns, such as B-splines, so that they remain valid when
    tuning changes a term's basis. The raw columns of a fixed basis are its own columns.

    Attributes
    ----------
    models
        One for each `Parameter`, and then one for the log odds of each point mass. Each
        `Term.lam` is a prior precision over the number of rows.
    """

    models: tuple[AdditiveModel, ...]

    @property
    def parameters(self) -> range:
        """The index of each predictor."""
        return range(len(self.models))

    @property
    def auxiliary_parameters(self) -> range:
        """The index of each predictor except the mode's."""
        return range(Parameter.LOG_SCALE, len(self.models))

    @property
    def point_mass_parameters(self) -> range:
        """The index of each point mass's predictor."""
        return range(FIRST_POINT_MASS, len(self.models))

    @property
    def raw_column_count(self) -> int:
        """The number of joint raw columns."""
        return self.raw_slices[-1].stop

    @cached_property
    def blocks(self) -> list[TermBlock]:
        """Every term, in the order of the joint coefficients."""
        blocks: list[TermBlock] = []
        start = 0
        raw_start = 0
        for parameter, model in enumerate(self.models):
            for term_index, term in enumerate(model.terms):
                raw_mapping = None if has_fixed_basis(parameter) else term.raw_mapping
                raw_column_count = term.column_count if raw_mapping is None else len(raw_mapping)
                block = TermBlock(
                    parameter=parameter,
                    term_index=term_index,
                    block_index=len(blocks),
                    term=term,
                    columns=slice(start, start + term.column_count),
                    raw_columns=slice(raw_start, raw_start + raw_column_count),
                    raw_mapping=raw_mapping,
                )
                blocks.append(block)
                start += term.column_count
                raw_start += raw_column_count
        return blocks

    def get_blocks(self, parameter: int) -> list[TermBlock]:
        """Return the blocks of one parameter, starting with its intercept."""
        return [block for block in self.blocks if block.parameter == parameter]

    @cached_property
    def slices(self) -> list[slice]:
        """Each parameter's slice of the joint coefficients."""
        blocks_by_parameter = map(self.get_blocks, self.parameters)
        return [
            slice(blocks[0].columns.start, blocks[-1].columns.stop)
            for blocks in blocks_by_parameter
        ]

    @cached_property
    def raw_slices(self) -> list[slice]:
        """Each parameter's slice of the joint raw columns."""
        blocks_by_parameter = map(self.get_blocks, self.parameters)
        return [
            slice(blocks[0].raw_columns.start, blocks[-1].raw_columns.stop)
            for blocks in blocks_by_parameter
        ]

    @cached_property
    def precision(self) -> Floats:
        """The penalty weight of each coefficient: the diagonal of S in docs/method.md."""
        column_counts = [block.term.column_count for block in self.blocks]
        return np.repeat([block.term.lam for block in self.blocks], column_counts)

    @cached_property
    def active_indices(self) -> Ints:
        """The indices of the fitted coefficients, which exclude terms that are shrunk to 0."""
        return np.flatnonzero(self.precision < INACTIVE_LAMBDA)

    @cached_property
    def is_constant(self) -> list[bool]:
        """For each parameter, whether only its intercept is fitted. The mode is never constant."""
        return [
            parameter != Parameter.MODE
            and all(term.lam >= INACTIVE_LAMBDA for term in model.terms[1:])
            for parameter, model in enumerate(self.models)
        ]

    def replace_terms(self, parameter: int, terms: Iterable[Term]) -> ModelSpec:
        """Return the specification with one parameter's terms replaced by `terms`."""
        models = list(self.models)
        models[parameter] = models[parameter].with_terms(terms)
        return ModelSpec(tuple(models))

    def map_to_raw(self, coef: Floats) -> Floats:
        """Return the raw coefficients that give the same predictors as the joint `coef`."""
        return np.concatenate(
            [
                coef[block.columns]
                if block.raw_mapping is None
                else block.raw_mapping @ coef[block.columns]
                for block in self.blocks
            ]
        )

    def map_from_raw(self, raw: Any) -> Any:
        """Map an array with a row for each raw column to one with a row for each coefficient."""
        if sparse.issparse(raw):
            return self._transposed_mapping @ raw
        return np.concatenate(
            [
                raw[block.raw_columns]
                if block.raw_mapping is None
                else block.raw_mapping.T @ raw[block.raw_columns]
                for block in self.blocks
            ]
        )

    def transform_information(self, raw_information: SymmetricMatrix) -> SymmetricMatrix:
        """Return the information of the coefficients, from that of the raw columns."""
        raw_cross_information = self.map_from_raw(raw_information).T
        return self.map_from_raw(raw_cross_information)

    @cached_property
    def _transposed_mapping(self) -> sparse.csr_array:
        """The sparse form of `map_from_raw`, of shape (column_count, raw_column_count)."""
        return build_sparse_block_diagonal(
            [
                build_sparse_identity(block.term.column_count)
                if block.raw_mapping is None
                else block.raw_mapping.T
                for block in self.blocks
            ]
        )


class Adjustment(NamedTuple):
    """Cox and Reid's (1987) adjustment of the log likelihood, at fixed leverages h of the mode.

    Each row adds ``-h / 2 * log(J / scale^2)``, with J the peak's information for location. Without
    it, the fitted mode would narrow and sharpen the peak of its own residuals.

    Attributes
    ----------
    mean_leverage
        The value of h for every row in the term ``-h / 2 * log(J)``.
    scale_gradient
        The gradient of the term ``h * log(scale)``, which is linear in the joint raw coefficients.
    """

    mean_leverage: float = 0.0
    scale_gradient: Floats | float = 0.0


@dataclass(frozen=True)
class FitState:
    """Coefficients of a specification.

    Attributes
    ----------
    spec
        The model of each parameter of the distribution.
    coef
        The joint coefficients. An intercept is a deviation from the mean of its prior.
    unit
        The unit of the mode and of the scale, on the standardized response: a typical peak scale.
    rounding_sd
        The standard deviation of the response's rounding error, in that unit.
    adjustment
        The adjustment of the log likelihood, from the last tuning.
    """

    spec: ModelSpec
    coef: Floats
    unit: float
    rounding_sd: float
    adjustment: Adjustment = field(default_factory=Adjustment)

    def get_coef(self, parameter: int) -> Floats:
        """Return one parameter's coefficients."""
        return self.coef[self.spec.slices[parameter]]

    def apply_step(self, step: Floats) -> FitState:
        """Return the state with `step` added to the active coefficients."""
        coef = self.coef.copy()
        coef[self.spec.active_indices] += step
        return replace(self, coef=coef)

    @property
    def penalty(self) -> float:
        """Minus the log prior density, over the number of rows."""
        return float(self.spec.precision @ self.coef**2) / 2
