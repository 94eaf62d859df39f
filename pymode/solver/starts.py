"""Starting values for the non-convex modal objective, and the multistart search among them."""

import numpy as np

from pymode.arrays import MAD_TO_SD, Floats, Mask, compute_weighted_quantiles
from pymode.kernels.modal import UNIFORM
from pymode.solver.irls import Problem, project_fitted_values, solve_irls
from pymode.solver.losses import ModalLoss, QuantileLoss
from pymode.solver.uniform_kernel import maximize_inlier_count
from pymode.solver.working_response import WorkingResponse

# The median fit
MIN_RESIDUAL_SCALE = 1e-9
MAX_MEDIAN_ROUNDS = 15
MEDIAN_SCALE_RATIO = 0.8  # rounds continue while each shrinks the residual scale by this factor
MAX_PENALTY_ROUNDS = 4
PENALTY_SCALE_RATIO = 0.7  # the same, for the rounds that match the penalty to the residual scale

# Starting values
START_QUANTILES = (0.08, 0.25, 0.75, 0.92)
QUANTILE_SMOOTHING = 1 / 8  # of the residual scale, over which the check loss is smoothed
ELEMENTAL_FIT_COUNT = 200
MAX_ELEMENTAL_COLUMNS = 8
MAX_START_STEPS = 8

# Annealing
MAX_ANNEALING_STAGES = 6  # each about halves the bandwidth
STAGE_ROUNDING = 0.3  # a remainder under this fraction of a halving gets no stage of its own
MAX_ELEMENTAL_BANDWIDTH_RATIO = 2.5  # elemental fits enter only at stages narrower than this
RETAINED_FIT_COUNT = 3
TRIALS_PER_RETAINED_FIT = 8  # the number of fits that are compared for each distinct one
MIN_FIT_DISTANCE = 0.2  # in bandwidths; two fits that are this close at every row are duplicates

# The final solve
MAX_STEPS = 1800
NEWTON_INTERVAL = 18  # the number of IRLS steps between Newton steps
NEWTON_STEP_LENGTHS = np.array([0.0, 0.1, 0.3, 1.0])
SMOOTH_TOLERANCE = 1e-8
NONSMOOTH_TOLERANCE = 1e-6


def fit_median(
    problem: Problem, start: Floats | None = None, smoothing_fraction: float = 0.5
) -> tuple[Floats, float]:
    """Fit the conditional median; return its coefficients and the robust scale of its residuals.

    The check loss is smoothed over `smoothing_fraction` times that scale. So the fit is repeated,
    with less smoothing, for as long as the scale falls.
    """
    coef = problem.create_zero_coef() if start is None else start[None]
    scale = _estimate_residual_scale(problem, coef[0])
    for _ in range(MAX_MEDIAN_ROUNDS):
        loss = QuantileLoss(smoothing_fraction * scale)
        coef = solve_irls(problem, loss, coef, tolerance=1e-2, max_steps=12).coef
        previous_scale = scale
        scale = _estimate_residual_scale(problem, coef[0])
        if scale > MEDIAN_SCALE_RATIO * previous_scale:
            break
    return coef[0], scale


def linearize_median_fit(problem: Problem, coef: Floats, scale: float) -> WorkingResponse:
    """Linearize a median fit whose residuals have this `scale`, at the rows' mean curvature."""
    fitted = problem.compute_fitted(coef)
    bound = QuantileLoss(scale / 2).compute_bound(problem.standardize_residuals(fitted))
    score_factor, curvature_factor = problem.compute_chain_factors(fitted)
    return WorkingResponse(
        fitted=fitted,
        weights=curvature_factor * (problem.case_weights @ bound.curvature),
        score=score_factor * bound.score,
        relative_scale=problem.compute_linear_scale(fitted),
    )


def _estimate_residual_scale(problem: Problem, coef: Floats) -> float:
    """Return the median absolute residual, scaled to estimate a normal standard deviation."""
    median_size = compute_weighted_quantiles(
        np.abs(problem.compute_residuals(coef)), problem.case_weights, [0.5]
    )[0]
    return max(MAD_TO_SD * float(median_size), MIN_RESIDUAL_SCALE)


def fit_quantile_starts(problem: Problem, median_coef: Floats, scale: float) -> Floats:
    """Return the median fit, then fits of `START_QUANTILES`, which follow branches that it misses.

    `scale` is that of the median fit's residuals. The result has a row for each fit.
    """
    starts = [median_coef]
    fitted = problem.compute_fitted(median_coef)
    shifts = compute_weighted_quantiles(
        problem.compute_residuals(median_coef), problem.case_weights, list(START_QUANTILES)
    )
    # With so little smoothing the IRLS weights are small, so the penalty is reduced to match.
    relaxed_problem = problem.rescale_penalty(noise_ratio=0.5)
    for quantile_level, shift in zip(START_QUANTILES, shifts, strict=True):
        loss = QuantileLoss(QUANTILE_SMOOTHING * scale, quantile_level)
        shifted = fitted[None] + shift * problem.compute_linear_scale(fitted)
        start = project_fitted_values(relaxed_problem, loss, shifted)
        result = solve_irls(relaxed_problem, loss, start, tolerance=3e-2, max_steps=MAX_START_STEPS)
        starts.append(result.coef[0])
    return np.array(starts)


def fit_elemental_starts(problem: Problem, loss: ModalLoss) -> Floats:
    """Return the best few elemental fits, which can find branches that cross each other.

    An elemental fit interpolates as many random rows as there are columns. The result is empty
    unless the model is small and unpenalized.
    """
    row_count, column_count = problem.design_matrix.shape
    if not 0 < column_count <= MAX_ELEMENTAL_COLUMNS or problem.penalty.strength.any():
        return problem.create_zero_coef(0)
    rng = np.random.default_rng(0)
    row_indices = rng.integers(row_count, size=(ELEMENTAL_FIT_COUNT, column_count))
    subset_matrices = problem.design_matrix.toarray()[row_indices]
    linked_response = np.nan_to_num(problem.link(problem.response), posinf=0, neginf=0)
    coef = (np.linalg.pinv(subset_matrices) @ linked_response[row_indices][:, :, None])[:, :, 0]
    return select_best_fits(problem, loss, coef, RETAINED_FIT_COUNT)


def select_best_fits(problem: Problem, loss: ModalLoss, coef: Floats, max_count: int) -> Floats:
    """Return up to `max_count` distinct rows of `coef`, in increasing order of the objective."""
    order = np.argsort(problem.compute_objective(loss, coef), kind="stable")
    sorted_coef = coef[order][: TRIALS_PER_RETAINED_FIT * max_count]
    fitted = problem.compute_fitted(sorted_coef)
    min_distance = MIN_FIT_DISTANCE * loss.scale
    selected: list[int] = []
    for index, curve in enumerate(fitted):
        if all(np.abs(curve - fitted[other]).max() > min_distance for other in selected):
            selected.append(index)
        if len(selected) == max_count:
            break
    return sorted_coef[selected]


def anneal_bandwidth(
    problem: Problem, loss: ModalLoss, starts: Floats, max_bandwidth: float
) -> Floats:
    """Solve at Gaussian bandwidths from `max_bandwidth` down to ``loss.scale``.

    Each stage continues from the best fits of the previous one. The `starts` also enter again at
    every stage, since a wide bandwidth merges all branches into one. Returns the last stage's best
    few fits, in increasing order of the objective.
    """
    max_ratio = max(max_bandwidth / loss.scale, 1.0)
    stage_count = min(int(np.ceil(np.log2(max_ratio) - STAGE_ROUNDING)), MAX_ANNEALING_STAGES)
    best_coef = problem.create_zero_coef(0)
    for ratio in np.geomspace(1.0, max_ratio, stage_count + 1)[::-1]:
        stage_problem = problem.rescale_penalty(ratio)
        stage_loss = ModalLoss(loss.scale * ratio)
        batch = np.vstack([best_coef, starts])
        if ratio < MAX_ELEMENTAL_BANDWIDTH_RATIO:
            batch = np.vstack([batch, fit_elemental_starts(stage_problem, stage_loss)])
        result = solve_irls(
            stage_problem, stage_loss, batch, tolerance=1e-2, max_steps=MAX_START_STEPS
        )
        best_coef = select_best_fits(stage_problem, stage_loss, result.coef, RETAINED_FIT_COUNT)
    return best_coef


def find_local_minima(
    problem: Problem, loss: ModalLoss, is_high_leverage: Mask, start: Floats | None = None
) -> Floats:
    """Return the best few local minima from many starts, in increasing order of the objective.

    Parameters
    ----------
    problem, loss
        The objective to minimize.
    is_high_leverage
        Rows that may bias every other start. One median fit excludes them.
    start
        Coefficients near the data. With a link, they keep the first steps from overshooting.
    """
    gaussian_loss = loss.to_gaussian()
    median_coef = problem.create_zero_coef()[0] if start is None else start
    scale = _estimate_residual_scale(problem, median_coef)
    # The penalty suits the bandwidth. For a median fit it must suit the residual scale.
    for _ in range(MAX_PENALTY_ROUNDS):
        median_problem = problem.rescale_penalty(max(scale / gaussian_loss.scale, 1.0))
        previous_scale = scale
        median_coef, scale = fit_median(median_problem, median_coef)
        if scale > PENALTY_SCALE_RATIO * previous_scale or previous_scale <= gaussian_loss.scale:
            break
    starts = fit_quantile_starts(median_problem, median_coef, scale)
    if start is not None:
        starts = np.vstack([starts, start])
    if is_high_leverage.any():
        central_coef, _ = fit_median(median_problem.take(np.flatnonzero(~is_high_leverage)))
        starts = np.vstack([starts, central_coef])
    annealed_coef = anneal_bandwidth(problem, gaussian_loss, starts, max_bandwidth=2 * scale)
    minima = solve_irls(problem, loss, annealed_coef, tolerance=1e-4, max_steps=60).coef
    return select_best_fits(problem, loss, minima, RETAINED_FIT_COUNT)


def refine_minimum(problem: Problem, loss: ModalLoss, start: Floats) -> tuple[Floats, bool]:
    """Solve one fit to full precision; return its coefficients and whether it converged."""
    coef = start[None]
    is_smooth = problem.penalty.power > 1 and loss.kernel.is_smooth
    tolerance = SMOOTH_TOLERANCE if is_smooth else NONSMOOTH_TOLERANCE
    for _ in range(MAX_STEPS // NEWTON_INTERVAL):
        coef, converged = solve_irls(problem, loss, coef, tolerance, max_steps=NEWTON_INTERVAL)
        if converged[0]:
            break
        if is_smooth:  # IRLS is slow at narrow bandwidths, so try a damped Newton step
            bound = problem.compute_bound(loss, problem.compute_fitted(coef[0]))
            direction = problem.penalty.compute_newton_direction(
                problem.design_matrix, bound, coef[0]
            )
            trials = coef + NEWTON_STEP_LENGTHS[:, None] * direction
            best_index = np.argmin([problem.compute_objective(loss, trial) for trial in trials])
            coef = trials[[best_index]]
    if loss.kernel is UNIFORM:
        return maximize_inlier_count(problem, loss, coef[0])
    return coef[0], bool(converged[0])
