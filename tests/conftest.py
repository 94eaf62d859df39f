"""Fixtures for all tests."""

import os
from unittest.mock import patch

import matplotlib
import matplotlib.pyplot as plt
import pytest
from helpers import record_calls
from synthetic_data import (
    MARKUP_NAME,
    create_rng,
    make_additive_data,
    make_linear_data,
    make_sine_data,
    make_wage_data,
)

from pymode import modereg
from pymode.datasets import load_speed_flow
from pymode.estimation.chunks import StreamedChunks

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def restore_environment():
    """A Dask cluster sets a malloc variable in os.environ, which slows every later subprocess."""
    with patch.dict(os.environ):
        yield


@pytest.fixture
def rng():
    return create_rng()


@pytest.fixture
def additive_data(rng):
    return make_additive_data(rng)


@pytest.fixture
def linear_data(rng):
    return make_linear_data(rng)


@pytest.fixture
def sine_data(rng):
    return make_sine_data(rng)


@pytest.fixture
def wage_data(rng):
    return make_wage_data(rng)


@pytest.fixture
def markup_result(additive_data):
    """A fit whose column names and levels contain markup characters."""
    data = additive_data.rename(columns={"y": MARKUP_NAME, "z": "$a^{$"})
    data["g"] = data.g.map({"a": "[x]", "b": "~#\\$}$", "c": "_c"})
    return modereg(f"Q('{MARKUP_NAME}') ~ s(Q('$a^{{$')) + g", data)


@pytest.fixture(scope="session")
def speed_flow_result():
    """A fit to freeway data that has a second, congested branch."""
    return modereg("speed ~ flow", load_speed_flow(2), kernel="gaussian")


@pytest.fixture
def stream_passes(monkeypatch):
    """A list that gains an entry for each pass of the default fit over streamed chunks."""
    return record_calls(monkeypatch, StreamedChunks, StreamedChunks.sum_over_chunks)
