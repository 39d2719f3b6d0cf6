"""A table, its index, and the rules by which the two are compared."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.errors import XferError
from xfer_assets.pipelines.search_reconcile.field_tree import FieldTree, parse_field_tree
from xfer_assets.pipelines.search_reconcile.item_filter import ItemFilter
from xfer_assets.stores.dynamodb import Table
from xfer_assets.stores.opensearch import Hit, Index


@dataclass(frozen=True)
class ReconcileConfig:
    """`compare_mode` is "document", "keys", or a list of field names."""

    table: Table
    index: Index
    id_template: str | None
    compare_mode: str | list[str]
    item_filter: ItemFilter | None = None
    ignore_fields: list[str] = field(default_factory=list)

    @cached_property
    def ignored_tree(self) -> FieldTree:
        return parse_field_tree(self.ignore_fields)

    @property
    def is_content_compared(self) -> bool:
        return self.compare_mode != "keys"

    def get_compared_fields(self, table_fields: list[str]) -> frozenset[str]:
        return frozenset(self.compare_mode if isinstance(self.compare_mode, list) else table_fields)

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "table": self.table.name,
            "index": self.index.name,
            "id": self.id_template,
            "compare": self.compare_mode,
            **({"item_filter": self.item_filter.allowed_values} if self.item_filter else {}),
            **({"ignore_fields": self.ignore_fields} if self.ignore_fields else {}),
        }

    def get_validated_metadata(self, stored_partition: StoredPartition) -> dict[str, Any]:
        """Return the metadata of `stored_partition`. Raise if it was materialized with different settings."""
        metadata = stored_partition.manifest.write_result.metadata
        for setting_name in metadata["settings"] | self.settings:
            if (stored_value := metadata["settings"].get(setting_name)) != self.settings.get(setting_name):
                raise XferError(
                    f"{stored_partition.data_file.location} was materialized with `{setting_name}` {stored_value!r}, "
                    f"but it is now {self.settings.get(setting_name)!r}",
                    "Rerun the whole pipeline.",
                )
        return metadata

    def get_document_source(self, hit: Hit) -> dict[str, Any]:
        if "_source" not in hit:
            raise XferError(
                f"No _source is stored in {self.index}, so its content cannot be compared", "Set compare: keys."
            )
        source: dict[str, Any] = hit["_source"]
        return source


def select_fields(field_names: frozenset[str], document: dict[str, Any]) -> dict[str, Any]:
    if field_names.issuperset(document):
        return document
    return {field_name: field_value for field_name, field_value in document.items() if field_name in field_names}
