"""Dumps and restores the fixture's stores with boto3 and pymongo, independently of the product."""

from pathlib import Path

import boto3
import dagster as dg

from xfer_assets import build_definitions, load_pipelines

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"
PIPELINES_FILE = FIXTURE_DIRECTORY / "pipelines.yaml"
RECONCILE_FILE = FIXTURE_DIRECTORY / "reconcile.yaml"
PARTITION_KEY, NEXT_PARTITION_KEY = "2024-03-01", "2024-03-02"
BUCKET, KEY_PREFIX = "lake", "version_1/"
DATABASE = DOMAIN = "version_1"
LOAD_STATE_DOMAIN = "xfer_loads"


def read_directory(directory):
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def get_bucket():
    return boto3.Session().resource("s3").Bucket(BUCKET)


def dump_objects(bucket):
    return {
        object_summary.key.removeprefix(KEY_PREFIX): object_summary.get()["Body"].read()
        for object_summary in bucket.objects.filter(Prefix=KEY_PREFIX)
    }


def upload_objects(bucket, objects):
    for key, object_bytes in objects.items():
        bucket.put_object(Key=KEY_PREFIX + key, Body=object_bytes)


def dump_database(database):
    return {
        collection["name"]: {"uuid": collection["info"]["uuid"], "documents": list(database[collection["name"]].find())}
        for collection in sorted(database.list_collections(), key=lambda collection_info: collection_info["name"])
    }


def restore_database(database, collections):
    """Create `collections` with their original UUIDs, which are the `_id` values of `_xfer_manifests`."""
    for collection_name, collection in collections.items():
        operation = {"op": "c", "ns": f"{database.name}.$cmd", "ui": collection["uuid"]}
        database.client.admin.command("applyOps", [operation | {"o": {"create": collection_name}}])
        database[collection_name].insert_many(collection["documents"])


def dump_domains(client):
    """Return the attributes by domain and item name, excluding the load state of other tests' domains."""
    domains = {}
    for domain in (DOMAIN, LOAD_STATE_DOMAIN):
        pages = client.get_paginator("select").paginate(
            SelectExpression=f"select * from `{domain}`", ConsistentRead=True
        )
        domains[domain] = {
            item["Name"]: item["Attributes"]
            for page in pages
            for item in page.get("Items", [])
            if domain == DOMAIN or item["Name"].startswith(f"{DOMAIN}/")
        }
    return domains


def restore_domains(client, domains):
    for domain, items in domains.items():
        client.create_domain(DomainName=domain)
        for item_name, attributes in items.items():
            client.put_attributes(DomainName=domain, ItemName=item_name, Attributes=attributes)


def evaluate_sensor(sensor_name, cursor=None):
    definitions = build_definitions(*load_pipelines(PIPELINES_FILE))
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance, cursor, definitions=definitions)
        return definitions.resolve_sensor_def(sensor_name).evaluate_tick(context)
