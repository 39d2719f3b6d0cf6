import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from xfer_assets.demo.sample_backups import encode_log
from xfer_assets.formats import leveldb
from xfer_assets.formats.leveldb import BLOCK_BYTES, HEADER_STRUCT, CorruptDataError

record_lengths_strategy = st.lists(
    st.integers(0, 200) | st.integers(BLOCK_BYTES - 16, BLOCK_BYTES) | st.integers(0, 4 * BLOCK_BYTES), max_size=6
)


def generate_records(lengths):
    rng = random.Random(1)
    return [rng.randbytes(length) for length in lengths]


def read_records(log_data, blocks_per_range=1000):
    """Read `log_data` in ranges of `blocks_per_range` blocks, as workers do."""
    range_bytes = blocks_per_range * BLOCK_BYTES
    return [
        record
        for start_offset in range(0, len(log_data), range_bytes)
        for _, record in leveldb.iter_records(
            lambda offset, size_bytes: log_data[offset : offset + size_bytes], start_offset, start_offset + range_bytes
        )
    ]


def encode_fragment(fragment_type, payload):
    return (
        HEADER_STRUCT.pack(leveldb.compute_checksum(bytes([fragment_type]) + payload), len(payload), fragment_type)
        + payload
    )


@given(record_lengths_strategy, record_lengths_strategy, st.booleans(), st.integers(1, 4))
@example([BLOCK_BYTES - 14, 5], [], False, 1)  # only a header fits, so the first fragment is empty
def test_any_split_yields_each_record_once_across_padding(
    first_log_lengths, second_log_lengths, is_padded, blocks_per_range
):
    log_data = encode_log(generate_records(first_log_lengths)) + encode_log(
        generate_records(second_log_lengths), is_padded
    )
    assert read_records(log_data, blocks_per_range) == generate_records(first_log_lengths) + generate_records(
        second_log_lengths
    )


@given(record_lengths_strategy.filter(bool), st.data(), st.integers(1, 4))
def test_any_bit_flip_is_detected(lengths, data_strategy, blocks_per_range):
    log_data = bytearray(encode_log(generate_records(lengths)))
    header_offset_strategy = st.integers(0, len(log_data) // BLOCK_BYTES - 1).flatmap(
        lambda block_index: st.integers(block_index * BLOCK_BYTES, block_index * BLOCK_BYTES + 7)
    )
    log_data[data_strategy.draw(st.integers(0, len(log_data) - 1) | header_offset_strategy)] ^= 1 << data_strategy.draw(
        st.integers(0, 7)
    )
    with pytest.raises(CorruptDataError, match=r"at offset \d+"):
        read_records(bytes(log_data), blocks_per_range)


@given(record_lengths_strategy.filter(bool), st.data(), st.integers(1, 4))
def test_truncated_file_raises_or_yields_complete_records(lengths, data_strategy, blocks_per_range):
    log_data = encode_log(generate_records(lengths), is_padded=False)
    truncated_log = log_data[: data_strategy.draw(st.integers(0, len(log_data) - 1))]
    try:
        records = read_records(truncated_log, blocks_per_range)
    except CorruptDataError:
        return
    assert records == generate_records(lengths)[: len(records)]
    assert len(truncated_log) - len(encode_log(records, is_padded=False)) < HEADER_STRUCT.size


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 9, BLOCK_BYTES - 7])), max_size=6))
def test_result_of_any_fragment_sequence_is_independent_of_split_size(fragments):
    log_data = b""
    for fragment_type, length in fragments:
        remaining_bytes = BLOCK_BYTES - len(log_data) % BLOCK_BYTES
        log_data += (
            encode_fragment(fragment_type, b"x" * min(length, remaining_bytes - 7))
            if fragment_type
            else bytes(remaining_bytes)
        )

    def try_read_records(blocks_per_range):
        try:
            return read_records(log_data, blocks_per_range)
        except CorruptDataError:
            return None

    assert try_read_records(1) == try_read_records(2) == try_read_records(1000)


def test_zeroed_block_or_header_is_not_treated_as_padding():
    block = encode_log([b"one", b"two"])
    with pytest.raises(CorruptDataError, match="offset 32768: a block contains only zeros"):
        read_records(block + bytes(BLOCK_BYTES) + block)
    with pytest.raises(CorruptDataError, match="offset 10: a record's header"):
        read_records(block[:10] + bytes(7) + block[17:])


def test_unterminated_record_is_rejected_at_the_size_limit():
    first_fragment, middle_fragment = (
        encode_fragment(fragment_type, bytes(BLOCK_BYTES - 7))
        for fragment_type in (leveldb.FRAGMENT_FIRST, leveldb.FRAGMENT_MIDDLE)
    )
    with pytest.raises(CorruptDataError, match="over 16 MiB"):
        list(
            leveldb.iter_records(
                lambda offset, size_bytes: middle_fragment if offset else first_fragment, 0, BLOCK_BYTES
            )
        )
