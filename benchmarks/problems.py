"""Regression problems whose conditional mode is known.

The first six are those on which the R packages in peers.csv were run, with the same samples.
Problems marked `is_held_out` were not used to design the method. A problem's position in
`PROBLEMS` is part of its seed, so add new ones at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import optimize, stats

Sampler = Callable[[np.random.Generator, int], np.ndarray]
Curve = Callable[[pd.DataFrame], np.ndarray]
Noise = Callable[[np.random.Generator, pd.DataFrame], np.ndarray]


@dataclass(frozen=True)
class KnownModeProblem:
    """The response ``mode(data) + noise(rng, data)``, where the noise has mode 0.

    Attributes
    ----------
    params
        The true values of the coefficients whose coverage is measured.
    null_term
        A smooth term of `formula` that has no effect.
    """

    row_count: int
    mode: Curve
    noise: Noise
    formula: str = "y ~ s(x)"
    params: dict[str, float] = field(default_factory=dict)
    null_term: str | None = None
    is_held_out: bool = False


def find_mode(density, low=-10.0, high=30.0):
    grid = np.linspace(low, high, 20001)
    grid_mode = grid[density(grid).argmax()]
    bounds = (grid_mode - 0.01, grid_mode + 0.01)
    return optimize.minimize_scalar(lambda t: -density(t), bounds=bounds, options={"xatol": 1e-9}).x


def center_at_mode(distribution) -> Sampler:
    """Return a sampler of a SciPy distribution, shifted so that its mode is 0."""
    mode = find_mode(distribution.pdf)
    return lambda rng, size: distribution.rvs(size, random_state=rng) - mode


def make_normal_mixture(first_weight, first, second, mode=None) -> Sampler:
    """Return a sampler of two normals, each given as (mean, sd), minus the mixture's mode."""
    if mode is None:
        first_pdf = stats.norm(*first).pdf
        second_pdf = stats.norm(*second).pdf
        mode = find_mode(lambda t: first_weight * first_pdf(t) + (1 - first_weight) * second_pdf(t))

    def draw_mixture(rng, size):
        is_first = rng.random(size) < first_weight
        return np.where(is_first, rng.normal(*first, size), rng.normal(*second, size)) - mode

    return draw_mixture


def make_noise(sampler: Sampler, scale: Curve = lambda data: 1.0) -> Noise:
    """Return noise of one shape, with a scale that may depend on the predictors."""
    return lambda rng, data: scale(data) * sampler(rng, len(data))


def draw_noise_with_changing_skew(rng, data):
    """Return gamma noise of unit variance, whose shape depends on x."""
    shape = 2 + 20 * data.x**2
    return (rng.gamma(shape) - shape + 1) / np.sqrt(shape)


def draw_peak_in_uniform_background(rng, data):
    size = len(data)
    is_in_peak = rng.random(size) < 0.35
    return np.where(is_in_peak, rng.normal(0, 0.2, size), rng.uniform(-8, 4, size) - 3 * data.x)


def compute_sine(data):
    return np.sin(2 * np.pi * data.x)


def make_linear_problem(row_count, noise, is_held_out=False):
    """Return a problem with the mode ``1 + 2 x - g``, and a predictor z that has no effect."""
    return KnownModeProblem(
        row_count=row_count,
        mode=lambda data: 1 + 2 * data.x - data.g,
        noise=noise,
        formula="y ~ x + z + g",
        params={"Intercept": 1.0, "x": 2.0, "z": 0.0, "g": -1.0},
        is_held_out=is_held_out,
    )


YAO_LI_MODE = find_mode(lambda t: stats.norm.pdf(t, -1, 2.5) + stats.norm.pdf(t, 1, 0.5))
YAO_LI_SAMPLER = make_normal_mixture(0.5, (-1, 2.5), (1, 0.5), mode=YAO_LI_MODE)
ADDITIVE_FORMULA = "y ~ s(x) + s(w) + s(z) + g"

PROBLEMS = {
    "paper_toy": KnownModeProblem(
        row_count=600,
        mode=lambda data: 2 * np.sin(np.pi * data.x) + 1 + 2 * data.x,
        noise=make_noise(
            make_normal_mixture(0.5, (-1, 4), (1, 0.1), mode=1), scale=lambda data: 1 + 2 * data.x
        ),
    ),
    "gamma": KnownModeProblem(
        row_count=500,
        mode=lambda data: 2 * compute_sine(data),
        noise=make_noise(
            lambda rng, size: rng.gamma(2, 1, size) - 1, scale=lambda data: 0.5 + data.x
        ),
    ),
    "cauchy": KnownModeProblem(
        row_count=500,
        mode=lambda data: 3 * np.sinc(8 * data.x - 4),
        noise=make_noise(lambda rng, size: 0.3 * rng.standard_cauchy(size)),
    ),
    "second_branch": KnownModeProblem(
        row_count=500,
        mode=lambda data: 4 * data.x**2,
        noise=make_noise(make_normal_mixture(0.65, (0, 0.3), (-4, 0.6), mode=0)),
    ),
    "gaussian": KnownModeProblem(
        row_count=500,
        mode=compute_sine,
        noise=make_noise(lambda rng, size: rng.normal(0, 0.4, size)),
    ),
    "lognormal": KnownModeProblem(
        row_count=500,
        mode=lambda data: np.exp(1.5 * data.x),
        noise=make_noise(lambda rng, size: rng.lognormal(0, 1, size) - np.exp(-1)),
    ),
    "mild_left": KnownModeProblem(
        row_count=400,
        mode=compute_sine,
        noise=make_noise(center_at_mode(stats.gamma(9)), scale=lambda data: -0.15),
    ),
    "minority": KnownModeProblem(
        row_count=900,
        mode=lambda data: 3 * data.x + compute_sine(data),
        noise=make_noise(make_normal_mixture(1 / 3, (0, 0.25), (4, 1.5))),
    ),
    "bump": KnownModeProblem(
        row_count=800,
        mode=lambda data: data.x + 3 * np.exp(-(((data.x - 0.4) / 0.06) ** 2)),
        noise=make_noise(center_at_mode(stats.gumbel_r()), scale=lambda data: 0.3),
    ),
    "flat_fan": KnownModeProblem(
        row_count=1000,
        mode=lambda data: 0 * data.x,
        noise=make_noise(
            center_at_mode(stats.gamma(3)), scale=lambda data: np.exp(1.5 * data.x - 1)
        ),
    ),
    "small": KnownModeProblem(
        row_count=100,
        mode=lambda data: 2 * compute_sine(data),
        noise=make_noise(center_at_mode(stats.gamma(3)), scale=lambda data: 0.4),
    ),
    "knee": KnownModeProblem(
        row_count=1000,
        mode=compute_sine,
        noise=make_noise(center_at_mode(stats.skewnorm(5))),
    ),
    "changing_skew": KnownModeProblem(
        row_count=3000,
        mode=compute_sine,
        noise=draw_noise_with_changing_skew,
    ),
    "large": KnownModeProblem(
        row_count=20_000,
        mode=compute_sine,
        noise=make_noise(center_at_mode(stats.lognorm(0.7)), scale=lambda data: 0.5 + data.x),
    ),
    "yao_li": KnownModeProblem(
        row_count=400,
        mode=lambda data: 1 + 3 * data.x + (1 + 2 * data.x) * YAO_LI_MODE,
        noise=make_noise(YAO_LI_SAMPLER, scale=lambda data: 1 + 2 * data.x),
        formula="y ~ x",
        params={"Intercept": 1 + YAO_LI_MODE, "x": 3 + 2 * YAO_LI_MODE},
    ),
    "linear_normal": make_linear_problem(
        row_count=200,
        noise=make_noise(center_at_mode(stats.norm())),
    ),
    "linear_skew": make_linear_problem(
        row_count=500,
        noise=make_noise(
            center_at_mode(stats.gamma(2.5)), scale=lambda data: 0.5 + 0.5 * data.z + 0.5 * data.g
        ),
    ),
    "opposite_skew": make_linear_problem(
        row_count=2000,
        noise=make_noise(center_at_mode(stats.gamma(3)), scale=lambda data: data.g - 0.5),
    ),
    "additive": KnownModeProblem(
        row_count=800,
        mode=lambda data: compute_sine(data) + 4 * (data.w - 0.5) ** 2 + data.g,
        noise=make_noise(center_at_mode(stats.lognorm(0.6)), scale=lambda data: 0.6),
        formula=ADDITIVE_FORMULA,
        params={"g": 1.0},
        null_term="s(z)",
    ),
    "strong_left": KnownModeProblem(
        row_count=700,
        mode=lambda data: np.sqrt(data.x + 0.05) * 3,
        noise=make_noise(center_at_mode(stats.invgamma(4)), scale=lambda data: -3 + data.x),
        is_held_out=True,
    ),
    "weibull": KnownModeProblem(
        row_count=300,
        mode=lambda data: np.cos(3 * np.pi * data.x),
        noise=make_noise(center_at_mode(stats.weibull_min(1.7))),
        is_held_out=True,
    ),
    "crossing_cloud": KnownModeProblem(
        row_count=1000,
        mode=lambda data: 2 * np.tanh(6 * data.x - 3),
        noise=draw_peak_in_uniform_background,
        is_held_out=True,
    ),
    "chirp": KnownModeProblem(
        row_count=2000,
        mode=lambda data: np.sin(14 * data.x**2),
        noise=make_noise(center_at_mode(stats.t(3)), scale=lambda data: 0.2 + 0.4 * data.x),
        is_held_out=True,
    ),
    "linear_small": make_linear_problem(
        row_count=100,
        noise=make_noise(center_at_mode(stats.lognorm(0.5))),
        is_held_out=True,
    ),
    "linear_large": make_linear_problem(
        row_count=10_000,
        noise=make_noise(center_at_mode(stats.fisk(3)), scale=lambda data: 1 + data.x),
    ),
    "additive_fan": KnownModeProblem(
        row_count=1500,
        mode=lambda data: np.abs(2 * data.x - 1) ** 1.5 + np.sin(5 * data.w),
        noise=make_noise(center_at_mode(stats.beta(2, 6)), scale=lambda data: 2 + 3 * data.w),
        formula=ADDITIVE_FORMULA,
        params={"g": 0.0},
        null_term="s(z)",
        is_held_out=True,
    ),
    "surface": KnownModeProblem(
        row_count=800,
        mode=lambda data: np.sin(5 * data.x * data.w) + data.w,
        noise=make_noise(center_at_mode(stats.gamma(4)), scale=lambda data: 0.2),
        formula="y ~ s(x, w, z)",
    ),
    "cliff": KnownModeProblem(
        row_count=1000,
        mode=compute_sine,
        noise=make_noise(lambda rng, size: rng.exponential(1, size)),
    ),
}
SHARED_WITH_PEERS = list(PROBLEMS)[:6]


def draw_other_predictors(rng, row_count):
    return {
        "w": rng.random(row_count),
        "z": rng.random(row_count),
        "g": rng.integers(2, size=row_count),
    }


def draw_sample(name: str, seed: int, row_count: int | None = None) -> pd.DataFrame:
    problem = PROBLEMS[name]
    problem_index = list(PROBLEMS).index(name)
    row_count = row_count or problem.row_count
    rng = np.random.default_rng([seed, problem_index])
    # A separate generator keeps x and the noise identical to those given to the R packages.
    predictor_rng = np.random.default_rng([seed, problem_index, 1])
    data = pd.DataFrame(
        {"x": rng.random(row_count), **draw_other_predictors(predictor_rng, row_count)}
    )
    return data.assign(y=problem.mode(data) + problem.noise(rng, data))


# Errors and coverage are averaged over these points.
GRID = pd.DataFrame(
    {"x": np.linspace(0.025, 0.975, 50), **draw_other_predictors(np.random.default_rng(0), 50)}
)
