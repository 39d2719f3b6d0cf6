"""The selection of documents that a repair writes, deletes or skips."""

from decimal import Decimal

import pytest

from xfer_assets_tests.pipelines.search_reconcile.conftest import SELECT_REPAIR, UNRESTRICTED_REPAIR

SELECT_COMPARISON = ("--select", "catalog/table_keys,catalog/index_keys,catalog/mismatches")
REPAIR_SETTINGS = {**UNRESTRICTED_REPAIR, "delete_orphans": True, "max_orphan_share": 1}
HIGH_PRECISION_NUMBER = Decimal("1234567890123456789.0123456789012345678")


def test_repair_preserves_number_precision_and_index_only_fields(catalog):
    item = {"sku": "a", "n": HIGH_PRECISION_NUMBER, "large_integer": 10**37 + 1, "raw": b"\xff", "tags": {"x"}}
    catalog.create_table_and_index().put_table_items(item, {"sku": "b", "sale": True})
    catalog.index_documents({"a": f'{{"sku": "a", "n": 1, "sale": true, "score": {HIGH_PRECISION_NUMBER}}}'})
    catalog.assert_run_succeeds(**UNRESTRICTED_REPAIR)
    assert catalog.get_document("a") == item | {"raw": "/w==", "tags": ["x"], "score": HIGH_PRECISION_NUMBER}


def test_repair_skips_rows_changed_after_scan(catalog):
    catalog.create_table_and_index().put_table_items(
        *({"sku": sku, "n": 1} for sku in ("deleted", "changed", "indexed"))
    )
    catalog.index_documents({sku: {"sku": sku} for sku in ("recreated", "removed")})
    catalog.assert_run_succeeds(*SELECT_COMPARISON, **REPAIR_SETTINGS)
    catalog.delete_table_item("deleted")
    catalog.put_table_items({"sku": "changed", "n": 2}, {"sku": "recreated"})
    catalog.index_documents({"indexed": {"sku": "indexed", "n": 1}})
    catalog.send_request("DELETE", "/_doc/removed")
    assert "4 superseded" in catalog.assert_run_succeeds(*SELECT_REPAIR, **REPAIR_SETTINGS)
    assert catalog.get_document("deleted") is None
    assert catalog.get_document("changed")["n"] == 2
    assert catalog.get_document("recreated")


def test_concurrent_index_write_supersedes_repair(catalog, intercept_requests):
    document_ids = ("missing", "stale", "orphaned")
    catalog.create_table_and_index().put_table_items({"sku": "missing", "n": 1}, {"sku": "stale", "n": 1})
    catalog.index_documents({"stale": {"n": 0}, "orphaned": {"n": 0}})

    def index_documents_before_bulk_request(request):
        if request.operation == "_bulk":
            catalog.index_documents({document_id: {"n": 2} for document_id in document_ids})

    intercept_requests("index", index_documents_before_bulk_request)
    catalog.assert_run_succeeds(**REPAIR_SETTINGS)
    assert catalog.read_repair_outcomes() == dict.fromkeys(document_ids, "superseded")
    assert [catalog.get_document(document_id) for document_id in document_ids] == [{"n": 2}] * 3


def test_orphans_are_deleted_only_if_enabled_and_within_max_orphan_share(catalog):
    catalog.create_table_and_index().seed_table_and_index(8)
    catalog.index_documents({"x": {}, "y": {}})
    catalog.assert_run_succeeds(**UNRESTRICTED_REPAIR)
    assert catalog.read_repair_outcomes() == {"x": "kept", "y": "kept"}
    output = catalog.assert_run_fails(*SELECT_REPAIR, repair=True, delete_orphans=True)
    assert "2 of the index's 10 documents are orphans" in output
    assert catalog.get_document("x") == {}
    catalog.assert_run_succeeds(*SELECT_REPAIR, repair=True, delete_orphans=True, max_orphan_share=0.2)
    assert catalog.get_document("x") is None


@pytest.mark.parametrize(
    ("template", "documents", "expected_outcomes"),
    [
        ("{a}#{b}", {"p#q#r": {}, "p#r": {}, "malformed": {}}, ["superseded", "deleted", "deleted"]),
        ("{a}", {"p#q": {}, "p": {}}, ["superseded", "deleted"]),
        ("{b}", {"r": {"a": "p#q"}, "s": {"a": "p"}, "t": {}}, ["superseded", "deleted", "rejected"]),
    ],
)
def test_orphan_is_looked_up_under_every_candidate_key(catalog, template, documents, expected_outcomes):
    catalog.create_table_and_index({"a": "S", "b": "S"}).index_documents(documents)
    catalog.assert_run_succeeds(*SELECT_COMPARISON, id=template, **REPAIR_SETTINGS)
    catalog.put_table_items({"a": "p#q", "b": "r"})
    catalog.assert_run_succeeds(*SELECT_REPAIR, id=template, **REPAIR_SETTINGS)
    assert catalog.read_repair_outcomes() == dict(zip(documents, expected_outcomes, strict=True))
    assert [catalog.get_document(document_id) is None for document_id in documents] == [
        outcome == "deleted" for outcome in expected_outcomes
    ]


def test_wrong_id_template_does_not_duplicate_documents(catalog):
    catalog.create_table_and_index().seed_table_and_index(100)
    assert "duplicate every item" in catalog.assert_run_fails(id="item-{sku}", repair=True)
    assert catalog.get_document("item-s1") is None


def test_mapping_errors_and_oversized_ids_are_rejected(catalog):
    max_length_id, oversized_id = "é" * 256, "é" * 256 + "x"
    catalog.create_table_and_index(mappings={"properties": {"n": {"type": "long"}}})
    catalog.put_table_items(
        {"sku": max_length_id, "n": 1}, {"sku": oversized_id, "n": 1}, {"sku": "invalid", "n": "not a number"}
    )
    output = catalog.assert_run_succeeds(**UNRESTRICTED_REPAIR)
    assert "no_rejects: 2 rejected" in output
    reasons = {row["id"]: row.get("reason") for row in catalog.read_rows("repair")}
    assert "failed to parse field [n]" in reasons["invalid"]
    assert "513 bytes" in reasons[oversized_id]
    assert catalog.get_document(max_length_id)


def test_bulk_requests_are_limited_by_size(catalog, intercept_requests):
    catalog.create_table_and_index().put_table_items(*({"sku": f"s{index}", "text": "x" * 3000} for index in range(9)))
    catalog.put_table_items({"sku": "oversized", "text": "x" * 30_000})
    too_large_response = 413, {"Message": "Request size exceeded"}
    requests = intercept_requests("index", lambda request: too_large_response if len(request.body) > 20_000 else None)
    assert "9 indexed" in catalog.assert_run_succeeds(bulk_megabytes=0.01, **UNRESTRICTED_REPAIR)
    assert [len(request.body) // 3000 for request in requests if request.operation == "_bulk"] == [10, 3, 3, 3]
    assert catalog.read_repair_outcomes()["oversized"] == "rejected"


def test_blocked_or_deleted_index_fails_repair(catalog):
    catalog.create_table_and_index(**{"blocks.write": True}).put_table_items({"sku": "a"})
    assert "cluster_block_exception" in catalog.assert_run_fails(**UNRESTRICTED_REPAIR)
    catalog.send_request("DELETE", "")
    assert f"Index '{catalog.name}' does not exist" in catalog.assert_run_fails(*SELECT_REPAIR, **UNRESTRICTED_REPAIR)
    assert catalog.send_request("GET", "")["status"] == 404


def test_index_with_custom_routing_is_not_repaired(catalog):
    catalog.create_table_and_index().put_table_items({"sku": "a", "n": 1})
    catalog.send_request("PUT", "/_doc/a?routing=1", {"sku": "a"})
    assert "custom routing, which a repair does not support" in catalog.assert_run_fails(**UNRESTRICTED_REPAIR)
    assert catalog.read_mismatches() == {"a": "stale"}
    for routing in "2345":
        catalog.send_request("PUT", f"/_doc/a?routing={routing}", {"sku": "a"})
    assert 'Several documents have the id "a"' in catalog.assert_run_fails()
