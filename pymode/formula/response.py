"""The left side of a formula: numbers, booleans, ordered categories or a call of ``Surv()``."""

from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats
from pymode.formula.factors import MISSING_CODE, Factor, as_numbers
from pymode.formula.frames import is_text
from pymode.formula.scope import Scope
from pymode.formula.survival import Bounds, SurvivalArguments, find_survival_type
from pymode.formula.text_columns import is_measurement

MAX_INSPECTED_LABELS = 20


class ResponseFactor(Factor):
    """The response. An ordered categorical response is encoded as the indices of its `levels`.

    Attributes
    ----------
    survival_type : str or None
        The result of `find_survival_type`.
    censored_code : int
        The status in ``Surv()`` of a censored row.
    is_boolean : bool
        Whether its values 0 and 1 encode False and True.
    """

    def __init__(self, code: str, scope: Scope) -> None:
        super().__init__(code, scope)
        self.survival_type = find_survival_type(code)
        self.censored_code = 0
        self.is_boolean = False

    @property
    def is_survival(self) -> bool:
        """Whether it is a call of ``Surv()``."""
        return self.survival_type is not None

    @property
    def bound_columns(self) -> list[str]:
        """The columns in which a missing value means no bound, so that the row is not dropped."""
        return self.columns if self.survival_type == "interval2" else []

    @property
    def has_labels(self) -> bool:
        """Whether it is boolean or categorical."""
        return self.is_boolean or self.levels is not None

    def fit(self, frame: pd.DataFrame) -> Floats:
        """Fit any transforms, levels and status coding to the rows of `frame`.

        Return the encoded values there, of shape (row_count, column_count).
        """
        raw_values, declaration = self._evaluate_raw(frame)
        self._require_defined(raw_values)
        if isinstance(raw_values, pd.Series):
            self.is_boolean = raw_values.dtype.kind == "b"
            has_declared_levels = declaration is not None and declaration.levels is not None
            if has_declared_levels or getattr(raw_values.dtype, "ordered", False):
                self._fit_levels(raw_values, declaration)
            else:
                self._reject_unordered_labels(raw_values)
        if self.is_survival:
            survival: SurvivalArguments = self._run_code(frame)
            self.censored_code = survival.find_censored_code()
        values = as_numbers(self._encode_values(raw_values)).astype(float, copy=False)
        self.column_count = values.shape[1]
        return values

    def _reject_unordered_labels(self, values: pd.Series) -> None:
        """Raise if `values`, which have no declared order, are labels."""
        if not (is_text(values) or isinstance(values.dtype, pd.CategoricalDtype)):
            return
        labels = [str(label) for label in values.drop_duplicates().head(MAX_INSPECTED_LABELS)]
        if is_text(values) and sum(map(is_measurement, labels)) >= len(labels) / 2:
            return  # `Scope.convert_to_numbers` has a better message for numbers stored as text
        raise TypeError(
            f"The response {self.code!r} must be numeric or ordered, but holds unordered "
            f"categories, such as {labels[0]!r}. Give their order with pd.Categorical(values, "
            "categories, ordered=True), or use multinomial regression."
        )

    def _unwrap_survival(self, survival: SurvivalArguments) -> pd.Series:
        if not self.is_survival:  # Surv() is nested in another expression
            return super()._unwrap_survival(survival)
        return survival.compute_point_values()

    def compute_bounds(self, frame: pd.DataFrame) -> Bounds:
        """Return the bounds that ``Surv()`` specifies at the rows of `frame`."""

        def to_numbers(times: pd.Series) -> Floats:
            numbers = self.scope.convert_to_numbers(self.code, times, self.columns)
            return numbers.to_numpy(dtype=float)

        survival: SurvivalArguments = self._run_code(frame)
        return survival.compute_bounds(to_numbers, self.censored_code)

    def decode_labels(self, numbers: Floats) -> Any:
        """Return the response values that the one-dimensional `numbers` encode; NaN is missing."""
        if self.levels is not None:
            codes = np.nan_to_num(numbers, nan=MISSING_CODE).astype(np.intp)
            return pd.Categorical.from_codes(codes, pd.Index(self.levels), ordered=True)
        if self.is_boolean:
            return pd.array(numbers, dtype="boolean") if np.isnan(numbers).any() else numbers > 0
        return numbers

    def encode_labels(self, values: Any) -> Floats:
        """Return the numbers that encode an array of response `values`, in the same shape."""
        if self.levels is None:
            return np.asarray(values, dtype=float)
        labels = np.asarray(values, dtype=object)
        flat_labels = labels.ravel()
        codes = pd.Index(self.levels, dtype=object).get_indexer(pd.Index(flat_labels, dtype=object))
        unknown_labels = flat_labels[(codes < 0) & pd.notna(flat_labels)]
        if len(unknown_labels):
            raise ValueError(
                f"{unknown_labels[0]!r} is not among the response's levels, {self.levels}."
            )
        return np.where(codes < 0, np.nan, codes).reshape(labels.shape)
