"""The speed-flow data, and generators of data whose mode is known."""

from importlib.resources import files

import numpy as np
import pandas as pd
lazy from scipy.signal import lfilter
lazy from scipy.special import ndtr

from pymode.options import require_count

__all__ = ["load_speed_flow", "make_markov", "make_paper_example"]


def load_speed_flow(lane: int = 2) -> pd.DataFrame:
    """Load speed and flow on one lane of a Californian freeway.

    Parameters
    ----------
    lane : {2, 3}
        The lane of the freeway.

    Returns
    -------
    DataFrame
        1,318 rows in time order, 30 seconds apart. ``flow`` is in vehicles per lane per hour, and
        ``speed`` in miles per hour.

    Notes
    -----
    Collected on I-880 in 1993 by Petty, Noeimi, Sanwal, Rydzewski, Skabardonis, Varaiya and
    Al-Deek (1996, Transportation Research Part C 4, 71-85), by courtesy of California PATH,
    University of California, Berkeley. Taken unchanged from the R package hdrcde 3.5.0 (GPL-3).
    """
    if lane not in (2, 3):
        raise ValueError(f"lane must be 2 or 3, not {lane!r}.")
    with files(__name__).joinpath(f"lane{int(lane)}.csv").open("rb") as file:
        return pd.read_csv(file)


def make_paper_example(n: int = 600, seed: int = 0) -> pd.DataFrame:
    """Draw the example in eq. 5.3 of the statistical learning paper.

    ``y = 2 sin(pi x) + (1 + 2x) e``, where x is uniform and e is an equal mixture of
    ``N(-1, 4^2)`` and ``N(1, 0.1^2)``.

    Parameters
    ----------
    n : int
        The number of rows.
    seed : int
        The seed of the random number generator.

    Returns
    -------
    DataFrame
        ``x`` and ``y``, with the true conditional ``mode`` and ``mean``.
    """
    require_count("n", n, 1)
    rng = np.random.default_rng(seed)
    x = rng.random(n)
    is_broad_component = rng.random(n) < 0.5
    noise = np.where(is_broad_component, rng.normal(-1, 4, n), rng.normal(1, 0.1, n))
    mean = 2 * np.sin(np.pi * x)
    scale = 1 + 2 * x
    # The noise has mean 0, and its mode is that of the narrow component, 1.
    return pd.DataFrame({"x": x, "y": mean + scale * noise, "mode": mean + scale, "mean": mean})


def make_markov(n: int = 1000, gap: float = 0.2, seed: int = 0) -> pd.DataFrame:
    """Draw a regression whose rows form a Markov chain with a chosen absolute spectral gap.

    The predictor and the noise are monotone functions of two independent AR(1) series with
    coefficient ``1 - gap``. x is uniform, and ``y = sin(2 pi x) + e``, where e is lognormal,
    shifted so that its mode is 0.

    Parameters
    ----------
    n : int
        The number of rows.
    gap : float
        The absolute spectral gap, in (0, 1]; 1 gives independent rows.
    seed : int
        The seed of the random number generator.

    Returns
    -------
    DataFrame
        ``time``, ``x`` and ``y``, with the true conditional ``mode``.
    """
    require_count("n", n, 1)
    if not 0 < gap <= 1:
        raise ValueError(f"gap must be above 0 and at most 1, not {gap!r}.")
    innovations = np.random.default_rng(seed).standard_normal((2, n))
    # Each series is then stationary from its first value, with unit variance.
    innovations[:, 1:] *= np.sqrt(gap * (2 - gap))
    latent_x, latent_noise = lfilter([1.0], [1.0, gap - 1], innovations)
    x = ndtr(latent_x)
    mode = np.sin(2 * np.pi * x)
    log_sd = 0.5
    noise = np.exp(log_sd * latent_noise) - np.exp(-(log_sd**2))
    return pd.DataFrame({"time": np.arange(n), "x": x, "y": mode + noise, "mode": mode})
