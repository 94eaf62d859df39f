"""Uniform access to the supported table types, and normalization of their columns' dtypes."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from pandas.api import types
lazy import narwhals
lazy from narwhals.dependencies import is_dask_dataframe

from pymode.arrays import Ints, Mask

NUMERIC_INFERRED_TYPES = {"integer", "floating", "mixed-integer-float", "decimal"}
DELIMITERS = ";\t|,"
MAX_LISTED_NAMES = 12  # in an error message
QUICK_SCAN_ROWS = 100
MAX_INT64_MAGNITUDE = 9e18  # 2**63 is 9.22e18
MAX_NANOSECOND_SPAN_YEARS = 250  # a difference in nanoseconds overflows at 292 years


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence for an error message: the choice closest to `name`, or else a list."""
    choices_by_key = {str(choice).lower().strip(): choice for choice in choices}
    if closest_keys := get_close_matches(name.lower(), choices_by_key, n=1):
        return f"Did you mean {choices_by_key[closest_keys[0]]!r}?"
    listed_choices = list(choices_by_key.values())[:MAX_LISTED_NAMES]
    omitted_count = len(choices_by_key) - len(listed_choices)
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    return f"Choose from {listed_choices}{suffix}."


class Table:
    """A read-only view of a dict of arrays, a pandas frame, or any frame that narwhals supports.

    Parameters
    ----------
    data
        The table. A dict of scalars is one row.
    argument
        The name of the argument that supplied `data`, for error messages.

    Attributes
    ----------
    names : list of str
        The column names.
    index : Index
        The index of a pandas frame, and otherwise a RangeIndex.
    """

    def __init__(self, data: Any, argument: str = "data") -> None:
        if isinstance(data, Mapping):
            data = _convert_mapping(data, argument)
        elif not isinstance(data, pd.DataFrame):
            data = _wrap_in_narwhals(data, argument)
        self._data = data
        self.argument = argument
        self.names = [str(name) for name in data.columns]
        self.index = data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(len(data))

    def __len__(self) -> int:
        return len(self.index)

    def make_missing_column_error(self, name: str) -> KeyError:
        """Return the error for the absent column `name`, with a hint at the likely cause."""
        hint = format_suggestion(name, self.names)
        delimiters = [
            delimiter
            for delimiter in DELIMITERS
            if len(self.names) == 1 and delimiter in self.names[0]
        ]
        if name in self.index.names:
            hint = "It is in the index: use .reset_index()."
        elif delimiters:
            hint = (
                f"Its only column is {self.names[0]!r}: if it is from a text file, read that "
                f"with sep={delimiters[0]!r}."
            )
        elif self.argument != "data":
            hint = f"The model needs it; the columns given are {self.names[:MAX_LISTED_NAMES]}."
        return KeyError(f"Column {name!r} is not in {self.argument}. {hint}")

    def get_column(self, name: str) -> pd.Series:
        """Return the column `name` as a pandas Series with a RangeIndex."""
        if name not in self.names:
            raise self.make_missing_column_error(name)
        if self.names.count(name) > 1:
            raise ValueError(f"{self.argument} has several columns named {name!r}: rename them.")
        if isinstance(self._data, pd.DataFrame):
            return self._data.iloc[:, self.names.index(name)].reset_index(drop=True)

        column = self._data[name]
        if column.dtype.is_integer():
            # With a null, NumPy would convert to floats, which merges large identifiers.
            return pd.Series(pd.arrays.ArrowExtensionArray(column.to_arrow()))
        values = self._data.select(name).to_pandas()[name]
        if hasattr(column.dtype, "categories"):  # an Enum, whose order polars may not export
            return values.cat.set_categories(column.dtype.categories, ordered=True)
        if column.dtype == narwhals.Categorical and self._data.implementation.is_polars():
            # polars sorts a Categorical lexically, but exports it in order of first appearance.
            return values.cat.reorder_categories(sorted(values.cat.categories))
        return values

    def take(self, row_indices: Ints) -> pd.DataFrame:
        """Return a copy of the selected rows, as a pandas frame."""
        frame = self._data if isinstance(self._data, pd.DataFrame) else self._data.to_pandas()
        return frame.iloc[row_indices].copy()

    def resolve_column(self, value: Any, argument_name: str) -> pd.Series:
        """Return the column that `value` names, or the array `value` aligned with the rows."""
        if isinstance(value, str):
            return self.get_column(value)
        if np.ndim(value) != 1 or len(value) != len(self):
            raise ValueError(
                f"{argument_name} must be a column name or have one value for each of the "
                f"{len(self)} rows; its shape is {np.shape(value)}."
            )
        if isinstance(value, pd.Series) and not value.index.equals(self.index):
            if not (value.index.is_unique and self.index.isin(value.index).all()):
                raise ValueError(
                    f"{argument_name} is a Series whose index does not match the data's. "
                    "Pass its .to_numpy() to match rows by position."
                )
            value = value.reindex(self.index)
        return pd.Series(value).reset_index(drop=True)


def is_partitioned(data: Any) -> bool:
    """Return whether `data` is a Dask frame."""
    if data is None or isinstance(data, pd.DataFrame | Mapping):  # avoids importing narwhals
        return False
    return is_dask_dataframe(data)


def _convert_mapping(data: Mapping[Any, Any], argument_name: str) -> pd.DataFrame:
    """Return a dict of arrays, or of scalars for one row, as a pandas frame."""
    try:
        is_single_row = all(np.ndim(value) == 0 for value in data.values())
        return pd.DataFrame(dict(data), index=[0] if is_single_row else None)
    except ValueError as error:
        raise ValueError(
            f"{argument_name} must hold one-dimensional columns of one length: {error}"
        ) from None


def _wrap_in_narwhals(data: Any, argument_name: str) -> Any:
    """Return `data` as an eager narwhals frame. A polars LazyFrame is collected."""
    frame = narwhals.from_native(data, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame) and frame.implementation.is_polars():
        return frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        package = type(data).__module__.partition(".")[0]
        message = (
            f"{argument_name} must be a DataFrame in memory or a dict of arrays, not "
            f"{package}'s {type(data).__name__}."
        )
        if isinstance(data, str) and "~" in data:
            message += " The formula comes first, and then the data."
        raise TypeError(message)
    return frame


def is_missing(column: pd.Series) -> Mask:
    """Return the mask of missing values. An Arrow float column can hold NaN as well as nulls."""
    if types.is_float_dtype(column.dtype):
        return np.isnan(column.to_numpy(dtype=float, na_value=np.nan))
    return column.isna().to_numpy(dtype=bool)


def is_text(column: pd.Series) -> bool:
    """Return whether a normalized column holds labels but does not have a categorical dtype."""
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype)


def find_non_numeric_cell(column: pd.Series) -> str | None:
    """Return the repr of the first label in `column` that is neither a number nor missing."""
    if column.dtype.kind in "fiubcMm":
        return None
    # In a column of labels the first rows have one, which saves converting the whole column.
    for cells in (column.iloc[:QUICK_SCAN_ROWS], column):
        labels = cells.dropna().astype(object).map(str)
        is_invalid = pd.to_numeric(labels, errors="coerce").isna()
        if is_invalid.any():
            return repr(labels[is_invalid].iloc[0])
    return None


def find_non_numeric_cells(columns: Mapping[str, pd.Series]) -> list[tuple[str, str]]:
    """Return the name and `find_non_numeric_cell` of each column that has such a cell."""
    cells = [(name, find_non_numeric_cell(column)) for name, column in columns.items()]
    return [(name, cell) for name, cell in cells if cell]


def normalize_dtype(column: pd.Series, name: str) -> pd.Series:
    """Convert a column to NumPy floats, integers, booleans, dates or durations, or to labels.

    Labels have a categorical, string or object dtype. `column` must have no missing values, and
    `name` is its name in error messages. Infinite and complex numbers raise an error.
    """
    if isinstance(column.dtype, pd.CategoricalDtype | pd.StringDtype):
        return column
    if column.dtype == np.float64 and not np.isinf(column.to_numpy()).any():
        return column
    arrow_type = getattr(column.dtype, "pyarrow_dtype", None)
    if getattr(arrow_type, "ordered", False):  # becomes an ordered Categorical
        return column.array.__arrow_array__().to_pandas()  # type: ignore[attr-defined]
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype.kind in "Mm" and not isinstance(column.dtype, pd.ArrowDtype):
        return coerce_date_unit(column) if column.dtype.kind == "M" and len(column) else column

    if column.dtype.kind not in "fiubc":
        column = column.astype(object)
    inferred_type = types.infer_dtype(column)
    if inferred_type == "boolean":
        return column.astype(bool)
    if inferred_type == "complex":
        raise TypeError(f"{name!r} holds complex numbers: use their real part or modulus.")
    if inferred_type in NUMERIC_INFERRED_TYPES:
        numbers = column.astype(float)
        if infinite_count := int(np.isinf(numbers).sum()):
            raise ValueError(
                f"{name!r} holds {infinite_count} infinite value(s). Correct them, or set them to "
                "NaN to drop those rows."
            )
        if inferred_type != "integer":
            return numbers
        # Integers beyond 64 bits can only be labels, and floats would merge them.
        return column.astype("int64" if numbers.abs().max() < MAX_INT64_MAGNITUDE else object)
    if inferred_type in ("date", "datetime", "datetime64"):
        has_time_zone = getattr(column.iloc[0], "tzinfo", None) is not None
        return coerce_date_unit(pd.to_datetime(column, utc=has_time_zone))
    if inferred_type in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column)
    return column


def coerce_date_unit(dates: pd.Series, origin: pd.Timestamp | None = None) -> pd.Series:
    """Return `dates` in a unit in which differences among them and `origin` do not overflow."""
    years = [dates.min().year, dates.max().year, (origin or dates.min()).year]
    if np.ptp(years) > MAX_NANOSECOND_SPAN_YEARS and dates.dt.unit == "ns":
        return dates.dt.as_unit("us")
    return dates


def require_distinct_labels(column: pd.Series, name: str) -> None:
    """Raise if two labels differ only by surrounding whitespace or by Unicode normalization."""
    if not is_text(column) and not isinstance(column.dtype, pd.CategoricalDtype):
        return
    first_labels: dict[str, str] = {}
    for label in column.drop_duplicates():
        if not isinstance(label, str):
            continue
        first_label = first_labels.setdefault(normalize("NFC", label).strip(), label)
        if first_label == label:
            continue
        if first_label.strip() == label.strip():
            cause = "spaces"
            remedy = "strip()"
        else:
            cause = "how accents are stored"
            remedy = 'normalize("NFC")'
        raise ValueError(
            f"{name!r} has the labels {first_label!r} and {label!r}, which differ only by {cause}. "
            f"Clean it with .str.{remedy}, or rename one of them."
        )


def drop_incomplete_rows(
    columns: Mapping[str, pd.Series], row_count: int
) -> tuple[pd.DataFrame, Mask]:
    """Return a copy of the rows with no missing value, in normalized dtypes, and their mask."""
    is_complete = np.ones(row_count, dtype=bool)
    for column in columns.values():
        is_complete &= ~is_missing(column)
    normalized_columns = {}
    for name, column in columns.items():
        values = column if is_complete.all() else column[is_complete].reset_index(drop=True)
        normalized_columns[name] = normalize_dtype(values, name)
    index = pd.RangeIndex(int(is_complete.sum()))
    return pd.DataFrame(normalized_columns, index=index, copy=True), is_complete
