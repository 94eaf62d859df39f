"""multimodereg: error on known branches beside hdrcde, spurious branches, and prediction sets.

Parts: unimodal, and mixtures, which needs R with hdrcde.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import (
    HOLDOUT_SEED_OFFSET,
    find_hdrcde_modes,
    get_seeds,
    parse_arguments,
    print_table,
    run_in_parallel,
    run_parts,
)
from problems import GRID, draw_sample

from pymode import multimodereg


class TrueBranch(NamedTuple):
    probability: float
    curve: Callable
    sd: float


class MixtureProblem(NamedTuple):
    row_count: int
    branches: list[TrueBranch]


MIXTURES = {
    "two": MixtureProblem(
        row_count=500,
        branches=[
            TrueBranch(probability=0.6, curve=lambda x: 3 + np.sin(2 * np.pi * x), sd=0.3),
            TrueBranch(probability=0.4, curve=lambda x: -2 * x, sd=0.3),
        ],
    ),
    "two, unequal": MixtureProblem(
        row_count=800,
        branches=[
            TrueBranch(probability=0.8, curve=lambda x: 4 * x**2, sd=0.25),
            TrueBranch(probability=0.2, curve=lambda x: -4 + x, sd=0.6),
        ],
    ),
    "three": MixtureProblem(
        row_count=900,
        branches=[
            TrueBranch(probability=0.4, curve=lambda x: 4 + 2 * x, sd=0.3),
            TrueBranch(probability=0.35, curve=lambda x: np.cos(4 * x), sd=0.3),
            TrueBranch(probability=0.25, curve=lambda x: -4 - 2 * x**2, sd=0.4),
        ],
    ),
}
UNIMODAL_PROBLEMS = [
    "gaussian",
    "gamma",
    "lognormal",
    "cauchy",
    "small",
    "large",
    "strong_left",
    "chirp",
]
PEER_SAMPLE_COUNT = 10


def draw_mixture(name, seed):
    row_count, branches = MIXTURES[name]
    rng = np.random.default_rng([seed, row_count])
    x = rng.random(row_count)
    probabilities = [branch.probability for branch in branches]
    branch_indices = rng.choice(len(branches), row_count, p=probabilities)
    draws = [rng.normal(branch.curve(x), branch.sd) for branch in branches]
    return pd.DataFrame({"x": x, "y": np.choose(branch_indices, draws)})


def compute_hausdorff_distance(name, modes):
    """Return the distance between the estimated and true sets of modes, averaged over x."""
    distances = []
    for x, estimated_modes in modes.groupby("x")["mode"]:
        true_modes = [branch.curve(x) for branch in MIXTURES[name].branches]
        pairwise = np.abs(estimated_modes.to_numpy()[:, None] - true_modes)
        distances.append(max(pairwise.min(axis=0).max(), pairwise.min(axis=1).max()))
    return np.mean(distances)


def score_mixture(name, first_seed, seed):
    data = draw_mixture(name, seed)
    new_data = draw_mixture(name, seed + HOLDOUT_SEED_OFFSET)
    result = multimodereg("y ~ x", data)
    intervals = result.prediction_set(new_data, alpha=0.1)
    covered_count = new_data.y[intervals.index].between(intervals.lower, intervals.upper).sum()
    scores = {
        "error": compute_hausdorff_distance(name, result.predict(GRID)),
        "90% set covers": covered_count / len(new_data),
    }
    if seed < first_seed + PEER_SAMPLE_COUNT:
        # hdrcde is given the true number of branches, and the better of its two outputs counts.
        modes = find_hdrcde_modes(data, GRID.x, start_count=len(MIXTURES[name].branches)).dropna()
        scores["hdrcde"] = min(
            compute_hausdorff_distance(name, modes),
            compute_hausdorff_distance(name, modes[modes.kept]),
        )
        scores["same samples"] = scores["error"]
    return scores


def score_unimodal(name, seed):
    mode_counts = multimodereg("y ~ x", draw_sample(name, seed)).predict(GRID).groupby("x").size()
    return {"points with one mode": (mode_counts == 1).mean()}


def measure_unimodal(args):
    table = {
        name: run_in_parallel(score_unimodal, get_seeds(args), name).mean()
        for name in UNIMODAL_PROBLEMS
    }
    print_table("noise", table)


def measure_mixtures(args):
    table = {
        name: run_in_parallel(score_mixture, get_seeds(args), name, args.first_seed).median()
        for name in MIXTURES
    }
    print_table("branches", table)


def main():
    parts = {"unimodal": measure_unimodal, "mixtures": measure_mixtures}
    run_parts(parse_arguments(__doc__, sample_count=50), parts)


if __name__ == "__main__":
    main()
