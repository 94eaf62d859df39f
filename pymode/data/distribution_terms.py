"""The terms of the scale, shape and point masses: by default those of the mode, all penalized."""

from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
lazy from scipy.cluster.hierarchy import DisjointSet

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.control import CONTROL
from pymode.data.main_effects import build_main_effects_formula, list_level_effects
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.formula.design import MAX_LINEAR_LEVELS, Design
from pymode.formula.model_frame import LinearLayout
from pymode.formula.parsed_formula import Formula, ParsedTerm, SmoothSpec, build_formula
from pymode.matrix.symmetric_matrix import SPARSE_THRESHOLD
from pymode.options import Options
from pymode.solver.norms import KERNEL_NORM
from pymode.terms import linear, registry
from pymode.terms.base import Term, TrainingData
from pymode.terms.linear import ALIAS_TOLERANCE, LinearTerm
from pymode.terms.model import AdditiveModel
from pymode.terms.smooth import MIN_SPARSE_LEVELS, SUMMARY_ROWS

VALUE_RANK_FACTOR = 2  # the rank of a smooth term in a value's odds, over that in the shape


class DistributionTerms:
    """Builds the models of the parameters other than the mode, on all the rows of a setup."""

    def __init__(self, setup: FitSetup) -> None:
        self.design = setup.data.design
        self.mode_model = setup.model
        self.sample = setup.sample.with_weights(
            setup.row_selection.likelihood_weights, setup.row_selection.likelihood_order
        )
        self.row_count = setup.population.row_count if setup.population else len(self.sample.order)
        self.training = _create_training_data(self.sample, max_rank=CONTROL.max_auxiliary_knots)

    @cached_property
    def _formula(self) -> Formula:
        return _build_default_formula(self.design, self.training, self.mode_model, self.row_count)

    def build_scale_model(self) -> AdditiveModel:
        """Return the model of the log scale, whose bases are not yet fitted."""
        return _build_model(self.design.spread or self._formula, self.design, self.training)

    def build_shape_model(self) -> AdditiveModel:
        """Return the model that the parameters of the shape share."""
        formula = self._formula
        # Three more effects for each of very many levels would cost more time than all other terms.
        effects = [
            effect
            for effect in formula.random_effects
            if self.design.factors[effect.grouping].column_count <= MAX_LINEAR_LEVELS
        ]
        default = build_formula([*formula.linear, *formula.smooths, *effects])
        return self._build_fixed_basis(self.design.skew or default, CONTROL.shape_rank)

    @cached_property
    def value_model(self) -> AdditiveModel:
        """The model for the odds of one value of the response, with all random intercepts."""
        formula = self._formula
        effects = dict.fromkeys([*formula.random_effects, *list_level_effects(self.design.formula)])
        formula = build_formula([*formula.linear, *formula.smooths, *effects])
        return self._build_fixed_basis(formula, VALUE_RANK_FACTOR * CONTROL.shape_rank)

    def _build_fixed_basis(self, formula: Formula, rank: int) -> AdditiveModel:
        """Return a model with fitted bases, of at most `rank` columns for each predictor."""
        model = _build_model(formula, self.design, self.training._replace(max_rank=rank))
        training = _create_training_data(self.sample.take_subsample(SUMMARY_ROWS), rank)
        predictor_counts = {term.label: len(term.predictors) for term in model.smooths}
        return model.with_terms(
            term.fit_basis(
                training._replace(max_rank=rank * predictor_counts.get(term.label, 1))
            ).term
            for term in model.terms
        )


def _create_training_data(sample: Sample, max_rank: int) -> TrainingData:
    return TrainingData(
        model_frame=sample.frame,
        weights=sample.weights,
        row_order=sample.order,
        has_constant=True,
        norm=KERNEL_NORM,
        max_rank=max_rank,
        is_noise_model=True,
    )


def _build_default_formula(
    design: Design, training: TrainingData, model: AdditiveModel, row_count: int
) -> Formula:
    """Return the main effects, and each interaction of the mode for which there are enough rows."""
    main_effects = build_main_effects_formula(design, training, model, row_count)
    terms: list[ParsedTerm] = [
        *main_effects.linear,
        *main_effects.smooths,
        *main_effects.random_effects,
    ]
    max_column_count = min(row_count / CONTROL.min_rows_per_scale_column, SPARSE_THRESHOLD)
    for codes in design.formula.linear:
        is_interaction = len(codes) > 1
        if is_interaction and (
            prod(design.factors[code].column_count for code in codes) <= max_column_count
        ):
            terms.append(codes)
    for smooth in design.formula.smooths:
        keeps_by = smooth.by and design.factors[smooth.by].column_count < MIN_SPARSE_LEVELS
        by = smooth.by if keeps_by else None
        if len(smooth.predictors) > 1:
            terms.append(SmoothSpec("te", smooth.predictors, by=by))
        elif by:
            terms.append(SmoothSpec("s", smooth.predictors, by=by, options=smooth.periodic_options))
    distinct = {
        term.format_code(term.options) if isinstance(term, SmoothSpec) else term: term
        for term in terms
    }
    return build_formula(distinct.values())


def _build_model(formula: Formula, design: Design, training: TrainingData) -> AdditiveModel:
    """Return the model of a formula in which every term but the intercept is shrunk."""
    layout = design.build_layout(formula, training.model_frame)
    terms: list[Term] = []
    groups = _group_interacting_columns(layout, training)
    grouped_columns = np.concatenate([np.zeros(0, dtype=np.intp), *groups.values()])
    for term in linear.build_shrinkage_terms(layout, training):
        is_kept = ~np.isin(term.column_indices, grouped_columns)
        if is_kept.any():
            terms.append(term if is_kept.all() else term.select_columns(is_kept))
    terms += [
        _build_whitened_term(layout, training, label, column_indices)
        for label, column_indices in groups.items()
    ]
    terms += registry.iter_penalized_terms(formula, design, training, Options(), response_scale=1.0)
    return AdditiveModel(terms, KERNEL_NORM)


def _group_interacting_columns(layout: LinearLayout, training: TrainingData) -> dict[str, Ints]:
    """Return the column indices of each set of factors that interactions connect, by its label."""
    factor_sets = DisjointSet(code for coding in layout.codings for code in coding.factors)
    for coding in layout.codings:
        for code in coding.factors[1:]:
            factor_sets.merge(coding.factors[0], code)
    labels = [
        " * ".join(sorted(factor_sets.subset(coding.factors[0])))
        if coding.factors and factor_sets.subset_size(coding.factors[0]) > 1
        else ""
        for coding in layout.codings
    ]
    column_counts = [
        training.model_frame.count_subterm_columns(coding) for coding in layout.codings
    ]
    column_labels = np.repeat(labels, column_counts)
    return {label: np.flatnonzero(column_labels == label) for label in labels if label}


def _build_whitened_term(
    layout: LinearLayout, training: TrainingData, label: str, column_indices: Ints
) -> LinearTerm:
    """Return a term whose prior makes the distinct rows of the given columns exchangeable.

    The prior of a set of cells then does not depend on how the formula codes them.
    """
    term = linear.build_slopes_term(layout, training, column_indices, label)
    row_indices = training.row_order[select_spaced_indices(len(training.row_order), SUMMARY_ROWS)]
    cells: Floats = np.unique(
        term.build_columns(training.model_frame.take(row_indices)).toarray(), axis=0
    )
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(cells.T, ddof=0)))
    is_spanned = variances > ALIAS_TOLERANCE * variances[-1]
    whitening = axes[:, is_spanned] / np.sqrt(variances[is_spanned]) @ axes[:, is_spanned].T
    return replace(term, rotation=term.rotation[:, None] * whitening)
