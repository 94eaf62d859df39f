"""`contrast` and `modal_risk` on Dask frames."""

import dask.dataframe as dd
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from pymode import modereg


def partition_frame(frame, partition_count):
    return dd.from_pandas(frame, npartitions=partition_count) if partition_count else frame


@pytest.mark.slow
@pytest.mark.parametrize(
    ("partition_count_a", "partition_count_b"), [(3, 3), (3, 7), (3, 0), (0, 4)]
)
@pytest.mark.parametrize(("length_a", "length_b"), [(50, 50), (50, 1), (1, 50)])
def test_contrast_matches_pandas(
    additive_data, partition_count_a, partition_count_b, length_a, length_b
):
    result = modereg("y ~ x * g", additive_data, bandwidth=1.0)
    additive_data.loc[5, "x"] = np.nan
    new_a = additive_data[:length_a]
    new_b = additive_data[100 : 100 + length_b]
    actual = result.contrast(
        partition_frame(new_a, partition_count_a), partition_frame(new_b, partition_count_b)
    )
    assert_frame_equal(actual.compute(), result.contrast(new_a, new_b))


def test_contrast_with_dict_empty_partition_and_fitted_rows(additive_data):
    result = modereg("y ~ x * g", partition_frame(additive_data, 2), bandwidth=1.0)
    baseline = {"x": 0.5, "g": "a"}
    expected = result.contrast(additive_data, baseline)
    assert_frame_equal(result.contrast(None, baseline).compute(), expected)
    filtered = partition_frame(additive_data.assign(row=additive_data.index), 4).query("row >= 199")
    assert_frame_equal(result.contrast(filtered, baseline).compute(), expected[199:])
    actual = result.contrast(filtered, additive_data[:201]).compute()
    assert_frame_equal(actual, result.contrast(additive_data[199:], additive_data[:201]))
    with pytest.raises(ValueError, match="they have 201 and 400"):
        result.contrast(filtered, additive_data)


def test_modal_risk_matches_pandas(additive_data):
    result = modereg("y ~ x * g", additive_data)
    additive_data.loc[:120, "y"] = np.nan  # the whole first partition
    for bandwidth in (None, 0.2):
        actual = result.modal_risk(partition_frame(additive_data, 4), bandwidth)
        assert actual == pytest.approx(result.modal_risk(additive_data, bandwidth))
    with pytest.raises(ValueError, match="no complete row"):
        result.modal_risk(partition_frame(additive_data[:100], 2))
