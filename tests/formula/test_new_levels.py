"""A fitted level in another representation is refused; a new level gets a zero effect."""

import numpy as np
import pandas as pd
import pytest

from pymode import modereg

DATES = list(pd.to_datetime(["2021-02-01", "2021-03-04", "2021-05-06"]))
ZONED_DATES = [date.tz_localize("Europe/Paris") for date in DATES]
LONG_IDS = [2**60 + 1, 2**61 + 1, 2**62 + 1]


def fit_random_intercepts(rng, levels, grouping="g"):
    indices = np.arange(60) % len(levels)
    data = pd.DataFrame({"g": [levels[index] for index in indices], "h": np.arange(60) // 30})
    data["y"] = 3 * indices + rng.normal(0, 0.3, size=60)
    return modereg(f"y ~ (1 | {grouping})", data, bandwidth=5.0)


@pytest.mark.slow
@pytest.mark.parametrize("grouping", ["g", "h:g"])
@pytest.mark.parametrize(
    ("levels", "label"),
    [
        (["007", "008", "009"], 7),
        (["007", "008", "009"], 7.0),
        (["007", "008", "009"], "07"),
        ([7, 8, 9], "007"),
        ([7, 8, 9], "7.0"),
        ([0.1, 0.2, 0.3], np.float32(0.1)),
        ([True, False], "TRUE"),
        (["lot 01", "lot 02", "lot 03"], "lot 1"),
        (["lot a", "lot b", "lot c"], " lot\u00a0 a "),
        (["lot a", "lot b", "lot c"], "LOT A"),
        (["Z\u00fcrich", "Bern", "Chur"], "Zu\u0308rich"),
        (DATES, "2021-02-01"),
        (DATES, "01/02/2021"),
        (DATES, "Feb 1, 2021"),
        (DATES, 20210201),
        (ZONED_DATES, DATES[0]),
        (ZONED_DATES, "2021-01-31T23:00:00Z"),
        (["2021-02-01", "2021-03-04", "2021-05-06"], DATES[0]),
    ],
)
def test_fitted_level_in_another_form_is_refused(rng, grouping, levels, label):
    result = fit_random_intercepts(rng, levels, grouping)
    with pytest.raises(ValueError, match=r"g\)+ has the level .* is the fitted level"):
        result.predict({"g": [label], "h": [0]})


@pytest.mark.parametrize(
    ("levels", "label"), [(LONG_IDS, float(LONG_IDS[0])), (["a", "b", "c"], b"a")]
)
def test_rounded_or_encoded_label_is_refused(rng, levels, label):
    with pytest.raises(ValueError, match="is the fitted level"):
        fit_random_intercepts(rng, levels).predict({"g": [label]})


@pytest.mark.parametrize("grouping", ["g", "h:g"])
@pytest.mark.parametrize(
    ("levels", "label"),
    [
        (["007", "008", "009"], "070"),
        ([7, 8, 9], "new"),
        (LONG_IDS, LONG_IDS[0] + 1),
        (["lot 1", "lot 2", "lot 3"], "lot 10"),
        (["a 2020", "b 2020", "c 2020"], "d 2020"),
        (DATES, "2021-02-02"),
        (["01/02/2021", "01/03/2021", "01/04/2021"], "02/01/2021"),
    ],
)
def test_new_level_gets_population_prediction(rng, grouping, levels, label):
    result = fit_random_intercepts(rng, levels, grouping)
    prediction = result.predict({"g": [label], "h": [0]})
    assert prediction.item() == pytest.approx(result.params["Intercept"])
