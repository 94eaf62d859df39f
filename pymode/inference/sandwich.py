"""The sandwich covariance of the mode's coefficients. docs/method.md derives it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh, orth

from pymode.arrays import TINY, Floats
from pymode.inference.covariance import Covariance
from pymode.inference.score_sums import ClusterSums, ScoreSums
from pymode.matrix import FactoredMatrix, SymmetricMatrix, add_jitter, as_array, invert_information
from pymode.matrix.symmetric_matrix import (
    MAX_DENSE_COLUMNS,
    SPARSE_THRESHOLD,
    compute_covariance_root,
    select_submatrix,
)
from pymode.solver.marginal_likelihood import INACTIVE_LAMBDA

# The share of a cluster's information that CR3 removes. It is below 1 because a single cluster may
# hold all the information on a column.
CR3_REMOVED_SHARE = 0.8
MAX_MEAN_LEVERAGE = 0.3  # in the small-sample correction for dependent rows
MIN_SERIAL_DF = 5.0
MIN_SERIAL_SAMPLE_SIZE = 8  # the effective sample size at which the long-run variance is capped
MIN_INFORMATION_TRACE = 1e-9
RELATIVE_JITTER = 1e-12
COMMON_DIRECTION_RCOND = 1e-3


class Sandwich(NamedTuple):
    """A covariance, with the parts of it that term tests need.

    Attributes
    ----------
    covariance
        The covariance of the coefficients.
    project_meat
        Maps contrasts C of shape (columns, k) to ``C' meat C``, which is the covariance of those
        contrasts of the estimating equations.
    design_effect
        The factor by which dependence between rows inflates the dispersion.
    """

    covariance: Covariance
    project_meat: Callable[[Floats], Floats]
    design_effect: float


class SandwichBasis(NamedTuple):
    """The linear combinations of coefficients in which the sandwich is computed.

    By default they are the coefficients themselves. With thousands of columns a dense sandwich is
    too large, so it is computed in the few `directions` only. The remaining error of each level
    gets its model-based variance.

    Attributes
    ----------
    information : SymmetricMatrix of shape (columns, columns)
        The information matrix of the coefficients.
    penalty, prior_penalty : ndarray of shape (columns,)
        The diagonal penalty of the fit, and the weaker one of the prior that intervals allow for.
    directions : ndarray of shape (columns, k), or None
        The dense columns with the levels partialled out, followed by the common directions, in
        which an error of the mode shifts all levels at once. None stands for the identity.
    level_root : sparse array, or None
        R such that ``R R'`` is the covariance of the levels' own errors at unit dispersion.
    common_count
        The number of common directions.
    """

    information: SymmetricMatrix
    penalty: Floats
    prior_penalty: Floats
    directions: Floats | None = None
    level_root: SymmetricMatrix = None
    common_count: int = 0

    @classmethod
    def from_information(
        cls,
        information: SymmetricMatrix,
        penalty: Floats,
        prior_penalty: Floats,
        error_shifts: Floats,
    ) -> SandwichBasis:
        """Choose the basis.

        `error_shifts` has a row for each source of error in the mode, which holds the shift that
        it causes in the estimating equations.
        """
        column_count = len(penalty)
        full_basis = cls(information=information, penalty=penalty, prior_penalty=prior_penalty)
        active = np.flatnonzero(prior_penalty < INACTIVE_LAMBDA**2)
        if len(active) < SPARSE_THRESHOLD < column_count:  # a lasso selected few of many columns
            active_inverse = invert_information(
                select_submatrix(information, active), prior_penalty[active]
            )
            directions = np.zeros((column_count, len(active)))
            directions[active] = compute_covariance_root(active_inverse)
            return full_basis._replace(
                directions=directions,
                level_root=FactoredMatrix.from_dense_factor(directions).sparse_factor,
            )
        inverse = (
            invert_information(information, prior_penalty)
            if column_count > MAX_DENSE_COLUMNS
            else None
        )
        if not isinstance(inverse, FactoredMatrix):
            return full_basis
        level_shifts = (error_shifts @ inverse.sparse_factor).T
        normalized_shifts = level_shifts / (np.linalg.norm(level_shifts, axis=0) + TINY)
        common_directions = inverse.sparse_factor @ orth(
            normalized_shifts, rcond=COMMON_DIRECTION_RCOND
        )
        return full_basis._replace(
            directions=np.hstack([inverse.dense_factor, common_directions]),
            level_root=inverse.sparse_factor,
            common_count=common_directions.shape[1],
        )

    def compute_sandwich(
        self, sums: ScoreSums, biases: Floats, *, has_scale_model: bool, inflates_prior: bool
    ) -> Sandwich:
        """Return the sandwich of all coefficients, from `sums` that are expressed in this basis.

        The parameters are those of `_compute_dense_sandwich`.
        """
        information = self.information
        prior_penalty = self.prior_penalty
        directions = self.directions
        if directions is None:
            return _compute_dense_sandwich(
                sums,
                information=as_array(information),
                penalty=np.diag(self.penalty),
                prior_penalty=np.diag(prior_penalty),
                biases=biases,
                has_scale_model=has_scale_model,
                inflates_prior=inflates_prior,
            )

        # In these directions the information and the prior penalty sum to the identity.
        direction_count = directions.shape[1]
        reduced_information = directions.T @ (information @ directions)
        reduced_prior = np.eye(direction_count) - reduced_information
        reduced = _compute_dense_sandwich(
            sums,
            information=reduced_information,
            penalty=reduced_prior + (directions.T * (self.penalty - prior_penalty)) @ directions,
            prior_penalty=reduced_prior,
            biases=biases @ directions,
            has_scale_model=has_scale_model,
            inflates_prior=inflates_prior,
        )
        dispersion = sums.totals.estimate_dispersion(sums.edf) * reduced.design_effect
        # The levels' own errors already include the model-based variance of the common directions.
        is_common = np.arange(direction_count) >= direction_count - self.common_count
        double_counted = np.diag(dispersion * is_common)

        def expand_covariance(reduced_covariance: Floats) -> FactoredMatrix:
            return FactoredMatrix(
                sparse_factor=self.level_root * dispersion**0.5,
                dense_factor=directions
                @ compute_covariance_root(reduced_covariance - double_counted),
            )

        total = expand_covariance(reduced.covariance.total)
        sampling = expand_covariance(reduced.covariance.sampling)

        def project_meat(contrasts: Floats) -> Floats:
            """Solve the sandwich formula for the meat, which is never formed."""
            transformed = information @ contrasts + prior_penalty[:, None] * contrasts
            prior_part = (dispersion * contrasts.T * prior_penalty) @ contrasts
            return transformed.T @ (total @ transformed) - prior_part

        return Sandwich(
            covariance=Covariance(total=total, sampling=sampling, df=reduced.covariance.df),
            project_meat=project_meat,
            design_effect=reduced.design_effect,
        )


def _compute_dense_sandwich(
    sums: ScoreSums,
    *,
    information: Floats,
    penalty: Floats,
    prior_penalty: Floats,
    biases: Floats,
    has_scale_model: bool,
    inflates_prior: bool,
) -> Sandwich:
    """Compute the covariance ``(A + P)^-1 (M + B' B + q P) (A + P)^-1``.

    M is the covariance of the estimating equations with a small-sample correction, and q is the
    dispersion. ``q P`` accounts for the smoothing bias as a prior variance (Wahba 1983).

    Parameters
    ----------
    sums
        The sums over the rows, from which M and q are estimated.
    information : ndarray of shape (k, k)
        A, the information matrix.
    penalty : ndarray of shape (k, k)
        The penalty of the fit.
    prior_penalty : ndarray of shape (k, k)
        P, the weaker penalty of the prior that intervals allow for.
    biases : ndarray of shape (sources, k)
        B, the shift in the estimating equations from each remaining source of error.
    has_scale_model
        Whether the distribution of the noise was fitted. No direction then gets less variance
        than that model implies.
    inflates_prior
        Whether the penalty was tuned at the dispersion times the design effect.
    """
    clusters = sums.clusters
    bread = invert_information(information + penalty)
    dispersion = sums.totals.estimate_dispersion(sums.edf)
    sample_size = sums.totals.effective_sample_size
    raw_meat = clusters.contributions.T @ clusters.contributions if clusters else sums.meat
    assert raw_meat is not None

    # Fitting removes from each row's score a share of its variance that equals its leverage.
    leverage_correction = dispersion * sums.leverage_information
    correction = leverage_correction
    design_effect = 1.0
    df = sample_size - sums.edf
    if clusters or sums.intercept_variances:
        dependent_edf = float(np.sum(bread * raw_meat)) / dispersion
        independent_edf = max(float(np.sum(bread * information)), MIN_INFORMATION_TRACE)
        design_effect = max(dependent_edf / independent_edf, 1.0)
        mean_leverage = min(dependent_edf / sample_size, MAX_MEAN_LEVERAGE)
        correction = raw_meat * ((1 - mean_leverage) ** -2 - 1)
        df = max(sample_size / design_effect - sums.edf, MIN_SERIAL_DF)
    if clusters:
        df = min(sample_size - sums.edf, len(clusters.contributions) - 1)
        if clusters.information is not None:
            contributions = _compute_cr3_contributions(clusters, information + penalty)
            correction = contributions.T @ contributions - raw_meat

    meat = raw_meat + correction
    if has_scale_model:
        meat = _bound_meat(meat, sums, leverage_correction)
    meat = meat + biases.T @ biases

    prior_bread = invert_information(information + prior_penalty)
    prior_dispersion = dispersion * design_effect if inflates_prior else dispersion
    # Bootstrap replicates of the likelihood fit repeat its bias correction, and so vary by `meat`.
    resampled_meat = meat if has_scale_model else raw_meat
    covariance = Covariance(
        total=prior_bread @ (meat + prior_dispersion * prior_penalty) @ prior_bread,
        sampling=bread @ resampled_meat @ bread,
        df=max(df, 1.0),
    )
    return Sandwich(
        covariance=covariance,
        project_meat=lambda contrasts: contrasts.T @ meat @ contrasts,
        design_effect=design_effect,
    )


def _compute_cr3_contributions(clusters: ClusterSums, penalized_information: Floats) -> Floats:
    """Return each cluster's contribution at the fit that leaves it out, as in the CR3 estimator."""
    assert clusters.information is not None
    adjusted = []
    for information, contribution in zip(clusters.information, clusters.contributions, strict=True):
        left_out_bread = invert_information(penalized_information - CR3_REMOVED_SHARE * information)
        adjusted.append(penalized_information @ left_out_bread @ contribution)
    return np.array(adjusted)


def _bound_meat(meat: Floats, sums: ScoreSums, leverage_correction: Floats) -> Floats:
    """Bound `meat` below by the model-based meat; for a time series, also bound it above."""
    lower_bound = _compute_model_meat(sums)
    variances = sums.intercept_variances
    if variances and sums.independent_meat is not None:
        # Near a unit root the long-run variance is unbounded, so it is capped.
        design_effect = variances.dependent_squares[0] / (variances.independent_squares[0] + TINY)
        max_design_effect = sums.totals.effective_sample_size / MIN_SERIAL_SAMPLE_SIZE
        meat = meat * min(max_design_effect / max(design_effect, 1.0), 1.0)
        # Serial dependence may widen intervals, but must not narrow them.
        lower_bound = _compute_upper_envelope(
            sums.independent_meat + leverage_correction, lower_bound
        )
    return _compute_upper_envelope(meat, lower_bound)


def _compute_model_meat(sums: ScoreSums) -> Floats:
    """Return the meat if scores follow the fitted scale and are exchangeable within a cluster."""
    dispersion = sums.squared_score_sum / max(sums.residual_weight_sum, TINY)
    meat = sums.model_information
    clusters = sums.clusters
    if clusters and (clusters.sizes > 1).any():
        correlated_meat = clusters.model_contributions.T @ clusters.model_contributions
        meat = meat + _estimate_intracluster_correlation(clusters) * (correlated_meat - meat)
    return dispersion * meat


def _estimate_intracluster_correlation(clusters: ClusterSums) -> float:
    """Return the moment estimate of the correlation of two scores in one cluster, within [0, 1].

    Clusters are weighted equally, because the fit is biased toward the level of a large cluster.
    """
    has_pairs = clusters.sizes > 1
    sizes = clusters.sizes[has_pairs]
    score_sums = clusters.score_sums[has_pairs]
    squared_score_sums = clusters.squared_score_sums[has_pairs]
    covariance = np.mean((score_sums**2 - squared_score_sums) / (sizes * (sizes - 1)))
    variance = np.mean(squared_score_sums / sizes)
    return float(np.clip(covariance / (variance + TINY), 0, 1))


def _compute_upper_envelope(first: Floats, second: Floats) -> Floats:
    """Diagonalize two covariances jointly, and keep the larger variance in each direction."""
    total = add_jitter(first + second, RELATIVE_JITTER * np.diag(first + second) + TINY)
    excess, eigenvectors = eigh(second - first, total)
    directions = total @ eigenvectors
    return first + (directions * excess.clip(0, 1)) @ directions.T
