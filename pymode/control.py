"""The statistical constants of the default estimator.

docs/method.md and docs/smooths.md define each, and `benchmarks/ablation.py` measures its effect.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Control:
    """The constants, by the part of the method that uses them.

    A length along a predictor is a fraction of its range. One on the response is in units of the
    peak scale, unless stated otherwise. Tuples follow the order of
    `pymode.distribution.conditional.Parameter`.

    Attributes
    ----------
    rank_share
        The largest weight of a predictor's smoothed rank, in the mixture with its value on which a
        smooth term is stationary.
    max_gap_ratio
        The widest gap between a predictor's values, over the range of its central 80%. A wider gap
        is shrunk to this.
    max_knots, max_auxiliary_knots
        The most knots of a spline in the mode, and in the auxiliary models such as the scale's.
    lengthscale_prior_median, log_lengthscale_prior_sd
        The lognormal prior on the lengthscale of a spline or a periodic term.
    amplitude_cosine_count
        The number of cosines in the log of a spline's amplitude, which is its local roughness.
    log_amplitude_prior_sd
        The prior standard deviation of that log amplitude.
    amplitude_penalty_weight
        The log prior loses this times the log norm of the cosines' coefficients, so the amplitude
        is constant unless the data show otherwise.
    boundary_margin
        The extension of a spline's cosine basis past each end of the range, which avoids imposing
        a boundary condition there.
    max_undamped_gap
        Within a wider gap between rows, a spline's roughness is multiplied by this over the gap.
    spacing_damping_power
        A spline's roughness is divided by the knot spacing to this power, which limits overshoot
        where rows are sparse.
    linear_trend_scale
        The prior scale of a stationary kernel's linear component, over that of the kernel itself.
    min_gain
        The gain in log marginal likelihood under which a term is shrunk towards 0. Its penalty
        weight is multiplied by ``1 + (min_gain / gain)^4``.
    max_edf_share
        The largest edf of a term, for each residual degree of freedom.
    min_rows_per_scale_column
        The rows needed for each level, slope or cell of a default term of the scale or shape.
    max_scale_smooths
        With more numeric predictors than this, each enters the scale and shape linearly.
    shape_rank
        The number of columns of a smooth term in the shape, for each of its predictors.
    edge_softness
        The e in ``(Q + hypot(Q, e)) / 2``, the smoothed positive part of Pearson's quadratic Q. It
        gives the peak unbounded support.
    max_peak_shift
        The soft limit on the distance from the peak component's maximum to the response's mode.
    min_background_scale
        The lower bound on the scale of the background component.
    min_rounding_step
        The least rounding step of a model with a smooth term, over the response's scale.
    shape_prior_mean, shape_prior_sd
        The normal priors on the intercepts of the skew, the background's logit weight, its
        location, the tail, and the background's log scale.
    shape_term_max_sd
        The largest prior standard deviation of a term's effect on the first three of those.
    bandwidth_ratio
        The default bandwidth of the modal kernel.
    min_branch_height
        A branch is fitted if its held-out peak density is at least this fraction of the highest.
    min_branch_share
        The fraction of the rows at which two branches must differ to be distinct, or at which a
        fit's peak must be its higher mode. Also the least weight of a background that is predicted.
    tie_ratio
        Two densities are tied if their ratio is under this.
    leverage_distance
        The distance, in robust standard deviations, beyond which a high-leverage row has no weight.
    max_exact_rounding_step
        If the response's rounding step is larger, each row is treated as an interval.
    min_point_mass_ratio
        A value is a point mass if it has this many times the rows of its neighbouring values.
    min_discrete_probability
        A response is discrete if its likeliest value's median probability over rows exceeds this.
    misfit_sd
        The constant that is added to each row's asymmetry to scale its misfit, the relative error
        of the fitted density; see equation (4) of docs/method.md.
    misfit_ratio
        The prior median of the misfit's amplitude, over that asymmetry.
    misfit_lengthscale
        The lengthscale of the misfit's Matérn-3/2 prior, in normal scores of the residual.
    unresolved_share
        The fraction of the mode's correction that is added in quadrature to its standard error,
        since no bandwidth resolves a peak with a corner.
    symmetry_odds
        The prior odds that the peak is symmetric.
    undersmoothing
        The prior variance of the mode's terms in intervals, over the tuned prior variance.
    wide_prior_sd
        The least prior standard deviation of a term's effect on the log scale, the skew and the
        background's logit weight, in the wide prior that estimates their smoothing bias.
    """

    # Smooth terms
    rank_share: float = 0.4
    max_gap_ratio: float = 10.0
    max_knots: int = 160
    max_auxiliary_knots: int = 30
    lengthscale_prior_median: float = 0.12
    log_lengthscale_prior_sd: float = 1.0
    amplitude_cosine_count: int = 8
    log_amplitude_prior_sd: float = 2.0
    amplitude_penalty_weight: float = 2.0
    boundary_margin: float = 0.1
    max_undamped_gap: float = 0.05
    spacing_damping_power: float = 0.5
    linear_trend_scale: float = 2.0
    min_gain: float = 1.5
    max_edf_share: float = 0.4

    # Terms of the scale and shape
    min_rows_per_scale_column: float = 20.0
    max_scale_smooths: int = 8
    shape_rank: int = 6

    # The distribution
    edge_softness: float = 0.1
    max_peak_shift: float = 3.0
    min_background_scale: float = 0.5
    min_rounding_step: float = 5e-4
    shape_prior_mean: tuple[float, ...] = (0.0, -4.5, 0.0, 0.0, 1.5)
    shape_prior_sd: tuple[float, ...] = (0.6, 2.0, 8.0, 1.0, 0.7)
    shape_term_max_sd: tuple[float, ...] = (0.6, 3.0, 10.0)

    # The choice of branch
    bandwidth_ratio: float = 2.5
    min_branch_height: float = 0.5
    min_branch_share: float = 0.33
    tie_ratio: float = 1.15
    leverage_distance: float = 7.5

    # The response
    max_exact_rounding_step: float = 0.1
    min_point_mass_ratio: float = 3.0
    min_discrete_probability: float = 0.15

    # The correction
    misfit_sd: float = 0.02
    misfit_ratio: float = 0.33
    misfit_lengthscale: float = 0.9
    unresolved_share: float = 0.3
    symmetry_odds: float = 4.0

    # Intervals
    undersmoothing: float = 6.0
    wide_prior_sd: tuple[float, ...] = (0.1, 0.45, 0.3)


CONTROL = Control()
