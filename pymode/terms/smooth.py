"""The base class of smooth terms, which handles ``by=``, centering and the penalty's norm.

A subclass supplies `compute_features`, as an mgcv smooth supplies its basis and leaves the rest to
``smoothCon``. Features are scaled so that the sum of their squared coefficients is the term's norm.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from pymode.arrays import TINY, Floats, Ints, select_spaced_indices
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import DenseMatrix, Matrix, build_indexed_matrix
from pymode.matrix.indexed import expand_rows
from pymode.options import require_count
from pymode.solver.norms import Norm
from pymode.terms.base import Term, TermDesign, TrainingData, compute_by_multiplier
from pymode.terms.request import SUMMARY_ROWS, SmoothRequest, select_nonzero_rows

SHARED_OPTIONS = ("by", "k", "bs", "lam")
MIN_K = 3
# Limits for storing a term by its predictor's distinct values. A product of two such terms costs
# the square of their number.
MAX_DISTINCT_VALUES = 1_200
MIN_ROWS_PER_VALUE = 15
MIN_SPARSE_LEVELS = 8  # from this many equal levels, a level's smooth is stored only at its rows


class FittedFeatures(NamedTuple):
    """The result of `Smooth.fit_features`.

    `features` has a row for each point. `atoms` and `atom_rows` are as in `TermDesign`.
    """

    term: Smooth
    features: Floats
    atoms: Floats
    atom_rows: Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class Smooth(Term):
    """A function of `predictors`, with the columns ``(features @ rotation - offset) * by``.

    Attributes
    ----------
    function : str
        The name of the function that creates the term in a formula.
    options : tuple of str
        The keywords that it accepts in addition to `SHARED_OPTIONS`.
    name : str
        The term as written in the formula, which the smooths for all levels of `by` share.
    predictors : tuple of str
        The code of each predictor.
    by : str or None
        The code of a numeric predictor that multiplies the function, or of a factor.
    level : int or None
        If `by` is a factor, the level outside which the term is zero.
    k : int or None
        The user's limit on the number of features.
    rotation : ndarray of shape (feature_count, column_count), or None
        Any change of basis that the penalty's norm requires.
    offset : ndarray of shape (column_count,)
        The weighted means of the rotated features if the term is centered, and otherwise zeros.
    """

    initial_lam = 1e-3
    function: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = ()

    name: str
    predictors: tuple[str, ...]
    by: str | None
    level: int | None
    k: int | None = None
    rotation: Floats | None = None
    offset: Floats = field(default_factory=lambda: np.zeros(0))

    # Methods for a subclass to override

    @classmethod
    def supports_request(cls, request: SmoothRequest) -> bool:
        """Return whether this call of `function` should create a term of this class."""
        return True

    @classmethod
    def build_fields(cls, request: SmoothRequest) -> dict[str, Any]:
        """Return the values of the fields that the subclass adds, by name."""
        return {}

    @abstractmethod
    def compute_features(self, points: Floats) -> Floats:
        """Return a new array of shape (len(points), feature_count), which the caller may modify."""

    def compute_raw_features(self, points: Floats) -> Any:
        """Return the raw columns at `points`, without the `by` multiplier."""
        return self._compute_rotated_features(points) - self.offset

    def compute_coordinate(self, points: Floats) -> Floats | None:
        """Return the scalar of which the features are smooth functions; None if there is none."""
        return points[:, 0] if points.shape[1] == 1 else None

    def fit_features(
        self, points: Floats, row_order: Ints, training: TrainingData
    ) -> FittedFeatures:
        """Fit the basis to ``points[row_order]``, and evaluate it at all `points`."""
        features = self.compute_features(points)
        atom_count = self.count_atoms(row_order, training.norm)
        atom_rows = row_order[select_spaced_indices(len(row_order), atom_count)]
        return FittedFeatures(
            term=self, features=features, atoms=features[atom_rows].T, atom_rows=atom_rows
        )

    def count_atoms(self, row_order: Ints, norm: Norm) -> int:
        """Return the number of rows that have a kernel coefficient under `norm`."""
        return int(min(len(row_order), norm.max_atoms))

    def supports_norm(self, norm: Norm) -> bool:
        """Return whether `norm` is defined for the term, so that a search can use it."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        """The values of the term's options, as the user would pass them."""
        return {}

    @property
    def description(self) -> str:
        """The kind of smooth, for the summary."""
        kernel = self.settings.get("kernel", self.kind)
        return kernel if isinstance(kernel, str) else "callable"

    def iter_notes(self) -> Iterator[str]:
        """Yield any warnings for the summary."""
        yield from ()

    # Methods that all smooth terms share

    @classmethod
    def from_request(cls, request: SmoothRequest, response_scale: float) -> Self:
        """Validate the options of `request`, and return the term, without a fitted basis."""
        call = request.call
        for option_name in call.options:
            if option_name not in (*cls.options, *SHARED_OPTIONS):
                raise ValueError(
                    f"{call.format_code(call.options)} is a {cls.kind} term, which takes no "
                    f"{option_name}=. Remove that option."
                )
        k = request.get_option("k")
        if k is not None:
            require_count(f"k in {call.label}", k, MIN_K)
        term = cls(
            label=request.label,
            lam=0.0,  # set below, because its unit depends on the other fields
            name=call.label,
            predictors=call.predictors,
            by=call.by,
            level=request.level,
            k=k,
            **cls.build_fields(request),
        )
        norm = request.training.norm
        lam_unit = norm.compute_lambda_unit(
            term.count_atoms(request.row_order, norm), response_scale
        )
        lam_fields = cls.build_lam_fields(request.get_option("lam"), keys=[], lam_unit=lam_unit)
        return replace(term, **lam_fields)

    @property
    def factors(self) -> list[str]:
        """The code of each factor that the term reads."""
        return [*self.predictors, self.by] if self.by else [*self.predictors]

    @property
    def shared_label(self) -> str:
        return self.name

    @property
    def column_count(self) -> int:
        return len(self.offset)

    def compute_multiplier(self, model_frame: ModelFrame) -> Floats | None:
        """Return the multiplier of the function at each row; None without `by`."""
        return compute_by_multiplier(model_frame, self.by, self.level)

    def find_level_rows(self, model_frame: ModelFrame) -> Ints | None:
        """Return the indices of the rows of `level`; None unless they are a small fraction.

        If the level has no rows, the result is row 0, at which the term is zero.
        """
        if self.by is None or self.level is None:
            return None
        row_indices = np.flatnonzero(model_frame.get_level_codes(self.by) == self.level)
        if max(len(row_indices), 1) * MIN_SPARSE_LEVELS > model_frame.row_count:
            return None
        return row_indices if len(row_indices) else np.zeros(1, dtype=np.intp)

    def build_within_level(
        self, model_frame: ModelFrame, build_matrix: Callable[[ModelFrame], Matrix]
    ) -> Matrix:
        """Return ``build_matrix(model_frame)``, evaluated only at the rows of a small `level`."""
        level_rows = self.find_level_rows(model_frame)
        if level_rows is None:
            return build_matrix(model_frame)
        level_matrix = build_matrix(model_frame.take(level_rows))
        return expand_rows(level_matrix, level_rows, model_frame.row_count)

    def fit_basis(self, training: TrainingData) -> TermDesign:
        row_count = training.model_frame.row_count
        level_rows = self.find_level_rows(training.model_frame)
        if level_rows is None or not training.weights[level_rows].any():
            return self._fit_basis_on_all_rows(training)
        # Fit on the rows of the level alone, and then convert their indices back.
        index_in_level = np.full(row_count, -1)
        index_in_level[level_rows] = np.arange(len(level_rows))
        level_order = index_in_level[training.row_order]
        level_training = training._replace(
            model_frame=training.model_frame.take(level_rows),
            weights=training.weights[level_rows],
            row_order=level_order[level_order >= 0],
        )
        level_design = self._fit_basis_on_all_rows(level_training)
        return TermDesign(
            term=level_design.term,
            columns=expand_rows(level_design.columns, level_rows, row_count),
            atoms=level_design.atoms,
            atom_rows=level_rows[level_design.atom_rows],
        )

    def _fit_basis_on_all_rows(self, training: TrainingData) -> TermDesign:
        """Fit the features, rotate them as the norm requires, and center them."""
        points = training.model_frame.compute_coordinates(self.predictors)
        multiplier = self.compute_multiplier(training.model_frame)
        if self.k:
            training = training._replace(max_rank=min(self.k, training.max_rank))
        row_order = select_nonzero_rows(training.row_order, multiplier)
        weights = training.weights if multiplier is None else training.weights * multiplier**2

        value_indices = None
        if (
            not training.norm.penalizes_coefficients
        ):  # such a norm needs a kernel coefficient per row
            points, value_indices = deduplicate_points(points)
        if value_indices is not None:
            # From here on, each distinct value is one row, with the total weight of its rows.
            row_order = pd.unique(value_indices[row_order])
            weights = np.bincount(value_indices, weights).astype(float)
            training = training._replace(weights=weights)

        fitted = self.fit_features(points, row_order, training)
        rotation, atoms = training.norm.rotate_features(fitted.atoms)
        features = _rotate_features(fitted.features, rotation)
        if training.has_constant or multiplier is not None:  # the linear terms hold the constant
            offset = weights @ features / max(weights.sum(), TINY)
        else:
            offset = np.zeros(features.shape[1])
        term = replace(fitted.term, rotation=rotation, offset=offset)
        return TermDesign(
            term=term,
            columns=term._convert_to_columns(features, multiplier, value_indices),
            atoms=atoms,
            atom_rows=fitted.atom_rows,
        )

    def build_columns(self, model_frame: ModelFrame) -> Matrix:
        return self.build_within_level(model_frame, self._build_columns_at_all_rows)

    def _build_columns_at_all_rows(self, model_frame: ModelFrame) -> Matrix:
        points, value_indices = deduplicate_points(model_frame.compute_coordinates(self.predictors))
        features = self._compute_rotated_features(points)
        return self._convert_to_columns(
            features, self.compute_multiplier(model_frame), value_indices
        )

    def _compute_rotated_features(self, points: Floats) -> Floats:
        return _rotate_features(self.compute_features(points), self.rotation)

    def _convert_to_columns(
        self, features: Floats, multiplier: Floats | None, value_indices: Ints | None
    ) -> Matrix:
        """Return ``(features - offset)[value_indices] * multiplier``, overwriting `features`."""
        features -= self.offset
        if value_indices is not None:
            entries = np.ones(len(value_indices)) if multiplier is None else multiplier
            return build_indexed_matrix(value_indices[:, None], entries[:, None], features)
        if multiplier is not None:
            features *= multiplier[:, None]
        return DenseMatrix(features)

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        return replace(self, lam=min(self.lam, max_lam)) if self.tunes_lam else self

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "name": self.name,
            "predictors": self.predictors,
            "by": self.by,
            "level": self.level,
            "k": self.k,
            "rotation": self.rotation,
            "offset": self.offset,
        }

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        return super().read_fields(state) | {
            "name": state["name"],
            "predictors": state["predictors"],
            "by": state["by"],
            "level": state["level"],
            "k": state["k"],
            "rotation": state["rotation"],
            "offset": state["offset"],
        }


def _rotate_features(features: Floats, rotation: Floats | None) -> Floats:
    """Return ``features @ rotation`` in column-major order, or `features` if there is none."""
    return features if rotation is None else (rotation.T @ features.T).T


def deduplicate_points(points: Floats) -> tuple[Floats, Ints | None]:
    """Return the distinct values of a single predictor, and each row's index into them.

    Most real predictors are rounded, so this stores a term exactly with one index per row. If the
    rows are few or the distinct values many, the result is ``(points, None)``.
    """
    row_count, dimension = points.shape
    if dimension != 1 or row_count <= MIN_ROWS_PER_VALUE * MAX_DISTINCT_VALUES // 2:
        return points, None
    if (
        len(pd.unique(points[:SUMMARY_ROWS, 0])) > MAX_DISTINCT_VALUES
    ):  # a cheap test on the first rows
        return points, None
    value_indices, values = pd.factorize(points[:, 0])
    if len(values) > min(MAX_DISTINCT_VALUES, row_count // MIN_ROWS_PER_VALUE):
        return points, None
    return values[:, None], value_indices
