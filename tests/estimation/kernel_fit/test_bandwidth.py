"""Bandwidth rules, and the estimate as a function of the bandwidth."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose
from reference import compute_rmse
from synthetic_data import make_skewed_data

from pymode import modereg
from pymode.datasets import make_paper_example
from pymode.estimation.kernel_fit.bandwidth_rules import choose_plugin_bandwidth


def test_estimate_moves_from_mean_to_mode_as_bandwidth_decreases(rng):
    data = {"y": rng.gamma(3, size=100_000)}
    wide = modereg("y ~ 1", data, bandwidth=1e3).params.iloc[0]
    middle = modereg("y ~ 1", data, bandwidth=3).params.iloc[0]
    narrow = modereg("y ~ 1", data, bandwidth=0.4).params.iloc[0]
    assert wide == pytest.approx(3, abs=0.02)
    assert 2.2 < middle < 2.8
    assert narrow == pytest.approx(2, abs=0.12)


def test_ccv_recovers_mode_of_paper_example():
    data = make_paper_example(n=1_000)
    result = modereg("y ~ x", data, kernel="gaussian", bandwidth="ccv")
    assert compute_rmse(result.fittedvalues, data["mode"]) < 0.06


def test_too_narrow_bandwidth_is_flagged(linear_data):
    assert "can be trusted" in join_notes(modereg("y ~ x", linear_data, bandwidth=1e-4))


def test_bandwidth_path_runs_from_mode_to_mean(rng):
    data = make_skewed_data(rng, 1500)
    diagnostics = modereg("y ~ x", data).bandwidth_diagnostics()
    table = diagnostics.table
    assert table.bandwidth.is_monotonic_increasing
    assert table.chosen.sum() == 1
    assert table.share.is_monotonic_increasing
    assert_allclose(diagnostics.params.iloc[-1], np.polyfit(data.x, data.y, 1)[::-1], atol=0.06)
    assert table.level.iloc[1] == pytest.approx(2, abs=0.3)
    assert len(diagnostics.ccv_steps) == 4


def test_plugin_bandwidth_matches_population_value(rng):
    # The Gamma(4) density at its mode 3 is g = 4.5 / e^3, and g''' = 2 g / 9.
    density = 4.5 * np.exp(-3)
    third_derivative = 2 * density / 9
    row_count = 20_000
    kernel_sd = (3 * density / (4 * np.sqrt(np.pi) * row_count * third_derivative**2)) ** (1 / 7)
    result = modereg("y ~ 1", {"y": rng.gamma(4, size=row_count)}, bandwidth="plugin")
    assert result.bandwidth == pytest.approx(np.sqrt(2) * kernel_sd, rel=0.35)


def test_plugin_bandwidth_grows_as_seventh_root_of_edf(rng):
    residuals = rng.gamma(2, size=5_000) - 1
    peak = SimpleNamespace(location=0.0, scale=1.0, height=np.exp(-1), effective_sample_size=5_000)
    narrow, wide = (choose_plugin_bandwidth(residuals, np.ones(5_000), peak, edf) for edf in (1, 8))
    assert wide / narrow == pytest.approx(8 ** (1 / 7))
