"""Reads a SimpleDB domain with boto3, independently of xfer_assets."""


def read_domain_items(sdb, domain_name=None, clauses=""):
    """Return {item name: {attribute name: sorted values}} for `domain_name` (default: `sdb.domain`)."""
    query = f"select * from `{domain_name or sdb.domain}`{clauses} limit 2500"
    attributes_by_item = {}
    for page in sdb.get_paginator("select").paginate(SelectExpression=query, ConsistentRead=True):
        for item in page.get("Items", []):
            attributes = attributes_by_item[item["Name"]] = {}
            for attribute in sorted(item["Attributes"], key=lambda attribute: attribute["Value"]):
                attributes.setdefault(attribute["Name"], []).append(attribute["Value"])
    return attributes_by_item
