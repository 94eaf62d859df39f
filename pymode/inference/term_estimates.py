"""The estimates of single terms: coefficients, contributions and random effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymode.arrays import Floats, Mask
from pymode.inference.estimate import Curve, Estimate
from pymode.inference.prediction_rows import PredictionRows
from pymode.inference.training_rows import TrainingRows
from pymode.matrix import DenseMatrix, Matrix
from pymode.matrix.indexed import build_sparse_identity
from pymode.terms.random import RandomEffect
from pymode.terms.smooth import Smooth


class ReportedParameters(NamedTuple):
    """The reported linear coefficients, which are ``transform @ coef + shift``.

    Attributes
    ----------
    names, terms
        The name of each reported coefficient, and that of its term.
    transform : ndarray of shape (parameters, columns)
    shift : ndarray of shape (parameters,)
    is_aliased : ndarray of shape (parameters,)
        Marks the coefficients whose columns were dropped as collinear.
    """

    names: list[str]
    terms: list[str]
    transform: Floats
    shift: Floats
    is_aliased: Mask

    @classmethod
    def from_curve(cls, curve: Curve, absorbed: Sequence[str]) -> ReportedParameters:
        """Select the linear coefficients of `curve`, except those of the `absorbed` terms."""
        model = curve.model
        transform, shift = curve.to_params()
        term_names = np.full(len(shift), "", dtype=object)
        for term_name, columns in model.layout.slices.items():
            term_names[columns] = term_name
        is_reported = ~np.isin(term_names, absorbed)
        return cls(
            names=np.array(model.layout.names, dtype=object)[is_reported].tolist(),
            terms=term_names[is_reported].tolist(),
            transform=transform[is_reported],
            shift=shift[is_reported],
            is_aliased=model.is_aliased[is_reported],
        )


def decompose_terms(curve: Curve, rows: PredictionRows) -> dict[str, tuple[Matrix, Floats, Floats]]:
    """Return (X, A, b) by term name. A term adds ``X @ (A @ coef + b)`` to the curve."""
    model = curve.model
    transform, shift = curve.to_params()
    linear_matrix: Matrix = DenseMatrix(np.zeros((0, len(shift))))
    if rows.is_complete.any():
        linear_matrix = rows.model_frame.build_linear_matrix(model.layout)
    components = {
        name: (linear_matrix.select_columns(columns), transform[columns], shift[columns])
        for name, columns in model.layout.slices.items()
    }
    # Terms that share a name are adjacent, so their columns merge into one slice.
    columns_by_name: dict[str, slice] = {}
    for term, columns in model.named_terms:
        start = columns_by_name.get(term.name, columns).start
        columns_by_name[term.name] = slice(start, columns.stop)
    for name, columns in columns_by_name.items():
        column_count = columns.stop - columns.start
        selection = curve.scale * build_sparse_identity(
            column_count, transform.shape[1], columns.start
        )
        components[name] = (
            rows.design_matrix.select_columns(columns),
            selection,
            np.zeros(column_count),
        )
    return components


def compute_level_effects(
    estimate: Estimate, term: RandomEffect, columns: slice
) -> tuple[Floats, Floats]:
    """Return the effect and standard error of each level of `term`, which has `columns`."""
    errors = np.sqrt(estimate.covariance.total.diagonal()[columns].clip(0))
    unit = estimate.curve.scale / term.multiplier_rms
    return unit * estimate.curve.coef[columns], unit * errors


def compute_random_effect_sd(estimate: Estimate, term: RandomEffect) -> float:
    """Return the standard deviation of a random effect, on the link's scale."""
    variance = estimate.dispersion / term.lam if term.lam else np.inf
    return estimate.curve.scale * float(np.sqrt(variance)) / term.multiplier_rms


def compute_representer_coefficients(training: TrainingRows, term: Smooth) -> Floats:
    """Return a smooth term's kernel coefficient at each row, under the RKHS norm.

    By the representer theorem it is the row's score divided by the penalty weight.
    """
    by_values = term.compute_multiplier(training.data.model_frame)
    multiplier = 1.0 if by_values is None else by_values
    score = training.row_fit.working.score
    return training.estimate.curve.scale * score * multiplier / (term.lam or np.nan)
