import pytest
from botocore.exceptions import ClientError

from xfer_assets_tests.support.simpledb import read_domain_items


def build_item(item_name, *values, replace=True):
    attributes = [{"Name": "v", "Value": value, "Replace": replace} for value in values]
    return {"Name": item_name, "Attributes": attributes}


@pytest.mark.parametrize(
    ("items", "error_code"),
    [
        ([build_item(str(index), "x") for index in range(25)], "NumberSubmittedItemsExceeded"),
        ([build_item("valid", "y")], "DuplicateItemName"),
        ([build_item("a", "é" * 513)], "InvalidParameterValue"),
        ([build_item("é" * 513, "x")], "InvalidParameterValue"),
        ([build_item("a")], "MissingParameter"),
        ([build_item("a", *map(str, range(257)))], "NumberSubmittedAttributesExceeded"),
        ([build_item(item_name, *["x" * 1000] * 256) for item_name in "abcd"], "RequestEntityTooLarge"),
    ],
)
def test_invalid_batch_is_rejected_atomically(sdb, items, error_code):
    sdb.create_domain(DomainName=sdb.domain)
    with pytest.raises(ClientError, match=error_code):
        sdb.batch_put_attributes(DomainName=sdb.domain, Items=[build_item("valid", "x"), *items])
    assert read_domain_items(sdb) == {}


def test_put_appends_values_unless_replace_is_set(sdb):
    sdb.create_domain(DomainName=sdb.domain)
    sdb.batch_put_attributes(DomainName=sdb.domain, Items=[build_item("a", "1"), build_item("b", "1")])
    updates = [build_item("a", "1", "2", replace=False), build_item("b", "2")]
    sdb.batch_put_attributes(DomainName=sdb.domain, Items=updates)
    assert read_domain_items(sdb) == {"a": {"v": ["1", "2"]}, "b": {"v": ["2"]}}
