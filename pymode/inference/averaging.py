"""Averages of the mode and its slope over modified copies of the fitted rows, with gradients.

The gradients give standard errors by the delta method. Only the columns that a modification
affects are rebuilt.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints
from pymode.formula.model_frame import ModelFrame
from pymode.inference.absorbed import (
    compute_absorbed_violations,
    is_slope_absorbed,
    relax_for_differences,
)
from pymode.inference.estimable import VIOLATION_TOLERANCE
from pymode.inference.fitted import FittedModel
from pymode.inference.variables import find_dependent_factors, is_aliased
from pymode.matrix import DenseMatrix, Matrix, build_index_matrix
from pymode.matrix.indexed import build_sparse_identity, wrap_index_matrix
from pymode.noise.band import Band
from pymode.noise.outcomes import CurveRows
from pymode.noise.surface import Surface
from pymode.solver.links import IDENTITY

MIN_INCLUDED_SHARE = 1e-9  # of a group's weight; with less, the group has no average


class GroupAverages(NamedTuple):
    """A weighted sum or average for each group of rows.

    Attributes
    ----------
    value : ndarray of shape (groups,)
    gradient : ndarray of shape (groups, parameters)
        The gradient of `value` in the curve's coefficients, then in those of each of
        `get_mode_surfaces`, and then any loadings on the errors of singleton levels.
    violation : ndarray of shape (groups, null vectors)
        The sum or average of `compute_absorbed_violations`, which can cancel in a difference.
    excluded_weight : ndarray of shape (groups,)
        The weight of the rows that are left out of `value`.
    """

    value: Floats
    gradient: Floats
    violation: Floats
    excluded_weight: Floats

    def __sub__(self, other: GroupAverages) -> GroupAverages:
        return GroupAverages(
            value=self.value - other.value,
            gradient=self.gradient - other.gradient,
            violation=self.violation - other.violation,
            excluded_weight=self.excluded_weight - other.excluded_weight,
        )

    def mask_unidentified(self) -> GroupAverages:
        """Return a copy with NaN for each value that the fixed effects leave unidentified."""
        is_unidentified = (np.abs(self.violation) > VIOLATION_TOLERANCE).any(axis=1)
        return self._replace(value=np.where(is_unidentified, np.nan, self.value))


class AveragingGroups(NamedTuple):
    """The groups of rows within which to average.

    Attributes
    ----------
    keys
        A row for each group, with its values of the ``by=`` columns. Without columns, all rows
        form one group.
    weight_unit
        The divisor of the rows' weights, which is the same for all chunks.
    """

    keys: pd.DataFrame
    weight_unit: float

    def assign_rows(self, fit: FittedModel) -> tuple[Ints, Floats]:
        """Return each stored row's group index and its weight, which is zero for a singleton."""
        weights = fit.training.input_weights / self.weight_unit
        names = list(self.keys)
        if not names:
            return np.zeros(len(fit.training.data), dtype=np.intp), weights
        group_keys = pd.MultiIndex.from_frame(self.keys)
        group_indices = group_keys.get_indexer(
            pd.MultiIndex.from_frame(fit.training.data.frame[names])
        )
        if weights[group_indices < 0].any():
            raise ValueError(
                f"by={names} has rare values that the subsample of the Dask frame lacks. "
                "Use a categorical column."
            )
        return group_indices.clip(0), weights


def compute_averages(
    fit: FittedModel,
    groups: AveragingGroups,
    task: Callable[[FittedModel], Iterable[GroupAverages]],
) -> list[GroupAverages]:
    """Sum the outputs of `task` over all fitted rows, and divide them by each group's weight.

    `task` receives a fit whose stored rows are one chunk, and yields sums from a `GroupAverager`.
    """

    def sum_chunk(chunk_fit: FittedModel) -> tuple[np.ndarray, tuple[GroupAverages, ...]]:
        group_indices, weights = groups.assign_rows(chunk_fit)
        return np.bincount(group_indices, weights, len(groups.keys)), tuple(task(chunk_fit))

    if fit.partitions:
        portable_fit = fit.portable_copy
        group_weights, totals = fit.partitions.sum_over_chunks(
            lambda chunk: sum_chunk(portable_fit.with_rows(chunk.data))
        )
    else:
        group_weights, totals = sum_chunk(fit)
    return [_normalize_total(total, group_weights) for total in totals]


def _normalize_total(total: GroupAverages, group_weights: Floats) -> GroupAverages:
    """Divide each group's sums by the weight of its included rows; NaN if it has none."""
    included = group_weights - total.excluded_weight
    included = np.where(included > MIN_INCLUDED_SHARE * group_weights, included, np.nan)
    return GroupAverages(
        value=total.value / included,
        gradient=total.gradient / included[:, None],
        violation=total.violation / included[:, None],
        excluded_weight=total.excluded_weight / included,
    )


def get_mode_surfaces(fit: FittedModel) -> list[Surface]:
    """Return the fitted predictors, other than the curve, on which the predicted mode depends."""
    return fit.response_model.outcomes.mode_surfaces if fit.response_model.has_other_modes else []


class _ColumnBlock(NamedTuple):
    """Columns that add ``matrix @ transform @ coef`` to the standardized curve."""

    matrix: Matrix
    transform: Any  # a dense or sparse array


class GroupAverager:
    """Computes weighted sums by group over the stored rows, with some variables modified.

    The levels of a random effect represent a population, unless they are modified or grouped by.
    The gradient then omits their coefficients, because the error of the fixed part already includes
    the variation between levels.

    Parameters
    ----------
    fit
        The fit whose stored rows are summed.
    effect_variables
        The columns of the data whose effect is estimated.
    groups
        The groups within which to sum.
    fixed_variables
        Further columns that are set to a constant.
    """

    def __init__(
        self,
        fit: FittedModel,
        effect_variables: Collection[str],
        groups: AveragingGroups,
        fixed_variables: Collection[str] = (),
    ) -> None:
        model = fit.curve.model
        modified_names = [*effect_variables, *fixed_variables]
        self._fit = fit
        self._group_indices, self._weights = groups.assign_rows(fit)
        self._group_count = len(groups.keys)
        self._modified_codes = {
            factor.code for factor in find_dependent_factors(fit.design, modified_names)
        }
        self._gradient_mask = np.ones(len(fit.curve.coef))
        conditioned_names = {*modified_names, *groups.keys}
        for term, columns in zip(model.random_effects, model.random_slices, strict=True):
            grouping_names = set(fit.design.factors[term.grouping].columns)
            self._gradient_mask[columns] = grouping_names <= conditioned_names
        self._is_aliased = any(is_aliased(model, fit.design, name) for name in effect_variables)
        self._to_params = model.build_params_mapping()
        self._inestimable = relax_for_differences(fit).estimate.inestimable

    def sum_modes(self, model_frame: ModelFrame) -> GroupAverages:
        """Return the sums of the most likely outcome at `model_frame`, the modified rows."""
        fit = self._fit
        blocks = self._build_blocks(model_frame)
        linear = self._compute_linear_predictor(model_frame, blocks, self._unmodified_values)
        surface_gradients = []
        if fit.response_model.has_other_modes:
            curve_rows = CurveRows(
                frame=model_frame,
                linear=linear,
                standard_error=self._standard_errors,
                unseen_sd=fit.evaluator.compute_unseen_sd(model_frame),
            )
            point_band = Band(fit=linear, lower=linear, upper=linear)
            outcomes = fit.response_model.outcomes
            modes = outcomes.select_mode(curve_rows, point_band, critical=0.0).fit
            curve_derivative, *surface_derivatives = outcomes.differentiate_mode(curve_rows)
            for surface, derivative in zip(
                get_mode_surfaces(fit), surface_derivatives, strict=True
            ):
                surface_matrix = surface.model.build_design_matrix(model_frame)
                surface_gradients.append(self._sum_rows(surface_matrix, self._weights * derivative))
        else:
            modes = fit.units.link.apply_inverse(linear)
            # Adding ``0 * linear`` propagates NaN, so that unidentified rows get a derivative of 0.
            curve_derivative = np.nan_to_num(
                fit.units.link.differentiate_inverse(linear) + 0 * linear
            )

        multipliers = curve_derivative * fit.curve.scale * self._weights
        curve_gradient = self._sum_unmodified_gradient(multipliers)
        curve_gradient = curve_gradient + self._sum_block_gradients(blocks, multipliers)
        gradients = [curve_gradient * self._gradient_mask, *surface_gradients]
        singletons = fit.estimate.singletons
        if singletons and self._modified_codes & singletons.is_singleton.keys():
            loadings = singletons.compute_error_loadings(model_frame)
            loading_matrix = wrap_index_matrix(loadings, build_sparse_identity(loadings.shape[1]))
            gradients.append(self._sum_rows(loading_matrix, multipliers / fit.curve.scale))
        violations = DenseMatrix(compute_absorbed_violations(fit, model_frame).T)
        return GroupAverages(
            value=self._sum_values(modes),
            gradient=np.hstack(gradients),
            violation=self._sum_rows(violations, self._weights),
            excluded_weight=np.zeros(self._group_count),
        )

    def sum_slopes(self, above: ModelFrame, below: ModelFrame, distance: Floats) -> GroupAverages:
        """Return the sums of the curve's difference quotient between `below` and `above`."""
        fit = self._fit
        link = fit.units.link
        # A level whose rows all lie at a point mass has no curve, and so no slope to average.
        is_excluded = np.zeros(len(self._weights), dtype=bool)
        if self._inestimable and fit.response_model.support.piles:
            is_excluded = self._inestimable.mask_rows(
                fit.training.data.model_frame, fit.curve.model
            )
        weights = fit.curve.scale * self._weights * ~is_excluded / distance

        # Under the identity link, the unmodified columns cancel in the difference.
        unmodified_values = 0.0 if link == IDENTITY else self._unmodified_values
        upper_blocks = self._build_blocks(above)
        lower_blocks = self._build_blocks(below)
        upper_linear = self._compute_linear_predictor(above, upper_blocks, unmodified_values)
        lower_linear = self._compute_linear_predictor(below, lower_blocks, unmodified_values)
        upper_multipliers = np.nan_to_num(weights * link.differentiate_inverse(upper_linear))
        lower_multipliers = np.nan_to_num(weights * link.differentiate_inverse(lower_linear))
        gradient = self._sum_block_gradients(upper_blocks, upper_multipliers)
        gradient = gradient - self._sum_block_gradients(lower_blocks, lower_multipliers)
        if link != IDENTITY:
            multiplier_change = upper_multipliers - lower_multipliers
            gradient = gradient + self._sum_unmodified_gradient(multiplier_change)

        slopes = (link.apply_inverse(upper_linear) - link.apply_inverse(lower_linear)) / distance
        slopes[is_slope_absorbed(fit, above, below)] = np.nan
        return GroupAverages(
            value=self._sum_values(np.where(is_excluded, 0.0, slopes)),
            gradient=gradient * self._gradient_mask,
            violation=np.zeros((self._group_count, 0)),
            excluded_weight=np.bincount(
                self._group_indices, self._weights * is_excluded, self._group_count
            ),
        )

    @cached_property
    def _original_blocks(self) -> list[_ColumnBlock]:
        """The modifiable columns, at the fitted values of their variables."""
        return self._build_blocks(self._fit.training.data.model_frame)

    @cached_property
    def _unmodified_values(self) -> Floats:
        """The part of the standardized curve that comes from all other columns."""
        fitted = self._fit.training.row_fit.working.fitted
        return fitted - self._evaluate_blocks(self._original_blocks)

    @cached_property
    def _standard_errors(self) -> Floats:
        """The curve's standard errors at the fitted rows, used for the modified rows too."""
        return self._fit.evaluator.compute_standard_errors(self._fit.training.problem.design_matrix)

    def _build_blocks(self, model_frame: ModelFrame) -> list[_ColumnBlock]:
        """Return the columns that depend on a modified variable, evaluated at `model_frame`."""
        model = self._fit.curve.model
        blocks = []
        start = 0
        for coding in model.layout.codings:
            stop = start + model_frame.count_subterm_columns(coding)
            if self._modified_codes & set(coding.factors):
                blocks.append(
                    _ColumnBlock(
                        model_frame.build_subterm_matrix(coding), self._to_params[start:stop]
                    )
                )
            start = stop
        for term, columns in model.named_terms:
            if self._modified_codes & set(term.factors):
                selection = build_sparse_identity(
                    term.column_count, self._to_params.shape[1], columns.start
                )
                blocks.append(_ColumnBlock(term.build_columns(model_frame), selection))
        return blocks

    def _evaluate_blocks(self, blocks: list[_ColumnBlock]) -> Any:
        """Return the part of the standardized curve that `blocks` add; 0 if there are none."""
        coef = self._fit.curve.coef
        return sum(block.matrix.matvec(block.transform @ coef) for block in blocks)

    def _compute_linear_predictor(
        self, model_frame: ModelFrame, blocks: list[_ColumnBlock], unmodified_values: Floats | float
    ) -> Floats:
        """Return the curve on the link's scale, with NaN where it is not identified."""
        fit = self._fit
        linear = fit.units.to_linear_predictor(
            unmodified_values + self._evaluate_blocks(blocks), model_frame
        )
        if self._inestimable:
            linear[self._inestimable.mask_rows(model_frame, fit.curve.model)] = np.nan
        return linear

    def _sum_values(self, values: Floats) -> Floats:
        """Return each group's weighted sum of `values`; NaN if an effect variable is aliased."""
        if self._is_aliased:
            return np.full(self._group_count, np.nan)
        weighted = np.where(self._weights == 0, 0, self._weights * values)
        return np.bincount(self._group_indices, weighted, self._group_count).astype(float)

    def _sum_rows(self, matrix: Matrix, multipliers: Floats) -> Floats:
        """Return each group's sum of the rows of `matrix` times `multipliers`."""
        if self._group_count == 1:
            return matrix.rmatvec(multipliers)[None]
        membership = build_index_matrix(
            self._group_indices[:, None], multipliers, self._group_count
        )
        return matrix.aggregate_rows(membership.T)

    def _sum_block_gradients(self, blocks: list[_ColumnBlock], multipliers: Floats) -> Any:
        """Return each group's sum of `multipliers` times the gradient of `blocks`' values."""
        return sum(self._sum_rows(block.matrix, multipliers) @ block.transform for block in blocks)

    def _sum_unmodified_gradient(self, multipliers: Floats) -> Floats:
        """Return each group's sum of `multipliers` times the gradient of `_unmodified_values`."""
        full_gradient = self._sum_rows(self._fit.training.problem.design_matrix, multipliers)
        return full_gradient - self._sum_block_gradients(self._original_blocks, multipliers)
