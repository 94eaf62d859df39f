"""Results round-trip through save(), pickle and joblib, and store only what they need."""

import os
import pickle
import subprocess
import sys
import zipfile
from collections import defaultdict, namedtuple
from collections.abc import Callable
from datetime import timedelta, timezone
from decimal import Decimal
from typing import NamedTuple

import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz
from numpy.testing import assert_allclose, assert_array_equal

import pymode
from pymode import modereg, multimodereg
from pymode.io import archive


class Serializer(NamedTuple):
    save: Callable
    load: Callable


SERIALIZERS = {
    "save": Serializer(save=lambda result, path: result.save(path), load=pymode.load),
    "pickle": Serializer(
        save=lambda result, path: path.write_bytes(pickle.dumps(result)),
        load=lambda path: pickle.loads(path.read_bytes()),
    ),
    "joblib": Serializer(save=joblib.dump, load=joblib.load),
}


def render_plot(result):
    canvas = result.plot().figure.canvas
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())


def read_uncompressed_bytes(path):
    with zipfile.ZipFile(path) as file:
        return b"".join(file.read(name) for name in file.namelist())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y + 3) ~ bs(x, df=4) + C(g, Sum) + s(z, by=g) + I(w > cut)", {"weights": "k"}),
        ("y ~ x + z + day", {"kernel": "matern52", "penalty": "l1", "time": "day"}),
        ("y ~ np.log(x) + band + z", {"penalty": "l2", "groups": "k", "event": "is_observed"}),
    ],
)
def test_round_trip(additive_data, tmp_path, formula, options):
    cut = 0.5
    days = pd.date_range("2020-01-01", periods=len(additive_data), tz="Europe/Oslo")
    data = additive_data.assign(
        day=days, band=pd.cut(additive_data.w, 3), is_observed=additive_data.w > cut / 3
    )
    data = data.set_axis(days)
    data.iloc[3, 0] = np.nan
    result = modereg(formula, data, **options)
    for name, serializer in SERIALIZERS.items():
        serializer.save(result, tmp_path / name)
    expected_limits = result.predict(data, "prediction")
    expected_draws = result.bootstrap(9).draws
    expected_pixels = render_plot(result)
    for name, serializer in SERIALIZERS.items():
        loaded = serializer.load(tmp_path / name)
        assert loaded.summary().as_text() == result.summary().as_text(), name
        pd.testing.assert_frame_equal(loaded.augment(), result.augment(), obj=name)
        pd.testing.assert_frame_equal(loaded.predict(data, "prediction"), expected_limits, obj=name)
        assert_allclose(loaded.bootstrap(9).draws, expected_draws, rtol=1e-9, err_msg=name)
        assert_array_equal(render_plot(loaded), expected_pixels, err_msg=name)


@pytest.mark.slow
def test_load_in_new_process(additive_data, tmp_path):
    knots = [0.3, 0.6]
    results = [
        modereg("y ~ bs(x, knots=knots) + s(z) + g", additive_data),
        multimodereg("y ~ z", additive_data),
    ]
    for index, result in enumerate(results):
        result.save(tmp_path / str(index))
    knots.clear()  # the result must have copied the caller's variable
    code = "import pymode\nfor name in '01': r = pymode.load(name); print(r.summary(), r.predict())"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    expected = "".join(f"{result.summary()} {result.predict()}\n" for result in results)
    assert process.stdout == expected


def test_unused_columns_and_variables_are_not_saved(linear_data, tmp_path):
    password = "a-private-value"
    result = modereg("y ~ x", linear_data.assign(secret=password))
    result.save(tmp_path / "fit")
    for content in (pickle.dumps(result), (tmp_path / "fit").read_bytes()):
        assert b"secret" not in content
        assert password.encode() not in content


def test_failed_save_preserves_existing_file(linear_data, tmp_path, monkeypatch):
    result = modereg("y ~ x", linear_data)
    path = tmp_path / "fit"
    result.save(path)
    original_content = path.read_bytes()
    with pytest.raises(TypeError, match="Cannot save the function"):
        modereg("y ~ x", linear_data, kernel=lambda a, b: a @ b.T).save(path)

    def simulate_full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", simulate_full_disk)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert path.read_bytes() == original_content
    assert os.listdir(tmp_path) == ["fit"]


def test_save_to_missing_directory_names_directory(linear_data, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"directory '.*absent' does not exist"):
        modereg("y ~ x", linear_data).save(tmp_path / "absent" / "fit")


@pytest.mark.parametrize("serializer", SERIALIZERS.values(), ids=SERIALIZERS)
def test_newer_format_is_refused(linear_data, tmp_path, monkeypatch, serializer):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT_VERSION", archive.FORMAT_VERSION + 1)
        serializer.save(modereg("y ~ x", linear_data), tmp_path / "fit")
    with pytest.raises(ValueError, match="Upgrade pymode-regression"):
        serializer.load(tmp_path / "fit")


@pytest.mark.parametrize("serializer", SERIALIZERS.values(), ids=SERIALIZERS)
def test_unreleased_formats_are_refused(linear_data, tmp_path, monkeypatch, serializer):
    result = modereg("y ~ x", linear_data)
    for version in (2, 3, 4):
        with monkeypatch.context() as patch:
            patch.setattr(archive, "FORMAT_VERSION", version)
            serializer.save(result, tmp_path / "fit")
        with pytest.raises(ValueError, match=rf"format {version}, .* resave it with .* 0\.2\.0"):
            serializer.load(tmp_path / "fit")


DATE_RANGE = {"start": "2020-01-01", "periods": 300}
INDEXES = {
    "holidays": pd.bdate_range(**DATE_RANGE, freq="C", holidays=["2020-01-20"]),
    "offset": pd.date_range(**DATE_RANGE, freq=pd.DateOffset(months=1)),
    "business hours": pd.date_range(**DATE_RANGE, freq=pd.offsets.BusinessHour(start="07:00")),
    "dateutil zone": pd.date_range(**DATE_RANGE, tz=tz.gettz("Europe/Paris")),
    "dateutil offset": pd.date_range(**DATE_RANGE, tz=tz.tzoffset(None, 7230)),
    "dateutil utc": pd.date_range(**DATE_RANGE, tz=tz.tzutc()),
    "named offset": pd.date_range(**DATE_RANGE, tz=timezone(timedelta(hours=-5), "Lima")),
    "periods": pd.period_range(**DATE_RANGE, freq="2M"),
    "intervals": pd.interval_range(pd.Timestamp("2020", tz="Asia/Tokyo"), periods=300),
    "arrow dates": pd.Index(
        pd.date_range(**DATE_RANGE, tz="UTC"), dtype="timestamp[s, tz=UTC][pyarrow]"
    ),
    "arrow labels": pd.Index(
        pd.arrays.ArrowExtensionArray(pa.array(["a", "b"] * 150).dictionary_encode())
    ),
    "arrow decimals": pd.Index([Decimal("1.5")] * 300, dtype=pd.ArrowDtype(pa.decimal128(3, 1))),
    "tuples": pd.Index([("a", row) for row in range(300)], tupleize_cols=False),
    "levels": pd.MultiIndex.from_product(
        [pd.date_range("2020", periods=100, tz=tz.tzutc()), list("abc")]
    ),
}


@pytest.mark.parametrize("expected", INDEXES.values(), ids=INDEXES)
def test_index_round_trip(linear_data, tmp_path, expected):
    result = modereg("y ~ x", linear_data.set_axis(expected))
    for name, serializer in SERIALIZERS.items():
        serializer.save(result, tmp_path / name)
        actual = serializer.load(tmp_path / name).resid.index
        assert actual.tolist() == expected.tolist(), name
        # Timestamps compare equal across time zones, so check the local hour too.
        assert getattr(actual[-1], "hour", None) == getattr(expected[-1], "hour", None), name


def test_unsupported_variables_are_refused(linear_data, tmp_path):
    lookup = defaultdict(float, {1: 2.0})
    settings = namedtuple("Settings", "power")(2)
    for term in ("I(x ** settings.power)", "I([lookup[i] for i in x > 0.5])"):
        with pytest.raises(TypeError, match="Cannot save"):
            modereg(f"y ~ {term}", linear_data).save(tmp_path / "fit")
    assert settings == (2,)
    assert lookup == {1: 2}
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("term", ["client", "I(client > 'Lee')", "s(x, by=client)"])
def test_unused_categories_are_not_saved(linear_data, tmp_path, term):
    dtype = pd.CategoricalDtype(["Abbot", "Lee", "Withheld", "Young"], ordered=True)
    data = linear_data.assign(client=pd.Series(["Abbot", "Withheld", "Young"] * 100, dtype=dtype))
    data = data.assign(y=data.y.mask(data.client == "Withheld")).set_index("client", drop=False)
    result = modereg(f"y ~ x + {term}", data)
    result.save(tmp_path / "fit")
    assert b"Withheld" not in read_uncompressed_bytes(tmp_path / "fit") + pickle.dumps(result)
    assert_allclose(pymode.load(tmp_path / "fit").predict(), result.predict())


def test_cloudpickle_serializes_lambdas(linear_data):
    square = lambda values: values**2  # noqa: E731
    result = modereg(
        "y ~ square(x) + s(x)", linear_data, kernel=lambda a, b: np.exp(-square(a - b.T))
    )
    bootstrap = result.bootstrap(20)
    loaded, loaded_bootstrap = pickle.loads(cloudpickle.dumps([result, bootstrap]))
    assert_array_equal(loaded.predict(linear_data), result.predict(linear_data))
    pd.testing.assert_frame_equal(
        loaded_bootstrap.predict(linear_data), bootstrap.predict(linear_data)
    )
    pd.testing.assert_frame_equal(loaded_bootstrap.draws, bootstrap.draws)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ bs(x, df=4) + center(w) + s(z, by=g)", {"weights": "k"}),
        ("y ~ x + s(z) + g", {"penalty": "l1"}),
        ("y ~ x + z + g", {"bandwidth": 1.0, "groups": "k"}),
    ],
)
def test_file_without_rows(additive_data, tmp_path, formula, options):
    result = modereg(
        formula, additive_data.set_axis([f"patient {i}" for i in additive_data.index]), **options
    )
    result.save(tmp_path / "fit", data=False)
    content = read_uncompressed_bytes(tmp_path / "fit")
    assert b"patient" not in content
    assert not any(value.tobytes() in content for value in additive_data.y.to_numpy())

    loaded = pickle.loads(pickle.dumps(pymode.load(tmp_path / "fit")))
    assert loaded.summary().as_text() == result.summary().as_text()
    assert loaded.settings == result.settings
    pd.testing.assert_frame_equal(
        loaded.predict_terms(additive_data), result.predict_terms(additive_data)
    )
    for arguments in (
        {"interval": "confidence"},
        {"interval": "confidence", "alpha": 0.1, "simultaneous": True},
        {"interval": "prediction"},
    ):
        expected = result.predict(additive_data, **arguments)
        assert_allclose(loaded.predict(additive_data, **arguments), expected, rtol=1e-9, atol=1e-9)

    for name in (
        "predict",
        "augment",
        "bootstrap",
        "plot",
        "plot_terms",
        "plot_diagnostics",
        "bandwidth_diagnostics",
        "dependence_diagnostics",
        "resid",
    ):
        with pytest.raises(ValueError, match="saved with data=False"):
            getattr(loaded, name)()


def test_file_without_rows_does_not_grow(rng, tmp_path):
    file_sizes = []
    for row_count in (500, 50_000):
        x = rng.random(row_count)
        data = {"x": x, "y": np.sin(5 * x) + rng.normal(0, 0.3, row_count)}
        modereg("y ~ s(x)", data, max_rank=6).save(tmp_path / "fit", data=False)
        file_sizes.append((tmp_path / "fit").stat().st_size)
    assert file_sizes[1] < 1.05 * file_sizes[0]
