"""Mismatch reporting, on real OpenSearch and PostgreSQL, with moto for DynamoDB."""

import json
from base64 import b64encode
from decimal import Decimal

import dagster as dg
import pytest
import yaml

from xfer_assets.demo.scenarios.catalog import SCENARIO
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.pipelines.search_reconcile import scan
from xfer_assets.stores import aws, dynamodb
from xfer_assets.stores.sql import KeyFile, postgres, redshift
from xfer_assets_tests.support.docs import extract_code_blocks

DOC_PATH = "docs/search-reconcile.md"
REPAIR_SETTINGS = {"repair": True, "delete_orphans": True, "max_orphan_share": 0.5, "max_write_share": 0.5}
SPECIAL_STRINGS = ["ü弁当😀", 'a"b', "a\\b", "a\tb\n", "nul\0", "blank ", "blank", "a'%_", "\\.", "\x01"]


def build_binary_key(item_index):
    return bytes([255, 0, item_index])


KEY_CASES = {  # the key schema, the id template, and a function from an item's index to its key and id
    "string": (
        {"k": "S"},
        None,
        lambda index: ({"k": (key_value := f"{index // 10}{SPECIAL_STRINGS[index % 10]}")}, key_value),
    ),
    "number": ({"k": "N"}, None, lambda index: ({"k": Decimal(f"{index + 1}E+30")}, f"{index + 1}{'0' * 30}")),
    "composite": (
        {"name": "S", "date": "N"},
        "{name}#{date}",
        lambda index: ({"name": f"é#{index % 7}", "date": Decimal(f"{index}.50")}, f"é#{index % 7}#{index}.5"),
    ),
    "binary": (
        {"k": "S", "data": "B"},
        None,
        lambda index: (
            {"k": "a|b", "data": build_binary_key(index)},
            f"a|b|{b64encode(build_binary_key(index)).decode()}",
        ),
    ),
}


def seed_mismatches(catalog, key_type):
    """Seed 60 ids of `key_type`, 9 per mismatch type. Return the expected mismatches and the id template."""
    schema, template, build_key_and_id = KEY_CASES[key_type]
    catalog.create_table_and_index(schema)
    expected_mismatches, items, documents = {}, [], {}
    for item_index in range(60):
        key, document_id = build_key_and_id(item_index)
        mismatch_type = {0: "missing", 1: "stale", 2: "orphaned"}.get(item_index % 7)
        if mismatch_type:
            expected_mismatches[document_id] = mismatch_type
        if mismatch_type != "orphaned":
            items.append({**key, "n": item_index})
        if mismatch_type != "missing":
            key_fields_json = ", ".join(f'"{field}": {encode_json(key_value)}' for field, key_value in key.items())
            documents[document_id] = f'{{"n": {item_index + (mismatch_type == "stale")}, {key_fields_json}}}'
    catalog.put_table_items(*items)
    catalog.index_documents(documents)
    return expected_mismatches, template


def encode_json(value):
    if isinstance(value, Decimal):
        return str(value)
    return json.dumps(b64encode(value).decode() if isinstance(value, bytes) else value)


@pytest.mark.parametrize("key_type", KEY_CASES)
def test_seeded_mismatches_are_reported_exactly_and_repaired(catalog, key_type, monkeypatch):
    monkeypatch.setattr(scan, "MAX_PAGE_ROWS", 7)
    expected_mismatches, template = seed_mismatches(catalog, key_type)
    # The rate limit shortens the scan pages, so that each key type is used as a pagination key.
    output = catalog.assert_run_succeeds(id=template, speed={"records_per_second": 1e5}, **REPAIR_SETTINGS)
    assert catalog.read_mismatches() == expected_mismatches
    assert "no_drift: 9 missing, 9 stale, 9 orphaned, of 60 ids" in output
    assert "18 indexed, 9 deleted" in output
    assert "Warning" not in catalog.assert_run_succeeds(id=template)
    assert catalog.read_mismatches() == {}


def test_workers_write_segments_and_slices_to_s3(catalog, s3, force_worker_pool, run_xfer, monkeypatch):
    monkeypatch.setattr(dynamodb, "PROBE_ITEM_COUNT", 10)
    catalog.destination = s3
    expected_mismatches, template = seed_mismatches(catalog, "composite")
    catalog.assert_run_succeeds(id=template, speed={"workers": 2}, **REPAIR_SETTINGS)
    assert catalog.get_write_result("table_keys").metadata["segments"] == 4
    assert catalog.get_write_result("index_keys").metadata["slices"] == 3
    assert catalog.read_mismatches() == expected_mismatches
    assert run_xfer("verify", f"{s3}/catalog").output.count(" ok ") == 4
    assert catalog.assert_run_succeeds("--missing", id=template, **REPAIR_SETTINGS).count("nothing to do") == 4


def test_postgres_engine_reports_same_mismatches(catalog, warehouse_env):
    expected_mismatches, _ = seed_mismatches(catalog, "string")
    catalog.put_table_items({"k": "set", "n": {1, 2}}, {"k": "list", "n": [1, 2]})
    catalog.index_documents({document_id: {"k": document_id, "n": [2, 1]} for document_id in ("set", "list")})
    catalog.assert_run_succeeds(warehouse={"engine": "postgres"})
    assert catalog.read_mismatches() == expected_mismatches | {"list": "stale"}


def test_redshift_engine_copies_from_s3_and_runs_same_sql(catalog, warehouse_env, s3, monkeypatch):
    """PostgreSQL runs every statement except COPY."""
    copy_statements = []

    def execute_statement(self, statement):
        if not statement.startswith("COPY"):
            return postgres.PostgresSession.execute(self, statement)
        copy_statements.append(statement)
        table_name = statement.split()[1]
        shards = catalog.find_partition(table_name).create_shards()
        chunks = (chunk for shard in shards for chunk in shard.iter_decompressed_blocks())
        # PostgreSQL reads only `chunks`; the URL is asserted in the recorded statement.
        return postgres.PostgresSession.copy_keys(self, table_name, KeyFile(location=None, chunks=chunks))

    monkeypatch.setattr(redshift.RedshiftSession, "execute", execute_statement)
    call_operation = aws.call_operation

    def override_bucket_region(client, operation, subject, **arguments):
        response = call_operation(client, operation, subject, **arguments)
        if operation == "head_bucket":
            response["ResponseMetadata"]["HTTPHeaders"]["x-amz-bucket-region"] = "eu-north-1"
        return response

    monkeypatch.setattr(aws, "call_operation", override_bucket_region)
    catalog.destination = f"{s3}/o'neil"
    expected_mismatches, _ = seed_mismatches(catalog, "number")
    catalog.assert_run_succeeds(warehouse={"engine": "redshift", "iam_role": "arn:aws:iam::1:role/r"})
    assert catalog.read_mismatches() == expected_mismatches
    assert copy_statements[0] == (
        f"COPY table_keys FROM '{s3}/o''neil/catalog/table_keys/dt={DailyPartition.get_today()}/catalog.ids.gz' "
        r"IAM_ROLE 'arn:aws:iam::1:role/r' REGION 'eu-north-1' DELIMITER '\t' GZIP COMPUPDATE OFF"
    )


def test_warehouse_authentication_error_is_reported_without_password(catalog, postgres_server, monkeypatch):
    catalog.create_table_and_index()
    url = f"postgresql://sandbox:wrong-secret@127.0.0.1:{postgres_server.port}/postgres"
    monkeypatch.setenv("WAREHOUSE_URL", url)
    output = catalog.assert_run_fails(warehouse={"engine": "postgres"})
    assert "password authentication failed" in output
    assert "wrong-secret" not in output


def test_equal_content_matches_regardless_of_serialization(catalog):
    digits = "1234567890123456789012345678901234567"
    cases = {  # the item's value, the document's JSON value, and whether they are equal
        "notation": (Decimal("1000"), "1.0e3", True),
        "high precision": (Decimal(f"0.{digits}8"), f"{digits}80E-39", True),
        "last digit": (Decimal(f"{digits}8"), f"{digits}9", False),
        "quoted": (1, '"1"', False),
        "boolean": (True, "1", False),
        "set": ({"a", "b", "c"}, '["c", "a", "b"]', True),
        "binary set": ({b"\0", b"\xff"}, '["/w==", "AA=="]', True),
        "list": (["a", "b"], '["b", "a"]', False),
        "set and list": ({"s": {1, 2}, "l": [2, 1]}, '{"l": [2, 1.0], "s": [2, 1]}', True),
        "null": (None, "null", True),
    }
    catalog.create_table_and_index().put_table_items(
        *({"sku": document_id, "v": item_value} for document_id, (item_value, _, _) in cases.items())
    )
    catalog.index_documents(
        {
            document_id: f'{{"v": {json_text}, "sku": "{document_id}"}}'
            for document_id, (_, json_text, _) in cases.items()
        }
    )
    catalog.assert_run_succeeds()
    assert catalog.read_mismatches() == {
        document_id: "stale" for document_id, (_, _, is_equal) in cases.items() if not is_equal
    }


def test_compare_setting_selects_compared_fields(catalog):
    catalog.create_table_and_index().put_table_items(
        *({"sku": sku, "price": 1, "note": "x"} for sku in "abcd"), {"sku": "e"}
    )
    changes = {"a": {"indexed_at": 1}, "b": {"price": 2}, "c": {"note": "y"}, "e": {}}
    catalog.index_documents(
        {key_value: {"sku": key_value, "price": 1, "note": "x", **change} for key_value, change in changes.items()}
    )
    for compare, stale_ids in (("document", "bce"), (["price"], "be"), ("keys", "")):
        catalog.assert_run_succeeds(compare=compare)
        assert catalog.read_mismatches() == {"d": "missing"} | dict.fromkeys(stale_ids, "stale")
        if compare == "document":
            assert catalog.get_write_result("index_keys").metadata["ignored_fields"] == ["indexed_at"]
    assert "Did you mean 'price'?" in catalog.assert_run_fails(compare=["Price"])
    assert "with `compare` 'keys', but it is now 'document'" in catalog.assert_run_fails(
        "--select", "catalog/mismatches"
    )


def test_report_without_repair_writes_no_documents_and_shows_samples(catalog, monkeypatch):
    previews, create_markdown = [], dg.MetadataValue.md
    monkeypatch.setattr(dg.MetadataValue, "md", lambda markdown: previews.append(markdown) or create_markdown(markdown))
    catalog.create_table_and_index().seed_table_and_index(9)
    catalog.put_table_items({"sku": "*new*"})
    assert "Warning" not in catalog.assert_run_succeeds(max_drift=0.1)
    assert catalog.get_document("*new*") is None
    assert catalog.find_partition("repair") is None
    expected_row = '{"kind":"missing","id":"*new*","key":{"sku":"*new*"}}'
    assert "preview" not in catalog.get_write_result("mismatches").metadata
    assert previews[-1] == f"**missing**\n\n    {expected_row}"


def test_id_template_collision_fails_run(catalog):
    catalog.create_table_and_index({"a": "S", "b": "S"}).put_table_items({"a": "x|y", "b": "z"}, {"a": "x", "b": "y|z"})
    output = catalog.assert_run_fails(repair=True)
    assert '["x","y|z"] and ["x|y","z"] to the same id, "x|y|z"' in output
    assert catalog.get_document("x|y|z") is None
    catalog.assert_run_succeeds(id="{a}#{b}")
    assert len(catalog.read_mismatches()) == 2
    assert "'c', which is not in the table's key" in catalog.assert_run_fails(id="{a}{c}")


def test_missing_table_or_index_fails_run(catalog):
    catalog.create_table_and_index()
    output = catalog.assert_run_fails(table=catalog.name + "s")
    assert f"Table '{catalog.name}s' does not exist in us-east-1. Did you mean" in output
    assert "Index 'nonexistent' does not exist" in catalog.assert_run_fails(index="nonexistent")
    assert "Index 'nonexistent*' does not exist" in catalog.assert_run_fails(index="nonexistent*")
    assert catalog.find_partition("table_keys") is None
    assert "0 missing, 0 stale, 0 orphaned" in catalog.assert_run_succeeds(**REPAIR_SETTINGS)


@pytest.mark.parametrize("search", [{}, {"sigv4": "aoss"}])
def test_page_size_is_limited_to_max_result_window(catalog, search):
    catalog.create_table_and_index(max_result_window=4).seed_table_and_index(10)
    catalog.put_table_items({"sku": "new"})
    catalog.assert_run_succeeds(search=search)
    assert catalog.read_mismatches() == {"new": "missing"}


def test_run_that_crosses_midnight_completes(catalog, intercept_requests, monkeypatch):
    catalog.create_table_and_index().seed_table_and_index(10)
    catalog.put_table_items({"sku": "new"})
    tomorrow = DailyPartition.get_today() + 1
    intercept_requests("table", lambda request: monkeypatch.setattr(DailyPartition, "get_today", lambda *_: tomorrow))
    assert "1 indexed" in catalog.assert_run_succeeds(repair=True)
    assert DailyPartition.get_today() == tomorrow


def test_past_partition_is_rejected(catalog):
    assert "Run today's partition" in catalog.assert_run_fails("--day", DailyPartition.get_today() - 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": {"sku": None}}, "within quotes"),
        ({"id": "sku"}, "in braces"),
        ({"compare": "price"}, "a list of fields"),
        ({"delete_orphans": True}, "requires `repair: true`"),
        ({"item_filter": {"sku": []}}, "Set 'sku' to a quoted string"),
        ({"repair_fields": ["a"], "ignore_fields": ["a.b"]}, "Remove one"),
        ({"warehouse": {"engine": "redshift"}}, "must be an s3:// URL"),
    ],
)
def test_invalid_setting_is_rejected_with_reason(catalog, settings, message):
    assert message in catalog.assert_run_fails(**settings)


def test_documented_examples_and_demo_report_expected_mismatches(catalog, s3, warehouse_env, run_xfer, tmp_path):
    SCENARIO.seed_data([])
    pipeline_files = [SCENARIO.definitions_path]
    for example_index, example_yaml in enumerate(extract_code_blocks(DOC_PATH)):
        pipeline_files.append(tmp_path / f"{example_index}.yaml")
        pipeline_files[-1].write_text(example_yaml)
        assert yaml.safe_load(example_yaml)["type"] == "xfer_assets.SearchReconcile"
    demo_output, *example_outputs = (
        run_xfer("run", pipeline_file, "--day", DailyPartition.get_today()).output for pipeline_file in pipeline_files
    )
    assert "30 missing, 22 stale, 7 orphaned" in demo_output
    assert example_outputs
    assert all("0 missing, 0 stale, 0 orphaned" in output and "Error" not in output for output in example_outputs)
