"""The covariance of the scale and shape, and the limits on their extrapolation."""

from copy import copy

import numpy as np
import pytest
from helpers import record_outcome_model_call
from numpy.testing import assert_allclose
from synthetic_data import create_rng, make_linear_data

from pymode.distribution.conditional import Parameter


@pytest.fixture(scope="module")
def data():
    return make_linear_data(create_rng())


@pytest.fixture(scope="module")
def outcome_model_call(data):
    return record_outcome_model_call("y ~ x", data, spread="~ 1", skew="~ 1")


def test_covariance_is_inverse_information_times_design_effect(outcome_model_call):
    posterior = outcome_model_call.args[0]
    scorer = posterior.tuned_scorer
    spec = scorer.spec
    design_effect = 4.0
    result = posterior.result._replace(design_effects=[design_effect] * len(spec.blocks))
    root = posterior._replace(result=result)._compute_covariance_root()[spec.active_indices]
    precision = scorer.information + np.diag(spec.precision[spec.active_indices])
    is_auxiliary = spec.active_indices >= spec.slices[Parameter.MODE].stop
    expected = np.linalg.inv(precision) * design_effect / scorer.source.row_count
    assert_allclose(root @ root.T, expected * np.outer(is_auxiliary, is_auxiliary), atol=1e-6)


def test_scale_is_capped_at_half_of_response_range(data, outcome_model_call):
    posterior, row_evaluation, *arguments = outcome_model_call.args
    extrapolated = copy(row_evaluation)
    extrapolated.scale = np.r_[1e6, row_evaluation.scale[1:]]
    scale_model = posterior.build_outcome_model(extrapolated, *arguments).scale
    max_scale = scale_model.typical_scale * np.exp(scale_model.bounds[1])
    assert max_scale == pytest.approx(np.ptp(data.y) / 2)


def test_background_offset_range_is_range_of_residuals(data, outcome_model_call):
    residuals = data.y - np.polyval(np.polyfit(data.x, data.y, 1), data.x)
    offset_range = outcome_model_call.return_value.shape.background_offset_range
    assert_allclose(offset_range, [residuals.min(), residuals.max()], atol=0.05)


def test_background_offset_range_is_unbounded_on_censored_side(data):
    censored = data.assign(y=data.y.clip(upper=2.5), is_observed=data.y < 2.5)
    call = record_outcome_model_call("Surv(y, is_observed) ~ x", censored, spread="~ 1", skew="~ 1")
    min_offset, max_offset = call.return_value.shape.background_offset_range
    assert -1 < min_offset < 0
    assert max_offset == np.inf


@pytest.mark.parametrize(("location", "expected"), [(50, [0.5, 3, 3]), (-50, [-0.5, -2, -2])])
def test_background_offset_is_clipped_to_range(outcome_model_call, location, expected):
    outcome_model = outcome_model_call.return_value
    sample = outcome_model_call.args[2]
    surfaces = list(outcome_model.shape.surfaces)
    index = Parameter.BACKGROUND_LOCATION - Parameter.SKEW
    surfaces[index] = surfaces[index]._replace(coef=np.array([float(location)]))
    shape_model = outcome_model.shape._replace(
        surfaces=tuple(surfaces), background_offset_range=(-2.0, 3.0)
    )
    scale = np.array([0.01, 1.0, 100.0])
    shape = shape_model.compute_shape(
        sample.frame.take(np.arange(3)), outcome_model.link, np.zeros(3), scale
    )
    assert_allclose(shape.background_location * scale, expected)
