"""Cross-validated model comparison with `compare`."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pymode
from pymode import compare, modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.slow
def test_compare_ranks_true_model_first(additive_data):
    correct = modereg("y ~ x + s(z) + g", additive_data)
    misspecified = correct.update(". ~ . - g")
    narrow = correct.update(bandwidth=0.1)
    assert narrow.modal_risk() > correct.modal_risk() > correct.modal_risk(bandwidth=5.0)
    table = compare(misspecified, correct, narrow, folds=4)
    assert list(table) == [
        "formula",
        "bandwidth",
        "debias",
        "edf",
        "score",
        "difference",
        "std_error",
        "log_score",
        "log_std_error",
    ]
    assert table.score.idxmax() == 1
    assert table.difference[0] < -2 * table.std_error[0]


@pytest.mark.slow
def test_compare_prefers_corrected_fit_and_score_estimates_peak_density(rng):
    x = rng.random(8000)
    result = modereg("y ~ x", {"x": x, "y": x + rng.gamma(3, size=8000)})
    table = compare(result, result.update(bandwidth=result.bandwidth), folds=3)
    assert table.difference[1] < -table.std_error[1]
    assert table.score[0] == pytest.approx(2 * np.exp(-2), rel=0.05)


@pytest.mark.slow
def test_compare_folds_do_not_split_groups(rng):
    g = np.arange(400) // 10
    data = {"g": g, "y": rng.normal(0, 1, 40)[g] + rng.normal(0, 0.2, 400)}
    for groups, has_leakage in ((None, True), ("g", False)):
        pooled = modereg("y ~ 1", data, groups=groups, dependence="none")
        score = compare(pooled, pooled.update("~ (1 | g)"), folds=4).score
        assert (score[1] > 2 * score[0]) == has_leakage


@pytest.mark.slow
def test_compare_refuses_different_rows_responses_or_weights(linear_data):
    result = modereg("y ~ x", linear_data)
    for other, message in [
        (result.update(data=linear_data[1:]), "different rows"),
        (result.update("2 * . ~ ."), "different responses"),
        (result.update(weights=linear_data.x), "weigh or censor"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare(result, other)


@pytest.mark.slow
def test_compare_table_lists_differing_arguments(rng):
    result = modereg("y ~ x", {"x": rng.random(200), "y": rng.gamma(9, size=200)})
    table = compare(result, result.update(link="log"), folds=2)
    assert [*table.columns[:3]] == ["formula", "link", "edf"]
    assert [*table.link] == ["identity", "log"]


@pytest.mark.slow
def test_compare_reports_held_out_log_score(rng):
    x = rng.random(600)
    data = pd.DataFrame({"x": x, "y": rng.normal(0, 0.1 + x)})
    table = pymode.compare(
        modereg("y ~ x", data), modereg("y ~ x", data, spread="~ 1", skew="~ 1"), folds=3
    )
    expected = stats.norm.logpdf(data.y, 0, 0.1 + x).mean()
    assert table.log_score[0] == pytest.approx(expected, abs=0.05)
    assert table.log_score[0] - table.log_score[1] > 2 * table.log_std_error[1]
    assert f"{table.score[0]:.4g} " in repr(table)
