"""The bootstrap, against the sandwich covariance."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse
from synthetic_data import make_skewed_data

from pymode import modereg
from pymode.inference import bootstrap

GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})


@pytest.mark.slow
@pytest.mark.parametrize(("retune", "reps"), [(False, 150), (True, 40)])
def test_bootstrap_of_linear_model_adds_no_analytic_variance(rng, monkeypatch, retune, reps):
    added_covariances = []

    def record_covariance(covariance, count, rng):
        added_covariances.append(covariance)
        return np.zeros((count, len(covariance)))

    x = rng.random(600)
    result = modereg("y ~ x", {"x": x, "y": x + rng.gamma(3, size=600)}, skew="~ 1")
    monkeypatch.setattr(bootstrap, bootstrap.draw_multivariate_normal.__name__, record_covariance)
    ratios = result.bootstrap(reps, retune=retune).bse / result.bse
    assert ratios.between(0.5, 1.6).all()
    # Three Monte Carlo standard errors of a standard deviation. The intercept is not held to
    # this, since its sandwich includes the uncertainty of the mode correction.
    if not retune:
        assert ratios["x"] == pytest.approx(1, abs=3 / np.sqrt(2 * reps))
    assert_allclose(added_covariances[0], 0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("retune", [False, True])
def test_replicates_are_invariant_to_n_jobs(linear_data, retune):
    result = modereg("y ~ center(x)", linear_data)
    reps = 6 if retune else 30
    serial = result.bootstrap(reps, retune=retune, n_jobs=1).draws
    parallel = result.bootstrap(reps, retune=retune, n_jobs=2).draws
    assert_allclose(serial, parallel)


@pytest.mark.slow
def test_large_sample_fit_is_accurate_and_bootstrap_agrees(rng):
    result = modereg("y ~ s(x)", make_skewed_data(rng, 50_000))
    # The mode correction dominates the error, and converges slowly in the number of rows.
    assert compute_rmse(result.predict(GRID), 1 + 2 * GRID.x) < 0.05
    assert_allclose(
        result.bootstrap(200).predict(GRID).se, result.predict(GRID, "confidence").se, rtol=0.2
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"bandwidth": 1.0}, {"penalty": "l1"}, {"penalty": "l2"}])
def test_bootstrap_agrees_with_sandwich_covariance(sine_data, options):
    # skew="~ 1" removes the bias term for a changing shape, which resampling cannot estimate.
    result = modereg("y ~ s(x)", sine_data, skew="~ 1", **options)
    replicates = result.bootstrap(300)
    band = result.predict(GRID, "confidence")
    pointwise_band = replicates.predict(GRID)
    simultaneous_band = replicates.predict(GRID, simultaneous=True)
    assert replicates.draws.shape == (300, 1)
    assert_allclose(pointwise_band.se, band.se, rtol=0.3)
    assert_allclose(pointwise_band.fit, band.fit)
    assert (simultaneous_band.upper > pointwise_band.upper).all()
    # The intercept's sandwich variance also includes the residual bias of the mode correction.
    assert_allclose(replicates.conf_int().mean(axis=1), result.params, atol=0.01)
    assert (replicates.bse / result.bse).between(0.5, 1.3).all()
