"""The fitted distribution at the rows of a chunk, with its scores and information."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Ints, Mask
from pymode.distribution.conditional import (
    INFORMATION_RESOLUTION,
    MAX_ABS_LOG_SCALE,
    ConditionalDistribution,
    Evaluation,
    Parameter,
    Shape,
    compute_link_terms,
)
from pymode.estimation.chunks import Chunk
from pymode.estimation.specification import FitState, get_intercept_prior

MAX_DISTANCE = 1e55  # keeps a residual over the least scale within `MAX_ABS_RESIDUAL`


class ShapeGroups(NamedTuple):
    """The distributions of groups of rows with similar shapes, and each row's group."""

    distribution: ConditionalDistribution
    group_indices: Ints


def _compute_predictors(state: FitState, chunk: Chunk) -> list[Floats]:
    """Return each parameter's predictor, of shape (row_count,), or (1,) if it is constant."""
    spec = state.spec
    raw_coef = spec.map_to_raw(state.coef)
    predictors = []
    for parameter in spec.parameters:
        coef = raw_coef[spec.raw_slices[parameter]]
        if spec.is_constant[parameter]:
            deviation = coef[:1]
        else:
            deviation = chunk.design_matrices[parameter].matvec(coef)
        predictors.append(get_intercept_prior(parameter).mean + deviation)
    return predictors


class RowEvaluation:
    """A state's distribution at the exact rows of a chunk. Lengths are in the state's `unit`.

    Attributes
    ----------
    predictors
        The values of each parameter, or one value for all rows.
    mode, scale, residuals
        The mode's linear predictor, the scale, and the standardized residuals.
    binning_error
        The part of `mode` that is the exact predictor less that of the binned columns.
    weights, distribution
        The weights of the likelihood, and the distribution of the residuals.
    """

    def __init__(self, state: FitState, chunk: Chunk) -> None:
        sample = chunk.prepared.sample
        self.predictors = _compute_predictors(state, chunk)
        self.mode = self.predictors[Parameter.MODE]
        self.binning_error: Floats | float = 0.0
        if chunk.binning is not None:
            # Tuning may have changed the mode's bases since the bins were chosen.
            mode_model = state.spec.models[Parameter.MODE]
            binned_model = chunk.binning.binned_model._replace(model=mode_model)
            self.binning_error = binned_model.compute_binning_error(
                sample.frame, chunk.binning.assignments, state.get_coef(Parameter.MODE)
            )
            self.mode += self.binning_error
        log_scale = self.predictors[Parameter.LOG_SCALE].clip(-MAX_ABS_LOG_SCALE, MAX_ABS_LOG_SCALE)
        self.scale = np.broadcast_to(np.exp(log_scale), self.mode.shape)
        self.weights = sample.weights
        self.unit = state.unit
        self.residuals = self.standardize_values(sample.response)

        units = sample.units
        self._link = units.link
        self._linear_predictor = units.to_linear_predictor(state.unit * self.mode, sample.frame)
        link_scale = units.scale * state.unit * self.scale
        link_slope, link_curvature = compute_link_terms(
            units.link, self._linear_predictor, link_scale
        )
        shape = Shape(
            skew=self.predictors[Parameter.SKEW],
            logit_weight=self.predictors[Parameter.LOGIT_WEIGHT],
            background_location=self.predictors[Parameter.BACKGROUND_LOCATION],
            tail=self.predictors[Parameter.TAIL],
            background_log_scale=self.predictors[Parameter.BACKGROUND_LOG_SCALE],
            link_slope=link_slope,
            link_curvature=link_curvature,
        )
        self.distribution = ConditionalDistribution(shape)

    def standardize_values(self, values: Floats) -> Floats:
        """Return the standardized residuals of `values` on the standardized response."""
        distances = values / self.unit - self.mode
        return distances.clip(-MAX_DISTANCE, MAX_DISTANCE) / self.scale

    @property
    def log_likelihood(self) -> Floats:
        """Each row's log likelihood."""
        return np.log(self.evaluation.density / self.scale)

    @property
    def latent_weights(self) -> Floats:
        """The weights, times the posterior probability that a row is not from a point mass."""
        return self.weights

    @property
    def is_resolved(self) -> Mask | bool:
        """The rows that are exact or in a finite interval, and cannot be at a point mass."""
        return True

    @cached_property
    def evaluation(self) -> Evaluation:
        """The density and the scores of the residuals."""
        return self.distribution.evaluate_residuals(self.residuals)

    @cached_property
    def asymmetry(self) -> Floats:
        """`ConditionalDistribution.measure_asymmetry` at each row, or one value for all."""
        return self.distribution.measure_asymmetry()

    @property
    def link_derivative(self) -> Floats | float:
        """The slope of the inverse link at the mode."""
        return self._link.differentiate_inverse(self._linear_predictor)

    def compute_score(self, parameter: int) -> Floats:
        """Return the derivative of each row's log likelihood in a parameter's predictor."""
        scores = self.evaluation.scores[parameter]
        return scores / self.scale if parameter == Parameter.MODE else scores

    @cached_property
    def shape_groups(self) -> ShapeGroups:
        """The rows grouped by shape, so that the information is integrated once for each group."""
        mean_shapes, group_indices = self.distribution.shape.group_rows(
            INFORMATION_RESOLUTION, self.weights
        )
        return ShapeGroups(ConditionalDistribution(mean_shapes), group_indices)

    @cached_property
    def component_information(self) -> Floats:
        """`ConditionalDistribution.compute_component_information` of each shape group."""
        return self.shape_groups.distribution.compute_component_information()

    def compute_information(self, first: int, second: int) -> Floats:
        """Return each row's information for the pair of parameters `first` and `second`.

        The components are weighted by their posterior probabilities at the row. That has the
        expectation of the Fisher information, and gives a remote outlier no weight.
        """
        group_indices = self.shape_groups.group_indices
        peak_information, background_information = self.component_information[
            :, group_indices, first, second
        ]
        information = self.evaluation.peak_probability * peak_information
        information += self.evaluation.background_weight * background_information
        return self._divide_by_scale(information, first, second)

    def _divide_by_scale(self, information: Floats, first: int, second: int) -> Floats:
        """Convert `information` in place, from a mode in units of the scale to one in `unit`."""
        for parameter in (first, second):
            if parameter == Parameter.MODE:
                information /= self.scale
        return information
