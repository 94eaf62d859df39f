"""The scores, information and binned residuals of exact and left-truncated rows."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import fit_posterior
from numpy.testing import assert_allclose
from scipy.integrate import trapezoid
from synthetic_data import create_rng, make_linear_data

from pymode.distribution.conditional import ConditionalDistribution, Parameter
from pymode.distribution.peak import GRID
from pymode.estimation.correction import CELL_WIDTHS, MisfitLoadings, _bin_residuals
from pymode.estimation.interval_rows import evaluate_rows
from pymode.estimation.statistics import compute_statistics


def fit_state(formula, data):
    """Return the fitted state and the chunk of rows, for a constant scale and shape."""
    result = fit_posterior(formula, data, spread="~ 1", skew="~ 1").result
    return result.state, result.scorer.source.chunk


@pytest.fixture(scope="module")
def exact_fit():
    return fit_state("y ~ x", make_linear_data(create_rng()))


@pytest.fixture(scope="module")
def truncated_fit():
    rng = create_rng()
    data = make_linear_data(rng).assign(is_observed=True)
    data["entry"] = 1 + 2 * data.x + rng.uniform(-0.6, 0.1, len(data))
    return fit_state("Surv(entry, y, is_observed) ~ x", data.query("y > entry"))


@pytest.mark.parametrize(("fit_name", "rounding_sd"), [("exact_fit", 0.5), ("truncated_fit", 0.0)])
def test_score_matches_finite_differences(request, fit_name, rounding_sd):
    state, chunk = request.getfixturevalue(fit_name)
    state = replace(state, rounding_sd=rounding_sd)
    step_size = 0.02  # spans the cells in which the tabulated density is interpolated
    expected = []
    for step in step_size * np.eye(len(state.spec.active_indices)):
        forward = compute_statistics(state.apply_step(step), None, chunk)
        backward = compute_statistics(state.apply_step(-step), None, chunk)
        expected.append((forward.log_likelihood - backward.log_likelihood) / (2 * step_size))
    score = state.spec.map_from_raw(compute_statistics(state, None, chunk).score)
    assert_allclose(score[state.spec.active_indices], expected, atol=3e-3)


def test_information_of_truncated_row_equals_conditional_score_covariance(truncated_fit):
    rows = evaluate_rows(*truncated_fit)
    row_index = int(rows.truncation[1].argmax())
    points = rows.truncation[1][row_index] + np.sinh(np.linspace(0, 6, 4001))
    distribution = ConditionalDistribution(rows.distribution.shape.take(np.array([row_index])))
    evaluation = distribution.evaluate_residuals(points)
    assert trapezoid(evaluation.density, points) < 0.6
    parameters = [Parameter.MODE, Parameter.LOG_SCALE]
    scores = evaluation.scores[parameters] / np.array([[rows.scale[row_index]], [1.0]])
    expected = np.cov(scores, aweights=evaluation.density * np.gradient(points), ddof=0)
    actual = [
        [rows.compute_information(first, second)[row_index] for second in parameters]
        for first in parameters
    ]
    assert_allclose(actual, expected, rtol=0.1)


def test_negative_loadings_mirror_histogram_of_truncated_rows(truncated_fit):
    state, chunk = truncated_fit
    mass = np.exp(-(GRID**2) / 2) * CELL_WIDTHS
    mass /= mass.sum()
    histogram, _ = _bin_residuals(state, MisfitLoadings(offset=1.0, amplitude=1.0), mass, chunk)
    mirrored, _ = _bin_residuals(state, MisfitLoadings(offset=1.0, amplitude=-1.0), mass, chunk)
    assert_allclose(mirrored, histogram[::-1], atol=1e-8)
