"""Fits at fixed hyperparameters reproduce the values of release 0.1.0."""

import json

import pytest
from numpy.testing import assert_allclose
from recorded_models import MODELS, RECORDED_PATH, compute_recorded_values

RECORDED = json.loads(RECORDED_PATH.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", MODELS)
def test_fixed_hyperparameter_fit_matches_recorded_values(name):
    for quantity, values in compute_recorded_values(name).items():
        # The lasso's standard errors depend on a tuned ridge penalty.
        rtol = 1e-3 if name == "fixed l1" and quantity in ("se", "bse", "statistic") else 1e-5
        # Unlike in 0.1.0, a term's test includes the smoothing bias from the other terms.
        rtol = 5e-3 if name == "fixed by" and quantity == "statistic" else rtol
        assert_allclose(values, RECORDED[name][quantity], rtol=rtol, atol=1e-6, err_msg=quantity)
