"""The penalized least-squares step that fits the log of the relative scale."""

from typing import NamedTuple

from pymode.arrays import Floats
from pymode.data.design_cache import DesignMatrixCache
from pymode.estimation.kernel_fit.tuning import tune_hyperparameters
from pymode.matrix.symmetric_matrix import compute_product_diagonal, invert_information
from pymode.noise.surface import Surface
from pymode.solver.marginal_likelihood import compute_undersmoothed_ridge
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel


class ScaleRegression(NamedTuple):
    """A ridge fit of `model` to the working response `working`."""

    model: AdditiveModel
    coef: Floats
    fitted: Floats
    edf: float
    working: WorkingResponse

    def build_surface(self, design_cache: DesignMatrixCache) -> Surface:
        """Return the fit as a function of the predictors, with its Bayesian covariance."""
        problem = design_cache.build_problem(self.model)
        model = design_cache.get_trained_model(self.model)
        working = self.working
        information = problem.design_matrix.compute_information(working.weights)
        ridge = compute_undersmoothed_ridge(
            information, problem.penalty.strength, blocks=model.slices[1:]
        )
        design_effect = design_cache.sample.sampling.estimate_design_effect(
            problem.design_matrix, working.score
        )
        covariance = (
            design_effect
            * working.estimate_dispersion(self.edf)
            * invert_information(information, ridge)
        )
        return Surface(model, self.coef, covariance)


def fit_scale_regression(
    design_cache: DesignMatrixCache,
    model: AdditiveModel,
    working: WorkingResponse,
    previous_edf: float,
    scan: bool,
) -> ScaleRegression:
    """Tune `model` on a working response, and fit it.

    `previous_edf` is used to estimate the dispersion. With `scan`, distant lengthscales are tried.
    """
    model = tune_hyperparameters(design_cache, model, working, previous_edf, scan)
    problem = design_cache.build_problem(model)
    information = problem.design_matrix.compute_information(working.weights)
    inverse = invert_information(information, problem.penalty.strength)
    coef = inverse @ problem.design_matrix.rmatvec(working.weighted_response)
    return ScaleRegression(
        model=model,
        coef=coef,
        fitted=problem.compute_fitted(coef),
        edf=float(compute_product_diagonal(inverse, information).sum()),
        working=working,
    )
