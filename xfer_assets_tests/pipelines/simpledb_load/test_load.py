import json
import random
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from xfer_assets.formats.sortable import decode, encode
from xfer_assets.pipelines.load import file_source
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.polling import wait_until
from xfer_assets_tests.support.simpledb import read_domain_items

PARTITION_KEY, DOC_PATH = "2024-03-01", "docs/simpledb-load.md"
COLUMNS = [{"name": "id"}, {"name": "votes", "type": "int"}, {"name": "tags", "type": "array", "splitter": " "}]


@pytest.fixture
def write_load_files(sdb, write_pipeline_file, tmp_path):
    def write_files(content, partition_key=PARTITION_KEY, **settings):
        (tmp_path / f"{partition_key}.txt").write_text(content)
        defaults = {"name": "videos", "source": {"path": "{day}.txt"}, "columns": COLUMNS}
        defaults |= {"item_name": "id", "domain": sdb.domain}
        return write_pipeline_file(("SimpleDbLoad", defaults | settings))

    return write_files


@pytest.fixture
def run_load(write_load_files, run_xfer):
    return lambda content, partition_key=PARTITION_KEY, **settings: run_xfer(
        "run", write_load_files(content, partition_key, **settings), "--day", partition_key
    )


def build_csv_and_items(row_count):
    rows = [(f"é{index}", index - 50, [f"a&{index}", "b=+"]) for index in range(row_count)]
    content = "id,votes,tags\n" + "".join(f"{item_name},{votes},{' '.join(tags)}\n" for item_name, votes, tags in rows)
    return content, {item_name: {"votes": [encode(votes)], "tags": tags} for item_name, votes, tags in rows}


def test_all_items_are_written_when_ten_percent_of_requests_are_throttled(
    run_load, sdb, force_worker_pool, monkeypatch
):
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", 20_000)
    monkeypatch.setattr(file_source, "SOURCE_BYTES_PER_SHARD", 20_000)
    content, expected = build_csv_and_items(3000)
    sdb.configure_faults(throttle_probability=0.1)
    cli_result = run_load(content, speed={"workers": 2})
    assert cli_result.exit_code == 0, cli_result.output
    assert sdb.configure_faults()["ServiceUnavailable"] > 5
    assert read_domain_items(sdb) == expected


def test_reload_removes_previous_values(run_load, sdb):
    run_load("id,votes,tags\na,1,x y z\nb,2,x\nc,3,x\n")
    assert run_load("id,votes,tags\na,5,y w\nb,,x\nc,3,\n").exit_code == 0
    assert read_domain_items(sdb) == {
        "a": {"votes": [encode(5)], "tags": ["w", "y"]},
        "b": {"tags": ["x"]},
        "c": {"votes": [encode(3)]},
    }


def test_last_row_replaces_whole_item_for_duplicate_name(run_load, sdb):
    cli_result = run_load("id,votes,tags\na,1,x\nb,2,x\na,3,\n")
    assert "2 rows" in cli_result.output and "1 superseded" in cli_result.output
    assert read_domain_items(sdb)["a"] == {"votes": [encode(3)]}


def test_encoded_columns_sort_in_value_order(run_load, sdb):
    rng = random.Random(1)
    generators = {
        "long": lambda: rng.randint(-(10 ** rng.randint(0, 18)), 10 ** rng.randint(0, 18)),
        "double": lambda: rng.uniform(-1, 1) * 10 ** rng.randint(-30, 30),
        "decimal": lambda: Decimal(rng.randint(-(10**9), 10**9)).scaleb(rng.randint(-12, 14)),
        "date": lambda: datetime.fromtimestamp(rng.randint(-(10**10), 10**11), UTC),
    }
    rows = [[row_index, *(generate_value() for generate_value in generators.values())] for row_index in range(200)]
    content = "".join(",".join(map(str, row)) + "\n" for row in [["id", *generators], *rows])
    cli_result = run_load(
        content, columns=[{"name": "id"}, *({"name": type_name, "type": type_name} for type_name in generators)]
    )
    assert cli_result.exit_code == 0, cli_result.output
    for index, type_name in enumerate(generators, 1):
        items = read_domain_items(sdb, clauses=f" where `{type_name}` is not null order by `{type_name}`")
        assert [decode(item[type_name][0], type_name) for item in items.values()] == sorted(row[index] for row in rows)


def test_oversized_value_aborts_load_or_counts_as_reject(run_load, sdb, tmp_path):
    content = f"id,votes,tags\na,1,x\nb,2,{'y' * 1025}\n"
    cli_result = run_load(content)
    assert cli_result.exit_code == 1
    assert "line 3, column tags: The value is 1,025 bytes" in cli_result.output
    assert sdb.domain not in sdb.list_domains().get("DomainNames", [])

    assert run_load(content, error_limit={"records": 1}, rejects="rejects").exit_code == 0
    assert list(read_domain_items(sdb)) == ["a"]
    [rejects_path] = (tmp_path / "rejects").rglob("*.ndjson")
    assert json.loads(rejects_path.read_text())["text"] == content.splitlines()[2]


def test_item_rejected_by_service_fails_partition(run_load, sdb):
    sdb.create_domain(DomainName=sdb.domain)
    max_attributes = [{"Name": "other", "Value": str(index)} for index in range(256)]
    sdb.put_attributes(DomainName=sdb.domain, ItemName="b", Attributes=max_attributes)
    cli_result = run_load("id,votes,tags\na,1,x\nb,2,x\n")
    assert cli_result.exit_code == 1
    assert "line 3" in cli_result.output and "NumberItemAttributesExceeded" in cli_result.output


def test_older_partition_does_not_overwrite_newer_partition(run_load, sdb):
    run_load("id,votes,tags\na,2,\n", "2024-03-02")
    assert "force" in run_load("id,votes,tags\na,1,\n").output
    assert read_domain_items(sdb) == {"a": {"votes": [encode(2)]}}


def test_json_source_requires_no_columns(run_load, sdb):
    assert run_load('{"id": 7, "n": 1.5, "o": {"a": 1}}\n', columns=[]).exit_code == 0
    assert read_domain_items(sdb) == {"7": {"n": [encode(1.5)], "o": ['{"a":1}']}}


def test_rerun_completes_killed_load(write_load_files, run_xfer, sdb):
    content, expected = build_csv_and_items(1500)
    pipeline_file = write_load_files(content, speed={"records_per_second": 300})
    sdb.create_domain(DomainName=sdb.domain)
    with subprocess.Popen(
        [sys.executable, "-m", "xfer_assets", "run", pipeline_file, "--day", PARTITION_KEY]
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or read_domain_items(sdb))
        finally:
            process.kill()
    assert 0 < len(read_domain_items(sdb)) < 1500
    assert run_xfer("run", write_load_files(content), "--day", PARTITION_KEY).exit_code == 0
    assert read_domain_items(sdb) == expected


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"domain": "a`b"}, "3 to 255"),
        ({"domain": "xfer_loads"}, "another name"),
        ({"item_name": "ID"}, "Did you mean 'id'"),
        ({"item_name": "tags"}, "scalar values"),
        ({"columns": COLUMNS[:1]}, "needs an attribute"),
    ],
)
def test_invalid_setting_is_rejected_with_reason(run_load, settings, expected_message):
    assert expected_message in run_load("", **settings).output


def test_documented_example_runs(sdb, run_xfer, tmp_path):
    (tmp_path / "videos").mkdir()
    (tmp_path / f"videos/{PARTITION_KEY}.txt").write_text(extract_code_blocks(DOC_PATH, "text")[0])
    (pipeline_file := tmp_path / "videos.yaml").write_text(
        extract_code_blocks(DOC_PATH)[0].replace("2026-12-01", PARTITION_KEY)
    )
    assert run_xfer("run", pipeline_file, "--day", PARTITION_KEY).exit_code == 0
    assert read_domain_items(sdb, "videos")["a1B2c3"] == {
        "votes": ["10000000000000000120"],
        "date": ["2026-12-01T08:00:00.000Z"],
        "author": ["ana"],
    }
    exec(extract_code_blocks(DOC_PATH, "python")[0], {})
