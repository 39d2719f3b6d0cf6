"""Reads Parquet in batches of bounded size, and converts Arrow values to BSON without loss."""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal, DecimalException
from struct import Struct
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from bson import Decimal128

from xfer_assets.codec.bson import (
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DECIMAL128,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    BsonValue,
    encode_array,
    encode_binary,
    encode_document,
    encode_element,
    encode_string,
)
from xfer_assets.codec.counters import TRUNCATED_TIMESTAMPS_COUNTER, collect_counters, increment_counter
from xfer_assets.codec.java_dates import get_timezone
from xfer_assets.codec.scalars import BSON_NULL
from xfer_assets.codec.schema import ConvertedRow, RowError
from xfer_assets.errors import XferError, suggest_names

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROW_COUNT, _SAMPLE_ROW_COUNT = 1024, 16
_COLUMN_BUFFER_BYTES = 256 << 10
_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_pack_int32, _pack_int64, _pack_double = Struct("<i").pack, Struct("<q").pack, Struct("<d").pack


def iter_serialized_batches(file: Any, field_names: Sequence[str]) -> Iterator[tuple[int, bytes]]:
    """Yield the first row number and the Arrow IPC stream of each batch of the seekable `file`.

    If `field_names` is non-empty, only the top-level columns of those field paths are read.
    """
    try:
        reader = pq.ParquetFile(
            file,
            buffer_size=_COLUMN_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside the years 1677 to 2262
            page_checksum_verification=True,
        )
        column_names, row_number = _select_columns(reader.schema_arrow.names, field_names), 1
        for group_index in range(reader.num_row_groups):
            batch_row_count = _estimate_batch_row_count(reader, group_index, column_names)
            for batch in reader.iter_batches(batch_row_count, [group_index], column_names, use_threads=False):
                # A dictionary column would repeat its entire dictionary in each batch.
                columns = list(map(_decode_dictionary, batch.columns))
                decoded_batch, sink = pa.record_batch(columns, names=batch.schema.names), pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, decoded_batch.schema) as writer:
                    writer.write_batch(decoded_batch)
                yield row_number, sink.getvalue().to_pybytes()
                row_number += batch.num_rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise XferError(f"The Parquet file cannot be read: {error}", "Copy the file again.") from None


def _estimate_batch_row_count(reader: Any, group_index: int, column_names: list[str] | None) -> int:
    """Return the batch row count for row group `group_index`.

    The metadata underestimates the size of dictionary-encoded values, so `_SAMPLE_ROW_COUNT` rows are decoded.
    """
    row_group = reader.metadata.row_group(group_index)
    row_bytes = row_group.total_byte_size // max(row_group.num_rows, 1)
    sample = next(reader.iter_batches(_SAMPLE_ROW_COUNT, [group_index], column_names, use_threads=False), None)
    for column in sample.columns if sample else ():
        row_bytes += _decode_dictionary(column).nbytes // len(column)
    return int(min(_MAX_BATCH_ROW_COUNT, 1 + _BATCH_BYTES // max(row_bytes, 1)))


def _decode_dictionary(array: Any) -> Any:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _select_columns(column_names: list[str], field_names: Sequence[str]) -> list[str] | None:
    selected_names, lowercase_names = set[str](), set(map(str.lower, column_names))
    for field_name in field_names:
        candidate_names = {field_name.lower(), field_name.lower().partition(".")[0]}
        if candidate_names.isdisjoint(lowercase_names):
            raise XferError(f"The file has no column {field_name!r}", suggest_names(field_name, column_names))
        selected_names |= candidate_names
    return [column_name for column_name in column_names if column_name.lower() in selected_names] or None


def convert_batch(ipc_stream: bytes, timezone: str) -> list[ConvertedRow]:
    """Return a BSON document or an error for each row of `ipc_stream`. Naive timestamps are in `timezone`."""
    return _convert_rows(pa.ipc.open_stream(ipc_stream).read_next_batch(), timezone)


def format_row(ipc_stream: bytes, row_index: int) -> str:
    """Return row `row_index` of `ipc_stream` as text, to report a row that cannot be converted."""
    return str(pa.ipc.open_stream(ipc_stream).read_next_batch().slice(row_index, 1).to_struct_array())


def _convert_rows(batch: Any, timezone: str) -> list[ConvertedRow]:
    column_names, columns = batch.schema.names, []
    with collect_counters() as counters:  # discarded if the rows are converted again
        try:
            for column in batch.columns:
                columns.append(_convert_array(column, timezone))
            rows: list[ConvertedRow] = [
                _encode_fields(column_names, values)[1] for values in zip(*columns, strict=True)
            ]
        except (ValueError, OverflowError, pa.ArrowNotImplementedError) as error:
            if batch.num_rows != 1:
                rows = []
            elif len(columns) == len(column_names):
                return [RowError("", f"Cannot convert the row: {error}")]
            else:
                field = batch.schema.field(len(columns))
                return [RowError(field.name, f"Cannot convert the value of type {field.type!s:.200}: {error}")]
    if not rows:
        return [row for index in range(batch.num_rows) for row in _convert_rows(batch.slice(index, 1), timezone)]
    increment_counter(TRUNCATED_TIMESTAMPS_COUNTER, counters[TRUNCATED_TIMESTAMPS_COUNTER])
    return rows


def _encode_fields(field_names: Sequence[str], values: Sequence[BsonValue]) -> BsonValue:
    if len(set(field_names)) < len(field_names) or "\0" in "".join(field_names):
        raise ValueError(f"a field name is duplicated or contains NUL: {list(field_names)!r:.200}")
    return TYPE_DOCUMENT, encode_document(
        b"".join(map(encode_element, map(str.encode, field_names), values, strict=True))
    )


def _convert_array(array: Any, timezone: str) -> list[BsonValue]:
    arrow_type, types = array.type, pa.types
    python_values: list[Any]
    encode_value: Callable[[Any], BsonValue]
    if isinstance(arrow_type, pa.UuidType):
        python_values, encode_value = array.storage.to_pylist(), lambda uuid_bytes: _encode_binary(uuid_bytes, 4)
    elif isinstance(arrow_type, pa.BaseExtensionType):
        return _convert_array(array.storage, timezone)
    elif types.is_dictionary(arrow_type):
        return _convert_array(array.dictionary_decode(), timezone)
    elif types.is_struct(arrow_type):
        field_names, fields = arrow_type.names, [_convert_array(child, timezone) for child in array.flatten()]
        rows = zip(array.is_valid().to_pylist(), *fields, strict=True)
        return [_encode_fields(field_names, values) if is_valid else BSON_NULL for is_valid, *values in rows]
    elif types.is_map(arrow_type):
        entries = array.cast(pa.list_(pa.struct([arrow_type.key_field, arrow_type.item_field])))
        keys, values = entries.flatten().flatten()
        pairs = list(zip(_convert_map_keys(keys), _convert_array(values, timezone), strict=True))
        python_values = _split_lists(entries, pairs)
        encode_value = lambda row: _encode_fields([key for key, _ in row], [value for _, value in row])  # noqa: E731
    elif types.is_union(arrow_type) or types.is_run_end_encoded(arrow_type) or types.is_interval(arrow_type):
        raise ValueError(f"the type {arrow_type!s:.200} has no BSON equivalent")
    elif types.is_nested(arrow_type):
        python_values, encode_value = _split_lists(array, _convert_array(array.flatten(), timezone)), encode_array
    elif types.is_timestamp(arrow_type) or types.is_date(arrow_type):
        timestamps = array.cast(pa.timestamp("ms")) if types.is_date(arrow_type) else array
        python_values, encode_value = (
            timestamps.cast(pa.int64()).to_pylist(),
            _build_timestamp_encoder(timestamps.type, timezone),
        )
    elif types.is_time(arrow_type):
        python_values, encode_value = array.cast(pa.string()).to_pylist(), encode_string
    elif types.is_duration(arrow_type):
        unit_seconds = Decimal(_NANOSECONDS_PER_UNIT[arrow_type.unit]) / 10**9
        python_values, encode_value = (
            array.cast(pa.int64()).to_pylist(),
            lambda unit_count: _encode_decimal(unit_count * unit_seconds),
        )
    elif types.is_integer(arrow_type):
        is_int32 = arrow_type.bit_width < 32 or types.is_int32(arrow_type)
        python_values, encode_value = (
            array.to_pylist(),
            (lambda number: (TYPE_INT32, _pack_int32(number))) if is_int32 else _encode_long,
        )
    else:
        python_values, encode_value = array.to_pylist(), _encode_scalar
    return _encode_nullable_values(python_values, encode_value)


def _convert_map_keys(keys: Any) -> list[str]:
    if not len(keys):  # a null or empty map is convertible with any key type
        return []
    if pa.types.is_nested(keys.type):
        raise ValueError(f"a map key of type {keys.type!s:.200} cannot be a field name")
    return list(keys.cast(pa.string()).to_pylist())


def _encode_nullable_values(python_values: list[Any], encode_value: Callable[[Any], BsonValue]) -> list[BsonValue]:
    return [BSON_NULL if python_value is None else encode_value(python_value) for python_value in python_values]


def _split_lists(array: Any, flattened_elements: list[Any]) -> list[list[Any] | None]:
    lists, end_index = [], 0
    for list_length in pc.list_value_length(array).to_pylist():
        start_index, end_index = end_index, end_index + (list_length or 0)
        lists.append(None if list_length is None else flattened_elements[start_index:end_index])
    return lists


def _build_timestamp_encoder(arrow_type: Any, timezone: str) -> Callable[[int], BsonValue]:
    unit_ns = _NANOSECONDS_PER_UNIT[arrow_type.unit]
    zone = None if arrow_type.tz or timezone == "UTC" else get_timezone(timezone)

    def encode_timestamp(unit_count: int) -> BsonValue:
        time_ms, remainder_ns = divmod(unit_count * unit_ns, 10**6)
        if remainder_ns:
            increment_counter(TRUNCATED_TIMESTAMPS_COUNTER)
        return TYPE_DATE, (zone.to_epoch_ms(time_ms) if zone else time_ms).to_bytes(8, "little", signed=True)

    return encode_timestamp


def _encode_long(number: int) -> BsonValue:
    return (TYPE_INT64, _pack_int64(number)) if number < 1 << 63 else _encode_decimal(Decimal(number))


def _encode_decimal(number: Decimal) -> BsonValue:
    try:
        return TYPE_DECIMAL128, Decimal128(number).bid
    except DecimalException:
        raise ValueError(f"{number} exceeds the 34-digit precision of Decimal128") from None


def _encode_binary(payload: bytes, subtype: int = 0) -> BsonValue:
    return TYPE_BINARY, encode_binary(payload, subtype)


def _encode_scalar(value: object) -> BsonValue:
    match value:
        case str():
            return encode_string(value)
        case float():
            return TYPE_DOUBLE, _pack_double(value)
        case bool():
            return TYPE_BOOLEAN, b"%c" % value
        case bytes():
            return _encode_binary(value)
        case Decimal():
            return _encode_decimal(value)
    raise ValueError(f"the type {type(value).__name__} has no BSON equivalent")
