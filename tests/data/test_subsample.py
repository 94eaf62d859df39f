"""The stratified subsample that initializes a fit to many rows."""

import pandas as pd
import pytest
from helpers import DEFAULT_SUBSAMPLE_SIZE, set_subsample_size
from numpy.testing import assert_allclose
from synthetic_data import make_smooth_data

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.slow
def test_subsample_is_invariant_to_row_order_and_scale(rng, stream_passes):
    data = make_smooth_data(rng, DEFAULT_SUBSAMPLE_SIZE + 30_000)
    formula = "y ~ s(x) + I(z**2) + g"
    band = modereg(formula, data).predict(interval="confidence")
    assert stream_passes
    transformed = modereg(formula, data.sort_values("z").assign(y=1000 * data.y), n_jobs=2)
    assert ((transformed.fittedvalues / 1000 - band.fit).abs() < 0.01 * band.se).all()
    assert data["mode"].between(band.lower, band.upper).mean() > 0.9


def test_subsample_is_representative_with_few_distinct_rows(rng, monkeypatch, stream_passes):
    set_subsample_size(monkeypatch, 8_000)
    data = pd.DataFrame({"x": rng.integers(4, size=25_000)})
    data["y"] = 3 * data.x + rng.binomial(20, 0.5, len(data))
    assert_allclose(modereg("y ~ x", data).params, [10, 3], atol=0.1)
    assert stream_passes


@pytest.mark.slow
def test_subsample_retains_rare_levels_and_sparse_columns(rng, stream_passes):
    data = pd.DataFrame({"x": rng.normal(size=60_000), "dose": 0.0, "g": "common"})
    data.loc[:29, "dose"] = rng.uniform(1, 3, 30)
    data.loc[30:49, "g"] = "rare"
    data["y"] = rng.normal(data.x + 3 * data.dose - 6 * (data.g == "rare"), 0.5)
    result = modereg("y ~ x + dose + g", data.sample(frac=1, random_state=0))
    assert stream_passes
    assert_allclose(result.params[["dose", "g[T.rare]"]], [3, -6], atol=0.4)
