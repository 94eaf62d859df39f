"""Errors and warnings about the arguments of `modereg` and `predict`."""

import numpy as np
import pytest

from pymode import modereg

USER_ERRORS = (ValueError, KeyError, TypeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "epanechnikov"}, "modal_kernel='epanechnikov'"),
        ({"kernel": "rbf"}, "kernel must be one of"),
        ({"modal_kernel": "box"}, "modal_kernel must be one of"),
        ({"bandwidth": 0}, "bandwidth must be a finite, positive"),
        ({"bandwidth": "cv"}, "bandwidth must be one of"),
        ({"bandwidth": "plugin", "kernel": "gaussian"}, "for linear models"),
        ({"lam": -1, "kernel": "gaussian"}, "lam must be"),
        ({"lam": 1}, "lam needs something to penalise"),
        ({"lengthscale": {"xx": 1}, "kernel": "gaussian"}, "unknown key 'xx'"),
        ({"weights": -np.ones(400)}, "weights must not be negative"),
        ({"weights": [1, 2]}, "weights must be a column name or have one value"),
        ({"groups": "gg"}, "Did you mean 'g'"),
        ({"event": "k"}, "event must be 1 or True"),
        ({"censoring_strata": "g"}, "needs event="),
        ({"time": "g"}, "time holds text"),
        ({"kernel": lambda a, b: 1.0}, r"kernel\(A, B\) must return"),
    ],
)
def test_invalid_argument_error_names_cause(additive_data, options, message):
    with pytest.raises(USER_ERRORS, match=message):
        modereg("y ~ x", additive_data, **options)


def test_invalid_new_data_is_refused(additive_data):
    result = modereg("y ~ x + g", additive_data)
    x = np.array([0.5])
    with pytest.raises(ValueError, match="g has the level 'q'"):
        result.predict({"x": x, "g": ["q"]})
    with pytest.raises(KeyError, match="'x' is not in new"):
        result.predict({"g": ["a"]})
    with pytest.raises(TypeError, match="'x' held numbers"):
        result.predict({"x": ["0,5"], "g": ["a"]})
    with pytest.raises(ValueError, match="alpha must lie between"):
        result.predict(interval="confidence", alpha=95)


def test_extrapolation_warning_points_to_caller(linear_data):
    with pytest.warns(UserWarning, match="'x' outside the range") as caught:
        modereg("y ~ bs(x, df=4)", linear_data).predict({"x": [0.5, 3]})
    assert caught[0].filename == __file__
