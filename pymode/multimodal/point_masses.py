"""Point masses of the response as constant branches, so that they attract no other branch."""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats, Mask, iter_chunks
from pymode.data.support import MIN_PILE_SHARE, find_spikes
from pymode.formula.dataset import Dataset
from pymode.kernels.predictor import evaluate_gaussian
from pymode.multimodal.branches import Branches
from pymode.noise.residual_peak import MIN_PEAK_SCALE

MIN_LOCAL_SHARE = 0.03  # of the weight near an anchor, for a branch to be present there


def exclude_point_masses(data: Dataset, min_row_count: int) -> tuple[Dataset, list[float]]:
    """Return `data` with zero weight at the response's point masses, and their values.

    No value is excluded unless the other rows can determine `min_row_count` coefficients.
    """
    weights = data.compute_case_weights()
    is_used = weights > 0
    used_response = data.response[is_used]
    spikes = find_spikes(used_response, weights[is_used], min_row_count)
    # A small spike inside the range belongs to the branch that passes through it.
    extrema = [used_response.min(), used_response.max()]
    values = [
        value
        for value in spikes
        if value in extrema or weights @ (data.response == value) >= MIN_PILE_SHARE
    ]
    if not values:
        return data, values
    return data.reweight_rows(~np.isin(data.response, values)), values


def add_point_masses(
    branches: Branches, values: list[float], data: Dataset, points: Floats
) -> Branches:
    """Add a constant branch for each point mass, and sort all branches by probability.

    Parameters
    ----------
    branches
        The branches of the rows that are at no point mass.
    values
        The point masses, in the response's units.
    data, points
        All rows with their original weights, and their numeric predictors.
    """
    if not values:
        return branches
    weights = data.compute_case_weights()
    is_at_value = data.response[:, None] == values
    shares = _compute_local_shares(branches, points, weights, is_at_value)
    continuous_share = shares[:, :1]
    point_mass_shares = shares[:, 1:]
    is_absent = np.isnan(point_mass_shares)

    constant_planes = np.zeros((*point_mass_shares.shape, branches.planes.shape[2]))
    constant_planes[..., 0] += (np.array(values) - branches.center) / branches.scale
    constant_planes[is_absent] = np.nan
    continuous_planes = np.where(np.isnan(continuous_share)[..., None], np.nan, branches.planes)
    # The height of a point mass under the Gaussian modal kernel at half the bandwidth.
    point_mass_density = 2 * point_mass_shares / (np.sqrt(np.pi) * branches.bandwidth)

    planes = np.concatenate([continuous_planes, constant_planes], axis=1)
    probability = np.c_[branches.probability * continuous_share, point_mass_shares]
    density = np.c_[branches.density * continuous_share, point_mass_density]
    spread = np.c_[branches.spread, np.where(is_absent, np.nan, MIN_PEAK_SCALE)]
    lengthscale_factors = np.r_[branches.lengthscale_factors, np.ones(len(values))]
    order = np.argsort(-np.nansum(probability, axis=0), kind="stable")

    # Rows at a point mass lie on their branch, so they enter the calibration at the lowest score.
    total_share = float(weights @ is_at_value.any(axis=1))
    added_count = round(len(branches.calibration_scores) * total_share / (1 - total_share))
    added_cdf = np.linspace(0, total_share, added_count)
    return replace(
        branches,
        lengthscale_factors=lengthscale_factors[order],
        planes=planes[:, order],
        probability=probability[:, order],
        density=density[:, order],
        spread=spread[:, order],
        calibration_scores=np.r_[
            np.full(added_count, branches.calibration_scores[0]), branches.calibration_scores
        ],
        calibration_cdf=np.r_[
            added_cdf, total_share + (1 - total_share) * branches.calibration_cdf
        ],
    )


def _compute_local_shares(
    branches: Branches, points: Floats, weights: Floats, is_at_value: Mask
) -> Floats:
    """Return each anchor's share of weight at no point mass (column 0) and at each point mass.

    A share under `MIN_LOCAL_SHARE` is NaN. `is_at_value` has a column for each point mass.
    """
    anchors = branches.anchors / branches.lengthscales
    sums = np.zeros((len(anchors), 1 + is_at_value.shape[1]))
    for chunk in iter_chunks(len(points), len(anchors)):
        local_weights = (
            evaluate_gaussian(anchors, points[chunk] / branches.lengthscales) * weights[chunk]
        )
        sums += local_weights @ np.c_[~is_at_value[chunk].any(axis=1), is_at_value[chunk]]
    shares = sums / np.sum(sums, axis=1, keepdims=True)
    shares[shares < MIN_LOCAL_SHARE] = np.nan
    return shares
