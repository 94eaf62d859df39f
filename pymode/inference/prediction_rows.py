"""The rows at which a fitted model is evaluated."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Mask
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix


class PredictionRows(NamedTuple):
    """The complete rows of a table, ready for prediction.

    Attributes
    ----------
    design_matrix, model_frame
        The model's columns and the formula's factors, at the complete rows.
    is_complete : ndarray of shape (table rows,)
        Marks the rows of the table that have no missing input.
    row_labels
        The index of the whole table.
    is_extrapolated
        Marks the complete rows that lie outside the fitted range of a predictor.
    """

    design_matrix: Matrix
    model_frame: ModelFrame
    is_complete: Mask
    row_labels: pd.Index
    is_extrapolated: Mask | bool = False

    def to_frame(self, columns: dict[str, Floats]) -> pd.DataFrame:
        """Return `columns` as a frame on the table's index, with NaN at the incomplete rows."""
        values = np.full((len(self.is_complete), len(columns)), np.nan)
        for column_index, column in enumerate(columns.values()):
            values[self.is_complete, column_index] = column
        return pd.DataFrame(values, index=self.row_labels, columns=list(columns))
