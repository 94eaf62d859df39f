"""Long-format tables, which have several rows for each row of the predictors."""

from typing import Any

import pandas as pd

from pymode.arrays import Ints


def build_long_table(
    predictors: pd.DataFrame, row_indices: Ints, columns: dict[str, Any]
) -> pd.DataFrame:
    """Return the rows `row_indices` of `predictors`, which may repeat, followed by `columns`.

    A predictor that has the name of one of `columns` gets a trailing underscore.
    """
    renamed = predictors.rename(columns={name: f"{name}_" for name in columns})
    return renamed.iloc[row_indices].assign(**columns)
