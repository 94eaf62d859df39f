"""Every kind of censored, bounded or discrete response, crossed with the other features."""

import pickle
from collections.abc import Callable
from itertools import cycle, product
from typing import NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import set_subsample_size
from numpy.testing import assert_allclose
from scipy import stats
from synthetic_data import create_rng

from pymode import modereg, multimodereg
from pymode.estimation import likelihood_fit

ROW_COUNT = 600
SLOPE = 0.8  # on the link's scale
STEP = 0.8


def censor_right(latent, rng):
    limit = np.quantile(latent, 0.1) + rng.exponential(4, len(latent))
    return {"y": np.minimum(latent, limit), "is_observed": latent <= limit}


def censor_left(latent, rng):
    limit = np.quantile(latent, 0.25)
    return {"y": latent.clip(limit), "is_observed": latent > limit}


def censor_to_intervals(latent, rng):
    phase = rng.random(len(latent))
    lower = np.floor(latent - phase) + phase
    return {"lower": lower, "upper": np.where(lower > np.quantile(latent, 0.9), np.nan, lower + 1)}


def truncate_left(latent, rng):
    entry = rng.uniform(0.5 * latent.min(), np.median(latent), len(latent))
    return {"entry": entry, "y": np.where(latent > entry, latent, np.nan), "is_observed": True}


def add_point_masses(latent, rng):
    return {"y": np.where(rng.random(len(latent)) < 0.2, rng.choice([5, 6], len(latent)), latent)}


class ResponseKind(NamedTuple):
    """A formula's left side, and the function that makes its columns from the latent response."""

    left_side: str
    make_columns: Callable


RESPONSE_KINDS = {
    "right": ResponseKind("Surv(y, is_observed)", censor_right),
    "left": ResponseKind("Surv(y, is_observed, type='left')", censor_left),
    "interval": ResponseKind("Surv(lower, upper, type='interval2')", censor_to_intervals),
    "entry": ResponseKind("Surv(entry, y, is_observed)", truncate_left),
    "floor": ResponseKind("y", lambda latent, rng: {"y": latent.clip(np.quantile(latent, 0.25))}),
    "zeros": ResponseKind(
        "y", lambda latent, rng: {"y": latent * (rng.random(len(latent)) > 0.25)}
    ),
    "point masses": ResponseKind("y", add_point_masses),
    "discrete": ResponseKind("y", lambda latent, rng: {"y": np.rint(latent / STEP) * STEP}),
}


TERMS = {"linear": "x * g", "smooth": "x + s(z)", "random": "x + (1 | k)", "fixed": "x | k"}
SAMPLING = {"independent": {}, "weights": {"weights": "w"}, "clusters": {"groups": "k"}}


def make_response_kind_data(kind, rng, link="identity", row_count=ROW_COUNT):
    """The latent mode has the slope `SLOPE` in x, and does not depend on z, g or k."""
    data = pd.DataFrame({name: rng.random(row_count) for name in "xz"})
    data["g"] = rng.choice(["a", "b"], row_count)
    data["k"] = rng.integers(20, size=row_count)
    data["w"] = rng.uniform(0.5, 2, row_count)
    noise = rng.normal(size=row_count)
    linear = SLOPE * data.x.to_numpy()
    latent = 5 + linear + 0.5 * noise if link == "identity" else np.exp(1.3 + linear + 0.15 * noise)
    return data.assign(**RESPONSE_KINDS[kind].make_columns(latent, rng))


def list_combinations():
    """Cross each kind with each link and term. The sampling schemes rotate through them."""
    cases = product(RESPONSE_KINDS, ("identity", "log"), TERMS)
    return [(*case, sampling) for case, sampling in zip(cases, cycle(SAMPLING))]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "link", "term", "sampling"), list_combinations())
def test_slope_is_recovered(rng, kind, link, term, sampling):
    data = make_response_kind_data(kind, rng, link)
    result = modereg(
        f"{RESPONSE_KINDS[kind].left_side} ~ {TERMS[term]}", data, link=link, **SAMPLING[sampling]
    )
    max_error = 0.5 if link == "identity" else 0.15  # one peak half-width
    assert result.converged
    assert abs(result.params["x"] - SLOPE) < min(3 * result.bse["x"], max_error)
    table = result.predict(interval="prediction", alpha=0.2)
    assert table.fit.between(table.lower, table.upper).all()
    assert stats.kstest(result.resid_quantile, "norm").statistic < 0.07


@pytest.fixture(scope="module", params=RESPONSE_KINDS)
def response_case(request):
    """A formula, data with each kind of response, and their fit."""
    data = make_response_kind_data(request.param, create_rng())
    formula = f"{RESPONSE_KINDS[request.param].left_side} ~ x + g"
    return formula, data, modereg(formula, data)


@pytest.mark.slow
def test_unpickled_result_has_same_distribution(response_case):
    _, data, result = response_case
    restored = pickle.loads(pickle.dumps(result))
    for interval in ("confidence", "prediction"):
        pd.testing.assert_frame_equal(
            restored.predict(data, interval), result.predict(data, interval)
        )
    assert restored.llf == result.llf
    assert restored.summary().as_text() == result.summary().as_text()
    assert_allclose(restored.update().params, result.params)


def test_fit_is_invariant_to_row_order(response_case):
    formula, data, expected = response_case
    actual = modereg(formula, data.sample(frac=1, random_state=1))
    assert_allclose(actual.params, expected.params, rtol=1e-5)
    assert_allclose(actual.bse, expected.bse, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESPONSE_KINDS)
def test_streamed_dask_fit_matches_in_memory_fit(rng, monkeypatch, stream_passes, kind):
    data = make_response_kind_data(kind, rng, row_count=6_000)
    formula = f"{RESPONSE_KINDS[kind].left_side} ~ x"
    expected = modereg(formula, data)
    assert not stream_passes
    set_subsample_size(monkeypatch, 2_000)
    monkeypatch.setattr(likelihood_fit, "PEAK_ROWS", 1_000)
    actual = modereg(formula, dd.from_pandas(data, npartitions=3))
    assert stream_passes
    assert (abs(actual.params - expected.params) < expected.bse).all()
    assert actual.llf == pytest.approx(expected.llf, abs=0.01 * len(data))


@pytest.mark.slow
def test_plots_effects_and_bootstrap_work(response_case):
    *_, result = response_case
    effects = result.effects().set_index("term")
    assert effects.estimate["x"] == pytest.approx(result.params["x"])
    assert abs(effects.estimate["g"]) < 4 * effects.std_error["g"] + 1e-9
    assert result.plot().lines
    assert len(result.plot_slices().axes) == 4
    assert len(result.plot_diagnostics().axes) == 4
    assert result.bandwidth_diagnostics().table.chosen.any()
    assert 1 / 3 < result.bootstrap(8).bse["x"] / result.bse["x"] < 3


@pytest.mark.slow
def test_status_codings_give_same_fit(rng):
    data = make_response_kind_data("right", rng).assign(code=lambda frame: frame.is_observed + 1)
    expected = modereg("y ~ x", data, event="is_observed").params
    for response in (
        "Surv(y, is_observed)",
        "Surv(y, code)",
        "Surv(y, code == 2)",
        "Surv(y, event=is_observed)",
    ):
        assert_allclose(modereg(f"{response} ~ x", data).params, expected)
    data["upper"] = data.y.where(data.is_observed, np.inf)
    assert_allclose(modereg("Surv(y, upper, type='interval2') ~ x", data).params, expected)
    result = modereg("Surv(y, code) ~ x", data)
    censored = data[~data.is_observed]  # its codes are all 1, which alone would mean events
    expected_score = np.log(result.get_distribution(censored).sf(censored.y)).mean()
    assert result.log_score(censored) == pytest.approx(expected_score)


def test_declared_limit_censors_response(rng):
    data = make_response_kind_data("right", rng).assign(
        y=lambda frame: 5 + frame.x + rng.normal(size=ROW_COUNT)
    )
    expected = modereg("y ~ x", data.assign(y=data.y.clip(5)))
    result = modereg("y ~ x", data, limits=(5, None))
    assert_allclose(result.params, expected.params, atol=0.03)
    assert result.pile.value == 5
    assert result.settings["limits"] == (5, None)


def test_point_mass_probability_includes_interactions(rng):
    data = make_response_kind_data("zeros", rng, row_count=2_000).assign(
        y=rng.normal(5, 0.5, 2_000)
    )
    probability = np.where((data.g == "a") == (data.k < 10), 0.7, 0.02)
    data = data.assign(h=data.k < 10, y=data.y * (rng.random(2_000) > probability))
    result = modereg("y ~ g * h", data)
    assert_allclose(result.pile.predict(), probability, atol=0.06)
    assert_allclose(result.fittedvalues, np.where(probability > 0.5, 0, 5), atol=0.15)


def test_response_type_overrides_detection(rng):
    data = make_response_kind_data("discrete", rng)
    continuous = modereg("y ~ x", data, response_type="continuous")
    assert_allclose(continuous.predict(), continuous.predict(which="linear"))
    assert modereg("y ~ x", data).predict().isin(data.y).all()
    fine_grid_data = data.assign(y=np.rint(100 * data.x + rng.normal(0, 30, ROW_COUNT)))
    assert (modereg("y ~ x", fine_grid_data).predict() % 1 != 0).all()
    assert (modereg("y ~ x", fine_grid_data, response_type="discrete").predict() % 1 == 0).all()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("g ~ x", {}, "'g' must be numeric or ordered"),
        ("Surv(y, k) ~ x", {}, "status in Surv"),
        ("Surv(y, y, is_observed) ~ x", {}, "entry must precede"),
        ("Surv(y + 1, y, type='interval2') ~ x", {}, "must not exceed"),
        ("Surv(y, is_observed, type='middle') ~ x", {}, "type must be one of"),
        ("Surv(y, is_observed) ~ x", {"event": "is_observed"}, "remove event="),
        ("Surv(y, is_observed, type='left') ~ x", {"debias": False}, "need debias=True"),
        ("x ~ Surv(y, is_observed)", {}, "whole left side"),
        ("y ~ x", {"limits": (1, 0)}, "limits must be"),
        ("y ~ x", {"limits": (0, None), "debias": False}, "need debias=True"),
        ("y ~ x", {"response_type": "discrete"}, "evenly spaced"),
    ],
)
def test_invalid_response_is_refused(rng, formula, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        modereg(formula, make_response_kind_data("right", rng), **options)


def test_multimodereg_refuses_censored_response(rng):
    with pytest.raises(TypeError, match="exact, numeric response"):
        multimodereg("Surv(y, is_observed) ~ x", make_response_kind_data("right", rng))
