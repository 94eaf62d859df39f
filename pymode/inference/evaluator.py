"""Predictions of a fitted model: its curve, its mode, and their errors and bands."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pymode.arrays import TINY, Floats
from pymode.data.response import ResponseUnits
from pymode.formula.design import Design
from pymode.formula.frames import Table
from pymode.formula.model_frame import ModelFrame
from pymode.inference.estimate import Estimate
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.response_model import ResponseModel
from pymode.inference.term_estimates import compute_random_effect_sd
from pymode.inference.training_rows import TrainingRows
from pymode.matrix import DenseMatrix, Matrix
from pymode.noise.band import Band
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.outcomes import CurveRows
from pymode.options import Options


@dataclass(frozen=True, eq=False)
class ModelEvaluator:
    """Evaluates a fitted model at the `PredictionRows` that `build_rows` returns.

    The linear predictor is on the link's scale, and the curve is its inverse link. The mode is the
    curve, except where `response_model` has a more likely outcome, such as a point mass.

    Attributes
    ----------
    design, options, estimate, units, training, response_model
        As in `FittedModel`.
    """

    design: Design
    options: Options
    estimate: Estimate
    units: ResponseUnits
    training: TrainingRows
    response_model: ResponseModel

    def build_rows(
        self, new: Any, argument: str = "new", warn: bool = True, all_columns: bool = False
    ) -> PredictionRows:
        """Evaluate the formula and the design matrix on a table.

        Parameters
        ----------
        new : DataFrame, dict or None
            The predictors. None stands for the fitted rows.
        argument
            The name of the user's argument, for error messages.
        warn
            Whether to warn of values outside the fitted range.
        all_columns
            Whether to also read the columns that only ``spread=`` or ``skew=`` uses.
        """
        if new is None:
            data = self.training.data
            return PredictionRows(
                design_matrix=self.training.problem.design_matrix,
                model_frame=data.model_frame,
                is_complete=np.ones(len(data), dtype=bool),
                row_labels=data.index,
            )
        table = Table(new, argument)
        column_names = list(self.design.input_kinds) if all_columns else self.design.inputs
        frame, model_frame, is_complete = self.design.evaluate_new_data(table, column_names)
        if warn:
            self.design.warn_if_extrapolated(frame)
        design_matrix: Matrix = DenseMatrix(np.zeros((0, len(self.estimate.curve.coef))))
        if is_complete.any():
            design_matrix = self.estimate.curve.model.build_design_matrix(model_frame)
        return PredictionRows(
            design_matrix=design_matrix,
            model_frame=model_frame,
            is_complete=is_complete,
            row_labels=table.index,
            is_extrapolated=self.design.mask_extrapolated_rows(frame),
        )

    def compute_linear_predictor(self, design_matrix: Matrix, model_frame: ModelFrame) -> Floats:
        """Return the curve on the link's scale, with NaN where it is not identified."""
        curve = self.estimate.curve
        linear = self.units.to_linear_predictor(design_matrix.matvec(curve.coef), model_frame)
        inestimable = self.estimate.inestimable
        if inestimable and len(linear):
            return np.where(inestimable.mask_rows(model_frame, curve.model), np.nan, linear)
        return linear

    def predict_linear(self, rows: PredictionRows) -> Floats:
        """Return `compute_linear_predictor` at `rows`."""
        return self.compute_linear_predictor(rows.design_matrix, rows.model_frame)

    def predict_curve(self, rows: PredictionRows) -> Floats:
        """Return the curve on the response's scale, ignoring point masses and secondary modes."""
        return self.units.link.apply_inverse(self.predict_linear(rows))

    def predict_mode(self, rows: PredictionRows) -> Floats:
        """Return the most likely outcome at `rows`."""
        if self.response_model.has_other_modes:
            return self.compute_band(rows).fit
        return self.predict_curve(rows)

    @cached_property
    def fitted_modes(self) -> Floats:
        """The most likely outcome at each fitted row."""
        if self.response_model.has_other_modes or self.estimate.inestimable:
            return self.predict_mode(self.build_rows(None))
        return self.units.to_response(
            self.training.row_fit.working.fitted, self.training.data.model_frame
        )

    def compute_curve_rows(self, rows: PredictionRows, with_errors: bool = True) -> CurveRows:
        """Return the curve at `rows`. Its standard errors are 0 unless `with_errors`."""
        model_frame = rows.model_frame
        errors = (
            self.compute_standard_errors(rows.design_matrix)
            if with_errors
            else np.zeros(model_frame.row_count)
        )
        return CurveRows(
            frame=model_frame,
            linear=self.predict_linear(rows),
            standard_error=errors,
            unseen_sd=self.compute_unseen_sd(model_frame),
        )

    def compute_unseen_sd(self, model_frame: ModelFrame) -> Floats:
        """Return the standard deviation that new and singleton levels add to the curve."""
        total_sd: Floats = np.zeros(model_frame.row_count)
        if not model_frame.row_count:
            return total_sd
        for term in self.estimate.curve.model.random_effects:
            total_sd = np.hypot(
                total_sd,
                compute_random_effect_sd(self.estimate, term)
                * term.multiplier_rms
                * term.compute_new_level_entries(model_frame),
            )
        if singletons := self.estimate.singletons:
            total_sd = np.hypot(total_sd, singletons.compute_errors(model_frame))
        return total_sd

    def compute_standard_errors(self, design_matrix: Matrix) -> Floats:
        """Return the standard error of each row of ``design_matrix @ coef``, in link units."""
        variances = design_matrix.compute_quadratic_forms(self.estimate.covariance.total)
        return self.estimate.curve.scale * np.sqrt(variances.clip(0))

    def compute_band(
        self,
        rows: PredictionRows,
        lower_margin: Floats | float = 0.0,
        upper_margin: Floats | float = 0.0,
        critical: float = 0.0,
    ) -> Band:
        """Return the most likely outcome and its confidence limits, on the response's scale.

        Parameters
        ----------
        rows
            The rows to predict.
        lower_margin, upper_margin
            The signed distances from the linear predictor to its limits.
        critical
            The critical value of those limits, which also decides whether the band includes
            another mode. It is 0 if only the prediction is needed.
        """
        curve_rows = self.compute_curve_rows(rows, with_errors=False)
        linear = curve_rows.linear
        link_band = Band(fit=linear, lower=linear + lower_margin, upper=linear + upper_margin)
        if self.response_model.has_wider_bands and len(linear):
            is_discrete = self.response_model.support.is_discrete
            if critical and is_discrete and self.estimate.curve.model.has_constant:
                intercept_share = self._compute_intercept_share(rows.design_matrix)
                curve_rows = curve_rows._replace(level_share=intercept_share)
            response_band = self.response_model.outcomes.select_mode(
                curve_rows, link_band, critical
            )
        else:
            inverse_link = self.units.link.apply_inverse
            response_band = Band(
                fit=inverse_link(link_band.fit),
                lower=inverse_link(link_band.lower),
                upper=inverse_link(link_band.upper),
            )
        return self._limit_band(response_band, rows)

    def _limit_band(self, band: Band, rows: PredictionRows) -> Band:
        """Keep the band of a smooth model near the observed responses, unless it extrapolates."""
        outcomes = self.estimate.outcomes
        smooths = self.estimate.curve.model.smooths
        if not (self.options.debias and smooths and isinstance(outcomes, OutcomeModel)):
            return band
        mode, lower, upper = np.where(rows.is_extrapolated, band, outcomes.limit_band(band))
        return Band(fit=mode, lower=lower, upper=upper)

    def _compute_intercept_share(self, design_matrix: Matrix) -> Floats:
        """Return the squared correlation of each row's curve with the constant's coefficient."""
        covariance = self.estimate.covariance.total
        intercept_indicator = np.eye(design_matrix.shape[1], 1)[:, 0]
        intercept_covariances = covariance @ intercept_indicator
        variance_products = (
            design_matrix.compute_quadratic_forms(covariance) * intercept_covariances[0]
        )
        return design_matrix.matvec(intercept_covariances) ** 2 / (variance_products + TINY)
