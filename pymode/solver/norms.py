"""The choices of ``penalty=``: the norm that each applies to a term, and the resulting `Penalty`.

A term's columns are features whose ridge penalty is its squared kernel (RKHS) norm. Its `atoms`
matrix has a row for each feature and a column for each dual coefficient alpha, the coefficient of
the kernel at one row. The features' coefficients are ``atoms @ alpha``.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag

from pymode.arrays import Floats, compute_r_factor
from pymode.matrix.indexed import build_sparse_block_diagonal
from pymode.matrix.symmetric_matrix import SPARSE_THRESHOLD, as_array
from pymode.solver.penalties import Lasso, Penalty, Ridge

MIN_SINGULAR_VALUE = 1e-100


class Norm:
    """The squared kernel norm, and the base class of the other norms.

    Attributes
    ----------
    max_atoms
        The maximum number of rows that have a dual coefficient; 0 if the norm does not use them.
    induces_sparsity
        Whether it sets coefficients to zero. If so, its marginal likelihood has no closed form.
    power
        Its degree of homogeneity: multiplying the response by c multiplies the norm by c**power.
    """

    max_atoms = 0.0
    induces_sparsity = False
    power = 2

    @property
    def penalizes_coefficients(self) -> bool:
        """Whether the norm applies to the dual coefficients, or to a linear model's slopes."""
        return self.max_atoms > 0

    def compute_lambda_unit(self, atom_count: int, scale: float) -> float:
        """Return the user's lambda that equals a lambda of 1 on the response divided by `scale`."""
        return 1.0

    def rotate_features(self, atoms: Floats) -> tuple[Floats | None, Floats]:
        """Return the linear map of the features that the norm needs (or None) and the new atoms."""
        return None, atoms

    def build_penalty(self, lams: list[float], atoms: list[Floats]) -> Penalty:
        """Return the joint penalty of several terms, given the lambda and atoms of each."""
        feature_counts = [term_atoms.shape[0] for term_atoms in atoms]
        return Ridge(np.repeat(lams, feature_counts))

    def compute_dual_coefficients(self, coef: Floats, atoms: list[Floats]) -> list[Floats]:
        """Return each term's dual coefficients, given the solver's coefficients of all terms."""
        feature_counts = [term_atoms.shape[0] for term_atoms in atoms]
        term_coefs = np.split(coef, np.cumsum(feature_counts)[:-1])
        return [
            term_coef @ term_atoms / max(term_atoms.shape[1], 1)
            for term_coef, term_atoms in zip(term_coefs, atoms, strict=True)
        ]


class L2Norm(Norm):
    """The sum of the squared dual coefficients."""

    max_atoms = np.inf

    def compute_lambda_unit(self, atom_count: int, scale: float) -> float:
        return float(atom_count)

    def rotate_features(self, atoms: Floats) -> tuple[Floats, Floats]:
        """Whiten the m atoms, so that the features' ridge penalty is ``m * sum(alpha^2)``."""
        sqrt_count = np.sqrt(atoms.shape[1])
        vectors, singular_values, _ = np.linalg.svd(
            compute_r_factor(atoms.T).T, full_matrices=False
        )
        rotation = vectors * singular_values / sqrt_count
        whitening = (vectors * sqrt_count / np.maximum(singular_values, MIN_SINGULAR_VALUE)).T
        return rotation, whitening @ atoms


class L1Norm(Norm):
    """The sum of the absolute dual coefficients, which the solver optimizes directly."""

    max_atoms = 20_000
    induces_sparsity = True
    power = 1

    def compute_lambda_unit(self, atom_count: int, scale: float) -> float:
        return scale

    def build_penalty(self, lams: list[float], atoms: list[Floats]) -> Penalty:
        if len(atoms) == 1:  # the model has only its unpenalized term
            return super().build_penalty(lams, atoms)
        atom_counts = [term_atoms.shape[1] for term_atoms in atoms]
        strength = np.repeat(lams, atom_counts)
        if len(strength) > SPARSE_THRESHOLD and all(map(sparse.issparse, atoms)):
            return Lasso(strength, build_sparse_block_diagonal(atoms))
        return Lasso(strength, block_diag(*map(as_array, atoms)))

    def compute_dual_coefficients(self, coef: Floats, atoms: list[Floats]) -> list[Floats]:
        atom_counts = [term_atoms.shape[1] for term_atoms in atoms]
        return np.split(coef, np.cumsum(atom_counts)[:-1])


KERNEL_NORM = Norm()
COEFFICIENT_NORM = L2Norm()
NORMS = {"rkhs": KERNEL_NORM, "l2": COEFFICIENT_NORM, "l1": L1Norm()}
