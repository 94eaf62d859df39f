"""Spectral gaps, and the sampler and rates of the Markov paper."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from synthetic_data import simulate_ar1

from pymode import markov_sample, modereg, spectral_gap, theorem2_schedule
from pymode.datasets import make_markov

TWO_STATE_CHAIN = np.array([[0.9, 0.1], [0.3, 0.7]])  # second eigenvalue 0.6
CYCLIC_CHAIN = 0.2 * np.eye(3) + 0.8 * np.roll(np.eye(3), 1, axis=1)  # |0.2 + 0.8 omega|^2 = 0.52
CHAINS_AND_GAPS = [
    (TWO_STATE_CHAIN, (0.4, 0.4, 0.64, True)),
    (CYCLIC_CHAIN, (1.2, 1 - 0.52**0.5, 0.48, False)),
]


@pytest.mark.parametrize(
    ("matrix", "gaps"), [*CHAINS_AND_GAPS, (np.array([[0, 1], [1, 0]]), (2, 0, 0, True))]
)
def test_gaps_of_transition_matrix(matrix, gaps):
    assert_allclose(spectral_gap(matrix), gaps, atol=1e-12)


@pytest.mark.parametrize(("matrix", "gaps"), CHAINS_AND_GAPS)
def test_gaps_estimated_from_state_sequence(rng, matrix, gaps):
    states = [0]
    cumulative_probabilities = matrix.cumsum(axis=1)
    for draw in rng.random(20_000):
        states.append(np.searchsorted(cumulative_probabilities[states[-1]], draw))
    assert_allclose(spectral_gap(np.array(list("abc"))[states]), gaps, atol=0.03)


@pytest.mark.parametrize("rho", [0, 0.8, -0.5])
def test_gap_of_ar1_series(rng, rho):
    actual = spectral_gap(simulate_ar1(rng, 20_000, rho))
    assert actual.absolute == pytest.approx(1 - abs(rho), abs=0.03)
    assert actual.reversible


def test_small_gap_is_detected_under_white_noise(rng):
    noisy = 0.5 * simulate_ar1(rng, 20_000, 0.95) + rng.normal(size=20_000)
    assert 0.05 < spectral_gap(noisy).absolute < 0.25  # the lag-1 estimate is 0.8


def test_make_markov_has_requested_gap():
    data = make_markov(20_000, gap=0.3)
    assert spectral_gap(data.y - data["mode"]).absolute == pytest.approx(0.3, abs=0.03)


def test_theorem_2_schedule_matches_remark_3():
    assert theorem2_schedule(1e4) == pytest.approx((1e4 ** (-1 / 20), 1e4 ** (-1 / 10)))
    assert theorem2_schedule(1e4, gap=0.2) == pytest.approx(theorem2_schedule(3600))


@pytest.mark.slow
def test_markov_sample_has_metropolis_stationary_distribution(linear_data):
    linear_data.loc[:59, "y"] += 30
    walk = markov_sample("y ~ x", linear_data, 30_000)
    result = modereg("y ~ x", linear_data, dependence="none")
    stationary_weights = np.exp(np.exp(-((result.resid / result.bandwidth) ** 2)))
    assert (walk.index < 60).mean() == pytest.approx(
        stationary_weights[:60].sum() / stationary_weights.sum(), abs=0.01
    )
    pd.testing.assert_frame_equal(walk, linear_data.loc[walk.index])
