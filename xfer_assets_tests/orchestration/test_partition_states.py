"""`xfer status`, `xfer verify`, `--missing` and the sensor report the same state for each partition."""

import json
import os
import shutil
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest

from xfer_assets import MongoExport, MongoResource, Stream, build_definitions
from xfer_assets.datasets.partition_state import PartitionRules
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration import catch_up, runs
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.stores.mongo.reader import CollectionReader
from xfer_assets.stores.objects import parse_location

TODAY = DailyPartition.get_today()
PARTITIONS = (TODAY - 5).get_range(TODAY - 1)
FIRST_PARTITION, MIDDLE_PARTITION, LAST_PARTITION = PARTITIONS[0], PARTITIONS[2], PARTITIONS[-1]
ASSET_NAMES = ["ndjson", "raw"]


class ProjectHarness:
    """Runs the commands and the sensor of an export that has five partitions of two documents each."""

    def __init__(self, db, destination, run_xfer, write_pipeline_file, instance):
        self.db, self.root, self.instance = db, Path(destination) / "orders", instance
        self._run_xfer, self._write_pipeline_file, self.cursor = run_xfer, write_pipeline_file, None
        source = {"database": db.name, "collection": "orders", "date_field": "at", "updated_field": "updated"}
        self.attributes = {
            "name": "orders",
            "start_date": FIRST_PARTITION.key,
            "source": source,
            "destination": str(destination),
        }
        db.orders.insert_many(
            {"_id": index, "at": PARTITIONS[index // 2].start, "updated": FIRST_PARTITION.start} for index in range(10)
        )

    def run_command(self, command, *options):
        return self._run_xfer(command, self._write_pipeline_file(("MongoExport", self.attributes)), *options)

    def run_range(self, *options):
        return self.run_command("run", "--from", FIRST_PARTITION, "--to", LAST_PARTITION, *options)

    def read_unhealthy_ranges(self):
        command_result = self.run_command("status", "--json")
        unhealthy_ranges = {
            (asset_name.partition("/")[2], state_range["state"], state_range["first"], state_range["last"])
            for asset_name, ranges in json.loads(command_result.stdout)["assets"].items()
            for state_range in ranges
            if state_range["due"] and state_range["state"] != "ok"
        }
        assert command_result.exit_code == bool(unhealthy_ranges)
        return unhealthy_ranges

    def evaluate_sensor(self):
        definitions = build_definitions(MongoExport(**self.attributes))
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=definitions)
        self.tick = definitions.resolve_sensor_def("orders_late_data").evaluate_tick(context)
        self.cursor = self.tick.cursor
        return [
            (
                request.partition_key or (request.tags[RANGE_START_TAG], request.tags[RANGE_END_TAG]),
                sorted(key.path[-1] for key in request.asset_selection),
            )
            for request in self.tick.run_requests
        ]

    def find_data_file(self, asset_name, partition):
        return next((self.root / asset_name / f"dt={partition}").glob("orders.*"))


@pytest.fixture
def project(db, tmp_path, run_xfer, write_pipeline_file):
    with dg.DagsterInstance.ephemeral() as instance:
        project = ProjectHarness(db, tmp_path / "lake", run_xfer, write_pipeline_file, instance)
        assert project.run_range().exit_code == 0
        yield project


def build_middle_partition_ranges(**states):
    return {(asset_name, state, MIDDLE_PARTITION.key, MIDDLE_PARTITION.key) for asset_name, state in states.items()}


def delete_partition(project):
    for asset_name in ASSET_NAMES:
        shutil.rmtree(project.root / asset_name / f"dt={MIDDLE_PARTITION}")


def delete_raw_partition(project):
    shutil.rmtree(project.root / "raw" / f"dt={MIDDLE_PARTITION}")


def rebuild_only_raw_partition(project):
    insert_late_document(project)
    assert project.run_command("run", "--day", MIDDLE_PARTITION, "--select", "orders/raw").exit_code == 0


def insert_late_document(project):
    project.db.orders.insert_one({"_id": 99, "at": MIDDLE_PARTITION.start})


def edit_document(project):
    project.db.orders.update_one({"_id": 4}, {"$currentDate": {"updated": True}})


def truncate_ndjson_file(project):
    project.find_data_file("ndjson", MIDDLE_PARTITION).write_bytes(b"")


def flip_ndjson_byte(project):
    path = project.find_data_file("ndjson", MIDDLE_PARTITION)
    content = path.read_bytes()
    path.write_bytes(content[:20] + bytes([content[20] ^ 1]) + content[21:])


def copy_other_ndjson_partition(project):
    shutil.rmtree(project.root / "ndjson" / f"dt={MIDDLE_PARTITION}")
    shutil.copytree(
        project.root / "ndjson" / f"dt={FIRST_PARTITION}", project.root / "ndjson" / f"dt={MIDDLE_PARTITION}"
    )


@pytest.mark.parametrize(
    ("inject_fault", "states", "rebuilt_assets", "expected_verify_line"),
    [
        (
            delete_partition,
            {"raw": "missing", "ndjson": "missing"},
            ASSET_NAMES,
            f"raw {MIDDLE_PARTITION}  BAD missing",
        ),
        (delete_raw_partition, {"raw": "missing"}, ASSET_NAMES, f"raw {MIDDLE_PARTITION}  BAD missing"),
        (rebuild_only_raw_partition, {"ndjson": "stale"}, ["ndjson"], f"ndjson {MIDDLE_PARTITION}  BAD stale"),
        (insert_late_document, {"raw": "stale", "ndjson": "stale"}, ASSET_NAMES, None),
        (edit_document, {"raw": "stale", "ndjson": "stale"}, ASSET_NAMES, None),
        (truncate_ndjson_file, {"ndjson": "corrupt"}, ["ndjson"], f"ndjson {MIDDLE_PARTITION}  BAD corrupt"),
        (flip_ndjson_byte, {"ndjson": "corrupt"}, ["ndjson"], f"ndjson {MIDDLE_PARTITION}  BAD corrupt"),
        (copy_other_ndjson_partition, {"ndjson": "corrupt"}, ["ndjson"], f"ndjson {MIDDLE_PARTITION}  BAD corrupt"),
    ],
)
def test_all_interfaces_report_and_repair_the_same_partition(
    project, run_xfer, inject_fault, states, rebuilt_assets, expected_verify_line
):
    inject_fault(project)
    assert project.read_unhealthy_ranges() == build_middle_partition_ranges(**states)
    assert project.evaluate_sensor() == [(MIDDLE_PARTITION.key, rebuilt_assets)]
    verify_result = run_xfer("verify", project.root)
    assert verify_result.exit_code == bool(expected_verify_line)
    assert not expected_verify_line or expected_verify_line in verify_result.output

    lines = project.run_range("--missing").stdout.splitlines()
    assert sorted(line.split()[0].partition("/")[2] for line in lines if "ok 1 day," in line) == rebuilt_assets
    assert (project.read_unhealthy_ranges(), project.evaluate_sensor()) == (set(), [])
    assert run_xfer("verify", project.root).exit_code == 0


def test_corrupt_raw_partition_is_reported_once_and_never_replaced_or_restored(project, run_xfer, db):
    project.find_data_file("raw", MIDDLE_PARTITION).write_bytes(b"")
    assert project.read_unhealthy_ranges() == build_middle_partition_ranges(raw="corrupt")
    assert project.evaluate_sensor() == []
    assert [event.partition for event in project.tick.asset_events] == [MIDDLE_PARTITION.key]
    assert (project.evaluate_sensor(), project.tick.asset_events) == ([], [])
    output = project.run_range("--missing").output
    assert output.count("nothing to do") == 2 and f"{MIDDLE_PARTITION}: corrupt, and not replaced" in output
    restore_result = run_xfer("restore", project.root, "--day", MIDDLE_PARTITION, "--to", f"{db.name}.copy")
    assert restore_result.exit_code == 1 and "is corrupt: expected file size" in restore_result.output


def test_partition_with_changed_filter_is_outdated_and_not_rebuilt(project):
    project.attributes["source"]["filter"] = {"_id": {"$gt": 3}}
    assert project.read_unhealthy_ranges() == {("raw", "outdated", FIRST_PARTITION.key, LAST_PARTITION.key)}
    assert "filter" in project.run_command("status").stdout
    assert project.evaluate_sensor() == []
    assert project.run_range("--missing").output.count("nothing to do") == 2


def test_ndjson_is_stale_after_format_change_but_not_after_compression_change(project):
    project.attributes["compression"] = "zstd"
    assert project.read_unhealthy_ranges() == set()
    project.attributes["format"] = "plain"
    assert project.read_unhealthy_ranges() == {("ndjson", "stale", FIRST_PARTITION.key, LAST_PARTITION.key)}
    assert project.evaluate_sensor() == [
        ((FIRST_PARTITION.key, PARTITIONS[-2].key), ["ndjson"]),
        (LAST_PARTITION.key, ["ndjson"]),
    ]
    project.run_range("--missing")
    assert project.read_unhealthy_ranges() == set()


def test_missing_ndjson_of_todays_full_copy_is_due(project, monkeypatch):
    monkeypatch.setattr("xfer_assets.datasets.partition_state._SCHEDULE_GRACE_PERIOD", timedelta(hours=-1))
    shutil.rmtree(project.root)
    project.attributes["source"] = {"database": project.db.name, "collection": "orders"}
    assert project.run_command("run", "--day", TODAY, "--select", "orders/raw").exit_code == 0
    assert project.read_unhealthy_ranges() == {("ndjson", "missing", TODAY.key, TODAY.key)}


def test_ndjson_of_corrupt_raw_partition_is_not_built(project):
    project.find_data_file("raw", MIDDLE_PARTITION).write_bytes(b"")
    shutil.rmtree(project.root / "ndjson" / f"dt={MIDDLE_PARTITION}")
    assert project.run_range("--missing").output.count("nothing to do") == 2


def test_manifest_without_a_required_metadata_key_does_not_affect_other_partitions(project):
    [manifest_path] = (project.root / "raw" / f"dt={FIRST_PARTITION}").glob("_manifest-*")
    manifest_path.write_text(manifest_path.read_text().replace('"source_count"', '"renamed"'))
    insert_late_document(project)
    assert project.evaluate_sensor() == [(MIDDLE_PARTITION.key, ASSET_NAMES)]
    assert ("raw", "corrupt", FIRST_PARTITION.key, FIRST_PARTITION.key) in project.read_unhealthy_ranges()


@pytest.mark.parametrize("error", [dg.Failure("injected fault"), KeyError("injected fault")], ids=repr)
def test_any_exception_fails_only_its_partition(project, monkeypatch, error):
    shutil.rmtree(project.root)
    create_read_plan = CollectionReader.create_read_plan

    def fail_on_middle_partition(reader, partition, *arguments):
        if partition == MIDDLE_PARTITION:
            raise error
        return create_read_plan(reader, partition, *arguments)

    monkeypatch.setattr(CollectionReader, "create_read_plan", fail_on_middle_partition)
    command_result = project.run_range()
    assert (
        command_result.exit_code == 1
        and "injected fault" in command_result.output
        and f"orders/raw, {MIDDLE_PARTITION}" in command_result.output
    )
    assert project.read_unhealthy_ranges() == build_middle_partition_ranges(raw="missing", ndjson="missing")


def test_sensor_completes_a_failed_range_run_through_a_connection_resource(project, monkeypatch):
    resource = MongoResource(uri=os.environ["MONGO_URI"])
    monkeypatch.delenv("MONGO_URI")
    definitions = build_definitions(MongoExport(**project.attributes), mongo=resource)
    job = definitions.resolve_job_def("orders_job")
    shutil.rmtree(project.root / "ndjson")
    project.find_data_file("raw", MIDDLE_PARTITION).write_bytes(b"")
    range_tags = {RANGE_START_TAG: FIRST_PARTITION.key, RANGE_END_TAG: LAST_PARTITION.key}
    assert not job.execute_in_process(instance=project.instance, tags=range_tags, raise_on_error=False).success
    with dg.build_sensor_context(project.instance, definitions=definitions, resources={"mongo": resource}) as context:
        requests = definitions.resolve_sensor_def("orders_late_data").evaluate_tick(context).run_requests
    assert RANGE_START_TAG in requests[0].tags
    for request in requests:
        job.execute_in_process(
            partition_key=request.partition_key, asset_selection=request.asset_selection, tags=request.tags
        )
    monkeypatch.setenv("MONGO_URI", resource.uri)
    assert project.read_unhealthy_ranges() == build_middle_partition_ranges(raw="corrupt", ndjson="missing")


def test_missed_partitions_are_requested_with_bounded_retries(project, monkeypatch):
    for asset_name in ASSET_NAMES:
        for partition in PARTITIONS[1:3]:
            shutil.rmtree(project.root / asset_name / f"dt={partition}")
    expected = [((PARTITIONS[1].key, PARTITIONS[2].key), ASSET_NAMES)]
    assert project.evaluate_sensor() == expected
    assert project.evaluate_sensor() == []
    monkeypatch.setattr(catch_up, "RETRY_DELAYS_SECONDS", [-1, -1])
    assert [project.evaluate_sensor() for _ in range(3)] == [expected, expected, []]
    assert f"Not ok after an earlier request: {PARTITIONS[1]} to {PARTITIONS[2]}" in project.tick.skip_message


def test_partitions_before_the_lookback_window_are_ignored(project):
    insert_late_document(project)
    project.attributes["late_data"] = {"lookback_days": 2}
    assert project.evaluate_sensor() == []
    project.attributes["late_data"] = {"lookback_days": 3}
    assert project.evaluate_sensor() == [(MIDDLE_PARTITION.key, ASSET_NAMES)]


@pytest.mark.parametrize("clock_skew", [timedelta(minutes=-20), timedelta(days=9)])
def test_update_is_detected_once_despite_clock_skew(project, clock_skew):
    project.db.orders.update_one({"_id": 4}, {"$set": {"updated": datetime.now(UTC) + clock_skew}})
    assert project.evaluate_sensor() == [(MIDDLE_PARTITION.key, ASSET_NAMES)]
    project.run_range("--missing")
    assert project.read_unhealthy_ranges() == set()


def test_partition_exported_while_open_is_requested_after_the_day_ends(project):
    [manifest_path] = (project.root / "raw" / f"dt={MIDDLE_PARTITION}").glob("_manifest-*")
    manifest_path.write_text(manifest_path.read_text().replace('"closed":true', '"closed":false'))
    assert project.run_command("run", "--day", TODAY).exit_code == 0
    assert project.read_unhealthy_ranges() == build_middle_partition_ranges(raw="open", ndjson="stale")
    assert project.evaluate_sensor() == [(MIDDLE_PARTITION.key, ASSET_NAMES)]


def test_run_is_active_only_with_a_recent_event_and_blocks_the_sensor(project, monkeypatch):
    insert_late_document(project)
    job = build_definitions(MongoExport(**project.attributes)).resolve_job_def("orders_job")
    run = project.instance.create_run_for_job(
        job, status=dg.DagsterRunStatus.STARTED, tags={"dagster/partition": FIRST_PARTITION.key}
    )
    monkeypatch.setattr(runs, "_INACTIVITY_TIMEOUT_SECONDS", 2)
    time.sleep(2.1)
    assert not runs.has_active_run(project.instance, "orders_job")
    project.instance.report_engine_event("The step is running.", run)
    assert runs.has_active_run(project.instance, "orders_job")
    monkeypatch.setattr(runs, "_INACTIVITY_TIMEOUT_SECONDS", 600)
    assert project.evaluate_sensor() == []
    assert "is active" in project.tick.skip_message


def test_slow_source_query_does_not_extend_the_tick(project, monkeypatch):
    release_event, blocked_calls = threading.Event(), []

    def block_query(*arguments, **options):
        blocked_calls.append(arguments)
        release_event.wait(30)
        raise TimeoutError

    monkeypatch.setattr(CollectionReader, "aggregate_value", block_query)
    monkeypatch.setattr(catch_up, "TICK_TIMEOUT_SECONDS", 1)
    try:
        assert project.evaluate_sensor() == []
        assert blocked_calls and not release_event.is_set()
        assert "Checked 1 of 6 partitions" in project.tick.skip_message
    finally:
        release_event.set()


def test_timed_out_ticks_inspect_every_older_partition(project, monkeypatch):
    project.attributes["start_date"] = (TODAY - 11).key
    find_assets, release_event = catch_up.CatchUpTick._find_assets_to_build, threading.Event()

    def block_on_first_older_partition(tick, partition):
        if partition == TODAY - 8:
            release_event.wait(30)
        return find_assets(tick, partition)

    monkeypatch.setattr(catch_up.CatchUpTick, "_find_assets_to_build", block_on_first_older_partition)
    monkeypatch.setattr(catch_up, "TICK_TIMEOUT_SECONDS", 1)
    try:
        assert project.evaluate_sensor() == []
        assert project.evaluate_sensor() == [(((TODAY - 11).key, (TODAY - 9).key), ASSET_NAMES)]
    finally:
        release_event.set()


def test_downstream_asset_fails_on_a_file_truncated_at_a_block_boundary(
    db, destination, force_worker_pool, monkeypatch
):
    monkeypatch.setattr("xfer_assets.datasets.dataset._BLOCK_BYTES", 1)
    db.orders.insert_many({"at": FIRST_PARTITION.start + timedelta(seconds=index)} for index in range(500))
    source = {"database": db.name, "collection": "orders", "date_field": "at"}
    export = MongoExport(name="orders", start_date=FIRST_PARTITION.key, source=source, destination=destination)

    @dg.asset(partitions_def=export.partitions, ins={"rows": dg.AssetIn(export.asset_key("raw"))})
    def row_count(rows: Stream) -> int:
        return len(list(rows))

    definitions = build_definitions(export)
    assert definitions.resolve_job_def("orders_job").execute_in_process(partition_key=FIRST_PARTITION.key).success
    stored_partition = export.create_dataset(destination, "raw").get_partition(FIRST_PARTITION)
    assert len(stored_partition.manifest.blocks) > 1
    parse_location(str(stored_partition.data_file.location)).write(
        stored_partition.data_file.read(0, stored_partition.manifest.blocks[0].compressed_bytes)
    )
    with pytest.raises(dg.Failure, match=f"orders/raw, {FIRST_PARTITION}: .*is corrupt: expected file size"):
        dg.materialize(
            [*definitions.assets, row_count],
            selection=[row_count],
            resources=definitions.resources,
            partition_key=FIRST_PARTITION.key,
        )


def test_only_the_partition_before_a_weekly_tick_is_due():
    rules = PartitionRules(schedule="0 6 * * 1", is_due_only_on_schedule=True)
    week_partitions = DailyPartition.from_key("2024-03-25", "Europe/Berlin").get_range(
        DailyPartition.from_key("2024-03-31")
    )
    assert [partition.key for partition in week_partitions if rules.is_due(partition)] == ["2024-03-31"]
    assert all(map(PartitionRules(schedule="0 6 * * 1").is_due, week_partitions))
    assert not PartitionRules().is_due(TODAY)


def test_sensor_inspects_within_its_interval_only_after_a_failed_run(project):
    project.attributes["late_data"] = {"every_minutes": 10**7}
    shutil.rmtree(project.root / "ndjson" / f"dt={MIDDLE_PARTITION}")
    definitions = build_definitions(MongoExport(**project.attributes))
    sensor = definitions.resolve_sensor_def("orders_late_data")

    def get_requested_keys():
        context = dg.SensorEvaluationContext(
            None,
            time.time() - 60,
            cursor=json.dumps({"inspected_at": time.time() - 60}),
            instance=project.instance,
            repository_def=definitions.get_repository_def(),
        )
        return [request.partition_key for request in sensor.evaluate_tick(context).run_requests]

    assert (sensor.minimum_interval_seconds, get_requested_keys()) == (60, [])
    project.instance.create_run_for_job(definitions.resolve_job_def("orders_job"), status=dg.DagsterRunStatus.FAILURE)
    assert get_requested_keys() == [MIDDLE_PARTITION.key]
