"""How the response is observed: its support before the fit, and what the fitted curve adds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymode.arrays import Floats, compute_weighted_quantiles
from pymode.control import CONTROL
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.sample import Sample
from pymode.data.setup import FitSetup
from pymode.data.support import MAX_LISTED_VALUES, find_lattice, find_support, is_declared_discrete
from pymode.distribution.support import MAX_ADJACENT_DISTANCE, Lattice, Support
from pymode.estimation.initialization import is_exact_relation
from pymode.estimation.kernel_fit.candidate import PEAK_ROWS, Candidate
from pymode.estimation.value_adjustment import fit_value_adjustments, select_adjusted_values
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.noise.band import Band
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.outcomes import CurveRows
from pymode.options import Options

DISCRETENESS_ROWS = 500  # enough to estimate a median probability to within about 5%


def choose_support(setup: FitSetup, options: Options, branch: Candidate) -> Support:
    """Return the support. It is rounded if its step is coarse relative to the peak of `branch`."""
    data = setup.data
    rows = setup.row_selection
    is_discrete = is_declared_discrete(data, options)
    exact_indices = rows.likelihood_order[data.bounds.is_exact[rows.likelihood_order]]
    lattice = None
    is_deterministic = not is_discrete and is_exact_relation(branch, setup.sample.rounding_step)
    if len(exact_indices) and not is_deterministic:
        lattice = find_lattice(data.response[exact_indices], is_required=is_discrete)
    if is_discrete and lattice is None:
        raise ValueError(
            f'response_type="discrete" needs evenly spaced values, or at most {MAX_LISTED_VALUES} '
            f"distinct ones, and {data.design.formula.response} has neither. Round it."
        )
    is_coarse = (
        lattice is not None and _measure_rounding(lattice, branch) > CONTROL.max_exact_rounding_step
    )
    return find_support(
        data=data,
        options=options,
        row_indices=rows.likelihood_order,
        weights=rows.likelihood_weights,
        inflated=rows.point_masses,
        lattice=lattice,
        is_rounded=is_discrete or is_coarse,
    )


def _measure_rounding(lattice: Lattice, branch: Candidate) -> float:
    """Return the mean ratio of the lattice's step to the peak scale, each ratio capped at 1."""
    sample = branch.design_cache.sample
    units = sample.units
    slopes = units.link.differentiate_inverse(
        units.to_linear_predictor(branch.working.fitted, sample.frame)
    )
    peak_scales = units.scale * branch.peak.scale * branch.scale_fit.relative_scale * slopes
    return float(sample.weights @ np.minimum(lattice.step / peak_scales, 1.0))


def is_binary(support: Support) -> bool:
    """Return whether the response has two values, which leave the latent scale unidentified."""
    if not (support.lattice and support.is_rounded):
        return False
    positions = support.lattice.get_positions(np.array([support.floor, support.cap]))
    return bool(np.ptp(positions) < MAX_ADJACENT_DISTANCE)


def finalize_outcomes(
    outcomes: OutcomeModel,
    terms: DistributionTerms,
    setup: FitSetup,
    curve: Callable[[ModelFrame], Floats],
    options: Options,
    design_effect: float,
) -> OutcomeModel:
    """Return `outcomes` with the fields that depend on the final curve.

    These are the ranges beyond which rows are censored, whether the response is discrete, and if
    so the adjustment of each value.

    Parameters
    ----------
    terms, setup, options
        The terms of the distribution's parameters, and the inputs and options of the fit.
    curve
        Returns the fitted mode at some rows, on the standardized response.
    design_effect
        The factor by which dependence between rows inflates variances.
    """
    data = setup.data
    design = data.design
    outcomes = replace(
        outcomes,
        has_scale_inputs=set(design.spread_inputs) <= set(design.inputs),
        has_shape_inputs=set(design.skew_inputs) <= set(design.inputs),
    )
    support = outcomes.support
    may_be_discrete = support.is_rounded and options.response_type != "continuous"
    if not (may_be_discrete or data.is_censorable):
        return outcomes
    # Rows that were screened for their leverage count here, since no value is an outlier.
    sample = setup.sample.with_weights(
        setup.row_selection.likelihood_weights, setup.row_selection.likelihood_order
    )
    sample = sample.take_subsample(PEAK_ROWS)
    linear = sample.units.to_linear_predictor(curve(sample.frame), sample.frame)
    outcomes = _add_censored_ranges(outcomes, data, sample, linear)
    if not may_be_discrete:
        return outcomes
    sample = replace(sample, response=linear)  # so that a subsample has its own linear predictor
    discrete = replace(outcomes, support=support._replace(is_discrete=True))
    if not support.is_discrete and (
        _compute_median_mode_probability(discrete, sample) <= CONTROL.min_discrete_probability
    ):
        return outcomes
    if not data.bounds.is_exact.all() or data.bounds.entry is not None:
        return discrete
    response = discrete.support.to_observed(data.response[sample.row_indices])
    values = select_adjusted_values(response, sample.weights)
    discrete = replace(discrete, adjusted_values=tuple(values.tolist()))
    adjustments = fit_value_adjustments(
        sample=sample,
        model=terms.value_model,
        classes=np.where(np.isin(response, values), np.searchsorted(values, response), len(values)),
        probabilities=discrete.build_distribution(_create_rows(sample)).pmf(values[:, None]),
        design_effect=design_effect,
    )
    return replace(discrete, adjustments=adjustments)


def _compute_median_mode_probability(discrete: OutcomeModel, sample: Sample) -> float:
    """Return the median probability of the likeliest value; `sample` is as in `_create_rows`."""
    subsample = sample.take(sample.select_subsample_indices(DISCRETENESS_ROWS))
    rows = _create_rows(subsample)
    zero_width_band = Band(fit=rows.linear, lower=rows.linear, upper=rows.linear)
    mode = discrete.select_mode(rows, zero_width_band, critical=0.0).fit
    probabilities = discrete.build_distribution(rows).pmf(mode)
    return float(compute_weighted_quantiles(probabilities, subsample.weights, [0.5])[0])


def _create_rows(sample: Sample) -> CurveRows:
    """Return rows without errors, from a sample whose `response` is the linear predictor."""
    zeros = np.zeros(len(sample))
    return CurveRows(
        frame=sample.frame, linear=sample.response, standard_error=zeros, unseen_sd=zeros
    )


def _add_censored_ranges(
    outcomes: OutcomeModel, data: Dataset, sample: Sample, linear: Floats
) -> OutcomeModel:
    """Return `outcomes` with its `residual_range` and `follow_up`."""
    bounds = data.bounds.take(sample.row_indices)
    is_left_censored = np.isinf(bounds.lower)
    is_right_censored = np.isinf(bounds.upper)
    # If every row is censored, as in current status data, the inspection times give the ranges.
    is_resolved = ~bounds.is_one_sided | bounds.is_one_sided.all()
    link_response = outcomes.link(data.response[sample.row_indices])
    residuals = (link_response - linear) / outcomes.scale.compute_scale(sample.frame)
    minimum = float(residuals[is_resolved].min())
    maximum = float(residuals[is_resolved].max())
    return replace(
        outcomes,
        residual_range=(
            minimum if (residuals[is_left_censored] <= minimum).any() else -np.inf,
            maximum if (residuals[is_right_censored] >= maximum).any() else np.inf,
        ),
        follow_up=(
            float(link_response[is_resolved].min()) if is_left_censored.any() else -np.inf,
            float(link_response[is_resolved].max()) if is_right_censored.any() else np.inf,
        ),
    )
