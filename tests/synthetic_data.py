"""Simulated data sets with a known mode, which several test modules use."""

import numpy as np
import pandas as pd

MARKUP_NAME = "<b>50%_&$"  # needs escaping in HTML, LaTeX and mathtext


def create_rng():
    """Return a generator in the initial state of the `rng` fixture."""
    return np.random.default_rng(7)


def simulate_ar1(rng, row_count, rho):
    """Return a stationary AR(1) series with unit variance and lag-1 correlation `rho`."""
    series = rng.standard_normal(row_count)
    for row in range(1, row_count):
        series[row] = rho * series[row - 1] + np.sqrt(1 - rho**2) * series[row]
    return series


def make_additive_data(rng, row_count=400):
    """Skewed noise around the mode ``1 + 2x + sin(2 pi z) + (g == "b")``; w and k are unrelated."""
    data = pd.DataFrame({name: rng.random(row_count) for name in "xzw"})
    data["g"] = rng.choice(list("abc"), row_count)
    data["k"] = rng.integers(1, 9, row_count)
    data["mode"] = 1 + 2 * data.x + np.sin(2 * np.pi * data.z) + (data.g == "b")
    return data.assign(y=data["mode"] + 0.15 * (rng.gamma(4, size=row_count) - 3))


def make_linear_data(rng, row_count=300):
    """Normal noise around ``1 + 2x``."""
    x = rng.random(row_count)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + rng.normal(0, 0.2, row_count)})


def make_sine_data(rng, row_count=300):
    """Student's t noise with 2 degrees of freedom and scale 0.2 around ``sin(2 pi x)``."""
    x = rng.random(row_count)
    mode = np.sin(2 * np.pi * x)
    return pd.DataFrame({"x": x, "y": mode + 0.2 * rng.standard_t(2, row_count), "mode": mode})


def make_skewed_data(rng, row_count):
    """Gamma(2) noise with scale ``0.5 + x`` around the mode ``1 + 2x``."""
    x = rng.random(row_count)
    noise = (0.5 + x) * (rng.gamma(2, size=row_count) - 1)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + noise})


def make_smooth_data(rng, row_count):
    """Skewed noise around the mode ``sin(6x) + z^2 + (g == "b")``; z has 90 distinct values."""
    x = rng.random(row_count)
    z = rng.integers(90, size=row_count) / 90
    g = rng.choice(list("abc"), row_count)
    mode = np.sin(6 * x) + z**2 + (g == "b")
    y = mode + 0.2 * (1 + x) * (rng.gamma(3, size=row_count) - 2)
    return pd.DataFrame({"x": x, "z": z, "g": g, "y": y, "mode": mode})


def make_level_data(rng, level_count, rows_per_level):
    """Normal noise around ``2x`` plus a standard normal effect for each level of g."""
    g = np.repeat(np.arange(level_count), rows_per_level)
    x = rng.normal(size=len(g))
    mode = 2 * x + rng.normal(size=level_count)[g]
    return pd.DataFrame({"x": x, "g": g, "mode": mode, "y": mode + rng.normal(0, 0.5, len(g))})


def make_wage_data(rng, row_count=2000):
    """Lognormal noise around the mode ``exp(1 + x)``; the log of the median is 0.49 higher."""
    data = pd.DataFrame({"x": rng.random(row_count), "hours": rng.uniform(1, 9, row_count)})
    return data.assign(y=np.exp(1 + data.x) * rng.lognormal(0.49, 0.7, row_count))


def make_panel(firm_count, year_count=6):
    """Return a balanced panel in which y has slope 1 on x; `size` is constant within firms."""
    rng = np.random.default_rng(firm_count)
    firm = np.repeat(np.arange(firm_count), year_count)
    year = np.tile(np.arange(year_count), firm_count)
    x = rng.normal(size=len(firm))
    size = rng.normal(size=firm_count)[firm]
    y = 10 + size + 0.2 * year + x + rng.normal(0, 0.3, len(firm))
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "size": size, "y": y})


def add_singletons(panel, count):
    """Append `count` firms of one row. Their labels are negative, so one is the reference level."""
    rng = np.random.default_rng(count)
    singletons = panel.sample(count, replace=True, random_state=0).assign(
        firm=-1 - np.arange(count), x=rng.normal(size=count), y=rng.normal(10, 2, count)
    )
    return pd.concat([panel, singletons], ignore_index=True)
