"""``(1 | g)`` and ``(0 + x | g)``: a coefficient for each level, with a common normal prior."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pymode.arrays import Floats
from pymode.formula.design import Design
from pymode.formula.grouping_terms import RandomEffectSpec
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix, build_indexed_matrix
from pymode.matrix.indexed import build_sparse_identity
from pymode.terms.base import NO_INDICES, Term, TermDesign, TrainingData, compute_by_multiplier


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomEffect(Term):
    """A random intercept or slope for each level of a factor. A new level's effect is zero.

    Attributes
    ----------
    name : str
        The term as written in the formula.
    group : str
        The text to the right of the bar.
    coefficient : str
        The name of the coefficient that varies, such as ``"Intercept"``.
    grouping : str
        The code of the factor that holds the levels of `group`.
    level_count : int
        The number of levels. A new level has the code `level_count`.
    by : str or None
        The code of the slope's predictor; None for an intercept.
    level : int or None
        If `by` is a factor, the level whose indicator multiplies the effect.
    multiplier_rms : float
        The root mean square of that predictor or indicator, by which the columns are divided.
    """

    kind = "random"
    initial_lam = 1e-3
    is_variance = True

    name: str
    group: str
    coefficient: str
    grouping: str
    level_count: int
    by: str | None
    level: int | None
    multiplier_rms: float

    @classmethod
    def iter_terms(
        cls, effect: RandomEffectSpec, design: Design, training: TrainingData, lam: Any
    ) -> Iterator[Self]:
        """Yield the term for `effect`, or one for each level if its slope is a factor."""
        _validate_effect(effect, design, training)
        by = effect.slope
        slope_levels = design.factors[by].levels if by else None
        suffixes: dict[int | None, str] = {None: ""}
        if slope_levels:
            first_level = int(effect.has_baseline)
            suffixes = {
                level: f"[{slope_levels[level]}]" for level in range(first_level, len(slope_levels))
            }
        for level, suffix in suffixes.items():
            multiplier = compute_by_multiplier(training.model_frame, by, level)
            rms = 1.0 if multiplier is None else float(np.sqrt(training.weights @ multiplier**2))
            label = effect.label + suffix
            yield cls(
                label=label,
                name=effect.label,
                group=effect.group,
                coefficient=by + suffix if by else "Intercept",
                grouping=effect.grouping,
                level_count=design.factors[effect.grouping].column_count,
                by=by,
                level=level,
                multiplier_rms=rms or 1.0,
                **cls.build_lam_fields(lam, keys=[label, effect.label], lam_unit=1.0),
            )

    @property
    def factors(self) -> list[str]:
        """The code of each factor that the term reads."""
        return [self.grouping, self.by] if self.by else [self.grouping]

    @property
    def column_count(self) -> int:
        return self.level_count

    def fit_basis(self, training: TrainingData) -> TermDesign:
        return TermDesign(
            term=self,
            columns=self.build_columns(training.model_frame),
            atoms=np.zeros((self.level_count, 0)),
            atom_rows=NO_INDICES,
        )

    def build_columns(self, model_frame: ModelFrame) -> Matrix:
        row_levels = model_frame.get_level_codes(self.grouping)[:, None]
        # The last row, of zeros, is for new levels.
        basis = build_sparse_identity(self.level_count + 1, self.level_count)
        return build_indexed_matrix(row_levels, self._compute_entries(model_frame)[:, None], basis)

    def compute_new_level_entries(self, model_frame: ModelFrame) -> Floats:
        """Return the multiplier of the effect at rows of a new level, and zero at other rows."""
        is_new_level = model_frame.get_level_codes(self.grouping) == self.level_count
        return self._compute_entries(model_frame) * is_new_level

    def _compute_entries(self, model_frame: ModelFrame) -> Floats:
        """Return the normalized multiplier of each row's effect."""
        multiplier = compute_by_multiplier(model_frame, self.by, self.level)
        return (
            np.ones(model_frame.row_count)
            if multiplier is None
            else multiplier / self.multiplier_rms
        )

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        return replace(self, lam=min(self.lam, max_lam)) if self.tunes_lam else self

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "name": self.name,
            "group": self.group,
            "coefficient": self.coefficient,
            "grouping": self.grouping,
            "count": self.level_count,
            "by": self.by,
            "level": self.level,
            "size": self.multiplier_rms,
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {
            "name": state["name"],
            "group": state["group"],
            "coefficient": state["coefficient"],
            "grouping": state["grouping"],
            "level_count": state["count"],
            "by": state["by"],
            "level": state["level"],
            "multiplier_rms": state["size"],
        }


def _validate_effect(effect: RandomEffectSpec, design: Design, training: TrainingData) -> None:
    """Raise ValueError if `effect` does not suit the penalty or the data."""
    if training.norm.penalizes_coefficients:
        raise ValueError(f'{effect.label} has a normal prior, which requires penalty="rkhs".')
    level_count = design.factors[effect.grouping].column_count
    row_count = training.model_frame.row_count
    if not 1 < level_count < row_count:
        raise ValueError(
            f"{effect.label} needs at least two levels, and fewer levels than rows; "
            f"{effect.group!r} has {level_count} levels in {row_count} rows."
        )
    if effect.slope:
        slope = design.factors[effect.slope]
        if not slope.levels and slope.column_count > 1:
            raise ValueError(
                f"The slope in {effect.label} must be one numeric column or a factor; "
                f"{effect.slope} has {slope.column_count} columns."
            )
