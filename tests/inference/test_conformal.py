"""The order statistic that calibrates a split-conformal interval."""

import numpy as np
import pytest

from pymode.inference.conformal import ConformalCalibration


@pytest.mark.parametrize("alpha", [0.04, 0.05, 0.1, 0.27])
def test_leave_one_out_miscoverage_is_largest_attainable_up_to_alpha(rng, alpha):
    scores = rng.random(20)
    miss_count = 0
    for index, score in enumerate(scores):
        calibration = ConformalCalibration.from_scores(np.delete(scores, index), None, None)
        miss_count += score < calibration.adjust_alpha(alpha, None)[0]
    assert miss_count == int(alpha * len(scores))
