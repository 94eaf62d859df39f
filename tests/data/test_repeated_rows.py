"""Detection and merging of duplicated rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.parametrize("kernel", [None, "gaussian"])
def test_repeated_rows_give_same_band_as_unique_rows(rng, kernel):
    x = rng.random(60)
    unique_rows = pd.DataFrame({"x": x, "y": 2 * x + rng.normal(0, 0.4, 60)})
    result = modereg("y ~ s(x)", unique_rows.loc[unique_rows.index.repeat(12)], kernel=kernel)
    expected = modereg("y ~ s(x)", unique_rows, kernel=kernel).predict(unique_rows, "confidence")
    actual = result.predict(unique_rows, "confidence")
    assert result.edf < 6
    assert ((actual.fit - expected.fit).abs() < 0.1 * expected.se).all()
    assert_allclose(actual.se, expected.se, rtol=0.05)


def test_repeated_rows_are_merged_into_case_weights(sine_data, rng):
    counts = rng.integers(1, 11, len(sine_data))
    expected = modereg("y ~ x", sine_data, weights=counts)
    actual = modereg("y ~ x", sine_data.loc[sine_data.index.repeat(counts)])
    assert_allclose(actual.bse, expected.bse, rtol=0.05)


def test_ties_of_independent_rows_are_not_merged(rng):
    dose = rng.integers(1, 31, 8_000)
    data = pd.DataFrame({"dose": dose, "y": np.rint(rng.normal(3.3 * dose, 0.8))})
    assert modereg("y ~ dose", data).bse["dose"] < 2.5 * stats.linregress(data.dose, data.y).stderr
