"""The `_id` of the first document that a counter has counted, so that a user can find it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from xfer_assets.codec.bson import find_value
from xfer_assets.codec.json_encoder import ExtendedJsonEncoder
from xfer_assets.errors import XferError

_MAX_ID_CHARACTERS = 200


@dataclass
class ExampleId:
    """Statistics of a batch. `id_json` is Extended JSON, or empty if there is no example."""

    id_json: str = ""

    @classmethod
    def from_document(cls, document: bytes) -> Self:
        with suppress(XferError):  # the `_id` is not valid UTF-8
            if id_value := find_value(document, [b"_id"]):
                return cls(ExtendedJsonEncoder("relaxed").encode_value(id_value).decode()[:_MAX_ID_CHARACTERS])
        return cls()

    def merge(self, other: Self) -> None:
        self.id_json = self.id_json or other.id_json

    def format_clause(self) -> str:
        """Return a clause to append to a count. The `_id` is a Markdown code span."""
        return f", such as _id `{self.id_json[:_MAX_ID_CHARACTERS].replace('`', r'\u0060')}`" if self.id_json else ""
