"""``Surv()``: a response that is known only to lie in an interval, as in R's survival package."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, Mask
from pymode.formula.spelling import match_call

VALID_ARGUMENT_COUNTS = {"right": (1, 2), "left": (1, 2), "counting": (3,), "interval2": (2,)}
SURVIVAL_TYPES = tuple(VALID_ARGUMENT_COUNTS)


class Bounds(NamedTuple):
    """The interval in which each row's response is known to lie.

    Attributes
    ----------
    lower, upper : ndarray of shape (row_count,)
        The response lies in ``(lower, upper]``, or is exact if the two are equal.
    entry : ndarray of shape (row_count,) or None
        The left-truncation points: a row is observed only if its response exceeds its entry.
    """

    lower: Floats
    upper: Floats
    entry: Floats | None = None

    @classmethod
    def from_event(cls, times: Floats, event: Mask, entry: Floats | None = None) -> Bounds:
        """Return the bounds of right-censored `times`."""
        return cls(lower=times, upper=np.where(event, times, np.inf), entry=entry)

    def take(self, row_indices: Ints | Mask) -> Bounds:
        """Return the bounds of the selected rows."""
        entry = None if self.entry is None else self.entry[row_indices]
        return Bounds(lower=self.lower[row_indices], upper=self.upper[row_indices], entry=entry)

    @property
    def is_exact(self) -> Mask:
        """The mask of the rows that are not censored."""
        return self.lower == self.upper

    @property
    def is_one_sided(self) -> Mask:
        """The mask of the rows that are left- or right-censored."""
        return np.isinf(self.lower) | np.isinf(self.upper)

    @property
    def is_right_censoring(self) -> bool:
        """Whether every row is exact or right-censored, and none has a delayed entry."""
        return self.entry is None and bool((self.is_exact | np.isposinf(self.upper)).all())


class SurvivalArguments(NamedTuple):
    """The evaluated arguments of a call of ``Surv()``.

    Attributes
    ----------
    kind : str
        One of `SURVIVAL_TYPES`.
    times : list of Series
        The entry and exit for "counting", the two bounds for "interval2", and otherwise the time.
    status : Series or None
        The censoring status, if it was given.
    """

    kind: str
    times: list[pd.Series]
    status: pd.Series | None

    def compute_point_values(self) -> pd.Series:
        """Return each row's time; for "interval2", the midpoint or the only finite bound."""
        if self.kind != "interval2":
            return self.times[-1]
        lower, upper = (times.where(np.isfinite(times)) for times in self.times)
        return ((lower + upper) / 2).fillna(lower).fillna(upper)

    def find_censored_code(self) -> int:
        """Return the status of a censored row: 1 if any status is 2, as in R, and otherwise 0."""
        return int(self.status is not None and bool((self.status == 2).any()))

    def compute_bounds(
        self, to_numbers: Callable[[pd.Series], Floats], censored_code: int
    ) -> Bounds:
        """Validate the arguments, and return the bounds that they specify.

        `to_numbers` converts a column of `times` to floats, and `censored_code` is the status of
        a censored row.
        """
        times = [*map(to_numbers, self.times)]
        if self.kind == "interval2":
            lower = np.where(np.isfinite(times[0]), times[0], -np.inf)
            upper = np.where(np.isfinite(times[1]), times[1], np.inf)
            _require_order(lower <= upper, lower, upper, "lower bound must not exceed the upper")
            return Bounds(lower=lower, upper=upper)
        event = self._read_status(censored_code)
        if self.kind == "left":
            return Bounds(lower=np.where(event, times[0], -np.inf), upper=times[0])
        if self.kind == "right":
            return Bounds.from_event(times[0], event)
        entry, exit_times = times
        _require_order(entry < exit_times, entry, exit_times, "entry must precede the time")
        return Bounds.from_event(exit_times, event, entry)

    def _read_status(self, censored_code: int) -> Mask:
        """Return the mask of the rows whose event was observed."""
        if self.status is None:
            return np.ones(len(self.times[0]), dtype=bool)
        codes = [censored_code, censored_code + 1]
        if self.status.dtype.kind not in "bif" or not self.status.astype(float).isin(codes).all():
            raise ValueError(
                "The status in Surv() must be 0 and 1, 1 and 2, or False and True, for censored "
                f"and observed rows; it holds {self.status.drop_duplicates().head(5).tolist()}. "
                "Write a comparison, as in Surv(time, status == 2)."
            )
        return self.status.to_numpy(dtype=float) > censored_code


def _require_order(is_valid: Mask, first: Floats, second: Floats, rule: str) -> None:
    """Raise unless all rows are valid, quoting `rule` and the values of the first invalid row."""
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"In Surv(), the {rule}, which fails in {np.count_nonzero(~is_valid)} row(s), as with "
            f"{first[index]:g} and {second[index]:g}. Correct those rows, or leave them out."
        )


def create_survival(
    time: Any,
    time2: Any = None,
    event: Any = None,
    type: str | None = None,
) -> SurvivalArguments:
    """Implement the formula function ``Surv()``, whose parameters have R's names."""
    arguments = [pd.Series(argument) for argument in (time, time2, event) if argument is not None]
    kind = type or ("counting" if len(arguments) == 3 else "right")
    if kind not in SURVIVAL_TYPES:
        raise ValueError(f"type must be one of {list(SURVIVAL_TYPES)}, not {kind!r}")
    time_count = 2 if kind in ("counting", "interval2") else 1
    valid_counts = VALID_ARGUMENT_COUNTS[kind]
    if len(arguments) not in valid_counts:
        raise ValueError(f"type={kind!r} takes {max(valid_counts)} columns, not {len(arguments)}")
    status = arguments[time_count] if len(arguments) > time_count else None
    return SurvivalArguments(kind=kind, times=arguments[:time_count], status=status)


def find_survival_type(code: str) -> str | None:
    """Return the ``type`` of a call of ``Surv()``: "" if it has none, and None if it is no call."""
    call = match_call(code, ["Surv"])
    if call is None:
        return None
    types = (keyword.value for keyword in call.keywords if keyword.arg == "type")
    return next((str(value.value) for value in types if isinstance(value, ast.Constant)), "")


def read_open_bounds(columns: Mapping[str, pd.Series]) -> tuple[dict[str, Floats], Mask]:
    """Return the columns of bounds, with NaN if unbounded, and the mask of rows with a bound."""
    bounds = {}
    for name, column in columns.items():
        try:
            values = column.to_numpy(dtype=float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise TypeError(f"The bound {name!r} in Surv() must be numeric: {error}") from error
        bounds[name] = np.where(np.isfinite(values), values, np.nan)
    return bounds, np.isfinite([*bounds.values()]).any(axis=0)
