"""The prediction methods of `ModalResults`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymode.formula.design import validate_cell_count
from pymode.inference.fitted import FittedModel
from pymode.inference.observations import Observations
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.term_estimates import decompose_terms
from pymode.kernels.modal import estimate_density_at_zero
from pymode.options import require_alpha, require_choice, require_positive
from pymode.results.contrasts import tabulate_contrast
from pymode.results.intervals import (
    compute_prediction_limits,
    compute_singleton_errors,
    propagate_nan,
    tabulate_symmetric_interval,
    tabulate_wald_interval,
)
from pymode.results.labels import decode_predictions
from pymode.results.lazy import is_lazy, map_partitions
from pymode.results.row_pairs import map_row_pairs


class PredictionsMixin:
    """The prediction methods of `ModalResults`."""

    _fit: FittedModel

    def predict(
        self,
        new: Any = None,
        interval: str | None = None,
        alpha: float = 0.05,
        simultaneous: bool = False,
        *,
        which: str = "mode",
        exog: Any = None,
    ) -> pd.Series | pd.DataFrame:
        """Predict the mode.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows. A Dask frame gives a lazy result.
        interval : {None, "confidence", "prediction"}
            Add an interval for the mode, or the shortest interval for a new observation.
        alpha : float, default 0.05
            One minus the interval's level.
        simultaneous : bool, default False
            Widen a confidence interval so that it covers the whole curve over the data's range.
        which : {"mode", "linear"}
            Predict the most likely outcome, or the linear predictor. The latter is on the link
            scale, includes any offset, and describes the rows outside any point mass.
        exog : DataFrame or dict, optional
            statsmodels' name for `new`.

        Returns
        -------
        Series or DataFrame
            A value for each row of `new`, and NaN where a predictor is missing. With an interval,
            the columns ``fit``, ``se`` (of the fit), ``lower`` and ``upper``.
        """
        if exog is not None:
            if new is not None:
                raise TypeError("new and exog are two names for the predictors: give one.")
            new = exog
        require_choice("interval", interval, (None, "confidence", "prediction"))
        require_alpha(alpha)
        if simultaneous and interval != "confidence":
            raise ValueError(
                f'simultaneous=True needs interval="confidence", not interval={interval!r}.'
            )
        require_choice("which", which, ("mode", "linear"))
        if which == "linear" and interval == "prediction":
            raise ValueError('interval="prediction" is for the response, and needs which="mode".')
        fit = self._fit
        if is_lazy(fit, new):
            return map_partitions(
                self,
                new,
                lambda result, partition: result.predict(
                    partition, interval, alpha, simultaneous, which=which
                ),
            )

        rows = fit.evaluator.build_rows(new, all_columns=interval == "prediction")
        if interval is None:
            return _predict_without_interval(fit, rows, which)
        linear_error = fit.evaluator.compute_standard_errors(rows.design_matrix)
        critical_value = fit.critical_values.compute_value(alpha, simultaneous)
        if which == "linear":
            linear_predictor = fit.evaluator.predict_linear(rows)
            linear_error = np.hypot(linear_error, compute_singleton_errors(fit, rows))
            linear_error = propagate_nan(linear_error, linear_predictor)
            return tabulate_symmetric_interval(rows, linear_predictor, linear_error, critical_value)
        table = tabulate_wald_interval(fit, rows, linear_error, critical_value)
        if interval == "prediction" and rows.is_complete.any():
            mode = table["fit"].to_numpy()[rows.is_complete]
            limits = compute_prediction_limits(fit, new, rows, alpha, mode)
            table.loc[rows.is_complete, ["lower", "upper"]] = limits.T
        return decode_predictions(fit, table)

    def get_prediction(self, exog: Any = None) -> PredictionResults:
        """Return predictions with the interface of statsmodels.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            The predictors. By default, the fitted rows.

        Returns
        -------
        PredictionResults
            Its ``summary_frame`` has the confidence and the prediction interval.
        """
        return PredictionResults(self, exog)

    def density(self, new: Any, y: ArrayLike) -> pd.DataFrame:
        """Return the conditional density of the response.

        It excludes any point masses: it peaks at the fitted mode of the other rows, and integrates
        to their probability. For a discrete response it is the probability of each value.

        Parameters
        ----------
        new : DataFrame, dict or None
            The predictors, or None for the fitted rows.
        y : float or array_like
            The values of the response at which to evaluate the density.

        Returns
        -------
        DataFrame
            A row for each row of `new`, and a column for each value of `y`.
        """
        fit = self._fit
        response = fit.design.response
        values = np.atleast_1d(response.encode_labels(y))
        if values.ndim > 1 or np.isnan(values).any():
            raise ValueError(
                "y must be a number or a flat list of numbers, with none missing; it has shape "
                f"{values.shape} and {np.isnan(values).sum()} missing value(s)."
            )
        if is_lazy(fit, new):
            return map_partitions(self, new, lambda result, partition: result.density(partition, y))
        rows = fit.evaluator.build_rows(new, all_columns=True)
        validate_cell_count(len(rows.is_complete), {"the values of y": len(values)})
        densities = np.full((len(rows.is_complete), len(values)), np.nan)
        if rows.is_complete.any():
            curve_rows = fit.evaluator.compute_curve_rows(rows)
            outcomes = fit.response_model.outcomes
            densities[rows.is_complete] = outcomes.compute_density(curve_rows, values).T
        column_labels = values if response.levels is None else response.decode_labels(values)
        columns = pd.Index(column_labels, name=response.code)
        return pd.DataFrame(densities, index=rows.row_labels, columns=columns)

    def predict_terms(self, new: Any = None) -> pd.DataFrame:
        """Decompose predictions into the contribution of each term.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.

        Returns
        -------
        DataFrame
            A column for each term, including the intercept. Each row sums to the prediction on the
            link scale. If the prediction can differ from the curve, a column ``pile``,
            ``rounding`` or ``secondary_mode`` has the difference.
        """
        fit = self._fit
        if is_lazy(fit, new):
            return map_partitions(
                self, new, lambda result, partition: result.predict_terms(partition)
            )
        rows = fit.evaluator.build_rows(new)
        coefficients = fit.curve.coef
        contributions = {
            name: term_design.matvec(transform @ coefficients + shift)
            for name, (term_design, transform, shift) in decompose_terms(fit.curve, rows).items()
        }
        if rows.is_complete.any():
            for code, singleton_effects in fit.units.level_offsets.items():
                row_effects = singleton_effects[rows.model_frame.get_level_codes(code)]
                contributions[code] = contributions.get(code, 0.0) + row_effects
        mode = fit.evaluator.predict_mode(rows)
        if offsets := fit.design.formula.offsets:
            total_offset = np.asarray(rows.model_frame.sum_factors(offsets))
            contributions[f"offset({' + '.join(offsets)})"] = total_offset
        if fit.response_model.has_other_modes:
            linear_predictor = fit.units.to_linear_predictor(
                rows.design_matrix.matvec(coefficients), rows.model_frame
            )
            name = _get_remainder_name(fit)
            if name in contributions:
                name += "_"
            contributions[name] = np.where(
                mode == fit.evaluator.predict_curve(rows),
                0.0,
                fit.units.link(mode) - linear_predictor,
            )
        return rows.to_frame(
            {name: propagate_nan(values, mode) for name, values in contributions.items()}
        )

    def contrast(self, new_a: Any, new_b: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Estimate the mode at `new_a` minus the mode at `new_b`.

        Parameters
        ----------
        new_a, new_b : DataFrame or dict
            Predictors, paired by position. Either may be a single row. A Dask frame gives a lazy
            result.
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            The columns ``fit``, ``se``, ``lower``, ``upper`` and ``pvalue``.
        """
        require_alpha(alpha)
        if is_lazy(self._fit, new_a) or is_lazy(self._fit, new_b):
            return map_row_pairs(
                self,
                new_a,
                new_b,
                lambda result, chunk_a, chunk_b: result.contrast(chunk_a, chunk_b, alpha),
            )
        return tabulate_contrast(self._fit, new_a, new_b, alpha)

    def modal_risk(self, new: Any = None, bandwidth: float | None = None) -> float:
        """Return the kernel estimate of the residuals' density at zero.

        It does not rank models, since each has its own bandwidth. Use `pymode.compare` for that.

        Parameters
        ----------
        new : DataFrame or dict, optional
            Predictors and response, in memory or as a Dask frame. By default, the fitted rows with
            their weights.
        bandwidth : float, optional
            The modal kernel's bandwidth, in the response's units. By default, that of the fit.

        Returns
        -------
        float
            The density; higher is better.
        """
        fit = self._fit
        if new is None and bandwidth is None and fit.summary_statistics:
            return fit.summary_statistics.modal_risk
        if bandwidth is None:
            kernel_bandwidth = fit.estimate.bandwidth * fit.units.unit
        else:
            kernel_bandwidth = require_positive("bandwidth", bandwidth)
        if new is None:
            training = fit.training
            weights = (
                training.outcome_weights if fit.options.debias else training.row_fit.case_weights
            )
            is_used = weights > 0
            residuals = (training.data.response - fit.evaluator.fitted_modes)[is_used]
            kernel = fit.loss.kernel
            return float(
                estimate_density_at_zero(residuals, weights[is_used], kernel_bandwidth, kernel)
            )
        if is_lazy(fit, new):
            partition_sums = map_partitions(
                self,
                new,
                lambda result, partition: _sum_densities(result._fit, partition, kernel_bandwidth),
            )
            totals = partition_sums.sum().compute()
        else:
            totals = _sum_densities(fit, new, kernel_bandwidth).sum()
        if not totals["row_count"]:
            raise ValueError("new has no complete row.")
        return float(totals["density"] / totals["row_count"])


class PredictionResults:
    """Predictions with statsmodels' column names, from `ModalResults.get_prediction`."""

    def __init__(self, result: PredictionsMixin, new: Any) -> None:
        self._result = result
        self._new = new

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the mode, its standard error, and the confidence and prediction intervals.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the level of both intervals.

        Returns
        -------
        DataFrame
            The columns ``mean``, ``mean_se``, ``mean_ci_lower``, ``mean_ci_upper``,
            ``obs_ci_lower`` and ``obs_ci_upper``. In these names, ``mean`` stands for the mode.
        """
        if is_lazy(self._result._fit, self._new):
            return map_partitions(
                self._result,
                self._new,
                lambda result, partition: result.get_prediction(partition).summary_frame(alpha),
            )
        confidence = self._result.predict(self._new, interval="confidence", alpha=alpha)
        prediction = self._result.predict(self._new, interval="prediction", alpha=alpha)
        # Arrays, because Series cannot be aligned on an index with duplicates.
        columns = {
            "mean": confidence["fit"].array,
            "mean_se": confidence["se"].array,
            "mean_ci_lower": confidence["lower"].array,
            "mean_ci_upper": confidence["upper"].array,
            "obs_ci_lower": prediction["lower"].array,
            "obs_ci_upper": prediction["upper"].array,
        }
        return pd.DataFrame(columns, index=confidence.index)


def _predict_without_interval(fit: FittedModel, rows: PredictionRows, which: str) -> pd.Series:
    if which == "linear":
        table = rows.to_frame({"fit": fit.evaluator.predict_linear(rows)})
    else:
        table = decode_predictions(fit, rows.to_frame({"fit": fit.evaluator.predict_mode(rows)}))
    return table["fit"].rename(fit.design.formula.response)


def _get_remainder_name(fit: FittedModel) -> str:
    """Return the column of `predict_terms` that has the prediction minus the curve."""
    if fit.response_model.support.is_discrete:
        return "rounding"
    if fit.response_model.support.piles or fit.response_model.support.limits:
        return "pile"
    return "secondary_mode"


def _sum_densities(fit: FittedModel, new: Any, bandwidth: float) -> pd.DataFrame:
    """Return a one-row table: the usable rows' ``row_count`` and summed kernel ``density``.

    An interval-censored response counts at its midpoint. Rows censored on one side are excluded.
    """
    observations = Observations.from_table(fit, new, all_columns=False)
    bounds = observations.bounds
    midpoints = np.where(bounds.is_one_sided, np.nan, bounds.lower) / 2 + bounds.upper / 2
    residuals = midpoints - fit.evaluator.predict_mode(observations.rows)
    residuals = residuals[np.isfinite(residuals)]
    row_count = len(residuals)
    density_sum = 0.0
    if row_count:
        mean_density = estimate_density_at_zero(
            residuals, np.ones(row_count), bandwidth, fit.loss.kernel
        )
        density_sum = row_count * float(mean_density)
    return pd.DataFrame({"row_count": [row_count], "density": [density_sum]})
