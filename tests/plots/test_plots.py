"""Plots draw the values that the prediction methods return."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pymode import modereg


@pytest.mark.slow
def test_plots_escape_names(markup_result):
    ax = markup_result.plot()
    for figure in (
        ax.figure,
        markup_result.plot_terms(),
        markup_result.bandwidth_diagnostics().plot(),
    ):
        figure.canvas.draw()  # malformed mathtext would raise here
    assert ax.get_xlabel() == r"\$a^{\$"
    assert len(ax.get_legend().texts) == 3


def test_plot_draws_confidence_band_mean_and_median(speed_flow_result):
    _, ax = plt.subplots()
    assert speed_flow_result.plot(ax=ax, mean=True, median=True) is ax
    lines = {line.get_label(): line.get_xydata() for line in ax.lines}
    band = speed_flow_result.predict({"flow": lines["mode"][:, 0]}, "confidence")
    assert_allclose(lines["mode"][:, 1], band.fit)
    edges = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert (edges.min(), edges.max()) == pytest.approx((band.lower.min(), band.upper.max()))
    assert lines["mean"][120, 1] + 1.5 < lines["median"][120, 1] < lines["mode"][120, 1]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("flow", "speed")
    assert len({line.get_linestyle() for line in ax.lines}) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula",
    ["y ~ 1", "y ~ g", "y ~ x * g", "y ~ x:z", "y ~ s(x, z) + C(k)", "y ~ s(x, by=g) + w"],
)
def test_all_plots_render_for_each_formula(additive_data, formula):
    result = modereg(formula, additive_data)
    figures = [
        result.plot(mean=True).figure,
        result.plot_diagnostics(),
        result.bandwidth_diagnostics().plot(),
    ]
    for figure in figures + ([] if formula == "y ~ 1" else [result.plot_terms()]):
        figure.canvas.draw()
        assert all(ax.has_data() for ax in figure.axes)


@pytest.mark.slow
def test_bandwidth_plot_uses_supplied_axes(speed_flow_result):
    figure, axes = plt.subplots(2, 3)
    assert speed_flow_result.bandwidth_diagnostics().plot(ax=axes) is figure
    assert all(ax.has_data() for ax in axes.flat)


def test_term_plot_matches_predict_terms(additive_data):
    result = modereg("y ~ x + s(z)", additive_data)
    x, y = result.plot_terms().axes[1].lines[0].get_data()
    assert_allclose(y, result.predict_terms({"x": 0.5, "z": np.asarray(x)})["s(z)"], atol=1e-8)


def test_plots_use_and_preserve_rc_params(speed_flow_result):
    with plt.rc_context({"axes.prop_cycle": plt.cycler(color=["#123456"])}):
        before = dict(plt.rcParams)
        color = speed_flow_result.plot().lines[0].get_color()
        assert plt.matplotlib.colors.to_hex(color) == "#123456"
        assert dict(plt.rcParams) == before


def test_grouped_lines_match_predictions_at_specified_values(additive_data):
    result = modereg("y ~ x + s(z) + g + w", additive_data)
    ax = result.plot("z", by="x", at={"x": [0.1, 0.9], "g": "b", "w": 0.25})
    assert ax.get_title("right") == "at g = b, w = 0.25"
    for line, x in zip(ax.lines, (0.1, 0.9), strict=True):
        new_data = {"z": np.asarray(line.get_xdata()), "x": x, "g": "b", "w": 0.25}
        assert_allclose(line.get_ydata(), result.predict(new_data))
    with pytest.raises(KeyError, match="by='gg'"):
        result.plot(by="gg")


def test_contour_plot_is_masked_outside_data(additive_data):
    ax = modereg("y ~ te(x, z)", additive_data[additive_data.x + additive_data.z < 1]).plot(
        ("x", "z")
    )
    paths = ax.collections[0].get_paths()
    assert any(path.contains_point((0.2, 0.2)) for path in paths)
    assert not any(path.contains_point((0.8, 0.8)) for path in paths)


def test_term_plot_limits_include_residuals_only_on_request(additive_data, rng):
    result = modereg(
        "y ~ x + s(z)", additive_data.assign(y=additive_data.y + 20 * (rng.random(400) < 0.2))
    )
    effect_ax = result.plot_terms(terms="x", residuals=False).axes[0]
    residual_ax = result.plot_terms(terms="x", residuals=True).axes[0]
    assert np.ptp(effect_ax.get_ylim()) < 4 < 20 < np.ptp(residual_ax.get_ylim())


def test_slices_show_mode_and_density(speed_flow_result):
    for ax, flow in zip(
        speed_flow_result.plot_slices(at=[600, 1500]).axes, (600, 1500), strict=True
    ):
        y, density = ax.lines[0].get_data()
        mode = speed_flow_result.predict({"flow": flow}).item()
        assert_allclose(density, speed_flow_result.density({"flow": flow}, y).iloc[0])
        assert ax.lines[1].get_xdata()[0] == pytest.approx(mode)
        heights, edges, _ = ax.patches[0].get_data()
        assert abs(edges[heights.argmax()] - mode) < 3


def test_date_axis_keeps_time_zone_and_large_scatter_is_binned(rng):
    dates = pd.date_range("2024-03-01 09:00", periods=6000, freq="3s", tz="Asia/Tokyo")
    ax = modereg("y ~ when", {"when": dates, "y": rng.normal(size=6000)}).plot()
    assert "12:00" in [label.get_text() for label in ax.get_xticklabels()]
    assert ax.collections[0].get_array().sum() == 6000


@pytest.mark.parametrize("row_count", [500, 5_000])
def test_date_plot_limits_include_all_rows(rng, row_count):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(400, size=row_count), "D")
    y = rng.normal(size=row_count)
    low, high = modereg("y ~ day", {"y": y, "day": days}).plot().get_ylim()
    assert low <= y.min() < y.max() <= high
