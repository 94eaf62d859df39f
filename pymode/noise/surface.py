"""A fitted function of the predictors."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import SymmetricMatrix
from pymode.terms.model import AdditiveModel


class Surface(NamedTuple):
    """The function ``X @ coef``, for the columns X of `model`, with the covariance of `coef`."""

    model: AdditiveModel
    coef: Floats
    covariance: SymmetricMatrix

    def __call__(self, frame: ModelFrame) -> Floats:
        """Return the value at each row of `frame`."""
        return (
            self.model.build_design_matrix(frame).matvec(self.coef)
            if frame.row_count
            else np.zeros(0)
        )

    def predict_with_errors(self, frame: ModelFrame) -> tuple[Floats, Floats]:
        """Return the value and its standard error at each row of `frame`."""
        design_matrix = self.model.build_design_matrix(frame)
        variances = design_matrix.compute_quadratic_forms(self.covariance).clip(0)
        return design_matrix.matvec(self.coef), np.sqrt(variances)
