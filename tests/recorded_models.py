"""Fits at fixed hyperparameters, whose values in release 0.1.0 are in recorded.json."""

from pathlib import Path

import numpy as np
import pandas as pd
from synthetic_data import simulate_ar1

from pymode import modereg

RECORDED_PATH = Path(__file__).with_name("recorded.json")
FIXED_HYPERPARAMETERS = {"bandwidth": 0.8, "lengthscale": 0.35, "lam": 1e-3}


def compute_asymmetric_kernel(a, b):
    return np.exp(-(((a - b.T) / 0.3) ** 2)) * (1 + a - b.T)


CALLABLE_KERNEL_OPTIONS = {
    "kernel": compute_asymmetric_kernel,
    "penalty": "l2",
    "bandwidth": 2.0,
    "lam": 1e-3,
}


def make_recorded_data(row_count):
    rng = np.random.default_rng(row_count)
    data = pd.DataFrame({name: rng.random(row_count) for name in "xzw"})
    data["g"] = rng.choice(list("abc"), row_count)
    data["k"] = rng.integers(1, 6, row_count)
    data["shop"] = rng.integers(40, size=row_count)
    data["t"] = np.arange(row_count)
    mode = 3 + 2 * data.x + np.sin(6 * data.z) + (data.g == "b") + np.sin(data.shop) / 4
    data["y"] = mode + 0.15 * (0.5 + data.x) * (rng.gamma(3, size=row_count) - 2)
    limit = rng.exponential(15, row_count)
    return data.assign(
        series=mode + 0.3 * simulate_ar1(rng, row_count, 0.7),
        censored=np.minimum(data.y, limit),
        is_observed=data.y <= limit,
    )


# Each name maps to the row count, the formula and the options.
MODELS = {
    **{
        f"fixed {kernel}": (400, "y ~ x + s(z) + g", FIXED_HYPERPARAMETERS | {"kernel": kernel})
        for kernel in ["gaussian", "laplacian", "matern32", "matern52", "polynomial", "linear"]
    },
    **{
        f"fixed {kernel} on residuals": (
            400,
            "y ~ x + s(z) + g",
            FIXED_HYPERPARAMETERS | {"modal_kernel": kernel},
        )
        for kernel in ["epanechnikov", "quartic", "triangular"]
    },
    "fixed l2": (400, "y ~ x + s(z)", FIXED_HYPERPARAMETERS | {"penalty": "l2"}),
    "fixed l1": (400, "y ~ x + s(z)", FIXED_HYPERPARAMETERS | {"penalty": "l1"}),
    "fixed callable": (400, "y ~ z", CALLABLE_KERNEL_OPTIONS),
    "fixed ridge slopes": (400, "y ~ x + w + g", {"penalty": "l2", "bandwidth": 2.0, "lam": 0.05}),
    "fixed lasso slopes": (400, "y ~ x + w + g", {"penalty": "l1", "bandwidth": 2.0, "lam": 0.05}),
    "fixed joint": (400, "y ~ s(x, z, g)", FIXED_HYPERPARAMETERS),
    "fixed by": (400, "y ~ s(z, by=g) + s(w, by=x)", FIXED_HYPERPARAMETERS),
    "fixed no intercept": (400, "y ~ g + bs(z, df=6) + x - 1", {"bandwidth": 0.8}),
    "fixed weights": (400, "y ~ x * g + s(z)", FIXED_HYPERPARAMETERS | {"weights": "k"}),
    "fixed groups": (400, "y ~ x + s(z) + g", FIXED_HYPERPARAMETERS | {"groups": "shop"}),
    "fixed markov": (
        400,
        "series ~ x + s(z) + g",
        FIXED_HYPERPARAMETERS | {"dependence": "markov"},
    ),
    "fixed censored": (
        400,
        "censored ~ x + s(z) + g",
        FIXED_HYPERPARAMETERS | {"event": "is_observed"},
    ),
    "fixed many levels": (12_000, "y ~ C(shop) * x + C(g, Sum) + s(z)", FIXED_HYPERPARAMETERS),
    "fixed crossed levels": (12_000, "y ~ C(shop):g + poly(z, 3):C(k) + x", {"bandwidth": 1.0}),
}


def compute_recorded_values(name):
    row_count, formula, options = MODELS[name]
    data = make_recorded_data(row_count)
    result = modereg(formula, data, **options)
    band = result.predict(data[:8], "confidence")
    return {
        "params": result.params[:8].tolist(),
        "bse": result.bse[:8].tolist(),
        "fit": band.fit.tolist(),
        "se": band.se.tolist(),
        "edf": [result.edf, *result.smooth_table.edf],
        "statistic": result.smooth_table.statistic.tolist(),
        "bandwidth": [result.bandwidth],
    }
