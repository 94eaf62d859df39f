"""Bootstrap replicates of a fit, as deviations from its coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pymode.arrays import Floats, iter_chunks
from pymode.data.singletons import count_singleton_levels
from pymode.dependence.sampling import Independent
from pymode.estimation.kernel_fit.result import Replicator
from pymode.formula.design import validate_column_count
from pymode.inference.covariance import draw_multivariate_normal, draw_t_multipliers
from pymode.inference.fit import estimate_curve
from pymode.inference.fitted import FittedModel, HasFittedModel
from pymode.inference.resampling import ReplicateBatch, Resampler, choose_batch_sizes
from pymode.inference.score_sums import Influence
from pymode.kernels.modal import UNIFORM
from pymode.matrix import as_array
from pymode.runtime import map_in_parallel, run_job
from pymode.solver.irls import Problem
from pymode.solver.penalties import Ridge

# Beyond these sizes, a refit differs negligibly from its linearization.
LINEARIZATION_ROWS_PER_EDF = 2_000
MAX_LIKELIHOOD_REFIT_ROWS = 20_000
MIN_EDF = 5  # the lower bound of the edf in the first of those criteria
LIKELIHOOD_BATCH_SIZE = 25
RETUNED_BATCH_SIZE = 4
PROJECTION_RIDGE = 1e-8  # relative to the diagonal of the Gram matrix


def draw_replicates(
    result: HasFittedModel, reps: int, seed: int, n_jobs: int, progress: bool, retune: bool
) -> Floats:
    """Draw bootstrap replicates of the coefficients.

    With `retune`, a replicate repeats the whole fit. Otherwise it is a refit at the fit's
    hyperparameters or, for many rows, one linear step. The part of the covariance that resampling
    does not reproduce, such as the smoothing bias, is added as normal draws.

    Parameters
    ----------
    result
        The result to resample.
    reps, seed, n_jobs, progress, retune
        As in `ModalResults.bootstrap`. The batches and their seeds do not depend on `n_jobs`.

    Returns
    -------
    ndarray of shape (reps, columns)
        Each replicate's deviation from the fitted coefficients, on the standardized scale.
    """
    fit = result._fit
    covariance = fit.estimate.covariance
    debias = fit.options.debias
    validate_column_count(
        {f"{term.label}, in a bootstrap": term.column_count for term in fit.curve.model.terms}
    )
    row_count = len(fit.training.data)
    is_nearly_linear = row_count >= LINEARIZATION_ROWS_PER_EDF * max(fit.estimate.edf, MIN_EDF)
    refits_likelihood = debias and not is_nearly_linear and row_count <= MAX_LIKELIHOOD_REFIT_ROWS
    refits_one_at_a_time = retune or refits_likelihood
    if refits_one_at_a_time:
        batch_size = RETUNED_BATCH_SIZE if retune else LIKELIHOOD_BATCH_SIZE
        sizes = [batch.stop - batch.start for batch in iter_chunks(reps, 1, batch_size)]
    else:
        sizes = choose_batch_sizes(reps, row_count)
    seeds = np.random.SeedSequence(seed).spawn(len(sizes))
    batches = list(map(ReplicateBatch, sizes, seeds, strict=True))

    resampled_covariance = as_array(covariance.sampling)
    task: Callable[[ReplicateBatch], Floats]
    with run_job("bootstrap", progress, len(batches)):
        if retune:
            task = partial(_run_retuned_batch, result)
        elif refits_likelihood:
            task = _LikelihoodResampler.from_fit(fit)
        else:
            refits_kernel = not debias and (fit.loss.kernel is UNIFORM or not is_nearly_linear)
            resampler = _create_resampler(fit, refits=refits_kernel)
            if debias:  # a linear step does not repeat the bias correction
                meat = resampler.influence.compute_meat()
                resampled_covariance = resampler.bread @ meat @ resampler.bread
            task = resampler
        backend = "processes" if refits_one_at_a_time else "threads"
        deviations = np.vstack(map_in_parallel(task, batches, n_jobs, backend))

    # A retuned replicate may converge to another branch, to which the median is robust.
    center = np.median(deviations, axis=0) if retune else deviations.mean(axis=0)
    rng = np.random.default_rng([seed, 1])
    remaining_covariance = as_array(covariance.total) - resampled_covariance
    deviations += draw_multivariate_normal(remaining_covariance, reps, rng) - center
    return deviations * draw_t_multipliers(covariance.df, reps, rng)


def _create_resampler(fit: FittedModel, *, refits: bool) -> Resampler:
    """Return a resampler that minimizes the modal loss if `refits`, or else takes a linear step."""
    row_fit = fit.training.row_fit
    problem = fit.training.problem
    influence = Influence(
        design_matrix=problem.design_matrix,
        score=row_fit.working.score,
        sampling=fit.training.sampling,
        censoring=fit.training.censoring,
    )
    information = problem.design_matrix.compute_gram(row_fit.working.weights)
    return Resampler(
        problem=fit.training.to_response_scale(problem) if refits else problem,
        coef=row_fit.penalized_coef,
        loss=fit.loss if refits else None,
        influence=influence,
        bread=row_fit.penalty.compute_bread(row_fit.penalized_coef, information),
    )


@dataclass(frozen=True)
class _LikelihoodResampler:
    """Repeats the likelihood fit and its bias correction, at fixed hyperparameters.

    Attributes
    ----------
    replicator
        Refits under new case weights, and returns the working response.
    scale_ratio
        The standardizing scale of `replicator` divided by that of `problem`.
    problem, coef
        The problem that was solved, and its solution in the penalty's parameterization.
    score, sampling
        The rows' scores and their dependence, which determine how they are resampled.
    """

    replicator: Replicator
    scale_ratio: float
    problem: Problem
    coef: Floats
    score: Floats
    sampling: Independent

    @classmethod
    def from_fit(cls, fit: FittedModel) -> _LikelihoodResampler:
        """Run the estimator again, because a result does not store its internal state."""
        setup, rerun = estimate_curve(fit.training.data, fit.options)
        assert rerun.replicator
        return cls(
            replicator=rerun.replicator,
            scale_ratio=setup.sample.units.scale / fit.curve.scale,
            problem=fit.training.problem,
            coef=fit.training.row_fit.penalized_coef,
            score=fit.training.row_fit.working.score,
            sampling=fit.training.sampling,
        )

    def __call__(self, batch: ReplicateBatch) -> Floats:
        """Return each replicate's coefficients minus the fit's, of shape (replicates, columns)."""
        rng = np.random.default_rng(batch.seed)
        penalty = self.problem.penalty
        start = self.coef[None]
        coefficients = []
        for counts in self.sampling.draw_bootstrap_counts(self.score, batch.size, rng):
            if not self.replicator.case_weights @ counts:  # no row with positive weight was drawn
                counts = np.ones(len(counts))
            working = self.replicator.fit_replicate(counts)
            target = self.scale_ratio * working.weighted_response[None]
            refitted = penalty.solve_least_squares(
                self.problem.design_matrix, working.weights[None], target, start
            )
            coefficients.append(refitted[0])
        return penalty.expand_coefficients(np.array(coefficients) - start)


def _run_retuned_batch(result: HasFittedModel, batch: ReplicateBatch) -> Floats:
    """Fit each replicate from scratch, and project its change of curve onto the fit's columns."""
    fit = result._fit
    design_matrix = fit.training.problem.design_matrix
    model_frame = fit.training.data.model_frame
    row_fit = fit.training.row_fit
    fitted_linear = fit.units.to_linear_predictor(row_fit.working.fitted, model_frame)
    options = replace(fit.options, dependence=fit.estimate.dependence, n_jobs=1)
    # The ridge only divides collinear parts among the terms, as their penalties would.
    ridge = PROJECTION_RIDGE * np.diag(design_matrix.compute_gram(row_fit.case_weights))
    unpenalized_columns = fit.curve.model.slices[0]
    ridge[unpenalized_columns] = 0.0
    start = np.zeros((1, len(ridge)))

    rng = np.random.default_rng(batch.seed)
    deviations = []
    sampling = fit.training.sampling
    for counts in sampling.draw_bootstrap_counts(row_fit.working.score, batch.size, rng):
        setup, refit = estimate_curve(fit.training.data.reweight_rows(counts), options)
        refit_coef = refit.problem.penalty.expand_coefficients(refit.coef)
        refit_values = refit.model.build_design_matrix(model_frame).matvec(refit_coef)
        refit_linear = setup.sample.units.to_linear_predictor(refit_values, model_frame)
        change = (refit_linear - fitted_linear) / fit.curve.scale
        singleton_masks = setup.singletons.is_singleton if setup.singletons else {}
        is_used = (counts > 0) & (count_singleton_levels(singleton_masks, model_frame) == 0)
        weights = (row_fit.case_weights * is_used)[None]
        deviations.append(
            Ridge(ridge).solve_least_squares(design_matrix, weights, weights * change, start)[0]
        )
    return np.array(deviations)
