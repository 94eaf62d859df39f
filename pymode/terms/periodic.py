"""``s(x, period=24)``: a periodic smooth, as a Fourier series.

Harmonic j has the prior standard deviation ``exp(-(pi j l)^2) / j^2``. Without the Gaussian taper,
which sets a lengthscale l as in `SplineSmooth`, this is the periodic cubic spline (Wahba 1990).
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.control import CONTROL
from pymode.options import require_positive
from pymode.terms.base import TermLikelihood, TrainingData
from pymode.terms.request import SmoothRequest
from pymode.terms.smooth import FittedFeatures, Smooth
from pymode.terms.spline import TAPER_CUTOFF

# Candidate lengthscales, as fractions of the period.
LENGTHSCALE_GRID = CONTROL.lengthscale_prior_median * 2.0 ** np.arange(-4, 3)
LOCAL_SEARCH_RADIUS = 1.0  # in log lengthscale; it includes only the adjacent grid points
MAX_HARMONICS = 60
PHASE_DECIMALS = 9  # phases that agree to this precision differ only by rounding error


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicSmooth(Smooth):
    """A cosine and a sine feature for each harmonic.

    Attributes
    ----------
    period : float
        In the units of the predictor.
    lengthscale : float
        l, as a fraction of the period.
    tunes_lengthscale : bool
        Whether `lengthscale` is selected from `LENGTHSCALE_GRID`, as it is with ``debias=True``.
    phase_count : int
        The number of distinct phases in the training rows, which limits `harmonic_count`.
    harmonic_count : int
        The number of harmonics, once the basis is fitted.
    """

    kind = "periodic"
    function = "s"
    options = ("period",)

    period: float
    lengthscale: float = float(LENGTHSCALE_GRID[1])
    tunes_lengthscale: bool
    phase_count: int
    harmonic_count: int = 0

    @classmethod
    def supports_request(cls, request: SmoothRequest) -> bool:
        return bool(request.call.periodic_options)

    @classmethod
    def build_fields(cls, request: SmoothRequest) -> dict[str, Any]:
        x = request.require_numeric_predictor("A periodic smooth")
        period = request.get_option("period")
        period = require_positive("period", float(np.ptp(x)) if period is None else period)
        # The second modulus maps a phase that rounds to 1 back to 0.
        phases = np.unique((request.points / period % 1).round(PHASE_DECIMALS) % 1)
        if len(phases) < 2:
            raise ValueError(
                f"Every row of {request.call.label} is at the same point of a period of "
                f"{period:g}. Give period= in the predictor's units, or in days for dates."
            )
        return {
            "period": period,
            "tunes_lengthscale": request.options.debias,
            "phase_count": len(phases),
        }

    def fit_features(
        self, points: Floats, row_order: Ints, training: TrainingData
    ) -> FittedFeatures:
        # The taper of harmonic j exceeds exp(-TAPER_CUTOFF^2 / 2) if pi j l sqrt(2) < TAPER_CUTOFF.
        count_below_cutoff = int(TAPER_CUTOFF / self.lengthscale / np.pi / 2**0.5) + 1
        count = min(count_below_cutoff, self.phase_count, MAX_HARMONICS, training.max_rank // 2)
        term = replace(self, harmonic_count=max(count, 1))
        return Smooth.fit_features(term, points, row_order, training)

    def compute_features(self, points: Floats) -> Floats:
        phases, phase_indices = np.unique(points[:, 0] / self.period % 1, return_inverse=True)
        orders = np.arange(1, self.harmonic_count + 1)
        prior_sds = np.exp(-((np.pi * orders * self.lengthscale) ** 2)) / orders**2
        harmonics = np.exp(2j * np.pi * np.outer(phases, orders)) * prior_sds
        # Viewed as real numbers, the columns alternate between cosines and sines.
        return harmonics.view(float).T[:, phase_indices].T

    def compute_coordinate(self, points: Floats) -> Floats:
        return points[:, 0] % self.period

    @property
    def description(self) -> str:
        return f"period {self.period:g}"

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "period": self.period,
            "length": self.lengthscale,
            "harmonics": self.harmonic_count,
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        # `tunes_lengthscale` and `phase_count` are not saved, as only fitting reads them.
        return super().read_fields(state) | {
            "period": state["period"],
            "lengthscale": state["length"],
            "tunes_lengthscale": False,
            "phase_count": MAX_HARMONICS,
            "harmonic_count": state["harmonics"],
        }

    @property
    def basis_key(self) -> Hashable:
        return self.lengthscale

    @property
    def tunes_basis(self) -> bool:
        return self.tunes_lengthscale

    @property
    def log_prior(self) -> float:
        if not self.tunes_lengthscale:
            return 0.0
        z_score = float(
            np.log(self.lengthscale / CONTROL.lengthscale_prior_median)
            / CONTROL.log_lengthscale_prior_sd
        )
        return -0.5 * z_score**2

    def search_hyperparameters(self, likelihood: TermLikelihood, scan: bool) -> Self:
        if not likelihood.has_rows:
            return self
        lengthscales = LENGTHSCALE_GRID
        if not scan:
            is_near = np.abs(np.log(LENGTHSCALE_GRID / self.lengthscale)) < LOCAL_SEARCH_RADIUS
            lengthscales = LENGTHSCALE_GRID[is_near]
        candidates = (replace(self, lengthscale=float(value)) for value in lengthscales)
        return max(candidates, key=lambda term: likelihood(term).gain + term.log_prior)

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        # Higher harmonics have smaller prior variances, so lam must fall as the edf rises.
        return super().increase_flexibility(target_edf, max_lam / target_edf)

    def copy_hyperparameters(self, source: Self) -> Self:
        term = super().copy_hyperparameters(source)
        return replace(term, lengthscale=source.lengthscale, tunes_lengthscale=False)
