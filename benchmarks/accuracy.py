"""Error, coverage and width of the default fit, on problems whose mode is known.

Parts: peers, held_out (needs R with hdrcde), growth, rules and coverage.
If --only names problems, the coverage part runs on just those.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    HOLDOUT_SEED_OFFSET,
    compute_geometric_mean,
    compute_rms,
    find_hdrcde_modes,
    get_seeds,
    is_covered,
    parse_arguments,
    print_table,
    run_in_parallel,
    run_parts,
)
from problems import GRID, PROBLEMS, SHARED_WITH_PEERS, draw_sample

from pymode import modereg

MODE_PEERS = ["hdrcde", "lpme", "dirttee"]
PEER_SEEDS = range(10)
NEW_ROW_COUNT = 2_000
# The true noise's equal-tailed interval is simulated at this many new rows, by this many draws.
REFERENCE_ROW_COUNT = 50
REFERENCE_DRAW_COUNT = 400


def compute_grid_error(result, name):
    return float(compute_rms(result.predict(GRID) - PROBLEMS[name].mode(GRID)))


def score_error(name, row_count, options, seed):
    result = modereg(PROBLEMS[name].formula, draw_sample(name, seed, row_count), **options)
    return {"error": compute_grid_error(result, name)}


def compute_median_error(name, seeds, row_count=None, **options):
    return run_in_parallel(score_error, seeds, name, row_count, options).error.median()


def compare_with_recorded_peers(args):
    table = pd.read_csv(Path(__file__).with_name("peers.csv"))
    table = table.pivot(index="scenario", columns="peer", values="median_error")
    table = table.loc[SHARED_WITH_PEERS, [*MODE_PEERS, "mgcv"]]
    table.insert(0, "pymode", [compute_median_error(name, PEER_SEEDS) for name in table.index])
    table["ratio to best"] = table.pymode / table[MODE_PEERS].min(axis=1)
    print_table("median error", table.to_dict("index"))
    print(f"\nGeometric mean of the ratios: {compute_geometric_mean(table['ratio to best']):.2f}")


def score_against_hdrcde(name, seed):
    data = draw_sample(name, seed)
    modes = find_hdrcde_modes(data, GRID.x, start_count=4).dropna()
    highest_modes = modes.loc[modes.groupby("x").density.idxmax()]
    return {
        "pymode": compute_grid_error(modereg(PROBLEMS[name].formula, data), name),
        "hdrcde": compute_rms(highest_modes["mode"] - PROBLEMS[name].mode(highest_modes)),
    }


def compare_on_held_out_problems(args):
    table = {}
    for name, problem in PROBLEMS.items():
        if problem.is_held_out and problem.formula == "y ~ s(x)":
            errors = run_in_parallel(score_against_hdrcde, get_seeds(args)[:10], name).median()
            table[name] = {**errors, "ratio": errors.pymode / errors.hdrcde}
    print_table("median error", table)


def measure_error_by_row_count(args):
    seeds = get_seeds(args)[:20]
    table = {
        name: {
            f"{row_count:,} rows": compute_median_error(name, seeds, row_count)
            for row_count in (200, 2_000, 20_000, 200_000)
        }
        for name in SHARED_WITH_PEERS
    }
    print_table("median error", table)


def compare_bandwidth_rules(args):
    seeds = get_seeds(args)[:40]
    table = {}
    for name in [*SHARED_WITH_PEERS, "yao_li", "linear_skew"]:
        rules = ["auto", "ccv", "theory"]
        if "s(" not in PROBLEMS[name].formula:
            rules.append("plugin")
        table[name] = {rule: compute_median_error(name, seeds, bandwidth=rule) for rule in rules}
    print_table("median error", table)


def score_intervals(name, seed):
    """Return the error of one fit, and the coverage and width of each kind of interval."""
    problem = PROBLEMS[name]
    result = modereg(problem.formula, draw_sample(name, seed))
    true_modes = problem.mode(GRID)
    band = result.predict(GRID, "confidence")
    simultaneous_band = result.predict(GRID, "confidence", simultaneous=True)
    scores = {
        "error": compute_grid_error(result, name),
        "width": (band.upper - band.lower).mean(),
        "pointwise": is_covered(band, true_modes).mean(),
        "simultaneous": is_covered(simultaneous_band, true_modes).all(),
    }
    for term, true_value in problem.params.items():
        scores[f"coef {term}"] = is_covered(result.conf_int(), true_value)[term]
    if problem.null_term:
        scores[f"coef {problem.null_term}"] = result.smooth_table.pvalue[problem.null_term] > 0.05

    new_data = draw_sample(name, seed + HOLDOUT_SEED_OFFSET, NEW_ROW_COUNT)
    intervals = {}
    for level in (95, 80):
        intervals[level] = result.predict(new_data, "prediction", alpha=1 - level / 100)
        scores[f"{level}% covers"] = is_covered(intervals[level], new_data.y).mean()
    noise_draws = [
        problem.noise(np.random.default_rng([seed, index]), new_data[:REFERENCE_ROW_COUNT])
        for index in range(REFERENCE_DRAW_COUNT)
    ]
    equal_tailed_width = np.diff(np.quantile(noise_draws, [0.1, 0.9], axis=0), axis=0).mean()
    width = (intervals[80].upper - intervals[80].lower)[:REFERENCE_ROW_COUNT].mean()
    scores["80% width / equal-tailed"] = width / equal_tailed_width
    return scores


def format_label(name):
    return f"{name} *" if PROBLEMS[name].is_held_out else name


def measure_coverage(args):
    names = [name for name in args.only if name in PROBLEMS] or PROBLEMS
    band_table = {}
    coefficient_table = {}
    prediction_table = {}
    for name in names:
        scores = run_in_parallel(score_intervals, get_seeds(args), name)
        label = format_label(name)
        band_table[label] = {
            "rows": str(PROBLEMS[name].row_count),
            "median error": scores.error.median(),
            "worst error": scores.error.max(),
            "pointwise": scores.pointwise.mean(),
            "simultaneous": scores.simultaneous.mean(),
            "width / RMSE": scores.width.mean() / compute_rms(scores.error),
        }
        for column in scores.filter(like="coef "):
            term = column.removeprefix("coef ")
            coefficient_table[f"{label}, {term}"] = {"conf_int or test": scores[column].mean()}
        prediction_table[label] = scores.filter(like="%").mean()
    print_table("problem", band_table)
    print_table("coverage", coefficient_table)
    print_table("problem", prediction_table)


def main():
    args = parse_arguments(__doc__, sample_count=200)
    if PROBLEMS.keys() & args.only:
        args.only.append("coverage")
    parts = {
        "peers": compare_with_recorded_peers,
        "held_out": compare_on_held_out_problems,
        "growth": measure_error_by_row_count,
        "rules": compare_bandwidth_rules,
        "coverage": measure_coverage,
    }
    run_parts(args, parts)


if __name__ == "__main__":
    main()
