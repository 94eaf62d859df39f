"""An exact active-set solver for the weighted lasso, which collinear columns do not slow down."""

from typing import Any

import numpy as np

from pymode.arrays import Floats
from pymode.matrix import Matrix, add_jitter, as_array

MAX_ITERATIONS = 2000
# A coefficient enters the active set when its gradient exceeds its threshold by both tolerances.
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-15
MIN_ROWS_PER_COLUMN_FOR_GRAM = 4  # above it, products are cheaper through the Gram matrix
MIN_SPARSITY_RATIO = 4  # of all columns to those in use, above which only the latter are read


def solve_weighted_lasso(
    design_matrix: Matrix,
    atoms: Any,
    weights: Floats,
    weighted_response: Floats,
    strength: Floats,
    start: Floats,
) -> Floats:
    """Minimize ``sum(w (y - X A c)^2) + sum(strength |c|)`` over c.

    Each iteration solves the problem on the active coefficients with their signs fixed. If one
    would change sign, the step ends where it reaches zero, and it leaves the active set. Otherwise
    the coefficient that most violates the optimality conditions enters. Every iteration lowers the
    objective.

    Parameters
    ----------
    design_matrix
        X, of shape (row_count, column_count).
    atoms
        A, a dense or sparse array of shape (column_count, atom_count).
    weights, weighted_response
        w and ``w * y``, of shape (row_count,).
    strength, start
        The penalty weights and the starting value of c, of shape (atom_count,).

    Returns
    -------
    ndarray of shape (atom_count,)
    """
    coef = start.copy()
    active = np.flatnonzero((coef != 0) | (strength == 0))
    signs = np.sign(coef)
    threshold = strength / 2
    moments = design_matrix.rmatvec(weighted_response)
    row_count, column_count = design_matrix.shape
    is_tall = row_count > MIN_ROWS_PER_COLUMN_FOR_GRAM * column_count
    gram = design_matrix.compute_gram(weights) if is_tall else None
    # X'WX times the active atoms, with a column for each in the order of `active`.
    gram_atoms = _multiply_by_gram(design_matrix, weights, gram, as_array(atoms[:, active]))
    for _ in range(MAX_ITERATIONS):
        active_atoms = atoms[:, active]
        active_coef = coef[active]
        hessian = add_jitter(active_atoms.T @ gram_atoms)
        score = (moments - gram_atoms @ active_coef) @ active_atoms
        step = np.linalg.solve(hessian, score - threshold[active] * signs[active])

        changes_sign = (threshold[active] > 0) & ((active_coef + step) * signs[active] < 0)
        if changes_sign.any():
            fractions_to_zero = np.where(
                changes_sign, -active_coef / np.where(changes_sign, step, 1), np.inf
            )
            leaving = int(fractions_to_zero.argmin())
            coef[active] += fractions_to_zero[leaving] * step
            coef[active[leaving]] = 0.0
            active = np.delete(active, leaving)
            gram_atoms = np.delete(gram_atoms, leaving, axis=1)
            if fractions_to_zero[leaving] == 0:  # it had entered only through rounding error
                break
            continue

        coef[active] += step
        gradient = (moments - gram_atoms @ coef[active]) @ atoms
        violations = np.abs(gradient) - threshold * (1 + RELATIVE_TOLERANCE)
        violations[active] = 0.0
        entering = int(violations.argmax())
        if violations[entering] <= ABSOLUTE_TOLERANCE:
            break
        signs[entering] = np.sign(gradient[entering])
        active = np.append(active, entering)
        new_column = _multiply_by_gram(design_matrix, weights, gram, as_array(atoms[:, [entering]]))
        gram_atoms = np.hstack([gram_atoms, new_column])
    return coef


def _multiply_by_gram(
    design_matrix: Matrix, weights: Floats, gram: Floats | None, vectors: Floats
) -> Floats:
    """Return ``X'WX @ vectors``, from the rows if `gram` is None."""
    if gram is not None:
        return gram @ vectors
    used_columns = np.flatnonzero(vectors.any(axis=1))
    if MIN_SPARSITY_RATIO * len(used_columns) < len(vectors):  # a slope's atom is a single column
        fitted = design_matrix.select_columns(used_columns).matvec(vectors[used_columns].T)
    else:
        fitted = design_matrix.matvec(vectors.T)
    return design_matrix.rmatvec(weights * fitted).T
