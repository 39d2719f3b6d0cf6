"""A SimpleDB domain as the target of a load."""

from dataclasses import dataclass
from typing import ClassVar, Self

import orjson

from xfer_assets.codec.schema import RowError
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.formats.simpledb_items import ItemMapping, SimpleDbItem
from xfer_assets.pipelines.load.field_preview import FieldPreview
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets.stores.simpledb.domain import Domain, is_within_request_limit

STATE_DOMAIN = Domain("xfer_loads")  # stores leases and write results outside the target domain
_STATE_ATTRIBUTE = "text"


@dataclass(frozen=True)
class DomainTarget(LoadTarget):
    max_batch_row_count: ClassVar[int] = 10_000
    key_sample_size: ClassVar[int] = 64  # a state record is one attribute value, of up to 1,024 bytes
    max_state_bytes: ClassVar[int] = 950

    domain: Domain
    item_mapping: ItemMapping

    def __str__(self) -> str:
        return str(self.domain)

    def extract_keys(self, documents: list[bytes]) -> list[bytes | RowError]:
        return [_extract_item_key(self.item_mapping.convert_document(document)) for document in documents]

    def preview_row(self, document: bytes) -> list[FieldPreview]:
        item = self.item_mapping.convert_document(document)
        assert isinstance(item, SimpleDbItem), "`extract_keys` has validated the document"
        type_names = {field.path: field.type_name for field in super().preview_row(document)}
        return [
            FieldPreview(
                f"{attribute_name}{suffix}", type_names.get(attribute_name, "json"), orjson.dumps(stored_text).decode()
            )
            for suffix, attribute_pairs in [
                (" (item name)", [(self.item_mapping.item_name, item.name)]),
                ("", item.attribute_pairs),
            ]
            for attribute_name, stored_text in attribute_pairs
        ]

    def is_empty(self) -> bool:
        return self.domain.is_empty()

    def prepare_writer(self, partition: DailyPartition, is_retry: bool) -> _DomainWriter:
        self.domain.create_if_missing()
        return _DomainWriter(self.domain, self.item_mapping, has_existing_items=not self.domain.is_empty())

    def create_state_backend(self) -> Self:
        return self

    def get_state(self, record_name: str) -> str | None:
        return STATE_DOMAIN.get_attribute(f"{self.domain.name}/{record_name}", _STATE_ATTRIBUTE)

    def compare_and_set(self, record_name: str, serialized_state: str, expected: str | None) -> bool:
        return STATE_DOMAIN.compare_and_set(
            f"{self.domain.name}/{record_name}", _STATE_ATTRIBUTE, serialized_state, expected
        )


def _extract_item_key(item: SimpleDbItem | RowError) -> bytes | RowError:
    if isinstance(item, RowError):
        return item
    if not is_within_request_limit(item):
        return RowError("", "The encoded item exceeds the request size limit of 1 MB")
    return item.name.encode()


@dataclass(frozen=True)
class _DomainWriter:
    domain: Domain
    item_mapping: ItemMapping
    has_existing_items: bool

    def write(self, documents: list[bytes], row_ids: bytes) -> dict[int, RowError]:
        items = [item for item in map(self.item_mapping.convert_document, documents) if isinstance(item, SimpleDbItem)]
        assert len(items) == len(documents), "`extract_keys` has validated every document"
        write_errors = self.domain.put_items(items, self.has_existing_items)
        return {index: RowError("", message) for index, message in write_errors.items()}

    def create_resumed_writer(self) -> _DomainWriter:
        return self
