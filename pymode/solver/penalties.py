"""Penalties on the coefficients. Each solves its own penalized least-squares subproblem.

Arrays of a batch have one row for each fit. The penalized coefficients, `coef`, are those of the
design matrix's columns, except under a `Lasso`, where `Penalty.expand_coefficients` maps to them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.linalg import cholesky, eigh, null_space, solve_triangular
lazy from scipy.optimize import nnls

from pymode.arrays import TINY, Floats, Mask
from pymode.matrix import DenseMatrix, Matrix
from pymode.matrix.symmetric_matrix import (
    MAX_DENSE_COLUMNS,
    SPARSE_THRESHOLD,
    FactoredMatrix,
    SymmetricMatrix,
    add_jitter,
    as_array,
    compute_covariance_root,
    invert_information,
)
from pymode.solver.lasso import solve_weighted_lasso
from pymode.solver.losses import QuadraticBound

# Any step under twice the minimizer of a quadratic upper bound still lowers the objective.
MAX_OVERRELAXATION = 1.9
NEWTON_DAMPING = 1e-4  # added to the Hessian's eigenvalues, relative to the IRLS matrix
CHOLESKY_JITTER = 1e-11  # relative to the diagonal
CONSTRAINT_TOLERANCE = 1e-7  # a constraint within this of zero is binding
NULL_SPACE_TOLERANCE = 1e-8
NNLS_ITERATIONS_PER_CONSTRAINT = 50

# What a penalty keeps between the steps of one solve. Each array has a row for each fit.
type StepCache = dict[str, Floats]


class Step(NamedTuple):
    """One step of each fit in a batch.

    Attributes
    ----------
    coef_change, fitted_change
        The changes in the penalized coefficients and in the linear predictor.
    squared_size
        The squared weighted norm of the plain IRLS step, by which convergence is judged.
    """

    coef_change: Floats
    fitted_change: Floats
    squared_size: Floats


def _compute_row_dots(first: Floats, second: Floats) -> Floats:
    """Return the dot product of each row of `first` with the same row of `second`."""
    return np.einsum("ij,ij->i", first, second)


def _apply_inverses(inverses: Any, vectors: Floats) -> Floats:
    """Multiply each row of `vectors` by its matrix, from a 3-D array or an array of objects."""
    if inverses.dtype == object:
        pairs = zip(inverses, vectors, strict=True)
        return np.array([inverse @ vector for inverse, vector in pairs])
    return (inverses @ vectors[:, :, None])[:, :, 0]


def build_pseudo_data(information: SymmetricMatrix, moments: Floats) -> tuple[Matrix, Floats]:
    """Return a square X and a y for which ``X'X = information`` and ``X'y = moments``."""
    root = cholesky(add_jitter(as_array(information), CHOLESKY_JITTER * information.diagonal()))
    return DenseMatrix(root), solve_triangular(root.T, moments, lower=True)


@dataclass(frozen=True)
class Penalty(ABC):
    """The penalty ``sum(strength * |coef|^power)``.

    Attributes
    ----------
    name
        The key in `PENALTIES` and in saved files.
    power
        The exponent: 2 for a ridge penalty, and 1 for a lasso.
    strength
        The weight of each coefficient: one vector for all fits, or a row for each fit.
    """

    name: ClassVar[str]
    power: ClassVar[int]
    strength: Floats

    def expand_coefficients(self, coef: Floats) -> Floats:
        """Return the coefficients of the design matrix's columns."""
        return coef

    def transform_gradient(self, gradient: Floats) -> Floats:
        """Convert a gradient in the columns' coefficients to one in the penalized coefficients."""
        return gradient

    def compute_value(self, coef: Floats) -> Floats:
        """Return the penalty of each fit."""
        return (self.strength * np.abs(coef) ** self.power).sum(axis=-1)

    def scale_strength(self, factor: float) -> Self:
        """Return the penalty multiplied by `factor`."""
        return replace(self, strength=self.strength * factor)

    def select_fits(self, is_selected: Mask) -> Self:
        """Return the penalty for a subset of the batch."""
        if self.strength.ndim == 2:
            return replace(self, strength=self.strength[is_selected])
        return self

    def get_state(self) -> dict[str, Any]:
        """Return the name, and the keyword arguments with which ``PENALTIES[name]`` rebuilds it.

        The keys are stored in saved files, so the constructor's parameters must keep their names.
        """
        return {"name": self.name, "strength": self.strength}

    @abstractmethod
    def solve_least_squares(
        self, design_matrix: Matrix, weights: Floats, weighted_response: Floats, start: Floats
    ) -> Floats:
        """Minimize ``sum(w (y - X beta)^2) + penalty`` for each fit in a batch.

        Parameters
        ----------
        design_matrix
            X, of shape (row_count, column_count).
        weights, weighted_response
            w and ``w * y``, of shape (batch_size, row_count).
        start
            Starting coefficients, of shape (batch_size, column_count).

        Returns
        -------
        ndarray of shape (batch_size, column_count)
        """

    def solve_normal_equations(self, information: SymmetricMatrix, moments: Floats) -> Floats:
        """Solve one penalized least-squares problem, given ``X'WX`` and ``X'Wy``."""
        design_matrix, response = build_pseudo_data(information, moments)
        weights = np.ones((1, len(response)))
        start = np.zeros((1, len(self.strength)))
        return self.solve_least_squares(design_matrix, weights, response[None], start)[0]

    @abstractmethod
    def find_free_directions(self, coef: Floats) -> tuple[Floats | None, Floats]:
        """Return the directions in which a solution is free to move, and the ridge along each.

        The directions are rows in the space of `coef`. None stands for the identity matrix.
        """

    def compute_step(
        self,
        design_matrix: Matrix,
        bound: QuadraticBound,
        coef: Floats,
        cache: StepCache,
        is_restart: bool,
    ) -> Step:
        """Return the IRLS step, which minimizes the quadratic bound plus the penalty.

        An override may keep arrays in `cache`, and must recompute them if `is_restart`.
        """
        weighted_response = (
            bound.weight * design_matrix.matvec(self.expand_coefficients(coef)) + bound.score
        )
        coef_change = (
            self.solve_least_squares(design_matrix, bound.weight, weighted_response, coef) - coef
        )
        fitted_change = design_matrix.matvec(self.expand_coefficients(coef_change))
        squared_size = _compute_row_dots(bound.weight, fitted_change * fitted_change)
        return Step(coef_change, fitted_change, squared_size)

    def compute_newton_direction(
        self, design_matrix: Matrix, bound: QuadraticBound, coef: Floats
    ) -> Floats:
        """Return the Newton direction of one fit, or zero if the penalty is not differentiable."""
        return 0 * coef

    def compute_attained_moments(
        self, coef: Floats, information: SymmetricMatrix, moments: Floats
    ) -> Floats:
        """Return the moments ``X'Wy``, less any part that constraints exclude from the fit."""
        return moments

    def compute_bread(self, coef: Floats, information: SymmetricMatrix) -> SymmetricMatrix:
        """Return the outer factor of the sandwich covariance at the solution `coef`.

        It is the inverse of the penalized information within the free directions, which maps a
        change in the summed score to the change in the columns' coefficients.
        """
        directions, ridge = self.find_free_directions(coef)
        if directions is None:
            return invert_information(information, ridge)
        basis = self.expand_coefficients(directions)
        inverse = invert_information(basis @ information @ basis.T, ridge)
        if len(inverse) < SPARSE_THRESHOLD < basis.shape[1]:
            return FactoredMatrix.from_dense_factor(basis.T @ compute_covariance_root(inverse))
        return basis.T @ inverse @ basis


@dataclass(frozen=True)
class Ridge(Penalty):
    """The weighted sum of squares."""

    name = "ridge"
    power = 2

    def solve_least_squares(
        self, design_matrix: Matrix, weights: Floats, weighted_response: Floats, start: Floats
    ) -> Floats:
        gradient = (
            design_matrix.rmatvec(weighted_response - weights * design_matrix.matvec(start))
            - self.strength * start
        )
        return start + _apply_inverses(self._invert_grams(design_matrix, weights), gradient)

    def _invert_grams(self, design_matrix: Matrix, weights: Floats) -> Any:
        """Return the inverse of ``X'WX + diag(strength)`` for each row of `weights`."""
        column_count = design_matrix.shape[1]
        if column_count <= SPARSE_THRESHOLD:
            return invert_information(design_matrix.compute_gram(weights), self.strength)
        # These Gram matrices may be sparse, so their inverses cannot be stacked.
        strengths = np.broadcast_to(self.strength, (len(weights), column_count))
        inverses = (
            invert_information(design_matrix.compute_information(fit_weights), fit_strength)
            for fit_weights, fit_strength in zip(weights, strengths, strict=True)
        )
        return np.fromiter(inverses, dtype=object)

    def solve_normal_equations(self, information: SymmetricMatrix, moments: Floats) -> Floats:
        inverse = invert_information(information, self.strength)
        coef = inverse @ moments
        # One step of iterative refinement, which matters for exact fits.
        return coef + inverse @ (moments - information @ coef - self.strength * coef)

    def find_free_directions(self, coef: Floats) -> tuple[None, Floats]:
        return None, self.strength

    def compute_step(
        self,
        design_matrix: Matrix,
        bound: QuadraticBound,
        coef: Floats,
        cache: StepCache,
        is_restart: bool,
    ) -> Step:
        """Return a Polak-Ribiere conjugate gradient step, preconditioned by the IRLS matrix.

        This needs far fewer factorizations than plain IRLS. The step length comes from the true
        curvature, limited so that the quadratic bound guarantees descent.
        """
        gradient = design_matrix.rmatvec(bound.score) - self.strength * coef
        if is_restart:
            cache["inverses"] = self._invert_grams(design_matrix, bound.weight)
        irls_direction = _apply_inverses(cache["inverses"], gradient)
        squared_size = _compute_row_dots(gradient, irls_direction)
        direction = irls_direction
        if not is_restart:
            numerator = _compute_row_dots(gradient - cache["gradient"], irls_direction)
            momentum = np.maximum(numerator / (cache["squared_size"] + TINY), 0)
            direction = irls_direction + momentum[:, None] * cache["direction"]
        cache.update(gradient=gradient, squared_size=squared_size, direction=direction)

        fitted_change = design_matrix.matvec(direction)
        squared_change = fitted_change * fitted_change
        penalty_curvature = self.compute_value(direction)
        bound_curvature = _compute_row_dots(bound.weight, squared_change) + penalty_curvature
        true_curvature = _compute_row_dots(bound.curvature, squared_change) + penalty_curvature
        curvature = np.maximum(true_curvature, bound_curvature / MAX_OVERRELAXATION)
        step_length = (_compute_row_dots(gradient, direction) / (curvature + TINY))[:, None]
        fitted_change *= step_length
        return Step(step_length * direction, fitted_change, squared_size)

    def compute_newton_direction(
        self, design_matrix: Matrix, bound: QuadraticBound, coef: Floats
    ) -> Floats:
        if design_matrix.shape[1] > MAX_DENSE_COLUMNS:
            return 0 * coef
        # The Hessian is `irls_matrix - excess`, so its generalized eigenvalues are 1 - these.
        excess = design_matrix.compute_gram((bound.weight - bound.curvature).clip(0))
        irls_matrix = add_jitter(design_matrix.compute_gram(bound.weight), self.strength)
        eigenvalues, eigenvectors = eigh(excess, irls_matrix)
        gradient = design_matrix.rmatvec(bound.score) - self.strength * coef
        # Absolute eigenvalues keep this a descent direction where the objective is concave.
        return eigenvectors @ (gradient @ eigenvectors / (abs(1 - eigenvalues) + NEWTON_DAMPING))


@dataclass(frozen=True)
class Lasso(Penalty):
    """The weighted sum of absolute values, where the columns' coefficients are ``atoms @ coef``."""

    name = "lasso"
    power = 1
    atoms: Any

    def expand_coefficients(self, coef: Floats) -> Floats:
        return coef @ self.atoms.T

    def transform_gradient(self, gradient: Floats) -> Floats:
        return gradient @ self.atoms

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"atoms": self.atoms}

    def solve_least_squares(
        self, design_matrix: Matrix, weights: Floats, weighted_response: Floats, start: Floats
    ) -> Floats:
        strengths = np.broadcast_to(self.strength, start.shape)
        solutions = [
            solve_weighted_lasso(
                design_matrix=design_matrix,
                atoms=self.atoms,
                weights=weights[index],
                weighted_response=weighted_response[index],
                strength=strengths[index],
                start=start[index],
            )
            for index in range(len(start))
        ]
        return np.array(solutions)

    def find_free_directions(self, coef: Floats) -> tuple[Floats, Floats]:
        support = np.flatnonzero((coef != 0) | (self.strength == 0))
        unit_vectors = (support[:, None] == np.arange(len(coef))).astype(float)
        return unit_vectors, np.zeros(len(support))


@dataclass(frozen=True)
class Cone(Penalty):
    """The weighted sum of squares where ``constraints @ coef >= 0``, and infinite elsewhere."""

    name = "cone"
    power = 2
    constraints: Floats

    def compute_value(self, coef: Floats) -> Floats:
        is_infeasible = (coef @ self.constraints.T).min(axis=-1) < -CONSTRAINT_TOLERANCE
        return np.where(is_infeasible, np.inf, super().compute_value(coef))

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"constraints": self.constraints}

    def solve_least_squares(
        self, design_matrix: Matrix, weights: Floats, weighted_response: Floats, start: Floats
    ) -> Floats:
        hessians = add_jitter(design_matrix.compute_gram(weights), self.strength)
        solutions = [
            self._solve_quadratic_program(hessian, moments)
            for hessian, moments in zip(
                hessians, design_matrix.rmatvec(weighted_response), strict=True
            )
        ]
        return np.array(solutions)

    def _solve_quadratic_program(self, hessian: Floats, moments: Floats) -> Floats:
        """Minimize ``c' hessian c - 2 moments' c`` over the cone.

        In whitened coordinates the dual problem is non-negative least squares (Lawson and Hanson
        1974, chapter 23).
        """
        root = cholesky(hessian + np.diag(CHOLESKY_JITTER * np.diag(hessian)), lower=True)
        unconstrained = solve_triangular(root, moments, lower=True)
        normals = solve_triangular(root, self.constraints.T, lower=True)
        normals /= np.linalg.norm(normals, axis=0) + TINY
        max_iterations = NNLS_ITERATIONS_PER_CONSTRAINT * normals.shape[1]
        multipliers, _ = nnls(normals, -unconstrained, maxiter=max_iterations)
        return solve_triangular(root.T, unconstrained + normals @ multipliers)

    def find_free_directions(self, coef: Floats) -> tuple[Floats | None, Floats]:
        binding = self.constraints[self.constraints @ coef < CONSTRAINT_TOLERANCE]
        is_constrained = binding.any(axis=0)
        if not is_constrained.any():
            return None, self.strength
        # The null space of the binding constraints, rotated so that the ridge is diagonal in it.
        null_basis = null_space(binding[:, is_constrained], rcond=NULL_SPACE_TOLERANCE)
        ridge, rotation = np.linalg.eigh(null_basis.T * self.strength[is_constrained] @ null_basis)
        identity = np.eye(len(coef))
        null_directions = (null_basis @ rotation).T @ identity[is_constrained]
        directions = np.vstack([identity[~is_constrained], null_directions])
        return directions, np.r_[self.strength[~is_constrained], ridge.clip(0)]

    def compute_attained_moments(
        self, coef: Floats, information: Floats, moments: Floats
    ) -> Floats:
        # The Lagrange multipliers act mostly in rough directions, which the term tests ignore.
        is_constrained = self.constraints.any(axis=0)
        return np.where(is_constrained, information @ coef + self.strength * coef, moments)


PENALTIES: dict[str, type[Penalty]] = {
    penalty_class.name: penalty_class for penalty_class in (Ridge, Lasso, Cone)
}
