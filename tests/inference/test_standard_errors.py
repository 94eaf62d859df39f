"""Standard errors, tests and intervals. benchmarks/calibration.py measures their coverage."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import join_notes
from numpy.testing import assert_allclose
from reference import compute_smoothed_mode
from scipy import stats

from pymode import modereg

GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})


def test_default_fit_estimates_true_mode_and_kernel_fit_estimates_smoothed_mode(rng):
    data = {"y": rng.gamma(3, size=5_000)}
    true_mode = 2
    result = modereg("y ~ 1", data)
    kernel_result = modereg("y ~ 1", data, bandwidth=result.bandwidth)
    smoothed_mode, asymptotic_sd = compute_smoothed_mode(stats.gamma(3), result.bandwidth)
    kernel_se = asymptotic_sd / np.sqrt(5_000)
    assert kernel_result.params.item() == pytest.approx(smoothed_mode, abs=3 * kernel_se)
    assert kernel_result.bse.item() == pytest.approx(kernel_se, rel=0.05)
    assert "smoothed at this bandwidth" in join_notes(kernel_result)
    lower, upper = result.conf_int().loc["Intercept"]
    assert lower < true_mode < upper < smoothed_mode


def test_hypothesis_tests_agree_with_confidence_intervals(additive_data):
    result = modereg("y ~ x + w + g + s(z)", additive_data)
    pvalue = result.pvalues["w"]
    lower, upper = result.conf_int().loc["w"]
    assert result.conf_int(pvalue).loc["w"].abs().min() == pytest.approx(0, abs=1e-9)
    assert result.t_test(f"w = {lower}").pvalue == pytest.approx(0.05)
    assert result.wald_test("w = 0").pvalue == pytest.approx(pvalue)
    terms = result.wald_test_terms().table
    assert terms.pvalue["w"] == pytest.approx(pvalue)
    assert terms.statistic["g"] == pytest.approx(result.wald_test("g[T.b], g[T.c]").statistic)
    contrast = result.contrast(
        additive_data[:1].assign(w=0.75), additive_data[:1].assign(w=0.25)
    ).iloc[0]
    assert [2 * contrast.lower, 2 * contrast.upper, contrast.pvalue] == pytest.approx(
        [lower, upper, pvalue]
    )
    assert_allclose(np.sqrt(np.diag(result.cov_params())), result.bse)


def test_simultaneous_band_of_line_approximates_scheffe_band(linear_data):
    result = modereg("y ~ x", linear_data)
    band = result.predict(GRID, "confidence", simultaneous=True)
    critical_value = ((band.upper - band.fit) / band.se).iloc[0]
    assert 2.25 < critical_value < 1.02 * np.sqrt(2 * stats.f.ppf(0.95, 2, result.df_resid))


def test_many_predictors_do_not_deflate_standard_errors(rng):
    """Under normal noise, no unbiased estimator is more precise than least squares."""
    predictors = pd.DataFrame(rng.normal(size=(200, 20))).add_prefix("x")
    y = rng.normal(size=200)
    result = modereg("y ~ .", predictors.assign(y=y))
    least_squares = sm.OLS(y, sm.add_constant(predictors)).fit()
    assert 0.85 < result.bse[1:].mean() / least_squares.bse[1:].mean() < 1.6
