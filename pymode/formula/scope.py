"""Name resolution in a formula: each name is a column, a caller's variable or a built-in."""

import ast
import builtins
from collections.abc import Iterable, Mapping
from copy import deepcopy
from types import LazyImportType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy

from pymode.formula.frames import (
    Table,
    coerce_date_unit,
    find_non_numeric_cell,
    format_suggestion,
    is_text,
)
from pymode.formula.functions import (
    DEFAULT_NAMESPACE,
    NUMERIC_FUNCTIONS,
    R_FUNCTION_REPLACEMENTS,
    RESERVED_FUNCTIONS,
)
from pymode.formula.stateful import TRANSFORM_ATTRIBUTE, StatefulTransform

DAY = pd.Timedelta(days=1).as_unit("s")  # dividing by nanoseconds could overflow
FRAME_VARIABLE = "_data"  # the name by which compiled code refers to the frame of rows
# Listed first in the error for an undefined function.
COMMON_FUNCTIONS = ("s", "ti", "offset", "C", "factor", "I", "poly", "bs")


def get_caller_variables() -> Mapping[str, Any]:
    """Return the variables that are visible to the caller of the function that calls this one."""
    return patsy.EvalEnvironment.capture(2).namespace


class CompiledExpression(NamedTuple):
    """An expression whose names are resolved.

    Attributes
    ----------
    source : str
        Python code that refers only to `Scope.namespace` and `FRAME_VARIABLE`.
    columns : list of str
        The columns that it reads.
    transforms : list of StatefulTransform
        Its calls of stateful transforms, each before any in its arguments.
    """

    source: str
    columns: list[str]
    transforms: list[StatefulTransform]


class Scope:
    """Resolves the names in a formula once, so that new data can never rebind them.

    Attributes
    ----------
    table, caller_namespace
        The data and the caller's variables, until `release_inputs` is called.
    columns : dict
        The per-row inputs that the formula uses: columns of `table`, and the caller's arrays.
    captured : dict
        The caller's other variables and functions that it uses.
    namespace : dict
        The globals with which compiled code is evaluated.
    origins : dict
        For each date variable, the timestamp that is day zero; None for a duration.
    counts_booleans : bool
        Whether booleans add as integers. In results saved in format 1 their sum is a logical or.
    non_numeric_cells : dict
        For error messages: by column, a cell that is not a number. It may be in a dropped row,
        such as a row of units, which still makes the whole column text.
    """

    def __init__(self, table: Table, caller_namespace: Mapping[str, Any]) -> None:
        self.table = table
        self.caller_namespace = caller_namespace
        self.columns: dict[str, pd.Series] = {}
        self.captured: dict[str, Any] = {}
        self.namespace: dict[str, Any] = {
            "_to_numbers": self.convert_to_numbers,
            "_cast_booleans": _cast_booleans,
        }
        self.origins: dict[str, pd.Timestamp | None] = {}
        self.counts_booleans = True
        self.non_numeric_cells: dict[str, str] = {}

    def release_inputs(self) -> None:
        """Drop the references to the caller's data and variables, once every name is resolved."""
        self.table = Table({})
        self.caller_namespace = {}
        self.columns = {}

    def is_column(self, name: str) -> bool:
        """Return whether `name` refers to a per-row input."""
        return name in self.columns or name in self.table.names

    def compile_expression(self, code: str) -> CompiledExpression:
        """Resolve the names in `code`, and register them in `columns` and `namespace`."""
        try:
            tree = ast.parse(code.strip(), mode="eval")
        except SyntaxError:
            raise ValueError(
                f"Cannot read {code!r} in the formula: each term is Python code. Put a column "
                "name that has spaces or symbols in backticks, or in Q('...')."
            ) from None
        resolver = _NameResolver(self, tree)
        resolved_tree = resolver.visit(tree)
        return CompiledExpression(
            source=ast.unparse(resolved_tree),
            columns=list(dict.fromkeys(resolver.column_names)),
            transforms=resolver.transforms,
        )

    def evaluate_constant(self, code: str) -> Any:
        """Return the value of `code` that reads no column, such as the option ``lam=``."""
        source = self.compile_expression(code).source
        return eval(source, dict(self.namespace))

    def find_offending_cell(self, values: pd.Series, columns: Iterable[str]) -> str | None:
        """Return the repr of a non-numeric cell in `values`, or else in their input `columns`."""
        recorded_cells = filter(None, map(self.non_numeric_cells.get, columns))
        return find_non_numeric_cell(values) or next(recorded_cells, None)

    def convert_to_numbers(
        self, name: str, values: pd.Series, columns: Iterable[str] = ()
    ) -> pd.Series:
        """Return `values` as floats, with dates and durations in days.

        The first call for a date variable `name` records its earliest value in `origins`.
        `columns` names the inputs from which `values` were computed, for error messages.
        """
        if is_text(values) or isinstance(values.dtype, pd.CategoricalDtype):
            example = self.find_offending_cell(values, [name, *columns]) or repr(values.iloc[0])
            raise TypeError(
                f"{name!r} must be numeric, but holds text or categories, such as {example}. "
                "Convert it with pd.to_numeric, or read the file with decimal=, thousands= or "
                "na_values=."
            )
        if values.dtype.kind == "m":
            self.origins[name] = None
            return values / DAY
        if values.dtype.kind != "M":
            return values.astype(float)
        origin = self.origins.setdefault(name, values.min())
        if origin is None or (origin.tz is None) != (values.dt.tz is None):
            raise TypeError(
                f"{name!r} must hold the same kind of time as in fitting: dates with a time "
                "zone, dates without one, or durations."
            )
        values = coerce_date_unit(values, origin)
        return (values - origin.as_unit("ns" if values.dt.unit == "ns" else "us")) / DAY

    def get_caller_variable(self, name: str) -> Any:
        """Return the caller's variable `name`, or None. A lazy import is resolved."""
        value = self.caller_namespace.get(name)
        return value.resolve() if isinstance(value, LazyImportType) else value

    def register_name(self, name: str, *, is_called: bool) -> str:
        """Store the value of `name`, which is not a column, in `namespace`, and return its key.

        The order of precedence is reserved functions, the caller's variables, `DEFAULT_NAMESPACE`
        and Python's built-ins. `is_called` is whether `name` is the function of a call.
        """
        caller_value = self.get_caller_variable(name)
        is_caller_variable = name in self.caller_namespace
        if is_called and name in RESERVED_FUNCTIONS:
            value = RESERVED_FUNCTIONS[name]
        elif is_caller_variable and (not is_called or _is_usable_function(name, caller_value)):
            # Copy mutable values, so that the caller's later changes do not affect predictions.
            if isinstance(caller_value, list | dict | set | np.ndarray | pd.Series):
                caller_value = deepcopy(caller_value)
            value = self.captured.setdefault(name, caller_value)
        elif name in DEFAULT_NAMESPACE:
            value = DEFAULT_NAMESPACE[name]
        elif hasattr(builtins, name):
            value = getattr(builtins, name)
        elif is_called:
            raise _make_undefined_function_error(name)
        else:
            raise self.table.make_missing_column_error(name)
        key = f"_call_{name}" if is_called else f"_value_{name}"
        self.namespace[key] = value
        return key


def _make_undefined_function_error(name: str) -> KeyError:
    if name in R_FUNCTION_REPLACEMENTS:
        hint = f"Write {R_FUNCTION_REPLACEMENTS[name]}."
    else:
        hint = format_suggestion(name, [*COMMON_FUNCTIONS, *NUMERIC_FUNCTIONS, *DEFAULT_NAMESPACE])
    return KeyError(f"Function {name!r} is not defined. {hint}")


def _cast_booleans(value: Any) -> Any:
    """Return a boolean array as 0 and 1, as R does in arithmetic, and any other value as it is."""
    return value.astype(int) if getattr(value, "dtype", None) == np.bool_ else value


def _is_usable_function(name: str, value: Any) -> bool:
    """Return whether a call of `name` uses the caller's `value`.

    The default is preferred to the scalar functions of `math`, and to patsy's own versions.
    """
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    return callable(value) and not (name in DEFAULT_NAMESPACE and package in ("math", "patsy"))


class _NameResolver(ast.NodeTransformer):
    """Rewrites one expression so that functions, columns and variables cannot shadow each other.

    For example, ``log(x) * k`` becomes ``_call_log(_to_numbers('x', _data['x'])) * _value_k``.
    """

    def __init__(self, scope: Scope, tree: ast.AST) -> None:
        self.scope = scope
        self.column_names: list[str] = []
        self.transforms: list[StatefulTransform] = []
        self._local_names: set[str] = set()  # bound by a lambda or a comprehension
        self._keyword_value_ids: set[int] = set()
        for node in ast.walk(tree):
            match node:
                case ast.arg(arg=name) | ast.Name(id=name, ctx=ast.Store()):
                    self._local_names.add(name)
                case ast.keyword(value=value):
                    self._keyword_value_ids.add(id(value))

    def _register_column(self, name: str) -> ast.AST:
        """Record that the column `name` is used, and return the node that reads it."""
        if name not in self.scope.columns:
            self.scope.columns[name] = self.scope.table.get_column(name)
        self.column_names.append(name)
        return ast.Subscript(ast.Name(FRAME_VARIABLE), ast.Constant(name))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = node.id
        scope = self.scope
        if name in self._local_names:
            return node
        if scope.is_column(name):
            return self._register_column(name)
        # A caller's array with a value for each row is a column, except as an option like knots=.
        value: Any = None if name in scope.captured else scope.get_caller_variable(name)
        is_array = isinstance(value, list | np.ndarray | pd.Series | pd.Index | pd.Categorical)
        is_keyword_value = id(node) in self._keyword_value_ids
        if is_array and np.shape(value) == (len(scope.table),) and not is_keyword_value:
            scope.columns[name] = scope.table.resolve_column(value, name)
            return self._register_column(name)
        return ast.Name(scope.register_name(name, is_called=False))

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted_name = ast.unparse(node)
        if self.scope.is_column(dotted_name):  # a name in R's style, such as Sepal.Length
            return self._register_column(dotted_name)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Pow):  # a power of integers would overflow without an error
            node.left = ast.BinOp(ast.Constant(1.0), ast.Mult(), node.left)
        if isinstance(node.op, ast.Add | ast.Sub):
            node.left = self._insert_boolean_cast(node.left)
            node.right = self._insert_boolean_cast(node.right)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = self._insert_boolean_cast(node.operand)
        return node

    def _insert_boolean_cast(self, node: ast.expr) -> ast.expr:
        if not self.scope.counts_booleans:
            return node
        return ast.Call(ast.Name("_cast_booleans"), args=[node], keywords=[])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or node.func.id in self._local_names:
            return self.generic_visit(node)
        name = node.func.id
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            return self._register_column(str(node.args[0].value))
        if name == "s" or (name in ("ti", "offset") and name not in self.scope.caller_namespace):
            raise _make_nested_term_error(name)

        key = self.scope.register_name(name, is_called=True)
        function = self.scope.namespace[key]
        is_numeric_function = function is NUMERIC_FUNCTIONS.get(name)
        if is_numeric_function:
            # patsy's te() takes bases. With bare variables it is the smooth term.
            if name == "te" and all(isinstance(argument, ast.Name) for argument in node.args):
                raise _make_nested_term_error(name)
            # NumPy would take a second argument as the output array.
            if isinstance(function, np.ufunc) and len(node.args) > 1:
                raise ValueError(
                    f"{name}() takes one argument. For other bases, use log2 or log10."
                )
        if hasattr(function, TRANSFORM_ATTRIBUTE):  # each call has a state of its own
            del self.scope.namespace[key]  # patsy's function cannot be pickled for a Dask worker
            transform = StatefulTransform(function)
            key = f"_state{len(self.scope.namespace)}"
            self.scope.namespace[key] = transform
            self.transforms.append(transform)

        node.func = ast.Name(key)
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        node.args = [self.visit(argument) for argument in node.args]
        if is_numeric_function and node.args:
            node.args[0] = _insert_numeric_conversion(node.args[0])
        return node


def _insert_numeric_conversion(node: ast.expr) -> ast.expr:
    """Wrap `node` in a call of `Scope.convert_to_numbers` if it reads a column."""
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == FRAME_VARIABLE:
        return ast.Call(ast.Name("_to_numbers"), args=[node.slice, node], keywords=[])
    return node


def _make_nested_term_error(name: str) -> ValueError:
    return ValueError(f"{name}() must stand as a term of its own, not inside another function.")
