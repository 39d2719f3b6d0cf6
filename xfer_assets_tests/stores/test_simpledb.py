import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from xfer_assets.errors import XferError
from xfer_assets.formats.simpledb_items import SimpleDbItem
from xfer_assets.stores.simpledb.domain import Domain, is_within_request_limit
from xfer_assets_tests.support.simpledb import read_domain_items


@pytest.fixture
def domain(sdb):
    created_domain = Domain(sdb.domain)
    created_domain.create_if_missing()
    return created_domain


def build_items(item_count):
    return [SimpleDbItem(f"item{index}", [("number", str(index))], []) for index in range(item_count)]


TEXT_STRATEGY = st.text(
    st.characters(min_codepoint=32, max_codepoint=0xD7FF) | st.sampled_from("&=+%~:._-a\r\n"), min_size=1, max_size=6
)
ATTRIBUTES_STRATEGY = st.dictionaries(
    TEXT_STRATEGY, st.lists(TEXT_STRATEGY, min_size=1, max_size=3, unique=True).map(sorted), min_size=1, max_size=4
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(TEXT_STRATEGY, ATTRIBUTES_STRATEGY, max_size=12))
def test_put_items_stores_the_same_attributes_as_boto3(sdb, attributes_by_item):
    actual_domain, boto3_domain = Domain(sdb.domain), Domain(f"{sdb.domain}_boto3")
    for domain in (actual_domain, boto3_domain):
        sdb.delete_domain(DomainName=domain.name)
        domain.create_if_missing()
    items = [
        SimpleDbItem(
            item_name,
            [
                (attribute_name, attribute_value)
                for attribute_name in attributes
                for attribute_value in attributes[attribute_name]
            ],
            [],
        )
        for item_name, attributes in attributes_by_item.items()
    ]
    assert actual_domain.put_items(items) == {}
    for item in items:
        pairs = [
            {"Name": attribute_name, "Value": attribute_value}
            for attribute_name, attribute_value in item.attribute_pairs
        ]
        sdb.put_attributes(DomainName=boto3_domain.name, ItemName=item.name, Attributes=pairs)
    assert read_domain_items(sdb) == read_domain_items(sdb, boto3_domain.name) == attributes_by_item


def test_invalid_secret_key_error_mentions_credentials(sdb, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "invalid-secret")
    with pytest.raises(XferError, match=r"SignatureDoesNotMatch.*credentials"):
        Domain(sdb.domain).create_if_missing()


def test_large_items_are_split_across_requests(sdb, domain):
    pairs = [("values", f"{index:03}" + "é" * 500) for index in range(120)]
    assert domain.put_items([SimpleDbItem(str(index), pairs, []) for index in range(5)]) == {}
    assert [len(item["values"]) for item in read_domain_items(sdb).values()] == [120] * 5


def test_oversized_item_fails_the_request_limit_check():
    assert is_within_request_limit(SimpleDbItem("é" * 512, [("é" * 512, "é" * 512)] * 128, []))
    assert not is_within_request_limit(SimpleDbItem("a", [("é" * 512, "é" * 512)] * 200, []))


def test_rejected_item_does_not_fail_its_batch(sdb, domain):
    domain.put_items([SimpleDbItem("item3", [("existing", str(index)) for index in range(256)], [])])
    write_errors = domain.put_items(build_items(30))
    assert list(write_errors) == [3]
    assert "NumberItemAttributesExceeded" in write_errors[3]
    assert sum("number" in item for item in read_domain_items(sdb).values()) == 29


def test_put_items_deletes_null_attributes_first_and_preserves_other_attributes(sdb, domain):
    domain.put_items([SimpleDbItem("a", [("unrelated", "x"), *(("nulled", str(index)) for index in range(255))], [])])
    null_attributes = [*map(str, range(300)), "nulled"]
    assert domain.put_items([SimpleDbItem("a", [("added", "1"), ("added", "2")], null_attributes)]) == {}
    assert read_domain_items(sdb) == {"a": {"unrelated": ["x"], "added": ["1", "2"]}}


def test_put_items_to_a_full_domain_raises_with_a_hint(sdb, domain):
    sdb.configure_faults(max_domain_pairs=60)
    with pytest.raises(XferError, match="more domains"):
        domain.put_items(build_items(200))


def test_concurrency_exceeds_the_default_pool_size_of_ten(sdb, domain):
    sdb.configure_faults(latency_seconds=0.15)
    domain.put_items(build_items(2500))
    assert sdb.configure_faults()["max_concurrent_requests"] > 20


def test_concurrency_decreases_when_throttled(sdb, domain):
    sdb.configure_faults(latency_seconds=0.02, max_concurrent_requests=5)
    assert domain.put_items(build_items(5000)) == {}
    counters = sdb.configure_faults()
    assert counters["BatchPutAttributes"] == 200
    assert counters["ServiceUnavailable"] < 60
    assert len(read_domain_items(sdb)) == 5000


def test_compare_and_set_requires_the_expected_value(sdb):
    domain = Domain(sdb.domain)
    assert domain.get_attribute("lease", "text") is None
    assert not domain.compare_and_set("lease", "text", "b", "a")
    assert domain.compare_and_set("lease", "text", "a", None)
    assert not domain.compare_and_set("lease", "text", "b", None)
    assert domain.compare_and_set("lease", "text", "b", "a")
    assert domain.get_attribute("lease", "text") == "b"
