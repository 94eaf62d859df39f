"""The result of `ModalResults.bootstrap`."""

from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats, iter_chunks
from pymode.inference.bootstrap import draw_replicates
from pymode.inference.fitted import FittedModel, HasFittedModel
from pymode.io import schema
from pymode.matrix import Matrix
from pymode.options import require_alpha, require_count
from pymode.results.intervals import tabulate_confidence_interval
from pymode.results.labels import decode_predictions
from pymode.results.saving import SerializableMixin


class Bootstrap(SerializableMixin):
    """Bootstrap replicates of a fit, from `ModalResults.bootstrap`.

    Attributes
    ----------
    reps : int
        The number of replicates.
    draws : DataFrame
        The linear terms' coefficients, with a row for each replicate.
    """

    _result_type = "bootstrap"

    def __init__(
        self,
        result: HasFittedModel,
        reps: int,
        seed: int,
        n_jobs: int,
        progress: bool,
        retune: bool,
    ) -> None:
        require_count("reps", reps, 2)
        require_count("seed", seed, 0)
        deviations = draw_replicates(result, reps, seed, n_jobs, progress, retune)
        self._store_replicates(result._fit, deviations)

    def _store_replicates(self, fit: FittedModel, deviations: Floats) -> None:
        """Store `deviations` of shape (reps, column_count): replicate minus fitted coefficients."""
        self._fit = fit
        self._deviations = deviations
        self.reps = len(deviations)
        parameters = fit.parameters
        draws = (fit.curve.coef + deviations) @ parameters.transform.T + parameters.shift
        is_untestable = parameters.is_aliased | fit.curve.model.selects_slopes
        self.draws = pd.DataFrame(np.where(is_untestable, np.nan, draws), columns=parameters.names)

    def _to_record(self) -> dict[str, Any]:
        return schema.write_fit(self._fit) | {"replicates": self._deviations}

    def _load_record(self, record: dict[str, Any]) -> None:
        self._store_replicates(schema.read_fit(record), record["replicates"])

    def __repr__(self) -> str:
        return f"<Bootstrap: {self._fit.design.formula.text}, {self.reps} replicates>"

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of each coefficient's draws."""
        return self.draws.std()

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return percentile intervals for the coefficients.

        Parameters
        ----------
        alpha : float, default 0.05
            One minus the confidence level.

        Returns
        -------
        DataFrame
            The lower limits in column 0 and the upper limits in column 1.
        """
        require_alpha(alpha)
        lower = self.draws.quantile(alpha / 2)
        upper = self.draws.quantile(1 - alpha / 2)
        return pd.DataFrame({0: lower, 1: upper})

    def predict(
        self, new: Any = None, alpha: float = 0.05, simultaneous: bool = False
    ) -> pd.DataFrame:
        """Predict the mode with a percentile interval.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.
        alpha : float, default 0.05
            One minus the confidence level.
        simultaneous : bool, default False
            Return a band that covers the whole curve over the data's range. Its critical value is
            a quantile of the replicates' maximum absolute t statistics.

        Returns
        -------
        DataFrame
            The columns ``fit``, ``se``, ``lower`` and ``upper``.
        """
        require_alpha(alpha)
        fit = self._fit
        deviations = self._deviations * fit.curve.scale
        rows = fit.evaluator.build_rows(new)
        covariance = deviations.T @ deviations / self.reps
        linear_error = np.sqrt(rows.design_matrix.compute_quadratic_forms(covariance).clip(0))
        if simultaneous:
            upper_offset = (
                np.quantile(fit.critical_values.compute_band_maxima(deviations), 1 - alpha)
                * linear_error
            )
            lower_offset = -upper_offset
        else:
            lower_offset, upper_offset = _compute_percentile_offsets(
                rows.design_matrix, deviations, alpha
            )
        table = tabulate_confidence_interval(
            fit,
            rows,
            linear_error,
            lower_offset=lower_offset,
            upper_offset=upper_offset,
            critical_value=fit.critical_values.compute_value(alpha, simultaneous),
        )
        return decode_predictions(fit, table)


def _compute_percentile_offsets(
    design_matrix: Matrix, deviations: Floats, alpha: float
) -> tuple[Floats, Floats]:
    """Return the alpha/2 and 1 - alpha/2 order statistics of each row's deviation from the fit."""
    row_count = design_matrix.shape[0]
    replicate_count = len(deviations)
    tail_index = round(alpha / 2 * (replicate_count + 1)) - 1
    tail_index = min(max(tail_index, 0), replicate_count // 2 - 1)
    lower = np.empty(row_count)
    upper = np.empty(row_count)
    for row_slice in iter_chunks(row_count, replicate_count):
        sorted_deviations = np.sort(design_matrix.take(row_slice).matvec(deviations).T, axis=1)
        lower[row_slice] = sorted_deviations[:, tail_index]
        upper[row_slice] = sorted_deviations[:, -1 - tail_index]
    return lower, upper
