"""The standardized response: on the link's scale, minus any offset, centered and scaled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask, compute_median_and_mad
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.solver.irls import Problem
from pymode.solver.links import IDENTITY, LINKS, Link, StandardizedLink

MAX_ABS_RESPONSE = 1e100  # a standardized response is clipped here, so that its square is finite


class ResponseUnits(NamedTuple):
    """The map between standardized values and the response's own units.

    A standardized value f corresponds to ``link.apply_inverse(offset + center + scale * f)``.

    Attributes
    ----------
    center, scale
        The robust location and scale of the response on the link's scale, minus the offset.
    slope
        The derivative of the inverse link at the median response.
    link
        The link, on whose scale `center`, `scale` and the offsets apply.
    offsets
        The codes of the numeric predictors that are added to the offset.
    level_offsets
        By factor code, a value for each level, which is also added to the offset.
    """

    center: float = 0.0
    scale: float = 1.0
    slope: float = 1.0
    link: Link = IDENTITY
    offsets: Sequence[str] = ()
    level_offsets: Mapping[str, Floats] = frozendict()

    @classmethod
    def from_dataset(
        cls, data: Dataset, link: Link, row_indices: Ints, weights: Floats, is_centered: bool
    ) -> ResponseUnits:
        """Estimate the units from rows whose responses are strictly inside the link's range.

        `weights` has an entry for each of `row_indices`. Unless `is_centered`, the center is 0.
        """
        offsets = data.design.formula.offsets
        linked = link(data.response[row_indices])
        linked_median, _ = compute_median_and_mad(linked, weights)
        slope = float(link.differentiate_inverse(np.array(linked_median)))
        linked = linked - data.model_frame.take(row_indices).sum_factors(offsets)
        median, scale = compute_median_and_mad(linked, weights)
        if scale == 0:
            scale = _estimate_tied_scale(linked, median)
        return cls(
            center=median * is_centered,
            scale=scale if np.isfinite(scale) else 1.0,
            slope=slope,
            link=link,
            offsets=offsets,
        )

    @property
    def unit(self) -> float:
        """The length of one standardized unit in the response's units, at the median response."""
        return self.scale * self.slope

    def compute_offset(self, frame: ModelFrame) -> Floats | float:
        """Return the offset at each row of `frame`, or 0 if there is none."""
        offset = frame.sum_factors(self.offsets)
        if frame.row_count:
            for code, level_values in self.level_offsets.items():
                offset = offset + level_values[frame.get_level_codes(code)]
        return offset

    def to_linear_predictor(self, fitted: Floats, frame: ModelFrame) -> Floats:
        """Convert the standardized values `fitted` to the linear predictor, offset included."""
        return self.center + self.scale * fitted + self.compute_offset(frame)

    def to_response(self, fitted: Floats, frame: ModelFrame) -> Floats:
        """Convert the standardized values `fitted` to the response's units."""
        return self.link.apply_inverse(self.to_linear_predictor(fitted, frame))

    def standardize_response(self, response: Floats, frame: ModelFrame) -> Floats:
        """Invert `to_response`. A row at a limit of the link has no weight, and is mapped to 0."""
        linked = self.link(response) - self.compute_offset(frame)
        finite = np.nan_to_num((linked - self.center) / self.scale, posinf=0, neginf=0)
        return finite.clip(-MAX_ABS_RESPONSE, MAX_ABS_RESPONSE)

    def standardize_bounds(self, bounds: Floats, frame: ModelFrame) -> Floats:
        """Standardize interval bounds. Those at or beyond a limit of the link become infinite."""
        linked = self.link(bounds.clip(*self.link.limits)) - self.compute_offset(frame)
        return (linked - self.center) / self.scale

    def to_response_problem(
        self, problem: Problem, response: Floats, frame: ModelFrame, fitted: Floats
    ) -> Problem:
        """Convert a problem with residuals on the link's scale to one on the response's scale.

        Parameters
        ----------
        problem
            A problem in the standardized response.
        response, frame
            The response in its own units, and the predictors, at the problem's rows.
        fitted
            Standardized fitted values, at which the rows' relative scales are converted.
        """
        origin = self.to_linear_predictor(0 * fitted, frame)
        link = StandardizedLink(link=self.link, origin=origin, scale=self.scale, unit=self.unit)
        relative_scale = problem.relative_scale
        if relative_scale is not None:
            relative_scale = relative_scale * link.differentiate_inverse(fitted)
        return replace(
            problem, response=response / self.unit, link=link, relative_scale=relative_scale
        )


def _estimate_tied_scale(values: Floats, median: float) -> float:
    """Return a scale for `values` that mostly equal their `median`; infinity if all are 0.

    It is the smaller of the median nonzero deviation and, if that is nonzero, ``abs(median)``.
    """
    deviations = np.abs(values - median)
    scale = abs(median) if median else np.inf
    if deviations.any():
        scale = min(float(np.quantile(deviations[deviations > 0], 0.5, method="lower")), scale)
    return scale


def mask_link_limits(response: Floats, link: Link) -> Mask:
    """Return a mask of the rows at an end of the link's range, where the link is infinite."""
    lower, upper = link.limits
    return (response == lower) | (response == upper)


def validate_link_range(data: Dataset, link_name: str) -> None:
    """Raise ValueError if any response is outside the link's range, or none is strictly inside."""
    link = LINKS[link_name]
    lower, upper = link.limits
    response = data.response
    response_name = data.design.formula.response
    is_outside = (response < lower) | (response > upper)
    if is_outside.any():
        allowed = f"from {lower:g} to {upper:g}" if np.isfinite(upper) else f"of {lower:g} or more"
        raise ValueError(
            f'link="{link_name}" needs values {allowed}, and {response_name!r} has '
            f"{int(is_outside.sum())} outside that range, such as {response[is_outside][0]:g}. "
            "Correct them, or use another link."
        )
    if mask_link_limits(response, link)[data.compute_case_weights() > 0].all():
        raise ValueError(
            f'link="{link_name}" needs values strictly between {lower:g} and {upper:g}, and '
            f"{response_name!r} has none. For the probability of an outcome, use logistic "
            "regression."
        )
