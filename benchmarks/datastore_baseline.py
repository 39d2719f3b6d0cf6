"""Reads Datastore shards with Google's decoder, without xfer_assets code. See google_decoder.py.

load DIRECTORY DB.COLLECTION   run the baseline import: a JSON round trip, and inserts of 10,000 documents
dump DIRECTORY                 print each entity as Extended JSON, using the documented type mapping
"""

import json
import os
import struct
import sys
from datetime import datetime
from pathlib import Path

import google_crc32c
import pymongo
from bson import Int64, json_util
from google.appengine.api import datastore, datastore_types
from google.appengine.datastore import entity_bytes_pb2

os.environ["APPLICATION_ID"] = os.environ["GAE_APPLICATION"] = "embedded"  # for keyless entities


def iter_records(path):
    """Yield the log records in `path`.

    It replaces the SDK's log reader, which the Python 3 SDK omits, and uses a faster checksum implementation.
    """
    with open(path, "rb") as file:
        record = b""
        while block := file.read(32768):
            offset = 0
            while offset + 7 <= len(block) and block[offset + 6]:
                masked_crc, payload_bytes, record_type = struct.unpack_from("<IHB", block, offset)
                rotated_crc = (masked_crc - 0xA282EAD8) % 2**32
                crc = google_crc32c.value(block[offset + 6 : offset + 7 + payload_bytes])
                assert crc == (rotated_crc >> 17 | rotated_crc << 15) % 2**32
                record += block[offset + 7 : offset + 7 + payload_bytes]
                offset += 7 + payload_bytes
                if record_type in (1, 4):
                    yield record
                    record = b""


def iter_entity_protos(directory):
    for path in sorted(Path(directory).rglob("output-*")):
        yield from map(entity_bytes_pb2.EntityProto.FromString, iter_records(path))


def load_entities(directory, target_namespace):
    database_name, _, collection_name = target_namespace.partition(".")
    collection = pymongo.MongoClient(os.environ["MONGO_URI"])[database_name][collection_name]
    batch = []
    for entity in map(datastore.Entity.FromPb, iter_entity_protos(directory)):
        batch.append(json.loads(json.dumps(entity, default=convert_to_json_value)))
        if len(batch) == 10_000:
            collection.insert_many(batch)
            batch = []
    if batch:
        collection.insert_many(batch)


def convert_to_json_value(value):
    if isinstance(value, datastore_types.EmbeddedEntity):
        return decode_entity(entity_bytes_pb2.EntityProto.FromString(bytes(value)))
    return str(value)


def decode_entity(entity_proto):
    if not entity_proto.key.path.element:
        entity_proto.key.app = "embedded"
        entity_proto.key.path.element.add(type=b"embedded", id=1)
    return datastore.Entity.FromPb(entity_proto)


def build_document(entity_proto):
    has_key = bool(entity_proto.key.path.element)
    entity = decode_entity(entity_proto)
    key_fields = {"_id": convert_value(entity.key()), "_kind": entity.kind()} if has_key else {}
    return key_fields | {property_name: convert_value(value) for property_name, value in entity.items()}


def convert_value(value):
    if isinstance(value, list):
        return list(map(convert_value, value))
    if isinstance(value, datastore_types.EmbeddedEntity):
        return build_document(entity_bytes_pb2.EntityProto.FromString(bytes(value)))
    if isinstance(value, datastore_types.Key):
        path_elements = (f"#{element}" if isinstance(element, int) else element for element in value.to_path())
        return (f"{value.namespace()}:" if value.namespace() else "") + "/".join(path_elements)
    if isinstance(value, datastore_types.GeoPt):
        return {"type": "Point", "coordinates": [value.lon, value.lat]}
    if isinstance(value, bool | float | datetime | None):
        return value
    return next(
        convert_scalar(value) for base_type, convert_scalar in _SCALAR_CONVERTERS if isinstance(value, base_type)
    )


_SCALAR_CONVERTERS = [(int, Int64), (str, str), (bytes, bytes)]


def dump_entities(directory):
    for entity_proto in iter_entity_protos(directory):
        print(json_util.dumps(build_document(entity_proto), json_options=json_util.CANONICAL_JSON_OPTIONS))


if __name__ == "__main__":
    {"load": load_entities, "dump": dump_entities}[sys.argv[1]](*sys.argv[2:])
