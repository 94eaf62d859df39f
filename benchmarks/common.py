"""Helpers shared by the benchmarks: arguments, parallel runs, timing, tables and calls to R."""

import argparse
import io
import os
import subprocess
import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
HOLDOUT_SEED_OFFSET = 10**6  # added to a seed to draw independent rows from the same problem
MAX_REPEATED_SECONDS = 3


def parse_arguments(
    description: str, sample_count: int, **list_options: list
) -> argparse.Namespace:
    """Parse the shared options, and a ``--NAME`` for each default in `list_options`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--samples", type=int, default=sample_count, help="samples of each problem")
    parser.add_argument("--first-seed", type=int, default=5000)
    parser.add_argument("--only", nargs="+", default=[], help="run just these parts or problems")
    for name, default in list_options.items():
        parser.add_argument(f"--{name}", nargs="+", default=default)
    return parser.parse_args()


def get_seeds(args: argparse.Namespace) -> range:
    return range(args.first_seed, args.first_seed + args.samples)


def run_parts(args: argparse.Namespace, parts: dict[str, Callable]) -> None:
    """Call ``part(args)`` for each part that --only names, or by default for all."""
    for name, part in parts.items():
        if name in args.only or not args.only:
            part(args)


def _call_without_extrapolation_warnings(task, *args):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*outside the range")
        return task(*args)


def run_in_parallel(task, cases, *args) -> pd.DataFrame:
    """Call ``task(*args, case)`` for each case, usually a seed; each returned dict is a row."""
    calls = (delayed(_call_without_extrapolation_warnings)(task, *args, case) for case in cases)
    return pd.DataFrame(Parallel(n_jobs=-1)(calls))


def is_covered(intervals: pd.DataFrame, truth) -> pd.Series:
    """Return whether `truth` lies between the last two columns of `intervals`."""
    return (intervals.iloc[:, -2] <= truth) & (truth <= intervals.iloc[:, -1])


def compute_rms(errors):
    """Return the root mean square."""
    return np.sqrt(np.mean(errors**2))


def compute_geometric_mean(ratios: pd.Series):
    """Return the geometric mean, skipping NaN."""
    return np.exp(np.log(ratios).mean())


def time_call(task):
    """Return the result of ``task()`` and the seconds that it took."""
    start = time.perf_counter()
    result = task()
    return result, time.perf_counter() - start


def measure_best_seconds(task=None, *, make_task=None):
    """Return the shortest time of three runs of `task`, or the time of one run if it is long.

    Pass `make_task` instead if each run needs a new task. Making it is not timed.
    """

    def measure_once():
        _, seconds = time_call(task or make_task())
        return seconds

    first_seconds = measure_once()
    if first_seconds > MAX_REPEATED_SECONDS:
        return first_seconds
    return min(first_seconds, measure_once(), measure_once())


def _format_cell(value) -> str:
    if pd.isna(value):
        return ""
    return value if isinstance(value, str) else f"{value:.3g}"


def print_table(title: str, rows: dict) -> None:
    """Print a Markdown table with a row for each key of `rows`."""
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"\n| {title} | {' | '.join(map(str, table.columns))} |")
    print("| --- " * (table.shape[1] + 1) + "|")
    for name, cells in table.map(_format_cell).iterrows():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def run_r(code: str, data: pd.DataFrame) -> pd.DataFrame:
    """Run R code that reads the frame `d` and sets the frame `out`. $RSCRIPT names the program."""
    script = f"d <- read.csv('stdin'); {code}; cat('\\nRESULT\\n'); write.csv(out, row.names=FALSE)"
    process = subprocess.run(
        [os.environ.get("RSCRIPT", "Rscript"), "-e", script],
        input=data.to_csv(index=False),
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
        check=True,
    )
    return pd.read_csv(io.StringIO(process.stdout.rpartition("RESULT\n")[2]))


def find_hdrcde_modes(data: pd.DataFrame, grid, start_count: int = 2) -> pd.DataFrame:
    """Return hdrcde's modes at `grid`, and its time in seconds including bandwidth selection."""
    code = (
        f"pdf(NULL); suppressMessages(library(hdrcde)); at <- c({', '.join(map(str, grid))}); "
        f"seconds <- system.time(m <- modalreg(d$x, d$y, xfix=at, P={start_count}, "
        "plot.type=c('n', 1)))[3]; "
        f"out <- data.frame(x=rep(at, each={start_count}), mode=as.vector(m$fitted.values), "
        "density=as.vector(m$density), kept=as.vector(m$density > m$threshold), "
        "seconds=unname(seconds))"
    )
    return run_r(code, data[["x", "y"]])
