"""``s(x, shape="increasing")``: a spline with a shape constraint.

A spline is increasing if its B-spline coefficients are, and convex if those of its derivative are
increasing (de Boor 2001). Linear constraints therefore enforce the shape at every x, including
beyond the end knots.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.options import require_choice
from pymode.terms.request import SmoothRequest
from pymode.terms.spline import SplineSmooth
from pymode.terms.warp import Warp


class DerivativeSign(NamedTuple):
    """The constraint that `sign` times the derivative of this `order` is non-negative."""

    order: int
    sign: int


SHAPES = {
    "increasing": DerivativeSign(order=1, sign=1),
    "decreasing": DerivativeSign(order=1, sign=-1),
    "convex": DerivativeSign(order=2, sign=1),
    "concave": DerivativeSign(order=2, sign=-1),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class ConstrainedSpline(SplineSmooth):
    """A spline whose `constraint` is a key of `SHAPES`. Tuning ignores the constraint."""

    kind = "constrained"
    options = ("shape", "lengthscale")

    constraint: str

    @classmethod
    def supports_request(cls, request: SmoothRequest) -> bool:
        return "shape" in request.call.options

    @classmethod
    def build_fields(cls, request: SmoothRequest) -> dict[str, Any]:
        shape = request.get_option("shape")
        require_choice("shape", shape, SHAPES)
        request.require_numeric_predictor(f"shape={shape!r}")
        if request.training.norm.induces_sparsity:
            raise ValueError(f'shape= in {request.call.label} cannot be used with penalty="l1".')
        values = super().build_fields(request) | {"constraint": shape}
        if SHAPES[shape].order == 2:
            # Damping puts kinks in the derivative, which only a linear fit would keep monotone.
            values["damping"] = np.ones_like(values["damping"])
        return values

    @classmethod
    def _fit_warp(cls, request: SmoothRequest) -> Warp:
        # Shrinking a gap preserves monotonicity, but not convexity.
        is_monotone = SHAPES[request.get_option("shape")].order == 1
        return request.fit_warps(shrink_gaps=is_monotone)[0]

    def build_constraints(self) -> Floats:
        assert self.prior_root is not None
        derivative = SHAPES[self.constraint]
        slopes = np.diff(self.prior_root, axis=0) / self._greville_spacings[:, None]
        return self._map_to_columns(derivative.sign * np.diff(slopes, derivative.order - 1, axis=0))

    @property
    def description(self) -> str:
        return self.constraint

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"constraint": self.constraint}

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {"constraint": state["constraint"]}
