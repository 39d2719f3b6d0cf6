"""The load state of a target's partitions, persisted in the target's own store."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import replace

import orjson
from xxhash import xxh3_64_hexdigest

from xfer_assets.datasets.lease import build_lease_expired_error
from xfer_assets.datasets.state_store import StateFields, StateStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.write_result import WriteResult
from xfer_assets.pipelines.load.key_overlap import merge_key_samples

OVERWRITTEN_BY_KEY = "overwritten_by"  # metadata key for the older partition that was loaded afterwards
COLUMNS_FINGERPRINT_KEY = "columns_fingerprint"
UNKNOWN_PIPELINE = ""  # the key of older state that has no pipeline name; it applies to all pipelines


def compute_columns_fingerprint(column_types: dict[str, str]) -> str:
    return xxh3_64_hexdigest(orjson.dumps(column_types, option=orjson.OPT_SORT_KEYS))


class LoadStateStore(StateStore):
    def _set_state(self, record_name: str, fields: StateFields) -> None:
        if not self.compare_and_set(record_name, self.get_state(record_name)[0], fields):
            raise build_lease_expired_error(self)

    def get_latest_partition_keys(self) -> dict[str, str]:
        """Return the latest partition key that each pipeline has started writing, by pipeline name."""
        fields = self.get_state("newest")[1]
        return dict(fields.get("pipelines", {UNKNOWN_PIPELINE: fields["day"]} if fields else {}))

    def has_started(self, partition: DailyPartition) -> bool:
        """Return whether an earlier run started writing `partition`."""
        return self.get_state(f"{self.pipeline_name}/{partition}")[0] is not None

    def mark_started(self, partition: DailyPartition, overwritten_pipelines: Iterable[str]) -> None:
        """Record that `partition` is being written, and mark later partitions of `overwritten_pipelines` stale."""
        latest_keys = self.get_latest_partition_keys()
        for pipeline_name in overwritten_pipelines:
            for later_partition in (partition + 1).get_range(DailyPartition.from_key(latest_keys[pipeline_name])):
                record_name = f"{pipeline_name or self.pipeline_name}/{later_partition}"
                if stored_result := (fields := self.get_state(record_name)[1]).get("receipt"):
                    stored_result["notes"][OVERWRITTEN_BY_KEY] = partition.key
                    self._set_state(record_name, fields)
            latest_keys[pipeline_name] = partition.key  # so the later partitions load in order without `force`
        self._set_state(f"{self.pipeline_name}/{partition}", {"receipt": None})
        latest_keys[self.pipeline_name] = max(partition.key, latest_keys.get(self.pipeline_name, ""))
        self._set_state("newest", {"day": max(latest_keys.values()), "pipelines": latest_keys})

    def mark_finished(self, partition: DailyPartition, write_result: WriteResult, metadata: StateFields) -> None:
        self._set_state(
            f"{self.pipeline_name}/{partition}", {"receipt": replace(write_result, metadata=metadata).to_dict()}
        )

    def get_write_result(self, partition: DailyPartition) -> WriteResult | None:
        fields = self.get_state(f"{self.pipeline_name}/{partition}")[1].get("receipt")
        return WriteResult.from_dict(fields) if fields else None

    def get_key_sample(self, pipeline_name: str) -> tuple[bytes, set[str]]:
        """Return a sample of all keys that `pipeline_name` has written, and the pipelines that it overlaps with."""
        fields = self.get_state(f"{pipeline_name}/keys")[1]
        return b64decode(fields.get("hashes", "")), set(fields.get("overlaps", ()))

    def add_key_samples(self, samples: Iterable[bytes], overlapping_pipelines: set[str], max_hash_count: int) -> None:
        stored_sample, stored_pipelines = self.get_key_sample(self.pipeline_name)
        sample, pipeline_names = (
            merge_key_samples([stored_sample, *samples], max_hash_count),
            stored_pipelines | overlapping_pipelines,
        )
        if (sample, pipeline_names) != (stored_sample, stored_pipelines):
            fields = {"hashes": b64encode(sample).decode(), "overlaps": sorted(pipeline_names)}
            self._set_state(f"{self.pipeline_name}/keys", fields)

    def get_column_types(self, fingerprint: str) -> dict[str, str] | None:
        return self.get_state(f"{self.pipeline_name}/columns/{fingerprint}")[1].get("types")

    def store_column_types(self, column_types: dict[str, str], max_bytes: int) -> str:
        """Return the fingerprint of `column_types`, and store the types under it unless they exceed `max_bytes`."""
        fingerprint = compute_columns_fingerprint(column_types)
        if len(orjson.dumps(column_types)) <= max_bytes and self.get_column_types(fingerprint) is None:
            self._set_state(f"{self.pipeline_name}/columns/{fingerprint}", {"types": column_types})
        return fingerprint
