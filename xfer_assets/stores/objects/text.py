"""Streams a file of any size as text chunks, detecting its compression format. Binary formats are identified."""

import bz2
import io
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from typing import Any

from isal import igzip

from xfer_assets.errors import XferError
from xfer_assets.formats.compression import DECOMPRESSION_ERRORS
from xfer_assets.stores.objects.base import FileInfo

_READ_BUFFER_BYTES = 4 << 20
_SIGNATURE_SIZE_BYTES = 512
_PARQUET_PATTERN = re.compile(rb"PAR1[\0-\x08\x0e-\x1f]")
_HIDDEN_MEMBER_PATTERN = re.compile(r"(?:^|/)(?!\.\.?/)[._]")  # a component that starts with . or _, except . and ..
_CONVERSION_HINT = "Export the data as CSV, JSON or Parquet."
_EXTRACTION_HINT = "Extract or decompress the file before loading it."
_UNSUPPORTED_FORMATS = {  # (format name, hint) by signature regex, which must have no capturing groups
    rb"\xd0\xcf\x11\xe0": ("an Excel 97-2003 or encrypted Office file", "Save the sheet as CSV."),
    _PARQUET_PATTERN.pattern: ("Parquet inside a compressed file", _EXTRACTION_HINT),
    rb"PARE[\0-\x08\x0e-\x1f]": ("encrypted Parquet", _CONVERSION_HINT),
    rb"ARROW1\0|FEA1\0|\xff{4}..\0\0": ("in Arrow or Feather format", _CONVERSION_HINT),
    rb"Obj\x01": ("in Avro format", _CONVERSION_HINT),
    rb"ORC[\0-\x08\x0e-\x1f]|ORC\n[\0-\x08]": ("in ORC format", _CONVERSION_HINT),
    rb"SQLite format 3\0": ("an SQLite database", _CONVERSION_HINT),
    rb"\x89HDF": ("in HDF5 format", _CONVERSION_HINT),
    rb"\x80[\x04\x05]\x95": ("a Python pickle", _CONVERSION_HINT),
    rb"%PDF-": ("a PDF document", _CONVERSION_HINT),
    rb"(?:\xef\xbb\xbf)?<(?:\?xml|!DOCTYPE|html)": ("XML or HTML", _CONVERSION_HINT),
    rb"PGCOPY\n\xff": ("in the binary format of PostgreSQL's COPY", "Export it with COPY ... (FORMAT csv, HEADER)."),
    rb"PGDMP\x01|--\r?\n-- PostgreSQL database dump": ("a pg_dump file", "Export each table with psql --csv."),
    rb"\x6d\xe2\x99\x81": ("a mongodump archive", "Load it with mongorestore."),
    rb"...\0[\x01-\x13]_id\0": ("BSON", "Load it with mongorestore, or convert it with bsondump."),
    rb".{257}ustar[\0 ][0 ]": ("a tar archive", _EXTRACTION_HINT),
    rb"7z\xbc\xaf": ("a 7z archive", _EXTRACTION_HINT),
    rb"Rar!\x1a": ("a RAR archive", _EXTRACTION_HINT),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", _EXTRACTION_HINT),
    rb"\xff\x06\0\0sNaPpY": ("compressed with Snappy", _EXTRACTION_HINT),
    rb"PK\x03\x04|\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": ("an archive inside a compressed file", _EXTRACTION_HINT),
}
_UNSUPPORTED_PATTERN = re.compile(b"|".join(b"(%b)" % signature for signature in _UNSUPPORTED_FORMATS), re.DOTALL)


class _RangeReader(io.RawIOBase):
    """A seekable stream over one version of a file, backed by range reads."""

    def __init__(self, file_info: FileInfo) -> None:
        self._file_info, self._offset = file_info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = max(0, offset + (0, self._offset, self._file_info.size_bytes)[whence])
        return self._offset

    def readinto(self, buffer: Any) -> int:
        chunk = self._file_info.read(self._offset, len(buffer))
        buffer[: len(chunk)] = chunk
        self._offset += len(chunk)
        return len(chunk)


@contextmanager
def _translate_errors(encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        error_context = ""
        if isinstance(error, UnicodeDecodeError):
            error_context = f" (at {error.object[max(0, error.start - 20) : error.end + 5]!r})"
        raise XferError(
            f"Cannot decode the file with `source.encoding`={encoding!r}{error_context}",
            "Set `source.encoding` to the file's encoding, such as cp1252, gbk or utf-16.",
        ) from None
    except (*DECOMPRESSION_ERRORS, lzma.LZMAError, zipfile.BadZipFile, zlib.error, OSError, RuntimeError) as error:
        raise XferError(f"The file cannot be decompressed: {error}", "Copy the file again.") from None


def _iter_decompressed_streams(file_info: FileInfo) -> Iterator[tuple[str, Any]]:
    file = io.BufferedReader(_RangeReader(file_info), max(1, min(file_info.size_bytes, _READ_BUFFER_BYTES)))
    magic = file.peek(10)[:10]
    if magic.startswith((b"PK\3\4", b"PK\5\6")):
        archive = zipfile.ZipFile(file)
        if "[Content_Types].xml" in archive.namelist():
            raise XferError("The file is an Excel workbook (.xlsx)", "Save the sheet as CSV.")
        if {"mimetype", "content.xml"} <= set(archive.namelist()):
            raise XferError("The file is an OpenDocument spreadsheet (.ods)", "Save the sheet as CSV.")
        for member_name, entry_count in sorted(Counter(archive.namelist()).items()):
            if not member_name.endswith("/") and not _HIDDEN_MEMBER_PATTERN.search(member_name):
                if entry_count > 1:  # they may be versions of one file, or different files
                    raise XferError(f"The archive has {entry_count} members named {member_name!r}", _EXTRACTION_HINT)
                yield f"/{member_name}", archive.open(member_name)
    elif magic.startswith(b"\x1f\x8b"):
        yield "", igzip.IGzipFile(fileobj=file)  # type: ignore[no-untyped-call]
    elif magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":
        yield "", zstd.ZstdFile(file)
    elif magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        yield "", bz2.BZ2File(file)
    elif magic.startswith(b"\xfd7zXZ\0"):
        yield "", lzma.LZMAFile(file)  # noqa: SIM115
    elif _PARQUET_PATTERN.match(magic):
        yield "", _RangeReader(file_info)
    else:
        yield "", file


def _reject_unsupported_format(magic: bytes) -> None:
    if signature_match := _UNSUPPORTED_PATTERN.match(magic):
        format_name, hint = list(_UNSUPPORTED_FORMATS.values())[(signature_match.lastindex or 0) - 1]
        raise XferError(f"The file is {format_name}, which cannot be loaded", hint)


def iter_file_contents(
    file_info: FileInfo, encoding: str, chunk_length: int
) -> Iterator[tuple[str, Iterator[str] | io.RawIOBase]]:
    """Yield the name and text chunks of the file `file_info`, or of each member if it is a zip archive.

    The content of a Parquet file is a seekable binary stream instead.
    """

    def iter_chunks(file: Any) -> Iterator[str]:
        text_stream = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
        with _translate_errors(encoding):
            _reject_unsupported_format(file.peek(_SIGNATURE_SIZE_BYTES)[:_SIGNATURE_SIZE_BYTES])
            while chunk := text_stream.read(chunk_length):
                yield chunk

    with _translate_errors(encoding):
        for member_suffix, file in _iter_decompressed_streams(file_info):
            yield f"{file_info.location}{member_suffix}", file if isinstance(file, _RangeReader) else iter_chunks(file)
