"""Screens out the outliers of high leverage, to which IRLS could otherwise converge.

The central rows are those that do not have high leverage. The search fits only them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from pymode.arrays import Floats, Mask, compute_median_and_mad
from pymode.data.sample import Sample
from pymode.estimation.kernel_fit.candidate import Candidate, CandidatePredictor
from pymode.estimation.kernel_fit.search import SEARCH_ROWS
from pymode.matrix import SymmetricMatrix
from pymode.solver.irls import Problem, solve_irls
from pymode.solver.losses import ModalLoss
from pymode.solver.starts import fit_median
from pymode.solver.working_response import WorkingResponse, linearize_loss

SHIFT_TEST_LEVEL = 0.01  # of the test for whether the high-leverage rows change the fit
MAX_SHIFT_TEST_DF = 30
OUTLIER_DISTANCE = 2.5  # in robust standard deviations
MIN_OUTLIER_FRACTION = 0.025  # twice the probability of a normal residual beyond that distance
SOLVER_TOLERANCE = 1e-4
MAX_SOLVER_STEPS = 100


class LeverageScreen(NamedTuple):
    """A rule that marks the high-leverage rows that lie far from the central rows' fit.

    Attributes
    ----------
    predictor, covariance
        The central rows' fit, and the covariance of its coefficients.
    residual_scale
        The robust standard deviation of its residuals, at a relative scale of 1.
    scale_coef
        The result of `Candidate.regress_relative_scale`.
    max_distance
        The largest residual that is kept, in standard deviations of the prediction error.
    """

    predictor: CandidatePredictor
    covariance: SymmetricMatrix
    residual_scale: float
    scale_coef: Floats
    max_distance: float

    def find_outliers(self, sample: Sample) -> Mask:
        """Return the mask of the rows to exclude."""
        is_tested = sample.is_high_leverage & (sample.weights > 0)
        is_outlier = np.zeros(len(sample), dtype=bool)
        if not is_tested.any():
            return is_outlier
        model_frame = sample.frame.take(np.flatnonzero(is_tested))
        design_matrix = self.predictor.model.build_design_matrix(model_frame)
        relative_scale = np.maximum(
            self.predictor.scale_function(model_frame), design_matrix.matvec(self.scale_coef)
        )
        residuals = sample.response[is_tested] - design_matrix.matvec(self.predictor.column_coef)
        noise_variance = (self.residual_scale * relative_scale) ** 2
        prediction_sd = np.sqrt(
            noise_variance + design_matrix.compute_quadratic_forms(self.covariance)
        )
        is_outlier[is_tested] = np.abs(residuals) > self.max_distance * prediction_sd
        return is_outlier


def search_with_screening(
    sample: Sample, search: Callable[[Sample], list[Candidate]], max_distance: float | None = None
) -> tuple[list[Candidate], LeverageScreen | None]:
    """Search the central rows, and screen the high-leverage ones if they would change that fit.

    Clean data lose no rows, since the fits with and without those rows then differ only by chance.

    Parameters
    ----------
    sample
        All the rows.
    search
        Fits the central rows of a sample, and returns its best candidate first.
    max_distance
        If given, high-leverage rows beyond this many robust standard deviations are screened even
        if they would not change the fit.

    Returns
    -------
    candidates : list of Candidate
    screen : LeverageScreen or None
        None if no rows are to be excluded.
    """
    candidates = search(sample)
    if not (sample.is_high_leverage & (sample.weights > 0)).any():
        return candidates, None
    central_fit = candidates[0]
    central_problem = central_fit.build_problem()
    predictor = central_fit.to_predictor()
    central_residuals = central_problem.compute_residuals(central_fit.coef)
    _, residual_scale = compute_median_and_mad(central_residuals, central_problem.case_weights)

    # The problem on a subsample that includes the high-leverage rows.
    subsample = _subsample_fitted_levels(sample, central_fit)
    design_matrix = predictor.model.build_design_matrix(subsample.frame)
    scale_coef = central_fit.regress_relative_scale()
    full_problem = Problem(
        design_matrix=design_matrix,
        response=subsample.response,
        case_weights=subsample.weights,
        penalty=central_problem.penalty,
        relative_scale=np.maximum(
            predictor.scale_function(subsample.frame), design_matrix.matvec(scale_coef)
        ),
    )

    def compute_outlier_fraction(coef: Floats) -> float:
        """Return the weighted fraction of rows that have high leverage and a large residual."""
        is_distant = (
            np.abs(full_problem.compute_residuals(coef)) > OUTLIER_DISTANCE * residual_scale
        )
        return float(subsample.weights @ (subsample.is_high_leverage & is_distant))

    # The central rows may not determine the fit outside their range, as with a spline's columns.
    # A fit to all rows then has far fewer outliers, and is unchanged at the central rows.
    wide_loss = ModalLoss(2 * central_fit.bandwidth)
    outlier_fraction = compute_outlier_fraction(central_fit.coef)
    if outlier_fraction > MIN_OUTLIER_FRACTION:
        median_coef, _ = fit_median(full_problem)
        if (
            compute_outlier_fraction(median_coef) < outlier_fraction - MIN_OUTLIER_FRACTION
            and not _test_shift(central_fit, full_problem, wide_loss, median_coef).is_significant
        ):
            return search(
                replace(sample, is_high_leverage=np.zeros_like(sample.is_high_leverage))
            ), None

    # The wide loss detects a cluster just outside the kernel's support, which would attract the
    # fit after a small step towards it.
    working = central_fit.working
    for loss in (ModalLoss(central_fit.bandwidth), wide_loss):
        shift_test = _test_shift(central_fit, full_problem, loss)
        if shift_test.is_significant:
            working = shift_test.working
            max_distance = OUTLIER_DISTANCE
            break
    if max_distance is None:
        return candidates, None
    information = central_problem.design_matrix.compute_information(working.weights)
    bread = central_problem.penalty.compute_bread(central_fit.coef, information)
    screen = LeverageScreen(
        predictor=predictor,
        covariance=working.estimate_dispersion(0.0) * bread,
        residual_scale=residual_scale,
        scale_coef=scale_coef,
        max_distance=max_distance,
    )
    return candidates, screen


class _ShiftTest(NamedTuple):
    """The result of `_test_shift`, and the central rows' working response under its loss."""

    is_significant: bool
    working: WorkingResponse


def _test_shift(
    central_fit: Candidate, full_problem: Problem, loss: ModalLoss, start: Floats | None = None
) -> _ShiftTest:
    """Test by chi-square whether including the high-leverage rows moves the central rows' fit.

    `full_problem` is solved from `start`, or by default from the central rows' solution.
    """
    central_problem = central_fit.build_problem()
    central_coef = solve_irls(
        central_problem, loss, central_fit.coef[None], SOLVER_TOLERANCE, MAX_SOLVER_STEPS
    ).coef
    working = linearize_loss(
        central_problem,
        loss,
        fitted=central_problem.compute_fitted(central_coef[0]),
        loo_shift=0.0,
        peak_scale=central_fit.peak.scale,
    )
    full_start = central_coef if start is None else start[None]
    full_coef = solve_irls(full_problem, loss, full_start, SOLVER_TOLERANCE, MAX_SOLVER_STEPS).coef[
        0
    ]
    squared_shift = (
        working.weights @ (central_problem.compute_fitted(full_coef) - working.fitted) ** 2
    )
    df = min(len(central_fit.coef), MAX_SHIFT_TEST_DF)
    critical_value = working.estimate_dispersion(0.0) * chdtri(df, SHIFT_TEST_LEVEL)
    return _ShiftTest(is_significant=bool(squared_shift > critical_value), working=working)


def _subsample_fitted_levels(sample: Sample, central_fit: Candidate) -> Sample:
    """Return a subsample, restricted to the search's levels if a factor has very many."""
    if sample.high_cardinality_index is None:
        return sample.take_subsample(SEARCH_ROWS)
    fitted_levels = central_fit.design_cache.sample.strata[sample.high_cardinality_index]
    is_fitted_level = np.isin(sample.strata[sample.high_cardinality_index], fitted_levels)
    return sample.reweight_rows(sample.weights * is_fitted_level).take_subsample(SEARCH_ROWS)
