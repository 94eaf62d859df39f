"""The notes under a summary: warnings about the fit, and how to interpret it."""

from collections.abc import Iterator

import numpy as np

from pymode.arrays import compute_weighted_quantiles
from pymode.data.censoring import Censoring
from pymode.dependence.sampling import Clustered, Serial
from pymode.formula.data_source import MAX_CLUSTERS
from pymode.formula.dataset import Dataset
from pymode.inference.fitted import FittedModel
from pymode.inference.row_diagnostics import compute_robustness_weights
from pymode.noise.residual_peak import ResidualPeak, find_secondary_peak
from pymode.results.labels import format_link_suffix
from pymode.results.residual_modes import ResidualSample, find_second_branch, sample_residuals
from pymode.solver.links import LINKS

# The thresholds at which notes appear.
SECONDARY_MODE_HEIGHT = 0.5  # relative to the height of the fitted peak
MIN_ACTIVE_WEIGHT = 0.1  # a row is active if its robustness weight is larger
MIN_ACTIVE_ROWS_PER_DF = 3
MIN_PEAK_ROWS = 40
MAX_LOCAL_CORRECTION_SHARE = 0.5
MIN_ROWS_PER_LEVEL = 10
MIN_CLUSTERS = 15
MAX_FRACTION_AT_FOLLOW_UP_END = 0.05  # of the rows, whose fit is near or beyond that end
MAX_UNOBSERVED_PROBABILITY = 0.1  # beyond the end of follow-up

# A fit is near the end of follow-up if it is within this many peak scales of this quantile of the
# responses, in a stratum that has at least this probability beyond the end.
FOLLOW_UP_MARGIN = 2
FOLLOW_UP_QUANTILE = 0.99
NEGLIGIBLE_UNOBSERVED_PROBABILITY = 0.01


def list_notes(fit: FittedModel) -> list[str]:
    """Return every note that applies to `fit`, with the warnings first."""
    if fit.summary_statistics:
        return fit.summary_statistics.notes
    sample = sample_residuals(fit)
    return [
        *_iter_warnings(fit, sample),
        *_iter_point_mass_notes(fit),
        *_iter_estimand_notes(fit, sample.peak),
        *_iter_term_notes(fit),
        *_iter_dependence_notes(fit),
        *_iter_censoring_notes(fit, sample.peak),
        *_iter_discrete_response_notes(fit),
        *_iter_identification_notes(fit),
        *iter_data_notes(fit.training.data),
    ]


def iter_data_notes(data: Dataset) -> Iterator[str]:
    """Yield notes on a transformed response, and on the units of dates and durations."""
    response = data.design.response
    is_transformed = not (
        response.code in response.columns
        or response.is_survival
        or response.has_labels
        or response.code.startswith("Q(")
    )
    if is_transformed:
        note = (
            f"This is the mode of {response.code}, on that scale. Transforming it back does not "
            f"give the mode of {' or '.join(response.columns)}."
        )
        if response.code.removeprefix("np.").startswith("log("):
            note += ' link="log" does.'
        yield note
    for name, origin in data.design.scope.origins.items():
        since = "" if origin is None else f" since {origin}".removesuffix(" 00:00:00")
        yield f"{name} is counted in days{since}."


def _iter_warnings(fit: FittedModel, sample: ResidualSample) -> Iterator[str]:
    if not fit.estimate.converged:
        yield "The fit did not converge. Try a wider bandwidth or a simpler model."
    # The residuals of discrete and censored rows do not show the noise's shape.
    is_continuous = not fit.response_model.support.is_discrete
    if is_continuous and (fit.training.censoring or fit.training.data.bounds.is_exact.all()):
        yield from _iter_secondary_mode_warnings(fit, sample)
        yield from _iter_sample_size_warnings(fit, sample.peak)
    if fit.estimate.is_bandwidth_at_boundary:
        yield "The bandwidth is at the edge of those searched: see bandwidth_diagnostics()."
    for term in fit.curve.model.smooths:
        yield from term.iter_notes()
    if screened_count := int(fit.training.row_fit.is_screened.sum()):
        # For a Dask frame, the count is only that of the stored sample.
        count_text = "Some" if fit.partitions else str(screened_count)
        yield (
            f"{count_text} row(s) of high leverage are outliers from the fit to the other rows, "
            "and were given no weight. They have robustness_weights of 0."
        )


def _format_offset(fit: FittedModel, standardized_offset: float) -> str:
    """Return a phrase such as "1,200 above the fit", with two significant digits."""
    offset = standardized_offset * fit.curve.scale
    distance = float(f"{abs(offset):.2g}")
    direction = "above" if offset > 0 else "below"
    return f"{distance:,g} {direction} the fit{format_link_suffix(fit)}"


def _iter_secondary_mode_warnings(fit: FittedModel, sample: ResidualSample) -> Iterator[str]:
    peak = sample.peak
    secondary_peak = find_secondary_peak(sample.residuals, sample.weights, peak, sample.resolution)
    if secondary_peak and secondary_peak.height > SECONDARY_MODE_HEIGHT * peak.height:
        yield (
            f"A secondary mode about {_format_offset(fit, secondary_peak.location)} is "
            f"{secondary_peak.height / peak.height:.0%} as high, so one curve may not describe "
            "the data. pymode.multimodereg shows every branch."
        )
    elif not peak.is_point_mass and (offset := find_second_branch(fit, sample)):
        yield (
            f"Some rows form a second branch, about {_format_offset(fit, offset)}. "
            "pymode.multimodereg shows every branch."
        )


def _iter_sample_size_warnings(fit: FittedModel, peak: ResidualPeak) -> Iterator[str]:
    active_count = np.count_nonzero(compute_robustness_weights(fit) > MIN_ACTIVE_WEIGHT)
    required_count = MIN_ACTIVE_ROWS_PER_DF * fit.estimate.edf
    if active_count < required_count < len(fit.training.data) / 2:
        yield (
            "Very few rows per degree of freedom have weight in the fit, so neither it nor its "
            "standard errors can be trusted. Try a wider bandwidth."
        )
    elif peak.effective_sample_size < MIN_PEAK_ROWS and not peak.is_point_mass:
        yield (
            f"Only about {peak.effective_sample_size:.0f} rows lie in the peak, so its skew is "
            "largely unknown. Report the intervals with the estimates."
        )


def _iter_point_mass_notes(fit: FittedModel) -> Iterator[str]:
    support = fit.response_model.support
    point_masses = support.inflated if support.is_discrete else support.piles
    if not point_masses:
        return
    weights = fit.training.outcome_weights / fit.training.outcome_weights.sum()
    response = support.clip_values(fit.training.data.response)
    observed_fraction = weights @ np.isin(response, point_masses)
    predicted_fraction = weights @ np.isin(fit.evaluator.fitted_modes, point_masses)
    values = ", ".join(f"{value:g}" for value in sorted(point_masses))
    if len(point_masses) == 1:
        description = f"a point mass at {values}, which is"
    else:
        description = f"point masses at {values}, one of which is"
    yield (
        f"{observed_fraction:.0%} of the rows are {description} the most likely outcome for "
        f"{predicted_fraction:.0%} of all rows. The curve and coefficients describe the mode of "
        "the other rows; pile.predict() gives the probability."
    )


def _iter_estimand_notes(fit: FittedModel, peak: ResidualPeak) -> Iterator[str]:
    """Yield notes on what the estimates and their intervals refer to."""
    correction = fit.estimate.correction
    if peak.is_point_mass and not fit.response_model.support.is_rounded:
        yield "Many rows lie exactly on the fit: it is a point mass, with almost no sampling error."
    elif correction is None:
        # A default fit has no correction only if it was loaded from an old file.
        remedy = "fit again" if fit.options.debias else "debias=True, as by default, corrects it"
        yield (
            "Estimates and intervals are for the mode of the density smoothed at this bandwidth. "
            f"With skewed noise that is not the true mode: {remedy}."
        )
    elif correction.skew_edf > MAX_LOCAL_CORRECTION_SHARE:
        yield "The noise's shape changes with the predictors; plot_slices() shows how."
    if fit.curve.model.selects_slopes:
        yield (
            "The lasso chose the slopes, so standard errors and p-values would be invalid and are "
            "left out. Intervals for predictions take that choice as given."
        )


def _iter_term_notes(fit: FittedModel) -> Iterator[str]:
    """Yield notes on the link, the offset and the fixed effects."""
    formula = fit.design.formula
    link = fit.options.link
    if link != "identity":
        note = (
            f"This is the mode of {formula.response} on its own scale. The coefficients are on the "
            f"{link} scale"
        )
        if LINKS[link].has_ratio_coefficients:
            note += "; tidy(exponentiate=True) gives them as ratios"
        yield f"{note}."
    if "offset" in fit.role_names:
        yield f"The offset is {formula.offsets[-1]}."
    singletons = fit.estimate.singletons
    if singletons:
        yield (
            f"{singletons.row_count:,} singleton row(s), each alone in a level of a fixed effect, "
            "are excluded from the fit. Each determines the effect of its level afterwards."
        )
    for code in formula.absorbed:
        row_counts = np.bincount(
            fit.training.data.model_frame.get_level_codes(code),
            weights=fit.training.row_fit.case_weights > 0,
            minlength=fit.design.factors[code].column_count,
        )
        if singletons:
            row_counts = row_counts[~singletons.is_singleton[code]]
        if small_level_count := int((row_counts < MIN_ROWS_PER_LEVEL).sum()):
            yield (
                f"{small_level_count:,} of the {len(row_counts):,} levels of {code} have under "
                f"{MIN_ROWS_PER_LEVEL} rows, too few to estimate their effects well. A random "
                "effect, (1 | g), pools them."
            )


def _iter_dependence_notes(fit: FittedModel) -> Iterator[str]:
    sampling = fit.training.sampling
    if isinstance(sampling, Clustered):
        yield _describe_clusters(fit, sampling)
    elif isinstance(sampling, Serial):
        if "time" in fit.training.data.roles:
            yield "Tuning and intervals treat the rows as a time series in the order of time=."
        elif fit.options.dependence == "markov":
            yield "Tuning and intervals treat the rows as a time series in row order."
        else:
            yield (
                "Neighbouring rows are alike, and the intervals allow for that much. If the rows "
                "are a time series or come in clusters, give time= or groups=, or the intervals "
                "may still be too narrow."
            )
    if fit.estimate.has_duplicate_rows:
        yield "Many rows are duplicates, so identical rows count as one row with a larger weight."


def _describe_clusters(fit: FittedModel, sampling: Clustered) -> str:
    if fit.partitions:
        cluster_count = fit.partitions.cluster_count
    else:
        cluster_count = len(np.unique(sampling.labels[~fit.training.is_singleton]))
    count_text = str(cluster_count)
    if fit.partitions and cluster_count == MAX_CLUSTERS:  # counting stops at that limit
        count_text = f"at least {cluster_count}"
    note = f"Tuning and intervals allow for dependence within {count_text} groups."
    if cluster_count < MIN_CLUSTERS:
        note += " With so few, the intervals are approximate."
    return note


def _iter_censoring_notes(fit: FittedModel, peak: ResidualPeak) -> Iterator[str]:
    if fit.training.censoring is None:
        return _iter_likelihood_censoring_notes(fit)
    return _iter_weighted_censoring_notes(fit, fit.training.censoring, peak)


def _iter_likelihood_censoring_notes(fit: FittedModel) -> Iterator[str]:
    """Yield notes for a fit in which any censored rows enter the likelihood as intervals."""
    data = fit.training.data
    weights = data.compute_case_weights()
    if censored_fraction := weights @ ~data.bounds.is_exact:
        yield (
            f"{censored_fraction:.0%} of responses are censored. Censoring must be independent of "
            "the response, given the predictors: add any variable that governs both to the formula."
        )
    if not np.isinf(data.bounds.upper).any():
        return
    follow_up_end = data.response.max()
    extrapolated_fraction = weights @ (fit.evaluator.fitted_modes > follow_up_end)
    if extrapolated_fraction > MAX_FRACTION_AT_FOLLOW_UP_END:
        yield (
            f"For {extrapolated_fraction:.0%} of rows the fitted mode lies beyond the end of "
            f"follow-up, {follow_up_end:g}, and is extrapolated. For those, report "
            "get_distribution().sf() at earlier times."
        )


def _iter_weighted_censoring_notes(
    fit: FittedModel, censoring: Censoring, peak: ResidualPeak
) -> Iterator[str]:
    """Yield notes for a kernel fit with inverse-probability-of-censoring weights."""
    row_fit = fit.training.row_fit
    strata = censoring.stratum_indices
    strata_text = ""
    if len(strata) > 1:
        strata_text = f" within {len(strata)} strata of {', '.join(row_fit.censored_by)}"
    yield (
        f"{1 - censoring.is_event.mean():.0%} of responses are censored. Censoring is assumed to "
        f"be independent of the response and predictors{strata_text}."
    )

    fitted_values = row_fit.working.fitted
    response = fit.training.residuals + fitted_values
    peak_upper_end = fitted_values + FOLLOW_UP_MARGIN * peak.scale * row_fit.relative_scale
    event_weights = censoring.compute_case_weights()
    near_end_fraction = 0.0
    max_unobserved_probability = 0.0
    for row_indices in strata:
        weights = censoring.weights[row_indices]
        # The Kaplan-Meier estimate of survival at the end of follow-up.
        unobserved_probability = float(1 - event_weights[row_indices].sum() / weights.sum())
        max_unobserved_probability = max(max_unobserved_probability, unobserved_probability)
        if unobserved_probability > NEGLIGIBLE_UNOBSERVED_PROBABILITY:
            follow_up_end = compute_weighted_quantiles(
                response[row_indices], weights, [FOLLOW_UP_QUANTILE]
            )[0]
            near_end_fraction += float(weights @ (peak_upper_end[row_indices] > follow_up_end))
    if near_end_fraction > MAX_FRACTION_AT_FOLLOW_UP_END:
        yield (
            f"For {near_end_fraction:.0%} of rows the fit is near the end of follow-up, which may "
            "bias it low. Use debias=True, as by default."
        )
    if max_unobserved_probability > MAX_UNOBSERVED_PROBABILITY:
        yield (
            f"Up to {np.floor(100 * max_unobserved_probability):.0f}% of the probability lies "
            "beyond the end of follow-up, where a higher mode cannot be ruled out. Report this "
            "limit with the fit."
        )


def _iter_discrete_response_notes(fit: FittedModel) -> Iterator[str]:
    if fit.response_model.support.is_discrete:
        units = ", counted in levels" if fit.design.response.has_labels else ""
        yield (
            "Predictions are the likeliest values of this discrete response, and the coefficients "
            f"describe a latent continuous mode{units}. get_distribution() gives the probability "
            "of each value."
        )


def _iter_identification_notes(fit: FittedModel) -> Iterator[str]:
    inestimable = fit.estimate.inestimable
    if inestimable and inestimable.absorbed_count:
        yield (
            "Some predictions and effects are not identified, and are NaN: those of empty or "
            "disconnected levels, or of a term that the fixed effects absorb."
        )
    elif inestimable:
        yield "Some levels or cells have no usable rows, and are predicted as NaN."
    if aliased_names := list(np.array(fit.parameters.names)[fit.parameters.is_aliased]):
        yield f"Dropped as collinear with earlier columns: {', '.join(aliased_names)}."
