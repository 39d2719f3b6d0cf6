"""Connections as resources, with MONGO_URI invalid so that only a resource can reach the server."""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pandas as pd
import pytest

from xfer_assets import (
    MongoExport,
    MongoLoad,
    MongoResource,
    OpenSearchResource,
    SmtpResource,
    WarehouseResource,
    XferError,
    build_definitions,
)
from xfer_assets.engine import pool
from xfer_assets.errors import get_env_overrides, get_required_env, override_env, redact_secrets
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness


@pytest.fixture
def mongo(db, monkeypatch):
    db.orders.insert_many({"_id": index, "at": NOON_UTC} for index in range(300))
    monkeypatch.setenv("SHOP_MONGO_URI", os.environ["MONGO_URI"])
    monkeypatch.setenv("MONGO_URI", "invalid")
    return MongoResource(uri=dg.EnvVar("SHOP_MONGO_URI"))


@pytest.fixture
def harness(db, tmp_path):
    return ExportHarness(db, tmp_path)


def run_export(harness, **resources):
    definitions = build_definitions(MongoExport(**harness.build_attributes()), **resources)
    definitions.resolve_job_def("orders_job").execute_in_process(partition_key=PARTITION_KEY)
    return definitions


def test_workers_receive_the_resource_value(mongo, harness, force_worker_pool):
    run_export(harness, mongo=mongo)
    assert harness.read_ids() == list(range(300))
    assert pool._idle_workers[-1].environment[0]["MONGO_URI"] == os.environ["SHOP_MONGO_URI"]
    assert (os.environ["MONGO_URI"], get_env_overrides()) == ("invalid", {})
    with pytest.raises(dg.Failure, match="MONGO_URI is not a valid"):
        run_export(harness)


def test_sensor_tick_uses_the_resource(mongo, harness, db):
    definitions = run_export(harness, mongo=mongo)
    db.orders.insert_one({"at": NOON_UTC})
    with (
        dg.DagsterInstance.ephemeral() as instance,
        dg.build_sensor_context(instance, definitions=definitions, resources=definitions.resources) as context,
    ):
        tick_result = definitions.resolve_sensor_def("orders_late_data").evaluate_tick(context)
    # The stale partition is requested with the adjacent missing partitions, so the range is contiguous.
    assert [tick_result.run_requests[1].tags[tag] for tag in (RANGE_START_TAG, RANGE_END_TAG)] == [
        "2024-02-01",
        "2024-03-02",
    ]
    assert get_env_overrides() == {}


@pytest.mark.parametrize("is_distributed", [False, True])
def test_load_and_downstream_asset_use_a_second_resource(mongo, db, s3, tmp_path, is_distributed):
    (tmp_path / f"{PARTITION_KEY}.csv").write_text("_id\na\nb\n")
    pipeline = MongoLoad(
        name="members",
        start_date="2024-01-01",
        source={"path": f"{tmp_path}/{{day}}.csv"},
        destination={"database": db.name, "collection": "members", "uri_env": "ARCHIVE_URI"},
        rejects=str(tmp_path / "rejects"),
        write_mode="replace",
        **({"distributed": True, "work": s3} if is_distributed else {}),
    )
    archive_resource = MongoResource(uri=dg.EnvVar("SHOP_MONGO_URI"), env_name="ARCHIVE_URI")
    definitions = build_definitions(pipeline, mongo=[MongoResource(uri="invalid"), archive_resource])
    assert definitions.resources["mongo_archive_uri"] is archive_resource
    definitions.resolve_job_def("members_job").execute_in_process(partition_key=PARTITION_KEY)
    assert db.members.distinct("_id") == ["a", "b"]

    @dg.asset(partitions_def=pipeline.partitions, ins={"rows": dg.AssetIn(pipeline.asset_key(pipeline.stage_name))})
    def member_ids(rows: pd.DataFrame) -> list[str]:
        return sorted(rows["_id"])

    assets = [*definitions.assets, member_ids]
    run_result = dg.materialize(
        assets, resources=definitions.resources, partition_key=PARTITION_KEY, selection=[member_ids]
    )
    assert run_result.output_for_node("member_ids") == ["a", "b"]


@pytest.mark.parametrize(
    ("resource_class", "env_name"),
    [(SmtpResource, "SMTP_URL"), (OpenSearchResource, "OPENSEARCH_URL"), (WarehouseResource, "WAREHOUSE_URL")],
)
def test_active_resource_supplies_its_variable_and_is_redacted(resource_class, env_name):
    url = "scheme://user:swordfish@host"
    with dg.build_resources({"server": resource_class(url=url)}) as resources:
        assert get_required_env(env_name, "") == url
        assert str(XferError("Rejected swordfish")) == "Rejected ***."
        assert "swordfish" not in repr(resources.server)
    assert redact_secrets("swordfish") == "swordfish"


def test_env_var_is_not_resolved_at_definition_time(mongo, harness, monkeypatch):
    uri = os.environ["SHOP_MONGO_URI"]
    monkeypatch.setenv("SHOP_MONGO_URI", "invalid")
    definitions = build_definitions(MongoExport(**harness.build_attributes()), mongo=mongo)
    job = definitions.resolve_job_def("orders_job")
    monkeypatch.setenv("SHOP_MONGO_URI", uri)
    run_result = job.execute_in_process(partition_key=PARTITION_KEY)
    assert len(harness.read_ids()) == 300
    assert uri not in dg.serialize_value(job.get_job_snapshot()) + repr(run_result.all_events)


def test_overrides_nest_and_reject_a_conflicting_thread():
    def read_override(override_value):
        with override_env("TEST_URI", override_value):
            return get_required_env("TEST_URI", "")

    with override_env("TEST_URI", "outer"), ThreadPoolExecutor(1) as executor:
        assert read_override("inner") == "inner"
        assert executor.submit(read_override, "outer").result() == "outer"
        with pytest.raises(XferError, match="different value for TEST_URI"):
            executor.submit(read_override, "other").result()
        assert get_env_overrides() == {"TEST_URI": "outer"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ([MongoResource(uri="a"), MongoResource(uri="b")], "Two resources have env_name='MONGO_URI'"),
        (MongoResource(uri="a", env_name="$URI"), "must be the name of an environment variable"),
        ("mongodb://host", "connection resource, not str"),
    ],
)
def test_invalid_resource_argument_is_rejected(argument, message):
    with pytest.raises(XferError, match=message):
        build_definitions(mongo=argument)


def test_build_definitions_signature_is_inspectable():
    expected = ["pipelines", "s3", "mongo", "smtp", "opensearch", "warehouse"]
    assert list(inspect.signature(build_definitions).parameters) == expected


def test_documented_example_runs(mongo, db):
    namespace = {}
    exec("\n".join(extract_code_blocks("docs/python.md", "python")).replace('"shop"', repr(db.name)), namespace)
    run_result = dg.materialize([namespace["order_count"]], resources=namespace["resource_defs"].resources)
    assert run_result.output_for_node("order_count") == 300
