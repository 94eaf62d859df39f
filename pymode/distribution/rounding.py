"""The Fisher information that is left in a window of the residuals, after any rounding."""

import numpy as np

from pymode.arrays import Floats, Ints, iter_chunks
from pymode.distribution.background import Background
from pymode.distribution.conditional import (
    INFORMATION_RESOLUTION,
    ConditionalDistribution,
    Parameter,
    Shape,
)
from pymode.distribution.grouping import RowGroups

# Cuts between cells that keep over 99% of a normal peak's information for location.
PEAK_CUTS = 2.0 * np.sinh(np.linspace(-2.2, 2.2, 33))
BACKGROUND_CUTS = np.array([-12, -4, -1.8, -0.8, 0, 0.8, 1.8, 4, 12])  # in background scales
MAX_ABS_CUT = 1e3  # in peak scales
MIN_STEP = 0.1  # in peak scales; finer rounding loses under 0.1% of the information
CUT_RESOLUTION = 0.15  # of the arcsinh of a window's end, and of the log of a step
PHASE_RESOLUTION = 0.125  # in steps
MIN_PROBABILITY = 1e-12  # differences of a distribution function have about 4 digits left there
MAX_CHUNK_CELLS = 2**15


def compute_window_information(
    shape: Shape, window: Floats, step: Floats, origin: Floats, weights: Floats
) -> tuple[Floats, Ints]:
    """Return the covariance of the scores, given that the residual lies in a window.

    The window is cut into cells with probabilities p and gradients g. With P and G their sums, the
    covariance is ``sum(g g' / p) / P - G G' / P^2``. Similar rows share one.

    Parameters
    ----------
    shape
        The distribution at each of n rows.
    window : ndarray of shape (2, n)
        The ends of the window, as standardized residuals.
    step, origin : ndarray of shape (n,)
        Residuals are rounded to cells that start at `origin` plus multiples of `step`.
    weights
        The rows' weights in the mean of their group.

    Returns
    -------
    information : ndarray of shape (groups, len(Parameter), len(Parameter))
        The covariance for each group of similar rows.
    group_indices : ndarray of shape (n,)
        The group of each row.
    """
    arcsinh_window = np.arcsinh(window.clip(-MAX_ABS_CUT, MAX_ABS_CUT))
    step = step.clip(MIN_STEP, MAX_ABS_CUT)
    # The cuts' position matters only if the step exceeds the peak scale.
    phase = np.where(step > 1, origin.clip(-MAX_ABS_CUT, MAX_ABS_CUT) / step % 1, 0.0)
    log_step = np.log(step)
    keys = [
        *shape.round_to(INFORMATION_RESOLUTION),
        *np.rint(np.vstack([arcsinh_window, log_step]) / CUT_RESOLUTION),
        np.floor(phase / PHASE_RESOLUTION),
    ]
    groups = RowGroups.from_keys(keys, weights)
    group_shapes = shape.average_groups(groups)
    group_windows = np.sinh(np.hstack([groups.average_values(end) for end in arcsinh_window]))
    group_steps = np.exp(groups.average_values(log_step))
    group_phases = groups.average_values(phase)

    information = np.empty((len(group_windows), len(Parameter), len(Parameter)))
    for chunk in iter_chunks(len(information), len(PEAK_CUTS), MAX_CHUNK_CELLS):
        distribution = ConditionalDistribution(group_shapes.take(chunk))
        cuts = _choose_cuts(
            distribution.background,
            ends=group_windows[chunk],
            step=group_steps[chunk],
            phase=group_phases[chunk],
        )
        cells = distribution.evaluate_cumulative(cuts).compute_differences(axis=-1)
        probabilities = cells.value + MIN_PROBABILITY
        scores = cells.gradient / probabilities
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        scores -= (scores * probabilities).sum(axis=2, keepdims=True)
        weighted_scores = (scores * np.sqrt(probabilities)).transpose(1, 0, 2)
        information[chunk] = weighted_scores @ weighted_scores.mT
    return information, np.broadcast_to(groups.indices, weights.shape)


def _choose_cuts(background: Background, ends: Floats, step: Floats, phase: Floats) -> Floats:
    """Return increasing cuts between `ends`, (groups, 2), that resolve the peak and the background.

    Each inner cut is rounded to ``step * (k + phase)`` for an integer k.
    """
    zeros = np.zeros((len(ends), 1))
    cuts = np.hstack(
        [zeros + PEAK_CUTS, zeros + background.location + background.scale * BACKGROUND_CUTS]
    )
    cuts = step * (np.rint(cuts / step - phase) + phase)
    return np.sort(np.hstack([ends, cuts.clip(ends[:, :1], ends[:, 1:])]), axis=1)
