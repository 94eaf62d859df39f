"""Rows that are the only member of a fixed effect's level."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import set_subsample_size
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_data import add_singletons, make_panel

import pymode
from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
KERNEL_FIT_OPTIONS = {"bandwidth": 1.0, "dependence": "none"}


@pytest.mark.parametrize("singleton_count", [150, 400])
@pytest.mark.parametrize("options", [{}, {"groups": "firm"}, {"link": "log"}, KERNEL_FIT_OPTIONS])
def test_singletons_change_neither_slope_nor_standard_error(singleton_count, options):
    panel = make_panel(20)
    data = add_singletons(panel, singleton_count)
    expected = modereg("y ~ x | firm", panel, **options)
    actual = modereg("y ~ x | firm", data, **options)
    assert actual.params["x"] == pytest.approx(expected.params["x"], abs=0.3 * expected.bse["x"])
    assert actual.bse["x"] == pytest.approx(expected.bse["x"], rel=0.15)
    assert actual.df_resid == pytest.approx(expected.df_resid, rel=0.15)
    assert actual.nobs == len(panel)
    assert_allclose(actual.fittedvalues[len(panel) :], data.y[len(panel) :])
    assert_allclose(actual.predict(data), actual.fittedvalues)


def test_singleton_levels_are_reported_predicted_and_saved(tmp_path):
    data = add_singletons(make_panel(20), 250)
    result = modereg("y ~ x | firm", data)
    text = result.summary().as_text()
    assert "Dropped (singletons)" in text
    assert "250 singleton row(s)" in text
    assert "not identified" not in text
    new_data = data[-3:].eval("x = x + 1")
    band = result.predict(new_data, "confidence")
    assert_allclose(band.fit, new_data.y + result.params["x"])
    noise_sd = np.hypot(0.3, 0.2 * np.std(range(6)))  # the formula omits year
    assert_allclose(band.se, noise_sd, rtol=0.25)
    assert_allclose(result.predict_terms(new_data).sum(axis=1), band.fit)
    assert_allclose(result.contrast(new_data, data[-3:]).se, result.bse["x"])
    assert result.contrast(new_data[:1], new_data[1:2]).se.item() == pytest.approx(
        2**0.5 * noise_sd, rel=0.25
    )
    pair = result.adjusted({"firm": [-1, -2]}, pairwise=True)
    assert pair.std_error.item() == pytest.approx(2**0.5 * noise_sd, rel=0.25)
    result.save(tmp_path / "result", data=False)
    for restored in (pymode.load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
        assert_allclose(restored.predict(new_data, "confidence"), band)
        assert restored.summary().as_text() == text


@pytest.mark.slow
@pytest.mark.parametrize(("retune", "reps"), [(False, 50), (True, 4)])
def test_bootstrap_is_invariant_to_singleton_responses(retune, reps):
    data = add_singletons(make_panel(30, 4), 100)
    result = modereg("y ~ x | firm", data)
    perturbed = result.update(data=data.assign(y=data.y + 5 * data.x * (data.firm < 0)))
    expected = result.bootstrap(reps, retune=retune)
    actual = perturbed.bootstrap(reps, retune=retune)
    assert_allclose(actual.draws["x"], expected.draws["x"], atol=0.01 * result.bse["x"])
    if retune:
        assert 0 < expected.bse["x"] < 3 * result.bse["x"]
    else:
        assert expected.bse["x"] == pytest.approx(result.bse["x"], rel=0.5)


def test_singletons_are_removed_iteratively():
    panel = make_panel(20)
    # A chain of levels attached to year 0, and one row that is a singleton in both factors.
    chain = pd.DataFrame({"firm": [50, 50, 51, 51, 52, 60], "year": [0, 7, 7, 8, 8, 9]})
    chain = chain.assign(x=np.arange(6.0), y=[3.0, 1, 4, 1, 5, 9])
    result = modereg(
        "y ~ x | firm + year", pd.concat([panel, chain], ignore_index=True), **KERNEL_FIT_OPTIONS
    )
    assert result.nobs == len(panel)
    assert_allclose(
        result.params, modereg("y ~ x | firm + year", panel, **KERNEL_FIT_OPTIONS).params, rtol=1e-5
    )
    assert_allclose(result.fittedvalues[-6:], chain.y)
    predicted = result.predict({"x": 0.0, "firm": [52, 1, 60, 1], "year": [3, 8, 3, 9]})
    assert_array_equal(predicted.isna(), [False, False, True, True])


def test_level_seen_only_in_singletons_keeps_fitted_values():
    data = add_singletons(make_panel(20), 5)
    data["g"] = np.where(data.firm < 0, "c", np.where(data.year % 2, "a", "b"))
    result = modereg("y ~ x + g | firm", data, **KERNEL_FIT_OPTIONS)
    assert_allclose(result.fittedvalues[-5:], data.y[-5:])
    assert result.predict({"x": 0.0, "g": ["c", "a"], "firm": [1, -1]}).isna().all()


def test_censored_singleton_is_not_predicted():
    data = add_singletons(make_panel(20), 2)
    result = modereg("y ~ x | firm", data, event=data.firm != -2)
    assert_allclose(result.fittedvalues[-2:], [data.y.iloc[-2], np.nan])
    assert result.effects("x").estimate.item() == pytest.approx(result.params["x"])


def test_singletons_are_interpolated_with_one_remaining_level():
    data = add_singletons(make_panel(1, 50), 300)
    assert_allclose(modereg("y ~ x | firm", data).resid[50:], 0, atol=1e-10)


def test_data_with_only_singletons_is_refused():
    with pytest.raises(ValueError, match=r"Every row is a singleton in .* C\(firm\)"):
        modereg("y ~ x | firm", make_panel(30, 1))


@pytest.mark.slow
@pytest.mark.parametrize("partition_count", [0, 3])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_singletons_are_excluded_from_streamed_rows(
    monkeypatch, stream_passes, partition_count, is_streamed
):
    panel = make_panel(10, 300)
    data = add_singletons(panel, 1000).sample(frac=1, random_state=0, ignore_index=True)
    expected = modereg("y ~ x | firm", panel, groups="firm")
    if is_streamed:
        set_subsample_size(monkeypatch, 1500)
    stream_passes.clear()
    table = dd.from_pandas(data, npartitions=partition_count) if partition_count else data
    result = modereg("y ~ x | firm", table, groups="firm")
    assert bool(stream_passes) == is_streamed
    assert result.nobs == len(panel)
    assert result.df_resid == 9
    assert result.params["x"] == pytest.approx(expected.params["x"], abs=0.5 * expected.bse["x"])
    assert result.effects("x").estimate.item() == pytest.approx(result.params["x"])
    residuals = result.resid.compute() if partition_count else result.resid
    assert_allclose(residuals[data.firm < 0], 0, atol=1e-10)
