"""Compression in independent blocks, whose concatenation is one file that standard tools can read."""

from collections.abc import Callable
from compression import zstd
from dataclasses import dataclass
from typing import Any, Literal

from isal import igzip, isal_zlib

from xfer_assets.errors import XferError

CompressionName = Literal["gzip", "zstd", "none"]

DECOMPRESSION_ERRORS: tuple[Any, ...] = (isal_zlib.error, igzip.BadGzipFile, EOFError, zstd.ZstdError)


@dataclass(frozen=True)
class CompressionCodec:
    suffix: str
    compress: Callable[[bytes], bytes]
    _decompress: Callable[[bytes], bytes]

    def decompress(self, data: bytes) -> bytes:
        try:
            return self._decompress(data)
        except DECOMPRESSION_ERRORS as error:
            raise XferError(f"The compressed data is corrupt ({error})") from None


def _compress_zstd(data: bytes) -> bytes:
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: True})


COMPRESSION_CODECS: dict[str, CompressionCodec] = {
    # With a fixed mtime, the output and its hash are deterministic.
    "gzip": CompressionCodec(".gz", lambda data: igzip.compress(data, 2, mtime=0), igzip.decompress),
    "zstd": CompressionCodec(".zst", _compress_zstd, zstd.decompress),
    "none": CompressionCodec("", bytes, bytes),
}
