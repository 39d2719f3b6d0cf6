"""Tests of `xfer run --dry-run`."""

import json
import re

import pytest

from xfer_assets.formats import sortable
from xfer_assets_tests.pipelines.load.conftest import NEXT_PARTITION_KEY, PARTITION_KEY, build_typed_columns
from xfer_assets_tests.support.docs import extract_code_blocks

DRY_RUN_ARGUMENTS = ("--day", PARTITION_KEY, "--dry-run")


@pytest.fixture
def run_without_database(run_xfer, tmp_path, monkeypatch):
    """Return a function that runs the CLI with no MongoDB URI, and asserts that it creates no file."""

    def run_without_mongo_uri(*arguments, exit_code=0):
        (tmp_path / "home").mkdir(exist_ok=True)
        paths = set(tmp_path.rglob("*"))
        with monkeypatch.context() as patch:
            patch.delenv("MONGO_URI", raising=False)
            patch.setenv("DAGSTER_HOME", str(tmp_path / "home"))
            patch.chdir(tmp_path)
            cli_result = run_xfer("run", *arguments)
        assert cli_result.exit_code == exit_code, cli_result.output
        assert set(tmp_path.rglob("*")) == paths
        return cli_result.output

    return run_without_mongo_uri


@pytest.mark.parametrize(("write_mode", "rejected_count"), [("insert", 151), ("replace", 150)])
def test_dry_run_report_matches_real_load(
    run_load, run_without_database, force_small_shards, write_mode, rejected_count
):
    lines = [f"{index},{'x' if index % 4 == 1 else index}" for index in range(600)]
    run_load.write_source_file("\n".join(["_id,total", *lines, "0,7"]))
    settings = {"columns": build_typed_columns(_id="int", total="long"), "write_mode": write_mode}
    path = run_load.write_pipeline_file(error_limit={"records": rejected_count - 1}, **settings)
    assert "WOULD FAIL: 601 rows read, 450 valid" in run_without_database(path, *DRY_RUN_ARGUMENTS, exit_code=1)
    settings["error_limit"] = {"records": rejected_count}
    output = run_without_database(run_load.write_pipeline_file(**settings), *DRY_RUN_ARGUMENTS)

    documents, rejects = run_load(**settings), run_load.read_rejects()
    assert f"ok: 601 rows read, {len(documents)} valid, {len(rejects)} rejected" in output
    assert ("1 superseded" in output) == (write_mode == "replace")
    assert re.findall(r"Rejected: .*line (\d+), column (\w+): (.*)\n    (.*)", output) == [
        (str(reject["line"]), reject["column"], reject["reason"].rstrip(".") + ".", reject["text"])
        for reject in rejects[:100]
    ]
    assert f"{rejected_count - 100} more rejects not shown. All rejects by column: total 150" in output
    expected_ids = [0, 2, 3, 4, 6] if write_mode == "insert" else [2, 3, 4, 6, 7]
    assert re.findall(r"_id +int +(\d+)\n +total +long", output) == list(map(str, expected_ids))


def test_documented_example_prints_documented_output(run_without_database, tmp_path):
    (tmp_path / "members.yaml").write_text(extract_code_blocks("docs/mongo-load.md")[0])
    (tmp_path / "inbox/2026-12-01").mkdir(parents=True)
    (tmp_path / "inbox/2026-12-01/members.csv").write_text(extract_code_blocks("docs/mongo-load.md", "csv")[0])
    [example] = [block for block in extract_code_blocks("docs/mongo-load.md", "console") if "--dry-run" in block]
    command, _, expected = example.partition("\n")
    head, tail = expected.split("  ...\n")
    output = run_without_database(*command.split()[3:])
    assert output.startswith(head) and tail in output


def test_dry_run_of_job_file_skips_pre_sql(db, run_xfer, run_without_database, tmp_path):
    db.people.insert_one({"_id": "existing"})
    (tmp_path / "rows.csv").write_text("1\nx\x1b\n")
    writer = {"address": ["host.invalid:27017"], "dbName": db.name, "collectionName": "people"}
    writer |= {"column": [{"name": "card", "type": "long"}], "preSql": {"type": "drop"}}
    reader = {"name": "txtfilereader", "parameter": {"path": [str(tmp_path / "rows.csv")], "column": ["*"]}}
    content = {"reader": reader, "writer": {"name": "mongodbwriter", "parameter": writer}}
    path = tmp_path / "job.json"
    path.write_text(json.dumps({"job": {"setting": {"errorLimit": {"record": 1}}, "content": [content]}}))
    output = run_without_database(path, "--dry-run", "--rejects", tmp_path / "rejects")
    assert "card  long  1" in output and "    x\\x1b\n" in output and "1 valid, 1 rejected" in output
    assert f"a real run first deletes all documents of {db.name}.people" in output
    assert run_xfer("run", path, "--dry-run").output == output
    assert (db.list_collection_names(), list(db.people.find())) == (["people"], [{"_id": "existing"}])
    assert "not date-partitioned" in run_without_database(path, *DRY_RUN_ARGUMENTS, exit_code=1)


def test_collection_source_is_read_without_destination_uri(db, run_load):
    db.people.insert_many([{"age": "7"}, {"age": "invalid"}])
    cli_result = run_load.run_pipeline(
        arguments=["--dry-run"],
        source={"database": db.name, "collection": "people"},
        destination={"database": db.name, "collection": "members", "uri_env": "UNSET_URI"},
        columns=build_typed_columns(age="int"),
    )
    assert cli_result.exit_code == 1 and "age  int  7" in cli_result.output and '"age":"invalid"' in cli_result.output
    assert db.list_collection_names() == ["people"]


def test_simpledb_load_is_previewed_and_other_pipelines_are_skipped(
    run_without_database, write_pipeline_file, tmp_path
):
    (tmp_path / f"{PARTITION_KEY}.csv").write_text(f"id,votes,title\na,-4,ok\nb,1,{'x' * 1025}\n")
    load_attributes = {"name": "videos", "source": {"path": "{day}.csv"}, "domain": "videos", "item_name": "id"}
    load_attributes["columns"] = build_typed_columns(id="string", votes="int", title="string")
    export_attributes = {
        "name": "orders",
        "source": {"database": "shop", "collection": "orders"},
        "destination": "lake",
    }
    path = write_pipeline_file(("MongoExport", export_attributes), ("SimpleDbLoad", load_attributes))
    output = run_without_database(path, "--from", PARTITION_KEY, "--to", NEXT_PARTITION_KEY, "--dry-run", exit_code=1)
    assert "orders  skipped: MongoExport has no dry run" in output
    assert re.search(rf'id \(item name\) +string +"a"\n +votes +int +"{re.escape(sortable.encode_number(-4))}"', output)
    assert "line 3, column title: The value is 1,025 bytes" in output and "WOULD FAIL: 2 rows read" in output
    assert f"Error: videos, {NEXT_PARTITION_KEY}: No file matches" in output
    assert "no such pipeline is selected" in run_without_database(path, "--dry-run", "--select", "orders", exit_code=1)
    assert "--missing reads" in run_without_database(path, "--dry-run", "--missing", exit_code=2)
