"""Labels for the response: the levels of an ordinal response, and the name of the link scale."""

from typing import Any

import pandas as pd

from pymode.inference.fitted import FittedModel


def format_link_suffix(fit: FittedModel) -> str:
    """Return a suffix such as ``" (log scale)"``, or "" for the identity link."""
    return "" if fit.options.link == "identity" else f" ({fit.options.link} scale)"


def list_response_labels(fit: FittedModel) -> list[Any] | None:
    """Return the labels of the response codes 0, 1, ..., or None for a numeric response."""
    response = fit.design.response
    return [False, True] if response.is_boolean else response.levels


def decode_predictions(fit: FittedModel, table: pd.DataFrame) -> pd.DataFrame:
    """Replace response codes by labels in any of the columns ``fit``, ``lower`` and ``upper``."""
    response = fit.design.response
    if not (response.has_labels and fit.response_model.support.is_discrete):
        return table
    names = table.columns.intersection(["fit", "lower", "upper"])
    return table.assign(**{name: response.decode_labels(table[name].to_numpy()) for name in names})
