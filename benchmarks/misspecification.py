"""Inference where the noise's shape changes, or its peak lies outside the fitted family.

Parts: measure_null_tests, measure_efficiency, measure_large_samples.
"""

import numpy as np
import pandas as pd
from common import get_seeds, parse_arguments, print_table, run_in_parallel, run_parts
from random_problems import ContaminatedDistribution, find_true_peak
from scipy import stats

from pymode import modereg

# For each number of rows, the step between the seeds that it uses, which keeps the run short.
SEED_STEPS = {500: 1, 4_000: 2, 40_000: 4}
LARGE_ROW_COUNT = 300_000

# The noise of the untreated rows, and that of the treated ones. Each is shifted to mode 0.
NOISE_PAIRS = {
    "gamma 6 to gamma 3": (stats.gamma(6, scale=0.4), stats.gamma(3)),
    "normal to gamma 6": (stats.norm(), stats.gamma(6, scale=0.45)),
    "normal to skew normal": (stats.norm(), stats.skewnorm(4, scale=1.5)),
    "lognormal 0.3 to 0.6": (stats.lognorm(0.3), stats.lognorm(0.6, scale=1.3)),
    "Weibull 2.8 to 1.6": (stats.weibull_min(2.8), stats.weibull_min(1.6)),
    "gamma 3, scale alone": (stats.gamma(3), stats.gamma(3, scale=1.25)),
}
OUTSIDE_FAMILY = {
    "triangular": stats.triang(0.2, scale=5),
    "asymmetric Laplace": stats.laplace_asymmetric(0.6),
    "flat-topped": stats.gennorm(4),
    "flat-topped, with a shoulder": ContaminatedDistribution(
        stats.gennorm(4), stats.norm(1, 1.5), 0.3
    ),
    "two normals, one peak": ContaminatedDistribution(stats.norm(), stats.norm(1.8, 1.2), 0.4),
    "normal with a long shoulder": ContaminatedDistribution(stats.norm(), stats.norm(2.5, 2), 0.4),
    "skew normal": stats.skewnorm(6),
}


def draw_noise(distribution, row_count, rng):
    """Return draws whose mode is 0."""
    return distribution.rvs(row_count, random_state=rng) - find_true_peak(distribution).mode


def run_null_test(name, row_count, seed):
    """Test the interaction of a two-by-two design whose four cells have the same mode."""
    rng = np.random.default_rng([seed, row_count])
    post, treated = rng.integers(2, size=(2, row_count))
    untreated_distribution, treated_distribution = NOISE_PAIRS[name]
    untreated_noise = draw_noise(untreated_distribution, row_count, rng)
    treated_noise = draw_noise(treated_distribution, row_count, rng)
    y = np.where(post & treated, treated_noise, untreated_noise)
    result = modereg("y ~ post * treated", {"post": post, "treated": treated, "y": y})
    return {"rejects": result.pvalues["post:treated"] < 0.05}


def measure_null_tests(args):
    table = {
        name: {
            f"{row_count:,} rows": run_in_parallel(
                run_null_test, get_seeds(args)[:: SEED_STEPS[row_count]], name, row_count
            ).rejects.mean()
            for row_count in SEED_STEPS
        }
        for name in NOISE_PAIRS
    }
    print_table("rejections", table)


def fit_normal_slope(row_count, skew, seed):
    rng = np.random.default_rng([seed, row_count])
    x = rng.random(row_count)
    y = x + rng.normal(size=row_count)
    result = modereg("y ~ x", {"x": x, "y": y}, skew=skew)
    return {"ratio": result.bse["x"] / stats.linregress(x, y).stderr}


def measure_efficiency(args):
    table = {
        f'`skew="{skew}"`': {
            f"{row_count:,} rows": run_in_parallel(
                fit_normal_slope, get_seeds(args)[:: SEED_STEPS[row_count]], row_count, skew
            ).ratio.mean()
            for row_count in SEED_STEPS
        }
        for skew in ("auto", "~ 1")
    }
    print_table("standard error over least squares'", table)


def fit_large_sample(name, seed):
    rng = np.random.default_rng(seed)
    distribution = OUTSIDE_FAMILY[name]
    x = rng.random(LARGE_ROW_COUNT)
    noise = draw_noise(distribution, LARGE_ROW_COUNT, rng) / find_true_peak(distribution).scale
    y = np.sin(4 * x) + noise
    grid = pd.DataFrame({"x": np.linspace(0.025, 0.975, 50)})
    band = modereg("y ~ s(x)", {"x": x, "y": y}).predict(grid, "confidence")
    expected = np.sin(4 * grid.x)
    return {
        "squared_error": np.mean((band.fit - expected) ** 2),
        "pointwise": expected.between(band.lower, band.upper).mean(),
    }


def measure_large_samples(args):
    """Use a twentieth of the samples, since each has 300,000 rows."""
    scores = {
        name: run_in_parallel(fit_large_sample, get_seeds(args)[::20], name)
        for name in OUTSIDE_FAMILY
    }
    scores["all"] = pd.concat(scores)
    table = {
        name: {"error": np.sqrt(fits.squared_error.mean()), "pointwise": fits.pointwise.mean()}
        for name, fits in scores.items()
    }
    print_table("300,000 rows", table)


def main():
    parts = {
        "measure_null_tests": measure_null_tests,
        "measure_efficiency": measure_efficiency,
        "measure_large_samples": measure_large_samples,
    }
    run_parts(parse_arguments(__doc__, sample_count=100), parts)


if __name__ == "__main__":
    main()
