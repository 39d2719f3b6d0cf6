"""The interface of a stored file format. Each format has an entry in `registry.FORMAT_CLASSES`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from xfer_assets.engine.shards import Batch


class EncodedBatch(Batch):
    """Rows that a shard has already encoded in the file format, to skip the intermediate BSON."""


@dataclass(frozen=True)
class FileFormat(ABC):
    """`name` is the file extension and the manifest's `format.name`, so it must not change."""

    name: ClassVar[str]

    def resolve_from_metadata(self, metadata: dict[str, Any]) -> Self:
        """Return this format with the settings that it derives from the read plan's `metadata`."""
        return self

    def encode_header(self) -> bytes:
        return b""

    @abstractmethod
    def encode(self, batch: Batch) -> Batch:
        """Encode the BSON documents of `batch` as complete rows of this format."""

    @abstractmethod
    def decode(self, data: bytes) -> Batch:
        """Decode `data`, complete rows of this format, into BSON documents."""

    @abstractmethod
    def count_rows(self, data: bytes) -> int:
        """Return the number of rows in the encoded `data`."""

    def assemble_file(self, batches: Iterable[tuple[Batch, int]]) -> Iterable[tuple[Batch, int]]:
        """Return the file's blocks from the workers' encoded `batches`. Each is paired with its uncompressed size."""
        return batches

    def to_settings(self) -> dict[str, Any]:
        """Return the settings that a manifest records. A subclass maps its fields to literal keys."""
        return {}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build a format from the output of `to_settings`. Ignore unknown keys."""
        return cls()
