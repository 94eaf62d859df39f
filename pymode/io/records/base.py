"""The type of a record, and helpers shared by its writers and readers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Record = dict[str, Any]


def convert_optional[Input, Output](
    convert: Callable[[Input], Output], value: Input | None
) -> Output | None:
    """Return ``convert(value)``, or None if `value` is None."""
    return None if value is None else convert(value)


@contextmanager
def report_missing_keys() -> Iterator[None]:
    """Convert the KeyError of a failed lookup in a record to a ValueError that names the key."""
    try:
        yield
    except KeyError as error:
        key = error.args[0]
        # Compiling the saved formula can also raise KeyError, with a sentence as its argument.
        if not (isinstance(key, str) and key.isidentifier()):
            raise
        raise ValueError(
            f"The saved result is damaged: the required key {key!r} is missing. Use another copy, "
            "or fit the model again."
        ) from error
