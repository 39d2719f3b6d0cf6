"""Raw BSON filters that match documents by the key fields of rows."""

from xfer_assets.codec import bson
from xfer_assets.codec.bson import TYPE_DOCUMENT, TYPE_REGEX, BsonValue, encode_array, encode_document, encode_element


def _get_field_value(row: bytes, field_name: str) -> BsonValue:
    return bson.find_value(row, field_name.encode().split(b".")) or (bson.TYPE_NULL, b"")


def build_key_values(row: bytes, key_fields: tuple[str, ...]) -> bytes:
    return encode_array([_get_field_value(row, field_name) for field_name in key_fields])[1]


def build_key_filter(row: bytes, key_fields: tuple[str, ...]) -> bytes:
    """Return an equality filter on the `key_fields` of `row`. A value such as {$gt: 0} is matched literally."""
    conditions = b""
    for field_name in key_fields:
        bson_value = _get_field_value(row, field_name)
        if bson_value[0] in (TYPE_DOCUMENT, TYPE_REGEX):
            bson_value = TYPE_DOCUMENT, encode_document(encode_element(b"$eq", bson_value))
        conditions += encode_element(field_name.encode(), bson_value)
    return encode_document(conditions)


def build_batch_key_filter(rows: list[bytes], key_fields: tuple[str, ...]) -> bytes:
    bson_values = [_get_field_value(row, key_fields[0]) for row in rows]
    if len(key_fields) > 1 or any(bson_type in (TYPE_DOCUMENT, TYPE_REGEX) for bson_type, _ in bson_values):
        return encode_document(
            encode_element(b"$or", encode_array([(TYPE_DOCUMENT, build_key_filter(row, key_fields)) for row in rows]))
        )
    return encode_document(
        encode_element(
            key_fields[0].encode(), (TYPE_DOCUMENT, encode_document(encode_element(b"$in", encode_array(bson_values))))
        )
    )
