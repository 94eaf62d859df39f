"""Detection of a response's support from a sample: its lattice, limits and point masses."""

import numpy as np
lazy from scipy.special import pdtrc

from pymode.arrays import Floats, Ints
from pymode.control import CONTROL
from pymode.data.duplicates import MAX_SCALE_VALUES, has_varying_predictors
from pymode.distribution.support import Lattice, Support
from pymode.formula.dataset import Dataset
from pymode.noise.residual_peak import estimate_rounding_step
from pymode.options import Options
from pymode.solver.links import LINKS

MIN_TIED_ROWS = 10  # at a point mass
MIN_END_ROWS = 5  # at the end of a bounded scale; the last value in a count's tail has fewer
MIN_SPIKE_SHARE = 0.01  # of the total weight
MIN_PILE_SHARE = 0.1  # of the total weight, at an end that is no spike
# The effective number of values that are not spikes. With fewer, the middle of a short scale
# would be a spike, since it too is far more frequent than its neighbors.
MIN_OTHER_VALUES = 4.0
SPIKE_TEST_LEVEL = 1e-3  # over all values, by Bonferroni's correction
MAX_POINT_MASSES = 12  # each costs as much time as a parameter of the shape
MAX_LISTED_VALUES = 200  # in `Lattice.values`
MIN_LATTICE_SHARE = 0.9  # of the rows, on an evenly spaced lattice
LATTICE_TOLERANCE = 1e-3  # in steps, for a value to be on that lattice


def find_spikes(response: Floats, weights: Floats, column_count: int) -> list[float]:
    """Return the values that are far more frequent than their neighbors, most frequent first.

    The list is empty unless the other rows can determine a continuous response and
    `column_count` coefficients.
    """
    values, codes, counts = np.unique(response, return_inverse=True, return_counts=True)
    if len(values) < 2 or counts.max() < MIN_TIED_ROWS:
        return []
    shares = np.bincount(codes, weights) / weights.sum()
    padded_shares = np.pad(shares, 1)
    neighbor_shares = np.maximum(padded_shares[:-2], padded_shares[2:])
    min_ratios = np.full(len(values), CONTROL.min_point_mass_ratio)
    min_ratios[[0, -1]] /= 2  # an end also has the probability of all latent values beyond it
    is_spike = (counts >= MIN_TIED_ROWS) & (shares >= MIN_SPIKE_SHARE)
    is_spike &= shares >= min_ratios * neighbor_shares
    if len(values) <= MAX_SCALE_VALUES:  # a discrete response adjusts each of so few values
        is_spike[1:-1] = False
    # Test each count against a Poisson distribution with the mean of its neighbors' counts.
    padded_counts = np.pad(counts, 1, mode="reflect")
    p_values = pdtrc(counts - 1, (padded_counts[:-2] + padded_counts[2:]) / 2)
    indices = np.flatnonzero(is_spike & (p_values < SPIKE_TEST_LEVEL / len(values)))
    indices = indices[np.argsort(-shares[indices], kind="stable")][:MAX_POINT_MASSES]
    other_shares = np.delete(shares, indices)
    has_rows = len(response) - counts[indices].sum() >= MIN_TIED_ROWS + column_count
    has_values = other_shares.sum() ** 2 >= MIN_OTHER_VALUES * (other_shares @ other_shares)
    return values[indices].tolist() if has_rows and has_values else []


def find_lattice(response: Floats, is_required: bool = False) -> Lattice | None:
    """Return the values to which `response` was rounded, or None if few of its rows are tied.

    The lattice is evenly spaced if most rows allow that. Otherwise it has the observed values, or
    is None if they are too many. If `is_required`, rows need not be tied, and more values may be
    listed.
    """
    values, counts = np.unique(response, return_counts=True)
    step = estimate_rounding_step(response)
    if not step and is_required:
        step = float(np.diff(values).min()) if len(values) > 1 else 1.0
    if not step:
        return None
    positions = (values - values[counts.argmax()]) / step
    indices = np.flatnonzero(np.abs(positions - np.rint(positions)) < LATTICE_TOLERANCE)
    is_mostly_even = counts[indices].sum() > MIN_LATTICE_SHARE * len(response)
    if is_mostly_even and (len(indices) == len(values) or len(values) > MAX_SCALE_VALUES):
        indices = indices[np.argsort(-counts[indices], kind="stable")]
        # Values that differ only by floating-point error share a position.
        distinct, first_indices = np.unique(
            np.rint(positions[indices[:MAX_LISTED_VALUES]]), return_index=True
        )
        return Lattice(values=values[indices[first_indices]], positions=distinct, step=step)
    if len(values) > (MAX_LISTED_VALUES if is_required else MAX_SCALE_VALUES):
        return None
    return Lattice(values=values, positions=np.arange(float(len(values))), step=step)


def find_link_point_masses(response: Floats, link: str) -> list[float]:
    """Return the limits of the range of `link` that occur in `response`."""
    return [limit for limit in LINKS[link].limits if (response == limit).any()]


def find_point_masses(
    data: Dataset, options: Options, row_indices: Ints, weights: Floats
) -> list[float]:
    """Return the values that get a point mass, from the uncensored rows among `row_indices`."""
    row_indices = row_indices[data.bounds.is_exact[row_indices]]
    response = _clip_to_declared_limits(data.response[row_indices], options)
    spikes = []
    if options.debias and len(row_indices) and not data.design.response.has_labels:
        spikes = find_spikes(response, weights[row_indices], len(data.design.layout.names))
    if data.design.formula.smooths:  # one unit's rows, repeated, are no point mass
        frame = data.model_frame
        spikes = [
            value
            for value in spikes
            if has_varying_predictors(frame.take(row_indices[response == value]))
        ]
    return list(dict.fromkeys(spikes + find_link_point_masses(response, options.link)))


def _clip_to_declared_limits(response: Floats, options: Options) -> Floats:
    floor, cap = options.declared_limits or (-np.inf, np.inf)
    return response.clip(floor, cap)


def find_support(
    data: Dataset,
    options: Options,
    row_indices: Ints,
    weights: Floats,
    inflated: list[float],
    lattice: Lattice | None,
    is_rounded: bool,
) -> Support:
    """Return the support, with its floor, cap and piles. It is discrete only if declared so.

    Parameters
    ----------
    data, options
        The rows and the options of the fit.
    row_indices, weights
        The rows to inspect, and the weights of all rows of `data`.
    inflated
        The result of `find_point_masses`.
    lattice, is_rounded
        As in `Support`.
    """
    bounds = data.bounds.take(row_indices)
    response = _clip_to_declared_limits(data.response[row_indices], options)
    weights = weights[row_indices] * bounds.is_exact / weights[row_indices].sum()
    has_labels = data.design.response.has_labels

    def is_point_mass(value: float) -> bool:
        is_tied = (response == value) & bounds.is_exact
        is_frequent = is_tied.sum() >= MIN_TIED_ROWS and weights @ is_tied >= MIN_PILE_SHARE
        return value in inflated or bool(is_frequent and lattice)

    def is_limit(end: float, side_bounds: Floats) -> bool:
        """Return whether the extreme value `end` is a limit; never on a side with censoring."""
        row_count = np.count_nonzero(response == end)
        is_scale_end = is_rounded and (has_labels or row_count >= MIN_END_ROWS)
        return bool(np.isfinite(side_bounds).all() and (is_scale_end or is_point_mass(end)))

    minimum = float(response.min())
    maximum = float(response.max())
    floor = minimum if is_limit(minimum, bounds.lower) else -np.inf
    cap = maximum if is_limit(maximum, bounds.upper) and minimum < maximum else np.inf
    is_count = is_rounded and lattice is not None and lattice.round_values(np.zeros(1))[0] == 0
    is_duration = data.is_censorable and data.design.response.survival_type != "left"
    if options.declared_limits:
        floor, cap = options.declared_limits
    elif is_count and minimum >= 0:
        floor = max(floor, 0.0)
    if is_duration and minimum >= 0:
        floor = max(floor, 0.0)
    piles = [value for value in dict.fromkeys([*inflated, floor, cap]) if is_point_mass(value)]
    is_truncated = (
        is_duration and floor == 0 and floor not in piles and (minimum > 0 or not is_rounded)
    )
    return Support(
        lattice=lattice,
        is_rounded=is_rounded,
        is_discrete=is_declared_discrete(data, options),
        floor=floor,
        cap=cap,
        is_truncated=is_truncated,
        inflated=tuple(inflated),
        piles=tuple(sorted(piles, key=lambda value: -weights @ (response == value))),
    )


def is_declared_discrete(data: Dataset, options: Options) -> bool:
    """Return whether ``response_type=`` or the response's labels make the response discrete."""
    has_labels = data.design.response.has_labels
    return options.response_type == "discrete" or (has_labels and options.response_type == "auto")


def require_discrete_categories(data: Dataset, options: Options) -> None:
    """Raise a ValueError if predictions of an ordered category would not be its labels."""
    response = data.design.response
    if response.levels and (options.response_type == "continuous" or not options.debias):
        raise ValueError(
            f"The response {response.code} is an ordered category, which needs debias=True and a "
            f'response_type of "auto" or "discrete"; got debias={options.debias} and '
            f'response_type="{options.response_type}". To treat it as a number, fit its codes.'
        )
