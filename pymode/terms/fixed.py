"""``y ~ x | g`` with many levels: an unpenalized effect per level, stored as an index."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pymode.arrays import Ints
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix, build_indexed_matrix
from pymode.matrix.indexed import build_sparse_identity
from pymode.terms.base import NO_INDICES, Term, TermDesign, TrainingData


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedEffect(Term):
    """Indicator columns for the factor whose code is `label`.

    Attributes
    ----------
    level_count : int
        The number of levels of the factor.
    levels : ndarray of int, or None
        The levels that have a column; None means all but the first.
    """

    kind = "fixed"
    initial_lam = 0.0

    level_count: int
    levels: Ints | None = None

    @classmethod
    def from_row_counts(cls, code: str, row_counts: Ints) -> Self:
        """Omit the empty levels, and a baseline: the first level, or the last if that is empty."""
        levels = np.flatnonzero(row_counts)
        levels = levels[1:] if row_counts[0] else levels[:-1]
        return cls(label=code, lam=0.0, level_count=len(row_counts), levels=levels)

    @property
    def name(self) -> str:
        """The term as written in the formula."""
        return self.label

    @property
    def factors(self) -> list[str]:
        """The code of the factor that the term reads."""
        return [self.label]

    @property
    def column_count(self) -> int:
        return self.level_count - 1 if self.levels is None else len(self.levels)

    def fit_basis(self, training: TrainingData) -> TermDesign:
        return TermDesign(
            term=self,
            columns=self.build_columns(training.model_frame),
            atoms=np.zeros((self.column_count, 0)),
            atom_rows=NO_INDICES,
        )

    def build_columns(self, model_frame: ModelFrame) -> Matrix:
        row_levels = model_frame.get_level_codes(self.label)[:, None]
        selected_levels = slice(1, None) if self.levels is None else self.levels
        basis = build_sparse_identity(self.level_count)[:, selected_levels]
        return build_indexed_matrix(row_levels, np.ones(row_levels.shape), basis)

    def reset_hyperparameters(self) -> Self:
        return self

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"count": self.level_count, "levels": self.levels}

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {
            "level_count": state["count"],
            "levels": state["levels"],
        }
