"""The uncertainty of the scale and the shape, and the `OutcomeModel` that a result keeps."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymode.arrays import TINY, Floats, Mask
from pymode.control import CONTROL
from pymode.data.sample import Sample
from pymode.distribution.conditional import SHAPE_PARAMETERS, Parameter
from pymode.distribution.support import Support
from pymode.estimation.chunks import Chunk
from pymode.estimation.final_step import Linearization
from pymode.estimation.interval_rows import IntervalEvaluation
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.scoring import Scorer, ScoringResult
from pymode.estimation.specification import ModelSpec, TermBlock, get_intercept_prior, is_point_mass
from pymode.matrix import Matrix, compute_cross_information, invert_information
from pymode.matrix.symmetric_matrix import (
    SPARSE_THRESHOLD,
    compute_covariance_root,
    select_submatrix,
)
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.scale import ScaleModel
from pymode.noise.shape import ShapeModel
from pymode.noise.surface import Surface
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA

MAX_MODE_SHIFT = 1.5  # in scales; beyond it, the warp that moves the peak is not monotone
MIN_SCALE_LIMIT = 2.0  # times the typical scale, where censoring leaves a short observed range
# The z statistic of a secondary mode's log height ratio, under which it enters no usual interval.
MIN_TIE_STATISTIC = float(ndtri(1e-4))


def _rescale_priors(result: ScoringResult) -> ModelSpec:
    """Restate the priors of the scale and shape for a likelihood divided by the design effects."""
    spec = result.state.spec
    effect_ratios = np.divide(result.design_effects, result.tuning_effects)
    for parameter in spec.auxiliary_parameters:
        terms = []
        for block in spec.get_blocks(parameter):
            lam = block.term.lam * effect_ratios[block.block_index]
            terms.append(replace(block.term, lam=min(lam, INACTIVE_LAMBDA)))
        spec = spec.replace_terms(parameter, terms)
    return spec


def _widen_priors(spec: ModelSpec, result: ScoringResult) -> ModelSpec:
    """Give each term of the scale and the shape a prior sd of at least `Control.wide_prior_sd`."""
    row_count = result.scorer.source.row_count
    diagonal = spec.transform_information(result.scorer.curvature.information).diagonal()
    models = list(spec.models)
    prior_sds = dict(enumerate(CONTROL.wide_prior_sd, start=Parameter.LOG_SCALE))
    for parameter in spec.point_mass_parameters:
        prior_sds[parameter] = prior_sds[Parameter.LOGIT_WEIGHT]
    for parameter, prior_sd in prior_sds.items():
        intercept, *blocks = spec.get_blocks(parameter)
        intercept_information = diagonal[intercept.columns.start]
        terms = [intercept.term]
        for block in blocks:
            # The mean square of the term over the rows, if its coefficients are standard normal.
            mean_square = diagonal[block.columns].sum() / (intercept_information + TINY)
            design_effect = result.design_effects[block.block_index]
            lam = mean_square * design_effect / (row_count * prior_sd**2)
            is_widened = 0 < lam < block.term.lam and block.term.column_count <= SPARSE_THRESHOLD
            terms.append(replace(block.term, lam=lam) if is_widened else block.term)
        models[parameter] = models[parameter].with_terms(terms)
    return ModelSpec(tuple(models))


class ShiftRegression(NamedTuple):
    """The regression on the asymmetry of the final mode less the likelihood's, in scales."""

    intercept: float
    slope: float
    residual_sd: float


def _regress_shifts(row_evaluation: RowEvaluation, fitted: Floats) -> ShiftRegression:
    """Fit the `ShiftRegression` of the final `fitted` values, with a ridge on its slope.

    It has residuals because the mode's terms may be unable to follow each row's correction.
    """
    weights = row_evaluation.latent_weights / row_evaluation.latent_weights.sum()
    shifts = row_evaluation.standardize_values(fitted).clip(-MAX_MODE_SHIFT, MAX_MODE_SHIFT)
    asymmetry = np.broadcast_to(row_evaluation.asymmetry, shifts.shape)
    centered: Floats = asymmetry - np.dot(weights, asymmetry)
    covariance = float(np.dot(weights, centered * shifts))
    variance = float(np.dot(weights, np.square(centered)))
    slope = covariance / (variance + CONTROL.misfit_sd**2)
    residuals: Floats = shifts - slope * asymmetry
    intercept = float(np.dot(weights, residuals))
    residual_variance = float(np.dot(weights, np.square(residuals - intercept)))
    return ShiftRegression(
        intercept=intercept, slope=slope, residual_sd=math.sqrt(residual_variance)
    )


def _find_residual_range(
    row_evaluation: RowEvaluation, residuals: Floats, is_used: Mask
) -> tuple[float, float]:
    """Return the range of 0 and the used rows' `residuals`; infinite on a side with censoring."""
    minimum = float(residuals.min(initial=0.0))
    maximum = float(residuals.max(initial=0.0))
    if isinstance(row_evaluation, IntervalEvaluation):
        lower_bounds, upper_bounds = row_evaluation.intervals.bounds[:, is_used]
        if np.isinf(lower_bounds).any():
            minimum = -np.inf
        if np.isinf(upper_bounds).any():
            maximum = np.inf
    return minimum, maximum


class Posterior(NamedTuple):
    """The joint posterior under the fitted prior, and under a wider one that measures its bias.

    The wider prior admits any change of the scale or shape that the data cannot rule out, even in a
    term that tuning shrank to 0.

    Attributes
    ----------
    result
        The likelihood's fit.
    tuned_scorer, wide_scorer
        The factorised information under the fitted prior and under the wider one.
    """

    result: ScoringResult
    tuned_scorer: Scorer
    wide_scorer: Scorer

    @classmethod
    def from_result(cls, result: ScoringResult) -> Posterior:
        """Factorise the information under each prior."""
        source = result.scorer.source
        curvature = result.scorer.curvature
        tuned_scorer = result.scorer
        if result.design_effects != result.tuning_effects:
            tuned_scorer = Scorer.from_curvature(_rescale_priors(result), source, curvature)
        wide_spec = _widen_priors(tuned_scorer.spec, result)
        wide_scorer = Scorer.from_curvature(wide_spec, source, curvature)
        return cls(result=result, tuned_scorer=tuned_scorer, wide_scorer=wide_scorer)

    def propagate_errors(
        self,
        design_matrix: Matrix,
        chunk: Chunk,
        row_evaluation: RowEvaluation,
        linearization: Linearization,
    ) -> Floats:
        """Return how errors of the scale, shape and correction move the mode's normal equations.

        For the result D, ``D' D`` is B in equation (6) of docs/method.md: ``C W C'`` plus the
        effect of the correction's variance. C is the information between the mode and the other
        parameters, and W is their mean squared error.

        Parameters
        ----------
        design_matrix : Matrix of shape (row_count, column_count)
            The mode's columns in the last step, at the stored rows.
        chunk, row_evaluation
            The stored rows, and the fitted distribution at them.
        linearization
            The last step, with its correction.

        Returns
        -------
        ndarray of shape (error_count, column_count)
            Independent errors, each at one standard deviation. The last is the correction's.
        """
        state = linearization.state
        row_factors = chunk.prepared.case_weights * state.unit / linearization.typical_information
        errors = self._compute_auxiliary_errors()
        auxiliary_changes = np.zeros((design_matrix.shape[1], errors.shape[1]))
        for parameter in state.spec.auxiliary_parameters:
            weights = row_factors * row_evaluation.compute_information(Parameter.MODE, parameter)
            cross_information = compute_cross_information(
                design_matrix, chunk.design_matrices[parameter], weights
            )
            auxiliary_changes += cross_information @ errors[state.spec.raw_slices[parameter]]

        correction = linearization.correction
        assert correction is not None
        weights = row_factors * row_evaluation.compute_information(Parameter.MODE, Parameter.MODE)
        loadings = correction.loadings.evaluate_rows(row_evaluation)
        shift_errors = correction.estimate.standard_error * loadings
        correction_change = design_matrix.rmatvec(weights * row_evaluation.scale * shift_errors)
        return np.vstack([auxiliary_changes.T, correction_change])

    def _compute_auxiliary_errors(self) -> Floats:
        """Return errors of the raw coefficients, of shape (raw_column_count, error_count).

        For the scale and shape, the sum of their outer products is the mean squared error: the
        posterior covariance plus the square of the bias, which is the Newton step to the optimum
        under the wider prior.
        """
        iterate = self.result.iterate
        scorer = self.wide_scorer
        spec = scorer.spec
        wide_iterate = scorer.add_penalty(replace(iterate.state, spec=spec), iterate.statistics)
        bias = np.zeros(len(spec.precision))
        bias[spec.active_indices] = scorer.inverse @ wide_iterate.gradient
        return spec.map_to_raw(np.c_[self._compute_covariance_root(), bias])

    def _compute_covariance_root(self) -> Floats:
        """Return R such that ``R R'`` is the tuned covariance, with 0 in the mode's rows."""
        scorer = self.tuned_scorer
        spec = scorer.spec
        # These index the active coefficients, as the scorer's matrices do.
        auxiliary_indices = np.flatnonzero(spec.active_indices >= spec.slices[Parameter.MODE].stop)
        active_root = compute_covariance_root(select_submatrix(scorer.inverse, auxiliary_indices))
        root = np.zeros((len(spec.precision), active_root.shape[1]))
        root[spec.active_indices[auxiliary_indices]] = active_root
        column_counts = [block.term.column_count for block in spec.blocks]
        design_effects = np.repeat(self.result.design_effects, column_counts)
        return root * np.sqrt(design_effects / scorer.source.row_count)[:, None]

    def build_outcome_model(
        self, row_evaluation: RowEvaluation, sample: Sample, fitted: Floats, support: Support
    ) -> OutcomeModel:
        """Return the fitted conditional distribution, in a form that needs none of the rows.

        Parameters
        ----------
        row_evaluation, sample
            The likelihood's distribution at the stored rows, and those rows.
        fitted : ndarray of shape (row_count,)
            The mode after the last step, on the standardised response.
        support
            The response's rounding, limits and point masses.
        """
        state = self.result.state
        units = sample.units
        # The likelihood's mode and scale, converted to the scale of the link.
        mode = units.to_linear_predictor(state.unit * row_evaluation.mode, sample.frame)
        scale = units.scale * state.unit * row_evaluation.scale

        shape_model = self._build_shape_model(row_evaluation, sample, fitted, mode)
        secondary_mode = shape_model.find_secondary_mode(sample.frame, units.link, mode, scale)
        may_tie = secondary_mode.log_ratio > MIN_TIE_STATISTIC * secondary_mode.log_ratio_error
        has_secondary_mode = bool(may_tie[sample.weights > 0].any())
        return OutcomeModel(
            link=units.link,
            scale=self._build_scale_model(row_evaluation, sample, shape_model),
            shape=shape_model._replace(has_secondary_mode=has_secondary_mode),
            support=support,
            inflations=self._build_surfaces(state.spec.point_mass_parameters),
        )

    def _build_shape_model(
        self, row_evaluation: RowEvaluation, sample: Sample, fitted: Floats, mode: Floats
    ) -> ShapeModel:
        """Return the shape's predictors, bounded by their range over the rows with weight.

        `mode` is the likelihood's mode on the scale of the link. The caller decides
        `has_secondary_mode`, which needs this model.
        """
        is_used = sample.weights > 0
        shifts = _regress_shifts(row_evaluation, fitted)
        shape = row_evaluation.distribution.shape.take(np.flatnonzero(is_used))
        shape_values = shape[: len(SHAPE_PARAMETERS)]  # without the link's terms
        response = sample.units.to_linear_predictor(sample.response, sample.frame)[is_used]
        residuals = response - mode[is_used]
        return ShapeModel(
            surfaces=self._build_surfaces(SHAPE_PARAMETERS),
            bounds=np.array([[values.min(), values.max()] for values in shape_values]),
            mode_shift=(shifts.intercept, shifts.slope),
            shift_sd=shifts.residual_sd,
            has_secondary_mode=False,
            observed_range=(float(response.min()), float(response.max())),
            background_offset_range=_find_residual_range(row_evaluation, residuals, is_used),
        )

    def _build_scale_model(
        self, row_evaluation: RowEvaluation, sample: Sample, shape_model: ShapeModel
    ) -> ScaleModel:
        """Return the log relative scale, bounded by its range over the rows with weight."""
        log_scale = np.log(row_evaluation.scale)
        mean_log_scale = float(np.average(log_scale, weights=row_evaluation.latent_weights))
        typical_scale = sample.units.scale * self.result.state.unit * float(np.exp(mean_log_scale))
        log_relative_scale = log_scale[sample.weights > 0] - mean_log_scale
        lower_bound = float(log_relative_scale.min())
        upper_bound = float(log_relative_scale.max())
        if np.isfinite(shape_model.background_offset_range).any():
            # The peak's full width cannot exceed the response's range, unless both its sides are
            # censored. Only a smooth term that is extrapolated to an isolated row would imply it.
            min_response, max_response = shape_model.observed_range
            max_scale = max((max_response - min_response) / 2, MIN_SCALE_LIMIT * typical_scale)
            upper_bound = min(upper_bound, math.log(max_scale / typical_scale))
        return ScaleModel(
            log_scale=self._build_surface(Parameter.LOG_SCALE, offset=-mean_log_scale),
            bounds=(lower_bound, upper_bound),
            typical_scale=typical_scale,
        )

    def _build_surfaces(self, parameters: Iterable[int]) -> tuple[Surface, ...]:
        """Return the predictors of `parameters`, including their intercepts' prior means."""
        return tuple(
            self._build_surface(parameter, offset=get_intercept_prior(parameter).mean)
            for parameter in parameters
        )

    def _build_surface(self, parameter: int, offset: float) -> Surface:
        """Return a parameter's predictor plus `offset`, with its coefficients' covariance."""
        state = self.result.state
        scorer = self.wide_scorer
        blocks = self._select_reported_blocks(parameter)
        column_indices = np.concatenate(
            [np.arange(block.columns.start, block.columns.stop) for block in blocks]
        )
        coef = state.coef[column_indices]
        coef[0] += offset
        indices_in_active = np.searchsorted(scorer.spec.active_indices, column_indices)
        if parameter == Parameter.BACKGROUND_LOCATION:
            # The rows determine its product with the scale, so errors that the scale offsets
            # cancel. Its covariance is therefore conditional on the other parameters.
            information = select_submatrix(scorer.information, indices_in_active)
            precision = self.tuned_scorer.spec.precision[column_indices]
            inverse = invert_information(information, precision)
        else:
            inverse = select_submatrix(scorer.inverse, indices_in_active)
        dispersion = self.result.design_effects[blocks[0].block_index] / scorer.source.row_count
        model = state.spec.models[parameter].with_terms(block.term for block in blocks)
        return Surface(model=model, coef=coef, covariance=dispersion * inverse)

    def _select_reported_blocks(self, parameter: int) -> list[TermBlock]:
        """Return a parameter's blocks, without those shrunk to 0 whose errors are not needed."""
        spec = self.result.state.spec
        model = spec.models[parameter]
        wide_terms = self.wide_scorer.spec.models[parameter].terms
        blocks = []
        for block, wide_term in zip(spec.get_blocks(parameter), wide_terms, strict=True):
            # The linear terms of the scale are reported, with their errors, even if they are 0.
            # So are all terms of a point mass, whose errors decide where it may be the prediction.
            needs_errors = is_point_mass(parameter) or (
                parameter == Parameter.LOG_SCALE and block.term not in model.tested_terms
            )
            lam = wide_term.lam if needs_errors else block.term.lam
            if lam < INACTIVE_LAMBDA:
                blocks.append(block)
        return blocks
