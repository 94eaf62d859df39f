"""A term and a penalty can be added as docs/architecture.md describes."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_rmse

import pymode
from pymode import modereg
from pymode.solver import norms
from pymode.terms import registry
from pymode.terms.smooth import Smooth


@dataclass(frozen=True, eq=False, kw_only=True)
class FourierSmooth(Smooth):
    """``waves(x, period=1)``: a Fourier basis whose penalty increases with frequency."""

    kind = "waves"
    function = "waves"
    options = ("period",)
    period: float

    @classmethod
    def build_fields(cls, request):
        return {"period": request.get_option("period") or np.ptp(request.points)}

    def compute_features(self, points):
        orders = np.arange(1, 6)
        angles = 2 * np.pi * points * orders / self.period
        return np.hstack([np.sin(angles), np.cos(angles)]) / np.tile(orders**2, 2)

    def to_state(self):
        return super().to_state() | {"period": self.period}

    @classmethod
    def read_fields(cls, state):
        return super().read_fields(state) | {"period": state["period"]}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}, {"bandwidth": "ccv"}])
@pytest.mark.parametrize("term", ["waves(z, period=1)", "waves(z, by=g)"])
def test_custom_term_supports_fit_predict_plot_and_save(
    additive_data, tmp_path, monkeypatch, term, options
):
    monkeypatch.setattr(registry, "SMOOTHS", [*registry.SMOOTHS, FourierSmooth])
    result = modereg(f"y ~ s(x) + {term} + g", additive_data, **options)
    assert compute_rmse(result.predict(additive_data), additive_data["mode"]) < 0.15
    assert_allclose(result.predict_terms().sum(axis=1), result.fittedvalues)
    assert (result.smooth_table.pvalue < 1e-6).all()
    assert len(result.plot("z").lines) >= len(result.plot_terms().axes) == 3
    assert np.isfinite(result.bootstrap(20).predict(additive_data)).all().all()
    for saves_data in (True, False):
        result.save(tmp_path / "fit", data=saves_data)
        restored = pymode.load(tmp_path / "fit")
        assert restored.summary().as_text() == result.summary().as_text()
        assert_allclose(
            restored.predict(additive_data, "confidence"),
            result.predict(additive_data, "confidence"),
        )


def test_custom_penalty_is_applied(sine_data, monkeypatch):
    class DoubledNorm(norms.Norm):
        def build_penalty(self, lams, atoms):
            return super().build_penalty(lams, atoms).scale_strength(2)

    monkeypatch.setitem(norms.NORMS, "doubled", DoubledNorm())
    options = {"kernel": "gaussian", "bandwidth": 1.0, "lengthscale": 0.3}
    actual = modereg("y ~ x", sine_data, penalty="doubled", lam=0.01, **options)
    assert_allclose(
        actual.predict(), modereg("y ~ x", sine_data, lam=0.02, **options).predict(), atol=1e-4
    )
