"""The default fit implements the estimator in docs/method.md."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import brentq, minimize
from scipy.special import expit
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from pymode import modereg
from pymode.control import CONTROL
from pymode.estimation import correction, scoring

POINTS = 0.5 * np.sinh(np.linspace(-6, 6, 4_001))
NOISE_GENERATORS = {
    "normal": lambda rng, row_count: rng.normal(size=row_count),
    "student": lambda rng, row_count: rng.standard_t(4, row_count),
    "gamma": lambda rng, row_count: rng.gamma(5, size=row_count),
    "outliers": lambda rng, row_count: (
        rng.normal(size=row_count) + (rng.random(row_count) < 0.2) * rng.normal(7, 3, row_count)
    ),
}


def build_noise_density(skew, logit_weight, location, tail, log_scale):
    """Return the density of u in docs/method.md, with no lattice and an exact shift."""
    slope = np.tanh(2.5 * np.tanh(skew / 2.5))
    curvature = 0.1 * np.sinh(2.5 * np.tanh(tail / 2.5))
    quadratic = 1 - slope**2 + 1.6 * slope * POINTS + curvature * POINTS**2
    score = 2 * POINTS / (quadratic + np.hypot(quadratic, CONTROL.edge_softness))
    log_peak = -cumulative_trapezoid(score, POINTS, initial=0)
    log_peak -= log_peak.max()
    signed_root = np.sign(POINTS) * np.sqrt(-2 * log_peak)
    half_width = np.ptp(np.interp([-1, 1], signed_root, POINTS)) / 2
    log_peak += np.log(half_width / np.trapezoid(np.exp(log_peak), POINTS))
    weight = expit(logit_weight)
    background = stats.t(3, location, CONTROL.min_background_scale + np.exp(log_scale))

    def compute_peak(points):
        return (1 - weight) * np.exp(np.interp(points * half_width, POINTS, log_peak))

    background_slope = weight * np.diff(background.pdf([-0.01, 0.01]))[0]

    def compute_slope_at_mode(shift):
        return compute_peak(shift + 0.01) - compute_peak(shift - 0.01) + background_slope

    shift = brentq(compute_slope_at_mode, -0.6, 0.6)
    return lambda points: compute_peak(points + shift) + weight * background.pdf(points)


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISE_GENERATORS)
def test_generic_optimizer_finds_same_optimum(rng, monkeypatch, noise):
    x = rng.random(3_000)
    y = 1 + 2 * x + NOISE_GENERATORS[noise](rng, len(x))
    no_shift = correction.ShiftEstimate(shift=0.0, standard_error=0.0)
    monkeypatch.setattr(
        correction, correction._average_with_symmetry.__name__, lambda *args: no_shift
    )
    result = modereg("y ~ x", {"x": x, "y": y}, spread="~ 1", skew="~ 1")

    def compute_objective(values):
        intercept, slope, log_scale, *shape = values
        density = build_noise_density(*shape)((y - intercept - slope * x) / np.exp(log_scale))
        prior = stats.norm(CONTROL.shape_prior_mean, CONTROL.shape_prior_sd)
        return -np.log(density).sum() + len(y) * log_scale - prior.logpdf(shape).sum()

    least_squares = np.polyfit(x, y, 1)[::-1]
    residuals = y - least_squares[0] - least_squares[1] * x
    start = [least_squares[0] + np.median(residuals), least_squares[1], 0.3, 0, -3, 3, 0, 1.5]
    bounds = [(None, None)] * 3 + [(-0.7, 0.7), (-9, -1), (-12, 12), (-1.5, 2), (0.5, 3)]
    expected = minimize(compute_objective, start, bounds=bounds, options={"eps": 1e-6}).x
    assert (np.abs(result.params - expected[:2]) < 0.25 * result.bse).all()
    assert_allclose(result.spread.predict(), np.exp(expected[2]), rtol=0.02)


@pytest.mark.slow
def test_objective_is_non_decreasing(additive_data, monkeypatch):
    maximize_objective = scoring.Scorer.maximize_objective
    paths = []

    def record_path(scorer, iterate, tolerance):
        objectives = [iterate.objective]
        for step_count in range(1, 5):
            with monkeypatch.context() as patch:
                patch.setattr(scoring, "MAX_STEPS_PER_ROUND", step_count)
                objectives.append(maximize_objective(scorer, iterate, 0.0)[0].objective)
        paths.append(objectives)
        return maximize_objective(scorer, iterate, tolerance)

    monkeypatch.setattr(scoring.Scorer, "maximize_objective", record_path)
    modereg(
        "y ~ x + s(z) + g",
        additive_data.assign(
            y=additive_data["mode"] + (additive_data.y - additive_data["mode"]) ** 2
        ),
    )
    assert (np.diff(paths) >= 0).all()
    assert paths[0][-1] > paths[0][0]


def test_convergence_warning_names_iteration_limit(additive_data, monkeypatch):
    monkeypatch.setattr(scoring, "TOLERANCE", 0.0)
    monkeypatch.setattr(scoring, "MAX_STEPS_PER_ROUND", 0)
    with pytest.warns(ConvergenceWarning, match=f"MAX_ROUNDS={scoring.MAX_ROUNDS}"):
        assert not modereg("y ~ x", additive_data).converged


def test_correction_removes_bias_of_non_pearson_peak(rng):
    y = rng.triangular(-1, 0, 4, 100_000)
    result = modereg("y ~ 1", {"y": y})
    # The uncorrected likelihood estimate has a bias of about 0.4.
    assert abs(result.params["Intercept"]) < min(1.96 * result.bse["Intercept"], 0.1)
