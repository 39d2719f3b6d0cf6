"""Benchmark of SearchReconcile on dynalite and OpenSearch, against baseline boto3 and opensearch-py scripts."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from benchmarks.harness import (
    XFER_EXECUTABLE,
    BenchmarkOptions,
    assert_outputs_equal,
    measure_command,
    print_measurements,
    run_setup_command,
    write_pipeline_file,
)
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo.scenarios.catalog import build_index_action, build_product
from xfer_assets.demo.servers.dynamodb import create_table, put_items
from xfer_assets.demo.servers.opensearch import start_opensearch
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError
from xfer_assets.formats import ids
from xfer_assets.formats.dynamo_json import DynamoItem
from xfer_assets.stores.objects import parse_location
from xfer_assets.stores.opensearch import Index
from xfer_assets.stores.opensearch_http import Cluster
from xfer_assets_tests.support.dynalite import start_dynalite

SEARCH_INDEX = Index(Cluster(), "products")
PIPELINE_SETTINGS = {"table": "products", "index": "products", "id": "{sku}#{date}"}
REBUILD_SETTINGS = {"repair": True, "repair_fields": ["*"], "max_write_share": 1}
BASELINE_COMMAND = f"{sys.executable} -m benchmarks.reconcile_baselines"


def _build_large_item(product_number: int, price_cents: int) -> DynamoItem:
    return build_product(product_number, price_cents) | {"manual": {"S": f"Step {product_number:07}. " * 20_000}}


def _build_nested_item(product_number: int, price_cents: int) -> DynamoItem:
    def build_offer(offer_index: int) -> DynamoItem:
        sizes = [{"N": str(size)} for size in range(offer_index, offer_index + 5)]
        return {"M": {"serial": {"N": f"{10**17 + product_number + offer_index}"}, "sizes": {"L": sizes}}}

    return build_product(product_number, price_cents) | {
        "offers": {"L": [build_offer(offer_index) for offer_index in range(10)]}
    }


SCAN_CASES = {
    "scan": (build_product, 1_000_000),
    "edge case: 280 kB items": (_build_large_item, 1000),
    "edge case: nested items with long numbers": (_build_nested_item, 50_000),
}
COMPARISON_CASES = {"compare": 0.01, "edge case: no id in common": 1}


def main(options: BenchmarkOptions) -> None:
    for case_name, mismatch_ratio in COMPARISON_CASES.items():
        if options.is_case_selected(case_name):
            _benchmark_comparison(
                case_name, options.scale_count(10_000_000 if mismatch_ratio < 1 else 2_000_000), mismatch_ratio, options
            )
    scan_case_names = [case_name for case_name in SCAN_CASES if options.is_case_selected(case_name)]
    if scan_case_names or options.is_case_selected("repair"):
        with start_opensearch(1024, is_short_lived=False) as search_server:
            for case_name in scan_case_names:
                with _provision_table(search_server) as (directory, servers):
                    _benchmark_scan(case_name, directory, servers, options)
            if options.is_case_selected("repair"):
                with _provision_table(search_server) as (directory, servers):
                    _benchmark_repair(options.scale_count(50_000), directory, servers, options)


@contextmanager
def _provision_table(search_server: Server) -> Iterator[tuple[Path, list[Server]]]:
    with (
        start_dynalite() as dynamodb_server,
        override_environment(dynamodb_server, search_server),
        create_temporary_directory("bench") as directory,
    ):
        create_table("products", {"sku": "S", "date": "S"})
        _recreate_index()
        yield directory, [dynamodb_server, search_server]


def _recreate_index() -> None:
    with suppress(XferError):
        SEARCH_INDEX.cluster.send_request("DELETE", "/products")
    settings = {"number_of_shards": 3, "number_of_replicas": 0}
    SEARCH_INDEX.cluster.send_request("PUT", "/products", {"settings": settings})


def _build_xfer_command(directory: Path, **settings: object) -> list[object]:
    attributes = {"name": "catalog", "destination": str(directory), **PIPELINE_SETTINGS, **settings}
    pipeline_file = write_pipeline_file(directory, "SearchReconcile", **attributes)
    return [XFER_EXECUTABLE, "run", pipeline_file, "--day", DailyPartition.get_today()]


def _get_dataset(directory: Path, asset_name: str) -> Dataset:
    return Dataset(parse_location(str(directory)) / "catalog" / asset_name)


def _read_mismatch_counts(directory: Path) -> dict[str, int]:
    return (
        _get_dataset(directory, "mismatches").get_partition(DailyPartition.get_today()).manifest.write_result.counters
    )


def _benchmark_scan(case_name: str, directory: Path, servers: list[Server], options: BenchmarkOptions) -> None:
    build_item, item_count = SCAN_CASES[case_name][0], options.scale_count(SCAN_CASES[case_name][1])
    put_items("products", (build_item(product_number, 99) for product_number in range(item_count)))
    product_numbers = (
        product_number for product_number in range(item_count + item_count // 200) if product_number % 200
    )
    index_actions = (
        build_index_action(build_item(product_number, 49 if product_number % 200 == 1 else 99))
        for product_number in product_numbers
    )
    while batch := list(islice(index_actions, 100 if build_item is _build_large_item else 5000)):
        SEARCH_INDEX.write_bulk(batch, 5_000_000)
    SEARCH_INDEX.cluster.send_request("POST", "/products/_flush")
    SEARCH_INDEX.refresh_index()
    for compare_mode in ("document", "keys") if build_item is build_product else ("document",):
        xfer_measurement = measure_command(
            _build_xfer_command(directory, compare=compare_mode), repeat_count=options.repeat_count, servers=servers
        )
        baseline_measurement = measure_command(
            f"{BASELINE_COMMAND} {compare_mode} > {directory}/baseline",
            repeat_count=options.repeat_count,
            servers=servers,
        )
        assert_outputs_equal(
            "mismatch counts", _read_mismatch_counts(directory), json.loads((directory / "baseline").read_text())
        )
        print_measurements(
            f"reconcile, {case_name}, compare: {compare_mode}, {item_count:,} items",
            xfer_measurement,
            boto3_and_sets=baseline_measurement,
        )


def _benchmark_repair(item_count: int, directory: Path, servers: list[Server], options: BenchmarkOptions) -> None:
    put_items("products", map(build_product, range(item_count)))
    (directory / "ids").write_text(
        "".join(f"{build_index_action(build_product(product_number)).id}\n" for product_number in range(item_count))
    )
    # Computes the mismatches, and warms up the OpenSearch JVM for both xfer and the baseline.
    run_setup_command(_build_xfer_command(directory, **REBUILD_SETTINGS))

    def measure_runs(command: list[object] | str):
        measurement = measure_command(
            command, repeat_count=options.repeat_count, setup=_recreate_index, servers=servers
        )
        assert_outputs_equal(
            "document count", SEARCH_INDEX.fetch_stats(should_fetch_source=False).document_count, item_count
        )
        return measurement

    xfer_measurement = measure_runs([*_build_xfer_command(directory, **REBUILD_SETTINGS), "--select", "catalog/repair"])
    baseline_measurement = measure_runs(f"{BASELINE_COMMAND} repair < {directory}/ids")
    print_measurements(
        f"reconcile, repair, {item_count:,} documents", xfer_measurement, one_query_per_key=baseline_measurement
    )


@dataclass(frozen=True)
class _SyntheticKeyShard:
    product_numbers: range

    def iter_batches(self) -> Iterator[Batch]:
        key_hashes = (f"{product_number * 0x9E3779B97F4A7C15 % 2**64:016x}" for product_number in self.product_numbers)
        rows = ((f"SKU-{key_hash}#2026-11-01", key_hash, [f"SKU-{key_hash}", "2026-11-01"]) for key_hash in key_hashes)
        yield ids.encode_id_rows(rows, {"routed": 0})


def _benchmark_comparison(case_name: str, item_count: int, mismatch_ratio: float, options: BenchmarkOptions) -> None:
    """Measure the comparison on synthetic key datasets, which are its only input."""
    metadata = {"settings": PIPELINE_SETTINGS | {"compare": "document"}, "fields": [], "indices": ["products"]}
    metadata["key"], mismatch_count = {"sku": "S", "date": "S"}, round(item_count * mismatch_ratio)
    with create_temporary_directory("bench") as directory:
        for asset_name, first_product_number in (("table_keys", 0), ("index_keys", mismatch_count)):
            product_numbers = range(first_product_number, first_product_number + item_count)
            shards = [
                _SyntheticKeyShard(product_numbers[offset : offset + 20_000]) for offset in range(0, item_count, 20_000)
            ]
            plan = ReadPlan(shards, item_count * 100, metadata=metadata)
            _get_dataset(directory, asset_name).write(
                DailyPartition.get_today(), plan, ids.IdsFormat(), "gzip", ProgressTracker(ExecutionLimits())
            )
        xfer_measurement = measure_command(
            [*_build_xfer_command(directory), "--select", "catalog/mismatches"], repeat_count=options.repeat_count
        )
        assert_outputs_equal(
            "mismatch counts",
            _read_mismatch_counts(directory),
            {"missing": mismatch_count, "stale": 0, "orphaned": mismatch_count},
        )
    print_measurements(f"reconcile, {case_name}, {item_count:,} ids per side", xfer_measurement)
