"""The failed partitions of a step. A failure aborts the remaining partitions only if they would fail too."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition, format_date_ranges
from xfer_assets.errors import TransientError, XferError, format_count, redact_secrets
from xfer_assets.orchestration.reporting import translate_disk_errors

ABORTED_KEY = "aborted"  # metadata of the failure: later partitions were not attempted
_SLOW_FAILURE_THRESHOLD_SECONDS = 1
_MAX_MESSAGE_COUNT = 10


@dataclass
class PartitionFailures:
    """With `is_ordered`, a partition must not be written after an earlier one has failed."""

    asset_key: dg.AssetKey
    is_ordered: bool = False
    is_aborted: bool = False
    _is_retryable: bool = False
    _unexpected_error: Exception | None = None
    _partitions_by_message: dict[str, list[DailyPartition]] = field(default_factory=dict)

    def run_partition[R](self, partition: DailyPartition, function: Callable[[], R]) -> R | None:
        """Return the result of `function`, or record its exception and return None. Thread-safe."""
        start_time = time.monotonic()
        try:
            with translate_disk_errors():
                return function()
        except Exception as error:
            message = str(error)
            if isinstance(error, dg.Failure):
                self._is_retryable |= error.allow_retries
            elif not isinstance(error, XferError):
                message = redact_secrets(f"{type(error).__name__}: {error}")
                self._unexpected_error = self._unexpected_error or error
            partitions = self._partitions_by_message.setdefault(message, [])
            partitions.append(partition)
            # An outage, or a slow failure that repeats verbatim, is caused by the connection, not by the partition.
            is_repeated_slow_failure = (
                len(partitions) > 1 and time.monotonic() - start_time > _SLOW_FAILURE_THRESHOLD_SECONDS
            )
            self._is_retryable |= isinstance(error, TransientError)
            self.is_aborted |= self.is_ordered or isinstance(error, TransientError) or is_repeated_slow_failure
            return None

    def raise_failure(self, skipped_partitions: list[DailyPartition]) -> None:
        """Raise one `dg.Failure` if a partition has failed. Its message also lists `skipped_partitions`.

        If an unexpected exception occurred, the first one is raised instead, with the messages as a note.
        """
        if not self._partitions_by_message:
            return
        messages = [
            f"{self.asset_key.to_user_string()}, {format_date_ranges(partitions)}: {message}"
            for message, partitions in sorted(self._partitions_by_message.items(), key=lambda entry: min(entry[1]))
        ]
        if len(messages) > _MAX_MESSAGE_COUNT:
            messages[_MAX_MESSAGE_COUNT:] = [
                f"{format_count(len(messages) - _MAX_MESSAGE_COUNT, 'more error is', 'more errors are')} not shown."
            ]
        if skipped_partitions:
            reason = (
                "partitions are loaded in order" if self.is_ordered else "the failure is not specific to a partition"
            )
            messages[-1] += f" Not attempted, because {reason}: {format_date_ranges(skipped_partitions)}."
        if self._unexpected_error:
            self._unexpected_error.add_note("\n".join(messages))
            raise self._unexpected_error
        raise dg.Failure("\n".join(messages), {ABORTED_KEY: self.is_aborted}, allow_retries=self._is_retryable)
