"""Groups of rows with similar parameters, which share one expensive calculation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints

WEIGHT_OFFSET = 1e-100  # added to each weight, so that a group of zero weight has a mean


class RowGroups(NamedTuple):
    """A partition of weighted rows.

    Attributes
    ----------
    indices, row_weights
        The group and the weight of each row; of length 1 if no key varies between rows.
    group_weights
        The total weight of each group.
    """

    indices: Ints
    row_weights: Floats
    group_weights: Floats

    @classmethod
    def from_keys(cls, keys: Iterable[Floats], weights: Floats | float) -> RowGroups:
        """Group the rows that agree in all `keys`. A key of length 1 is common to all rows."""
        indices: Ints = np.zeros(1, dtype=np.intp)
        for key in keys:
            if key.size > 1:
                codes, distinct_keys = pd.factorize(key)
                indices = pd.factorize(indices * len(distinct_keys) + codes)[0]
        row_count = len(indices)
        row_weights = weights + np.full(row_count, WEIGHT_OFFSET) if row_count > 1 else np.ones(1)
        group_weights = np.bincount(indices, row_weights)
        return cls(indices=indices, row_weights=row_weights, group_weights=group_weights)

    def average_values(self, values: Floats) -> Floats:
        """Return the weighted means as a column, (groups, 1); (1, 1) if `values` has length 1."""
        if values.size > 1:
            values = np.bincount(self.indices, self.row_weights * values) / self.group_weights
        return values[:, None]
