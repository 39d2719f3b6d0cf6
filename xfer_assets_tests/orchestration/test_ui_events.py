"""The events that the Dagster UI shows: check results per partition, previews and error messages."""

import warnings
from datetime import timedelta

import dagster as dg
import pytest
from bson import ObjectId

from xfer_assets import DatastoreImport, MongoExport, MongoLoad, MongoReport, SearchReconcile, build_definitions
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.instance import open_instance
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

FIRST_PARTITION, SECOND_PARTITION, THIRD_PARTITION = (
    DailyPartition.from_key(PARTITION_KEY) + offset for offset in range(3)
)
RANGE_TAGS = {RANGE_START_TAG: FIRST_PARTITION.key, RANGE_END_TAG: THIRD_PARTITION.key}


@pytest.fixture
def export(db, tmp_path):
    return ExportHarness(db, tmp_path / "out")


@pytest.fixture
def load_attributes(db, tmp_path):
    """A load whose first partition has a rejected row, whose second has none, and whose third exceeds `error_limit`."""
    for partition, csv_text in (
        (FIRST_PARTITION, "n\n1\n![x](y)\n"),
        (SECOND_PARTITION, "n\n2\n"),
        (THIRD_PARTITION, "n\nx\ny\n"),
    ):
        (tmp_path / f"{partition}.csv").write_text(csv_text)
    return {
        "name": "numbers",
        "start_date": FIRST_PARTITION.key,
        "source": {"path": f"{tmp_path}/{{day}}.csv"},
        "columns": [{"name": "n", "type": "int"}],
        "destination": {"database": db.name, "collection": "numbers"},
        "error_limit": {"records": 1},
    }


def get_check_states(instance, definitions, asset_name, check_name):
    """Return the status of each partition, from the state that the UI's partition bar shows."""
    check_key = dg.AssetCheckKey(dg.AssetKey.from_user_string(asset_name), check_name)
    partitions_def = definitions.resolve_assets_def(check_key.asset_key).partitions_def
    state = instance.event_log_storage.get_asset_check_state([(check_key, partitions_def)])[check_key]
    return {key: status.value for status, subset in state.subsets.items() for key in subset.value.get_partition_keys()}


def get_metadata(run_result, step_name):
    return run_result.asset_materializations_for_node(step_name)[0].metadata


def get_preview_rows(metadata):
    return [record.data for record in metadata["preview"].records]


def get_column_types(metadata):
    return {column.name: column.type for column in metadata["dagster/column_schema"].value.columns}


def test_passing_partition_preserves_the_warning_of_another_partition(export, db):
    db.orders.insert_many({"_id": offset, "at": NOON_UTC + timedelta(offset)} for offset in range(3))
    db.orders.insert_one({"_id": "ambiguous", "at": SECOND_PARTITION.start, "payload": {"$date": 1}})
    with (
        warnings.catch_warnings(action="error", category=dg.PreviewWarning),
        dg.DagsterInstance.ephemeral() as instance,
    ):
        definitions = export.create_definitions()
        job = definitions.resolve_job_def("orders_job")
        run_result = job.execute_in_process(instance=instance, tags=RANGE_TAGS)
        job.execute_in_process(instance=instance, partition_key=THIRD_PARTITION.key)
        states = get_check_states(instance, definitions, "orders/ndjson", "no_ambiguous_keys")
        assert states == {
            FIRST_PARTITION.key: "SUCCEEDED",
            SECOND_PARTITION.key: "FAILED",
            THIRD_PARTITION.key: "SUCCEEDED",
        }
        assert get_check_states(instance, definitions, "orders/raw", "counts_agree") == dict.fromkeys(
            states, "SUCCEEDED"
        )
    [failed_check] = [check for check in run_result.get_asset_check_evaluations() if not check.passed]
    assert failed_check.description == '1 document has a field named like a type wrapper, such as _id `"ambiguous"`.'


def test_failed_partition_preserves_the_check_results_of_committed_partitions(load_attributes):
    definitions = build_definitions(MongoLoad(**load_attributes))
    with dg.DagsterInstance.ephemeral() as instance:
        job = definitions.resolve_job_def("numbers_job")
        assert not job.execute_in_process(instance=instance, tags=RANGE_TAGS, raise_on_error=False).success
        states = get_check_states(instance, definitions, "numbers/collection", "no_rejects")
    assert states == {
        FIRST_PARTITION.key: "FAILED",
        SECOND_PARTITION.key: "SUCCEEDED",
        THIRD_PARTITION.key: "EXECUTION_FAILED",
    }


def test_command_prints_each_warning_with_its_partition_even_after_a_failure(
    load_attributes, write_pipeline_file, run_xfer
):
    pipeline_file = write_pipeline_file(("MongoLoad", load_attributes))
    for last_partition, exit_code in ((SECOND_PARTITION, 0), (THIRD_PARTITION, 1)):
        command_result = run_xfer("run", pipeline_file, "--from", FIRST_PARTITION, "--to", last_partition, "--force")
        [warning] = [line for line in command_result.output.splitlines() if line.startswith("Warning")]
        assert (
            command_result.exit_code == exit_code
            and f"numbers/collection: {FIRST_PARTITION}: no_rejects: 1 rejected" in warning
        )
        assert "![x] (y)" in warning  # not a Markdown image


def test_schema_drift_is_reported_by_the_partition_that_causes_it(export, db):
    db.orders.insert_many(
        {"at": NOON_UTC + timedelta(offset), **({"note": "x"} if offset else {})} for offset in range(3)
    )
    export.run_job(outputs=["parquet"]).run_job(FIRST_PARTITION.key, THIRD_PARTITION.key, outputs=["parquet"])
    failed_checks = [check for check in export.result.get_asset_check_evaluations() if not check.passed]
    assert [(check.partition, check.description) for check in failed_checks] == [
        (SECOND_PARTITION.key, "New columns: `note`.")
    ]


def test_warnings_name_one_document_by_its_id(export, db, monkeypatch):
    db.orders.insert_many([{"_id": 1, "at": NOON_UTC}, {"_id": 2, "at": NOON_UTC}, {"_id": "a`b"}])
    export.run_job()
    db.orders.delete_one({"_id": 2})
    export.run_job()
    assert [
        export.get_check_evaluation(check_name).description
        for check_name in ("no_retained_documents", "all_documents_dated")
    ] == [
        "Retained 1 document that the source no longer has, such as _id `2`.",
        "1 document has no date in 'at', such as _id `\"a\\u0060b\"`.",
    ]
    monkeypatch.setenv("XFER_MASK_KEY", "k" * 32)
    export.run_job(SECOND_PARTITION.key, mask={"_id": "hash"})
    assert export.get_check_evaluation("all_documents_dated").description == "1 document has no date in 'at'."


def test_export_previews_are_masked_truncated_and_not_stored(export, db, tmp_path):
    first_id, markup_text = ObjectId(), "<b>![x](http://127.0.0.1/)</b>"
    document = {"at": NOON_UTC, "card": "4111-secret", "text": markup_text, "long": "x" * 5000, "nested": {"n": 1}}
    db.orders.insert_one({"_id": first_id, **document})
    db.orders.insert_many({**document, "text": None, **{f"f{index}": 0 for index in range(20)}} for _ in range(150))
    export.run_job(outputs=["ndjson", "parquet"], mask={"card": "drop"})
    expected_row = {"_id": str(first_id), "at": "2024-03-01T12:00:00.000Z", "text": markup_text, "nested": '{"n":1}'}
    for stage in ("raw", "ndjson", "parquet"):
        metadata = get_metadata(export.result, f"orders__{stage}")
        rows = get_preview_rows(metadata)
        assert (len(rows), len(rows[0]), rows[0]["long"]) == (5, 13, "x" * 80 + "…")
        assert expected_row.items() <= rows[0].items() and "secret" not in repr(metadata)
        assert get_column_types(metadata)["text"] == ("string" if stage == "parquet" else "string | null")
    manifests = [path.read_text() for path in tmp_path.rglob("_manifest-*.json")]
    assert len(manifests) == 3 and not any('"preview"' in manifest or markup_text in manifest for manifest in manifests)
    assert export.create_definitions().resolve_asset_graph().get(dg.AssetKey(["orders", "raw"])).kinds == {
        "file",
        "bson",
    }


def test_changes_preview_starts_with_the_operation(export, db):
    db.orders.insert_one({"_id": 1, **{f"f{index}": 0 for index in range(20)}})
    export.run_job(DailyPartition.get_today().key, source={"date_field": None}, outputs=["changes"])
    [row] = get_preview_rows(get_metadata(export.result, "orders__changes"))
    assert list(row.items())[:2] == [("_op", "insert"), ("_id", "1")]
    metadata = get_metadata(export.result, "orders__changes")
    assert [metadata[metadata_key].value for metadata_key in ("inserts", "updates", "deletes")] == [1, 0, 0]
    assert "every document is an insert" in metadata["note"].value
    assert {"made_from", "source_settings"}.isdisjoint(metadata)


def test_expired_partition_no_longer_fails_a_check(export, db):
    yesterday = DailyPartition.get_today() - 1
    expired_partition, settings = yesterday - 2, {"start_date": (yesterday - 2).key}
    db.orders.insert_one({"at": expired_partition.start, "payload": {"$date": 1}})
    with dg.DagsterInstance.ephemeral() as instance:
        for partition, retention_days, expected in ((expired_partition, None, "FAILED"), (yesterday, 1, "SUCCEEDED")):
            definitions = export.create_definitions(retention_days=retention_days, **settings)
            definitions.resolve_job_def("orders_job").execute_in_process(instance=instance, partition_key=partition.key)
            assert (
                get_check_states(instance, definitions, "orders/ndjson", "no_ambiguous_keys")[expired_partition.key]
                == expected
            )


def test_report_preview_contains_the_rows_of_the_aggregation(db, tmp_path):
    db.orders.insert_one({"at": NOON_UTC, "country": "Deutschland"})
    report = MongoReport(
        name="revenue",
        start_date=FIRST_PARTITION.key,
        source={"database": db.name, "collection": "orders", "date_field": "at"},
        database=db.name,
        pipeline=[{"$project": {"_id": 0, "at": 0}}],
        destination=str(tmp_path),
    )
    with open_instance() as instance:
        job = build_definitions(report).resolve_job_def("revenue_job")
        run_result = job.execute_in_process(instance=instance, partition_key=FIRST_PARTITION.key)
    for step_name in ("revenue__collection", "revenue__csv"):
        metadata = get_metadata(run_result, step_name)
        assert (get_preview_rows(metadata), get_column_types(metadata)) == (
            [{"country": "Deutschland"}],
            {"country": "string"},
        )
    assert "Deutschland" not in next(tmp_path.rglob("_manifest-*.json")).read_text()


def create_example_pipeline(component_class, tmp_path, **settings):
    attributes = component_class.build_example_attributes("daily") | {"start_date": FIRST_PARTITION.key}
    if isinstance(attributes["destination"], str):
        attributes["destination"] = str(tmp_path)
    return component_class(**attributes | settings)


def assert_asset_fails(pipelines, asset_name, message, partition_key=FIRST_PARTITION.key):
    job = build_definitions(*pipelines).resolve_job_def("daily_job")
    selection = asset_name and [dg.AssetKey.from_user_string(asset_name)]
    with open_instance() as instance, pytest.raises(dg.Failure, match=message):
        job.execute_in_process(instance=instance, partition_key=partition_key, asset_selection=selection)


@pytest.mark.parametrize("component_class", [MongoExport, MongoReport, DatastoreImport, MongoLoad, SearchReconcile])
def test_run_without_partition_fails_with_instructions(component_class, tmp_path):
    assert_asset_fails(
        [create_example_pipeline(component_class, tmp_path)], None, "has no partition.*select a day", None
    )


def test_missing_upstream_error_names_the_asset(db, tmp_path):
    export = create_example_pipeline(MongoExport, tmp_path)
    assert_asset_fails(
        [export],
        "daily/ndjson",
        f"daily/ndjson, {FIRST_PARTITION}: .* Materialize daily/raw for {FIRST_PARTITION} first",
    )
    entities = create_example_pipeline(DatastoreImport, tmp_path, destination={"database": db.name})
    report = create_example_pipeline(MongoReport, tmp_path, name="report", source="daily/entities", database=db.name)
    assert_asset_fails(
        [entities, report], "report/collection", f"Materialize daily/entities for {FIRST_PARTITION} first"
    )


def test_missing_input_error_includes_upload_hint(db, tmp_path):
    (tmp_path / f"{SECOND_PARTITION}.csv").write_text("n\n1\n")
    load = create_example_pipeline(MongoLoad, tmp_path, source={"path": f"{tmp_path}/{{day}}.csv"})
    assert_asset_fails(
        [load], None, rf"daily/files, {FIRST_PARTITION}: No file matches \S+ Upload the partition's files and rerun"
    )
    entities = create_example_pipeline(
        DatastoreImport, tmp_path, source=str(tmp_path), destination={"database": db.name}
    )
    assert_asset_fails(
        [entities], None, f"daily/entities, {FIRST_PARTITION}: No backup .* upload the partition's backup and rerun"
    )


def test_changed_filter_error_names_the_launchpad_config(export, db):
    db.orders.insert_one({"at": NOON_UTC, "n": 1})
    export.run_job()
    export.assert_run_fails("--allow-shrink .* `allow_shrink: true` in the launchpad", source={"filter": {"n": 1}})
