import pytest

from xfer_assets.errors import XferError
from xfer_assets.formats.compression import COMPRESSION_CODECS

ZSTD = COMPRESSION_CODECS["zstd"]


def test_frame_truncated_at_any_offset_raises():
    first_frame, last_frame = ZSTD.compress(b"first"), ZSTD.compress(b"last")
    assert ZSTD.decompress(first_frame + last_frame) == b"firstlast"
    for truncated_bytes in range(1, len(last_frame)):
        with pytest.raises(XferError, match="corrupt"):
            ZSTD.decompress(first_frame + last_frame[:truncated_bytes])


def test_modified_byte_fails_frame_checksum():
    with pytest.raises(XferError, match="checksum"):
        ZSTD.decompress(ZSTD.compress(b"payload").replace(b"payload", b"pAyload"))
