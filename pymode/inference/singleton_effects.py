"""The effects of singleton levels, which are recovered after the fit from the excluded rows."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
lazy from scipy.sparse.linalg import spsolve

from pymode.arrays import Floats, Ints, Mask
from pymode.data.singletons import (
    Singletons,
    count_singleton_levels,
    get_level_bounds,
    get_level_indices,
    split_by_fixed_effect,
)
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import build_index_matrix
from pymode.matrix.indexed import build_sparse_identity


class SingletonEffects(NamedTuple):
    """What the singleton levels add to the linear predictor.

    Attributes
    ----------
    is_singleton, effects
        Arrays over the levels of each fixed effect, by factor code. Other levels have effect 0.
    standard_error
        The standard error of every effect: the noise scale of one row, on the link's scale.
    """

    is_singleton: dict[str, Mask]
    effects: dict[str, Floats]
    standard_error: float

    @property
    def row_count(self) -> int:
        """The number of excluded rows."""
        return sum(int(mask.sum()) for mask in self.is_singleton.values())

    def compute_errors(self, frame: ModelFrame) -> Floats:
        """Return the standard error that singleton levels add at each row of `frame`."""
        return self.standard_error * np.sqrt(count_singleton_levels(self.is_singleton, frame))

    def compute_error_loadings(self, frame: ModelFrame) -> sparse.csr_array:
        """Return L such that ``L L'`` is the covariance of the effects at the rows of `frame`."""
        blocks = [
            build_sparse_identity(len(mask))[:, np.flatnonzero(mask)][_get_codes(frame, code)]
            for code, mask in self.is_singleton.items()
        ]
        return self.standard_error * sparse.hstack(blocks, format="csr")


def _get_codes(frame: ModelFrame, code: str) -> Ints:
    """Return the level codes of the factor `code`. An empty `frame` may lack the factor."""
    return frame.get_level_codes(code) if frame.row_count else np.zeros(0, dtype=np.intp)


def solve_for_singleton_levels(singletons: Singletons, targets: Floats) -> dict[str, Floats]:
    """Return the values of the singleton levels whose sum at each excluded row is its target.

    Parameters
    ----------
    singletons
        The singleton levels, and the rows that were excluded with them.
    targets : ndarray of shape (..., excluded rows)
        The right-hand sides.

    Returns
    -------
    dict
        An array of shape (..., levels) by factor code, which is 0 at all other levels.
    """
    design = singletons.datasets[0].design
    level_count = get_level_bounds(design)[-1]
    indices = np.vstack(
        [get_level_indices(design, data.model_frame) for data in singletons.datasets]
    )
    indicators = build_index_matrix(indices, np.ones(indices.shape), level_count)
    # In order of removal the system is triangular up to a row permutation, so LU has no fill-in.
    system = indicators.tocsc()[:, singletons.removal_order]
    solved = spsolve(system, targets.T, permc_spec="NATURAL")
    values = np.zeros((*targets.shape[:-1], level_count))
    values[..., singletons.removal_order] = solved.T.reshape(targets.shape)
    return split_by_fixed_effect(design, values)
