"""Censored, bounded, heaped and discrete responses, whose latent mode is ``10 + 4 x``.

Parts: measure_coverage, and compare_with_survreg, which needs R with survival.
"""

import numpy as np
import pandas as pd
from common import (
    compute_rms,
    get_seeds,
    is_covered,
    parse_arguments,
    print_table,
    run_in_parallel,
    run_parts,
    run_r,
)
from random_problems import find_true_peak, make_contaminated_normal
from scipy import stats

from pymode import modereg

ROW_COUNT = 1_000
GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 10)})
PARAMS = pd.Series({"Intercept": 10.0, "x": 4.0})
NOISES = {
    "normal": stats.norm(),
    "skewed": stats.gamma(4, scale=0.55),
    "contaminated": make_contaminated_normal(mean=5, sd=4, fraction=0.15),
}
LATENT_MODES = {name: find_true_peak(distribution).mode for name, distribution in NOISES.items()}


def apply_right_censoring(y, x, rng):
    limit = 8 + rng.exponential(10, len(y))
    return {"y": np.minimum(y, limit), "event": y <= limit}


def apply_left_censoring(y, x, rng):
    limit = rng.choice([10.0, 11.0, 12.0], len(y))
    return {"y": np.maximum(y, limit), "event": y > limit}


def apply_interval_censoring(y, x, rng):
    spacing = rng.uniform(1, 3, len(y))
    offset = spacing * rng.random(len(y))
    lower = offset + spacing * np.floor((y - offset) / spacing)
    is_beyond = lower > 14
    first_beyond = offset + spacing * np.ceil((14 - offset) / spacing)
    return {
        "lower": np.where(is_beyond, first_beyond, lower),
        "upper": np.where(is_beyond, np.nan, lower + spacing),
    }


def apply_left_truncation(y, x, rng):
    entry = rng.uniform(6, 13, len(y))
    time = np.minimum(y, entry + rng.exponential(10, len(y)))
    return {"entry": entry, "y": np.where(y > entry, time, np.nan), "event": y == time}


def add_point_masses(y, x, rng):
    step = rng.choice([2.0, 0.1], len(y), p=[0.3, 0.7])
    return {"y": (np.rint(y / step) * step).round(1)}


# The left side of each formula, and a function from the latent response to its columns.
KINDS = {
    "right-censored": ("Surv(y, event)", apply_right_censoring),
    "end of follow-up": (
        "Surv(y, event)",
        lambda y, x, rng: {"y": y.clip(max=13), "event": y < 13},
    ),
    "left-censored": ("Surv(y, event, type='left')", apply_left_censoring),
    "interval-censored": ("Surv(lower, upper, type='interval2')", apply_interval_censoring),
    "delayed entry": ("Surv(entry, y, event)", apply_left_truncation),
    "floor": ("y", lambda y, x, rng: {"y": y.clip(11.5)}),
    "floor and cap": ("y", lambda y, x, rng: {"y": y.clip(10.5, 13.5)}),
    "zero-inflated": ("y", lambda y, x, rng: {"y": y * (rng.random(len(y)) > 0.6 - 0.5 * x)}),
    "heaped": ("y", add_point_masses),
    "rounded": ("y", lambda y, x, rng: {"y": 2 * np.rint(y / 2)}),
    "rating": ("y", lambda y, x, rng: {"y": np.rint(y).clip(10, 14)}),
}
SURVREG_RESPONSES = {
    "right-censored": "Surv(y, event == 'True')",
    "end of follow-up": "Surv(y, event == 'True')",
    "left-censored": "Surv(y, event == 'True', type='left')",
    "interval-censored": "Surv(lower, upper, type='interval2')",
    "floor": "Surv(y, y > 11.5, type='left')",
    "rounded": "Surv(y - 1, y + 1, type='interval2')",
}


def draw_rows(kind, noise, x, rng):
    latent = 10 + 4 * x + NOISES[noise].rvs(len(x), random_state=rng) - LATENT_MODES[noise]
    _, make_columns = KINDS[kind]
    return pd.DataFrame({"x": x, **make_columns(latent, x, rng)})


def draw_sample(kind, noise, seed):
    rng = np.random.default_rng(seed)
    return draw_rows(kind, noise, rng.random(ROW_COUNT), rng)


def find_discrete_modes(kind, noise):
    """Return the most frequent value of a discrete response at each x of `GRID`, by simulation."""
    rng = np.random.default_rng(0)
    samples = (draw_rows(kind, noise, np.full(200_000, x), rng) for x in GRID.x)
    return np.array([sample.y.mode()[0] for sample in samples])


def fit_sample(kind, noise, discrete_modes, seed):
    response, _ = KINDS[kind]
    result = modereg(f"{response} ~ x", draw_sample(kind, noise, seed))
    which = "linear" if discrete_modes is None else "mode"
    expected = 10 + 4 * GRID.x if discrete_modes is None else discrete_modes
    band = result.predict(GRID, "confidence", which=which)
    return dict(is_covered(result.conf_int(), PARAMS)) | {
        "mode": is_covered(band, expected).mean(),
        "slope": result.params["x"],
        "std_error": result.bse["x"],
        "converged": result.converged,
    }


def measure_coverage(args):
    table = {}
    for kind in args.kinds:
        for noise in args.noises:
            discrete_modes = (
                find_discrete_modes(kind, noise) if kind in ("rounded", "rating") else None
            )
            fits = run_in_parallel(fit_sample, get_seeds(args), kind, noise, discrete_modes)
            error = compute_rms(fits.slope - PARAMS["x"])
            table[f"{kind}, {noise}"] = {
                **fits[["Intercept", "x", "mode", "converged"]].mean(),
                "slope error": error,
                "std_error / error": fits.std_error.mean() / error,
            }
    print_table("coverage", table)


def compare_with_survreg(args):
    table = {}
    for kind, response in SURVREG_RESPONSES.items():
        data = pd.concat(
            draw_sample(kind, "normal", seed).assign(seed=seed) for seed in get_seeds(args)
        )
        code = (
            "library(survival); out <- data.frame(slope=sapply(split(d, d$seed), function(part) "
            f"coef(survreg({response} ~ x, part, dist='gaussian'))[2]))"
        )
        slopes = run_in_parallel(fit_sample, get_seeds(args), kind, "normal", None).slope
        error = compute_rms(slopes - PARAMS["x"])
        peer_error = compute_rms(run_r(code, data).slope - PARAMS["x"])
        table[kind] = {"error": error, "survreg": peer_error, "ratio": error / peer_error}
    print_table("slope, under normal noise", table)


def main():
    args = parse_arguments(__doc__, sample_count=100, kinds=list(KINDS), noises=list(NOISES))
    parts = {"measure_coverage": measure_coverage, "compare_with_survreg": compare_with_survreg}
    run_parts(args, parts)


if __name__ == "__main__":
    main()
