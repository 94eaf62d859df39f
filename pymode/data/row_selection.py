"""Selection of the rows that a fit uses: out-of-range rows are dropped, and duplicates merged."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.data.duplicates import has_duplicate_rows, merge_duplicate_weights
from pymode.data.leverage import compute_usable_range
from pymode.data.support import MIN_TIED_ROWS, find_point_masses
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.options import Options
from pymode.solver.links import LINKS, Link

# By the predictor codes of a smooth term, an array with a row (lower, upper) for each coordinate.
PredictorRanges = dict[tuple[str, ...], Floats]


class RowSelection(NamedTuple):
    """The case weights of the kernel fit and of the likelihood.

    Each vector of weights sums to one. Its order has the indices of the rows of positive weight,
    sorted as `Sample.order` is.

    Attributes
    ----------
    response
        The response in its own units.
    kernel_weights, kernel_order
        For the kernel fit, which excludes censored rows and those at a point mass.
    likelihood_weights, likelihood_order
        For the likelihood.
    predictor_ranges, is_out_of_range
        The usable range of each smooth term's predictors, and a mask of the rows that were given
        zero weight for lying outside it.
    point_masses
        The values of the response that have positive probability.
    has_duplicates
        Whether duplicate rows were merged.
    """

    response: Floats
    kernel_weights: Floats
    kernel_order: Ints
    likelihood_weights: Floats
    likelihood_order: Ints
    predictor_ranges: PredictorRanges
    is_out_of_range: Mask
    point_masses: list[float]
    has_duplicates: bool

    @classmethod
    def from_dataset(
        cls, data: Dataset, options: Options, weights: Floats, order: Ints
    ) -> RowSelection:
        """Select among the rows in `order`, which have the case weights `weights`.

        Without `Options.debias`, only the rows at a limit of the link are excluded.
        """
        frame = data.model_frame
        smooth_calls = data.design.formula.smooths
        column_count = len(data.design.layout.names)

        predictor_ranges: PredictorRanges = {}
        if options.debias:
            for call in smooth_calls:
                columns = frame.compute_coordinates(call.predictors).T
                ranges = [compute_usable_range(column[order]) for column in columns]
                predictor_ranges[call.predictors] = np.array(ranges)
        is_out_of_range = mask_out_of_range(frame, predictor_ranges) & (weights > 0)
        weights, order = _exclude_rows(is_out_of_range, weights, order)

        point_masses = find_point_masses(data, options, order, weights)
        is_excluded = mask_point_masses(
            data.response, point_masses, options.declared_limits, LINKS[options.link]
        )
        is_inexact = is_excluded | data.bounds.is_one_sided
        # If too few exact rows remain, the kernel fit takes each censored row to be at its bound.
        if np.count_nonzero(~is_inexact[order]) >= MIN_TIED_ROWS + column_count:
            is_excluded = is_inexact

        has_duplicates = False
        if options.debias:
            has_duplicates = has_duplicate_rows(
                response=data.response,
                frame=frame,
                order=order[~is_excluded[order]],
                column_count=0 if smooth_calls else column_count,
            )
        if has_duplicates:
            weights = merge_duplicate_weights(data, weights, order)
            order = order[weights[order] > 0]

        kernel_weights, kernel_order = _exclude_rows(is_excluded, weights, order)
        return cls(
            response=data.response,
            kernel_weights=kernel_weights,
            kernel_order=kernel_order,
            likelihood_weights=weights,
            likelihood_order=order,
            predictor_ranges=predictor_ranges,
            is_out_of_range=is_out_of_range,
            point_masses=point_masses,
            has_duplicates=has_duplicates,
        )


def mask_point_masses(
    response: Floats, point_masses: list[float], limits: tuple[float, float] | None, link: Link
) -> Mask:
    """Return a mask of the rows at a point mass or a limit of `link`, which kernel fits exclude.

    `response` is first clipped to the declared floor and cap in `limits`, if there are any.
    """
    clipped = response.clip(*limits) if limits else response
    return np.isin(clipped, [*point_masses, *link.limits])


def mask_out_of_range(frame: ModelFrame, predictor_ranges: PredictorRanges) -> Mask:
    """Return a mask of the rows of `frame` that lie outside any of `predictor_ranges`."""
    is_outside = np.zeros(frame.row_count, dtype=bool)
    for predictors, ranges in predictor_ranges.items():
        for column, (lower, upper) in zip(
            frame.compute_coordinates(predictors).T, ranges, strict=True
        ):
            is_outside |= (column < lower) | (column > upper)
    return is_outside


def _exclude_rows(is_excluded: Mask, weights: Floats, order: Ints) -> tuple[Floats, Ints]:
    """Return renormalized weights that are zero on the excluded rows, and `order` without them."""
    if not is_excluded.any():
        return weights, order
    is_kept = ~is_excluded
    return weights * is_kept / (weights @ is_kept), order[is_kept[order]]
