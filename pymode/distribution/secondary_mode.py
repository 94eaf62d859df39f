"""The mode of the background, and its height relative to that of the peak."""

import numpy as np
from scipy.special import expit, log_expit, logit

from pymode.arrays import TINY, Floats
from pymode.control import CONTROL
from pymode.distribution.background import DEGREES_OF_FREEDOM
from pymode.distribution.conditional import MAX_ABS_LOGIT, ConditionalDistribution

ANTIMODE_FRACTIONS = np.array([0.35, 0.5, 0.65, 0.8])  # of the distance between the modes
MIN_LOG_RATIO = 0.01  # under it Wald's statistic equals the deviance, which loses precision


def locate_secondary_mode(distribution: ConditionalDistribution) -> tuple[Floats, Floats]:
    """Return the background's mode in the density of y, as a standardized residual.

    Returns
    -------
    location : ndarray
        The mode.
    log_ratio : ndarray
        The log of the density of y there over `Control.tie_ratio` times that at u = 0. It is -inf
        where the mode is within one peak scale of 0, or is lower with no antimode before it.
    """
    shape = distribution.shape
    background = distribution.background
    # One Newton step from the center of the t allows for the Jacobian of the link.
    curvature = (DEGREES_OF_FREEDOM + 1) / DEGREES_OF_FREEDOM
    step = (shape.link_slope * background.scale / curvature).clip(-1, 1)
    location = background.location - background.scale * step

    height = distribution.compute_response_density(location)
    # A t that is fitted to a normal mode is 16% too high, so a tie goes to the peak.
    log_ratio = np.log(height / distribution.compute_response_density(0.0) / CONTROL.tie_ratio)
    # The Jacobian of a link can make a few low outliers denser than all other rows.
    log_ratio = np.minimum(log_ratio, shape.logit_weight - logit(CONTROL.min_branch_share))
    intermediate_heights = [
        distribution.compute_response_density(fraction * location)
        for fraction in ANTIMODE_FRACTIONS
    ]
    min_height = np.min(intermediate_heights, axis=0)
    is_mode = (np.abs(location) > 1) & ((min_height < height) | (log_ratio > 0))
    return location, np.where(is_mode, log_ratio, -np.inf)


def adjust_logit_error(log_odds: Floats, log_ratio: Floats, error: Floats) -> Floats:
    """Return the error with which Wald's statistic for `log_ratio` equals the likelihood ratio's.

    The Wald `error` of fitted `log_odds` grows without bound as their probability tends to 0 or 1
    (Hauck and Donner 1977). It implies a binomial sample size, at which the deviance is taken
    from the probability that has the log odds ``log_odds - log_ratio``.
    """
    log_odds = log_odds.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
    distance = np.copysign(np.abs(log_ratio).clip(MIN_LOG_RATIO, MAX_ABS_LOGIT), log_ratio)
    # The Kullback-Leibler divergence between the two Bernoulli distributions.
    divergence = sum(
        expit(sign * log_odds)
        * (log_expit(sign * log_odds) - log_expit(sign * (log_odds - distance)))
        for sign in (1, -1)
    )
    variance = expit(log_odds) * expit(-log_odds)
    return error * np.sqrt(variance * distance**2 / (2 * np.maximum(divergence, TINY)))
