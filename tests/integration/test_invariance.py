"""Invariance to units, row order, weights and seeds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from synthetic_data import create_rng, make_additive_data

from pymode import modereg

MODELS = [
    ("y ~ x + z + g", {}),
    ("y ~ x + s(z) + g", {}),
    ("y ~ s(x, z)", {}),
    ("y ~ s(z, by=g) + x", {}),
    ("y ~ x + s(z) + g", {"bandwidth": "ccv"}),
    ("y ~ x + s(z) + g", {"bandwidth": "theory"}),
    ("y ~ x + z + g", {"bandwidth": "plugin"}),
    ("y ~ x + s(z) + g", {"penalty": "l2"}),
    ("y ~ x + s(z) + g", {"penalty": "l1"}),
    ("y ~ x + z + w + g", {"penalty": "l1"}),
    ("y ~ x + z + w + g", {"penalty": "l2"}),
    ("y ~ x + s(z) + g", {"modal_kernel": "quartic"}),
]


def format_model(model):
    formula, options = model
    return "-".join([formula, *options.values()])


@pytest.fixture(scope="module", params=MODELS, ids=format_model)
def baseline(request):
    """A formula, its options, and their fit to `make_additive_data`."""
    formula, options = request.param
    return formula, options, modereg(formula, make_additive_data(create_rng()), **options)


@pytest.mark.slow
def test_fit_is_equivariant_to_units_and_origin(additive_data, baseline):
    formula, options, result = baseline
    expected = result.predict(interval="confidence")
    for factor, origin in [(1e-12, 0), (-1e12, 0), (3.7, 1e5)]:
        transformed = additive_data.assign(
            y=origin + abs(factor) * additive_data.y, z=origin + factor * additive_data.z
        )
        actual = modereg(formula, transformed, **options).predict(interval="confidence")
        assert_allclose((actual.fit - origin) / abs(factor), expected.fit, atol=1e-4)
        assert_allclose(actual.se / abs(factor), expected.se, rtol=1e-3)


@pytest.mark.slow
def test_fit_is_invariant_to_row_order(additive_data, baseline):
    formula, options, expected = baseline
    actual = modereg(formula, additive_data.sample(frac=1, random_state=1), **options)
    assert_allclose(actual.fittedvalues.sort_index(), expected.fittedvalues, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_settings_reproduce_fit(additive_data, formula, options):
    result = modereg(formula, additive_data, weights="k", **options)
    refitted = modereg(formula, additive_data, **result.settings)
    assert_allclose(refitted.fittedvalues, result.fittedvalues, atol=1e-6)
    assert_allclose(refitted.bse, result.bse, rtol=1e-4)


def test_negated_response_negates_fit(additive_data):
    negated = modereg("-y ~ x + s(z) + g", additive_data).fittedvalues
    assert_allclose(-negated, modereg("y ~ x + s(z) + g", additive_data).fittedvalues, atol=5e-3)


@pytest.mark.parametrize("hyperparameters", [{}, {"lengthscale": 0.3, "lam": 1e-3}])
def test_integer_weights_equal_repeated_rows(additive_data, hyperparameters):
    formula = "y ~ x + g + " + ("s(z)" if hyperparameters else "z")
    counts = additive_data.k % 4
    weighted = modereg(formula, additive_data, weights=counts, bandwidth=1.0, **hyperparameters)
    repeated = modereg(
        formula,
        additive_data.loc[additive_data.index.repeat(counts)],
        bandwidth=1.0,
        **hyperparameters,
    )
    interior_data = additive_data[
        additive_data.x.between(0.1, 0.9) & additive_data.z.between(0.1, 0.9)
    ]
    assert_allclose(weighted.predict(interior_data), repeated.predict(interior_data), atol=1e-5)
    assert weighted.nobs == (counts > 0).sum()


def test_fit_is_invariant_to_scale_of_weights(additive_data):
    unscaled = modereg("y ~ x + s(z)", additive_data, weights=additive_data.k * 1)
    scaled = modereg("y ~ x + s(z)", additive_data, weights=additive_data.k * 1000)
    pd.testing.assert_frame_equal(unscaled.tidy(), scaled.tidy(), rtol=1e-6)


def test_zero_weight_equals_dropped_row(additive_data):
    contaminated = additive_data.assign(y=additive_data.y.where(additive_data.k > 2, 1e6))
    weighted = modereg("y ~ x + s(z) + g", contaminated, weights=additive_data.k > 2)
    assert_allclose(
        weighted.params,
        modereg("y ~ x + s(z) + g", additive_data[additive_data.k > 2]).params,
        atol=1e-6,
    )


@pytest.mark.slow
def test_joint_kernel_is_invariant_to_reference_level(additive_data):
    renamed = additive_data.assign(g=additive_data.g.map({"a": "z", "b": "m", "c": "a"}))
    expected = modereg("y ~ s(x, z, g)", additive_data)
    actual = modereg("y ~ s(x, z, g)", renamed)
    assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=2e-3)


def test_seed_affects_only_cross_validation(sine_data):
    assert_array_equal(
        modereg("y ~ s(x)", sine_data, seed=0).fittedvalues,
        modereg("y ~ s(x)", sine_data, seed=1).fittedvalues,
    )
    seed_0_result = modereg("y ~ s(x)", sine_data, bandwidth="ccv", seed=0)
    seed_1_result = modereg("y ~ s(x)", sine_data, bandwidth="ccv", seed=1)
    mean_difference = (seed_0_result.fittedvalues - seed_1_result.fittedvalues).abs().mean()
    assert 0 < mean_difference < seed_0_result.predict(None, "confidence").se.mean()


def test_fixed_hyperparameters_are_not_tuned(additive_data):
    result = modereg(
        "y ~ s(x, lam=0.02) + s(z, kernel='matern52')", additive_data, lengthscale={"z": 0.4}
    )
    assert result.lam["s(x)"] == pytest.approx(0.02)
    assert result.lengthscale["z"] == pytest.approx(0.4)
    assert "matern52" in result.summary().as_text()


def test_input_data_and_global_random_state_are_not_modified(additive_data):
    original = additive_data.copy(deep=True)
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    result = modereg("y ~ center(x) + s(z) + g", additive_data, weights="k")
    result.bootstrap(20)
    result.plot()
    result.augment()
    pd.testing.assert_frame_equal(additive_data, original)
    assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    before = result.predict()
    additive_data["x"] = 0.0
    assert_array_equal(result.predict(original), before)
