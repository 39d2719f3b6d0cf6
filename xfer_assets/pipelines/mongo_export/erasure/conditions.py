"""The conditions of `--where`, and the BSON values that each VALUE represents."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import DecimalException
from typing import Any
from uuid import UUID

import bson
from bson import Binary, DatetimeMS, Decimal128, Int64, ObjectId, UuidRepresentation

from xfer_assets.codec.bson import split_documents
from xfer_assets.codec.masking import mask_batch
from xfer_assets.engine.documents import EPOCH, MILLISECOND
from xfer_assets.pipelines.mongo_export.erasure.matching import convert_to_plain_json, hash_values

_MIN_SUBSTRING_LENGTH = 6  # a shorter value also occurs in unrelated text
_NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_UUID_PATTERN = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ].+)?")


@dataclass(frozen=True)
class Conditions:
    """A document matches if, at each path of `values_by_path`, it has one of that path's values."""

    values_by_path: Mapping[str, Sequence[str]] = field(repr=False)

    def compute_value_hashes(self, path: str, is_hashed: bool, should_normalize: bool = False) -> frozenset[bytes]:
        """Return the `hash_values` of each stored form of the values of `path`.

        If `is_hashed`, the forms include the mask hash of each value. `should_normalize` is passed to `hash_values`.
        """
        values = (value for value_text in self.values_by_path[path] for value in _iter_typed_values(value_text))
        bson_data = b"".join(bson.encode({"value": value}) for value in values)
        bson_data += convert_to_plain_json(bson_data)
        if is_hashed:
            bson_data += mask_batch(bson_data, {"value": "hash"})
        return frozenset(
            digest
            for document in split_documents(bson_data)
            for digest in hash_values(document, "value", should_normalize)
        )

    def is_value_in_name(self, field_name: str) -> bool:
        """Return whether `field_name` equals or contains a value of the conditions."""
        return (
            any(field_name in values for values in self.values_by_path.values())
            or self.redact_values(field_name) != field_name
        )

    def is_value_in_query(self, query: Any) -> bool:
        query_json = json.dumps(query)
        return any(json.dumps(value)[1:-1] in query_json for value in self._iter_long_values())

    def redact_values(self, text: str) -> str:
        for value in self._iter_long_values():
            text = text.replace(value, "***")
        return text

    def _iter_long_values(self) -> Iterator[str]:
        values = (value for values in self.values_by_path.values() for value in values)
        return (value for value in values if len(value) >= _MIN_SUBSTRING_LENGTH)


def _iter_typed_values(value_text: str) -> Iterator[Any]:
    """Yield each typed value that `value_text` represents.

    A number is yielded once per numeric type, because the mask hashes of the types differ.
    """
    yield value_text
    if value_text in ("true", "false"):
        yield value_text == "true"
    if ObjectId.is_valid(value_text):
        yield ObjectId(value_text)
    if _UUID_PATTERN.fullmatch(value_text):
        for representation in (UuidRepresentation.STANDARD, UuidRepresentation.PYTHON_LEGACY):
            yield Binary.from_uuid(UUID(value_text), representation)
    if _DATE_PATTERN.fullmatch(value_text):
        with suppress(ValueError):
            instant = datetime.fromisoformat(value_text)
            # Encoding a `datetime` converts it to UTC, which can overflow in the years 1 and 9999.
            yield DatetimeMS((instant.replace(tzinfo=instant.tzinfo or UTC) - EPOCH) // MILLISECOND)
    if number_match := _NUMBER_PATTERN.fullmatch(value_text):
        with suppress(DecimalException):  # more than 34 digits
            yield (decimal := Decimal128(value_text))
            integer = int(decimal.to_decimal())
            if integer == decimal.to_decimal() and -(2**63) <= integer < 2**63:
                yield from (integer, Int64(integer))
            if number_match[2] or float(value_text) == integer:  # a rounded integer is another number
                yield float(value_text)
