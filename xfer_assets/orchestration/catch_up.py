"""The sensor that requests the partitions that `xfer run --missing` would build, once they are due."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from itertools import batched, groupby
from typing import Any, NamedTuple

import dagster as dg
import pymongo

from xfer_assets.datasets.partition_state import PartitionState
from xfer_assets.engine.partitions import DailyPartition, format_date_ranges, group_consecutive_partitions
from xfer_assets.errors import XferError, format_count
from xfer_assets.orchestration.automation import Automation
from xfer_assets.orchestration.inspection import InspectedAsset, PartitionInspector
from xfer_assets.orchestration.outputs import BACKFILL_TAG, RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.orchestration.runs import INSPECTED_AT_KEY, has_active_run, is_inspection_due

TICK_TIMEOUT_SECONDS = 20.0  # Dagster's tick timeout is 60 s
RETRY_DELAYS_SECONDS = [hours * 3600 for hours in (0.25, 1, 4, 16, 64)]  # after the first, second, ... request
_POLL_INTERVAL_SECONDS = 60
_RECENT_DAY_COUNT = 7
_MAX_REQUEST_COUNT = 10
_THREAD_COUNT = 4
_MIN_MEMBER_TIMEOUT_SECONDS = 5.0


class CatchUpScope(NamedTuple):
    """The assets and the partitions that a tick inspects for one pipeline or member."""

    assets: list[InspectedAsset]  # in dependency order
    upstream_assets: list[InspectedAsset]
    lookback_days: int | None


def define_catch_up_sensor(
    automation: Automation,
    job: Any,
    role: str,
    interval_seconds: int,
    describe_scopes: Callable[[], Mapping[str, CatchUpScope]],
) -> dg.SensorDefinition:
    """Define the sensor that inspects partitions every `interval_seconds` and requests runs of `job`.

    `describe_scopes` returns the scopes by member name. A pipeline without members has one scope, under "".
    """
    description = "Requests the partitions that are due and missing, stale or corrupt."

    @automation.define_sensor(role, job, min(interval_seconds, _POLL_INTERVAL_SECONDS), description)
    def request_partitions(context: dg.SensorEvaluationContext) -> dg.SensorResult | dg.SkipReason:
        if not is_inspection_due(context, job.name, automation.pipeline_name, interval_seconds):
            interval = format_count(interval_seconds // 60, "minute")
            return dg.SkipReason(f"Partitions are inspected every {interval}, and after a failed run.")
        scopes_by_member = describe_scopes()
        if scope := scopes_by_member.get(""):
            return CatchUpTick(context, job.name, scope).evaluate()
        return _evaluate_member_ticks(context, job.name, scopes_by_member)

    return request_partitions


@dataclass
class CatchUpTick:
    """Inspects the partitions of the last seven days, and older partitions round-robin, until the timeout.

    The cursor contains "resume", the last older partition inspected; "kept", the partitions reported for
    manual review; and "attempts", each partition's state signature, request count and last request time.
    """

    context: dg.SensorEvaluationContext
    job_name: str
    scope: CatchUpScope
    cursor: str | None = None  # defaults to the cursor of `context`
    timeout_seconds: float | None = None  # defaults to TICK_TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        self._cursor: dict[str, Any] = {"resume": "", "kept": [], "attempts": {}} | json.loads(
            self.cursor or self.context.cursor or "{}"
        )
        first_asset = self.scope.assets[0]
        partitions = [
            partition
            for partition in first_asset.get_partitions()
            if partition >= (first_asset.first_retained_partition or partition)
        ]
        self._partitions = partitions[::-1][: self.scope.lookback_days and self.scope.lookback_days + 1]
        self._inspector = PartitionInspector([*self.scope.upstream_assets, *self.scope.assets], len(self._partitions))

    def evaluate(self) -> dg.SensorResult | dg.SkipReason:
        if has_active_run(self.context.instance, self.job_name, [asset.key for asset in self.scope.assets]):
            return dg.SkipReason("A run or a backfill of the pipeline is active.")
        keys_by_partition = dict(self._inspect_partitions())
        observations = [
            observation
            for partition in keys_by_partition
            for observation in self._report_unreplaceable_assets(partition)
        ]
        for partition in (partition for partition, asset_keys in keys_by_partition.items() if not asset_keys):
            self._cursor["attempts"].pop(partition.key, None)
        failed_partitions = [
            partition
            for partition, asset_keys in keys_by_partition.items()
            if asset_keys and not self._may_request_partition(partition, asset_keys)
        ]
        pending_keys_by_partition = {
            partition: asset_keys
            for partition, asset_keys in keys_by_partition.items()
            if asset_keys and partition not in failed_partitions
        }
        is_ordered = any(getattr(asset.io_manager, "is_ordered", False) for asset in self.scope.assets)
        partition_ranges = list(self._split_into_runs(pending_keys_by_partition))[
            : 1 if is_ordered else _MAX_REQUEST_COUNT
        ]
        run_requests = [
            self._create_run_request(partitions, pending_keys_by_partition[partitions[0]])
            for partitions in partition_ranges
        ]
        summary = f"Checked {len(keys_by_partition)} of {format_count(len(self._partitions), 'partition')}"
        summary += f"; {len(self._cursor['kept'])} require manual review."
        if failed_partitions:
            summary += f" Not ok after an earlier request: {format_date_ranges(failed_partitions)}."
        return dg.SensorResult(
            run_requests=run_requests,
            skip_reason=None if run_requests else summary,
            asset_events=list(observations),
            cursor=_serialize_cursor(self._cursor),
        )

    def _inspect_partitions(self) -> Iterator[tuple[DailyPartition, list[dg.AssetKey]]]:
        """Yield each partition with the asset keys to build. A query that exceeds the timeout is not awaited."""
        recent_partitions = self._partitions[: _RECENT_DAY_COUNT + 1]
        older_partitions = self._partitions[_RECENT_DAY_COUNT + 1 :]
        older_partitions.sort(key=lambda partition: partition.key >= self._cursor["resume"])  # uninspected first
        with pymongo.timeout(2 * TICK_TIMEOUT_SECONDS or None):  # also terminates those queries on the server
            timeout_context = copy_context()
        executor = ThreadPoolExecutor(_THREAD_COUNT)
        # Interleaving prevents slow recent partitions from starving the older partitions.
        indexed_partitions = sorted(
            [*enumerate(recent_partitions), *enumerate(older_partitions)],
            key=lambda indexed_partition: indexed_partition[0],
        )
        asset_key_lists = executor.map(
            lambda indexed_partition: timeout_context.copy().run(self._find_assets_to_build, indexed_partition[1]),
            indexed_partitions,
            timeout=self.timeout_seconds or TICK_TIMEOUT_SECONDS,
        )
        with suppress(TimeoutError):
            try:
                for _, partition in indexed_partitions:
                    if partition not in recent_partitions:
                        self._cursor["resume"] = partition.key
                    yield partition, next(asset_key_lists)
            finally:
                executor.shutdown(wait=False, cancel_futures=True)

    def _find_assets_to_build(self, partition: DailyPartition) -> list[dg.AssetKey]:
        inspector, keys_to_build = self._inspector, list[dg.AssetKey]()

        def is_available(key: dg.AssetKey, upstream_partition: DailyPartition) -> bool:
            status = inspector.get_status(key, upstream_partition)
            return key in keys_to_build or (bool(status.write_result) and not status.requires_build)

        for asset in self.scope.assets:
            dependencies = inspector.get_upstream_partitions(asset.key, partition)
            status = inspector.get_status(asset.key, partition)
            should_build = status.requires_build and inspector.is_due(asset.key, partition)
            if (should_build or any(key in keys_to_build for key, _ in dependencies)) and all(
                is_available(*dependency) for dependency in dependencies
            ):
                keys_to_build.append(asset.key)
        return keys_to_build

    def _report_unreplaceable_assets(self, partition: DailyPartition) -> Iterator[dg.AssetObservation]:
        """Report `partition` once if it is outdated or corrupt and requires manual review."""
        statuses = {asset.key: self._inspector.get_status(asset.key, partition) for asset in self.scope.assets}
        unreplaceable_statuses = {
            key: status
            for key, status in statuses.items()
            if status.state in (PartitionState.OUTDATED, PartitionState.CORRUPT) and not status.requires_build
        }
        reported_partition_keys = set(self._cursor["kept"])
        for key, status in unreplaceable_statuses.items() if partition.key not in reported_partition_keys else ():
            message = f"{key.to_user_string()} {partition} is {status.state}, and is not replaced: {status.reason}."
            self.context.log.warning(message)
            yield dg.AssetObservation(key, message, {"kept": message}, partition.key)
        self._cursor["kept"] = sorted(
            reported_partition_keys | {partition.key}
            if unreplaceable_statuses
            else reported_partition_keys - {partition.key}
        )

    def _get_attempts(self, partition: DailyPartition, asset_keys: list[dg.AssetKey]) -> tuple[str, int, float]:
        """Return the state signature of `partition`, and the request count and last request time for that signature."""
        status = self._inspector.get_status(asset_keys[0], partition)
        finished_at = status.write_result and status.write_result.finished_at
        signature = f"{asset_keys[0].path[-1]} {status.state} {finished_at}"
        stored_signature, request_count, requested_at = self._cursor["attempts"].get(partition.key, ("", 0, 0))
        return (signature, request_count, requested_at) if signature == stored_signature else (signature, 0, 0)

    def _may_request_partition(self, partition: DailyPartition, asset_keys: list[dg.AssetKey]) -> bool:
        _, request_count, requested_at = self._get_attempts(partition, asset_keys)
        delays_seconds = [0, *RETRY_DELAYS_SECONDS]
        return request_count < len(delays_seconds) and time.time() - requested_at >= delays_seconds[request_count]

    def _split_into_runs(
        self, keys_by_partition: dict[DailyPartition, list[dg.AssetKey]]
    ) -> Iterator[list[DailyPartition]]:
        """Yield ranges of consecutive partitions that have equal asset keys in `keys_by_partition`.

        Yesterday and today each have a separate run, because a run of a range sends no email.
        """
        for consecutive_partitions in group_consecutive_partitions(keys_by_partition):
            for _, equivalent_partitions in groupby(
                consecutive_partitions,
                key=lambda partition: (keys_by_partition[partition], partition in self._partitions[:2] and partition),
            ):
                partitions = list(equivalent_partitions)
                yield from map(
                    list,
                    batched(partitions, self.scope.assets[0].max_partitions_per_run or len(partitions), strict=False),
                )

    def _create_run_request(self, partitions: list[DailyPartition], asset_keys: list[dg.AssetKey]) -> dg.RunRequest:
        for partition in partitions:
            signature, request_count, _ = self._get_attempts(partition, asset_keys)
            self._cursor["attempts"][partition.key] = signature, request_count + 1, round(time.time())
        first_partition, last_partition = partitions[0], partitions[-1]
        status = self._inspector.get_status(asset_keys[0], first_partition)
        self.context.log.info(
            f"Requesting {format_date_ranges(partitions)}: {first_partition} is {status.state}. {status.reason}"
        )
        if first_partition != last_partition:
            return dg.RunRequest(
                asset_selection=asset_keys,
                tags={RANGE_START_TAG: first_partition.key, RANGE_END_TAG: last_partition.key},
            )
        tags = {} if first_partition in self._partitions[:2] else {BACKFILL_TAG: "true"}
        return dg.RunRequest(asset_selection=asset_keys, partition_key=first_partition.key, tags=tags)


def _serialize_cursor(cursor: dict[str, Any]) -> str:
    return json.dumps(cursor | {INSPECTED_AT_KEY: int(time.time())})


def _evaluate_member_ticks(
    context: dg.SensorEvaluationContext, job_name: str, scopes_by_member: Mapping[str, CatchUpScope]
) -> dg.SensorResult | dg.SkipReason:
    """Evaluate one tick per member, round-robin until the timeout, and merge the requests for the same partitions.

    The cursor contains "members", the cursor of each member, and "resume", the last member evaluated.
    """
    cursor: dict[str, Any] = {"resume": "", "members": {}} | json.loads(context.cursor or "{}")
    member_names = sorted(scopes_by_member, key=lambda member_name: (member_name <= cursor["resume"], member_name))
    deadline, evaluated_member_count = time.monotonic() + TICK_TIMEOUT_SECONDS, 0
    keys_by_run: dict[tuple[str | None, tuple[tuple[str, str], ...]], list[dg.AssetKey]] = {}
    asset_events: list[Any] = []
    error_messages = []
    for member_name in member_names:
        timeout_seconds = (deadline - time.monotonic()) / (len(member_names) - evaluated_member_count)
        if evaluated_member_count and (timeout_seconds <= 0 or len(keys_by_run) > _MAX_REQUEST_COUNT):
            break
        cursor["resume"], evaluated_member_count = member_name, evaluated_member_count + 1
        try:
            member_cursor = cursor["members"].get(member_name, "{}")
            timeout_seconds = max(timeout_seconds, _MIN_MEMBER_TIMEOUT_SECONDS)
            tick = CatchUpTick(context, job_name, scopes_by_member[member_name], member_cursor, timeout_seconds)
            tick_result = tick.evaluate()
        except XferError as error:
            error_messages.append(f"{member_name}: {error}")
            context.log.error(error_messages[-1])
            continue
        if isinstance(tick_result, dg.SkipReason):  # a run is active
            continue
        cursor["members"][member_name] = tick_result.cursor
        asset_events += tick_result.asset_events
        for request in tick_result.run_requests or ():
            run_key = request.partition_key, tuple(request.tags.items())
            keys_by_run.setdefault(run_key, []).extend(request.asset_selection or ())
    if error_messages and not (keys_by_run or asset_events):
        context.update_cursor(json.dumps(cursor))
        raise XferError(" ".join(error_messages[:_MAX_REQUEST_COUNT]))
    run_requests = [
        dg.RunRequest(asset_selection=asset_keys, partition_key=partition_key, tags=dict(tags))
        for (partition_key, tags), asset_keys in keys_by_run.items()
    ]
    summary = f"Checked {evaluated_member_count} of {format_count(len(member_names), 'collection')}: "
    summary += "no partition is due, or a run is active."
    return dg.SensorResult(
        run_requests, None if run_requests else summary, _serialize_cursor(cursor), asset_events=asset_events
    )
