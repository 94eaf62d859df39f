"""``te()`` and ``ti()``: a tensor product smooth, with and without its main effects.

The RKHS of a product of kernels is the tensor product of their spaces. Centering each margin first
removes the main effects, as in smoothing spline ANOVA (Gu 2013).
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pymode.arrays import TINY, Floats, Ints
from pymode.kernels.basis import KernelBasis, build_expansion
from pymode.terms.base import TrainingData
from pymode.terms.kernel import SEARCH_TOLERANCE, KernelSmooth
from pymode.terms.smooth import FittedFeatures, Smooth

MAX_MARGIN_RANK = 30
MIN_VARIANCE_FRACTION = 1e-7  # a product with less of the prior variance gets no column


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorSmooth(KernelSmooth):
    """A surface with a lengthscale for each predictor, main effects included."""

    kind = "tensor"
    function = "te"


class Margin(NamedTuple):
    """One predictor's `basis`, whose principal components are ``(features - mean) @ axes``.

    The variances of the components sum to one.
    """

    basis: KernelBasis
    mean: Floats
    axes: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class InteractionSmooth(KernelSmooth):
    """Features that are each a product of one principal component from every margin.

    Attributes
    ----------
    margins : tuple of Margin
        One for each predictor, once the basis is fitted.
    component_indices : ndarray of shape (predictor_count, feature_count), or None
        The component of each margin in each feature, once the basis is fitted.
    """

    kind = "interaction"
    function = "ti"

    margins: tuple[Margin, ...] = ()
    component_indices: Ints | None = None

    def _compute_margin_features(self, index: int, basis: KernelBasis, points: Floats) -> Floats:
        """Return the uncentered features of predictor `index`, including any linear trend."""
        columns = np.flatnonzero(self.predictor_indices == index)
        kernel_features = basis.compute_features(self._scale_points(points)[:, columns])
        return self._append_trends(kernel_features, points, columns)

    def compute_features(self, points: Floats) -> Floats:
        # A generator, so that only one margin's array is in memory beside the running product.
        margin_factors = (
            self._compute_margin_factor(index, points) for index in range(len(self.margins))
        )
        return reduce(np.multiply, margin_factors).T

    def _compute_margin_factor(self, index: int, points: Floats) -> Floats:
        """Return margin `index`'s component in each feature, of shape (feature_count, n)."""
        assert self.component_indices is not None
        margin = self.margins[index]
        centered = self._compute_margin_features(index, margin.basis, points) - margin.mean
        return (margin.axes.T @ centered.T)[self.component_indices[index]]

    def fit_features(
        self, points: Floats, row_order: Ints, training: TrainingData
    ) -> FittedFeatures:
        """Add one margin at a time, keeping the products with the largest prior variance."""
        weights = training.weights[row_order] / training.weights[row_order].sum()
        margins = []
        component_indices = np.zeros((0, 1), dtype=np.intp)
        product_variances = np.ones(1)
        for index in range(len(self.predictors)):
            margin, margin_variances = self._fit_margin(index, points, row_order, weights)
            margins.append(margin)
            variances = np.outer(product_variances, margin_variances)
            count = min(
                max(np.count_nonzero(variances > MIN_VARIANCE_FRACTION), 1), training.max_rank
            )
            selected = np.argsort(-variances.ravel(), kind="stable")[:count]
            previous_products, components = np.unravel_index(selected, variances.shape)
            component_indices = np.vstack([component_indices[:, previous_products], components])
            product_variances = variances.ravel()[selected]
        term = replace(self, margins=tuple(margins), component_indices=component_indices)
        return Smooth.fit_features(term, points, row_order, training)

    def _fit_margin(
        self, index: int, points: Floats, row_order: Ints, weights: Floats
    ) -> tuple[Margin, Floats]:
        """Return the margin of predictor `index`, and the variances of its components."""
        expansion = build_expansion(
            self.kernel,
            self._scale_points(points)[:, self.predictor_indices == index],
            row_order,
            atom_count=0,
            tolerance=SEARCH_TOLERANCE,
            max_rank=MAX_MARGIN_RANK,
        )
        features = self._compute_margin_features(index, expansion.basis, points[row_order])
        mean = weights @ features
        features -= mean
        variances, axes = np.linalg.eigh(features.T * weights @ features)
        total_variance = max(variances.sum(), TINY)
        margin = Margin(basis=expansion.basis, mean=mean, axes=axes / np.sqrt(total_variance))
        return margin, variances / total_variance

    def to_state(self) -> dict[str, Any]:
        margins = [
            [margin.basis.centers, margin.basis.mapping, margin.mean, margin.axes]
            for margin in self.margins
        ]
        return super().to_state() | {"margins": margins, "picks": self.component_indices}

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        margins = []
        for centers, mapping, mean, axes in state["margins"]:
            basis = KernelBasis(kernel=state["kernel"], centers=centers, mapping=mapping)
            margins.append(Margin(basis=basis, mean=mean, axes=axes))
        return super().read_fields(state) | {
            "margins": tuple(margins),
            "component_indices": state["picks"],
        }
