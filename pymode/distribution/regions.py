"""Prediction regions, which contain a new response with a given probability."""

import numpy as np

from pymode.arrays import CHUNK_CELLS, TINY, Floats, Ints, iter_chunks
from pymode.distribution.response import ResponseDistribution
from pymode.distribution.support import MAX_ADJACENT_DISTANCE
from pymode.solver.links import IDENTITY

# Candidate shares of alpha in the lower tail.
TAIL_SPLITS = np.sin(np.linspace(0, np.pi / 2, 61)) ** 2
# Under a link, the t's tail makes the density unbounded at the limits of y, and the shortest
# interval would extend to them. So each tail keeps a share of alpha, unless it ends in a point
# mass.
LINKED_SPLIT_RANGE = (0.05, 0.95)
CELLS_PER_ALPHA = 50  # cells of equal probability in the complement of a highest-density region
MIN_CELL_COUNT = 1_000
MAX_CELL_COUNT = 50_000
MAX_CHUNK_CELLS = 4 * CHUNK_CELLS
TIE_BREAK_DIVISOR = 1000  # coverage counts for so small a part of a step that it only breaks ties
POINT_MASS_DENSITY_FACTOR = 1e300  # ranks a point mass above any continuous density
# Keeps rounding from excluding a point mass whose alpha is exactly the given one.
ALPHA_TOLERANCE = 1e-9


def find_shortest_prediction_interval(
    distribution: ResponseDistribution, alpha: float, mode: Floats
) -> Floats:
    """Return the shortest interval that contains `mode` and has probability ``1 - alpha``.

    The candidates are the intervals between quantiles that split `alpha` between the two tails.

    Returns
    -------
    ndarray of shape (2, rows)
        The lower and the upper limits.
    """
    latent = distribution.latent
    support = distribution.support
    splits = _list_tail_splits(distribution)
    levels = np.array([alpha * splits, 1 - alpha * (1 - splits)])[..., None]
    if latent.link == IDENTITY and not len(distribution.special_values):
        # The shortest standardized interval is then the same for all rows of a table.
        candidates = latent.standardize_tables().ppf(levels)
        limits = _select_min_cost(candidates, costs=np.ptp(candidates, axis=0))
        return _extend_limits(latent.linear + latent.unit * limits[:, latent.table_indices], mode)
    limits = np.empty((2, distribution.row_count))
    for chunk in iter_chunks(distribution.row_count, levels.size, MAX_CHUNK_CELLS):
        rows = distribution.take(chunk)
        candidates = _extend_limits(rows.ppf(levels), mode[chunk])
        lengths = np.ptp(candidates, axis=0)
        if support.lattice and support.is_discrete:  # among equal lengths, prefer higher coverage
            lower, upper = candidates
            coverage = rows.cdf(upper) - rows.compute_cdf_below(lower)
            lengths -= coverage * support.lattice.step / TIE_BREAK_DIVISOR
        limits[:, chunk] = _select_min_cost(candidates, costs=lengths)
    return limits


def _list_tail_splits(distribution: ResponseDistribution) -> Floats:
    """Return the shares of alpha that the lower tail may have, in increasing order."""
    support = distribution.support
    is_identity = distribution.latent.link == IDENTITY
    splits = TAIL_SPLITS[1:-1] if is_identity else TAIL_SPLITS.clip(*LINKED_SPLIT_RANGE)
    if support.floor in support.piles:
        splits = np.r_[0.0, splits]
    if support.cap in support.piles:
        splits = np.r_[splits, 1.0]
    return splits


def _extend_limits(limits: Floats, values: Floats) -> Floats:
    """Extend the intervals `limits`, (2, ...), so that they contain `values`."""
    lower, upper = limits
    return np.array([np.minimum(lower, values), np.maximum(upper, values)])


def _select_min_cost(intervals: Floats, costs: Floats) -> Floats:
    """Reduce intervals of shape (2, candidates, n) to those of minimum cost, (2, n)."""
    best_indices = np.nan_to_num(costs, nan=np.inf).argmin(axis=0)
    return intervals[:, best_indices, np.arange(costs.shape[1])]


def find_highest_density_region(
    distribution: ResponseDistribution, alpha: float
) -> tuple[Ints, Floats]:
    """Return the disjoint intervals of the region, by Hyndman's (1996) density quantile.

    The distribution is divided into cells of equal probability, and the share `alpha` of lowest
    density is excluded. A point mass is denser than any continuous cell; a discrete response is
    ranked by probability.

    Returns
    -------
    row_indices : ndarray of shape (intervals,)
        The row to which each interval belongs.
    limits : ndarray of shape (2, intervals)
        The lower and the upper limits.
    """
    cell_count = int(np.clip(CELLS_PER_ALPHA / alpha, MIN_CELL_COUNT, MAX_CELL_COUNT))
    levels = (np.arange(cell_count) + 0.5) / cell_count
    row_indices = [np.zeros(0, dtype=np.intp)]
    limits = [np.zeros((2, 0))]
    threshold_rank = max(int(alpha * cell_count) - 1, 0)
    for chunk in iter_chunks(distribution.row_count, cell_count, MAX_CHUNK_CELLS):
        rows = distribution.take(chunk)
        values = rows.ppf(levels[:, None])
        density = rows.pmf(values)
        is_gap = np.zeros((cell_count - 1, rows.row_count), dtype=bool)
        if rows.support.lattice and rows.support.is_discrete:
            positions = rows.support.lattice.get_positions(values)
            is_gap = np.diff(positions, axis=0) > MAX_ADJACENT_DISTANCE
        else:
            density = np.where(
                rows.is_point_mass(values), POINT_MASS_DENSITY_FACTOR * density, rows.pdf(values)
            )
        is_inside = density >= np.sort(density, axis=0)[threshold_rank]
        # Each run of consecutive cells inside the region is one interval.
        is_joined = is_inside[1:] & is_inside[:-1] & ~is_gap
        is_first = is_inside & ~np.pad(is_joined, ((1, 0), (0, 0)))
        is_last = is_inside & ~np.pad(is_joined, ((0, 1), (0, 0)))
        row_indices.append(chunk.start + np.nonzero(is_first.T)[0])
        limits.append(np.array([values.T[is_first.T], values.T[is_last.T]]))
    return np.concatenate(row_indices), np.hstack(limits)


def compute_tail_shares(distribution: ResponseDistribution, mode: Floats) -> Floats:
    """Return the probabilities below and above `mode`, (2, rows)."""
    return np.array([distribution.compute_cdf_below(mode), 1 - distribution.cdf(mode)])


def find_nested_interval(distribution: ResponseDistribution, alpha: Floats, mode: Floats) -> Floats:
    """Return the interval that excludes a share `alpha` of each side of `mode`, (2, rows).

    Unlike the shortest intervals these are nested, as conformal calibration needs.
    """
    below, above = (alpha * compute_tail_shares(distribution, mode) - ALPHA_TOLERANCE).clip(0)
    return _extend_limits(distribution.ppf(np.array([below, 1 - above])), mode)


def compute_nested_alpha(
    distribution: ResponseDistribution, values: Floats, mode: Floats
) -> Floats:
    """Return the largest alpha at which `find_nested_interval` contains each of `values`."""
    below, above = compute_tail_shares(distribution, mode).clip(TINY)
    lower_tail = distribution.cdf(values) / below
    upper_tail = (1 - distribution.compute_cdf_below(values)) / above
    return np.select([values < mode, values > mode], [lower_tail, upper_tail], 1.0).clip(0, 1)
