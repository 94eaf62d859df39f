"""The hyperparameters of `SplineSmooth`: their layout, their prior, and their optimizer.

They form one vector: the log lengthscale on the unit scale, the log of the linear part's relative
prior standard deviation, and then the cosine coefficients of the log amplitude.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.control import CONTROL

LOG_LENGTHSCALE = 0
LOG_LINEAR_SD = 1
AMPLITUDE = slice(2, None)

VAGUE_PRIOR_SD = 5.0  # of a log hyperparameter
AMPLITUDE_PRIOR_SCALE = 0.07  # the norm of the amplitude coefficients below which the prior is flat
MAX_NEWTON_STEPS = 3
MAX_STEP_TRIALS = 4  # the full step, and then halved ones
MIN_IMPROVEMENT = 0.02  # in the log posterior, for another Newton step to be taken


class Hyperprior(NamedTuple):
    """A log prior density up to a constant, its gradient, and a diagonal bound on its curvature."""

    log_density: float
    gradient: Floats
    precision: Floats


def evaluate_hyperprior(hyperparameters: Floats, is_free: Mask) -> Hyperprior:
    """Evaluate the prior of the `hyperparameters` that are marked in `is_free`.

    They are independent normal, times ``(1 + |a|^2 / AMPLITUDE_PRIOR_SCALE^2)^(-c / 2)``, where a
    are the amplitude coefficients and c is `Control.amplitude_penalty_weight`. That factor is
    sharply peaked and heavy-tailed, so the amplitude stays constant unless there is clear evidence
    against that.
    """
    mean = np.zeros(len(hyperparameters))
    mean[LOG_LENGTHSCALE] = np.log(CONTROL.lengthscale_prior_median)
    sd = np.ones(len(hyperparameters))
    sd[LOG_LENGTHSCALE] = CONTROL.log_lengthscale_prior_sd
    sd[LOG_LINEAR_SD] = VAGUE_PRIOR_SD
    deviation = hyperparameters - mean
    precision = is_free / sd**2
    normal_log_density = -0.5 * float(precision @ deviation**2)

    amplitude_norm = np.linalg.norm((hyperparameters * is_free)[AMPLITUDE])
    smoothed_norm = float(np.hypot(amplitude_norm, AMPLITUDE_PRIOR_SCALE))
    amplitude_penalty = CONTROL.amplitude_penalty_weight * np.log(
        smoothed_norm / AMPLITUDE_PRIOR_SCALE
    )
    precision[AMPLITUDE] += CONTROL.amplitude_penalty_weight / smoothed_norm**2
    return Hyperprior(
        log_density=normal_log_density - amplitude_penalty,
        gradient=-precision * deviation,
        precision=precision,
    )


def maximize_posterior(evaluate: Callable[[Floats], tuple[float, Floats]], start: Floats) -> Floats:
    """Return the point after a few Newton steps from `start`, each halved until it improves.

    `evaluate` returns the log posterior at a point, and the Newton step from that point.
    """
    point = start
    log_posterior, step = evaluate(point)
    for _ in range(MAX_NEWTON_STEPS):
        previous_log_posterior = log_posterior
        for step_size in 0.5 ** np.arange(MAX_STEP_TRIALS):
            trial_point = point + step_size * step
            trial_log_posterior, trial_step = evaluate(trial_point)
            if trial_log_posterior > log_posterior:
                point = trial_point
                log_posterior = trial_log_posterior
                step = trial_step
                break
        if log_posterior < previous_log_posterior + MIN_IMPROVEMENT:
            break
    return point
