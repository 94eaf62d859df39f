"""The derivatives of the loss functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymode.solver.losses import ModalLoss, QuantileLoss, SquaredLoss


@pytest.mark.parametrize(
    "loss",
    [ModalLoss(1.5), QuantileLoss(0.7), QuantileLoss(0.7, 0.2), SquaredLoss()],
    ids=lambda loss: type(loss).__name__,
)
def test_score_and_curvature_match_finite_differences(loss):
    residuals = np.linspace(-4, 4, 17)
    step = 1e-4
    left, middle, right = (loss.compute_values(residuals + shift) for shift in (-step, 0, step))
    bound = loss.compute_bound(residuals)
    assert_allclose(2 * bound.score, (right - left) / (2 * step), atol=1e-6)
    assert_allclose(2 * bound.curvature, (right - 2 * middle + left) / step**2, atol=1e-5)
