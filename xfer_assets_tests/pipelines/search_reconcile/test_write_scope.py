"""A repair neither exposes additional fields in the index nor erases indexed fields."""

import pytest
import urllib3

from xfer_assets_tests.pipelines.search_reconcile.conftest import SELECT_REPAIR, UNRESTRICTED_REPAIR


def read_rejection_reasons(catalog):
    return {row["id"]: row["reason"] for row in catalog.read_rows("repair") if row["outcome"] == "rejected"}


def test_feed_excluded_items_fail_repair_without_item_filter(catalog):
    products = {f"PRODUCT#{item_index}": {"sku": f"PRODUCT#{item_index}", "n": 1} for item_index in range(10)}
    users = [{"sku": f"USER#{item_index}", "password_hash": "x"} for item_index in range(5)]
    catalog.create_table_and_index().put_table_items(*products.values(), *users)
    del products["PRODUCT#0"]
    catalog.index_documents(products | {"USER#0": {"sku": "USER#0"}})
    assert "5 are missing and 1 is stale, which exceeds max_write_share" in catalog.assert_run_fails(repair=True)
    assert catalog.get_document("PRODUCT#0") is None
    assert "matches none of the 15 items" in catalog.assert_run_fails(item_filter={"sku": "product#*"})
    for compare in ("keys", "document"):  # the second creation follows a deletion, whose version the index retains
        catalog.assert_run_succeeds(
            repair=True, delete_orphans=True, compare=compare, item_filter={"sku": ["PRODUCT#*", "x"], "n": 1}
        )
        assert catalog.read_repair_outcomes() == {"PRODUCT#0": "indexed", "USER#0": "kept"}
        assert catalog.send_request("DELETE", "/_doc/PRODUCT%230")["result"] == "deleted"


@pytest.mark.parametrize("compare", ["document", "keys"])
def test_item_of_unindexed_type_is_rejected_below_max_write_share(catalog, compare):
    catalog.create_table_and_index().seed_table_and_index(30)
    catalog.put_table_items({"sku": "USER#1", "n": 1}, {"sku": "ann", "password_hash": "x"}, {"sku": "new", "n": 1})
    catalog.assert_run_succeeds(repair=True, compare=compare)
    reasons = read_rejection_reasons(catalog)
    assert "key prefix 'USER#'" in reasons["USER#1"]
    assert "attribute 'password_hash'" in reasons["ann"]
    assert [catalog.get_document(sku) for sku in ("USER#1", "ann", "new")] == [None, None, {"sku": "new", "n": 1}]


@pytest.mark.parametrize("compare", ["document", ["name"], "keys"])
def test_fields_absent_from_the_index_are_not_written(catalog, compare):
    public_fields = {"name": "new", "profile": {"city": "Oslo"}, "cards": [{"brand": "visa"}]}
    private_fields = {"ssn": "1", "profile": {"city": "Oslo", "born": 1990}, "cards": [{"brand": "visa", "pan": "4"}]}
    catalog.create_table_and_index()
    catalog.put_table_items(*({"sku": f"s{item_index}", **public_fields, **private_fields} for item_index in range(20)))
    catalog.index_documents({f"s{item_index}": public_fields for item_index in range(2, 20)})
    catalog.index_documents({"s1": public_fields | {"name": "old"}})
    catalog.assert_run_succeeds(repair=True, compare=compare)
    assert catalog.get_document("s0") == catalog.get_document("s2") == public_fields
    assert catalog.get_document("s1") == public_fields | {"name": "old" if compare == "keys" else "new"}


def test_listed_fields_are_written_and_ignored_fields_are_not(catalog):
    catalog.create_table_and_index().put_table_items(
        *({"sku": sku, "email": "a@b.c", "profile": {"city": "Oslo", "born": 1990}} for sku in "ab")
    )
    catalog.index_documents({"a": {"sku": "a", "email": "hashed"}})
    settings = {"repair": True, "max_write_share": 1, "ignore_fields": ["email", "profile.born"]}
    catalog.assert_run_succeeds(repair_fields=["profile.city"], **settings)
    assert catalog.get_document("a") == {"sku": "a", "email": "hashed", "profile": {"city": "Oslo"}}
    assert catalog.get_document("b") == {"sku": "b", "profile": {"city": "Oslo"}}
    assert "0 missing, 0 stale" in catalog.assert_run_succeeds(**settings)


def test_feed_converted_values_are_not_overwritten(catalog):
    catalog.create_table_and_index().put_table_items(*({"sku": sku, "email": "a@b.c"} for sku in "abc"))
    catalog.index_documents({sku: {"sku": sku, "email": "hashed"} for sku in "abc"})
    assert "exceeds max_write_share" in catalog.assert_run_fails(repair=True)
    assert catalog.get_document("a")["email"] == "hashed"


def test_empty_index_is_populated_only_with_listed_fields(catalog):
    catalog.create_table_and_index().put_table_items({"sku": "a", "ssn": "1"})
    assert "list the fields in repair_fields" in catalog.assert_run_fails(repair=True, max_write_share=1)
    catalog.assert_run_succeeds(*SELECT_REPAIR, repair=True, max_write_share=1, repair_fields=["sku"])
    assert catalog.get_document("a") == {"sku": "a"}


def test_feed_added_nested_fields_are_preserved(catalog):
    item = {"n": 1, "address": {"city": "Oslo"}, "stops": [{"city": "Rome"}]}
    enriched_fields = {"n": 1, "address": {"city": "Oslo", "geo": [1, 2]}, "stops": [{"city": "Rome", "geo": [3, 4]}]}
    catalog.create_table_and_index().put_table_items(
        *({"sku": sku, **item} for sku in "abc"), {"sku": "d", "address": {"unit": 1}}
    )
    changes = {"a": {"address": {"city": "Bonn", "unit": 2, "geo": [1, 2]}}, "b": {"stops": [{"geo": [5]}]}, "c": {}}
    catalog.index_documents({sku: {"sku": sku, **enriched_fields, **change} for sku, change in changes.items()})
    catalog.assert_run_succeeds(repair=True, max_write_share=1)
    assert catalog.read_repair_outcomes() == {"a": "indexed", "b": "rejected", "c": "kept", "d": "indexed"}
    assert catalog.get_document("a") == {"sku": "a", **enriched_fields}
    assert catalog.get_document("b")["stops"] == [{"geo": [5]}]


@pytest.mark.parametrize("source_mapping", [{"excludes": ["body"]}, {"includes": ["sku", "n"]}])
def test_document_with_fields_outside_source_is_not_replaced(catalog, source_mapping):
    catalog.create_table_and_index(mappings={"_source": source_mapping, "properties": {"body": {"type": "text"}}})
    catalog.put_table_items({"sku": "a", "n": 1}, {"sku": "b", "n": 1})
    catalog.index_documents({"a": {"sku": "a", "n": 0, "body": "searchable"}})
    catalog.assert_run_succeeds(repair=True, max_write_share=1)
    assert catalog.read_repair_outcomes() == {"a": "rejected", "b": "indexed"}
    assert catalog.send_request("GET", "/_count?q=body:searchable")["count"] == 1


def test_listed_field_outside_source_is_rewritten_from_item(catalog):
    catalog.create_table_and_index(
        mappings={"_source": {"excludes": ["body"]}, "properties": {"body": {"type": "text"}}}
    )
    catalog.put_table_items({"sku": "a", "n": 1, "body": "new"})
    catalog.index_documents({"a": {"sku": "a", "n": 0, "body": "old"}})
    catalog.assert_run_succeeds(repair=True, max_write_share=1, repair_fields=["body"])
    assert catalog.send_request("GET", "/_count?q=body:new")["count"] == 1


@pytest.mark.parametrize(("exclude_vectors_setting", "outcome"), [("true", "rejected"), ("false", "indexed")])
def test_document_with_elasticsearch_vectors_outside_source_is_not_replaced(
    catalog, intercept_requests, exclude_vectors_setting, outcome
):
    catalog.create_table_and_index().put_table_items({"sku": "a", "n": 1})
    catalog.index_documents({"a": {"sku": "a", "n": 0}})
    responses = {
        "_mapping": {"mappings": {"properties": {"ml": {"properties": {"embedding": {"type": "dense_vector"}}}}}},
        "_settings": {"settings": {}, "defaults": {"index.mapping.exclude_source_vectors": exclude_vectors_setting}},
    }

    def describe_elasticsearch_index(request):
        return (200, {catalog.name: responses[request.operation]}) if request.operation in responses else None

    intercept_requests("index", describe_elasticsearch_index)
    catalog.assert_run_succeeds(repair=True, max_write_share=1)
    assert catalog.read_repair_outcomes() == {"a": outcome}


def test_default_id_matches_data_prepper_format(catalog):
    item = {"user": "auth0|7", "path": "a\\b"}
    catalog.create_table_and_index({"user": "S", "path": "S"}).put_table_items(item)
    catalog.index_documents({"auth0|7|a\\b": item, "auth0\\|7|a\\b": item})
    catalog.assert_run_succeeds(repair=True, delete_orphans=True, max_orphan_share=1)
    assert catalog.read_repair_outcomes() == {"auth0\\|7|a\\b": "deleted"}


def test_feed_can_write_next_external_version_after_repair(catalog):
    skus = "stale", "missing", "deleted", "orphaned"
    catalog.create_table_and_index().put_table_items(*({"sku": sku, "n": 1} for sku in skus[:3]))
    for sku in ("stale", "orphaned"):
        catalog.send_request("PUT", f"/_doc/{sku}?version=5&version_type=external", {"sku": sku, "n": 0})
    catalog.send_request("DELETE", "/_doc/deleted?version=5&version_type=external")
    output = catalog.assert_run_succeeds(delete_orphans=True, max_orphan_share=1, **UNRESTRICTED_REPAIR)
    assert "3 indexed, 1 deleted" in output
    for sku in skus:
        version = 1 if sku == "missing" else 6
        catalog.send_request("PUT", f"/_doc/{sku}?version={version}&version_type=external", {"n": 2})
        assert catalog.get_document(sku) == {"n": 2}


def test_ingest_processor_failure_rejects_only_its_document(catalog, search_server):
    processors = [{"fail": {"if": "ctx.sku == 'm3'", "message": "no price"}}, {"drop": {"if": "ctx.sku == 'm4'"}}]
    pipeline_url = f"{search_server.env['OPENSEARCH_URL']}/_ingest/pipeline/{catalog.name}"
    assert urllib3.request("PUT", pipeline_url, json={"processors": processors}, timeout=60).status == 200
    catalog.create_table_and_index(default_pipeline=catalog.name).seed_table_and_index(1)
    catalog.put_table_items(*({"sku": f"m{item_index}"} for item_index in range(30)))
    assert "28 indexed" in catalog.assert_run_succeeds(repair=True, max_write_share=1)
    assert read_rejection_reasons(catalog) == {
        "m3": "fail_processor_exception: no price",
        "m4": "The index's ingest pipeline dropped the document",
    }
