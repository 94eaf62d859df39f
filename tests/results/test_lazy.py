"""Lazy results survive the serialization by which a Dask cluster sends tasks to its workers."""

import pickle

import cloudpickle
import dask.dataframe as dd
import pytest
from numpy.testing import assert_allclose

from pymode import modereg


@pytest.mark.parametrize("term", ["center(x)", "poly(x, 2)", "bs(x, df=4)"])
def test_tasks_with_stateful_transforms_can_be_pickled(linear_data, term):
    result = modereg(f"y ~ {term}", linear_data)
    predictions = result.predict(dd.from_pandas(linear_data, npartitions=2))
    restored = pickle.loads(cloudpickle.dumps(predictions))
    assert_allclose(restored.compute(scheduler="synchronous"), result.predict(linear_data))
