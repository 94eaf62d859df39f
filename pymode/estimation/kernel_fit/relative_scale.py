"""The relative scale of the noise at each row, fitted by Fisher scoring on its logarithm."""

from typing import NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats
from pymode.data.design_cache import DesignMatrixCache
from pymode.estimation.kernel_fit.scale_regression import ScaleRegression, fit_scale_regression
from pymode.formula.model_frame import ModelFrame
from pymode.kernel_control import KERNEL_CONTROL
from pymode.kernels.modal import MAX_SCALED_RESIDUAL
from pymode.noise.surface import Surface
from pymode.solver.working_response import WorkingResponse
from pymode.terms.model import AdditiveModel

MIN_RELATIVE_WEIGHT = 0.02  # a row with less weight in the regression does not set its bounds
PROJECTION_PENALTY = 1e-3  # of the tuned one, to express the scale in another basis
MIN_GAUSSIAN_SLOPE_RATIO = 0.8  # to the weighted mean squared residual
MIN_CAUCHY_SLOPE = 0.25  # the score's expected slope under Cauchy noise
MAX_ABS_CAUCHY_RESIDUAL = 1e8  # in the Cauchy score, which is constant beyond it


class RelativeScaleFunction(NamedTuple):
    """The relative scale ``exp(clip(X coef - center, *bounds))``, or 1 if `model` is None."""

    model: AdditiveModel | None = None
    coef: Floats = np.zeros(0)
    center: float = 0.0
    bounds: tuple[float, float] = (0.0, 0.0)

    def __call__(self, model_frame: ModelFrame) -> Floats:
        """Return the relative scale at any rows."""
        if self.model is None:
            return np.ones(model_frame.row_count)
        log_scale = self.model.build_design_matrix(model_frame).matvec(self.coef)
        return np.exp((log_scale - self.center).clip(*self.bounds))


class RelativeScaleFit(NamedTuple):
    """The relative scale at the rows of a sample, and the regression that gave it.

    Attributes
    ----------
    model
        The model of the log scale.
    relative_scale
        ``exp(clip(regression.fitted - center, *bounds))``, with a geometric mean of about 1.
    regression
        None until a scale is fitted; `relative_scale` is then 1 at every row.
    center, bounds
        The value that is subtracted from the fitted log scale, and the limits of the result.
    """

    model: AdditiveModel
    relative_scale: Floats
    regression: ScaleRegression | None = None
    center: float = 0.0
    bounds: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def from_regression(cls, case_weights: Floats, regression: ScaleRegression) -> RelativeScaleFit:
        """Center and bound a regression of the log scale."""
        center = float(case_weights @ regression.fitted)
        log_scale = regression.fitted - center
        # The scale is never extrapolated, since that could make any outlier look typical.
        weights = regression.working.weights
        is_informative = weights > MIN_RELATIVE_WEIGHT * case_weights * weights.sum()
        max_abs_log_scale = np.log(KERNEL_CONTROL.max_scale_ratio)
        lower = max(float(log_scale[is_informative].min(initial=0.0)), -max_abs_log_scale)
        upper = min(float(log_scale[is_informative].max(initial=0.0)), max_abs_log_scale)
        return cls(
            model=regression.model,
            relative_scale=np.exp(log_scale.clip(lower, upper)),
            regression=regression,
            center=center,
            bounds=(lower, upper),
        )

    @property
    def solver_scale(self) -> Floats | None:
        """The value for `Problem.relative_scale`: None if no scale has been fitted."""
        return None if self.regression is None else self.relative_scale

    @property
    def edf(self) -> float:
        """The effective degrees of freedom of the log scale."""
        return 1.0 if self.regression is None else self.regression.edf

    def take_scoring_step(
        self, design_cache: DesignMatrixCache, weights: Floats, score: Floats, scan: bool = False
    ) -> RelativeScaleFit:
        """Retune and refit, given each row's weight and its score for the log scale."""
        # The overall scale is the bandwidth's concern, so the score's mean is removed.
        centered_score = score - weights * (score.sum() / np.maximum(weights.sum(), TINY))
        working = WorkingResponse(
            fitted=np.log(self.relative_scale), weights=weights, score=centered_score
        )
        regression = fit_scale_regression(design_cache, self.model, working, self.edf, scan)
        return RelativeScaleFit.from_regression(design_cache.sample.weights, regression)

    def project_onto_basis(
        self, design_cache: DesignMatrixCache, size_ratio: float
    ) -> RelativeScaleFit:
        """Express the same `relative_scale` in the basis that `design_cache` builds on its rows.

        `size_ratio` is the effective sample size of the regression over that of the new rows.
        """
        assert self.regression is not None
        working = WorkingResponse(
            fitted=np.log(self.relative_scale),
            weights=design_cache.sample.weights,
            score=np.zeros(len(self.relative_scale)),
            known_dispersion=self.regression.working.estimate_dispersion(0.0) * size_ratio,
        )
        model = self.model.scale_hyperparameters(1.0, size_ratio)
        problem = design_cache.build_problem(model)
        coef = problem.penalty.scale_strength(PROJECTION_PENALTY).solve_least_squares(
            problem.design_matrix,
            working.weights[None],
            working.weighted_response[None],
            problem.create_zero_coef(),
        )[0]
        regression = ScaleRegression(
            model=model,
            coef=coef,
            fitted=problem.compute_fitted(coef),
            edf=self.edf,
            working=working,
        )
        return self._replace(model=model, regression=regression, center=0.0)

    def build_log_surface(self, design_cache: DesignMatrixCache) -> Surface:
        """Return the log of the relative scale, before clipping, with its covariance."""
        if self.regression is None:
            model = design_cache.get_trained_model(self.model)
            column_count = model.slices[-1].stop
            return Surface(model, np.zeros(column_count), np.zeros((column_count, column_count)))
        surface = self.regression.build_surface(design_cache)
        centered_coef = surface.coef.copy()
        centered_coef[:1] -= self.center  # the intercept
        return surface._replace(coef=centered_coef)

    def to_function(self, design_cache: DesignMatrixCache | None) -> RelativeScaleFunction:
        """Return the relative scale as a function, for rows outside the sample."""
        if self.regression is None or design_cache is None:
            return RelativeScaleFunction()
        return RelativeScaleFunction(
            model=design_cache.get_trained_model(self.model),
            coef=self.regression.coef,
            center=self.center,
            bounds=self.bounds,
        )


def compute_gaussian_score(abs_residuals: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return each row's weight and redescending score for the log scale.

    With q the squared residual in bandwidths, the score is proportional to ``exp(-q) (q - m)``,
    where m is the mean of q weighted by ``exp(-q)``. It ignores residuals beyond about 2, and so
    outliers and other branches. It is divided by its expected slope in the log scale.
    """
    squares = abs_residuals.clip(0, MAX_SCALED_RESIDUAL) ** 2
    window_weights = weights * np.exp(-squares)
    mean_square = float(np.average(squares, weights=window_weights))
    mean_slope = np.average(2 * squares * (1 + mean_square - squares), weights=window_weights)
    # The tail of another branch can cancel the peak's slope, which would inflate the score.
    slope = float(np.maximum(mean_slope, MIN_GAUSSIAN_SLOPE_RATIO * mean_square))
    return window_weights, window_weights * (squares - mean_square) / slope


def compute_cauchy_score(residuals: Floats, weights: Floats) -> Floats:
    """Return the Cauchy likelihood's score for the log scale, divided by its expected slope.

    The score ``r^2 / (1 + r^2)`` is not centered. It is bounded, but does not redescend.
    """
    score = 1 - 1 / (1 + residuals.clip(-MAX_ABS_CAUCHY_RESIDUAL, MAX_ABS_CAUCHY_RESIDUAL) ** 2)
    slope = np.average(2 * score * (1 - score), weights=weights)
    return weights * score / np.maximum(slope, MIN_CAUCHY_SLOPE)
