"""Files of earlier releases give the numbers that they gave when they were written.

Each file in tests/saved has a CSV file of the same stem, with its predictions and intervals.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pymode

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
PATHS_WITH_ROWS = sorted([*SAVED_DIRECTORY.glob("*.pymode"), *SAVED_DIRECTORY.glob("*.pickle")])
PATHS_WITHOUT_ROWS = sorted(SAVED_DIRECTORY.glob("*.npz"))
RECORDED_ROW_COUNT = 10


def predict_recorded_columns(result):
    """Return every column that a CSV file may have recorded for the fitted rows."""
    if isinstance(result, pymode.MultiModalResults):
        return result.predict()
    data = result.augment()
    predictions = result.predict(data, "confidence")
    assert_allclose(predictions.fit, data[".fitted"])
    for alpha in (0.05, 0.2):
        interval = result.predict(data, "prediction", alpha=alpha)
        predictions[f"lower {alpha}"] = interval.lower
        predictions[f"upper {alpha}"] = interval.upper
    assert np.isfinite(result.bootstrap(9).predict(data)).all().all()
    return predictions


def get_summary_text(result):
    """Return the summary without line wrapping."""
    return " ".join(result.summary().as_text().split())


def test_fixtures_exist_for_each_released_format():
    assert {path.name.split("-")[0] for path in PATHS_WITH_ROWS} == {"format1", "format5"}
    assert PATHS_WITHOUT_ROWS


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS_WITH_ROWS, ids=lambda path: path.name)
def test_released_file_reproduces_predictions(path, tmp_path):
    result = pymode.load(path) if path.suffix == ".pymode" else pickle.loads(path.read_bytes())
    result.save(tmp_path / "resaved")
    assert path.with_suffix(".csv").exists()
    for loaded in (result, pymode.load(tmp_path / "resaved")):
        predictions = predict_recorded_columns(loaded)[:RECORDED_ROW_COUNT]
        for csv_path in SAVED_DIRECTORY.glob(f"{path.stem}*.csv"):
            expected = pd.read_csv(csv_path)
            actual = predictions[expected.columns].astype(float)
            assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
    assert result.formula in get_summary_text(result)
    assert result.plot().has_data()
    if isinstance(result, pymode.ModalResults):
        assert len(result.effects())
        result.plot_terms()
        result.plot_diagnostics()
        result.bandwidth_diagnostics()


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS_WITHOUT_ROWS, ids=lambda path: path.name)
def test_released_file_without_rows_reproduces_predictions(path, tmp_path):
    expected = pd.read_csv(path.with_suffix(".csv"))  # also has the predictors
    result = pymode.load(path)
    result.save(tmp_path / "resaved")
    for loaded in (result, pymode.load(tmp_path / "resaved")):
        band = loaded.predict(expected, "confidence")
        assert_allclose(band, expected[["fit", "se", "lower", "upper"]], rtol=1e-6)
        interval = loaded.predict(expected, "prediction")[["lower", "upper"]]
        assert_allclose(interval, expected[["lower 0.05", "upper 0.05"]], rtol=1e-6)
        assert loaded.formula[:400] in get_summary_text(loaded)


def test_format1_bitwise_or_has_effects():
    """In 0.1.0, ``k | shop`` was a bitwise or, which has no slope in either column."""
    result = pymode.load(SAVED_DIRECTORY / "format1-bar.pymode")
    data = result.augment()
    estimates = result.effects().set_index(["term", "contrast"]).estimate
    expected = (result.predict(data.assign(k=2)) - result.predict(data.assign(k=1))).mean()
    assert estimates["k", "2 - 1"] == pytest.approx(expected)
