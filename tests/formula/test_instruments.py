"""ivreg's two-part formulas are refused, and similar fixed-effect formulas are accepted."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pymode import modereg

MESSAGE = "on both sides of the bar. Instrumental variables are not supported"


@pytest.fixture
def panel(rng):
    """One row for each firm and year; `region` and `size` are factors, and `z` is continuous."""
    data = pd.DataFrame({"firm": np.arange(180) // 6, "year": np.arange(180) % 6})
    data["x"] = rng.normal(size=180)
    data["z"] = rng.normal(size=180)
    data["size"] = rng.integers(1, 7, size=180)
    data["region"] = rng.choice(["north", "south"], size=180)
    return data.assign(y=data.x + 0.2 * data.year + rng.normal(0, 0.3, size=180))


@pytest.mark.parametrize(
    "right_side",
    [
        "x + size | region + size",
        "x + size | z + size",
        "x + size | size",
        "x + `size` | region + Q('size')",
        "x + factor(size) | z + factor(size)",
        "x + log(size) | region + log(size)",
        "x + poly(size, 2) | region + poly(size, 2)",
        "x + s(size) | region + size",
        "x * size | region * size",
    ],
)
def test_variable_on_both_sides_of_bar_is_refused(panel, right_side):
    with pytest.raises(ValueError, match=f"size.* {MESSAGE}"):
        modereg(f"y ~ {right_side}", panel)


def test_update_cannot_add_instruments(panel):
    with pytest.raises(ValueError, match=MESSAGE):
        modereg("y ~ x + size", panel).update(". ~ . | region + size")


@pytest.mark.parametrize(
    ("right_side", "equivalent"),
    [
        ("x + year | firm + year", "x | firm + year"),
        ("x * region | size + region", "x + x:region | size + region"),
        ("x + size | I(size // 3)", "x + size + C(size // 3)"),
        (". | firm + year", "x + z + size + region | firm + year"),
    ],
)
def test_fixed_effect_formula_is_accepted(panel, right_side, equivalent):
    actual = modereg(f"y ~ {right_side}", panel, bandwidth=1e6)
    expected = modereg(f"y ~ {equivalent}", panel, bandwidth=1e6)
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-6)


def test_dask_frame_is_validated_like_pandas_frame(panel):
    data = dd.from_pandas(panel, npartitions=2)
    assert modereg("y ~ x + year | firm + year", data).params["x"] == pytest.approx(1, abs=0.15)
    with pytest.raises(ValueError, match=MESSAGE):
        modereg("y ~ x + size | region + size", data)
