"""Time and memory, from the formula call, on one thread.

Parts: peers, features, huge and joint. The peers need R with hdrcde, and a Python with pyGAM,
which $PYGAM_PYTHON names: pyGAM 0.12 allows neither Python 3.15 nor SciPy 1.18.
If --only names features, just those are timed.
"""

import io
import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from functools import cache, partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from common import (
    ONE_THREAD,
    compute_rms,
    find_hdrcde_modes,
    measure_best_seconds,
    parse_arguments,
    print_table,
    run_parts,
    time_call,
)
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

import pymode
from pymode import modereg, multimodereg
from pymode.datasets import load_speed_flow
from pymode.sklearn import ModalRegressor

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reference import compute_kernel_matrix, solve_algorithm_1

TIMED_ROW_COUNTS = (100, 100_000, 1_000_000)
MEMORY_ROW_COUNTS = (100_000, 1_000_000)
CURVE_FORMULA = "y ~ s(x0)"
LINEAR_FORMULA = "line ~ " + " + ".join(f"x{index}" for index in range(10))
ADDITIVE_FORMULA = "sum ~ s(x0) + s(x1) + s(x2) + s(x3) + s(x4) + g"
FIXED_SETTINGS = {"bandwidth": 1.0, "lengthscale": 0.3, "lam": 1e-4}


def draw_noise(rng, row_count, scale=0.3):
    return scale * (rng.gamma(3, size=row_count) - 2)


@cache
def draw_data(row_count):
    """Return ten numeric predictors, a factor, and a response for each kind of model."""
    rng = np.random.default_rng(row_count)
    x = rng.random((row_count, 10))
    noise = draw_noise(rng, row_count)
    level = rng.integers(min(50, row_count // 20), size=row_count)
    y = np.sin(6 * x[:, 0]) + noise
    censoring_time = rng.exponential(6, row_count) - 2
    predictors = pd.DataFrame(x).add_prefix("x")
    return predictors.assign(
        y=y,
        line=x @ np.linspace(-1, 1, 10) + noise,
        sum=np.sin(x[:, :4] * [6, 2, 9, 4]).sum(axis=1) + level % 3 + noise,
        g=pd.Series(level).map("level {}".format),
        two=y + 5 * (rng.random(row_count) < 0.4),
        cut=np.minimum(y, censoring_time),
        seen=y <= censoring_time,
        cluster=np.arange(row_count) // 5,
        amount=np.exp(y / 2),
        floored=np.maximum(y, -0.5),
        rising=x[:, 0] ** 2 + noise,
    )


def render_plot(ax):
    ax.figure.canvas.draw()
    plt.close("all")


def save_and_load(result):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "fit")
        result.save(path)
        return pymode.load(path)


@cache
def get_pickled_result(row_count):
    return pickle.dumps(modereg(CURVE_FORMULA, draw_data(row_count)))


def make_fit_feature(formula=CURVE_FORMULA, **options):
    return lambda data: partial(modereg, formula, data, **options)


def make_result_feature(task):
    """Return a feature that calls ``task(result, data)`` on a result with empty caches."""
    return lambda data: partial(task, pickle.loads(get_pickled_result(len(data))), data)


FIT_FEATURES = {
    "one curve": make_fit_feature(),
    "linear, 10 predictors": make_fit_feature(LINEAR_FORMULA),
    "additive, 5 terms and a category": make_fit_feature(ADDITIVE_FORMULA),
    "joint, 2 predictors": make_fit_feature("sum ~ s(x0, x1)"),
    "interaction": make_fit_feature("sum ~ s(x0) + s(x1) + ti(x0, x1)"),
    "periodic": make_fit_feature("y ~ s(x0, period=1.05)"),
    "increasing": make_fit_feature("rising ~ s(x0, shape='increasing')"),
    "random effect": make_fit_feature("sum ~ s(x0) + (1 | g)"),
    "fixed effect": make_fit_feature("sum ~ s(x0) | g"),
    "log link": make_fit_feature("amount ~ s(x0)", link="log"),
    "pile": make_fit_feature("floored ~ s(x0)"),
    "fixed settings": make_fit_feature(**FIXED_SETTINGS),
    "ccv": make_fit_feature(bandwidth="ccv"),
    "theory": make_fit_feature(bandwidth="theory"),
    "plugin": make_fit_feature(LINEAR_FORMULA, bandwidth="plugin"),
    "l2": make_fit_feature(penalty="l2"),
    "l1": make_fit_feature(penalty="l1"),
    "matern32": make_fit_feature(kernel="matern32"),
    "epanechnikov": make_fit_feature(modal_kernel="epanechnikov"),
    "quartic": make_fit_feature(modal_kernel="quartic"),
    "triangular": make_fit_feature(modal_kernel="triangular"),
    "uniform": make_fit_feature(modal_kernel="uniform"),
    "uniform, fixed settings": make_fit_feature(modal_kernel="uniform", **FIXED_SETTINGS),
    "markov": make_fit_feature(dependence="markov"),
    "groups": make_fit_feature(groups="cluster"),
    "censored": make_fit_feature("cut ~ s(x0)", event="seen"),
    "multimodereg": lambda data: partial(multimodereg, "two ~ x0", data),
    "scikit-learn": lambda data: partial(ModalRegressor("gaussian").fit, data[["x0"]], data.y),
}
RESULT_TASKS = {
    "summary": lambda result, data: result.summary().as_text(),
    "predict": lambda result, data: result.predict(data),
    "confidence": lambda result, data: result.predict(data, "confidence"),
    "simultaneous": lambda result, data: result.predict(data, "confidence", simultaneous=True),
    "prediction": lambda result, data: result.predict(data, "prediction"),
    "density, 20 values": lambda result, data: result.density(data, np.linspace(-2, 3, 20)),
    "effects": lambda result, data: result.effects(),
    "adjusted": lambda result, data: result.adjusted("x0", pairwise=True),
    "slopes": lambda result, data: result.slopes("x0"),
    "compare, 2 models": lambda result, data: pymode.compare(result, result.update("y ~ x0")),
    "bootstrap": lambda result, data: result.bootstrap(),
    "bandwidth_diagnostics": lambda result, data: result.bandwidth_diagnostics(),
    "dependence_diagnostics": lambda result, data: result.dependence_diagnostics(),
    "plot": lambda result, data: render_plot(result.plot()),
    "plot_slices": lambda result, data: render_plot(result.plot_slices()),
    "plot_terms": lambda result, data: render_plot(result.plot_terms()),
    "plot_diagnostics": lambda result, data: render_plot(result.plot_diagnostics()),
    "save and load": lambda result, data: save_and_load(result),
}
# A feature takes the data, does any untimed setup, and returns the task to time.
FEATURES = FIT_FEATURES | {name: make_result_feature(task) for name, task in RESULT_TASKS.items()}


def measure_peak_megabytes(task):
    tracemalloc.start()
    task()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def measure_features(args):
    table = {}
    for name in [name for name in args.only if name in FEATURES] or FEATURES:
        table[name] = {}
        for row_count in TIMED_ROW_COUNTS:
            make_task = partial(FEATURES[name], draw_data(row_count))
            table[name][f"{row_count:,} rows, s"] = measure_best_seconds(make_task=make_task)
        for row_count in MEMORY_ROW_COUNTS:
            megabytes = measure_peak_megabytes(FEATURES[name](draw_data(row_count)))
            table[name][f"{row_count:,} rows, MB"] = f"{megabytes:.0f}"
    print_table("feature", table)


def compare_times(task, peer):
    """Time `task` beside `peer`, which is a task or seconds that were already measured."""
    seconds = measure_best_seconds(task)
    peer_seconds = measure_best_seconds(peer) if callable(peer) else peer
    return {"pymode, s": seconds, "peer, s": peer_seconds, "times faster": peer_seconds / seconds}


def make_subprocess_task(code):
    return partial(subprocess.run, [sys.executable, "-c", code], check=True)


def time_pygam(data):
    """Return the seconds of pyGAM's grid search for `ADDITIVE_FORMULA`."""
    code = (
        "import sys, time, numpy; from pygam import LinearGAM, f, s; "
        "d = numpy.loadtxt(sys.stdin); start = time.perf_counter(); "
        "model = LinearGAM(s(0) + s(1) + s(2) + s(3) + s(4) + f(5)); "
        "model.gridsearch(d[:, :-1], d[:, -1], progress=False); print(time.perf_counter() - start)"
    )
    level_codes, _ = pd.factorize(data.g)
    buffer = io.StringIO()
    np.savetxt(buffer, np.c_[data.iloc[:, :5], level_codes, data["sum"]])
    output = subprocess.check_output(
        [os.environ["PYGAM_PYTHON"], "-c", code],
        input=buffer.getvalue(),
        env=os.environ | ONE_THREAD,
        text=True,
    )
    return float(output)


def time_kernel_ridge_search(lane):
    grid = {"alpha": np.logspace(-3, 1, 5), "gamma": np.logspace(-1, 2, 4) / lane.flow.var()}
    search = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=5)
    return measure_best_seconds(partial(search.fit, lane[["flow"]], lane.speed))


def time_hdrcde(lane):
    grid = np.linspace(lane.flow.min(), lane.flow.max(), 50)
    return find_hdrcde_modes(lane.set_axis(["x", "y"], axis=1), grid).seconds[0]


def fit_dense_reference(data):
    """Run the paper's Algorithm 1 on the full kernel matrix, at `FIXED_SETTINGS`."""
    gram = compute_kernel_matrix(data.x0, FIXED_SETTINGS["lengthscale"])
    penalty_weight = 2 * FIXED_SETTINGS["lam"] * len(data)
    initial_values = np.full(len(data), data.y.median())
    tolerance = 1e-5
    solve_algorithm_1(
        gram, data.y, FIXED_SETTINGS["bandwidth"], penalty_weight, initial_values, tolerance
    )


def compare_with_peers(args):
    lane = load_speed_flow(2)
    small_data = draw_data(5_000)
    medium_data = draw_data(100_000)
    large_data = draw_data(1_000_000)
    fit_lane = partial(modereg, "speed ~ flow", lane, kernel="gaussian")
    search_seconds = time_kernel_ridge_search(lane)
    hdrcde_seconds = time_hdrcde(lane)
    quantreg_seconds = measure_best_seconds(
        lambda: smf.quantreg(LINEAR_FORMULA, large_data).fit().bse
    )
    comparisons = {
        "lane 2 / GridSearchCV": (fit_lane, search_seconds),
        "lane 2, ccv / GridSearchCV": (partial(fit_lane, bandwidth="ccv"), search_seconds),
        "lane 2 / hdrcde": (fit_lane, hdrcde_seconds),
        "lane 2, multimodereg / hdrcde": (
            partial(multimodereg, "speed ~ flow", lane),
            hdrcde_seconds,
        ),
        "lane 2, bootstrap / GridSearchCV": (fit_lane().bootstrap, search_seconds),
        "lane 2, l1 / default fit": (partial(fit_lane, penalty="l1"), fit_lane),
        "fixed settings, 5,000 / dense Algorithm 1": (
            partial(modereg, CURVE_FORMULA, small_data, **FIXED_SETTINGS),
            partial(fit_dense_reference, small_data),
        ),
        "linear, 1,000,000 x 10 / quantreg": (
            lambda: modereg(LINEAR_FORMULA, large_data).bse,
            quantreg_seconds,
        ),
        "additive, 100,000 / pyGAM gridsearch": (
            partial(modereg, ADDITIVE_FORMULA, medium_data),
            time_pygam(medium_data),
        ),
        "import / pandas, patsy, scipy.linalg": (
            make_subprocess_task("import pymode"),
            make_subprocess_task("import pandas, patsy, scipy.linalg"),
        ),
    }
    table = {name: compare_times(task, peer) for name, (task, peer) in comparisons.items()}
    print_table("work / peer", table)


def measure_ten_million_rows(args):
    rng = np.random.default_rng(0)
    x = rng.random(10_000_000)
    data = pd.DataFrame({"x0": x, "y": np.sin(6 * x) + draw_noise(rng, len(x))})
    task = partial(modereg, CURVE_FORMULA, data)
    result, seconds = time_call(task)
    scores = {
        "s": seconds,
        "MB": f"{measure_peak_megabytes(task):.0f}",
        "error": compute_rms(result.predict() - np.sin(6 * x)),
    }
    print_table("one curve", {"10,000,000 rows": scores})


def measure_joint_kernel(args):
    """Compare the default low-rank basis of a joint kernel with the full-rank one."""
    row_count = 4_000
    training_count = 3_000
    table = {}
    for predictor_count in (5, 10, 20):
        rng = np.random.default_rng(predictor_count)
        x = pd.DataFrame(rng.random((row_count, predictor_count))).add_prefix("x")
        mode = np.sin(4 * x.x0 * x.x1) + np.cos(3 * x).sum(axis=1) / np.sqrt(predictor_count)
        data = x.assign(y=mode + draw_noise(rng, row_count, scale=0.15))[:training_count]
        scores = {}
        for name, max_rank in {"default": None, "exact": training_count}.items():
            task = partial(modereg, "y ~ .", data, kernel="gaussian", max_rank=max_rank)
            result, seconds = time_call(task)
            scores[f"{name}, s"] = seconds
            errors = result.predict(x[training_count:]) - mode[training_count:]
            scores[f"{name} error"] = compute_rms(errors)
        table[f"{predictor_count} predictors"] = scores
    print_table("3,000 rows", table)


def main():
    args = parse_arguments(__doc__, sample_count=0)
    if FEATURES.keys() & args.only:
        args.only.append("features")
    warnings.filterwarnings("ignore", message=".*outside the range")
    plt.switch_backend("Agg")
    parts = {
        "peers": compare_with_peers,
        "features": measure_features,
        "huge": measure_ten_million_rows,
        "joint": measure_joint_kernel,
    }
    with threadpool_limits(1):
        run_parts(args, parts)


if __name__ == "__main__":
    main()
