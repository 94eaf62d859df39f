"""The shortest prediction interval and the density of a new row, under a result of format 5."""

from itertools import product
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, iter_chunks
from pymode.formula.model_frame import ModelFrame
from pymode.io.migrations.format5_calibration import CUT_LEVELS, QUANTILE_COUNT, ResidualCalibration
from pymode.io.migrations.format5_noise import NoiseModel
from pymode.noise.residual_peak import MIN_SCALE_IN_STEPS, find_shortest_interval
from pymode.solver.links import IDENTITY, Link

COVERAGE_BIAS_FACTOR = 0.7

NODES_PER_SIDE = 300  # of the density's grid; also the index of the node at the mode
GRID_MARGIN_BANDWIDTHS = 5
MIN_SPARSITY_WINDOW = 0.02  # half-width, in probability
NEIGHBOR_COUNT = 3
MIN_BANDWIDTH_PER_DISTANCE = 0.03  # distance from the mode
MAX_PEAK_SCALE_PER_BANDWIDTH = 20
MAX_CONTRACTION = 0.2
SCALING_ITERATIONS = 4
MODE_MARGIN = 0.05  # far from the mode, the density is at least this fraction below its maximum


class LegacyPredictiveDistribution(NamedTuple):
    """The distribution of the response at some rows.

    The response is a point mass, or else ``h(linear_predictor + residual_scale * u)``, for the
    inverse link h and a residual u from `calibration`.
    """

    calibration: ResidualCalibration
    noise: NoiseModel
    link: Link
    model_frame: ModelFrame
    linear_predictor: Floats
    residual_scale: Floats

    def compute_shortest_interval(self, alpha: float) -> Floats:
        """Return the shortest interval with probability ``1 - alpha``, of shape (2, rows)."""
        calibration = self.calibration
        sample_size = calibration.effective_sample_size
        # The shortest interval in a sample covers less of the population, by order n^(-2/3).
        bias_constant = COVERAGE_BIAS_FACTOR * (alpha * (1 - alpha)) ** (1 / 3)
        extra_coverage = 1 / sample_size + bias_constant * sample_size ** (-2 / 3)
        if self.noise.point_masses or calibration.cut_models or self.link != IDENTITY:
            return self._search_intervals(alpha, extra_coverage)
        coverage = min(1 - alpha + extra_coverage, 1.0)
        residual_limits = find_shortest_interval(
            calibration.residuals, calibration.weights, coverage
        )
        return self.linear_predictor + np.outer(residual_limits, self.residual_scale)

    def _search_intervals(self, alpha: float, extra_coverage: float) -> Floats:
        """Try each subset of the point masses, with each split of the rest between the tails."""
        calibration = self.calibration
        mass_values = np.array([point_mass.value for point_mass in self.noise.point_masses])
        mass_probabilities = self.noise.compute_point_mass_probabilities(self.model_frame)
        continuous_probability = np.maximum(1 - mass_probabilities.sum(axis=0), 1e-12)
        cut_cdf = calibration.compute_cut_cdf(self.model_frame)
        best = np.outer([-np.inf, np.inf], np.ones(len(self.linear_predictor)))
        subsets = product([False, True], repeat=len(mass_values))
        lower_fractions = np.linspace(0, 1, calibration.tail_split_count)
        for is_included, lower_fraction in product(subsets, lower_fractions):
            included_probability = np.array(is_included) @ mass_probabilities
            # The coverage that the continuous part must supply.
            coverage = (1 - alpha - included_probability) / continuous_probability
            excluded = (1 - coverage - extra_coverage).clip(0, 1)
            levels = np.array([lower_fraction * excluded, 1 - (1 - lower_fraction) * excluded])
            if calibration.cut_models:
                levels = _convert_to_pooled_levels(levels, cut_cdf)
            residuals = calibration.compute_pooled_quantiles(levels)
            limits = self.link.apply_inverse(
                self.linear_predictor + self.residual_scale * residuals
            )
            limits = self.noise.clip_to_support(limits)
            limits[:, coverage <= 0] = np.nan  # the point masses suffice
            for value in mass_values[list(is_included)]:
                limits = np.array([np.fmin(limits[0], value), np.fmax(limits[1], value)])
            is_shorter = limits[1] - limits[0] < best[1] - best[0]
            best = np.where((coverage <= 1) & is_shorter, limits, best)
        return np.where(np.isfinite(best), best, np.nan)

    def compute_density(self, values: Floats) -> Floats:
        """Return the density without the point masses at `values`, of shape (values, rows)."""
        grid = ResidualDensityGrid.from_calibration(self.calibration, self.noise)
        segment_probabilities = np.diff(
            self.calibration.compute_cut_cdf(self.model_frame), axis=0
        ).T
        low, high = self.link.limits
        is_possible = (
            (values == self.noise.clip_to_support(values)) & (low < values) & (values < high)
        )
        linked_values = self.link(values[is_possible])
        row_count = len(self.linear_predictor)
        density = np.zeros((len(values), row_count))
        for chunk in iter_chunks(row_count, len(grid.nodes) + len(values)):
            location = self.linear_predictor[chunk, None]
            scale = self.residual_scale[chunk, None]
            linked_nodes = location + scale * grid.nodes
            jacobian = scale * self.link.differentiate_inverse(linked_nodes)
            response_nodes = self.link.apply_inverse(linked_nodes)
            node_density = grid.match_probabilities(segment_probabilities[chunk]) / jacobian
            node_density = grid.shift_mode_to_zero(node_density)
            is_in_support = response_nodes == self.noise.clip_to_support(response_nodes)
            integral = (node_density * jacobian * is_in_support) @ grid.node_widths
            node_density /= integral[:, None] + 1e-300
            residuals = (linked_values - location) / scale
            density[is_possible, chunk] = grid.interpolate_density(node_density, residuals).T
        mass_probabilities = self.noise.compute_point_mass_probabilities(self.model_frame)
        nan_where_undefined = 0 * self.linear_predictor
        return density * (1 - mass_probabilities.sum(axis=0)) + nan_where_undefined


def _convert_to_pooled_levels(levels: Floats, cut_cdf: Floats) -> Floats:
    """Return the probabilities at which the pooled quantiles equal each row's at `levels`."""
    segment = (levels > cut_cdf[1:-1, None]).sum(axis=0)
    low = np.take_along_axis(cut_cdf, segment, axis=0)
    high = np.take_along_axis(cut_cdf, segment + 1, axis=0)
    return CUT_LEVELS[segment] + (levels - low) / (high - low) * np.diff(CUT_LEVELS)[segment]


class ResidualDensityGrid(NamedTuple):
    """The pooled density of the standardized residual u on a grid, as a sum of components.

    A segment is the range between two adjacent cuts. The components overlap, and each lies mostly
    in one segment.

    Attributes
    ----------
    peak_scale
        The half-width of the density's peak, which sets the spacing of `nodes`.
    nodes, node_widths : ndarray of shape (nodes,)
        Values of u that are equally spaced in ``arcsinh(u / peak_scale)``, and their spacing.
    components : ndarray of shape (segments, nodes)
        The density of each component.
    component_masses : ndarray of shape (segments, segments)
        The integral of each component (row) over each segment (column).
    """

    peak_scale: float
    nodes: Floats
    node_widths: Floats
    components: Floats
    component_masses: Floats

    @classmethod
    def from_calibration(
        cls, calibration: ResidualCalibration, noise: NoiseModel
    ) -> ResidualDensityGrid:
        """Estimate the density by a Gaussian kernel at each of `QUANTILE_COUNT` quantiles."""
        levels = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
        quantiles = calibration.compute_pooled_quantiles(levels)
        peak_scale, bandwidths = _select_bandwidths(calibration, noise, levels, quantiles)
        max_distance = (np.abs(quantiles) + GRID_MARGIN_BANDWIDTHS * bandwidths).max()
        extent = np.arcsinh(max_distance / peak_scale)
        nodes = peak_scale * np.sinh(np.linspace(-extent, extent, 2 * NODES_PER_SIDE + 1))
        node_widths = np.gradient(nodes)

        def estimate_pdf_and_cdf(centers: Floats) -> tuple[Floats, Floats]:
            kernels = np.exp(-0.5 * ((nodes[:, None] - centers) / bandwidths) ** 2) / bandwidths
            pdf = kernels.sum(axis=1)
            pdf /= pdf @ node_widths
            return pdf, np.cumsum(pdf * node_widths) - pdf * node_widths / 2

        # A kernel widens the distribution, so first contract the centers by as much (Jones 1991).
        reference_levels = CUT_LEVELS[[2, 4, -3]]  # 0.07, 0.5 and 0.93
        low, median, high = calibration.compute_pooled_quantiles(reference_levels)
        _, widened_cdf = estimate_pdf_and_cdf(quantiles)
        widened_range = np.ptp(np.interp(reference_levels, widened_cdf, nodes))
        contraction = np.clip(1 - (high - low) / widened_range, 0, MAX_CONTRACTION)
        deviations = (quantiles - median).clip(low - high, high - low)
        pooled_pdf, pooled_cdf = estimate_pdf_and_cdf(quantiles - contraction * deviations)

        # Hat functions of the cumulative probability divide the density among the components.
        segment_midpoints = (CUT_LEVELS[1:] + CUT_LEVELS[:-1]) / 2
        indicators = np.eye(len(segment_midpoints))
        hats = np.array([np.interp(pooled_cdf, segment_midpoints, row) for row in indicators])
        components = hats * pooled_pdf
        node_segments = np.searchsorted(CUT_LEVELS[1:-1], pooled_cdf)
        return cls(
            peak_scale=peak_scale,
            nodes=nodes,
            node_widths=node_widths,
            components=components,
            component_masses=(components * node_widths) @ indicators[node_segments],
        )

    def match_probabilities(self, segment_probabilities: Floats) -> Floats:
        """Return densities (rows, nodes) with the given probabilities (rows, segments).

        The weights of the components are found by iterative scaling.
        """
        weights = np.ones_like(segment_probabilities)
        for _ in range(SCALING_ITERATIONS):
            weights *= segment_probabilities / (weights @ self.component_masses + 1e-6)
        return weights @ self.components

    def shift_mode_to_zero(self, density: Floats) -> Floats:
        """Tilt each density to peak at u = 0: the fit locates the mode better than a kernel."""
        center = NODES_PER_SIDE
        proximity = np.exp(-0.5 * (self.nodes / self.peak_scale) ** 2)
        density = density + 1e-300
        log_left, log_right = np.log(density[:, [center - 1, center + 1]]).T
        log_slope = (log_right - log_left) / (2 * self.node_widths[center])
        log_slope = log_slope.clip(-2 / self.peak_scale, 2 / self.peak_scale)
        density = density * np.exp(-log_slope[:, None] * self.nodes * proximity)
        return np.minimum(density, density[:, [center]] * (1 - MODE_MARGIN * (1 - proximity)))

    def interpolate_density(self, density: Floats, residuals: Floats) -> Floats:
        """Interpolate each row of `density` at that row of `residuals`, with 0 beyond the grid."""
        positions = np.interp(np.nan_to_num(residuals), self.nodes, np.arange(len(self.nodes)))
        left_indices = positions.astype(np.intp).clip(0, 2 * NODES_PER_SIDE - 1)
        left = np.take_along_axis(density, left_indices, axis=1)
        right = np.take_along_axis(density, left_indices + 1, axis=1)
        is_on_grid = np.abs(residuals) < self.nodes[-1]
        return (left + (positions - left_indices) * (right - left)) * is_on_grid


def _select_bandwidths(
    calibration: ResidualCalibration, noise: NoiseModel, levels: Floats, quantiles: Floats
) -> tuple[float, Floats]:
    """Return the peak scale, and Abramson's (1982) adaptive bandwidth at each of `quantiles`."""
    sample_size = calibration.effective_sample_size

    def estimate_sparsity(half_window: float) -> Floats:
        """Return the slope of the quantile function, which is the reciprocal of the density."""
        window = np.clip([levels - half_window, levels + half_window], 0, 1)
        return np.ptp(calibration.compute_pooled_quantiles(window), axis=0) / np.ptp(window, axis=0)

    sparsity = estimate_sparsity(max(MIN_SPARSITY_WINDOW, 1 / np.sqrt(sample_size))) + 1e-300
    peak_scale = max(noise.peak_scale, sparsity.min() / np.sqrt(2 * np.pi))
    relative_sparsity = sparsity / np.maximum(sparsity.min(), peak_scale)
    adaptive = peak_scale * sample_size**-0.2 * np.sqrt(relative_sparsity)
    # The kernel of an isolated residual reaches to its neighbors.
    neighbor_window = NEIGHBOR_COUNT / min(sample_size, QUANTILE_COUNT)
    neighbor_distance = estimate_sparsity(neighbor_window) * neighbor_window / 2
    bandwidths = np.maximum.reduce(
        [adaptive, neighbor_distance, MIN_BANDWIDTH_PER_DISTANCE * np.abs(quantiles)]
    )
    min_bandwidth = max(
        MIN_SCALE_IN_STEPS * noise.rounding_step, peak_scale / MAX_PEAK_SCALE_PER_BANDWIDTH
    )
    return peak_scale, np.maximum(bandwidths, min_bandwidth)
