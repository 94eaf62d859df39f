"""The grid of anchor points, and the local linear problem at each."""

import numpy as np

from pymode.arrays import Floats, Ints, Mask, compute_effective_sample_size
from pymode.data.sample import Sample
from pymode.matrix import DenseMatrix
from pymode.solver.irls import Problem
from pymode.solver.penalties import Ridge
from pymode.terms.kernel import KernelSmooth

MIN_ANCHORS_PER_AXIS = 3
MAX_ANCHORS_PER_AXIS = {1: 60, 2: 16, 3: 7}  # by the number of predictors
ANCHOR_SPACING = 0.3  # in lengthscales
MAX_GRID_RADIUS = 2  # from a predictor's center, in its spans; more distant rows get no anchor
WINDOW_RADIUS = 2.2  # in lengthscales; beyond it, local weights are under 1%
MIN_NEIGHBORS_PER_PREDICTOR = 15  # a window widens until one lengthscale holds so many rows
CANDIDATES_PER_NEIGHBOR = 50  # rows searched on each side of a window, in case it must widen
MAX_ABS_OFFSET = 1e6  # in lengthscales; keeps squared distances finite
SLOPE_RIDGE = 0.02


class AnchorGrid:
    """The centers of those bins of a regular grid that contain a row.

    Parameters
    ----------
    sample, term
        The rows, and the smooth term of all the numeric predictors.
    lengthscales : ndarray of shape (predictor_count,)
        The lengthscales of the local weights.
    is_used
        A mask of the rows that the grid must cover, which include those at a point mass.

    Attributes
    ----------
    anchors : ndarray of shape (anchor_count, predictor_count)
        The centers, in the predictors' units.
    step : ndarray of shape (predictor_count,)
        The grid's spacing.
    row_counts : ndarray of shape (anchor_count,)
        The number of rows in each anchor's bin.
    """

    def __init__(
        self, sample: Sample, term: KernelSmooth, lengthscales: Floats, is_used: Mask
    ) -> None:
        self.lengthscales = lengthscales
        points = sample.frame.compute_coordinates(term.predictors)
        # Rows are sorted by the first predictor, so that a window lies in a slice of them.
        self._row_indices = sample.order[np.argsort(points[sample.order, 0], kind="stable")]
        self._points = np.asfortranarray(points[self._row_indices])
        self._response = sample.response[self._row_indices]
        self._weights = sample.weights[self._row_indices]

        is_central = (np.abs(points - term.center) <= MAX_GRID_RADIUS * term.span).all(axis=1)
        covered_points = points[is_used & is_central]
        lower = covered_points.min(axis=0)
        extent = covered_points.max(axis=0) - lower
        axis_counts = np.ceil(extent / (ANCHOR_SPACING * lengthscales))
        axis_counts = axis_counts.clip(MIN_ANCHORS_PER_AXIS, MAX_ANCHORS_PER_AXIS[len(lower)])
        self.step = np.where(extent > 0, extent / axis_counts, 1.0)

        shape = axis_counts.astype(np.intp)
        row_bins = np.minimum((covered_points - lower) // self.step, axis_counts - 1)
        bin_counts = np.bincount(np.ravel_multi_index(tuple(row_bins.astype(np.intp).T), shape))
        occupied_bins = np.transpose(np.unravel_index(np.flatnonzero(bin_counts), shape))
        self.row_counts = bin_counts[bin_counts > 0]
        self.anchors = lower + (occupied_bins + 0.5) * self.step * (extent > 0)

    def build_local_problem(
        self, anchor: Floats, lengthscale_factor: float = 1.0
    ) -> tuple[Problem, Ints]:
        """Return the problem of fitting a plane at `anchor`, and the sample indices of its rows.

        The coefficients are the value at `anchor` and the slopes per lengthscale. A row at a
        distance of d lengthscales has weight ``exp(-(d / lengthscale_factor)^2)``; where rows are
        sparse, the factor is increased.
        """
        radius = WINDOW_RADIUS * lengthscale_factor * self.lengthscales[0]
        min_neighbor_count = MIN_NEIGHBORS_PER_PREDICTOR * len(anchor)
        start, stop = np.searchsorted(self._points[:, 0], [anchor[0] - radius, anchor[0] + radius])
        margin = CANDIDATES_PER_NEIGHBOR * min_neighbor_count
        candidates = slice(max(start - margin, 0), stop + margin)

        offsets = (self._points[candidates] - anchor) / self.lengthscales
        offsets = offsets.clip(-MAX_ABS_OFFSET, MAX_ABS_OFFSET)
        squared_distances = np.einsum("ij,ij->i", offsets, offsets)
        rank = min(min_neighbor_count, len(squared_distances)) - 1
        squared_neighbor_distance = float(np.partition(squared_distances, rank)[rank])
        squared_distances /= max(squared_neighbor_distance, lengthscale_factor**2)
        window = np.flatnonzero(squared_distances < WINDOW_RADIUS**2)

        weights = self._weights[candidates][window] * np.exp(-squared_distances[window])
        slope_penalties = np.full(len(anchor), SLOPE_RIDGE / compute_effective_sample_size(weights))
        problem = Problem(
            design_matrix=DenseMatrix(np.vstack([np.ones(len(window)), offsets[window].T]).T),
            response=self._response[candidates][window],
            case_weights=weights / weights.sum(),
            penalty=Ridge(np.r_[0.0, slope_penalties]),
        )
        return problem, self._row_indices[candidates][window]
