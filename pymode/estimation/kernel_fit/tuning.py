"""Tunes hyperparameters on a working response: by marginal likelihood, or along the lasso path."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from pymode.arrays import TINY, Floats, compute_effective_sample_size
from pymode.data.design_cache import DesignMatrixCache
from pymode.estimation.kernel_fit.normal_equations import TuningProblem
from pymode.solver.irls import Problem
from pymode.solver.marginal_likelihood import adjust_lambda_for_evidence
from pymode.solver.penalties import build_pseudo_data
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel
from pymode.terms.smooth import MIN_SPARSE_LEVELS

# The lasso path. A factor multiplies all the free lambdas.
NULL_MODEL_FACTOR = 1e30  # sets every penalized coefficient to zero
MIN_START_FACTOR = 1e-30
START_MARGIN = 1.01  # the path starts this far above the factor at which a coefficient enters
PATH_STEP_RATIO = 0.6
MAX_PATH_STEPS = 40
MAX_STEPS_WITHOUT_IMPROVEMENT = 4  # twice as many for a model with smooths
SMOOTH_COEFFICIENT_COST = 3.0  # in the information criterion, for each nonzero coefficient


def tune_hyperparameters(
    design_cache: DesignMatrixCache,
    model: AdditiveModel,
    working: WorkingResponse,
    edf: float,
    scan: bool = False,
) -> AdditiveModel:
    """Return `model` after one pass that tunes each term's free hyperparameters in turn.

    Parameters
    ----------
    design_cache, working
        The rows, and the working response at them.
    edf
        The effective degrees of freedom of the current fit, which enter the dispersion.
    scan
        Whether to try distant lengthscales too.
    """
    if not model.has_free_hyperparameters:
        return model
    if model.norm.induces_sparsity:
        problem = design_cache.build_problem(model)
        design_effect = design_cache.sample.sampling.estimate_design_effect(
            problem.design_matrix, working.score
        )
        return _tune_lasso_path(
            design_cache=design_cache,
            model=model,
            problem=problem,
            working=working,
            dispersion=working.estimate_dispersion(edf) * design_effect,
            sample_size=compute_effective_sample_size(working.weights),
        )
    tuning_problem: TuningProblem | None = None
    summed_model = model  # the model whose raw columns `tuning_problem` has
    for term_indices in _iter_tuning_groups(model):
        if tuning_problem is None or _has_new_raw_columns(design_cache, model, summed_model):
            tuning_problem = TuningProblem.from_working_response(design_cache, model, working, edf)
            summed_model = model
        model = _tune_terms(tuning_problem, model, term_indices, scan)
    return model


def tune_from_normal_equations(
    design_cache: DesignMatrixCache,
    model: AdditiveModel,
    tuning_problem: TuningProblem,
    scan: bool = False,
) -> AdditiveModel:
    """Tune as `tune_hyperparameters` does, from sums over rows that need not be in memory."""
    if model.norm.induces_sparsity and model.has_free_hyperparameters:
        information, moments = tuning_problem.normal_equations.transform_to_columns(
            design_cache.get_trained_model(model)
        )
        design_matrix, response = build_pseudo_data(information, moments)
        working = WorkingResponse(
            fitted=response, weights=np.ones(len(response)), score=0 * response
        )
        problem = Problem(
            design_matrix=design_matrix,
            response=response,
            case_weights=working.weights,
            penalty=design_cache.build_penalty(model),
        )
        return _tune_lasso_path(
            design_cache=design_cache,
            model=model,
            problem=problem,
            working=working,
            dispersion=tuning_problem.dispersion * tuning_problem.design_effects[-1],
            sample_size=tuning_problem.normal_equations.dispersion_sums.effective_sample_size,
        )
    for term_indices in _iter_tuning_groups(model):
        model = _tune_terms(tuning_problem, model, term_indices, scan)
    return model


def _iter_tuning_groups(model: AdditiveModel) -> Iterator[list[int]]:
    """Yield the indices of the terms to tune: singly, or together for a ``by=`` of many levels."""
    terms = model.terms
    for _, family in groupby(range(len(terms)), key=lambda index: terms[index].shared_label):
        indices = list(family)
        groups = [indices] if len(indices) >= MIN_SPARSE_LEVELS else [[index] for index in indices]
        for group in groups:
            if any(terms[index].has_free_hyperparameters for index in group):
                yield group


def _has_new_raw_columns(
    design_cache: DesignMatrixCache, model: AdditiveModel, summed_model: AdditiveModel
) -> bool:
    """Return whether a term of `model` has columns that those of `summed_model` do not span."""
    return any(
        term.basis_key != summed_term.basis_key
        and design_cache.get_block(term).term.raw_mapping is None
        for term, summed_term in zip(model.terms, summed_model.terms, strict=True)
    )


def _tune_terms(
    tuning_problem: TuningProblem, model: AdditiveModel, term_indices: list[int], scan: bool
) -> AdditiveModel:
    """Maximize the marginal likelihood of each of some terms, with all others held fixed."""
    terms = list(model.terms)
    likelihoods = tuning_problem.iter_likelihoods(model, term_indices)
    for index, likelihood in zip(term_indices, likelihoods, strict=True):
        term = terms[index]
        best_variant = term
        if term.tunes_basis and tuning_problem.design_cache is not None:
            best_variant = term.search_hyperparameters(likelihood, scan)
        lam, gain = likelihood(best_variant)
        if not term.is_variance:
            lam = adjust_lambda_for_evidence(lam, gain + best_variant.log_prior)
        terms[index] = replace(best_variant, lam=lam if term.tunes_lam else term.lam)
    return model.with_terms(terms)


def _tune_lasso_path(
    design_cache: DesignMatrixCache,
    model: AdditiveModel,
    problem: Problem,
    working: WorkingResponse,
    dispersion: float,
    sample_size: float,
) -> AdditiveModel:
    """Multiply the free lambdas by the common factor that minimizes an information criterion.

    The criterion is the change in the weighted residual sum of squares over `dispersion`, plus a
    cost for each nonzero coefficient. For p linear columns and n rows, that is ``log(n) + log(p)``.
    The path descends from the factor at which the first coefficient enters, with warm starts.
    """
    if not any(term.tunes_lam for term in model.terms):
        return model

    def solve_at_factor(factor: float, start: Floats) -> Floats:
        penalty = design_cache.build_penalty(model.scale_hyperparameters(1.0, factor))
        return penalty.solve_least_squares(
            problem.design_matrix, working.weights[None], working.weighted_response[None], start
        )

    coef = solve_at_factor(NULL_MODEL_FACTOR, problem.create_zero_coef())
    null_score = working.weighted_response - working.weights * problem.compute_fitted(coef[0])
    gradient = problem.penalty.transform_gradient(problem.design_matrix.rmatvec(null_score))
    strength = problem.penalty.strength
    is_penalized = strength > 0
    entry_factors = 2 * np.abs(gradient)[is_penalized] / strength[is_penalized]
    factor = max(float(entry_factors.max()), MIN_START_FACTOR) * START_MARGIN

    if model.smooths:
        coefficient_cost = SMOOTH_COEFFICIENT_COST
        max_steps_without_improvement = 2 * MAX_STEPS_WITHOUT_IMPROVEMENT
    else:
        coefficient_cost = np.log(sample_size) + np.log(len(strength))
        max_steps_without_improvement = MAX_STEPS_WITHOUT_IMPROVEMENT
    # A fit that interpolates the working response has the lowest possible deviance.
    min_deviance = -working.score @ (working.score / (working.weights + TINY)) / dispersion
    best_factor = factor
    best_criterion = np.inf
    steps_without_improvement = 0
    for _ in range(MAX_PATH_STEPS):
        coef = solve_at_factor(factor, coef)
        fitted_change = problem.compute_fitted(coef[0]) - working.fitted
        rss_change = (working.weights * fitted_change - 2 * working.score) @ fitted_change
        nonzero_count = np.count_nonzero(coef)
        criterion = float(rss_change / dispersion + coefficient_cost * nonzero_count)
        if criterion < best_criterion:
            best_factor = factor
            best_criterion = criterion
            steps_without_improvement = 0
        else:
            steps_without_improvement += 1
        if (
            nonzero_count > sample_size / 2
            or min_deviance + coefficient_cost * nonzero_count > best_criterion
            or steps_without_improvement >= max_steps_without_improvement
        ):
            break
        factor *= PATH_STEP_RATIO
    return model.scale_hyperparameters(1.0, best_factor)
