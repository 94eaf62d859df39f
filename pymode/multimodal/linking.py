"""Linking of the local modes at neighboring anchors into branches.

An anchor is a point of a grid over the predictors. Each local mode there has a plane: its value at
the anchor, and then its slopes per lengthscale. Two modes at nearby anchors match if their planes
nearly meet midway. A branch is a set of matched modes, with at most one at each anchor.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree

from pymode.arrays import Floats, Ints
from pymode.multimodal.grid import AnchorGrid
from pymode.multimodal.local_modes import LocalMode

MIN_BRANCH_SIGNIFICANCE = 2.0  # a branch needs a mode with a larger z statistic at some anchor
MIN_BRANCH_ANCHORS = 2
NEIGHBOR_RADIUS = 2.1  # in grid steps
MAX_PLANE_MISMATCH = 1.2  # in bandwidths, midway between two anchors


class _ModeTable(NamedTuple):
    """The local modes of all anchors, with one row for each mode. See `LocalMode`."""

    anchor_indices: Ints
    planes: Floats
    bandwidths: Floats
    significances: Floats


def link_modes(grid: AnchorGrid, anchor_modes: list[list[LocalMode]]) -> list[dict[int, LocalMode]]:
    """Group local modes into branches, and drop the branches that are nowhere significant.

    Parameters
    ----------
    grid
        The anchors.
    anchor_modes
        For each anchor, its local modes, the highest first.

    Returns
    -------
    list of dict
        For each anchor, its modes by branch index. Every anchor has at least one.
    """
    modes = [mode for local_modes in anchor_modes for mode in local_modes]
    mode_counts = [len(local_modes) for local_modes in anchor_modes]
    table = _ModeTable(
        anchor_indices=np.repeat(np.arange(len(anchor_modes)), mode_counts),
        planes=np.array([mode.plane for mode in modes]),
        bandwidths=np.array([mode.bandwidth for mode in modes]),
        significances=np.array([mode.significance for mode in modes]),
    )
    labels = _merge_matching_modes(grid, table)
    min_anchor_count = min(len(anchor_modes), MIN_BRANCH_ANCHORS)
    kept_labels = [
        label
        for label, anchor_count in zip(*np.unique(labels, return_counts=True), strict=True)
        if anchor_count >= min_anchor_count
        and table.significances[labels == label].max() > MIN_BRANCH_SIGNIFICANCE
    ]
    branch_indices = {label: index for index, label in enumerate(kept_labels)}

    linked_modes: list[dict[int, LocalMode]] = [{} for _ in anchor_modes]
    for mode, anchor_index, label in zip(modes, table.anchor_indices.tolist(), labels, strict=True):
        if label in branch_indices:
            linked_modes[anchor_index][branch_indices[label]] = mode

    # If all of an anchor's modes were dropped, its highest joins the nearest branch. The distance
    # is that between the anchors, in grid steps, plus that between the modes, in bandwidths.
    for anchor_index, local_modes in enumerate(anchor_modes):
        if linked_modes[anchor_index]:
            continue
        highest = local_modes[0]
        offsets = (grid.anchors[table.anchor_indices] - grid.anchors[anchor_index]) / grid.step
        mismatches = np.abs(table.planes[:, 0] - highest.plane[0]) / table.bandwidths
        distances = np.linalg.norm(offsets, axis=1) + mismatches
        nearest = np.where(np.isin(labels, kept_labels), distances, np.inf).argmin()
        branch_index = branch_indices[labels[nearest]] if kept_labels else 0
        linked_modes[anchor_index][branch_index] = highest
    return linked_modes


def _merge_matching_modes(grid: AnchorGrid, table: _ModeTable) -> Ints:
    """Return a branch label for each mode, by greedy merging of the best matched pairs."""
    labels = np.arange(len(table.planes))
    anchors_by_label = {label: {index} for label, index in enumerate(table.anchor_indices.tolist())}
    for first, second in _find_matching_pairs(grid, table):
        kept = labels[first]
        absorbed = labels[second]
        # A branch has at most one mode at each anchor.
        if kept != absorbed and anchors_by_label[kept].isdisjoint(anchors_by_label[absorbed]):
            anchors_by_label[kept] |= anchors_by_label.pop(absorbed)
            labels[labels == absorbed] = kept
    return labels


def _find_matching_pairs(grid: AnchorGrid, table: _ModeTable) -> Ints:
    """Return the index pairs of nearby modes whose planes meet midway, the best matched first."""
    positions = grid.anchors[table.anchor_indices]
    pairs = KDTree(positions / grid.step).query_pairs(NEIGHBOR_RADIUS, output_type="ndarray")
    first, second = pairs.T
    planes = table.planes
    half_offsets = (positions[second] - positions[first]) / grid.lengthscales / 2
    predicted_change = ((planes[first, 1:] + planes[second, 1:]) * half_offsets).sum(axis=1)
    bandwidths = np.maximum(table.bandwidths[first], table.bandwidths[second])
    mismatches = np.abs(planes[first, 0] + predicted_change - planes[second, 0]) / bandwidths
    order = np.argsort(mismatches, kind="stable")
    return pairs[order[mismatches[order] < MAX_PLANE_MISMATCH]]
