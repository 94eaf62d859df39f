"""The statistical constants of the kernel fit. docs/kernel-fit.md gives the formulas."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelControl:
    """Constants of the search, the bandwidth rules and the intervals.

    Distances on the response are multiples of the peak scale, the half-width of the noise's peak.

    Attributes
    ----------
    initial_rows_per_df
        The number of rows for each degree of freedom of the first median fit.
    max_scale_ratio
        The largest ratio of a row's scale to the geometric mean, and of that mean to a row's scale.
    pilot_rounds
        The number of rounds that alternate between the median fit and its tuning.
    max_search_rounds
        The maximum number of rounds that update the scale, bandwidth, smoothness and coefficients.
    max_annealed_fits
        The maximum number of annealed fits that are compared with the best fit so far.
    min_bandwidth_ratio, max_bandwidth_ratio
        The range of the bandwidth.
    max_mode_shift
        The maximum distance from the peak to the mode of the smoothed density.
    max_secondary_height
        The maximum height to which smoothing may raise a secondary mode, relative to the peak.
    finite_sample_coefficient
        The coefficient of the second-order term in the variance at a narrow bandwidth.
    min_branch_distance
        The distance beyond which two fits count as different at a row.
    moment_condition_count
        The number of moment conditions that locate the noise's mode for the bandwidth rules.
    undersmoothing
        The ratio of the prior variance that intervals use to the tuned prior variance.
    """

    # The search
    initial_rows_per_df: float = 20.0
    max_scale_ratio: float = 1000.0
    pilot_rounds: int = 6
    max_search_rounds: int = 5
    max_annealed_fits: int = 2
    min_branch_distance: float = 1.5

    # The bandwidth
    min_bandwidth_ratio: float = 1.4
    max_bandwidth_ratio: float = 5.0
    max_mode_shift: float = 0.9
    max_secondary_height: float = 0.75
    finite_sample_coefficient: float = 4.0
    moment_condition_count: int = 6

    # Intervals
    undersmoothing: float = 3.0


KERNEL_CONTROL = KernelControl()
