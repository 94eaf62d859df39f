"""Fits to clustered and unequally weighted rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})


def test_cluster_standard_errors_match_statsmodels(rng):
    g = np.repeat(np.arange(60), 10)
    x, noise = rng.normal(size=(2, 60))[:, g] + rng.normal(size=(2, 600))
    data = pd.DataFrame({"g": g, "x": x, "y": x + noise})
    result = modereg("y ~ x", data, groups="g", bandwidth=1e5)
    expected = smf.ols("y ~ x", data).fit(cov_type="cluster", cov_kwds={"groups": g}).bse
    assert_allclose(result.bse, expected, rtol=0.05)
    assert_allclose(result.bootstrap().bse, expected, rtol=0.12)
    assert result.df_resid == 59


def test_near_identical_rows_in_clusters_match_fit_to_cluster_means(rng):
    """Each cluster's residuals form a narrow peak, which must not determine the bandwidth."""
    labels = np.arange(600) % 30
    x, noise = rng.normal(size=(2, 30))[:, labels] + rng.normal(0, 0.2, (2, 600))
    data = pd.DataFrame({"x": x, "y": x + noise})
    actual = modereg("y ~ x", data, groups=labels)
    expected = modereg("y ~ x", data.groupby(labels).mean())
    assert actual.bandwidth > 1.2
    assert actual.bandwidth == pytest.approx(expected.bandwidth, rel=0.25)
    assert_allclose(actual.bse, expected.bse, rtol=0.25)


def test_duplicates_within_groups_add_no_information(sine_data):
    original = modereg("y ~ s(x)", sine_data)
    duplicated = modereg(
        "y ~ s(x)", sine_data.loc[sine_data.index.repeat(5)].reset_index(), groups="index"
    )
    expected_se = original.predict(GRID, "confidence").se.mean()
    assert duplicated.edf < original.edf + 1.5
    assert duplicated.predict(GRID, "confidence").se.mean() == pytest.approx(expected_se, rel=0.25)


def test_standard_error_of_single_cluster_indicator_matches_closed_form(rng):
    """The plain cluster sandwich fails here, since that cluster's residuals sum to zero."""
    cluster = np.repeat(np.arange(25), 16)
    # Normal quantiles as cluster effects avoid a chance concentration of 25 random ones.
    effects = rng.permutation(stats.norm.ppf((np.arange(25) + 0.5) / 25))
    y = rng.normal(effects[cluster])
    result = modereg("y ~ treated", {"treated": 1 * (cluster == 3), "y": y}, groups=cluster)
    control_means = np.delete(y.reshape(25, 16).mean(axis=1), 3)
    expected_se = control_means.std(ddof=1) * np.sqrt(1 + 1 / 24)
    assert result.bse["treated"] == pytest.approx(expected_se, rel=0.2)


def test_standard_error_with_dominant_weight_matches_closed_form(rng):
    weights = np.r_[500, np.ones(399)]
    result = modereg("y ~ 1", {"y": rng.normal(size=400)}, weights=weights)
    expected_se = np.linalg.norm(weights) / weights.sum()
    assert result.bse.item() == pytest.approx(expected_se, rel=0.2)
