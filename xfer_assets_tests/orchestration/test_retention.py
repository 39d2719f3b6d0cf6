"""Tests of `retention_days`: deletion of expired partitions, and their exclusion from builds."""

import json
from datetime import timedelta
from types import SimpleNamespace

import dagster as dg
import pyarrow.parquet as pq
import pytest

from xfer_assets import build_definitions
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.demo import sample_backups
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.states import read_unhealthy_ranges, run_catch_up_tick

TODAY = DailyPartition.get_today()
FIRST_PARTITION = TODAY - 6
HISTORY_OPTIONS = ["--from", FIRST_PARTITION, "--to", TODAY - 1]
SUM_STAGE = {"$group": {"_id": "all", "n": {"$sum": "$n"}}}


def compute_ages_in_days(partition_keys):
    return sorted((TODAY.date - DailyPartition.from_key(partition_key).date).days for partition_key in partition_keys)


@pytest.fixture
def project(db, tmp_path, write_pipeline_file, run_xfer, monkeypatch):
    """Six partitions with one order each, and builders of the pipelines that read them."""
    monkeypatch.setattr("xfer_assets.datasets.partition_state._SCHEDULE_GRACE_PERIOD", timedelta(hours=-1))
    db.orders.insert_many({"at": partition.start, "n": 1} for partition in FIRST_PARTITION.get_range(TODAY - 1))
    db.orders.create_index("at")
    source = {"database": db.name, "collection": "orders", "date_field": "at"}
    common_settings = {"start_date": FIRST_PARTITION.key, "destination": str(tmp_path / "out")}
    pipeline_file = tmp_path / "pipelines.yaml"

    def run_pipelines(*options, exit_code=0):
        command_result = run_xfer("run", pipeline_file, *options)
        assert command_result.exit_code == exit_code, command_result.output
        return command_result.output

    def list_file_ages(asset_name, destination=common_settings["destination"]):
        return compute_ages_in_days(Dataset(parse_location(destination) / asset_name).list_files_by_partition())

    def list_collection_ages(pipeline_name):
        collection_names = db.list_collection_names(filter={"name": {"$regex": f"^{pipeline_name}_2"}})
        return compute_ages_in_days(collection_name[-8:] for collection_name in collection_names)

    def build_report(pipeline_name, **settings):
        return "MongoReport", common_settings | {
            "name": pipeline_name,
            "source": source,
            "database": db.name,
            "pipeline": [SUM_STAGE],
        } | settings

    return SimpleNamespace(
        file=pipeline_file,
        output_directory=tmp_path / "out",
        write_pipelines=write_pipeline_file,
        build_export=lambda **settings: (
            "MongoExport",
            common_settings | {"name": "orders", "source": source} | settings,
        ),
        build_report=build_report,
        run_pipelines=run_pipelines,
        list_file_ages=list_file_ages,
        list_collection_ages=list_collection_ages,
        read_unhealthy_ranges=lambda: read_unhealthy_ranges(run_xfer, pipeline_file),
    )


def test_expired_files_are_deleted_and_not_rebuilt(project, destination, run_xfer):
    settings = {"destination": destination, "outputs": ["ndjson", "parquet"]}
    project.write_pipelines(project.build_export(**settings))
    project.run_pipelines(*HISTORY_OPTIONS)
    project.write_pipelines(project.build_export(**settings, retention_days=2))
    assert f"{FIRST_PARTITION} is still stored" in run_xfer("status", project.file).output

    assert f"deleted {FIRST_PARTITION} to {TODAY - 3}; retains {TODAY - 2} and later" in project.run_pipelines()
    assert "deleted nothing" in project.run_pipelines(*HISTORY_OPTIONS, "--missing")
    assert "skipped 4 expired days" in project.run_pipelines(*HISTORY_OPTIONS, "--select", "orders/raw")
    error_output = project.run_pipelines("--day", TODAY - 3, exit_code=1)
    assert f"{TODAY - 3} has expired, so it is not rebuilt. Choose {TODAY - 2} or later" in error_output

    for stage in ("raw", "ndjson", "parquet"):
        assert project.list_file_ages(f"orders/{stage}", destination) == [1, 2]
    status_result = run_xfer("status", project.file, "--json")
    expired_range = {
        "state": "expired",
        "first": FIRST_PARTITION.key,
        "last": (TODAY - 3).key,
        "days": 4,
        "due": False,
        "reasons": [],
    }
    assert (status_result.exit_code, json.loads(status_result.stdout)["assets"]["orders/parquet"][0]) == (
        0,
        expired_range,
    )
    assert run_xfer("verify", f"{destination}/orders").exit_code == 0


def test_only_managed_intact_partitions_are_deleted_and_only_after_success(project, db):
    project.write_pipelines(project.build_export())
    project.run_pipelines(*HISTORY_OPTIONS)
    raw_directory = project.output_directory / "orders" / "raw"
    (extra_file := raw_directory / f"dt={FIRST_PARTITION}" / "notes.txt").write_text("user data")
    (modified_file := raw_directory / f"dt={FIRST_PARTITION + 1}" / "orders.bson.gz").write_text("user data")
    (unmanaged_file := raw_directory / "dt=2001-01-01" / "orders.bson.gz").parent.mkdir()
    unmanaged_file.write_text("user data")
    (project.output_directory / "orders" / "raw" / "dt=0000-00-00").mkdir()
    project.write_pipelines(project.build_export(retention_days=1))

    (conflicting_file := project.output_directory / "orders" / "ndjson" / f"dt={TODAY}").write_text("not a directory")
    output = project.run_pipelines("--from", TODAY - 1, "--to", TODAY, exit_code=1)
    assert "FAILED" in output and output.split("orders/retention")[1].split()[0] == "skipped"
    assert project.list_file_ages("orders/ndjson") == [1, 2, 3, 4, 5, 6]

    conflicting_file.unlink()
    output = project.run_pipelines()
    assert (
        f"Not deleted: {modified_file} is corrupt" in output
        and f"Not deleted: No manifest matches {unmanaged_file}" in output
    )
    assert [path.read_text() for path in (extra_file, modified_file, unmanaged_file)] == ["user data"] * 3
    assert list(extra_file.parent.iterdir()) == [extra_file]
    assert [path.name for path in conflicting_file.parent.iterdir()] == [f"dt={TODAY - 1}"]


@pytest.mark.parametrize("retention_days", [True, False, 0, "90d", "never", 1.5])
def test_invalid_retention_days_is_rejected(write_pipeline_file, retention_days):
    attributes = {"name": "shop", "source": {"database": "shop"}, "destination": "lake"}
    for settings, pattern in [
        (
            {"retention_days": retention_days},
            "`retention_days`: Expected a number of days .* null to retain all partitions",
        ),
        ({"collections": {"orders": {"retention_days": retention_days}}}, "orders.*retention_days`: Expected a number"),
    ]:
        path = write_pipeline_file(("MongoDatabaseExport", attributes | {"collections": {"orders": {}}} | settings))
        with pytest.raises(XferError, match=pattern):
            load_pipelines(path)


def test_boolean_is_rejected_for_any_number_setting(write_pipeline_file):
    attributes = {"name": "catalog", "table": "items", "index": "items", "destination": "lake"}
    path = write_pipeline_file(("SearchReconcile", attributes | {"max_orphan_share": True, "speed": {"workers": True}}))
    with pytest.raises(XferError, match=r"`max_orphan_share`: Expected a number.* `speed.workers`: Expected a number"):
        load_pipelines(path)


def test_expired_partitions_of_a_removed_output_are_reported(project):
    project.write_pipelines(project.build_export())
    project.run_pipelines("--from", TODAY - 3, "--to", TODAY - 2)
    project.write_pipelines(project.build_export(outputs=[], retention_days=1))
    assert f"Not deleted: `ndjson` {TODAY - 3} to {TODAY - 2}, because" in project.run_pipelines()
    assert (project.list_file_ages("orders/raw"), project.list_file_ages("orders/ndjson")) == ([1], [2, 3])


def test_collection_retention_days_overrides_the_database_default(project, db):
    collections = {"orders": {"date_field": "at", "outputs": [], "retention_days": None}}
    _, attributes = project.build_export(name="shop", source={"database": db.name}, collections=collections)
    path = project.write_pipelines(("MongoDatabaseExport", attributes | {"retention_days": 1}))
    job = build_definitions(*load_pipelines(path)).resolve_job_def("shop_job")
    assert job.execute_in_process(
        tags={RANGE_START_TAG: FIRST_PARTITION.key, RANGE_END_TAG: (FIRST_PARTITION + 1).key}
    ).success
    assert project.list_file_ages("shop/orders/raw") == [5, 6]


def test_retention_asset_depends_on_every_partition(project):
    """Otherwise an asset backfill that omits today runs it immediately, even if the other assets fail."""
    definitions = build_definitions(*load_pipelines(project.write_pipelines(project.build_export(retention_days=1))))
    graph, key = definitions.resolve_asset_graph(), dg.AssetKey(["orders", "retention"])
    mappings = [graph.get_partition_mapping(key, parent_key) for parent_key in graph.get(key).parent_keys]
    assert mappings == [dg.AllPartitionMapping()] * 2


def test_newest_partition_never_expires(project):
    project.write_pipelines(project.build_export())
    project.run_pipelines("--from", FIRST_PARTITION, "--to", TODAY - 4)
    project.write_pipelines(project.build_export(retention_days=1))
    assert f"Choose {TODAY - 4} or later" in project.run_pipelines("--day", TODAY - 5, exit_code=1)
    project.run_pipelines("--day", TODAY - 4)
    assert project.list_file_ages("orders/raw") == project.list_file_ages("orders/ndjson") == [4]


def test_ui_shows_deleted_partitions_as_missing_and_their_rebuild_is_rejected(project, tmp_path):
    def execute_job(instance, first_partition, last_partition, **settings):
        definitions = build_definitions(*load_pipelines(project.write_pipelines(project.build_export(**settings))))
        tags = {RANGE_START_TAG: first_partition.key, RANGE_END_TAG: last_partition.key}
        job = definitions.resolve_job_def("orders_job")
        return job.partitions_def, job.execute_in_process(instance=instance, tags=tags)

    with dg.DagsterInstance.ephemeral() as instance:
        execute_job(instance, FIRST_PARTITION, TODAY - 2)
        for expected_ages in ([3, 3, 4, 4, 5, 5, 6, 6], []):
            partitions_def, run_result = execute_job(instance, TODAY - 1, TODAY - 1, retention_days=2)
            observations = [
                event.asset_observation_data.asset_observation for event in run_result.get_asset_observation_events()
            ]
            assert compute_ages_in_days(observation.partition for observation in observations) == expected_ages
            partition_keys = partitions_def.get_partition_keys()
            statuses = instance.get_status_by_partition(
                dg.AssetKey(["orders", "ndjson"]), partition_keys, partitions_def
            )
            assert compute_ages_in_days(key for key, status in statuses.items() if status) == [1, 2]
        with pytest.raises(dg.Failure, match=f"{FIRST_PARTITION} has expired.*increase `retention_days`"):
            execute_job(instance, FIRST_PARTITION, TODAY - 1, retention_days=2)


def test_base_snapshot_of_changes_output_is_retained(project, db, monkeypatch):
    def write_settings(**settings):
        collections = {"orders": {"outputs": ["changes"], **settings}, "other": {}}
        attributes = project.build_export(name="shop", source={"database": db.name}, collections=collections)[1]
        project.write_pipelines(("MongoDatabaseExport", attributes))

    db.other.insert_one({})
    write_settings()
    for age_days in (6, 5, 4):
        with monkeypatch.context() as patcher:
            patcher.setattr(DailyPartition, "get_today", lambda timezone="UTC", age_days=age_days: TODAY - age_days)
            patcher.setattr(DailyPartition, "is_closed", False)
            project.run_pipelines()
    db.orders.insert_one({"n": 2})
    write_settings(retention_days=1)
    project.run_pipelines()
    assert project.list_file_ages("shop/orders/raw") == [0, 4]
    assert project.list_file_ages("shop/other/raw") == [0, 4, 5, 6]

    project.run_pipelines("--select", "shop/orders/changes")
    changes = pq.read_table(project.output_directory / f"shop/orders/changes/dt={TODAY}/orders.parquet")
    assert changes.select(["_op", "n"]).to_pylist() == [{"_op": "insert", "n": 2}]


def test_report_window_extends_retention_and_inputs_of_pending_report_are_retained(project, db):
    window_report = project.build_report("window", source="daily/collection", window_days=3)
    project.write_pipelines(project.build_report("daily"), window_report)
    project.run_pipelines(*HISTORY_OPTIONS, "--select", "daily")
    project.run_pipelines("--from", FIRST_PARTITION, "--to", TODAY - 3, "--select", "window")
    project.write_pipelines(project.build_report("daily", retention_days=1), window_report)

    output = project.run_pipelines("--select", "daily")
    assert f"The partitions from {TODAY - 4} are retained until window/collection {TODAY - 2} is built" in output
    assert project.list_collection_ages("daily") == project.list_file_ages("daily/csv") == [1, 2, 3, 4]

    run_catch_up_tick(project.file, "window")
    assert db[f"window_{(TODAY - 2).date:%Y%m%d}"].find_one()["n"] == 3
    assert "Warning" not in project.run_pipelines(*HISTORY_OPTIONS, "--missing")
    assert project.list_collection_ages("daily") == [1, 2, 3]
    assert len(db["_xfer_manifests"].distinct("name", {"name": {"$regex": "^daily"}})) == 3

    # This run also makes earlier report partitions stale, but their inputs are deleted, so they are not due.
    project.run_pipelines("--day", TODAY - 3, "--select", "daily")
    assert project.read_unhealthy_ranges() == {
        (f"window/{stage}", "stale", (TODAY - 1).key, (TODAY - 1).key) for stage in ("collection", "csv")
    }
    project.run_pipelines(*HISTORY_OPTIONS, "--missing")
    assert project.list_collection_ages("window") == [1, 2, 3, 4, 5, 6]

    project.write_pipelines(project.build_report("daily", retention_days=1))  # a file without the downstream report
    project.run_pipelines()
    assert project.list_collection_ages("daily") == [1, 2, 3]


def test_import_skips_expired_backups_and_preserves_unmanaged_collections(project, db, tmp_path):
    for partition in (TODAY - 4).get_range(TODAY - 1):
        entities = [sample_backups.encode_entity(sample_backups.Key(("Row", 1)), {"n": 1})]
        files = sample_backups.build_managed_export({"Row": entities}, partition.start + timedelta(hours=1))
        sample_backups.write_files(parse_location(str(tmp_path / "in" / partition.key)), files)
    settings = {
        "name": "rows",
        "start_date": FIRST_PARTITION.key,
        "source": str(tmp_path / "in"),
        "destination": {"database": db.name},
    }
    project.write_pipelines(("DatastoreImport", settings))
    project.run_pipelines("--day", TODAY - 4)
    db[f"rows_{FIRST_PARTITION.date:%Y%m%d}"].insert_one({"owner": "another program"})
    report = project.build_report("window", source="rows/entities", window_days=2, retention_days=1)
    definitions = build_definitions(
        *load_pipelines(project.write_pipelines(("DatastoreImport", settings | {"retention_days": 1}), report))
    )

    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance, definitions=definitions)
        requests = definitions.resolve_sensor_def("rows_backups").evaluate_tick(context).run_requests
        assert compute_ages_in_days(request.partition_key for request in requests) == [1, 2]
        for request in requests:
            job = definitions.resolve_job_def("rows_job")
            job.execute_in_process(instance=instance, partition_key=request.partition_key, tags=request.tags)
    assert project.list_collection_ages("rows") == [1, 2, 6]
    assert project.list_collection_ages("window") == [1]
    assert project.read_unhealthy_ranges() == set()


def test_load_expires_only_its_rejects(project, db, tmp_path):
    for partition in (TODAY - 3).get_range(TODAY - 1):
        (tmp_path / f"{partition}.csv").write_text(f"n\n{partition.date.toordinal()}\ninvalid\n")
    settings = {
        "name": "rows",
        "start_date": FIRST_PARTITION.key,
        "source": {"path": f"{tmp_path}/{{day}}.csv"},
        "destination": {"database": db.name, "collection": "rows"},
        "columns": [{"name": "n", "type": "int"}],
        "error_limit": {"records": 1},
        "retention_days": 1,
    }
    project.write_pipelines(("MongoLoad", settings))
    assert "never loaded rows. Set `rejects`" in project.run_pipelines(exit_code=1)
    project.write_pipelines(("MongoLoad", settings | {"rejects": str(project.output_directory)}))
    project.run_pipelines("--from", TODAY - 3, "--to", TODAY - 1)
    assert (db.rows.count_documents({}), project.list_file_ages("rows/rejects")) == (3, [1])
    assert project.read_unhealthy_ranges() == set()
