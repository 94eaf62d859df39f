"""Fits that stream binned chunks instead of storing the design matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from synthetic_data import make_smooth_data, simulate_ar1

from pymode import modereg
from pymode.estimation import likelihood_fit


@pytest.mark.slow
def test_streamed_fit_matches_in_memory_fit(rng, monkeypatch, stream_passes):
    data = make_smooth_data(rng, 50_000)
    streamed = modereg("y ~ s(x) + s(z) + g", data).predict(data[:500], "confidence")
    assert stream_passes
    stream_passes.clear()
    monkeypatch.setattr(likelihood_fit, "MAX_STORED_ROWS", len(data))
    exact = modereg("y ~ s(x) + s(z) + g", data).predict(data[:500], "confidence")
    assert not stream_passes
    assert np.sqrt(np.mean(((streamed.fit - exact.fit) / exact.se) ** 2)) < 0.1
    assert_allclose(streamed.se, exact.se, rtol=0.25)


@pytest.mark.slow
def test_streamed_fit_supports_periodic_smooth(rng, stream_passes):
    x = rng.random(40_000)
    mode = np.sin(2 * np.pi * x)
    data = {"x": x, "y": mode + 0.3 * (rng.gamma(3, size=len(x)) - 2)}
    result = modereg("y ~ s(x, period=1)", data)
    assert stream_passes
    assert_allclose(result.fittedvalues, mode, atol=0.08)


@pytest.mark.slow
def test_streamed_trend_does_not_overfit_ar1_errors(rng, stream_passes):
    time = np.linspace(0, 1, 40_000)
    y = np.sin(2 * np.pi * time) + 0.5 * simulate_ar1(rng, len(time), 0.997)
    assert modereg("y ~ s(t)", {"t": time, "y": y}, time="t").edf < 20
    assert stream_passes
