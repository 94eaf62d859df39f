"""The base class of model terms, and the types that its methods exchange.

A term has hyperparameters: its penalty weight `lam`, and any values on which its basis depends,
such as lengthscales. A variant of a term is a copy with other hyperparameters. Some terms have raw
columns, such as B-splines, which span the columns of every variant.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from pymode.arrays import Floats, Ints
from pymode.formula.factors import as_numbers
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix
from pymode.options import require_positive
from pymode.solver.marginal_likelihood import Evidence
from pymode.solver.norms import Norm

NO_INDICES: Ints = np.zeros(0, dtype=np.intp)


class TrainingData(NamedTuple):
    """The rows and settings from which a term fits its basis.

    Attributes
    ----------
    model_frame : ModelFrame
    weights : ndarray of shape (row_count,)
        The normalized case weights.
    row_order : ndarray of int
        The indices of the rows with positive weight, in the order in which they are subsampled.
    has_constant : bool
        Whether other columns of the model span the constant.
    norm : Norm
        The norm that the penalty measures.
    max_rank : int
        The maximum number of features of a basis.
    is_exact : bool
        Whether the basis is for the final fit, and not an approximation for a search.
    is_noise_model : bool
        Whether the model is of the noise, such as its scale, and therefore on a log scale.
    """

    model_frame: ModelFrame
    weights: Floats
    row_order: Ints
    has_constant: bool
    norm: Norm
    max_rank: int
    is_exact: bool = False
    is_noise_model: bool = False


class TermDesign(NamedTuple):
    """A term with a fitted basis, and its columns at the training rows.

    Attributes
    ----------
    term : Term
    columns : Matrix of shape (row_count, column_count)
    atoms : ndarray or sparse array of shape (column_count, atom_count)
        Under a penalty on the kernel coefficients alpha, the coefficients are ``atoms @ alpha``.
    atom_rows : ndarray of int
        The index of the training row of each alpha; empty unless the term is a smooth.
    """

    term: Term
    columns: Matrix
    atoms: Any
    atom_rows: Ints


class TermLikelihood(Protocol):
    """The marginal likelihood of one term, with the other terms integrated out.

    Attributes
    ----------
    has_rows : bool
        Whether the rows are available, as is required for a variant whose raw columns differ.
    max_rank : int
        The maximum number of features of a variant.
    dispersion : float
        The variance of the score over the information.
    """

    has_rows: bool
    max_rank: int
    dispersion: float

    def __call__(self, term: Term) -> Evidence:
        """Return the optimal `lam` of the variant `term`, and its gain in log likelihood."""

    def count_columns(self, term: Term) -> int:
        """Return the number of columns of the variant `term`."""

    def get_raw_statistics(self) -> tuple[Floats, Floats]:
        """Return the information and the score of the term's raw columns."""

    def compute_evidence(self, information: Floats, score: Floats) -> Evidence:
        """Return the optimal `lam` and its gain, for columns with this information and score."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Term(ABC):
    """A group of columns of the design matrix, with their hyperparameters. Immutable.

    Attributes
    ----------
    kind : str
        The name of the class in saved files.
    initial_lam : float
        The large penalty weight from which tuning starts.
    is_variance : bool
        Whether `lam` determines a variance component that is reported.
    label : str
        A name that is unique in the model.
    lam : float
        The weight of the model's norm of the coefficients in the penalty, in the solver's units.
    tunes_lam : bool
        Whether `lam` is tuned, and not fixed by the user.
    lam_unit : float
        The factor that converts `lam` to the user's units.
    """

    kind: ClassVar[str]
    initial_lam: ClassVar[float]
    is_variance: ClassVar[bool] = False
    label: str
    lam: float
    tunes_lam: bool = False
    lam_unit: float = 1.0

    @classmethod
    def build_lam_fields(cls, lam: Any, keys: list[str], lam_unit: float) -> dict[str, Any]:
        """Return the fields for the user's `lam`: None, a number, or a dict with one of `keys`."""
        value = get_option_entry(lam, keys)
        if value is None:
            return {"lam": cls.initial_lam, "tunes_lam": True, "lam_unit": lam_unit}
        value = require_positive("lam", value, allow_zero=True)
        return {"lam": value / lam_unit, "lam_unit": lam_unit}

    # Columns

    @property
    @abstractmethod
    def column_count(self) -> int:
        """The number of columns, once the basis is fitted."""

    @abstractmethod
    def fit_basis(self, training: TrainingData) -> TermDesign:
        """Fit whatever the columns take from the training rows, such as centers and means."""

    @abstractmethod
    def build_columns(self, model_frame: ModelFrame) -> Matrix:
        """Return the columns at the rows of `model_frame`, once the basis is fitted."""

    def build_raw_columns(self, model_frame: ModelFrame) -> Matrix | None:
        """Return the raw columns, if the term has any. Tuning then needs only their Gram matrix."""
        return None

    @property
    def raw_mapping(self) -> Floats | None:
        """The matrix M with ``columns = raw_columns @ M``; None if the two are the same."""
        return None

    def build_constraints(self) -> Floats:
        """Return the matrix A of the constraints ``A @ coef >= 0`` on the coefficients."""
        return np.zeros((0, self.column_count))

    # Saving

    def to_state(self) -> dict[str, Any]:
        """Return what `build_columns` and the reports need.

        The keys are part of the file format, and do not change when a field is renamed.
        """
        return {"type": self.kind, "label": self.label, "lam": self.lam, "lam_unit": self.lam_unit}

    @classmethod
    def read_fields(cls, state: dict[str, Any]) -> dict[str, Any]:
        """Return the value of every field, by name: the inverse of `to_state`.

        Read each key as ``state[key]``, so that a missing key is an error. A field that only tuning
        uses is not saved, and gets an explicit constant here.
        """
        return {
            "label": state["label"],
            "lam": state["lam"],
            "tunes_lam": False,
            "lam_unit": state["lam_unit"],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild a term from the result of `to_state`. No field takes its default value."""
        try:
            values = cls.read_fields(state)
        except KeyError as error:
            raise ValueError(
                f"The saved {cls.kind} term {state.get('label')!r} lacks the required key {error}. "
                "The file is damaged; save the result again."
            ) from error
        unread_names = [field.name for field in fields(cls) if field.name not in values]
        if unread_names:
            raise TypeError(
                f"{cls.__name__}.read_fields() returns no value for the fields {unread_names}. "
                "Override it to read them from the saved state."
            )
        return cls(**values)

    # Tuning. The defaults suit a term whose only hyperparameter is `lam`.

    @property
    def shared_label(self) -> str:
        """The label that the terms for all levels of one ``by=`` factor share."""
        return self.label

    @property
    def basis_key(self) -> Hashable:
        """The hyperparameters on which the basis depends, as a cache key."""
        return ()

    @property
    def tunes_basis(self) -> bool:
        """Whether any hyperparameter of the basis is tuned."""
        return False

    @property
    def has_free_hyperparameters(self) -> bool:
        """Whether any hyperparameter is tuned, and not fixed."""
        return self.tunes_lam or self.tunes_basis

    @property
    def log_prior(self) -> float:
        """The log prior of the basis's hyperparameters, added to the log marginal likelihood."""
        return 0.0

    def search_hyperparameters(self, likelihood: TermLikelihood, scan: bool) -> Self:
        """Return the variant that maximizes `likelihood` times the prior.

        The search is local; with `scan`, it first tries a wide grid of starting values.
        """
        return self

    def reset_hyperparameters(self) -> Self:
        """Return the term with all hyperparameters free, and at their initial values."""
        return replace(self, lam=self.initial_lam, tunes_lam=True)

    def scale_hyperparameters(self, lengthscale_factor: float, lam_factor: float) -> Self:
        """Multiply free lengthscales by `lengthscale_factor`, and a free `lam` by `lam_factor`."""
        return replace(self, lam=self.lam * lam_factor) if self.tunes_lam else self

    def copy_hyperparameters(self, source: Self) -> Self:
        """Return the term with the values of its free hyperparameters copied from `source`."""
        return replace(self, lam=source.lam) if self.tunes_lam else self

    def increase_flexibility(self, target_edf: float, max_lam: float) -> Self:
        """Return a variant with about `target_edf` degrees of freedom, and `lam` <= `max_lam`.

        Only free hyperparameters change.
        """
        return self


def compute_by_multiplier(
    model_frame: ModelFrame, by: str | None, level: int | None
) -> Floats | None:
    """Return the numeric predictor `by`, or the indicator of its `level`; None without `by`."""
    if by is None:
        return None
    values = as_numbers(model_frame.values[by])[:, 0]
    return values if level is None else 1.0 * (values == level)


def normalize_key(key: Any) -> str:
    """Return a key of an option's dict as a string without whitespace."""
    return "".join(str(key).split())


def get_option_entry(option: Any, keys: list[str], default: Any = None) -> Any:
    """Return the entry of the dict `option` for the first of `keys` that it has, or `default`.

    Whitespace in keys is ignored. An `option` that is not a dict is returned unchanged.
    """
    if not isinstance(option, Mapping):
        return option
    entries = {normalize_key(key): value for key, value in option.items()}
    for key in map(normalize_key, keys):
        if key in entries:
            return entries[key]
    return default
