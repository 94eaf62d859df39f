"""Pickle support for results, through the same versioned format as `save`."""

from typing import Any, ClassVar

from pymode.io.archive import State, pack_state, unpack_state


class SerializableMixin:
    """Implements pickling for a class that converts itself to and from a record.

    A record is a dict of the arrays and plain values that `pymode.io.schema` defines.
    """

    _result_type: ClassVar[str]  # stored in the file, to identify the class on loading

    def _to_record(self) -> dict[str, Any]:
        raise NotImplementedError

    def _load_record(self, record: dict[str, Any]) -> None:
        raise NotImplementedError

    def __getstate__(self) -> State:
        return pack_state(self._result_type, self._to_record())

    def __setstate__(self, state: State) -> None:
        self._load_record(unpack_state(state))
