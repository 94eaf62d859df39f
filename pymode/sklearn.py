"""A scikit-learn estimator and scorer. They need the ``sklearn`` extra."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import make_scorer
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from pymode.api import modereg
from pymode.arrays import Floats
from pymode.formula.frames import Table
from pymode.kernels.modal import estimate_density_at_zero
from pymode.options import require_positive

MAX_MEAN_FREQUENCY = 10  # integer weights up to this mean are treated as repeated rows
SEED_UPPER_BOUND = 2**31


class ModalRegressor(RegressorMixin, BaseEstimator):
    """Modal regression on an array of predictors.

    Its ``score`` is R squared, like any regressor's, and that favors the mean. Tune it with
    `modal_scorer`.

    Parameters
    ----------
    formula : str, optional
        The right side, such as ``"~ s(x0, period=24) + (1 | x1)"``. If `X` is a pandas, polars or
        Arrow table, it uses that table's column names, and the columns may be labels or dates. By
        default, every column.
    kernel, link, modal_kernel, bandwidth, lengthscale, lam, debias, dependence, max_rank
        As in `pymode.modereg`. Predictors are named ``x0``, ``x1`` and so on.
    penalty : {"rkhs", "l2", "l1"}, optional
        By default "rkhs", or "l2" if there are no more rows than predictors.
    random_state : int, RandomState or None
        `modereg`'s `seed`; None is 0.

    Attributes
    ----------
    results_ : ModalResults
        The fit, with its summary, intervals and plots.
    coef_, intercept_ : ndarray, float
        The slopes and the intercept on the link's scale, if the model is linear in the columns.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        formula: str | None = None,
        link: str = "identity",
        modal_kernel: str = "gaussian",
        bandwidth: float | str = "auto",
        lengthscale: Any = None,
        lam: Any = None,
        debias: bool | None = None,
        penalty: str | None = None,
        dependence: str = "none",
        max_rank: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.formula = formula
        self.link = link
        self.modal_kernel = modal_kernel
        self.bandwidth = bandwidth
        self.lengthscale = lengthscale
        self.lam = lam
        self.debias = debias
        self.penalty = penalty
        self.dependence = dependence
        self.max_rank = max_rank
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array_like of shape (rows, predictors)
        y : array_like of shape (rows,)
        sample_weight : array_like, optional
            Integers with a mean of at most 10 count as repeated rows, as elsewhere in
            scikit-learn. Any other values are sampling weights.
        """
        if self._uses_column_names(X):
            response = validate_data(self, y=y, y_numeric=True)
            predictors = _read_named_columns(validate_data(self, X, skip_check_array=True))
            check_consistent_length(predictors, response)
        else:
            _require_numeric_columns(X)
            array, response = validate_data(self, X, y, y_numeric=True, ensure_min_samples=2)
            predictors = _convert_to_frame(array)
        response_name = "y"
        while response_name in predictors:
            response_name += "_"
        frame = predictors.assign(**{response_name: response})

        weights = _validate_sample_weight(sample_weight, response)
        are_frequencies = (weights % 1 == 0).all() and 0 < weights.mean() <= MAX_MEAN_FREQUENCY
        if are_frequencies:
            frame = frame.iloc[np.repeat(frame.index, weights.astype(int))]

        options = self.get_params(deep=False)
        options["seed"] = _convert_to_seed(options.pop("random_state"))
        is_underdetermined = len(frame) <= predictors.shape[1] and self.kernel is None
        options["penalty"] = self.penalty or ("l2" if is_underdetermined else "rkhs")
        right_side = (options.pop("formula") or ".").strip().removeprefix("~")
        fit_model = partial(
            modereg,
            f"{response_name} ~ {right_side}",
            frame,
            weights=None if are_frequencies else weights,
            progress=False,
            **options,
        )
        self.results_ = _call_in_empty_scope(fit_model)
        return self

    @property
    def coef_(self) -> Floats:
        """The slope of each column; zero for one that was dropped as collinear."""
        return self._get_linear_params()[1:]

    @property
    def intercept_(self) -> float:
        """The intercept."""
        return float(self._get_linear_params()[0])

    def _get_linear_params(self) -> Floats:
        """Return the intercept followed by the slopes."""
        check_is_fitted(self, "results_")
        if self.formula is not None or len(self.results_.smooth_table):
            raise AttributeError(
                "coef_ and intercept_ exist only for a model that is linear in the columns of X; "
                f"got formula={self.formula!r} and kernel={self.kernel!r}. Use results_.params."
            )
        return self.results_.params.fillna(0.0).to_numpy()

    def predict(self, X: ArrayLike) -> Floats:
        """Return the mode at each row of `X`."""
        check_is_fitted(self)
        if self._uses_column_names(X):
            predictors = validate_data(self, X, reset=False, skip_check_array=True)
        else:
            _require_numeric_columns(X)
            predictors = _convert_to_frame(validate_data(self, X, reset=False))
        fit = self.results_._fit
        # No extrapolation warning: most cross-validation folds have rows outside the fitted range.
        rows = fit.evaluator.build_rows(predictors, warn=False)
        return rows.to_frame({"mode": fit.evaluator.predict_mode(rows)})["mode"].to_numpy(copy=True)

    def _uses_column_names(self, X: ArrayLike) -> bool:
        """Return whether `formula` refers to the column names of `X`, and not to x0, x1, ..."""
        return self.formula is not None and _is_data_frame(X)


def _is_data_frame(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) or is_into_dataframe(X)


def _read_named_columns(X: Any) -> pd.DataFrame:
    """Return a pandas, polars or Arrow table as a pandas frame that is indexed by position."""
    if isinstance(X, pd.DataFrame):
        return X.reset_index(drop=True)
    table = Table(X, "X")
    return pd.DataFrame({name: table.get_column(name) for name in table.names})


def _require_numeric_columns(X: Any) -> None:
    """Raise ValueError if `X` has text that does not convert to numbers."""
    if _is_data_frame(X):
        frame = _read_named_columns(X)
    elif isinstance(X, list | tuple | np.ndarray) and np.ndim(X) == 2:
        frame = pd.DataFrame(X, copy=False).add_prefix("x")
    else:
        return
    for name, column in frame.items():
        if column.dtype.kind not in "OSU":
            continue
        values = column.astype(object)
        for value in values[pd.to_numeric(values, errors="coerce").isna()]:
            if isinstance(value, str):
                raise ValueError(
                    f"Column {name!r} of X holds text, such as {value!r}. Pass X as a DataFrame "
                    f"with formula=, as in ModalRegressor(formula='~ .'), or encode it as numbers."
                )


def _call_in_empty_scope[Result](function: Callable[[], Result]) -> Result:
    """Call `function` from an empty stack frame, so that a formula cannot capture our locals."""
    # A key that is not an identifier cannot appear in a formula.
    return eval("locals()['<function>']()", {}, {"<function>": function})


def _validate_sample_weight(sample_weight: ArrayLike | None, response: Floats) -> Floats:
    """Return `sample_weight` as an array of the shape of `response`; ones if it is None."""
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(len(response), 1.0 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != response.shape or (weights < 0).any() or not weights.any():
        raise ValueError(
            "sample_weight needs a weight for each row: none negative, not all zero. Got shape "
            f"{weights.shape} for {len(response)} rows, with values from {weights.min():g} to "
            f"{weights.max():g}."
        )
    return weights


def _convert_to_seed(random_state: Any) -> int:
    """Return the integer seed for scikit-learn's `random_state`; 0 for None."""
    if isinstance(random_state, np.random.RandomState):
        return random_state.randint(SEED_UPPER_BOUND)
    return random_state or 0


def _convert_to_frame(array: Floats) -> pd.DataFrame:
    """Return `array` as a frame with the columns x0, x1, ..."""
    return pd.DataFrame(array, dtype=float).add_prefix("x")


def modal_scorer(bandwidth: float) -> Any:
    """Return a scorer of the held-out residuals' density at zero, for ``scoring=``.

    Parameters
    ----------
    bandwidth : float
        The width of the Gaussian kernel, in the response's units. It is the same for every
        candidate, so that their scores are comparable. A good value is about the width of the
        noise's peak.
    """
    return make_scorer(_score_density_at_zero, bandwidth=require_positive("bandwidth", bandwidth))


def _score_density_at_zero(
    y: ArrayLike, predicted: ArrayLike, *, bandwidth: float, sample_weight: Any = None
) -> float:
    """Return the Gaussian kernel estimate of the residuals' density at zero."""
    residuals = np.ravel(y) - np.ravel(predicted)
    weights = _validate_sample_weight(sample_weight, residuals)
    return float(estimate_density_at_zero(residuals, weights, bandwidth))
