"""The results that describe the noise: the model of its scale, and its point masses."""

from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats
from pymode.formula.frames import Table
from pymode.inference.fitted import FittedModel
from pymode.noise.outcome_model import OutcomeModel
from pymode.results.lazy import is_lazy, map_partitions


class SpreadResults:
    """The model for the width of the noise's peak, from `ModalResults.spread`.

    The width is the standard deviation of a normal density that falls from its maximum as fast as
    the noise's density does.

    Attributes
    ----------
    params, bse : Series
        The penalized coefficients of the linear terms in the log width, and their standard errors.
        With a link they describe the width on the link scale, so a slope of zero means that the
        width varies only through the link's derivative at the fit.
    """

    def __init__(self, fit: FittedModel) -> None:
        self._fit = fit
        scale_model = fit.response_model.scale_model
        model, coefficients, covariance = scale_model.log_scale
        transform = model.build_params_mapping()
        # The surface is relative to the typical scale, whose log belongs in the intercept.
        intercept_shift = np.log(scale_model.typical_scale) * model.unpenalized_term.constant_coef
        variances = np.einsum("ij,ij->i", transform @ covariance, transform)
        self.params = pd.Series(transform @ coefficients + intercept_shift, model.layout.names)
        self.bse = pd.Series(np.sqrt(variances), model.layout.names)

    def __repr__(self) -> str:
        typical_width = self._fit.response_model.scale_model.typical_scale * self._fit.units.slope
        return f"<Spread: typical width {typical_width:.3g}>"

    def predict(self, new: Any = None) -> pd.Series:
        """Predict the width of the noise's peak.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.

        Returns
        -------
        Series
            The width at each row, in the response's units; NaN where a predictor is missing.
        """
        fit = self._fit
        if is_lazy(fit, new):
            return map_partitions(self, new, lambda result, partition: result.predict(partition))
        # With the identity link the scale does not depend on the linear predictor, so `new` needs
        # only the columns of the spread formula.
        linear_predictor: Floats = np.zeros(1)
        if fit.options.link != "identity":
            rows = fit.evaluator.build_rows(new, all_columns=True)
            model_frame = rows.model_frame
            is_complete = rows.is_complete
            index = rows.row_labels
            linear_predictor = fit.evaluator.predict_linear(rows)
        elif new is None:
            model_frame = fit.training.data.model_frame
            is_complete = np.ones(len(fit.training.data), dtype=bool)
            index = fit.training.data.index
        else:
            table = Table(new, "new")
            _, model_frame, is_complete = fit.design.evaluate_new_data(
                table, fit.design.spread_inputs
            )
            index = table.index
        peak_scales = np.full(len(is_complete), np.nan)
        if is_complete.any():
            peak_scales[is_complete] = fit.response_model.compute_peak_scale(
                model_frame, linear_predictor
            )
        return pd.Series(peak_scales, index=index, name="width")


class PileResults:
    """A point mass of the response, from `ModalResults.pile`.

    Attributes
    ----------
    value : float
        The value of the response that has positive probability.
    next : PileResults or None
        The next largest point mass, as when there is both a floor and a cap.
    """

    def __init__(self, fit: FittedModel, index: int = 0) -> None:
        point_mass_values = fit.response_model.support.piles
        self._fit = fit
        self._index = index
        self.value = point_mass_values[index]
        self.next = PileResults(fit, index + 1) if index + 1 < len(point_mass_values) else None

    def __repr__(self) -> str:
        return f"<Pile at {self.value:g}>"

    def predict(self, new: Any = None) -> pd.Series:
        """Predict the probability that the response equals `value`.

        Parameters
        ----------
        new : DataFrame or dict, optional
            The predictors. By default, the fitted rows.

        Returns
        -------
        Series
            The probability at each row; NaN where a predictor is missing.
        """
        fit = self._fit
        index = self._index
        if is_lazy(fit, new):
            # A worker's result is for the first point mass, so this one is selected again.
            return map_partitions(
                self,
                new,
                lambda result, partition: PileResults(result._fit, index).predict(partition),
            )
        rows = fit.evaluator.build_rows(
            new, all_columns=isinstance(fit.response_model.outcomes, OutcomeModel)
        )
        probability: Floats = np.zeros(0)
        if rows.is_complete.any():
            curve_rows = fit.evaluator.compute_curve_rows(rows)
            probability = fit.response_model.outcomes.compute_pile_probabilities(curve_rows)[index]
        return rows.to_frame({"probability": probability})["probability"]
