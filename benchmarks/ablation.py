"""The effect of each constant in `Control`: the benchmarks are run with that one changed.

The new value disables the constant's mechanism, where a value can. Ratios are to the default fit.
Constants for irregular data are tested on real pairs, and the others on random problems.
"""

import argparse

import random_problems
import real_pairs
from common import compute_geometric_mean, print_table, run_in_parallel

from pymode import control
from pymode.distribution.peak import tabulate_peak

# The changed value of each field of `Control`.
CHANGES_ON_PROBLEMS = {
    "rank_share": 0,
    "amplitude_penalty_weight": 0,
    "boundary_margin": 0,
    "spacing_damping_power": 0,
    "linear_trend_scale": 0,
    "min_gain": 0,
    "max_scale_smooths": 0,
    "unresolved_share": 0,
    "undersmoothing": 1,
    "min_branch_height": 1,
    "max_knots": 20,
    "max_auxiliary_knots": 4,
    "lengthscale_prior_median": 0.03,
    "log_lengthscale_prior_sd": 0.1,
    "amplitude_cosine_count": 2,
    "log_amplitude_prior_sd": 0.01,
    "shape_rank": 3,
    "bandwidth_ratio": 1.5,
    "edge_softness": 0.2,
    "max_peak_shift": 1.5,
    "min_background_scale": 1,
    "misfit_sd": 0.1,
    "misfit_ratio": 1e-3,
    "misfit_lengthscale": 0.3,
    "symmetry_odds": 1e-3,
    "shape_prior_mean": (0, -2, 0, 0, 1.5),
    "shape_prior_sd": (3, 10, 40, 5, 3.5),
    "shape_term_max_sd": (1e-3, 1e-3, 1e-3),
    "wide_prior_sd": (1e-3, 1e-3, 1e-3),
}
CHANGES_ON_PAIRS = {
    "min_rows_per_scale_column": 0,
    "min_rounding_step": 0,
    "max_undamped_gap": 1,
    "max_edf_share": 1,
    "tie_ratio": 1,
    "max_exact_rounding_step": 1,
    "max_gap_ratio": 1e6,
    "min_branch_share": 0.1,
    "leverage_distance": 1e6,
    "min_point_mass_ratio": 1e6,
    "min_discrete_probability": 1,
}
# The kernel with which to test a constant that the default spline does not use.
KERNELS = {"linear_trend_scale": "gaussian"}


def score_with_constants(score_case, constants, kernel, case):
    """Score one case in a worker, with `constants` in place of their defaults."""
    # Access CONTROL through its module: this function's globals are pickled, which would copy it.
    vars(control.CONTROL).update(vars(control.Control(**constants)))
    tabulate_peak.cache_clear()
    return score_case(kernel, case)


def compare_problem_scores(scores, baseline):
    return {
        "error": compute_geometric_mean(scores.error / baseline.error),
        "pointwise": scores.pointwise.mean(),
        "simultaneous": scores.simultaneous.mean(),
        "width": compute_geometric_mean(scores.width / baseline.width),
    }


def compare_pair_scores(scores, baseline):
    ratios = (scores.hits / baseline.hits).fillna(real_pairs.CRASH_HIT_RATIO)
    ratios = ratios.clip(*real_pairs.HIT_RATIO_LIMITS)
    return {
        "flagged": str(scores.flagged.sum()),
        "hits": compute_geometric_mean(ratios),
        "pairs that move": str(((ratios - 1).abs() > 1e-6).sum()),
    }


def run_ablation(changes, score_case, cases, compare_scores, selected_names):
    """Print a row for each of `changes`, or only for any `selected_names`."""
    field_names = list(vars(control.CONTROL))
    if unknown_names := sorted(changes.keys() - field_names):
        raise KeyError(f"Control has no fields {unknown_names}. Update the changes in this file.")

    def score_cases(constants, kernel=None):
        return run_in_parallel(score_with_constants, cases, score_case, constants, kernel)

    default_scores = score_cases({})
    table = {"none": {"to": ""} | compare_scores(default_scores, default_scores)}
    for name in field_names:
        if name not in changes or (selected_names and name not in selected_names):
            continue
        kernel = KERNELS.get(name)
        scores = score_cases({name: changes[name]}, kernel)
        baseline = score_cases({}, kernel) if kernel else default_scores
        table[name] = {"to": str(changes[name])} | compare_scores(scores, baseline)
    print_table("changed", table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=50)
    parser.add_argument("--pairs", type=int, default=30)
    parser.add_argument("--only", nargs="+", default=[], help="change just these constants")
    args = parser.parse_args()
    run_ablation(
        changes=CHANGES_ON_PROBLEMS,
        score_case=random_problems.score_problem,
        cases=range(args.problems),
        compare_scores=compare_problem_scores,
        selected_names=args.only,
    )
    run_ablation(
        changes=CHANGES_ON_PAIRS,
        score_case=real_pairs.score_pair,
        cases=range(0, 2 * args.pairs, 2),
        compare_scores=compare_pair_scores,
        selected_names=args.only,
    )


if __name__ == "__main__":
    main()
