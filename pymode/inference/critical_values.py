"""Critical values for pointwise intervals and simultaneous confidence bands."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from pymode.arrays import CHUNK_CELLS, TINY, Floats, iter_chunks
from pymode.inference.covariance import (
    Covariance,
    draw_multivariate_normal,
    draw_t_multipliers,
)
from pymode.inference.response_model import ResponseModel
from pymode.inference.training_rows import TrainingRows

# A simultaneous band is calibrated on this many draws of the curve, each at this many rows.
BAND_DRAW_COUNT = 4_000
BAND_ROW_COUNT = 400
BAND_CHUNK_CELLS = 8 * CHUNK_CELLS


@dataclass(frozen=True, eq=False)
class CriticalValues:
    """The critical values of a fit: t quantiles, or simulated quantiles of the largest t statistic.

    Attributes
    ----------
    covariance, seed
        The covariance of the coefficients, and the seed of the draws from it.
    stored_maxima
        The default output of `compute_band_maxima`, for a fit that does not store its rows.
    training, response_model
        As in `FittedModel`. They select the rows that a simultaneous band covers.
    """

    covariance: Covariance
    seed: int
    stored_maxima: Floats | None
    training: TrainingRows
    response_model: ResponseModel

    def compute_value(self, alpha: float, simultaneous: bool = False) -> float:
        """Return the multiple of the standard error that gives a ``1 - alpha`` interval or band."""
        pointwise = float(stdtrit(self.covariance.df, 1 - alpha / 2))
        if not simultaneous:
            return pointwise
        return max(float(np.quantile(self.compute_band_maxima(), 1 - alpha)), pointwise)

    def compute_band_maxima(self, deviations: Floats | None = None) -> Floats:
        """Return each draw's largest absolute t statistic over the range of the fitted rows.

        Parameters
        ----------
        deviations : ndarray of shape (draws, columns), optional
            Draws of the coefficients' error. By default, `BAND_DRAW_COUNT` multivariate t draws
            from the covariance.

        Returns
        -------
        ndarray of shape (draws,)
        """
        if deviations is None:
            if self.stored_maxima is not None:
                return self.stored_maxima
            covariance = self.covariance
            rng = np.random.default_rng(self.seed)
            deviations = draw_multivariate_normal(covariance.total, BAND_DRAW_COUNT, rng)
            deviations = deviations * draw_t_multipliers(covariance.df, BAND_DRAW_COUNT, rng)
        row_indices = self.training.select_spanning_rows(
            BAND_ROW_COUNT, is_excluded=self.response_model.is_point_mass
        )
        design_matrix = self.training.problem.design_matrix.take(row_indices)
        draw_slices = iter_chunks(len(deviations), deviations.shape[1], BAND_CHUNK_CELLS)
        curve_errors = np.vstack([design_matrix.matvec(deviations[draws]) for draws in draw_slices])
        pointwise_sd = np.sqrt(np.mean(curve_errors**2, axis=0).clip(TINY))
        return np.abs(curve_errors / pointwise_sd).max(axis=1)
