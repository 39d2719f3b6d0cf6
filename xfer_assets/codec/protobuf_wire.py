"""Read the fields of a protobuf message in wire order, without a schema."""

from typing import Final, final

from mypy_extensions import i64

# A tag is `field number << 3 | wire type`.
WIRE_VARINT: Final = 0
WIRE_FIXED64: Final = 1
WIRE_BYTES: Final = 2
WIRE_GROUP: Final = 3
_WIRE_GROUP_END: Final = 4
_WIRE_FIXED32: Final = 5
_MAX_GROUP_DEPTH: Final = 100


class WireFormatError(ValueError):
    """The bytes are not a protobuf message."""


@final
class WireReader:
    """After `read_field`, a varint's value is `integer`, and any other field's content is `buffer[start:end]`."""

    def __init__(self, buffer: bytes, offset: i64, limit: i64) -> None:
        self.buffer = buffer
        self.tag: i64 = 0
        self.integer: i64 = 0
        self.start: i64 = 0
        self.end: i64 = 0
        self._offset = offset
        self._limit = limit

    def read_field(self) -> bool:
        """Advance to the next field. Return False at the end of the message."""
        if self._offset == self._limit:
            return False
        self.tag = self._read_varint()
        self._read_content(self.tag, 0)
        return True

    def copy_content(self) -> bytes:
        return self.buffer[self.start : self.end]

    def open_content(self) -> WireReader:
        """Return a reader of the current field, which is a message or a group."""
        return WireReader(self.buffer, self.start, self.end)

    def _read_content(self, tag: i64, depth: i64) -> None:
        wire_type = tag & 7
        if not 8 <= tag <= 0xFFFFFFFF or depth > _MAX_GROUP_DEPTH:
            raise WireFormatError
        if wire_type == WIRE_VARINT:
            self.integer = self._read_varint()
        elif wire_type == WIRE_GROUP:
            start = end = self._offset
            while (nested_tag := self._read_varint()) != tag - WIRE_GROUP + _WIRE_GROUP_END:
                self._read_content(nested_tag, depth + 1)
                end = self._offset
            self.start, self.end = start, end
        else:
            size_bytes: i64 = 8 if wire_type == WIRE_FIXED64 else 4 if wire_type == _WIRE_FIXED32 else -1
            if wire_type == WIRE_BYTES:
                size_bytes = self._read_varint()
            if not 0 <= size_bytes <= self._limit - self._offset:
                raise WireFormatError
            self.start = self._offset
            self._offset += size_bytes
            self.end = self._offset

    def _read_varint(self) -> i64:
        number: i64 = 0
        shift: i64 = 0
        while self._offset < self._limit and shift <= 63:
            byte = i64(self.buffer[self._offset])
            self._offset += 1
            if shift < 63:
                number |= (byte & 0x7F) << shift
            elif byte & 1:  # the sign bit
                number = number - 0x7FFFFFFFFFFFFFFF - 1
            if byte < 0x80:
                return number
            shift += 7
        raise WireFormatError
