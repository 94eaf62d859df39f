"""Detection of numbers, dates and identifiers stored as text, which would become dummy columns."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from pymode.arrays import select_spaced_indices
from pymode.formula.frames import is_text
from pymode.formula.scope import Scope

MAX_SAMPLE_SIZE = 500  # the number of labels that are matched against the patterns
MAX_TYPICAL_LEVELS = 20  # with more distinct labels, weaker evidence suffices

# A number with any sign, currency, separators and short unit, such as "<$1,200.50" or "12 kg".
MEASUREMENT = re.compile(
    r"\s*[<>~$€£+\-−]*\s*[\d.,]*\d[\d.,' ]*([eE][+-]?\d+)?\s*(%|€|[^\W\d]{1,4})?\s*"
)
DECIMAL = re.compile(r"\d[.,]\d")
YEAR = r"(19|20)\d\d"
MONTH_NAME = r"[^\W\d]{3,}"
DAY_OF_MONTH = r"\d\d?(st|nd|rd|th)?"
DATE = re.compile(
    rf"\b{YEAR}\D\d\d?\D\d|\b\d\d?\D\d\d?\D{YEAR}\b"
    rf"|\b({DAY_OF_MONTH}\W*{MONTH_NAME}\W*|{MONTH_NAME}\W+{DAY_OF_MONTH}\W+){YEAR}\b"
)
# With a short year it could be a version or a code, so it counts only among many levels.
SHORT_DATE = re.compile(rf"^\s*\d{{1,4}}[-/. ](\d\d?|{MONTH_NAME})[-/. ]\d{{1,4}}")


def is_measurement(text: str) -> bool:
    """Return whether `text` is a formatted number."""
    return MEASUREMENT.fullmatch(text) is not None


def require_categorical_text(
    labels: pd.Series,
    distinct_labels: Sequence[Any],
    *,
    code: str,
    columns: Sequence[str],
    scope: Scope,
) -> None:
    """Raise if text `labels` are mostly dates or numbers, or are nearly all different.

    `code` and `columns` are those of the factor that gave them, and `scope` supplies a cell to
    quote in the error.
    """
    level_count = len(distinct_labels)
    texts = [
        str(distinct_labels[index]) for index in select_spaced_indices(level_count, MAX_SAMPLE_SIZE)
    ]
    has_many_levels = level_count > MAX_TYPICAL_LEVELS
    is_mostly_distinct = level_count > len(labels) / 2
    has_mixed_types = len({isinstance(label, str) for label in distinct_labels}) > 1
    numbers = [text for text in texts if is_measurement(text)]
    dates = [
        text for text in texts if DATE.search(text) or (has_many_levels and SHORT_DATE.match(text))
    ]

    if len(dates) > len(texts) / 2:
        problem = f"dates stored as text, such as {dates[0]!r}. Convert it with pd.to_datetime"
    # A few repeated integers, such as "1" to "5", are accepted as levels.
    elif len(numbers) > len(texts) / 2 and (
        has_many_levels
        or has_mixed_types
        or is_mostly_distinct
        or any(map(DECIMAL.search, numbers))
    ):
        non_numbers = (text for text in map(str, distinct_labels) if not is_measurement(text))
        non_number = next(non_numbers, None)
        if non_number is None:
            example = f"such as {scope.find_offending_cell(labels, columns) or repr(numbers[0])}"
        else:
            example = f"and the non-numeric label {non_number!r}"
        problem = (
            f"numbers stored as text, {example}. Convert it with "
            "pd.to_numeric, or read the file with decimal=, thousands= or na_values="
        )
    elif has_many_levels and is_mostly_distinct:
        problem = f"{level_count} different labels in {len(labels)} rows. Leave it out"
    else:
        return
    raise ValueError(f"{code!r} holds {problem}; if these are categories, write C({code}).")


def describe_text_input(
    frame: pd.DataFrame, columns: Sequence[str], scope: Scope, message: str
) -> str:
    """Return a suffix for the error `message`, if one of `columns` is mostly numbers as text.

    The suffix is empty if there is no such column, or if `message` already quotes its cell.
    """
    for name in columns:
        if name not in frame or not is_text(frame[name]):
            continue
        texts = frame[name].iloc[select_spaced_indices(len(frame), MAX_SAMPLE_SIZE)].map(str)
        if sum(map(is_measurement, texts)) > len(texts) / 2:
            cell = scope.find_offending_cell(frame[name], [name]) or repr(texts.iloc[0])
            if cell not in message:
                return f" ({name!r} holds text, such as {cell}: convert it with pd.to_numeric)"
    return ""
