"""Parse the text of one field to a BSON value without loss, or raise ValueError with the reason."""

import base64
import re
from typing import Any, Final, final

from librt.strings import BytesWriter, write_f64_le, write_i32_le, write_i64_le
from mypy_extensions import i32, i64, u8

from xfer_assets.codec.bson import (
    TYPE_ARRAY,
    TYPE_BINARY,
    TYPE_BOOLEAN,
    TYPE_DATE,
    TYPE_DECIMAL128,
    TYPE_DOCUMENT,
    TYPE_DOUBLE,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_NULL,
    TYPE_OBJECT_ID,
    TYPE_STRING,
    BsonValue,
    encode_binary,
    end_container,
    iter_elements,
    start_array_item,
    start_container,
)
from xfer_assets.codec.date_fields import DateFieldParser, get_date_field_parser
from xfer_assets.codec.json_decoder import ExtendedJsonDecoder, decode_json_documents
from xfer_assets.codec.schema import AMBIGUOUS_SEPARATOR, Column, Schema
from xfer_assets.codec.text_parsers import (
    parse_double,
    parse_integer,
    skip_digits,
    skip_sign,
    write_decimal128,
    write_object_id,
)

NUMERIC_TYPES: Final = ("int", "long", "double", "decimal")
BSON_NULL: Final[BsonValue] = (TYPE_NULL, b"")
BSON_TYPES_BY_COLUMN_TYPE: Final[dict[str, int]] = {
    "string": TYPE_STRING,
    "int": TYPE_INT32,
    "long": TYPE_INT64,
    "double": TYPE_DOUBLE,
    "decimal": TYPE_DECIMAL128,
    "bool": TYPE_BOOLEAN,
    "date": TYPE_DATE,
    "objectid": TYPE_OBJECT_ID,
    "bytes": TYPE_BINARY,
    "array": TYPE_ARRAY,
    "json": TYPE_DOCUMENT,  # or any other type
}

_BOOLEAN_LITERALS: Final[dict[str, bool]] = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_NUMBER_PATTERN: Final = re.compile(r"[+-]?(?:(?:\d++\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan|inf(?:inity)?)", re.I | re.A)
_INTEGER_PATTERN: Final = re.compile(r"([+-]?\d{1,40})(?:\.0+)?", re.ASCII)
_GROUPED_NUMBER_PATTERNS: Final = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
_AMBIGUOUS_NUMBER_PATTERN: Final = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is either 1234 or 1.234
_FRACTION_PATTERN: Final = re.compile(r"[+-]?[\d.,]*\d([.,])\d+")
_SPACE_GROUPED_NUMBER_PATTERN: Final = re.compile(r"[+-]?[1-9]\d{0,2}(?:[ \xa0\u202f]\d{3})++(?:[.,]\d+)?")
_OBJECT_ID_PATTERN: Final = re.compile(r"""ObjectId\((["']?)([0-9a-f]{24})\1\)""", re.I)
_POSTGRES_ITEM_REGEX: Final = r'"(?:[^"\\]|\\.)*+"|[^"\\{},]++'
_POSTGRES_ITEM_PATTERN: Final = re.compile(_POSTGRES_ITEM_REGEX, re.DOTALL)
_POSTGRES_ARRAY_PATTERN: Final = re.compile(rf"\{{(?:(?:{_POSTGRES_ITEM_REGEX})(?:,(?!\}})|(?=\}})))*+\}}", re.DOTALL)
_DECIMAL_SEPARATOR_HINT: Final = "set `source.decimal_separator` to the decimal separator of the input"


@final
class FieldParser:
    """Parses the fields of `column`. Blank text parses to null, except "" for a string and [] for an array."""

    def __init__(self, column: Column, schema: Schema) -> None:
        self._is_array = column.type == "array"
        self._scalar_type: i64 = BSON_TYPES_BY_COLUMN_TYPE[
            (column.item_type or "string") if self._is_array else column.type
        ]
        self._splitter: str | None = column.splitter
        self._null_markers: tuple[str, ...] = tuple(schema.null_markers)
        self._timezone: str = schema.timezone
        self._decimal_separator: str | None = schema.decimal_separator
        is_integer = self._scalar_type in (TYPE_INT32, TYPE_INT64)
        self._accepts_decimal_point = not is_integer and schema.decimal_separator in (None, ".")
        self._accepts_decimal_comma = not is_integer and schema.decimal_separator == ","
        self._date_parser: DateFieldParser | None = None
        if self._scalar_type == TYPE_DATE:
            self._date_parser = get_date_field_parser(tuple(column.formats), schema.timezone)

    def parse_value(self, text: str) -> BsonValue:
        output = BytesWriter()
        bson_type = self.write_value(output, text)
        return int(bson_type), output.getvalue()

    def write_value(self, output: BytesWriter, text: str) -> i64:
        """Append the value of `text` to `output`, and return its BSON type."""
        if self._null_markers and text in self._null_markers:
            return TYPE_NULL
        return self._write_array(output, text) if self._is_array else self._write_scalar(output, text)

    def _write_array(self, output: BytesWriter, text: str) -> i64:
        start = start_container(output)
        if stripped_text := text.strip():
            splitter = self._splitter
            is_postgres_literal = splitter is None or (
                splitter == "," and text.startswith("{") and _POSTGRES_ARRAY_PATTERN.fullmatch(text) is not None
            )
            items: list[Any] = _split_postgres_array(stripped_text) if is_postgres_literal else text.split(splitter)
            for index, item in enumerate(items):
                type_offset = start_array_item(output, index)
                try:
                    if item is not None:
                        output[type_offset] = u8(self._write_scalar(output, item))
                except ValueError as error:
                    raise ValueError(f"at item {index + 1}, {error}") from None
        end_container(output, start)
        return TYPE_ARRAY

    def _write_scalar(self, output: BytesWriter, text: str) -> i64:
        bson_type = self._scalar_type
        if bson_type == TYPE_STRING:
            value_bytes = text.encode()
            write_i32_le(output, len(value_bytes) + 1)
            output.write(value_bytes)
            output.append(0)
        elif not (text := text.strip()):
            return TYPE_NULL
        elif bson_type in (TYPE_INT32, TYPE_INT64, TYPE_DOUBLE, TYPE_DECIMAL128):
            _write_number(output, bson_type, self._normalize_number(text))
        elif self._date_parser is not None:
            write_i64_le(output, self._date_parser.parse_milliseconds(text))
        elif bson_type == TYPE_OBJECT_ID:
            match = None if len(text) == 24 else _OBJECT_ID_PATTERN.fullmatch(text)
            value_bytes = (match[2] if match else text).encode()
            write_object_id(output, value_bytes, 0, len(value_bytes))
        elif bson_type == TYPE_BOOLEAN:
            output.append(1 if _parse_bool(text) else 0)
        elif bson_type == TYPE_BINARY:
            output.write(encode_binary(_parse_bytes(text), 0))
        else:
            json_type, value_bytes = _parse_json(text, self._timezone)
            output.write(value_bytes)
            return json_type
        return bson_type

    def _normalize_number(self, text: str) -> bytes:
        """Return `text` without group separators, with a decimal point, and without a fraction if it is an integer."""
        number_text = text.encode()
        end: i64 = len(number_text)
        digits_start = skip_sign(number_text, 0, end)
        integer_end = skip_digits(number_text, digits_start, end)
        if digits_start < integer_end:
            if integer_end == end:
                return number_text
            if skip_digits(number_text, integer_end + 1, end) == end:
                if number_text[integer_end] == 0x2E and self._accepts_decimal_point:
                    return number_text
                if number_text[integer_end] == 0x2C and self._accepts_decimal_comma:
                    return number_text.replace(b",", b".")
        is_integer = self._scalar_type in (TYPE_INT32, TYPE_INT64)
        return _normalize_formatted_number(_remove_group_spaces(text), self._decimal_separator, is_integer).encode()


def _normalize_formatted_number(text: str, separator: str | None, is_integer: bool) -> str:
    is_separator_ambiguous = separator == AMBIGUOUS_SEPARATOR or (separator is None and is_integer)
    if is_separator_ambiguous and _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
        raise ValueError(f"the separator is ambiguous: {_DECIMAL_SEPARATOR_HINT}")
    separator = None if is_separator_ambiguous else separator
    decimal_separator = separator or "."
    group_separator = "," if decimal_separator == "." else "."
    if group_separator in text:
        if _GROUPED_NUMBER_PATTERNS[decimal_separator].fullmatch(text) and (
            separator or not _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text)
        ):
            text = text.replace(group_separator, "")
        elif _FRACTION_PATTERN.fullmatch(text):
            raise ValueError(f"the decimal separator is assumed to be {decimal_separator!r}: {_DECIMAL_SEPARATOR_HINT}")
        else:
            raise ValueError("the value is not a number")
    text = text.replace(decimal_separator, ".")
    if not _NUMBER_PATTERN.fullmatch(text):
        is_null_marker = text.lower() in ("na", "n/a", "#n/a", "null", "none", "\\n", "-")
        hint = ": if it represents null, set `source.null_marker`" if is_null_marker else ""
        raise ValueError(f"the value is not a number{hint}")
    if not is_integer:
        return text
    if not (match := _INTEGER_PATTERN.fullmatch(text)):
        raise ValueError("the value is not an integer literal")
    return match[1]


def _write_number(output: BytesWriter, bson_type: i64, number_text: bytes) -> None:
    if bson_type == TYPE_DOUBLE:
        write_f64_le(output, parse_double(number_text, 0, len(number_text)))
    elif bson_type == TYPE_DECIMAL128:
        write_decimal128(output, number_text, 0, len(number_text))
    else:
        try:
            if bson_type == TYPE_INT32:
                write_i32_le(output, i32(parse_integer(number_text, 0, len(number_text), 32)))
            else:
                write_i64_le(output, parse_integer(number_text, 0, len(number_text), 64))
        except ValueError:
            bit_count, wider_type = (32, "long") if bson_type == TYPE_INT32 else (64, "decimal or string")
            raise ValueError(f"the value does not fit in {bit_count} bits: use the type {wider_type}") from None


def _remove_group_spaces(text: str) -> str:
    """Return a number such as 1 234,5 without its spaces, and any other `text` unchanged."""
    return "".join(text.split()) if _SPACE_GROUPED_NUMBER_PATTERN.fullmatch(text) else text


def detect_decimal_separator(text: str) -> str | None:
    """Return the decimal separator of `text`, or None if it is absent or ambiguous."""
    text = _remove_group_spaces(text.strip())
    match = _FRACTION_PATTERN.fullmatch(text)
    if not match or _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text) or text.count(match[1]) > 1:
        return None
    return match[1]


def _split_postgres_array(text: str) -> list[str | None]:
    """Return the items of a one-dimensional PostgreSQL array literal, such as {a,"b c",NULL}."""
    if not _POSTGRES_ARRAY_PATTERN.fullmatch(text):
        hint = ", or the type json" if text.startswith("[") else ""
        raise ValueError(f"the column requires `splitter` to split text into items{hint}")
    return [
        None if item == "NULL" else re.sub(r"(?s)\\(.)", r"\1", item[1:-1]) if item[0] == '"' else item
        for item in _POSTGRES_ITEM_PATTERN.findall(text[1:-1])
    ]


def _parse_bool(text: str) -> bool:
    boolean_value = _BOOLEAN_LITERALS.get(text)
    if boolean_value is None and (boolean_value := _BOOLEAN_LITERALS.get(text.lower())) is None:
        raise ValueError("the value is not one of true, false, t, f, yes, no, y, n, 1 or 0")
    return boolean_value


def _parse_bytes(text: str) -> bytes:
    try:
        return bytes.fromhex(text[2:]) if text.startswith("\\x") else base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("the value is not valid base64, or hexadecimal after \\x") from None


def _parse_json(text: str, timezone: str) -> BsonValue:
    [document] = decode_json_documents([b'{"":' + text.encode() + b"}"], ExtendedJsonDecoder(timezone=timezone))
    if isinstance(document, str):
        raise ValueError(document)
    (_, bson_type, start, end), *extra_elements = iter_elements(document)
    if extra_elements:
        raise ValueError("the text contains more than one JSON value")
    return bson_type, document[start:end]
