"""The sums over rows from which the sandwich covariance is computed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats
from pymode.data.censoring import Censoring
from pymode.dependence.sampling import Clustered, Dependent, Independent, ScoreVariances, Serial
from pymode.matrix import DenseMatrix, Matrix
from pymode.solver.working_response import DispersionSums, WorkingResponse

# Within both limits, the covariance is corrected for each cluster's leverage (CR3).
MAX_CR3_CLUSTERS = 100
MAX_CR3_COLUMNS = 500


@dataclass(frozen=True)
class Influence:
    """Each row's contribution to the estimating equations ``X' score``.

    A row contributes its own score and, under `censoring`, its effect on the estimated
    inverse-probability weights.
    """

    design_matrix: Matrix
    score: Floats
    sampling: Independent
    censoring: Censoring | None

    def compute_censoring_contributions(self) -> Floats:
        """Return the contributions through the censoring weights, of shape (rows, columns)."""
        assert self.censoring
        return self.censoring.compute_influence(self.design_matrix.toarray() * self.score[:, None])

    def compute_meat(self) -> Floats:
        """Return the covariance of the estimating equations, of shape (columns, columns)."""
        if not self.censoring and not isinstance(self.sampling, Dependent):
            # The Gram matrix avoids a copy of the design matrix.
            return self.design_matrix.compute_gram(self.score**2)
        return sum((chunk.T @ chunk for chunk in self.iterate_contributions()), np.zeros(()))

    def iterate_contributions(self) -> Iterator[Floats]:
        """Yield chunks of uncorrelated contributions whose sum is the estimating equations."""
        from_censoring = None
        if self.censoring:
            from_censoring = self.sampling.sum_by_unit(self.compute_censoring_contributions())
        for indices, chunk in self.sampling.iterate_unit_scores(self.design_matrix, self.score):
            yield chunk if from_censoring is None else chunk + from_censoring[indices]


class ClusterSums(NamedTuple):
    """Sums over the rows of each cluster.

    Attributes
    ----------
    contributions : ndarray of shape (clusters, columns)
        The contribution to the estimating equations.
    model_contributions : ndarray of shape (clusters, columns)
        The same, with each score replaced by its model-based standard deviation.
    sizes : ndarray of shape (clusters,)
        The number of rows with positive weight.
    score_sums, squared_score_sums : ndarray of shape (clusters,)
        The sums of the standardized scores and of their squares.
    information : ndarray of shape (clusters, columns, columns), or None
        The cluster's information matrix, if the CR3 correction applies.
    """

    contributions: Floats
    model_contributions: Floats
    sizes: Floats
    score_sums: Floats
    squared_score_sums: Floats
    information: Floats | None


class ScoreSums(NamedTuple):
    """The sufficient statistics of the sandwich. Every field is additive over chunks of rows.

    A standardized score is a row's score at a relative scale of 1 and a case weight of 1.

    Attributes
    ----------
    meat
        The covariance of the estimating equations. None for clustered rows, because a cluster may
        span several chunks.
    independent_meat
        For a time series, `meat` under the assumption of independent rows.
    clusters
        For clustered rows, the sums within each cluster.
    totals
        The sums from which the dispersion is estimated.
    edf
        The sum of the leverages.
    leverage_information
        The information matrix with each row weighted by its leverage. Times the dispersion, it is
        the variance that fitting removes from `meat`.
    model_information
        The information matrix with each row weighted by its case weight. It is proportional to
        the meat of scores whose variance follows the fitted scale.
    squared_score_sum, residual_weight_sum
        The sum of the squared standardized scores, and that of the matching working weights times
        ``1 - leverage``. Their ratio is the constant of that proportion.
    intercept_variances
        For a time series, the variance of the scores' sum with and without serial dependence.
    """

    meat: Floats | None
    independent_meat: Floats | None
    clusters: ClusterSums | None
    totals: DispersionSums
    edf: float
    leverage_information: Floats
    model_information: Floats
    squared_score_sum: float
    residual_weight_sum: float
    intercept_variances: ScoreVariances | None

    @classmethod
    def from_rows(
        cls, influence: Influence, working: WorkingResponse, leverages: Floats, case_weights: Floats
    ) -> ScoreSums:
        """Compute the sums over one chunk of rows."""
        design_matrix = influence.design_matrix
        sampling = influence.sampling
        is_used = case_weights > 0
        standardizer = is_used * working.relative_scale / np.where(is_used, case_weights, 1.0)
        standardized_scores = working.score * standardizer
        standardized_weights = working.weights * working.relative_scale * standardizer
        model_variances = case_weights * working.weights

        clusters = None
        independent_meat = None
        intercept_variances = None
        if isinstance(sampling, Clustered):
            labels = sampling.labels
            count = sampling.cluster_count
            _, model_contributions = next(
                sampling.iterate_unit_scores(design_matrix, np.sqrt(model_variances))
            )
            clusters = ClusterSums(
                contributions=np.vstack([*influence.iterate_contributions()]),
                model_contributions=model_contributions,
                sizes=np.bincount(labels, is_used, count).astype(float),
                score_sums=np.bincount(labels, standardized_scores, count).astype(float),
                squared_score_sums=np.bincount(labels, standardized_scores**2, count).astype(float),
                information=_compute_cluster_information(design_matrix, working.weights, sampling),
            )
        elif isinstance(sampling, Serial):
            row_count = len(leverages)
            independent_meat = replace(influence, sampling=Independent()).compute_meat()
            intercept = DenseMatrix(np.ones((row_count, 1)))
            intercept_variances = sampling.sum_score_variances(
                intercept, working.score * working.relative_scale, row_count
            )
        return cls(
            meat=None if clusters else influence.compute_meat(),
            independent_meat=independent_meat,
            clusters=clusters,
            totals=working.dispersion_sums,
            edf=float(leverages.sum()),
            leverage_information=design_matrix.compute_gram(leverages * working.weights),
            model_information=design_matrix.compute_gram(model_variances),
            squared_score_sum=float(standardized_scores @ standardized_scores),
            residual_weight_sum=float(standardized_weights @ (1 - leverages)),
            intercept_variances=intercept_variances,
        )


def _compute_cluster_information(
    design_matrix: Matrix, working_weights: Floats, sampling: Clustered
) -> Floats | None:
    """Return each cluster's information matrix, or None beyond the limits of the CR3 correction."""
    if sampling.cluster_count > MAX_CR3_CLUSTERS or design_matrix.shape[1] > MAX_CR3_COLUMNS:
        return None
    matrices = []
    for label in range(sampling.cluster_count):
        row_indices = np.flatnonzero(sampling.labels == label)
        matrices.append(design_matrix.take(row_indices).compute_gram(working_weights[row_indices]))
    return np.array(matrices)
