"""The scikit-learn adapter."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.exceptions import DataConversionWarning
from sklearn.gaussian_process.kernels import RBF
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from pymode import modereg
from pymode.sklearn import ModalRegressor, modal_scorer

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the range")


@pytest.mark.slow
@parametrize_with_checks([ModalRegressor(), ModalRegressor("gaussian")])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_regressor_matches_modereg(sine_data, rng):
    weights = rng.random(len(sine_data))
    model = ModalRegressor("gaussian").fit(sine_data[["x"]], sine_data.y, sample_weight=weights)
    assert_allclose(
        model.predict(sine_data[["x"]]),
        modereg("y ~ x", sine_data, kernel="gaussian", weights=weights).predict(),
    )


def test_modal_scorer_selects_narrow_bandwidth_and_r_squared_selects_wide(rng):
    x = rng.random((1000, 1))
    y = x[:, 0] + rng.lognormal(size=1000)
    pipeline = make_pipeline(StandardScaler(), ModalRegressor())
    grid = {"modalregressor__bandwidth": [0.5, 100.0]}
    best_indices = [
        GridSearchCV(pipeline, grid, scoring=scoring).fit(x, y).best_index_
        for scoring in (modal_scorer(0.5), None)
    ]
    assert np.array_equal(best_indices, [0, 1])


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_formula_reads_column_names_of_any_table(additive_data, convert):
    features = additive_data[["x", "g"]]
    expected = ModalRegressor(formula="~ x + g").fit(features, additive_data.y).predict(features)
    model = ModalRegressor(formula="~ x + g").fit(convert(features), pl.Series(additive_data.y))
    assert list(model.feature_names_in_) == ["x", "g"]
    assert_allclose(model.predict(convert(features)), expected)


def test_formula_accepts_column_vector_target(linear_data):
    expected = ModalRegressor(formula="~ x").fit(linear_data[["x"]], linear_data.y)
    with pytest.warns(DataConversionWarning):
        actual = ModalRegressor(formula="~ x").fit(linear_data[["x"]], linear_data[["y"]])
    assert_allclose(actual.results_.params, expected.results_.params)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        actual.fit(linear_data[["x"]], linear_data.y[:10])


@pytest.mark.parametrize("name", ["response", "sample_weight", "X", "function", "MOST_REPEATS"])
def test_formula_cannot_read_adapter_variables(linear_data, name):
    with pytest.raises(KeyError, match=f"Column '{name}' is not in data"):
        ModalRegressor(formula=f"~ I(x * {name})").fit(
            linear_data[["x"]], linear_data.y, linear_data.x
        )


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, np.asarray, lambda data: data.astype("category")]
)
def test_text_column_suggests_formula(additive_data, convert):
    with pytest.raises(ValueError, match=r"Column '(g|x1)' of X holds text.*formula="):
        ModalRegressor().fit(convert(additive_data[["x", "g"]]), additive_data.y)


def test_coef_nested_parameters_and_metadata_routing(additive_data):
    x = additive_data[["x", "z"]].to_numpy()
    y = additive_data.y.to_numpy()
    weights = additive_data.w.to_numpy()
    model = ModalRegressor(random_state=None).fit(x, y, weights)
    assert_allclose(x @ model.coef_ + model.intercept_, model.predict(x))
    kernel_model = ModalRegressor(RBF(1.0)).set_params(kernel__length_scale=0.3).fit(x, y)
    assert not hasattr(kernel_model, "coef_")
    row_indices = np.arange(len(y))
    expected = modal_scorer(0.3)(model, x, y, sample_weight=weights)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = modal_scorer(0.3).set_score_request(sample_weight=True)
        options = {
            "cv": [(row_indices, row_indices)],
            "scoring": scorer,
            "params": {"sample_weight": weights},
        }
        actual = cross_validate(model.set_fit_request(sample_weight=True), x, y, **options)
    assert actual["test_score"][0] == pytest.approx(expected)
    assert expected != modal_scorer(0.3)(model, x, y)


def test_regressor_predicts_point_mass(linear_data, rng):
    y = np.where(rng.random(300) < 0.9 - linear_data.x, 0, 3 + linear_data.y)
    assert_allclose(ModalRegressor().fit(linear_data[["x"]].values, y).predict([[0.1]]), 0)
