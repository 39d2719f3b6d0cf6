import json
import shutil
import signal
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest
from bson import json_util

from benchmarks import google_decoder
from xfer_assets.demo import sample_backups
from xfer_assets.demo.sample_backups import (
    Key,
    build_managed_export,
    encode_entity,
    encode_log,
)
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.formats.leveldb import BLOCK_BYTES
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.pipelines.datastore_import import entities
from xfer_assets.pipelines.datastore_import.catalog import extract_date
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.imports import (
    NOON_UTC,
    PARTITION_KEY,
    build_compressed_value,
    build_entities,
    build_legacy_backup,
)
from xfer_assets_tests.support.polling import wait_until
from xfer_assets_tests.support.states import read_unhealthy_ranges, run_catch_up_tick

ONE_HOUR_LATER = NOON_UTC + timedelta(hours=1)
CORPUS_EXPORT_NAMES = ["ds-nomulus", "dsemu-story", "emu-codelab", "emu-faker", "emu-quickstart"]
CORPUS_EXPORT_NAMES += ["emu-tools-ui", "fs-swapi", "legacy-sromku"]


@pytest.fixture
def write_backup(tmp_path):
    return lambda directory, files: sample_backups.write_files(parse_location(str(tmp_path / "in" / directory)), files)


@pytest.fixture
def run_import(db, write_pipeline_file, run_xfer):
    """Return a function that imports `partition_key` and returns the output of `xfer run`."""

    def run_import(partition_key=PARTITION_KEY, *options, expect_success=True, **overrides):
        settings = {"name": "t", "source": "in", "destination": {"database": db.name}}
        cli_result = run_xfer(
            "run", write_pipeline_file(("DatastoreImport", settings | overrides)), "--day", partition_key, *options
        )
        assert (cli_result.exit_code == 0) == expect_success, cli_result.output
        assert "Traceback" not in cli_result.output
        return cli_result.output

    return run_import


def count_documents_by_kind_and_value(db, field="v", collection="t_20240301"):
    return Counter((document["_kind"], document.get(field)) for document in db[collection].find())


def flatten_document(document, prefix=""):
    """Return `document` with nested fields as dotted names, the form in which Google's decoder emits some."""
    flat_fields = {}
    for field_name, field_value in document.items():
        is_nested = isinstance(field_value, dict) and field_value
        flat_fields |= (
            flatten_document(field_value, f"{prefix}{field_name}.") if is_nested else {prefix + field_name: field_value}
        )
    return flat_fields


@pytest.mark.parametrize("export_name", CORPUS_EXPORT_NAMES)
def test_real_export_matches_google_decoder(export_name, corpus_directory, run_import, db, tmp_path):
    expected = json.loads((corpus_directory / "datastore/expected.json").read_text())
    assert sorted(expected) == CORPUS_EXPORT_NAMES
    shutil.copytree(corpus_directory / "datastore" / export_name, tmp_path / "in" / PARTITION_KEY)
    run_import()
    documents = list(db.t_20240301.find())
    assert len(documents) == expected[export_name]["entities"]
    assert Counter(document["_kind"] for document in documents) == expected[export_name]["kinds"]
    lines = subprocess.check_output(google_decoder.build_command("dump", tmp_path / "in")).splitlines()
    json_options = json_util.CANONICAL_JSON_OPTIONS
    actual_documents = [json.loads(json_util.dumps(document, json_options=json_options)) for document in documents]
    expected_documents = map(json.loads, lines)
    assert {document["_id"]: flatten_document(document) for document in actual_documents} == {
        document["_id"]: flatten_document(document) for document in expected_documents
    }


@pytest.mark.parametrize(
    ("export_name", "partition_key"),
    [("legacy-sromku", "2016-02-07"), ("fs-swapi", "2021-03-12"), ("dsemu-story", "2021-11-28")],
)
def test_real_export_in_undated_directory_is_partitioned_by_start_time(
    export_name, partition_key, corpus_directory, run_import
):
    source = str(corpus_directory / "datastore" / export_name)
    assert "ok 1 day" in run_import(partition_key, source=source, start_date="2016-01-01")


@pytest.mark.parametrize("build_backup", [build_managed_export, build_legacy_backup])
def test_import_reads_from_s3_and_gcs(build_backup, run_import, db, s3, gs):
    sample_backups.write_files(
        parse_location(s3) / PARTITION_KEY, build_backup({"A": build_entities("A", 3)}, NOON_UTC)
    )
    gs.put({f"any/{path}": content for path, content in build_backup({"B": build_entities("B")}, NOON_UTC).items()})
    run_import(source=[s3, gs.url])
    assert count_documents_by_kind_and_value(db) == {("A", None): 3, ("B", None): 2}


def test_one_shard_is_read_by_multiple_workers(write_backup, run_import, db, force_worker_pool, monkeypatch):
    monkeypatch.setattr(entities, "SPLIT_BYTES", 4 * BLOCK_BYTES)
    records = [encode_entity(Key(("A", index)), {"v": "x" * (index % 9000 or 200_000)}) for index in range(1, 300)]
    records += build_entities("B", 20_003) + build_entities("C", 1, v="x" * 300_000)
    write_backup(PARTITION_KEY, build_managed_export({"__all__": records}, NOON_UTC, shard_count=1))
    run_import(speed={"workers": 2})
    assert Counter(document["_kind"] for document in db.t_20240301.find()) == {"A": 299, "B": 20_003, "C": 1}


def flip_bit(content):
    return content[:500] + bytes([content[500] ^ 4]) + content[501:]


VALID_RECORDS = build_entities("A", 20, v="new")
RECORD_BYTES = len(VALID_RECORDS[0]) + 7


@pytest.mark.parametrize("build_backup", [build_managed_export, build_legacy_backup])
@pytest.mark.parametrize(
    ("corrupt_shard", "message"),
    [
        (flip_bit, f"output-0 is corrupt at offset {500 // RECORD_BYTES * RECORD_BYTES}: a record's checksum"),
        (
            lambda content: content[: 3 * RECORD_BYTES + 20],
            f"output-0 is corrupt at offset {3 * RECORD_BYTES}: the file",
        ),
        (
            lambda content: encode_log([VALID_RECORDS[0], b"\x0f"]),
            f"output-0 is corrupt at offset {RECORD_BYTES}: a record",
        ),
        (lambda content: None, "output-0 is missing"),
    ],
)
def test_corrupt_shard_fails_run_and_preserves_previous_partition(
    build_backup, corrupt_shard, message, write_backup, run_import, db, tmp_path
):
    write_backup(PARTITION_KEY, build_backup({"A": build_entities("A", v="old")}, NOON_UTC))
    run_import()
    shutil.rmtree(tmp_path / "in")
    files = build_backup({"A": VALID_RECORDS}, NOON_UTC)
    shard_path = next(iter(files))
    files[shard_path] = corrupt_shard(files[shard_path])
    write_backup(PARTITION_KEY, {path: content for path, content in files.items() if content is not None})
    assert message in run_import(expect_success=False)
    assert count_documents_by_kind_and_value(db) == {("A", "old"): 2}
    assert sorted(db.list_collection_names()) == ["_xfer_manifests", "t_20240301"]


def test_truncation_at_record_boundary_fails_row_count_check(write_backup, run_import):
    files = build_managed_export({"A": VALID_RECORDS}, NOON_UTC, shard_count=1)
    shard_path = next(iter(files))
    write_backup(PARTITION_KEY, files | {shard_path: files[shard_path][: 3 * RECORD_BYTES]})
    output = run_import(expect_success=False)
    assert "Entity count mismatch in " in output
    assert f"expected 20, read 3 (output-0 ends at offset {3 * RECORD_BYTES})" in output


@pytest.mark.parametrize("build_backup", [build_managed_export, build_legacy_backup])
def test_corrupt_metadata_fails_run(build_backup, write_backup, run_import):
    files = build_backup({"A": VALID_RECORDS}, NOON_UTC)
    root_metadata_path = next(path for path in files if "/" not in path)
    write_backup(PARTITION_KEY, files | {root_metadata_path: files[root_metadata_path][:-5]})
    assert f"{root_metadata_path} is corrupt at offset" in run_import(expect_success=False)


def test_killed_run_preserves_previous_partition_and_rerun_drops_staging(
    write_backup, run_import, db, write_pipeline_file
):
    write_backup(PARTITION_KEY, build_managed_export({"A": build_entities("A", v="old")}, NOON_UTC))
    run_import()
    write_backup(PARTITION_KEY, build_managed_export({"A": build_entities("A", 3000, v="new")}, NOON_UTC))
    settings = {"name": "t", "source": "in", "destination": {"database": db.name}}
    pipeline_file = write_pipeline_file(("DatastoreImport", settings | {"speed": {"records_per_second": 100}}))
    command = [sys.executable, "-m", "xfer_assets", "run", pipeline_file, "--day", PARTITION_KEY]

    def has_staged_documents():
        collection_names = db.list_collection_names(filter={"name": {"$regex": "staging"}})
        return any(db[collection_name].find_one() for collection_name in collection_names)

    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or has_staged_documents())
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and has_staged_documents()
    assert count_documents_by_kind_and_value(db) == {("A", "old"): 2}
    run_import()
    assert count_documents_by_kind_and_value(db) == {("A", "new"): 3000}
    assert sorted(db.list_collection_names()) == ["_xfer_manifests", "t_20240301"]


def test_duplicate_key_fails_run(write_backup, run_import):
    write_backup(PARTITION_KEY, build_managed_export({"A": VALID_RECORDS + VALID_RECORDS[:1]}, NOON_UTC))
    assert "duplicate _id values" in run_import(expect_success=False)


def test_only_listed_shards_are_read(write_backup, run_import, db):
    write_backup("", build_legacy_backup({"A": build_entities("A", v="first")}, NOON_UTC))
    write_backup("", build_legacy_backup({"A": build_entities("A", v="second")}, NOON_UTC + timedelta(1)))
    write_backup("", {"gae_mr_tmp/output-0": b"invalid", "output-0": b"invalid", "._x.backup_info": b"invalid"})
    assert "Warning" not in run_import()
    assert count_documents_by_kind_and_value(db) == {("A", "first"): 2}


def test_metadata_path_accepts_backslashes_and_rejects_traversal(write_backup, run_import, db):
    files = build_managed_export({"A": VALID_RECORDS}, NOON_UTC, shard_count=1)
    _, kind_metadata_path, root_metadata_path = files
    write_backup(
        PARTITION_KEY,
        files
        | {
            root_metadata_path: sample_backups.encode_overall_metadata([(kind_metadata_path.replace("/", "\\"), 20, 0)])
        },
    )
    run_import()
    write_backup(
        PARTITION_KEY,
        {kind_metadata_path: sample_backups.encode_export_metadata(NOON_UTC, "A", ["../../../other/output-0"])},
    )
    assert "is not a path inside the backup" in run_import(expect_success=False)


def test_shards_without_metadata_require_has_metadata_false(write_backup, run_import, db):
    write_backup(
        PARTITION_KEY,
        {
            "a/output-0": encode_log(build_entities("A")),
            "output-1": encode_log(build_entities("B")),
            "output.txt": b"invalid",
        },
    )
    assert "set `has_metadata: false`" in run_import(expect_success=False)
    run_import(has_metadata=False)
    assert count_documents_by_kind_and_value(db) == {("A", None): 2, ("B", None): 2}
    write_backup(PARTITION_KEY, {"job-1-output-0-attempt-1": encode_log(build_entities("C"))})
    assert "one attempt of a shard" in run_import(expect_success=False, has_metadata=False)


def test_export_without_overall_metadata_is_incomplete(write_backup, run_import, db):
    files = build_managed_export({"A": VALID_RECORDS}, NOON_UTC)
    files.popitem()
    write_backup(PARTITION_KEY, files)
    assert "The backup is incomplete" in run_import(expect_success=False)
    assert "other kinds may be missing" in run_import(source=f"in/{PARTITION_KEY}/all_namespaces/kind_A")


@pytest.mark.parametrize("has_mixed_kinds", [False, True])
def test_kinds_are_filtered_by_glob(has_mixed_kinds, write_backup, run_import, db):
    records_by_kind = {kind: build_entities(kind) for kind in ("Metrics_20240301_a", "Metrics_20240301_b", "User")}
    mixed_records = {"__all__": [record for records in records_by_kind.values() for record in records]}
    write_backup(PARTITION_KEY, build_managed_export(mixed_records if has_mixed_kinds else records_by_kind, NOON_UTC))
    output = run_import(kinds=["Metrics_20240301_*", "Usr"])
    assert "2 filtered" in output and "No kind matches 'Usr'. Did you mean 'User'?" in output
    assert "Did you mean 'User'?" in run_import(expect_success=False, kinds="user")
    assert {kind for kind, _ in count_documents_by_kind_and_value(db)} == {"Metrics_20240301_a", "Metrics_20240301_b"}


@pytest.mark.parametrize("mixed_versions", [(), ("old",), ("new",), ("old", "new")])
def test_each_kind_is_read_from_newest_complete_backup(mixed_versions, write_backup, run_import, db):
    for directory, version, kinds, started_at in [("b", "old", "AB", NOON_UTC), ("a", "new", "BC", ONE_HOUR_LATER)]:
        records_by_kind = {kind: build_entities(kind, 3 if version == "old" else 2, v=version) for kind in kinds}
        if version in mixed_versions:
            records_by_kind = {"__all__": [record for records in records_by_kind.values() for record in records]}
        write_backup(f"{PARTITION_KEY}-{directory}", build_managed_export(records_by_kind, started_at))
    incomplete_files = build_managed_export(
        {"A": build_entities("A", v="incomplete")}, ONE_HOUR_LATER + timedelta(hours=1)
    )
    write_backup(f"{PARTITION_KEY}-c", dict([*incomplete_files.items()][1:]))
    output = run_import()
    assert count_documents_by_kind_and_value(db) == {("A", "old"): 3, ("B", "new"): 2, ("C", "new"): 2}
    assert "3 superseded" in output and "Skipped" in output


def build_namespace_export(kind, namespaces, version, started_at, ids=(1, 2)):
    keys = [Key(("A", entity_id), namespace) for namespace in namespaces for entity_id in ids]
    return build_managed_export({kind: [encode_entity(key, {"v": version}) for key in keys]}, started_at)


@pytest.mark.parametrize("kind", ["A", "__all__"])
def test_export_of_one_namespace_supersedes_only_that_namespace(kind, write_backup, run_import, db):
    write_backup(f"{PARTITION_KEY}-a", build_namespace_export(kind, ["", "eu", "test"], "old", NOON_UTC))
    write_backup(f"{PARTITION_KEY}-b", build_namespace_export(kind, ["test"], "new", ONE_HOUR_LATER, ids=[1]))
    assert "2 superseded" in run_import()
    assert count_documents_by_kind_and_value(db) == {("A", "old"): 4, ("A", "new"): 1}


def test_sources_supersede_only_identical_copies(write_backup, run_import, db):
    for directory, ids in (("a", [1, 2]), ("copy", [1, 2]), ("b", [3, 4]), ("overlap", [2, 5])):
        write_backup(f"{directory}/{PARTITION_KEY}", build_namespace_export("A", [""], None, NOON_UTC, ids))
    assert "2 superseded" in run_import(source=["in/a", "in/copy", "in/b"])
    assert "duplicate _id values" in run_import(source=["in/a", "in/copy", "in/b", "in/overlap"], expect_success=False)
    assert sorted(db.t_20240301.distinct("_id")) == ["A/#1", "A/#2", "A/#3", "A/#4"]


def test_projects_in_one_source_do_not_supersede_each_other(write_backup, run_import, db, monkeypatch):
    write_backup(f"{PARTITION_KEY}-a", build_namespace_export("A", [""], None, NOON_UTC))
    monkeypatch.setattr(sample_backups, "_APP_ID", "s~other")
    write_backup(f"{PARTITION_KEY}-b", build_namespace_export("A", [""], None, ONE_HOUR_LATER, ids=[3]))
    run_import()
    assert db.t_20240301.count_documents({}) == 3


def test_rerun_after_backup_deletion_requires_allow_shrink(write_backup, run_import, db, tmp_path):
    write_backup(f"{PARTITION_KEY}-a", build_namespace_export("A", ["eu"], "old", NOON_UTC))
    run_import()
    shutil.rmtree(tmp_path / "in")
    write_backup(f"{PARTITION_KEY}-b", build_namespace_export("A", ["us"], "new", ONE_HOUR_LATER, ids=[1, 2, 3]))
    assert "would drop 2 of 2 stored entities, such as 'eu:A/#1'" in run_import(expect_success=False)
    assert count_documents_by_kind_and_value(db) == {("A", "old"): 2}
    run_import(PARTITION_KEY, "--allow-shrink")
    assert count_documents_by_kind_and_value(db) == {("A", "new"): 3}


def test_partition_state_reflects_backup_and_kinds_changes(write_backup, write_pipeline_file, run_xfer, db, tmp_path):
    partition = DailyPartition.get_today() - 2
    settings = {"name": "t", "start_date": (partition - 2).key, "source": "in", "destination": {"database": db.name}}
    pipeline_file = write_pipeline_file(("DatastoreImport", settings))
    files = build_managed_export({"A": VALID_RECORDS}, NOON_UTC, shard_count=1)
    write_backup((partition - 1).key, files | {next(iter(files)): b""})  # still uploading
    for expected_state, kind in (("missing", "A"), ("stale", "B")):
        write_backup(f"{partition}-{kind}", build_managed_export({kind: build_entities(kind)}, NOON_UTC))
        assert read_unhealthy_ranges(run_xfer, pipeline_file) == {
            ("t/entities", expected_state, partition.key, partition.key)
        }
        assert len(run_catch_up_tick(pipeline_file, "t").run_requests) == 1
    shutil.rmtree(tmp_path / "in" / f"{partition}-A")
    assert read_unhealthy_ranges(run_xfer, pipeline_file) == set()
    write_pipeline_file(("DatastoreImport", settings | {"kinds": "B"}))
    assert read_unhealthy_ranges(run_xfer, pipeline_file) == {("t/entities", "outdated", partition.key, partition.key)}
    assert '`kinds` was ["*"], and is now ["B"]' in run_xfer("run", pipeline_file, "--day", partition).output
    assert db[f"t_{partition.date:%Y%m%d}"].count_documents({}) == 4


def test_newer_full_export_supersedes_corrupt_export(write_backup, run_import, db):
    files = build_managed_export({"__all__": VALID_RECORDS}, NOON_UTC, shard_count=1)
    shard_path = next(iter(files))
    write_backup(f"{PARTITION_KEY}-a", files | {shard_path: flip_bit(files[shard_path])})
    write_backup(f"{PARTITION_KEY}-b", build_managed_export({"__all__": build_entities("A")}, ONE_HOUR_LATER))
    assert "Skipped an older backup" in run_import()
    assert count_documents_by_kind_and_value(db) == {("A", None): 2}


@pytest.mark.parametrize(
    ("directory_name", "expected"),
    [
        ("2024-03-01T23:37:39_65284", PARTITION_KEY),
        ("backup_2024_03_01", PARTITION_KEY),
        ("20240301", PARTITION_KEY),
        ("v2-20240301093000", PARTITION_KEY),
        ("2024-13-01", "None"),
        ("120240301", "None"),
        ("2024030155", "None"),
    ],
)
def test_extract_date_parses_only_valid_dates(directory_name, expected):
    assert str(extract_date(directory_name)) == expected


def test_directory_date_takes_precedence_and_start_time_uses_timezone(write_backup, run_import, db):
    write_backup("2024_03_05", build_managed_export({"A": build_entities("A")}, NOON_UTC))
    write_backup("prod/nightly", build_managed_export({"B": build_entities("B")}, NOON_UTC))
    assert "The nearest backup dates are 2024-03-02, 2024-03-05" in run_import(
        expect_success=False, timezone="Etc/GMT-13"
    )
    run_import("2024-03-02", timezone="Etc/GMT-13")
    assert count_documents_by_kind_and_value(db, collection="t_20240302") == {("B", None): 2}


def test_undated_or_missing_backup_is_reported(write_backup, run_import):
    write_backup("seed", build_managed_export({"A": build_entities("A")}, NOON_UTC.replace(year=1970)))
    assert "move it into a directory named after its date" in run_import(expect_success=False)
    assert f"No backup exists for partition {PARTITION_KEY}" in run_import(expect_success=False, source="misspelled")


def test_value_conversions_are_reported_and_write_result_is_stored(write_backup, run_import, db, tmp_path):
    properties = {"at": NOON_UTC + timedelta(microseconds=1), "$x": 1, "z": build_compressed_value(bytes(9 << 20))}
    write_backup(
        PARTITION_KEY, build_managed_export({"A": build_entities("A", 3, **properties)}, NOON_UTC, shard_count=1)
    )
    assert "3 timestamps cut to milliseconds, 3 properties renamed)" in run_import()
    assert db.t_20240301.count_documents({"at": NOON_UTC, "_$x": 1}) == 3
    (pipeline,) = load_pipelines(tmp_path / "pipelines.yaml")
    write_result = pipeline.get_collection_io_manager("entities", {}).get_write_result(
        DailyPartition.from_key(PARTITION_KEY)
    )
    assert (write_result.expected_row_count, write_result.metadata["kinds"]) == (3, {"A": 3})


def test_documented_example_succeeds(s3, db, run_xfer, tmp_path):
    example_yaml = extract_code_blocks("docs/datastore-import.md")[0].replace("s3://backups/tracking", s3)
    example_yaml = example_yaml.replace("reporting", db.name).replace("2026-12-01", PARTITION_KEY)
    (pipeline_file := tmp_path / "tracking.yaml").write_text(example_yaml)
    sample_backups.write_files(
        parse_location(s3) / PARTITION_KEY,
        build_managed_export({"Purchase": build_entities("Purchase"), "B": build_entities("B")}, NOON_UTC),
    )
    assert run_xfer("run", pipeline_file, "--day", PARTITION_KEY).exit_code == 0
    assert count_documents_by_kind_and_value(db, collection="tracking_20240301") == {("Purchase", None): 2}
    assert "_kind_1_At_-1" in db.tracking_20240301.index_information()
