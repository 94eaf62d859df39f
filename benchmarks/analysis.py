"""Inference after a fit: effects, comparisons, the bootstrap and the intervals of branches.

Parts: effects, comparisons, bootstraps, branches.
"""

import numpy as np
import pandas as pd
from common import get_seeds, is_covered, parse_arguments, print_table, run_in_parallel, run_parts
from features import NOISES

from pymode import compare, modereg, multimodereg

DIFFERENCE_STEP = 1e-6
CLUSTERED_NOISE = "skewed, 40 clusters"
CLUSTER_COUNT = 40
REPLICATE_COUNT = 40


def compute_mode(data, link):
    linear_predictor = 0.5 * np.sin(5 * data.x) + data.z * (0.5 + 0.5 * (data.g == "b"))
    return linear_predictor if link == "identity" else np.exp(linear_predictor)


def draw_sample(noise, row_count, seed, link="identity"):
    rng = np.random.default_rng([seed, 16])
    data = pd.DataFrame({name: rng.random(row_count) for name in ("x", "z", "junk")})
    data["g"] = rng.choice(list("abc"), row_count)
    errors = NOISES[noise](rng, row_count)
    data["mode"] = compute_mode(data, link)
    scale = 0.3 if link == "identity" else 0.15 * data["mode"]
    return data.assign(y=data["mode"] + errors * scale)


def score_effects(noise, link, seed):
    data = draw_sample(noise, row_count=800, seed=seed, link=link)
    result = modereg("y ~ s(x) + z * g", data, link=link)
    true_slopes = {}
    for name in ("x", "z"):
        shifted = data.assign(**{name: data[name] + DIFFERENCE_STEP})
        true_slopes[name] = (compute_mode(shifted, link) - data["mode"]) / DIFFERENCE_STEP
    level_means = np.array([compute_mode(data.assign(g=level), link).mean() for level in "abc"])
    level_effects = level_means[1:] - level_means[0]
    true_effects = np.r_[true_slopes["x"].mean(), true_slopes["z"].mean(), level_effects]
    first, second = np.triu_indices(len(level_means), 1)
    true_contrasts = level_means[second] - level_means[first]
    return {
        "effects": is_covered(result.effects(["x", "z", "g"]), true_effects).mean(),
        "adjusted": is_covered(result.adjusted("g"), level_means).mean(),
        "all pairs": is_covered(result.adjusted("g", pairwise=True), true_contrasts).all(),
        "slopes": is_covered(result.slopes("x"), true_slopes["x"]).mean(),
    }


def measure_effects(args):
    table = {
        f"{noise}, {link}": run_in_parallel(score_effects, get_seeds(args), noise, link).mean()
        for link in ("identity", "log")
        for noise in ("skewed", "outliers")
    }
    print_table("noise, link", table)


def score_comparison(noise, seed):
    data = draw_sample(noise, row_count=500, seed=seed)
    data["y"] -= 0.5 * np.sin(5 * data.x)
    true_model = modereg("y ~ z * g", data)
    alternatives = {
        "a junk term": true_model.update("~ . + junk"),
        "a missing term": true_model.update("~ z"),
        "a narrow bandwidth": true_model.update(bandwidth=0.15),
    }
    table = compare(true_model, *alternatives.values(), folds=5, seed=seed)
    scores = {"true model within an error of the first": table.difference[0] >= -table.std_error[0]}
    for name, score in zip(alternatives, table.score[1:], strict=True):
        scores[f"score with {name}"] = score / table.score[0]
    return scores


def measure_comparisons(args):
    seeds = get_seeds(args)
    table = {noise: run_in_parallel(score_comparison, seeds, noise).mean() for noise in NOISES}
    print_table("noise", table)


def score_bootstrap(noise, seed):
    row_count = 400
    rng = np.random.default_rng([seed, 17])
    x = rng.random(row_count)
    # The clustered case draws these too, and replaces them.
    y = x + NOISES["skewed" if noise == CLUSTERED_NOISE else noise](rng, row_count)
    options = {}
    if noise == CLUSTERED_NOISE:
        groups = np.arange(row_count) // (row_count // CLUSTER_COUNT)
        cluster_effects = rng.normal(size=CLUSTER_COUNT)
        normal_errors = np.sqrt(0.5) * (cluster_effects[groups] + rng.normal(size=row_count))
        y = x + np.exp(normal_errors / 2) - np.exp(-0.25)  # lognormal noise with mode 0
        options["groups"] = groups
    result = modereg("y ~ x", {"x": x, "y": y}, **options)
    grid = {"x": np.linspace(0.1, 0.9, 5)}
    bands = {
        "sandwich": result.predict(grid, "confidence"),
        "bootstrap": result.bootstrap(REPLICATE_COUNT).predict(grid),
        "retuned": result.bootstrap(REPLICATE_COUNT, retune=True).predict(grid),
    }
    coverage = {name: is_covered(band, grid["x"]).mean() for name, band in bands.items()}
    return coverage | {f"{name}: se": band.se.mean() for name, band in bands.items()}


def measure_bootstraps(args):
    table = {
        noise: run_in_parallel(score_bootstrap, get_seeds(args), noise).mean()
        for noise in [*NOISES, CLUSTERED_NOISE]
    }
    print_table("noise", table)


def score_branches(noise, growth_rate, seed):
    """Score two branches whose distance and noise scale grow as ``exp(growth_rate * x)``."""

    def compute_branch(x, is_upper):
        return np.sin(5 * x) + 3 * is_upper * np.exp(growth_rate * x)

    row_count = 800
    rng = np.random.default_rng([seed, 18])
    x = rng.random(row_count)
    true_modes = compute_branch(x, is_upper=rng.random(row_count) < 0.35)
    y = true_modes + 0.25 * np.exp(growth_rate * x) * NOISES[noise](rng, row_count)
    grid = {"x": np.linspace(0.05, 0.95, 19)}
    modes = multimodereg("y ~ x", {"x": x, "y": y}).predict(grid, "confidence")
    midpoints = compute_branch(modes.x, is_upper=0.5)
    is_upper = modes["mode"] > midpoints
    covered = is_covered(modes, compute_branch(modes.x, is_upper))
    return {
        "modes found": len(modes) / len(grid["x"]),
        "main": covered[~is_upper].mean(),
        "second": covered[is_upper].mean(),
    }


def measure_branches(args):
    table = {}
    for noise in ("normal", "skewed"):
        for label, growth_rate in {"even": 0, "growing": 2}.items():
            scores = run_in_parallel(score_branches, get_seeds(args), noise, growth_rate)
            table[f"{noise}, {label} spread"] = scores.mean()
    print_table("noise", table)


def main():
    parts = {
        "effects": measure_effects,
        "comparisons": measure_comparisons,
        "bootstraps": measure_bootstraps,
        "branches": measure_branches,
    }
    run_parts(parse_arguments(__doc__, sample_count=100), parts)


if __name__ == "__main__":
    main()
