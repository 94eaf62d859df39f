"""Branches of local modes on a grid of anchor points, and their interpolation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from pymode.arrays import Floats, iter_chunks
from pymode.formula.model_frame import ModelFrame

INTERPOLATION_DECAY = 2  # an anchor at a distance of d grid steps has weight exp(-decay * d^2)


class BranchValues(NamedTuple):
    """Standardized values of shape (point_count, branch_count); NaN where a branch is absent."""

    mode: Floats
    probability: Floats
    density: Floats
    spread: Floats

    def compute_distances(self, response: Floats) -> Floats:
        """Return the distance from each standardized response to each mode; infinite if absent."""
        return np.nan_to_num(np.abs(response[:, None] - self.mode), nan=np.inf)


@dataclass(frozen=True)
class Branches:
    """The modal branches of one cell, as a local plane for each anchor and branch.

    Values of the response are standardized, as ``(y - center) / scale``. Arrays that are indexed by
    anchor and branch have NaN where the branch is absent.

    Attributes
    ----------
    anchors : ndarray of shape (anchor_count, predictor_count)
        The grid's points, in the predictors' units.
    step, lengthscales : ndarray of shape (predictor_count,)
        The grid's spacing and the lengthscales of the local weights, in the same units.
    center, scale
        The location and the scale that standardize the response.
    bandwidth
        The modal kernel's narrowest bandwidth at a typical row.
    lengthscale_factors : ndarray of shape (branch_count,)
        The multiple of `lengthscales` at which each branch was refitted.
    planes : ndarray of shape (anchor_count, branch_count, 1 + predictor_count)
        The mode at the anchor, and then its slopes per lengthscale.
    probability, density, spread : ndarray of shape (anchor_count, branch_count)
        The probability that a response is nearest to the branch, the density at its mode, and the
        typical distance of its rows from that mode.
    calibration_scores, calibration_cdf
        The sorted distances, in spreads, from held-out rows to their nearest branch, and the
        cumulative weight of those rows.
    """

    anchors: Floats
    step: Floats
    lengthscales: Floats
    center: float
    scale: float
    bandwidth: float
    lengthscale_factors: Floats
    planes: Floats
    probability: Floats
    density: Floats
    spread: Floats
    calibration_scores: Floats
    calibration_cdf: Floats

    def interpolate_at(self, points: Floats) -> BranchValues:
        """Return each branch's values at `points`, of shape (point_count, predictor_count).

        The nearest anchor determines which branches are present. Their values are weighted means
        over the surrounding anchors.
        """
        neighbor_count = min(2 ** points.shape[1] + 1, len(self.anchors))
        tree = KDTree(self.anchors / self.step)
        distances, neighbors = tree.query(points / self.step, k=list(range(1, neighbor_count + 1)))
        shape = (len(points), self.planes.shape[1])
        mode = np.empty(shape)
        probability = np.empty(shape)
        density = np.empty(shape)
        spread = np.empty(shape)
        for chunk in iter_chunks(len(points), neighbor_count * self.planes[0].size):
            anchor_indices = neighbors[chunk]
            planes = self.planes[anchor_indices]
            offsets = (points[chunk, None] - self.anchors[anchor_indices]) / self.lengthscales
            # The subscripts are point, anchor, branch and predictor.
            plane_values = planes[..., 0] + np.einsum("nabd,nad->nab", planes[..., 1:], offsets)
            is_present = np.isfinite(plane_values)
            squared_distances = distances[chunk] ** 2
            proximity = np.exp(INTERPOLATION_DECAY * (squared_distances[:, :1] - squared_distances))
            weights = proximity[..., None] * is_present
            weights /= np.where(is_present[:, :1], weights.sum(axis=1, keepdims=True), np.nan)
            mode[chunk] = _average_over_anchors(plane_values, weights)
            probability[chunk] = _average_over_anchors(self.probability[anchor_indices], weights)
            density[chunk] = _average_over_anchors(self.density[anchor_indices], weights)
            spread[chunk] = _average_over_anchors(self.spread[anchor_indices], weights)
        probability /= np.nansum(probability, axis=1, keepdims=True)
        return BranchValues(mode=mode, probability=probability, density=density, spread=spread)


def _average_over_anchors(values: Floats, weights: Floats) -> Floats:
    """Sum out the anchor axis of arrays by point, anchor and branch; NaN `values` count as 0."""
    return (weights * np.nan_to_num(values)).sum(axis=1)


def get_points(frame: ModelFrame) -> Floats:
    """Return all predictors of `frame` as an array of shape (row_count, predictor_count)."""
    return frame.compute_coordinates(list(frame.values))
