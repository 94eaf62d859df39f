"""A model's columns on very many rows, with each smooth's predictor binned (Li and Wood 2020).

The fitted values are interpolated between the bin centers, so the residuals stay exact. Only the
weights of the estimating equations are binned, which costs a little efficiency and adds no bias.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix, build_index_matrix, stack_columns
from pymode.matrix.indexed import expand_rows, wrap_index_matrix
from pymode.terms.base import Term
from pymode.terms.model import AdditiveModel
from pymode.terms.request import SUMMARY_ROWS
from pymode.terms.smooth import Smooth
from pymode.terms.warp import Warp

# Within a bin, a feature then changes by under a tenth of its magnitude, and the fit by under a
# tenth of its standard error.
BINS_PER_FEATURE = 12
MIN_BIN_COUNT = 256
MAX_UNSEEN_FRACTION = 0.01  # of rows with a new value, for the distinct values to serve as bins
SEGMENT_COUNT = 16  # the bins have a constant width within each segment


class Bins(NamedTuple):
    """The bins of one smooth term's coordinate.

    Attributes
    ----------
    segment_edges : ndarray or None
        The ends of the segments, each of which has the same number of evenly spaced centers. None
        if the centers are the distinct values of the coordinate.
    centers : ndarray
        Increasing.
    """

    segment_edges: Floats | None
    centers: Floats

    @classmethod
    def from_term(cls, term: Smooth, model_frame: ModelFrame, row_order: Ints) -> Bins | None:
        """Return bins for the rows in `row_order`, spaced as a spline's knots are.

        The result is None if the term has no scalar coordinate, is zero at all those rows, or
        would have coinciding centers.
        """
        coordinate = term.compute_coordinate(model_frame.compute_coordinates(term.predictors))
        if coordinate is None:
            return None
        multiplier = term.compute_multiplier(model_frame)
        if multiplier is not None:
            row_order = row_order[multiplier[row_order] != 0]
        x = coordinate[row_order]
        if not len(x):
            return None

        bin_count = max(BINS_PER_FEATURE * term.column_count, MIN_BIN_COUNT)
        values, counts = np.unique(x, return_counts=True)
        # The number of values seen once estimates the rate of new values (Good 1953).
        singleton_count = np.mean(counts == 1) * len(values)
        if len(values) <= bin_count and singleton_count < MAX_UNSEEN_FRACTION * len(x):
            return cls(segment_edges=None, centers=values)

        warp = Warp.from_values(
            np.r_[x.min(), x.max(), x[select_spaced_indices(len(x), SUMMARY_ROWS)]]
        )
        unit_knots = warp.compute_knots(SEGMENT_COUNT)
        knots = np.interp(unit_knots, warp.unit_breakpoints, warp.breakpoints)
        edges = np.unique(np.r_[knots, warp.breakpoints])
        bins_per_segment = bin_count // SEGMENT_COUNT
        positions = np.arange(bins_per_segment * (len(edges) - 1) + 1) / bins_per_segment
        centers = np.interp(positions, np.arange(len(edges)), edges)
        if not (np.diff(centers) > 0).all():
            return None
        return cls(segment_edges=edges, centers=centers)

    def locate_values(self, x: Floats) -> tuple[Ints, Floats | None, Ints]:
        """Return the `bin_indices`, `deviations` and `unbinned_rows` of a `BinAssignment`."""
        edges = self.segment_edges
        if edges is None:
            bin_indices = pd.Index(self.centers).get_indexer(x)
            unbinned_rows = np.flatnonzero(bin_indices < 0)
            midpoints = (self.centers[1:] + self.centers[:-1]) / 2
            bin_indices[unbinned_rows] = np.searchsorted(midpoints, x[unbinned_rows])
            return bin_indices, None, unbinned_rows

        clipped = x.clip(edges[0], edges[-1])
        # With so few edges, counting those below each value is faster than a binary search.
        edges_below = np.zeros(len(x), dtype=np.uint8)
        for edge in edges[1:-1]:
            edges_below += clipped >= edge
        segments = edges_below.astype(np.intp)
        segment_count = len(edges) - 1
        bins_per_segment = len(self.centers) // segment_count
        bins_per_unit = bins_per_segment / np.diff(edges)
        # Adding 0.5 makes the truncation below round to the nearest center.
        first_bins = np.arange(segment_count) * bins_per_segment + 0.5
        positions = (clipped - edges[segments]) * bins_per_unit[segments] + first_bins[segments]
        bin_indices = positions.astype(np.intp)
        return bin_indices, clipped - self.centers[bin_indices], np.flatnonzero(clipped != x)


class BinAssignment(NamedTuple):
    """The bin of each row, for one smooth term.

    Attributes
    ----------
    row_indices : ndarray of int, or None
        The rows of the term's level, which the other attributes describe; None for all rows.
    model_frame : ModelFrame
        Those rows.
    index_matrix : sparse array of shape (row_count, bin_count)
        Each row's multiplier, in the column of its bin.
    bin_indices : ndarray of shape (row_count,)
        The nearest bin.
    deviations : ndarray of shape (row_count,), or None
        The coordinate minus its bin's center; None if the centers are the distinct values.
    unbinned_rows : ndarray of int
        The few rows of `model_frame` that no bin covers.
    """

    row_indices: Ints | None
    model_frame: ModelFrame
    index_matrix: Any
    bin_indices: Ints
    deviations: Floats | None
    unbinned_rows: Ints

    @classmethod
    def from_bins(cls, term: Smooth, bins: Bins, model_frame: ModelFrame) -> BinAssignment:
        """Assign the rows of `model_frame` to `bins`; for a small level, only that level's rows."""
        row_indices = term.find_level_rows(model_frame)
        if row_indices is not None:
            model_frame = model_frame.take(row_indices)
        x = term.compute_coordinate(model_frame.compute_coordinates(term.predictors))
        assert x is not None
        bin_indices, deviations, unbinned_rows = bins.locate_values(x)
        multiplier = term.compute_multiplier(model_frame)
        entries = np.ones(len(x)) if multiplier is None else multiplier
        return cls(
            row_indices=row_indices,
            model_frame=model_frame,
            index_matrix=build_index_matrix(bin_indices[:, None], entries, len(bins.centers)),
            bin_indices=bin_indices,
            deviations=deviations,
            unbinned_rows=unbinned_rows,
        )

    def compute_binning_error(self, term: Smooth, bins: Bins, table: Any, coef: Floats) -> Floats:
        """Return the term's fit at each row minus that at the row's bin center.

        `table` holds the raw features at the centers. The difference is a second-order Taylor
        expansion, except at `unbinned_rows`, where it is exact.
        """
        raw_coef = coef if term.raw_mapping is None else term.raw_mapping @ coef
        center_values = table @ raw_coef
        multiplier = self.index_matrix.data
        if self.deviations is None:
            errors = np.zeros(len(self.bin_indices))
        else:
            linear_coef = np.gradient(center_values, bins.centers, edge_order=2)
            quadratic_coef = np.gradient(linear_coef, bins.centers, edge_order=2) / 2
            secant_slopes = (
                quadratic_coef[self.bin_indices] * self.deviations + linear_coef[self.bin_indices]
            )
            errors = secant_slopes * self.deviations * multiplier
        unbinned = self.unbinned_rows
        if len(unbinned):
            exact_values = term.build_columns(self.model_frame.take(unbinned)).matvec(coef)
            binned_values = multiplier[unbinned] * center_values[self.bin_indices[unbinned]]
            errors[unbinned] = exact_values - binned_values
        return errors


class BinnedModel(NamedTuple):
    """A model whose smooth terms are evaluated at bin centers.

    Attributes
    ----------
    model : AdditiveModel
        Its terms have fitted bases.
    bins : dict of str to Bins
        By label, for the smooth terms that can be binned.
    tables : dict of str to array
        By label, the raw features at the bin centers.
    """

    model: AdditiveModel
    bins: dict[str, Bins]
    tables: dict[str, Any]

    @classmethod
    def from_model(cls, model: AdditiveModel, bins: dict[str, Bins]) -> BinnedModel:
        """Tabulate the raw features of each term that has `bins`."""
        tables = {
            term.label: term.compute_raw_features(bins[term.label].centers[:, None])
            for term in model.smooths
            if term.label in bins
        }
        return cls(model=model, bins=bins, tables=tables)

    def has_raw_columns_of(self, other: BinnedModel) -> bool:
        """Return whether `other`, a variant of the same model, has the same raw columns."""
        return all(
            term.raw_mapping is not None
            or (term.basis_key == variant.basis_key and term.offset is variant.offset)
            for term, variant in zip(self.model.smooths, other.model.smooths, strict=True)
        )

    def assign_bins(self, model_frame: ModelFrame) -> dict[str, BinAssignment]:
        """Return each binned term's assignment, by label. It is valid for every variant."""
        return {
            term.label: BinAssignment.from_bins(term, self.bins[term.label], model_frame)
            for term in self.model.smooths
            if term.label in self.bins
        }

    def build_raw_columns(
        self, model_frame: ModelFrame, assignments: dict[str, BinAssignment]
    ) -> Matrix:
        """Return the raw columns of all terms, given the `assignments` of `assign_bins`."""

        def build_term_columns(term: Term) -> Matrix:
            assignment = assignments.get(term.label)
            if assignment is None:
                raw_columns = term.build_raw_columns(model_frame)
                return term.build_columns(model_frame) if raw_columns is None else raw_columns
            binned_columns = wrap_index_matrix(assignment.index_matrix, self.tables[term.label])
            if assignment.row_indices is None:
                return binned_columns
            return expand_rows(binned_columns, assignment.row_indices, model_frame.row_count)

        return stack_columns([build_term_columns(term) for term in self.model.terms])

    def compute_binning_error(
        self, model_frame: ModelFrame, assignments: dict[str, BinAssignment], coef: Floats
    ) -> Floats:
        """Return the exact fit at `coef` minus the fit of the binned columns, at each row."""
        errors = np.zeros(model_frame.row_count)
        for term, columns in zip(self.model.smooths, self.model.smooth_slices, strict=True):
            assignment = assignments.get(term.label)
            if assignment is None:
                continue
            term_errors = assignment.compute_binning_error(
                term, bins=self.bins[term.label], table=self.tables[term.label], coef=coef[columns]
            )
            if assignment.row_indices is None:
                errors += term_errors
            else:
                errors[assignment.row_indices] += term_errors
        return errors

    def center_smooths(self, bin_weights: tuple[Floats, ...]) -> BinnedModel:
        """Center each binned term on rows with these `bin_weights`, from `sum_bin_weights`."""
        weights_by_label = dict(zip(self.bins, bin_weights, strict=True))
        means = {}
        for term in self.model.smooths:
            weights = weights_by_label.get(term.label)
            if weights is not None and weights.sum():
                raw_means = self.tables[term.label].T @ weights / weights.sum()
                means[term.label] = (
                    raw_means if term.raw_mapping is None else raw_means @ term.raw_mapping
                )
        return BinnedModel.from_model(self.model.center_smooths(means), self.bins)


def build_bins(model: AdditiveModel, model_frame: ModelFrame, row_order: Ints) -> dict[str, Bins]:
    """Return the bins of each smooth term that can be binned, by label."""
    bins_by_label = {
        term.label: Bins.from_term(term, model_frame, row_order) for term in model.smooths
    }
    return {label: bins for label, bins in bins_by_label.items() if bins is not None}


def sum_bin_weights(assignments: dict[str, BinAssignment], weights: Floats) -> tuple[Floats, ...]:
    """Return, for each term in `assignments`, the sum of weight times multiplier in each bin.

    The result is a tuple, which `merge_statistics` adds element by element.
    """
    sums = []
    for assignment in assignments.values():
        row_indices = assignment.row_indices
        row_weights = weights if row_indices is None else weights[row_indices]
        sums.append(assignment.index_matrix.T @ row_weights)
    return tuple(sums)
