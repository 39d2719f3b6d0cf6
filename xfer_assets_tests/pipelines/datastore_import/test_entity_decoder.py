import time
import tracemalloc
from contextlib import suppress

import bson
import pytest
from bson import DatetimeMS, Int64
from hypothesis import example, given, settings
from hypothesis import strategies as st

from xfer_assets.codec import datastore_entities
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER
from xfer_assets.codec.datastore_entities import EntityConverter
from xfer_assets.codec.datastore_names import MAX_DEPTH
from xfer_assets.demo import sample_backups
from xfer_assets.demo.sample_backups import (
    GeoPoint,
    Key,
    RawValue,
    encode_entity,
    encode_field,
    encode_group,
    encode_properties,
)
from xfer_assets.engine.documents import CODEC_OPTIONS
from xfer_assets.formats.leveldb import CorruptDataError
from xfer_assets.pipelines.datastore_import import backup_metadata
from xfer_assets.pipelines.datastore_import.proto import get_message_parser
from xfer_assets_tests.support.imports import NOON_UTC, build_compressed_value, build_legacy_backup

KEY = Key(("Kind", 1))
USER_VALUE = RawValue(
    0, encode_group(8, encode_field(9, "a@example.com") + encode_field(10, "example.com") + encode_field(18, 0))
)


def decode_record(record, converter=None):
    return bson.decode((converter or EntityConverter()).convert_record(record)[0], CODEC_OPTIONS)


def decode_properties(properties):
    converter = EntityConverter()
    document = decode_record(encode_entity(KEY, properties), converter)
    assert (document.pop("_id"), document.pop("_kind")) == ("Kind/#1", "Kind")
    return document, dict(converter.counters)


@pytest.mark.parametrize(
    ("property_value", "expected"),
    [
        (None, None),
        (0, Int64(0)),
        (-(2**63), Int64(-(2**63))),
        (False, False),
        (-0.0, -0.0),
        ("", ""),
        ("é\0", "é\0"),
        (RawValue(15, encode_field(3, "long")), "long"),
        (RawValue(13, encode_field(1, 5)), Int64(5)),
        (b"\xff", b"\xff"),
        (RawValue(16, encode_field(3, "short")), b"short"),
        (build_compressed_value(b"x" * 1000), b"x" * 1000),
        (NOON_UTC, NOON_UTC),
        (RawValue(7, encode_field(1, 2**62 // 1000 * 1000)), DatetimeMS(2**62 // 1000)),
        (GeoPoint(52.5, 13.4), {"type": "Point", "coordinates": [13.4, 52.5]}),
        (Key(("A", 2**60, "B", "b"), "eu"), f"eu:A/#{2**60}/B/b"),
        (USER_VALUE, {"email": "a@example.com", "auth_domain": "example.com"}),
        ([], []),
        ([None], [None]),
        ([RawValue(31, encode_field(4, 0.5))] * 2, [0.5, 0.5]),
        ({}, {}),
        ({"_id": "x", "a.b": [{"c": []}]}, {"_id": "x", "a.b": [{"c": []}]}),
        (RawValue(19, encode_field(3, encode_entity(Key(("In", "a")), {}))), {"_id": "In/a", "_kind": "In"}),
        (RawValue(19, encode_field(3, encode_entity(Key(("In", 0)), {}))), {"_kind": "In"}),
    ],
)
def test_each_value_decodes_to_corresponding_bson_type(property_value, expected):
    document, counters = decode_properties({"v": property_value})
    assert (bson.encode(document), counters) == (bson.encode({"v": expected}), {})


@pytest.mark.parametrize(
    ("properties", "expected", "counter_name"),
    [
        ({"v": RawValue(7, encode_field(1, 1999))}, {"v": DatetimeMS(1)}, TRUNCATED_TIMESTAMPS_COUNTER),
        ({"v": RawValue(7, encode_field(1, -1))}, {"v": DatetimeMS(-1)}, TRUNCATED_TIMESTAMPS_COUNTER),
        (
            {"v": RawValue(0, encode_field(3, b"\xed\xa0\x80"))},
            {"v": b"\xed\xa0\x80"},
            datastore_entities.INVALID_UTF8_COUNTER,
        ),
        (
            {"v": RawValue(14, encode_field(3, b"not zlib"), "ZLIB")},
            {"v": b"not zlib"},
            datastore_entities.SKIPPED_DECOMPRESSION_COUNTER,
        ),
        ({"_id": "a"}, {"__id": "a"}, datastore_entities.RENAMED_PROPERTIES_COUNTER),
        ({"__kind": "a"}, {"___kind": "a"}, datastore_entities.RENAMED_PROPERTIES_COUNTER),
        ({"v": {"$ref": "a"}}, {"v": {"_$ref": "a"}}, datastore_entities.RENAMED_PROPERTIES_COUNTER),
        ({"a\0": "a"}, {"a\\x00": "a"}, datastore_entities.RENAMED_PROPERTIES_COUNTER),
    ],
)
def test_values_unsupported_by_mongodb_are_converted_and_counted(properties, expected, counter_name):
    document, counters = decode_properties(properties)
    assert (bson.encode(document), counters) == (bson.encode(expected), {counter_name: 1})


def test_dotted_names_are_nested_unless_they_conflict():
    properties = {"a.b": 1, "a.c.d": [2], "e": None, "e.f": 3, "g..h": 4, "_id.i": 5}
    assert decode_properties(properties)[0] == {"a": {"b": 1, "c": {"d": [2]}}} | dict([*properties.items()][2:])


key_components = st.text("a/#%:123\udcff", min_size=1, max_size=3)
paths = st.lists(st.tuples(key_components, key_components | st.integers(1, 3)), min_size=1, max_size=2)
keys = st.builds(Key, paths.map(lambda pairs: sum(pairs, ())), st.just("") | key_components)
integers = st.integers(-(2**63), 2**63 - 1)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    integers,
    st.floats(),
    st.text(max_size=5),
    st.binary(max_size=5),
    st.binary(max_size=5).map(build_compressed_value),
    st.builds(RawValue, st.sampled_from([7, 13]), integers.map(lambda number: encode_field(1, number))),
    st.builds(RawValue, st.just(15), st.text(max_size=200).map(lambda text: encode_field(3, text))),
    st.builds(GeoPoint, st.floats(), st.floats()),
    st.sampled_from([USER_VALUE, RawValue(0, encode_group(5, encode_field(6, 1.0))), RawValue(15, b"")]),
    keys,
)
property_names = st.sampled_from(["a", "b", "c", "a.b", "a.b.c", "d.e", "_id", "__id", "$x", "", "é", "\0"])
property_values = scalars | st.dictionaries(property_names, scalars | st.lists(scalars, max_size=2), max_size=2)
property_maps = st.dictionaries(property_names, property_values | st.lists(property_values, max_size=3), max_size=5)
simple_keys = st.builds(lambda identifier: Key(("K", identifier)), key_components | st.integers(1, 9))


@st.composite
def draw_entity(draw):
    properties, split_index = [*draw(property_maps).items()], draw(st.integers(0, 5))
    indexed_record = encode_entity(draw(simple_keys | keys), dict(properties[:split_index]))
    return indexed_record + encode_properties(dict(properties[split_index:]), 15)


@st.composite
def draw_mutation(draw, source_strategy):
    mutated_bytes = bytearray(draw(source_strategy))
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, len(mutated_bytes)))
        mutated_bytes[offset : offset + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(mutated_bytes)


@given(st.lists(keys, unique=True, min_size=2, max_size=30))
def test_distinct_keys_have_distinct_ids(distinct_keys):
    assert len({decode_record(encode_entity(key, {}))["_id"] for key in distinct_keys}) == len(distinct_keys)


@given(draw_entity())
def test_valid_record_converts_to_valid_bson_with_its_kind(record):
    document, kind = EntityConverter().convert_record(record)
    key = get_message_parser("Key")(get_message_parser("Entity")(record).key)
    assert (
        kind
        == bson.decode(document, CODEC_OPTIONS)["_kind"]
        == key.path.element[-1].kind.decode(errors="backslashreplace")
    )


@settings(max_examples=200)
@given(draw_mutation(draw_entity()) | st.binary(max_size=40))
def test_arbitrary_record_converts_to_valid_bson_or_raises_value_error(record):
    with suppress(ValueError):  # PyMongo's InvalidBSON is not a ValueError
        assert isinstance(decode_record(record)["_id"], str)


def test_deeply_nested_groups_are_rejected():
    with pytest.raises(ValueError, match="not a Datastore entity"):
        decode_record(encode_entity(KEY, {}) + b"\x0b" * 500_000 + b"\x0c" * 500_000)


METADATA_FILES = [
    content
    for build_backup in (sample_backups.build_managed_export, build_legacy_backup)
    for path, content in build_backup({"Kind": []}, NOON_UTC).items()
    if content
]
[EXPORT_METADATA] = [
    content
    for path, content in sample_backups.build_managed_export({"Kind": []}, NOON_UTC, shard_count=1).items()
    if path.endswith(".export_metadata")
]


@example(EXPORT_METADATA.replace(b"output-0", b"../put-0"), b"")
@example(EXPORT_METADATA.replace(b"output-0", b"..\\put-0"), b"")
@example(EXPORT_METADATA.replace(b"output-0", b"output\x000"), b"")
@given(draw_mutation(st.sampled_from(METADATA_FILES)), draw_mutation(draw_entity()))
def test_arbitrary_metadata_parses_or_raises_corrupt_data_error(mutated_metadata, record):
    file_contents = [
        mutated_metadata,
        sample_backups.encode_log([b"3", record]),
        sample_backups.encode_log([b"1", record, record]),
    ]
    for content in file_contents:
        paths = []
        with suppress(CorruptDataError):
            paths += [path for path, _ in backup_metadata.parse_overall_metadata(content)]
        for parse_metadata in (backup_metadata.parse_export_metadata, backup_metadata.parse_backup_info):
            with suppress(CorruptDataError):
                metadata = parse_metadata(content)
                assert metadata.started_at is None or 2008 <= metadata.started_at.year < 2200
                paths += [path for _, kind_paths in metadata.files_by_kind for path in kind_paths]
        for path in paths:
            assert ".." not in path.split("/") and not {"\0", "\\"} & set(path)


def test_valid_export_metadata_is_parsed():
    metadata = backup_metadata.parse_export_metadata(EXPORT_METADATA)
    assert (metadata.started_at, metadata.files_by_kind) == (NOON_UTC, [("Kind", ["output-0"])])


def test_duplicate_property_is_rejected():
    record = encode_entity(KEY, {"a": 1}) + encode_properties({"a": 2}, 15)
    with pytest.raises(ValueError, match="Kind/#1 has the property 'a' twice"):
        decode_record(record)


def test_nesting_beyond_max_depth_is_rejected():
    nested_properties = {}
    for _ in range(MAX_DEPTH):
        nested_properties = {"v": nested_properties}
    assert decode_properties(nested_properties)[0] == nested_properties
    with pytest.raises(ValueError, match="maximum nesting depth of 50"):
        decode_properties({"v": nested_properties})


def test_oversized_compressed_values_stay_compressed_in_bounded_memory():
    record = encode_entity(KEY, {"v": [build_compressed_value(bytes(30 << 20))] * 30})
    converter, start_cpu_seconds = EntityConverter(), time.process_time()
    tracemalloc.start()
    size_bytes = len(converter.convert_record(record)[0])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert converter.counters == {datastore_entities.SKIPPED_DECOMPRESSION_COUNTER: 30}
    assert size_bytes < len(record) and peak_bytes < 50 << 20 and time.process_time() - start_cpu_seconds < 5
