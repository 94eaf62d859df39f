"""Comparison of fitted models by cross-validation."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats
from pymode.dependence.sampling import Clustered, Independent
from pymode.inference import comparison
from pymode.inference.fitted import FittedModel
from pymode.options import require_count
from pymode.results.modal import ModalResults
from pymode.runtime import map_in_parallel, run_job

MIN_PREDICTED_WEIGHT = 0.5  # the fraction of the weight that all models must be able to predict
FLOAT_FORMAT = "{:.4g}".format


class ComparisonTable(pd.DataFrame):
    """A DataFrame that displays every number with four significant digits."""

    def __repr__(self) -> str:
        return self.to_string(float_format=FLOAT_FORMAT)

    def _repr_html_(self) -> str:
        return self.to_html(float_format=FLOAT_FORMAT)


class _ScoreSummary(NamedTuple):
    """Each model's mean score, its difference from the best, and that difference's error."""

    mean: Floats
    difference: Floats
    standard_error: list[float]


def compare(*results: ModalResults, folds: int = 10, seed: int = 0) -> pd.DataFrame:
    """Rank models of the same rows and response by cross-validation.

    Every model is refitted and retuned on the same folds. The folds keep clusters intact, and split
    a time series into blocks. ``n_jobs`` and ``progress`` are those of the first model.

    Parameters
    ----------
    *results : ModalResults
        Two or more fits.
    folds : int, default 10
        The number of folds. It is reduced to the number of clusters if that is smaller.
    seed : int, default 0
        The seed for the assignment of rows to folds.

    Returns
    -------
    DataFrame
        A row for each model, in the order given, with these columns:

        - ``formula``, any arguments in which the models differ, and ``edf``.
        - ``score``: the held-out density at the prediction, for a row of typical spread. Higher
          is better.
        - ``difference``, ``std_error``: the score minus the best score, and its standard error.
        - ``log_score``: the mean held-out log likelihood.
        - ``log_std_error``: the standard error of ``log_score`` minus the best ``log_score``.
    """
    if len(results) < 2 or not all(isinstance(result, ModalResults) for result in results):
        raise TypeError(
            "compare needs two or more results of modereg, as in compare(a, b) or compare(*fits)."
        )
    require_count("folds", folds, 2)
    require_count("seed", seed, 0)
    fits = [result._fit for result in results]
    for fit in fits:
        fit.require_in_memory("compare()")
    first_fit = fits[0]
    for index, fit in enumerate(fits[1:], start=1):
        _require_same_data(first_fit, fit, index)

    sampling = comparison.choose_shared_sampling(fits)
    modes, log_likelihoods = _cross_validate_models(results, sampling, folds, seed)
    scores = _summarize_modal_scores(fits, modes, sampling)
    log_weights = first_fit.training.input_weights * np.isfinite(log_likelihoods).all(axis=0)
    log_weights /= log_weights.sum()
    log_scores = _summarize_scores(np.nan_to_num(log_likelihoods), log_weights, sampling)
    return ComparisonTable(
        {
            "formula": [result.formula for result in results],
            **_find_differing_arguments(fits),
            "edf": [result.edf for result in results],
            "score": scores.mean,
            "difference": scores.difference,
            "std_error": scores.standard_error,
            "log_score": log_scores.mean,
            "log_std_error": log_scores.standard_error,
        }
    )


def _cross_validate_models(
    results: Sequence[ModalResults], sampling: Independent, fold_count: int, seed: int
) -> tuple[Floats, Floats]:
    """Return the held-out modes and log likelihoods, each of shape (model_count, row_count)."""
    first_fit = results[0]._fit
    row_count = len(first_fit.training.data)
    fold_count = min(
        fold_count, sampling.cluster_count if isinstance(sampling, Clustered) else row_count
    )
    rng = np.random.default_rng(seed)
    train_masks, test_masks = sampling.draw_folds(
        first_fit.training.row_fit.working.score, fold_count, rng
    )
    tasks = [
        (result, is_train, is_test)
        for result in results
        for is_train, is_test in zip(train_masks, test_masks, strict=True)
    ]
    options = first_fit.options
    with run_job("compare", options.progress, len(tasks)):
        outputs = map_in_parallel(comparison.predict_held_out, tasks, options.n_jobs, "processes")
    modes = np.empty((len(results), row_count))
    log_likelihoods = np.empty((len(results), row_count))
    destinations = product(range(len(results)), test_masks)
    for (model_index, is_test), output in zip(destinations, outputs, strict=True):
        fold_modes, fold_log_likelihoods = output
        modes[model_index, is_test] = fold_modes
        log_likelihoods[model_index, is_test] = fold_log_likelihoods
    return modes, log_likelihoods


def _summarize_modal_scores(
    fits: list[FittedModel], modes: Floats, sampling: Independent
) -> _ScoreSummary:
    """Score held-out `modes` by the density of their residuals at zero, on one common scale."""
    first_fit = fits[0]
    weights = first_fit.training.outcome_weights * np.isfinite(modes).all(axis=0)
    if weights.sum() < MIN_PREDICTED_WEIGHT * first_fit.training.outcome_weights.sum():
        raise ValueError(
            "Most held-out rows cannot be predicted, as when a model has a level for each of the "
            "groups that the folds hold out. Use (1 | g) for those, or fit without groups=."
        )
    weights /= weights.sum()
    peak_scales = comparison.choose_shared_peak_scale(fits, weights)
    row_scores = comparison.compute_density_scores(
        np.nan_to_num(first_fit.training.data.response - modes) / peak_scales
    )
    # The geometric mean of the scales converts the densities back to the response's units.
    row_scores /= np.exp(weights @ np.log(peak_scales))
    return _summarize_scores(row_scores, weights, sampling)


def _summarize_scores(row_scores: Floats, weights: Floats, sampling: Independent) -> _ScoreSummary:
    """Average `row_scores` of shape (model_count, row_count) with `weights` that sum to 1."""
    mean_scores = row_scores @ weights
    row_differences = row_scores - row_scores[np.argmax(mean_scores)]
    return _ScoreSummary(
        mean=mean_scores,
        difference=row_differences @ weights,
        standard_error=[
            comparison.compute_paired_standard_error(differences, weights, sampling)
            for differences in row_differences
        ],
    )


def _get_model_arguments(fit: FittedModel) -> dict[str, Any]:
    """Return the arguments of `modereg`, other than the formula, that define a model."""
    options = fit.options
    return {
        "link": options.link,
        "kernel": options.kernel,
        "modal_kernel": options.modal_kernel,
        "bandwidth": options.bandwidth,
        "lengthscale": options.lengthscale,
        "lam": options.lam,
        "debias": options.debias,
        "penalty": options.penalty,
        "spread": fit.design.spread.text if fit.design.spread else "auto",
        "skew": fit.design.skew.text if fit.design.skew else "auto",
        "response_type": options.response_type,
        "limits": options.limits,
    }


def _find_differing_arguments(fits: list[FittedModel]) -> dict[str, list[Any]]:
    """Return each fit's value of every argument that is not the same for all `fits`."""
    model_arguments = [_get_model_arguments(fit) for fit in fits]
    columns = {}
    for name in model_arguments[0]:
        values = [arguments[name] for arguments in model_arguments]
        if len({repr(value) for value in values}) > 1:  # values may be unhashable
            columns[name] = values
    return columns


def _require_same_data(first_fit: FittedModel, other_fit: FittedModel, other_index: int) -> None:
    """Raise ValueError unless both fits have the same rows, response, weights and censoring."""
    first = first_fit.training.data
    other = other_fit.training.data
    subject = f"results[0] and results[{other_index}]"
    if not first.index.equals(other.index):
        raise ValueError(
            f"{subject} were fitted to different rows ({len(first):,} and {len(other):,}). "
            "Drop the rows with a missing value in either model, and fit both to the same frame."
        )
    if not np.array_equal(first.response, other.response):
        raise ValueError(
            f"{subject} have different responses ({first.design.formula.response} and "
            f"{other.design.formula.response}), so their densities are not comparable. To compare "
            "scales, keep the response and change link=."
        )
    if not (
        np.allclose(first.compute_case_weights(), other.compute_case_weights(), atol=0)
        and np.array_equal(first.bounds.lower, other.bounds.lower)
        and np.array_equal(first.bounds.upper, other.bounds.upper)
    ):
        raise ValueError(
            f"compare() requires identical weights= and censoring; {subject} weigh or censor "
            "their rows differently."
        )
