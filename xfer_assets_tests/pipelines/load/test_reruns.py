"""Reruns that would lose or duplicate rows, several pipelines with one target, and partition states."""

from datetime import UTC, datetime

import dagster as dg
import pytest
from bson import ObjectId

from xfer_assets import build_definitions, load_pipelines
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.load import sensor
from xfer_assets.pipelines.load.state import LoadStateStore
from xfer_assets.pipelines.load.target import LoadTarget
from xfer_assets_tests.pipelines.load.conftest import NEXT_PARTITION_KEY, PARTITION_KEY, build_typed_columns

FORCE_ARGUMENTS = ("--day", PARTITION_KEY, "--force")
PARTITION = DailyPartition.from_key(PARTITION_KEY)


def create_partition_rules(harness, **settings):
    [pipeline] = load_pipelines(harness.write_pipeline_file(**settings))
    return pipeline.get_partition_rules("collection"), pipeline


def find_source_change(harness, partition=PARTITION, **settings):
    rules, pipeline = create_partition_rules(harness, **settings)
    store = LoadStateStore(pipeline.create_target().create_state_backend(), pipeline.name)
    return rules.find_source_change(partition, store.get_write_result(partition))


def load_rows_with_keys(harness, run_xfer, pipeline_name, partition_key, keys, *options):
    path = harness.directory / pipeline_name / f"{partition_key}.csv"
    path.parent.mkdir(exist_ok=True)
    path.write_text("_id,v\n" + "".join(f"{key},{pipeline_name} {partition_key}\n" for key in keys))
    pipeline_file = harness.write_pipeline_file(
        {"path": pipeline_name + "/{day}.csv"}, name=pipeline_name, write_mode="replace"
    )
    return run_xfer("run", pipeline_file, "--day", partition_key, *options)


@pytest.mark.parametrize(("content", "file_name"), [("", "a.json"), ("n\n", "a.csv"), ('{"n": \n', "a.ndjson")])
def test_source_without_rows_does_not_remove_stored_rows_without_force(run_load, content, file_name):
    settings = {
        "before": {"remove": {"day": {"$date": "{day}"}}},
        "error_limit": {"fraction": 1},
        "file_name": file_name,
    }
    run_load.collection.insert_one({"_id": 1})
    assert run_load(content, **settings) == [{"_id": 1}]  # the filter matches nothing
    run_load.collection.insert_one({"_id": 2, "day": PARTITION.start})
    assert "`before.remove` would delete the matching rows" in run_load.assert_run_fails(**settings)
    assert len(run_load.read_documents()) == 2
    assert run_load(arguments=FORCE_ARGUMENTS, **settings) == [{"_id": 1}]


@pytest.mark.parametrize(
    ("content", "settings", "obsolete_count", "expected"),
    [
        ("n\n1\n1\n3\n", {}, 1, ["1", "1", "3"]),
        ("n\n1\n2\n", {}, 1, ["1", "2"]),
        ("n\n1\n1\n2\n", {"columns": build_typed_columns(n="int")}, 3, [1, 1, 2]),
        ("n\n", {}, 3, []),
    ],
)
def test_changed_keyless_rows_are_rejected_and_replaced_with_force(
    run_load, content, settings, obsolete_count, expected
):
    run_load("n\n1\n1\n2\n")
    id_prefix = run_load.collection.find_one()["_id"].binary[:4]
    run_load.collection.insert_one({"_id": ObjectId(id_prefix + bytes(8)), "owner": "application"})
    assert f"{obsolete_count} of them no longer match" in run_load.assert_run_fails(content, **settings)
    assert len(run_load.read_documents()) == 4
    documents = run_load(arguments=FORCE_ARGUMENTS, **settings)
    documents.remove({"owner": "application"})
    assert sorted(document["n"] for document in documents) == expected


def test_keyless_rows_are_replaced_in_every_hash_bucket(run_load, force_small_shards):
    run_load("n\n" + "".join(f"{index % 500}\n" for index in range(900)), speed={"workers": 1})
    content = "n\n" + "".join(f"{index}\n" for index in range(250, 750))
    documents = run_load(content, arguments=FORCE_ARGUMENTS, speed={"workers": 1})
    assert sorted(int(document["n"]) for document in documents) == list(range(250, 750))


def test_forced_older_partition_marks_later_partitions_stale(run_load, monkeypatch):
    monkeypatch.setattr(sensor, "FILE_STABILITY_SECONDS", 0)
    partition_keys = [(PARTITION + offset).key for offset in range(3)]
    for partition_key in partition_keys:
        run_load.write_source_file(f"_id,v\n1,{partition_key}\n", partition_key=partition_key)
    arguments = ("--from", partition_keys[0], "--to", partition_keys[2], "--missing")
    run_load(arguments=arguments, write_mode="replace")
    definitions = build_definitions(*load_pipelines(run_load.write_pipeline_file(write_mode="replace")))

    def evaluate_tick(cursor):
        context = dg.build_sensor_context(dg.DagsterInstance.ephemeral(), cursor, definitions=definitions)
        return definitions.resolve_sensor_def("members_new_files").evaluate_tick(context)

    idle_tick = evaluate_tick(None)
    assert not idle_tick.run_requests
    assert run_load(arguments=FORCE_ARGUMENTS, write_mode="replace") == [{"_id": "1", "v": partition_keys[0]}]
    assert f"older partition {partition_keys[0]}" in find_source_change(run_load, PARTITION + 2, write_mode="replace")
    [request] = evaluate_tick(idle_tick.cursor).run_requests
    assert {partition_keys[1], partition_keys[2]} <= set(request.tags.values())
    assert run_load(arguments=arguments, write_mode="replace") == [{"_id": "1", "v": partition_keys[2]}]
    assert not evaluate_tick(idle_tick.cursor).run_requests


@pytest.mark.parametrize("sample_size", [1024, 1])
def test_older_partition_of_second_pipeline_loads_only_if_keys_differ(run_load, run_xfer, monkeypatch, sample_size):
    monkeypatch.setattr(LoadTarget, "key_sample_size", sample_size)
    assert load_rows_with_keys(run_load, run_xfer, "first", "2024-03-05", range(50)).exit_code == 0
    for partition_key in (PARTITION_KEY, NEXT_PARTITION_KEY):
        assert load_rows_with_keys(run_load, run_xfer, "second", partition_key, ["x", "y"]).exit_code == 0
    assert "up to 2024-03-02" in load_rows_with_keys(run_load, run_xfer, "second", PARTITION_KEY, ["x"]).output
    assert "by the pipeline 'first'" in load_rows_with_keys(run_load, run_xfer, "third", PARTITION_KEY, [7]).output
    assert run_load.collection.find_one("7")["v"] == "first 2024-03-05"
    assert load_rows_with_keys(run_load, run_xfer, "third", PARTITION_KEY, [7], "--force").exit_code == 0
    settings = {"source": {"path": "first/{day}.csv"}, "name": "first", "write_mode": "replace"}
    assert "older partition" in find_source_change(run_load, PARTITION + 4, **settings)


def test_partition_is_stale_after_file_or_column_type_changes(run_load):
    path = run_load.write_source_file("a,b\n1,2\n")
    run_load(columns=build_typed_columns(a="int"))
    assert find_source_change(run_load, columns=build_typed_columns(a="int", b="int")) is None
    assert "'a' was int, and is now long" in find_source_change(run_load, columns=build_typed_columns(a="long"))
    path.write_text("a,b\n1,22\n")
    assert find_source_change(run_load, columns=build_typed_columns(a="int")) == "its files have changed"
    path.unlink()
    assert find_source_change(run_load, columns=build_typed_columns(a="long")) is None


@pytest.mark.parametrize(("before", "expected"), [(None, [True, True, False]), ("drop", [False, True, False])])
def test_partition_is_due_only_with_files(run_load, before, expected):
    for partition_key in (PARTITION_KEY, NEXT_PARTITION_KEY):
        run_load.write_source_file("n\n1\n", partition_key=partition_key)
    rules, _ = create_partition_rules(run_load, before=before)
    assert [rules.is_due(PARTITION + offset) for offset in range(3)] == expected


def test_unchanged_undated_file_is_not_due_again_on_next_day(run_load, monkeypatch):
    path, today = run_load.write_source_file("n\n1\n"), DailyPartition.get_today()
    run_load(source={"path": str(path)}, arguments=("--day", today))
    monkeypatch.setattr(DailyPartition, "get_today", lambda timezone="UTC": today + 1)
    assert not create_partition_rules(run_load, source={"path": str(path)})[0].is_due(today + 1)
    path.write_text("n\n22\n")
    assert create_partition_rules(run_load, source={"path": str(path)})[0].is_due(today + 1)


def test_collection_source_reports_undated_and_late_documents(run_load, db):
    timestamp = datetime(2024, 3, 1, 5, tzinfo=UTC)
    db.source.insert_many([{"_id": 1, "at": timestamp}, {"_id": 2, "at": "2024-03-01"}])
    source = {"database": db.name, "collection": "source", "date_field": "at"}
    assert len(run_load(source=source)) == 1
    assert "all_documents_dated" in run_load.output
    assert find_source_change(run_load, source=source) is None
    db.source.insert_one({"_id": 3, "at": timestamp})
    assert len(run_load(source=source, arguments=("--day", PARTITION_KEY, "--missing"))) == 2
    db.source.delete_one({"_id": 1})
    assert find_source_change(run_load, source=source) == "the source's document count was 2, and is now 1"
    assert find_source_change(run_load, source=source, before={"remove": {"at": {"$date": "{day}"}}}) is None
