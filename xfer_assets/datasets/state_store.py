"""Small versioned records with compare-and-set, for leases and for the state of loads."""

from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from xfer_assets.datasets.manifest import FORMAT_VERSION, validate_format_version
from xfer_assets.engine.retry import retry_transient_errors

type StateFields = dict[str, Any]


class StateBackend(Protocol):
    """Named strings (under 1 KB in SimpleDB) with linearizable reads. `str(backend)` names the leased resource."""

    def get_state(self, record_name: str) -> str | None: ...

    def compare_and_set(self, record_name: str, serialized_state: str, expected: str | None) -> bool:
        """Atomically set `record_name` to `serialized_state` if its value is `expected` (None: absent)."""


@dataclass(frozen=True)
class StateStore:
    backend: StateBackend
    pipeline_name: str

    def get_state(self, record_name: str) -> tuple[str | None, StateFields]:
        """Return the serialized state of `record_name`, for `compare_and_set`, and its fields."""
        serialized_state = retry_transient_errors(self.backend.get_state)(record_name)
        fields: StateFields = orjson.loads(serialized_state or "{}")
        validate_format_version(fields.pop("format_version", 0), f"The state record {record_name!r} of {self.backend}")
        return serialized_state, fields

    def compare_and_set(self, record_name: str, expected: str | None, fields: StateFields) -> str | None:
        """Store `fields` if the serialized state of `record_name` is `expected`. Return the new state, or None."""
        serialized_state = orjson.dumps({"format_version": FORMAT_VERSION, **fields}).decode()
        is_set = retry_transient_errors(self.backend.compare_and_set)(record_name, serialized_state, expected)
        return (
            serialized_state if is_set or self.get_state(record_name)[0] == serialized_state else None
        )  # a reply may have been lost
