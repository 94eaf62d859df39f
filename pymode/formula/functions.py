"""The functions and constants that every formula may use.

The names and parameters of these functions are part of the formula syntax. The classes with
``memorize_chunk`` follow patsy's protocol for stateful transforms, and are given all their rows in
one chunk. Their attribute names are keys in saved files, and must not change.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy
import patsy.builtins
lazy from scipy.interpolate import BSpline

from pymode.arrays import Floats, compute_r_factor
from pymode.formula.grouping_terms import GROUPING_FUNCTION
from pymode.formula.survival import create_survival

CUBIC_DEGREE = 3
SLOPE_STEP = 1e-6  # the finite-difference step at a spline's boundary, as a fraction of its range


class Categories(NamedTuple):
    """The result of ``C()``: `data` declared as categorical, with any `contrast` and `levels`."""

    data: Any
    contrast: Any = None
    levels: Any = None


def factor(data: Any, levels: Any = None) -> Categories:
    """R's spelling of ``C()``."""
    return Categories(data, levels=levels)


def interaction(*columns: Any) -> pd.Series:
    """R's ``interaction``: a label such as "a:b" for each combination of values."""

    def format_value(value: Any) -> str:
        # An integer column with a missing value becomes float, and must give the same labels.
        is_integral = isinstance(value, float) and value.is_integer()
        return str(int(value) if is_integral else value).replace(":", r"\:")

    arrays = [column.data if isinstance(column, Categories) else column for column in columns]
    codes, combinations = pd.MultiIndex.from_arrays(arrays).factorize()
    labels = pd.Index([":".join(map(format_value, values)) for values in combinations])
    return pd.Series(labels[codes])


class Poly:
    """R's ``poly``: orthonormal polynomials, or the powers of x with ``raw=True``.

    Attributes
    ----------
    centre, scale : float
        The mean and standard deviation by which x is standardized. Saved files use the attributes'
        names as keys, so `centre` keeps its spelling.
    mapping : ndarray of shape (degree + 1, degree + 1)
        Maps the powers of the standardized x to columns that are orthonormal on the fitted rows.
    """

    def memorize_chunk(self, x: Any, degree: int = 1, raw: bool = False) -> None:
        """Orthonormalize the powers of `x` by a QR decomposition."""
        x = np.asarray(x, dtype=float)
        if not raw and len(np.unique(x)) <= degree:
            raise ValueError(f"a degree of {degree} needs more than {degree} distinct values")
        self.centre = x.mean()
        self.scale = x.std() or 1.0
        r_factor = compute_r_factor(self._compute_powers(x, degree))
        # The signs make each leading coefficient positive, as in R.
        self.mapping = np.linalg.pinv(r_factor) * np.sign(np.diag(r_factor))

    def memorize_finish(self) -> None:
        """Do nothing: there is only one chunk."""

    def transform(self, x: Any, degree: int = 1, raw: bool = False) -> Floats:
        """Return the basis without its constant column, of shape (len(x), degree)."""
        x = np.asarray(x, dtype=float)
        basis: Floats
        if raw:
            basis = np.vander(x, degree + 1, increasing=True)
        else:
            basis = self._compute_powers(x, degree) @ self.mapping
        return basis[:, 1:]

    def _compute_powers(self, x: Floats, degree: int) -> Floats:
        return np.vander((x - self.centre) / self.scale, degree + 1, increasing=True)


class ExtendedSplines:
    """``bs``: patsy's B-splines, extrapolated linearly beyond the boundaries, where patsy raises.

    Attributes
    ----------
    low, high : float
        The boundary knots.
    arguments : list
        The positional arguments of `patsy.bs` after x.
    """

    def memorize_chunk(
        self,
        x: Any,
        df: int | None = None,
        knots: Any = None,
        degree: int = 3,
        include_intercept: bool = False,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
    ) -> None:
        """Fix the boundaries. Without `knots`, put the interior knots at quantiles, as R does."""
        if knots is None and df is not None:
            knot_count = df - degree - include_intercept
            if knot_count >= 0:  # otherwise patsy reports that df is too small
                knots = _compute_quantile_knots(x, knot_count)
        self.low = float(np.min(x) if lower_bound is None else lower_bound)
        self.high = float(np.max(x) if upper_bound is None else upper_bound)
        self.arguments = [df, knots, degree, include_intercept, self.low, self.high]

    def memorize_finish(self) -> None:
        """Do nothing: there is only one chunk."""

    def transform(self, x: Any, *args: Any, **kwargs: Any) -> Floats:
        """Return the spline basis, with a row for each value of `x`."""
        x = np.asarray(x, dtype=float).ravel()
        clipped = x.clip(self.low, self.high)
        basis = patsy.bs(clipped, *self.arguments)
        if (clipped != x).any():
            step = SLOPE_STEP * (self.high - self.low)
            inward_basis = patsy.bs(clipped - np.sign(x - clipped) * step, *self.arguments)
            basis += (basis - inward_basis) * (np.abs(x - clipped) / step)[:, None]
        return basis


class NaturalSplines(ExtendedSplines):
    """R's ``ns``: cubic splines with a zero second derivative at both boundaries, and no intercept.

    Attributes
    ----------
    natural : ndarray of shape (knot_count + 3, knot_count + 1)
        An orthonormal basis of the null space of those two constraints on B-spline coefficients.
    """

    def memorize_chunk(self, x: Any, df: int | None = None, knots: Any = None) -> None:  # type: ignore[override]
        """Fix the knots, and compute `natural`."""
        if knots is None:
            knots = _compute_quantile_knots(x, knot_count=(df or 1) - 1)
        super().memorize_chunk(x, knots=knots)
        all_knots = np.pad(np.r_[self.low, np.sort(knots), self.high], CUBIC_DEGREE, mode="edge")
        spline_count = len(all_knots) - CUBIC_DEGREE - 1
        splines = BSpline(all_knots, np.eye(spline_count), CUBIC_DEGREE)
        # Without an intercept, patsy omits the first B-spline.
        constraints = splines([self.low, self.high], nu=2)[:, 1:]
        q_factor, _ = np.linalg.qr(constraints.T, mode="complete")
        self.natural = q_factor[:, len(constraints) :]

    def transform(self, x: Any, *args: Any, **kwargs: Any) -> Floats:
        """Return the spline basis, with a row for each value of `x`."""
        return super().transform(x) @ self.natural


def _compute_quantile_knots(x: Any, knot_count: int) -> Floats:
    """Return `knot_count` interior knots at evenly spaced quantiles of `x`."""
    return np.quantile(np.asarray(x, dtype=float), np.linspace(0, 1, knot_count + 2)[1:-1])


# These take numbers, so a date column given to one of them is first converted to days.
NUMERIC_FUNCTIONS: dict[str, Any] = {
    **{
        name: getattr(np, name)
        for name in ["log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tan"]
    },
    **{name: getattr(patsy.builtins, name) for name in ["center", "standardize", "cr", "cc", "te"]},
    "scale": patsy.builtins.scale,
    "poly": patsy.stateful_transform(Poly),
    "ns": patsy.stateful_transform(NaturalSplines),
    "bs": patsy.stateful_transform(ExtendedSplines),
}
# For error messages: the replacement for each R function that formulas do not support.
R_FUNCTION_REPLACEMENTS = {
    "relevel": "C(g, Treatment('level'))",
    "cut": "pd.cut(x, [0, 1, 2])",
    "ifelse": "np.where(test, yes, no)",
    "pmin": "np.minimum(a, b)",
    "pmax": "np.maximum(a, b)",
}
# The caller's variables cannot shadow these.
RESERVED_FUNCTIONS: dict[str, Any] = {
    "C": Categories,
    "I": patsy.builtins.I,
    "Surv": create_survival,
    GROUPING_FUNCTION: Categories,
}
# The caller's variables can shadow these.
DEFAULT_NAMESPACE: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    **NUMERIC_FUNCTIONS,
    "factor": factor,
    "interaction": interaction,
    "np": np,
    "pd": pd,
    "pi": np.pi,
    "TRUE": True,
    "FALSE": False,
}
