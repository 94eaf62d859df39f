"""The default fit reproduces snapshots.json, which `python tests/snapshot_models.py` records."""

import json

import pytest
from numpy.testing import assert_allclose
from snapshot_models import MODELS, SNAPSHOT_PATH, compute_snapshot


@pytest.mark.parametrize("name", MODELS)
def test_default_fit_matches_snapshot(stream_passes, name):
    expected = json.loads(SNAPSHOT_PATH.read_text(encoding="utf-8"))[name]
    for quantity, values in compute_snapshot(name).items():
        assert_allclose(values, expected[quantity], rtol=1e-4, atol=1e-6, err_msg=quantity)
    assert bool(stream_passes) == (name == "streamed")
