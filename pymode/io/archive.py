"""The versioned state that a pickle carries, and the ``.npz`` file that stores it.

A state is a dict with the keys ``format`` (the version), ``result`` (the kind of result) and
``contents`` (the encoded record). A file has the state as JSON in the member ``header``, with each
array replaced by ``{"array": name}`` and stored in the member of that name.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pymode.io.codec import decode_value, encode_reference, encode_value
from pymode.io.migrations import format1, format5
from pymode.io.records.base import Record, report_missing_keys

FORMAT_VERSION = 6
UNRELEASED_FORMATS = (2, 3, 4)  # written only by development versions between 0.1.0 and 0.2.0
State = dict[str, Any]


def pack_state(result_kind: str, record: Record) -> State:
    """Return the state of `record` in the current format."""
    return {"format": FORMAT_VERSION, "result": result_kind, "contents": encode_value(record)}


def unpack_state(state: State) -> Record:
    """Return the record in `state`, migrated to the current format."""
    with report_missing_keys():
        version = state["format"]
        _check_format_version(version)
        if version == 1:
            record = format1.migrate_to_format5(state["result"], state["contents"])
        else:
            record = decode_value(state["contents"])
        if version <= 5:
            record = format5.migrate_to_format6(state["result"], record)
        return record


def _check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This result was saved in format {version}, and this pymode reads formats up "
            f"to {FORMAT_VERSION}. Upgrade pymode-regression to open it."
        )
    if version in UNRELEASED_FORMATS:
        raise ValueError(
            f"This result was saved in format {version}, which only development versions wrote. "
            "Load it and resave it with pymode-regression 0.2.0, and then open the new file."
        )
    if version < 1:
        raise ValueError(f"The saved result is damaged: format={version!r} is not a version.")


def write_state(state: State, path: str | os.PathLike[str]) -> None:
    """Write `state` to `path` atomically: after a failure, an existing file is unchanged."""
    header, arrays = _serialize_state(state)
    try:
        decode_value(_parse_header(header, arrays)["contents"])
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"Cannot save this result, as it would not load again: {error}") from error
    target_path = Path(path).resolve()
    if not target_path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot save to path={os.fspath(path)!r}: directory {str(target_path.parent)!r} does "
            "not exist. Create it first."
        )
    temporary_path = target_path.with_name(f".pymode-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            if target_path.exists():
                temporary_path.chmod(target_path.stat().st_mode)
            np.savez(file, header=np.frombuffer(header, np.uint8), **arrays)
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def read_state(path: str | os.PathLike[str]) -> State:
    """Return the state in a saved file. A damaged file raises a ValueError that names `path`."""
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as zip_file:
                # NumPy stops at the end of an array, which need not reach the member's checksum.
                if corrupt_member := zip_file.testzip():
                    raise zipfile.BadZipFile(f"Bad CRC-32 for {corrupt_member!r}")
            file.seek(0)
            with np.lib.npyio.NpzFile(file) as arrays:
                state = _parse_header(arrays["header"].tobytes(), arrays)
            return {key: state[key] for key in ("format", "result", "contents")}
        except MemoryError:
            raise
        except Exception as error:  # zipfile and its codecs raise many types for damaged input
            raise ValueError(
                f"{os.fspath(path)!r} is not a whole file from a result's save(): it is damaged or "
                "of another type. Open a pickle with pickle.load or joblib.load."
            ) from error


def _serialize_state(state: State) -> tuple[bytes, dict[str, Any]]:
    """Return the JSON header of `state`, and the arrays that it refers to by name."""
    arrays: dict[str, Any] = {}

    def replace_with_reference(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return encode_reference(value)
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}

    return json.dumps(state, default=replace_with_reference).encode(), arrays


def _parse_header(header: bytes, arrays: Mapping[str, np.ndarray]) -> State:
    def resolve_array(node: dict[str, Any]) -> Any:
        return arrays[node["array"]] if "array" in node else node

    return json.loads(header, object_hook=resolve_array)
