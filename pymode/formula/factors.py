"""One factor of a formula: evaluated on a frame, validated, and encoded as numbers or levels."""

import ast
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cached_property, partial
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Mask, select_spaced_indices
from pymode.formula.basis_size import COLUMN_COUNTERS
from pymode.formula.equivalent_levels import find_equivalent_level
from pymode.formula.frames import is_missing, is_text, normalize_dtype
from pymode.formula.functions import Categories
from pymode.formula.grouping_terms import GROUPING_FUNCTION
from pymode.formula.scope import FRAME_VARIABLE, Scope
from pymode.formula.spelling import (
    CATEGORICAL_FUNCTIONS,
    canonicalize_code,
    match_call,
    unwrap_calls,
)
from pymode.formula.stateful import StatefulTransform
from pymode.formula.survival import SurvivalArguments
from pymode.formula.syntax import quote_name
from pymode.formula.text_columns import describe_text_input, require_categorical_text

# A numeric factor's array of shape (row_count, column_count), or a categorical factor's levels.
type FactorValues = Floats | pd.Categorical
# The result of a factor's code, before encoding: one column of any dtype, or a numeric matrix.
type RawValues = pd.Series | Floats

LABEL_FUNCTIONS = (*CATEGORICAL_FUNCTIONS, GROUPING_FUNCTION)
NEW_LEVEL = "\0new level"  # represents every label that a grouping factor was not fitted with
MISSING_CODE = -1  # pandas' code for a missing value in a Categorical
MAX_LISTED_LEVELS = 20  # in an error message
# The check that a factor's value at a row is independent of the other rows.
MAX_PROBE_ROWS = 50
PROBE_RTOL = 1e-9
PROBE_ATOL = 1e-12  # relative to the factor's largest absolute value


class PendingCall(NamedTuple):
    """The arguments of a call of the unfitted transform at `key` in `Scope.namespace`."""

    key: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _EvaluationStoppedError(Exception):
    """Raised by a substitute for a transform, to end the evaluation of a factor early."""


class Factor:
    """A variable or expression in a formula, numeric or categorical.

    Attributes
    ----------
    code : str
        Its source code, which identifies it.
    columns : list of str
        The input columns that it reads.
    transforms : list of StatefulTransform
        Its calls of stateful transforms, such as ``center()``.
    levels : list or None
        Its levels, or None if it is numeric or is not yet fitted.
    contrast : object or None
        Any contrast that was given to ``C()``.
    column_count : int
        The number of its columns if it is numeric, and otherwise of its levels.
    is_grouping : bool
        Whether it groups random effects. New data may then have new levels, which share the code
        that follows those of the fitted levels.
    """

    def __init__(self, code: str, scope: Scope) -> None:
        expression = scope.compile_expression(code)
        if not expression.columns:
            raise scope.table.make_missing_column_error(code)
        self.code = code
        self.scope = scope
        self._source = expression.source
        self.columns = expression.columns
        self.transforms = expression.transforms
        self.levels: list[Any] | None = None
        self.contrast: Any = None
        self.column_count = 1
        self.is_grouping = code.startswith(f"{GROUPING_FUNCTION}(")

    def __getstate__(self) -> dict[str, Any]:
        """Omit patsy's contrast, which cannot be pickled. The layout holds its matrix."""
        return vars(self) | {"contrast": None}

    @property
    def is_polynomial(self) -> bool:
        """Whether it is ``poly()``, whose first column is linear in its argument."""
        return self.code.startswith("poly(")

    @property
    def has_basis(self) -> bool:
        """Whether it calls a polynomial or spline basis."""
        return any(transform.transform_class in COLUMN_COUNTERS for transform in self.transforms)

    @property
    def has_unfitted_transform(self) -> bool:
        """Whether one of its stateful transforms is not yet fitted."""
        return not all(transform.is_fitted for transform in self.transforms)

    @cached_property
    def _interaction(self) -> ast.Call | None:
        """The call of ``interaction()`` that gives its labels, if there is one."""
        return match_call(unwrap_calls(self.code, LABEL_FUNCTIONS), ["interaction"])

    @cached_property
    def _is_trivially_row_wise(self) -> bool:
        """Whether it is a column, or the labels of one column or of a combination of columns."""
        codes = map(ast.unparse, self._interaction.args) if self._interaction else [self.code]
        column_codes = {canonicalize_code(quote_name(name)) for name in self.columns}
        return all(unwrap_calls(code, LABEL_FUNCTIONS) in column_codes for code in codes)

    def fit(self, frame: pd.DataFrame) -> FactorValues:
        """Fit the transforms and the levels to the rows of `frame`, and return the values there."""
        raw_values, declaration = self._evaluate_raw(frame)
        self._require_defined(raw_values)
        if isinstance(raw_values, pd.Series):
            raw_values = normalize_dtype(raw_values, self.code)
            if _is_categorical(raw_values, declaration):
                self._fit_levels(raw_values, declaration)
        values = self._encode_values(raw_values)
        self.column_count = len(self.levels) if self.levels else values.shape[1]
        self.require_row_wise(frame, values)
        return values

    def evaluate(self, frame: pd.DataFrame) -> FactorValues:
        """Return the fitted factor's values at the rows of `frame`; missing where undefined."""
        raw_values, _ = self._evaluate_raw(frame)
        return self._encode_values(raw_values)

    def evaluate_strictly(self, frame: pd.DataFrame) -> FactorValues:
        """Return the same as `evaluate`, but raise if any value is undefined."""
        raw_values, _ = self._evaluate_raw(frame)
        self._require_defined(raw_values)
        return self._encode_values(raw_values)

    def evaluate_labels(self, frame: pd.DataFrame) -> pd.Series | None:
        """Return the label at each row, or None if it is numeric. Needs no fitted levels."""
        raw_values, declaration = self._evaluate_raw(frame)
        if isinstance(raw_values, pd.Series) and _is_categorical(raw_values, declaration):
            return raw_values
        return None

    def count_basis_columns(self, frame: pd.DataFrame, max_column_count: int) -> int:
        """Return its number of columns without evaluating any basis or fitting any transform.

        The count stops at the first inner basis that exceeds `max_column_count`.
        """
        column_count = 1

        def make_placeholder(transform: StatefulTransform, *args: Any, **kwargs: Any) -> Any:
            nonlocal column_count
            count_columns = COLUMN_COUNTERS.get(transform.transform_class)
            if count_columns is None:  # such as center(), which keeps its argument's shape
                return args[0]
            basis_size = int(count_columns(*args, **kwargs))
            if basis_size > max_column_count:
                column_count = basis_size
                raise _EvaluationStoppedError
            return np.broadcast_to(0.0, (len(frame), basis_size))

        overrides = {
            key: partial(make_placeholder, transform)
            for key, transform in self._get_transforms_by_key().items()
        }
        # An early stop arrives as a ValueError. The real evaluation reports invalid arguments.
        with suppress(TypeError, ValueError):
            placeholder, _ = self._evaluate_raw(frame, overrides)
            column_count = prod(placeholder.shape[1:])
        return column_count

    def find_pending_call(self, frame: pd.DataFrame) -> PendingCall | None:
        """Evaluate up to the first call of an unfitted transform, and return that call, if any."""
        calls = list[PendingCall]()

        def record_call(key: str, *args: Any, **kwargs: Any) -> None:
            calls.append(PendingCall(key=key, args=args, kwargs=kwargs))
            raise _EvaluationStoppedError

        overrides = {
            key: partial(record_call, key)
            for key, transform in self._get_transforms_by_key().items()
            if not transform.is_fitted
        }
        try:
            self._evaluate_raw(frame, overrides)
        except ValueError:  # includes an early stop
            if not calls:
                raise
        return calls[0] if calls else None

    def require_row_wise(self, frame: pd.DataFrame, values: FactorValues) -> None:
        """Raise if evaluating a subset of the rows of `frame` does not reproduce `values` there."""
        if self._is_trivially_row_wise:
            return
        expected = as_numbers(values)
        # Clipping or masking at a quantile shows only at the extremes of an input.
        inputs = [frame[name] for name in self.columns if frame[name].dtype.kind in "fiMm"]
        single_row_indices = {0}
        for column in [expected[:, 0], *(column for column in inputs if not column.hasnans)]:
            single_row_indices |= {int(column.argmin()), int(column.argmax())}
        subsets = [np.array([index]) for index in single_row_indices]
        # Reversed, to detect a dependence on the order of the rows.
        subsets.append(
            select_spaced_indices(len(frame), min(len(frame) // 2 + 1, MAX_PROBE_ROWS))[::-1]
        )

        absolute_tolerance = PROBE_ATOL * np.abs(expected).max()
        for row_indices in subsets:
            try:
                actual = as_numbers(self.evaluate(frame.iloc[row_indices].reset_index(drop=True)))
            except ValueError, TypeError:
                actual = np.full((1, 1), np.nan)
            if not np.allclose(
                actual, expected[row_indices], rtol=PROBE_RTOL, atol=absolute_tolerance
            ):
                raise ValueError(
                    f"{self.code} depends on the other rows, so its meaning would change with "
                    "new data or between the partitions of a Dask frame. Use center() or "
                    "standardize(), or compute it as a column first."
                )

    def _get_transforms_by_key(self) -> dict[str, StatefulTransform]:
        """Return `transforms` by their keys in `Scope.namespace`."""
        return {
            key: value
            for key, value in self.scope.namespace.items()
            if any(value is transform for transform in self.transforms)
        }

    def _run_code(self, frame: pd.DataFrame, overrides: dict[str, Any] | None = None) -> Any:
        """Evaluate the code on `frame`, with `overrides` replacing entries of the namespace.

        Every exception is converted to a TypeError or a ValueError that names the factor.
        """
        namespace = self.scope.namespace | (overrides or {}) | {FRAME_VARIABLE: frame}
        try:
            with np.errstate(all="ignore"):
                return eval(self._source, namespace)
        except Exception as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            hint = describe_text_input(frame, self.columns, self.scope, message=str(error))
            raise error_type(f"Cannot evaluate {self.code}: {error}{hint}") from error

    def _evaluate_raw(
        self, frame: pd.DataFrame, overrides: dict[str, Any] | None = None
    ) -> tuple[RawValues, Categories | None]:
        """Return the values before encoding, and the outermost ``C()`` around them, if any."""
        result = self._run_code(frame, overrides)
        if isinstance(result, SurvivalArguments):
            result = self._unwrap_survival(result)
        declaration = result if isinstance(result, Categories) else None
        while isinstance(result, Categories):
            result = result.data
        if np.ndim(result) not in (1, 2) or len(result) != len(frame):
            raise ValueError(f"{self.code} must give one value for each row.")
        if np.ndim(result) == 2:
            return np.asarray(result, dtype=float), None
        return pd.Series(result), declaration

    def _unwrap_survival(self, survival: SurvivalArguments) -> pd.Series:
        """Return the values of a call of ``Surv()``, which only `ResponseFactor` accepts."""
        raise ValueError(f"{self.code} can only be the whole left side of a formula.")

    def _require_defined(self, raw_values: RawValues) -> None:
        if undefined_count := int(_mask_undefined_rows(raw_values).sum()):
            raise ValueError(
                f"{self.code} is infinite or undefined in {undefined_count} row(s), as the log of "
                "zero is. Change the transformation, or leave those rows out."
            )

    def _fit_levels(self, labels: pd.Series, declaration: Categories | None) -> None:
        """Set `levels` to the `labels` that occur, in any declared order, and set `contrast`."""
        distinct_labels = list(labels.drop_duplicates())
        if declaration and declaration.levels is not None:
            ordered_labels = list(declaration.levels)
        elif isinstance(labels.dtype, pd.CategoricalDtype):
            ordered_labels = list(labels.cat.categories)
        else:
            sort_key = _make_sort_key if labels.dtype == object else None
            ordered_labels = sorted(distinct_labels, key=sort_key)
        if not declaration and is_text(labels):
            require_categorical_text(
                labels, distinct_labels, code=self.code, columns=self.columns, scope=self.scope
            )
        observed_labels = set(distinct_labels)
        self.levels = [label for label in ordered_labels if label in observed_labels]
        self.contrast = declaration.contrast if declaration else None

    def _encode_values(self, raw_values: RawValues) -> FactorValues:
        """Return a Categorical of the fitted levels, or a matrix with NaN for infinite values."""
        if not isinstance(raw_values, pd.Series):
            return np.where(np.isfinite(raw_values), raw_values, np.nan)
        if self.levels is not None:
            return self._encode_levels(raw_values, self.levels)
        column = self.scope.convert_to_numbers(self.code, raw_values, self.columns)
        numbers = column.to_numpy(dtype=float)
        return np.where(np.isfinite(numbers), numbers, np.nan)[:, None]

    def _encode_levels(self, labels: pd.Series, levels: list[Any]) -> pd.Categorical:
        """Return `labels` as a Categorical of `levels`, and of `NEW_LEVEL` in a grouping factor."""
        label_codes, distinct_labels = pd.factorize(labels)
        level_codes = {level: index for index, level in enumerate(levels)}
        unknown_labels = [label for label in distinct_labels if label not in level_codes]
        if self.is_grouping:
            self._require_new_levels(unknown_labels, levels)
        elif unknown_labels:
            raise ValueError(
                f"{self.code} has the level {unknown_labels[0]!r}, which is not among those "
                f"fitted: {levels[:MAX_LISTED_LEVELS]}. Recode or leave out those rows."
            )
        new_level_code = len(level_codes)
        lookup = [level_codes.get(label, new_level_code) for label in distinct_labels]
        lookup.append(MISSING_CODE)  # the entry that a missing label's code of -1 selects
        categories = pd.Index([*levels, NEW_LEVEL] if self.is_grouping else levels, dtype=object)
        return pd.Categorical.from_codes(np.array(lookup)[label_codes], categories)

    def _require_new_levels(self, labels: list[Any], levels: list[Any]) -> None:
        """Raise if a label is a fitted level in another form, since it would lose its effect."""
        if match := find_equivalent_level(labels, levels, is_interaction=bool(self._interaction)):
            label, level = match
            raise ValueError(
                f"{self.code.removeprefix(GROUPING_FUNCTION)} has the level {label!r}, which is "
                f"the fitted level {level!r} in another type, format, padding, case or Unicode "
                "normalisation. Convert it to the fitted form, or rename it if it is a new level."
            )


def as_numbers(values: FactorValues) -> Floats:
    """Return a factor's values as a matrix. Levels become their codes, and NaN if missing."""
    if isinstance(values, pd.Categorical):
        return np.where(values.codes < 0, np.nan, values.codes)[:, None]
    return values


def _is_categorical(values: pd.Series, declaration: Categories | None) -> bool:
    """Return whether `values` are in ``C()``, or are not numbers, dates or durations."""
    return declaration is not None or values.dtype.kind not in "fiMm"


def _make_sort_key(label: Any) -> tuple[str, Any]:
    """Return a key for labels of mixed types: numbers first, and the rest grouped by type."""
    if isinstance(label, Real):
        return "", label
    return type(label).__name__, label if isinstance(label, str | date | Decimal) else str(label)


def _mask_undefined_rows(raw_values: RawValues) -> Mask:
    """Return the mask of the rows that have a missing or infinite value."""
    if isinstance(raw_values, pd.Series) and raw_values.dtype.kind != "f":
        return is_missing(raw_values)
    is_finite = np.isfinite(np.asarray(raw_values, dtype=float))
    return ~is_finite.reshape(len(raw_values), -1).all(axis=1)
