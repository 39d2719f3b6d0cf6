"""A second code location, with exports that the tests throttle, expire and disconnect."""

import dagster as dg

from xfer_assets import MongoExport, build_definitions
from xfer_assets.engine.partitions import DailyPartition

UNSTABLE_URI_ENV = "UNSTABLE_MONGO_URI"


def build_export(collection_name, uri_env="MONGO_URI", **settings):
    """Return an export of the collection `shop.<collection_name>`."""
    default_settings = {"start_date": (DailyPartition.get_today() - 7).key, "automate": False}
    source = {"database": "shop", "collection": collection_name, "date_field": "at", "uri_env": uri_env}
    return MongoExport(
        name=collection_name, source=source, destination="s3://lake/exports", **default_settings | settings
    )


def build_unstable_export():
    start_date = (DailyPartition.get_today() - 1).key
    return build_export(
        "unstable", UNSTABLE_URI_ENV, start_date=start_date, automate=True, late_data={"every_minutes": 1}
    )


@dg.definitions
def defs():
    export_definitions = build_definitions(
        build_export("clicks", speed={"workers": 2, "records_per_second": 200}),
        build_export("comments", mask={"card": "drop"}, outputs=["ndjson", "parquet"]),
        build_export("logins", retention_days=2),
        build_unstable_export(),
    )
    return dg.Definitions.merge(export_definitions, dg.Definitions(executor=dg.in_process_executor))
