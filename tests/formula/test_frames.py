"""The fit does not depend on the data frame's library, dtypes or index."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import join_notes
from numpy.testing import assert_allclose
from synthetic_data import create_rng, make_additive_data, make_linear_data

from pymode import modereg

FRAME_CONVERTERS = {
    "arrow table": pa.Table.from_pandas,
    "arrow columns": lambda data: pa.Table.from_pandas(data).to_pandas(types_mapper=pd.ArrowDtype),
    "lazy": lambda data: (
        pl.from_pandas(data)
        .with_columns(pl.col("g").cast(pl.String).cast(pl.Enum([*"cab"])))
        .lazy()
    ),
}
FORMULA = "y ~ x + s(z) + g + k + flag"


@pytest.fixture(scope="module")
def clean_data():
    data = make_additive_data(create_rng())
    return data.assign(flag=data.w > 0.5)


@pytest.fixture(scope="module")
def clean_result(clean_data):
    return modereg(FORMULA, clean_data)


@pytest.fixture(scope="module")
def complete_case_result(clean_data):
    """The fit without the first six rows."""
    return modereg(FORMULA, clean_data[6:])


FRAME_VARIANTS = {
    "nullable": lambda data: data.convert_dtypes(),
    "arrow": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda data: data.astype(object),
    "decimals": lambda data: data.assign(x=data.x.map(Decimal)),
    "unsigned": lambda data: data.astype({"k": "uint8"}),
    "string": lambda data: data.astype({"g": "string"}),
    "unused level": lambda data: data.assign(g=pd.Categorical(data.g, ["none", "a", "b", "c"])),
    "duplicate index": lambda data: data.set_axis(["row"] * len(data)),
    "multi-index": lambda data: data.set_index(["g", "k"], drop=False),
    "unused columns": lambda data: data.assign(
        empty=np.nan, infinite=np.inf, lists=[[1]] * len(data)
    ),
    "dict": lambda data: {name: column.to_numpy() for name, column in data.items()},
    "polars": pl.from_pandas,
}
DATETIME_CONVERTERS = {
    "naive": lambda days: pd.Timestamp("2021-03-01") + days,
    "zoned": lambda days: (pd.Timestamp("2021-03-01", tz="UTC") + days).dt.tz_convert(
        "Europe/Paris"
    ),
    "dates": lambda days: (pd.Timestamp("2021-03-01") + days).dt.date,
    "arrow": lambda days: (pd.Timestamp("2021-03-01") + days).astype("timestamp[s][pyarrow]"),
    "durations": lambda days: days,
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", FRAME_VARIANTS)
def test_fit_is_invariant_to_frame_representation(clean_data, clean_result, variant):
    data = FRAME_VARIANTS[variant](clean_data)
    result = modereg(FORMULA, data)
    pd.testing.assert_series_equal(result.params, clean_result.params)
    assert_allclose(result.predict(data), clean_result.fittedvalues)
    assert_allclose(clean_result.predict(data), clean_result.fittedvalues)
    if isinstance(data, pd.DataFrame):
        assert result.resid.index.equals(data.index)
    assert len(result.plot().lines) == 3
    assert len(result.plot_terms().axes) == 5


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["nullable", "arrow", "objects", "string", "polars"])
def test_missing_values_are_dropped_for_every_dtype(clean_data, complete_case_result, variant):
    incomplete_data = clean_data.astype({"flag": "boolean", "k": "Int64"})
    for row, name in enumerate(["y", "x", "z", "g", "k", "flag"]):
        incomplete_data.loc[row, name] = None
    data = FRAME_VARIANTS[variant](incomplete_data)
    result = modereg(FORMULA, data)
    assert_allclose(result.params, complete_case_result.params)
    assert result.nobs == len(clean_data) - 6
    assert result.summary().tables[0][0][3].data == "6"
    is_missing = result.predict(data[:8], "confidence").fit.isna()
    assert np.flatnonzero(is_missing).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("term", ["bs(x, df=4)", "center(x)", "cr(x, df=3) - 1", "poly(x, 2)"])
def test_missing_value_under_stateful_transform(linear_data, term):
    incomplete_data = linear_data.assign(x=linear_data.x.mask(linear_data.index == 0))
    result = modereg(f"y ~ {term}", incomplete_data)
    assert_allclose(result.params, modereg(f"y ~ {term}", linear_data[1:]).params)
    assert result.predict(incomplete_data).isna().sum() == 1


def test_missing_raise_refuses_incomplete_rows(linear_data):
    with pytest.raises(ValueError, match="'x' in 1 row"):
        modereg(
            "y ~ x",
            linear_data.assign(x=linear_data.x.mask(linear_data.index == 0)),
            missing="raise",
        )


def test_predict_preserves_index_and_handles_no_complete_rows(linear_data):
    result = modereg("y ~ s(x)", linear_data)
    new_data = pd.DataFrame({"x": [0.5, None, 0.2]}, ["b", "a", "b"])
    assert result.predict(new_data).isna().to_dict() == {"a": True, "b": False}
    assert result.predict(new_data[1:2], "prediction").isna().all().all()
    assert result.predict(new_data[:0], "confidence").shape == (0, 4)
    assert result.predict({"x": 0.5}).iloc[0] == pytest.approx(result.predict(new_data).iloc[0])


@pytest.fixture(scope="module", params=["y ~ x", "y ~ s(x)", "y ~ bs(x, df=4)"])
def numeric_day_case(request):
    """A formula, data whose x is a number of days, and their fit."""
    data = make_linear_data(create_rng())
    data["x"] = ((data.x - data.x.min()) * 100).round()
    return request.param, data, modereg(request.param, data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DATETIME_CONVERTERS)
def test_datetime_predictor_is_measured_in_days(numeric_day_case, kind):
    formula, numeric_data, expected = numeric_day_case
    durations = pd.to_timedelta(numeric_data.x, unit="D")
    data = numeric_data.assign(x=DATETIME_CONVERTERS[kind](durations))
    result = modereg(formula, data)
    assert_allclose(result.params, expected.params, rtol=1e-6)
    assert_allclose(result.predict(data[7:9]), expected.fittedvalues[7:9])
    assert "x is counted in days" in join_notes(result)
    result.plot().figure.canvas.draw()


def test_series_arguments_align_on_index(additive_data):
    shuffled = modereg(
        "y ~ x", additive_data, weights=additive_data.k.sample(frac=1, random_state=0)
    )
    assert_allclose(shuffled.params, modereg("y ~ x", additive_data, weights="k").params)


@pytest.mark.parametrize(
    ("date_format", "date_count"),
    [
        ("%Y-%m-%d", 4),
        ("%d.%m.%Y", 4),
        ("%a, %d %b %Y", 4),
        ("%B %d, %Y", 4),
        ("%d%b%Y", 4),
        ("%d. %B %Y", 4),
        ("%d-%b-%y", 30),
        ("%m/%d/%y", 30),
    ],
)
def test_dates_stored_as_text_are_refused(rng, date_format, date_count):
    days = pd.date_range("2021-01-05", periods=date_count, freq="17D").strftime(date_format)
    with pytest.raises(ValueError, match="'day' holds dates stored as text"):
        modereg("y ~ day", {"y": rng.normal(size=240), "day": np.resize(days, 240)})


@pytest.mark.parametrize(
    "labels", [["10-20-30", "5-10-15"], ["2021-03", "2021-04"], ["Q1 2020", "May 2021"]]
)
def test_date_like_labels_are_levels(rng, labels):
    assert len(modereg("y ~ g", {"y": rng.normal(size=60), "g": labels * 30}).params) == 2


def test_one_label_in_two_unicode_forms_is_refused(rng):
    with pytest.raises(ValueError, match=r"'g' has the labels .* how accents are stored"):
        modereg("y ~ g", {"y": rng.normal(size=60), "g": ["Z\u00fcrich", "Zu\u0308rich"] * 30})


def test_polars_categorical_levels_are_sorted(additive_data):
    data = pl.from_pandas(additive_data).sort("g", descending=True)
    result = modereg("y ~ g", data.with_columns(pl.col("g").cast(pl.Categorical)))
    pd.testing.assert_series_equal(result.params, modereg("y ~ g", additive_data).params)


@pytest.mark.parametrize("kind", FRAME_CONVERTERS)
def test_category_order_is_preserved_across_frame_types(additive_data, kind):
    additive_data["g"] = pd.Categorical(additive_data.g, [*"cab"], ordered=True)
    assert list(modereg("y ~ g", FRAME_CONVERTERS[kind](additive_data)).params.index[1:]) == [
        "g[T.a]",
        "g[T.b]",
    ]
    result = pickle.loads(
        pickle.dumps(modereg("y ~ I(g >= 'b')", FRAME_CONVERTERS[kind](additive_data)))
    )
    c, a, b = result.predict({"g": [*"cab"]})
    assert a == c != b


@pytest.mark.parametrize(("first_id", "dtype"), [(2**53, pl.Int64), (2**63, pl.UInt64)])
def test_large_ids_stay_distinct(linear_data, first_id, dtype):
    ids = pl.Series("id", [None] + [first_id + row % 10 for row in range(299)], dtype)
    result = modereg("y ~ C(id)", pl.from_pandas(linear_data).with_columns(ids), groups="id")
    assert len(result.params) == 10
    assert "within 10 groups" in result.summary().as_text()


@pytest.mark.parametrize("options", [{"formula": "y ~ g"}, {"formula": "y ~ x", "groups": "g"}])
def test_padded_labels_are_refused(additive_data, options):
    with pytest.raises(ValueError, match=r"'g' has the labels .* differ only by spaces"):
        modereg(
            data=additive_data.assign(g=additive_data.g.mask(additive_data.index == 9, "a ")),
            **options,
        )


def test_nanosecond_dates_may_span_centuries(linear_data):
    dates = pd.date_range("1700-01-01", periods=300, freq="YS", unit="s").as_unit("ns")
    result = modereg("y ~ when", linear_data.assign(when=dates, y=linear_data.y + np.arange(300)))
    assert result.effects().estimate.item() == pytest.approx(1 / 365.25, rel=0.01)
    assert result.predict({"when": dates[-1:]}).item() == pytest.approx(301, abs=1)
    assert result.plot().has_data()
