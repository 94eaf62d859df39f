"""Detection of a label in new data that is a fitted level in another form."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal, InvalidOperation
from itertools import product
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
LEADING_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)")
INVISIBLE_CHARACTERS = re.compile("[\0\u200b-\u200f\u2060\ufeff]")
# A year from 1800 to 2199, or a leading day, month and two-digit year.
DATE_CANDIDATE = re.compile(r"(?<!\d)(1[89]|2[01])\d\d(?!\d)|^\d\d?[-/. ]\w+[-/. ]\d\d\b")
INTERACTION_SEPARATOR = re.compile(r"(?<!\\):")
BOOLEANS = {"false": "0", "true": "1"}
MAX_EXACT_FLOAT = 2**53
# Smaller fractions are compared in single precision, since a column may have been stored so.
MAX_FLOAT32_FRACTION = 1e6


def find_equivalent_level(
    labels: Sequence[Any], levels: Sequence[Any], is_interaction: bool
) -> tuple[Any, Any] | None:
    """Return the first of `labels` that is one of `levels` in another form, and that level.

    Forms differ in type, padding, letter case, Unicode normalization, or number or date format.
    With `is_interaction`, labels are those of ``interaction()``, and are compared by component.
    """
    if not labels:
        return None

    def compute_keys(label: Any) -> Iterable[Hashable]:
        if not is_interaction:
            return _compute_keys(label)
        components = INTERACTION_SEPARATOR.split(str(label))
        return product(*(_compute_keys(text.replace(r"\:", ":")) for text in components))

    levels_by_key = {key: level for level in levels for key in compute_keys(level)}
    if any(isinstance(label, float) and abs(label) >= MAX_EXACT_FLOAT for label in labels):
        # An integer column with a missing value becomes float, which rounds long identifiers.
        numbers = [(key, level) for key, level in levels_by_key.items() if isinstance(key, Decimal)]
        levels_by_key |= {Decimal(str(float(number))): level for number, level in numbers}
    for label in labels:
        for key in compute_keys(label):
            if key in levels_by_key:
                return label, levels_by_key[key]
    return None


def _compute_keys(label: Any) -> Iterator[Hashable]:
    """Yield a key for each interpretation of `label`. Labels that share a key are equivalent."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    text = " ".join(INVISIBLE_CHARACTERS.sub("", normalize("NFKC", text)).split())
    folded = BOOLEANS.get(text.casefold(), text.casefold())
    if NUMBER.fullmatch(folded):
        with suppress(InvalidOperation):  # the exponent is out of range
            number = Decimal(folded)
            is_fraction = number != number.to_integral_value()
            if is_fraction and abs(float(number)) < MAX_FLOAT32_FRACTION:
                yield "float32", float(np.float32(number))
            else:
                yield number
        return
    yield LEADING_ZEROS.sub("", folded)
    if isinstance(label, date) or DATE_CANDIDATE.search(text):
        yield from _compute_date_keys(text)


def _compute_date_keys(text: str) -> Iterator[Hashable]:
    """Yield month-first and day-first keys, so that 01/02/2020 and 02/01/2020 remain distinct."""
    is_year_first = text[:4].isdigit()
    for is_day_first in (False, True):
        try:
            if is_day_first and not is_year_first:
                timestamp = pd.to_datetime(text, format="mixed", dayfirst=True)
            else:
                timestamp = pd.Timestamp(text)
        except ValueError, OverflowError:
            return
        yield is_day_first, timestamp.tz_localize(None)
        if timestamp.tz is not None:
            yield is_day_first, timestamp.tz_convert(None)
        if is_year_first and timestamp == timestamp.normalize():
            # The same date as the integer YYYYMMDD.
            yield Decimal(10_000 * timestamp.year + 100 * timestamp.month + timestamp.day)
