"""The predictive distribution, and the consistency of the outputs derived from it."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import trapezoid
from synthetic_data import make_skewed_data

from pymode import modereg

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")
NEW_DATA = pd.DataFrame({"x": [0.2, 0.5, 0.8]})
# Each kind's transformation of the latent response, and its options for modereg.
RESPONSE_KINDS = {
    "continuous": (lambda y, rng: y, {}),
    "log link": (lambda y, rng: np.exp(y / 3), {"link": "log"}),
    "limits": (lambda y, rng: y.clip(2, 4.5), {}),
    "zeros": (lambda y, rng: np.exp(y / 3) * (rng.random(len(y)) > 0.3), {"link": "log"}),
    "point mass": (lambda y, rng: np.where(rng.random(len(y)) < 0.2, 3, y), {}),
    "rating": (lambda y, rng: np.rint(y).clip(1, 5), {}),
    "counts": (lambda y, rng: rng.poisson(np.exp(y / 4)), {"link": "log"}),
    "kernel fit": (lambda y, rng: y, {"bandwidth": 1.0}),
}


def make_response_data(kind, seed, row_count):
    rng = np.random.default_rng(seed)
    x = rng.random(row_count)
    latent = 2 * x + rng.gamma(6, 0.35, row_count)
    transform, _ = RESPONSE_KINDS[kind]
    return pd.DataFrame({"x": x, "y": transform(latent, rng)})


@pytest.fixture(scope="module", params=RESPONSE_KINDS)
def result_and_held_out(request):
    """A result, and held-out rows."""
    kind = request.param
    _, options = RESPONSE_KINDS[kind]
    result = modereg("y ~ x", make_response_data(kind, seed=0, row_count=1_500), **options)
    return result, make_response_data(kind, seed=1, row_count=4_000)


def list_atoms(result, held_out):
    distribution = result.get_distribution(NEW_DATA)
    values = np.unique(np.r_[held_out.y, np.arange(40.0)])
    return values[distribution.pmf(values[:, None]).max(axis=1) > 0]


def test_density_and_atoms_sum_to_cdf(result_and_held_out):
    result, held_out = result_and_held_out
    distribution = result.get_distribution(NEW_DATA)
    atoms = list_atoms(result, held_out)[:, None]
    lower, upper = np.quantile(held_out.y, [0.05, 0.9]) + np.array([-0.01, 0.01])
    grid = np.linspace(lower, upper, 20_001)[:, None]
    interior_atoms = atoms[((lower < atoms) & (atoms <= upper))[:, 0]]
    total = trapezoid(distribution.pdf(grid), grid, axis=0) + distribution.pmf(interior_atoms).sum(
        axis=0
    )
    assert_allclose(total, distribution.cdf(upper) - distribution.cdf(lower), atol=1e-3)
    assert_allclose(distribution.cdf([[-np.inf], [np.inf]]), [[0] * 3, [1] * 3], atol=1e-12)


def test_ppf_inverts_cdf(result_and_held_out):
    result, _ = result_and_held_out
    distribution = result.get_distribution(NEW_DATA)
    probabilities = np.linspace(0.001, 0.999, 200)[:, None]
    values = distribution.ppf(probabilities)
    upper = distribution.cdf(values)
    assert (upper >= probabilities - 1e-8).all()
    assert (upper - distribution.pmf(values) <= probabilities + 1e-8).all()
    assert_array_equal(distribution.median(), distribution.ppf(0.5))


def test_draws_follow_cdf(result_and_held_out):
    result, held_out = result_and_held_out
    distribution = result.get_distribution(NEW_DATA)
    draws = distribution.rvs(20_000, random_state=3)
    assert_array_equal(draws, distribution.rvs((20_000, 3), random_state=3))
    value = held_out.y.median()
    assert_allclose((draws <= value).mean(axis=0), distribution.cdf(value), atol=0.012)


def test_density_pile_and_log_score_agree_with_distribution(result_and_held_out):
    result, held_out = result_and_held_out
    distribution = result.get_distribution(held_out)
    probabilities = distribution.pmf(held_out.y)
    likelihood = np.where(probabilities > 0, probabilities, distribution.pdf(held_out.y))
    assert result.log_score(held_out) == pytest.approx(np.log(likelihood).mean(), abs=1e-6)
    fitted = result.augment()[["x", "y"]]
    assert result.llf == pytest.approx(result.nobs * result.log_score(fitted))
    pile = result.pile
    while pile:
        assert_allclose(pile.predict(held_out), distribution.pmf(pile.value))
        pile = pile.next
    value = held_out.y.sort_values().iloc[2_500]
    is_discrete = not distribution.pdf(value + 0.01).any()
    expected = distribution.pmf(value) if is_discrete else distribution.pdf(value)
    assert_allclose(result.density(held_out, value).iloc[:, 0], expected)
    if is_discrete:
        values = np.arange(30.0)
        assert_array_equal(
            result.predict(held_out), result.density(held_out, values).idxmax(axis=1)
        )


@pytest.mark.slow
def test_prediction_interval_and_set_have_nominal_probability(result_and_held_out):
    result, held_out = result_and_held_out
    distribution = result.get_distribution(NEW_DATA)
    table = result.predict(NEW_DATA, "prediction", 0.2)
    probability_below = distribution.cdf(table.lower) - distribution.pmf(table.lower)
    assert (distribution.cdf(table.upper) - probability_below > 0.8 - 1e-6).all()
    regions = result.prediction_set(held_out, 0.2)
    assert list(regions) == ["x", "lower", "upper"]
    is_inside = held_out.y[regions.index].between(regions.lower, regions.upper)
    is_discrete = held_out.y.nunique() < 40
    assert 0.77 < is_inside.sum() / len(held_out) < (0.93 if is_discrete else 0.83)
    lengths = (regions.upper - regions.lower).groupby(level=0).sum()
    intervals = result.predict(held_out, "prediction", 0.2)
    assert (
        lengths.mean() < (1.1 if is_discrete else 1.01) * (intervals.upper - intervals.lower).mean()
    )


def test_calibrated_intervals_cover_under_distribution_shift(result_and_held_out):
    result, held_out = result_and_held_out
    shifted = held_out.assign(x=1 - held_out.x, side=held_out.x > 0.5)
    calibrated = pickle.loads(pickle.dumps(result.calibrate(shifted[:2_000], by="side")))
    test_data = shifted[2_000:]
    table = calibrated.predict(test_data, "prediction", 0.2)
    coverage = test_data.y.between(table.lower, table.upper).groupby(test_data.side).mean()
    assert coverage.between(0.76, 0.95 if test_data.y.nunique() < 40 else 0.88).all()
    assert_array_equal(calibrated.predict(test_data), result.predict(test_data))


def test_distribution_matches_normal_model(rng):
    x = rng.random(3_000)
    distribution = modereg("y ~ x", {"x": x, "y": rng.normal(1 + 2 * x, 0.2)}).get_distribution(
        NEW_DATA
    )
    expected = stats.norm(1 + 2 * NEW_DATA.x, 0.2)
    assert_allclose(distribution.ppf([[0.1], [0.9]]), expected.ppf([[0.1], [0.9]]), atol=0.03)
    assert np.isfinite(distribution.logpdf(1e5)).all()


def test_prediction_set_separates_two_modes(rng):
    y = rng.normal(size=3_000) + 12 * (rng.random(3_000) < 0.4)
    regions = modereg("y ~ 1", {"y": y}).prediction_set({"": [0]}, 0.1)
    assert_allclose(regions[["lower", "upper"]], [[-1.7, 1.7], [10.5, 13.5]], atol=0.35)


def test_missing_rows_give_nan_and_arguments_must_broadcast(linear_data):
    result = modereg("y ~ x", linear_data)
    distribution = result.get_distribution({"x": [0.5, np.nan]})
    assert_array_equal(np.isnan(distribution.cdf([[1], [2]])), [[False, True]] * 2)
    assert result.prediction_set({"x": [np.nan, 0.5]}).index.tolist() == [1]
    with pytest.raises(ValueError, match="does not broadcast against 2 rows"):
        distribution.pdf([1, 2, 3])


def test_calibration_needs_enough_rows_of_each_level(linear_data):
    result = modereg("y ~ x", linear_data[:200])
    interval = result.calibrate(linear_data[200:205]).predict(NEW_DATA, "prediction")
    assert_array_equal(interval[["lower", "upper"]], [[-np.inf, np.inf]] * 3)
    by_level = result.calibrate(linear_data[200:].assign(g="a"), by="g")
    with pytest.raises(ValueError, match="'g' has the level 'b'"):
        by_level.predict(NEW_DATA.assign(g="b"), "prediction")


def test_dask_frame_gives_same_scores_and_sets(result_and_held_out):
    result, held_out = result_and_held_out
    pandas_frame = held_out[:40]
    dask_frame = dd.from_pandas(pandas_frame, npartitions=2)
    assert result.log_score(dask_frame) == pytest.approx(result.log_score(pandas_frame))
    pd.testing.assert_frame_equal(
        result.prediction_set(dask_frame).compute(), result.prediction_set(pandas_frame)
    )


def test_prediction_interval_is_bounded_at_high_leverage(rng):
    x = np.r_[rng.lognormal(0, 0.5, 999), 12.0]
    data = {"x": x, "y": np.exp(0.2 * x + 0.2 * rng.standard_t(3, len(x)))}
    limits = modereg("y ~ x", data, link="log").predict(interval="prediction")
    assert limits.fit.between(limits.lower, limits.upper).all()
    assert (limits.upper < 5 * limits.fit).all()


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_prediction_interval_is_calibrated_short_and_asymmetric(rng, level):
    result = modereg("y ~ s(x)", make_skewed_data(rng, 3000))
    new_data = make_skewed_data(rng, 20_000).query("0.01 < x < 0.99")
    interval = result.predict(new_data, "prediction", 1 - level)
    is_covered = new_data.y.between(interval.lower, interval.upper)
    assert_allclose(is_covered.groupby(new_data.x > 0.5).mean(), level, atol=0.025)
    equal_tailed = np.diff(stats.gamma(2).interval(level))[0] * (0.5 + new_data.x)
    assert (interval.upper - interval.lower).mean() < 0.97 * equal_tailed.mean()
    assert (interval.upper - interval.fit > 1.5 * (interval.fit - interval.lower)).all()
