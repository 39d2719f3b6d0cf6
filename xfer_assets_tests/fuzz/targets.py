"""The fuzzed parsers, each with its valid sample inputs. A target may raise only `XferError`."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import bson
from bson.errors import InvalidBSON

from xfer_assets.codec.java_dates import build_date_parser
from xfer_assets.codec.schema import Column, Schema
from xfer_assets.formats import leveldb
from xfer_assets.formats.delimited import Dialect
from xfer_assets.pipelines.load import file_source
from xfer_assets.stores.objects import FileInfo, parse_location

DELIMITED_SAMPLES = [
    b'id,name,price,at,tags\n1,"Ann ""A""\nB",2.5,2026-12-01 10:00:00.123456+01,"{a,""b c"",NULL}"\r\n2,Bo,1e3,,{}\n',
    b"sep=;\nPrices;;\n\nid;name;price;at;tags\n1;Ann;1.234,5;2026-12-01;\n2;Bo;8,92;2026-12-01T10:00:00Z;{x}\n",
    b"id\tname\tprice\tat\ttags\n1\ta\\tb\\\\\t\\N\t\\N\t{}\n(1 row)\n",
    b",id,tags[0],tags[1],a.b,a.c[0].d,pH 7.5,x.0,x.1\n,1,x,,2,3,4,5,6\n",
    b'id, name, price\n1, "a, b", 2\n',
]
JSON_SAMPLES = [
    b'{"id": 1, "name": "\\u00e9\\n", "price": {"$numberDecimal": "1.5"}, '
    b'"at": {"$date": "2026-12-01T10:00:00.123Z"}}\n'
    b'{"_id": {"$oid": "0123456789abcdef01234567"}, "tags": [1.5e3, null, true, {"$numberLong": "7"}]}\n',
    b'[{"a": {"$binary": {"base64": "AQI=", "subType": "00"}}, "b": {"$timestamp": {"t": 1, "i": 2}}},\n'
    b'{"c": {"$regularExpression": {"pattern": "a", "options": "i"}}, "d": {"$code": "x", "$scope": {"a": 1}}}]',
    b"/* 1 */\n{\n  _id: ObjectId('0123456789abcdef01234567'),\n  at: ISODate('2026-12-01T10:00:00'), // c\n"
    b"  name: 'a\\x1b' +\n `b'`, r: /a[/]\\//i, t: Timestamp({ t: 1, i: 2 }), id: Long('1'), m: MinKey(),\n},\n"
    b"{ b: Binary.createFromBase64('AQI=', 0), h: HexData(0, '01'), d: DBRef('c', UUID('0')), n: new Date(5) }\n",
    b'{"count": 2, "data": {"rows": [{"id": 1, "tags": ["a"]}, {"id": "2", "price": NaN}]}, "next": null}',
]
DATE_SAMPLES = [  # a pattern and a value, separated by a line break
    b"\n2026-03-29T02:30:00.123456+01:00",
    b"\n0001-01-01 00:00:00",
    b"\n9999-12-31 23:59:59.999",
    b"epoch_seconds\n-1772366400.12345",
    b"yyyy-MM-dd'T'HH:mm:ss.SSSXXX\n2026-10-25T02:30:00.000Z",
    b"EEE, d MMM yyyy hh:mm a z\nSun, 1 Mar 2026 12:00 PM CET",
    b"yyyyDDD kk VV\n9999365 24 America/New_York",
    b"dd.MM.yyyy 'at' K a\n25.10.2026 at 2 AM",
]
COLUMN_SETS = [
    (),
    (Column("id", "int"), Column("name"), Column("price", "double")),
    (Column("id", "long"), Column("name", "json"), Column("price", "decimal"), Column("at", "date")),
    (Column("id", "bool"), Column("name", "bytes"), Column("tags", "array", item_type="string")),
]
CODEC_OPTIONS = bson.CodecOptions(datetime_conversion=bson.DatetimeConversion.DATETIME_MS)


@dataclass(frozen=True)
class InMemoryFile(FileInfo):
    content: bytes

    def read(self, offset=0, size_bytes=None):
        return self.content[offset:][:size_bytes]


def convert_file(file_name, input_data, rng, dialect, **settings):
    file_source.BLOCK_CHARACTERS = rng.choice((7, 100, 128 << 10)) if len(input_data) < 2000 else 128 << 10
    source = file_source.FileRecordSource([], None, dialect, skip_line_count=rng.choice((0, 0, 0, 1)), **settings)
    file_info = InMemoryFile(parse_location(f"/{file_name}"), len(input_data), datetime.now(UTC), "", input_data)
    schema = Schema(rng.choice(COLUMN_SETS), rng.choice(("UTC", "Europe/Paris")))
    for block in source.iter_blocks([file_info], schema):
        rows = block.convert_rows()
        assert len(rows) == len(block.get_record_locations())
        for row in rows:
            if isinstance(row, bytes):
                assert_valid_bson(row)


def assert_valid_bson(document):
    try:
        bson.decode(document, CODEC_OPTIONS)
    except InvalidBSON:
        # PyMongo also rejects a UUID subtype whose length is not 16 bytes, which the server accepts.
        assert b"\0\0\0\4" in document or b"\0\0\0\3" in document, document


def parse_delimited(input_data, rng):
    delimiter, quote = rng.choice((None, None, None, ",", "\t", " ")), rng.choice(('"', '"', None))
    dialect = Dialect(delimiter, quote, rng.choice((True, True, False, "skip")), has_backslash_escapes=not quote)
    convert_file("rows.csv", input_data, rng, dialect)


def parse_json(input_data, rng):
    records_path = rng.choice((None, None, None, ".", "data.rows"))
    convert_file(rng.choice(("rows.json", "rows.txt")), input_data, rng, Dialect(), records_path=records_path)


def parse_date(input_data, rng):
    pattern, _, date_text = input_data.decode(errors="replace").partition("\n")
    parse_text = build_date_parser(pattern or None, rng.choice(("UTC", "Europe/Paris", "Pacific/Apia")))
    with suppress(ValueError):  # the parser's documented error for an invalid value
        assert isinstance(parse_text(date_text), int)


def encode_fragments(fragment_specs):
    """Return a log with valid checksums, whose fragment types and lengths are the byte pairs of `fragment_specs`."""
    log = bytearray()
    for type_code, length in zip(fragment_specs[:200:2], fragment_specs[1::2], strict=False):
        available_bytes = -(len(log) + leveldb.HEADER_STRUCT.size) % leveldb.BLOCK_BYTES
        typed_payload = bytes([type_code % 6]) + b"x" * (available_bytes if length > 200 else length)
        checksum = leveldb.compute_checksum(typed_payload)
        log += leveldb.HEADER_STRUCT.pack(checksum, len(typed_payload) - 1, type_code % 6) + typed_payload[1:]
    return bytes(log)


def parse_leveldb(fragment_specs, rng):
    log = bytearray(encode_fragments(fragment_specs))
    if log and rng.random() < 0.3:
        start_offset = rng.randrange(len(log))
        log[start_offset : start_offset + rng.choice((1, 7, len(log)))] = rng.choice((b"", b"\0" * 7, rng.randbytes(1)))
    log_data = bytes(log)

    def read_records(range_bytes):
        return [
            record
            for start_offset in range(0, len(log_data), range_bytes)
            for record in leveldb.iter_records(
                lambda offset, size_bytes: log_data[offset : offset + size_bytes],
                start_offset,
                start_offset + range_bytes,
            )
        ]

    assert read_records(leveldb.BLOCK_BYTES) == read_records(1000 * leveldb.BLOCK_BYTES)


TARGETS = {
    "delimited": (parse_delimited, DELIMITED_SAMPLES),
    "json": (parse_json, JSON_SAMPLES),
    "dates": (parse_date, DATE_SAMPLES),
    "leveldb": (parse_leveldb, [b"\1\5\1\0\2\xff\3\xff\4\x09\1\xff\1\3", b"\2\xff\4\xff\2\xff\4\1"]),
}
