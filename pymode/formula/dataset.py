"""The rows that a model is fitted to, and how they are read from a table.

A *role* is a per-row argument of the model that is outside the formula: weights, groups, time,
event, censoring_strata or offset.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats, Ints, Mask
from pymode.formula.design import Design
from pymode.formula.frames import (
    Table,
    find_non_numeric_cells,
    is_missing,
    is_text,
    require_distinct_labels,
)
from pymode.formula.instruments import find_duplicated_pairs, require_panel_index
from pymode.formula.model_frame import ModelFrame
from pymode.formula.parsed_formula import TermFunctions
from pymode.formula.parser import parse_auxiliary_formula, parse_formula
from pymode.formula.scope import Scope
from pymode.formula.survival import Bounds
from pymode.formula.syntax import quote_name

# A formula's input columns by name, and each role's values under `format_role_key`.
type Columns = dict[str, pd.Series]

NUMERIC_ROLES = ("weights", "event", "offset")  # the others only group or order the rows


@dataclass(frozen=True)
class Dataset:
    """A fitted design with its complete rows, which are those that have no missing value.

    Attributes
    ----------
    design : Design
        The formulas, with their transforms and levels.
    frame : DataFrame
        The columns that the formulas use, at the complete rows.
    roles : DataFrame
        A column for each role that was given, at the same rows.
    role_names : dict
        The column name by which each role was given, or None if it was an array.
    index : Index
        The original index of the complete rows.
    is_complete : ndarray of bool
        The mask of the complete rows among all the rows of the original table.
    response : ndarray of shape (row_count,)
        The evaluated left side.
    model_frame : ModelFrame
        The evaluated factors of the right sides.
    """

    design: Design
    frame: pd.DataFrame
    roles: pd.DataFrame
    role_names: dict[str, str | None]
    index: pd.Index
    is_complete: Mask
    response: Floats
    model_frame: ModelFrame

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def row_counts(self) -> dict[str, int]:
        """The numbers of rows that are used, that have a missing value, and that have weight 0."""
        return tabulate_row_counts(
            total_count=len(self.is_complete),
            complete_count=len(self),
            used_count=int(np.count_nonzero(self.compute_case_weights())),
        )

    @property
    def is_censorable(self) -> bool:
        """Whether ``event=`` or ``Surv()`` specifies which rows are censored."""
        return "event" in self.roles or self.design.response.is_survival

    @cached_property
    def bounds(self) -> Bounds:
        """The interval in which each row's response is known to lie."""
        return read_bounds(self.design, self.frame, self.response, event=self.roles.get("event"))

    def compute_case_weights(self) -> Floats:
        """Return the case weights, normalized to sum to 1."""
        if "weights" not in self.roles:
            return np.full(len(self), 1 / len(self))
        # Divide by the maximum first, so that the sum cannot overflow.
        case_weights = self.roles["weights"].to_numpy(dtype=float) / self.roles["weights"].max()
        return case_weights / case_weights.sum()

    def reweight_rows(self, multipliers: Floats | Mask) -> Dataset:
        """Return the dataset with each row's case weight multiplied by its multiplier."""
        return replace(
            self, roles=self.roles.assign(weights=self.compute_case_weights() * multipliers)
        )

    def take(self, row_indices: Ints | slice) -> Dataset:
        """Return the dataset of the selected complete rows, with no record of incomplete ones."""
        frame = self.frame.iloc[row_indices].reset_index(drop=True)
        return Dataset(
            design=self.design,
            frame=frame,
            roles=self.roles.iloc[row_indices].reset_index(drop=True),
            role_names=self.role_names,
            index=self.index[row_indices],
            is_complete=np.ones(len(frame), dtype=bool),
            response=self.response[row_indices],
            model_frame=self.model_frame.take(row_indices),
        )

    def get_role_values(self, role: str) -> Any:
        """Return a role's values at the complete rows; labels are replaced by integer codes."""
        return self.roles[role].to_numpy() if role in NUMERIC_ROLES else self.encode_role(role)

    def expand_role_values(self, role: str) -> Any:
        """Return `get_role_values` at all the rows of the original table; NaN if incomplete."""
        values = np.full(len(self.is_complete), np.nan)
        values[self.is_complete] = self.get_role_values(role)
        return values

    def encode_role(self, role: str) -> Ints | None:
        """Return a role's labels as integer codes in sorted order, or None if it was not given."""
        return pd.factorize(self.roles[role], sort=True)[0] if role in self.roles else None


@dataclass(frozen=True)
class DatasetReader:
    """Converts a table to a `Dataset`, or each partition of one, under a single design.

    Attributes
    ----------
    design : Design
        The formulas, which are not fitted until `fit_design` is called.
    inputs : list of str
        The columns that the formulas use.
    role_names : dict
        As in `Dataset`.
    missing : {"drop", "raise"}
        The treatment of incomplete rows.
    """

    design: Design
    inputs: list[str]
    role_names: dict[str, str | None]
    missing: str

    def select_columns(self, table: Table) -> Columns:
        """Return the input and role columns of `table`. Each role must be a column name."""
        names_by_key = {name: name for name in self.inputs}
        for role, name in self.role_names.items():
            names_by_key[format_role_key(role)] = str(name)
        return {key: table.get_column(name) for key, name in names_by_key.items()}

    def validate_missing_values(
        self, missing_counts: Mapping[str, int], complete_count: int
    ) -> None:
        """Raise if no row is complete, or if a column has missing values and that is an error."""
        is_forbidden = self.missing == "raise" and any(missing_counts.values())
        if complete_count and not is_forbidden:
            return
        details = ", ".join(
            f"{name!r} in {count} row(s)" for name, count in missing_counts.items() if count
        )
        if not details:
            raise ValueError("data has no rows.")
        if complete_count:
            raise ValueError(f'Values are missing: {details}. Fill them in, or use missing="drop".')
        raise ValueError(f"Values are missing: {details}. No complete row is left.")

    def fit_design(self, rows: pd.DataFrame, index: pd.Index, is_complete: Mask) -> Dataset:
        """Validate the complete `rows`, fit the design to them, and return their dataset.

        `rows` has the keys of `Columns`. `index` and `is_complete` are as in `Dataset`.
        """
        display_names = {
            format_role_key(role): name
            for role, name in self.role_names.items()
            if name and format_role_key(role) not in self.inputs
        }
        for key, column in rows.items():
            require_distinct_labels(column, display_names.get(str(key), str(key)))
        frame, roles = self._split_roles(rows)
        _validate_roles(roles, self.design.scope)
        return self._build_dataset(self.design.fit, frame, roles, index, is_complete)

    def create_dataset(self, rows: pd.DataFrame, index: pd.Index, is_complete: Mask) -> Dataset:
        """Return the dataset of further complete `rows`, after `fit_design` has been called."""
        frame, roles = self._split_roles(rows)
        return self._build_dataset(self.design.evaluate_strictly, frame, roles, index, is_complete)

    def _build_dataset(
        self,
        evaluate: Callable[[pd.DataFrame], tuple[Floats, ModelFrame]],
        frame: pd.DataFrame,
        roles: pd.DataFrame,
        index: pd.Index,
        is_complete: Mask,
    ) -> Dataset:
        """Return the dataset whose response and model frame are ``evaluate(frame)``."""
        response, model_frame = evaluate(frame)
        return Dataset(
            design=self.design,
            frame=frame,
            roles=roles,
            role_names=self.role_names,
            index=index,
            is_complete=is_complete,
            response=response,
            model_frame=model_frame,
        )

    def _split_roles(self, rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the input columns of `rows`, and the role columns under the roles' own names."""
        frame = rows.copy(deep=False)
        role_columns = {role: frame.pop(format_role_key(role)) for role in self.role_names}
        return frame, pd.DataFrame(role_columns, index=rows.index)


def prepare_dataset(
    formula: str,
    data: Any,
    caller_namespace: Mapping[str, Any],
    roles: Mapping[str, Any],
    term_functions: TermFunctions,
    is_joint: bool,
    missing: str = "drop",
    spread: str = "auto",
    skew: str = "auto",
) -> Dataset:
    """Parse a formula, drop the incomplete rows of `data`, and fit the design to the others.

    Parameters
    ----------
    formula
        The formula of the mode.
    data
        Any table that `Table` accepts.
    caller_namespace
        The caller's variables, to which the formulas may refer.
    roles
        By role: a column name, an array with a value for each row, or None.
    term_functions
        The functions that make smooth terms, with the keywords of each.
    is_joint
        Whether a right side with no smooth term becomes one ``s()`` of all its linear factors.
    missing, spread, skew
        As in `modereg`.
    """
    table = Table(data)
    reader, columns = create_reader(
        formula,
        table,
        caller_namespace=caller_namespace,
        roles=roles,
        term_functions=term_functions,
        is_joint=is_joint,
        missing=missing,
        spread=spread,
        skew=skew,
    )
    design = reader.design
    rows, is_complete = design.select_complete_rows(columns)
    has_incomplete_rows = not is_complete.all()
    missing_counts = count_missing_values(columns) if has_incomplete_rows else Counter[str]()
    reader.validate_missing_values(missing_counts, complete_count=len(rows))
    if has_incomplete_rows:
        design.scope.non_numeric_cells = dict(find_non_numeric_cells(columns))
    require_panel_index(
        design.formula.repeated_variables,
        rows[design.panel_columns],
        row_count=len(rows),
        duplicated_pairs=find_duplicated_pairs(rows, design.panel_columns),
    )
    index = table.index[is_complete] if has_incomplete_rows else table.index
    return reader.fit_design(rows, index, is_complete)


def create_reader(
    formula: str,
    table: Table,
    *,
    caller_namespace: Mapping[str, Any],
    roles: Mapping[str, Any],
    term_functions: TermFunctions,
    is_joint: bool,
    missing: str,
    spread: str,
    skew: str,
) -> tuple[DatasetReader, Columns]:
    """Parse the formulas and resolve their names; return a reader and the columns that it uses.

    The parameters are those of `prepare_dataset`.
    """
    scope = Scope(table, caller_namespace)
    role_names = {
        role: value if isinstance(value, str) else None
        for role, value in roles.items()
        if value is not None
    }
    role_columns = [name for name in role_names.values() if name]
    mode_formula = parse_formula(
        formula, scope, term_functions=term_functions, role_columns=role_columns, is_joint=is_joint
    )
    role_values = {
        format_role_key(role): table.resolve_column(roles[role], role) for role in role_names
    }
    if "offset" in role_names:
        # New data must supply the offset too, so an array is given a column name.
        offset_name = role_names["offset"] or _make_unique_name("offset", scope)
        scope.columns[offset_name] = role_values[format_role_key("offset")]
        offsets = [*mode_formula.offsets, quote_name(offset_name)]
        mode_formula = replace(mode_formula, offsets=offsets)
    auxiliary_formulas = {
        argument_name: parse_auxiliary_formula(
            argument_name,
            value,
            mode_formula=mode_formula,
            scope=scope,
            term_functions=term_functions,
            role_columns=role_columns,
        )
        for argument_name, value in (("spread", spread), ("skew", skew))
    }
    design = Design(
        mode_formula, scope, spread=auxiliary_formulas["spread"], skew=auxiliary_formulas["skew"]
    )
    input_columns = scope.columns
    scope.release_inputs()
    if "event" in role_names and design.response.is_survival:
        raise ValueError(f"{mode_formula.response} already gives the status: remove event=.")
    reader = DatasetReader(
        design=design, inputs=list(input_columns), role_names=role_names, missing=missing
    )
    return reader, input_columns | role_values


def _make_unique_name(name: str, scope: Scope) -> str:
    """Append underscores to `name` until it is not the name of a column."""
    while scope.is_column(name):
        name += "_"
    return name


def format_role_key(role: str) -> str:
    """Return the key of `role` in `Columns`, such as "weights=", as error messages show it."""
    return f"{role}="


def read_bounds(
    design: Design, frame: pd.DataFrame, response: Floats, event: pd.Series | None
) -> Bounds:
    """Return the bounds of `response` at the complete rows in `frame`, given any ``event=``."""
    if event is not None:
        return Bounds.from_event(response, event.to_numpy(dtype=bool))
    if design.response.is_survival and len(frame):
        return design.response.compute_bounds(frame)
    return Bounds(lower=response, upper=response)


def count_missing_values(columns: Columns) -> Counter[str]:
    """Return the number of missing values in each column."""
    return Counter({name: int(is_missing(column).sum()) for name, column in columns.items()})


def tabulate_row_counts(
    *, total_count: int, complete_count: int, used_count: int
) -> dict[str, int]:
    """Return `Dataset.row_counts`, whose keys are in saved files. A used row has nonzero weight."""
    return {
        "used": used_count,
        "missing": total_count - complete_count,
        "weightless": complete_count - used_count,
    }


def _validate_roles(roles: pd.DataFrame, scope: Scope) -> None:
    """Raise if the values of weights, event, time or groups are invalid."""
    if "weights" in roles:
        weights = scope.convert_to_numbers(
            "weights", roles["weights"], [format_role_key("weights")]
        )
        if (weights < 0).any() or not (weights > 0).any():
            raise ValueError(
                "weights must not be negative, and some must be positive; the smallest is "
                f"{weights.min():g}."
            )
    if "event" in roles:
        event = roles["event"]
        if event.dtype.kind not in "bif" or not event.astype(float).isin([0, 1]).all():
            cell = scope.find_offending_cell(event, [format_role_key("event")])
            raise ValueError(
                "event must be 1 or True where the response was observed, and 0 or False where "
                f"it is censored; it holds {cell or event.drop_duplicates().head().tolist()}."
            )
        if not event.any():
            raise ValueError("event is 0 in every row, so no response was observed.")
    if "time" in roles and is_text(roles["time"]):
        raise TypeError(
            "time holds text, whose order is unclear. Convert it with pd.to_datetime or "
            "pd.to_numeric."
        )
    if "groups" in roles and roles["groups"].nunique() < 2:
        raise ValueError("groups has a single label, and at least two clusters are needed.")
