"""What the fitted rows identify: the null vectors of the design, and singleton levels' effects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pymode.arrays import Floats, Ints, compute_weighted_quantiles
from pymode.data.leverage import is_continuous_column
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.data.singletons import (
    Singletons,
    get_level_bounds,
    get_level_indices,
    split_by_fixed_effect,
)
from pymode.formula.design import Design
from pymode.formula.model_frame import LinearLayout, ModelFrame
from pymode.inference.estimable import Inestimable
from pymode.inference.estimate import Estimate
from pymode.inference.singleton_effects import SingletonEffects, solve_for_singleton_levels
from pymode.matrix import (
    Matrix,
    SymmetricMatrix,
    build_indexed_matrix,
    invert_information,
    stack_columns,
)
from pymode.matrix.base import iter_columns
from pymode.matrix.indexed import build_sparse_identity
from pymode.terms.linear import LinearTerm, build_unpenalized_term
from pymode.terms.model import AdditiveModel

# A row that is orthogonal to this many random null vectors is orthogonal to the null space.
RANDOM_VECTOR_COUNT = 3
COLLINEARITY_TOLERANCE = 1e-6
RELATIVE_RIDGE = 1e-10
MAX_REFINEMENTS = 20
# Refinement stops once a step leaves this share of the residuals' norm, or they are this small.
MAX_RESIDUAL_RATIO = 0.9
RESIDUAL_TOLERANCE = 1e-13
# Aliasing is tested on a subsample. With more columns, it has the minimum size that they need.
ALIASING_SUBSAMPLE_ROWS = 5_000
MAX_SUBSAMPLE_COLUMNS = 100
SINGLETON_COVERAGE = 0.95
# The linear predictor's distance from its center that replaces infinity at a link's limit.
LINK_LIMIT_DISTANCE = 30.0


def find_inestimable(setup: FitSetup) -> Inestimable | None:
    """Return the null vectors of the design matrix on the rows that the kernel fit uses, if any."""
    design = setup.data.design
    if design.formula.absorbed:
        return _find_fixed_effect_aliasing(design, setup.model, setup.sample)
    return _find_aliasing(design, setup.model, setup.sample)


def resolve_identification(setup: FitSetup, estimate: Estimate) -> Estimate:
    """Return `estimate` with its `inestimable` and `singletons` fields set."""
    design = setup.data.design
    model = estimate.curve.model
    inestimable = find_inestimable(setup)
    if not (inestimable and design.formula.absorbed):
        return replace(estimate, inestimable=inestimable)
    if setup.singletons:
        inestimable = _extend_to_singletons(inestimable, model, setup.singletons)
        effects = _estimate_singleton_effects(setup, estimate, setup.singletons)
        estimate = replace(estimate, singletons=effects)
    return replace(estimate, inestimable=None if _is_trivial(inestimable, design) else inestimable)


class _Projector:
    """Least squares on the columns of `matrix`, which may be rank deficient."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    @cached_property
    def _inverse(self) -> SymmetricMatrix:
        gram = self.matrix.compute_information(np.ones(self.matrix.shape[0]))
        return invert_information(gram, RELATIVE_RIDGE * gram.diagonal().clip(1))

    def solve_least_squares(self, target: Floats) -> tuple[Floats, bool]:
        """Return the coefficients, and whether they reproduce `target`, which is of unit size.

        Iterative refinement removes the bias of the ridge.
        """
        coef = np.zeros(self.matrix.shape[1])
        residuals = target
        for _ in range(MAX_REFINEMENTS):
            previous_norm = np.linalg.norm(residuals)
            coef += self._inverse @ self.matrix.rmatvec(residuals)
            residuals = target - self.matrix.matvec(coef)
            has_stalled = np.linalg.norm(residuals) >= MAX_RESIDUAL_RATIO * previous_norm
            if has_stalled or np.abs(residuals).max() < RESIDUAL_TOLERANCE:
                break
        return coef, bool(np.abs(residuals).max() < COLLINEARITY_TOLERANCE)


class _CandidateColumn(NamedTuple):
    """A possibly collinear column of the factor `code` or, if that is None, of the linear terms."""

    values: Floats
    column_index: int
    code: str | None = None


def _find_empty_levels(design: Design, sample: Sample) -> dict[str, Ints]:
    """Return the codes of the levels that have zero weight, by factor code."""
    empty_levels = {}
    for code in design.formula.population_factors:
        if isinstance(values := sample.frame.values[code], pd.Categorical):
            level_weights = np.bincount(values.codes, sample.weights, len(values.categories))
            if not level_weights.all():
                empty_levels[code] = np.flatnonzero(level_weights == 0)
    return empty_levels


def _iterate_linear_columns(
    layout: LinearLayout, frame: ModelFrame, indices: Ints
) -> Iterator[_CandidateColumn]:
    """Yield the linear terms' columns at `indices`."""
    if len(indices):
        columns = iter_columns(frame.build_linear_matrix(layout).select_columns(indices))
        yield from map(_CandidateColumn, columns, indices, strict=True)


def _find_column_relations(basis: LinearTerm, frame: ModelFrame, indices: Ints) -> Floats:
    """Return a null vector for each linear column in `indices` that `basis` spans.

    A collinear continuous column gives no null vector: as in R's lm, its coefficient is zero.
    """
    projector = _Projector(basis.build_columns(frame))
    to_params = basis.build_params_mapping()
    relations = []
    for values, index, _ in _iterate_linear_columns(basis.layout, frame, indices):
        if is_continuous_column(values):
            continue
        scale = np.abs(values).max() or 1.0
        coef, is_exact = projector.solve_least_squares(values / scale)
        if is_exact:
            relation = -to_params @ coef
            relation[index] = 1 / scale
            relations.append(relation)
    return np.reshape(relations, (-1, len(to_params)))


def _find_aliasing(design: Design, model: AdditiveModel, sample: Sample) -> Inestimable | None:
    """Return the empty levels and null vectors of a model without fixed effects, if it has any."""
    levels = _find_empty_levels(design, sample)
    relations: Floats = np.zeros((0, len(model.is_aliased)))
    if model.is_aliased.any():
        row_count = (
            0
            if sample.unpenalized_column_count > MAX_SUBSAMPLE_COLUMNS
            else ALIASING_SUBSAMPLE_ROWS
        )
        frame = sample.frame.take(sample.select_subsample_indices(row_count))
        relations = _find_column_relations(
            model.unpenalized_term, frame, np.flatnonzero(model.is_aliased)
        )
    return Inestimable(levels=levels, relations=relations) if levels or len(relations) else None


def _iterate_smooth_inputs(design: Design, frame: ModelFrame) -> Iterator[_CandidateColumn]:
    """Yield the numeric columns whose linear effect is part of a smooth term."""
    codes: list[str] = []
    for call in design.formula.smooths:
        if call.by and not design.factors[call.by].levels:
            codes.append(call.by)
        elif call.function != "ti":
            codes += call.predictors
    for code in dict.fromkeys(codes):
        if not design.factors[code].levels:
            for index, values in enumerate(frame.values[code].T):
                yield _CandidateColumn(values, index, code)


def _find_fixed_effect_aliasing(
    design: Design, model: AdditiveModel, sample: Sample
) -> Inestimable:
    """Return random null vectors of a model with fixed effects.

    There are three groups of `RANDOM_VECTOR_COUNT` vectors: for absorbed columns, for empty or
    disconnected levels of the fixed effects, and for the aliased columns and empty levels of other
    terms. Random combinations keep the size linear in the number of levels, whatever the dimension
    of the null space.
    """
    rng = np.random.default_rng(0)
    frame = sample.frame.take(sample.order)
    is_covariate = np.ones(len(model.is_aliased), dtype=bool)
    for code in model.layout.slices.keys() & set(design.formula.absorbed):
        is_covariate[model.layout.slices[code]] = False
    level_count = get_level_bounds(design)[-1]
    level_indices = get_level_indices(design, frame)
    indicators = build_indexed_matrix(
        level_indices, np.ones(level_indices.shape), build_sparse_identity(level_count)
    )

    covariates = np.flatnonzero(is_covariate)
    retained = np.intersect1d(covariates, model.unpenalized_term.column_indices)
    row_indices = np.arange(frame.row_count)
    basis = build_unpenalized_term(
        model.layout, frame.build_linear_matrix(model.layout), retained, row_indices, row_indices
    )
    candidates = chain(
        _iterate_linear_columns(model.layout, frame, np.setdiff1d(covariates, retained)),
        _iterate_smooth_inputs(design, frame),
    )
    absorbed = _find_absorbed_columns(design, frame, basis, indicators, candidates, rng)

    # Subtracting its least-squares solution projects a random vector onto the null space.
    projector = _Projector(indicators)
    vectors = rng.normal(size=(RANDOM_VECTOR_COUNT, level_count))
    for index, vector in enumerate(vectors):
        row_space_part, _ = projector.solve_least_squares(indicators.matvec(vector))
        vectors[index] = vector - row_space_part
    disconnected = Inestimable(
        levels={},
        relations=np.zeros_like(absorbed.relations),
        factor_relations=split_by_fixed_effect(design, vectors),
    )

    relations = _find_column_relations(
        basis, frame, np.flatnonzero(model.is_aliased & is_covariate)
    )
    empty_levels = {}
    for code, levels in _find_empty_levels(design, sample).items():
        if code not in design.formula.absorbed:
            empty_levels[code] = np.zeros((RANDOM_VECTOR_COUNT, design.factors[code].column_count))
            empty_levels[code][:, levels] = rng.normal(size=(RANDOM_VECTOR_COUNT, len(levels)))
    weights = rng.uniform(-1, 1, (RANDOM_VECTOR_COUNT, len(relations)))
    aliased = Inestimable(levels={}, relations=weights @ relations, factor_relations=empty_levels)

    return _stack_null_vectors(design, absorbed, disconnected, aliased)


def _stack_null_vectors(
    design: Design, absorbed: Inestimable, disconnected: Inestimable, aliased: Inestimable
) -> Inestimable:
    """Concatenate the three groups of random null vectors, in the order of the parameters."""
    groups = [absorbed, disconnected, aliased]
    factor_relations = {}
    for code in dict.fromkeys(code for group in groups for code in group.factor_relations):
        zeros = np.zeros((RANDOM_VECTOR_COUNT, design.factors[code].column_count))
        factor_relations[code] = np.vstack(
            [group.factor_relations.get(code, zeros) for group in groups]
        )
    return Inestimable(
        levels={},
        relations=np.vstack([group.relations for group in groups]),
        factor_relations=factor_relations,
        absorbed_count=2 * RANDOM_VECTOR_COUNT,
        absorbed_column_count=RANDOM_VECTOR_COUNT,
    )


def _find_absorbed_columns(
    design: Design,
    frame: ModelFrame,
    basis: LinearTerm,
    indicators: Matrix,
    candidates: Iterable[_CandidateColumn],
    rng: np.random.Generator,
) -> Inestimable:
    """Return random null vectors for the `candidates` that the fixed effects absorb.

    Those are spanned by the covariates' `basis` and the levels' `indicators`, but not by `basis`.
    """
    level_relations = np.zeros((RANDOM_VECTOR_COUNT, indicators.shape[1]))
    relations = np.zeros((RANDOM_VECTOR_COUNT, len(basis.layout.names)))
    factor_relations: dict[str, Floats] = {}
    covariate_projector = _Projector(basis.build_columns(frame))
    full_projector = _Projector(stack_columns([covariate_projector.matrix, indicators]))
    for values, index, code in candidates:
        scale = np.ptp(values) or 1.0
        target = (values - values.min()) / scale
        coef, is_exact = full_projector.solve_least_squares(target)
        if not is_exact:
            continue
        _, is_spanned_by_covariates = covariate_projector.solve_least_squares(target)
        if is_spanned_by_covariates:
            continue
        weights = rng.uniform(-1, 1, RANDOM_VECTOR_COUNT)
        relations -= np.outer(weights, basis.build_params_mapping() @ coef[: basis.column_count])
        # The constant that was subtracted from `target` is divided among the fixed effects.
        level_coef = coef[basis.column_count :] + values.min() / scale / len(
            design.formula.absorbed
        )
        level_relations -= np.outer(weights, level_coef)
        if code is None:
            relations[:, index] += weights / scale
        else:
            shape = (RANDOM_VECTOR_COUNT, design.factors[code].column_count)
            factor_relations.setdefault(code, np.zeros(shape))[:, index] += weights / scale
    factor_relations |= split_by_fixed_effect(design, level_relations)
    return Inestimable(levels={}, relations=relations, factor_relations=factor_relations)


def _extend_to_singletons(
    inestimable: Inestimable, model: AdditiveModel, singletons: Singletons
) -> Inestimable:
    """Set the null vectors' singleton levels so that they are orthogonal to the excluded rows."""
    violations = []
    for data in singletons.datasets:
        data_violations = inestimable.compute_violations(data.model_frame, model)
        if data.is_censorable:
            # A censored response does not determine its level's effect. A random violation of the
            # last null vector makes that level inestimable.
            random_violations = np.random.default_rng(0).uniform(1, 2, len(data))
            data_violations[-1] += data.bounds.is_one_sided * random_violations
        violations.append(data_violations)
    corrections = solve_for_singleton_levels(singletons, np.hstack(violations))
    return inestimable._replace(
        factor_relations={
            code: values - corrections.get(code, 0.0)
            for code, values in inestimable.factor_relations.items()
        }
    )


def _is_trivial(inestimable: Inestimable, design: Design) -> bool:
    """Return whether the null vectors only move a constant from one fixed effect to another."""
    return not inestimable.relations.any() and all(
        code in design.formula.absorbed and np.ptp(values, axis=1).max() < COLLINEARITY_TOLERANCE
        for code, values in inestimable.factor_relations.items()
    )


def _estimate_singleton_effects(
    setup: FitSetup, estimate: Estimate, singletons: Singletons
) -> SingletonEffects:
    """Return the effects with which each excluded row is fitted exactly."""
    sample = setup.sample
    units = sample.units
    curve = estimate.curve
    residuals = []
    for data in singletons.datasets:
        fitted = curve.model.build_design_matrix(data.model_frame).matvec(curve.coef)
        link_response = np.nan_to_num(
            units.link(data.response),
            posinf=units.center + LINK_LIMIT_DISTANCE,
            neginf=units.center - LINK_LIMIT_DISTANCE,
        )
        residuals.append(link_response - units.to_linear_predictor(fitted, data.model_frame))
    effects = solve_for_singleton_levels(singletons, np.concatenate(residuals))

    # The scale at which a normal interval has its nominal coverage of the other rows' residuals.
    errors = np.abs(
        sample.response - curve.model.build_design_matrix(sample.frame).matvec(curve.coef)
    )
    row_count = setup.population.row_count if setup.population else len(sample.order)
    df_correction = np.sqrt(row_count / max(row_count - estimate.edf, 1.0))
    error_quantile = compute_weighted_quantiles(errors, sample.weights, [SINGLETON_COVERAGE])[0]
    noise_scale = df_correction * error_quantile / ndtri((1 + SINGLETON_COVERAGE) / 2)
    return SingletonEffects(
        is_singleton=singletons.is_singleton,
        effects=effects,
        standard_error=float(curve.scale * noise_scale),
    )
