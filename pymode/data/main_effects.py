"""The default main effects of the scale, the shape and the point masses."""

from functools import partial

import numpy as np
import pandas as pd

from pymode.arrays import Ints, select_spaced_indices
from pymode.control import CONTROL
from pymode.formula.design import Design
from pymode.formula.factors import as_numbers
from pymode.formula.grouping_terms import RandomEffectSpec
from pymode.formula.model_frame import ModelFrame
from pymode.formula.parsed_formula import Formula, ParsedTerm, SmoothSpec, build_formula
from pymode.formula.spelling import canonicalize_code
from pymode.matrix.symmetric_matrix import SPARSE_THRESHOLD
from pymode.terms.base import TrainingData
from pymode.terms.model import AdditiveModel
from pymode.terms.smooth import SUMMARY_ROWS

MIN_SMOOTH_VALUES = 5  # a numeric predictor with fewer distinct values enters linearly


def build_main_effects_formula(
    design: Design, training: TrainingData, model: AdditiveModel, row_count: float
) -> Formula:
    """Return a formula with an intercept, and a term for each predictor of the mode.

    A numeric predictor gets a smooth term, unless there are over `Control.max_scale_smooths` of
    them. A grouping gets a random intercept if it has over `Control.min_rows_per_scale_column` rows
    for each level.

    Parameters
    ----------
    design, model
        The design and the model of the mode.
    training
        The rows from which the predictors' values are read.
    row_count
        The number of fitted rows, of which `training` may be a sample.
    """
    formula = design.formula
    frame = training.model_frame
    row_indices = training.row_order[select_spaced_indices(len(training.row_order), SUMMARY_ROWS)]
    # Tuning visits terms in turn, so their order must come from the data and not the formula.
    measure_association = partial(_measure_association, frame, row_indices)
    aliased_codes = {
        name for name, columns in model.layout.slices.items() if model.is_aliased[columns].all()
    }
    aliased_codes -= {code for term in model.smooths for code in term.predictors}

    linear_terms: dict[tuple[frozenset[str], float], ParsedTerm] = {}
    numeric_codes: dict[frozenset[str], list[str]] = {}  # by the data columns that they read
    for code in sorted(formula.population_factors, key=measure_association, reverse=True):
        if code in formula.high_cardinality_effects or (
            code in aliased_codes and not design.factors[code].levels
        ):
            continue
        factor = design.factors[code]
        data_columns = frozenset(factor.columns)
        values = as_numbers(frame.values[code][row_indices])
        is_matrix = factor.column_count > 1 and not factor.is_polynomial
        if factor.levels or is_matrix or len(np.unique(values[:, 0])) < MIN_SMOOTH_VALUES:
            # `by=z` and `I(z)` are one predictor, which must not enter twice.
            linear_terms.setdefault((data_columns, measure_association(code)), (code,))
        else:  # one smooth term serves for every function of the same columns
            numeric_codes.setdefault(data_columns, []).append(code)

    intercept: ParsedTerm = ()
    terms: list[ParsedTerm] = [intercept, *linear_terms.values()]
    max_numeric_count = max(SPARSE_THRESHOLD, row_count / CONTROL.min_rows_per_scale_column)
    if len(numeric_codes) <= max_numeric_count:  # otherwise there are too few rows for each slope
        terms += _list_numeric_terms(formula, list(numeric_codes.values()))
    effects = list_level_effects(formula)
    effects.sort(key=lambda effect: measure_association(effect.grouping), reverse=True)
    terms += [
        effect
        for effect in effects
        if row_count
        > CONTROL.min_rows_per_scale_column * design.factors[effect.grouping].column_count
    ]
    return build_formula(terms)


def _list_numeric_terms(formula: Formula, code_groups: list[list[str]]) -> list[ParsedTerm]:
    """Return terms for one predictor of each group; its periodic smooths keep their periods."""
    uses_smooths = len(code_groups) <= CONTROL.max_scale_smooths
    terms: list[ParsedTerm] = []
    for codes in code_groups:
        code = min(codes, key=partial(_rank_predictor, formula))
        periodic_options = [
            smooth.periodic_options for smooth in formula.smooths if smooth.predictors == (code,)
        ]
        if uses_smooths or any(periodic_options):
            smooths = [
                SmoothSpec("s", (code,), options=options) for options in periodic_options or [{}]
            ]
            smooths_by_code = {smooth.format_code(smooth.options): smooth for smooth in smooths}
            terms.extend(smooths_by_code.values())
        else:
            terms.append((code,))
    return terms


def list_level_effects(formula: Formula) -> list[RandomEffectSpec]:
    """Return a random intercept for each grouping, and for each fixed effect of many levels."""
    effects = [RandomEffectSpec(effect.group) for effect in formula.random_effects]
    return effects + [
        RandomEffectSpec(code, is_fixed_factor=True) for code in formula.high_cardinality_effects
    ]


def _measure_association(frame: ModelFrame, row_indices: Ints, code: str) -> float:
    """Return the sum of squares that factor `code` explains of the rank in `row_indices`.

    It is invariant to the factor's name, units and level order.
    """
    ranks = np.linspace(-1, 1, len(row_indices))
    values = frame.values[code][row_indices]
    if isinstance(values, pd.Categorical):
        counts = np.maximum(np.bincount(values.codes), 1)
        return float(np.sum(np.bincount(values.codes, weights=ranks) ** 2 / counts))
    deviations = values[:, 0] - values[:, 0].mean()
    deviations /= np.abs(deviations).max() or 1.0
    return float((deviations @ ranks) ** 2 / (deviations @ deviations or 1.0))


def _rank_predictor(formula: Formula, code: str) -> tuple[bool, bool, int, str]:
    """Return a sort key that is independent of term order: smooth, then linear, then shortest."""
    is_smooth = any(code in smooth.predictors for smooth in formula.smooths)
    is_linear = any(code in term for term in formula.linear)
    canonical_code = canonicalize_code(code)
    return not is_smooth, not is_linear, len(canonical_code), canonical_code
