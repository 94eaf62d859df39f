"""The bias of the mode under a misspecified peak, estimated from the modal kernel's moments.

The true density of the standardized residuals is taken to be ``f(u) (1 + misfit(u))``, with f the
fitted one and a Gaussian process prior on the misfit. The kernel's moments, at the bandwidth and at
halves of it, measure the misfit linearly. The correction is the posterior mean of the true mode.
See "The correction" in docs/method.md.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtri, softmax

from pymode.arrays import TINY, Floats, Ints
from pymode.control import CONTROL
from pymode.distribution.conditional import (
    INFORMATION_RESOLUTION,
    ConditionalDistribution,
    Parameter,
    compute_jacobian_factor,
)
from pymode.distribution.peak import GRID, GRID_SIZE, locate_on_grid
from pymode.estimation.chunks import Chunk, ChunkSource
from pymode.estimation.interval_rows import IntervalEvaluation, evaluate_rows
from pymode.estimation.rows import RowEvaluation
from pymode.estimation.specification import FitState
from pymode.kernels.modal import GAUSSIAN, scale_residuals
from pymode.solver.losses import ModalLoss

CELL_WIDTHS = np.gradient(GRID)
MODE_INDEX = GRID_SIZE // 2
SEARCH_INDICES = np.flatnonzero(np.abs(GRID) < 1.3)  # the true mode lies within the fitted peak
MAX_NORMAL_SCORE = 3.5  # the misfit is constant beyond it
FREQUENCIES = np.pi / 8 * np.arange(1, 65)  # their period, 16, is over twice the scores' range
LOG_AMPLITUDES = np.linspace(-3, 4, 12)  # nodes for a standard normal prior on the log amplitude
BASE_DRAW_COUNT = 8  # of the misfit's coefficients, before negation and mirroring
RANK_TOLERANCE = 1e-4  # for the eigenvalues of the moments' covariance, relative to the largest
MEAN_SHIFT_STEPS = 30
MIN_RESOLVED_SHARE = 0.02  # the lower bound of a divisor
BANDWIDTH_EXPONENT = -0.2  # the best bandwidth for a density falls as this power of the row count
SCORE_POWER_COUNT = 3  # the kernel's score is multiplied by v^0, v^1 and v^2
POSITION_MARGIN = 1e-9  # keeps a position within the last interval of `GRID`
MASS_OFFSET = 1e-9  # added to the probability of an interval, which is a divisor


def _build_standard_draws() -> Floats:
    """Return fixed normal draws, in a set that negation and mirroring each map to itself."""
    draws = np.random.default_rng(0).standard_normal((BASE_DRAW_COUNT, 2 * len(FREQUENCIES)))
    # Mirroring keeps the coefficients of the cosines, and negates those of the sines.
    draws = np.vstack([draws, draws * np.repeat([1, -1], len(FREQUENCIES))])
    return np.vstack([draws, -draws])


STANDARD_DRAWS = _build_standard_draws()


class ShiftEstimate(NamedTuple):
    """The true mode minus the fitted one, and its standard error, in units of the scale."""

    shift: float
    standard_error: float


class MisfitLoadings(NamedTuple):
    """Each row's misfit, as a multiple ``(asymmetry + offset) / amplitude`` of the pooled one.

    Pearson's family describes a symmetric peak better than a skewed one, so the misfit is taken to
    grow with the fitted asymmetry, and to be mirrored where that changes sign.
    """

    offset: float
    amplitude: float

    @classmethod
    def from_rows(cls, rows: RowEvaluation) -> MisfitLoadings:
        """Return loadings whose mean, weighted by their absolute values, is 1."""
        asymmetry = np.broadcast_to(rows.asymmetry, rows.weights.shape)
        offset = float(np.copysign(CONTROL.misfit_sd, rows.latent_weights @ asymmetry))
        magnitudes = np.abs(asymmetry + offset)
        amplitude = float(np.average(magnitudes, weights=rows.latent_weights * magnitudes))
        return cls(offset=offset, amplitude=amplitude)

    def evaluate_rows(self, rows: RowEvaluation) -> Floats:
        """Return the loading of each row."""
        return np.broadcast_to((rows.asymmetry + self.offset) / self.amplitude, rows.weights.shape)


class ModeCorrection(NamedTuple):
    """The correction of the mode at a row is its loading times `estimate`."""

    loadings: MisfitLoadings
    estimate: ShiftEstimate

    def compute_shifts(self, rows: RowEvaluation) -> Floats:
        """Return each row's correction, in units of its scale."""
        return self.estimate.shift * self.loadings.evaluate_rows(rows)


class PooledDensity(NamedTuple):
    """The fitted density of the standardized residuals, averaged over the rows by their loadings.

    Attributes
    ----------
    mass, score_mass
        The probability of each cell of `GRID`, and its product with each parameter's score.
    information
        The Fisher information of a common change in each parameter.
    link_slope
        The slope of the log density at the mode, which the link's Jacobian cancels.
    """

    mass: Floats
    score_mass: Floats
    information: Floats
    link_slope: float

    @classmethod
    def from_rows(cls, rows: RowEvaluation, loadings: Floats) -> PooledDensity:
        """Average over the rows, each mirrored if its loading is negative."""
        signs = np.copysign(1.0, loadings if rows.asymmetry.size > 1 else loadings[:1])
        weights = rows.latent_weights * np.abs(loadings)
        mirrored_shape = rows.distribution.shape.with_mirrored_rows(signs)
        shapes, group_indices = mirrored_shape.group_rows(INFORMATION_RESOLUTION, weights)
        distribution = ConditionalDistribution(shapes)
        group_weights = np.bincount(np.broadcast_to(group_indices, weights.shape), weights)
        group_weights /= group_weights.sum()
        evaluation = distribution.evaluate_residuals(np.tile(GRID, (len(group_weights), 1)))
        mass = evaluation.density * CELL_WIDTHS * group_weights[:, None]
        background_weight = distribution.weight[:, 0]
        component_weights = group_weights * np.array([1 - background_weight, background_weight])
        link_slopes = np.broadcast_to(shapes.link_slope[:, 0], group_weights.shape)
        return cls(
            mass=mass.sum(axis=0),
            score_mass=(evaluation.scores * mass).sum(axis=1),
            information=np.tensordot(
                component_weights, distribution.compute_component_information(), axes=2
            ),
            link_slope=float(np.average(link_slopes, weights=mass[:, MODE_INDEX])),
        )


class Corrector(NamedTuple):
    """Estimates the correction of a fit, or of its bootstrap replicates.

    Attributes
    ----------
    loss
        The modal kernel and the widest bandwidth, in units of the scale.
    row_count
        The effective number of independent rows.
    rounding
        The response's rounding step, in units of the scale.
    """

    loss: ModalLoss
    row_count: float
    rounding: float

    def correct_mode(
        self, state: FitState, rows: RowEvaluation, source: ChunkSource
    ) -> ModeCorrection:
        """Return the correction of the mode.

        Parameters
        ----------
        state
            The likelihood's fit.
        rows
            Its evaluation at the stored rows, from which the fitted density is pooled.
        source
            All rows. Their residuals are binned in one pass.
        """
        loadings = MisfitLoadings.from_rows(rows)
        if self.rounding > 1:  # an exact fit, whose residuals show no shape
            return ModeCorrection(loadings, ShiftEstimate(shift=0.0, standard_error=0.0))
        row_loadings = loadings.evaluate_rows(rows)
        pooled = PooledDensity.from_rows(rows, row_loadings)
        histogram, resolved = source.sum_over_chunks(
            partial(_bin_residuals, state, loadings, pooled.mass)
        )
        histogram, resolved_share = _rescale_to_resolved_rows(histogram, resolved, pooled.mass)
        # Weighting by the loadings leaves fewer effective rows.
        row_count = (
            self.row_count * resolved_share * float(rows.latent_weights @ np.abs(row_loadings))
        )
        prior_precision = np.zeros(len(Parameter))  # the priors of the mode and the scale are flat
        prior_precision[Parameter.SKEW :] = np.power(CONTROL.shape_prior_sd, -2.0) / row_count
        inverse_information = np.linalg.pinv(
            pooled.information + np.diag(prior_precision), hermitian=True
        )
        # The smallest bandwidth falls at the best rate for a density, but must span the rounding.
        min_bandwidth = max(row_count**BANDWIDTH_EXPONENT, self.rounding / GAUSSIAN.sd)
        skewed = _average_over_misfit(
            pooled=pooled,
            histogram=histogram,
            moments=_tabulate_kernel_moments(self.loss, min_bandwidth),
            inverse_information=inverse_information,
            row_count=row_count,
            median_amplitude=CONTROL.misfit_ratio * loadings.amplitude,
        )
        mode_variance = inverse_information[Parameter.MODE, Parameter.MODE] / row_count
        estimate = _average_with_symmetry(skewed, pooled, histogram, mode_variance, row_count)
        # A peak with a corner is sharper than any window, so part of its bias is never measured.
        error = np.hypot(estimate.standard_error, CONTROL.unresolved_share * estimate.shift)
        return ModeCorrection(loadings, estimate._replace(standard_error=float(error)))


def _bin_residuals(
    state: FitState, loadings: MisfitLoadings, mass: Floats, chunk: Chunk
) -> tuple[Floats, Floats]:
    """Bin the residuals on `GRID`, mirrored and weighted as in `PooledDensity`.

    An interval's weight is distributed in proportion to the pooled `mass`, and a truncated row
    gains the part of `mass` below its entry.

    Returns
    -------
    histogram, resolved : ndarray of shape (GRID_SIZE,)
        The histogram, and its part from the rows that are exact or in finite intervals.
    """
    rows = evaluate_rows(state, chunk)
    row_loadings = loadings.evaluate_rows(rows)
    signs = np.copysign(1.0, row_loadings)
    weights = rows.latent_weights * np.abs(row_loadings)
    if not isinstance(rows, IntervalEvaluation):
        histogram = _bin_points(signs * rows.residuals, weights)
        return histogram, histogram
    is_exact = rows.intervals.is_exact
    is_finite = np.isfinite(rows.intervals.bounds).all(axis=0)
    resolved = _bin_points(signs * rows.bounds[0], weights * is_exact)
    resolved += _bin_intervals(signs * rows.bounds, weights * (is_finite & ~is_exact), mass)
    histogram = resolved + _bin_intervals(signs * rows.bounds, weights * ~is_finite, mass)
    if rows.intervals.truncation is not None:
        observable = signs * np.array([rows.truncation[1], np.full(len(signs), np.inf)])
        histogram += weights.sum() * mass - _bin_intervals(observable, weights, mass)
    return histogram, resolved


def _bin_points(points: Floats, weights: Floats) -> Floats:
    """Return the linearly binned histogram of `points` on `GRID`."""
    index, fraction = locate_on_grid(points)
    return _bin_linearly(index, fraction, weights)


def _bin_linearly(index: Ints, fraction: Floats, weights: Floats) -> Floats:
    """Give the share `fraction` of each weight to node ``index + 1``, and the rest to `index`."""
    upper_mass = np.bincount(index, weights * fraction, GRID_SIZE)
    return np.bincount(index, weights, GRID_SIZE) - upper_mass + np.roll(upper_mass, 1)


def _bin_intervals(ends: Floats, weights: Floats, mass: Floats) -> Floats:
    """Return the histogram in which each weight follows `mass` between its two `ends`."""
    index, fraction = locate_on_grid(np.sort(ends, axis=0))
    # Cell j runs from j to j + 1, and has its node in the middle.
    positions = (index + fraction + 0.5).clip(0, GRID_SIZE - 1 - POSITION_MARGIN)
    lower_levels, upper_levels = np.interp(
        positions, np.arange(GRID_SIZE + 1), np.r_[0, mass.cumsum()]
    )
    ratios = weights / (upper_levels - lower_levels + MASS_OFFSET)
    # Each interval adds its ratio to a running sum at its start, and removes it at its stop.
    starts, stops = (_bin_linearly(end.astype(np.intp), end % 1, ratios) for end in positions)
    return mass * (starts - stops).cumsum()


def _rescale_to_resolved_rows(
    histogram: Floats, resolved: Floats, mass: Floats
) -> tuple[Floats, float]:
    """Return the normalized histogram, and the share of the peak's rows that are resolved.

    Imputed rows agree with the fitted `mass`, so the departure from it is divided by that share.
    """
    window = GAUSSIAN.phi(GRID)
    share = (window @ resolved) / (window @ histogram + TINY)
    share = float(np.clip(share, MIN_RESOLVED_SHARE, 1.0))
    histogram = histogram / histogram.sum()
    return (mass + (histogram - mass) / share).clip(0), share


def _tabulate_kernel_moments(loss: ModalLoss, min_bandwidth: float) -> Floats:
    """Return the kernel, its score, and the score times v and v^2, as rows of values on `GRID`.

    v is the residual over the bandwidth, which is halved while it exceeds `min_bandwidth`.
    """
    functions: list[Floats] = []
    bandwidth = min(loss.scale, GRID[-1])
    while not functions or bandwidth > min_bandwidth:
        scaled_grid = scale_residuals(GRID, bandwidth)
        score = loss.kernel.compute_score(scaled_grid)
        functions.append(loss.kernel.phi(scaled_grid))
        functions += [score * scaled_grid**power for power in range(SCORE_POWER_COUNT)]
        bandwidth /= 2
    return np.array(functions)


def _build_misfit_basis(mass: Floats) -> Floats:
    """Return Fourier features of a Matérn-3/2 process of unit variance, in the normal score.

    The result has the shape (features, GRID_SIZE), and each feature has mean 0 under `mass`.
    """
    probabilities = (mass.cumsum() - mass / 2) / mass.sum()
    normal_scores = ndtri(probabilities).clip(-MAX_NORMAL_SCORE, MAX_NORMAL_SCORE)
    phases = np.outer(FREQUENCIES, normal_scores - normal_scores[MODE_INDEX])
    spectrum = 1 / (1 + (CONTROL.misfit_lengthscale * FREQUENCIES) ** 2)
    amplitudes = spectrum[:, None] / np.linalg.norm(spectrum)
    basis = np.vstack([amplitudes * np.cos(phases), amplitudes * np.sin(phases)])
    return basis - (basis @ mass)[:, None]


def _average_over_misfit(
    pooled: PooledDensity,
    histogram: Floats,
    moments: Floats,
    inverse_information: Floats,
    row_count: float,
    median_amplitude: float,
) -> ShiftEstimate:
    """Return the posterior mean and standard deviation of the true density's mode.

    The observed moments are linear in the misfit's coefficients, with normal noise. So at each
    amplitude of the prior the coefficients have a normal posterior, from which `STANDARD_DRAWS`
    give densities. Their modes are averaged, with the amplitudes' posterior probabilities.

    Parameters
    ----------
    pooled, histogram
        The fitted and the observed probabilities of the cells of `GRID`.
    moments : ndarray of shape (moments, GRID_SIZE)
        The functions whose means are the data.
    inverse_information : ndarray of shape (len(Parameter), len(Parameter))
        The inverse of one row's Fisher information, with its share of the prior's precision.
    row_count
        The effective number of rows.
    median_amplitude
        The median of the lognormal prior on the misfit's standard deviation.
    """
    mass = pooled.mass
    discrepancy = moments @ (histogram - mass)
    moments = moments - (moments @ mass)[:, None]
    # The fit absorbs the part of a moment, or of a misfit, that its own scores span.
    moment_scores = moments @ pooled.score_mass.T
    absorbed_covariance = moment_scores @ inverse_information @ moment_scores.T
    covariance = moments * mass @ moments.T - absorbed_covariance
    variances, axes = np.linalg.eigh(covariance)
    is_informative = variances > RANK_TOLERANCE * max(variances[-1], RANK_TOLERANCE)
    whitening = (axes[:, is_informative] * np.sqrt(row_count / variances[is_informative])).T
    basis = _build_misfit_basis(mass)
    absorbed = inverse_information @ (pooled.score_mass @ basis.T)
    mass_changes = basis * mass - absorbed.T @ pooled.score_mass
    # In these singular vectors, the whitened moments are independent.
    moment_axes, singular_values, feature_axes = np.linalg.svd(
        whitening @ (moments @ mass_changes.T), full_matrices=False
    )
    discrepancy = whitening @ discrepancy @ moment_axes

    amplitudes = median_amplitude * np.exp(LOG_AMPLITUDES)[:, None]
    marginal_variances = 1 + (amplitudes * singular_values) ** 2
    deviance = (discrepancy**2 / marginal_variances + np.log(marginal_variances)).sum(axis=1)
    amplitude_weights = softmax(-(LOG_AMPLITUDES**2 + deviance) / 2)

    # Axes of `coefficients`: amplitude, draw, feature.
    means = amplitudes**2 * singular_values * discrepancy / marginal_variances @ feature_axes
    shrinkage = (1 - marginal_variances**-0.5)[:, None]
    explained = (STANDARD_DRAWS @ feature_axes.T) * shrinkage @ feature_axes
    coefficients = means[:, None] + amplitudes[:, None] * (STANDARD_DRAWS - explained)
    points = GRID[SEARCH_INDICES]
    to_density = np.exp(-pooled.link_slope * points) / CELL_WIDTHS[SEARCH_INDICES]
    densities = (mass[SEARCH_INDICES] + coefficients @ mass_changes[:, SEARCH_INDICES]) * to_density
    modes = points[densities.argmax(axis=2)]
    shift = float(amplitude_weights @ modes.mean(axis=1))
    variance = float(amplitude_weights @ ((modes - shift) ** 2).mean(axis=1))
    return ShiftEstimate(shift=shift, standard_error=np.sqrt(variance))


def _average_with_symmetry(
    skewed: ShiftEstimate,
    pooled: PooledDensity,
    histogram: Floats,
    mode_variance: float,
    row_count: float,
) -> ShiftEstimate:
    """Average with the kernel estimate, which is unbiased and efficient at a symmetric peak.

    The evidence against symmetry is the larger of two squared z statistics: for the kernel's third
    moment, and for the difference between the two estimates. This is equation (5) of
    docs/method.md.

    Parameters
    ----------
    skewed
        The estimate that does not assume symmetry, from `_average_over_misfit`.
    mode_variance
        The sampling variance of the likelihood's mode.
    pooled, histogram, row_count
        As in `_average_over_misfit`.
    """
    bandwidth = CONTROL.bandwidth_ratio
    jacobian = compute_jacobian_factor(pooled.link_slope, GRID)
    kernel_mode = 0.0
    for _ in range(MEAN_SHIFT_STEPS):
        scaled_grid = scale_residuals(GRID - kernel_mode, bandwidth)
        window = GAUSSIAN.phi(scaled_grid) * jacobian
        kernel_mode += bandwidth * (histogram * window) @ scaled_grid / (histogram @ window + TINY)
    score = scaled_grid * window
    # The window is proportional to exp(-v^2); `slope` is the mean derivative of v times it.
    slope = histogram @ ((1 - 2 * scaled_grid**2) * window)
    if not slope > 0 or abs(kernel_mode) > GRID[SEARCH_INDICES[-1]]:  # no maximum within the peak
        return skewed
    # The same for v^3, to remove from the third moment the effect of estimating the location.
    third_slope = histogram @ ((3 - 2 * scaled_grid**2) * scaled_grid**2 * window)
    third_moment = score * (scaled_grid**2 - third_slope / slope)
    kernel_variance = (bandwidth / slope) ** 2 * (histogram @ score**2) / row_count
    difference = skewed.shift - kernel_mode
    difference_variance = abs(mode_variance - kernel_variance) + skewed.standard_error**2
    statistic = max(
        row_count * (histogram @ third_moment) ** 2 / (histogram @ third_moment**2 + TINY),
        difference**2 / (difference_variance + TINY),
    )
    skewed_probability = float(expit(statistic / 2 - np.log(CONTROL.symmetry_odds)))
    variance = skewed.standard_error**2 + (1 - skewed_probability) * difference**2
    return ShiftEstimate(
        shift=kernel_mode + skewed_probability * difference,
        standard_error=np.sqrt(skewed_probability * variance),
    )
