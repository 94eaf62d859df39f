"""Encoding of Python, NumPy and pandas values as trees of JSON types and numeric arrays.

A value of any other supported type becomes a tagged node: a dict whose "kind" selects its decoder.
Functions, time zones and unknown objects stay in the tree, wrapped, for a pickler to serialize.
A file can store only those of them for which `encode_reference` finds a name.
"""

import datetime
import decimal
import importlib
import operator
import pickle
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset
from scipy import sparse

Node = dict[str, Any]


class TextType(NamedTuple):
    """A type whose values are stored as ``str(value)``, and the function that parses that text."""

    value_type: type
    parse: Callable[[str], Any]


# By "kind". A subclass precedes its base, because the first match is used.
TEXT_TYPES = {
    "timestamp": TextType(datetime.datetime, pd.Timestamp),
    "date": TextType(datetime.date, datetime.date.fromisoformat),
    "clock": TextType(datetime.time, datetime.time.fromisoformat),
    "duration": TextType(datetime.timedelta, pd.Timedelta),
    "decimal": TextType(decimal.Decimal, decimal.Decimal),
    "uuid": TextType(uuid.UUID, uuid.UUID),
}
# These keys mark a tagged node, and a reference to an array in a file.
RESERVED_KEYS = ("kind", "array")
# The str() of a dateutil time zone, with the zone's name as group 1.
DATEUTIL_ZONE_PATTERN = re.compile(r"tzfile\('(?:.*zoneinfo/)?(.*)'\)")


def encode_value(value: Any) -> Any:
    """Return the tree that encodes `value`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype == np.longdouble:
        value = value.astype(float)  # the binary layout of longdouble depends on the platform
    if isinstance(value, np.generic) and value.dtype.kind not in "Mm":
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if value is pd.NA or value is pd.NaT:
        return None
    if type(value) is np.ndarray:
        if value.dtype.hasobject:
            return {"kind": "objects", "items": encode_value(value.tolist())}
        return value
    if isinstance(value, sparse.csr_array):
        return {
            "kind": "sparse",
            "items": [value.data, value.indices, value.indptr],
            "shape": encode_value(list(value.shape)),
        }
    if isinstance(value, list | range):
        return [encode_value(item) for item in value]
    # A dict with __missing__, such as a defaultdict, would lose its default.
    if isinstance(value, dict | frozendict) and not hasattr(value, "__missing__"):
        if all(type(key) is str and key not in RESERVED_KEYS for key in value):
            return {key: encode_value(item) for key, item in value.items()}
        pairs = [[encode_value(key), encode_value(item)] for key, item in value.items()]
        return {"kind": "dict", "items": pairs}
    if type(value) in (tuple, set):
        return {"kind": type(value).__name__, "items": encode_value(list(value))}
    for kind, text_type in TEXT_TYPES.items():
        if isinstance(value, text_type.value_type):
            return {"kind": kind, "text": str(value)}
    if isinstance(value, ModuleType):
        return {"kind": "import", "module": value.__name__, "name": ""}
    if isinstance(value, pd.Interval):
        return {"kind": "interval", "items": encode_value([value.left, value.right, value.closed])}
    if isinstance(value, pd.Period):
        return {"kind": "period", "items": [str(value), value.freqstr]}
    if isinstance(value, pd.Index):
        return _encode_index(value)
    if isinstance(value, pd.Series):
        return {
            "kind": "series",
            "column": _encode_column(value),
            "index": _encode_index(value.index),
        }
    # The slice is only a wrapper. Without it, JSON or `decode_value` would treat an instance of a
    # subclass of dict, list or tuple as the base type.
    return {"kind": "object", "value": slice(value)}


def _encode_index(index: pd.Index) -> Node:
    if isinstance(index, pd.RangeIndex):
        return {
            "kind": "range",
            "items": [index.start, index.stop, index.step],
            "name": encode_value(index.name),
        }
    if isinstance(index, pd.MultiIndex):
        levels = [_encode_index(index.get_level_values(level)) for level in range(index.nlevels)]
        return {"kind": "multi", "items": levels}
    frequency = None
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        frequency = _get_frequency_name(index)
    if isinstance(index, pd.CategoricalIndex):
        index = index.remove_unused_categories()
    return {
        "kind": "index",
        "column": _encode_column(pd.Series(index.array, dtype=index.dtype)),
        "name": encode_value(index.name),
        "frequency": frequency,
    }


def _get_frequency_name(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> str | None:
    """Return the name of the frequency, or None if the name omits a parameter such as holidays."""
    with suppress(ValueError):
        return index.freqstr if to_offset(index.freqstr) == index.freq else None
    return None


def _encode_column(column: pd.Series) -> Node:
    """Encode the values and dtype of `column`, without its index."""
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return {
            "codes": column.cat.codes.to_numpy(),
            "categories": encode_value(dtype.categories),
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"values": column.dt.tz_convert(None).to_numpy(), "zone": encode_value(dtype.tz)}
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return {"values": column.to_numpy()}
    codes, labels = pd.factorize(column)
    return {"codes": codes, "labels": encode_value(list(labels)), "dtype": _get_dtype_name(dtype)}


def _get_dtype_name(dtype: Any) -> str:
    """Return the name of `dtype`, or "object" if pandas cannot parse that name."""
    with suppress(TypeError, ValueError, NotImplementedError):
        return str(pd.api.types.pandas_dtype(str(dtype)))
    return "object"


def encode_reference(wrapper: slice) -> Node | str:
    """Encode by name a function or time zone that `encode_value` wrapped, or raise TypeError."""
    value = wrapper.stop
    if isinstance(value, datetime.tzinfo):
        return _encode_time_zone(value)
    if not callable(value):
        raise TypeError(
            f"Cannot save a value of type {type(value).__name__}, which the formula or the index "
            "uses. Use numbers, text, dates, arrays and importable functions, or pickle the result."
        )
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "<object>")
    with suppress(ValueError, AttributeError, pickle.PicklingError):
        module_name = pickle.whichmodule(value, name)  # type: ignore[attr-defined]
        if _import_object(module_name, name) is value:
            return {"kind": "import", "module": module_name, "name": name}
    raise TypeError(
        f"Cannot save the function {name}, because a new process could not import it. Define it "
        "with def at the top level of a module, or use cloudpickle."
    )


def _encode_time_zone(zone: datetime.tzinfo) -> Node | str:
    """Return a node for a fixed UTC offset, and otherwise a name that pandas accepts."""
    offset = zone.utcoffset(None)
    if offset is not None and not hasattr(zone, "key"):  # only a ZoneInfo has a key
        return {"kind": "offset", "seconds": offset.total_seconds()}
    dateutil_match = DATEUTIL_ZONE_PATTERN.fullmatch(str(zone))
    return f"dateutil/{dateutil_match[1]}" if dateutil_match else str(zone)


def decode_value(tree: Any) -> Any:
    """Return the value that `tree` encodes."""
    if isinstance(tree, list):
        return [decode_value(item) for item in tree]
    if isinstance(tree, slice):  # the wrapper from `encode_value`
        return tree.stop
    if not isinstance(tree, dict):
        return tree
    if "kind" in tree:
        return _decode_tagged_node(tree)
    return {key: decode_value(item) for key, item in tree.items()}


def _decode_tagged_node(node: Node) -> Any:
    kind = node["kind"]
    if kind in TEXT_TYPES:
        return TEXT_TYPES[kind].parse(node["text"])
    match kind:
        case "dict":
            return dict(decode_value(node["items"]))
        case "tuple":
            return tuple(decode_value(node["items"]))
        case "set":
            return set(decode_value(node["items"]))
        case "objects":
            return np.array(decode_value(node["items"]), dtype=object)
        case "sparse":
            data, indices, indptr = node["items"]
            return sparse.csr_array((data, indices, indptr), shape=tuple(node["shape"]))
        case "interval":
            left, right, closed = decode_value(node["items"])
            return pd.Interval(left, right, closed=closed)
        case "period":
            text, frequency = node["items"]
            return pd.Period(text, freq=frequency)
        case "range":
            start, stop, step = node["items"]
            return pd.RangeIndex(start, stop, step, name=decode_value(node["name"]))
        case "multi":
            return pd.MultiIndex.from_arrays(decode_value(node["items"]))
        case "index":
            return _decode_index(node)
        case "series":
            return _decode_column(node["column"]).set_axis(decode_value(node["index"]))
        case "object":
            return decode_value(node["value"])
        case "offset":
            return datetime.timezone(datetime.timedelta(seconds=node["seconds"]))
        case "import":
            return _import_object(node["module"], node["name"])
    raise ValueError(
        f"This result has a value of the unknown kind {kind!r}. Upgrade pymode-regression to "
        "open it."
    )


def _decode_index(node: Node) -> pd.Index:
    column = _decode_column(node["column"])
    index = pd.Index(column, name=decode_value(node["name"]), tupleize_cols=False)
    return type(index)(index, freq=node["frequency"]) if node["frequency"] else index


def _decode_column(node: Node) -> pd.Series:
    if "categories" in node:
        categories = decode_value(node["categories"])
        return pd.Series(
            pd.Categorical.from_codes(node["codes"], categories, ordered=node["ordered"])
        )
    if "labels" in node:
        # A missing value has the code -1, which selects the appended None.
        labels = pd.Series([*decode_value(node["labels"]), None], dtype=object)
        return labels.iloc[node["codes"]].reset_index(drop=True).astype(node["dtype"])
    column = pd.Series(node["values"])
    if "zone" in node:
        return column.dt.tz_localize("UTC").dt.tz_convert(decode_value(node["zone"]))
    return column


def _import_object(module_name: str, qualified_name: str) -> Any:
    """Return an attribute of a module, or the module itself if `qualified_name` is empty."""
    try:
        module = importlib.import_module(module_name)
        return operator.attrgetter(qualified_name)(module) if qualified_name else module
    except (ImportError, AttributeError) as error:
        full_name = f"{module_name}.{qualified_name}" if qualified_name else module_name
        raise ValueError(
            f"The result uses {full_name}, which cannot be imported here. Define or install it "
            "before loading."
        ) from error
