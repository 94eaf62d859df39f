"""Coverage, standard errors and failure rates on cases that the tests check on one sample.

Parts: report_coefficients, report_bands, report_recovery and report_ratios. With the default
400 samples, a true coverage of 0.95 is measured with a standard error of 0.011.
"""

from functools import partial

import numpy as np
import pandas as pd
from common import get_seeds, is_covered, parse_arguments, print_table, run_in_parallel, run_parts
from scipy import stats
from scipy.signal import lfilter
from sklearn.preprocessing import SplineTransformer

from pymode import modereg, multimodereg
from pymode.datasets import make_paper_example

GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19)})
BURN_IN = 200  # initial values of an AR(1) series that are discarded


# Coefficients. Each case returns a result, the name of a coefficient and its true value.


def fit_censored_mean(rng):
    """With a very wide bandwidth, the estimate is the Kaplan-Meier mean."""
    lifetime = rng.uniform(5, 10, 300)
    censoring_time = rng.uniform(0, 16, 300)
    data = {"y": np.minimum(lifetime, censoring_time), "is_observed": lifetime <= censoring_time}
    result = modereg("y ~ 1", data, event="is_observed", bandwidth=1e4, dependence="none")
    return result, "Intercept", 7.5


def fit_cells_with_shape_change(rng):
    """All four cells have mode 10, and the last is wider and more skewed."""
    post, treated = rng.integers(2, size=(2, 8_000))
    shape = np.where(post & treated, 3, 6)
    data = {"post": post, "treated": treated, "y": rng.gamma(shape, 10 / (shape - 1))}
    return modereg("y ~ post * treated", data), "post:treated", 0


def fit_clipped_line(rng, cap):
    x = rng.random(800)
    return modereg("y ~ x", {"x": x, "y": rng.normal(8 * x - 3).clip(0, cap)}), "x", 8


def fit_single_cluster_indicator(rng, **options):
    cluster = np.repeat(np.arange(25), 16)
    data = {"treated": 1 * (cluster == 3), "y": rng.normal(rng.normal(size=25)[cluster])}
    return modereg("y ~ treated", data, groups=cluster, **options), "treated", 0


def fit_tight_clusters(rng):
    """The variation within each of 30 clusters is a fifth of that between them."""
    cluster = np.arange(600) % 30
    x, noise = rng.normal(size=(2, 30))[:, cluster] + rng.normal(0, 0.2, (2, 600))
    return modereg("y ~ x", {"x": x, "y": x + noise}, groups=cluster), "x", 1


def fit_dominant_weight(rng):
    weights = np.r_[500, np.ones(399)]
    return modereg("y ~ 1", {"y": rng.normal(size=400)}, weights=weights), "Intercept", 0


def fit_wide_design(rng, row_count, column_count):
    data = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return modereg("y ~ .", data.assign(y=rng.gamma(3, 3**-0.5, row_count))), "x0", 0


def fit_proportional_noise(rng):
    x = rng.lognormal(0, 1.5, 1_000)
    return modereg("y ~ x", {"x": x, "y": rng.normal(2 * x, 0.3 * x)}), "x", 2


COEFFICIENT_CASES = {
    "Kaplan-Meier mean": fit_censored_mean,
    "interaction under a change of shape": fit_cells_with_shape_change,
    "floor": partial(fit_clipped_line, cap=np.inf),
    "floor and cap": partial(fit_clipped_line, cap=4),
    "indicator of one cluster": fit_single_cluster_indicator,
    "indicator of one cluster, kernel fit": partial(fit_single_cluster_indicator, bandwidth=4.0),
    "30 tight clusters": fit_tight_clusters,
    "one dominant weight": fit_dominant_weight,
    "60 rows, 10 predictors": partial(fit_wide_design, row_count=60, column_count=10),
    "200 rows, 20 predictors": partial(fit_wide_design, row_count=200, column_count=20),
    "proportional noise": fit_proportional_noise,
}


def measure_coefficient(case, seed):
    result, name, expected = case(np.random.default_rng(seed))
    return {
        "error": result.params[name] - expected,
        "se": result.bse[name],
        "is_covered": is_covered(result.conf_int().loc[[name]], expected).item(),
    }


def report_coefficients(args):
    table = {}
    for name, case in COEFFICIENT_CASES.items():
        samples = run_in_parallel(measure_coefficient, get_seeds(args), case)
        sd = samples.error.std()
        table[name] = {
            "coverage": samples.is_covered.mean(),
            "bias / sd": samples.error.mean() / sd,
            "mean se / sd": samples.se.mean() / sd,
            "min se / sd": samples.se.min() / sd,
        }
    print_table("95% interval", table)


# Bands. Each case returns a frame whose last two columns are the limits, and the true modes.


def predict_skewed_line(rng, is_corrected):
    x = rng.random(600)
    result = modereg("y ~ x", {"x": x, "y": 1 + 2 * x + (0.5 + x) * (rng.gamma(2, size=600) - 1)})
    if not is_corrected:
        result = result.update(bandwidth=result.bandwidth)
    return result.predict(GRID, "confidence"), 1 + 2 * GRID.x


def predict_long_tail(rng, formula, curvature):
    x = rng.lognormal(0, 1.5, 3_000)
    mode = 1 + x + curvature * x**2
    result = modereg(formula, {"x": x, "y": mode * (0.7 + 0.15 * rng.gamma(3, size=3_000))})
    return result.predict(interval="confidence"), mode


def predict_repeated_rows(rng):
    x = rng.random(60)
    data = pd.DataFrame({"x": x, "y": rng.normal(2 * x, 0.4)})
    result = modereg("y ~ s(x)", data.loc[data.index.repeat(12)])
    return result.predict(GRID, "confidence"), 2 * GRID.x


def predict_penalized_sine(rng, penalty):
    x = rng.random(300)
    data = {"x": x, "y": np.sin(2 * np.pi * x) + 0.2 * rng.standard_t(2, 300)}
    result = modereg("y ~ s(x)", data, penalty=penalty)
    return result.predict(GRID, "confidence"), np.sin(2 * np.pi * GRID.x)


def predict_two_branches(rng):
    x = rng.random(600)
    y = rng.normal(np.where(rng.random(600) < 0.65, 3 + np.sin(5 * x), -2 * x), 0.3)
    modes = multimodereg("y ~ x", {"x": x, "y": y}).predict(GRID, "confidence")
    expected = np.where(modes["mode"] > 1, 3 + np.sin(5 * modes.x), -2 * modes.x)
    return modes[["lower", "upper"]], expected


BAND_CASES = {
    "skewed noise": partial(predict_skewed_line, is_corrected=True),
    "skewed noise, kernel fit": partial(predict_skewed_line, is_corrected=False),
    "long-tailed predictor, line": partial(predict_long_tail, formula="y ~ x", curvature=0),
    "long-tailed predictor, parabola": partial(
        predict_long_tail, formula="y ~ poly(x, 2)", curvature=0.05
    ),
    "each row repeated 12 times": predict_repeated_rows,
    "l1 penalty": partial(predict_penalized_sine, penalty="l1"),
    "l2 penalty": partial(predict_penalized_sine, penalty="l2"),
    "two branches": predict_two_branches,
}


def measure_band(case, seed):
    band, expected = case(np.random.default_rng(seed))
    return {
        "coverage": is_covered(band, expected).mean(),
        "width": (band.upper - band.lower).median(),
    }


def report_bands(args):
    table = {}
    for name, case in BAND_CASES.items():
        samples = run_in_parallel(measure_band, get_seeds(args), case)
        table[name] = {
            "coverage": samples.coverage.mean(),
            "se of coverage": samples.coverage.sem(),
            "median width": samples.width.median(),
        }
    print_table("pointwise 95% band", table)


# Recovery. Each case returns whether the fit meets the tolerance of the corresponding test.


def check_parallel_branches(rng):
    x = rng.random(1_500)
    y = rng.normal(6 * (rng.random(1_500) < 0.1 + 0.8 * x), 0.5)
    predicted = modereg("y ~ s(x)", {"x": x, "y": y}).predict({"x": np.linspace(0.02, 0.98, 97)})
    return np.minimum(abs(predicted), abs(predicted - 6)).max() < 0.5


def check_basis_expansion(rng, formula):
    x = rng.lognormal(-1, 0.7, 300)
    data = {"x": x, "g": rng.choice(list("abc"), 300), "y": rng.normal(2 * x**2, 0.3)}
    return np.quantile(abs(modereg(formula, data).fittedvalues - 2 * x**2), 0.95) < 0.5


def check_precomputed_splines(rng):
    x = rng.lognormal(-1, 0.7, 150)
    splines = SplineTransformer(4, knots="quantile", include_bias=False)
    data = pd.DataFrame(splines.fit_transform(x[:, None]), columns=[*"abcde"])
    data = data.assign(g=rng.choice(list("uvw"), 150), y=rng.normal(2 * x, 0.3))
    return abs(modereg("y ~ (a + b + c + d + e) * g", data).fittedvalues - 2 * x).max() < 1


def check_constant_scale_under_ar1_errors(rng):
    rho = 0.9
    time = np.arange(700) / 700
    noise = lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.standard_normal(700 + BURN_IN))[BURN_IN:]
    peak_scales = modereg("y ~ time", {"time": time, "y": time + noise}).spread.predict()
    return peak_scales.max() / peak_scales.min() < 1.5


def check_steep_point_mass(rng):
    x = rng.random(800)
    points = np.array([0.04, 0.2, 0.6])
    result = modereg("y ~ x", {"x": x, "y": rng.poisson(12 * x)}, link="log")
    return abs(result.pile.predict({"x": points}) - np.exp(-12 * points)).max() < 0.15


def check_lasso_selection(rng):
    x = rng.normal(size=(200, 500))
    y = x[:, :5] @ [3, -3, 2, -2, 2] + rng.normal(size=200)
    y[:20] += rng.normal(40, 10, 20)
    data = pd.DataFrame(x).add_prefix("x").assign(y=y)
    slopes = modereg("y ~ .", data, penalty="l1").params[1:].abs()
    return slopes[:5].min() > 1 and slopes[5:].max() < 0.3


def check_ccv_on_paper_example(rng):
    data = make_paper_example(seed=int(rng.integers(2**32)))
    result = modereg("y ~ x", data, kernel="gaussian", bandwidth="ccv")
    return np.sqrt(np.mean((result.fittedvalues - data["mode"]) ** 2)) < 0.06


RECOVERY_CASES = {
    "no prediction between parallel branches": check_parallel_branches,
    **{
        f"tail rows retained in {right_side}": partial(
            check_basis_expansion, formula=f"y ~ {right_side}"
        )
        for right_side in ("bs(x, 5) * g", "x * g + I(x**2) * g", "poly(x, 3) * g")
    },
    "tail rows retained in precomputed splines": check_precomputed_splines,
    "constant scale under AR(1) errors": check_constant_scale_under_ar1_errors,
    "steep point mass probability": check_steep_point_mass,
    "lasso selects 5 of 500 slopes": check_lasso_selection,
    "ccv on the paper's example": check_ccv_on_paper_example,
}


def evaluate_case(case, seed):
    return {"value": float(case(np.random.default_rng(seed)))}


def report_recovery(args):
    table = {}
    for name, case in RECOVERY_CASES.items():
        successes = run_in_parallel(evaluate_case, get_seeds(args), case).value
        table[name] = {"success rate": successes.mean(), "se": successes.sem()}
    print_table("within tolerance", table)


# Ratios. Each case returns an estimate divided by its reference value.


def compute_se_over_least_squares(rng, skew):
    x = rng.random(3_000)
    y = rng.normal(x)
    return modereg("y ~ x", {"x": x, "y": y}, skew=skew).bse["x"] / stats.linregress(x, y).stderr


def compute_plugin_over_optimal_bandwidth(rng):
    # The Gamma(4) density at its mode 3 is g = 4.5 / e^3, and g''' = 2 g / 9.
    density = 4.5 * np.exp(-3)
    third_derivative = 2 * density / 9
    row_count = 2_000
    kernel_sd = (3 * density / (4 * np.sqrt(np.pi) * row_count * third_derivative**2)) ** (1 / 7)
    result = modereg("y ~ 1", {"y": rng.gamma(4, size=row_count)}, bandwidth="plugin")
    return result.bandwidth / (np.sqrt(2) * kernel_sd)


RATIO_CASES = {
    "slope se / least squares, default": partial(compute_se_over_least_squares, skew="auto"),
    "slope se / least squares, constant shape": partial(compute_se_over_least_squares, skew="~ 1"),
    "plug-in bandwidth / optimal": compute_plugin_over_optimal_bandwidth,
}


def report_ratios(args):
    table = {}
    for name, case in RATIO_CASES.items():
        ratios = run_in_parallel(evaluate_case, get_seeds(args), case).value
        table[name] = {
            "mean": ratios.mean(),
            "5% quantile": ratios.quantile(0.05),
            "95% quantile": ratios.quantile(0.95),
        }
    print_table("ratio", table)


if __name__ == "__main__":
    parts = {
        "coefficients": report_coefficients,
        "bands": report_bands,
        "recovery": report_recovery,
        "ratios": report_ratios,
    }
    run_parts(parse_arguments(__doc__, 400), parts)
