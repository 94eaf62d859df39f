"""Spies, patches and checks that several test modules use."""

from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import pytest

from pymode import modereg
from pymode.data import population, source
from pymode.estimation.posterior import Posterior

DEFAULT_SUBSAMPLE_SIZE = population.SAMPLE_ROWS


class RecordedCall(NamedTuple):
    args: tuple
    return_value: Any


def join_notes(result):
    """Return the notes of the summary as one string."""
    return " ".join(result.summary().notes)


def record_calls(monkeypatch, owner, function):
    """Spy on `function`, an attribute of `owner`; return a list that records its calls."""
    calls = []

    @wraps(function)
    def record_call(*args, **kwargs):
        return_value = function(*args, **kwargs)
        calls.append(RecordedCall(args, return_value))
        return return_value

    monkeypatch.setattr(owner, function.__name__, record_call)
    return calls


def record_outcome_model_call(formula, data, **options):
    """Fit a model, and return its call of `Posterior.build_outcome_model`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = record_calls(monkeypatch, Posterior, Posterior.build_outcome_model)
        modereg(formula, data, **options)
    return calls[-1]


def fit_posterior(formula, data, **options):
    """Fit a model, and return its `Posterior`, which holds the state, the scorer and the rows."""
    return record_outcome_model_call(formula, data, **options).args[0]


def set_subsample_size(monkeypatch, row_count):
    """Make fits to more than `row_count` rows start from a subsample and stream the rest."""
    for module in (population, source):
        monkeypatch.setattr(module, "SAMPLE_ROWS", row_count)


def check_reports(result):
    """Check that the summary, intervals and plots of `result` work, and return it."""
    assert "nan" not in result.summary().as_text()
    assert np.isfinite(result.predict(interval="prediction")).all().all()
    assert np.isfinite(result.bootstrap(20).predict(simultaneous=True)).all().all()
    result.plot()
    result.plot_diagnostics()
    result.bandwidth_diagnostics()
    result.dependence_diagnostics()
    return result
