"""The conditional distribution, against closed forms and numerical calculus."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import cumulative_trapezoid, simpson
from scipy.optimize import brentq, minimize

from pymode.control import CONTROL
from pymode.distribution.background import Background
from pymode.distribution.conditional import (
    ConditionalDistribution,
    Parameter,
    Shape,
    compute_link_terms,
)
from pymode.distribution.latent import LatentDistribution
from pymode.distribution.peak import Peak
from pymode.distribution.rounding import compute_window_information
from pymode.distribution.secondary_mode import locate_secondary_mode
from pymode.solver.links import LINKS

POINTS = 0.4 * np.sinh(np.linspace(-12, 12, 40_001))
NO_BACKGROUND = -20.0
# skew, logit weight, background location, tail, background log scale, link slope
SHAPES = [
    (0.0, -4.5, 0.0, 0.0, 1.5, 0.0),
    (0.63, -1.0, 2.5, 0.4, 0.4, 0.0),
    (-1.4, -3.0, -7.0, -0.8, 0.0, 0.0),
    (0.2, -2.0, 3.0, 1.1, 1.0, 0.5),
    (-0.3, -4.0, 0.0, -1.5, 1.5, -0.6),
]


def create_shape(values):
    return Shape(*(np.atleast_1d(np.asarray(value, dtype=float)) for value in values))


@pytest.mark.parametrize("values", SHAPES)
def test_density_integrates_to_one_and_scores_have_mean_zero(values):
    evaluation = ConditionalDistribution(create_shape(values)).evaluate_residuals(POINTS)
    assert simpson(evaluation.density, x=POINTS) == pytest.approx(1, abs=1e-4)
    assert_allclose(simpson(evaluation.scores * evaluation.density, x=POINTS), 0, atol=3e-3)


@pytest.mark.parametrize("values", SHAPES)
def test_response_density_peaks_at_mode(values):
    points = np.linspace(-1, 1, 2_001)
    density = ConditionalDistribution(create_shape(values)).compute_response_density(points)
    assert abs(points[density.argmax()]) < 0.04


@pytest.mark.parametrize("skew", [-1.0, 0.0, 0.37, 1.5])
@pytest.mark.parametrize("tail", [-1.0, 0.0, 1.3])
def test_peak_has_mode_zero_and_unit_half_width(skew, tail):
    density = Peak(np.array([skew]), np.array([tail])).evaluate_density(POINTS).value
    assert POINTS[density.argmax()] == pytest.approx(0, abs=1e-3)
    assert np.ptp(POINTS[density > np.exp(-0.5) * density.max()]) == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("expected", "mode"),
    [(stats.norm(), 0), (stats.t(5), 0), (stats.gamma(5), 4), (stats.beta(4, 7), 1 / 3)],
)
def test_peak_family_includes_pearson_densities(expected, mode):
    def compute_excess(point):
        return expected.logpdf(point) - expected.logpdf(mode) + 0.5

    lower = brentq(compute_excess, expected.ppf(1e-3), mode)
    upper = brentq(compute_excess, mode, expected.ppf(0.999))
    half_width = (upper - lower) / 2
    density = half_width * expected.pdf(mode + half_width * POINTS)

    def compute_distance(shape):
        peak = Peak(shape[:1], shape[1:]).evaluate_density(POINTS).value
        return simpson(abs(peak - density), x=POINTS)

    simplex = [[0, 0], [0.3, 0], [0, 0.5]]
    result = minimize(
        compute_distance, [0, 0], method="Nelder-Mead", options={"initial_simplex": simplex}
    )
    assert result.fun < 0.01


def test_background_is_students_t():
    background = Background(location=np.array([2.0]), log_scale=np.array([0.3]))
    expected = stats.t(3, loc=2, scale=0.5 + np.exp(0.3)).pdf(POINTS)
    assert_allclose(background.evaluate_density(POINTS).density, expected)


@pytest.mark.parametrize("link", ["identity", "log", "logit"])
@pytest.mark.parametrize("is_varying", [False, True])
@pytest.mark.parametrize("parameter", Parameter)
def test_scores_match_finite_differences(rng, link, is_varying, parameter):
    response = np.linspace(-0.7, 4, 40)
    values = [np.array([value]) for value in (0.7, -0.4, 0.43, -1.0, 2.5, 0.3, 0.4)]
    for varying in list(Parameter)[: Parameter.TAIL] if is_varying else []:
        values[varying] = values[varying] + rng.normal(0, 0.1, len(response))

    def evaluate_at_step(step):
        mode, log_scale, *shape = (v + step * (p == parameter) for p, v in enumerate(values))
        scale = np.exp(log_scale)
        distribution = ConditionalDistribution(
            Shape(*shape, *compute_link_terms(LINKS[link], mode, scale))
        )
        evaluation = distribution.evaluate_residuals((response - mode) / scale)
        score = evaluation.scores[parameter] / (scale if parameter == Parameter.MODE else 1)
        return np.log(evaluation.density / scale), score

    # The tabulated density is piecewise linear and the step spans several cells, so the finite
    # difference equals the mean of the score over the step.
    difference = (evaluate_at_step(0.02)[0] - evaluate_at_step(-0.02)[0]) / 0.04
    scores = [evaluate_at_step(step)[1] for step in np.linspace(-0.018, 0.018, 10)]
    error = np.linalg.norm(np.mean(scores, axis=0) - difference)
    assert error < 0.02 * np.linalg.norm(difference)


@pytest.mark.parametrize("values", SHAPES)
def test_information_equals_score_covariance(values):
    shape = create_shape(values)
    evaluation = ConditionalDistribution(shape).evaluate_residuals(POINTS)
    products = evaluation.scores[:, None] * evaluation.scores * evaluation.density
    expected = simpson(products, x=POINTS)
    distribution = ConditionalDistribution(shape.group_rows(create_shape([1] * 7))[0])
    in_peak, in_background = distribution.compute_component_information()[:, 0]
    actual = (1 - distribution.weight) * in_peak + distribution.weight * in_background
    score_sds = np.sqrt(np.diag(expected))
    assert_allclose(
        actual / np.outer(score_sds, score_sds),
        expected / np.outer(score_sds, score_sds),
        atol=0.15,
    )


def test_secondary_mode_requires_antimode():
    locations = np.array([8.0, 1.5])
    distribution = ConditionalDistribution(create_shape((0, -1, locations, 0, 0, 0)))
    location, log_ratio = locate_secondary_mode(distribution)
    background = stats.t(3, loc=8, scale=1.5)
    odds = np.exp(-1)
    expected = odds * background.pdf(8) / (stats.norm.pdf(0) + odds * background.pdf(0))
    assert location[0] == 8
    assert log_ratio[0] == pytest.approx(np.log(expected / CONTROL.tie_ratio), abs=0.02)
    assert log_ratio[1] == -np.inf


def test_rare_low_outliers_are_not_secondary_mode_under_log_link():
    distribution = ConditionalDistribution(create_shape((0, -2, -10, 0, 0, 0.6)))
    location, log_ratio = locate_secondary_mode(distribution)
    heights = [distribution.compute_response_density(point) for point in (location, 0.0)]
    assert heights[0] > heights[1]
    assert log_ratio < 0


@pytest.mark.parametrize("error_sd", [0.0, 1.5, 500.0])
def test_latent_distribution_adds_normal_estimation_error(error_sd):
    distribution = LatentDistribution.from_shape(
        shape=create_shape((0, NO_BACKGROUND, 0, 0, 0)),
        link=LINKS["identity"],
        linear=np.array([3.0]),
        scale=np.array([2.0]),
        error_sd=np.array([error_sd]),
        mode_shift=(0.0, 0.0),
    )
    expected = stats.norm(3, np.hypot(2, error_sd))
    assert_allclose(expected.cdf(distribution.ppf(np.array([0.1, 0.9]))), [0.1, 0.9], atol=0.01)
    values = expected.ppf([0.1, 0.5, 0.7])
    assert_allclose(distribution.pdf(values), expected.pdf(values), rtol=0.03)


def test_latent_distribution_is_lognormal_under_log_link():
    distribution = LatentDistribution.from_shape(
        shape=create_shape((0, NO_BACKGROUND, 0, 0, 0, 0.5)),
        link=LINKS["log"],
        linear=np.array([1.0]),
        scale=np.array([0.5]),
        error_sd=np.zeros(1),
        mode_shift=(0.0, 0.0),
    )
    expected = stats.lognorm(0.5, scale=np.exp(1.25))
    values = np.array([1.0, np.e, 6.0])
    assert_allclose(distribution.pdf(values), expected.pdf(values), rtol=0.03)
    assert_allclose(distribution.cdf(values), expected.cdf(values), atol=0.01)


@pytest.mark.parametrize("values", SHAPES)
def test_cumulative_equals_integral_of_density_and_scores(values):
    distribution = ConditionalDistribution(create_shape(values))
    evaluation = distribution.evaluate_residuals(POINTS)
    cumulative = distribution.evaluate_cumulative(POINTS)
    expected = cumulative_trapezoid(evaluation.density, POINTS, initial=0)
    assert_allclose(cumulative.value, expected, atol=1e-5)
    expected = cumulative_trapezoid(evaluation.scores * evaluation.density, POINTS, initial=0)
    assert_allclose(cumulative.gradient, expected, atol=3e-3)


@pytest.mark.parametrize(("lower", "step"), [(-np.inf, 0.0), (0.5, 0.0), (-np.inf, 2.0)])
def test_window_information_of_normal_peak(lower, step):
    information, _ = compute_window_information(
        shape=create_shape((0, NO_BACKGROUND, 0, 0, 0)),
        window=np.array([[lower], [np.inf]]),
        step=np.array([step]),
        origin=np.zeros(1),
        weights=np.ones(1),
    )
    points = POINTS[lower < POINTS]
    exact = ConditionalDistribution(create_shape((0, NO_BACKGROUND, 0, 0, 0))).evaluate_residuals(
        points
    )
    expected = np.cov(exact.scores[Parameter.MODE], aweights=exact.density * np.gradient(points))
    if step:
        cuts = step * np.arange(-3, 4)
        expected = np.sum(np.diff(stats.norm.pdf(cuts)) ** 2 / np.diff(stats.norm.cdf(cuts)))
    assert information[0, Parameter.MODE, Parameter.MODE] == pytest.approx(expected, abs=0.015)
