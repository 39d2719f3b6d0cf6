"""The backend for S3 and S3-compatible stores."""

import base64
import hashlib
import io
import re
import secrets
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import IO, Any, Self

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.spool import SpoolFilePool
from xfer_assets.errors import NotFoundError, XferError, create_concurrent_write_error
from xfer_assets.stores import aws
from xfer_assets.stores.objects.base import BucketPath, FileInfo, Upload, create_concurrent_modification_error

MIN_PART_BYTES = 8 << 20
MAX_REQUEST_BYTES = 5 << 30  # S3's limit for one part and for CopyObject
_EQUAL_PART_COUNT = 8000
_ABORT_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_PART_COUNT = 4
_UPLOAD_ID_METADATA_KEY = "xfer-token"


def compute_part_size_bytes(part_number: int, estimated_bytes: int) -> int:
    """Return the size of part `part_number` of an object of about `estimated_bytes`.

    Cloudflare R2 requires equal parts, so the first 8,000 are equal and total at least 8 times `estimated_bytes`.
    After those, the size doubles every 100 parts, so that 10,000 parts exceed 5 TiB for any estimate.
    """
    doubling_count = max(0, (part_number - 1 - _EQUAL_PART_COUNT) // 100 + 1)
    return min(max(MIN_PART_BYTES, estimated_bytes // 1000) << doubling_count, MAX_REQUEST_BYTES)


class _PreconditionFailedError(XferError):
    """Another writer has created or replaced the object."""


class _NoSuchUploadError(XferError):
    """The upload has been completed or aborted."""


class S3Path(BucketPath):
    def __str__(self) -> str:
        return f"s3://{self.path}"

    @property
    def _prefix(self) -> str:
        return f"{self._key}/" if self._key else ""

    @property
    def _is_amazon_endpoint(self) -> bool:
        return str(self._get_client().meta.endpoint_url).endswith((".amazonaws.com", ".amazonaws.com.cn"))

    def _get_client(self) -> Any:
        # Every upload has a checksum; SHA-256 payload signing would add a second pass on client and server.
        return aws.get_client("s3", self.client_options, max_pool_connections=32, s3={"payload_signing_enabled": False})

    def _build_checksum_arguments(self) -> dict[str, str]:
        """Return the `ChecksumAlgorithm` argument, unless AWS_REQUEST_CHECKSUM_CALCULATION is when_required."""
        is_checksum_disabled = self._get_client().meta.config.request_checksum_calculation == "when_required"
        return {} if is_checksum_disabled else {"ChecksumAlgorithm": "CRC32"}

    def _build_body_arguments(self, body: bytes | IO[bytes]) -> dict[str, Any]:
        """Return the arguments that send `body` with a CRC32, or else Content-MD5, which every store accepts."""
        if checksum_arguments := self._build_checksum_arguments():
            return {"Body": body, **checksum_arguments}
        file: Any = io.BytesIO(body) if isinstance(body, bytes) else body
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()
        return {"Body": body, "ContentMD5": base64.b64encode(digest).decode()}

    def _call_api(self, operation: str, **arguments: Any) -> dict[str, Any]:
        if not re.fullmatch(r"[\w.-]+", self._bucket_name, re.ASCII):
            raise XferError(f"{self._bucket_name!r} is not a valid bucket name", "Use the form s3://bucket/prefix.")
        try:
            return aws.call_operation(self._get_client(), operation, self, Bucket=self._bucket_name, **arguments)
        except aws.RequestError as error:
            self._raise_for_error_code(error.code)
            raise

    def _raise_for_error_code(self, code: str) -> None:
        if code == "NoSuchBucket":
            raise XferError(
                f"Bucket {self._bucket_name!r} does not exist", "Check the bucket name, or create the bucket."
            ) from None
        if code in ("NoSuchKey", "404"):
            raise NotFoundError(f"Object {self} does not exist", "Check the URL.") from None
        if code in ("PreconditionFailed", "ConditionalRequestConflict", "InvalidRange"):
            raise _PreconditionFailedError(*create_concurrent_modification_error(self).args) from None
        if code == "NoSuchUpload":
            raise _NoSuchUploadError(*create_concurrent_write_error(self).args) from None

    def _iter_pages(self, name_prefix: str = "", **arguments: Any) -> Iterator[tuple[list[FileInfo], list[Self]]]:
        while True:
            page = self._call_api("list_objects_v2", Prefix=self._prefix + name_prefix, **arguments)
            files = [
                FileInfo(self._replace_key(entry["Key"]), entry["Size"], entry["LastModified"], entry["ETag"])
                for entry in page.get("Contents", ())
                if not entry["Key"].endswith("/")
            ]
            yield (files, [self._replace_key(entry["Prefix"][:-1]) for entry in page.get("CommonPrefixes", ())])
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def list_directory(self, name_prefix: str = "") -> tuple[list[FileInfo], list[Self]]:
        pages = list(self._iter_pages(name_prefix, Delimiter="/"))
        return (
            [file_info for files, _ in pages for file_info in files],
            [directory for _, directories in pages for directory in directories],
        )

    def walk_files(self) -> Iterator[FileInfo]:
        for files, _ in self._iter_pages():
            yield from files

    def read(self) -> bytes:
        content: bytes = self._call_api("get_object", Key=self._key)["Body"]
        return content

    def read_range(self, offset: int, size_bytes: int, version: str) -> bytes:
        byte_range = f"bytes={offset}-{offset + size_bytes - 1}"
        content: bytes = self._call_api("get_object", Key=self._key, Range=byte_range, IfMatch=version)["Body"]
        return content

    def write(self, content: bytes) -> None:
        self._call_api("put_object", Key=self._key, **self._build_body_arguments(content))

    def write_if_absent(self, content: bytes) -> bool:
        try:
            self._call_api("put_object", Key=self._key, IfNoneMatch="*", **self._build_body_arguments(content))
        except _PreconditionFailedError:
            return False
        return True

    def start_upload(self, upload_id: str, estimated_bytes: int = 0) -> Upload:
        return _MultipartUpload(self, upload_id, estimated_bytes)

    def get_upload_id(self) -> str | None:
        metadata = self._call_api("head_object", Key=self._key)["Metadata"]
        return next((metadata[key] for key in metadata if key.lower() == _UPLOAD_ID_METADATA_KEY), None)

    def get_region(self) -> str:
        """Return the bucket's region, or the client's if the store reports none. Sends a HeadBucket request."""
        try:
            region = aws.get_bucket_region(self._call_api("head_bucket"))
        except aws.RequestError as error:  # S3 also reports the region in a 403 response
            region = error.bucket_region
        return region or str(self._get_client().meta.region_name)

    def create_presigned_url(self) -> str:
        # By default botocore presigns for Amazon's global endpoint, which does not serve opt-in regions.
        config = {"s3": {"addressing_style": "virtual"}} if self._is_amazon_endpoint else {}
        options = self.client_options | {"region_name": self.get_region()}
        signer = aws.get_client("s3", options, signature_version="s3v4", **config)
        object_parameters = {"Bucket": self._bucket_name, "Key": self._key}
        with aws.translate_errors(self):
            return str(signer.generate_presigned_url("get_object", object_parameters, ExpiresIn=7 * 86_400))

    def is_versioned(self) -> bool:
        return "Status" in self._call_api("get_bucket_versioning")  # also "Suspended", which retains versions

    def abort_pending_uploads(self) -> list[Self]:
        prefixes = [self._prefix]
        # With an empty prefix, MinIO lists only the uploads since its last start. With a key, it lists all its uploads.
        if not self._is_amazon_endpoint:
            paths = (file_info.location.path for file_info in self.walk_files())
            prefixes = ["", *(path.partition("/")[2] for path in paths if "/_" not in path[len(self.path) :])]
        aborted_ids_by_prefix = dict(zip(prefixes, map_concurrently(self._abort_uploads, prefixes), strict=True))
        # MinIO stores a part that was in flight during an abort, and no request can delete it.
        undeleted_keys = {
            upload["Key"]
            for prefix, aborted_ids in aborted_ids_by_prefix.items()
            if aborted_ids
            for upload in self._iter_uploads(prefix)
            if upload["UploadId"] in aborted_ids
        }
        return list(map(self._replace_key, sorted(undeleted_keys)))

    def _abort_uploads(self, prefix: str, excluded_upload_id: str | None = None) -> set[str]:
        """Abort the uploads of `_iter_uploads(prefix)` except `excluded_upload_id`, and return their ids."""
        aborted_ids = set()
        for upload in self._iter_uploads(prefix):
            if upload["UploadId"] != excluded_upload_id:
                with suppress(_NoSuchUploadError):
                    self._call_api("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])
                aborted_ids.add(upload["UploadId"])
        return aborted_ids

    def _iter_uploads(self, prefix: str) -> Iterator[dict[str, Any]]:
        """Yield the uploads under this directory that the store lists for `prefix`."""
        markers: dict[str, str] = {}
        while True:
            page = self._call_api("list_multipart_uploads", Prefix=prefix, **markers)
            yield from (upload for upload in page.get("Uploads", ()) if upload["Key"].startswith(self._prefix))
            if not page.get("IsTruncated"):
                return
            markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def move_file(self, target: Self) -> None:
        # UploadPartCopy is avoided: it fails on SeaweedFS, and Cloud Storage's S3 API does not implement it.
        head_response = self._call_api("head_object", Key=self._key)
        size_bytes = head_response["ContentLength"]
        if size_bytes <= MAX_REQUEST_BYTES:
            target._call_api("copy_object", Key=target._key, CopySource={"Bucket": self._bucket_name, "Key": self._key})
        else:
            source = FileInfo(self, size_bytes, head_response["LastModified"], head_response["ETag"])
            upload = target.start_upload(self.get_upload_id() or secrets.token_hex(8), size_bytes)
            upload.write_and_commit(
                source.read(offset, MIN_PART_BYTES) for offset in range(0, size_bytes, MIN_PART_BYTES)
            )
        self.delete_file()

    def delete_file(self) -> None:
        self._call_api("delete_object", Key=self._key)


class _MultipartUpload(Upload):
    """A multipart upload. Parts are buffered in temporary files, so memory use is constant at any part size."""

    def __init__(self, target: S3Path, upload_id: str, estimated_bytes: int) -> None:
        self._target, self._upload_id, self._estimated_bytes = target, upload_id, estimated_bytes
        self._multipart_upload_id = target._call_api(
            "create_multipart_upload",
            Key=target._key,
            Metadata={_UPLOAD_ID_METADATA_KEY: upload_id},
            **target._build_checksum_arguments(),
        )["UploadId"]
        self._executor = ThreadPoolExecutor(_MAX_CONCURRENT_PART_COUNT)
        self._pending_parts: deque[Future[dict[str, Any]]] = deque()
        self._completed_parts: list[dict[str, Any]] = []
        self._part_number = 1
        self._spool_pool = SpoolFilePool()
        self._part_file = self._spool_pool.acquire_file()

    def _call_api(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return self._target._call_api(operation, Key=self._target._key, UploadId=self._multipart_upload_id, **arguments)

    def write(self, chunk: bytes) -> None:
        remaining_view = memoryview(chunk)
        while True:
            free_bytes = compute_part_size_bytes(self._part_number, self._estimated_bytes) - self._part_file.tell()
            if self._part_file.write(remaining_view[:free_bytes]) < free_bytes:
                return
            remaining_view = remaining_view[free_bytes:]
            if len(self._pending_parts) == _MAX_CONCURRENT_PART_COUNT:
                self._completed_parts.append(self._pending_parts.popleft().result())
            self._pending_parts.append(self._executor.submit(self._upload_part, self._part_file, self._part_number))
            self._part_file, self._part_number = self._spool_pool.acquire_file(), self._part_number + 1

    def _upload_part(self, part_file: IO[bytes], part_number: int) -> dict[str, Any]:
        is_small_part = part_file.truncate() < 1 << 20  # a bytes body skips the "100 Continue" round trip
        part_file.seek(0)
        arguments = self._target._build_body_arguments(part_file.read() if is_small_part else part_file)
        response = self._call_api("upload_part", PartNumber=part_number, **arguments)
        self._spool_pool.release_file(part_file)
        field_names = ("ETag", "ChecksumCRC32") if "ChecksumAlgorithm" in arguments else ("ETag",)
        part_fields: dict[str, Any] = {
            field_name: response[field_name] for field_name in field_names if field_name in response
        }
        return {"PartNumber": part_number, **part_fields}

    def flush_data(self) -> None:
        has_final_part = self._part_file.tell() or self._part_number == 1
        final_parts = [self._upload_part(self._part_file, self._part_number)] if has_final_part else []
        self._completed_parts += [future.result() for future in self._pending_parts] + final_parts
        self._executor.shutdown()
        self._spool_pool.close()

    def commit(self) -> None:
        try:
            self._call_api("complete_multipart_upload", MultipartUpload={"Parts": self._completed_parts})
        except _NoSuchUploadError:
            # A retry after a lost response also raises this error, although the first attempt succeeded.
            with suppress(NotFoundError):
                if self._target.get_upload_id() == self._upload_id:
                    return
            raise

    def abort_other_uploads(self) -> None:
        # MinIO lists uploads only by their exact key. S3 lists them by prefix, which also matches other keys.
        directory = self._target.parent
        prefix = directory._prefix if directory._is_amazon_endpoint else self._target._key
        directory._abort_uploads(prefix, self._multipart_upload_id)

    def abort_upload(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        # A part that arrives after the abort is stored, and MinIO can then no longer abort it.
        wait([future for future in self._pending_parts if not future.cancelled()], _ABORT_TIMEOUT_SECONDS)
        self._spool_pool.close()
        # One attempt only: if it fails, the next run aborts the upload.
        with suppress(XferError), aws.translate_errors(self._target):
            self._target._get_client().abort_multipart_upload(
                Bucket=self._target._bucket_name, Key=self._target._key, UploadId=self._multipart_upload_id
            )
