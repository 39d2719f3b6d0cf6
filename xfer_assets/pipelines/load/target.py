"""The interfaces that a store implements to be the target of a load."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from xfer_assets.codec.bson import build_key_extractor
from xfer_assets.codec.schema import RowError
from xfer_assets.datasets.state_store import StateBackend
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.pipelines.load.field_preview import FieldPreview, iter_field_previews


class TargetWriter(Protocol):
    """A dataclass of plain values that contains no secrets. Each worker uses its own copy."""

    def write(self, documents: list[bytes], row_ids: bytes) -> dict[int, RowError]:
        """Write the BSON `documents`, and return the store's write errors by index.

        Keys are unique within a partition, so write order is irrelevant. A batch may be retried after a transient
        error. `row_ids` has 8 bytes per row, unique within the partition and identical in every run.
        """

    def create_resumed_writer(self) -> TargetWriter:
        """Return a writer for rows that a failed worker may have partially written."""


class KeylessRowStore(Protocol):
    """The stored rows whose identifiers have the form that a partition generates from `row_ids`."""

    def iter_rows(self, first_id: int, last_id: int) -> Iterator[tuple[int, bytes]]:
        """Yield the id of each row in the inclusive range, and its BSON without the generated identifier."""

    def delete_rows(self, row_ids: Iterable[int]) -> None: ...


@dataclass(frozen=True)
class LoadTarget(ABC):
    """A user-owned collection, domain or table. It is picklable and contains no secrets."""

    max_batch_row_count: ClassVar[int] = 5000  # per `TargetWriter.write` call
    key_sample_size: ClassVar[int] = 1024  # 11 bytes each in a state record
    max_state_bytes: ClassVar[int] = 1 << 20  # the maximum size of the fields of a state record

    key_fields: tuple[str, ...]

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    def last_write_wins(self) -> bool:
        """Whether a repeated key supersedes the earlier row. If not, it is rejected."""
        return True

    @property
    def is_order_sensitive(self) -> bool:
        """Whether loading an older partition would overwrite a newer one."""
        return True

    @property
    def is_dropped_before_load(self) -> bool:
        """Whether `prepare_writer` deletes all data in the target."""
        return False

    def requires_serial_writes(self) -> bool:
        """Return whether keys that differ in `extract_keys` can be equal in the store, so that write order matters."""
        return False

    @property
    def deletes_before_load(self) -> bool:
        """Whether `prepare_writer` deletes any data."""
        return False

    @property
    def removes_other_partitions(self) -> bool:
        """Whether the data that `prepare_writer` deletes is independent of the partition."""
        return False

    def has_rows_to_delete(self, partition: DailyPartition) -> bool:
        """Return whether `prepare_writer` would delete a stored row."""
        return False

    def has_any_key(self, documents: list[bytes]) -> bool:
        """Return whether the key of one of `documents` is stored. A store without a batch lookup returns False."""
        return False

    def create_row_validator(self, partition: DailyPartition) -> Callable[[list[bytes]], None] | None:
        """Return a picklable function that raises for an invalid batch of converted rows, before any write."""
        return None

    def open_keyless_rows(self, partition: DailyPartition) -> KeylessRowStore | None:
        """Return the store of the keyless rows of `partition`, or None if every row requires a key."""
        return None

    def extract_keys(self, documents: list[bytes]) -> Sequence[bytes | RowError | None]:
        """Return a key per document, None if it needs no key, or a `RowError` if the store cannot accept it.

        Keys that the store treats as equal must be equal bytes. Must not access the store.
        """
        return build_key_extractor(self.key_fields)(documents)

    def preview_row(self, document: bytes) -> list[FieldPreview]:
        """Return the fields that a valid row would be stored as. Must not access the store."""
        return list(iter_field_previews(document))

    @abstractmethod
    def is_empty(self) -> bool:
        """Return True if the target is empty or does not exist. Raise if it does not support loading."""

    @abstractmethod
    def prepare_writer(self, partition: DailyPartition, is_retry: bool) -> TargetWriter:
        """Prepare the target and return its writer. Called once, after all rows are converted and counted.

        This is the first change to the target. `is_retry` is True if an earlier run of `partition` started writing.
        """

    @abstractmethod
    def create_state_backend(self) -> StateBackend:
        """Return the storage for the target's lease and for the results of its partitions."""

    def create_read_plan(self, partition: DailyPartition) -> ReadPlan:
        """Return a plan that reads the target's contents for a downstream asset."""
        raise XferError(f"{self} cannot be an asset's input", "List its asset in `deps` instead.")
