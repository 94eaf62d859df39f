"""The L-BFGS direction and the trust region of `Scorer`."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import fit_posterior
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_data import create_rng, make_linear_data

from pymode.distribution.conditional import Parameter
from pymode.estimation.scoring import MAX_LOG_STEP, MAX_STEP
from pymode.estimation.specification import FIRST_POINT_MASS


@pytest.fixture(scope="module")
def scorer():
    """The scorer of a fit with a point mass and a smooth log scale."""
    rng = create_rng()
    data = make_linear_data(rng)
    noise = np.exp(np.sin(6 * data.x)) * rng.normal(0, 0.2, len(data))
    data["y"] = np.where(rng.random(len(data)) < 0.2, 2.0, 1 + 2 * data.x + noise)
    return fit_posterior("y ~ x", data, spread="~ s(x)", skew="~ 1").result.scorer


def build_step(spec, column, size):
    """Return the step of the active coefficients that changes only the joint `column`."""
    assert column in spec.active_indices
    return size * (spec.active_indices == column)


def remove_information(scorer):
    """Return `scorer` without information, as for coefficients that only isolated rows affect."""
    return replace(scorer, information=np.zeros_like(scorer.information))


def test_direction_matches_dense_bfgs_update(scorer, rng):
    size = len(scorer.edfs)
    root = rng.normal(size=(size, size))
    hessian = root @ root.T + np.eye(size)
    history = [(step, hessian @ step) for step in rng.normal(size=(3, size))]
    inverse = scorer.inverse
    for step, gradient_change in history:
        curvature = step @ gradient_change
        projection = np.eye(size) - np.outer(step, gradient_change) / curvature
        inverse = projection @ inverse @ projection.T + np.outer(step, step) / curvature
    gradient = rng.normal(size=size)
    assert_allclose(scorer._compute_direction(gradient, history), inverse @ gradient, rtol=1e-6)


@pytest.mark.parametrize("size", [-1e6, 1e6])
def test_step_of_raw_log_scale_coefficients_is_bounded(scorer, size):
    spec = scorer.spec
    smooth = spec.get_blocks(Parameter.LOG_SCALE)[-1]
    step = build_step(spec, smooth.columns.start, size)
    max_raw_step = np.abs(size * smooth.raw_mapping[:, 0]).max()
    assert_allclose(
        remove_information(scorer)._limit_step(step), step * MAX_LOG_STEP / max_raw_step
    )


def test_step_of_point_mass_log_odds_is_bounded(scorer):
    step = build_step(scorer.spec, scorer.spec.slices[FIRST_POINT_MASS].start, 10 * MAX_LOG_STEP)
    assert_allclose(remove_information(scorer)._limit_step(step), step / 10)


def test_step_of_mode_is_bounded_only_by_information(scorer):
    step = build_step(scorer.spec, column=0, size=1e6)
    assert_array_equal(remove_information(scorer)._limit_step(step), step)
    assert scorer._limit_step(step)[0] == pytest.approx(MAX_STEP / scorer.information[0, 0] ** 0.5)
