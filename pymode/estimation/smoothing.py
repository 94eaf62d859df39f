"""Penalties by marginal likelihood, in the quadratic approximation of the log likelihood."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats, Ints
from pymode.control import CONTROL
from pymode.data.design_cache import DesignMatrixCache
from pymode.distribution.conditional import Parameter
from pymode.estimation.kernel_fit.normal_equations import (
    ConditionalLikelihood,
    NormalEquations,
    NuisanceBlock,
    TuningProblem,
)
from pymode.estimation.specification import (
    ModelSpec,
    TermBlock,
    get_intercept_prior,
    has_fixed_basis,
    is_point_mass,
)
from pymode.matrix import SymmetricMatrix, invert_information
from pymode.matrix.symmetric_matrix import SPARSE_THRESHOLD, select_submatrix
from pymode.solver.marginal_likelihood import (
    INACTIVE_LAMBDA,
    adjust_lambda_for_evidence,
    optimize_ridge,
)
from pymode.solver.working_response import DispersionSums
from pymode.terms.base import Term

TRIAL_BASIS_ROWS = 100  # the subsample on which a term's trial bases are trained
MAX_PENALTY_GROWTH = 10.0  # the factor on the penalty weight of a point mass's term, in one round
# Under this fraction of `Control.min_gain`, `adjust_lambda_for_evidence` leaves a term about 1% of
# its prior variance.
NEGLIGIBLE_GAIN = 1 / 3


class QuadraticModel(NamedTuple):
    """The mean log likelihood ``moments @ b - b @ information @ b / 2`` of raw coefficients b.

    Attributes
    ----------
    information : matrix of shape (raw_column_count, raw_column_count)
    moments : ndarray of shape (raw_column_count,)
    row_count
        The effective sample size, if the rows are independent.
    design_effects
        For each of `ModelSpec.blocks`, the factor by which dependence inflates its score variance.
    """

    information: SymmetricMatrix
    moments: Floats
    row_count: float
    design_effects: list[float]


class Tuner:
    """Chooses each term's penalty weight and basis: line 6 of the algorithm in docs/method.md.

    Parameters
    ----------
    mode_cache, scale_cache
        The design matrices of the mode and of the log scale, on the stored rows.
    deferred_parameters
        The parameters that are not tuned at the starting values.
    """

    def __init__(
        self,
        mode_cache: DesignMatrixCache,
        scale_cache: DesignMatrixCache,
        deferred_parameters: Collection[int] = (),
    ) -> None:
        self.deferred_parameters = deferred_parameters
        self.mode_cache = mode_cache
        self.scale_cache = scale_cache
        # A few rows suffice to train a spline's trial bases, since tuning reads only their mapping
        # from the raw columns.
        subsample = mode_cache.sample.take_subsample(TRIAL_BASIS_ROWS)
        self._mode_trial_cache = mode_cache.with_sample(subsample, mode_cache.is_exact)
        self._scale_trial_cache = scale_cache.with_sample(subsample, scale_cache.is_exact)

    def tune_penalties(
        self, spec: ModelSpec, quadratic: QuadraticModel, scan: bool, is_at_start: bool
    ) -> ModelSpec:
        """Return `spec` with the hyperparameters that maximise each term's marginal likelihood.

        The parameters are visited in turn. For each term, all other coefficients are integrated
        out of `quadratic` under their present priors (Wood, Pya and Säfken 2016).

        Parameters
        ----------
        spec
            The present terms and penalties.
        quadratic
            The approximation of the log likelihood.
        scan
            Whether distant lengthscales are tried too.
        is_at_start
            Whether `quadratic` is taken at the starting values.
        """
        spec = _set_intercept_priors(spec, quadratic)
        raw_diagonal = quadratic.information.diagonal()
        for parameter in spec.parameters:
            if is_at_start and parameter in self.deferred_parameters:
                continue
            if not spec.models[parameter].penalized_terms and parameter > Parameter.SKEW:
                continue
            terms = list(spec.models[parameter].terms)
            # Only tuning the mode or the scale changes a basis, so later parameters reuse these.
            if parameter <= Parameter.SKEW:
                raw_cross_information = spec.map_from_raw(quadratic.information).T
                information = spec.map_from_raw(raw_cross_information)
            likelihoods = self._iterate_likelihoods(
                spec, quadratic, parameter, raw_cross_information, information
            )
            for block, likelihood in likelihoods:
                if has_fixed_basis(parameter):
                    terms[block.term_index] = _tune_shape_term(
                        spec, block, likelihood, raw_diagonal
                    )
                else:
                    terms[block.term_index] = _tune_term(block, likelihood, scan)
            spec = spec.replace_terms(parameter, terms)
        return spec

    def _iterate_likelihoods(
        self,
        spec: ModelSpec,
        quadratic: QuadraticModel,
        parameter: int,
        raw_cross_information: SymmetricMatrix,
        information: SymmetricMatrix,
    ) -> Iterator[tuple[TermBlock, ConditionalLikelihood]]:
        """Yield the marginal likelihood of each tuned term of a parameter.

        `raw_cross_information` is the information between the raw columns and the columns of
        `spec`, of shape (raw_column_count, column_count). `information` is that of the latter.
        """
        parameter_blocks = spec.get_blocks(parameter)
        moments = spec.map_from_raw(quadratic.moments)

        def fit_columns(indices: Ints) -> NuisanceBlock:
            inverse = invert_information(
                select_submatrix(information, indices), spec.precision[indices]
            )
            return NuisanceBlock(
                column_indices=indices, inverse=inverse, coef=inverse @ moments[indices]
            )

        active_indices = spec.active_indices
        fit_active_columns = cache(partial(fit_columns, active_indices))
        is_mode = parameter == Parameter.MODE
        design_cache = self._mode_trial_cache if is_mode else self._scale_trial_cache
        # The dispersion of a likelihood is known, so it needs no sums.
        empty_sums = DispersionSums(
            score_square_sum=0.0, weight_sum=0.0, weight_square_sum=0.0, row_count=0
        )
        tuning_problem = TuningProblem(
            design_cache=design_cache,
            normal_equations=NormalEquations(quadratic.information, quadratic.moments, empty_sums),
            dispersion=1 / quadratic.row_count,
            design_effects=[
                quadratic.design_effects[block.block_index] for block in parameter_blocks
            ],
            residual_df=quadratic.row_count - design_cache.sample.unpenalized_column_count,
        )
        for block in parameter_blocks:
            if not block.term.has_free_hyperparameters:
                continue
            cross_information = raw_cross_information[block.raw_columns]
            is_in_block = (block.columns.start <= active_indices) & (
                active_indices < block.columns.stop
            )
            if not is_in_block.any():
                nuisance = fit_active_columns()
            elif _should_downdate(cross_information, active_indices):
                nuisance = fit_active_columns().remove_columns(block.columns, cross_information)
            else:
                nuisance = fit_columns(active_indices[~is_in_block])
            likelihood = ConditionalLikelihood(
                tuning_problem=tuning_problem,
                model=spec.models[parameter],
                term_index=block.term_index,
                raw_columns=block.raw_columns,
                cross_information=cross_information,
                nuisance=nuisance,
            )
            yield block, likelihood


def _should_downdate(cross_information: SymmetricMatrix, active_indices: Ints) -> bool:
    """Return whether to remove a term from the joint inverse, instead of inverting without it.

    Downdating is less accurate. It saves time only if the term is coupled to few of many columns,
    as is one level's smooth term among those of many levels.
    """
    if len(active_indices) <= SPARSE_THRESHOLD:
        return False
    column_norms = abs(cross_information).sum(axis=0)
    return bool(np.count_nonzero(column_norms[active_indices]) <= SPARSE_THRESHOLD)


def _set_intercept_priors(spec: ModelSpec, quadratic: QuadraticModel) -> ModelSpec:
    """Give the intercept of each shape parameter and point mass its normal prior."""
    models = list(spec.models)
    for parameter in filter(has_fixed_basis, spec.parameters):
        prior_sd = get_intercept_prior(parameter).sd
        intercept, *terms = models[parameter].terms
        intercept_block = spec.get_blocks(parameter)[0]
        design_effect = quadratic.design_effects[intercept_block.block_index]
        lam = design_effect / (quadratic.row_count * prior_sd**2)
        models[parameter] = models[parameter].with_terms([replace(intercept, lam=lam), *terms])
    return ModelSpec(tuple(models))


def _tune_term(block: TermBlock, likelihood: ConditionalLikelihood, scan: bool) -> Term:
    """Return a term of the mode or the scale, with its basis and penalty weight tuned."""
    term = block.term
    is_mode = block.parameter == Parameter.MODE
    is_searchable = term.tunes_basis and block.raw_mapping is not None
    # A scale term with no evidence at its present lengthscale is searched only in a scan.
    min_gain = NEGLIGIBLE_GAIN * CONTROL.min_gain
    if is_searchable and (is_mode or scan or likelihood(term).gain > min_gain):
        best_term = term.search_hyperparameters(likelihood, scan)
        term = likelihood.tuning_problem.get_trained_term(best_term)
    lam, gain = likelihood(term)
    if not is_mode:
        lam = _shrink_or_drop(lam, gain + term.log_prior)
    elif not term.is_variance:
        lam = adjust_lambda_for_evidence(lam, gain + term.log_prior)
    return replace(term, lam=lam)


def _tune_shape_term(
    spec: ModelSpec, block: TermBlock, likelihood: ConditionalLikelihood, raw_diagonal: Floats
) -> Term:
    """Return a term of the shape or of a point mass, with its penalty weight tuned.

    The prior standard deviation of its effect is at most `Control.shape_term_max_sd`.
    `raw_diagonal` is the diagonal of the information of the joint raw columns.
    """
    information, score = likelihood.get_raw_statistics()
    lam, gain = optimize_ridge(information, score, likelihood.dispersion)
    # The mean square of the term over the rows, if its coefficients are standard normal.
    intercept_information = raw_diagonal[spec.raw_slices[block.parameter].start]
    mean_square = raw_diagonal[block.raw_columns].sum() / (intercept_information + TINY)
    # A point mass, which may hold all the rows of a level, has the background location's limit.
    limit_index = min(block.parameter, Parameter.BACKGROUND_LOCATION) - Parameter.SKEW
    max_sd = CONTROL.shape_term_max_sd[limit_index]
    min_lam = likelihood.dispersion * mean_square / max_sd**2
    if lam < min_lam:
        lam, gain = optimize_ridge(information, score, likelihood.dispersion, min_lam)
    # Correct for multiplicity: any of the terms could show a spurious change of shape.
    term_count = len(spec.models[block.parameter].penalized_terms)
    lam = _shrink_or_drop(lam, gain - np.log(term_count) / 2)
    if is_point_mass(block.parameter):
        # Where a point mass has probability 0 or 1 the information vanishes, and with it the
        # quadratic approximation's evidence. So a term is shrunk gradually, until that returns.
        lam = min(lam, MAX_PENALTY_GROWTH * block.term.lam)
    return replace(block.term, lam=lam)


def _shrink_or_drop(lam: float, gain: float) -> float:
    """Return `lam` adjusted for the evidence `gain`, or `INACTIVE_LAMBDA` if that is negligible."""
    if gain > NEGLIGIBLE_GAIN * CONTROL.min_gain:
        return adjust_lambda_for_evidence(lam, gain)
    return INACTIVE_LAMBDA
