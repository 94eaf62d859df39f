"""Intervals and error on dependent rows.

Parts: series, independent, trend, clusters and risk, which draws docs/figures/excess-risk.png.
"""

from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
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
)
from problems import GRID, PROBLEMS, draw_sample
from scipy import stats
from scipy.signal import lfilter

from pymode import modereg
from pymode.datasets import make_markov

# Each transforms a standard normal series to noise whose mode is 0.
NOISES = {"normal": lambda z: z, "skewed": lambda z: stats.gamma(3).ppf(stats.norm.cdf(z)) - 2}
CENTRAL_GRID = pd.DataFrame({"x": np.linspace(-1.5, 1.5, 31)})
BURN_IN = 200

SPECTRAL_GAPS = (1.0, 0.5, 0.2, 0.05)
RISK_ROW_COUNTS = (250, 1_000, 4_000, 16_000)
# Candidate formulas for the effective sample size of a Markov chain, divided by its length n.
EFFECTIVE_FRACTIONS = {
    "n": lambda gap: 1,
    "(2 gap - gap²) n": lambda gap: gap * (2 - gap),
    "gap / (2 - gap) n": lambda gap: gap / (2 - gap),
}
FIGURE_PATH = Path(__file__).parents[1] / "docs/figures/excess-risk.png"


def draw_ar1(rng, row_count, rho):
    """Return a stationary AR(1) series with unit variance."""
    innovations = rng.standard_normal(row_count + BURN_IN)
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], innovations)[BURN_IN:]


def score_line_and_curve(x, errors, **options):
    """Return the coverage of a linear and a smooth fit, which have the same `errors`."""
    line_data = {"x": x, "y": 1 + x + errors}
    line_fit = modereg("y ~ x", line_data, **options)
    independent_fit = modereg("y ~ x", line_data, dependence="none")
    curve_fit = modereg("y ~ s(x)", {"x": x, "y": np.sin(2 * x) + errors}, **options)
    band = curve_fit.predict(CENTRAL_GRID, "confidence")
    covered = is_covered(line_fit.conf_int(), 1)
    return {
        "intercept": covered["Intercept"],
        "slope": covered["x"],
        "curve": is_covered(band, np.sin(2 * CENTRAL_GRID.x)).mean(),
        "slope, as if independent": is_covered(independent_fit.conf_int(), 1)["x"],
    }


def score_series(rho, row_count, noise, seed):
    rng = np.random.default_rng([seed, row_count])
    x = draw_ar1(rng, row_count, rho)
    errors = NOISES[noise](draw_ar1(rng, row_count, rho))
    return score_line_and_curve(x, errors)


def measure_series(args):
    table = {}
    for rho, row_count, noise in product((0.5, 0.8, 0.9), (1_000, 2_000), NOISES):
        scores = run_in_parallel(score_series, get_seeds(args), rho, row_count, noise)
        table[f"{rho}, {row_count:,} rows, {noise}"] = scores.mean()
    print_table("AR(1)", table)


def score_clusters(cluster_count, cluster_size, noise, seed):
    """Score a predictor and errors that each have an intraclass correlation of 1/2."""
    rng = np.random.default_rng([seed, cluster_count])
    groups = np.repeat(np.arange(cluster_count), cluster_size)
    cluster_effects = rng.normal(size=(2, cluster_count))[:, groups]
    x, normal_errors = (cluster_effects + rng.normal(size=(2, len(groups)))) / np.sqrt(2)
    return score_line_and_curve(x, NOISES[noise](normal_errors), groups=groups)


def measure_clusters(args):
    table = {}
    for (cluster_count, cluster_size), noise in product([(30, 30), (200, 5)], NOISES):
        scores = run_in_parallel(
            score_clusters, get_seeds(args), cluster_count, cluster_size, noise
        )
        table[f"{cluster_count} of {cluster_size} rows, {noise}"] = scores.mean()
    print_table("clusters", table)


def score_independent_rows(name, seed):
    problem = PROBLEMS[name]
    data = draw_sample(name, seed)
    scores = {}
    for dependence in ("auto", "none"):
        band = modereg(problem.formula, data, dependence=dependence).predict(GRID, "confidence")
        scores[f"{dependence} error"] = compute_rms(band.fit - problem.mode(GRID))
        scores[f"{dependence} width"] = (band.upper - band.lower).mean()
    for column in ("x", "y"):
        result = modereg(problem.formula, data.sort_values(column))
        is_series = result.settings["dependence"] != "none"
        scores[f"taken for a series when sorted by {column}"] = is_series
    return scores


def measure_independent_rows(args):
    table = {}
    for name in ("gamma", "paper_toy", "linear_skew"):
        means = run_in_parallel(score_independent_rows, get_seeds(args), name).mean()
        table[name] = {
            "error, auto / none": means["auto error"] / means["none error"],
            "width, auto / none": means["auto width"] / means["none width"],
            **means.filter(like="sorted"),
        }
    print_table("independent rows", table)


def score_trend(rho, seed):
    time = np.arange(1_500)
    true_modes = 2 * np.sin(time / 250)
    data = {"time": time, "y": true_modes + draw_ar1(np.random.default_rng(seed), len(time), rho)}
    scores = {}
    for dependence in ("auto", "none"):
        result = modereg("y ~ s(time)", data, dependence=dependence)
        band = result.predict(interval="confidence")
        scores[f"{dependence}: edf"] = result.edf
        scores[f"{dependence}: coverage"] = is_covered(band, true_modes).mean()
        scores[f"{dependence}: error"] = compute_rms(band.fit - true_modes)
    return scores


def measure_trend(args):
    table = {
        rho: run_in_parallel(score_trend, get_seeds(args), rho).mean()
        for rho in (0.0, 0.5, 0.8, 0.9)
    }
    print_table("AR(1) noise", table)


def score_excess_risk(spectral_gap, row_count, seed):
    """Return the noise's density at its mode, minus its mean density at the fitted curve."""
    result = modereg("y ~ s(x)", make_markov(row_count, spectral_gap, seed))
    errors = result.predict(GRID) - np.sin(2 * np.pi * GRID.x)
    noise = stats.lognorm(0.5)
    noise_mode = np.exp(-0.25)
    return {"excess": noise.pdf(noise_mode) - noise.pdf(noise_mode + errors).mean()}


def measure_excess_risk(args):
    """Plot the excess risk against each effective sample size, and fit one line to each plot."""
    seeds = get_seeds(args)[:60]
    excess_risks = {
        gap: [
            run_in_parallel(score_excess_risk, seeds, gap, row_count).excess.mean()
            for row_count in RISK_ROW_COUNTS
        ]
        for gap in SPECTRAL_GAPS
    }
    log_risks = np.log(list(excess_risks.values())).ravel()
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), sharey=True, layout="constrained")
    table = {}
    for ax, (name, fraction) in zip(axes, EFFECTIVE_FRACTIONS.items(), strict=True):
        sizes = {gap: fraction(gap) * np.array(RISK_ROW_COUNTS) for gap in SPECTRAL_GAPS}
        for gap, marker in zip(SPECTRAL_GAPS, "osD^", strict=True):
            ax.loglog(sizes[gap], excess_risks[gap], marker=marker, label=f"gap {gap}")
        ax.set_xlabel(name)
        line = stats.linregress(np.log(list(sizes.values())).ravel(), log_risks)
        table[name] = {"slope": line.slope, "R² of one line": line.rvalue**2}
    axes[0].set_ylabel("excess modal risk")
    axes[0].legend()
    figure.savefig(FIGURE_PATH, dpi=90)
    print_table("against", table)


def main():
    parts = {
        "series": measure_series,
        "clusters": measure_clusters,
        "independent": measure_independent_rows,
        "trend": measure_trend,
        "risk": measure_excess_risk,
    }
    run_parts(parse_arguments(__doc__, sample_count=200), parts)


if __name__ == "__main__":
    main()
