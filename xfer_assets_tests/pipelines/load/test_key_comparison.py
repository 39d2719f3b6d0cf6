"""Tests of load keys that the server compares under a collation, or that have another type than the stored keys."""

import pytest
from bson import ObjectId

from xfer_assets_tests.pipelines.load.conftest import build_typed_columns


def create_case_insensitive_collection(run_load):
    run_load.collection.database.create_collection("members", collation={"locale": "en", "strength": 2})


@pytest.mark.parametrize("key", ["name", "_id"])
@pytest.mark.parametrize("write_mode", ["replace", "merge"])
def test_upsert_converges_under_collation(run_load, key, write_mode):
    create_case_insensitive_collection(run_load)
    for _ in range(2):
        documents = run_load(f"{key},rank\nann,1\nbob,2\nANN,3\n", write_mode=write_mode, key=[key])
        assert sorted((document[key].lower(), document["rank"]) for document in documents) == [
            ("ann", "3"),
            ("bob", "2"),
        ]


def test_last_row_wins_under_collation_across_spill_files(run_load, force_small_shards):
    create_case_insensitive_collection(run_load)
    rows = "".join(f"{name}{index},{name}\n" for name in ("key", "KEY") for index in range(150))
    documents = run_load(f"name,spelling\n{rows}", write_mode="replace", key=["name"])
    assert [document["spelling"] for document in documents] == ["KEY"] * 150


def test_insert_rejects_keys_equal_under_collation(run_load):
    create_case_insensitive_collection(run_load)
    run_load.collection.insert_one({"name": "Bob", "rank": "0"})
    for _ in range(2):
        documents = run_load("name,rank\nann,1\nbob,2\nANN,3\n", key=["name"], error_limit={"records": 2})
        assert [document["name"] for document in documents] == ["Bob", "ann"]


@pytest.mark.parametrize(
    ("key", "stored_value", "column_type", "write_mode", "expected_types"),
    [
        ("_id", 1, "string", "insert", ("string", "number")),
        ("code", 1, "string", "replace", ("string", "number")),
        ("code", "1", "int", "merge", ("number", "string")),
        ("_id", ObjectId(), "string", "replace", ("string", "objectId")),
    ],
)
def test_key_of_another_type_is_rejected(run_load, key, stored_value, column_type, write_mode, expected_types):
    run_load.collection.insert_one({key: stored_value})
    columns = build_typed_columns(**{key: column_type, "name": "string"})
    output = run_load.assert_run_fails(
        f"{key},name\n{stored_value},Ann\n", columns=columns, key=[key], write_mode=write_mode
    )
    assert "type {} in the rows, and of type {}".format(*expected_types) in " ".join(output.split())
    assert run_load.collection.count_documents({}) == 1


def test_key_type_is_validated_before_the_removal(run_load):
    stored_documents = [{"code": 1, "group": "a"}, {"code": 2, "group": "b"}]
    run_load.collection.insert_many(map(dict, stored_documents))
    settings = {"key": ["code"], "write_mode": "replace"}
    output = run_load.assert_run_fails("code,group\n1,a\n", before={"remove": {"group": "a"}}, **settings)
    assert "type string in the rows" in " ".join(output.split())
    assert run_load.read_documents() == stored_documents
    assert list(run_load.collection.index_information()) == ["_id_"]
    # No key of the other type remains after this removal.
    assert run_load(before={"remove": {"code": {"$gt": 0}}}, **settings) == [{"code": "1", "group": "a"}]


def test_collection_with_both_key_types_is_loaded(run_load):
    run_load.collection.insert_many([*({"_id": index} for index in range(1001)), {"_id": "a"}])
    assert len(run_load("_id,name\na,Ann\n", write_mode="replace", key=["_id"])) == 1002
