"""The test of whether the fitted rows identify a prediction."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, Mask
from pymode.formula.model_frame import ModelFrame
from pymode.terms.model import AdditiveModel

# The largest product of a row with a null vector that counts as zero.
VIOLATION_TOLERANCE = 1e-5
# The same for a finite difference, whose step is about 1e-5 of a column's range.
SLOPE_VIOLATION_TOLERANCE = 1e-10


class Inestimable(NamedTuple):
    """Null vectors of the design matrix. A prediction is identified if orthogonal to them all.

    Attributes
    ----------
    levels
        The codes of each factor's empty levels.
    relations : ndarray of shape (vectors, linear columns)
        Each null vector's coefficients on the linear columns.
    factor_relations
        Their coefficients on the levels or columns of factors, by factor code.
    absorbed_count
        The number of leading vectors that are due to the fixed effects.
    absorbed_column_count
        The number of leading vectors that are due to absorbed columns. The remainder of the first
        `absorbed_count` are due to empty or disconnected levels.
    """

    levels: dict[str, Ints]
    relations: Floats
    factor_relations: Mapping[str, Floats] = frozendict()
    absorbed_count: int = 0
    absorbed_column_count: int = 0

    def mask_rows(self, frame: ModelFrame, model: AdditiveModel) -> Mask:
        """Mark the rows of `frame` whose prediction is not identified."""
        violations = self.compute_violations(frame, model)
        is_inestimable: Mask = np.abs(violations).max(axis=0, initial=0.0) > VIOLATION_TOLERANCE
        for code, empty_levels in self.levels.items():
            is_inestimable |= np.isin(frame.get_level_codes(code), empty_levels)
        return is_inestimable

    def compute_violations(self, frame: ModelFrame, model: AdditiveModel) -> Floats:
        """Return the product of each null vector with each row, of shape (vectors, rows)."""
        if not frame.row_count:
            return np.zeros((len(self.relations), 0))
        violations = frame.build_linear_matrix(model.layout).matvec(self.relations)
        for code, coefficients in self.factor_relations.items():
            values = frame.values[code]
            if isinstance(values, pd.Categorical):
                violations = violations + coefficients[:, values.codes]
            else:
                violations = violations + coefficients @ values.T
        return violations

    def select_vectors(self, start: int, stop: int | None = None) -> Inestimable:
        """Return the null vectors with indices from `start` up to `stop`."""
        return Inestimable(
            levels=self.levels,
            relations=self.relations[start:stop],
            factor_relations={
                code: values[start:stop] for code, values in self.factor_relations.items()
            },
            absorbed_count=len(range(self.absorbed_count)[start:stop]),
            absorbed_column_count=len(range(self.absorbed_column_count)[start:stop]),
        )
