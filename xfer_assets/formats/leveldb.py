"""LevelDB's log format: checksummed records, split into fragments that fit 32 KiB blocks."""

from collections.abc import Callable, Iterator
from struct import Struct

from google_crc32c import value as crc32c

from xfer_assets.errors import XferError

BLOCK_BYTES = 32_768
HEADER_STRUCT = Struct("<IHB")  # checksum, length, type
FRAGMENT_FULL, FRAGMENT_FIRST, FRAGMENT_MIDDLE, FRAGMENT_LAST = 1, 2, 3, 4
MAX_RECORD_BYTES = 16 << 20
_READ_BYTES = 128 * BLOCK_BYTES


class CorruptDataError(XferError):
    """Data that no correct writer produces. The message starts with the offset, if it is known."""


def build_corruption_error(offset: int, reason: object) -> CorruptDataError:
    return CorruptDataError(f"at offset {offset}: {reason}")


def compute_checksum(typed_payload: bytes) -> int:
    crc: int = crc32c(typed_payload)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def iter_records(
    read_range: Callable[[int, int], bytes], start_offset: int, end_offset: int
) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and bytes of each record that begins between `start_offset` and `end_offset`.

    Both offsets are block boundaries. `read_range(offset, size_bytes)` returns the file's bytes. Ranges that partition
    a file yield each record once, and together verify every byte: each is read up to the next range's first record.
    """
    payloads: list[bytes] = []
    record_offset = record_bytes = 0
    is_skipping_tail = start_offset > 0  # the tail of a record that belongs to the previous range
    for offset, fragment_type, payload in _iter_fragments(read_range, start_offset, end_offset):
        if fragment_type <= FRAGMENT_FIRST:
            if payloads:
                raise build_corruption_error(record_offset, "a record is missing its last fragment")
            if fragment_type and offset >= end_offset:
                return
            is_skipping_tail = False
            if fragment_type == FRAGMENT_FULL:
                yield offset, payload
            elif fragment_type == FRAGMENT_FIRST:
                payloads, record_offset, record_bytes = [payload], offset, len(payload)
        elif payloads:
            payloads.append(payload)
            record_bytes += HEADER_STRUCT.size + len(payload)
            if record_bytes > MAX_RECORD_BYTES:
                raise build_corruption_error(
                    record_offset, f"a record of at least {record_bytes:,} bytes is over {MAX_RECORD_BYTES >> 20} MiB"
                )
            if fragment_type == FRAGMENT_LAST:
                yield record_offset, b"".join(payloads)
                payloads = []
        elif not is_skipping_tail:
            raise build_corruption_error(offset, "a record is missing its first fragment")
        elif offset >= end_offset:
            return
        else:
            is_skipping_tail = fragment_type == FRAGMENT_MIDDLE
    if payloads:
        raise build_corruption_error(record_offset, "the file ends in the middle of a record")


def _iter_fragments(
    read_range: Callable[[int, int], bytes], start_offset: int, end_offset: int
) -> Iterator[tuple[int, int, bytes]]:
    """Yield the offset, type and payload of each fragment. Padding at the end of a block has type 0."""
    unpack_header = HEADER_STRUCT.unpack_from
    for block_offset, block in _iter_blocks(read_range, start_offset, end_offset):
        offset, block_bytes = 0, len(block)
        while offset + 7 <= block_bytes:
            expected_checksum, payload_bytes, fragment_type = unpack_header(block, offset)
            if not FRAGMENT_FULL <= fragment_type <= FRAGMENT_LAST:
                break
            fragment_end_offset = offset + 7 + payload_bytes
            if fragment_end_offset > block_bytes:
                reason = "the file ends in the middle of a record"
                if fragment_end_offset > BLOCK_BYTES:
                    reason = f"a record's length, {payload_bytes:,} bytes, exceeds its block"
                raise build_corruption_error(block_offset + offset, reason)
            if (checksum := compute_checksum(block[offset + 6 : fragment_end_offset])) != expected_checksum:
                reason = f"a record's checksum is {checksum:#010x}, expected {expected_checksum:#010x}"
                raise build_corruption_error(block_offset + offset, reason)
            yield block_offset + offset, fragment_type, block[offset + 7 : fragment_end_offset]
            offset = fragment_end_offset
        if block.count(0, offset) != block_bytes - offset:
            raise build_corruption_error(block_offset + offset, "a record's header is truncated or invalid")
        if not offset:  # writers pad the rest of a block, never an entire block
            raise build_corruption_error(block_offset, "a block contains only zeros")
        if offset + 7 <= block_bytes:
            yield block_offset + offset, 0, b""


def _iter_blocks(
    read_range: Callable[[int, int], bytes], start_offset: int, end_offset: int
) -> Iterator[tuple[int, bytes]]:
    while chunk := read_range(
        start_offset, min(_READ_BYTES, max(end_offset - start_offset, 0)) // BLOCK_BYTES * BLOCK_BYTES + 2 * BLOCK_BYTES
    ):
        for offset in range(0, len(chunk), BLOCK_BYTES):
            yield start_offset + offset, chunk[offset : offset + BLOCK_BYTES]
        start_offset += len(chunk)
