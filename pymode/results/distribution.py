"""The predictive distribution, and the methods of `ModalResults` that are based on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri

from pymode.arrays import Floats, Mask
from pymode.distribution.regions import compute_nested_alpha, find_highest_density_region
from pymode.distribution.response import ResponseDistribution
from pymode.formula.dask_source import make_dask_error
from pymode.formula.frames import Table, is_partitioned
from pymode.formula.response import ResponseFactor
from pymode.inference.conformal import ConformalCalibration
from pymode.inference.fitted import FittedModel
from pymode.inference.observations import Observations
from pymode.noise.outcome_model import OutcomeModel
from pymode.options import require_alpha
from pymode.results.intervals import propagate_nan
from pymode.results.lazy import is_lazy, map_partitions
from pymode.results.long_table import build_long_table

MIN_UNIFORM_DRAW = 1e-16  # ppf(0) can be infinite


class PredictiveDistribution:
    """The distribution of a new response at each row, from `ModalResults.get_distribution`.

    Its methods are those of a frozen SciPy distribution. The last axis of an argument broadcasts
    against the rows: ``cdf([[1], [2]])`` has the shape (2, row_count). A row with a missing
    predictor gives NaN. The values of an ordinal response are its labels.

    Attributes
    ----------
    index : Index
        The labels of the rows.
    """

    def __init__(
        self,
        distribution: ResponseDistribution,
        is_complete: Mask,
        index: pd.Index,
        response: ResponseFactor,
    ) -> None:
        self._distribution = distribution  # of the complete rows only
        self._is_complete = is_complete
        self._response = response
        self.index = index

    def __repr__(self) -> str:
        return f"<PredictiveDistribution of {self._response.code} at {len(self.index):,} rows>"

    def _apply_method(self, method: Callable[[Floats], Floats], argument: Floats) -> Floats:
        """Broadcast `argument` against the rows, and apply `method` at the complete ones."""
        is_complete = self._is_complete
        row_count = len(is_complete)
        if row_count == 1 and is_complete.all():  # the argument's last axis may have any length
            return method(np.atleast_1d(argument))
        if argument.ndim and argument.shape[-1] not in (1, row_count) and row_count != 1:
            raise ValueError(
                f"An argument of shape {argument.shape} does not broadcast against {row_count} "
                "rows. To evaluate every value at every row, pass a column: values[:, None]."
            )
        argument, _ = np.broadcast_arrays(argument, is_complete)
        result = np.full(argument.shape, np.nan)
        if is_complete.any():
            result[..., is_complete] = method(argument[..., is_complete])
        return result

    def _evaluate_at(self, method: Callable[[Floats], Floats], x: ArrayLike) -> Floats:
        """Apply `method` to response values or labels `x`, with NaN where `x` is missing."""
        values = self._response.encode_labels(x)
        return np.where(np.isnan(values), np.nan, self._apply_method(method, values))

    def pdf(self, x: ArrayLike) -> Floats:
        """Return the density of the continuous part, which excludes point masses.

        Parameters
        ----------
        x : array_like
            Values of the response.

        Returns
        -------
        ndarray
            The density. A discrete response has no continuous part; use `pmf`.
        """
        return self._evaluate_at(self._distribution.pdf, x)

    def logpdf(self, x: ArrayLike) -> Floats:
        """Return the logarithm of `pdf`.

        Parameters
        ----------
        x : array_like
            Values of the response.

        Returns
        -------
        ndarray
        """
        with np.errstate(divide="ignore"):
            return np.log(self.pdf(x))

    def pmf(self, x: ArrayLike) -> Floats:
        """Return ``P(Y = x)``, which is positive at a point mass or a discrete value.

        Parameters
        ----------
        x : array_like
            Values of the response.

        Returns
        -------
        ndarray
        """
        return self._evaluate_at(self._distribution.pmf, x)

    def cdf(self, x: ArrayLike) -> Floats:
        """Return the cumulative distribution function, ``P(Y <= x)``.

        Parameters
        ----------
        x : array_like
            Values of the response.

        Returns
        -------
        ndarray
        """
        return self._evaluate_at(self._distribution.cdf, x)

    def sf(self, x: ArrayLike) -> Floats:
        """Return the survival function, ``P(Y > x)``.

        Parameters
        ----------
        x : array_like
            Values of the response.

        Returns
        -------
        ndarray
        """
        return 1 - self.cdf(x)

    def ppf(self, q: ArrayLike) -> np.ndarray:
        """Return the quantile function: the smallest value at which `cdf` reaches `q`.

        Parameters
        ----------
        q : array_like
            Probabilities.

        Returns
        -------
        ndarray
            The quantiles; NaN where `q` is outside [0, 1].
        """
        probabilities = np.asarray(q, dtype=float)
        is_valid = (probabilities >= 0) & (probabilities <= 1)
        probabilities = np.where(is_valid, probabilities, np.nan)
        values = self._apply_method(self._distribution.ppf, probabilities)
        return np.asarray(self._response.decode_labels(values.ravel())).reshape(values.shape)

    def median(self) -> np.ndarray:
        """Return the median at each row.

        Returns
        -------
        ndarray of shape (row_count,)
        """
        return self.ppf(0.5)

    def rvs(
        self, size: int | tuple[int, ...] | None = None, random_state: Any = None
    ) -> np.ndarray:
        """Draw responses, independently at each row.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape of the result, whose last axis is the rows. If the last length is not the
            number of rows, that axis is appended: ``rvs(100)`` has the shape (100, row_count).
        random_state : int, Generator or RandomState, optional
            The seed or generator. By default, a new unseeded generator.

        Returns
        -------
        ndarray
        """
        row_count = len(self._is_complete)
        shape = () if size is None else tuple(np.atleast_1d(size))
        if not shape or (shape[-1] != row_count and row_count != 1):
            shape = (*shape, row_count)
        uniforms = np.random.default_rng(random_state).random(shape)
        return self.ppf(uniforms.clip(MIN_UNIFORM_DRAW))


class DistributionMixin:
    """The methods of `ModalResults` that use the whole conditional distribution."""

    _fit: FittedModel

    def get_distribution(self, new: Any = None) -> PredictiveDistribution:
        """Return the distribution of a new response at each row.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors, in memory. By default, the fitted rows.

        Returns
        -------
        PredictiveDistribution
            It has ``pdf``, ``logpdf``, ``pmf``, ``cdf``, ``sf``, ``ppf``, ``median`` and ``rvs``.
        """
        fit = self._fit
        if is_lazy(fit, new):
            raise make_dask_error("get_distribution()")
        rows = fit.evaluator.build_rows(new, all_columns=True)
        return PredictiveDistribution(
            distribution=fit.response_model.outcomes.build_distribution(
                fit.evaluator.compute_curve_rows(rows)
            ),
            is_complete=rows.is_complete,
            index=rows.row_labels,
            response=fit.design.response,
        )

    def prediction_set(self, new: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return the highest-density region for a new response.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows. A Dask frame gives a lazy result.
        alpha : float, default 0.05
            One minus the probability of the region.

        Returns
        -------
        DataFrame
            A row for each disjoint interval, on the index of `new`: the predictors, ``lower`` and
            ``upper``. An isolated point mass is an interval with ``lower == upper``.
        """
        require_alpha(alpha)
        fit = self._fit
        if is_lazy(fit, new):
            return map_partitions(
                self, new, lambda result, partition: result.prediction_set(partition, alpha)
            )
        rows = fit.evaluator.build_rows(new, all_columns=True)
        curve_rows = fit.evaluator.compute_curve_rows(rows)
        outcomes = fit.response_model.outcomes
        distribution = outcomes.build_distribution(curve_rows)
        row_indices, limits = find_highest_density_region(distribution, alpha)
        assert isinstance(outcomes, OutcomeModel)  # otherwise build_distribution has raised
        if len(row_indices):
            limits = outcomes.extend_censored_limits(curve_rows.take(row_indices), limits)
        lower, upper = map(fit.design.response.decode_labels, limits)
        table = Table(fit.training.data.frame if new is None else new, "new")
        predictor_columns = {name: table.get_column(name).array for name in fit.design.inputs}
        return build_long_table(
            predictors=pd.DataFrame(predictor_columns, index=rows.row_labels),
            row_indices=np.flatnonzero(rows.is_complete)[row_indices],
            columns={"lower": lower, "upper": upper},
        )

    def log_score(self, new: Any) -> float:
        """Return the mean log likelihood of new rows.

        A row contributes its density or, if it is discrete, censored or at a point mass, its
        probability. Rows with a missing value are excluded.

        Parameters
        ----------
        new : DataFrame or dict
            The predictors and the response, in memory or as a Dask frame. If ``event=`` was an
            array, the event indicator must be in a column named "event".

        Returns
        -------
        float
            The mean log likelihood; higher is better.
        """
        sums = self._sum_log_likelihood(new)
        if not sums["weight"]:
            raise ValueError("new has no complete row.")
        return sums["log_likelihood"] / sums["weight"]

    @property
    def llf(self) -> float:
        """The log likelihood of the fitted rows, summed with weights that average 1."""
        sums = self._sum_log_likelihood(None)
        return sums["log_likelihood"] / sums["weight"] * sums["row_count"]

    def _sum_log_likelihood(self, new: Any) -> dict[str, float]:
        """Return the columns of `_tabulate_log_likelihood`, summed over all partitions."""
        if is_lazy(self._fit, new):
            partition_sums = map_partitions(
                self,
                new,
                lambda result, partition: _tabulate_log_likelihood(result._fit, partition),
            )
            return partition_sums.sum().compute().to_dict()
        return _tabulate_log_likelihood(self._fit, new).sum().to_dict()

    @property
    def resid_quantile(self) -> pd.Series:
        """Randomized quantile residuals (Dunn and Smyth 1996).

        They are standard normal if the model is correct. Those of discrete and censored rows are
        drawn with the fit's ``seed``.
        """
        fit = self._fit
        if is_lazy(fit):
            return map_partitions(self, None, lambda result, _: result.resid_quantile)
        rng = np.random.default_rng(fit.options.seed)
        cdf_values = Observations.from_table(fit, None).draw_levels(rng)
        return pd.Series(ndtri(cdf_values), index=fit.training.data.index, name="resid_quantile")

    def calibrate(self, data: Any, by: str | None = None) -> Self:
        """Calibrate the prediction intervals on held-out rows, by split conformal prediction.

        If new rows are exchangeable with the held-out rows, an interval covers with at least its
        nominal probability, whether or not the model is correct. A censored response is imputed
        by a draw from the model, which makes that guarantee approximate.

        Parameters
        ----------
        data : DataFrame or dict
            The predictors and the response of rows that were not fitted, in memory.
        by : str, optional
            Calibrate separately within each level of this column. New data must then have it.

        Returns
        -------
        ModalResults
            A copy in which ``predict(interval="prediction")`` is calibrated.
        """
        fit = self._fit
        if is_partitioned(data):
            raise make_dask_error("calibrate()")
        table = Table(data, "data")
        observations = Observations.from_table(fit, data, "data")
        scores = _compute_conformity_scores(fit, observations)
        group_labels = None if by is None else table.get_column(by)[observations.rows.is_complete]
        # A shallow copy. copy.copy would serialize the result, through __getstate__.
        calibrated = object.__new__(type(self))
        vars(calibrated).update(vars(self))
        calibrated._fit = replace(
            fit,
            estimate=replace(fit.estimate, outcomes=fit.response_model.outcomes),
            conformal=ConformalCalibration.from_scores(scores, by, group_labels),
        )
        return calibrated


def _tabulate_log_likelihood(fit: FittedModel, new: Any) -> pd.DataFrame:
    """Return a one-row table of the weighted ``log_likelihood``, ``weight`` and ``row_count``."""
    log_likelihoods = Observations.from_table(fit, new).compute_log_likelihood()
    weights = fit.training.input_weights if new is None else np.ones(len(log_likelihoods))
    is_used = (weights > 0) & ~np.isnan(log_likelihoods)
    sums = {
        "log_likelihood": weights[is_used] @ log_likelihoods[is_used],
        "weight": weights[is_used].sum(),
        "row_count": is_used.sum(),
    }
    return pd.DataFrame([sums], dtype=float)


def _compute_conformity_scores(fit: FittedModel, observations: Observations) -> Floats:
    """Return the largest alpha at which each row's nested interval contains its response."""
    bounds = observations.bounds
    distribution = observations.build_distribution()
    response = distribution.support.clip_values(bounds.lower)
    if not bounds.is_exact.all():
        rng = np.random.default_rng(fit.options.seed)
        cdf_values = observations.draw_levels(rng, condition_on_entry=False)
        response = np.where(bounds.is_exact, response, distribution.ppf(cdf_values))
    scores = compute_nested_alpha(
        distribution, response, fit.evaluator.predict_mode(observations.rows)
    )
    return propagate_nan(scores, response)
