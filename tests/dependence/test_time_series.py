"""Fits to serially dependent rows."""

import numpy as np
import pandas as pd
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose
from reference import compute_rmse
from synthetic_data import simulate_ar1

from pymode import modereg
from pymode.dependence.sampling import Clustered, Serial

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


def make_series(rng, rho, row_count=1500):
    x = simulate_ar1(rng, row_count, rho)
    return pd.DataFrame(
        {"t": np.arange(row_count), "x": x, "y": x + simulate_ar1(rng, row_count, rho)}
    )


def get_dependence(result):
    return result.settings["dependence"]


def test_standard_errors_match_ar1_closed_form(rng):
    data = make_series(rng, 0.8, 6000)
    result = modereg("y ~ x", data, bandwidth=1e4)
    expected = np.sqrt(np.array([1.8 / 0.2, 1.64 / 0.36]) / 6000)
    assert_allclose(result.bse, expected, rtol=0.15)
    assert_allclose(result.bootstrap(400).bse, expected, rtol=0.2)
    assert "time series" in join_notes(result)
    assert modereg("y ~ x", data, bandwidth=1e4, dependence="none").bse["x"] < 0.6 * expected[1]


def test_diagnostics_estimate_gap_and_effective_sample_size(rng):
    diagnostics = modereg("y ~ x", make_series(rng, 0.8, 5000)).dependence_diagnostics()
    assert diagnostics.absolute_spectral_gap == pytest.approx(0.2, abs=0.04)
    assert diagnostics.effective_nobs == pytest.approx(0.36 * 5000, rel=0.15)
    assert diagnostics.plot().get_xlabel() == "lag"


@pytest.mark.slow
def test_time_argument_restores_row_order(rng):
    data = make_series(rng, 0.8)
    shuffled = data.sample(frac=1, random_state=0)
    assert get_dependence(modereg("y ~ x", shuffled)) == "none"
    expected = modereg("y ~ x", data, dependence="markov")
    assert_allclose(modereg("y ~ x", shuffled, time="t").bse, expected.bse, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("sort_columns", ["y", "x", "z", ["g", "y"], ["g", "z"], "k"])
@pytest.mark.parametrize("formula", ["y ~ x + s(z) + g", "y ~ x + z + g"])
@pytest.mark.parametrize("ascending", [True, False])
def test_sorted_rows_are_not_detected_as_time_series(
    additive_data, sort_columns, formula, ascending
):
    assert (
        get_dependence(
            modereg(formula, additive_data.sort_values(sort_columns, ascending=ascending))
        )
        == "none"
    )


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.5, 0.9])
def test_trend_does_not_overfit_ar1_errors(rng, rho):
    t = np.arange(1500)
    mode = 2 * np.sin(t / 250)
    data = {"t": t, "y": mode + simulate_ar1(rng, 1500, rho)}
    result = modereg("y ~ s(t)", data)
    independent_edf = modereg("y ~ s(t)", data, dependence="none").edf
    assert result.edf < min(9, independent_edf)
    if rho > 0.5:
        assert independent_edf > 9
    assert result._fit.estimate.dependence == "markov"
    assert compute_rmse(result.fittedvalues, mode) < 0.4


def test_folds_separate_dependent_rows(rng):
    score = simulate_ar1(rng, 2000, 0.8)
    labels = np.arange(2000) // 7
    train, test = Serial(np.arange(2000)).draw_folds(score, 5, rng)
    assert (test.sum(axis=0) == 1).all()
    assert not (train[:, 3:] & test[:, :-3]).any()
    assert not (train[:, :-3] & test[:, 3:]).any()
    for is_train, is_test in zip(*Clustered(labels).draw_folds(score, 5, rng), strict=True):
        assert not set(labels[is_train]) & set(labels[is_test])


@pytest.mark.parametrize(("rho", "effective_fraction"), [(0, 1), (0.8, 0.36)])
def test_theory_bandwidth_uses_effective_sample_size(rng, rho, effective_fraction):
    result = modereg("y ~ x", make_series(rng, rho, 4000), bandwidth="theory")
    assert result.bandwidth == pytest.approx((effective_fraction * 4000) ** -0.2, rel=0.1)


@pytest.mark.parametrize("kernel", [None, "gaussian"])
@pytest.mark.parametrize("options", [{}, {"time": "t"}])
def test_seasonal_smooth_with_ar1_errors(rng, kernel, options):
    t = np.arange(1200.0)
    season = 6 * np.cos(2 * np.pi * t / 240)
    data = {"t": t, "y": season + simulate_ar1(rng, 1200, 0.85)}
    assert (
        compute_rmse(modereg("y ~ s(t)", data, kernel=kernel, **options).fittedvalues, season) < 0.8
    )


def test_ar1_errors_do_not_induce_spurious_scale_trend(rng):
    t = np.arange(700) / 700
    data = {"t": t, "y": t + simulate_ar1(rng, 700, 0.9)}
    peak_scales = modereg("y ~ t", data).spread.predict()
    independent_scales = modereg("y ~ t", data, dependence="none").spread.predict()
    assert peak_scales.max() / peak_scales.min() < 1.5
    assert independent_scales.max() / independent_scales.min() > 1.5
