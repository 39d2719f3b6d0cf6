import csv
import io
import itertools
import random
import shutil
import time
from datetime import timedelta
from types import SimpleNamespace

import dagster as dg
import pytest

from xfer_assets import DatastoreImport, MongoReport, build_definitions
from xfer_assets.demo import sample_backups
from xfer_assets.demo.sample_backups import Key, build_managed_export, encode_entity, encode_log
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.outputs import BACKFILL_TAG
from xfer_assets.pipelines.datastore_import import poller
from xfer_assets.stores.objects import local as local_store
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.imports import (
    NOON_UTC,
    PARTITION_KEY,
    build_entities,
    build_legacy_backup,
)

EXPORT_FILES = build_managed_export({"A": build_entities("A")}, NOON_UTC)


@pytest.fixture(scope="module")
def instance():
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


class SensorHarness:
    """Evaluates the sensor as the Dagster daemon does, passing its cursor from tick to tick."""

    def __init__(self, instance, source, *reports, extra_assets=(), **settings):
        settings = {"start_date": "2024-01-01", "destination": {"database": "x"}} | settings
        self.source_directory = parse_location(str(source))
        self.instance = instance
        self.cursor = None
        self.run_keys = []
        pipeline_definitions = build_definitions(DatastoreImport(name="t", source=str(source), **settings), *reports)
        self.definitions = dg.Definitions.merge(pipeline_definitions, dg.Definitions(assets=extra_assets))

    def evaluate_tick(self):
        context = dg.build_sensor_context(self.instance, self.cursor, definitions=self.definitions)
        self.last_result = self.definitions.resolve_sensor_def("t_backups").evaluate_tick(context)
        self.cursor = self.last_result.cursor
        self.run_keys += [request.run_key for request in self.last_result.run_requests]
        assert len(set(self.run_keys)) == len(self.run_keys)
        return [request.partition_key for request in self.last_result.run_requests]

    def write_files(self, directory, files):
        time.sleep(0.01)  # files written within one kernel clock tick have equal modification times
        sample_backups.write_files(self.source_directory / directory if directory else self.source_directory, files)

    def execute_requests(self):
        for request in self.last_result.run_requests:
            self.definitions.resolve_job_def("t_job").execute_in_process(
                instance=self.instance, partition_key=request.partition_key, tags=request.tags
            )


@pytest.fixture
def create_sensor(instance, tmp_path):
    return lambda **settings: SensorHarness(instance, tmp_path / "in", **settings)


@pytest.fixture
def fake_clock(monkeypatch):
    clock = SimpleNamespace(now=time.time(), monotonic=time.monotonic)
    clock.time = lambda: clock.now
    monkeypatch.setattr(poller, "time", clock)
    return clock


def test_first_tick_skips_partitions_materialized_from_same_files(db, tmp_path):
    settings = {"database": db.name, "destination": str(tmp_path), "start_date": "2024-01-01"}
    report = MongoReport(name="r", source="t/entities", **settings)
    with dg.DagsterInstance.ephemeral() as instance:
        sensor = SensorHarness(instance, tmp_path / "in", report, destination={"database": db.name})
        job = sensor.definitions.resolve_job_def("t_job")
        for partition_key in ("2024-02-01", "2024-02-02", "2024-02-03"):
            sensor.write_files(partition_key, EXPORT_FILES)
            job.execute_in_process(instance=instance, partition_key=partition_key)
        sensor.write_files("2024-02-02", build_managed_export({"B": build_entities("B")}, NOON_UTC))
    with dg.DagsterInstance.ephemeral() as sensor.instance:  # the manifests suffice, without an event log
        assert sensor.evaluate_tick() == ["2024-02-02"]
        assert sensor.evaluate_tick() == []


def test_incrementally_uploaded_backup_produces_mailed_csv(instance, s3, db, use_server):
    def build_purchase_export(*revenues):
        purchases = [{"Country": country, "Revenue": revenue} for country, revenue in zip("DJD", revenues, strict=True)]
        records = [
            encode_entity(Key(("Purchase", index + 1)), properties) for index, properties in enumerate(purchases)
        ]
        return build_managed_export({"Purchase": records, "Other": build_entities("Other")}, NOON_UTC)

    def build_report(report_name, source, pipeline, **settings):
        shared_settings = {"database": db.name, "destination": f"{s3}/reports", "start_date": "2024-02-01"}
        return MongoReport(name=report_name, source=source, pipeline=pipeline, **shared_settings, **settings)

    @dg.asset(deps=[["t", "entities"]], partitions_def=dg.MonthlyPartitionsDefinition("2024-01-01"))
    def monthly_summary(): ...

    revenue_pipeline = [
        {"$match": {"_kind": "Purchase"}},
        {"$group": {"_id": "$Country", "revenue": {"$sum": "$Revenue"}}},
        {"$sort": {"_id": 1}},
    ]
    mail = {"sender": "reports@example.com", "to": ["finance@example.com"]}
    sensor = SensorHarness(
        instance,
        f"{s3}/backups",
        build_report("revenue", "t/entities", revenue_pipeline, mail=mail),
        build_report("countries", "revenue/collection", [{"$count": "n"}]),
        extra_assets=[monthly_summary],
        destination={"database": db.name},
    )
    with start_mailpit() as inbox:
        use_server(inbox)
        sensor.write_files("2024-01-15", build_purchase_export(1, 1, 1))  # before the reports' start_date
        sensor.write_files("2024-02-29", build_purchase_export(1, 1, 1))
        assert sensor.evaluate_tick() == ["2024-01-15", "2024-02-29"]
        sensor.execute_requests()
        assert db.revenue_20240229.count_documents({}) == 2
        assert inbox.fetch_messages() == []  # the first tick is a backfill

        *initial_files, last_file = reversed(build_purchase_export(1.5, 7, 2.25).items())
        for path, content in initial_files:
            sensor.write_files(PARTITION_KEY, {path: content})
            assert sensor.evaluate_tick() == []
            assert f"{PARTITION_KEY} is incomplete" in sensor.last_result.skip_message
        sensor.write_files(PARTITION_KEY, dict([last_file]))
        assert sensor.evaluate_tick() == [PARTITION_KEY]
        assert [event.partition for event in sensor.last_result.asset_events] == [PARTITION_KEY]
        sensor.execute_requests()
        assert sensor.evaluate_tick() == []
        (message,) = inbox.fetch_messages()
    (attachment,) = message.iter_attachments()
    csv_text = attachment.get_payload(decode=True).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(csv_text))) == [["_id", "revenue"], ["D", "3.75"], ["J", "7"]]
    assert db.countries_20240301.count_documents({}) == 1


@pytest.mark.parametrize("directory", [PARTITION_KEY, ""])
@pytest.mark.parametrize("build_backup", [build_managed_export, build_legacy_backup])
def test_sensor_requests_one_run_for_any_upload_order(build_backup, directory, create_sensor, tmp_path):
    files = build_backup({"A": build_entities("A"), "B": build_entities("B")}, NOON_UTC, shard_count=1)
    required_paths = {path for path in files if not path.endswith(("A.backup_info", "B.backup_info"))}
    sensor = create_sensor()
    for upload_order in random.Random(1).sample(list(itertools.permutations(files)), 8):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        sensor.cursor, sensor.run_keys, requested_keys = None, [], []
        for file_count, path in enumerate(upload_order, 1):
            sample_backups.write_files(sensor.source_directory / directory, {path: files[path]})
            requested_keys += sensor.evaluate_tick()
            assert requested_keys == [PARTITION_KEY] * (required_paths <= set(upload_order[:file_count]))


def test_replaced_backup_requests_one_run_after_all_files_change(instance, destination):
    sensor = SensorHarness(instance, destination)
    sensor.write_files(PARTITION_KEY, EXPORT_FILES)
    assert sensor.evaluate_tick() == [PARTITION_KEY]
    assert sensor.last_result.run_requests[0].tags[BACKFILL_TAG]
    for files in (build_managed_export({"A": build_entities("A", 4)}, NOON_UTC + timedelta(hours=1)), EXPORT_FILES):
        requested_keys = []
        for path, content in files.items():
            sensor.write_files(PARTITION_KEY, {path: content})
            requested_keys.append(sensor.evaluate_tick())
        assert requested_keys == [[], [], [], [PARTITION_KEY]]
        assert BACKFILL_TAG not in sensor.last_result.run_requests[0].tags
    assert sensor.evaluate_tick() == []


def test_single_replaced_shard_requests_run_after_unchanged_tick(create_sensor):
    sensor = create_sensor()
    sensor.write_files(PARTITION_KEY, EXPORT_FILES)
    sensor.evaluate_tick()
    sensor.write_files(PARTITION_KEY, dict([*EXPORT_FILES.items()][:1]))
    assert [sensor.evaluate_tick() for _ in range(3)] == [[], [PARTITION_KEY], []]


def test_added_backup_requests_run_and_deleted_backup_does_not(create_sensor, tmp_path):
    sensor = create_sensor()
    sensor.write_files(f"{PARTITION_KEY}-a", EXPORT_FILES)
    sensor.evaluate_tick()
    sensor.write_files(f"{PARTITION_KEY}-b", build_managed_export({"B": build_entities("B")}, NOON_UTC))
    assert sensor.evaluate_tick() == [PARTITION_KEY]
    shutil.rmtree(tmp_path / "in" / f"{PARTITION_KEY}-a")
    assert sensor.evaluate_tick() == []


def test_out_of_range_backups_are_reported_and_do_not_block_others(create_sensor):
    sensor, future_key = create_sensor(), (DailyPartition.get_today() + 2).key
    for partition_key in ("2023-12-31", PARTITION_KEY, future_key):
        sensor.write_files(partition_key, EXPORT_FILES)
    sensor.write_files("seed", build_managed_export({"A": []}, NOON_UTC.replace(year=1970)))
    assert (sensor.evaluate_tick(), sensor.evaluate_tick()) == ([PARTITION_KEY], [])
    for expected_text in ("before start_date: 2023-12-31", f"future: {future_key}", "has no start time"):
        assert expected_text in sensor.last_result.skip_message
    earlier_start_sensor = create_sensor(start_date="2023-01-01")
    earlier_start_sensor.cursor = sensor.cursor
    assert earlier_start_sensor.evaluate_tick() == ["2023-12-31"]
    assert earlier_start_sensor.last_result.run_requests[0].tags[BACKFILL_TAG]


@pytest.mark.parametrize("path", [next(iter(EXPORT_FILES)), list(EXPORT_FILES)[-1]])
def test_truncated_file_requests_run_after_stability_period(path, create_sensor, fake_clock):
    sensor = create_sensor()
    sensor.write_files(
        PARTITION_KEY, {**EXPORT_FILES, "all_namespaces/kind_A/output-1": b"", path: EXPORT_FILES[path][:20]}
    )
    assert (sensor.evaluate_tick(), sensor.evaluate_tick()) == ([], [])
    fake_clock.now += 301
    assert (sensor.evaluate_tick(), sensor.evaluate_tick()) == ([PARTITION_KEY], [])


def test_shards_without_metadata_request_run_after_stability_period(create_sensor, fake_clock):
    sensor = create_sensor(has_metadata=False)
    for shard_index in range(2):
        sensor.write_files(PARTITION_KEY, {f"output-{shard_index}": encode_log(build_entities("A"))})
        assert sensor.evaluate_tick() == []
        fake_clock.now += 200
    assert sensor.evaluate_tick() == []
    fake_clock.now += 200
    assert (sensor.evaluate_tick(), sensor.evaluate_tick()) == ([PARTITION_KEY], [])


def test_backup_without_matching_kinds_requests_no_run(create_sensor):
    sensor = create_sensor(kinds="B*")
    sensor.write_files(PARTITION_KEY, EXPORT_FILES)
    assert sensor.evaluate_tick() == []
    assert "none of the `kinds`" in sensor.last_result.skip_message


@pytest.mark.parametrize("has_date_directory", [True, False])
def test_tick_on_long_history_limits_reads_and_detects_all_changes(has_date_directory, create_sensor, monkeypatch):
    def write_backup(partition, entity_count=2):
        build_backup, directory = (
            (build_managed_export, partition.key) if has_date_directory else (build_legacy_backup, "")
        )
        sensor.write_files(
            directory, build_backup({"A": build_entities("A", entity_count)}, partition.start, shard_count=1)
        )

    sensor, first_partition = create_sensor(), DailyPartition.from_key(PARTITION_KEY)
    partitions = first_partition.get_range(first_partition + 29)
    for partition in partitions:
        write_backup(partition)
    assert len(sensor.evaluate_tick()) == 30
    monkeypatch.setattr(poller, "RESCAN_SECONDS", 0)
    read_calls, read_range = [], local_store.LocalPath.read_range
    monkeypatch.setattr(
        local_store.LocalPath, "read_range", lambda *arguments: read_calls.append(1) or read_range(*arguments)
    )
    assert sensor.evaluate_tick() == []
    assert 0 < len(read_calls) <= 8  # 3 recent partitions and 1 rescanned partition
    write_backup(partitions[0] - 20)
    assert sensor.evaluate_tick() == [(partitions[0] - 20).key]
    write_backup(partitions[9], 3)
    assert [partition_key for _ in range(30) for partition_key in sensor.evaluate_tick()] == [partitions[9].key]


def test_cached_backup_date_is_discarded_when_timezone_changes(create_sensor):
    utc_sensor, auckland_sensor = create_sensor(), create_sensor(timezone="Pacific/Auckland")
    utc_sensor.write_files("latest", EXPORT_FILES)
    utc_sensor.evaluate_tick()
    utc_sensor.evaluate_tick()
    assert set(poller._decode_cursor(utc_sensor.cursor)["start_days"].values()) == {PARTITION_KEY}
    auckland_sensor.cursor = utc_sensor.cursor
    assert auckland_sensor.evaluate_tick() + auckland_sensor.evaluate_tick() == ["2024-03-02"]
