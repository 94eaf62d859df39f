"""The stages of a fit: estimate the curve, then compute its covariance and tests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.control import CONTROL
from pymode.data.censoring import Censoring
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.setup import FitSetup
from pymode.data.source import build_fit_setup
from pymode.data.support import require_discrete_categories
from pymode.estimation.kernel_fit.result import ChunkFit, EstimatorResult
from pymode.estimation.kernel_fit.uncorrected_fit import estimate_by_kernel
from pymode.estimation.likelihood_fit import estimate_by_likelihood
from pymode.formula.data_source import DataSource
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.inference.covariance import Covariance
from pymode.inference.estimate import Curve, Estimate, RowFit
from pymode.inference.identification import find_inestimable, resolve_identification
from pymode.inference.resampling import estimate_subsampling_covariance
from pymode.inference.sandwich import SandwichBasis
from pymode.inference.score_sums import Influence, ScoreSums
from pymode.inference.term_tests import TermTester
from pymode.kernel_control import KERNEL_CONTROL
from pymode.kernels.modal import UNIFORM
from pymode.matrix import SymmetricMatrix, as_array, invert_information
from pymode.matrix.symmetric_matrix import (
    add_outer_product,
    compute_product_diagonal,
    select_submatrix,
)
from pymode.options import Options
from pymode.solver.marginal_likelihood import (
    INACTIVE_LAMBDA,
    adjust_random_effect_ridge,
    choose_ridges,
    compute_undersmoothed_ridge,
)
from pymode.solver.working_response import Leverage, WorkingResponse

INITIAL_SURROGATE_RIDGE = 1e-3

# The per-row arrays of one chunk, by name. A dict lets each array be released separately.
type RowArrays = dict[str, np.ndarray]


def fit_dataset(data: Dataset | DataSource, options: Options) -> tuple[Estimate, RowFit]:
    """Estimate the curve with its covariance and tests, and return it with the fit at each row."""
    setup, result = estimate_curve(data, options)
    return compute_inference(setup, result, options)


def estimate_curve(
    data: Dataset | DataSource, options: Options
) -> tuple[FitSetup, EstimatorResult]:
    """Run the likelihood fit or, without `options.debias`, the kernel fit."""
    setup = build_fit_setup(data, options)
    if options.bandwidth == "plugin" and setup.model.tested_terms:
        raise ValueError(
            'bandwidth="plugin" is for linear models, and the formula has a smooth term or a '
            'random effect. Use bandwidth="auto".'
        )
    require_discrete_categories(setup.data, options)
    if not options.debias:
        return setup, estimate_by_kernel(setup, options)
    is_inestimable: Callable[[ModelFrame], Mask] | None = None
    kernel_fit_omits_rows = len(setup.row_selection.kernel_order) < len(
        setup.row_selection.likelihood_order
    )
    if kernel_fit_omits_rows and (inestimable := find_inestimable(setup)):
        is_inestimable = partial(inestimable.mask_rows, model=setup.model)
    return setup, estimate_by_likelihood(setup, options, DistributionTerms(setup), is_inestimable)


def compute_inference(
    setup: FitSetup, result: EstimatorResult, options: Options
) -> tuple[Estimate, RowFit]:
    """Compute the covariance and the term tests of an estimated curve, in one pass over the rows.

    The coefficients of `result` are final, and are not changed here.

    Parameters
    ----------
    setup, result
        The output of `estimate_curve`.
    options
        The options that it was given.

    Returns
    -------
    estimate : Estimate
    row_fit : RowFit
        The fit at each row or, if the rows are not held in memory, at a subsample of them.
    """
    model = result.model
    penalty = result.problem.penalty
    information = result.statistics.information
    coef = penalty.expand_coefficients(result.coef)
    bread = penalty.compute_bread(result.coef, information)
    column_edf = compute_product_diagonal(bread, information)
    edf = float(column_edf.sum())

    is_lasso = model.norm.induces_sparsity and bool(model.penalized_terms)
    ridge = _choose_surrogate_ridge(result, edf) if is_lasso else penalty.strength
    test_ridge = adjust_random_effect_ridge(information, ridge, model.random_slices)
    control = CONTROL if options.debias else KERNEL_CONTROL
    prior_ridge = compute_undersmoothed_ridge(
        information, test_ridge, model.smooth_slices, undersmoothing=control.undersmoothing
    )
    basis = SandwichBasis.from_information(
        information,
        penalty=ridge,
        prior_penalty=prior_ridge,
        error_shifts=np.vstack([result.statistics.mode_shift_gradient, result.bias_directions]),
    )
    sums, row_chunks = _run_final_pass(result, bread, basis.directions, setup.censoring)
    sandwich = basis.compute_sandwich(
        sums,
        result.bias_directions,
        has_scale_model=options.debias,
        inflates_prior=result.is_tuned_for_dependence,
    )
    dispersion = sums.totals.estimate_dispersion(sums.edf)

    covariance = sandwich.covariance
    if is_lasso:
        covariance = _add_lasso_bias(covariance, result, coef, ridge)
    if result.loss.kernel is UNIFORM and not options.debias:
        covariance = _substitute_subsampling_covariance(covariance, result, options.seed)

    tester = TermTester(
        information=information,
        moments=penalty.compute_attained_moments(
            result.coef, information, result.statistics.moments
        ),
        penalty=test_ridge,
        column_edf=column_edf,
        sandwich=sandwich,
        dispersion=dispersion,
    )
    smooth_slices = model.smooth_slices
    units = setup.sample.units
    spread_formula = setup.data.design.spread
    estimate = Estimate(
        curve=Curve(
            model=model, coef=coef, center=units.center, scale=units.scale, slope=units.slope
        ),
        covariance=covariance,
        term_tests=[
            tester.test_term(columns, is_smooth=columns in smooth_slices)
            for columns in model.tested_slices
        ],
        bandwidth=result.loss.scale,
        correction=result.correction,
        edf=edf,
        converged=result.converged,
        is_bandwidth_at_boundary=result.is_at_grid_edge,
        dependence="markov" if result.statistics.is_serial else "none",
        has_duplicate_rows=setup.row_selection.has_duplicates and not setup.population,
        spread_formula=spread_formula.text if spread_formula else "auto",
        dispersion=dispersion,
        outcomes=result.outcomes,
        scale_model=result.scale_model,
    )
    return resolve_identification(setup, estimate), _build_row_fit(setup, result, row_chunks)


def _run_final_pass(
    result: EstimatorResult,
    bread: SymmetricMatrix,
    directions: Floats | None,
    censoring: Censoring | None,
) -> tuple[ScoreSums, list[RowArrays]]:
    """Return the score sums over all rows, and the per-row arrays of the rows to store."""
    build_subsample = result.statistics.build_subsample_fit
    task = _FinalPassTask(
        bread=bread, directions=directions, censoring=censoring, keeps_rows=not build_subsample
    )
    sums, row_chunks = result.statistics.reduce_chunks(task.process_chunk)
    if build_subsample:
        _, row_chunks = task._replace(keeps_rows=True).process_chunk(build_subsample())
    return sums, row_chunks


class _FinalPassTask(NamedTuple):
    """What each chunk needs in the final pass. `directions` is that of `SandwichBasis`."""

    bread: SymmetricMatrix
    directions: Floats | None
    censoring: Censoring | None
    keeps_rows: bool

    def process_chunk(self, chunk: ChunkFit) -> tuple[ScoreSums, list[RowArrays]]:
        """Return the chunk's score sums, and a list that has its row arrays if `keeps_rows`.

        Summing over chunks adds the sums and concatenates the lists.
        """
        design_matrix = chunk.design_matrix
        working = chunk.working
        leverages = Leverage.from_bread(design_matrix, working, self.bread)
        if self.directions is not None:
            design_matrix = design_matrix.multiply_right(self.directions)
        influence = Influence(
            design_matrix=design_matrix,
            score=working.score,
            sampling=chunk.sampling,
            censoring=self.censoring,
        )
        sums = ScoreSums.from_rows(
            influence, working, leverages.hat_values, case_weights=chunk.case_weights
        )
        row_arrays: RowArrays = {
            "row_indices": chunk.row_indices,
            "case_weights": chunk.case_weights,
            "fitted": working.fitted,
            "working_weights": working.weights,
            "score": working.score,
            "relative_scale": np.broadcast_to(working.relative_scale, len(chunk.row_indices)),
            "loo_shift": leverages.loo_shift,
            "is_screened": chunk.is_screened,
        }
        return sums, [row_arrays] if self.keeps_rows else []


def _build_row_fit(setup: FitSetup, result: EstimatorResult, row_chunks: list[RowArrays]) -> RowFit:
    """Concatenate the chunks' arrays in the data's row order. This empties `row_chunks`' dicts."""

    def concatenate_chunks(name: str) -> np.ndarray:
        # Popping releases the chunks' copies, so at most one array is in memory twice.
        return np.concatenate([row_arrays.pop(name) for row_arrays in row_chunks])

    row_indices = concatenate_chunks("row_indices")
    order = slice(None) if (np.diff(row_indices) > 0).all() else np.argsort(row_indices)
    case_weights = concatenate_chunks("case_weights")[order]
    relative_scale = concatenate_chunks("relative_scale")[order]
    working = WorkingResponse(
        fitted=concatenate_chunks("fitted")[order],
        weights=concatenate_chunks("working_weights")[order],
        score=concatenate_chunks("score")[order],
        relative_scale=relative_scale,
    )
    return RowFit(
        case_weights=case_weights / case_weights.sum(),
        penalty=result.problem.penalty,
        penalized_coef=result.coef,
        working=working,
        relative_scale=relative_scale,
        loo_shift=concatenate_chunks("loo_shift")[order],
        is_screened=concatenate_chunks("is_screened")[order],
        dual_coefs=[setup.sample.units.scale * dual for dual in _compute_dual_coefficients(result)],
        censoring_strata=setup.censoring.strata if setup.censoring else None,
        censored_by=setup.censoring_predictors,
    )


def _choose_surrogate_ridge(result: EstimatorResult, edf: float) -> Floats:
    """Return the diagonal ridge penalty that replaces a lasso penalty in intervals and tests.

    In a linear model it removes the unselected columns and leaves the selected ones unpenalized.
    With smooth terms it is tuned for each of them by marginal likelihood.
    """
    problem = result.problem
    smooth_slices = result.model.smooth_slices
    if not smooth_slices:
        is_unselected = (result.coef == 0) & (problem.penalty.strength > 0)
        return np.where(is_unselected, INACTIVE_LAMBDA**2, 0.0)
    information = result.statistics.information
    working = result.working
    precedes_smooths = np.arange(len(information)) < smooth_slices[0].start
    initial_ridge = np.where(precedes_smooths, 0.0, INITIAL_SURROGATE_RIDGE)
    design_effect = result.design_cache.sample.sampling.estimate_design_effect(
        problem.design_matrix, working.score
    )
    dispersions = [working.estimate_dispersion(edf) * design_effect] * len(smooth_slices)
    moments = problem.design_matrix.rmatvec(working.weighted_response)
    return choose_ridges(information, moments, dispersions, smooth_slices, initial_ridge)


def _add_lasso_bias(
    covariance: Covariance, result: EstimatorResult, coef: Floats, ridge: Floats
) -> Covariance:
    """Add the outer product of the lasso's `coef` minus the fit under the surrogate `ridge`."""
    active = np.flatnonzero(ridge < INACTIVE_LAMBDA**2)
    active_bread = invert_information(
        select_submatrix(result.statistics.information, active), ridge[active]
    )
    bias = coef.copy()
    bias[active] -= active_bread @ result.statistics.moments[active]
    return covariance._replace(total=add_outer_product(covariance.total, bias))


def _substitute_subsampling_covariance(
    covariance: Covariance, result: EstimatorResult, seed: int
) -> Covariance:
    """Replace the sampling part of `covariance`, as the sandwich fails for the uniform kernel."""
    subsampled = estimate_subsampling_covariance(
        result.problem, result.loss, result.coef, result.design_cache.sample.sampling, seed
    )
    total = as_array(covariance.total) - as_array(covariance.sampling) + subsampled
    return covariance._replace(total=total, sampling=subsampled)


def _compute_dual_coefficients(result: EstimatorResult) -> list[Floats]:
    """Return each smooth term's kernel coefficient at each row, if the penalty is on those."""
    model = result.model
    if not (model.norm.penalizes_coefficients and model.smooths):
        return []
    blocks = [result.design_cache.get_block(term) for term in model.terms]
    alphas = model.norm.compute_dual_coefficients(result.coef, [block.atoms for block in blocks])
    first_smooth = len(blocks) - len(model.smooths)
    row_count = len(result.design_cache.sample)
    return [
        np.bincount(block.atom_rows, alpha, row_count).astype(float)
        for block, alpha in zip(blocks[first_smooth:], alphas[first_smooth:], strict=True)
    ]
