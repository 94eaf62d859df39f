"""``s(x)`` as a cubic spline whose penalty may vary along x.

The penalty is a normal prior on the derivative. With z standard normal and u the equalized x,

    f'(x) = c z_0 + d(x) a(u) sum_j w_j z_j cos(pi j u),     w_j = exp(-(pi j l)^2 / 4) / j

``w_j = 1 / j`` gives the cubic smoothing spline, and the Gaussian taper sets a lengthscale l. The
log of the amplitude a is a short cosine series, and d is a damping factor. See docs/smooths.md.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
lazy from scipy.interpolate import BSpline

from pymode.arrays import Floats, Ints, Mask, iter_chunks
from pymode.control import CONTROL
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix, build_index_matrix
from pymode.matrix.indexed import build_sparse_identity, wrap_index_matrix
from pymode.options import require_positive
from pymode.solver.marginal_likelihood import compute_average_information
from pymode.terms.base import TermLikelihood, TrainingData, get_option_entry
from pymode.terms.request import SmoothRequest
from pymode.terms.smooth import FittedFeatures, Smooth, deduplicate_points
from pymode.terms.spline_prior import (
    AMPLITUDE,
    LOG_LENGTHSCALE,
    LOG_LINEAR_SD,
    VAGUE_PRIOR_SD,
    evaluate_hyperprior,
    maximize_posterior,
)
from pymode.terms.warp import Warp

DEGREE = 3
TAPER_CUTOFF = 4.0  # cosines whose taper is below exp(-TAPER_CUTOFF^2 / 2) get no column
DISTANCE_POWER = 1.5  # the sd of an integrated Wiener process grows as this power of the distance
SCAN_LENGTHSCALE_COUNT = 4
SCAN_LENGTHSCALE_RATIO = 3
NEWTON_RIDGE = 0.1  # added to the diagonal of the curvature, to damp the Newton step
MIN_LAM = 1e-30


@dataclass(frozen=True, eq=False, kw_only=True)
class SplineSmooth(Smooth):
    """A cubic spline of one predictor. Its raw columns are B-splines.

    Attributes
    ----------
    warp : Warp
    knots : ndarray
        On the unit scale of `warp`, and equally spaced on its equalized scale.
    damping : ndarray of shape (bspline_count - 1,)
        The factor d, for each difference of adjacent B-spline coefficients.
    hyperparameters : ndarray
        log l, log c and the coefficients of log a; see `pymode.terms.spline_prior`.
    is_free : ndarray of bool
        Which `hyperparameters` are tuned.
    covered_intervals : ndarray
        The start and end of each range of training values without a wide gap, flattened and on the
        unit scale. Unless it is empty, a last feature grows with the distance from those ranges.
    interpolated_gaps : ndarray
        The start and end of each gap that is interpolated linearly, flattened and in units of x.
        Only results saved by release 0.2.0 have any.
    prior_root : ndarray of shape (bspline_count, feature_count), or None
        Maps z to the B-spline coefficients; None until the basis is fitted.
    cosine_cache : list of ndarray
        At most one table of ``cos(pi j u)``, in a list that all variants of the term share.
    """

    kind = "spline"
    function = "s"
    options = ("kernel", "lengthscale")

    warp: Warp
    knots: Floats
    damping: Floats
    hyperparameters: Floats
    is_free: Mask
    covered_intervals: Floats
    interpolated_gaps: Floats = field(default_factory=lambda: np.zeros(0))
    prior_root: Floats | None = None
    cosine_cache: list[Floats] = field(default_factory=list)

    # Construction

    @classmethod
    def supports_request(cls, request: SmoothRequest) -> bool:
        kernel = request.get_option("kernel")
        if kernel is not None:
            return kernel == "spline"
        return (
            request.options.debias
            and not request.options.norm.penalizes_coefficients
            and request.has_one_numeric_predictor
            and request.get_option("lengthscale") is None
            and request.get_option("lam") is None
        )

    @classmethod
    def build_fields(cls, request: SmoothRequest) -> dict[str, Any]:
        request.require_numeric_predictor('kernel="spline"')
        warp = cls._fit_warp(request)
        x = request.points[:, 0]
        max_intervals = min(
            len(np.unique(x)) * 2, len(x) // 2, CONTROL.max_knots, request.training.max_rank
        )
        knots = warp.compute_knots(max(max_intervals, 1))

        hyperparameters = np.r_[
            np.log(CONTROL.lengthscale_prior_median), np.zeros(1 + CONTROL.amplitude_cosine_count)
        ]
        is_free = np.r_[True, np.full(len(hyperparameters) - 1, request.options.debias)]
        lengthscale = get_option_entry(
            request.get_option("lengthscale"), [*request.call.predictors]
        )
        if lengthscale is not None:
            lengthscale = require_positive("lengthscale", lengthscale)
            hyperparameters[LOG_LENGTHSCALE] = np.log(lengthscale / warp.span)
            is_free[LOG_LENGTHSCALE] = False
        return {
            "warp": warp,
            "knots": knots,
            "damping": _compute_damping(warp.to_unit_scale(x), knots),
            "hyperparameters": hyperparameters,
            "is_free": is_free,
            "covered_intervals": _find_covered_intervals(request, warp),
        }

    @classmethod
    def _fit_warp(cls, request: SmoothRequest) -> Warp:
        return request.fit_warps()[0]

    # B-splines

    @cached_property
    def _padded_knots(self) -> Floats:
        return np.pad(self.knots, DEGREE, mode="edge")

    @cached_property
    def _greville_spacings(self) -> Floats:
        """Differences of B-spline coefficients, divided by these, are those of the derivative."""
        return (self._padded_knots[DEGREE + 1 : -1] - self._padded_knots[1 : -DEGREE - 1]) / DEGREE

    def compute_raw_features(self, points: Floats) -> Any:
        """Return the B-splines as a sparse array, extrapolated linearly beyond the end knots."""
        unit_values = self.warp.to_unit_scale(points[:, 0])
        clipped = unit_values.clip(0, 1)
        excess = unit_values - clipped
        bsplines = BSpline.design_matrix(clipped, self._padded_knots, DEGREE, extrapolate=True)
        entries = bsplines.data.reshape(-1, DEGREE + 1)  # a view, through which `bsplines` changes
        # At an end knot, only the outermost two B-splines have a derivative, with opposite signs.
        for is_outside, end, inward in ((excess < 0, 0, 1), (excess > 0, -1, -1)):
            change = DEGREE * excess[is_outside] / np.diff(self.knots)[end] * inward
            entries[is_outside, end] -= change
            entries[is_outside, end + inward] += change
        return bsplines

    def build_raw_columns(self, model_frame: ModelFrame) -> Matrix:
        return self.build_within_level(model_frame, self._build_bspline_columns)

    def _build_bspline_columns(self, model_frame: ModelFrame) -> Matrix:
        points, value_indices = deduplicate_points(model_frame.compute_coordinates(self.predictors))
        bsplines = self.compute_raw_features(points)
        multiplier = self.compute_multiplier(model_frame)
        if value_indices is not None:
            entries = np.ones(model_frame.row_count) if multiplier is None else multiplier
            return wrap_index_matrix(
                build_index_matrix(value_indices[:, None], entries, len(points)), bsplines
            )
        if multiplier is not None:
            bsplines.data *= np.repeat(multiplier, DEGREE + 1)
        return wrap_index_matrix(bsplines, build_sparse_identity(bsplines.shape[1]))

    @cached_property
    def raw_mapping(self) -> Floats:
        assert self.prior_root is not None
        # The B-splines sum to one, so subtracting the offset from each row centers the columns.
        return self._map_to_columns(self.prior_root) - self.offset

    def _map_to_columns(self, matrix: Floats) -> Floats:
        """Convert a matrix with a column for each z to one with a column for each coefficient."""
        matrix = np.pad(matrix, ((0, 0), (0, self._distance_feature_count)))
        return matrix if self.rotation is None else matrix @ self.rotation

    # The prior on the coefficients

    @cached_property
    def _derivative_positions(self) -> Floats:
        """The position u of each B-spline of the derivative, of shape (bspline_count - 1, 1)."""
        midpoints = (self._padded_knots[2:-3] + self._padded_knots[3:-2]) / 2
        return np.interp(midpoints, self.knots, np.linspace(0, 1, len(self.knots)))[:, None]

    @cached_property
    def _amplitude_basis(self) -> Floats:
        """The cosines of the log amplitude at those positions, scaled by its prior sd."""
        orders = np.arange(1, len(self.hyperparameters[AMPLITUDE]) + 1)
        scale = CONTROL.log_amplitude_prior_sd * np.sqrt(2 / np.sum(1 / orders**2))
        return np.cos(np.pi * orders * self._derivative_positions) / orders * scale

    def _get_cosines(self, count: int) -> Floats:
        """Return ``cos(pi j u)`` for j < `count`, computing them if `cosine_cache` has fewer."""
        if not self.cosine_cache or self.cosine_cache[0].shape[1] < count:
            margin = CONTROL.boundary_margin
            phases = np.pi * (self._derivative_positions + margin) / (1 + 2 * margin)
            self.cosine_cache[:] = [np.cos(phases * np.arange(count))]
        return self.cosine_cache[0][:, :count]

    def _compute_difference_root(
        self, hyperparameters: Floats, max_count: int
    ) -> tuple[Floats, Floats]:
        """Return S, such that ``S z`` are the differences of adjacent B-spline coefficients.

        S has at most `max_count` columns, of which the first is the linear part. The second result
        is the derivative of the log of each column with respect to the log lengthscale.
        """
        lengthscale = np.exp(hyperparameters[LOG_LENGTHSCALE])
        count_below_cutoff = int(TAPER_CUTOFF / lengthscale / np.pi * 2**0.5) + 1
        count = max(min(count_below_cutoff, len(self._derivative_positions), max_count), 2)
        orders = np.arange(count)
        exponents = (np.pi * orders * lengthscale) ** 2 / 2
        amplitude = np.exp(self._amplitude_basis @ hyperparameters[AMPLITUDE])
        root = self._get_cosines(count) * (np.exp(-exponents / 2) / orders.clip(1))
        root *= (self._greville_spacings * self.damping * amplitude)[:, None]
        root[:, 0] = self._greville_spacings * np.exp(hyperparameters[LOG_LINEAR_SD])
        return root, -exponents

    # Features

    def fit_features(
        self, points: Floats, row_order: Ints, training: TrainingData
    ) -> FittedFeatures:
        max_count = training.max_rank - 1  # one column is reserved for the distance feature
        difference_root, _ = self._compute_difference_root(
            self.hyperparameters, max_count=len(self.knots) if self.k else max_count
        )
        prior_root = _accumulate_differences(difference_root)
        if self.k:  # the leading principal components retain the most prior variance
            _, _, components = np.linalg.svd(prior_root - prior_root.mean(axis=0))
            prior_root = prior_root @ components[:max_count].T
        term = replace(self, prior_root=prior_root)
        return Smooth.fit_features(term, points, row_order, training)

    @property
    def _distance_feature_count(self) -> int:
        return 1 if len(self.covered_intervals) else 0

    def compute_features(self, points: Floats) -> Floats:
        assert self.prior_root is not None
        x = points[:, 0]
        spline_count = self.prior_root.shape[1]
        feature_count = spline_count + self._distance_feature_count
        features = np.empty((len(points), feature_count), order="F")
        for chunk in iter_chunks(len(points), feature_count):
            bsplines = self.compute_raw_features(points[chunk])
            features[chunk, :spline_count] = bsplines @ self.prior_root
        for gap_ends in self.interpolated_gaps.reshape(-1, 2):
            is_in_gap = (gap_ends[0] < x) & (x < gap_ends[1])
            end_weights = np.abs(points[is_in_gap] - gap_ends[::-1]) / np.ptp(gap_ends)
            end_features = self.compute_raw_features(gap_ends[:, None]) @ self.prior_root
            features[is_in_gap, :spline_count] = end_weights @ end_features
        if self._distance_feature_count:
            # This feature is zero at the training rows. It does not change the fit, but widens the
            # confidence band in gaps and beyond the range of the data.
            prior_sd = np.sqrt(self.prior_root.var(axis=0).sum())
            distances = self._measure_distance_to_data(self.warp.to_unit_scale(x))
            features[:, -1] = prior_sd * distances**DISTANCE_POWER
        return features

    def _measure_distance_to_data(self, unit_values: Floats) -> Floats:
        """Return the distance of each value from the nearest of the `covered_intervals`."""
        edges = self.covered_intervals
        next_edge = np.searchsorted(edges, unit_values)
        adjacent_edges = edges[np.clip([next_edge - 1, next_edge], 0, len(edges) - 1)]
        is_outside = next_edge % 2 == 0
        return np.abs(adjacent_edges - unit_values).min(axis=0) * is_outside

    # Reports and saving

    @property
    def _unit_lengthscale(self) -> float:
        """The lengthscale l, on the unit scale."""
        return np.exp(self.hyperparameters[LOG_LENGTHSCALE])

    @property
    def settings(self) -> dict[str, Any]:
        lengthscale = float(self._unit_lengthscale * self.warp.span)
        return {"kernel": "spline", "lengthscale": {self.predictors[0]: lengthscale}}

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "knots": self.knots,
            "damping": self.damping,
            "shape": self.hyperparameters,
            "stretches": self.covered_intervals,
            "bridges": self.interpolated_gaps,
            "root": self.prior_root,
            "warp": self.warp.to_state(),
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {
            "warp": Warp.from_state(state["warp"]),
            "knots": state["knots"],
            "damping": state["damping"],
            "hyperparameters": state["shape"],
            "is_free": np.zeros(0, dtype=bool),
            "covered_intervals": state["stretches"],
            "interpolated_gaps": state["bridges"],
            "prior_root": state["root"],
            "cosine_cache": [],
        }

    # Tuning

    @property
    def basis_key(self) -> Hashable:
        return self.hyperparameters.tobytes()

    @property
    def tunes_basis(self) -> bool:
        return bool(self.is_free.any())

    @property
    def log_prior(self) -> float:
        return evaluate_hyperprior(self.hyperparameters, self.is_free).log_density

    def _with_lengthscale(self, unit_lengthscale: float) -> Self:
        """Return the term with this lengthscale, unless the lengthscale is fixed."""
        if not self.is_free[LOG_LENGTHSCALE]:
            return self
        hyperparameters = self.hyperparameters.copy()
        hyperparameters[LOG_LENGTHSCALE] = np.log(unit_lengthscale)
        return replace(self, hyperparameters=hyperparameters)

    def scale_hyperparameters(self, lengthscale_factor: float, lam_factor: float) -> Self:
        term = super().scale_hyperparameters(lengthscale_factor, lam_factor)
        return (
            term
            if lengthscale_factor == 1
            else term._with_lengthscale(self._unit_lengthscale * lengthscale_factor)
        )

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        # The prior variance of cosine j falls as a power of j, so lam must fall with the edf too.
        term = super().increase_flexibility(target_edf, max_lam / target_edf**3)
        return term._with_lengthscale(min(self._unit_lengthscale, 1 / (3 * target_edf)))

    def reset_hyperparameters(self) -> Self:
        term = replace(
            super().reset_hyperparameters(), is_free=np.ones(len(self.hyperparameters), dtype=bool)
        )
        return term._with_lengthscale(CONTROL.lengthscale_prior_median)

    def copy_hyperparameters(self, source: Self) -> Self:
        """Copy the free hyperparameters of `source`. Only `lam` and the lengthscale stay free."""
        is_lengthscale = np.arange(len(self.hyperparameters)) == LOG_LENGTHSCALE
        return replace(
            super().copy_hyperparameters(source),
            hyperparameters=np.where(self.is_free, source.hyperparameters, self.hyperparameters),
            is_free=self.is_free & is_lengthscale,
        )

    def search_hyperparameters(self, likelihood: TermLikelihood, scan: bool) -> Self:
        """Maximize the log posterior of the hyperparameters, jointly with the prior's scale.

        The optimizer's point is the log of the prior's overall sd, ``sqrt(dispersion / lam)``,
        followed by `hyperparameters`. Its curvature is the average information.
        """
        raw_information, raw_score = likelihood.get_raw_statistics()
        information = _map_to_differences(_map_to_differences(raw_information).T)
        score = _map_to_differences(raw_score)
        max_count = likelihood.max_rank - 1
        start = self._select_start(likelihood, information, score, scan)
        noise_sd = np.sqrt(likelihood.dispersion)
        initial_log_sd = 0.5 * np.log(likelihood.dispersion / max(start.lam, MIN_LAM))
        is_free = np.r_[self.tunes_lam, self.is_free]
        # The derivative of log S in each element of the point is an outer product of a row factor
        # and a column factor. Only the amplitude's varies by row.
        amplitude_count = self._amplitude_basis.shape[1]
        constant_factors = np.ones((len(is_free) - amplitude_count, len(score)))
        row_factors = np.vstack([constant_factors, self._amplitude_basis.T])[is_free]

        def evaluate_posterior(point: Floats) -> tuple[float, Floats]:
            log_sd = point[0]
            hyperparameters = point[1:]
            root, lengthscale_factor = self._compute_difference_root(hyperparameters, max_count)
            is_linear = np.arange(root.shape[1]) == 0
            amplitude_factors = [~is_linear] * amplitude_count
            column_factors = np.vstack(
                [np.ones(root.shape[1]), lengthscale_factor, is_linear, *amplitude_factors]
            )
            log_likelihood, gradient, curvature = compute_average_information(
                information,
                score / noise_sd,
                np.exp(log_sd) / noise_sd * root,
                row_factors,
                column_factors[is_free],
            )
            prior = evaluate_hyperprior(hyperparameters, self.is_free)
            sd_z_score = (log_sd - initial_log_sd) / VAGUE_PRIOR_SD
            curvature += np.diag(np.r_[VAGUE_PRIOR_SD**-2, prior.precision][is_free] + NEWTON_RIDGE)
            gradient += np.r_[-sd_z_score / VAGUE_PRIOR_SD, prior.gradient][is_free]
            step = np.zeros(len(point))
            step[is_free] = np.linalg.lstsq(curvature, gradient, rcond=None)[0]
            log_posterior = log_likelihood + prior.log_density - sd_z_score**2 / 2
            return log_posterior, step / max(np.abs(step).max(), 1.0)

        optimum = maximize_posterior(
            evaluate_posterior, np.r_[initial_log_sd, start.hyperparameters]
        )
        return replace(self, hyperparameters=optimum[1:])

    def _select_start(
        self, likelihood: TermLikelihood, information: Floats, score: Floats, scan: bool
    ) -> Self:
        """Return this term or, with `scan`, the best on a grid of lengthscales, at its optimal lam.

        `information` and `score` are those of the differences of the B-spline coefficients.
        """
        candidates = [self]
        if scan:
            candidates += [
                self._with_lengthscale(
                    CONTROL.lengthscale_prior_median / SCAN_LENGTHSCALE_RATIO**power
                )
                for power in range(SCAN_LENGTHSCALE_COUNT)
            ]
        scored_candidates = []
        for term in candidates:
            root, _ = self._compute_difference_root(term.hyperparameters, likelihood.max_rank - 1)
            evidence = likelihood.compute_evidence(root.T @ information @ root, score @ root)
            log_posterior = evidence.gain + term.log_prior
            scored_candidates.append((log_posterior, replace(term, lam=evidence.lam)))
        _, best = max(scored_candidates, key=lambda scored: scored[0])
        return best


def _accumulate_differences(differences: Floats) -> Floats:
    """Return coefficients from their `differences` along axis 0, with the middle one at zero."""
    sums = np.vstack([0 * differences[:1], differences.cumsum(axis=0)])
    return sums - sums[len(differences) // 2]


def _map_to_differences(scores: Floats) -> Floats:
    """Convert `scores` of coefficients to scores of their differences.

    This is the transpose of the linear map `_accumulate_differences`.
    """
    middle = (len(scores) - 1) // 2
    below_middle = -scores[:middle].cumsum(axis=0)
    above_middle = scores[:middle:-1].cumsum(axis=0)[::-1]
    return np.concatenate([below_middle, above_middle])


def _compute_damping(unit_values: Floats, knots: Floats) -> Floats:
    """Return the factor d, which prevents overshoot where the data are sparse or absent."""
    distinct_values = np.unique(np.r_[0, unit_values, 1])
    gaps = np.diff(distinct_values)
    padded_knots = np.pad(knots, 1, mode="edge")
    midpoints = (padded_knots[1:] + padded_knots[:-1]) / 2
    enclosing_gaps = gaps[np.searchsorted(distinct_values[1:-1], midpoints)]
    max_undamped_gap = max(CONTROL.max_undamped_gap, 2 * float(np.median(gaps)))
    gap_factor = np.minimum(max_undamped_gap / enclosing_gaps, 1.0)
    spacings = np.pad(np.diff(knots), 1, mode="edge")
    return gap_factor * (np.median(spacings[1:-1]) / spacings) ** CONTROL.spacing_damping_power


def _find_covered_intervals(request: SmoothRequest, warp: Warp) -> Floats:
    """Return the ends of each range of training values without a wide gap, on the unit scale."""
    if (
        request.training.norm.penalizes_coefficients
    ):  # such a norm defines no prior away from the rows
        return np.zeros(0)
    x = request.training.model_frame.compute_coordinates(request.call.predictors)[
        request.row_order, 0
    ]
    unit_values = warp.to_unit_scale(np.unique(x))
    wide_gaps = np.flatnonzero(
        np.diff(unit_values) > max(CONTROL.max_undamped_gap, 2 / len(unit_values))
    )
    return unit_values[np.sort(np.r_[0, wide_gaps, wide_gaps + 1, len(unit_values) - 1])]
