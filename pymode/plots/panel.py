"""The data that one panel of a figure displays. This module does not import matplotlib."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from pymode.arrays import Floats, Ints, Mask


class Line(NamedTuple):
    """A curve with its confidence band.

    Attributes
    ----------
    label : str
        The legend entry.
    x : Series of length point_count
        The positions on the horizontal axis: numbers, dates or the levels of a factor.
    y, lower, upper : ndarray of shape (point_count,)
        The curve and the limits of its band. Both limits equal `y` if there is no band.
    probability : ndarray of shape (point_count,), optional
        For a branch of a multimodal fit, its probability at each position.
    """

    label: str
    x: pd.Series
    y: Floats
    lower: Floats
    upper: Floats
    probability: Floats | None = None


@dataclass
class Panel:
    """Data points and curves against one predictor.

    Attributes
    ----------
    xlabel, ylabel : str
    x : Series of length row_count
        The predictor at each data point.
    y : ndarray of shape (row_count,) or None
        The vertical position of each data point. If None, `x` is drawn as a rug.
    lines : list of Line
    levels : list, optional
        The levels on the horizontal axis, if the predictor is a factor.
    group_count : int
        The number of modal curves, which come first in `lines`. Each further block of
        `group_count` lines has reference curves, such as means, for the same groups.
    caption : str
        The values at which other predictors are held.
    support_points : Series, optional
        The predictor at the rows that have a nonzero kernel coefficient.
    group_indices : ndarray of shape (row_count,), optional
        The group of each data point, or -1 if its group has no curve.
    response_labels : list, optional
        The labels of the response codes 0, 1, ..., for a boolean or ordinal response.
    is_censored : ndarray of shape (row_count,), optional
    """

    xlabel: str
    ylabel: str
    x: pd.Series
    y: Floats | None
    lines: list[Line]
    levels: list[Any] | None = None
    group_count: int = 1
    caption: str = ""
    support_points: pd.Series | None = None
    group_indices: Ints | None = None
    response_labels: list[Any] | None = None
    is_censored: Mask | None = None


class ContourPanel(NamedTuple):
    """A function of two numeric predictors on a grid.

    Attributes
    ----------
    x, y : Series
        The grid coordinates, each named for its predictor.
    values : ndarray of shape (len(y), len(x))
        The function; NaN far from the data.
    label : str
        The label of the colorbar.
    caption : str
        The values at which other predictors are held.
    """

    x: pd.Series
    y: pd.Series
    values: Floats
    label: str
    caption: str


class ModeInterval(NamedTuple):
    """One predicted mode with its confidence limits."""

    mode: float
    lower: float
    upper: float


class PointMassShare(NamedTuple):
    """The observed and the fitted probability of a point mass at `value`."""

    value: float
    observed: float
    fitted: float


class SlicePanel(NamedTuple):
    """The observed and the fitted distribution of the response near one value of a predictor.

    Attributes
    ----------
    title : str
    values, weights : ndarray
        The observed responses and their histogram weights, which sum to the probability outside
        the point masses. If `is_discrete`, `values` equals `grid` and `weights` has the observed
        probability of each value.
    grid, density : ndarray of shape (grid_size,)
        Response values and the fitted density there; if `is_discrete`, the fitted probability.
    interval : ModeInterval
    point_masses : list of PointMassShare
    is_discrete : bool
    response_labels : list, optional
        As in `Panel`.
    """

    title: str
    values: Floats
    weights: Floats
    grid: Floats
    density: Floats
    interval: ModeInterval
    point_masses: list[PointMassShare]
    is_discrete: bool = False
    response_labels: list[Any] | None = None
