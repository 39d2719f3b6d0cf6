"""The lease that serializes runs whose writes are not atomic: loads, and the delivery of mail."""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from xfer_assets.datasets.state_store import StateFields, StateStore
from xfer_assets.engine.host import get_host_id, is_process_terminated
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError

LEASE_TIMEOUT_SECONDS = 30.0  # the maximum time between heartbeats before the lease expires
DISTRIBUTED_LEASE_TIMEOUT_SECONDS = 600.0  # a distributed run sends no heartbeat between steps
_POLL_INTERVAL_SECONDS = 0.25
_WAITER_TIMEOUT_SECONDS = 5  # the maximum time between refreshes before a queue entry expires
_MAX_WAITERS = 10


def build_lease_expired_error(store: StateStore, partition_key: str | None = None) -> XferError:
    return XferError(
        f"The lease on {store.backend} expired: no heartbeat succeeded within {LEASE_TIMEOUT_SECONDS:g} s, "
        "or another step of the run failed",
        f"Rerun partition {partition_key}." if partition_key else "Rerun the partition.",
    )


def is_lease_held(store: StateStore) -> bool:
    """Return whether an active run holds the lease in `store`. The result is advisory: it depends on host clocks."""
    holder = store.get_state("lease")[1]
    return (
        bool(holder) and not _is_holder_terminated(holder) and time.time() - holder["at"] < _get_lease_timeout(holder)
    )


def _get_lease_timeout(holder: StateFields) -> float:
    return DISTRIBUTED_LEASE_TIMEOUT_SECONDS if holder.get("is_run") else LEASE_TIMEOUT_SECONDS


def _is_holder_terminated(holder: StateFields) -> bool:
    is_single_process = not (holder.get("is_run") or holder.get("is_revoked"))
    return is_single_process and is_process_terminated(holder["machine"], holder["pid"])


class Lease:
    """An exclusive write lease, renewed by a heartbeat. It does not depend on other hosts' clocks.

    With `run_id`, all steps of that distributed run hold it together.
    """

    def __init__(self, state_store: StateStore, partition: DailyPartition, run_id: str | None = None) -> None:
        self._state_store, self._partition_key = state_store, partition.key
        self._holder_id, self._is_distributed = run_id or secrets.token_hex(6), bool(run_id)
        self._serialized_state: str | None = None
        self._heartbeat_count, self._renewed_at = 0, 0.0
        self._stop_event = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._run_heartbeat, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(
        self, on_wait: Callable[[str], None], has_run_terminated: Callable[[str], bool] = lambda run_id: False
    ) -> Self:
        """Block until the lease is acquired. `has_run_terminated` takes the run id of a distributed run."""
        last_state, state_changed_at, reported_holder_id = None, 0.0, None
        while True:
            serialized_state, holder = self._state_store.get_state("lease")
            if serialized_state != last_state:
                last_state, state_changed_at = serialized_state, time.monotonic()
            is_free = (
                not holder
                or _is_holder_terminated(holder)
                or time.monotonic() - state_changed_at > _get_lease_timeout(holder)
            )
            if not is_free and holder.get("is_run"):
                # A step can outlive its failed or canceled run, so its heartbeat must have stopped too.
                has_heartbeat_stopped = time.monotonic() - state_changed_at > LEASE_TIMEOUT_SECONDS / 5
                is_free = holder["token"] == self._holder_id or (
                    has_run_terminated(holder["token"]) and has_heartbeat_stopped
                )
            if self._poll_queue(is_free) and self._try_renew(serialized_state):
                self._heartbeat_thread.start()
                return self
            if not is_free and holder["token"] != reported_holder_id:
                reported_holder_id = holder["token"]
                on_wait(
                    f"Waiting for {holder['pipeline']} on {holder['machine'].partition('/')[0]} "
                    f"(process {holder['pid']}) to release the lease on {self._state_store.backend}."
                )
            time.sleep(_POLL_INTERVAL_SECONDS)

    def resume(self) -> Self:
        """Resume, in a later step, the lease that the run's first step has acquired."""
        if not (serialized_state := self._read_state_if_held()) or not self._try_renew(serialized_state):
            raise build_lease_expired_error(self._state_store, self._partition_key)
        self._heartbeat_thread.start()
        return self

    def _read_state_if_held(self) -> str | None:
        serialized_state, holder = self._state_store.get_state("lease")
        return serialized_state if holder.get("token") == self._holder_id else None

    def _poll_queue(self, is_free: bool) -> bool:
        """Return True and dequeue this run if `is_free` and no earlier partition is queued; else refresh its entry."""
        serialized_queue, fields = self._state_store.get_state("queue")
        stored_queue, now = fields.get("waiting", []), round(time.time(), 2)
        queue = [
            entry
            for entry in stored_queue
            if entry[1] != self._holder_id and abs(now - entry[2]) < _WAITER_TIMEOUT_SECONDS
        ]
        may_acquire_lease = is_free and all(partition_key >= self._partition_key for partition_key, _, _ in queue)
        if not may_acquire_lease:
            queue = sorted([*queue, [self._partition_key, self._holder_id, now]])[:_MAX_WAITERS]
        if queue != stored_queue:
            self._state_store.compare_and_set("queue", serialized_queue, {"waiting": queue})
        return may_acquire_lease

    def _build_holder_fields(self) -> StateFields:
        holder = {"token": self._holder_id, "beat": self._heartbeat_count, "pipeline": self._state_store.pipeline_name}
        holder |= {"machine": get_host_id(), "pid": os.getpid(), "at": round(time.time())}
        return holder | {"is_run": self._is_distributed}

    def _try_renew(self, expected_state: str | None) -> bool:
        self._heartbeat_count += 1
        start_time, holder = time.monotonic(), self._build_holder_fields()
        # Another step of the same run may have renewed the lease concurrently.
        self._serialized_state = (
            self._state_store.compare_and_set("lease", expected_state, holder) or self._read_state_if_held()
        )
        self._renewed_at = start_time
        return self._serialized_state is not None

    def _run_heartbeat(self) -> None:
        with suppress(XferError):  # `verify_held` detects the expiry
            while not self._stop_event.wait(LEASE_TIMEOUT_SECONDS / 10) and self._try_renew(self._serialized_state):
                pass

    def verify_held(self) -> None:
        """Raise `XferError` if the lease may have expired."""
        if self._serialized_state is None or time.monotonic() - self._renewed_at > LEASE_TIMEOUT_SECONDS:
            raise build_lease_expired_error(self._state_store, self._partition_key)

    def stop_heartbeat(self) -> None:
        """Stop the heartbeat, and keep the lease for the run's next step."""
        self._stop_event.set()
        self._heartbeat_thread.join()

    def revoke(self) -> None:
        """Revoke the lease from all steps of the run. Other runs can acquire it after `LEASE_TIMEOUT_SECONDS`.

        After that timeout, `verify_held` raises in every step, because no step can renew the lease.
        """
        self._replace_holder(self._build_holder_fields() | {"token": "revoked", "is_run": False, "is_revoked": True})

    def release(self) -> None:
        self._replace_holder({})

    def _replace_holder(self, holder: StateFields) -> None:
        """Store `holder` as the lease state, with a 3 s timeout. If the server is unreachable, the lease expires."""

        def write_holder() -> None:
            self.stop_heartbeat()
            with suppress(XferError):
                while (serialized_state := self._read_state_if_held()) and not self._state_store.compare_and_set(
                    "lease", serialized_state, holder
                ):
                    pass

        thread = threading.Thread(target=write_holder, daemon=True)
        thread.start()
        thread.join(3)
