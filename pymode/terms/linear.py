"""Linear terms: unpenalized and orthonormalized, or standardized under a common penalty."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from pymode.arrays import Floats, Ints, Mask, compute_r_factor, iter_chunks
from pymode.formula.model_frame import LinearLayout, ModelFrame
from pymode.matrix import Matrix, as_array, stack_columns
from pymode.matrix.base import iter_columns
from pymode.matrix.dense import MAX_ABS_ENTRY
from pymode.matrix.indexed import build_sparse_identity
from pymode.matrix.symmetric_matrix import compute_covariance_root
from pymode.solver.marginal_likelihood import eliminate_other_columns
from pymode.terms.base import NO_INDICES, Term, TermDesign, TrainingData

ALIAS_TOLERANCE = 1e-7  # relative residual norm below which a column is collinear, as in R's lm
# A factor on that tolerance, since a Gram matrix has half the precision of its columns.
GRAM_TOLERANCE_FACTOR = 100
MIN_RELATIVE_SD = 1e-14  # a column with a smaller sd, relative to its mean, is constant
MAX_ROUNDING_ULPS = 4  # a value this close to its column's center differs only by rounding
MAX_SCALED_ENTRY = 10  # rows are scaled down to this maximum for the QR decomposition
QR_CHUNK_CELLS = 2**22


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearTerm(Term):
    """The columns ``(X[:, column_indices] - shift) @ rotation`` of the formula's linear matrix X.

    Attributes
    ----------
    layout : LinearLayout
        The coding of X.
    column_indices : ndarray of shape (column_count,)
    shift : ndarray of shape (column_count,)
    rotation : ndarray of shape (column_count, column_count) or (column_count,)
        A diagonal matrix is stored as a vector.
    constant_coef : ndarray of shape (X.shape[1],)
        Coefficients b such that ``X @ b`` is 1 at every row; zeros if there are none.
    is_penalized : bool
    """

    kind = "linear"
    initial_lam = 1.0

    layout: LinearLayout
    column_indices: Ints
    shift: Floats
    rotation: Floats
    constant_coef: Floats
    is_penalized: bool = True

    @property
    def column_count(self) -> int:
        return len(self.column_indices)

    def fit_basis(self, training: TrainingData) -> TermDesign:
        return TermDesign(
            term=self,
            columns=self.build_columns(training.model_frame),
            atoms=build_sparse_identity(self.column_count),
            atom_rows=NO_INDICES,
        )

    def build_columns(self, model_frame: ModelFrame) -> Matrix:
        shift, mapping = self._build_affine_map()
        return model_frame.build_linear_matrix(self.layout).apply_affine_map(shift, mapping)

    def reset_hyperparameters(self) -> Self:
        return super().reset_hyperparameters() if self.is_penalized else self

    def select_columns(self, is_selected: Mask) -> Self:
        """Return the term with a subset of its columns. `rotation` must be diagonal."""
        return replace(
            self,
            column_indices=self.column_indices[is_selected],
            shift=self.shift[is_selected],
            rotation=self.rotation[is_selected],
        )

    def build_params_mapping(self) -> Floats:
        """Return the matrix that converts the term's coefficients to coefficients of X."""
        shift, mapping = self._build_affine_map()
        params_mapping = as_array(mapping)
        # The shift adds a constant to the fit, which the columns that span the constant absorb.
        constant_indices = np.flatnonzero(self.constant_coef)
        params_mapping[constant_indices] -= np.outer(
            self.constant_coef[constant_indices], shift @ mapping
        )
        return params_mapping

    def _build_affine_map(self) -> tuple[Floats, Any]:
        """Return `shift` and `rotation`, padded with zeros to all columns of X."""
        total_count = len(self.constant_coef)
        shift = np.zeros(total_count)
        shift[self.column_indices] = self.shift
        shape = (total_count, self.column_count)
        if self.rotation.ndim == 1:
            return shift, sparse.csr_array(
                (self.rotation, (self.column_indices, range(self.column_count))), shape
            )
        mapping = np.zeros(shape)
        mapping[self.column_indices] = self.rotation
        return shift, mapping

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "kept": self.column_indices,
            "shift": self.shift,
            "rotation": self.rotation,
            "level": self.constant_coef,
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {
            "layout": state["layout"],  # saved once per model, and added by `restore_term`
            "column_indices": state["kept"],
            "shift": state["shift"],
            "rotation": state["rotation"],
            "constant_coef": state["level"],
            "is_penalized": True,  # not saved: only `reset_hyperparameters` reads it
        }


def build_slopes_term(
    layout: LinearLayout,
    training: TrainingData,
    column_indices: Ints,
    label: str,
    lam: Any = None,
    lam_unit: float = 1.0,
) -> LinearTerm:
    """Return a term of the linear columns `column_indices`, standardized for a common penalty.

    `lam` is the user's option, and `lam_unit` is as in `Term`.
    """
    matrix = (
        training.model_frame.take(training.row_order)
        .build_linear_matrix(layout)
        .select_columns(column_indices)
    )
    weights = training.weights[training.row_order]
    means = matrix.rmatvec(weights)
    variances = [
        weights @ (column - mean).clip(-MAX_ABS_ENTRY, MAX_ABS_ENTRY) ** 2
        for column, mean in zip(iter_columns(matrix), means, strict=True)
    ]
    sds = np.sqrt(variances)
    # A constant column is divided by its absolute value, or by 1 if it is zero.
    constant_scales = np.where(means == 0, 1.0, np.abs(means))
    scales = np.where(sds > MIN_RELATIVE_SD * np.abs(means), sds, constant_scales)
    return LinearTerm(
        label=label,
        layout=layout,
        column_indices=column_indices,
        shift=means * training.has_constant,
        rotation=1 / scales,
        constant_coef=_build_intercept_coef(layout) * training.has_constant,
        **LinearTerm.build_lam_fields(lam, keys=[label], lam_unit=lam_unit),
    )


def build_shrinkage_terms(layout: LinearLayout, training: TrainingData) -> list[LinearTerm]:
    """Return linear terms with tuned penalties, for a `layout` whose first column is the intercept.

    The terms are the unpenalized intercept, one for each factor's main effect, with exchangeable
    levels, and one for all other columns.
    """
    intercept_coef = _build_intercept_coef(layout)
    intercept = LinearTerm(
        label="linear",
        lam=0.0,
        is_penalized=False,
        layout=layout,
        column_indices=np.zeros(1, dtype=np.intp),
        shift=np.zeros(1),
        rotation=np.eye(1),
        constant_coef=intercept_coef,
    )
    terms = [intercept]
    is_slope = np.arange(len(layout.names)) > 0
    start = 0
    for coding in layout.codings:
        coding_columns = np.arange(
            start, start + training.model_frame.count_subterm_columns(coding)
        )
        start += len(coding_columns)
        is_factor_main_effect = len(coding.factors) == len(coding.contrasts) == 1
        if not is_factor_main_effect or not len(coding_columns):
            continue
        code = coding.factors[0]
        contrast = coding.contrasts[code]
        level_weights = np.bincount(
            training.model_frame.get_level_codes(code), training.weights, minlength=len(contrast)
        )
        # With independent level effects of unit variance, the coefficients of the contrasts have
        # the covariance below. Its root as the rotation makes a ridge penalty that prior.
        effects_to_coef = np.linalg.pinv(contrast - contrast.mean(axis=0))
        factor_term = LinearTerm(
            label=code,
            lam=LinearTerm.initial_lam,
            tunes_lam=True,
            layout=layout,
            column_indices=coding_columns,
            shift=level_weights @ contrast,
            rotation=np.linalg.cholesky(effects_to_coef @ effects_to_coef.T),
            constant_coef=intercept_coef,
        )
        terms.append(factor_term)
        is_slope[coding_columns] = False
    if is_slope.any():
        terms.append(build_slopes_term(layout, training, np.flatnonzero(is_slope), label="slopes"))
    return terms


def _build_intercept_coef(layout: LinearLayout) -> Floats:
    """Return the coefficients that are 1 for the first linear column and 0 for the others."""
    return np.eye(1, len(layout.names))[0]


def build_unpenalized_term(
    layout: LinearLayout, matrix: Matrix, column_indices: Ints, subsample: Ints, row_order: Ints
) -> LinearTerm:
    """Return the unpenalized term, with collinear columns dropped and the rest orthonormalized.

    Parameters
    ----------
    layout : LinearLayout
    matrix : Matrix
        The formula's linear matrix X.
    column_indices : ndarray of int
        The candidate columns of X.
    subsample : ndarray of int
        The rows on which to orthonormalize, if the columns have full rank there.
    row_order : ndarray of int
        All rows with positive weight, which are used otherwise.
    """
    if len(row_order) < len(column_indices):
        raise ValueError(
            f"There are {len(row_order)} usable rows for {len(column_indices)} unpenalised "
            "columns. Drop "
            'terms, or penalise the slopes with penalty="l1" or "l2".'
        )
    transform = _fit_orthonormalization(matrix.take(subsample).select_columns(column_indices))
    if len(transform.column_indices) < len(column_indices) and len(subsample) != len(row_order):
        transform = _fit_orthonormalization(matrix.take(row_order).select_columns(column_indices))
    constant_coef = np.zeros(matrix.shape[1])
    constant_coef[column_indices] += transform.constant_coef
    return LinearTerm(
        label="linear",
        lam=0.0,
        is_penalized=False,
        layout=layout,
        column_indices=column_indices[transform.column_indices],
        shift=transform.shift,
        rotation=transform.rotation,
        constant_coef=constant_coef,
    )


def find_unabsorbed_columns(
    term: LinearTerm, level_indicators: Matrix, model_frame: ModelFrame
) -> Ints:
    """Return the indices in X of the columns of `term` that fixed effects do not absorb.

    These are the intercept, and the columns that are not collinear given `level_indicators`.
    """
    design_matrix = stack_columns([term.build_columns(model_frame), level_indicators])
    slope_columns = slice(1, term.column_count)
    gram = design_matrix.compute_information(np.ones(model_frame.row_count))
    zeros = np.zeros(design_matrix.shape[1])
    within_gram, _ = eliminate_other_columns(gram, zeros, zeros, slope_columns)
    reference_norms = GRAM_TOLERANCE_FACTOR * np.sqrt(gram.diagonal()[slope_columns])
    independent = _find_independent_columns(compute_covariance_root(within_gram).T, reference_norms)
    return term.column_indices[np.r_[0, 1 + independent]]


class _Orthonormalization(NamedTuple):
    """The fields of a `LinearTerm`, relative to the columns of one matrix."""

    column_indices: Ints
    shift: Floats
    rotation: Floats
    constant_coef: Floats


def _fit_orthonormalization(matrix: Matrix) -> _Orthonormalization:
    """Run a QR decomposition that drops each column collinear with earlier ones, as R's lm does."""
    column_count = matrix.shape[1]
    has_intercept = column_count > 0 and bool(
        (matrix.select_columns(slice(1)).toarray() == 1).all()
    )
    constant_coef = np.zeros(column_count)
    shift = np.zeros(column_count)
    if has_intercept:
        constant_coef[0] = 1.0
        shift[1:] = [np.median(column) for column in iter_columns(matrix)][1:]
    scales = np.array(
        [
            _measure_typical_magnitude(_center_values(column, center))
            for column, center in zip(iter_columns(matrix), shift, strict=True)
        ],
        dtype=float,
    )

    # The last column of `r_factor` is for a column of ones, which tests for an implicit intercept.
    r_factor = _compute_augmented_r_factor(matrix, shift, scales)
    independent = _find_independent_columns(r_factor, np.linalg.norm(r_factor, axis=0))
    spans_constant = column_count not in independent
    column_indices = independent[independent < column_count]
    rank = len(column_indices)
    reduced_factor = compute_r_factor(r_factor[:, np.r_[column_indices, column_count]])[:rank]
    rotation = solve_triangular(reduced_factor[:, :-1], np.eye(rank)) if rank else np.eye(0)
    rotation /= scales[column_indices, None]
    if spans_constant and not has_intercept:
        constant_coef[column_indices] = rotation @ reduced_factor[:, -1]
    return _Orthonormalization(
        column_indices=column_indices,
        shift=shift[column_indices],
        rotation=rotation * np.sign(np.diag(rotation)),
        constant_coef=constant_coef,
    )


def _compute_augmented_r_factor(matrix: Matrix, shift: Floats, scales: Floats) -> Floats:
    """Return the R factor of ``[(matrix - shift) / scales, 1] / sqrt(row_count)``, by chunks.

    Rows with large entries are scaled down, so that one outlier cannot make columns collinear.
    """
    row_count, column_count = matrix.shape
    r_factor: Floats = np.zeros((0, column_count + 1))
    for chunk in iter_chunks(row_count, column_count, max(QR_CHUNK_CELLS, 4 * column_count**2)):
        block = _center_values(matrix.take(chunk).toarray(), shift) / scales
        row_maxima = np.abs(block).max(axis=1, initial=0.0)
        row_weights = 1 / np.maximum(row_maxima / MAX_SCALED_ENTRY, 1.0)[:, None]
        augmented = np.c_[block, np.ones(len(block))] * row_weights / np.sqrt(row_count)
        r_factor = compute_r_factor(np.vstack([r_factor, augmented]))
    return r_factor


def _center_values(values: Floats, center: Floats | float) -> Floats:
    """Return ``values - center``, with differences that are only rounding error set to zero."""
    centered = values - center
    centered[np.abs(centered) <= MAX_ROUNDING_ULPS * np.spacing(np.abs(center))] = 0.0
    return centered


def _measure_typical_magnitude(column: Floats) -> float:
    """Return the median absolute value of the nonzero entries, or 1 if there are none."""
    magnitudes = np.abs(column[column != 0])
    return float(np.median(magnitudes)) if len(magnitudes) else 1.0


def _find_independent_columns(matrix: Floats, reference_norms: Floats) -> Ints:
    """Return the columns of `matrix` that are not combinations of earlier ones, by Gram-Schmidt.

    A column is independent if its residual norm exceeds `ALIAS_TOLERANCE` times its reference norm.
    """
    orthonormal = np.zeros((min(matrix.shape), len(matrix)))
    independent: list[int] = []
    for index, column in enumerate(matrix.T):
        basis = orthonormal[: len(independent)]
        residual = column - (basis @ column) @ basis
        residual = residual - (basis @ residual) @ basis  # reorthogonalization, for stability
        residual_norm = np.linalg.norm(residual)
        if residual_norm > ALIAS_TOLERANCE * reference_norms[index]:
            orthonormal[len(independent)] = residual / residual_norm
            independent.append(index)
    return np.array(independent, dtype=np.intp)
