"""The partition states of all assets as date ranges, for `xfer status`."""

from collections.abc import Sequence
from functools import partial
from graphlib import TopologicalSorter
from itertools import groupby
from typing import Any

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import NotFoundError
from xfer_assets.orchestration.component import translate_definition_errors
from xfer_assets.orchestration.inspection import PartitionInspector
from xfer_assets.orchestration.pipeline import Pipeline, describe_all_assets, index_pipelines_by_name


def summarize_states(pipelines: Sequence[Pipeline]) -> dict[str, list[dict[str, Any]]]:
    """Return, by asset name, each range of consecutive partitions with one state, from `start_date` to today."""
    pipelines_by_name = index_pipelines_by_name(pipelines)
    with translate_definition_errors():
        assets = describe_all_assets(pipelines_by_name, pipelines_by_name)
        # A cycle between pipelines would make `get_status` recurse without bound.
        TopologicalSorter({asset.key: asset.window_days_by_upstream for asset in assets}).prepare()
    inspector = PartitionInspector(assets, max(len(asset.get_partitions()) for asset in assets))
    ranges_by_asset: dict[str, list[dict[str, Any]]] = {}
    for asset in assets:
        partitions, ranges = asset.get_partitions(), ranges_by_asset.setdefault(asset.name, [])
        due_flags = map_concurrently(partial(inspector.is_due, asset.key), partitions)
        try:
            entries = [
                (partition, inspector.get_status(asset.key, partition), is_due)
                for partition, is_due in zip(partitions, due_flags, strict=True)
            ]
        except NotFoundError as error:  # a dropped collection must not fail the other collections
            ranges.append(_build_range("unknown", partitions, True, [str(error)]))
            continue
        for (state, is_due), group in groupby(entries, key=lambda entry: (entry[1].state, entry[2])):
            range_partitions, statuses, _ = zip(*group, strict=True)
            reasons = list(dict.fromkeys(status.reason for status in statuses if status.reason))
            ranges.append(_build_range(state, range_partitions, is_due, reasons))
    return ranges_by_asset


def _build_range(state: str, partitions: Sequence[DailyPartition], is_due: bool, reasons: list[str]) -> dict[str, Any]:
    range_bounds = {"first": partitions[0].key, "last": partitions[-1].key, "days": len(partitions)}
    return {"state": state, **range_bounds, "due": is_due, "reasons": reasons}
