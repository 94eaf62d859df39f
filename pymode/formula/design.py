"""A formula fitted to data, which evaluates the fitted rows and new rows in the same way."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Mask
from pymode.formula.factors import Factor, as_numbers
from pymode.formula.frames import Table, drop_incomplete_rows, find_non_numeric_cell
from pymode.formula.layout import compute_layout
from pymode.formula.model_frame import LinearLayout, ModelFrame
from pymode.formula.parsed_formula import Formula, SmoothSpec
from pymode.formula.response import ResponseFactor
from pymode.formula.scope import Scope
from pymode.formula.survival import read_open_bounds

# Warnings point at the first frame outside the package.
PACKAGE_PATH_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
MAX_CELLS = 500_000_000
MAX_COLUMNS = 5_000
MAX_LINEAR_LEVELS = 200  # a fixed effect with more levels is stored apart from the linear terms
# A linear term with more columns costs as much as a dense one, once it is orthogonalized.
MAX_INDEXED_COLUMNS = 2_000
# What each level's smooth in s(x, by=g) counts towards MAX_COLUMNS, since they share no rows.
COLUMNS_PER_BY_LEVEL = 10
# Code that may depend on the order of a Categorical: a comparison, nested calls or `.cat`.
ORDER_DEPENDENT_CODE = re.compile(r"[<>]|\w\(.*\(|\.cat\b")
# By NumPy's dtype kind; any other column holds "labels". The values are in saved files.
INPUT_KINDS = {"f": "numbers", "i": "numbers", "b": "numbers", "M": "dates", "m": "durations"}


def validate_cell_count(row_count: int, column_counts: dict[str, int]) -> None:
    """Raise if a dense array would exceed `MAX_CELLS`, given each term's number of columns."""
    column_count = sum(column_counts.values())
    if row_count * column_count > MAX_CELLS:
        raise ValueError(
            f"This would take {row_count:,} rows and {column_count:,} dense columns, "
            f"{_describe_largest_term(column_counts)}. The limit is {MAX_CELLS:,} cells (4 GB of "
            "memory). "
            "Use fewer columns or rows, or a Dask frame; put a large category after a bar, as in "
            "'y ~ x | g'; or lower max_rank=."
        )


def validate_column_count(column_counts: dict[str, int]) -> None:
    """Raise if the terms' columns exceed `MAX_COLUMNS`, beyond which dense algebra is too slow."""
    column_count = sum(column_counts.values())
    if column_count > MAX_COLUMNS:
        raise ValueError(
            f"The design would have {column_count:,} dense columns, "
            f"{_describe_largest_term(column_counts)}. The limit is {MAX_COLUMNS:,} columns. "
            "Merge levels "
            "or drop terms; one category may have any number of levels after a bar, as in "
            "'y ~ x | g', or as (1 | g)."
        )


def _describe_largest_term(column_counts: dict[str, int]) -> str:
    label = max(column_counts, key=column_counts.__getitem__)
    return f"{column_counts[label]:,} of them from {label}"


class Design:
    """A model's formulas, with the transforms and levels of the fitted rows.

    Attributes
    ----------
    formula : Formula
        The formula of the mode.
    spread, skew : Formula or None
        The formulas given as ``spread=`` and ``skew=``; None for "auto".
    response : ResponseFactor
        The left side.
    factors : dict
        Each factor on the right side of any formula, by code. Saved files rely on their order.
    inputs, spread_inputs, skew_inputs : list of str
        The columns that the right side of each formula reads.
    grouping_inputs : list of str
        The columns that only group random effects.
    input_kinds : dict
        For each input column: "numbers", "dates", "durations" or "labels". Set by `fit`.
    input_ranges : dict
        The minimum and maximum of each input that can be extrapolated. Set by `fit`.
    level_orders : dict
        The levels of each ordered input whose order an expression may use. Set by `fit`.
    layout : LinearLayout
        The columns of the linear terms of `formula`. Set by `fit`.
    """

    def __init__(
        self,
        formula: Formula,
        scope: Scope,
        spread: Formula | None = None,
        skew: Formula | None = None,
    ) -> None:
        self.formula = formula
        self.scope = scope
        self.spread = spread
        self.skew = skew
        self.response = ResponseFactor(formula.response, scope)
        self.factors = {code: Factor(code, scope) for code in self._list_factor_codes()}
        self.inputs = self._list_columns(formula.factors)
        self.spread_inputs = self._list_columns(spread.factors) if spread else self.inputs
        self.skew_inputs = self._list_columns(skew.factors) if skew else self.inputs
        predictor_inputs = self._list_columns(
            code for code, factor in self.factors.items() if not factor.is_grouping
        )
        self.grouping_inputs = [
            name for name in self._list_columns(self.factors) if name not in predictor_inputs
        ]
        # Evaluated now, while the scope still has the caller's variables.
        self._option_values = {
            code: scope.evaluate_constant(code)
            for any_formula in self.formulas
            for smooth in any_formula.smooths
            for code in smooth.options.values()
        }

    @property
    def formulas(self) -> list[Formula]:
        """The formula of the mode, followed by any for the spread and the skew."""
        return [formula for formula in (self.formula, self.spread, self.skew) if formula]

    @property
    def panel_columns(self) -> list[str]:
        """The columns after the bar if a variable is on both sides of it, and otherwise none."""
        return self._list_columns(self.formula.absorbed) if self.formula.repeated_variables else []

    def get_option_values(self, smooth: SmoothSpec) -> dict[str, Any]:
        """Return the value of each option of a smooth term, by name."""
        return {name: self._option_values[code] for name, code in smooth.options.items()}

    def _list_factor_codes(self) -> list[str]:
        return [code for formula in self.formulas for code in formula.factors]

    def _list_columns(self, codes: Iterable[str]) -> list[str]:
        """Return the distinct input columns of the factors with these `codes`."""
        return list(dict.fromkeys(name for code in codes for name in self.factors[code].columns))

    def fit(self, frame: pd.DataFrame) -> tuple[Floats, ModelFrame]:
        """Fit the factors to the complete rows in `frame`; return the response and model frame."""
        self.validate_basis_sizes(frame)
        response = self.response.fit(frame)
        self._require_single_response(response.shape[1])

        # Bases are evaluated last, after a second size check that counts the levels.
        factors = self.factors
        values_without_basis = {
            code: factor.fit(frame) for code, factor in factors.items() if not factor.has_basis
        }
        self.validate_basis_sizes(frame)
        factor_values = {
            code: factor.fit(frame) if factor.has_basis else values_without_basis[code]
            for code, factor in factors.items()
        }
        self._split_high_cardinality_effects()

        input_names = self._list_columns(self.factors)
        self.input_kinds = {name: _get_input_kind(frame[name]) for name in input_names}
        self.level_orders = self._collect_level_orders(frame)
        for code in self.formula.offsets:
            if self.factors[code].levels or self.factors[code].column_count > 1:
                raise TypeError(f"The offset {code} must be one number for each row.")
        self.input_ranges = {
            name: (frame[name].min(), frame[name].max())
            for name in self._list_extrapolable_inputs()
            if frame[name].dtype.kind in "fiMm"
        }
        model_frame = ModelFrame(factor_values, len(frame))
        self.layout = self.build_layout(self.formula, model_frame)
        return response[:, 0], model_frame

    def build_layout(self, formula: Formula, model_frame: ModelFrame) -> LinearLayout:
        """Return the layout of any `formula` in this design's factors; raise if it is too large."""
        self.validate_model_size(formula, model_frame.row_count)
        return compute_layout(formula, self.factors, model_frame)

    def _split_high_cardinality_effects(self) -> None:
        """Remove the fixed effects with over `MAX_LINEAR_LEVELS` levels from the linear terms."""
        formula = self.formula
        removed_terms = [
            (code,)
            for code in formula.absorbed
            if self.factors[code].column_count > MAX_LINEAR_LEVELS
        ]
        if not removed_terms:
            return
        other_terms = [term for term in formula.linear if term and term not in removed_terms]
        self.formula = replace(formula, linear=[(), *other_terms])
        self.factors = {code: self.factors[code] for code in self._list_factor_codes()}

    def _collect_level_orders(self, frame: pd.DataFrame) -> dict[str, list[Any]]:
        """Return the levels of each ordered input that an expression may compare or encode."""
        level_orders = {}
        for name in self.input_kinds:
            if not getattr(frame[name].dtype, "ordered", False):
                continue
            codes = [
                code
                for code, factor in self.factors.items()
                if name in factor.columns and ORDER_DEPENDENT_CODE.search(code)
            ]
            if not codes:
                continue
            # A level that no row and no formula uses is omitted, so that it is not saved.
            formula_text = f"{' '.join(codes)} {self.scope.captured}"
            observed_levels = set(frame[name].drop_duplicates())
            level_orders[name] = [
                level
                for level in frame[name].cat.categories
                if level in observed_levels or str(level) in formula_text or ".cat" in formula_text
            ]
        return level_orders

    def _list_extrapolable_inputs(self) -> list[str]:
        """Return the inputs, except those only in offsets, groupings or periodic smooth terms."""
        smooth_terms = [
            replace(smooth, predictors=()) if smooth.periodic_options else smooth
            for smooth in self.formula.smooths
        ]
        reduced_formula = replace(self.formula, smooths=smooth_terms, offsets=[])
        return self._list_columns(reduced_formula.population_factors)

    def validate_basis_sizes(self, frame: pd.DataFrame) -> None:
        """Apply the size limits before any polynomial or spline basis is evaluated on `frame`.

        This sets the `column_count` of each factor that has a basis. A factor whose levels are not
        yet fitted counts as one column.
        """
        if self.response.has_basis:
            self._require_single_response(self.response.count_basis_columns(frame, MAX_COLUMNS))
        basis_factors = [factor for factor in self.factors.values() if factor.has_basis]
        if not basis_factors:
            return
        for factor in basis_factors:
            factor.column_count = factor.count_basis_columns(frame, MAX_COLUMNS)
        self._split_high_cardinality_effects()
        for formula in self.formulas:
            self.validate_model_size(formula, len(frame))

    def validate_model_size(
        self, formula: Formula, row_count: int, min_smooth_columns: int = 1
    ) -> None:
        """Raise if the model of `formula` exceeds `MAX_COLUMNS` or `MAX_CELLS`.

        Each smooth term is assumed to have at least `min_smooth_columns` columns.
        """
        factor_sizes = {code: self.factors[code].column_count for code in formula.factors}
        coefficient_counts = {}  # by term: the size of the dense linear algebra
        stored_counts = {}  # by term: the values stored for each row
        for term in formula.linear:
            label = ":".join(term)
            coefficient_counts[label] = prod(factor_sizes[code] for code in term)
            if coefficient_counts[label] > MAX_INDEXED_COLUMNS:
                stored_counts[label] = coefficient_counts[label]
            else:  # a categorical factor is stored as an index
                numeric_codes = [code for code in term if not self.factors[code].levels]
                stored_counts[label] = prod(factor_sizes[code] for code in numeric_codes)
        for smooth in formula.smooths:
            basis_size = max(
                min_smooth_columns, sum(factor_sizes[code] for code in smooth.predictors)
            )
            level_count = factor_sizes[smooth.by] if smooth.by else 1
            stored_counts[smooth.label] = basis_size
            coefficient_counts[smooth.label] = max(basis_size, level_count * COLUMNS_PER_BY_LEVEL)

        # Among random and high-cardinality effects, those of the largest factor are not dense.
        grouped_terms = [(effect.label, effect.grouping) for effect in formula.random_effects]
        grouped_terms += [(code, code) for code in formula.high_cardinality_effects]
        grouping_codes = [code for _, code in grouped_terms]
        largest_code = max(grouping_codes, key=factor_sizes.__getitem__, default=None)
        for label, code in grouped_terms:
            if code != largest_code:
                coefficient_counts[label] = factor_sizes[code]
        validate_column_count(coefficient_counts)
        validate_cell_count(row_count, stored_counts)

    def _require_single_response(self, column_count: int) -> None:
        if column_count != 1:
            raise ValueError(
                f"The response {self.formula.response} must be a single column, but has "
                f"{column_count}."
            )

    def require_row_wise(
        self, frame: pd.DataFrame, response: Floats, model_frame: ModelFrame
    ) -> None:
        """Raise if the response or a factor at one row of `frame` depends on the other rows."""
        self.response.require_row_wise(frame, response[:, None])
        for code, factor in self.factors.items():
            factor.require_row_wise(frame, model_frame.values[code])

    def select_complete_rows(self, columns: Mapping[str, pd.Series]) -> tuple[pd.DataFrame, Mask]:
        """Apply `drop_incomplete_rows` to `columns`, which include those of the response.

        An interval-censored row is complete if it has either of its bounds.
        """
        row_count = len(next(iter(columns.values())))
        bound_names = self.response.bound_columns
        if not bound_names:
            return drop_incomplete_rows(columns, row_count)
        bounds, has_bound = read_open_bounds({name: columns[name] for name in bound_names})
        placeholders = dict.fromkeys(bound_names, pd.Series(np.where(has_bound, 0.0, np.nan)))
        frame, is_complete = drop_incomplete_rows({**columns, **placeholders}, row_count)
        complete_bounds = {name: values[is_complete] for name, values in bounds.items()}
        return frame.assign(**complete_bounds), is_complete

    def evaluate_response(self, frame: pd.DataFrame) -> Floats:
        """Return the response at the complete rows in `frame`; NaN where it is undefined."""
        return as_numbers(self.response.evaluate(frame))[:, 0].astype(float, copy=False)

    def evaluate_strictly(self, frame: pd.DataFrame) -> tuple[Floats, ModelFrame]:
        """Return the same as `fit` for further rows, without refitting. All must be defined."""
        factor_values = {
            code: factor.evaluate_strictly(frame) for code, factor in self.factors.items()
        }
        response = as_numbers(self.response.evaluate_strictly(frame))[:, 0]
        return response.astype(float, copy=False), ModelFrame(factor_values, len(frame))

    def build_model_frame(self, frame: pd.DataFrame) -> ModelFrame:
        """Evaluate each factor whose inputs are all in `frame`, which has only complete rows."""
        factor_values = {
            code: factor.evaluate(frame)
            for code, factor in self.factors.items()
            if len(frame) and set(factor.columns) <= set(frame)
        }
        return ModelFrame(factor_values, len(frame))

    def evaluate_new_data(
        self, table: Table, names: list[str]
    ) -> tuple[pd.DataFrame, ModelFrame, Mask]:
        """Validate the columns `names` of new data, and evaluate the factors that they determine.

        Returns
        -------
        frame : DataFrame
            Those columns at the usable rows, where no input is missing and no factor is undefined.
        model_frame : ModelFrame
            The factors at the same rows.
        is_usable : ndarray of shape (len(table),)
            The mask of those rows.
        """
        frame, is_usable = drop_incomplete_rows(
            {name: table.get_column(name) for name in names}, len(table)
        )
        if is_usable.any():
            for name in names:
                self._require_fitted_kind(name, frame[name], table)
        for name in set(self.level_orders) & set(names):
            frame[name] = self._apply_level_order(name, frame[name])

        model_frame = self.build_model_frame(frame)
        is_defined = np.ones(len(frame), dtype=bool)
        for factor_values in model_frame.values.values():
            is_defined &= ~np.isnan(as_numbers(factor_values)).any(axis=1)
        if is_defined.all():
            return frame, model_frame, is_usable
        is_usable[is_usable] = is_defined
        return frame[is_defined], model_frame.take(np.flatnonzero(is_defined)), is_usable

    def _require_fitted_kind(self, name: str, column: pd.Series, table: Table) -> None:
        """Raise if the input `name` has another kind in `table` than it had in fitting."""
        expected_kind = self.input_kinds[name]
        if expected_kind == "labels" or name in self.grouping_inputs:
            return  # labels may have any dtype
        actual_kind = _get_input_kind(column)
        if actual_kind != expected_kind:
            cell = find_non_numeric_cell(table.get_column(name)) or repr(column.iloc[0])
            raise TypeError(
                f"{name!r} held {expected_kind} in fitting, but holds {actual_kind} in "
                f"{table.argument}, such as {cell}. Convert it to match."
            )

    def _apply_level_order(self, name: str, column: pd.Series) -> pd.Categorical:
        """Return new values of the input `name` as a Categorical with the fitted order."""
        levels = self.level_orders[name]
        labels = column.astype(object)
        unknown_labels = labels[~labels.isin(levels)]
        if len(unknown_labels):
            raise ValueError(
                f"{name!r} has the label {unknown_labels.iloc[0]!r}, which is not in the fitted "
                f"order {levels}. Recode or leave out those rows."
            )
        return pd.Categorical(labels, categories=levels, ordered=True)

    def _mask_out_of_range(self, frame: pd.DataFrame) -> dict[str, Mask]:
        """Return, for each input in `frame`, the mask of the rows outside its fitted range."""
        return {
            name: ((frame[name] < minimum) | (frame[name] > maximum)).to_numpy()
            for name, (minimum, maximum) in self.input_ranges.items()
            if len(frame) and name in frame
        }

    def mask_extrapolated_rows(self, frame: pd.DataFrame) -> Mask:
        """Return the mask of the rows of `frame` that have any input outside its fitted range."""
        masks = [np.zeros(len(frame), dtype=bool), *self._mask_out_of_range(frame).values()]
        return np.any(masks, axis=0)

    def warn_if_extrapolated(self, frame: pd.DataFrame) -> None:
        """Issue a warning for each input that is outside its fitted range in a row of `frame`."""
        for name, is_outside in self._mask_out_of_range(frame).items():
            minimum, maximum = self.input_ranges[name]
            if outside_count := int(is_outside.sum()):
                warnings.warn(
                    f"{outside_count} row(s) have {name!r} outside the range of the data, "
                    f"{minimum} to {maximum}: their predictions are extrapolated.",
                    skip_file_prefixes=(PACKAGE_PATH_PREFIX,),
                )


def _get_input_kind(column: pd.Series) -> str:
    return INPUT_KINDS.get(column.dtype.kind, "labels")
