"""The block length and the draws of the circular block bootstrap."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from synthetic_data import create_rng, simulate_ar1

from pymode.dependence.sampling import Serial
from pymode.dependence.series import MAX_VARIANCE_LOSS, choose_block_length


def test_block_length_matches_ar1_closed_form(rng):
    rho = 0.7
    expected = 2 * rho / (1 - rho**2) / MAX_VARIANCE_LOSS
    assert choose_block_length(simulate_ar1(rng, 20_000, rho)) == pytest.approx(expected, rel=0.15)


def test_bootstrap_counts_are_equivariant_to_row_order(rng):
    score = simulate_ar1(rng, 200, 0.7)
    times = rng.permutation(200)
    expected = Serial(np.arange(200)).draw_bootstrap_counts(score, 5, create_rng())
    actual = Serial(np.argsort(times)).draw_bootstrap_counts(score[times], 5, create_rng())
    assert_array_equal(actual, expected[:, times])
