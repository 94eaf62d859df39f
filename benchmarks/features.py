"""Links and terms: their coverage, their tests under the null, and their error beside mgcv's.

Each feature's mode is known. Its formula gets one more term that has no effect, which is tested.
Parts: intervals, mgcv, lognormal, outcomes.
"""

from collections.abc import Callable
from typing import NamedTuple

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
from scipy import special

from pymode import modereg

ROW_COUNT = 1000
CHECKED_ROW_COUNT = 200
LEVEL_COUNTS = {"g": 40, "unit": ROW_COUNT // 5, "site": 8, "other": 20}
PREDICTION_LEVELS = (95, 80)


def draw_noise_with_outliers(rng, size):
    return np.where(rng.random(size) < 0.2, rng.uniform(5, 15, size), rng.normal(size=size))


# Each has mode 0, and a peak scale of about 1.
NOISES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: (rng.gamma(3, size=size) - 2) / 1.45,
    "outliers": draw_noise_with_outliers,
}


class Feature(NamedTuple):
    """A model, and a population for which it is correct.

    Attributes
    ----------
    terms, mgcv_terms
        The right side of the formula; for mgcv, with any further arguments of ``gam``.
    mode
        The true mode, as a function of the data.
    null_term
        An extra term that has no effect.
    noise_scale
        The noise's scale, as a function of the mode.
    """

    terms: str
    mode: Callable
    mgcv_terms: str
    null_term: str = "w"
    link: str = "identity"
    noise_scale: Callable = lambda mode: 0.3


def compute_daily_cycle(data):
    angle = 2 * np.pi * data.hour / 24
    return np.sin(angle) + 0.5 * np.exp(2 * np.cos(angle - 4) - 1)


def compute_exponential_mode(data):
    return np.exp(1.5 + data.x + 0.4 * np.sin(6 * data.z))


def compute_additive_mode(data):
    return np.sin(5 * data.x) + 2 * data.z**2


def compute_interaction_mode(data):
    return compute_additive_mode(data) + np.sin(4 * data.x) * np.cos(3 * data.z)


MGCV_LOG_FAMILY = "family=gaussian(link='log')"
FEATURES = {
    "log, even noise": Feature(
        terms="x + s(z)",
        mode=compute_exponential_mode,
        mgcv_terms=f"x + s(z), {MGCV_LOG_FAMILY}",
        link="log",
        noise_scale=lambda mode: 0.5,
    ),
    "log, noise in proportion": Feature(
        terms="x + s(z)",
        mode=compute_exponential_mode,
        mgcv_terms=f"x + s(z), {MGCV_LOG_FAMILY}",
        link="log",
        noise_scale=lambda mode: 0.18 * mode,
    ),
    "log, offset": Feature(
        terms="x + offset(log(exposure))",
        mode=lambda data: data.exposure * np.exp(1 + data.x),
        mgcv_terms=f"x + offset(log(exposure)), {MGCV_LOG_FAMILY}",
        link="log",
        noise_scale=lambda mode: 0.15 * mode,
    ),
    "logit": Feature(
        terms="x + s(z)",
        mode=lambda data: special.expit(2 * data.x - 1.5 + 0.5 * np.sin(6 * data.z)),
        mgcv_terms="x + s(z), family=gaussian(link='logit')",
        link="logit",
        noise_scale=lambda mode: 0.08 * mode * (1 - mode),
    ),
    "periodic": Feature(
        terms="s(hour, period=24)",
        mode=compute_daily_cycle,
        mgcv_terms="s(hour, bs='cc', k=20), knots=list(hour=c(0, 24))",
        null_term="s(u, period=1)",
    ),
    "increasing": Feature(
        terms="s(x, shape='increasing')",
        mode=lambda data: np.tanh(10 * data.x - 6),
        mgcv_terms="s(x, k=20)",
        null_term="s(u, shape='increasing')",
    ),
    "convex": Feature(
        terms="s(x, shape='convex')",
        mode=lambda data: np.logaddexp(0, 12 * data.x - 6) / 3,
        mgcv_terms="s(x)",
        null_term="s(u, shape='convex')",
    ),
    "k": Feature(
        terms="s(x, k=6)",
        mode=lambda data: np.sin(4 * data.x),
        mgcv_terms="s(x, k=6)",
        null_term="s(u, k=6)",
    ),
    "te": Feature(
        terms="te(x, z)",
        mode=compute_interaction_mode,
        mgcv_terms="te(x, z)",
        null_term="te(u, v)",
    ),
    "ti": Feature(
        terms="s(x) + s(z) + ti(x, z)",
        mode=compute_interaction_mode,
        mgcv_terms="s(x) + s(z) + ti(x, z)",
    ),
    "ti, no interaction": Feature(
        terms="s(x) + s(z)",
        mode=compute_additive_mode,
        mgcv_terms="s(x) + s(z)",
        null_term="ti(x, z)",
    ),
    "random intercepts": Feature(
        terms="x + (1 | g)",
        mode=lambda data: data.x + data.shift_g,
        mgcv_terms="x + s(g, bs='re')",
        null_term="between",
    ),
    "random slopes": Feature(
        terms="x + (1 + x | g)",
        mode=lambda data: data.x * (1 + data.slope_g) + data.shift_g,
        mgcv_terms="x + s(g, bs='re') + s(x, g, bs='re')",
        null_term="x:between",
    ),
    "random, 5 rows a level": Feature(
        terms="x + (1 | unit)",
        mode=lambda data: data.x + data.shift_unit,
        mgcv_terms="x + s(unit, bs='re')",
        null_term="(1 | other)",
    ),
    "random, 8 levels": Feature(
        terms="x + (1 | site)",
        mode=lambda data: data.x + data.shift_site,
        mgcv_terms="x + s(site, bs='re')",
        null_term="between_site",
    ),
    "fixed effects": Feature(
        terms="x | g",
        mode=lambda data: data.x + data.shift_g,
        mgcv_terms="x + g",
    ),
}


def draw_sample(name, noise, seed):
    feature = FEATURES[name]
    rng = np.random.default_rng([seed, 13])
    data = pd.DataFrame({column: rng.random(ROW_COUNT) for column in "xzuvw"})
    data["z"] = 0.75 * data.z + 0.25 * data.x
    data["hour"] = 24 * rng.random(ROW_COUNT)
    data["exposure"] = rng.uniform(1, 4, ROW_COUNT)
    for factor, level_count in LEVEL_COUNTS.items():
        data[factor] = rng.integers(level_count, size=ROW_COUNT)
        intercepts, slopes = rng.normal(0, 0.5, (2, level_count))
        data[f"shift_{factor}"] = intercepts[data[factor]]
        data[f"slope_{factor}"] = slopes[data[factor]]
    # Predictors that are constant within each level.
    data["between"] = rng.random(LEVEL_COUNTS["g"])[data.g]
    data["between_site"] = rng.random(LEVEL_COUNTS["site"])[data.site]
    mode = feature.mode(data)
    errors = feature.noise_scale(mode) * NOISES[noise](rng, ROW_COUNT)
    return data.assign(mode=mode, y=mode + errors)


def select_features(args):
    return [name for name in FEATURES if not args.features or name in args.features]


def score_intervals(name, noise, seed):
    feature = FEATURES[name]
    data = draw_sample(name, noise, seed)
    result = modereg(f"y ~ {feature.terms}", data, link=feature.link)
    tests = modereg(f"y ~ {feature.null_term} + {feature.terms}", data, link=feature.link).tidy()
    null_test = tests[~tests.term.isin(result.tidy().term)]
    checked = data[:CHECKED_ROW_COUNT]
    return {
        "covers": is_covered(result.predict(checked, "confidence"), checked["mode"]).mean(),
        "rejects": null_test.p_value.item() < 0.05,
    }


def measure_intervals(args):
    table = {}
    for name in select_features(args):
        rates = {
            noise: run_in_parallel(score_intervals, get_seeds(args), name, noise).mean()
            for noise in NOISES
        }
        table[name] = {
            f"{noise}: {metric}": rates[noise][metric]
            for metric in ("covers", "rejects")
            for noise in NOISES
        }
    print_table("feature", table)


def score_squared_error(name, noise, seed):
    feature = FEATURES[name]
    data = draw_sample(name, noise, seed)
    fitted = modereg(f"y ~ {feature.terms}", data, link=feature.link).fittedvalues
    return {"squared_error": np.mean((fitted - data["mode"]) ** 2)}


def compute_mgcv_squared_errors(name, noise, seeds):
    samples = pd.concat([draw_sample(name, noise, seed).assign(seed=seed) for seed in seeds])
    code = (
        "library(mgcv); for (v in c('g', 'unit', 'site')) d[[v]] <- factor(d[[v]]); "
        "out <- data.frame(error=sapply(split(d, d$seed), function(s) mean((s$mode - fitted("
        f"gam(y ~ {FEATURES[name].mgcv_terms}, data=s, method='REML')))^2)))"
    )
    return run_r(code, samples).error


def compare_with_mgcv(args):
    seeds = get_seeds(args)
    table = {}
    for name in select_features(args):
        table[name] = {}
        for noise in ("normal", "outliers"):
            mse = run_in_parallel(score_squared_error, seeds, name, noise).squared_error.mean()
            mgcv_mse = compute_mgcv_squared_errors(name, noise, seeds).mean()
            table[name][f"{noise}: error over mgcv's"] = np.sqrt(mse / mgcv_mse)
    print_table("feature", table)


def draw_heteroscedastic_lognormal(rng, x):
    sd = 0.3 * np.exp(x)
    return rng.lognormal(sd**2, sd)


# Each draws positive noise whose mode is 1.
MULTIPLICATIVE_NOISES = {
    "lognormal, sd 0.3": lambda rng, x: rng.lognormal(0.09, 0.3, len(x)),
    "lognormal, sd 0.6": lambda rng, x: rng.lognormal(0.36, 0.6, len(x)),
    "lognormal, sd 1": lambda rng, x: rng.lognormal(1, 1, len(x)),
    "lognormal, sd 0.3 to 0.8": draw_heteroscedastic_lognormal,
    "gamma, shape 2": lambda rng, x: rng.gamma(2, 1, len(x)),
    "gamma, shape 5": lambda rng, x: rng.gamma(5, 0.25, len(x)),
}


def score_log_link(noise, seed):
    """Return the errors and coverage of the two coefficients, which both equal 1."""
    rng = np.random.default_rng([seed, 14])
    x = rng.random(2000)
    y = np.exp(1 + x) * MULTIPLICATIVE_NOISES[noise](rng, x)
    result = modereg("y ~ x", {"x": x, "y": y}, link="log")
    covered = is_covered(result.conf_int(), 1.0)
    return {
        "slope": result.params["x"] - 1,
        "least squares": np.polyfit(x, np.log(y), 1)[0] - 1,
        "intercept": result.params["Intercept"] - 1,
        "slope covered": covered["x"],
        "intercept covered": covered["Intercept"],
    }


def measure_log_link(args):
    table = {}
    for noise in MULTIPLICATIVE_NOISES:
        scores = run_in_parallel(score_log_link, get_seeds(args), noise)
        slope_ratio = compute_rms(scores["slope"]) / compute_rms(scores["least squares"])
        table[noise] = {
            "slope's error over least squares'": slope_ratio,
            "intercept's bias": scores["intercept"].mean(),
            "intercept's error": compute_rms(scores["intercept"]),
            **scores.filter(like="covered").mean(),
        }
    print_table("noise", table)


def draw_gamma(rng, shape):
    """Return gamma noise with mode 0 and variance 1, for an array of shape parameters."""
    return (rng.gamma(shape) - shape + 1) / np.sqrt(shape)


# By what depends on the numeric predictor x or the boolean predictor b.
CHANGING_NOISES = {
    "nothing": lambda rng, x, b: draw_gamma(rng, np.full_like(x, 3)),
    "spread, with x and the group": lambda rng, x, b: (
        np.exp(2 * x + b) * draw_gamma(rng, np.full_like(x, 3))
    ),
    "skew, with x": lambda rng, x, b: draw_gamma(rng, 1.5 * np.exp(3 * x)),
    "skew, opposite in the groups": lambda rng, x, b: (
        (2 * b - 1) * draw_gamma(rng, np.full_like(x, 2))
    ),
    "tails, with x": lambda rng, x, b: rng.standard_t(1.5 * np.exp(3 * x)),
    "outliers, in one group": lambda rng, x, b: np.where(
        b, draw_noise_with_outliers(rng, len(x)), rng.normal(size=len(x))
    ),
}


def score_prediction_intervals(noise, seed):
    """Return the coverage of new rows within each third of x, and within each value of b."""
    row_count = 8000
    training_count = 2000
    rng = np.random.default_rng([seed, 15])
    x = rng.random(row_count)
    b = rng.random(row_count) < 0.5
    y = np.sin(5 * x) + b + 0.3 * CHANGING_NOISES[noise](rng, x, b)
    data = pd.DataFrame({"x": x, "b": b, "y": y})
    result = modereg("y ~ s(x) + b", data[:training_count])
    new_data = data[training_count:]
    strata = {"x": (3 * new_data.x).astype(int), "b": new_data.b}
    scores = {}
    for level in PREDICTION_LEVELS:
        intervals = result.predict(new_data, "prediction", alpha=1 - level / 100)
        covered = is_covered(intervals, new_data.y)
        for name, labels in strata.items():
            for label, coverage in covered.groupby(labels).mean().items():
                scores[f"{level} {name}={label}"] = coverage
    return scores


def measure_prediction_intervals(args):
    table = {}
    for noise in CHANGING_NOISES:
        coverage = run_in_parallel(score_prediction_intervals, get_seeds(args), noise).mean()
        table[noise] = {}
        for level in PREDICTION_LEVELS:
            by_stratum = coverage.filter(regex=f"^{level}")
            table[noise][f"{level}%, least"] = by_stratum.min()
            table[noise][f"{level}%, most"] = by_stratum.max()
    print_table("what changes", table)


def main():
    parts = {
        "intervals": measure_intervals,
        "mgcv": compare_with_mgcv,
        "lognormal": measure_log_link,
        "outcomes": measure_prediction_intervals,
    }
    run_parts(parse_arguments(__doc__, sample_count=200, features=[]), parts)


if __name__ == "__main__":
    main()
