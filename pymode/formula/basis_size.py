"""The number of columns of a polynomial or spline basis, from its arguments alone."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import patsy

from pymode.formula.functions import ExtendedSplines, NaturalSplines, Poly
from pymode.formula.stateful import TRANSFORM_ATTRIBUTE


def _count_poly_columns(x: Any, degree: int = 1, raw: bool = False) -> int:
    return degree


def _count_bs_columns(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    *args: Any,
    **kwargs: Any,
) -> int:
    return max(df or 0, _count_knots(knots) + degree + include_intercept)


def _count_ns_columns(x: Any, df: int | None = None, knots: Any = None) -> int:
    return (df or 1) if knots is None else _count_knots(knots) + 1


def _count_cr_columns(
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> int:
    return df or len(np.unique(knots)) + 2 - _count_constraints(constraints)


def _count_cc_columns(x: Any, df: int | None = None, *args: Any, **kwargs: Any) -> int:
    return df or _count_cr_columns(x, df, *args, **kwargs) - 1


def _count_te_columns(*margins: Any, constraints: Any = None) -> int:
    column_count = prod(prod(np.shape(margin)[1:]) for margin in margins)
    return column_count - _count_constraints(constraints)


def _count_knots(knots: Any) -> int:
    return 0 if knots is None else np.size(knots)


def _count_constraints(constraints: Any) -> int:
    return 0 if constraints is None else len(np.atleast_2d(constraints))


# Keyed by the class of the stateful transform. Each function takes that transform's arguments.
COLUMN_COUNTERS: dict[type, Callable[..., int]] = {
    Poly: _count_poly_columns,
    ExtendedSplines: _count_bs_columns,
    NaturalSplines: _count_ns_columns,
    getattr(patsy.bs, TRANSFORM_ATTRIBUTE): _count_bs_columns,
    getattr(patsy.cr, TRANSFORM_ATTRIBUTE): _count_cr_columns,
    getattr(patsy.cc, TRANSFORM_ATTRIBUTE): _count_cc_columns,
    getattr(patsy.te, TRANSFORM_ATTRIBUTE): _count_te_columns,
}
