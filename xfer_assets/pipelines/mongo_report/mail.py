"""Delivery of a stored CSV once per recipient, logged in `_mail.json` in the partition directory."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from email import policy
from email.message import EmailMessage
from email.utils import formatdate, make_msgid, parseaddr
from functools import partial
from html import escape
from itertools import batched, chain
from typing import Any

import orjson

from xfer_assets.datasets.dataset import DELIVERY_LOG_FILE_NAME, Dataset
from xfer_assets.datasets.lease import Lease
from xfer_assets.datasets.manifest import FORMAT_VERSION, validate_format_version
from xfer_assets.datasets.state_store import StateStore
from xfer_assets.datasets.stored_partition import FileShard, StoredPartition
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.pool import run_shards
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.write_result import WriteResult, get_utc_timestamp
from xfer_assets.errors import CorruptPartitionError, NotFoundError, TransientError, XferError, format_count
from xfer_assets.formats import csv, preview
from xfer_assets.stores.objects import StoragePath
from xfer_assets.stores.smtp import MAX_ENVELOPE_RECIPIENT_COUNT, MessageTooLargeError, SmtpClient

_EMAIL_POLICY = policy.SMTP.clone(cte_type="7bit")


def parse_address(mailbox: str) -> str:
    """Return the address part of `mailbox`, given as `Name <address>`."""
    return parseaddr(mailbox)[1]


@dataclass(frozen=True)
class Mailer:
    report_name: str
    dataset: Dataset
    url_env: str
    sender: str
    to: Sequence[str]
    cc: Sequence[str]
    subject: str
    max_attachment_bytes: int
    state_store: StateStore

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        """Return a write result if every recipient has received the current report of `partition`, otherwise None."""
        delivery_log = self._read_delivery_log(partition)
        stored_partition = self.dataset.find_partition(partition) if delivery_log["sent"] else None
        if not stored_partition or self._get_pending_recipients(
            delivery_log, _compute_report_fingerprint(stored_partition, delivery_log)
        ):
            return None
        return WriteResult(partition.key, str(self._get_log_location(partition)), finished_at=get_utc_timestamp())

    def send_report(self, partition: DailyPartition) -> dict[str, Any]:
        """Send the report of `partition` to its pending recipients, and return the delivery metadata."""
        stored_partition = self.dataset.get_partition(partition)
        metadata: dict[str, Any] = {"sent": 0, "summary": "already sent, and the report is the same"}
        self._attempt_delivery(
            partition,
            stored_partition,
            _compute_report_fingerprint(stored_partition, self._read_delivery_log(partition)),
            metadata,
        )
        return metadata

    @retry_transient_errors
    def _attempt_delivery(
        self, partition: DailyPartition, stored_partition: StoredPartition, fingerprint: str, metadata: dict[str, Any]
    ) -> None:
        errors_by_recipient: dict[str, XferError] = {}
        with Lease(self.state_store, partition).acquire(lambda message: None):
            delivery_log = self._read_delivery_log(partition)
            pending_recipients = self._get_pending_recipients(delivery_log, fingerprint)
            # The log is written after each envelope, so a retry does not resend earlier envelopes.
            for is_correction, envelope in _split_into_envelopes(pending_recipients, delivery_log):
                envelope_errors, is_attached = self._send_message(partition, stored_partition, envelope, is_correction)
                errors_by_recipient |= envelope_errors
                if not (accepted_recipients := [address for address in envelope if address not in envelope_errors]):
                    continue
                sha256 = stored_partition.manifest.write_result.sha256
                delivery_log["sent"].append(
                    {"at": get_utc_timestamp(), "to": accepted_recipients, "report": fingerprint, "sha256": sha256}
                )
                self._get_log_location(partition).write(orjson.dumps(delivery_log))
                recipients_text = ", ".join(accepted_recipients)
                if metadata["sent"]:
                    recipients_text = f"{metadata['sent'] + len(accepted_recipients):,} recipients"
                metadata["sent"] += len(accepted_recipients)
                action = "correction sent" if is_correction else "sent"
                metadata["summary"] = f"{action} to {recipients_text}, {'attached' if is_attached else 'as a link'}"
        for error in sorted(errors_by_recipient.values(), key=lambda error: not isinstance(error, TransientError)):
            retry_hint = " A retry skips recipients that already received the report." if metadata["sent"] else ""
            raise type(error)(error.message, error.hint + retry_hint)

    def _send_message(
        self,
        partition: DailyPartition,
        stored_partition: StoredPartition,
        recipients: Sequence[str],
        is_correction: bool,
    ) -> tuple[dict[str, XferError], bool]:
        smtp_client = SmtpClient.from_environment(self.url_env)
        is_attached = stored_partition.data_file.size_bytes <= self.max_attachment_bytes
        while True:
            message = self._build_message(partition, stored_partition, is_attached, is_correction).as_bytes()
            try:
                return smtp_client.send_message(parse_address(self.sender), recipients, message), is_attached
            except MessageTooLargeError:
                if not is_attached:
                    raise
                is_attached = False

    def _build_message(
        self, partition: DailyPartition, stored_partition: StoredPartition, is_attached: bool, is_correction: bool
    ) -> EmailMessage:
        message = EmailMessage(_EMAIL_POLICY)
        subject = partition.render_template(self.subject).replace("{name}", self.report_name)
        message["Subject"] = f"Correction: {subject}" if is_correction else subject
        message["From"], message["To"] = self.sender, ", ".join(self.to)
        if self.cc:
            message["Cc"] = ", ".join(self.cc)
        message["Date"] = formatdate(usegmt=True)
        message["Message-ID"] = make_msgid(domain=parse_address(self.sender).rpartition("@")[2])
        message["Auto-Submitted"] = "auto-generated"

        row_count, location = stored_partition.manifest.write_result.row_count, stored_partition.data_file.location
        body_text = f"{self.report_name} for {partition} has {format_count(row_count, 'row')}."
        if is_correction:
            body_text += " It has changed, and replaces the report that you received earlier."
        presigned_url = None if is_attached else location.create_presigned_url()
        if is_attached:
            body_text += " The CSV is attached."
        else:
            body_text += f" The CSV is too large to attach ({stored_partition.data_file.size_bytes / 1e6:,.1f} MB)."
            body_text += f" It is at {location}." + " This link works for up to 7 days:" * bool(presigned_url)
        body_html = f"<p>{escape(body_text)}</p>\n"
        if presigned_url:
            body_html += f'<p><a href="{escape(presigned_url)}">{escape(location.name)}</a></p>\n'
        if row_count:
            rows = chain.from_iterable(map(_iter_rows, stored_partition.create_shards()))
            body_html += preview.render_html(preview.build_preview(_get_columns(stored_partition), rows))
        message.set_content(f"{body_text}\n{presigned_url or ''}")
        message.add_alternative(body_html, subtype="html")
        if is_attached:
            message.add_attachment(
                stored_partition.data_file.read(),
                maintype="text",
                subtype="csv",
                filename=f"{self.report_name}_{partition}.csv",
                params={"charset": "utf-8"},
            )
        return message

    def _get_pending_recipients(self, delivery_log: dict[str, Any], fingerprint: str) -> list[str]:
        """Return the recipients whose latest entry in `delivery_log` is missing or has a different `fingerprint`."""
        latest_fingerprints = {
            address.lower(): delivery["report"] for delivery in delivery_log["sent"] for address in delivery["to"]
        }
        addresses_by_lowercase_address = {
            address.lower(): address for address in map(parse_address, [*self.to, *self.cc])
        }
        return [
            address
            for lowercase_address, address in addresses_by_lowercase_address.items()
            if latest_fingerprints.get(lowercase_address) != fingerprint
        ]

    def _get_log_location(self, partition: DailyPartition) -> StoragePath:
        return self.dataset.get_partition_directory(partition) / DELIVERY_LOG_FILE_NAME

    def _read_delivery_log(self, partition: DailyPartition) -> dict[str, Any]:
        location = self._get_log_location(partition)
        try:
            delivery_log: dict[str, Any] = orjson.loads(location.read())
            validate_format_version(delivery_log["format_version"], location)
        except NotFoundError:
            return {"format_version": FORMAT_VERSION, "sent": []}
        except ValueError, KeyError, TypeError:
            raise CorruptPartitionError(
                f"{location} is corrupt", "Delete the file; the next run then resends the report."
            ) from None
        return delivery_log


def _split_into_envelopes(recipients: list[str], delivery_log: dict[str, Any]) -> list[tuple[bool, tuple[str, ...]]]:
    """Return (is_correction, envelope) pairs for `recipients`. Those already in `delivery_log` receive a correction."""
    earlier_recipients = {address.lower() for delivery in delivery_log["sent"] for address in delivery["to"]}
    return [
        (is_correction, envelope)
        for is_correction in (False, True)
        for envelope in batched(
            (address for address in recipients if (address.lower() in earlier_recipients) == is_correction),
            MAX_ENVELOPE_RECIPIENT_COUNT,
            strict=False,
        )
    ]


def _get_columns(stored_partition: StoredPartition) -> Sequence[str]:
    assert isinstance(stored_partition.manifest.format, csv.CsvFormat)
    return stored_partition.manifest.format.columns


def _iter_rows(shard: FileShard) -> Iterator[list[str]]:
    assert isinstance(shard.format, csv.CsvFormat)
    return chain.from_iterable(map(shard.format.parse_rows, shard.iter_decompressed_blocks()))


def _compute_report_fingerprint(stored_partition: StoredPartition, delivery_log: dict[str, Any]) -> str:
    """Return a hash of the rows of `stored_partition`, reusing the one in `delivery_log` if the file is unchanged.

    The hash is independent of row order, because the output order of $group is nondeterministic.
    """
    for delivery in delivery_log["sent"]:
        if delivery["sha256"] == stored_partition.manifest.write_result.sha256:
            return str(delivery["report"])
    columns = _get_columns(stored_partition)
    task = partial(_hash_shard, columns)
    shard_hashes = run_shards(
        task, stored_partition.create_shards(), ProgressTracker(ExecutionLimits()), stored_partition.uncompressed_bytes
    )
    return f"{sum(shard_hashes, _hash_rows(columns, [columns])) % 2**256:064x}"


def _hash_shard(columns: Sequence[str], shard: FileShard) -> Iterator[int]:
    yield _hash_rows(columns, _iter_rows(shard))


def _hash_rows(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> int:
    column_indexes = sorted(range(len(columns)), key=columns.__getitem__)
    encoded_rows = (orjson.dumps([row[index] for index in column_indexes]) for row in rows)
    return sum(int.from_bytes(hashlib.sha256(encoded_row).digest()) for encoded_row in encoded_rows)
