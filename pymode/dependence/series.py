"""Autocorrelations, autoregressions, and tests for serial dependence and for sorted rows."""

import numpy as np
from scipy.linalg import solve_toeplitz
from scipy.special import chdtrc

from pymode.arrays import TINY, Floats

# Autoregressions
MAX_ORDER = 12
ROWS_PER_AR_COEFFICIENT = 10
ORDER_PENALTY = 2.5  # for each coefficient, in the information criterion; AIC has 2
MIN_INNOVATION_VARIANCE = 1e-12  # as a share of the series' variance

# The block bootstrap
FFT_LENGTH = 4096
MAX_VARIANCE_LOSS = 0.05
MIN_BLOCK_COUNT = 12

# The test for serial dependence
MIN_SERIES_LENGTH = 30
SIGNIFICANCE_LEVEL = 0.005
MIN_CORRELATION_SUM = 0.05  # less is ignored, however significant
MAX_TEST_LAG = 10
ROWS_PER_TEST_LAG = 5
COSINES_PER_RUN = 12
ROWS_PER_COSINE = 10
ASSUMED_MODEL_DF = 12

# The tests for sorted rows
MAX_SORTED_RUNS = 5
MIN_STEPS_PER_REVERSAL = 10
MIN_TIED_SHARE = 0.1  # of adjacent rows, for a predictor to define groups
MAX_REVERSAL_RATIO = 0.05  # of steps against the order of a sorted response, to those along it


def compute_autocorrelation(series: Floats, max_lag: int) -> Floats:
    """Return the autocorrelations at lags 0 to `max_lag`; all are 0 for a constant series."""
    centered = series - series.mean()
    products = [centered[lag:] @ centered[: len(centered) - lag] for lag in range(max_lag + 1)]
    return np.array(products) / max(products[0], TINY)


def fit_autoregression(series: Floats, max_order: int = MAX_ORDER) -> Floats:
    """Fit an AR(p) model by the Yule-Walker equations, and return its whitening filter.

    The order p, at most `max_order`, minimizes ``n log(innovation variance) + ORDER_PENALTY * p``.

    Returns
    -------
    ndarray of shape (p + 1,)
        ``[1, -a_1, ..., -a_p]``, where a are the autoregressive coefficients.
    """
    correlations = compute_autocorrelation(
        series, min(max_order, len(series) // ROWS_PER_AR_COEFFICIENT)
    )
    if not correlations[0] > 0.5:  # it is 1 unless the series is constant
        return np.ones(1)
    best_coef = np.zeros(0)
    best_criterion = 0.0
    for order in range(1, len(correlations)):
        lagged = correlations[1 : order + 1]
        coef = solve_toeplitz(correlations[:order], lagged)
        innovation_variance = max(1 - coef @ lagged, MIN_INNOVATION_VARIANCE)
        criterion = len(series) * np.log(innovation_variance) + ORDER_PENALTY * order
        if criterion < best_criterion:
            best_coef = coef
            best_criterion = criterion
    return np.r_[1.0, -best_coef]


def choose_block_length(series: Floats) -> int:
    """Return the block length at which a block bootstrap keeps 95% of the variance of a sum.

    Blocks of length b lose the share ``2 sum(k gamma_k) / (b S(0))`` of it, where gamma and S are
    the autocovariances and the spectrum of a fitted autoregression.
    """
    whitening_filter = fit_autoregression(series)
    spectrum = 1 / np.abs(np.fft.rfft(whitening_filter, FFT_LENGTH)) ** 2
    lag_count = FFT_LENGTH // 2
    autocovariances = np.fft.irfft(spectrum)[:lag_count]
    loss_times_length = 2 * abs(np.arange(lag_count) @ autocovariances) / spectrum[0]
    max_length = max(len(series) // MIN_BLOCK_COUNT, 1)
    return int(np.clip(np.ceil(loss_times_length / MAX_VARIANCE_LOSS), 1, max_length))


def has_serial_correlation(scores: Floats, run_count: int) -> bool:
    """Test for autocorrelation at lag one, and on average over the first `MAX_TEST_LAG` lags.

    Parameters
    ----------
    scores
        The fit's score at each row, in the order of the series.
    run_count
        The number of runs in which the rows are sorted by a predictor, or 0. Low frequencies in
        such runs indicate lack of fit and not dependence, so they are removed first.
    """
    row_count = len(scores)
    if row_count < MIN_SERIES_LENGTH:
        return False
    cosine_count = min(COSINES_PER_RUN * run_count, row_count // ROWS_PER_COSINE)
    if cosine_count:
        scores = _remove_low_frequencies(scores, cosine_count)
    correlations = compute_autocorrelation(
        scores, min(MAX_TEST_LAG, row_count // ROWS_PER_TEST_LAG)
    )[1:]
    # Fitting and detrending induce a negative correlation of about df / row_count.
    induced_correlation = (ASSUMED_MODEL_DF + cosine_count) / row_count
    for lag_count in (1, len(correlations)):
        mean = float(correlations[:lag_count].mean())
        magnitude = mean if mean > 0 else max(-mean - induced_correlation, 0.0)
        pvalue = chdtrc(1, row_count * lag_count * magnitude**2)
        if magnitude * lag_count > MIN_CORRELATION_SUM and pvalue < SIGNIFICANCE_LEVEL:
            return True
    return False


def _remove_low_frequencies(series: Floats, cosine_count: int) -> Floats:
    """Subtract the first `cosine_count` terms of the discrete cosine transform of `series`."""
    row_count = len(series)
    phases = np.pi * np.outer(np.arange(row_count) + 0.5, np.arange(cosine_count)) / row_count
    cosines = np.cos(phases)
    coef = series @ cosines / (cosines**2).sum(axis=0)
    return series - cosines @ coef


def _count_steps(steps: Floats) -> tuple[int, int]:
    """Return the numbers of `steps` in the less and in the more frequent direction."""
    increase_count = int((steps > 0).sum())
    decrease_count = int((steps < 0).sum())
    return min(increase_count, decrease_count), max(increase_count, decrease_count)


def count_sorted_runs(values: Floats) -> int:
    """Return the number of sorted runs that make up `values`; 0 if they are many or short."""
    reversal_count, forward_count = _count_steps(np.diff(values))
    if reversal_count < MAX_SORTED_RUNS and forward_count > MIN_STEPS_PER_REVERSAL * reversal_count:
        return reversal_count + 1
    return 0


def is_sorted_by_response(response: Floats, predictors: list[Floats]) -> bool:
    """Return whether the rows are sorted by `response`, overall or within a predictor's ties."""
    steps = np.sign(np.diff(response))
    tie_masks = [np.diff(column) == 0 for column in predictors]
    for column, is_tied in zip(predictors, tie_masks, strict=True):
        if count_sorted_runs(column) == 1 and is_tied.mean() < MIN_TIED_SHARE:
            return False  # this predictor sets the order, and the response may only trend with it
    for is_within_group in [np.ones(len(steps), dtype=bool), *tie_masks]:
        reversal_count, forward_count = _count_steps(steps[is_within_group])
        is_sorted = reversal_count <= MAX_REVERSAL_RATIO * forward_count
        if is_within_group.mean() >= MIN_TIED_SHARE and is_sorted:
            return True
    return False
