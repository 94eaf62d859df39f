"""``s()`` as a function in the RKHS of a kernel, with a lengthscale for each predictor."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.control import CONTROL
from pymode.kernels.basis import MAX_CALLABLE_CENTERS, KernelBasis, build_expansion
from pymode.kernels.predictor import ROUGH_KERNELS, Kernel, is_stationary
from pymode.matrix.dense import MAX_ABS_ENTRY
from pymode.options import require_kernel, require_positive
from pymode.solver.norms import Norm
from pymode.terms.base import TermLikelihood, TrainingData, get_option_entry
from pymode.terms.request import SmoothRequest
from pymode.terms.smooth import FittedFeatures, Smooth
from pymode.terms.warp import Warp

FACTOR_SPAN = 2.0  # the span of a factor, whose levels are all at distance 1 from each other

# The tolerance of the low-rank basis. In a final fit it is a ratio times lam, within limits.
SEARCH_TOLERANCE = 1e-10
MIN_TOLERANCE = 1e-12
MIN_TOLERANCE_RATIO = 1e-4  # up to REFERENCE_ROW_COUNT rows; it then grows as their square
MAX_TOLERANCE_RATIO = 1e-2
MAX_ROUGH_TOLERANCE_RATIO = 1.0
REFERENCE_ROW_COUNT = 2_000
MAX_TOLERANCE_LAM = 1e-3  # a larger lam does not increase the tolerance further
MIN_REPORTED_ERROR = 1e-3

# Bounds on a lengthscale, as multiples of its predictor's span.
MIN_LENGTHSCALE = 2.0**-7
MAX_LENGTHSCALE = 2.0**2
MAX_JOINT_LENGTHSCALE = 2.0**7  # with several predictors: so long that one has no effect
BOUND_MARGIN = 1.01  # a lengthscale within this factor of its lower bound is reported

# The search for lengthscales. Thresholds are in log likelihood.
ROUGHNESS_PENALTY = 0.35  # for each halving of a lengthscale below the span
SCAN_HALVINGS = np.arange(0, 8)  # the scan tries span / 2^h for each h
JOINT_SCAN_HALVINGS = np.arange(-2, 8)
MAX_SCAN_LOSS = 6  # the scan stops this far below the best value
SATURATED_RANK_FRACTION = 0.7  # or at a variant that uses this much of max_rank and is not the best
COMMON_STEP_FACTOR = 2**0.5
SINGLE_STEP_FACTOR = 2.0
MIN_IMPROVEMENT = 0.01
JOINT_LENGTHSCALE_DIVISOR = 4  # replaces target_edf in a term with several predictors
KEY_DECIMALS = 9


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelSmooth(Smooth):
    """A function in the RKHS of `kernel`, on a low-rank basis.

    A predictor contributes one or more columns to the points: a factor has one per level.

    Attributes
    ----------
    kernel : str or callable
    lengthscales : ndarray of shape (predictor_count,)
    predictor_indices : ndarray of shape (dimension,)
        The predictor to which each column of the points belongs.
    center : ndarray of shape (dimension,)
        Subtracted from the warped points: the median of a numeric column, and otherwise zero.
    span : ndarray of shape (predictor_count,)
        A robust range of each predictor.
    free_indices : ndarray of int
        The predictors whose lengthscale is tuned.
    warps : dict of int to Warp
        The columns of the points that the kernel reads on the equalized scale. Each also adds a
        linear feature.
    trend_scale : float
        The scale of those linear features.
    basis : KernelBasis
        Empty until the basis is fitted.
    """

    kind = "kernel"
    function = "s"
    options = ("kernel", "lengthscale")

    kernel: str | Kernel
    lengthscales: Floats
    predictor_indices: Ints
    center: Floats
    span: Floats
    free_indices: Ints
    warps: dict[int, Warp]
    trend_scale: float
    basis: KernelBasis = field(
        default_factory=lambda: KernelBasis("linear", centers=np.eye(0), mapping=np.eye(0))
    )

    # Construction

    @classmethod
    def build_fields(cls, request: SmoothRequest) -> dict[str, Any]:
        kernel = request.get_option("kernel") or "gaussian"
        require_kernel(kernel)
        predictors = request.call.predictors
        factors = [request.design.factors[code] for code in predictors]
        predictor_indices = np.repeat(
            np.arange(len(factors)), [factor.column_count for factor in factors]
        )
        is_factor = np.array([factor.levels is not None for factor in factors])
        is_factor_column = is_factor[predictor_indices]

        options = request.options
        warps = {}
        if options.debias and not options.norm.penalizes_coefficients and is_stationary(kernel):
            warps = {
                column: warp
                for column, warp in enumerate(request.fit_warps())
                if not is_factor_column[column]
            }
        points = _apply_warps(request.points, warps)
        center = np.where(is_factor_column, 0.0, np.median(points, axis=0))
        span = np.array(
            [_measure_span(points[:, predictor_indices == index]) for index in range(len(factors))]
        )
        span[is_factor] = FACTOR_SPAN

        lengthscales = _get_fixed_lengthscales(request)
        if callable(kernel):  # a user-defined kernel gets the predictors in their original units
            center = 0 * center
            lengthscales = np.nan_to_num(lengthscales, nan=1.0)
        elif kernel == "linear":  # its lengthscale is redundant with lam
            lengthscales = np.where(np.isnan(lengthscales), span, lengthscales)
        is_free = np.isnan(lengthscales)
        return {
            "kernel": kernel,
            "lengthscales": np.where(is_free, _compute_initial_lengthscales(span), lengthscales),
            "predictor_indices": predictor_indices,
            "center": center,
            "span": span,
            "free_indices": np.flatnonzero(is_free),
            "warps": warps,
            "trend_scale": CONTROL.linear_trend_scale,
        }

    # Features

    def compute_features(self, points: Floats) -> Floats:
        kernel_features = self.basis.compute_features(self._scale_points(points))
        return self._append_trends(kernel_features, points, self.warps)

    def fit_features(
        self, points: Floats, row_order: Ints, training: TrainingData
    ) -> FittedFeatures:
        atom_count = self.count_atoms(row_order, training.norm)
        if training.is_exact and not atom_count:
            tolerance = self._compute_final_tolerance(len(training.row_order))
        else:
            tolerance = SEARCH_TOLERANCE
        expansion = build_expansion(
            self.kernel,
            self._scale_points(points),
            row_order,
            atom_count=atom_count,
            tolerance=tolerance,
            max_rank=max(training.max_rank - len(self.warps), 1),
        )
        features = self._append_trends(expansion.features, points, self.warps)
        return FittedFeatures(
            term=replace(self, basis=expansion.basis),
            features=features,
            atoms=expansion.atoms if atom_count else np.zeros((features.shape[1], 0)),
            atom_rows=expansion.atom_rows,
        )

    def _compute_final_tolerance(self, row_count: int) -> float:
        """Return the tolerance of the basis of a final fit.

        The part of the kernel that a basis omits is shrunk by its ratio to `lam`, and averages out
        over rows. A rough kernel spreads it over many directions, so that each has little of it.
        """
        is_rough = self.kernel in ROUGH_KERNELS
        max_ratio = MAX_ROUGH_TOLERANCE_RATIO if is_rough else MAX_TOLERANCE_RATIO
        ratio = MIN_TOLERANCE_RATIO * (row_count / REFERENCE_ROW_COUNT) ** 2
        ratio = np.clip(ratio, MIN_TOLERANCE_RATIO, max_ratio)
        return float(np.clip(ratio * self.lam, MIN_TOLERANCE, MAX_TOLERANCE_LAM * ratio))

    def _scale_points(self, points: Floats) -> Floats:
        """Return the kernel's inputs: `points` warped, centered and divided by the lengthscales."""
        centered = _apply_warps(points, self.warps) - self.center
        scaled = centered / self.lengthscales[self.predictor_indices]
        return scaled.clip(-MAX_ABS_ENTRY, MAX_ABS_ENTRY)

    def _append_trends(self, features: Floats, points: Floats, columns: Iterable[int]) -> Floats:
        """Append a linear feature for each warped one of `columns`.

        Far from the data, the fit reverts to this linear trend.
        """
        trends = [
            self.warps[column].compute_trend(points[:, column])
            for column in columns
            if column in self.warps
        ]
        if not trends:
            return features
        return np.vstack([features.T, self.trend_scale * np.array(trends)]).T

    def compute_coordinate(self, points: Floats) -> Floats | None:
        if callable(self.kernel):  # it may be discontinuous
            return None
        return super().compute_coordinate(points)

    def count_atoms(self, row_order: Ints, norm: Norm) -> int:
        atom_count = super().count_atoms(row_order, norm)
        return min(atom_count, MAX_CALLABLE_CENTERS) if callable(self.kernel) else atom_count

    def supports_norm(self, norm: Norm) -> bool:
        # A user-defined kernel need not be positive definite, as the RKHS norm requires.
        return norm.penalizes_coefficients or not callable(self.kernel)

    # Reports and saving

    @property
    def settings(self) -> dict[str, Any]:
        lengthscales = dict(zip(self.predictors, self.lengthscales.tolist(), strict=True))
        return {"kernel": self.kernel, "lengthscale": lengthscales}

    def iter_notes(self) -> Iterator[str]:
        is_at_bound = self.lengthscales <= BOUND_MARGIN * MIN_LENGTHSCALE * self.span
        if is_at_bound[self.free_indices].any():
            yield f"{self.label}: the lengthscale is the shortest searched, so detail may be lost."
        if self.basis.error > MIN_REPORTED_ERROR and not self.k:
            yield (
                f"{self.label} uses {self.column_count} features, which miss up to "
                f"{self.basis.error:.1%} "
                "of the kernel at a row. A larger max_rank= comes closer to the exact fit."
            )

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "owner": self.predictor_indices,
            "centre": self.center,
            "span": self.span,
            "free": self.free_indices,
            "centres": self.basis.centers,
            "mapping": self.basis.mapping,
            "error": self.basis.error,
            "kernel": self.kernel,
            "lengthscales": self.lengthscales,
            "trend": self.trend_scale,
            "warps": [[column, warp.to_state()] for column, warp in self.warps.items()],
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        basis = KernelBasis(
            kernel=state["kernel"],
            centers=state["centres"],
            mapping=state["mapping"],
            error=state["error"],
        )
        return super().read_fields(state) | {
            "kernel": state["kernel"],
            "lengthscales": state["lengthscales"],
            "predictor_indices": state["owner"],
            "center": state["centre"],
            "span": state["span"],
            "free_indices": state["free"],
            "warps": {column: Warp.from_state(warp) for column, warp in state["warps"]},
            "trend_scale": state["trend"],
            "basis": basis,
        }

    # Tuning

    @property
    def basis_key(self) -> Hashable:
        # Rounded, so that multiplying and then dividing by a step gives the same cache key.
        return tuple(np.log(self.lengthscales).round(KEY_DECIMALS).tolist())

    @property
    def tunes_basis(self) -> bool:
        return bool(len(self.free_indices))

    @property
    def log_prior(self) -> float:
        """A penalty on short lengthscales, which have more ways to fit noise."""
        halvings = np.log2(self.span / self.lengthscales)[self.free_indices]
        return -ROUGHNESS_PENALTY * float(np.maximum(halvings, 0).sum())

    def _with_lengthscales(self, values: Floats, indices: Ints) -> Self:
        """Return the term with ``values[indices]`` as the lengthscales of those predictors."""
        lengthscales = self.lengthscales.copy()
        lengthscales[indices] = values[indices]
        return replace(self, lengthscales=lengthscales)

    def scale_hyperparameters(self, lengthscale_factor: float, lam_factor: float) -> Self:
        term = super().scale_hyperparameters(lengthscale_factor, lam_factor)
        return term._with_lengthscales(self.lengthscales * lengthscale_factor, self.free_indices)

    def copy_hyperparameters(self, source: Self) -> Self:
        return (
            super()
            .copy_hyperparameters(source)
            ._with_lengthscales(source.lengthscales, self.free_indices)
        )

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        predictor_count = len(self.span)
        divisor = target_edf if predictor_count == 1 else JOINT_LENGTHSCALE_DIVISOR
        upper_bounds = (self.span * predictor_count / divisor).clip(MIN_LENGTHSCALE * self.span)
        term = super().increase_flexibility(target_edf, max_lam)
        return term._with_lengthscales(
            np.minimum(self.lengthscales, upper_bounds), self.free_indices
        )

    def reset_hyperparameters(self) -> Self:
        term = super().reset_hyperparameters()
        if callable(self.kernel) or self.kernel == "linear":  # their lengthscales are never tuned
            return term
        return replace(
            term,
            lengthscales=_compute_initial_lengthscales(self.span),
            free_indices=np.arange(len(self.span)),
        )

    def search_hyperparameters(self, likelihood: TermLikelihood, scan: bool) -> Self:
        """Run a coordinate search: on all free lengthscales together, and then on each alone."""
        if not likelihood.has_rows:
            return self
        best = self._scan_lengthscales(likelihood) if scan and len(self.free_indices) else self
        best = best._run_line_search(likelihood, self.free_indices, COMMON_STEP_FACTOR)
        if len(self.free_indices) > 1:
            for index in self.free_indices:
                best = best._run_line_search(likelihood, np.array([index]), SINGLE_STEP_FACTOR)
        return best

    def _compute_log_posterior(self, likelihood: TermLikelihood) -> float:
        return likelihood(self).gain + self.log_prior

    def _scan_lengthscales(self, likelihood: TermLikelihood) -> Self:
        """Return the best of this term and its variants on a decreasing grid of lengthscales."""
        halvings = JOINT_SCAN_HALVINGS if len(self.span) > 1 else SCAN_HALVINGS
        best = self
        best_value = self._compute_log_posterior(likelihood)
        for multiple in 2.0**-halvings:
            trial = self._with_lengthscales(multiple * self.span, self.free_indices)
            trial_value = trial._compute_log_posterior(likelihood)
            if trial_value > best_value:
                best = trial
                best_value = trial_value
            is_saturated = (
                likelihood.count_columns(trial) >= SATURATED_RANK_FRACTION * likelihood.max_rank
            )
            if trial_value < best_value - MAX_SCAN_LOSS or (
                is_saturated and trial.basis_key != best.basis_key
            ):
                break
        return best

    def _run_line_search(
        self, likelihood: TermLikelihood, indices: Ints, step_factor: float
    ) -> Self:
        """Multiply the lengthscales at `indices` by `step_factor` while the posterior improves.

        If the first step fails, divide them instead.
        """
        max_multiple = MAX_JOINT_LENGTHSCALE if len(self.span) > 1 else MAX_LENGTHSCALE
        lower_bounds = self.span * MIN_LENGTHSCALE
        upper_bounds = self.span * max_multiple
        best = self
        for factor in (step_factor, 1 / step_factor):
            while True:
                lengthscales = (best.lengthscales * factor).clip(lower_bounds, upper_bounds)
                trial = best._with_lengthscales(lengthscales, indices)
                trial_value = trial._compute_log_posterior(likelihood)
                if trial_value <= best._compute_log_posterior(likelihood) + MIN_IMPROVEMENT:
                    break
                best = trial
            if best is not self:
                break
        return best


def _get_fixed_lengthscales(request: SmoothRequest) -> Floats:
    """Return the lengthscale that the user gave for each predictor, or NaN."""
    option = request.get_option("lengthscale")
    values = [get_option_entry(option, [code]) for code in request.call.predictors]
    return np.array(
        [np.nan if value is None else require_positive("lengthscale", value) for value in values]
    )


def _apply_warps(points: Floats, warps: dict[int, Warp]) -> Floats:
    """Return `points` with each column in `warps` on its equalized scale, times its span."""
    if not warps:
        return points
    points = points.copy()
    for column, warp in warps.items():
        unit_values = warp.to_unit_scale(points[:, column])
        points[:, column] = warp.span * warp.to_equalized_scale(unit_values)
    return points


def _compute_initial_lengthscales(span: Floats) -> Floats:
    """Return the start for tuning: ``span * sqrt(len(span)) / 2``, to a power of 2 of `span`."""
    return span * 2.0 ** round(np.log2(len(span)) / 2 - 1)


def _measure_span(columns: Floats) -> float:
    """Return the Euclidean norm of the ranges of a predictor's `columns`, or 1 if that is zero.

    To exclude outliers, each range is capped at twice any nonzero interdecile range.
    """
    minimum, lower, upper, maximum = np.quantile(
        columns, [0, 0.1, 0.9, 1], axis=0, method="nearest"
    )
    full_ranges = maximum - minimum
    ranges = np.where(upper > lower, np.minimum(full_ranges, 2 * (upper - lower)), full_ranges)
    return float(np.linalg.norm(ranges)) or 1.0
