"""The multimodal fit of one cell: find local modes, link them, refit each branch and calibrate."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from pymode.arrays import TINY, Floats, Ints, compute_weighted_quantiles, select_spaced_indices
from pymode.data.sample import Sample
from pymode.data.setup import build_dataset_setup
from pymode.formula.dataset import Dataset
from pymode.kernels.modal import estimate_density_at_zero
from pymode.multimodal.bandwidth_selection import (
    choose_search_smoothing,
    select_lengthscale_factors,
)
from pymode.multimodal.branches import Branches, get_points
from pymode.multimodal.grid import AnchorGrid
from pymode.multimodal.linking import link_modes
from pymode.multimodal.local_modes import MIN_MODE_SEPARATION, LocalMode, find_local_modes
from pymode.multimodal.point_masses import add_point_masses, exclude_point_masses
from pymode.options import Options
from pymode.runtime import update_progress
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.losses import ModalLoss
from pymode.terms.kernel import KernelSmooth

MIN_CELL_ROWS = 30
MAX_SEARCH_ROWS = 1_200  # at each anchor
SPREAD_QUANTILE = 0.6  # of the absolute residuals of a branch's rows
MIN_SPREAD = 0.25  # in bandwidths

# The bandwidth of a symmetric branch
MAX_SYMMETRIC_MEAN = 0.2  # the distance from its mode to its rows' mean, in spreads
MAX_ABS_RESIDUAL = 4  # in spreads; residuals are clipped here for that mean
SYMMETRIC_BANDWIDTH = 4  # in spreads
MIN_BRANCH_SEPARATION = 3.5  # in bandwidths

# The calibration of prediction sets
CALIBRATION_ROWS = 20_000
FOLD_COUNT = 4
FOLD_TOLERANCE = 1e-2
FOLD_MAX_STEPS = 4


class _BranchTable(NamedTuple):
    """Arrays by anchor and branch, as in `Branches`, with the bandwidth of each local mode."""

    planes: Floats
    bandwidths: Floats
    probability: Floats
    density: Floats
    spread: Floats


def fit_branches(data: Dataset, options: Options) -> Branches:
    """Fit the modal branches of a dataset whose formula is one smooth of numeric predictors.

    1. Exclude the rows at point masses.
    2. Find the local modes at each anchor of a grid, and link them into branches.
    3. Choose each branch's lengthscales and bandwidth, unless `options` fixes them.
    4. Refit each plane on all rows and without each fold, and calibrate on the held-out rows.
    5. Add the point masses as constant branches.
    """
    continuous_data, point_masses = exclude_point_masses(data, MIN_CELL_ROWS)
    setup = build_dataset_setup(continuous_data, options)
    sample = setup.sample
    term = cast(KernelSmooth, setup.model.smooths[0])
    smoothing = choose_search_smoothing(setup, term, options.bandwidth)
    grid = AnchorGrid(sample, term, smoothing.lengthscales, is_used=data.compute_case_weights() > 0)

    problems = [_build_search_problem(grid, anchor) for anchor in grid.anchors]
    relative_scales = smoothing.compute_relative_scale(grid.anchors)
    anchor_modes = [
        find_local_modes(problem, [scale * bandwidth for bandwidth in smoothing.bandwidths])
        for problem, scale in zip(problems, relative_scales, strict=True)
    ]
    table = _tabulate_branches(problems, link_modes(grid, anchor_modes), grid.row_counts)
    branches = Branches(
        anchors=grid.anchors,
        step=grid.step,
        lengthscales=smoothing.lengthscales,
        center=sample.units.center,
        scale=sample.units.scale,
        bandwidth=smoothing.bandwidths[0],
        lengthscale_factors=np.ones(table.planes.shape[1]),
        planes=table.planes,
        probability=table.probability,
        density=table.density,
        spread=table.spread,
        calibration_scores=np.zeros(0),
        calibration_cdf=np.zeros(0),
    )

    if options.lengthscale is None:
        branches = replace(
            branches, lengthscale_factors=select_lengthscale_factors(sample, branches)
        )
    bandwidths = table.bandwidths
    if isinstance(options.bandwidth, str):
        bandwidths = _increase_symmetric_bandwidths(sample, branches, bandwidths)

    rng = np.random.default_rng(options.seed)
    folds = np.zeros(len(sample), dtype=np.intp)
    folds[sample.order] = rng.permutation(len(sample.order)) % FOLD_COUNT
    planes, fold_planes = _refit_planes(grid, branches, bandwidths, folds)
    branches = _calibrate_branches(sample, replace(branches, planes=planes), fold_planes, folds)
    return add_point_masses(
        branches, point_masses, data, sample.frame.compute_coordinates(term.predictors)
    )


def _build_search_problem(grid: AnchorGrid, anchor: Floats) -> Problem:
    """Return the local problem at `anchor`, on at most `MAX_SEARCH_ROWS` of its rows."""
    problem, row_indices = grid.build_local_problem(anchor)
    return problem.take(select_spaced_indices(len(row_indices), MAX_SEARCH_ROWS))


def _tabulate_branches(
    problems: list[Problem], linked_modes: list[dict[int, LocalMode]], row_counts: Ints
) -> _BranchTable:
    """Measure each mode on its nearest rows, and sort the branches by decreasing probability.

    Each argument has an entry for each anchor. `row_counts` weights the anchors in that sort.
    """
    shape = (len(linked_modes), 1 + max(max(modes) for modes in linked_modes))
    planes = np.full((*shape, problems[0].design_matrix.shape[1]), np.nan)
    bandwidths = np.full(shape, np.nan)
    probability = np.full(shape, np.nan)
    density = np.full(shape, np.nan)
    spread = np.full(shape, np.nan)
    for anchor, (problem, modes) in enumerate(zip(problems, linked_modes, strict=True)):
        all_residuals = problem.compute_residuals(np.array([mode.plane for mode in modes.values()]))
        nearest_mode = np.abs(all_residuals).argmin(axis=0)
        for index, (branch, mode) in enumerate(modes.items()):
            residuals = all_residuals[index]
            weights = problem.case_weights * (nearest_mode == index) + TINY
            typical_distance = compute_weighted_quantiles(
                np.abs(residuals), weights, [SPREAD_QUANTILE]
            )[0]
            planes[anchor, branch] = mode.plane
            bandwidths[anchor, branch] = mode.bandwidth
            probability[anchor, branch] = weights.sum()
            density[anchor, branch] = estimate_density_at_zero(
                residuals, problem.case_weights, mode.bandwidth / 2
            )
            spread[anchor, branch] = max(typical_distance, MIN_SPREAD * mode.bandwidth)
    order = np.argsort(-row_counts @ np.nan_to_num(probability), kind="stable")
    return _BranchTable(
        planes=planes[:, order],
        bandwidths=bandwidths[:, order],
        probability=probability[:, order],
        density=density[:, order],
        spread=spread[:, order],
    )


def _increase_symmetric_bandwidths(
    sample: Sample, branches: Branches, bandwidths: Floats
) -> Floats:
    """Return `bandwidths`, by anchor and branch, with wider ones for each symmetric branch.

    At a symmetric peak, a wider kernel reduces the variance and adds no smoothing bias.
    """
    bandwidths = bandwidths.copy()
    row_indices = sample.select_subsample_indices(CALIBRATION_ROWS)
    response = sample.response[row_indices]
    weights = sample.weights[row_indices]
    values = branches.interpolate_at(get_points(sample.frame.take(row_indices)))
    residuals = np.nan_to_num(response[:, None] - values.mode, nan=np.inf)
    nearest_branch = np.abs(residuals).argmin(axis=1)
    anchor_modes = branches.planes[..., 0]
    for branch in range(bandwidths.shape[1]):
        mask = nearest_branch == branch
        if not mask.any():
            continue
        standardized = residuals[mask, branch] / values.spread[mask, branch]
        standardized = standardized.clip(-MAX_ABS_RESIDUAL, MAX_ABS_RESIDUAL)
        if abs(np.average(standardized, weights=weights[mask])) < MAX_SYMMETRIC_MEAN:
            separations = np.abs(
                np.delete(anchor_modes, branch, axis=1) - anchor_modes[:, [branch]]
            )
            min_separation = np.fmin.reduce(separations, axis=1, initial=np.inf)
            wide_bandwidths = np.minimum(
                SYMMETRIC_BANDWIDTH * np.nanmedian(branches.spread[:, branch]),
                min_separation / MIN_BRANCH_SEPARATION,
            )
            bandwidths[:, branch] = np.maximum(bandwidths[:, branch], wide_bandwidths)
    return bandwidths


def _refit_planes(
    grid: AnchorGrid, branches: Branches, bandwidths: Floats, folds: Ints
) -> tuple[Floats, Floats]:
    """Refit each plane at its branch's lengthscales and its own bandwidth.

    Returns
    -------
    planes : ndarray of the shape of `Branches.planes`
        The fits to all local rows.
    fold_planes : ndarray with a further leading axis of length `FOLD_COUNT`
        The fits without each fold. `folds` has the fold of each row of the sample.
    """
    planes = branches.planes.copy()
    fold_planes = np.full((FOLD_COUNT, *planes.shape), np.nan)
    for anchor, branch in np.argwhere(np.isfinite(bandwidths)):
        update_progress()
        problem, row_indices = grid.build_local_problem(
            grid.anchors[anchor], lengthscale_factor=branches.lengthscale_factors[branch]
        )
        loss = ModalLoss(bandwidths[anchor, branch])
        start = planes[anchor, branch]
        refitted = solve_irls(problem, loss, start[None]).coef[0]
        # A larger move means that the plane converged to another branch.
        if abs(refitted[0] - start[0]) < MIN_MODE_SEPARATION * loss.scale:
            planes[anchor, branch] = refitted
        fold_planes[:, anchor, branch] = planes[anchor, branch]
        if len(row_indices) < CALIBRATION_ROWS:  # with more, omitting a fold has no visible effect
            is_training = folds[row_indices] != np.arange(FOLD_COUNT)[:, None]
            fold_planes[:, anchor, branch] = solve_irls(
                replace(problem, case_weights=problem.case_weights * is_training),
                loss,
                fold_planes[:, anchor, branch],
                tolerance=FOLD_TOLERANCE,
                max_steps=FOLD_MAX_STEPS,
            ).coef
    return planes, fold_planes


def _calibrate_branches(
    sample: Sample, branches: Branches, fold_planes: Floats, folds: Ints
) -> Branches:
    """Return `branches` with the distribution of held-out rows' distances to the nearest branch."""
    row_indices = sample.select_subsample_indices(CALIBRATION_ROWS)
    distances_in_spreads = np.empty(len(row_indices))
    for fold, planes in enumerate(fold_planes):
        is_held_out = folds[row_indices] == fold
        held_out_indices = row_indices[is_held_out]
        points = get_points(sample.frame.take(held_out_indices))
        values = replace(branches, planes=planes).interpolate_at(points)
        distances = np.abs(sample.response[held_out_indices, None] - values.mode)
        distances_in_spreads[is_held_out] = np.nanmin(distances / values.spread, axis=1)
    order = np.argsort(distances_in_spreads)
    cumulative_weights = np.cumsum(sample.weights[row_indices][order])
    return replace(
        branches,
        calibration_scores=distances_in_spreads[order],
        calibration_cdf=cumulative_weights / cumulative_weights[-1],
    )
